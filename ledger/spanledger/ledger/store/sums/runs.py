"""Runs, by status and by model."""

from typing import Any

from sqlalchemy import Connection, bindparam, func, select, union_all

from spanledger.ledger.figures import FIGURES
from spanledger.ledger.store.db.bulk import batches, delete_in
from spanledger.ledger.store.db.expressions import summed
from spanledger.ledger.store.db.schema import (
    flag_blocks,
    flags,
    model_blocks,
    run_blocks,
    run_events,
    runs,
    subtotals,
    tasks,
)
from spanledger.ledger.store.sums.blocks import filling, filling_a_block, in_block, refill
from spanledger.ledger.store.sums.lines import SUBTOTALS_OF_TASKS, added_up, flags_by, lines_of

_FILL_BY_STATUS = filling_a_block(
    run_blocks,
    select(
        tasks.c.run_id,
        tasks.c.status,
        func.count().label("task_count"),
        func.min(tasks.c.started_ns).label("started_ns"),
        func.max(tasks.c.ended_ns).label("ended_ns"),
        func.count(tasks.c.duration_ms).label("timed_count"),
        *(summed(tasks.c[name]) for name in ("duration_ms", *FIGURES)),
    )
    .where(*in_block(tasks.c.id))
    .group_by(tasks.c.run_id, tasks.c.status),
)
_FILL_FLAGS = filling_a_block(
    flag_blocks, flags_by(tasks.c.run_id, tasks.c.status).where(*in_block(tasks.c.id, flags.c.task))
)
_MODEL = {"run_id": tasks.c.run_id, "provider": subtotals.c.provider, "model": subtotals.c.model}
_OF_MODELS = [*in_block(tasks.c.id, subtotals.c.task), subtotals.c.kind == "model"]
_FILL_BY_MODEL = filling_a_block(model_blocks, added_up(lines_of(SUBTOTALS_OF_TASKS, _MODEL, _OF_MODELS)))

_RUN_IDS: Any = bindparam("run_ids", expanding=True)
_STARTS = union_all(
    select(run_blocks.c.run_id, run_blocks.c.started_ns).where(run_blocks.c.run_id.in_(_RUN_IDS)),
    select(run_events.c.run_id, run_events.c.at_ns).where(run_events.c.run_id.in_(_RUN_IDS)),
).subquery()
_FILL_RUNS = filling(
    runs, select(_STARTS.c.run_id, func.min(_STARTS.c.started_ns).label("started_ns")).group_by(_STARTS.c.run_id)
)


def update_runs(connection: Connection, blocks: set[int], run_ids: set[str]) -> None:
    for fill in (_FILL_BY_STATUS, _FILL_FLAGS, _FILL_BY_MODEL):
        refill(connection, fill, blocks)
    delete_in(connection, runs.c.run_id, run_ids)
    for batch in batches(run_ids):
        connection.execute(_FILL_RUNS, {"run_ids": batch})
