"""Runs, by status and by model."""

from sqlalchemy import Connection, func, select, union_all

from spanledger.ledger.store.db import schema
from spanledger.ledger.store.db.schema import flags, run_blocks, run_events, runs, subtotals, tasks
from spanledger.ledger.store.sums.blocks import KEYS, filling, filling_a_block, in_block, refill, refill_blocks
from spanledger.ledger.store.sums.lines import SUBTOTALS_OF_TASKS, added_up, flags_by, lines_of, sums_by

_STATUS = tasks.c["run_id", "status"]
_MODEL = {"run_id": tasks.c.run_id, "provider": subtotals.c.provider, "model": subtotals.c.model}
_OF_MODELS = [*in_block(tasks.c.id, subtotals.c.task), subtotals.c.kind == "model"]
_FILL_BLOCKS = (
    filling_a_block(run_blocks, sums_by(*_STATUS).where(*in_block(tasks.c.id))),
    filling_a_block(schema.flag_blocks, flags_by(*_STATUS).where(*in_block(tasks.c.id, flags.c.task))),
    filling_a_block(schema.model_blocks, added_up(lines_of(SUBTOTALS_OF_TASKS, _MODEL, _OF_MODELS))),
)
_STARTS = union_all(
    select(run_blocks.c.run_id, run_blocks.c.started_ns).where(run_blocks.c.run_id.in_(KEYS)),
    select(run_events.c.run_id, run_events.c.at_ns).where(run_events.c.run_id.in_(KEYS)),
).subquery()
_FILL_RUNS = filling(
    runs, select(_STARTS.c.run_id, func.min(_STARTS.c.started_ns).label("started_ns")).group_by(_STARTS.c.run_id)
)


def update_runs(connection: Connection, blocks: set[int], run_ids: set[str]) -> None:
    for fill in _FILL_BLOCKS:
        refill_blocks(connection, fill, blocks)
    refill(connection, _FILL_RUNS, runs.c.run_id, run_ids)
