"""The price of a call: by the user's own entries, else the seller's stated charge, else genai-prices' list."""

import math
from collections.abc import Collection, Sequence
from datetime import date, timedelta
from decimal import Decimal
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from spanledger.ledger.errors import BadInput
from spanledger.ledger.facts import Usage
from spanledger.ledger.pricing.assumptions import (
    Remedy,
    assumed_of_host,
    assumed_of_listing,
    assumed_of_name,
    assumed_of_own,
    remedy_for,
)
from spanledger.ledger.pricing.catalogue import PriceTable, bundled_table
from spanledger.ledger.pricing.own_prices import OwnPrice, OwnPrices, first_ns_of
from spanledger.ledger.pricing.price_file import PriceFile
from spanledger.ledger.pricing.rates import Rates
from spanledger.ledger.pricing.sellers import BILLED_BY_GROUNDED_PROMPT
from spanledger.ledger.pricing.stand_ins import stand_in_for
from spanledger.ledger.pricing.tariff import Tariff
from spanledger.ledger.pricing.terms import CallTerms, Sale

DAYS_UNTIL_OLD = 60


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
    remedy: Remedy | None = None
    listed: Rates | None = None
    """The rates that would have applied, had the seller stated no charge."""


class PriceBook:
    def __init__(
        self, own: PriceFile | None = None, table: PriceTable | None = None, as_of: date | None = None
    ) -> None:
        """`as_of` is the day on which the table was current. The bundled table is the default."""
        self.own, self._table, self.as_of = own or PriceFile(), table, as_of
        self._old_from_ns = math.inf if as_of is None else first_ns_of(as_of + timedelta(DAYS_UNTIL_OLD + 1))
        self.entries = OwnPrices(self.own.entries)
        self._tariff_in = lru_cache(maxsize=4096)(self._tariff)
        self.seller_name = lru_cache(maxsize=256)(lambda spelling, host: self.table.seller_name(spelling, host))
        self.stand_in = lru_cache(maxsize=1024)(lambda terms, embeds: stand_in_for(self.table, terms, embeds))
        self._stated = lru_cache(maxsize=1024)(_stated_charge)

    @property
    def table(self) -> PriceTable:
        return self._table or bundled_table()  # which is slow to load, and so is not loaded before it is needed

    def check_aliases(self, known_broken: Collection[OwnPrice] = ()) -> None:
        for entry in self.broken_aliases():
            if entry not in known_broken:
                raise BadInput(f"{entry.covers} is to be priced as {entry.same_as}, for which there would be no price.")

    def broken_aliases(self) -> list[OwnPrice]:
        return [one for one in self.own.entries if one.same_as and not self._knows(one.same_as, one.covers.provider)]

    def _knows(self, model: str, provider: str | None) -> bool:
        return any(one.rates is not None for one in self.entries.for_models([model])) or bool(
            self.table.find_listing(provider, model)
        )

    def tariff(self, terms: CallTerms, start_ns: int, input_tokens: int = 0) -> Tariff | None:
        return self._tariff_in(terms, self.entries.period_of(start_ns), self.entries.size_of(input_tokens))

    def price(
        self, terms: CallTerms, usage: Usage, start_ns: int, charge_nanos: int | None = None, *, is_sum: bool = False
    ) -> CallPrice | None:
        """Returns the price of this usage, or None if nothing gives one."""
        size = 0 if is_sum else usage.input or 0
        tariff, priced = self.tariff(terms, start_ns, size), None
        if usage.units:
            usage = _as_billed(usage, terms)
        if tariff and (band := tariff.band(start_ns, size)):
            priced = CallPrice(*band.rates.charge(usage), band.rates, tariff.by_name)
            priced.is_old = start_ns >= self._old_from_ns and not tariff.is_own
            if assumed := tariff.assumptions(band, usage):
                priced.assumptions = tuple(one.words for one in assumed)
                priced.remedy = remedy_for(assumed, tariff.sale, tariff.entries, band.rates, usage)
        if charge_nanos is None or (priced and tariff and tariff.outranks_charge):
            return priced
        stated = self._stated(self.seller_name(terms.provider, terms.host), terms.response_model or terms.request_model)
        if priced is None or not priced.cost_nanos:
            return CallPrice(charge_nanos, None, 0, stated, is_stated=True)
        # The list still gives the proportions.
        share = charge_nanos / priced.cost_nanos
        for_input, saving = round((priced.input_cost_nanos or 0) * share), round(priced.cache_saving_nanos * share)
        return CallPrice(charge_nanos, for_input, saving, stated, is_stated=True, listed=priced.rates)

    def _tariff(self, terms: CallTerms, period: date, size: int) -> Tariff | None:
        sale = Sale(self.table, terms)
        listing, own = sale.listing, self.entries.covering(sale.names, sale, sale.listing, period, size)
        assumed = [*assumed_of_name(sale, listing), *assumed_of_host(sale, listing)] if listing else []
        alias = next((entry for entry in own if entry.same_as or entry.rates is not None), None)
        if alias and (real := alias.same_as):
            # The user has named the model, and with a prefix the seller too.
            listing, assumed = self.table.find_listing(None if "/" in real else sale.seller, real), []
            listing = listing and listing._replace(by_name=False)
            of_name = [
                one for one in own if one.fees or one.is_listed or (one.covers.model and one.discount_pct is not None)
            ]
            of_real = self.entries.covering([real], sale, listing, period, size)
            own = [*of_name, *(entry for entry in of_real if not entry.same_as)]
        else:
            alias = None
        entry = next((one for one in own if one.rates is not None or (listing and one.discount_pct is not None)), None)
        fees, adding = _fees_among(own, entry, sale)
        applied = [one for one in dict.fromkeys([entry, alias, *adding, *(one for one in own if one.is_listed)]) if one]
        if entry and entry.rates is not None:
            rates = _own_rates(entry, {**entry.rates, **fees} if entry.rates else {}, sale)
            return Tariff(sale, rates, assumed_of_own(entry, sale), applied)
        if listing:
            return Tariff(sale, listing, [*assumed, *assumed_of_listing(self.table, listing)], applied, fees)
        # A model that is billed only by the search, say, needs no token rates.
        is_whole = adding and adding[0].covers.model and not any(name.endswith("_mtok") for name in fees)
        return Tariff(sale, _own_rates(adding[0], fees, sale), (), applied) if is_whole else None


def _fees_among(
    own: Sequence[OwnPrice], pricing: OwnPrice | None, sale: Sale
) -> tuple[dict[str, Decimal], list[OwnPrice]]:
    """Returns the single rates that entries add to a call's price, and those entries. The first to give a rate wins."""
    fees: dict[str, Decimal] = {}
    adding = []
    for entry in own:
        given = (entry.rates if entry is pricing else None) or entry.fees
        # What a token costs depends on the tier, so its rate holds only for the tier that it was given for.
        holds_for_tokens = entry.covers.tier or not sale.tier or given is entry.rates
        new = {
            name: usd for name, usd in given.items() if name not in fees and (holds_for_tokens or "_mtok" not in name)
        }
        fees |= new
        adding += [entry] if new else []
    return fees, adding


def _own_rates(entry: OwnPrice, usd: dict[str, Decimal], sale: Sale) -> Rates:
    covers = entry.covers
    limits = {"provider": covers.provider, "service_tier": covers.tier, "region": covers.region}
    description = {"source": "price file", "model": covers.model or next(iter(sale.names), "unknown")}
    return Rates(usd, description | {name: value for name, value in limits.items() if value})


def _stated_charge(seller: str | None, model: str | None) -> Rates:
    return Rates({}, {"source": "seller", "provider": seller, "model": model or "unknown"})


def _as_billed(usage: Usage, terms: CallTerms) -> Usage:
    """Turns queries into one grounded prompt, for the models that bill by those."""
    if not BILLED_BY_GROUNDED_PROMPT.search(terms.response_model or terms.request_model or ""):
        return usage
    units = dict(usage.units or {})
    for queries, prompts in (("web_searches", "web_searches"), ("maps_searches", "maps_prompts")):
        if units.pop(queries, None):
            units[prompts] = 1
    return replace(usage, units=units)
