"""Reading the budgets, their balances, and the requests that they have stopped."""

from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, Table, case, or_, select

from spanledger.ledger.budgets import BUDGET_PERIODS, EACH, Account, BalanceFeed, BudgetPeriod, Budgets, period_at
from spanledger.ledger.store.balances import latest_cursor, parse_cursor
from spanledger.ledger.store.db.database import prefer_indexes
from spanledger.ledger.store.db.schema import balances, budget_stops, budgets
from spanledger.ledger.store.db.statements import summed
from spanledger.ledger.store.queries.records import Queries

_CLOCK_SKEW_NS = 300 * 10**9  # a follower's clock may still be in the period before


def stored_budgets(connection: Connection, *conditions: ColumnElement[bool]) -> Budgets:
    rows = connection.execute(select(*budgets.c["dimension", "value", "period", "max_cost_nanos"]).where(*conditions))
    return Budgets((Account(dimension, value, period), limit) for dimension, value, period, limit in rows)


class BudgetQueries(Queries):
    def all(self) -> Budgets:
        return stored_budgets(self._connection)

    def periods(self) -> set[BudgetPeriod]:
        return set(self._connection.scalars(select(budgets.c.period).distinct()))

    def covering(self, values: list[str]) -> Budgets:
        """The budgets that may give these values their limits."""
        return stored_budgets(self._connection, budgets.c.value.in_([EACH, *values]))

    def spent(self, dimension: str, period: str, start_ns: int, values: list[str] | None) -> dict[str, float]:
        """The nano-dollars that each of these values, or of all, has spent in a period."""
        query = select(balances.c.value, balances.c.spent_nanos)
        return self._by_value(query, balances, dimension, period, start_ns, values)

    def stops(self, dimension: str, period: str, start_ns: int, values: list[str] | None) -> dict[str, int]:
        query = select(budget_stops.c.value, summed(budget_stops.c.count)).group_by(budget_stops.c.value)
        return self._by_value(query, budget_stops, dimension, period, start_ns, values)

    def _by_value(
        self, query: Select[Any], table: Table, dimension: str, period: str, start_ns: int, values: list[str] | None
    ) -> dict[str, Any]:
        query = query.where(table.c.dimension == dimension, table.c.period == period, table.c.started_ns == start_ns)
        rows = self._connection.execute(query if values is None else query.where(table.c.value.in_(values)))
        return dict(map(tuple, rows))

    def feed(self, cursor: str | None, now_ns: int) -> BalanceFeed:
        prefer_indexes(self._connection)
        latest = latest_cursor(self._connection)
        (generation, version), (its_generation, its_version) = parse_cursor(latest), parse_cursor(cursor or "")
        starts = {period: period_at(period, now_ns - _CLOCK_SKEW_NS)[0] for period in BUDGET_PERIODS}
        if cursor is not None and its_generation == generation and its_version <= version:
            is_current = balances.c.started_ns >= case(starts, value=balances.c.period)
            return BalanceFeed(latest, self._spent(balances.c.version > its_version, is_current))
        found, spent = self.all(), []
        for dimension, period in found.kinds:
            is_of_kind = (balances.c.dimension == dimension) & (balances.c.period == period)
            spent += self._spent(is_of_kind, balances.c.started_ns >= starts[period])
        return BalanceFeed(latest, spent, list(found.limits.items()))

    def _spent(self, *conditions: ColumnElement[bool]) -> list[tuple[Account, int, int]]:
        query = select(*balances.c["dimension", "value", "period", "started_ns", "spent_nanos"])
        rows = self._connection.execute(query.where(*conditions, or_(*map(_has_budget_for, (EACH, balances.c.value)))))
        return [
            (Account(dimension, value, period), start, round(spent)) for dimension, value, period, start, spent in rows
        ]


def _has_budget_for(value: object) -> ColumnElement[bool]:
    is_of_kind = (budgets.c.dimension == balances.c.dimension) & (budgets.c.period == balances.c.period)
    return select(budgets.c.period).where(is_of_kind, budgets.c.value == value).exists()
