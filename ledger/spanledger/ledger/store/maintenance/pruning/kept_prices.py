"""The prices that stored calls already have. Removing text must move no dollar, even if prices have changed since."""

import json
from collections.abc import Collection, Iterator
from decimal import Decimal
from functools import lru_cache
from typing import Any

from msgspec.structs import replace
from sqlalchemy import Connection, select

from spanledger.ledger.facts import Usage
from spanledger.ledger.figures import FLAG_BITS
from spanledger.ledger.pricing.book import PriceBook, Priced
from spanledger.ledger.pricing.rates import Rates
from spanledger.ledger.pricing.terms import CallTerms
from spanledger.ledger.store.db.bulk import select_in
from spanledger.ledger.store.db.schema import calls, price_entries

_Key = tuple[int, str | None, int, int]
"""A call's or a pass's start, model, and tokens of input and output."""

_MODEL_CALLS = (
    select(calls, price_entries.c.entry)
    .outerjoin(price_entries, price_entries.c.id == calls.c.price_entry)
    .where(calls.c.is_tool == 0)
)


class KeptPrices(PriceBook):
    """Any other call is priced as usual. So are calls that look the same but had different prices."""

    def __init__(self, connection: Connection, task_keys: Collection[int], usual: PriceBook) -> None:
        super().__init__(usual.own)
        self._kept: dict[_Key, Priced | None] = {}
        ambiguous = set()
        for row in select_in(connection, _MODEL_CALLS, calls.c.task, task_keys):
            for key, priced in _parts_of(row):
                if self._kept.setdefault(key, priced) != priced:
                    ambiguous.add(key)
        for key in ambiguous:
            del self._kept[key]

    def price(self, terms: CallTerms, usage: Usage, start_ns: int, charge_nanos: int | None = None) -> Priced | None:
        today = super().price(terms, usage, start_ns, charge_nanos)
        key = (start_ns, terms.response_model or terms.request_model, usage.input or 0, usage.output or 0)
        if (kept := self._kept.get(key, today)) is None or kept is today:
            return kept
        # A row does not hold what the cache saved, and a seller's charge has no rates to work that out from.
        saving = today.cache_saving_nanos if kept.is_stated and today else kept.rates.charge(usage)[2]
        return replace(kept, cache_saving_nanos=saving)


def _parts_of(row: Any) -> Iterator[tuple[_Key, Priced | None]]:
    """A row has the sum of an answer and its passes. A pass's rates are not stored, so only its cost is kept."""
    details = json.loads(row.details or "{}")
    tokens_in, tokens_out, cost = row.input_tokens or 0, row.output_tokens or 0, row.cost_nanos or 0
    rates, is_stated = _rates_of(row.entry) if row.entry else (None, False)
    for extra in details.get("passes", ()):
        own_in, own_out, usd = extra["input_tokens"] or 0, extra["output_tokens"] or 0, extra["estimated_cost_usd"]
        own_cost = round((usd or 0) * 10**9)
        tokens_in, tokens_out, cost = tokens_in - own_in, tokens_out - own_out, cost - own_cost
        if usd is None or rates:
            priced = Priced(own_cost, None, 0, rates) if rates and usd is not None else None
            yield (row.started_ns, extra["model_name"], own_in, own_out), priced
    by_name, assumptions = bool(row.lacks & FLAG_BITS["calls_priced_by_name"]), tuple(details.get("assumptions", ()))
    priced = Priced(cost, row.input_cost_nanos, 0, rates, by_name, assumptions, is_stated) if rates else None
    yield (row.started_ns, row.name, tokens_in, tokens_out), priced


@lru_cache(maxsize=1024)
def _rates_of(entry: str) -> tuple[Rates, bool]:
    """With whether they stand for a charge that the seller stated."""
    description = json.loads(entry)
    rates = {name: Decimal(str(usd)) for name, usd in description.pop("rates").items()}
    return Rates(rates, description), description["source"] == "seller"
