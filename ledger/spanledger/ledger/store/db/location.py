"""Parsing the database's path or URL. No error quotes the setting, since any part of it may be a password."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from spanledger.ledger.errors import BadInput

Location = str | os.PathLike[str] | URL
FilePath = str | os.PathLike[str]

NEEDS_EXTRA = "PostgreSQL needs spanledger's `postgres` extra, which is not installed."
_UNREADABLE = (
    "The database URL cannot be read. It looks like postgresql://user:password@host:5432/name,"
    " or like 'host=... port=5432 user=... dbname=...'."
)
_PASSWORD = re.compile(r"(password|pwd)\s*=", re.IGNORECASE)
_LIBPQ_STRING = re.compile(r"\s*(host|hostaddr|port|dbname|user|service|ssl\w+|connect_timeout)\s*=")
_MISTYPED_URL = re.compile(r"""[\s"']*postgres(ql)?(\+\w+)?(:|//)|(?![/.~]|\w:[/\\]).*:.*@""", re.IGNORECASE)
# The user and password reach to the last @ before the options, so they may hold any character.
_SERVER_URL = re.compile(r"(?P<scheme>postgres[\w+]*://)(?:(?P<login>.*)@)?(?P<hosts>[^/]*)(?P<name>.*)", re.DOTALL)
_OPTIONS = re.compile(r"(?=\?[a-z_]+=)")
_HOST = re.compile(r"\[?(.*?)\]?(?::(\d+))?")


def default_location() -> str:
    return os.environ.get("SPANLEDGER_DATABASE") or "spanledger.db"


def url_of(location: Location) -> URL:
    """A relative path is resolved now, so that a later change of folder does not move the ledger."""
    if not isinstance(location, str | os.PathLike | URL):
        raise BadInput(f"The database must be a path or a URL, not {type(location).__name__}.")
    url = location if isinstance(location, URL) else _parse(os.fspath(location))
    if url is None:
        raise BadInput(_UNREADABLE)
    backend = url.get_backend_name()
    if backend in ("postgresql", "postgres"):
        # A password among the options is moved, since printing the URL would show it there.
        password = url.normalized_query.get("password", (url.password,))[-1]
        return url.set(drivername="postgresql+psycopg", password=password).difference_update_query(["password"])
    if backend != "sqlite":
        raise BadInput(f"The database must be SQLite or PostgreSQL, not {backend}.")
    if not url.database or url.database == ":memory:" or "\0" in url.database:
        raise BadInput("A SQLite ledger needs the path of a file.")
    return URL.create("sqlite", database=str(Path(url.database).expanduser().absolute()))


def describe(url: URL) -> str:
    """The database's name for messages. It never includes the password."""
    if url.get_backend_name() == "sqlite":
        return str(url.database)
    place = {name: url.query[name] for name in ("host", "port", "service") if name in url.query}
    return url.set(drivername="postgresql", query=place).render_as_string(hide_password=True)


def _parse(given: str) -> URL | None:
    try:
        if re.match(r"\s*[\w+]+://", given):
            return _from_url(given.strip())
        is_a_file = os.path.isfile(given) or (os.path.isdir(os.path.dirname(given)) and "://" not in given)
        if _PASSWORD.search(given) or (_LIBPQ_STRING.match(given) and not is_a_file):
            return _from_libpq_string(given)
        if not is_a_file and ("://" in given or _MISTYPED_URL.match(given)):
            return None
        return URL.create("sqlite", database=given)
    except BadInput:
        raise
    except (ArgumentError, ValueError):
        return None


def _from_url(given: str) -> URL | None:
    head, *options = _OPTIONS.split(given, maxsplit=1)
    if not (parts := _SERVER_URL.fullmatch(head)):
        return make_url(given)
    login = f"{parts['login'].replace('@', '%40')}@" if parts["login"] else ""
    several = "," in parts["hosts"]
    hosts = "" if several else parts["hosts"]
    url = make_url("".join([parts["scheme"], login, hosts, parts["name"], *options]))
    if several:
        names, ports = zip(*(_HOST.fullmatch(one).groups("5432") for one in parts["hosts"].split(",")), strict=True)  # type: ignore[union-attr]
        url = url.update_query_dict({"host": ",".join(names), "port": ",".join(ports)})
    return None if _PASSWORD.search(unquote(describe(url))) else url


def _from_libpq_string(given: str) -> URL | None:
    try:
        from psycopg import ProgrammingError
        from psycopg.conninfo import conninfo_to_dict
    except ImportError:
        raise BadInput(NEEDS_EXTRA) from None
    try:
        options = {name: str(value) for name, value in conninfo_to_dict(given).items()}
    except ProgrammingError:
        return None
    user, password, name = (options.pop(key, None) for key in ("user", "password", "dbname"))
    if any(_PASSWORD.search(value) for value in (user or "", name or "", *options.values())):
        return None  # a separator is wrong, so the password has become a part of another value
    if "," in options.get("host", "") and "," not in options.get("port", ","):
        options["port"] = ",".join([options["port"]] * len(options["host"].split(",")))
    return URL.create("postgresql", user, password, database=name, query=options)
