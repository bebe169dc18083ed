"""The store's narrow interface: append facts, read settled rows, and a few chores."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sqlalchemy import Connection

from spanledger.ledger.counters import LiveCounters
from spanledger.ledger.dialects.reading import Batch
from spanledger.ledger.errors import LedgerError, StoreBusy
from spanledger.ledger.pricing.book import PriceBook
from spanledger.ledger.pricing.price_file import read_price_file
from spanledger.ledger.store import intake, migrate, rebuild
from spanledger.ledger.store.database import LOCK_WAIT_S, Database
from spanledger.ledger.store.location import FilePath, Location, default_location
from spanledger.ledger.store.settings import PRICE_FILE, WRITE_PROBE, get_setting, put_setting
from spanledger.ledger.store.settler import Settler

READ_ATTEMPTS = 6
PROBE_BYTES = 512 * 1024


class Store:
    def __init__(
        self,
        location: Location | None = None,
        *,
        prices: FilePath | None = None,
        lock_wait_s: float = LOCK_WAIT_S,
    ) -> None:
        """Checks the settings. `open` is the first to touch the database."""
        self.database = Database(default_location() if location is None else location, lock_wait_s=lock_wait_s)
        self.counters = LiveCounters()
        self.settler = Settler(self.database, self.counters)
        self._refusing_writes = False
        self._own_prices = read_price_file(prices) if prices else None
        if self._own_prices:
            PriceBook(self._own_prices).check_aliases()

    def open(self, *, create: bool, patience_s: float = 60.0) -> "Store":
        migrate.prepare(self.database, create=create, patience_s=patience_s)
        if self._own_prices:
            with self.database.reading() as connection:
                unchanged = get_setting(connection, PRICE_FILE) == self._own_prices.text
            if not unchanged:
                with self.database.settling() as connection:
                    put_setting(connection, PRICE_FILE, self._own_prices.text)
        return self

    def append(self, batch: Batch) -> None:
        """Durable on return and safe to repeat. Raises StoreUnavailable when a retry may help."""
        try:
            intake.append(self.database, batch)
        except LedgerError as error:
            # Only `is_healthy` clears this, since a small batch may still fit on a full disk.
            self._refusing_writes |= not isinstance(error, StoreBusy)
            raise
        self.counters.add(
            persisted=batch.spans - batch.rejected,
            skipped_no_identity=batch.without_identity,
            anomalous_value=batch.anomalies,
            failed=batch.rejected - batch.without_identity,
            dropped=batch.rejected - batch.without_identity,
        )

    def is_healthy(self) -> bool:
        """After a refused write it tries one of its own, since a load balancer may have stopped sending any."""
        try:
            self.settler.backlog()
            if self._refusing_writes:
                with self.database.settling() as connection:
                    put_setting(connection, WRITE_PROBE, os.urandom(PROBE_BYTES // 2).hex())
                with self.database.settling() as connection:
                    put_setting(connection, WRITE_PROBE, "")
                self._refusing_writes = False
        except LedgerError:
            return False
        return True

    def catch_up(self) -> None:
        for attempts_left in reversed(range(READ_ATTEMPTS)):
            try:
                self.settler.catch_up()
                return
            except StoreBusy:  # another process may be settling the same backlog
                if not attempts_left:
                    raise
            except LedgerError:
                self._refusing_writes = True
                raise

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """A snapshot that reflects every span acknowledged before now."""
        self.catch_up()
        with self.database.reading() as connection:
            yield connection

    def rebuild(self, progress: Callable[[int, int], None] = lambda done, total: None) -> int:
        return rebuild.rebuild(self.database, self.settler, progress)

    def close(self) -> None:
        self.database.close()


def default_prices() -> str | None:
    return os.environ.get("SPANLEDGER_PRICES") or None
