"""The sums that budgets are held against, for each dimension that has a budget.

Like all sums they are recomputed, here in three steps so that none grows with the month: a block of tasks from its
subtotals, a day from its blocks, and a month from its days. Each change gets a version, by which processes follow them.
"""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, Table, Text, bindparam, case, func, literal, select

from spanledger.ledger.budgets import ALL, NS_PER_DAY, BudgetPeriod, budgeted_model, period_at
from spanledger.ledger.payers import TAG_PREFIX
from spanledger.ledger.store.db.database import prefer_indexes
from spanledger.ledger.store.db.payers import SUBTOTALS_OF_TASKS, user_of, with_tag
from spanledger.ledger.store.db.schema import BLOCK_SIZE, balance_blocks, balances, budgets, days, subtotals, tasks
from spanledger.ledger.store.db.settings import BALANCE_CURSOR, get_setting, put_setting
from spanledger.ledger.store.db.statements import batches, rounded_down, row_type, select_in, summed, upsert_rows

_Changes = dict[tuple[int, str], float | None]
"""Nano-dollars by the start of a period and a value. None says that nothing is spent there any more."""

_BlockRow, _BalanceRow = row_type(balance_blocks), row_type(balances)
_BLOCKS_AT_ONCE = 500
_CHARGED = ("cost_nanos", "missing_nanos", "stand_in_nanos")


def spend_by_value(connection: Connection, dimension: str, *keys: ColumnElement[Any]) -> "Select[*tuple[Any, ...]]":
    """Selects the keys, a dimension's values, and what budgets charge each of them."""
    source: Any = SUBTOTALS_OF_TASKS
    value: ColumnElement[Any] = literal(ALL, Text)
    if dimension.startswith(TAG_PREFIX):
        source, value = with_tag(source, subtotals, dimension)
    elif dimension == "user":
        value = user_of(subtotals)
    elif dimension == "model":
        names = connection.scalars(select(days.c.model).where(days.c.model.is_not(None)).distinct())
        value = case({ALL: ALL} | {name: budgeted_model(name) for name in names}, value=subtotals.c.model)
    elif dimension != ALL:
        value = subtotals.c[dimension]
    first, *others = (func.coalesce(summed(subtotals.c[name]), 0) for name in _CHARGED)
    spent, named = sum(others, first), value.label("account_value")
    query = select(*keys, named, spent).select_from(source).where(subtotals.c.kind == "model", value.is_not(None))
    return query.group_by(*keys, named.name).having(spent > 0)


def budgeted_dimensions(connection: Connection) -> list[str]:
    """Steps from one to the next in the index, since there may be a budget for each of many customers."""
    query, found = select(func.min(budgets.c.dimension)), list[str]()
    while (one := connection.scalar(query.where(budgets.c.dimension > found[-1]) if found else query)) is not None:
        found.append(one)
    return found


def refresh_balances(connection: Connection, dimensions: Collection[str], blocks: Collection[int]) -> None:
    """Recomputes all that depends on these blocks. The sums by day must be up to date, and the caller `summing`."""
    if dimensions:
        prefer_indexes(connection)
    for dimension in dimensions:
        changed: set[tuple[int, str]] = set()
        for some in _ranges(blocks):
            changed |= _refresh_blocks(connection, dimension, some)
        if changed:
            _refresh_periods(connection, dimension, changed)


def forget_balances(connection: Connection, dimension: str) -> None:
    for table in (balance_blocks, balances):
        connection.execute(table.delete().where(table.c.dimension == dimension))


def latest_cursor(connection: Connection) -> str:
    return get_setting(connection, BALANCE_CURSOR)


def parse_cursor(cursor: str) -> tuple[str, int]:
    """Returns the generation and the version. A follower with another generation must read everything again."""
    generation, _, version = cursor.partition(":")
    return generation, int(version) if version.isdecimal() and len(version) < 19 else 0


def begin_generation(connection: Connection) -> None:
    """Tells of a change that versions cannot: of the budgets, or a deletion, which must leave no name behind."""
    _, version = parse_cursor(latest_cursor(connection))
    put_setting(connection, BALANCE_CURSOR, f"{os.urandom(8).hex()}:{version}")


def _ranges(blocks: Collection[int]) -> Iterator[range]:
    run: list[int] = []
    for block in sorted(blocks):
        if run and (block != run[-1] + 1 or len(run) == _BLOCKS_AT_ONCE):
            yield range(run[0], run[-1] + 1)
            run = []
        run.append(block)
    if run:
        yield range(run[0], run[-1] + 1)


def _refresh_blocks(connection: Connection, dimension: str, blocks: range) -> set[tuple[int, str]]:
    """Returns the days and values whose spend has changed."""
    keys = rounded_down(subtotals.c.task, BLOCK_SIZE), rounded_down(subtotals.c.started_ns, NS_PER_DAY)
    first, end = blocks.start * BLOCK_SIZE, blocks.stop * BLOCK_SIZE
    in_blocks = [(key >= first) & (key < end) for key in (subtotals.c.task, tasks.c.id)]
    found = connection.execute(spend_by_value(connection, dimension, *keys).where(*in_blocks))
    new = {(task // BLOCK_SIZE, day, value): spent for task, day, value, spent in found}
    stored = select(*balance_blocks.c["block", "started_ns", "value", "spent_nanos"]).where(
        balance_blocks.c.dimension == dimension, balance_blocks.c.block.between(blocks.start, blocks.stop - 1)
    )
    old = {(block, day, value): spent for block, day, value, spent in connection.execute(stored)}
    changes = {key: new.get(key) for key in new.keys() | old.keys() if new.get(key) != old.get(key)}
    rows = [
        _BlockRow(dimension=dimension, started_ns=day, value=value, block=block, spent_nanos=spent)
        for (block, day, value), spent in changes.items()
    ]
    _write(connection, balance_blocks, rows)
    return {(day, value) for _, day, value in changes}


def _refresh_periods(connection: Connection, dimension: str, changed: set[tuple[int, str]]) -> None:
    generation, version = parse_cursor(latest_cursor(connection))
    put_setting(connection, BALANCE_CURSOR, f"{generation}:{version + 1}")
    steps: tuple[tuple[BudgetPeriod, Table], ...] = (("day", balance_blocks), ("month", balances))
    for period, parts in steps:
        sums = _added_up(connection, dimension, period, parts, changed)
        rows = [
            _BalanceRow(
                dimension=dimension,
                period=period,
                started_ns=start,
                value=value,
                spent_nanos=spent,
                version=version + 1,
            )
            for (start, value), spent in sums.items()
        ]
        _write(connection, balances, rows)
        if None in sums.values():
            begin_generation(connection)


def _added_up(
    connection: Connection, dimension: str, period: BudgetPeriod, parts: Table, changed: set[tuple[int, str]]
) -> _Changes:
    values_by_period: dict[tuple[int, int], set[str]] = defaultdict(set)
    for day, value in changed:
        values_by_period[period_at(period, day)].add(value)
    sums: _Changes = {}
    for (start, end), values in values_by_period.items():
        query = select(parts.c.value, func.sum(parts.c.spent_nanos)).group_by(parts.c.value)
        query = query.where(parts.c.dimension == dimension, parts.c.started_ns.in_(range(start, end, NS_PER_DAY)))
        query = query.where(balances.c.period == "day") if parts is balances else query
        found = dict(map(tuple, select_in(connection, query, parts.c.value, values)))
        sums |= {(start, value): found.get(value) for value in values}
    return sums


def _write(connection: Connection, table: Table, rows: list[Any]) -> None:
    """Stores the rows in place of those with their keys. One without `spent_nanos` only deletes."""
    keys = table.primary_key.columns.keys()
    updates = ", ".join(f"{name} = excluded.{name}" for name in table.c.keys() if name not in keys)  # noqa: SIM118
    for some in batches((row for row in rows if row.spent_nanos), 50_000):
        upsert_rows(connection, table, some, f"ON CONFLICT ({', '.join(keys)}) DO UPDATE SET {updates}")
    if gone := [{f"gone_{name}": getattr(row, name) for name in keys} for row in rows if not row.spent_nanos]:
        connection.execute(table.delete().where(*(table.c[name] == bindparam(f"gone_{name}") for name in keys)), gone)
