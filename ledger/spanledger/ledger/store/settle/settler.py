"""Getting given traces settled, whoever else is at work and whichever of them is faulty."""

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
from spanledger.ledger.pricing.price_file import parse_price_file
from spanledger.ledger.privacy.error_text import Surroundings, without_values
from spanledger.ledger.store.db.database import Database, DataRefused
from spanledger.ledger.store.db.schema import SET_ASIDE, run_events, tasks, traces
from spanledger.ledger.store.db.settings import PRICE_FILE, get_setting
from spanledger.ledger.store.db.statements import insert_rows, row_type
from spanledger.ledger.store.facts.chunks import DamagedFacts, StoredTrace, find_traces, load_facts, mark_settled
from spanledger.ledger.store.facts.filing import filing_of
from spanledger.ledger.store.facts.intake import note_late
from spanledger.ledger.store.settle.locks import Contended, Locks
from spanledger.ledger.store.settle.transaction import GrowingTraces, SettleTransaction
from spanledger.ledger.store.sums import refresh

# JOINED Getting given traces settled, whoever else is at work and whichever of them is faulty.


T = TypeVar("T")

MAX_REMEMBERED_SPANS = 50_000  # beside those of the latest long trace
REST_PER_WORK = 10  # unless a reader asks, a long trace rests this many times as long as it took

Versions = dict[int, int]
"""Traces by key, each with the version that it is to reach."""


class Settler:
    def __init__(self, database: Database, counters: LiveCounters) -> None:
        self._database, self.counters = database, counters
        self.prices = PriceBook()
        self.committed_at = 0.0
        self.forget_traces()

    def forget_traces(self) -> None:
        self._growing: GrowingTraces = {}
        self.resting_until: dict[int, float] = {}

    def load_prices(self) -> None:
        with self._database.reading() as connection:
            self._current_prices(connection)

    def note_late(self, keys: Collection[int]) -> None:
        """In a transaction of its own, since every settler must see a trace's call windows before it is settled."""
        with self._transaction(waiting_for=keys) as work:
            note_late(self._database, work.connection, keys)

    def settle_unless_held(self, versions: Versions, arriving: Collection[int]) -> tuple[set[int], list[set[int]]]:
        """Waits for no trace. Returns those that other settlers hold, and the groups that were put off."""
        try:
            with self._transaction() as work:
                held = work.locks.try_for(versions)
                due = _due(work.connection, versions, versions.keys() - held, afresh=False)
                work.settle(due, may_put_off=True, arriving=arriving)
        except Exception as error:
            if not isinstance(error, Contended) and not _is_a_traces_fault(error):
                raise
            return set(), [{key} for key in versions]
        return held, work.put_off

    def settle(self, versions: Versions, *, afresh: bool = False) -> None:
        """Waits its turn. A trace that fails is found by halving, and set aside."""
        portions, damaged = [versions], set[int]()
        while portions:
            if not (portion := {key: version for key, version in portions.pop().items() if key not in damaged}):
                continue
            try:
                self.holding(portion, partial(_settle_due, portion, afresh))
            except Exception as error:
                if not _is_a_traces_fault(error):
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
        with self._transaction(waiting_for=[key]) as work:
            for trace in find_traces(work.connection, [key]):
                set_aside(self._database, work.connection, trace, error)

    def holding(self, traces: Collection[int], job: Callable[[SettleTransaction], T]) -> T:
        """Runs the job in a transaction that holds these traces, and again if it needs others that were held."""
        needed = set(traces)
        while True:
            try:
                with self._transaction(waiting_for=needed) as work:
                    return job(work)
            except Contended as contended:
                needed |= contended.keys

    @contextmanager
    def _transaction(self, waiting_for: Collection[int] = ()) -> Iterator[SettleTransaction]:
        with self._database.settling() as connection:
            locks = Locks(connection)
            locks.wait_for(waiting_for)
            began = time.monotonic()
            work = SettleTransaction(connection, locks, self._current_prices(connection), self._growing)
            yield work
        self.counters.add(anomalous_value=work.mode_conflicts)
        now = self.committed_at = time.monotonic()
        self.resting_until.update(dict.fromkeys(work.long_traces, now + (now - began) * REST_PER_WORK))
        self._remember(work.grown)

    def _current_prices(self, connection: Connection) -> PriceBook:
        """The price file lives in the database, so that every process prices alike."""
        if (stored := get_setting(connection, PRICE_FILE)) != self.prices.own.text:
            self.prices, self._growing = PriceBook(parse_price_file(stored)), {}
        return self.prices

    def _remember(self, grown: GrowingTraces) -> None:
        """Only after the commit, since the next incremental step builds on the rows that this one wrote."""
        self._growing.update(grown)
        spans = 0
        for key, (version, _) in reversed(list(self._growing.items())):
            if spans > MAX_REMEMBERED_SPANS:
                self._growing.pop(key, None)
            spans += version


def _settle_due(versions: Versions, afresh: bool, work: SettleTransaction) -> None:
    work.settle(_due(work.connection, versions, versions, afresh))


def _due(connection: Connection, versions: Versions, keys: Collection[int], afresh: bool) -> list[StoredTrace]:
    due = [trace for trace in find_traces(connection, keys) if afresh or trace.settled < versions[trace.key]]
    for trace in due:
        if afresh or trace.is_set_aside:
            trace.start_afresh()
    return due


def _is_a_traces_fault(error: Exception) -> bool:
    """And not the database's, which would fail for any trace, or the machine's."""
    return isinstance(error, DataRefused) or not isinstance(error, LedgerError | MemoryError | OSError | ImportError)


# JOINED A trace that cannot be settled keeps its facts and its rows, and leaves a gap on each run
# JOINED that it may belong to.


logger = logging.getLogger("spanledger")

_MAX_CAUSE_CHARS = 300
_EventRow = row_type(run_events)


def set_aside(database: Database, connection: Connection, trace: StoredTrace, error: Exception) -> None:
    is_expected = isinstance(error, LedgerError | DamagedFacts)
    # Any reader sees the cause, and an error that we did not foresee may quote what the trace holds.
    told = str(error) if is_expected else f"{type(error).__name__}: {without_values(str(error), Surroundings())}"
    cause = told[:_MAX_CAUSE_CHARS].encode("ascii", "backslashreplace").decode().replace("\\u2026", "...")
    if not trace.is_set_aside:
        logger.error("Set trace %s aside: %s", trace.trace_id.hex(), cause, exc_info=None if is_expected else error)
    own = connection.execute(select(traces).where(traces.c.id == trace.key)).one()
    places = {
        (database.fitted(run_id), session_id and database.fitted(session_id))
        for run_id, session_id in _places(connection, trace, (own.run_id, own.session_id))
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
        for run_id, session_id in places
    ]
    connection.execute(run_events.delete().where(run_events.c.trace == trace.key, run_events.c.kind == SET_ASIDE))
    insert_rows(connection, run_events, rows)
    refresh.mark(connection, (), run_ids={run_id for run_id, _ in places}, session_ids=set())
    mark_settled(connection, [trace], is_set_aside=True)


def _places(
    connection: Connection, trace: StoredTrace, noted: tuple[str | None, str | None]
) -> set[tuple[str, str | None]]:
    """Runs and sessions: those of its rows, those that its facts name, and the one noted when it arrived."""
    named = {noted}
    for table in (tasks, run_events):
        query = select(table.c.run_id, table.c.session_id).where(table.c.trace == trace.key).distinct()
        named.update((run_id, session_id) for run_id, session_id in connection.execute(query))
    with suppress(DamagedFacts):
        load_facts(connection, [trace])
        named.update(filing_of([fact]) for fact in trace.old + trace.new)
    # A span that names no run inherits one, where its trace has any.
    runs = {run_id for run_id, _ in named if run_id}
    places = {
        (one, session_id)
        for run_id, session_id in named
        for one in ([run_id] if run_id else [min(runs)] if runs else [session_id])
        if one
    }
    return places or {(trace.trace_id.hex(), None)}
