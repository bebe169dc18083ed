"""What a model costs on given terms, and what a user should know about an entry that was just stored."""

import json
from collections.abc import Iterator
from datetime import UTC, date, datetime
from typing import NamedTuple

from spanledger.ledger.models import Price
from spanledger.ledger.pricing.book import PriceBook
from spanledger.ledger.pricing.changes import outranking
from spanledger.ledger.pricing.own_prices import NO_PROVIDER, Coverage, OwnPrice
from spanledger.ledger.pricing.rates import RATE_NAMES
from spanledger.ledger.pricing.terms import CallTerms
from spanledger.ledger.reports.parameters import to_ns

RIVALS_NAMED = 5


class Quote(NamedTuple):
    """What a model costs on given terms, and why."""

    prices: list[Price]
    """One price for each size of call, the smallest first. Empty if the model has no price."""
    entries: list[OwnPrice]
    """The user's own entries that apply."""
    assumptions: list[str]
    other_entries: list[OwnPrice]
    """The user's entries that name the model or its seller, but do not apply on these terms."""


def quote(book: PriceBook, call: Coverage, when: datetime) -> Quote:
    terms = CallTerms(
        call.provider, call.model, tier=call.tier, host=call.host and call.host.strip("[]"), region=call.region
    )
    tariff = book.tariff(terms, to_ns(when))
    bands = tariff.bands(to_ns(when)) if tariff else []
    prices = [Price.model_validate(json.loads(band.rates.entry)) for band in reversed(bands)]
    for price in prices:
        price.rates = {name: price.rates[name] for name in RATE_NAMES if name in price.rates} | price.rates
    applied = list(tariff.entries) if tariff else []
    sellers = {None, call.provider, *(price.provider for price in prices)}
    general = [entry for entry in book.own.entries if entry.covers.model is None and entry.covers.provider in sellers]
    others = [entry for entry in (*book.entries.for_models([call.model or ""]), *general) if entry not in applied]
    return Quote(prices, applied, tariff.assumed_of_any_call(to_ns(when)) if tariff else [], others)


def moment_on(day: date | None) -> datetime:
    """The time at which to price a day: noon, since some sellers charge less at night. The default is now."""
    return datetime(day.year, day.month, day.day, 12, tzinfo=UTC) if day else datetime.now(UTC)


def cautions(entry: OwnPrice, book: PriceBook) -> Iterator[str]:
    """Ways in which an entry may not do what its author meant."""
    covers = entry.covers
    if covers.provider not in (None, NO_PROVIDER) and not book.table.find_provider(covers.provider):
        yield f"{covers.provider} is no seller in the price list. The entry covers calls whose spans give that name."
    is_bare_discount = entry.rates is None and not (entry.same_as or entry.is_listed)
    if covers.model and is_bare_discount and not book.table.find_listing(covers.provider, covers.model):
        yield f"{covers.model} is not in the price list. The entry holds only where a listed model prices its calls."
    if entry.rates and (listed := quote(PriceBook(table=book.table), covers, moment_on(covers.since)).prices):
        if lacking := [name for name in listed[0].rates if name not in entry.rates]:
            yield (
                f"The list has rates for {covers.model} that the entry lacks: {', '.join(lacking)}."
                " Such tokens now cost what plain ones do, and other units nothing."
            )
        if len(listed) > 1 and not covers.above:
            yield f"The list charges more for long calls to {covers.model}, and the entry does not. A discount would."
    rivals = outranking(entry, book.own.entries)
    for rival in rivals[:RIVALS_NAMED]:
        yield f"For the calls that both cover, this entry takes precedence: {rival}."
    if len(rivals) > RIVALS_NAMED:
        yield f"So do {len(rivals) - RIVALS_NAMED:,} more."
