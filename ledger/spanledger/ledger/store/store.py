"""The store's interface: append facts, read settled rows through a snapshot, and maintain the database."""

import logging
import os
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import TypeVar

from sqlalchemy import URL, Connection

from spanledger.ledger.budgets import Account, BalanceFeed
from spanledger.ledger.counters import LiveCounters
from spanledger.ledger.dialects.reading import Batch
from spanledger.ledger.errors import BadInput, LedgerError, StoreBusy, StoreUnavailable
from spanledger.ledger.pricing.book import PriceBook
from spanledger.ledger.pricing.changes import with_entries
from spanledger.ledger.pricing.price_file import read_price_file
from spanledger.ledger.store.db import migrate, sign_outs, sqlite_files
from spanledger.ledger.store.db.database import LOCK_WAIT_S, PATIENCE_S, Database, retry_while_busy
from spanledger.ledger.store.db.location import FilePath, Location, default_location
from spanledger.ledger.store.db.settings import WRITE_PROBE, change_marks, put_setting
from spanledger.ledger.store.facts import intake
from spanledger.ledger.store.maintenance import prune, rebuild
from spanledger.ledger.store.maintenance.rebuild import RebuildResult
from spanledger.ledger.store.maintenance.selection import PruneExtent, PruneSelection, extent_of
from spanledger.ledger.store.maintenance.stored_budgets import change_budget
from spanledger.ledger.store.maintenance.stored_prices import StoredPrices
from spanledger.ledger.store.queries.advice import AdviceQueries, DimensionQueries
from spanledger.ledger.store.queries.budgets import BudgetQueries
from spanledger.ledger.store.queries.prices import PriceQueries
from spanledger.ledger.store.queries.questions import UsageQueries
from spanledger.ledger.store.queries.reconciling import ReconcilingQueries
from spanledger.ledger.store.queries.runs import RunGapQueries, RunQueries
from spanledger.ledger.store.queries.savings import SavingsQueries
from spanledger.ledger.store.queries.sessions import RoundQueries, SessionQueries
from spanledger.ledger.store.queries.tasks import CallQueries, TaskQueries
from spanledger.ledger.store.settle.prices import LoadedPrices
from spanledger.ledger.store.settle.scheduler import SettleScheduler
from spanledger.ledger.store.settle.settler import Settler

T = TypeVar("T")

logger = logging.getLogger("spanledger")

READ_ATTEMPTS = 6
CHANGES_NAMED = 5
PROBE_BYTES = 512 * 1024


class Snapshot:
    """All the queries, reading one consistent state of the database."""

    def __init__(self, connection: Connection, location: URL) -> None:
        self.location = location
        self.runs = RunQueries(connection)
        self.tasks = TaskQueries(connection)
        self.calls = CallQueries(connection)
        self.sessions = SessionQueries(connection)
        self.usage = UsageQueries(connection)
        self.run_gaps = RunGapQueries(connection)
        self.dimensions = DimensionQueries(connection)
        self.advice = AdviceQueries(connection)
        self.reconciling = ReconcilingQueries(connection)
        self.savings = SavingsQueries(connection)
        self.budgets = BudgetQueries(connection)
        self.rounds = RoundQueries(connection)
        self.prices = PriceQueries(connection)


class Store:
    def __init__(
        self,
        location: Location | None = None,
        *,
        prices: FilePath | None = None,
        lock_wait_s: float = LOCK_WAIT_S,
        own_traces_only: bool = False,
    ) -> None:
        """Checks the settings. The database is not touched until `open`.

        With `own_traces_only` the store settles only what it stored itself, and leaves other processes their backlog.
        """
        self.database = Database(default_location() if location is None else location, lock_wait_s=lock_wait_s)
        self.counters = LiveCounters()
        self._prices = LoadedPrices(self.database)
        self.stored_prices = StoredPrices(self.database, self._prices)
        self._settler = Settler(self.database, self.counters, self._prices)
        self._scheduler = SettleScheduler(self.database, self._settler, own_traces_only=own_traces_only)
        self.replacements = 0
        """How often the SQLite file was found to be deleted or replaced."""
        self._opened_at = 0
        self._refusing_writes = False
        self._has_tried_to_open = False
        self._add_own_prices = None
        if prices:
            self._prices.book = PriceBook(own := read_price_file(prices))
            self._add_own_prices = partial(with_entries, given=own.entries)

    @property
    def name(self) -> str:
        """The database's name for messages. It never includes the password."""
        return self.database.name

    def prices(self) -> PriceBook:
        """The stored prices as they were last loaded, or until then this process's price file. It runs no query."""
        return self._prices.book

    @property
    def has_budgets(self) -> bool:
        """Whether the ledger had any when this process last settled. It runs no query."""
        return self._scheduler.has_budgets

    def change_budget(self, account: Account, max_cost_nanos: int | None) -> int | None:
        """Sets a budget, or with None removes it. Returns the limit that it had."""
        retry_while_busy(self.catch_up)
        return retry_while_busy(partial(change_budget, self.database, account, max_cost_nanos))

    def sign_out(self, ids: Collection[str], *, kept_s: int) -> None:
        """Records that these sign-ins of the page have ended. Like intake, it goes on after an upgrade by another."""
        self.follow_replaced_file(create=False)
        with self.database.appending() as connection:
            sign_outs.record_sign_outs(connection, ids, int(time.time()), kept_s)

    def signed_out_among(self, ids: Collection[str]) -> set[str]:
        """It costs one small query, since every request of the page asks."""
        self.follow_replaced_file(create=False)
        with self.database.connected() as connection:
            return sign_outs.signed_out_among(connection, ids)

    def balance_feed(self, cursor: str | None) -> BalanceFeed:
        """The budgets and balances that have changed since `cursor`. It takes up changed prices too.

        If nothing has changed, it costs one small query.
        """
        if self.database.lacks_its_file:  # making a new one is left to the next write
            raise StoreUnavailable(f"{self.name} is missing.")
        self.follow_replaced_file(create=False)
        if not self.database.is_prepared:
            raise StoreUnavailable(f"{self.name} is not open.")
        with self.database.connected() as connection:
            marks = change_marks(connection)
        self._prices.refresh(marks)
        if marks.balance_cursor == cursor:
            return BalanceFeed(marks.balance_cursor)
        with self.database.reading() as connection:
            return BudgetQueries(connection).feed(cursor, time.time_ns())

    def settle_abandoned(self, age_s: float) -> bool:
        """Settles some of what other processes have left for this long, as one that was killed does. True if any."""
        if has_any := self._scheduler.adopt(age_s):
            self.settle_backlog(unhurried=False)
        return has_any

    def reset_in_child(self) -> None:
        """Call after a fork. The parent keeps its counters, and settles the traces that it stored."""
        self.counters = self._settler.counters = LiveCounters()
        self._scheduler.forget_traces()
        self._prices.reset_in_child()

    def open(self, *, create: bool, patience_s: float = PATIENCE_S) -> "Store":
        is_first_attempt, self._has_tried_to_open = not self._has_tried_to_open, True
        if self._add_own_prices and is_first_attempt:
            self.stored_prices.check_before_creating(self._add_own_prices)
        retry_while_busy(partial(migrate.prepare, self.database, create=create), patience_s)
        if create and self.database.path:
            sqlite_files.keep_reserve(self.database.path)
        try:
            self._store_own_prices(patience_s)
        except BadInput as error:
            if is_first_attempt:
                raise
            # Nobody is there to mend the file now, and the spans that wait must not be lost over it.
            logger.warning("This process's price file was not added to the prices in %s: %s", self.name, error)
        if create:
            with suppress(StoreUnavailable):  # the prices are loaded even so, and settling notes their use
                self._prices.load(to_price=True)
        else:
            self._prices.open_to_read()
        return self

    def _store_own_prices(self, patience_s: float) -> None:
        changes = self.stored_prices.change(self._add_own_prices, patience_s) if self._add_own_prices else []
        if replaced := [f"\n  {new} (it was {old.price})" for _, old, new in changes if old]:
            more = f"\n  and {len(replaced) - CHANGES_NAMED:,} more" if len(replaced) > CHANGES_NAMED else ""
            message = "This process's price file changed these prices in %s, for every process that uses it:%s%s"
            logger.warning(message, self.name, "".join(replaced[:CHANGES_NAMED]), more)

    def follow_replaced_file(self, *, create: bool) -> None:
        """If the SQLite file was deleted or replaced, opens the one at its path. Only writers pass `create`."""
        if self.database.let_go_of_replaced_file():
            self._scheduler.forget_traces()
            self.replacements += 1
            logger.warning("%s was deleted or replaced while in use, with all that was stored in it.", self.name)
        if self._opened_at != (replacements := self.replacements):
            self.open(create=create, patience_s=0)
            self._opened_at = replacements

    def is_replaced(self) -> bool:
        return self.database.is_replaced()

    def append(self, batch: Batch) -> None:
        """Stores a batch, durably on return. It is safe to repeat, and raises StoreUnavailable if a retry may help."""
        try:
            self.follow_replaced_file(create=True)
            intake.append(self.database, batch)
        except LedgerError as error:
            # Only `is_healthy` clears this, since a small batch may still fit on a full disk.
            self._refusing_writes |= not isinstance(error, StoreBusy)
            raise
        self._scheduler.note_stored(fact.trace_id for fact in batch.facts)
        self.counters.add(
            persisted=batch.spans - batch.rejected,
            skipped_no_identity=batch.without_identity,
            anomalous_value=batch.anomalies,
            failed=batch.rejected - batch.without_identity,
            dropped=batch.rejected - batch.without_identity,
        )

    def is_healthy(self) -> bool:
        """After a refused write this tries a write of its own, since a load balancer may have stopped sending any."""
        try:
            self.follow_replaced_file(create=True)
            self._scheduler.backlog()
            if self._refusing_writes:
                with self.database.summing(one_snapshot=False) as connection:
                    put_setting(connection, WRITE_PROBE, os.urandom(PROBE_BYTES // 2).hex())
                with self.database.summing(one_snapshot=False) as connection:
                    put_setting(connection, WRITE_PROBE, "")
                self._refusing_writes = False
        except LedgerError:
            return False
        return True

    def is_stuck(self) -> bool:
        """Whether this process has long been unable to settle what waits."""
        return self._scheduler.is_stuck()

    def set_aside_count(self) -> int:
        """The number of traces that could not be settled."""
        with self.reading(settle_first=False) as snapshot:
            return snapshot.run_gaps.set_aside_count()

    def backlog(self) -> int:
        """The number of spans that any process has stored and none has settled."""
        self.follow_replaced_file(create=False)
        return self._scheduler.backlog()

    def settle_backlog(self, *, unhurried: bool) -> bool:
        """Makes one attempt to settle, for background work. False if it was `unhurried` and left some for later."""
        self.follow_replaced_file(create=False)
        return self._scheduler.catch_up(unhurried=unhurried)

    def catch_up(self) -> None:
        """Settles all that was stored before this call."""
        self.follow_replaced_file(create=False)
        for attempts_left in reversed(range(READ_ATTEMPTS)):
            try:
                self._scheduler.catch_up()
                return
            except StoreBusy:  # another process may be settling the same backlog
                if not attempts_left:
                    raise
            except LedgerError:
                self._refusing_writes = True
                raise

    @contextmanager
    def reading(self, *, settle_first: bool = True) -> Iterator[Snapshot]:
        """Gives a snapshot that, by default, reflects every span acknowledged before this call."""
        if settle_first:
            self.catch_up()
        else:
            self.follow_replaced_file(create=False)
        with self.database.reading() as connection:
            yield Snapshot(connection, self.database.url)

    def streaming(self, read: Callable[[Snapshot], Iterator[T]]) -> Iterator[T]:
        """Like `reading`, for a generator. A paused generator inside `reading` would hold up every fork."""
        self.catch_up()
        with (
            self.database.reading() as connection,
            closing(self.database.pausing(connection, read(Snapshot(connection, self.database.url)))) as items,
        ):
            yield from items

    def open_to_prune(self) -> "Store":
        """Opens the ledger and settles it, unless the disk is full: then pruning needs what little room is left."""
        try:
            self.open(create=False)
        except StoreUnavailable:  # the first process to open a ledger has to create SQLite's side files
            with self.database.using_reserve():
                self.open(create=False)
        if not self.database.is_disk_full:
            with suppress(StoreUnavailable):
                retry_while_busy(self.catch_up)
        return self

    def prune_extent(self, selection: PruneSelection, runs_named: int) -> PruneExtent:
        with self.database.reading() as connection:
            return extent_of(connection, selection, runs_named)

    def prune(
        self, selection: PruneSelection, *, content_only: bool = False, goes_on: Callable[[], bool] = lambda: True
    ) -> None:
        """Deletes the selected tasks, or only their content.

        A dirty trace cannot be pruned in part, and settling it may need the room that pruning frees. So a ledger with a
        backlog is pruned, settled and pruned again.
        """
        if selection.where and not content_only:  # the tasks' runs and outer tasks stay, and may quote their errors
            self.prune(selection, content_only=True, goes_on=goes_on)
        delete = partial(prune.prune, self.database, self._settler, selection, content_only, goes_on)
        with self.database.using_reserve():
            had_backlog = self.backlog()
            delete()
            try:
                retry_while_busy(self.catch_up)
            except StoreUnavailable as error:
                logger.warning("The spans that remain cannot be settled yet, and some may be left to prune: %s", error)
                return
            if had_backlog:
                delete()
                retry_while_busy(self.catch_up)

    def run_upkeep(self) -> None:
        """Upkeep that a server runs every few minutes."""
        prune.expire_traces_without_genai(self.database)
        if self.database.path:
            sqlite_files.keep_reserve(self.database.path)

    def rebuild(
        self, progress: Callable[[int, int], None] = lambda done, total: None, *, since_ns: int | None = None
    ) -> RebuildResult:
        retry_while_busy(self.catch_up)
        rebuilt = rebuild.rebuild(self.database, self._settler, progress, since_ns)
        retry_while_busy(self.catch_up)
        return rebuilt

    def close(self) -> None:
        self.database.close()


def default_prices() -> str | None:
    return os.environ.get("SPANLEDGER_PRICES") or None
