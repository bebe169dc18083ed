"""Which sums are out of date. Settlers only add to this list, so they never wait for each other here."""

import time
from collections.abc import Collection, Iterable
from typing import Any

import msgspec
from sqlalchemy import (
    BigInteger,
    Column,
    ColumnElement,
    Connection,
    Insert,
    Select,
    Table,
    bindparam,
    case,
    func,
    select,
    tuple_,
    union_all,
)

from spanledger.ledger.accounting.tasks.subtotals import NS_PER_DAY
from spanledger.ledger.store.db import schema
from spanledger.ledger.store.db.database import Database
from spanledger.ledger.store.db.schema import (
    BLOCK_SIZE,
    blocks,
    day_blocks,
    rounds,
    run_blocks,
    sessions,
    stale_sums,
    subtotals,
    tasks,
)
from spanledger.ledger.store.db.settings import LAST_BLOCK_VERSION, LAST_ROUND_SEQ, get_setting, put_setting
from spanledger.ledger.store.db.statements import batches, delete_in, insert_rows, rounded_down, row_type, select_in
from spanledger.ledger.store.sums.lines import SUBTOTALS_OF_TASKS, added_up, flags_by, lines_of, regrouped, sums_by

# JOINED Which sums are out of date. Settlers only add to this list, so they never wait for each other here.


_MARKS_AT_ONCE = 100


class Stale(msgspec.Struct, array_like=True):
    blocks: set[int] = set()
    run_ids: set[str] = set()
    session_ids: set[str] = set()


def mark(connection: Connection, task_keys: Iterable[int], *, run_ids: set[str], session_ids: set[str]) -> None:
    stale = Stale({key // BLOCK_SIZE for key in task_keys}, run_ids, session_ids)
    connection.execute(stale_sums.insert(), {"body": msgspec.msgpack.encode(stale)})


def take(connection: Connection) -> tuple[Stale, int] | None:
    """The oldest marks as one, and the number of the last. They come back if the transaction fails."""
    marks = connection.execute(select(stale_sums).order_by(stale_sums.c.id).limit(_MARKS_AT_ONCE)).all()
    if not marks:
        return None
    connection.execute(stale_sums.delete().where(stale_sums.c.id.in_([row.id for row in marks])))
    joined = Stale()
    for row in marks:
        one = msgspec.msgpack.decode(row.body, type=Stale)
        joined.blocks |= one.blocks
        joined.run_ids |= one.run_ids
        joined.session_ids |= one.session_ids
    return joined, marks[-1].id


# JOINED Bringing the sums up to date. One process does so at a time, which also gives changes their order.


BLOCK = bindparam("block", type_=BigInteger)
KEYS: Any = bindparam("keys", expanding=True)


def _in_block(*task_keys: ColumnElement[Any]) -> list[ColumnElement[bool]]:
    """PostgreSQL does not carry a range over to the other side of a join, so each side names it."""
    return [(key >= BLOCK * schema.BLOCK_SIZE) & (key < (BLOCK + 1) * schema.BLOCK_SIZE) for key in task_keys]


def _filling(table: Table, sums: Select[Any]) -> Insert:
    return table.insert().from_select(sums.selected_columns.keys(), sums)


def _filling_a_block(table: Table, sums: Select[Any]) -> Insert:
    return _filling(table, sums.add_columns(BLOCK.label("block")))


# Runs, by status and by model.
_STATUS = tasks.c["run_id", "status"]
_MODEL = {"run_id": tasks.c.run_id, "provider": subtotals.c.provider, "model": subtotals.c.model}
_OF_MODELS = [*_in_block(tasks.c.id, subtotals.c.task), subtotals.c.kind == "model"]
_FILL_RUN_BLOCKS = (
    _filling_a_block(run_blocks, sums_by(*_STATUS).where(*_in_block(tasks.c.id))),
    _filling_a_block(schema.flag_blocks, flags_by(*_STATUS).where(*_in_block(tasks.c.id, schema.flags.c.task))),
    _filling_a_block(schema.model_blocks, added_up(lines_of(SUBTOTALS_OF_TASKS, _MODEL, _OF_MODELS))),
)
_STARTS = union_all(
    select(run_blocks.c.run_id, run_blocks.c.started_ns).where(run_blocks.c.run_id.in_(KEYS)),
    select(schema.run_events.c.run_id, schema.run_events.c.at_ns).where(schema.run_events.c.run_id.in_(KEYS)),
).subquery()
_FILL_RUNS = _filling(
    schema.runs, select(_STARTS.c.run_id, func.min(_STARTS.c.started_ns).label("started_ns")).group_by(_STARTS.c.run_id)
)


# Spend by day, model, provider, service and environment, so that those questions need not read every task.
_CELL = {
    "started_ns": rounded_down(subtotals.c.started_ns, NS_PER_DAY),
    "shape": tasks.c.shape,
    **{name: subtotals.c[name] for name in schema.DAILY_KEYS},
}
_FILL_DAY_BLOCK = _filling_a_block(
    day_blocks, added_up(lines_of(SUBTOTALS_OF_TASKS, _CELL, _in_block(tasks.c.id, subtotals.c.task)))
)
_FILL_DAYS = _filling(
    schema.days,
    regrouped(day_blocks, *(day_blocks.c[name] for name in _CELL))
    .add_columns(func.min(day_blocks.c.block).label("first_block"), func.max(day_blocks.c.block).label("last_block"))
    .where(day_blocks.c.started_ns.in_(KEYS)),
)


# The list of sessions. A session keeps the first mode that was stored for it.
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


_BlockRow = row_type(blocks)
_ROUND = (rounds.c.session_id, rounds.c.round_id)
_WAITING_ROUNDS = select(*_ROUND).where(rounds.c.seq == schema.NOT_IN_FEED)
_WHAT_IS_STALE = select(select(func.max(schema.stale_sums.c.id)).scalar_subquery(), _WAITING_ROUNDS.exists())


def what_is_stale(connection: Connection) -> tuple[int | None, bool]:
    """The number of the last mark, and whether rounds wait to join the feed."""
    last_mark, rounds_wait = connection.execute(_WHAT_IS_STALE).one()
    return last_mark, bool(rounds_wait)


def refresh_sums(database: Database, *, up_to_mark: int) -> float:
    """Returns the seconds that it took, without those spent waiting for another process."""
    took_s, reached = 0.0, 0
    while reached < up_to_mark:
        with database.summing(one_snapshot=True) as connection:
            began = time.monotonic()
            if (taken := take(connection)) is None:
                break
            changed, reached = taken
            _update_runs_and_days(connection, changed.blocks, changed.run_ids)
            _update_sessions(connection, changed.session_ids)
            _advance_blocks(connection, changed.blocks)
        took_s += time.monotonic() - began
    return took_s


def _update_runs_and_days(connection: Connection, changed: set[int], run_ids: set[str]) -> None:
    days_before = _days_in(connection, changed)
    for fill in (*_FILL_RUN_BLOCKS, _FILL_DAY_BLOCK):
        table: Any = fill.table
        delete_in(connection, table.c.block, changed)
        for block in changed:
            connection.execute(fill, {"block": block})
    _refill(connection, _FILL_RUNS, schema.runs.c.run_id, run_ids)
    _refill(connection, _FILL_DAYS, schema.days.c.started_ns, days_before | _days_in(connection, changed))


def _days_in(connection: Connection, changed: set[int]) -> set[int]:
    query = select(day_blocks.c.started_ns).distinct()
    return {row.started_ns for row in select_in(connection, query, day_blocks.c.block, changed)}


def _refill(connection: Connection, fill: Insert, column: Column[Any], keys: Collection[Any]) -> None:
    """`fill` takes them as `KEYS`."""
    delete_in(connection, column, keys)
    for batch in batches(keys):
        connection.execute(fill, {"keys": batch})


def _update_sessions(connection: Connection, ids: set[str]) -> None:
    found = select_in(connection, _SESSIONS, tasks.c.session_id, ids)
    delete_in(connection, sessions.c.session_id, ids)
    rows = [_SessionRow(session_id=one, last_turn_ns=at_ns, tool_invocation_mode=mode) for one, at_ns, mode in found]
    insert_rows(connection, sessions, rows)


def _advance_blocks(connection: Connection, changed: set[int]) -> None:
    last, now_ns = int(get_setting(connection, LAST_BLOCK_VERSION) or 0), time.time_ns()
    delete_in(connection, blocks.c.block, changed)
    numbered = enumerate(sorted(changed), last + 1)
    insert_rows(connection, blocks, [_BlockRow(block=block, version=at, changed_ns=now_ns) for at, block in numbered])
    put_setting(connection, LAST_BLOCK_VERSION, last + len(changed))


def advance_round_feed(database: Database) -> None:
    """A round that a settler is replacing just now joins the next time."""
    waiting = _WAITING_ROUNDS.with_for_update(skip_locked=True)
    with database.summing(one_snapshot=False) as connection:
        seq = int(get_setting(connection, LAST_ROUND_SEQ) or 0) + 1
        if connection.execute(rounds.update().where(tuple_(*_ROUND).in_(waiting)).values(seq=seq)).rowcount:
            put_setting(connection, LAST_ROUND_SEQ, seq)
