"""A model call's tokens, its price and its gaps. Budgets share `probable_spend`, so they agree with the ledger."""

from collections.abc import Iterable
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from spanledger.ledger.accounting.calls.call import BilledPass, CountedCall, has_finished
from spanledger.ledger.accounting.calls.sightings import charge_of, meter_sighting_in, usage_of
from spanledger.ledger.accounting.calls.usage_checks import keys_in_scope
from spanledger.ledger.diagnosis import was_cut_off
from spanledger.ledger.facts import ExtraPass, Failure, ModelCallFact, Usage
from spanledger.ledger.figures import CALL_GAP_BITS, FLAG_BITS, REMEDIES, total
from spanledger.ledger.pricing.book import CallPrice, PriceBook
from spanledger.ledger.pricing.price_file import remedy_as_text
from spanledger.ledger.pricing.rates import Rates
from spanledger.ledger.pricing.sellers import REFUSAL_IS_BILLED, REFUSALS
from spanledger.ledger.pricing.terms import CallTerms, tier_name
from spanledger.ledger.usage_arithmetic import restatements, sum_usage, with_passes

_MOST_TOKENS_OF_NO_OUTPUT = 8  # an empty answer may still count a few
_GAPS_THAT_ESTIMATES_COVER = FLAG_BITS["cut_off_calls"] | FLAG_BITS["calls_without_usage"]

_terms_of = lru_cache(maxsize=1024)(CallTerms)  # a cache lookup is quicker than building the tuple


class PriceBreakdown(Struct, gc=False):
    """The price of a call's answer and of each of its passes. None stands for an unknown price."""

    answer: CallPrice | None
    passes: list[tuple[ExtraPass, CallPrice | None]]
    """Each pass has its own model's rates, and is held against a long-context threshold by itself."""
    unpriced: list[tuple[CallTerms, Usage]]
    """The parts that have no price."""

    @property
    def is_stated(self) -> bool:
        """True if the seller stated the charge. That covers the passes, which then have no price of their own."""
        return self.answer is not None and self.answer.is_stated

    @property
    def parts(self) -> list[CallPrice | None]:
        return [self.answer] if self.is_stated else [self.answer, *(priced for _, priced in self.passes)]


class ProbableSpend(Struct, gc=False):
    """What a call and its passes used, with the meter's estimate in place of the counts that are missing."""

    cost_nanos: int
    """The cost of the parts that have a price."""
    tokens: int
    unpriced: dict[str | None, str | None]
    """The model's name for each part that has no price, with the name of its stand-in, if it has one."""
    stand_in_nanos: int
    """What those parts cost at their stand-ins' rates."""
    is_whole: bool
    """True if an estimate covers all that the call is billed by, and every part has a price."""


def bill(call: CountedCall, prices: PriceBook, *, has_tools_below: bool) -> None:
    """Give a model call its tokens, its price and its gaps (rules 2, 6, 10 and 11)."""
    model_call = call.model_call
    assert model_call is not None
    call.provider = prices.seller_name(model_call.provider, model_call.host)
    call.model_name = model_call.response_model or model_call.request_model
    if call.status == "clone":
        return
    if model_call.cache_hit:
        call.status = "cache_hit"
        return
    call.usage = usage = model_call.raw_usage or model_call.usage
    call.cost_nanos, call.tier = None, tier_name(model_call.service_tier)
    if len(call.sightings) > 1 and (failure := _fetched_failure(call)):
        call.status, call.failure = "failed", failure
        return
    if usage.input is not None or usage.output is not None or usage.units or charge_of(model_call) is not None:
        _price(call, model_call, prices)
    if call.failure and has_finished(model_call) and model_call.may_be_billed is None:
        call.status, call.failure = "answered", None  # the error came in the caller, after the answer
    if call.failure:
        started = bool(usage.input or usage.output) or _first_item_came(call, model_call)
        known = model_call.may_be_billed
        if (started or was_cut_off(call.failure)) if known is None else known:
            call.status = "cut_off"
            call.flag("cut_off_calls")
    elif not _is_complete(model_call, call.rates) or (model_call.partial_if_tools_below and has_tools_below):
        call.flag("calls_without_usage")
    is_instant = model_call.took_no_time and call.cost_nanos and not call.failure
    # On a producer's span, a hit beside cached tokens is taken for the provider's own cache.
    if is_instant or (model_call.may_be_replayed and (not usage.cache_read or meter_sighting_in(call.sightings))):
        call.flag("possible_duplicates", f"calls of scope {call.fact.origin.scope} that a cache may have answered")
    if model_call.unread:
        _flag_unread(call, model_call.unread)
    if (cut := model_call.cut_value) and charge_of(model_call) is None:
        if cut.shows_charges:
            call.flag("unread_usage", keys_in_scope(call.fact, [f"{cut.key}, which a limit on its length cut off"]))
        elif call.cost_nanos:
            call.flag("calls_at_assumed_rate", f"that no charge was lost when a limit on its length cut off {cut.key}")
    if model_call.estimate and call.flags & _GAPS_THAT_ESTIMATES_COVER:
        _size_gaps(call, model_call, prices)
    elif call.flags & FLAG_BITS["unpriced_calls"]:
        _size_gaps(call, replace(model_call, estimate=None), prices)


def _size_gaps(call: CountedCall, model_call: ModelCallFact, prices: PriceBook) -> None:
    spend = probable_spend(model_call, prices, call.fact.start_ns, _names_if_metered(call))
    beyond_cost, gaps = spend.cost_nanos - (call.cost_nanos or 0), call.flags & CALL_GAP_BITS
    if spend.is_whole and gaps.bit_count() == 1 and gaps & _GAPS_THAT_ESTIMATES_COVER:
        call.missing_nanos = beyond_cost
    else:
        call.stand_in_nanos = max(beyond_cost, 0) + spend.stand_in_nanos


def probable_spend(
    model_call: ModelCallFact, prices: PriceBook, start_ns: int, other_names: Iterable[str] = ()
) -> ProbableSpend:
    """Prices a call by its estimate, if it has one. The cost and the tokens are never below those that were counted."""
    versions, passes = [model_call], model_call.passes or ()
    if estimate := model_call.estimate:
        units = (usage_of(model_call).units or {}) | (estimate.units or {})
        versions.append(
            replace(model_call, usage=replace(estimate, units=units or None), raw_usage=None, partial=False)
        )
    priced = [price_call(one, prices, start_ns, other_names) for one in versions]
    usages, fullest = [with_passes(usage_of(one), passes) for one in versions], priced[-1]
    covers_answer = bool(estimate and fullest.answer and _is_complete(versions[-1], fullest.answer.rates))
    spend = ProbableSpend(
        cost_nanos=max(sum(part.cost_nanos for part in one.parts if part) for one in priced),
        tokens=max((usage.input or 0) + (usage.output or 0) for usage in usages),
        unpriced={},
        stand_in_nanos=0,
        is_whole=covers_answer and not fullest.unpriced and not any(map(_lacks_usage, passes)),
    )
    for terms, usage in fullest.unpriced:
        nearest = prices.stand_in(terms, model_call.embedding)
        price = nearest and prices.price(nearest, usage, start_ns, is_sum=model_call.adds_up_requests)
        spend.stand_in_nanos += price.cost_nanos if price else 0
        spend.unpriced[terms.response_model or terms.request_model] = (
            nearest.response_model if nearest and price else None
        )
    return spend


def price_call(
    model_call: ModelCallFact, prices: PriceBook, start_ns: int, other_names: Iterable[str] = ()
) -> PriceBreakdown:
    """Prices a call and its passes. `other_names` are what the call's other spans call its model."""
    terms = _terms_of(
        model_call.provider,
        model_call.response_model,
        model_call.request_model,
        model_call.service_tier,
        model_call.host,
        model_call.region,
    )
    if other_names:
        terms = _with_best_name(terms, model_call, prices, start_ns, other_names)
    charge_nanos = charge_of(model_call)
    answer = prices.price(terms, usage_of(model_call), start_ns, charge_nanos, is_sum=model_call.adds_up_requests)
    call = PriceBreakdown(answer, [], [] if answer else [(terms, usage_of(model_call))])
    if model_call.finish_reason in REFUSALS and call.answer and not call.is_stated:
        _price_refusal(call.answer, model_call)
    for extra in model_call.passes or ():
        own = terms._replace(response_model=extra.model, request_model=None) if extra.model else terms
        call.passes.append((extra, priced := None if call.is_stated else prices.price(own, extra.usage, start_ns)))
        call.unpriced += [] if priced or call.is_stated else [(own, extra.usage)]
    return call


def _fetched_failure(call: CountedCall) -> Failure | None:
    """The failure of work that was accepted, if a fetch has shown that it ended before it used anything."""
    fetches = ((one.fact, one.model_call) for one in call.sightings if one.model_call and one.model_call.fetched)
    return next((fact.failure for fact, fetch in fetches if fetch.may_be_billed is False), None)


def _price_refusal(priced: CallPrice, model_call: ModelCallFact) -> None:
    """Claude reports the tokens of a refusal whether or not it bills them. Only the category tells."""
    output, is_billed = usage_of(model_call).output or 0, REFUSAL_IS_BILLED.get(model_call.refusal or "")
    is_claude = "claude" in f"{model_call.response_model} {model_call.request_model}".lower()
    if is_billed or output > _MOST_TOKENS_OF_NO_OUTPUT or not (priced.cost_nanos and (is_claude or model_call.refusal)):
        return
    if is_billed is False and not output:
        priced.cost_nanos = priced.input_cost_nanos = priced.cache_saving_nanos = 0
        priced.assumptions, priced.remedy, priced.by_name, priced.is_old = (), None, False, False
    else:
        priced.assumptions += ("that Claude's refusal was billed, though most that come before any output are free",)


def _is_complete(model_call: ModelCallFact, rates: Rates | None) -> bool:
    """True if the usage has every count that the price needs, and none contradicts another."""
    usage = usage_of(model_call)
    if rates and rates.bills_other_units:
        return bool(rates.used_by(usage))
    if not usage.input:  # a running total may grow by searches alone, and a call with no price has that as its gap
        return model_call.adds_up_requests or bool(usage.units and not rates and not usage.output)
    return not (
        (usage.output is None and not model_call.embedding)
        or (model_call.partial and not model_call.raw_usage)
        or (usage.cache_read or 0) + (usage.cache_write or 0) > usage.input
        or (usage.reasoning or 0) > (usage.output or 0)
    )


def _lacks_usage(extra: ExtraPass) -> bool:
    return extra.usage.input is None and not extra.usage.units


def _price(call: CountedCall, model_call: ModelCallFact, prices: PriceBook) -> None:
    names = _names_if_metered(call) if len(call.sightings) > 1 else ()
    usage, whole = call.usage, price_call(model_call, prices, call.fact.start_ns, names)
    if priced := whole.answer:
        call.rates, call.unit_rates, call.cost_nanos = priced.rates, priced.listed or priced.rates, priced.cost_nanos
        call.input_cost_nanos, call.cache_saving_nanos = priced.input_cost_nanos, priced.cache_saving_nanos
        if not model_call.embedding and (
            (model_call.blind_to_cache_reads and usage.cache_read is None and priced.rates.depends_on_cache_reads)
            or (model_call.blind_to_cache_writes and usage.cache_write is None and priced.rates.depends_on_cache_writes)
        ):
            call.flag("calls_without_cache_detail")
    if not priced or priced.by_name or priced.assumptions or priced.is_old:
        _flag_price(call, priced)
    for extra, its_price in whole.passes:
        _add_pass(call, extra, its_price, in_the_charge=whole.is_stated)


def _names_if_metered(call: CountedCall) -> list[str]:
    if not meter_sighting_in(call.sightings):
        return []
    models = (one.model_call for one in call.sightings if one.model_call)
    return [name for model_call in models for name in (model_call.response_model, model_call.request_model) if name]


def _add_pass(call: CountedCall, extra: ExtraPass, priced: CallPrice | None, *, in_the_charge: bool) -> None:
    cost_nanos: int | None = 0
    if not in_the_charge:
        _flag_price(call, priced)
        cost_nanos = priced.cost_nanos if priced else None
        call.cost_nanos = total(call.cost_nanos, cost_nanos)
        call.cache_saving_nanos += priced.cache_saving_nanos if priced else 0
        if priced and extra.usage.input and extra.usage.cache_read is None and call.usage.cache_read:
            call.flag("calls_at_assumed_rate", f"that a {extra.kind} pass read nothing from the cache")
    if _lacks_usage(extra):
        call.flag("calls_without_usage")
    call.passes += (BilledPass(extra.kind, extra.model or call.model_name, extra.usage, cost_nanos),)
    call.usage = sum_usage([call.usage, extra.usage])


def _flag_price(call: CountedCall, priced: CallPrice | None) -> None:
    if priced is None:
        call.flag("unpriced_calls")
        return
    if priced.by_name:
        call.flag("calls_priced_by_name")
    if priced.is_old:
        call.flag("calls_at_old_prices")
    if priced.assumptions:
        call.flag("calls_at_assumed_rate", *priced.assumptions)
    if priced.remedy:
        call.note(REMEDIES, remedy_as_text(*priced.remedy))


def _flag_unread(call: CountedCall, unread: dict[str, float]) -> None:
    """Flags the counts that one span left unread, unless another span of the call has read them."""
    model_call = call.model_call
    assert model_call is not None
    usages = (call.usage, usage_of(model_call), *(one.usage for one in call.passes))
    known = set().union(*map(restatements, usages))
    news = {key for key, count in unread.items() if count not in known}
    for sighting in call.sightings:
        keys = [key for key in (sighting.model_call and sighting.model_call.unread) or () if key in news]
        # Counts that were set aside as too high are no loss where another span has the true ones.
        if (
            keys
            and sighting.model_call
            and (usage_of(sighting.model_call).input is not None or call.usage.input is None)
        ):
            call.flag("unread_usage", keys_in_scope(sighting.fact, keys))


def _first_item_came(call: CountedCall, model_call: ModelCallFact) -> bool:
    return call.labels.first_item_ms is not None or model_call.ttft_ms is not None or model_call.response_id is not None


def _with_best_name(
    terms: CallTerms, model_call: ModelCallFact, prices: PriceBook, start_ns: int, other_names: Iterable[str]
) -> CallTerms:
    """Takes the application's name for a model where the price file has it, or the provider's name has no price."""
    for name in other_names:
        if name in (model_call.response_model, model_call.request_model):
            continue
        renamed = terms._replace(request_model=name)
        best, other = prices.tariff(terms, start_ns), prices.tariff(renamed, start_ns)
        if other and (best is None or (other.is_named, other.is_own) > (best.is_named, best.is_own)):
            terms = renamed
    return terms
