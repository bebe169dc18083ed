"""What the same calls would cost at another model or tier. It reads the ledger, and changes nothing in it."""

import json
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

from spanledger.ledger.errors import BadInput
from spanledger.ledger.facts import Usage
from spanledger.ledger.figures import USAGE_COLUMNS
from spanledger.ledger.models import Alternative
from spanledger.ledger.pricing.book import PriceBook
from spanledger.ledger.pricing.caches import cache_rules
from spanledger.ledger.pricing.terms import STANDARD_TIER, CallTerms
from spanledger.ledger.reports.parameters import check_choice, latest_plausible_time, to_ns
from spanledger.ledger.reports.totals import usd
from spanledger.ledger.store import AlikeCalls, Question, Snapshot
from spanledger.ledger.text import label

TIERS = (STANDARD_TIER, "batch", "flex", "priority")
MAX_ALTERNATIVES = 24
CAUTION = "These are the same token counts at other prices. Quality and token counts may differ."

_MAX_ASSUMPTIONS = 5
_NS_PER_HALF_HOUR, _NS_PER_DAY = 1_800 * 10**9, 86_400 * 10**9
_MEDIA_OUTPUT = ("output_image_tokens", "output_audio_tokens", "output_video_tokens", "images")

WhatIf = tuple[str | None, str | None]
"""A model and a tier. None leaves each call its own."""


def what_ifs(models: Sequence[str], tiers: Sequence[str]) -> list[WhatIf]:
    """Each model at each tier, from the names as users type them."""
    names, tiers = [label(one.strip()) for one in models], [one.strip().lower() for one in tiers]
    if None in names:
        raise BadInput("as_model needs the name of a model, such as gpt-5-mini.")
    for tier in tiers:
        check_choice("as_tier", tier, TIERS)
    asked: list[WhatIf] = list(dict.fromkeys(product(names or [None], [*tiers] if tiers else (None,))))
    if len(asked) > MAX_ALTERNATIVES:
        raise BadInput(f"That makes {len(asked):,} pairs of a model and a tier. Ask for {MAX_ALTERNATIVES} at most.")
    return [one for one in asked if any(one)]


def alternatives(snapshot: Snapshot, question: Question, asked: list[WhatIf], book: PriceBook) -> list[Alternative]:
    now_ns = to_ns(latest_plausible_time())
    used = [one.keys for one in snapshot.usage.groups(question.by("provider", "model")) if one.keys[1]]
    sellers = {None, *(seller for seller, _ in used)}
    for model in dict.fromkeys(model for model, _ in asked if model):
        offers = [tariff for one in sellers if (tariff := book.tariff(_terms(book, one, model, None, now_ns), now_ns))]
        if not offers:
            raise BadInput(f"There is no price for {model!r}. Check its name, or add it with `spanledger prices set`.")
        if not any((band := one.band(now_ns, 0)) and not band.rates.bills_other_units for one in offers):
            raise BadInput(f"{model!r} is not priced by the token, so these calls cannot be priced at it.")
    terms = {_terms(book, seller, model or own, tier, now_ns) for (model, tier), (seller, own) in product(asked, used)}
    tariffs = [tariff for one in terms if (tariff := book.tariff(one, now_ns))]
    sizes = {size for tariff in tariffs for size in tariff.sizes} | {one.covers.above or 0 for one in book.own.entries}
    period_ns = _NS_PER_HALF_HOUR if any(tariff.varies_by_hour for tariff in tariffs) else _NS_PER_DAY
    groups = snapshot.savings.alike_calls(question, period_ns, sorted(size for size in sizes if size > 0))
    return [_priced(groups, model, tier, book) for model, tier in asked]


def _terms(book: PriceBook, seller: str | None, model: str, tier: str | None, at_ns: int) -> CallTerms:
    """The terms at the calls' own seller if that sells the model, and otherwise at the one that lists it."""
    tariff = book.tariff(terms := CallTerms(seller, model, tier=tier), at_ns)
    if tariff and tariff.sale.listing and tariff.sale.listing.by_name and not tariff.is_named:
        return terms._replace(provider=tariff.sale.listing.provider.id)
    return terms


def _priced(groups: list[AlikeCalls], model: str | None, tier: str | None, book: PriceBook) -> Alternative:
    nanos, before, moved, kept, unpriced, assumptions = 0.0, 0.0, 0, 0, 0, set[str]()
    for calls in groups:
        usage, price = _mean_usage(calls), None
        before += calls.cost_nanos or 0
        is_another = model is not None or tier != calls.tier
        if is_another and (name := model or calls.model) and (model is None or _could_do(model, calls, usage)):
            region = json.loads(calls.price or "{}").get("region")
            terms = CallTerms(calls.provider, name, tier=tier or calls.tier, region=region)
            listed = _terms(book, calls.provider, model, terms.tier, calls.started_ns) if model else terms
            terms = terms if listed.provider == calls.provider else listed
            price = book.price(terms, usage, calls.started_ns)
        if price:
            nanos, moved = nanos + price.cost_nanos * calls.call_count, moved + calls.call_count
            assumptions.update(price.assumptions, _assumed_of_the_cache(model, calls, usage) if model else ())
        elif calls.cost_nanos is None:
            unpriced += calls.call_count
        else:
            nanos, kept = nanos + calls.cost_nanos, kept + calls.call_count
    is_comparable = before and all(calls.cost_nanos is not None for calls in groups)
    return Alternative(
        model=model,
        tier=tier,
        cost_usd=usd(round(nanos)) if moved or kept else None,
        change_pct=100 * (nanos / before - 1) if is_comparable else None,
        calls=moved,
        unchanged_calls=kept,
        unpriced_calls=unpriced,
        assumptions=sorted(assumptions)[:_MAX_ASSUMPTIONS],
    )


def _assumed_of_the_cache(model: str, calls: AlikeCalls, usage: Usage) -> Iterator[str]:
    """The calls keep their cache hits, which the other model may not give on the same terms."""
    own, other = cache_rules(calls.provider, calls.model), cache_rules(None, model)
    if usage.cache_read and other.marker and not own.marker:
        yield f"the same cache hits and no writes, though {model} charges extra for the writes that they need"
    if usage.cache_read and (usage.input or 0) < other.minimum:
        yield f"the same cache hits, though {model} caches nothing below {other.minimum:,} tokens"


def _mean_usage(calls: AlikeCalls) -> Usage:
    """The mean of calls with the same rates costs their mean price, fees for each request included."""
    columns = {**USAGE_COLUMNS, "cache_write_1h_tokens": "cache_write_1h"}
    means: dict[str, Any] = {field: (getattr(calls, name) or 0) / calls.call_count for name, field in columns.items()}
    return Usage(**means, units=json.loads(calls.details or "{}").get("units"), by_modality=True)


def _could_do(model: str, calls: AlikeCalls, usage: Usage) -> bool:
    """A model that chats makes no embeddings, pictures or speech, and one that embeds does nothing else."""
    makes_media = any(unit in _MEDIA_OUTPUT for unit in usage.units or ())
    return bool(usage.input) and not makes_media and (calls.call_kind == "embedding") == ("embed" in model.lower())
