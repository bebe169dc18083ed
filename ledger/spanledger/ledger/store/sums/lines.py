"""Totals in SQL, in any grouping. They come as lines, so that no query or table needs a column for each flag.

A line holds a group's keys, a `flag`, a `count` and the figures. The line whose flag is NULL has the figures, and the
number of tasks as its count. Each other line has the count of one flag, and no figures.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sqlalchemy import BigInteger, ColumnElement, FromClause, Select, Text, case, cast, func, null, select, union_all

from spanledger.ledger.figures import FIGURES
from spanledger.ledger.store.db.schema import WHOLE_TASK, flags, subtotals, tasks
from spanledger.ledger.store.db.statements import summed

Keys = Mapping[str, ColumnElement[Any]]
"""What to group by, under the names that the lines give it."""

SUBTOTALS_OF_TASKS = subtotals.join(tasks, tasks.c.id == subtotals.c.task)
CONCERNS_SUBTOTAL = (flags.c.task == subtotals.c.task) & (
    (flags.c.position == subtotals.c.position) | (flags.c.position == WHOLE_TASK)
)
_NO_FIGURES = [cast(null(), BigInteger).label(name) for name in FIGURES]


def lines_of(
    source: FromClause, keys: Keys, conditions: Sequence[Any], *, counted_elsewhere: ColumnElement[bool] | None = None
) -> list[Select[Any]]:
    """Of the subtotals in `source`. A task, and each flag, counts once in every group that holds a subtotal of its.

    Subtotals that are `counted_elsewhere` add nothing, and nor does a task or a flag that has one in the same group.
    """
    task_count: ColumnElement[Any] = func.count(subtotals.c.task.distinct())
    figures: list[ColumnElement[Any]] = [subtotals.c[name] for name in FIGURES]
    of_flags = flags_of(source, keys, conditions).add_columns(*_NO_FIGURES)
    if counted_elsewhere is not None:
        task_count -= func.count(case((counted_elsewhere, subtotals.c.task)).distinct())
        figures = [case((~counted_elsewhere, subtotals.c[name])).label(name) for name in FIGURES]
        of_flags = of_flags.having(func.count(case((counted_elsewhere, 1))) == 0)
    columns = (cast(null(), Text).label("flag"), task_count.label("count"), *map(summed, figures))
    return [grouped(source, keys, conditions, *columns), of_flags]


def flags_of(source: FromClause, keys: Keys, conditions: Sequence[Any]) -> Select[Any]:
    """Each raised flag and its count, once for every group that holds a subtotal which it concerns."""
    query = grouped(source.join(flags, CONCERNS_SUBTOTAL), keys, conditions, flags.c.flag, flags.c.count)
    return query.group_by(*flags.primary_key)


def grouped(source: FromClause, keys: Keys, conditions: Sequence[Any], *columns: ColumnElement[Any]) -> Select[Any]:
    named = (key.label(name) for name, key in keys.items())
    return select(*named, *columns).select_from(source).where(*conditions).group_by(*keys.values())


def added_up(parts: Iterable[Select[Any]]) -> Select[Any]:
    """One line for each group and flag."""
    lines = union_all(*parts).subquery()
    return regrouped(lines, *list(lines.c)[: -2 - len(FIGURES)])


def regrouped(lines: FromClause, *keys: ColumnElement[Any]) -> Select[Any]:
    """For lines of which no two hold the same task."""
    sums = (summed(lines.c[name]) for name in ("count", *FIGURES))
    return select(*keys, lines.c.flag, *sums).group_by(*keys, lines.c.flag)


def sums_by(*keys: ColumnElement[Any]) -> Select[Any]:
    """For groups of whole tasks, whose own rows have the figures. `flags_by` gives their flags."""
    return select(
        *keys,
        func.count().label("task_count"),
        func.count(tasks.c.duration_ms).label("timed_count"),
        func.min(tasks.c.started_ns).label("started_ns"),
        func.max(tasks.c.ended_ns).label("ended_ns"),
        *(summed(tasks.c[name]) for name in ("duration_ms", *FIGURES)),
    ).group_by(*keys)


def flags_by(*keys: ColumnElement[Any]) -> Select[Any]:
    """For groups of whole tasks: the keys, a flag and its count."""
    query = select(*keys, flags.c.flag, summed(flags.c.count)).join_from(tasks, flags, flags.c.task == tasks.c.id)
    return query.group_by(*keys, flags.c.flag)
