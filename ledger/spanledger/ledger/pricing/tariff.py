"""One model's prices on some terms: over time, and by the size of the call."""

import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from typing import Any

from genai_prices.types import ModelPrice, TieredPrices

from spanledger.ledger.facts import Usage
from spanledger.ledger.pricing.catalogue import Listing
from spanledger.ledger.pricing.entries import OwnPrice
from spanledger.ledger.pricing.rates import Rates
from spanledger.ledger.pricing.terms import AZURE_ROUTER_FEE_MTOK, US_INFERENCE, CallTerms, has_us_premium, tier_context
from spanledger.ledger.pricing.units import MODALITIES, RATE_NAMES, ROUTER_FEE

SizeBands = list[tuple[int, Rates]]  # each applies above that many input tokens; largest first

_MOSTLY_MEDIA = re.compile(r"audio|realtime|live|transcribe|sonic|image|banana|omni")
_ALWAYS_SEARCHES = re.compile(r"search-(preview|api)")
_ONE_KIND_OF_OUTPUT = re.compile(r"tts|^gpt-image")


class Tariff:
    def __init__(
        self,
        source: Listing | Rates,
        terms: CallTerms,
        assumed: Sequence[str] = (),
        entries: Sequence[OwnPrice] = (),
        *,
        discount_pct: Decimal | None = None,
    ) -> None:
        """`entries` are the user's own that led here."""
        self._source, self._terms, self.assumed, self._discount_pct = source, terms, tuple(assumed), discount_pct
        self.entries = entries
        self.is_named = any(entry.covers.model for entry in entries)
        self.is_own = isinstance(source, Rates)
        self.outranks_charge = self.is_own or bool(discount_pct)
        self.by_name = isinstance(source, Listing) and source.by_name
        self._model = source.model.id if isinstance(source, Listing) else terms.response_model or terms.request_model
        self._needs_split = bool(_MOSTLY_MEDIA.search(self._model or "")) and "tts" not in (self._model or "")
        self._always_searches = bool(_ALWAYS_SEARCHES.search(self._model or "")) and not self.is_own
        self._by_minute = lru_cache(maxsize=4096)(self._bands_in_minute)  # prices change on the minute at most
        self._known: dict[str, SizeBands] = {}

    def rates(self, start_ns: int, input_tokens: int) -> Rates | None:
        for above, rates in self._by_minute(start_ns // 60_000_000_000):
            if input_tokens > above:
                return rates
        return None

    def bands(self, start_ns: int) -> SizeBands:
        return self._by_minute(start_ns // 60_000_000_000)

    def assumptions(self, rates: Rates, usage: Usage) -> tuple[str, ...]:
        """What had to be assumed to price this usage, in words for the user."""
        if usage.units or usage.cache_write or self._needs_split or self._always_searches:
            return (*self.assumed, *self._assumed_of_usage(rates, usage))
        return self.assumed

    def _assumed_of_usage(self, rates: Rates, usage: Usage) -> Iterator[str]:
        units = usage.units or {}
        if usage.cache_write and usage.cache_write_1h is None and rates.depends_on_cache_lifetime:
            yield "the five-minute rate for cache writes whose lifetime the span does not give"
        if self._always_searches and "web_searches" not in units and "requests_kcount" not in rates.names:
            yield f"no fee for the searches of {self._model}, which the span does not count"
        for unit in units:
            if not rates.knows(unit):
                yield f"no charge for {unit}, which has no rate for {self._model}"
            elif self._lacks_media_rate(rates, unit):
                yield f"the text rate for {unit} of {self._model}"
        media = [
            name
            for name in MODALITIES
            if any(rates.depends_on(f"{side}_{name}_tokens") for side in ("input", "output"))
        ]
        has_split = usage.by_modality or any(name in unit for name in MODALITIES for unit in units)
        if self._needs_split and not has_split and rates.counts_tokens and (media or not self.is_own):
            yield f"text rates for all tokens of {self._model}, since the span does not split them by modality"
        for name in media if usage.cache_read and not usage.by_modality else ():
            if (
                rates.depends_on(cached := f"cache_{name}_read_tokens")
                and f"input_{name}_tokens" in units
                and cached not in units
            ):
                yield f"that no cached token was {name}"

    def _lacks_media_rate(self, rates: Rates, unit: str) -> bool:
        """Pictures in a prompt cost what text does, and so does Gemini's audio unless it is listed."""
        if rates.is_free or unit.replace("_tokens", "_mtok") in rates.names:
            return False
        if unit == "input_audio_tokens":
            return "gemini" not in (self._model or "")
        is_media_output = (
            unit.startswith("output_") and any(name in unit for name in MODALITIES) and unit.endswith("_tokens")
        )
        return is_media_output and not _ONE_KIND_OF_OUTPUT.search(self._model or "")

    def _bands_in_minute(self, minute: int) -> SizeBands:
        listing, terms = self._source, self._terms
        if isinstance(listing, Rates):
            return [(-1, listing)]
        context = tier_context(listing, terms.special_tier)
        prices = listing.model.get_prices(datetime.fromtimestamp(minute * 60, UTC), context)
        key = repr(vars(prices))
        if key not in self._known:
            description = {"source": "genai-prices", "provider": listing.provider.id, "model": listing.model.id}
            self._known[key] = self._bands(
                listing, prices, {**description, "service_tier": context and terms.special_tier}
            )
        return self._known[key]

    def _bands(self, listing: Listing, prices: ModelPrice, description: Mapping[str, Any]) -> SizeBands:
        listed = {name: price for name in RATE_NAMES if (price := vars(prices).get(name)) is not None}
        if not listed and "free" not in listing.model.id:
            return []
        starts = {tier.start for price in listed.values() if isinstance(price, TieredPrices) for tier in price.tiers}

        def rates(start: int) -> Rates:
            applied = {name: _above(start, price) for name, price in listed.items()}
            details: dict[str, Any] = {"above_input_tokens": None if start < 0 else start}
            if has_us_premium(listing, self._terms):
                applied |= {name: usd * US_INFERENCE for name, usd in applied.items() if name.endswith("_mtok")}
                details["region"] = "us"
            if self._terms.is_routed and listing.provider.id == "azure":
                applied[ROUTER_FEE] = AZURE_ROUTER_FEE_MTOK
            if self._discount_pct:
                applied = {name: usd * (100 - self._discount_pct) / 100 for name, usd in applied.items()}
                details |= {"source": "price file", "discount_pct": float(self._discount_pct)}
            return Rates(applied, {**description, **details})

        return [(start, rates(start)) for start in sorted({-1, *starts}, reverse=True)]


def _above(start: int, price: Decimal | TieredPrices) -> Decimal:
    if not isinstance(price, TieredPrices):
        return price
    passed = [tier for tier in price.tiers if tier.start <= start]
    return max(passed, key=lambda tier: tier.start).price if passed else price.base
