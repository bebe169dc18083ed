"""SQL that both databases must evaluate alike."""

from typing import Any

from sqlalchemy import BigInteger, ColumnElement, Double, cast, func, literal_column
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

# Constants are written out, since PostgreSQL cannot match a selected expression with a grouped one through parameters.
ZERO: ColumnElement[int] = literal_column("0")


def summed(column: ColumnElement[Any]) -> ColumnElement[Any]:
    """Money is summed as a double, which cannot overflow and is exact to the nano-dollar up to $9 million."""
    if str(column.key).endswith("_nanos"):
        return func.sum(cast(column, Double)).label(column.key)
    return cast(func.sum(column), BigInteger).label(column.key)


def rounded_down(time_ns: ColumnElement[Any], period_ns: int) -> ColumnElement[int]:
    return time_ns - time_ns % literal_column(str(period_ns), BigInteger)


class MonthStart(FunctionElement[int]):
    """Of a time in nanoseconds, in UTC."""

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
