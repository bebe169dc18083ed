"""How a run stands, as columns for a row of `runs`, so that the database can search and page by what reports show.

Several processes may each open the same run, at once or as a second attempt.
"""

from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import ColumnElement, FromClause, case, func, select

from spanledger.ledger.store.db.schema import run_blocks, run_events, runs, tasks
from spanledger.ledger.store.queries.base import IN_ORDER
from spanledger.ledger.store.queries.run_gaps import IS_OPEN_START

_BAD_ENDS = {"failed": "failed", "cancelled": "cancelled"}
_ENDINGS = {"completed": "completed", **_BAD_ENDS, "interrupted": "interrupted"}
_IS_START, _IS_END = run_events.c.kind == "run_start", run_events.c.kind == "run_end"


def _first(table: FromClause, column: Any, *conditions: ColumnElement[bool], order: Sequence[Any] = ()) -> Any:
    """Among the run's rows. For an EXISTS, PostgreSQL may read the whole table."""
    query = select(column).where(table.c.run_id == runs.c.run_id, *conditions).correlate_except(table)
    return query.order_by(*order).limit(1).scalar_subquery()


def _has(table: FromClause, condition: ColumnElement[bool]) -> Any:
    return _first(table, table.c.run_id, condition).is_not(None)


def _rank(status: ColumnElement[str], names: Collection[str]) -> ColumnElement[int]:
    return case({name: rank for rank, name in enumerate(names)}, value=status, else_=len(names))


def _by_tasks(verdicts: dict[str, str], without_tasks: str) -> ColumnElement[str]:
    """The verdict for the first of these statuses that any task has. Tasks that were all skipped count as completed."""
    verdict = case(verdicts, value=run_blocks.c.status, else_="completed")
    return func.coalesce(_first(run_blocks, verdict, order=[_rank(run_blocks.c.status, verdicts)]), without_tasks)


def _of_worst_end(column: ColumnElement[Any]) -> Any:
    """Among the ends of the last attempt, if that has any."""
    start = run_events.alias()
    is_later = (start.c.run_id == run_events.c.run_id) & (start.c.at_ns > run_events.c.at_ns)
    is_superseded = select(start.c.kind).where(start.c.kind == "run_start", is_later).correlate(run_events).exists()
    order = (is_superseded, _rank(run_events.c.status, _BAD_ENDS), run_events.c.at_ns)
    return _first(run_events, column, _IS_END, order=order)


def _status(if_ended_well: Any) -> ColumnElement[str]:
    as_ended = _of_worst_end(case(_BAD_ENDS, value=run_events.c.status, else_=if_ended_well))
    unmarked = _by_tasks({"open": "incomplete", **_ENDINGS}, without_tasks="incomplete")
    return case((_has(run_events, IS_OPEN_START), "open"), else_=func.coalesce(as_ended, unmarked))


def _kind() -> ColumnElement[str]:
    """Work that names no run is filed under its session or its trace. The first task tells, however many follow."""
    is_unnamed = (tasks.c.session_id == tasks.c.run_id) | (tasks.c.trace_id == tasks.c.run_id)
    first_is_unnamed = _first(tasks, case((is_unnamed, 1)), order=IN_ORDER) == 1
    return case((_has(run_events, _IS_START), "batch"), (first_is_unnamed, "chat"), else_="batch")


STATUS, OUTCOME, RUN_KIND = _status("completed"), _status(_by_tasks(_ENDINGS, without_tasks="completed")), _kind()
ERROR_MESSAGE = _of_worst_end(run_events.c.error_message)
LAST_END_NS = _first(run_events, func.max(run_events.c.at_ns), _IS_END)
HAS_FAILURES = _has(run_blocks, run_blocks.c.status == "failed") | _has(run_events, run_events.c.status == "failed")
