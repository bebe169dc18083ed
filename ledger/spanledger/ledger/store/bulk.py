"""Many rows at a time, without SQLAlchemy's work for each."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar

from sqlalchemy import Column, Connection, Select, Table

T = TypeVar("T")

_KEYS_PER_QUERY = 2_000


def batches(items: Iterable[T], size: int = _KEYS_PER_QUERY) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


def placeholder(connection: Connection) -> str:
    return "?" if connection.dialect.name == "sqlite" else "%s"


def insert_rows(connection: Connection, table: Table, rows: Sequence[Sequence[Any]], *, if_new: bool = False) -> None:
    """Each row has a value for every column, in the table's order."""
    if not rows:
        return
    # Binding None is slow in sqlite3, and most batches leave many columns empty.
    columns = zip(table.c.keys(), zip(*rows, strict=True), strict=True)
    filled = {name: values for name, values in columns if values[0] is not None or values.count(None) < len(rows)}
    target, values = f"{table.name} ({', '.join(filled)})", list(zip(*filled.values(), strict=True))
    if connection.dialect.name == "sqlite":
        conflict = " ON CONFLICT DO NOTHING" if if_new else ""
        connection.exec_driver_sql(f"INSERT INTO {target} VALUES ({','.join('?' * len(filled))}){conflict}", values)
        return
    driver: Any = connection.connection.driver_connection
    with driver.cursor() as cursor:
        if if_new:
            arrays = ", ".join(f"%b::{table.c[name].type.compile(connection.dialect)}[]" for name in filled)
            statement = f"INSERT INTO {target} SELECT * FROM unnest({arrays}) ON CONFLICT DO NOTHING"
            cursor.execute(statement, [list(column) for column in filled.values()])
            return
        with cursor.copy(f"COPY {target} FROM STDIN") as copy:
            for row in values:
                copy.write_row(row)


def select_in(connection: Connection, query: Select[Any], column: Column[Any], keys: Iterable[Any]) -> list[Any]:
    return [row for batch in batches(keys) for row in connection.execute(query.where(column.in_(batch))).all()]


def delete_in(connection: Connection, column: Column[Any], keys: Iterable[Any]) -> None:
    for batch in batches(keys):
        connection.execute(column.table.delete().where(column.in_(batch)))
