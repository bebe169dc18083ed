"""What reports say of the price table."""

from datetime import date

from sqlalchemy import func, select

from spanledger.ledger.store.db.price_state import get_price_state
from spanledger.ledger.store.db.schema import days
from spanledger.ledger.store.queries.records import Queries


class PriceQueries(Queries):
    def as_of(self) -> date | None:
        return get_price_state(self._connection).as_of()

    def first_day_at_old_prices_ns(self) -> int | None:
        """The first day with a call at old prices, in the whole ledger."""
        query = select(func.min(days.c.started_ns)).where(days.c.flag == "calls_at_old_prices")
        first: int | None = self._connection.scalar(query)
        return first
