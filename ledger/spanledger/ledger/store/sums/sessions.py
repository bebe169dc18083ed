"""The list of sessions. A session keeps the first mode that was stored for it."""

from sqlalchemy import Connection, case, func, select

from spanledger.ledger.store.db.bulk import delete_in, insert_rows, row_type, select_in
from spanledger.ledger.store.db.schema import sessions, tasks

_SessionRow, _turn = row_type(sessions), tasks.alias()
_STORED_MODE = select(sessions.c.tool_invocation_mode).where(sessions.c.session_id == tasks.c.session_id)
_FIRST_MODE = (
    select(_turn.c.tool_invocation_mode)
    .where(_turn.c.session_id == tasks.c.session_id, _turn.c.tool_invocation_mode.is_not(None))
    .order_by(_turn.c.started_ns, _turn.c.task_id)
    .limit(1)
)
_DECLARES = func.count(tasks.c.tool_invocation_mode) > 0
_MODE = func.coalesce(_STORED_MODE.scalar_subquery(), case((_DECLARES, _FIRST_MODE.scalar_subquery())))
_SESSIONS = select(tasks.c.session_id, func.max(tasks.c.started_ns), _MODE).group_by(tasks.c.session_id)


def update_sessions(connection: Connection, ids: set[str]) -> None:
    found = select_in(connection, _SESSIONS, tasks.c.session_id, ids)
    delete_in(connection, sessions.c.session_id, ids)
    rows = [_SessionRow(session_id=one, last_turn_ns=at_ns, tool_invocation_mode=mode) for one, at_ns, mode in found]
    insert_rows(connection, sessions, rows)
