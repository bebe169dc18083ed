"""Which database a setting names."""

import os
from pathlib import Path

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from spanledger.ledger.errors import BadInput

Location = str | os.PathLike[str] | URL
FilePath = str | os.PathLike[str]


def default_location() -> str:
    return os.environ.get("SPANLEDGER_DATABASE") or "spanledger.db"


def url_of(location: Location) -> URL:
    """A relative path is resolved now, so that a later change of folder does not move the ledger."""
    if not isinstance(location, str | os.PathLike | URL):
        raise BadInput(f"The database must be a path or a URL, not {type(location).__name__}.")
    given = location if isinstance(location, URL) else os.fspath(location)
    try:
        url = make_url(given) if isinstance(given, URL) or "://" in given else URL.create("sqlite", database=given)
    except (ArgumentError, ValueError):
        raise BadInput("The database URL cannot be read. It looks like postgresql://user@host:5432/name.") from None
    backend = url.get_backend_name()
    if backend in ("postgresql", "postgres"):
        return url.set(drivername="postgresql+psycopg")
    if backend != "sqlite":
        raise BadInput(f"The database must be SQLite or PostgreSQL, not {backend}.")
    if not url.database or url.database == ":memory:" or "\0" in url.database:
        raise BadInput("A SQLite ledger needs the path of a file.")
    return URL.create("sqlite", database=str(Path(url.database).expanduser().absolute()))


def describe(url: URL) -> str:
    """For messages: never the password."""
    if url.get_backend_name() == "sqlite":
        return str(url.database)
    return url.set(drivername="postgresql", query={}).render_as_string(hide_password=True)
