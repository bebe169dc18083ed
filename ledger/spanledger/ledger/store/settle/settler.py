"""Running the transactions that settle given traces: retrying when another settler holds one, and isolating faults."""

import logging
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar

from sqlalchemy import Connection, select

from spanledger.ledger.counters import LiveCounters
from spanledger.ledger.errors import LedgerError
from spanledger.ledger.pricing.book import PriceBook
from spanledger.ledger.privacy.error_text import NearbyText, without_values
from spanledger.ledger.store.db.database import Database, DataRefused
from spanledger.ledger.store.db.schema import SET_ASIDE, run_events, tasks, traces
from spanledger.ledger.store.db.statements import insert_rows, row_type
from spanledger.ledger.store.facts.intake import note_late
from spanledger.ledger.store.facts.stored_traces import (
    DamagedFacts,
    StoredTrace,
    filing_of,
    find_traces,
    load_facts,
    mark_settled,
)
from spanledger.ledger.store.settle.locks import LockContended, SettleLocks
from spanledger.ledger.store.settle.prices import LoadedPrices
from spanledger.ledger.store.settle.transaction import GrowingTraces, SettleTransaction
from spanledger.ledger.store.sums import mark_stale

T = TypeVar("T")

logger = logging.getLogger("spanledger")

MAX_REMEMBERED_SPANS = 50_000  # in growing traces, not counting the latest
REST_PER_WORK = 10  # unless a reader asks, a long trace rests this many times as long as it took

TraceVersions = dict[int, int]
"""Maps the keys of traces to the versions that they are to be settled to."""

_MAX_CAUSE_CHARS = 300
_EventRow = row_type(run_events)


class Settler:
    def __init__(self, database: Database, counters: LiveCounters, prices: LoadedPrices) -> None:
        self._database, self.counters, self._prices = database, counters, prices
        self._growing_priced_by: PriceBook | None = None
        self.committed_at, self.rest_per_work = 0.0, REST_PER_WORK
        self.forget_traces()

    def forget_traces(self) -> None:
        self._growing: GrowingTraces = {}
        self.resting_until: dict[int, float] = {}

    def note_late(self, keys: Collection[int]) -> None:
        """Uses a transaction of its own, since every settler must see a trace's call windows before it is settled."""
        with self._transaction(waiting_for=keys) as txn:
            note_late(self._database, txn.connection, keys)

    def settle_unless_held(self, versions: TraceVersions, arriving: Collection[int]) -> tuple[set[int], list[set[int]]]:
        """Settles without waiting for any trace. Returns those that other settlers hold, and the groups put off."""
        try:
            with self._transaction() as txn:
                held = txn.locks.try_for(versions)
                due = _find_due(txn.connection, versions, versions.keys() - held, afresh=False)
                txn.settle(due, may_put_off=True, arriving=arriving)
        except Exception as error:
            if not isinstance(error, LockContended) and not _is_caused_by_trace(error):
                raise
            return set(), [{key} for key in versions]
        return held, txn.put_off

    def settle(self, versions: TraceVersions, *, afresh: bool = False) -> None:
        """Settles the traces, waiting for their locks. A trace that fails is found by bisection, and set aside."""
        portions, damaged = [versions], set[int]()
        while portions:
            if not (portion := {key: version for key, version in portions.pop().items() if key not in damaged}):
                continue
            try:
                self.holding(portion, partial(_settle_due, portion, afresh))
            except Exception as error:
                if not _is_caused_by_trace(error):
                    raise
                if isinstance(error, DamagedFacts) and error.trace not in damaged:
                    damaged.add(error.trace)
                    self.set_aside(error.trace, error)
                elif len(portion) == 1:
                    self.set_aside(min(portion), error)
                    continue
                items = list(portion.items())
                portions += dict(items[len(items) // 2 :]), dict(items[: len(items) // 2])

    def set_aside(self, key: int, error: Exception) -> None:
        with self._transaction(waiting_for=[key]) as txn:
            for trace in find_traces(txn.connection, [key]):
                _set_aside(self._database, txn.connection, trace, error)

    def holding(self, traces: Collection[int], job: Callable[[SettleTransaction], T]) -> T:
        """Runs the job in a transaction that locks these traces. If the job needs more locks, it is run again."""
        needed = set(traces)
        while True:
            try:
                with self._transaction(waiting_for=needed) as txn:
                    return job(txn)
            except LockContended as contended:
                needed |= contended.keys

    @contextmanager
    def _transaction(self, waiting_for: Collection[int] = ()) -> Iterator[SettleTransaction]:
        while True:
            with self._database.settling() as connection:
                locks = SettleLocks(connection)
                locks.wait_for(waiting_for)
                began = time.monotonic()
                if prices := self._prices.if_current(connection):
                    if prices is not self._growing_priced_by:
                        self._growing_priced_by, self._growing = prices, {}
                    txn = SettleTransaction(connection, locks, prices, self._growing)
                    yield txn
                    break
            self._prices.load(to_price=True)  # with no lock held, or every process would make the others wait for it
        self.counters.add(anomalous_value=txn.mode_conflicts)
        now = self.committed_at = time.monotonic()
        self.resting_until.update(dict.fromkeys(txn.long_traces, now + (now - began) * self.rest_per_work))
        self._remember(txn.grown)

    def _remember(self, grown: GrowingTraces) -> None:
        """Keeps growing traces in memory. Call it after the commit, since their next step builds on these rows."""
        self._growing.update(grown)
        spans = 0
        for key, (version, _) in reversed(list(self._growing.items())):
            if spans > MAX_REMEMBERED_SPANS:
                self._growing.pop(key, None)
            spans += version


def _settle_due(versions: TraceVersions, afresh: bool, txn: SettleTransaction) -> None:
    txn.settle(_find_due(txn.connection, versions, versions, afresh))


def _find_due(
    connection: Connection, versions: TraceVersions, keys: Collection[int], afresh: bool
) -> list[StoredTrace]:
    due = [trace for trace in find_traces(connection, keys) if afresh or trace.settled < versions[trace.key]]
    for trace in due:
        if afresh or trace.is_set_aside:
            trace.start_afresh()
    return due


def _is_caused_by_trace(error: Exception) -> bool:
    """True if a trace caused the error. An outage would fail any trace, so none is set aside for that."""
    return isinstance(error, DataRefused) or not isinstance(error, LedgerError | MemoryError | OSError | ImportError)


def _set_aside(database: Database, connection: Connection, trace: StoredTrace, error: Exception) -> None:
    """Marks a trace that cannot be settled. It keeps its facts and rows, and each run that it may be in gets a gap."""
    is_expected = isinstance(error, LedgerError | DamagedFacts)
    # Any reader sees the cause, and an error that we did not foresee may quote what the trace holds.
    message = str(error) if is_expected else f"{type(error).__name__}: {without_values(str(error), NearbyText())}"
    cause = message[:_MAX_CAUSE_CHARS].encode("ascii", "backslashreplace").decode().replace("\\u2026", "...")
    if not trace.is_set_aside:
        logger.error("Set trace %s aside: %s", trace.trace_id.hex(), cause, exc_info=None if is_expected else error)
    own = connection.execute(select(traces).where(traces.c.id == trace.key)).one()
    filings = {
        (database.storable(run_id), session_id and database.storable(session_id))
        for run_id, session_id in _filings(connection, trace, (own.run_id, own.session_id))
    }
    at_ns = own.touched_ns if own.started_ns is None else own.started_ns
    rows = [
        _EventRow(
            trace=trace.key,
            run_id=run_id,
            session_id=session_id,
            kind=SET_ASIDE,
            at_ns=at_ns,
            execution_id=trace.trace_id.hex(),
            error_message=cause.replace("\0", ""),
            dropped_spans=0,
        )
        for run_id, session_id in filings
    ]
    connection.execute(run_events.delete().where(run_events.c.trace == trace.key, run_events.c.kind == SET_ASIDE))
    insert_rows(connection, run_events, rows)
    mark_stale(connection, (), run_ids={run_id for run_id, _ in filings}, session_ids=set())
    mark_settled(connection, [trace], is_set_aside=True)


def _filings(
    connection: Connection, trace: StoredTrace, noted: tuple[str | None, str | None]
) -> set[tuple[str, str | None]]:
    """Returns the pairs of run and session that a trace may belong to, by its rows, its facts and its noted filing."""
    named = {noted}
    for table in (tasks, run_events):
        query = select(table.c.run_id, table.c.session_id).where(table.c.trace == trace.key).distinct()
        named.update((run_id, session_id) for run_id, session_id in connection.execute(query))
    with suppress(DamagedFacts):
        load_facts(connection, [trace])
        named.update(filing_of([fact]) for fact in trace.old + trace.new)
    # A span that names no run inherits one, where its trace has any.
    runs = {run_id for run_id, _ in named if run_id}
    filings = {
        (one, session_id)
        for run_id, session_id in named
        for one in ([run_id] if run_id else [min(runs)] if runs else [session_id])
        if one
    }
    return filings or {(trace.trace_id.hex(), None)}
