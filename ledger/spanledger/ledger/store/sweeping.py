"""Sweeping clears what a removal leaves behind in freed space, in SQLite's log and in the analytics copy."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from spanledger.ledger.errors import LedgerError, StoreBusy, StoreUnavailable
from spanledger.ledger.store.analytics import Analytics, copies_filled, outdate_copies
from spanledger.ledger.store.db.database import Database, retry_while_busy
from spanledger.ledger.store.db.schema import metadata, settings
from spanledger.ledger.store.db.settings import get_setting, put_setting
from spanledger.ledger.store.db.sqlite_files import has_room_for_copy
from spanledger.ledger.store.db.statements import delete_in
from spanledger.ledger.store.store import Store

READERS_WAIT_S = 60.0
SERVER_WAIT_S = 5.0  # for a server to replace a copy that only it can reach
_IS_DUE = "sweep_is_due"


@dataclass
class SweepResult:
    """The result of a sweep, which says where the removed data may still be."""

    failures: list[str] = field(default_factory=list)
    """Why the sweep is unfinished. Another sweep may finish it."""
    no_room_to_rewrite: bool = False
    """The disk had no room to rewrite SQLite's file. The latest removal was still overwritten in place."""
    awaits_copy: bool = False
    """The ledger has had an analytics copy, but the caller did not give its address."""
    upgrade_copies: list[Path] = field(default_factory=list)


@contextmanager
def removing(store: Store) -> Iterator[None]:
    """Encloses a removal and its sweep. It notes that a sweep is due, so that the next command can finish it."""
    with store.database.using_reserve():
        with suppress(StoreUnavailable), store.database.writing() as connection:  # a full disk may refuse the note
            put_setting(connection, _IS_DUE, 1)
        yield


def is_sweep_due(store: Store) -> bool:
    with store.database.reading() as connection:
        return bool(get_setting(connection, _IS_DUE))


def sweep(store: Store, analytics: Analytics | None) -> SweepResult:
    """Runs every step of the sweep, even if an earlier one failed."""
    database = store.database
    swept = SweepResult(upgrade_copies=database.upgrade_copies())
    steps = (
        partial(retry_while_busy, store.catch_up),  # the sums hold the ids of runs and sessions
        partial(retry_while_busy, partial(_outdate_copies, database)),
        partial(_vacuum_sqlite if database.path else _vacuum_postgres, database, swept),
        partial(_replace_copy, database, analytics, swept),
    )
    for step in steps:
        try:
            step()
        except LedgerError as error:
            swept.failures.append(str(error))
    if not (swept.failures or swept.no_room_to_rewrite):
        retry_while_busy(partial(_note_swept, database))
    return swept


def _outdate_copies(database: Database) -> None:
    with database.writing() as connection:
        outdate_copies(connection)


def _note_swept(database: Database) -> None:
    with database.writing() as connection:
        delete_in(connection, settings.c.name, [_IS_DUE])


def _vacuum_sqlite(database: Database, swept: SweepResult) -> None:
    """Rewrites the file, since nothing else reaches all that earlier changes left in free pages and parts of pages."""

    def vacuum() -> None:
        assert database.path
        with database.connected() as connection:
            pages, free, size = (
                connection.exec_driver_sql(f"PRAGMA {name}").scalar_one()
                for name in ("page_count", "freelist_count", "page_size")
            )
            swept.no_room_to_rewrite = not has_room_for_copy(database.path, (pages - free) * size)
            if not swept.no_room_to_rewrite:
                connection.exec_driver_sql("VACUUM")

    def empty_log() -> None:
        with database.connected() as connection:
            if connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").scalar():
                raise StoreBusy(f"Another process is reading {database.name}, so its log cannot be emptied.")

    try:
        retry_while_busy(vacuum)
    finally:
        retry_while_busy(empty_log, READERS_WAIT_S)


def _vacuum_postgres(database: Database, swept: SweepResult) -> None:
    """ANALYZE replaces the planner's sample of each column. VACUUM FULL would stop all readers and writers."""
    with database.connected() as connection:
        connection.exec_driver_sql(f"VACUUM (ANALYZE) {', '.join(metadata.tables)}")


def _replace_copy(database: Database, analytics: Analytics | None, swept: SweepResult) -> None:
    def copies() -> tuple[bool, bool]:
        with database.reading() as connection:
            return copies_filled(connection)

    if analytics is None:
        ever_filled, is_current = copies()
        swept.awaits_copy = ever_filled and not is_current
        return
    try:
        analytics.fill()
    except LedgerError:
        deadline = time.monotonic() + SERVER_WAIT_S
        while not copies()[1]:
            if time.monotonic() > deadline:
                raise
            time.sleep(SERVER_WAIT_S / 20)
