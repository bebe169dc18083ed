"""The ClickHouse side of the analytics copy: its address, its client, its tables, and questions in its SQL.

A task is one row, with its subtotals in arrays, and each key in a block that no task has is a tombstone. Writing a
block therefore replaces all that it held, without reading it first, so repeats and concurrent writers do no harm.
"""

import logging
import os
import re
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit
from uuid import uuid4

import msgspec

from spanledger.ledger.accounting.tasks.subtotals import NS_PER_MINUTE
from spanledger.ledger.budgets import NS_PER_DAY
from spanledger.ledger.errors import BadInput, LedgerError
from spanledger.ledger.figures import FIGURES, OPTIONAL_FIGURES
from spanledger.ledger.payers import TAG_PREFIX
from spanledger.ledger.store.queries.questions import (
    CALL_DIMENSIONS,
    KIND,
    MODEL_DIMENSIONS,
    PERIODS,
    Filter,
    GroupKey,
    Question,
)
from spanledger.ledger.store.queries.records import GroupSums
from spanledger.ledger.sums import Sums
from spanledger.ledger.text import hex_digest

_URL_HELP = "It looks like clickhouse://user@host:8123/name, with ?secure=true for TLS, or like chdb:FOLDER."
_SECURE = {"": False, "secure=false": False, "secure=true": True}

_QUICK_S, _PATIENT_S = 3, 60
_MAX_CAUSE_CHARS = 300
_INSERT_SETTINGS = {"async_insert": 0, "input_format_null_as_default": 1}
_JSON = msgspec.json.Encoder()

_TASKS, _SHIPMENTS = "spanledger_tasks", "spanledger_shipments"

# Partitions go by key. If they went by month, a task would change its partition when an earlier span arrived,
# and leave its old row behind.
_TASKS_PER_PARTITION = 2**22
_NAME = "LowCardinality(String)"
_FLAGS = f"Map({_NAME}, Int64)"

OF_TASK = ("run", "session", "status")
"""The task's own dimensions in the copy. Subjects stay out of it, since they are users' text and seldom repeat."""
_SUBTOTAL_COLUMNS = {
    "started_ns": "Int64",
    **dict.fromkeys((KIND, *CALL_DIMENSIONS), _NAME),
    "user": "String",
    **{name: "Nullable(Int64)" if name in OPTIONAL_FIGURES else "Int64" for name in FIGURES},
    "tags": f"Map({_NAME}, String)",
    "flags": _FLAGS,
}
COLUMNS = {
    "task": "UInt64 CODEC(Delta, LZ4)",
    "version": "UInt64",
    "is_deleted": "UInt8",
    **{name: _NAME if name == "status" else "String" for name in OF_TASK},
    "flags": _FLAGS,
    **{f"spend.{name}": f"Array({kind})" for name, kind in _SUBTOTAL_COLUMNS.items()},
}
"""The columns of the copy's table of tasks. An empty string stands for no value."""

_TASKS_DEFINITION = f"""({", ".join(f"`{name}` {kind}" for name, kind in COLUMNS.items())})
    ENGINE = ReplacingMergeTree(version, is_deleted)
    PARTITION BY intDiv(task, {_TASKS_PER_PARTITION}) ORDER BY task
    SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_age_to_force_merge_seconds = 86400"""

_SHIPMENT_COLUMNS = ("copy_id", "version", "whole_at_ns")
_SHIPMENTS_DEFINITION = """(
        copy_id String, version SimpleAggregateFunction(max, UInt64), whole_at_ns SimpleAggregateFunction(max, Int64)
    ) ENGINE = AggregatingMergeTree ORDER BY copy_id"""

_FORMAT = hex_digest(repr(COLUMNS))[:12]
"""A hash of the columns, so that a release does not use a copy that lacks one of its figures."""

FILL_AFRESH = "Run `spanledger analytics fill --fresh` to replace it."

_PERIOD_STARTS = {
    "hour": f"started_ns - started_ns % {60 * NS_PER_MINUTE}",
    "day": f"started_ns - started_ns % {NS_PER_DAY}",
    "month": "toInt64(toUnixTimestamp64Second(toDateTime64(formatDateTime("
    "fromUnixTimestamp64Nano(started_ns, 'UTC'), '%Y-%m-01'), 0, 'UTC'))) * 1000000000",
}
# The default of 1 MB holds so few of these wide rows that the work for each portion would add a third.
_QUERY_SETTINGS = "preferred_block_size_bytes = 32000000, do_not_merge_across_partitions_select_final = 1"


class CopyUnavailable(LedgerError):
    """The copy cannot be reached or cannot be trusted. The ledger still has every answer."""


@dataclass(frozen=True)
class ClickHouseAddress:
    name: str
    """The address for messages. It never includes the password."""
    database: str
    client_options: dict[str, Any] = field(repr=False)

    @property
    def is_in_process(self) -> bool:
        return "path" in self.client_options


def address_of(url: str) -> ClickHouseAddress:
    scheme, _, rest = url.strip().partition(":")
    if scheme not in ("chdb", "clickhouse"):
        raise BadInput(f"The analytics URL cannot be read. {_URL_HELP}")
    address = _folder(rest.removeprefix("//")) if scheme == "chdb" else _server(url.strip())
    if not (find_spec("clickhouse_connect") and (scheme == "clickhouse" or find_spec("chdb"))):
        raise BadInput(f"{address.name} needs spanledger's `{scheme}` extra, which is not installed.")
    return address


def _folder(given: str) -> ClickHouseAddress:
    path = str(Path(given).expanduser().absolute())
    if not given or "?" in path:  # chdb takes what follows for options
        raise BadInput("chdb needs a folder whose path has no question mark, as in chdb:analytics.")
    return ClickHouseAddress(f"chdb:{path}", "spanledger", {"interface": "chdb", "path": path})


def _server(url: str) -> ClickHouseAddress:
    try:
        parts = urlsplit(url)
        port, database = parts.port, unquote(parts.path).strip("/") or "default"
        if not parts.hostname or parts.query not in _SECURE or parts.fragment:
            raise ValueError
    except ValueError:
        raise BadInput(f"The analytics URL cannot be read. {_URL_HELP}") from None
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
    return ClickHouseAddress(f"clickhouse://{host}:{port}/{database}", database, options)


class ClickHouse:
    """A client that connects when it is first used, and raises CopyUnavailable on any failure. Threads may share it."""

    def __init__(self, address: ClickHouseAddress) -> None:
        self.address = address
        self._clients: dict[int, Any] = {}
        self._connecting = threading.Lock()

    def rows(self, query: str, parameters: Mapping[str, Any] | None = None, *, wait_s: int = _PATIENT_S) -> list[Any]:
        with self._client(wait_s) as client:
            return list(client.query(query, parameters=parameters).result_rows)

    def run(self, statement: str) -> None:
        with self._client(_PATIENT_S) as client:
            client.command(statement)

    def insert(self, table: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        """Inserts the rows, which are stored on return."""
        with self._client(_PATIENT_S) as client:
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
            timeouts = {"connect_timeout": _QUICK_S, "send_receive_timeout": wait_s, "query_retries": 0}
            options = {**options, **timeouts, "autogenerate_session_id": False, "client_name": "spanledger"}
            return self._clients.setdefault(wait_s, clickhouse_connect.get_client(**options))
        with self._connecting:
            return self._clients.setdefault(wait_s, clickhouse_connect.get_client(**options))


@dataclass(frozen=True)
class Watermark:
    """How far a copy has been filled."""

    copy_id: str
    """A new id is made whenever the table of tasks is created."""
    version: int = 0
    """The copy holds every block whose version in the ledger is at most this."""
    whole_at_ns: int = 0
    """The copy holds all that was settled by this time. It is 0 until the copy has been filled once."""


class CopyTables:
    def __init__(self, clickhouse: ClickHouse) -> None:
        self._clickhouse, self._database = clickhouse, clickhouse.address.database
        self.name = clickhouse.address.name
        self.tasks_table, self._shipments = (f"`{self._database}`.{name}" for name in (_TASKS, _SHIPMENTS))

    def watermark(self) -> Watermark | None:
        """Returns None if the copy's tables do not exist."""
        query = "SELECT name, comment FROM system.tables WHERE database = {db:String} AND name LIKE 'spanledger%'"
        comments = dict(self._clickhouse.rows(query, {"db": self._database}, wait_s=_QUICK_S))
        if not comments.keys() >= {_TASKS, _SHIPMENTS}:
            return None
        its_format, _, copy_id = comments[_TASKS].partition(" ")
        if its_format != _FORMAT:
            raise CopyUnavailable(f"{self.name} was filled by another release of spanledger. {FILL_AFRESH}")
        query = f"SELECT max(version), max(whole_at_ns) FROM {self._shipments} WHERE copy_id = {{id:String}}"
        return Watermark(copy_id, *self._clickhouse.rows(query, {"id": copy_id}, wait_s=_QUICK_S)[0])

    def create(self, generation: str) -> Watermark:
        run, databases = self._clickhouse.run, self._clickhouse.rows("SELECT name FROM system.databases")
        if (self._database,) not in databases:  # a user may be allowed to create tables only
            run(f"CREATE DATABASE IF NOT EXISTS `{self._database}`")
        run(f"CREATE TABLE IF NOT EXISTS {self._shipments} {_SHIPMENTS_DEFINITION}")
        comment = f"{_FORMAT} {generation}{uuid4().hex}"
        run(f"CREATE TABLE IF NOT EXISTS {self.tasks_table} {_TASKS_DEFINITION} COMMENT '{comment}'")
        if (watermark := self.watermark()) is None:
            raise CopyUnavailable(f"{self.name} lost its tables while they were being made.")
        return watermark

    def drop(self) -> None:
        for table in (self.tasks_table, self._shipments):
            self._clickhouse.run(f"DROP TABLE IF EXISTS {table} SYNC")

    def write(self, rows: Sequence[Sequence[Any]], reached: Watermark) -> None:
        """The watermark moves only once the rows are stored, so a failure in between makes a repeat and no loss."""
        if rows:
            self._clickhouse.insert(self.tasks_table, list(COLUMNS), rows)
        shipment = (reached.copy_id, reached.version, reached.whole_at_ns)
        self._clickhouse.insert(self._shipments, _SHIPMENT_COLUMNS, [shipment])

    def tasks_among(self, keys: range) -> list[Sequence[Any]]:
        columns = ", ".join(f"`{name}`" for name in COLUMNS)
        among = f"task >= {keys.start} AND task < {keys.stop}"
        return self._clickhouse.rows(f"SELECT {columns} FROM {self.tasks_table} FINAL WHERE {among}")

    def blocks(self, size: int) -> set[int]:
        query = f"SELECT DISTINCT intDiv(task, {size}) FROM {self.tasks_table} WHERE NOT is_deleted"
        return {block for (block,) in self._clickhouse.rows(query)}


def groups(clickhouse: ClickHouse, table: str, question: Question, task_keys: range | None) -> list[GroupSums]:
    """Gives the same answer as `UsageQueries.groups`. `task_keys` includes every task with spend in the window."""
    query = _QueryBuilder(question)
    found = []
    for row in clickhouse.rows(query.text(table, task_keys), query.parameters):
        *keys, task_count, flags_of_tasks, flags_of_calls = row[: -len(FIGURES)]
        if task_count:
            sums = Sums(*row[-len(FIGURES) :], **flags_of_tasks, **flags_of_calls)
            found.append(GroupSums(tuple(None if key == "" else key for key in keys), task_count, sums))
    return found


class _QueryBuilder:
    """Writes a question in ClickHouse's SQL. Users' text goes into `parameters`, and never into the query."""

    def __init__(self, question: Question) -> None:
        self._question = question
        self.parameters: dict[str, Any] = {}

    def text(self, table: str, task_keys: range | None) -> str:
        dimensions = {f"key_{at}": name for at, name in enumerate(self._question.dimensions)}
        of_spend = {key: self._array(name) for key, name in dimensions.items() if name not in OF_TASK}
        # A name of low cardinality is quicker to repeat for each subtotal.
        of_task = [f"toLowCardinality(`{name}`) AS {key}" for key, name in dimensions.items() if name in OF_TASK]
        keys, matches = list(dimensions), self._matches()
        unrolled = {**of_spend, **{f"one_{name}": f"`spend.{name}`" for name in (*FIGURES, "flags")}}
        unrolled |= {"matches": matches} if matches else {}
        # A task, and its own gaps, count with the first of its subtotals in each group.
        alike = [*of_spend, *(["matches"] if matches else [])]
        unrolled["nth"] = f"arrayEnumerateUniq({', '.join(alike)})" if alike else "arrayEnumerate(`spend.agent`)"
        figures = ["countIf(nth = 1)", "sumMapIf(flags, nth = 1)", "sumMap(one_flags)", *map(_sum, FIGURES)]
        arrays = [f"{array} AS {name}" for name, array in unrolled.items()]
        return f"""
            SELECT {", ".join([*keys, *figures])}
            FROM (
                SELECT {", ".join([*of_task, "flags", *arrays])}
                FROM {table} FINAL WHERE {" AND ".join(self._conditions_on_task(task_keys)) or "true"}
            )
            ARRAY JOIN {", ".join(unrolled)}
            {"WHERE matches" if matches else ""} {f"GROUP BY {', '.join(keys)}" if keys else ""}
            SETTINGS {_QUERY_SETTINGS}"""

    def _conditions_on_task(self, task_keys: range | None) -> list[str]:
        filters, run_id = self._question.filters, self._question.window.run_id
        found = [self._admits(one, f"`{one.dimension}`") for one in filters if one.dimension in OF_TASK]
        found += [] if run_id is None else [f"run = {self._bound(run_id, 'String')}"]
        return found if task_keys is None else [*found, f"task >= {task_keys.start}", f"task < {task_keys.stop}"]

    def _matches(self) -> str | None:
        """An array that says of each subtotal whether the question asks about it. None if it asks about all."""
        window = self._question.window
        filters = [one for one in self._question.filters if one.dimension not in OF_TASK]
        found = [self._admits(one, self._value(one.dimension)) for one in filters]
        columns = [_column_of(one.dimension) for one in filters]
        for comparison, time_ns in ((">=", window.since_ns), ("<", window.until_ns)):
            if time_ns is not None:
                found.append(f"started_ns {comparison} {time_ns:d}")
                columns.append("started_ns")
        if any(one.dimension in MODEL_DIMENSIONS for one in filters):
            found.append("kind = 'model'")
            columns.append("kind")
        return _for_each_subtotal(f"toUInt8({' AND '.join(found)})", columns) if found else None

    def _array(self, dimension: str) -> str:
        column = _column_of(dimension)
        return f"`spend.{column}`" if column == dimension else _for_each_subtotal(self._value(dimension), [column])

    def _value(self, dimension: str) -> str:
        """The expression for one subtotal's value of the dimension."""
        if dimension.startswith(TAG_PREFIX):
            return f"tags[{self._bound(dimension.removeprefix(TAG_PREFIX), 'String')}]"
        return _PERIOD_STARTS.get(dimension, dimension)

    def _admits(self, one: Filter, value: str) -> str:
        kind = "Array(Int64)" if one.dimension in PERIODS else "Array(String)"
        sides = (("IN", one.allowed), ("NOT IN", one.excluded))
        found = [f"({value}) {operator} {self._bound(_listed(keys), kind)}" for operator, keys in sides if keys]
        return " AND ".join(found) or "true"

    def _bound(self, value: Any, kind: str) -> str:
        name = f"p{len(self.parameters)}"
        self.parameters[name] = value
        return f"{{{name}:{kind}}}"


def _column_of(dimension: str) -> str:
    return "tags" if dimension.startswith(TAG_PREFIX) else "started_ns" if dimension in PERIODS else dimension


def _sum(name: str) -> str:
    """Money is summed as a double, as in the ledger."""
    return f"sum(toFloat64(one_{name}))" if name.endswith("_nanos") else f"sum(one_{name})"


def _listed(keys: Iterable[GroupKey]) -> list[GroupKey]:
    return ["" if key is None else key for key in keys]


def _for_each_subtotal(expression: str, columns: Sequence[str]) -> str:
    names = list(dict.fromkeys(columns))
    return f"arrayMap(({', '.join(names)}) -> {expression}, {', '.join(f'`spend.{name}`' for name in names)})"
