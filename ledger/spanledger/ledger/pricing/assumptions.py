"""What has to be assumed to price a call, and which entry of the user's would settle it.

A rate is listed only if this seller lists this very model, for this kind of host, region, tier and size.
"""

import re
from collections.abc import Iterator, Sequence
from datetime import date, timedelta
from typing import Literal, NamedTuple

from spanledger.ledger.facts import Usage
from spanledger.ledger.model_names import model_name
from spanledger.ledger.pricing import sellers
from spanledger.ledger.pricing.catalogue import Listing, PriceTable
from spanledger.ledger.pricing.own_prices import LISTED, NO_PROVIDER, Coverage, OwnPrice
from spanledger.ledger.pricing.rates import MAIN_RATES, MODALITIES, Rates, rate_of
from spanledger.ledger.pricing.terms import Sale
from spanledger.ledger.usage_arithmetic import SEARCH_CONTEXT, TOOL_PROMPT

Doubt = Literal["name", "seller", "list", "tier", "region"]

_MOSTLY_MEDIA = re.compile(r"^(?!.*tts).*(audio|realtime|live|transcribe|sonic|image|banana|omni)")
_ALWAYS_SEARCHES = re.compile(r"search-(preview|api)")
_ONE_KIND_OF_OUTPUT = re.compile(r"tts|^gpt-image")

ON_SUBSCRIPTION = "stands for a subscription"
"""Stored with each such call, and `reconcile` finds them by it. Other words would miss the calls already stored."""


class Assumption(NamedTuple):
    words: str
    about: Doubt | None = None
    """Why the list may not hold: for this model's name, for this seller, for some of its calls, this tier or region."""
    rate: str | None = None
    """The one rate that is in doubt. Without this and `about`, only a fuller span can settle the matter."""
    above: int | None = None
    day: date | None = None
    """`above` and `day` limit the doubt to calls with more input tokens than that, or on that day."""


class Remedy(NamedTuple):
    """The entry that would end a call's assumptions, with the names of the rates that the user has to give."""

    covers: Coverage
    rates: tuple[str, ...]


def assumed_of_name(sale: Sale, listing: Listing) -> Iterator[Assumption]:
    name, model = sale.sold_as, listing.model.id
    if model_name(name).is_fine_tune and not model_name(model).is_fine_tune:
        yield Assumption(f"the rate of {model} for a fine-tune of it", "name")
    elif not listing.is_for(name):
        yield Assumption(f"the rate of {model} for {name}, which is not listed", "name")
    # A request that Bedrock itself got under an id with no profile has stayed in its region.
    if model.startswith("regional.") and not sale.profile and not (sale.is_at_sellers_api and "." in sale.names[-1]):
        yield Assumption("Bedrock's regional rate, since the span does not name the inference profile", "name")


def assumed_of_host(sale: Sale, listing: Listing) -> Iterator[Assumption]:
    seller, model, host = listing.provider.id, listing.model.id, sale.terms.host
    if sale.subscription:
        yield Assumption(f"the list price of {model}, though {sale.subscription} {ON_SUBSCRIPTION}", "seller")
    elif listing.by_name and (sale.is_at_sellers_api or (sale.named and not sale.names_only_a_client)):
        yield Assumption(f"{seller}'s rate for {model}, which {sale.seller} does not list", "seller")
    elif sellers.RESELLERS_HOSTS.search(host or "") or (
        sellers.can_run_anywhere(seller, listing.id) and sale.host_of is not listing.provider
    ):
        if host:
            yield Assumption(f"{seller}'s rate for {model}, which was served by {host}", "seller")
        elif listing.by_name or sale.named is None or sale.names_only_a_client:
            yield Assumption(f"{seller}'s rate for {model}, since the span does not say who served it", "seller")


def assumed_of_listing(table: PriceTable, listing: Listing) -> Iterator[Assumption]:
    seller, maker, model = listing.provider.id, listing.lister.id, listing.model.id
    if maker != seller and not sellers.resells_at_list_price(seller, maker, listing.id):
        yield Assumption(f"{maker}'s rate for {model}, which {seller} sells at rates of its own", "seller")
    for part in table.unread.get((maker, model), ()):
        yield Assumption(
            f"that {part} in the entry of {model}, which this version cannot apply, changes nothing", "list"
        )


def assumed_of_own(entry: OwnPrice, sale: Sale) -> Iterator[Assumption]:
    """Yields the tier and region that an entry's plain rates are assumed to cover."""
    special: dict[Doubt, str | None] = {"tier": sale.tier, "region": sale.terms.special_region}
    for about, which in special.items() if entry.rates else ():
        if which:
            yield Assumption(f"the price file's plain rate of {entry.covers.model} for {which}", about)


def is_settled_by(assumption: Assumption, entry: OwnPrice, sale: Sale) -> bool:
    """Whether the user's entry says what was assumed. A discount alone does not say which list it comes off."""
    covers = entry.covers
    if assumption.about == "tier":
        return covers.tier is not None
    if assumption.about == "region":
        return bool(covers.region or covers.host or (covers.model or "").startswith(f"{sale.region}."))
    confirms_the_list = entry.is_listed or entry.discount_pct == 0 or entry.same_as in sale.names
    if assumption.about == "name":
        return confirms_the_list and covers.model in model_name(sale.sold_as).spellings
    if covers.model is None and entry.is_listed:
        return assumption.about is not None
    if assumption.about == "seller" and covers.model is None:  # it has no list but the one that was borrowed
        return not sale.is_at_sellers_api and bool(covers.host or not sale.named)
    return assumption.about is not None and confirms_the_list and covers.model is not None


def depends_on_usage(model: str) -> bool:
    """True if even plain tokens of this model may need an assumption."""
    return bool(_MOSTLY_MEDIA.search(model) or _ALWAYS_SEARCHES.search(model))


def assumed_of_usage(model: str, rates: Rates, usage: Usage, *, is_own: bool) -> Iterator[Assumption]:
    units = usage.units or {}
    if usage.cache_write and usage.cache_write_1h is None and rates.depends_on_cache_lifetime:
        yield Assumption("the five-minute rate for cache writes whose lifetime the span does not give")
    counts_searches = "web_searches" in units or "requests_kcount" in rates.names
    if not (is_own or counts_searches) and _ALWAYS_SEARCHES.search(model):
        yield Assumption(f"no fee for the searches of {model}, which the span does not count", rate="requests_kcount")
    for unit in units:
        if not rates.knows(unit):
            yield Assumption(f"no charge for {unit}, which has no rate for {model}", rate=rate_of(unit))
        elif _lacks_media_rate(model, rates, unit):
            yield Assumption(f"the text rate for {unit} of {model}", rate=rate_of(unit))
    if TOOL_PROMPT in units and "web_searches" in units and SEARCH_CONTEXT not in units:
        yield Assumption("that all tokens from Gemini's tools are billed, though those from a search are not")
    media = [
        name for name in MODALITIES if any(rates.depends_on(f"{side}_{name}_tokens") for side in ("input", "output"))
    ]
    has_split = usage.by_modality or any(name in unit for name in MODALITIES for unit in units if "tokens" in unit)
    if not has_split and rates.counts_tokens and (media or not is_own) and _MOSTLY_MEDIA.search(model):
        yield Assumption(f"text rates for all tokens of {model}, since the span does not split them by modality")
    for name in media if usage.cache_read and not usage.by_modality else ():
        cached = f"cache_{name}_read_tokens"
        if rates.depends_on(cached) and f"input_{name}_tokens" in units and cached not in units:
            yield Assumption(f"that no cached token was {name}")


def _lacks_media_rate(model: str, rates: Rates, unit: str) -> bool:
    """True if a unit needs a rate that is missing. Pictures in a prompt, and Gemini's audio, default to text's."""
    if rates.is_free or rate_of(unit) in rates.names:
        return False
    if unit == "input_audio_tokens":
        return "gemini" not in model
    is_media_output = unit in (f"output_{name}_tokens" for name in MODALITIES)
    return is_media_output and not _ONE_KIND_OF_OUTPUT.search(model)


def remedy_for(
    assumptions: Sequence[Assumption], sale: Sale, entries: Sequence[OwnPrice], rates: Rates, usage: Usage
) -> Remedy | None:
    """Returns the one entry that settles all that an entry can, as narrow as an entry can be for those doubts."""
    doubts = {one.about for one in assumptions if not one.rate} - {None}
    asked = [one.rate for one in assumptions if one.rate]
    if not (sale.names and (doubts or asked)):
        return None
    model = sale.sold_as if "name" in doubts else sale.listed_name or sale.names[0]
    host = sale.terms.host if "seller" in doubts and (sale.subscription or not sale.is_at_sellers_api) else None
    covers = Coverage(
        sale.subscription if sale.subscription in sale.names else model,
        provider=None if host or doubts == {"name"} else sale.seller or NO_PROVIDER,
        host=f"[{host}]" if host and ":" in host else host,
        tier=sale.tier if doubts or any(name.endswith("_mtok") for name in asked) else None,
    )
    if doubts:
        covers = _narrowed(covers._replace(region=sale.region), assumptions, entries)
        # Rates replace all that the list says, and also the charges that OpenRouter states for other calls.
        used = [*(MAIN_RATES if rates.counts_tokens else ()), *rates.used_by(usage)]
        asked = [*([LISTED] if sale.seller == "openrouter" and "name" not in doubts else used), *asked]
    return Remedy(covers, tuple(dict.fromkeys(asked)))


def _narrowed(covers: Coverage, assumptions: Sequence[Assumption], entries: Sequence[OwnPrice]) -> Coverage:
    """Limits an entry to the size or the day that is in doubt, and so that it wins over the user's others."""
    if len(doubts := [one for one in assumptions if one.about and not one.rate]) == 1:
        day = doubts[0].day
        covers = covers._replace(above=doubts[0].above, since=day, until=day and day + timedelta(1))
    for rival in (entry.covers for entry in entries if entry.covers.model and entry.sets_the_price):
        covers = Coverage(*(part if own is None else own for own, part in zip(covers, rival, strict=True)))  # type: ignore[arg-type]
    return covers
