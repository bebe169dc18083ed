"""Why tasks failed, and what that cost."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from spanledger.ledger.diagnosis import UNIT, codes_in
from spanledger.ledger.errors import NotFound
from spanledger.ledger.models import FailureReport, figures_only
from spanledger.ledger.reports.parameters import Paging
from spanledger.ledger.reports.runs import read_runs
from spanledger.ledger.reports.tasks import TraceViewer, row_of
from spanledger.ledger.reports.totals import FieldValues, gaps_of_runs, usd, waste_of, with_lost_spans
from spanledger.ledger.store import FailedTask, Question, Snapshot, TimeRange
from spanledger.ledger.sums import Sums, add_up
from spanledger.ledger.text import hex_digest

MAX_RUNS = 50
MAX_REASONS = 100
MAX_EXAMPLES = 5
REASON_ID_CHARS = 12

_QUOTED = re.compile(r"""(?<!\w)(['"`])([^'"`\n]{1,4096})\1(?!\w)""")
_PATH = re.compile(r"(?:[^\s/\\]+ ){0,2}[^\s/\\]*[/\\].*|(?:\S+ ){0,4}\S*\.\w{1,10}")
_PROSE = re.compile(r"[,:.] ")
_FILE_OF_OS_ERROR = re.compile(r"(\[(?:Errno|WinError) \d+\][^:'\"]{1,200}: )['\"].*")
_WORD = re.compile(r"""[^\s'"`,;()\[\]{}=]+""")
_VARIABLE = re.compile(
    r"[\d/\\]|\w\.[A-Za-z]{1,5}[.:]?$|^(req|msg|call|toolu|chatcmpl|run)[_-]\w{6}|^[a-f]{8,}$"
    r"|^[a-z]+[_-](?=[a-z]*[A-Z])[A-Za-z]{12,}[.:]?$"
)
_AMOUNT = re.compile(rf"# {UNIT}\.?")
_COUNTED = re.compile(r"(?<=# )[a-z]+(?: [a-z]+)?")
_PLURAL = re.compile(r"(?:ies|y|e?s|e)\b")
_RUN_OF_PLACEHOLDERS = re.compile(r"#(?:[, ]+#)+")


class _TaskOrder(NamedTuple):
    """A failed task's sort key: the latest run first, and its tasks as they began."""

    run_age: int
    run_id: str
    position: int
    task_key: int


@dataclass
class _Reason:
    examples: list[FailedTask] = field(default_factory=list)
    tasks: list[_TaskOrder] = field(default_factory=list)
    sums: Sums = field(default_factory=Sums)

    def add(self, task: FailedTask, position: int) -> None:
        if len(self.examples) < MAX_EXAMPLES:
            self.examples.append(task)
        self.tasks.append(_TaskOrder(-task.run_started_ns, task.run_id, position, task.id))
        self.sums = add_up([self.sums, task.sums])

    def fields(self) -> FieldValues:
        first = self.examples[0]
        return {
            "diagnostic_code": first.diagnostic_code,
            "error_type": first.error_type,
            "message": first.error_message,
            "count": len(self.tasks),
            **_spend([self.sums], Sums()),
            "examples": [{"subject_path": task.subject_path, "task_id": task.task_id} for task in self.examples],
        }


def failure_report(
    snapshot: Snapshot, run_id: str | None, reason_id: str | None, viewer: TraceViewer | None, page: Paging
) -> FailureReport:
    reasons = _reasons(snapshot, run_id)
    if reason_id is not None:
        if reason_id not in reasons:
            where = "" if run_id is None else f" in the run {run_id!r}"
            raise NotFound(f"There is no failure reason {reason_id!r}{where}. The failure report gives each one's id.")
        reasons = {reason_id: reasons[reason_id]}
    ordered = sorted(task for reason in reasons.values() for task in reason.tasks)
    if reason_id is None:
        run_ids = snapshot.runs.newest_with_failures(run_id, MAX_RUNS)
    else:
        run_ids = list(dict.fromkeys(task.run_id for task in ordered))[:MAX_RUNS]
    keys = [task.task_key for task in ordered[page.offset : page.offset + page.limit]]
    ranked = sorted(reasons, key=lambda one: (-len(reasons[one].tasks), -(reasons[one].sums.cost_nanos or 0)))
    of_runs = gaps_of_runs(snapshot, Question(window=TimeRange(run_id=run_id)))
    return FailureReport.model_validate(
        {
            "runs": [
                {**run, "seen_count": run["task_count"], "ok_count": run["completed_count"]}
                for run in read_runs(snapshot, run_ids)
                if run["failed_count"] or run["status"] == "failed"
            ],
            "reasons": [{"reason_id": one, **reasons[one].fields()} for one in ranked[:MAX_REASONS]],
            "tasks": [row_of(task, viewer) for task in snapshot.tasks.with_keys(keys, with_steps=False)],
            "reason_count": len(reasons),
            "task_count": len(ordered),
            **_spend([one.sums for one in reasons.values()], add_up(of_runs.values())),
            **vars(page),
        }
    )


def _spend(failed: list[Sums], gaps_of_no_task: Sums) -> FieldValues:
    whole = with_lost_spans(failed, gaps_of_no_task)
    gaps = whole.gaps()
    return {**waste_of(failed), "missing_cost_usd": usd(whole.missing_cost_nanos()), "complete": not gaps, "gaps": gaps}


def _reasons(snapshot: Snapshot, run_id: str | None) -> dict[str, _Reason]:
    """Groups the failed tasks into reasons. The key is the id of a reason, which is the same in every run."""
    reasons: defaultdict[tuple[str | None, ...], _Reason] = defaultdict(_Reason)
    for position, task in enumerate(snapshot.tasks.failed(run_id)):
        reasons[task.diagnostic_code, task.error_type, _pattern(task)].add(task, position)
    return {hex_digest(ascii(key))[:REASON_ID_CHARS]: reason for key, reason in reasons.items()}


def _pattern(task: FailedTask) -> str:
    if figures_only.get():  # an id that came from the message could confirm a guess at it
        return ""
    message, subject = task.error_message or "", task.subject_path or ""
    if task.error_type == "SystemExit" and message.lstrip("-").isdigit():
        return message
    return message_pattern(message.replace(subject, "#") if len(subject) > 3 else message)


@lru_cache(maxsize=1024)
def message_pattern(message: str) -> str:
    """The message with its numbers, ids and paths blanked out, followed by its status and exit codes.

    So two messages are one reason if they have the same words and codes, whatever their ids and amounts.
    """
    blanked = _QUOTED.sub(_unless_a_path, _FILE_OF_OS_ERROR.sub(r"\1#", message))
    blanked = _WORD.sub(lambda word: "#" if _VARIABLE.search(word[0]) else word[0], blanked)
    blanked = _AMOUNT.sub("#", re.sub(r"""(['"`])#\1""", "#", blanked))
    blanked = _COUNTED.sub(lambda nouns: _PLURAL.sub("", nouns[0]), _RUN_OF_PLACEHOLDERS.sub("#", blanked))
    codes = dict.fromkeys(codes_in(message).values())
    return "\n".join((blanked, *codes))


def _unless_a_path(quoted: re.Match[str]) -> str:
    """Blanks out a quoted path. A path may hold spaces, but providers also quote sentences that end in a link."""
    return "#" if _PATH.fullmatch(quoted[2]) and not _PROSE.search(quoted[2]) else quoted[0]
