"""Settling and pricing all stored facts again."""

from collections.abc import Callable

from sqlalchemy import func, select

from spanledger.ledger.store.bulk import delete_in
from spanledger.ledger.store.chunks import find_traces
from spanledger.ledger.store.database import Database
from spanledger.ledger.store.schema import call_windows, traces
from spanledger.ledger.store.settler import Settler, in_transactions

_PAGE = 5_000


def rebuild(database: Database, settler: Settler, progress: Callable[[int, int], None]) -> int:
    """Returns the number of traces. It works in short transactions, so the ledger stays in use and whole meanwhile."""
    relevant = traces.c.relevant == 1
    with database.reading() as connection:
        total, last_key = connection.execute(select(func.count(), func.max(traces.c.id)).where(relevant)).one()
    done = after = 0
    while total:
        query = select(traces.c.id, traces.c.received).where(relevant, traces.c.id > after, traces.c.id <= last_key)
        with database.reading() as connection:
            page = connection.execute(query.order_by(traces.c.id).limit(_PAGE)).all()
        if not page:
            break
        for keys in in_transactions(page):
            with settler.transaction() as work:
                stored = find_traces(work.connection, keys)
                delete_in(work.connection, call_windows.c.trace, keys)
                for trace in stored:
                    trace.settled = 0
                work.settle(stored)
            done += len(keys)
            progress(done, total)
        after = page[-1].id
    return done
