"""SQL that works alike on both databases: bulk statements without SQLAlchemy's cost per row, and a few expressions."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import cache
from itertools import chain, islice
from typing import Any, TypeVar

import msgspec
from msgspec import Struct, defstruct
from msgspec.structs import astuple
from sqlalchemy import (
    ARRAY,
    BigInteger,
    Column,
    ColumnElement,
    Connection,
    Double,
    LargeBinary,
    Select,
    Table,
    any_,
    cast,
    func,
    literal,
    literal_column,
    select,
)
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

T = TypeVar("T")

_Columns = dict[str, list[Any]]

_KEYS_PER_QUERY, _NUMBERS_PER_QUERY = 2_000, 20_000
_VALUE = literal_column("value", BigInteger)
_ROWS_PER_STATEMENT = (64, 8, 1)  # few sizes, so that each statement is compiled once
_NULL = float("nan")  # SQLite stores it as NULL

# Constants are written out, since PostgreSQL cannot match a selected expression with a grouped one through parameters.
ZERO: ColumnElement[int] = literal_column("0")


def batches(items: Iterable[T], size: int = _KEYS_PER_QUERY) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


@cache
def row_type(table: Table) -> Any:
    """A struct class whose keyword arguments are the table's columns. A column that is left out is NULL."""
    names = [sys.intern(str(column.name)) for column in table.c]  # msgspec matches interned keywords much faster
    return defstruct(table.name, [(name, Any, None) for name in names], kw_only=True, gc=False)


def insert_rows(connection: Connection, table: Table, rows: Sequence[Struct], *, if_new: bool = False) -> None:
    """Inserts rows of the table's `row_type`. With `if_new`, a row whose key is taken is skipped."""
    upsert_rows(connection, table, rows, "ON CONFLICT DO NOTHING" if if_new else "")


def upsert_rows(connection: Connection, table: Table, rows: Sequence[Struct], clauses: str) -> list[Any]:
    """Inserts the rows in order. `clauses` holds `ON CONFLICT` and `RETURNING`, and calls the stored row `known`."""
    if not rows:
        return []
    flat, width = list(chain.from_iterable(map(astuple, rows))), len(table.c)
    columns = ((name, flat[index::width]) for index, name in enumerate(table.c.keys()))
    filled = {name: values for name, values in columns if values[0] is not None or values.count(None) < len(rows)}
    insert = _insert_in_sqlite if connection.dialect.name == "sqlite" else _insert_in_postgres
    with closing(connection.connection.cursor()) as cursor:
        return insert(connection, cursor, table, filled, clauses)


def _insert_in_sqlite(connection: Connection, cursor: Any, table: Table, columns: _Columns, clauses: str) -> list[Any]:
    width, height = len(columns), len(next(iter(columns.values())))
    flat: list[Any] = [None] * (width * height)
    for index, (name, values) in enumerate(columns.items()):
        flat[index::width] = _quick_to_bind(table.c[name], values)
    # A failure ends the whole transaction, so SQLite need not copy each page aside to undo a single statement.
    head, row = (
        f"INSERT OR FAIL INTO {table.name} AS known ({', '.join(columns)}) VALUES ",
        f"({','.join('?' * width)})",
    )
    returned, done = [], 0
    for rows in _ROWS_PER_STATEMENT:
        statement = f"{head}{','.join([row] * rows)} {clauses}"
        while done + rows <= height:
            returned += cursor.execute(statement, flat[done * width : (done + rows) * width])
            done += rows
    return returned


def _quick_to_bind(column: Column[Any], values: Sequence[Any]) -> Sequence[Any]:
    """sqlite3 looks for an adapter for every None and every `bytes`, but not for a float or a `bytearray`."""
    if isinstance(column.type, LargeBinary):
        return [_NULL if value is None else bytearray(value) for value in values]
    return [_NULL if value is None else value for value in values] if column.nullable and not all(values) else values


def _insert_in_postgres(
    connection: Connection, cursor: Any, table: Table, columns: _Columns, clauses: str
) -> list[Any]:
    names = ", ".join(columns)
    if clauses:
        arrays = ", ".join(f"%b::{table.c[name].type.compile(connection.dialect)}[]" for name in columns)
        statement = f"INSERT INTO {table.name} AS known ({names}) SELECT * FROM unnest({arrays}) {clauses}"
        cursor.execute(statement, list(columns.values()))
        return cursor.fetchall() if cursor.description else []
    with cursor.copy(f"COPY {table.name} ({names}) FROM STDIN") as copy:
        for row in zip(*columns.values(), strict=True):
            copy.write_row(row)
    return []


def select_in(
    connection: Connection, query: "Select[*tuple[Any, ...]]", column: Column[Any], keys: Iterable[Any]
) -> list[Any]:
    return [row for some in among(connection, column, keys) for row in connection.execute(query.where(some)).all()]


def delete_in(connection: Connection, column: Column[Any], keys: Iterable[Any]) -> None:
    for some in among(connection, column, keys):
        connection.execute(column.table.delete().where(some))


def among(connection: Connection, column: Column[Any], keys: Iterable[Any]) -> Iterator[ColumnElement[bool]]:
    """Yields conditions that together select these keys. Integers go as one parameter, since each costs time."""
    listed = list(keys)
    if listed and not isinstance(listed[0], int):
        yield from map(column.in_, batches(listed))
        return
    for batch in batches(sorted(set(listed)), _NUMBERS_PER_QUERY):
        if batch[-1] - batch[0] < len(batch):  # new traces have consecutive keys
            yield column.between(batch[0], batch[-1])
        elif connection.dialect.name == "sqlite":
            yield column.in_(select(_VALUE).select_from(func.json_each(msgspec.json.encode(batch).decode())))
        else:  # until a table is analysed, PostgreSQL would read all of it for a list without the range
            array = cast(literal(f"{{{str(batch)[1:-1]}}}"), ARRAY(BigInteger))
            yield column.between(batch[0], batch[-1]) & (column == any_(array))


def summed(column: ColumnElement[Any]) -> ColumnElement[Any]:
    """Money is summed as a double, which cannot overflow and is exact to the nano-dollar up to $9 million."""
    if str(column.key).endswith("_nanos"):
        return func.sum(cast(column, Double)).label(column.key)
    return cast(func.sum(column), BigInteger).label(column.key)


def rounded_down(time_ns: ColumnElement[Any], period_ns: int) -> ColumnElement[int]:
    return time_ns - time_ns % literal_column(str(period_ns), BigInteger)


class MonthStart(FunctionElement[int]):
    """The start of the UTC month that a time falls in. Both are in nanoseconds."""

    type = BigInteger()
    inherit_cache = True


@compiles(MonthStart, "sqlite")
def _month_start_in_sqlite(element: MonthStart, compiler: SQLCompiler, **options: Any) -> str:
    seconds = f"{compiler.process(element.clauses, **options)} / 1000000000"
    return f"(strftime('%s', {seconds}, 'unixepoch', 'start of month') * 1000000000)"


@compiles(MonthStart, "postgresql")
def _month_start_in_postgres(element: MonthStart, compiler: SQLCompiler, **options: Any) -> str:
    time = f"to_timestamp({compiler.process(element.clauses, **options)} / 1000000000) AT TIME ZONE 'UTC'"
    return f"(CAST(extract(epoch FROM date_trunc('month', {time})) AS BIGINT) * 1000000000)"
