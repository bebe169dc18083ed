"""Connections and transactions, and what their failures mean."""

import re
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Engine, create_engine, event, exc

from spanledger.ledger.errors import BadInput, LedgerError, StoreBusy, StoreUnavailable
from spanledger.ledger.store.forking import gate
from spanledger.ledger.store.location import Location, describe, url_of

LOCK_WAIT_S = 5.0
_SETTLE_LOCK = 0x73706C67  # any number that is ours

_SQLITE_PRAGMAS = (
    "synchronous = FULL",
    "cache_size = -16000",
    "wal_autocheckpoint = 768",
    "journal_size_limit = 6291456",
)
_BUSY = re.compile(r"database (table )?is locked|lock timeout|deadlock detected")
_NOT_A_DATABASE = re.compile(r"file is not a database|malformed")
_WRONG_SETTING = re.compile(
    r'(database|role) ".*" does not exist|authentication failed|no password supplied|invalid conn'
)


class Database:
    def __init__(self, location: Location, *, lock_wait_s: float = LOCK_WAIT_S) -> None:
        self.url = url_of(location)
        self.name = describe(self.url)
        self.path = Path(self.name) if self.url.get_backend_name() == "sqlite" else None
        self._lock_wait_s = lock_wait_s
        self._one_writer = threading.Lock()  # fairer and quicker than SQLite's polling for its own lock
        self._engine = self._create_engine()
        gate.members.add(self)

    def _create_engine(self) -> Engine:
        # The drivers' implicit transactions are off, since we choose how each one begins.
        options: dict[str, Any] = {"isolation_level": "AUTOCOMMIT", "max_overflow": 40, "pool_use_lifo": True}
        if self.path:
            engine = create_engine(self.url, connect_args={"timeout": self._lock_wait_s}, **options)
            event.listen(engine, "connect", _configure_sqlite)
            return engine
        defaults = {"connect_timeout": "5", "tcp_user_timeout": "30000", "client_encoding": "utf8"}
        url = self.url.set(query={**defaults, **self.url.query})
        try:
            # Plans made while a table was empty would outlive its growth, so nothing is prepared.
            return create_engine(url, pool_pre_ping=True, connect_args={"prepare_threshold": None}, **options)
        except ImportError:
            raise BadInput("PostgreSQL needs spanledger's `postgres` extra, which is not installed.") from None

    def reading(self) -> AbstractContextManager[Connection]:
        """One snapshot for all of a report's queries."""
        return self._transaction("BEGIN" if self.path else "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        if not self.path:
            with self._transaction(f"BEGIN; SET LOCAL lock_timeout = {int(self._lock_wait_s * 1000)}") as connection:
                yield connection
            return
        if not self._one_writer.acquire(timeout=self._lock_wait_s):
            raise StoreBusy(f"{self.name} is busy with another write.")
        try:
            with self._transaction("BEGIN IMMEDIATE") as connection:
                yield connection
        finally:
            self._one_writer.release()

    @contextmanager
    def settling(self) -> Iterator[Connection]:
        """A write that excludes every other change to derived rows, in all processes."""
        with self.writing() as connection:
            if not self.path:
                connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_SETTLE_LOCK})")
            yield connection

    @contextmanager
    def connected(self) -> Iterator[Connection]:
        """Outside any transaction."""
        try:
            with gate.connection_in_use(), self._engine.connect() as connection:
                try:
                    yield connection
                except BaseException as error:
                    # Closing rolls back. It also lets SQLite notice that a read-only file has become writable.
                    if isinstance(error, LedgerError | GeneratorExit):
                        connection.connection.rollback()
                    else:
                        connection.invalidate()
                    raise
        except (exc.DBAPIError, exc.TimeoutError, self._engine.dialect.loaded_dbapi.Error) as error:
            raise self._explained(error) from error

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[Connection]:
        with self.connected() as connection:
            connection.exec_driver_sql(begin)
            yield connection
            connection.exec_driver_sql("COMMIT")

    def _explained(self, error: Exception) -> LedgerError:
        cause = str(getattr(error, "orig", error)).strip().partition("\n")[0]
        if _NOT_A_DATABASE.search(cause):
            return BadInput(f"{self.name} is not a spanledger database, or is damaged ({cause}).")
        if _WRONG_SETTING.search(cause):
            return BadInput(f"{self.name} cannot be opened: {cause}")
        return (StoreBusy if _BUSY.search(cause) else StoreUnavailable)(f"{self.name} is unavailable: {cause}")

    def close(self) -> None:
        """Close idle connections. The next use opens new ones."""
        self._engine.dispose()

    def reset_in_child(self) -> None:
        self._engine.dispose(close=False)
        self._one_writer = threading.Lock()


def _configure_sqlite(connection: sqlite3.Connection, _: object) -> None:
    for pragma in _SQLITE_PRAGMAS:
        connection.execute(f"PRAGMA {pragma}")
