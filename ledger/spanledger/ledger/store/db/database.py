"""No connection may cross a fork: SQLite's locks would not follow it, and a socket would be shared.

A child can let go of a socket whatever its parent was doing, so a fork never waits for PostgreSQL. SQLite keeps its
locks in the process's memory, and a child can clear those only if no thread was in the middle of using them. So a fork
waits for work that SQLite is doing, and for nothing else: waiting for a lock and pausing an export are not work.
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
from typing import Any, Protocol, TypeVar

from sqlalchemy import Connection, Engine, create_engine, event, exc

from spanledger.ledger.errors import BadInput, LedgerError, StoreBusy, StoreUnavailable
from spanledger.ledger.store.db import sqlite_files
from spanledger.ledger.store.db.location import NEEDS_EXTRA, Location, describe, url_of
from spanledger.ledger.store.db.schema import REVISION, VERSION_TABLE
from spanledger.ledger.store.db.sqlite_files import SqliteFile

# JOINED No connection may cross a fork: SQLite's locks would not follow it, and a socket would be shared.
# JOINED
# JOINED A child can let go of a socket whatever its parent was doing, so a fork never waits for
# JOINED PostgreSQL. SQLite keeps its
# JOINED locks in the process's memory, and a child can clear those only if no thread was in the
# JOINED middle of using them. So a fork
# JOINED waits for work that SQLite is doing, and for nothing else: waiting for a lock and pausing
# JOINED an export are not work.


FORK_WAIT_S = 10.0


class Pooled(Protocol):
    def close(self) -> None: ...
    def reset_in_child(self) -> None: ...


class Work:
    """One use of a connection. It can be left and entered again, on any thread."""

    def __init__(self, sqlite_path: Path | None) -> None:
        self.path, self.thread, self.began = sqlite_path, 0, 0.0

    def __enter__(self) -> "Work":
        if self.path:
            gate.enter(self)
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self.path:
            gate.leave(self)


class _Gate:
    def __init__(self) -> None:
        self.members: weakref.WeakSet[Pooled] = weakref.WeakSet()
        self.forked_at_work: set[Path | None] = set()
        """The files whose locks this process inherited in an unknown state. To use one could damage it."""
        self._reset()

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._at_work: set[Work] = set()
        self._forking: set[int] = set()

    def enter(self, work: Work) -> None:
        work.thread = threading.get_ident()
        with self._changed:
            # A thread that the fork waits for, or that is itself forking, must not wait for the fork.
            if self._forking and work.thread not in {*self._forking, *(other.thread for other in self._at_work)}:
                self._changed.wait_for(lambda: not self._forking)
            work.began = time.monotonic()
            self._at_work.add(work)

    def leave(self, work: Work) -> None:
        with self._changed:
            self._at_work.discard(work)
            if self._forking:
                self._changed.notify_all()

    def before_fork(self) -> None:
        with self._changed:
            self._forking.add(threading.get_ident())
            while (left_s := self._patience_left_s()) > 0:
                self._changed.wait(left_s)
        for member in list(self.members):
            member.close()

    def _patience_left_s(self) -> float:
        """It runs from the start of the work, so that a disk that hangs holds up one fork and not each."""
        starts = [work.began for work in self._at_work if work.thread != threading.get_ident()]
        return max(starts) + FORK_WAIT_S - time.monotonic() if starts else 0

    def in_parent(self) -> None:
        with self._changed:
            self._forking.discard(threading.get_ident())
            self._changed.notify_all()

    def in_child(self) -> None:
        self.forked_at_work.update(work.path for work in self._at_work)
        self._reset()
        for member in list(self.members):
            member.reset_in_child()


def let_go_of_socket(descriptor: int) -> None:
    """In a child, with no word to the server. The number stays taken, since the driver may still close it."""
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, descriptor, inheritable=False)
    os.close(nothing)


gate = _Gate()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=gate.before_fork, after_in_parent=gate.in_parent, after_in_child=gate.in_child)


# JOINED Connections and transactions, and what their failures mean.


T = TypeVar("T")

LOCK_WAIT_S = 5.0
SILENCE_S = 300.0  # then PostgreSQL ends a write, so that a frozen or vanished process does not keep its locks
_FIRST_POLL_S, _LONGEST_POLL_S = 0.001, 0.02
# SQLite has no queue for its lock. So after a turn of writing we leave a gap that every poll must fall into.
_TURN_S, _GAP_S = 0.5, 0.025
_SETTLE_LOCK, _PRICE_LOCK = 0x73706C67, 0x73706C70  # any numbers that are ours
_BESIDE_SETTLERS = f"SELECT pg_advisory_xact_lock_shared({_SETTLE_LOCK})"

# A settler only looks up keys. Until a growing table is analysed, the planner would read all of it for many keys.
_BY_KEYS = "SET LOCAL enable_seqscan = off; SET LOCAL jit = off"
# A bitmap scan sorts a whole run for one page of it, and visits every dead entry of an index until the next vacuum.
_IN_INDEX_ORDER = "SET LOCAL enable_bitmapscan = off"
PAGE_BYTES = 8192
_CACHED_STATEMENTS = 256  # one round of storing, settling and summing uses more than the default of 128
_BUSY = re.compile(r"database (table )?is locked|lock timeout|deadlock detected")
_NOT_A_DATABASE = re.compile(r"file is not a database|malformed")
_WRONG_SETTING = re.compile(
    r'(database|role) ".*" does not exist|authentication failed|no password supplied|invalid conn'
)


class DataRefused(BadInput):
    """The database works, and will not take a certain value."""


class Database:
    def __init__(self, location: Location, *, lock_wait_s: float = LOCK_WAIT_S) -> None:
        self.url = url_of(location)
        self.name = describe(self.url)
        self.path = Path(self.name) if self.url.get_backend_name() == "sqlite" else None
        self._lock_wait_s = lock_wait_s
        self._one_writer = threading.Lock()  # fairer and quicker than SQLite's polling for its own lock
        self._turn_began = self._last_wrote = 0.0
        self.is_prepared = False
        """Whether it was found in this release's format. From then on, transactions check that it still is."""
        self._file = SqliteFile(self.path) if self.path else None
        self._in_use: dict[Connection, tuple[Work, Any]] = {}
        """With the driver's own connection."""
        self.narrow_codec: str | None = None
        """Python's name for the database's encoding, if that cannot hold all text. Known once it is opened."""
        self._engine = self._create_engine()
        gate.members.add(self)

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
        """One snapshot for all of a report's queries."""
        begin = "BEGIN" if self.path else f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {_IN_INDEX_ORDER}"
        return self._in_own_format(self._transaction(begin))

    def writing(self, *, isolation: str = "READ COMMITTED", lock: str = "") -> AbstractContextManager[Connection]:
        """The arguments are for PostgreSQL. SQLite has one writer at a time."""
        return self._in_own_format(self._writing(isolation, lock))

    def appending(self) -> AbstractContextManager[Connection]:
        """For facts alone. Every later format takes them, so an upgrade by another process loses no span."""
        return self._writing("READ COMMITTED", "")

    @contextmanager
    def _in_own_format(self, transaction: AbstractContextManager[Connection]) -> Iterator[Connection]:
        """In a later format, this process would write rows that lack something, and read them without their gaps."""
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
        """We do the waiting. Inside SQLite it would hold up a fork, and every greenlet of a gevent server."""
        self._give_way()
        deadline, pause_s = time.monotonic() + self._lock_wait_s, _FIRST_POLL_S
        while True:
            with self.connected() as connection:
                if self._try_to_lock(self._in_use[connection][1]):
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
        """A change to derived rows, side by side with others of its kind."""
        return self.writing(lock=f"{_BY_KEYS}; {_BESIDE_SETTLERS}")

    def changing_prices(self) -> AbstractContextManager[Connection]:
        """One process at a time. A settler that is at work keeps the prices that it read, as if it had come first."""
        return self.writing(lock=f"{_BESIDE_SETTLERS}; SELECT pg_advisory_xact_lock({_PRICE_LOCK})")

    def exclusive(self) -> AbstractContextManager[Connection]:
        """A change of the format, which no settler in any process may overlap."""
        return self.writing(lock=f"SELECT pg_advisory_xact_lock({_SETTLE_LOCK})")

    def summing(self, *, one_snapshot: bool) -> AbstractContextManager[Connection]:
        """One process at a time, beside the settlers. Unlike an advisory lock, a table's comes before the snapshot."""
        isolation = "REPEATABLE READ" if one_snapshot else "READ COMMITTED"
        return self.writing(isolation=isolation, lock=f"LOCK TABLE {VERSION_TABLE} IN EXCLUSIVE MODE")

    def checkpoint(self, mode: str) -> None:
        """Move SQLite's log into its file, if there is room and no reader is in the way."""
        if self.path:
            with suppress(StoreUnavailable), self.connected() as connection:
                connection.exec_driver_sql(f"PRAGMA wal_checkpoint({mode})")

    def upgrade_copies(self) -> list[Path]:
        """The copies that migrations left beside a SQLite ledger. They keep all that it held at the time."""
        return sqlite_files.upgrade_copies(self.path) if self.path else []

    def fitted(self, text: str) -> str:
        """With escapes for the characters that the database cannot hold."""
        codec = self.narrow_codec
        return text.encode(codec, "backslashreplace").decode(codec) if codec else text

    @contextmanager
    def connected(self) -> Iterator[Connection]:
        """Outside any transaction."""
        try:
            with Work(self.path) as work:
                self._check_file()
                pool = self._engine.pool
                with self._engine.connect() as connection:
                    self._in_use[connection] = work, connection.connection.driver_connection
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
                        if pool is not self._engine.pool:  # which was closed, and would keep this one open unseen
                            connection.invalidate()
        except (exc.DBAPIError, exc.TimeoutError, self._engine.dialect.loaded_dbapi.Error) as error:
            raise self._explained(error) from error

    def pausing(self, connection: Connection, items: Iterator[T]) -> Generator[T]:
        """For a read that the caller draws out for as long as it likes. The process may fork between items."""
        work = self._in_use[connection][0]
        for item in items:
            work.__exit__()
            try:
                yield item
            finally:
                work.__enter__()

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[Connection]:
        with self.connected() as connection:
            connection.exec_driver_sql(begin)
            yield connection
            connection.exec_driver_sql("COMMIT")

    def _check_file(self) -> None:
        if self.path in gate.forked_at_work:
            raise StoreUnavailable(f"{self.name} is unavailable: this process was forked while its parent used it.")
        if self.is_replaced():
            raise StoreUnavailable(f"{self.name} is unavailable: the file was deleted or replaced.")

    def is_replaced(self) -> bool:
        """Whether the SQLite file that was opened is no longer the one at its path."""
        return self._file is not None and self._file.is_replaced()

    def let_go_of_replaced_file(self) -> bool:
        """True for the one caller that did so. The next use opens whatever is at the path."""
        if not self._file or not self._file.is_replaced():
            return False
        with Work(self.path), self._file.taking_turns():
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

    def _explained(self, error: Exception) -> LedgerError:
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
        """Close idle connections. The next use opens new ones."""
        self._engine.dispose()

    def reset_in_child(self) -> None:
        inherited, self._in_use = self._in_use, {}
        self._one_writer = threading.Lock()
        if self.path:
            self._engine.dispose(close=False)
        else:  # a thread that was connecting holds the old engine's locks
            self._engine = self._create_engine()
        if self.path in gate.forked_at_work:
            return
        for _, driver in inherited.values():
            if self.path:
                driver.close()  # a paused read, whose locks SQLite would take for this process's own
            elif not driver.closed:
                let_go_of_socket(driver.fileno())


def format_of(connection: Connection) -> str | None:
    return connection.exec_driver_sql(f"SELECT version_num FROM {VERSION_TABLE}").scalar()


def _configure_sqlite(path: Path, connection: sqlite3.Connection, _: object) -> None:
    log_pages = max(sqlite_files.longest_log_bytes(path) // PAGE_BYTES, 1)
    of_log = (f"wal_autocheckpoint = {log_pages}", f"journal_size_limit = {sqlite_files.LOG_BYTES}")
    for pragma in ("synchronous = FULL", "cache_size = -16000", *of_log):
        connection.execute(f"PRAGMA {pragma}")


# JOINED Waiting for a busy database for much longer than one lock wait.


logger = logging.getLogger("spanledger")

PATIENCE_S = 600.0  # longer than PostgreSQL lets a frozen process keep its locks
NOTICE_AFTER_S = 4.0
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 1.0


def outlasting(job: Callable[[], T], patience_s: float = PATIENCE_S) -> T:
    """Runs the job, and again while the database is busy. The job must be safe to repeat.

    One long wait would hold up all who queue behind it. They have their turn in the pauses between short ones.
    """
    began, pause_s, has_said_so = time.monotonic(), _FIRST_PAUSE_S, False
    while True:
        try:
            return job()
        except StoreBusy as error:
            waited_s = time.monotonic() - began
            if waited_s >= patience_s:
                raise
            if waited_s >= NOTICE_AFTER_S and not has_said_so:
                logger.warning("Waiting up to %.0f seconds for a busy database (%s).", patience_s, error)
                has_said_so = True
        time.sleep(pause_s)
        pause_s = min(pause_s * 2, _LONGEST_PAUSE_S)
