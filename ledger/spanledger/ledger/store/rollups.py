"""Runs and sessions, recomputed from the usage rows that changed. Nothing is ever incremented."""

from collections.abc import Iterable
from typing import Any

from sqlalchemy import BigInteger, ColumnElement, Connection, Double, bindparam, cast, func, select, text, union_all

from spanledger.ledger.accounting.tasks import Task
from spanledger.ledger.store.bulk import batches, delete_in, insert_rows, select_in
from spanledger.ledger.store.schema import (
    HAS_MODEL_CALLS,
    SUMS,
    TASK_GAPS,
    model_blocks,
    run_blocks,
    run_events,
    runs,
    sessions,
    subtotals,
    tasks,
)

BLOCK_SIZE = 256


def summed(column: ColumnElement[Any]) -> ColumnElement[Any]:
    """Money is summed as a double, which cannot overflow and is exact to the nano-dollar up to $9 million."""
    if str(column.key).endswith("_nanos"):
        return func.sum(cast(column, Double)).label(column.key)
    return cast(func.sum(column), BigInteger).label(column.key)


_FIRST_ID = bindparam("block", type_=BigInteger) * BLOCK_SIZE
_BLOCK_SUMS = (
    select(
        bindparam("block", type_=BigInteger).label("block"),
        tasks.c.run_id,
        tasks.c.status,
        func.count().label("task_count"),
        func.min(tasks.c.started_ns).label("started_ns"),
        func.max(tasks.c.ended_ns).label("ended_ns"),
        func.count(tasks.c.duration_ms).label("timed_count"),
        *(summed(tasks.c[name]) for name in ("duration_ms", "total_tokens", *SUMS, *TASK_GAPS)),
    )
    .where(tasks.c.id >= _FIRST_ID, tasks.c.id < _FIRST_ID + BLOCK_SIZE)
    .group_by(tasks.c.run_id, tasks.c.status)
)
_BY_MODEL = (subtotals.c.run_id, subtotals.c.provider, subtotals.c.model)
_MODEL_SUMS = (
    select(
        bindparam("block", type_=BigInteger).label("block"), *_BY_MODEL, *(summed(subtotals.c[name]) for name in SUMS)
    )
    .where(subtotals.c.task >= _FIRST_ID, subtotals.c.task < _FIRST_ID + BLOCK_SIZE, text(HAS_MODEL_CALLS))
    .group_by(*_BY_MODEL)
)
_FILL_BLOCK = {
    table: table.insert().from_select(sums.selected_columns.keys(), sums)
    for table, sums in ((run_blocks, _BLOCK_SUMS), (model_blocks, _MODEL_SUMS))
}

_RUN_IDS: Any = bindparam("run_ids", expanding=True)
_STARTS = union_all(
    select(run_blocks.c.run_id, run_blocks.c.started_ns).where(run_blocks.c.run_id.in_(_RUN_IDS)),
    select(run_events.c.run_id, run_events.c.at_ns).where(run_events.c.run_id.in_(_RUN_IDS)),
).subquery()
_FILL_RUNS = runs.insert().from_select(
    ["run_id", "started_ns"], select(_STARTS.c.run_id, func.min(_STARTS.c.started_ns)).group_by(_STARTS.c.run_id)
)


def update_runs(connection: Connection, task_keys: Iterable[int], run_ids: set[str]) -> None:
    blocks = {key // BLOCK_SIZE for key in task_keys}
    for table, fill in _FILL_BLOCK.items():
        delete_in(connection, table.c.block, blocks)
        for block in blocks:
            connection.execute(fill, {"block": block})
    delete_in(connection, runs.c.run_id, run_ids)
    for batch in batches(run_ids):
        connection.execute(_FILL_RUNS, {"run_ids": batch})


def update_sessions(connection: Connection, settled: list[Task], before: dict[str, Any]) -> int:
    """A session's mode is stored once. Returns how many turns newly declare another."""
    turns = sorted((task for task in settled if task.session_id), key=lambda task: (task.started_ns, task.task_id))
    ids = {task.session_id for task in turns} | {row.session_id for row in before.values() if row.session_id}
    query = select(sessions.c.session_id, sessions.c.tool_invocation_mode)
    modes = {session_id: mode for session_id, mode in select_in(connection, query, sessions.c.session_id, ids) if mode}
    conflicts = 0
    for turn in turns:
        if mode := turn.labels.tool_invocation_mode:
            known = turn.task_id in before and before[turn.task_id].tool_invocation_mode == mode
            conflicts += modes.setdefault(turn.session_id, mode) != mode and not known
    latest = select(tasks.c.session_id, func.max(tasks.c.started_ns)).group_by(tasks.c.session_id)
    delete_in(connection, sessions.c.session_id, ids)
    found = select_in(connection, latest, tasks.c.session_id, ids)
    insert_rows(connection, sessions, [(session_id, at_ns, modes.get(session_id)) for session_id, at_ns in found])
    return conflicts
