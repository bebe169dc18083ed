"""Connections and transactions: their locks, what their failures mean, and how they stay safe across a fork.

No connection may cross a fork: SQLite's locks would not follow it, and a socket would be shared. A child can abandon a
socket whatever its parent was doing, so a fork never waits for PostgreSQL. SQLite keeps its locks in the process's
memory, and a child can clear those only if no thread was in the middle of using them. So a fork waits while SQLite is
working, but not for a thread that is waiting for a lock or has paused an export.
"""

import logging
import os
import re
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from sqlalchemy import Connection, Engine, create_engine, event, exc

from spanledger.ledger.errors import BadInput, LedgerError, StoreBusy, StoreUnavailable
from spanledger.ledger.store.db import sqlite_files
from spanledger.ledger.store.db.location import NEEDS_EXTRA, Location, describe, url_of
from spanledger.ledger.store.db.schema import REVISION, VERSION_TABLE
from spanledger.ledger.store.db.sqlite_files import SqliteFile

T = TypeVar("T")

logger = logging.getLogger("spanledger")

FORK_WAIT_S = 10.0
LOCK_WAIT_S = 5.0
SILENCE_S = 300.0  # then PostgreSQL ends a write, so that a frozen or vanished process does not keep its locks
_FIRST_POLL_S, _LONGEST_POLL_S = 0.001, 0.02
# SQLite has no queue for its lock. After a turn of writing we pause for longer than any other process polls.
_TURN_S, _GAP_S = 0.5, 0.025
_SETTLE_LOCK, _PRICE_LOCK = 0x73706C67, 0x73706C70  # arbitrary keys for our advisory locks
_SHARE_SETTLE_LOCK = f"SELECT pg_advisory_xact_lock_shared({_SETTLE_LOCK})"

# A settler only looks up keys. Until a growing table is analysed, the planner would read all of it for many keys.
_PREFER_INDEXES = "SET LOCAL enable_seqscan = off; SET LOCAL jit = off"
# A bitmap scan sorts a whole run for one page of it, and visits every dead entry of an index until the next vacuum.
_NO_BITMAP_SCANS = "SET LOCAL enable_bitmapscan = off"
PAGE_BYTES = 8192
_CACHED_STATEMENTS = 256  # one round of storing, settling and summing uses more than the default of 128
_BUSY = re.compile(r"database (table )?is locked|lock timeout|deadlock detected")
_NOT_A_DATABASE = re.compile(r"file is not a database|malformed")
_WRONG_SETTING = re.compile(
    r'(database|role) ".*" does not exist|authentication failed|no password supplied|invalid conn'
)

PATIENCE_S = 600.0  # longer than PostgreSQL lets a frozen process keep its locks
NOTICE_AFTER_S = 4.0
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 1.0


class DataRefused(BadInput):
    """The database works, but refuses a particular value."""


class Database:
    def __init__(self, location: Location, *, lock_wait_s: float = LOCK_WAIT_S) -> None:
        self.url = url_of(location)
        self.name = describe(self.url)
        self.path = Path(self.name) if self.url.get_backend_name() == "sqlite" else None
        self._lock_wait_s = lock_wait_s
        self._one_writer = threading.Lock()  # fairer and quicker than SQLite's polling for its own lock
        self._turn_began = self._last_wrote = 0.0
        self._thread_with_reserve: int | None = None
        self.is_prepared = False
        """True once the ledger was found in this release's format. Transactions then check that it still is."""
        self._file = SqliteFile(self.path) if self.path else None
        self._in_use: dict[Connection, tuple[_ConnectionUse, Any]] = {}
        """The connections that are checked out, each with its use and the driver's own connection."""
        self.narrow_codec: str | None = None
        """Python's name for the database's encoding, if that cannot hold all text. Known once it is opened."""
        self._engine = self._create_engine()
        _fork_gate.databases.add(self)

    @property
    def lacks_its_file(self) -> bool:
        return self.path is not None and not self.path.exists()

    @property
    def is_disk_full(self) -> bool:
        return self.path is not None and sqlite_files.is_disk_full(self.path)

    def _create_engine(self) -> Engine:
        # The drivers' implicit transactions are off, since we choose how each one begins.
        options: dict[str, Any] = {"isolation_level": "AUTOCOMMIT", "max_overflow": 40, "pool_use_lifo": True}
        options["hide_parameters"] = True  # an error would carry users' text into the log
        if self.path:
            options["connect_args"] = {"timeout": self._lock_wait_s, "cached_statements": _CACHED_STATEMENTS}
            engine = create_engine(self.url, **options)
            event.listen(engine, "do_connect", lambda *_: sqlite_files.create_if_missing(Path(self.name)))
            event.listen(engine, "connect", partial(_configure_sqlite, self.path))
            return engine
        defaults = {"connect_timeout": "5", "tcp_user_timeout": "30000", "client_encoding": "utf8"}
        url = self.url.set(query={**defaults, **self.url.query})
        try:
            # Plans made while a table was empty would outlive its growth, so nothing is prepared.
            return create_engine(url, pool_pre_ping=True, connect_args={"prepare_threshold": None}, **options)
        except ImportError:
            raise BadInput(NEEDS_EXTRA) from None

    def reading(self) -> AbstractContextManager[Connection]:
        """A read-only transaction, so that all of a report's queries see one snapshot."""
        begin = "BEGIN" if self.path else f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {_NO_BITMAP_SCANS}"
        return self._checking_format(self._transaction(begin))

    def writing(self, *, isolation: str = "READ COMMITTED", lock: str = "") -> AbstractContextManager[Connection]:
        """A write transaction. The arguments apply only to PostgreSQL, since SQLite has one writer at a time."""
        return self._checking_format(self._writing(isolation, lock))

    def appending(self) -> AbstractContextManager[Connection]:
        """A transaction for intake. It skips the format check, so that another process's upgrade loses no span."""
        return self._writing("READ COMMITTED", "")

    @contextmanager
    def _checking_format(self, transaction: AbstractContextManager[Connection]) -> Iterator[Connection]:
        """Refuses a later format, in which this process would write incomplete rows and overlook gaps."""
        with transaction as connection:
            if self.is_prepared and (found := format_of(connection)) != REVISION:
                raise StoreUnavailable(
                    f"{self.name} now has format {found}, and this process knows {REVISION}."
                    " It can only store spans until it is restarted with the version that upgraded the ledger."
                )
            yield connection

    @contextmanager
    def _writing(self, isolation: str, lock: str) -> Iterator[Connection]:
        if not self._file:
            patience = f"SET LOCAL lock_timeout = {int(self._lock_wait_s * 1000)}"
            patience += f"; SET LOCAL idle_in_transaction_session_timeout = {int(SILENCE_S * 1000)}"
            with self._transaction(f"BEGIN ISOLATION LEVEL {isolation}; {patience}; {lock}") as connection:
                yield connection
            return
        one_writer = self._one_writer
        if not one_writer.acquire(timeout=self._lock_wait_s):
            raise StoreBusy(f"{self.name} is busy with another write.")
        try:
            with self._holding_sqlite_lock() as connection:
                yield connection
                connection.exec_driver_sql("COMMIT")
            self._check_file()
            self._file.note_written()
        finally:
            one_writer.release()

    @contextmanager
    def _holding_sqlite_lock(self) -> Iterator[Connection]:
        """Polls for the write lock. Waiting inside SQLite would hold up a fork, and every greenlet under gevent."""
        self._give_way()
        deadline, pause_s = time.monotonic() + self._lock_wait_s, _FIRST_POLL_S
        while True:
            with self.connected() as connection:
                if self._try_to_lock(self._in_use[connection][1]):
                    self._check_claim_on_room()
                    if time.monotonic() - self._last_wrote >= _GAP_S:
                        self._turn_began = time.monotonic()
                    try:
                        yield connection
                    finally:
                        self._last_wrote = time.monotonic()
                    return
            if time.monotonic() > deadline:
                raise StoreBusy(f"{self.name} is unavailable: database is locked")
            time.sleep(pause_s)
            pause_s = min(pause_s * 2, _LONGEST_POLL_S)

    def _check_claim_on_room(self) -> None:
        """Call with the write lock, so that no write can begin unseen by `using_reserve`."""
        assert self.path
        if self._thread_with_reserve == threading.get_ident():
            sqlite_files.claim_room(self.path)
        elif sqlite_files.is_room_claimed(self.path):
            raise StoreBusy(f"{self.name} is unavailable while it is pruned, since its disk is full.")

    def _try_to_lock(self, connection: sqlite3.Connection) -> bool:
        # To undo a statement, SQLite copies each page that it changes, and `temp_store` as it is at BEGIN says where.
        # Only a migration changes too many for memory. Large sorts and VACUUM still need their files.
        connection.execute(f"PRAGMA temp_store = {'MEMORY' if self.is_prepared else 'FILE'}")
        connection.execute("PRAGMA busy_timeout = 0")
        try:
            connection.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError as error:
            if not _BUSY.search(str(error)):
                raise
        finally:
            connection.execute(f"PRAGMA busy_timeout = {int(self._lock_wait_s * 1000)}")
            connection.execute("PRAGMA temp_store = FILE")
        return connection.in_transaction

    def _give_way(self) -> None:
        if self._last_wrote - self._turn_began > _TURN_S:
            time.sleep(max(self._last_wrote + _GAP_S - time.monotonic(), 0))

    def settling(self) -> AbstractContextManager[Connection]:
        """A transaction that changes derived rows. On PostgreSQL, several can run side by side."""
        return self.writing(lock=f"{_PREFER_INDEXES}; {_SHARE_SETTLE_LOCK}")

    def changing_prices(self) -> AbstractContextManager[Connection]:
        """A transaction that one process has at a time. A settler that is under way keeps the prices that it read."""
        return self.writing(lock=f"{_SHARE_SETTLE_LOCK}; SELECT pg_advisory_xact_lock({_PRICE_LOCK})")

    def exclusive(self) -> AbstractContextManager[Connection]:
        """A transaction that no settler in any process may overlap, for changing the format."""
        return self.writing(lock=f"SELECT pg_advisory_xact_lock({_SETTLE_LOCK})")

    def summing(self, *, one_snapshot: bool) -> AbstractContextManager[Connection]:
        """A transaction that one process has at a time, while settlers go on.

        It locks a table because PostgreSQL takes that lock before the snapshot, and an advisory lock only after.
        """
        isolation = "REPEATABLE READ" if one_snapshot else "READ COMMITTED"
        return self.writing(isolation=isolation, lock=f"LOCK TABLE {VERSION_TABLE} IN EXCLUSIVE MODE")

    def checkpoint(self, mode: str) -> None:
        """Moves SQLite's log into its file, if there is room and no reader is in the way."""
        if self.path:
            with suppress(StoreUnavailable), self.connected() as connection:
                connection.exec_driver_sql(f"PRAGMA wal_checkpoint({mode})")

    @contextmanager
    def using_reserve(self) -> Iterator[None]:
        """On a full disk, frees the reserve for this thread alone. Other writers would take it, so they must wait."""
        if not self.path or self._thread_with_reserve == threading.get_ident() or not self.is_disk_full:
            yield
            return
        self._thread_with_reserve = threading.get_ident()
        try:
            sqlite_files.claim_room(self.path)
            self.checkpoint("RESTART")  # waits for a write that began before the claim
            sqlite_files.release_reserve(self.path)
            self.checkpoint("RESTART")  # impossible later, once the log has grown into the freed room
            yield
        finally:
            self._thread_with_reserve = None
            sqlite_files.end_claim(self.path)
            sqlite_files.keep_reserve(self.path)

    def upgrade_copies(self) -> list[Path]:
        """The copies that migrations left beside a SQLite ledger. They keep all that it held at the time."""
        return sqlite_files.upgrade_copies(self.path) if self.path else []

    def storable(self, text: str) -> str:
        """Escapes the characters that the database's encoding cannot hold."""
        codec = self.narrow_codec
        return text.encode(codec, "backslashreplace").decode(codec) if codec else text

    @contextmanager
    def connected(self) -> Iterator[Connection]:
        """Gives a connection outside any transaction, and turns the driver's errors into the ledger's."""
        try:
            with _ConnectionUse(self.path) as use:
                self._check_file()
                pool = self._engine.pool
                with self._engine.connect() as connection:
                    self._in_use[connection] = use, connection.connection.driver_connection
                    try:
                        if self._file:
                            self._file.note_opened()
                        yield connection
                    except BaseException as error:
                        # Closing rolls back. It also lets SQLite notice that a read-only file has become writable.
                        if isinstance(error, LedgerError | GeneratorExit) and pool is self._engine.pool:
                            connection.connection.rollback()
                        else:
                            connection.invalidate()
                        raise
                    finally:
                        self._in_use.pop(connection, None)
                        if pool is not self._engine.pool:  # a disposed pool would keep this connection open
                            connection.invalidate()
        except (exc.DBAPIError, exc.TimeoutError, self._engine.dialect.loaded_dbapi.Error) as error:
            raise self._as_ledger_error(error) from error

    def pausing(self, connection: Connection, items: Iterator[T]) -> Generator[T]:
        """Yields the items of a read that the caller may draw out, and lets the process fork between them."""
        use = self._in_use[connection][0]
        for item in items:
            use.__exit__()
            try:
                yield item
            finally:
                use.__enter__()

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[Connection]:
        with self.connected() as connection:
            connection.exec_driver_sql(begin)
            yield connection
            connection.exec_driver_sql("COMMIT")

    def _check_file(self) -> None:
        if self.path in _fork_gate.unsafe_files:
            raise StoreUnavailable(f"{self.name} is unavailable: this process was forked while its parent used it.")
        if self.is_replaced():
            raise StoreUnavailable(f"{self.name} is unavailable: the file was deleted or replaced.")

    def is_replaced(self) -> bool:
        """Whether the SQLite file that was opened is no longer the one at its path."""
        return self._file is not None and self._file.is_replaced()

    def let_go_of_replaced_file(self) -> bool:
        """Closes a replaced file, so that the next use opens what is at its path. True for the caller that did so."""
        if not self._file or not self._file.is_replaced():
            return False
        with _ConnectionUse(self.path), self._file.taking_turns():
            if not self._file.is_replaced():
                return False
            pool: Any = self._engine.pool
            log_is_ours = bool(pool.checkedin() or self._in_use) and self._file.log_is_ours()
            if log_is_ours and pool.checkedin():  # the file may only have been moved, and needs what its log holds
                with suppress(exc.DBAPIError), self._engine.connect() as connection:
                    connection.exec_driver_sql("PRAGMA wal_checkpoint(FULL)")
            self.close()
            self._file.forget(log_is_ours=log_is_ours)
        return True

    def _as_ledger_error(self, error: Exception) -> LedgerError:
        original, driver = getattr(error, "orig", error), self._engine.dialect.loaded_dbapi
        cause = str(original).strip().partition("\n")[0]
        is_past_a_limit = (getattr(original, "sqlstate", None) or "").startswith("54")
        if is_past_a_limit or isinstance(original, driver.DataError | driver.IntegrityError):
            return DataRefused(f"The database refused a value: {cause}")
        if _NOT_A_DATABASE.search(cause):
            return BadInput(f"{self.name} is not a spanledger database, or is damaged ({cause}).")
        if _WRONG_SETTING.search(cause):
            return BadInput(f"{self.name} cannot be opened: {cause}")
        return (StoreBusy if _BUSY.search(cause) else StoreUnavailable)(f"{self.name} is unavailable: {cause}")

    def close(self) -> None:
        """Closes the idle connections. The next use opens new ones."""
        self._engine.dispose()

    def reset_in_child(self) -> None:
        inherited, self._in_use = self._in_use, {}
        self._one_writer, self._thread_with_reserve = threading.Lock(), None
        if self.path:
            self._engine.dispose(close=False)
        else:  # a thread that was connecting holds the old engine's locks
            self._engine = self._create_engine()
        if self.path in _fork_gate.unsafe_files:
            return
        for _, driver in inherited.values():
            if self.path:
                driver.close()  # SQLite would mistake a paused read's locks for this process's own
            elif not driver.closed:
                _abandon_socket(driver.fileno())


def prefer_indexes(connection: Connection) -> None:
    """For the rest of a transaction that only looks up keys."""
    if connection.dialect.name != "sqlite":
        connection.exec_driver_sql(_PREFER_INDEXES)


def format_of(connection: Connection) -> str | None:
    return connection.exec_driver_sql(f"SELECT version_num FROM {VERSION_TABLE}").scalar()


def retry_while_busy(job: Callable[[], T], patience_s: float = PATIENCE_S) -> T:
    """Runs the job, and retries while the database is busy. The job must be safe to repeat.

    One long wait for a lock would hold up all who queue behind it. Short waits give them a turn in between.
    """
    began, pause_s, has_warned = time.monotonic(), _FIRST_PAUSE_S, False
    while True:
        try:
            return job()
        except StoreBusy as error:
            waited_s = time.monotonic() - began
            if waited_s >= patience_s:
                raise
            if waited_s >= NOTICE_AFTER_S and not has_warned:
                logger.warning("Waiting up to %.0f seconds for a busy database (%s).", patience_s, error)
                has_warned = True
        time.sleep(pause_s)
        pause_s = min(pause_s * 2, _LONGEST_PAUSE_S)


def _configure_sqlite(path: Path, connection: sqlite3.Connection, _: object) -> None:
    log_pages = max(sqlite_files.longest_log_bytes(path) // PAGE_BYTES, 1)
    log_limits = (f"wal_autocheckpoint = {log_pages}", f"journal_size_limit = {sqlite_files.LOG_BYTES}")
    # The threads help only with a sort that outgrows the cache, and end with it.
    for pragma in ("synchronous = FULL", "cache_size = -16000", "threads = 2", *log_limits):
        connection.execute(f"PRAGMA {pragma}")


class _ConnectionUse:
    """One use of a connection. A fork waits while a use of SQLite is entered. Any thread can leave and re-enter it."""

    def __init__(self, sqlite_path: Path | None) -> None:
        self.path, self.thread, self.began = sqlite_path, 0, 0.0

    def __enter__(self) -> "_ConnectionUse":
        if self.path:
            _fork_gate.enter(self)
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self.path:
            _fork_gate.leave(self)


class _ForkGate:
    """Makes a fork wait for the uses of SQLite that are under way, and makes new uses wait for the fork."""

    def __init__(self) -> None:
        self.databases: weakref.WeakSet[Database] = weakref.WeakSet()
        self.unsafe_files: set[Path | None] = set()
        """The files whose locks this process inherited in an unknown state. Using one could damage it."""
        self._reset()

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._active: set[_ConnectionUse] = set()
        self._forking: set[int] = set()

    def enter(self, use: _ConnectionUse) -> None:
        use.thread = threading.get_ident()
        with self._changed:
            # A thread that the fork waits for, or that is itself forking, must not wait for the fork.
            if self._forking and use.thread not in {*self._forking, *(other.thread for other in self._active)}:
                self._changed.wait_for(lambda: not self._forking)
            use.began = time.monotonic()
            self._active.add(use)

    def leave(self, use: _ConnectionUse) -> None:
        with self._changed:
            self._active.discard(use)
            if self._forking:
                self._changed.notify_all()

    def before_fork(self) -> None:
        with self._changed:
            self._forking.add(threading.get_ident())
            while (left_s := self._patience_left_s()) > 0:
                self._changed.wait(left_s)
        for database in list(self.databases):
            database.close()

    def _patience_left_s(self) -> float:
        """The wait counts from the start of the use, so that a hung disk delays one fork and not every fork."""
        starts = [use.began for use in self._active if use.thread != threading.get_ident()]
        return max(starts) + FORK_WAIT_S - time.monotonic() if starts else 0

    def in_parent(self) -> None:
        with self._changed:
            self._forking.discard(threading.get_ident())
            self._changed.notify_all()

    def in_child(self) -> None:
        self.unsafe_files.update(use.path for use in self._active)
        self._reset()
        for database in list(self.databases):
            database.reset_in_child()


def _abandon_socket(descriptor: int) -> None:
    """Drops a child's socket without telling the server. Its number stays taken, as the driver may still close it."""
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, descriptor, inheritable=False)
    os.close(nothing)


_fork_gate = _ForkGate()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_fork_gate.before_fork, after_in_parent=_fork_gate.in_parent, after_in_child=_fork_gate.in_child
    )
