"""The price of a call: by the user's own entries, else the seller's stated charge, else genai-prices' list."""

import re
from datetime import date
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from spanledger.ledger.errors import BadInput
from spanledger.ledger.facts import Usage
from spanledger.ledger.pricing.catalogue import Listing, find_listing, find_provider, seller_at
from spanledger.ledger.pricing.entries import OwnPrice
from spanledger.ledger.pricing.own_prices import OwnPrices
from spanledger.ledger.pricing.price_file import PriceFile
from spanledger.ledger.pricing.rates import Rates
from spanledger.ledger.pricing.tariff import Tariff
from spanledger.ledger.pricing.terms import CallTerms, assumed_of_terms, assumed_of_tier

_BILLED_BY_GROUNDED_PROMPT = re.compile(r"gemini-[12]\.")


class Priced(Struct, gc=False):
    cost_nanos: int
    input_cost_nanos: int | None
    cache_saving_nanos: int
    rates: Rates
    by_name: bool = False
    assumptions: tuple[str, ...] = ()
    is_stated: bool = False


class PriceBook:
    def __init__(self, own: PriceFile | None = None) -> None:
        self.own = own or PriceFile()
        self.entries = OwnPrices(self.own.entries)
        self._tariff_in = lru_cache(maxsize=4096)(self._tariff)
        self.seller_name = lru_cache(maxsize=256)(self._seller_name)
        self._stated = lru_cache(maxsize=1024)(_stated_charge)

    def check_aliases(self) -> None:
        for entry in self.own.entries:
            if (real := entry.same_as) and not self._knows(real, entry.covers.provider):
                raise BadInput(f"{entry.covers} is to be priced as {real}, for which there would be no price.")

    def _knows(self, model: str, provider: str | None) -> bool:
        return any(one.rates is not None for one in self.entries.naming([model])) or bool(find_listing(provider, model))

    def tariff(self, terms: CallTerms, start_ns: int) -> Tariff | None:
        return self._tariff_in(terms, self.entries.period_of(start_ns))

    def price(self, terms: CallTerms, usage: Usage, start_ns: int, charge_nanos: int | None = None) -> Priced | None:
        """None where nothing gives a price."""
        tariff, priced = self.tariff(terms, start_ns), None
        if usage.units:
            usage = _as_billed(usage, terms)
        if tariff and (rates := tariff.rates(start_ns, usage.input or 0)):
            priced = Priced(*rates.charge(usage), rates, tariff.by_name, tariff.assumptions(rates, usage))
        if charge_nanos is None or (priced and tariff and tariff.outranks_charge):
            return priced
        stated = self._stated(self.seller_name(terms.provider, terms.host), terms.response_model or terms.request_model)
        if priced is None or not priced.cost_nanos:
            return Priced(charge_nanos, None, 0, stated, is_stated=True)
        # The list still gives the proportions.
        share = charge_nanos / priced.cost_nanos
        for_input, saving = round((priced.input_cost_nanos or 0) * share), round(priced.cache_saving_nanos * share)
        return Priced(charge_nanos, for_input, saving, stated, is_stated=True)

    def _tariff(self, terms: CallTerms, period: date) -> Tariff | None:
        seller = self.seller_name(terms.provider, terms.host)
        given = [model.lower() for model in (terms.response_model, terms.request_model) if model]
        listing, assumed = _listed(given, terms)
        own = self.entries.covering(given, seller, listing, terms, period)
        alias = next((entry for entry in own if entry.same_as or entry.rates is not None), None)
        if alias and (real := alias.same_as):
            listing, assumed = _listed_as(real, seller, terms)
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
        """One name for each seller, so that reports do not split by spelling."""
        provider = seller_at(host) or find_provider(spelling)
        return provider.id if provider else spelling and spelling.lower()


def _listed(given: list[str], terms: CallTerms) -> tuple[Listing | None, list[str]]:
    """With what has to be assumed to use it."""
    host = seller_at(terms.host)
    listings = [find_listing(host.id if host else terms.provider, name) for name in given]
    if not (listing := next(filter(None, listings), None)):
        return None, []
    # Only Bedrock's request names the inference profile, on which the rate depends.
    if listing.provider.id == "aws" and (asked := listings[-1]) and _is_profile_of(asked, listing):
        listing = asked
    assumed = assumed_of_terms(listing, terms, host_is_known=host is not None)
    if listings[0] is None:
        assumed.append(f"the rate of {listing.model.id} for {terms.response_model}, which is not listed")
    return listing, assumed


def _listed_as(model: str, seller: str | None, terms: CallTerms) -> tuple[Listing | None, list[str]]:
    """The user has said which price applies, so only the tier and the region can be a guess."""
    if not (found := find_listing(None if "/" in model else seller, model)):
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
    """A host's own rates are those of its region."""
    covers = entry.covers
    special = (None if covers.tier else terms.special_tier, None if covers.host else terms.special_region)
    return [f"the price file's plain rate of {covers.model} for {one}" for one in special if one and entry.rates]


def _stated_charge(seller: str | None, model: str | None) -> Rates:
    return Rates({}, {"source": "seller", "provider": seller, "model": model or "unknown"})


def _is_profile_of(asked: Listing, answered: Listing) -> bool:
    return asked.model.id.partition(".")[2] == answered.model.id.partition(".")[2]


def _as_billed(usage: Usage, terms: CallTerms) -> Usage:
    """Before Gemini 3, a prompt that searched is billed once, however many queries it made."""
    units, model = usage.units or {}, terms.response_model or terms.request_model or ""
    if units.get("web_searches", 0) > 1 and _BILLED_BY_GROUNDED_PROMPT.search(model):
        return replace(usage, units={**units, "web_searches": 1})
    return usage
