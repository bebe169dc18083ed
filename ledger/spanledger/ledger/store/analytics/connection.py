"""Talking to ClickHouse: which one a setting names, and what its failures mean."""

import logging
import os
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import msgspec

from spanledger.ledger.errors import BadInput, LedgerError

_FORMS = "It looks like clickhouse://user@host:8123/name, with ?secure=true for TLS, or like chdb:FOLDER."
_SECURE = {"": False, "secure=false": False, "secure=true": True}

QUICK_S, PATIENT_S = 3, 60
_MAX_CAUSE_CHARS = 300
_INSERT_SETTINGS = {"async_insert": 0, "input_format_null_as_default": 1}
_JSON = msgspec.json.Encoder()


@dataclass(frozen=True)
class Address:
    name: str
    """For messages: never the password."""
    database: str
    client_options: dict[str, Any] = field(repr=False)

    @property
    def is_in_process(self) -> bool:
        return "path" in self.client_options


def address_of(url: str) -> Address:
    scheme, _, rest = url.strip().partition(":")
    if scheme not in ("chdb", "clickhouse"):
        raise BadInput(f"The analytics URL cannot be read. {_FORMS}")
    address = _folder(rest.removeprefix("//")) if scheme == "chdb" else _server(url.strip())
    if not (find_spec("clickhouse_connect") and (scheme == "clickhouse" or find_spec("chdb"))):
        raise BadInput(f"{address.name} needs spanledger's `{scheme}` extra, which is not installed.")
    return address


def _folder(given: str) -> Address:
    path = str(Path(given).expanduser().absolute())
    if not given or "?" in path:  # chdb takes what follows for options
        raise BadInput("chdb needs a folder whose path has no question mark, as in chdb:analytics.")
    return Address(f"chdb:{path}", "spanledger", {"interface": "chdb", "path": path})


def _server(url: str) -> Address:
    try:
        parts = urlsplit(url)
        port, database = parts.port, unquote(parts.path).strip("/") or "default"
        if not parts.hostname or parts.query not in _SECURE or parts.fragment:
            raise ValueError
    except ValueError:
        raise BadInput(f"The analytics URL cannot be read. {_FORMS}") from None
    if not re.fullmatch(r"[\w-]+", database, re.ASCII):
        raise BadInput("The name of the ClickHouse database can have only letters, digits, - and _.")
    is_secure = _SECURE[parts.query] or (not parts.query and port in (443, 8443))
    host, port = (
        f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname,
        port or (8443 if is_secure else 8123),
    )
    options = {
        "interface": "https" if is_secure else "http",
        "host": host,
        "port": port,
        "username": unquote(parts.username or "default"),
        "password": unquote(parts.password or "") or os.environ.get("CLICKHOUSE_PASSWORD", ""),
    }
    return Address(f"clickhouse://{host}:{port}/{database}", database, options)


class CopyUnavailable(LedgerError):
    """The copy cannot be reached or cannot be trusted. The record still has every answer."""


class ClickHouse:
    """Connects when it is first used. Threads may share it."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self._clients: dict[int, Any] = {}
        self._connecting = threading.Lock()

    def rows(self, query: str, parameters: Mapping[str, Any] | None = None, *, wait_s: int = PATIENT_S) -> list[Any]:
        with self._client(wait_s) as client:
            return list(client.query(query, parameters=parameters).result_rows)

    def run(self, statement: str) -> None:
        with self._client(PATIENT_S) as client:
            client.command(statement)

    def insert(self, table: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        """Stored on return."""
        with self._client(PATIENT_S) as client:
            client.raw_insert(table, columns, _JSON.encode_lines(rows), _INSERT_SETTINGS, "JSONCompactEachRow")

    def close(self) -> None:
        while self._clients:
            self._clients.popitem()[1].close()

    @contextmanager
    def _client(self, wait_s: int) -> Iterator[Any]:
        try:
            yield self._clients.get(wait_s) or self._connect(wait_s)
        except Exception as error:  # the client lets through those of urllib3, of chdb and of its own decoders too
            cause = " ".join(str(error).split())[:_MAX_CAUSE_CHARS]
            if self.address.is_in_process and "Cannot lock file" in str(error):
                cause = "another process, such as `spanledger serve`, holds the folder."
            raise CopyUnavailable(f"{self.address.name} is unavailable: {cause}") from error

    def _connect(self, wait_s: int) -> Any:
        import clickhouse_connect

        logging.getLogger("clickhouse_connect").setLevel(logging.CRITICAL)  # it logs each failure that it also raises
        options = self.address.client_options
        if not self.address.is_in_process:
            timeouts = {"connect_timeout": QUICK_S, "send_receive_timeout": wait_s, "query_retries": 0}
            options = {**options, **timeouts, "autogenerate_session_id": False, "client_name": "spanledger"}
            return self._clients.setdefault(wait_s, clickhouse_connect.get_client(**options))
        with self._connecting:
            return self._clients.setdefault(wait_s, clickhouse_connect.get_client(**options))
