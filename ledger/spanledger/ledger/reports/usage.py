"""Spend in any grouping."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

from spanledger.ledger.errors import BadInput
from spanledger.ledger.figures import CALL_FLAGS, TASK_FLAGS
from spanledger.ledger.models import UsageReport
from spanledger.ledger.reports.advice import advice_for
from spanledger.ledger.reports.parameters import Period
from spanledger.ledger.reports.periods import period_name
from spanledger.ledger.reports.questions import hints_for
from spanledger.ledger.reports.totals import Fields, totals_of
from spanledger.ledger.store import KIND, OF_MODEL, PERIODS, Filter, GroupSums, Key, Question, Snapshot
from spanledger.ledger.sums import Sums, add_up

MAX_GROUPS = 1_000
MAX_TOP = 100_000
_OF_AGENT = ("agent", "node")

Engine = Callable[[Question], list[GroupSums]]


def usage_report(
    snapshot: Snapshot, question: Question, groups_of: Engine, *, top: int | None, period: Period
) -> UsageReport:
    if top is not None and not (isinstance(top, int) and 1 <= top <= MAX_TOP):
        raise BadInput(f"top must be from 1 to {MAX_TOP:,}, not {top!r}.")
    is_by_model = any(dimension in OF_MODEL for dimension in question.dimensions)
    groups = groups_of(question.by(*question.dimensions, KIND) if is_by_model else question)
    of_runs: dict[Key, Sums] = {run_id: Sums(**gaps) for run_id, gaps in snapshot.run_gaps.matching(question).items()}
    whole = coarser(groups, groups_of, question.by()).values()
    total = totals_of(add_up([*whole, *of_runs.values(), *_gaps_that_may_match(groups_of, question)]))

    if is_by_model:  # tools have none
        groups = [GroupSums(one.keys[:-1], one.task_count, one.sums) for one in groups if one.keys[-1] == "model"]
    by_model = groups_of(question.by("model")) if total["gaps"]["unpriced_calls"] else ()
    unpriced = (group.keys[0] for group in by_model if group.sums.unpriced_calls)
    return UsageReport.model_validate(
        {
            "group_by": ",".join(question.dimensions),
            "dimensions": question.dimensions,
            "since": period.since,
            "until": period.until,
            "items": [_item(group, question.dimensions, of_runs) for group in _chosen(groups, question, top)],
            "total": total,
            "group_count": len(groups),
            "advice": advice_for(snapshot, total, unpriced, partial(snapshot.findings.matching, question)),
            "hints": hints_for(snapshot, question),
        }
    )


def coarser(groups: list[GroupSums], groups_of: Engine, question: Question) -> dict[tuple[Key, ...], Sums]:
    """The groups' sums by their first keys, which are all that the question names."""
    if len(groups) > 1 and any(getattr(group.sums, name) for group in groups for name in TASK_FLAGS):
        groups = groups_of(question)  # a task's own gaps stand in each of its groups, so those do not add up
    parts: dict[tuple[Key, ...], list[Sums]] = {}
    for group in groups:
        parts.setdefault(group.keys[: len(question.dimensions)], []).append(group.sums)
    return {keys: add_up(sums) for keys, sums in parts.items()}


def all_groups(ask: Callable[..., UsageReport]) -> UsageReport:
    """For a file, which could not say that it was cut. `ask` takes `top`."""
    found = ask(top=None)
    if found.group_count > MAX_TOP:
        raise BadInput(f"That makes {found.group_count:,} groups, and a file holds {MAX_TOP:,}. Narrow it, or set top.")
    return ask(top=MAX_TOP) if found.group_count > len(found.items) else found


def _chosen(groups: list[GroupSums], question: Question, top: int | None) -> list[GroupSums]:
    groups.sort(key=lambda group: (-(group.sums.cost_nanos or 0), [str(key or "") for key in group.keys]))
    periods = [index for index, dimension in enumerate(question.dimensions) if dimension in PERIODS]
    if top or not periods:
        return groups[: top or MAX_GROUPS]
    return sorted(groups, key=lambda group: [group.keys[index] for index in periods])[-MAX_GROUPS:]


def _item(group: GroupSums, dimensions: tuple[str, ...], of_runs: Mapping[Key, Sums]) -> Fields:
    keys = {
        name: period_name(name, key) if name in PERIODS else key
        for name, key in zip(dimensions, group.keys, strict=True)
    }
    return {
        **totals_of(add_up([group.sums, of_runs[run]]) if (run := keys.get("run")) in of_runs else group.sums),
        "key": keys[dimensions[0]] if len(dimensions) == 1 else None,
        "keys": keys,
        "task_count": group.task_count,
    }


def _gaps_that_may_match(groups_of: Engine, question: Question) -> Iterator[Sums]:
    """Those that the filters leave out only because it is not known which model, agent or node they concern."""
    of_model = [one for one in question.filters if one.dimension in OF_MODEL]
    if of_model or any(one.dimension in _OF_AGENT and not one.admits(None) for one in question.filters):
        others = (one for one in question.filters if one.dimension not in (*OF_MODEL, *_OF_AGENT))
        for group in groups_of(Question((), (*others, Filter(KIND, frozenset({"task"}))), question.window)):
            yield Sums(**group.sums.gaps())
    if of_model:
        others = (one for one in question.filters if one not in of_model)
        for group in groups_of(Question((*OF_MODEL, KIND), tuple(others), question.window)):
            keys = dict(zip((*OF_MODEL, KIND), group.keys, strict=True))
            unmet = [keys[one.dimension] for one in of_model if not one.admits(keys[one.dimension])]
            if keys[KIND] != "task" and (unmet or keys[KIND] != "model") and not any(unmet):
                yield Sums(**{name: count for name, count in group.sums.gaps().items() if name in CALL_FLAGS})
