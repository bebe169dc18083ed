"""Opening a database: checking that it can hold a ledger, and migrating it to the current format."""

import codecs
import logging
import os
import sqlite3
import threading
from pathlib import Path

from sqlalchemy import Connection, inspect

from spanledger.ledger.errors import BadInput, StoreUnavailable
from spanledger.ledger.store.db import sqlite_files
from spanledger.ledger.store.db.database import PAGE_BYTES, Database, format_of
from spanledger.ledger.store.db.schema import REVISION, VERSION_TABLE, traces

logger = logging.getLogger("spanledger")

_SCRIPTS = Path(__file__).parent / "migrations"
_ALEMBIC_LOCK = threading.Lock()  # Alembic keeps the migration under way in module globals

_OLDEST_SQLITE = (3, 35)  # for RETURNING
_FULL_ENCODINGS = ("UTF8", "SQL_ASCII")  # SQL_ASCII stores bytes as they come


def prepare(database: Database, *, create: bool) -> None:
    """Checks the database, and creates or upgrades its tables. Several processes may do so at once."""
    _check_sqlite(database, create=create)
    database.is_prepared = False
    with database.reading() as connection:
        revision = _revision(connection, database)
        _check_encoding(connection, database, is_new=create and revision is None)
    if revision is None and not create:
        raise BadInput(f"{database.name} holds no spanledger ledger.")
    if revision != REVISION:
        upgrade(database)
    elif create:
        _configure_file(database)  # a copy made by VACUUM INTO has lost its journal mode
    if database.path:
        sqlite_files.restrict_to_ledgers_mode(database.path)
    database.is_prepared = True


def upgrade(database: Database, target: str = REVISION) -> None:
    # Alembic is slow to import, and seldom needed.
    from alembic.command import upgrade as run_migrations
    from alembic.config import Config

    _configure_file(database)
    copy = None
    try:
        with database.exclusive() as connection, _ALEMBIC_LOCK:
            if (revision := _revision(connection, database)) == target:
                return
            if revision:
                if not database.path:  # so that no sums or spans are being written in the old format
                    connection.exec_driver_sql(f"LOCK TABLE {VERSION_TABLE}, {traces.name} IN EXCLUSIVE MODE")
                logger.warning("Upgrading %s from format %s to %s. Writers wait.", database.name, revision, target)
                copy = _back_up(database, revision)
            config = Config(attributes={"connection": connection})
            config.set_main_option("script_location", str(_SCRIPTS).replace("%", "%%"))
            run_migrations(config, target)
    except BaseException:
        if copy:  # the ledger is as it was
            copy.unlink(missing_ok=True)
        raise
    if revision:
        logger.warning("Upgraded %s. Upgrade every other process that uses it, too.", database.name)
    if copy:
        kept = sqlite_files.keep_copy(copy)
        logger.warning("A copy from before is at %s. It keeps all message text, so delete it once all is well.", kept)


def _back_up(database: Database, revision: str) -> Path | None:
    """Copies a SQLite ledger whose write lock the caller holds. If that fails, it warns and the upgrade goes on."""
    if not database.path:
        return None
    copy, obstacle = None, "there is no room for one"
    try:
        with database.connected() as connection:
            used = "SELECT (page_count - freelist_count) * page_size"
            size = connection.exec_driver_sql(f"{used} FROM pragma_page_count, pragma_freelist_count, pragma_page_size")
            if sqlite_files.has_room_for_copy(database.path, size.scalar_one()):
                copy = sqlite_files.begin_copy(database.path, revision)
                connection.exec_driver_sql("VACUUM INTO ?", (str(copy),))
                with copy.open("r+b") as file:
                    os.fsync(file.fileno())  # older versions of SQLite do not sync the copy
                return copy
    except (OSError, BadInput, StoreUnavailable) as error:
        obstacle = f"making one failed ({error})"
    if copy:
        copy.unlink(missing_ok=True)
    logger.warning("No copy of %s is kept from before the upgrade, because %s.", database.name, obstacle)
    return None


def _configure_file(database: Database) -> None:
    if database.path:
        with database.connected() as connection:
            connection.exec_driver_sql(f"PRAGMA page_size = {PAGE_BYTES}")  # has an effect on a new file only
            connection.exec_driver_sql("PRAGMA journal_mode = WAL")


def _revision(connection: Connection, database: Database) -> str | None:
    if not inspect(connection).has_table(VERSION_TABLE):
        return None
    revision = format_of(connection)
    known = {script.name.partition("_")[0] for script in (_SCRIPTS / "versions").glob("*.py")}
    if revision is not None and revision not in known:
        raise BadInput(f"{database.name} was written by a newer version of spanledger (format {revision}). Upgrade it.")
    return revision


def _check_sqlite(database: Database, *, create: bool) -> None:
    if database.path is None:
        return
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        has, needs = (".".join(map(str, version)) for version in (sqlite3.sqlite_version_info, _OLDEST_SQLITE))
        raise BadInput(f"This Python has SQLite {has}, and the ledger needs {needs}. Use a newer one, or PostgreSQL.")
    _check_path(database.path, create=create)


def _check_path(path: Path, *, create: bool) -> None:
    try:
        if path.is_file():
            return
        if path.exists():
            raise BadInput(f"{path} is not a file, so it cannot be a database.")
        if not create:
            raise BadInput(f"There is no database at {path}. Name one with --db or SPANLEDGER_DATABASE.")
        if not path.parent.is_dir():
            raise BadInput(f"The database cannot be created, since there is no folder {path.parent}.")
    except OSError as error:
        raise BadInput(f"{path} cannot be opened: {error.strerror}.") from None


def _check_encoding(connection: Connection, database: Database, *, is_new: bool) -> None:
    if database.path or database.narrow_codec:
        return
    encoding = str(connection.exec_driver_sql("SHOW server_encoding").scalar())
    if encoding in _FULL_ENCODINGS:
        return
    problem = f"{database.name} has the encoding {encoding}, which cannot hold all text."
    if is_new:
        raise BadInput(f"{problem} Use one made with CREATE DATABASE name ENCODING 'UTF8' TEMPLATE template0.")
    logger.warning("%s Traces with other characters in their names are set aside. Move it to a UTF8 database.", problem)
    try:
        database.narrow_codec = codecs.lookup(encoding.replace("WIN", "cp")).name
    except LookupError:
        database.narrow_codec = "ascii"
