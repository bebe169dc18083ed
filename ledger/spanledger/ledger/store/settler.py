"""When dirty traces are settled: before every read, and between reads as time allows."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from sqlalchemy import Connection, func, select, text

from spanledger.ledger.counters import LiveCounters
from spanledger.ledger.pricing.book import PriceBook
from spanledger.ledger.pricing.price_file import parse_price_file
from spanledger.ledger.store.chunks import find_traces
from spanledger.ledger.store.database import Database
from spanledger.ledger.store.schema import IS_DIRTY, traces
from spanledger.ledger.store.settings import PRICE_FILE, get_setting
from spanledger.ledger.store.settling import Remembered, Settling

SPANS_PER_TRANSACTION = 5_000
MAX_REMEMBERED_SPANS = 50_000  # beside those of the latest long trace
REST_PER_WORK = 10  # unless a reader asks, a long trace rests this many times as long as it took

_DIRTY = select(traces.c.id, traces.c.received, traces.c.settled).where(text(IS_DIRTY)).order_by(traces.c.id)
_BACKLOG = select(func.sum(traces.c.received - traces.c.settled)).where(text(IS_DIRTY))


class Settler:
    def __init__(self, database: Database, counters: LiveCounters) -> None:
        self._database, self.counters = database, counters
        self._prices = PriceBook()
        self._growing: Remembered = {}
        self._resting_until: dict[int, float] = {}

    def backlog(self) -> int:
        with self._database.reading() as connection:
            return int(connection.scalar(_BACKLOG) or 0)

    def catch_up(self, *, let_long_traces_rest: bool = False) -> bool:
        """Settle all that was stored before this call. False if a long trace was left to rest."""
        with self._database.reading() as connection:
            dirty = connection.execute(_DIRTY).all()
        now = time.monotonic()
        resting = self._resting_until = {key: until for key, until in list(self._resting_until.items()) if until > now}
        due = [row for row in dirty if not (let_long_traces_rest and row.id in resting)]
        for versions in in_transactions(due):
            with self.transaction() as work:
                stored = find_traces(work.connection, versions)
                work.settle([trace for trace in stored if trace.settled < versions[trace.key]])
        return len(due) == len(dirty)

    @contextmanager
    def transaction(self) -> Iterator[Settling]:
        began = time.monotonic()
        with self._database.settling() as connection:
            work = Settling(connection, self._current_prices(connection), self._growing)
            yield work
        self.counters.add(anomalous_value=work.mode_conflicts)
        now = time.monotonic()
        self._resting_until.update(dict.fromkeys(work.long_traces, now + (now - began) * REST_PER_WORK))
        self._remember(work.grown)

    def _current_prices(self, connection: Connection) -> PriceBook:
        """The price file lives in the database, so that every process prices alike."""
        if (stored := get_setting(connection, PRICE_FILE)) != self._prices.own.text:
            self._prices, self._growing = PriceBook(parse_price_file(stored)), {}
        return self._prices

    def _remember(self, grown: Remembered) -> None:
        """Only after the commit, since the next incremental step builds on the rows that this one wrote."""
        self._growing.update(grown)
        spans = 0
        for key, (version, _) in reversed(list(self._growing.items())):
            if spans > MAX_REMEMBERED_SPANS:
                self._growing.pop(key, None)
            spans += version


def in_transactions(rows: Iterable[Any]) -> Iterator[dict[int, int]]:
    """Traces and their versions, in portions that hold the write lock briefly."""
    versions: dict[int, int] = {}
    spans = 0
    for row in rows:
        versions[row.id] = row.received
        spans += row.received
        if spans >= SPANS_PER_TRANSACTION:
            yield versions
            versions, spans = {}, 0
    if versions:
        yield versions
