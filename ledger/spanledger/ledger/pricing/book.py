"""The rates in force for a call: the user's own first, then genai-prices'."""

import re
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from typing import Any

from genai_prices.types import ModelPrice, TieredPrices

from spanledger.ledger.errors import BadInput
from spanledger.ledger.pricing.catalogue import Listing, find_listing, find_provider, unprefixed
from spanledger.ledger.pricing.price_file import PriceFile
from spanledger.ledger.pricing.rates import TOKEN_RATES, Rates

_SNAPSHOT_DATE = re.compile(r"[-@](\d{4}-\d\d-\d\d|\d{8})$")
_CONTEXTS: dict[str | None, dict[str, str]] = {
    "flex": {"service_tier": "flex"},
    "priority": {"service_tier": "priority"},
    "fast": {"service_tier": "fast", "speed": "fast"},
    "batch": {"processing": "batch"},
}

Tiers = list[tuple[int, Rates]]  # each applies above that many input tokens; largest first


def undated(model: str) -> str:
    return _SNAPSHOT_DATE.sub("", model)


class Tariff:
    """One model's prices over time and by the size of the call."""

    def __init__(self, source: Listing | Rates, tier: str | None = None) -> None:
        self._source, self._tier = source, tier
        self.by_name = isinstance(source, Listing) and source.by_name
        self._by_minute = lru_cache(maxsize=4096)(self._tiers_in_minute)  # prices change on the minute at most
        self._known: dict[str, Tiers] = {}

    def rates(self, start_ns: int, input_tokens: int) -> Rates | None:
        for above, rates in self._by_minute(start_ns // 60_000_000_000):
            if input_tokens > above:
                return rates
        return None

    def _tiers_in_minute(self, minute: int) -> Tiers:
        if isinstance(self._source, Rates):
            return [(-1, self._source)]
        provider, model = self._source.provider, self._source.model
        # A host that borrows the maker's entry does not offer the maker's service tiers.
        context = _CONTEXTS.get(self._tier) if any(model is own for own in provider.models) else None
        prices = model.get_prices(datetime.fromtimestamp(minute * 60, UTC), context)
        key = repr(vars(prices))
        if key not in self._known:
            description = {"source": "genai-prices", "provider": provider.id, "model": model.id}
            tier = self._tier if context else None
            self._known[key] = _tiers(prices, {**description, "service_tier": tier}, free="free" in model.id)
        return self._known[key]


def _tiers(prices: ModelPrice, description: dict[str, Any], *, free: bool) -> Tiers:
    listed = {
        name: price for name in (*TOKEN_RATES, "requests_kcount") if (price := vars(prices).get(name)) is not None
    }
    if not listed and not free:
        return []
    starts = {tier.start for price in listed.values() if isinstance(price, TieredPrices) for tier in price.tiers}

    def above(start: int, price: Decimal | TieredPrices) -> Decimal:
        if not isinstance(price, TieredPrices):
            return price
        passed = [tier for tier in price.tiers if tier.start <= start]
        return max(passed, key=lambda tier: tier.start).price if passed else price.base

    def rates(start: int) -> Rates:
        applied = {name: above(start, price) for name, price in listed.items()}
        return Rates(applied, {**description, "above_input_tokens": None if start < 0 else start})

    return [(start, rates(start)) for start in sorted({-1, *starts}, reverse=True)]


class PriceBook:
    def __init__(self, own: PriceFile | None = None) -> None:
        self.own = own or PriceFile()
        self.tariff = lru_cache(maxsize=4096)(self._tariff)
        self.provider_name = lru_cache(maxsize=256)(self._provider_name)

    def check_aliases(self) -> None:
        for name, target in self.own.aliases.items():
            if target not in self.own.models and find_listing(None, target) is None:
                raise BadInput(f'Price file: aliases."{name}" names "{target}", for which there is no price.')

    def _tariff(self, provider: str | None, models: tuple[str | None, ...], tier: str | None) -> Tariff | None:
        """`models` are the call's names for its model, best first."""
        given = [model.lower() for model in models if model]
        for name in given:
            for _, bare in unprefixed(name):
                for spelling in (bare, undated(bare)):
                    if spelling in self.own.models or spelling in self.own.aliases:
                        return self._own_tariff(provider, spelling, tier)
        listings = [listing for name in given if (listing := find_listing(provider, name))]
        return Tariff(listings[0], tier) if listings else None

    def _own_tariff(self, provider: str | None, name: str, tier: str | None) -> Tariff | None:
        name = self.own.aliases.get(name, name)
        if name in self.own.models:
            return Tariff(Rates(self.own.models[name], {"source": "price file", "model": name}))
        listing = find_listing(None if "/" in name else provider, name)
        # The user has said which price applies, so it is no guess.
        return Tariff(Listing(listing.provider, listing.model, by_name=False), tier) if listing else None

    def _provider_name(self, spelling: str | None) -> str | None:
        """One name for each provider, so that reports do not split by spelling."""
        provider = find_provider(spelling)
        return provider.id if provider else spelling and spelling.lower()
