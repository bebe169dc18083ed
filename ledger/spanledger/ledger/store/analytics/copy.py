"""The copy's side: what it holds, and how far it has come."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

from spanledger.ledger.store.analytics import layout
from spanledger.ledger.store.analytics.connection import QUICK_S, ClickHouse, CopyUnavailable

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
        self.tasks_table, self._shipments = (f"`{self._database}`.{name}" for name in (layout.TASKS, layout.SHIPMENTS))

    def position(self) -> Position | None:
        """None if its tables do not exist."""
        query = "SELECT name, comment FROM system.tables WHERE database = {db:String} AND name LIKE 'spanledger%'"
        comments = dict(self._clickhouse.rows(query, {"db": self._database}, wait_s=QUICK_S))
        if not comments.keys() >= {layout.TASKS, layout.SHIPMENTS}:
            return None
        its_format, _, copy_id = comments[layout.TASKS].partition(" ")
        if its_format != layout.FORMAT:
            raise CopyUnavailable(f"{self.name} was filled by another release of spanledger. {FILL_AFRESH}")
        query = f"SELECT max(version), max(whole_at_ns) FROM {self._shipments} WHERE copy_id = {{id:String}}"
        return Position(copy_id, *self._clickhouse.rows(query, {"id": copy_id}, wait_s=QUICK_S)[0])

    def create(self, generation: str) -> Position:
        run, databases = self._clickhouse.run, self._clickhouse.rows("SELECT name FROM system.databases")
        if (self._database,) not in databases:  # a user may be allowed to create tables only
            run(f"CREATE DATABASE IF NOT EXISTS `{self._database}`")
        run(f"CREATE TABLE IF NOT EXISTS {self._shipments} {layout.SHIPMENTS_DEFINITION}")
        comment = f"{layout.FORMAT} {generation}{uuid4().hex}"
        run(f"CREATE TABLE IF NOT EXISTS {self.tasks_table} {layout.TASKS_DEFINITION} COMMENT '{comment}'")
        if (position := self.position()) is None:
            raise CopyUnavailable(f"{self.name} lost its tables while they were being made.")
        return position

    def drop(self) -> None:
        for table in (self.tasks_table, self._shipments):
            self._clickhouse.run(f"DROP TABLE IF EXISTS {table} SYNC")

    def write(self, rows: Sequence[Sequence[Any]], reached: Position) -> None:
        """The position moves only once the rows are stored, so a failure in between makes a repeat and no loss."""
        if rows:
            self._clickhouse.insert(self.tasks_table, list(layout.COLUMNS), rows)
        shipment = (reached.copy_id, reached.version, reached.whole_at_ns)
        self._clickhouse.insert(self._shipments, layout.SHIPMENT_COLUMNS, [shipment])

    def tasks_among(self, keys: range) -> list[Sequence[Any]]:
        columns = ", ".join(f"`{name}`" for name in layout.COLUMNS)
        among = f"task >= {keys.start} AND task < {keys.stop}"
        return self._clickhouse.rows(f"SELECT {columns} FROM {self.tasks_table} FINAL WHERE {among}")

    def blocks(self, size: int) -> set[int]:
        query = f"SELECT DISTINCT intDiv(task, {size}) FROM {self.tasks_table} WHERE NOT is_deleted"
        return {block for (block,) in self._clickhouse.rows(query)}
