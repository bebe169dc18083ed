"""Settling and pricing stored facts again."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, func, select

from spanledger.ledger.store.db.database import Database, retry_while_busy
from spanledger.ledger.store.db.payers import SUBTOTALS_OF_TASKS
from spanledger.ledger.store.db.schema import calls, subtotals, tasks, traces
from spanledger.ledger.store.maintenance.selection import pages_where
from spanledger.ledger.store.queries.records import groups_from
from spanledger.ledger.store.settle.scheduler import in_transactions
from spanledger.ledger.store.settle.settler import Settler
from spanledger.ledger.store.sums import added_up, lines_of
from spanledger.ledger.sums import Sums

SumsByModel = dict[tuple[str | None, str | None], Sums]
"""Sums keyed by provider and model."""


class RebuildResult(NamedTuple):
    traces: int
    before: SumsByModel
    """The sums of the rebuilt traces alone, so that spans which arrive meanwhile do not pass for a change."""
    after: SumsByModel


def rebuild(
    database: Database, settler: Settler, progress: Callable[[int, int], None], since_ns: int | None
) -> RebuildResult:
    """Settles stored traces afresh in short transactions, so that the ledger stays usable and complete meanwhile."""
    with database.reading() as connection:
        chosen = _conditions_on_traces(connection, since_ns)
        total = connection.scalar(select(func.count()).select_from(traces).where(*chosen)) or 0
        before = _sums(connection, chosen)
    done = 0
    for page in pages_where(database.reading, *chosen) if total else ():
        progress(done, total)
        for versions in in_transactions(page):
            retry_while_busy(partial(settler.settle, versions, afresh=True))
            done += len(versions)
            progress(done, total)
    with database.reading() as connection:
        return RebuildResult(done, before, _sums(connection, chosen))


def _conditions_on_traces(connection: Connection, since_ns: int | None) -> list[ColumnElement[bool]]:
    """Selects the traces stored so far. With `since_ns`, only those with a model call that began then or later."""
    if since_ns is None:
        return [traces.c.relevant == 1, traces.c.id <= (connection.scalar(select(func.max(traces.c.id))) or 0)]
    own = tasks.alias()
    recent = (calls.c.task == own.c.id, calls.c.is_tool == 0, calls.c.started_ns >= since_ns)
    first, last = connection.execute(select(func.min(own.c.trace), func.max(own.c.trace)).where(*recent)).one()
    has_recent_call = select(own.c.id).where(own.c.trace == traces.c.id, *recent).correlate(traces).exists()
    return [traces.c.id.between(first or 0, last or 0), has_recent_call]


def _sums(connection: Connection, chosen: list[ColumnElement[bool]]) -> SumsByModel:
    keys = {"provider": subtotals.c.provider, "model": subtotals.c.model}
    spend = SUBTOTALS_OF_TASKS.join(traces, traces.c.id == tasks.c.trace)
    lines = connection.execute(added_up(lines_of(spend, keys, [*chosen, subtotals.c.kind == "model"])))
    return {group.keys: group.sums for group in groups_from(lines)}
