"""What reports say of the price table."""

from datetime import date

from spanledger.ledger.store.db.price_state import get_price_state
from spanledger.ledger.store.queries.records import Queries


class PriceQueries(Queries):
    def as_of(self) -> date | None:
        return get_price_state(self._connection).as_of()
