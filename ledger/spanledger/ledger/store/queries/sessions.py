"""Reading sessions, which are summed from their turns, and their rounds."""

from collections.abc import Sequence

from sqlalchemy import BigInteger, ColumnElement, case, cast, func, select

from spanledger.ledger.store.db.payers import SUBTOTALS_OF_TASKS
from spanledger.ledger.store.db.schema import NOT_IN_FEED, flags, rounds, sessions, subtotals, tasks, traces
from spanledger.ledger.store.db.settings import LAST_ROUND_SEQ, get_setting
from spanledger.ledger.store.db.statements import select_in, summed
from spanledger.ledger.store.queries.records import IN_ORDER, Queries, Record, StatusSums, flagged_records, records
from spanledger.ledger.store.sums import CONCERNS_SUBTOTAL, flags_by, sums_by

_BY_STATUS = (
    sums_by(tasks.c.session_id.label("owner"), tasks.c.status)
    .add_columns(
        func.max(sessions.c.tool_invocation_mode).label("mode"),
        cast(func.sum(case((tasks.c.nested == 0, tasks.c.duration_ms))), BigInteger).label("wall_time_ms"),
        func.count(case((tasks.c.tool_invocation_mode != sessions.c.tool_invocation_mode, 1))).label("anomalous_value"),
        func.count(case((tasks.c.nested == 1, 1))).label("nested_count"),
        *map(summed, tasks.c["call_count", "fallback_count", "elapsed_ms"]),
    )
    .outerjoin_from(tasks, sessions, sessions.c.session_id == tasks.c.session_id)  # its row may lag behind its tasks
)
_FLAGS = flags_by(tasks.c.session_id, tasks.c.status)
_ROUNDS = select(rounds, traces.c.trace_id).join(traces, traces.c.id == rounds.c.trace)


class TurnSums(StatusSums):
    mode: str | None
    call_count: int
    fallback_count: int
    elapsed_ms: int
    wall_time_ms: int | None
    anomalous_value: int
    nested_count: int


class TurnRecord(Record):
    """The fields of a session's task that give it its turn number."""

    id: int
    task_id: str
    trace: int
    status: str
    started_ns: int
    nested: int


class RoundRecord(Record):
    trace_id: bytes
    task_id: str
    round_id: str
    span_ids: str
    """The call's spans, each as `trace/span`, with spaces between them."""
    started_ns: int
    round_index: int
    ttft_ms: int | None
    elapsed_ms: int | None
    prompt_tokens: int | None
    completion_tokens: int | None
    total_tokens: int | None
    cached_tokens: int | None
    had_event: int
    retracted: int


def _rounds_of(session_id: str) -> list[ColumnElement[bool]]:
    return [rounds.c.session_id == session_id, rounds.c.retracted == 0]


class SessionQueries(Queries):
    def most_recent(self, limit: int, offset: int) -> list[str]:
        query = select(sessions.c.session_id).order_by(sessions.c.last_turn_ns.desc(), sessions.c.session_id)
        return list(self._connection.scalars(query.limit(limit).offset(offset)))

    def by_status(self, session_ids: Sequence[str]) -> list[TurnSums]:
        rows = select_in(self._connection, _BY_STATUS, tasks.c.session_id, session_ids)
        return flagged_records(TurnSums, rows, select_in(self._connection, _FLAGS, tasks.c.session_id, session_ids))

    def turns(self, session_id: str) -> list[TurnRecord]:
        """Returns all the session's tasks, in time order."""
        query = select(*(tasks.c[name] for name in TurnRecord.__struct_fields__)).where(
            tasks.c.session_id == session_id
        )
        return [TurnRecord(*row) for row in self._connection.execute(query.order_by(*IN_ORDER))]

    def round_count(self, session_id: str) -> int:
        return self._connection.scalar(select(func.count()).where(*_rounds_of(session_id))) or 0

    def latest_rounds(self, session_id: str, limit: int, offset: int) -> list[RoundRecord]:
        order = (rounds.c.started_ns.desc(), rounds.c.round_index.desc(), rounds.c.round_id)
        query = _ROUNDS.where(*_rounds_of(session_id)).order_by(*order).limit(limit).offset(offset)
        return records(RoundRecord, self._connection.execute(query).all())

    def unpriced_models(self, session_id: str) -> list[str | None]:
        query = select(subtotals.c.model).distinct().select_from(SUBTOTALS_OF_TASKS.join(flags, CONCERNS_SUBTOTAL))
        query = query.where(tasks.c.session_id == session_id, flags.c.flag == "unpriced_calls")
        return list(self._connection.scalars(query))


class RoundQueries(Queries):
    """The feed of rounds. A cursor is a position in it."""

    def latest_cursor(self) -> int:
        return int(get_setting(self._connection, LAST_ROUND_SEQ) or 0)

    def changed_sessions(self, cursor: int) -> list[str]:
        # With DISTINCT, SQLite would walk the primary key and not the index on `seq`.
        return list(set(self._connection.scalars(select(rounds.c.session_id).where(rounds.c.seq > cursor))))

    def changed(self, session_id: str | None, cursor: int | None) -> list[RoundRecord]:
        """Returns the rounds changed since the cursor, or without one all so far. A session of None means any."""
        conditions: list[ColumnElement[bool]] = [rounds.c.seq > (cursor or NOT_IN_FEED)]
        if cursor is None:
            conditions.append(rounds.c.retracted == 0)
        if session_id is not None:
            conditions.append(rounds.c.session_id == session_id)
        query = _ROUNDS.where(*conditions)
        rows = self._connection.execute(query.order_by(rounds.c.started_ns, rounds.c.round_index)).all()
        return records(RoundRecord, rows)
