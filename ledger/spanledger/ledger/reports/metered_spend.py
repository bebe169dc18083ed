"""Spend for a monitoring system: a bounded number of series, which add up to the ledger's totals."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from spanledger.ledger.reports.parameters import period_of
from spanledger.ledger.reports.questions import question_of
from spanledger.ledger.store import Question, Snapshot
from spanledger.ledger.sums import Sums, add_up

MAX_SERIES = 100
MAX_LABEL_CHARS = 120


class Labels(NamedTuple):
    """Empty stands for none."""

    provider: str = ""
    model: str = ""
    service: str = ""


OTHERS = Labels("(other)", "(other)", "(other)")


@dataclass(frozen=True)
class MeteredSpend:
    series: dict[Labels, Sums]
    whole: Sums
    """For the gaps of tasks and runs. They have no labels, under which one task could count several times."""


def all_spend(snapshot: Snapshot) -> MeteredSpend:
    question = Question()
    return _spend(snapshot, question, [group.sums for group in snapshot.usage.groups(question)])


def last_hour_of_spend(snapshot: Snapshot) -> MeteredSpend:
    """An open task's own gaps are left out, since the spans that are still to come may close them."""
    question = question_of(snapshot, period=period_of("1h", None))
    by_status = snapshot.usage.groups(question.by("status"))
    parts = [Sums(open_tasks=group.task_count) if group.keys == ("open",) else group.sums for group in by_status]
    return _spend(snapshot, question, parts)


def _spend(snapshot: Snapshot, question: Question, of_tasks: list[Sums]) -> MeteredSpend:
    of_runs = [Sums(**gaps) for gaps in snapshot.run_gaps.matching(question).values()]
    groups = snapshot.usage.groups(question.by(*Labels._fields))
    groups.sort(key=lambda one: (-(one.sums.cost_nanos or 0), -one.sums.llm_step_count, str(one.keys)))
    parts: dict[Labels, list[Sums]] = defaultdict(list)
    for rank, group in enumerate(groups):
        labels = Labels(*(str(key or "")[:MAX_LABEL_CHARS] for key in group.keys))
        parts[labels if rank < MAX_SERIES else OTHERS].append(group.sums)
    return MeteredSpend({labels: add_up(sums).stated() for labels, sums in parts.items()}, add_up(of_tasks + of_runs))
