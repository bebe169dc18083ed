"""Totals in SQL, in any grouping, and the stored sums for runs, sessions and days that are made from them.

Totals come as lines, so that no query or table needs a column for each flag. A line holds a group's keys, a `flag`, a
`count` and the figures. The line whose flag is NULL has the figures, and the number of tasks as its count. Each other
line has the count of one flag, and no figures.

Stored sums are recomputed after settling, never incremented. Settlers only add marks that say what is stale, so they
never wait for each other here. One process at a time refreshes the sums, which also gives changes their order.
"""

import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import msgspec
from sqlalchemy import (
    BigInteger,
    Column,
    ColumnElement,
    Connection,
    FromClause,
    Insert,
    Select,
    Table,
    Text,
    bindparam,
    case,
    cast,
    func,
    null,
    select,
    tuple_,
    union_all,
)

from spanledger.ledger.budgets import NS_PER_DAY
from spanledger.ledger.figures import FIGURES
from spanledger.ledger.store.balances import budgeted_dimensions, refresh_balances
from spanledger.ledger.store.db import schema
from spanledger.ledger.store.db.database import Database
from spanledger.ledger.store.db.payers import SUBTOTALS_OF_TASKS
from spanledger.ledger.store.db.schema import (
    BLOCK_SIZE,
    WHOLE_TASK,
    blocks,
    day_blocks,
    flags,
    rounds,
    run_blocks,
    sessions,
    stale_sums,
    subtotals,
    tasks,
    waste,
)
from spanledger.ledger.store.db.settings import LAST_BLOCK_VERSION, LAST_ROUND_SEQ, get_setting, put_setting
from spanledger.ledger.store.db.statements import (
    batches,
    delete_in,
    insert_rows,
    rounded_down,
    row_type,
    select_in,
    summed,
)

_GroupBy = Mapping[str, ColumnElement[Any]]
"""The expressions to group by, under the names that the lines give them."""

CONCERNS_SUBTOTAL = (flags.c.task == subtotals.c.task) & (
    (flags.c.position == subtotals.c.position) | (flags.c.position == WHOLE_TASK)
)
WASTE_OF_SUBTOTAL = (waste.c.task == subtotals.c.task) & (waste.c.position == subtotals.c.position)
WASTE_OF_TASKS = waste.join(subtotals, WASTE_OF_SUBTOTAL).join(tasks, tasks.c.id == waste.c.task)
_NO_FIGURES = [cast(null(), BigInteger).label(name) for name in FIGURES]

_MARKS_AT_ONCE = 100
_BLOCK = bindparam("block", type_=BigInteger)
_KEYS: Any = bindparam("keys", expanding=True)


class _StaleMark(msgspec.Struct, array_like=True):
    """What one transaction made stale. It is stored in `stale_sums`, so the order of its fields is the format."""

    blocks: set[int] = set()
    run_ids: set[str] = set()
    session_ids: set[str] = set()


def lines_of(
    source: FromClause,
    keys: _GroupBy,
    conditions: Sequence[Any],
    *,
    counted_elsewhere: ColumnElement[bool] | None = None,
) -> list[Select[Any]]:
    """Queries for the lines of the subtotals in `source`. A task or a flag counts once in each group that it is in.

    Subtotals that are `counted_elsewhere` add nothing, and nor does a task or a flag that has one in the same group.
    """
    task_count: ColumnElement[Any] = func.count(subtotals.c.task.distinct())
    figures: list[ColumnElement[Any]] = [subtotals.c[name] for name in FIGURES]
    of_flags = flags_of(source, keys, conditions).add_columns(*_NO_FIGURES)
    if counted_elsewhere is not None:
        task_count -= func.count(case((counted_elsewhere, subtotals.c.task)).distinct())
        figures = [case((~counted_elsewhere, subtotals.c[name])).label(name) for name in FIGURES]
        of_flags = of_flags.having(func.count(case((counted_elsewhere, 1))) == 0)
    columns = (cast(null(), Text).label("flag"), task_count.label("count"), *map(summed, figures))
    return [grouped(source, keys, conditions, *columns), of_flags]


def flags_of(source: FromClause, keys: _GroupBy, conditions: Sequence[Any]) -> Select[Any]:
    """Selects each raised flag and its count, once for every group that holds a subtotal which it concerns."""
    query = grouped(source.join(flags, CONCERNS_SUBTOTAL), keys, conditions, flags.c.flag, flags.c.count)
    return query.group_by(*flags.primary_key)


def grouped(source: FromClause, keys: _GroupBy, conditions: Sequence[Any], *columns: ColumnElement[Any]) -> Select[Any]:
    named = (key.label(name) for name, key in keys.items())
    return select(*named, *columns).select_from(source).where(*conditions).group_by(*keys.values())


def added_up(parts: Iterable[Select[Any]]) -> Select[Any]:
    """Combines queries for lines into one that gives a single line for each group and flag."""
    lines = union_all(*parts).subquery()
    return regrouped(lines, *list(lines.c)[: -2 - len(FIGURES)])


def regrouped(lines: FromClause, *keys: ColumnElement[Any]) -> Select[Any]:
    """Adds up lines by these keys. No two lines of a group and flag may hold the same task."""
    sums = (summed(lines.c[name]) for name in ("count", *FIGURES))
    return select(*keys, lines.c.flag, *sums).group_by(*keys, lines.c.flag)


def sums_by(*keys: ColumnElement[Any]) -> Select[Any]:
    """Selects the figures of groups of whole tasks, from the tasks' own rows. `flags_by` gives their flags."""
    return select(
        *keys,
        func.count().label("task_count"),
        func.count(tasks.c.duration_ms).label("timed_count"),
        func.min(tasks.c.started_ns).label("started_ns"),
        func.max(tasks.c.ended_ns).label("ended_ns"),
        *(summed(tasks.c[name]) for name in ("duration_ms", *FIGURES)),
    ).group_by(*keys)


def flags_by(*keys: ColumnElement[Any]) -> Select[Any]:
    """Selects the keys, a flag and its count, for groups of whole tasks."""
    query = select(*keys, flags.c.flag, summed(flags.c.count)).join_from(tasks, flags, flags.c.task == tasks.c.id)
    return query.group_by(*keys, flags.c.flag)


def waste_by(rows: FromClause, source: FromClause, keys: _GroupBy, conditions: Sequence[Any]) -> Select[Any]:
    """Adds up rows of waste, or sums of them, by their finding and kind and by these keys."""
    showing = rows.c.last_task if "last_task" in rows.c else case((rows.c.call_count > 0, rows.c.task), else_=0)
    last_task = func.max(showing).label("last_task")
    sums = (*(summed(rows.c[name]) for name in schema.WASTE_SUMS), func.min(rows.c.place).label("place"), last_task)
    return grouped(source, {"finding": rows.c.finding, "kind_json": rows.c.kind_json, **keys}, conditions, *sums)


def _in_block(*task_keys: ColumnElement[Any]) -> list[ColumnElement[bool]]:
    """Limits each column to one block, since PostgreSQL does not carry a range over to the other side of a join."""
    return [(key >= _BLOCK * BLOCK_SIZE) & (key < (_BLOCK + 1) * BLOCK_SIZE) for key in task_keys]


def _insert_from(table: Table, sums: Select[Any]) -> Insert:
    return table.insert().from_select(sums.selected_columns.keys(), sums)


def _insert_block_from(table: Table, sums: Select[Any]) -> Insert:
    return _insert_from(table, sums.add_columns(_BLOCK.label("block")))


# Runs, by status and by model.
_STATUS = tasks.c["run_id", "status"]
_MODEL = {"run_id": tasks.c.run_id, "provider": subtotals.c.provider, "model": subtotals.c.model}
_OF_MODELS = [*_in_block(tasks.c.id, subtotals.c.task), subtotals.c.kind == "model"]
_FILL_RUN_BLOCKS = (
    _insert_block_from(run_blocks, sums_by(*_STATUS).where(*_in_block(tasks.c.id))),
    _insert_block_from(schema.flag_blocks, flags_by(*_STATUS).where(*_in_block(tasks.c.id, flags.c.task))),
    _insert_block_from(schema.model_blocks, added_up(lines_of(SUBTOTALS_OF_TASKS, _MODEL, _OF_MODELS))),
)
_STARTS = union_all(
    select(run_blocks.c.run_id, run_blocks.c.started_ns).where(run_blocks.c.run_id.in_(_KEYS)),
    select(schema.run_events.c.run_id, schema.run_events.c.at_ns).where(schema.run_events.c.run_id.in_(_KEYS)),
).subquery()
_FILL_RUNS = _insert_from(
    schema.runs, select(_STARTS.c.run_id, func.min(_STARTS.c.started_ns).label("started_ns")).group_by(_STARTS.c.run_id)
)

# Spend by day, model, provider, service and environment, so that those questions need not read every task.
_CELL = {
    "started_ns": rounded_down(subtotals.c.started_ns, NS_PER_DAY),
    "shape": tasks.c.shape,
    **{name: subtotals.c[name] for name in schema.DAILY_KEYS},
}
_FILL_DAY_BLOCK = _insert_block_from(
    day_blocks, added_up(lines_of(SUBTOTALS_OF_TASKS, _CELL, _in_block(tasks.c.id, subtotals.c.task)))
)
_FILL_DAYS = _insert_from(
    schema.days,
    regrouped(day_blocks, *(day_blocks.c[name] for name in _CELL))
    .add_columns(func.min(day_blocks.c.block).label("first_block"), func.max(day_blocks.c.block).label("last_block"))
    .where(day_blocks.c.started_ns.in_(_KEYS)),
)


def _fill_waste(table: Table, names: Sequence[str], **key: ColumnElement[Any]) -> Insert:
    keys = key | {name: subtotals.c[name] for name in names}
    return _insert_block_from(
        table, waste_by(waste, WASTE_OF_TASKS, keys, _in_block(waste.c.task, subtotals.c.task, tasks.c.id))
    )


# Waste for runs and for days. Work that names no run has a run for each trace, so one table could not serve both.
_FILL_WASTE = (
    _fill_waste(schema.run_waste, schema.WASTE_KEYS, run_id=tasks.c.run_id),
    _fill_waste(schema.day_waste, schema.DAILY_WASTE_KEYS, started_ns=_CELL["started_ns"]),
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
_DECLARES_MODE = func.count(tasks.c.tool_invocation_mode) > 0
_MODE = func.coalesce(_STORED_MODE.scalar_subquery(), case((_DECLARES_MODE, _FIRST_MODE.scalar_subquery())))
_SESSIONS = select(tasks.c.session_id, func.max(tasks.c.started_ns), _MODE).group_by(tasks.c.session_id)

_BlockRow = row_type(blocks)
_ROUND = (rounds.c.session_id, rounds.c.round_id)
_WAITING_ROUNDS = select(*_ROUND).where(rounds.c.seq == schema.NOT_IN_FEED)
_WHAT_IS_STALE = select(select(func.max(stale_sums.c.id)).scalar_subquery(), _WAITING_ROUNDS.exists())


def mark_stale(connection: Connection, task_keys: Iterable[int], *, run_ids: set[str], session_ids: set[str]) -> None:
    stale = _StaleMark({key // BLOCK_SIZE for key in task_keys}, run_ids, session_ids)
    connection.execute(stale_sums.insert(), {"body": msgspec.msgpack.encode(stale)})


def what_is_stale(connection: Connection) -> tuple[int | None, bool]:
    """Returns the number of the last mark, and whether any rounds are waiting to join the feed."""
    last_mark, rounds_wait = connection.execute(_WHAT_IS_STALE).one()
    return last_mark, bool(rounds_wait)


def refresh_sums(database: Database, *, up_to_mark: int) -> float:
    """Recomputes what the marks name. Returns the seconds taken, without those spent waiting for another process."""
    took_s, reached = 0.0, 0
    while reached < up_to_mark:
        with database.summing(one_snapshot=True) as connection:
            began = time.monotonic()
            if (taken := _take_marks(connection)) is None:
                break
            changed, reached = taken
            _update_runs_and_days(connection, changed.blocks, changed.run_ids)
            refresh_balances(connection, budgeted_dimensions(connection), changed.blocks)
            _update_sessions(connection, changed.session_ids)
            _advance_block_versions(connection, changed.blocks)
        took_s += time.monotonic() - began
    return took_s


def advance_round_feed(database: Database) -> None:
    """Adds the waiting rounds to the feed. One that a settler is replacing just now joins the next time."""
    waiting = _WAITING_ROUNDS.with_for_update(skip_locked=True)
    with database.summing(one_snapshot=False) as connection:
        seq = int(get_setting(connection, LAST_ROUND_SEQ) or 0) + 1
        if connection.execute(rounds.update().where(tuple_(*_ROUND).in_(waiting)).values(seq=seq)).rowcount:
            put_setting(connection, LAST_ROUND_SEQ, seq)


def _take_marks(connection: Connection) -> tuple[_StaleMark, int] | None:
    """Deletes the oldest marks, and returns their union and the last one's number. A rollback restores them."""
    marks = connection.execute(select(stale_sums).order_by(stale_sums.c.id).limit(_MARKS_AT_ONCE)).all()
    if not marks:
        return None
    connection.execute(stale_sums.delete().where(stale_sums.c.id.in_([row.id for row in marks])))
    joined = _StaleMark()
    for row in marks:
        one = msgspec.msgpack.decode(row.body, type=_StaleMark)
        joined.blocks |= one.blocks
        joined.run_ids |= one.run_ids
        joined.session_ids |= one.session_ids
    return joined, marks[-1].id


def _update_runs_and_days(connection: Connection, changed: set[int], run_ids: set[str]) -> None:
    days_before = _days_in(connection, changed)
    for fill in (*_FILL_RUN_BLOCKS, _FILL_DAY_BLOCK, *_FILL_WASTE):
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
    """Replaces the rows with these keys. `fill` takes the keys as its parameter `_KEYS`."""
    delete_in(connection, column, keys)
    for batch in batches(keys):
        connection.execute(fill, {"keys": batch})


def _update_sessions(connection: Connection, ids: set[str]) -> None:
    found = select_in(connection, _SESSIONS, tasks.c.session_id, ids)
    delete_in(connection, sessions.c.session_id, ids)
    rows = [_SessionRow(session_id=one, last_turn_ns=at_ns, tool_invocation_mode=mode) for one, at_ns, mode in found]
    insert_rows(connection, sessions, rows)


def _advance_block_versions(connection: Connection, changed: set[int]) -> None:
    last, now_ns = int(get_setting(connection, LAST_BLOCK_VERSION) or 0), time.time_ns()
    delete_in(connection, blocks.c.block, changed)
    numbered = enumerate(sorted(changed), last + 1)
    insert_rows(connection, blocks, [_BlockRow(block=block, version=at, changed_ns=now_ns) for at, block in numbered])
    put_setting(connection, LAST_BLOCK_VERSION, last + len(changed))
