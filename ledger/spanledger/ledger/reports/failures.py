"""Why tasks failed, and what that cost."""

import re
from functools import lru_cache

from sqlalchemy import ColumnElement, Connection, select

from spanledger.ledger.dialects.values import total
from spanledger.ledger.models import FailedRun, FailureReport
from spanledger.ledger.reports.figures import Fields, usd
from spanledger.ledger.reports.runs import NEWEST_FIRST, read_runs
from spanledger.ledger.reports.tasks import IN_ORDER, read_rows
from spanledger.ledger.reports.trace_links import TraceViewer
from spanledger.ledger.store.schema import run_blocks, run_events, runs, tasks

MAX_RUNS = 50
MAX_REASONS = 100
MAX_EXAMPLES = 5

TASK_GAP_SUM = (
    tasks.c.calls_without_usage
    + tasks.c.cut_off_calls
    + tasks.c.unpriced_calls
    + tasks.c.calls_without_parent
    + tasks.c.dropped_spans
    + tasks.c.unaccounted_tokens
    + tasks.c.subagents_without_calls
)

_QUOTED = re.compile(r"""(?<!\w)(['"`])([^'"`\n]{1,4096})\1(?!\w)""")
_PATH = re.compile(r"(?:[^\s/\\]+ ){0,2}[^\s/\\]*[/\\].*|(?:\S+ ){0,4}\S*\.\w{1,10}")
_PROSE = re.compile(r"[,:.] ")
_FILE_OF_OS_ERROR = re.compile(r"(\[(?:Errno|WinError) \d+\][^:'\"]{1,200}: )['\"].*")
_WORD = re.compile(r"""[^\s'"`,;()\[\]{}=]+""")
_VARIABLE = re.compile(r"[\d/\\]|\w\.[A-Za-z]{1,5}[.:]?$|^(req|msg|call|toolu|chatcmpl|run)[_-]\w{6}|^[a-f]{8,}$")
_RUN_OF_PLACEHOLDERS = re.compile(r"#(?:[, ]+#)+")


@lru_cache(maxsize=1024)
def pattern_of(message: str) -> str:
    """The message with its numbers, ids and paths blanked out."""
    blanked = _QUOTED.sub(_unless_a_path, _FILE_OF_OS_ERROR.sub(r"\1#", message))
    blanked = _WORD.sub(lambda word: "#" if _VARIABLE.search(word[0]) else word[0], blanked)
    return _RUN_OF_PLACEHOLDERS.sub("#", re.sub(r"""(['"`])#\1""", "#", blanked))


def _unless_a_path(quoted: re.Match[str]) -> str:
    """A path may hold spaces, but providers also quote whole sentences that end in a link."""
    return "#" if _PATH.fullmatch(quoted[2]) and not _PROSE.search(quoted[2]) else quoted[0]


def failure_report(
    connection: Connection, run_id: str | None, viewer: TraceViewer | None, limit: int, offset: int
) -> FailureReport:
    failed = [tasks.c.status == "failed", *([] if run_id is None else [tasks.c.run_id == run_id])]
    reasons = _reasons(connection, failed)
    page = select(tasks).join(runs, runs.c.run_id == tasks.c.run_id).where(*failed)
    page = page.order_by(runs.c.started_ns.desc(), runs.c.run_id, *IN_ORDER).limit(limit).offset(offset)
    return FailureReport.model_validate(
        {
            "runs": _failed_runs(connection, run_id),
            "reasons": reasons[:MAX_REASONS],
            "tasks": read_rows(connection, page, viewer, steps=False) if reasons else [],
            "reason_count": len(reasons),
            "task_count": sum(reason["count"] for reason in reasons),
            "limit": limit,
            "offset": offset,
        }
    )


def _failed_runs(connection: Connection, run_id: str | None) -> list[FailedRun]:
    in_a_task, in_itself = (
        select(table.c.run_id).where(table.c.run_id == runs.c.run_id, table.c.status == "failed").exists()
        for table in (run_blocks, run_events)
    )
    query = NEWEST_FIRST.where(in_a_task | in_itself, *([] if run_id is None else [runs.c.run_id == run_id]))
    return [
        FailedRun.model_validate({**run, "seen_count": run["task_count"], "ok_count": run["completed_count"]})
        for run in read_runs(connection, connection.scalars(query.limit(MAX_RUNS)).all())
        if run["failed_count"] or run["status"] == "failed"
    ]


def _reasons(connection: Connection, failed: list[ColumnElement[bool]]) -> list[Fields]:
    names = ("diagnostic_code", "error_type", "error_message", "total_tokens", "cost_nanos", "subject_path", "task_id")
    query = select(*[*(tasks.c[name] for name in names), TASK_GAP_SUM]).where(*failed).order_by(*IN_ORDER)
    reasons: dict[tuple[str | None, ...], Fields] = {}
    for code, kind, message, tokens, nanos, path, task_id, gaps in connection.execute(query):
        own_words = (message or "").replace(path, "#") if path and len(path) > 3 else message or ""
        first = {"diagnostic_code": code, "error_type": kind, "message": message, "count": 0, "examples": []}
        reason = reasons.setdefault((code, kind, pattern_of(own_words)), first)
        reason["count"] += 1
        reason["wasted_tokens"] = total(reason.get("wasted_tokens"), tokens)
        reason["nanos"] = total(reason.get("nanos"), nanos)
        reason["complete"] = reason.get("complete", True) and not gaps
        if len(reason["examples"]) < MAX_EXAMPLES:
            reason["examples"].append({"subject_path": path, "task_id": task_id})
    ranked = sorted(reasons.values(), key=lambda reason: (-reason["count"], -(reason["nanos"] or 0)))
    return [{**reason, "wasted_cost_usd": usd(reason["nanos"])} for reason in ranked]
