"""Opening a database: check that it is ours, and bring it to the current format."""

import logging
import os
import threading
from pathlib import Path

from sqlalchemy import Connection, inspect

from spanledger.ledger.errors import BadInput, StoreUnavailable
from spanledger.ledger.store.db import side_files, suitability
from spanledger.ledger.store.db.database import PAGE_BYTES, Database, format_of
from spanledger.ledger.store.db.schema import REVISION, VERSION_TABLE, traces

logger = logging.getLogger("spanledger")

_SCRIPTS = Path(__file__).parent / "migrations"
_ALEMBIC = threading.Lock()  # it keeps the migration under way in module globals


def prepare(database: Database, *, create: bool) -> None:
    """Safe when several processes do it at once."""
    suitability.check_sqlite(database, create=create)
    database.is_prepared = False
    with database.reading() as connection:
        revision = _revision(connection, database)
        suitability.check_encoding(connection, database, is_new=create and revision is None)
    if revision is None and not create:
        raise BadInput(f"{database.name} holds no spanledger ledger.")
    if revision != REVISION:
        upgrade(database)
    elif create:
        _configure_file(database)  # a copy made by VACUUM INTO has lost its journal mode
    if database.path:
        side_files.restrict_to_ledgers_mode(database.path)
    database.is_prepared = True


def upgrade(database: Database, target: str = REVISION) -> None:
    # Alembic is slow to import, and seldom needed.
    from alembic.command import upgrade as run_migrations
    from alembic.config import Config

    _configure_file(database)
    copy = None
    try:
        with database.exclusive() as connection, _ALEMBIC:
            if (revision := _revision(connection, database)) == target:
                return
            if revision:
                if not database.path:  # so that no sums or spans are being written in the old format
                    connection.exec_driver_sql(f"LOCK TABLE {VERSION_TABLE}, {traces.name} IN EXCLUSIVE MODE")
                logger.warning("Upgrading %s from format %s to %s. Writers wait.", database.name, revision, target)
                copy = _copy(database, revision)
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
        kept = side_files.keep_copy(copy)
        logger.warning("A copy from before is at %s. It keeps all message text, so delete it once all is well.", kept)


def _copy(database: Database, revision: str) -> Path | None:
    """Of a SQLite ledger whose write lock the caller holds. The upgrade goes on even if none can be made."""
    if not database.path:
        return None
    copy, obstacle = None, "there is no room for one"
    try:
        with database.connected() as connection:
            used = "SELECT (page_count - freelist_count) * page_size"
            size = connection.exec_driver_sql(f"{used} FROM pragma_page_count, pragma_freelist_count, pragma_page_size")
            if side_files.has_room_for_copy(database.path, size.scalar_one()):
                copy = side_files.begin_copy(database.path, revision)
                connection.exec_driver_sql("VACUUM INTO ?", (str(copy),))
                with copy.open("r+b") as file:
                    os.fsync(file.fileno())  # which older versions of SQLite leave out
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
