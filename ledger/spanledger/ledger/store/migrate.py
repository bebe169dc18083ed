"""Opening a database: check that it is ours, and bring it to the current format."""

import threading
import time
from pathlib import Path

from sqlalchemy import Connection, inspect

from spanledger.ledger.errors import BadInput, StoreBusy
from spanledger.ledger.store.database import Database
from spanledger.ledger.store.schema import REVISION, VERSION_TABLE

_SCRIPTS = Path(__file__).parent / "migrations"
_ALEMBIC = threading.Lock()  # it keeps the migration under way in module globals


def prepare(database: Database, *, create: bool, patience_s: float = 60.0) -> None:
    """Safe when several processes do it at once."""
    _check_path(database, create=create)
    deadline = time.monotonic() + patience_s
    while True:
        try:
            with database.reading() as connection:
                revision = _revision(connection, database)
            if revision is None and not create:
                raise BadInput(f"{database.name} holds no spanledger ledger.")
            if revision != REVISION:
                upgrade(database)
            elif create:
                _configure_file(database)  # a copy made by VACUUM INTO has lost its journal mode
            return
        except StoreBusy:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def upgrade(database: Database, target: str = REVISION) -> None:
    # Alembic is slow to import, and seldom needed.
    from alembic.command import upgrade as run_migrations
    from alembic.config import Config

    _configure_file(database)
    with database.settling() as connection, _ALEMBIC:
        _revision(connection, database)
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(_SCRIPTS).replace("%", "%%"))
        run_migrations(config, target)


def _configure_file(database: Database) -> None:
    if database.path:
        with database.connected() as connection:
            connection.exec_driver_sql("PRAGMA page_size = 8192")  # has an effect on a new file only
            connection.exec_driver_sql("PRAGMA journal_mode = WAL")


def _check_path(database: Database, *, create: bool) -> None:
    path = database.path
    try:
        if path is None or path.is_file():
            return
        if path.exists():
            raise BadInput(f"{path} is not a file, so it cannot be a database.")
        if not create:
            raise BadInput(f"There is no database at {path}. Name one with --db or SPANLEDGER_DATABASE.")
        if not path.parent.is_dir():
            raise BadInput(f"The database cannot be created, since there is no folder {path.parent}.")
    except OSError as error:
        raise BadInput(f"{path} cannot be opened: {error.strerror}.") from None


def _revision(connection: Connection, database: Database) -> str | None:
    if not inspect(connection).has_table(VERSION_TABLE):
        return None
    revision: str | None = connection.exec_driver_sql(f"SELECT version_num FROM {VERSION_TABLE}").scalar()
    known = {script.name.partition("_")[0] for script in (_SCRIPTS / "versions").glob("*.py")}
    if revision is not None and revision not in known:
        raise BadInput(f"{database.name} was written by a newer version of spanledger (format {revision}). Upgrade it.")
    return revision
