"""Sessions and their turns."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from sqlalchemy import BigInteger, ColumnElement, Connection, case, cast, func, select

from spanledger.ledger.errors import NotFound
from spanledger.ledger.models import SessionPage, SessionUsage
from spanledger.ledger.reports.advice import advice_for
from spanledger.ledger.reports.calls import CALLS, read_calls, read_subagents
from spanledger.ledger.reports.figures import Fields, Sums, add_up, aggregate_of
from spanledger.ledger.reports.tasks import IN_ORDER, read_rows
from spanledger.ledger.reports.trace_links import TraceViewer
from spanledger.ledger.store.bulk import select_in
from spanledger.ledger.store.rollups import summed
from spanledger.ledger.store.schema import SUMS, TASK_GAPS, calls, sessions, subagents, subtotals, tasks

_OWN_FIGURES = ("call_count", "fallback_count", "elapsed_ms")
_BY_STATUS = (
    select(
        tasks.c.session_id,
        tasks.c.status,
        func.max(sessions.c.tool_invocation_mode).label("mode"),
        func.count().label("task_count"),
        func.count(tasks.c.duration_ms).label("timed_count"),
        func.min(tasks.c.started_ns).label("started_ns"),
        func.max(tasks.c.ended_ns).label("ended_ns"),
        cast(func.sum(case((tasks.c.nested == 0, tasks.c.duration_ms))), BigInteger).label("wall_time_ms"),
        func.count(case((tasks.c.tool_invocation_mode != sessions.c.tool_invocation_mode, 1))).label("anomalous_value"),
        *(summed(tasks.c[name]) for name in ("duration_ms", "total_tokens", *SUMS, *TASK_GAPS, *_OWN_FIGURES)),
    )
    .join_from(tasks, sessions, sessions.c.session_id == tasks.c.session_id)
    .group_by(tasks.c.session_id, tasks.c.status)
)


def read_sessions(connection: Connection, session_ids: Sequence[str]) -> list[Fields]:
    sums: dict[str, list[Sums]] = defaultdict(list)
    for row in select_in(connection, _BY_STATUS, tasks.c.session_id, session_ids):
        sums[row.session_id].append(row._asdict())
    return [_session(session_id, sums[session_id]) for session_id in session_ids if sums[session_id]]


def _session(session_id: str, by_status: list[Sums]) -> Fields:
    session = aggregate_of(by_status)
    return {
        **session,
        **add_up(by_status, (*_OWN_FIGURES, "wall_time_ms", "anomalous_value")),
        "session_id": session_id,
        "turn_count": session["task_count"],
        "tool_invocation_mode": by_status[0]["mode"],
    }


def session_page(connection: Connection, limit: int, offset: int) -> SessionPage:
    latest_first = select(sessions.c.session_id).order_by(sessions.c.last_turn_ns.desc(), sessions.c.session_id)
    items = read_sessions(connection, connection.scalars(latest_first.limit(limit).offset(offset)).all())
    return SessionPage.model_validate({"items": items, "limit": limit, "offset": offset})


def session_usage(
    connection: Connection, session_id: str, viewer: TraceViewer | None, limit: int, offset: int
) -> SessionUsage:
    found = read_sessions(connection, [session_id])
    if not found:
        raise NotFound(f"There is no session {session_id!r}.")
    session, in_session = found[0], tasks.c.session_id == session_id
    page = select(tasks).where(in_session).order_by(*IN_ORDER).limit(limit).offset(offset)
    turns = read_rows(connection, page, viewer, steps=False)
    for index, turn in enumerate(turns, offset + 1):
        turn.update(
            turn_index=index, wall_time_ms=turn["duration_ms"], tool_invocation_mode=session["tool_invocation_mode"]
        )
    has_turn = select(tasks.c.id).where(tasks.c.task_id == subagents.c.task_id).exists()
    listed = subagents.c.task_id.in_([turn["task_id"] for turn in turns]) | ~has_turn
    unpriced = select(subtotals.c.model).join(tasks, tasks.c.id == subtotals.c.task).distinct()
    unpriced = unpriced.where(in_session, tasks.c.unpriced_calls > 0, subtotals.c.unpriced_calls > 0)
    return SessionUsage.model_validate(
        {
            "session": session,
            "turns": turns,
            "calls": _page_of_calls(connection, in_session, limit, offset),
            "subagents": read_subagents(
                connection, select(subagents).where(subagents.c.session_id == session_id, listed)
            ),
            "advice": advice_for(session, connection.scalars(unpriced) if session["gaps"]["unpriced_calls"] else ()),
            "limit": limit,
            "offset": offset,
            "turn_count": session["turn_count"],
            "call_count": session["call_count"],
        }
    )


def _page_of_calls(connection: Connection, in_session: ColumnElement[bool], limit: int, offset: int) -> list[Any]:
    """The turns' own counts say which of them hold the page, so no other call is read."""
    counts = select(tasks.c.id, tasks.c.call_count).where(in_session, tasks.c.call_count > 0).order_by(*IN_ORDER)
    keys, skipped, reached = [], 0, 0
    for key, count in connection.execute(counts.limit(offset + limit)).all():
        if reached + count <= offset:
            skipped += count
        elif reached < offset + limit:
            keys.append(key)
        reached += count
    query = CALLS.where(tasks.c.id.in_(keys), calls.c.status != "clone").order_by(*IN_ORDER, calls.c.call_index)
    return read_calls(connection, query.limit(limit).offset(offset - skipped))
