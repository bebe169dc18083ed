"""Following the feed of rounds."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, select

from spanledger.ledger.store.schema import rounds, traces
from spanledger.ledger.store.settings import LAST_ROUND_SEQ, get_setting

_FIGURES = (
    "round_index",
    "ttft_ms",
    "elapsed_ms",
    "prompt_tokens",
    "completion_tokens",
    "total_tokens",
    "cached_tokens",
)


@dataclass(frozen=True)
class RoundChanges:
    cursor: int
    """Pass it back to get what changes next."""
    messages: list[dict[str, Any]]
    trace_ids: list[bytes]
    """One for each message."""


def latest_cursor(connection: Connection) -> int:
    return int(get_setting(connection, LAST_ROUND_SEQ) or 0)


def round_changes(connection: Connection, session_id: str | None, cursor: int | None) -> RoundChanges:
    """Without a cursor: the rounds so far. Without a session: those of every task."""
    latest = latest_cursor(connection)
    if cursor == latest:
        return RoundChanges(latest, [], [])
    conditions: list[ColumnElement[bool]] = [rounds.c.retracted == 0 if cursor is None else rounds.c.seq > cursor]
    if session_id is not None:
        conditions.append(rounds.c.session_id == session_id)
    query = select(rounds, traces.c.trace_id).join(traces, traces.c.id == rounds.c.trace).where(*conditions)
    rows = connection.execute(query.order_by(rounds.c.started_ns, rounds.c.round_index)).mappings().all()
    return RoundChanges(latest, [_message(row) for row in rows], [row["trace_id"] for row in rows])


def _message(row: Any) -> dict[str, Any]:
    ids = {"task_id": row["task_id"], "round_id": row["round_id"]}
    if row["retracted"]:
        return {"type": "round_retracted", **ids}
    return {"type": "round_stats", **{name: row[name] for name in _FIGURES}, "had_event": bool(row["had_event"]), **ids}
