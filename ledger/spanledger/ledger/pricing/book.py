"""The price of a call: by the user's own entries, else the seller's stated charge, else genai-prices' list."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import lru_cache
from typing import Any

from genai_prices.types import ModelPrice, TieredPrices
from msgspec import Struct
from msgspec.structs import replace

from spanledger.ledger.errors import BadInput
from spanledger.ledger.facts import Usage
from spanledger.ledger.pricing.catalogue import Listing, PriceTable, bundled_table
from spanledger.ledger.pricing.own_prices import OwnPrice, OwnPrices, first_ns_of
from spanledger.ledger.pricing.price_file import PriceFile
from spanledger.ledger.pricing.rates import MODALITIES, RATE_NAMES, ROUTER_FEE, Rates
from spanledger.ledger.pricing.terms import (
    AZURE_ROUTER_FEE_MTOK,
    US_INFERENCE,
    CallTerms,
    assumed_of_terms,
    assumed_of_tier,
    has_us_premium,
    tier_context,
)

SizeBands = list[tuple[int, Rates]]
"""Rates, each with the count of input tokens above which it applies. The largest count comes first."""

DAYS_UNTIL_OLD = 60

_MOSTLY_MEDIA = re.compile(r"audio|realtime|live|transcribe|sonic|image|banana|omni")
_ALWAYS_SEARCHES = re.compile(r"search-(preview|api)")
_ONE_KIND_OF_OUTPUT = re.compile(r"tts|^gpt-image")

_BILLED_BY_GROUNDED_PROMPT = re.compile(r"gemini-[12]\.")


class CallPrice(Struct, gc=False):
    cost_nanos: int
    input_cost_nanos: int | None
    cache_saving_nanos: int
    rates: Rates
    by_name: bool = False
    """True if only the model's name matched, so that this may be another seller's price."""
    assumptions: tuple[str, ...] = ()
    is_stated: bool = False
    """True if the cost is the charge that the seller stated."""
    is_old: bool = False
    """True if the rates come from a table that was old when the call was made."""


class Tariff:
    """One model's rates on some terms: over time, and by the size of the call."""

    def __init__(
        self,
        source: Listing | Rates,
        terms: CallTerms,
        assumed: Sequence[str] = (),
        entries: Sequence[OwnPrice] = (),
        *,
        discount_pct: Decimal | None = None,
    ) -> None:
        """`entries` are those of the user's own prices that led to this tariff."""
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
        """Returns what had to be assumed to price this usage, in words for the user."""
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
        """True if a unit needs a rate that is missing. Pictures in a prompt, and Gemini's audio, default to text's."""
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
            applied = {name: _price_above(start, price) for name, price in listed.items()}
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


class PriceBook:
    def __init__(
        self, own: PriceFile | None = None, table: PriceTable | None = None, as_of: date | None = None
    ) -> None:
        """`as_of` is the day on which the table was current. The bundled table is the default."""
        self.own, self._table, self.as_of = own or PriceFile(), table, as_of
        self._old_from_ns = math.inf if as_of is None else first_ns_of(as_of + timedelta(DAYS_UNTIL_OLD + 1))
        self.entries = OwnPrices(self.own.entries)
        self._tariff_in = lru_cache(maxsize=4096)(self._tariff)
        self.seller_name = lru_cache(maxsize=256)(self._seller_name)
        self._stated = lru_cache(maxsize=1024)(_stated_charge)

    @property
    def table(self) -> PriceTable:
        return self._table or bundled_table()  # which is slow to load, and so is not loaded before it is needed

    def check_aliases(self) -> None:
        for entry in self.own.entries:
            if (real := entry.same_as) and not self._knows(real, entry.covers.provider):
                raise BadInput(f"{entry.covers} is to be priced as {real}, for which there would be no price.")

    def _knows(self, model: str, provider: str | None) -> bool:
        return any(one.rates is not None for one in self.entries.for_models([model])) or bool(
            self.table.find_listing(provider, model)
        )

    def tariff(self, terms: CallTerms, start_ns: int) -> Tariff | None:
        return self._tariff_in(terms, self.entries.period_of(start_ns))

    def price(self, terms: CallTerms, usage: Usage, start_ns: int, charge_nanos: int | None = None) -> CallPrice | None:
        """Returns the price of this usage, or None if nothing gives one."""
        tariff, priced = self.tariff(terms, start_ns), None
        if usage.units:
            usage = _as_billed(usage, terms)
        if tariff and (rates := tariff.rates(start_ns, usage.input or 0)):
            priced = CallPrice(*rates.charge(usage), rates, tariff.by_name, tariff.assumptions(rates, usage))
            priced.is_old = start_ns >= self._old_from_ns and not tariff.is_own
        if charge_nanos is None or (priced and tariff and tariff.outranks_charge):
            return priced
        stated = self._stated(self.seller_name(terms.provider, terms.host), terms.response_model or terms.request_model)
        if priced is None or not priced.cost_nanos:
            return CallPrice(charge_nanos, None, 0, stated, is_stated=True)
        # The list still gives the proportions.
        share = charge_nanos / priced.cost_nanos
        for_input, saving = round((priced.input_cost_nanos or 0) * share), round(priced.cache_saving_nanos * share)
        return CallPrice(charge_nanos, for_input, saving, stated, is_stated=True)

    def _tariff(self, terms: CallTerms, period: date) -> Tariff | None:
        seller = self.seller_name(terms.provider, terms.host)
        given = [model.lower() for model in (terms.response_model, terms.request_model) if model]
        listing, assumed = _listing_of(self.table, given, terms)
        own = self.entries.covering(given, seller, listing, terms, period)
        alias = next((entry for entry in own if entry.same_as or entry.rates is not None), None)
        if alias and (real := alias.same_as):
            listing, assumed = _listing_as(self.table, real, seller, terms)
            of_real = self.entries.covering([real], seller, listing, terms, period)
            discounts = [entry for entry in own if entry.covers.model and entry.discount_pct is not None]
            own = [*discounts, *(entry for entry in of_real if not entry.same_as)]
        else:
            alias = None
        entry = next((one for one in own if listing or one.rates is not None), None)
        applied = [one for one in dict.fromkeys([alias, entry]) if one]
        if entry and entry.rates is not None:
            rates = _own_rates(entry, next(iter(given), "unknown"))
            return Tariff(rates, terms, _assumed_of_own(entry, terms), applied)
        if listing is None:
            return None
        # Whoever gives a discount for a tier has said what that tier costs.
        if entry and entry.covers.tier:
            assumed = [one for one in assumed if one != assumed_of_tier(terms.special_tier, listing.model.id)]
        return Tariff(listing, terms, assumed, applied, discount_pct=entry.discount_pct if entry else None)

    def _seller_name(self, spelling: str | None, host: str | None) -> str | None:
        """Returns one name for each seller, so that reports do not split by spelling."""
        provider = self.table.seller_at(host) or self.table.find_provider(spelling)
        return provider.id if provider else spelling and spelling.lower()


def _price_above(start: int, price: Decimal | TieredPrices) -> Decimal:
    if not isinstance(price, TieredPrices):
        return price
    passed = [tier for tier in price.tiers if tier.start <= start]
    return max(passed, key=lambda tier: tier.start).price if passed else price.base


def _listing_of(table: PriceTable, given: list[str], terms: CallTerms) -> tuple[Listing | None, list[str]]:
    """Returns the listing of the first name that has one, and what has to be assumed to use it."""
    host = table.seller_at(terms.host)
    listings = [table.find_listing(host.id if host else terms.provider, name) for name in given]
    if not (listing := next(filter(None, listings), None)):
        return None, []
    # Only Bedrock's request names the inference profile, on which the rate depends.
    if listing.provider.id == "aws" and (asked := listings[-1]) and _is_profile_of(asked, listing):
        listing = asked
    assumed = assumed_of_terms(listing, terms, host_is_known=host is not None)
    if listings[0] is None:
        assumed.append(f"the rate of {listing.model.id} for {terms.response_model}, which is not listed")
    return listing, assumed


def _listing_as(
    table: PriceTable, model: str, seller: str | None, terms: CallTerms
) -> tuple[Listing | None, list[str]]:
    """Returns the listing of the model that the user named. Only the tier and the region can then be assumed."""
    if not (found := table.find_listing(None if "/" in model else seller, model)):
        return None, []
    listing = Listing(found.provider, found.model, by_name=False)
    stated = CallTerms(seller, model, tier=terms.tier, region=terms.region)
    return listing, assumed_of_terms(listing, stated, host_is_known=True)


def _own_rates(entry: OwnPrice, model: str) -> Rates:
    covers = entry.covers
    limits = {"provider": covers.provider, "service_tier": covers.tier}
    description = {"source": "price file", "model": covers.model or model}
    return Rates(entry.rates or {}, description | {name: value for name, value in limits.items() if value})


def _assumed_of_own(entry: OwnPrice, terms: CallTerms) -> list[str]:
    """Returns the tier and region that an entry's rates are assumed to cover. A host's rates are its region's."""
    covers = entry.covers
    special = (None if covers.tier else terms.special_tier, None if covers.host else terms.special_region)
    return [f"the price file's plain rate of {covers.model} for {one}" for one in special if one and entry.rates]


def _stated_charge(seller: str | None, model: str | None) -> Rates:
    return Rates({}, {"source": "seller", "provider": seller, "model": model or "unknown"})


def _is_profile_of(asked: Listing, answered: Listing) -> bool:
    return asked.model.id.partition(".")[2] == answered.model.id.partition(".")[2]


def _as_billed(usage: Usage, terms: CallTerms) -> Usage:
    """Caps the web searches at 1 for Gemini before version 3, which bills for each prompt and not for each query."""
    units, model = usage.units or {}, terms.response_model or terms.request_model or ""
    if units.get("web_searches", 0) > 1 and _BILLED_BY_GROUNDED_PROMPT.search(model):
        return replace(usage, units={**units, "web_searches": 1})
    return usage
