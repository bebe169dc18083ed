"""Going through any number of traces with little memory. A page's rows can be given to `in_transactions`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from sqlalchemy import Connection, select, tuple_

from spanledger.ledger.store.db.schema import traces
from spanledger.ledger.store.db.statements import batches, select_in

Reading = Callable[[], AbstractContextManager[Connection]]
Pages = Iterator[list[Any]]

_PAGE = 5_000
_TRACES = select(*traces.c["id", "received", "is_set_aside", "run_id", "session_id", "started_ns", "touched_ns"])


def pages_where(reading: Reading, *conditions: Any, by: str | None = None) -> Pages:
    """`by` is the time that leads the index which serves the conditions."""
    order = traces.c[by, "id"] if by else traces.c["id",]
    query, after = _TRACES.where(*conditions).order_by(*order).limit(_PAGE), [-1] * len(order)
    while True:
        with reading() as connection:
            page = list(connection.execute(query.where(tuple_(*order) > tuple(after))))
        yield page
        if len(page) < _PAGE:
            return
        after = [getattr(page[-1], column.name) for column in order]


def pages_of(reading: Reading, keys: Iterable[int]) -> Pages:
    """In this order."""
    for some in batches(keys, _PAGE):
        with reading() as connection:
            rows = {row.id: row for row in select_in(connection, _TRACES, traces.c.id, some)}
        yield [rows[key] for key in some if key in rows]
