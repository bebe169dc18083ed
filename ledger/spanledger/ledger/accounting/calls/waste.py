"""What a call cost that it need not have, from the meter's review of its request and at the call's own rates.

The faults are mended one after another, and each gets what its own step saves. So no dollar is counted twice.
"""

from collections.abc import Callable, Iterator

from msgspec.structs import replace

from spanledger.ledger.accounting.calls.call import CountedCall
from spanledger.ledger.accounting.calls.sightings import usage_of
from spanledger.ledger.facts import Usage
from spanledger.ledger.figures import CALL_GAP_BITS
from spanledger.ledger.pricing.rates import Rates
from spanledger.ledger.reviews import (
    EXAMINED,
    FAILED_CALL,
    CacheChoices,
    CachePlan,
    Change,
    Repeat,
    Review,
    Waste,
    WasteKind,
    cause_of_plan,
    plans_for,
)

_TWELVE_HOURS = "cache_write_12h_tokens"

_Price = Callable[[Usage], int]


def waste_of(call: CountedCall) -> list[Waste]:
    if call.status != "answered":
        return [_failure(call)]
    assert call.model_call is not None
    if (review := call.model_call.review) is None:
        return []
    found = [Waste(EXAMINED, 1, call.cost_nanos or 0)]
    if call.cost_nanos and call.unit_rates and (review.change or review.repeat or review.choices):
        found += _mended(usage_of(call.model_call), review, call.cost_nanos, call.unit_rates)
    return found


def _failure(call: CountedCall) -> Waste:
    failure = call.failure
    reason = f"HTTP {failure.http_status}" if failure and failure.http_status else failure and failure.type
    is_unsized = bool(call.flags & CALL_GAP_BITS) and call.missing_nanos is None
    kind = WasteKind(FAILED_CALL, reason or "an error with no type", is_doubtful=is_unsized)
    return Waste(kind, 1, call.cost_nanos or 0, missing_nanos=call.missing_nanos or 0)


def _mended(usage: Usage, review: Review, cost_nanos: int, rates: Rates) -> Iterator[Waste]:
    # Where the seller states a lower charge than its list gives, the list still gives the proportions.
    scale = min(cost_nanos / (rates.charge(usage)[0] or 1), 1)

    def price(one: Usage) -> int:
        return round(rates.charge(one)[0] * scale)

    change, repeat = review.change, review.repeat
    if repeat and repeat.is_needless:
        # After a repeated tool call, the answer is still written. It takes the place of the output that asked.
        kept = price(Usage(0, usage.output)) - price(Usage(0, repeat.asking_output)) if repeat.tool else 0
        yield Waste(WasteKind(repeat.cause, repeat.tool or ""), 1, max(cost_nanos - kept, 0))
        return
    if change and change.tokens:
        before, usage = usage, _with_more_read(usage, change.tokens)
        if (saved := price(before) - price(usage)) > 0:
            yield Waste(change.kind, 1, saved, place=change.place)
    if repeat:
        before, usage = usage, _without(usage, repeat)
        if (saved := price(before) - price(usage)) > 0:
            yield Waste(WasteKind(repeat.cause, repeat.tool or ""), int(bool(repeat.new_tokens)), saved)
    if choices := review.choices:
        left_out = repeat.resent_tokens if repeat else 0
        yield from _plans(usage, choices, change, left_out, price, has_twelve_hours=rates.depends_on(_TWELVE_HOURS))


def _with_more_read(usage: Usage, tokens: int) -> Usage:
    """Reads more of the prefix, which then needs no writing. Longer lifetimes come first in a prefix."""
    tokens = min(tokens, (usage.input or 0) - (usage.cache_read or 0))
    return _with_less_written(replace(usage, cache_read=(usage.cache_read or 0) + tokens), tokens)


def _with_less_written(usage: Usage, tokens: int) -> Usage:
    if not usage.cache_write:
        return usage
    units = usage.units
    if units and _TWELVE_HOURS in units:
        units = {**units, _TWELVE_HOURS: max(units[_TWELVE_HOURS] - tokens, 0)}
    for_an_hour = max((usage.cache_write_1h or 0) - tokens, 0)
    return replace(usage, cache_write=max(usage.cache_write - tokens, 0), cache_write_1h=for_an_hour, units=units)


def _without(usage: Usage, repeat: Repeat) -> Usage:
    """Takes repeated results out of the input. Those that were sent before come from the cache, as far as it hit."""
    read = min(repeat.resent_tokens, usage.cache_read or 0)
    uncached = min(repeat.resent_tokens - read + repeat.new_tokens, (usage.input or 0) - (usage.cache_read or 0))
    shorter = replace(usage, input=(usage.input or 0) - read - uncached, cache_read=(usage.cache_read or 0) - read)
    return _with_less_written(shorter, uncached)


def _plans(
    usage: Usage, choices: CacheChoices, change: Change | None, left_out: int, price: _Price, *, has_twelve_hours: bool
) -> Iterator[Waste]:
    """What each other way to use the cache would save. A loss counts too, since only the sum over calls can tell."""
    now = price(usage)
    # These plans take the prefix to be steady, so a change that has cost nothing yet must be mended too.
    also = (change.cause, *change.also) if change and not change.tokens else ()
    for plan in plans_for(choices):
        planned, written_earlier = _under_plan(usage, choices, plan, left_out, has_twelve_hours=has_twelve_hours)
        saved = now - price(planned)
        if written_earlier:
            saved -= price(written_earlier) - price(Usage(written_earlier.input))
        if choices.is_parallel and plan.extent == "nothing":
            saved = min(saved, 0)  # first requests that go out together cannot help writing
        if saved:
            kind = WasteKind(cause_of_plan(choices, plan), choices.habit, also=also, plan=plan)
            yield Waste(kind, int(saved > 0), saved)


def _under_plan(
    usage: Usage, choices: CacheChoices, plan: CachePlan, left_out: int, *, has_twelve_hours: bool
) -> tuple[Usage, Usage | None]:
    """The call's usage under a plan, and the writes that an earlier call would have needed for it."""
    whole = usage.input or 0
    cached = {"nothing": 0, "shared": min(choices.shared, whole), "all": whole}[plan.extent]
    for_longer = {"nothing": 0, "shared": min(choices.shared, cached), "all": cached}[plan.longer]
    reusable = max(choices.reusable, min(choices.reusable_longer or 0, for_longer + left_out))
    read = min(max(reusable - left_out, min(reusable, choices.shared)), cached)
    is_long = choices.is_long and plan.longer == "nothing"

    def writing(base: Usage, tokens: int, long_tokens: int) -> Usage:
        long_tokens = tokens if is_long else long_tokens
        units = {unit: count for unit, count in (base.units or {}).items() if unit != _TWELVE_HOURS}
        if has_twelve_hours:
            return replace(base, cache_write=tokens, units={**units, _TWELVE_HOURS: long_tokens})
        return replace(base, cache_write=tokens, cache_write_1h=long_tokens, units=units)

    planned = writing(replace(usage, cache_read=read), cached - read, max(for_longer - read, 0))
    unwritten = choices.unwritten if plan.extent == "shared" else 0
    return planned, writing(Usage(unwritten), unwritten, unwritten * bool(for_longer)) if unwritten else None
