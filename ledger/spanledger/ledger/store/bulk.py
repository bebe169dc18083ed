"""Many rows at a time, without SQLAlchemy's work for each."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar

from sqlalchemy import Column, ColumnElement, Connection, Select, Table

T = TypeVar("T")

_Columns = dict[str, tuple[Any, ...]]

_KEYS_PER_QUERY = 2_000
_ROWS_PER_STATEMENT = 32
_NULL = float("nan")  # SQLite stores it as NULL, and sqlite3 binds it several times faster than None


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
    columns = zip(table.c.keys(), zip(*rows, strict=True), strict=True)
    filled = {name: values for name, values in columns if values[0] is not None or values.count(None) < len(rows)}
    insert = _insert_in_sqlite if connection.dialect.name == "sqlite" else _insert_in_postgres
    insert(connection, table, filled, if_new)


def _insert_in_sqlite(connection: Connection, table: Table, columns: _Columns, if_new: bool) -> None:
    width, height = len(columns), len(next(iter(columns.values())))
    flat: list[Any] = [None] * (width * height)
    for index, (name, values) in enumerate(columns.items()):
        with_nulls = table.c[name].nullable and not all(values)
        flat[index::width] = [_NULL if value is None else value for value in values] if with_nulls else values
    head, row = f"INSERT INTO {table.name} ({', '.join(columns)}) VALUES ", f"({','.join('?' * width)})"
    conflict = " ON CONFLICT DO NOTHING" if if_new else ""
    rest = height // _ROWS_PER_STATEMENT * _ROWS_PER_STATEMENT * width
    for rows, start, end in ((_ROWS_PER_STATEMENT, 0, rest), (1, rest, len(flat))):
        if groups := [tuple(flat[at : at + rows * width]) for at in range(start, end, rows * width)]:
            connection.exec_driver_sql(head + ",".join([row] * rows) + conflict, groups)


def _insert_in_postgres(connection: Connection, table: Table, columns: _Columns, if_new: bool) -> None:
    target = f"{table.name} ({', '.join(columns)})"
    driver: Any = connection.connection.driver_connection
    with driver.cursor() as cursor:
        if if_new:
            arrays = ", ".join(f"%b::{table.c[name].type.compile(connection.dialect)}[]" for name in columns)
            statement = f"INSERT INTO {target} SELECT * FROM unnest({arrays}) ON CONFLICT DO NOTHING"
            cursor.execute(statement, [list(values) for values in columns.values()])
            return
        with cursor.copy(f"COPY {target} FROM STDIN") as copy:
            for row in zip(*columns.values(), strict=True):
                copy.write_row(row)


def select_in(connection: Connection, query: Select[Any], column: Column[Any], keys: Iterable[Any]) -> list[Any]:
    return [row for among in _among(column, keys) for row in connection.execute(query.where(among)).all()]


def delete_in(connection: Connection, column: Column[Any], keys: Iterable[Any]) -> None:
    for among in _among(column, keys):
        connection.execute(column.table.delete().where(among))


def _among(column: Column[Any], keys: Iterable[Any]) -> Iterator[ColumnElement[bool]]:
    for batch in batches(keys):
        # New traces have consecutive keys, and a range is much quicker than a list.
        if isinstance(batch[0], int) and max(batch) - min(batch) < len(set(batch)):
            yield column.between(min(batch), max(batch))
        else:
            yield column.in_(batch)
