"""One model's rates on the terms of a sale: over time, by the size of the call, and with what they assume."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

from genai_prices.types import ModelPrice, TieredPrices, TimeOfDateConstraint

from spanledger.ledger.facts import Usage
from spanledger.ledger.pricing import sellers
from spanledger.ledger.pricing.assumptions import Assumption, assumed_of_usage, depends_on_usage, is_settled_by
from spanledger.ledger.pricing.catalogue import Listing
from spanledger.ledger.pricing.own_prices import OwnPrice
from spanledger.ledger.pricing.rates import RATE_NAMES, ROUTER_FEE, Rates
from spanledger.ledger.pricing.terms import Sale

_TIER_CONTEXTS = {"fast": {"service_tier": "fast", "speed": "fast"}, "batch": {"processing": "batch"}}


class Band(NamedTuple):
    above: int
    """The count of input tokens above which the rates apply."""
    rates: Rates
    assumed: tuple[Assumption, ...]


class Tariff:
    def __init__(
        self,
        sale: Sale,
        source: Listing | Rates,
        assumed: Iterable[Assumption] = (),
        entries: Sequence[OwnPrice] = (),
        fees: Mapping[str, Decimal] | None = None,
    ) -> None:
        """`entries` are those of the user's own prices that led to this tariff, and `fees` what they add to a list."""
        self.sale, self._source, self.entries, self._fees = sale, source, entries, fees or {}
        self._assumed = tuple(assumed)
        self._discount_pct = next((one.discount_pct for one in entries if one.discount_pct is not None), None)
        self.is_named = any(entry.covers.model for entry in entries)
        self.is_own = isinstance(source, Rates)
        self.outranks_charge = self.is_own or bool(self._discount_pct)
        listing = source if isinstance(source, Listing) else None
        self.by_name = bool(listing and listing.by_name and self._unsettled([Assumption("", "seller")]))
        self.model = listing.model.id if listing else next(iter(sale.names), "")
        self._omissions = [
            (Assumption(rule.assumed.format(model=self.model), "list", rule.rate, rule.above), rule.applies)
            for rule in (sellers.omissions(listing.provider.id, listing.id) if listing else ())
        ]
        self._depends_on_usage = bool(self._omissions) or depends_on_usage(self.model)
        # OpenAI's list is whole: its dearest models have no discount for the cache.
        self._may_lack_cache_rate = listing is not None and listing.provider.id != "openai"
        self._by_minute = lru_cache(maxsize=4096)(self._bands_in_minute)  # prices change on the minute at most
        self._known: dict[str, list[Band]] = {}

    @property
    def sizes(self) -> set[int]:
        """Every count of input tokens above which the list has, or has had, other rates."""
        return {
            start
            for one in self._listed_prices
            for start in _starts(one if isinstance(one, ModelPrice) else one.prices)
        }

    @property
    def varies_by_hour(self) -> bool:
        return any(isinstance(getattr(one, "constraint", None), TimeOfDateConstraint) for one in self._listed_prices)

    @property
    def _listed_prices(self) -> list[Any]:
        if isinstance(self._source, Rates):
            return []
        prices = self._source.model.prices
        return [*(prices if isinstance(prices, list) else [prices]), *(self._source.model.price_variants or ())]

    def bands(self, start_ns: int) -> list[Band]:
        """Returns the rates for each size of call, the largest first."""
        return self._by_minute(start_ns // 60_000_000_000)

    def band(self, start_ns: int, input_tokens: int) -> Band | None:
        for band in self._by_minute(start_ns // 60_000_000_000):
            if input_tokens > band.above:
                return band
        return None

    def assumptions(self, band: Band, usage: Usage) -> tuple[Assumption, ...]:
        """Returns what had to be assumed to price this usage."""
        lacks_cache_rate = usage.cache_read and self._may_lack_cache_rate and band.rates.lacks_cache_read
        if not (usage.units or usage.cache_write or self._depends_on_usage or lacks_cache_rate):
            return band.assumed
        of_list = [one for one, applies in self._omissions if applies(usage) and (usage.input or 0) > (one.above or -1)]
        if lacks_cache_rate:
            words = f"the input rate for cached tokens, which have no listed rate for {self.model}"
            of_list.append(Assumption(words, "list", "cache_read_mtok"))
        of_usage = assumed_of_usage(self.model, band.rates, usage, is_own=self.is_own)
        return (*band.assumed, *self._unsettled(of_list), *of_usage)

    def assumed_of_any_call(self, start_ns: int) -> list[str]:
        """Returns all that these terms make us assume, of calls of one size or another."""
        of_bands = (one for band in reversed(self.bands(start_ns)) for one in band.assumed)
        return list(dict.fromkeys(one.words for one in (*of_bands, *self._unsettled(dict(self._omissions)))))

    def _unsettled(self, assumptions: Iterable[Assumption]) -> tuple[Assumption, ...]:
        prices = [entry for entry in self.entries if entry.sets_the_price or entry.is_listed]
        return tuple(
            one
            for one in assumptions
            if one.rate not in self._fees and not any(is_settled_by(one, entry, self.sale) for entry in prices)
        )

    def _bands_in_minute(self, minute: int) -> list[Band]:
        listing, sale = self._source, self.sale
        if isinstance(listing, Rates):
            return [Band(-1, listing, self._unsettled(self._assumed))]
        seller, when = listing.provider.id, datetime.fromtimestamp(minute * 60, UTC)
        factor = sellers.regional_factor(seller, listing.id, sale.region, when.date()) if sale.region else 1
        when = sellers.moment_in_table(seller, listing.id, when, is_vertex=sale.is_vertex)
        context = _tier_context(listing, sale.tier, when)
        prices = listing.model.get_prices(when, context)
        assumed = (*self._assumed, *self._assumed_at(listing, when, has_tier=bool(context), has_region=bool(factor)))
        starts = _starts(listing.model.get_prices(when))
        key = repr((vars(prices), starts, factor, assumed, bool(context)))
        if key not in self._known:
            tier = context and sale.tier
            description = {"source": "genai-prices", "provider": seller, "model": self.model, "service_tier": tier}
            bands, starts_in_tier = [], _starts(prices)
            share = 1 if context else sellers.share_of_standard_rate(seller, sale.tier)
            for start in sorted(starts | starts_in_tier, reverse=True):
                words = f"the {tier} rate of {self.model} for short prompts, the only one that is listed"
                of_size = () if start in starts_in_tier else (Assumption(words, "list", above=start),)
                if rates := self._rates(listing, prices, start, (factor or 1) * share, description):
                    bands.append(Band(start, rates, self._unsettled((*assumed, *of_size))))
            self._known[key] = bands
        return self._known[key]

    def _assumed_at(
        self, listing: Listing, when: datetime, *, has_tier: bool, has_region: bool
    ) -> Iterator[Assumption]:
        sale, model = self.sale, listing.model
        if sale.tier and not has_tier:
            half = "" if sellers.share_of_standard_rate(listing.provider.id, sale.tier) == 1 else "half "
            words = f"{half}the standard rate for the tier {sale.tier}, which is not listed for {model.id}"
            yield Assumption(words, "tier")
        if not has_region:
            yield Assumption(f"the global rate of {model.id} in the region {sale.region}", "region")
        in_doubt = sellers.is_peak_rate_in_doubt(listing.provider.id, listing.id, when.date())
        if in_doubt and model.get_prices(when) != model.get_prices(sellers.off_peak(when)):
            yield Assumption(
                f"the usual peak rate of {model.id} on a day that may have had another", "list", day=when.date()
            )

    def _rates(
        self, listing: Listing, prices: ModelPrice, start: int, factor: Fraction | int, description: Mapping[str, Any]
    ) -> Rates | None:
        """Returns the rates above a size. A model that is listed without any has no price, unless it is called free."""
        usd = {name: _price_above(start, price) for name in RATE_NAMES if (price := vars(prices).get(name)) is not None}
        if not usd and listing.id != sellers.GUARDRAILS:
            return Rates({}, description) if "free" in listing.id else None
        details: dict[str, Any] = {"above_input_tokens": None if start < 0 else start}
        usd |= sellers.further_rates(listing.provider.id, listing.id, usd)
        if factor != 1:
            usd |= {name: one * factor.numerator / factor.denominator for name, one in usd.items() if "_mtok" in name}
            details |= {"region": self.sale.region} if self.sale.region else {}
        if self.sale.is_routed and listing.provider.id == "azure":
            usd[ROUTER_FEE] = sellers.AZURE_ROUTER_FEE_MTOK
        if self._discount_pct:
            usd = {name: one * (100 - self._discount_pct) / 100 for name, one in usd.items()}
            details |= {"source": "price file", "discount_pct": float(self._discount_pct)}
        return Rates(usd | dict(self._fees), {**description, **details})


def _tier_context(listing: Listing, tier: str | None, when: datetime) -> dict[str, str] | None:
    """Returns genai-prices' context for a tier, or None if the seller's list does not have that tier at this time."""
    # A host that borrows the maker's entry does not offer the maker's tiers, but for batches at half price.
    if tier is None or (tier != "batch" and listing.lister is not listing.provider):
        return None
    context = _TIER_CONTEXTS.get(tier, {"service_tier": tier})
    variants = (one for one in listing.model.price_variants or () if not one.constraint or one.constraint.active(when))
    return context if any(one.when.items() <= context.items() for one in variants) else None


def _starts(prices: ModelPrice) -> set[int]:
    tiered = (price for price in vars(prices).values() if isinstance(price, TieredPrices))
    return {-1, *(tier.start for price in tiered for tier in price.tiers)}


def _price_above(start: int, price: Decimal | TieredPrices) -> Decimal:
    if not isinstance(price, TieredPrices):
        return price
    passed = [tier for tier in price.tiers if tier.start <= start]
    return max(passed, key=lambda tier: tier.start).price if passed else price.base
