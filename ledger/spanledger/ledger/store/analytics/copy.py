"""The copy's side: its tables, what they hold, and how far it has come.

A task is one row, with its subtotals in arrays, and each number in a block that no task has is a tombstone. Writing a
block therefore replaces all that it held, without reading it first, so repeats and writers side by side do no harm.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

from spanledger.ledger.figures import FIGURES, UNKNOWN_UNLESS_REPORTED
from spanledger.ledger.store.analytics.connection import QUICK_S, ClickHouse, CopyUnavailable
from spanledger.ledger.store.queries.questions import KIND, OF_CALL, OF_TASK
from spanledger.ledger.text import hex_digest

TASKS, SHIPMENTS = "spanledger_tasks", "spanledger_shipments"

# By month, a task would change its partition when an earlier span arrives, and leave its old row behind.
_TASKS_PER_PARTITION = 2**22
_NAME = "LowCardinality(String)"
_FLAGS = f"Map({_NAME}, Int64)"

OF_SUBTOTALS = {
    "started_ns": "Int64",
    **dict.fromkeys((KIND, *OF_CALL), _NAME),
    "user": "String",
    **{name: "Nullable(Int64)" if name in UNKNOWN_UNLESS_REPORTED else "Int64" for name in FIGURES},
    "tags": f"Map({_NAME}, String)",
    "flags": _FLAGS,
}
COLUMNS = {
    "task": "UInt64 CODEC(Delta, LZ4)",
    "version": "UInt64",
    "is_deleted": "UInt8",
    **{name: _NAME if name == "status" else "String" for name in OF_TASK},
    "flags": _FLAGS,
    **{f"spend.{name}": f"Array({kind})" for name, kind in OF_SUBTOTALS.items()},
}
"""An empty text stands for none."""

TASKS_DEFINITION = f"""({", ".join(f"`{name}` {kind}" for name, kind in COLUMNS.items())})
    ENGINE = ReplacingMergeTree(version, is_deleted)
    PARTITION BY intDiv(task, {_TASKS_PER_PARTITION}) ORDER BY task
    SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_age_to_force_merge_seconds = 86400"""

SHIPMENT_COLUMNS = ("copy_id", "version", "whole_at_ns")
SHIPMENTS_DEFINITION = """(
        copy_id String, version SimpleAggregateFunction(max, UInt64), whole_at_ns SimpleAggregateFunction(max, Int64)
    ) ENGINE = AggregatingMergeTree ORDER BY copy_id"""

FORMAT = hex_digest(repr(COLUMNS))[:12]
"""Changes with the columns, so that a release does not use a copy that lacks one of its figures."""

FILL_AFRESH = "Run `spanledger analytics fill --fresh` to replace it."


@dataclass(frozen=True)
class Position:
    copy_id: str
    """New whenever the table of tasks is."""
    version: int = 0
    """It holds every block whose version in the record is at most this."""
    whole_at_ns: int = 0
    """It holds all that was settled by then. 0 until it has been filled once."""


class Copy:
    def __init__(self, clickhouse: ClickHouse) -> None:
        self._clickhouse, self._database = clickhouse, clickhouse.address.database
        self.name = clickhouse.address.name
        self.tasks_table, self._shipments = (f"`{self._database}`.{name}" for name in (TASKS, SHIPMENTS))

    def position(self) -> Position | None:
        """None if its tables do not exist."""
        query = "SELECT name, comment FROM system.tables WHERE database = {db:String} AND name LIKE 'spanledger%'"
        comments = dict(self._clickhouse.rows(query, {"db": self._database}, wait_s=QUICK_S))
        if not comments.keys() >= {TASKS, SHIPMENTS}:
            return None
        its_format, _, copy_id = comments[TASKS].partition(" ")
        if its_format != FORMAT:
            raise CopyUnavailable(f"{self.name} was filled by another release of spanledger. {FILL_AFRESH}")
        query = f"SELECT max(version), max(whole_at_ns) FROM {self._shipments} WHERE copy_id = {{id:String}}"
        return Position(copy_id, *self._clickhouse.rows(query, {"id": copy_id}, wait_s=QUICK_S)[0])

    def create(self, generation: str) -> Position:
        run, databases = self._clickhouse.run, self._clickhouse.rows("SELECT name FROM system.databases")
        if (self._database,) not in databases:  # a user may be allowed to create tables only
            run(f"CREATE DATABASE IF NOT EXISTS `{self._database}`")
        run(f"CREATE TABLE IF NOT EXISTS {self._shipments} {SHIPMENTS_DEFINITION}")
        comment = f"{FORMAT} {generation}{uuid4().hex}"
        run(f"CREATE TABLE IF NOT EXISTS {self.tasks_table} {TASKS_DEFINITION} COMMENT '{comment}'")
        if (position := self.position()) is None:
            raise CopyUnavailable(f"{self.name} lost its tables while they were being made.")
        return position

    def drop(self) -> None:
        for table in (self.tasks_table, self._shipments):
            self._clickhouse.run(f"DROP TABLE IF EXISTS {table} SYNC")

    def write(self, rows: Sequence[Sequence[Any]], reached: Position) -> None:
        """The position moves only once the rows are stored, so a failure in between makes a repeat and no loss."""
        if rows:
            self._clickhouse.insert(self.tasks_table, list(COLUMNS), rows)
        shipment = (reached.copy_id, reached.version, reached.whole_at_ns)
        self._clickhouse.insert(self._shipments, SHIPMENT_COLUMNS, [shipment])

    def tasks_among(self, keys: range) -> list[Sequence[Any]]:
        columns = ", ".join(f"`{name}`" for name in COLUMNS)
        among = f"task >= {keys.start} AND task < {keys.stop}"
        return self._clickhouse.rows(f"SELECT {columns} FROM {self.tasks_table} FINAL WHERE {among}")

    def blocks(self, size: int) -> set[int]:
        query = f"SELECT DISTINCT intDiv(task, {size}) FROM {self.tasks_table} WHERE NOT is_deleted"
        return {block for (block,) in self._clickhouse.rows(query)}
