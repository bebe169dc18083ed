"""Spend by day, model, provider, service and environment, so that those questions need not read every task."""

from sqlalchemy import Connection, func, select

from spanledger.ledger.accounting.tasks.subtotals import NS_PER_DAY
from spanledger.ledger.store.db.bulk import select_in
from spanledger.ledger.store.db.expressions import rounded_down
from spanledger.ledger.store.db.schema import DAILY_KEYS, day_blocks, days, subtotals, tasks
from spanledger.ledger.store.sums.blocks import KEYS, filling, filling_a_block, in_block, refill, refill_blocks
from spanledger.ledger.store.sums.lines import SUBTOTALS_OF_TASKS, added_up, lines_of, regrouped

_CELL = {
    "started_ns": rounded_down(subtotals.c.started_ns, NS_PER_DAY),
    "shape": tasks.c.shape,
    **{name: subtotals.c[name] for name in DAILY_KEYS},
}
_FILL_BLOCK = filling_a_block(
    day_blocks, added_up(lines_of(SUBTOTALS_OF_TASKS, _CELL, in_block(tasks.c.id, subtotals.c.task)))
)
_FILL_DAYS = filling(
    days,
    regrouped(day_blocks, *(day_blocks.c[name] for name in _CELL))
    .add_columns(func.min(day_blocks.c.block).label("first_block"), func.max(day_blocks.c.block).label("last_block"))
    .where(day_blocks.c.started_ns.in_(KEYS)),
)


def update_days(connection: Connection, blocks: set[int]) -> None:
    before = _days_in(connection, blocks)
    refill_blocks(connection, _FILL_BLOCK, blocks)
    refill(connection, _FILL_DAYS, days.c.started_ns, before | _days_in(connection, blocks))


def _days_in(connection: Connection, blocks: set[int]) -> set[int]:
    query = select(day_blocks.c.started_ns).distinct()
    return {row.started_ns for row in select_in(connection, query, day_blocks.c.block, blocks)}
