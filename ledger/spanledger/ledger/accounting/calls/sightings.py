"""Sightings: making them from spans, and what two of them have in common or contradict.

A sighting is one span's account of a call, and several may describe the same call. The meter reads the provider's own
answer, so no other span of the call can contradict the meter's sighting.
"""

from collections import defaultdict
from collections.abc import Iterable
from copy import copy
from itertools import product

from msgspec import Struct
from msgspec.structs import replace

from spanledger.ledger.accounting.trace import CLOCK_SLACK_NS, PlaceInTrace, SpanTree, time_order
from spanledger.ledger.facts import RANK_METER, RANK_RAW_RESPONSE, Fact, ModelCallFact, Reply, Usage
from spanledger.ledger.model_names import identities_of
from spanledger.ledger.pricing.catalogue import is_listed
from spanledger.ledger.pricing.sellers import is_openrouter
from spanledger.ledger.text import real_id
from spanledger.ledger.usage_arithmetic import difference, input_variants, output_variants, with_passes

Producer = tuple[str, str | None]
"""A scope in a service. It reports a call once, unless it nests spans or also serves as its own gateway."""

LONGEST_SKEW_NS = 300 * 10**9
"""How far two clocks may differ, where an id, a link or a common trace ties their spans together."""
NEARLY_AT_ONCE_NS = 5 * 10**9
"""How far two clocks may differ, where only the counts tie their spans together."""
RECORD_LAG_NS = 10**9
"""How far a process's log record of a call may lie outside its span."""
_LONG_ID_CHARS = 20


class Sighting(Struct, gc=False, eq=False):
    fact: Fact
    place: PlaceInTrace
    tree: SpanTree
    model_call: ModelCallFact | None
    """The fact's model call, completed from an ancestor where the producer leaves the response there."""


def sightings_in(tree: SpanTree, facts: Iterable[Fact]) -> list[Sighting]:
    sightings = [
        Sighting(fact, tree.at(fact), tree, fact.model_call) for fact in facts if fact.role in ("model", "tool")
    ]
    waiting: dict[bytes, list[Sighting]] = defaultdict(list)
    has_running_totals = False
    for sighting in sightings:
        if model_call := sighting.model_call:
            if real_id(model_call.response_id) != model_call.response_id:
                sighting.model_call = replace(model_call, response_id=None)
            has_running_totals |= model_call.running_total
            if model_call.reply_in_ancestor and sighting.place.reply_span:
                waiting[sighting.place.reply_span.span_id].append(sighting)
    for span_id, group in waiting.items():
        _share_replies(tree.spans[span_id].replies, group)
    if has_running_totals:
        _undo_running_totals(tree, sightings)
    return sightings


def usage_of(model_call: ModelCallFact) -> Usage:
    """Returns the provider's own counts if the span has them, and else those of its attributes."""
    return model_call.raw_usage or model_call.usage


def producer_of(fact: Fact) -> Producer:
    return fact.origin.scope, fact.origin.service


def have_one_producer(sightings: list[Sighting]) -> bool:
    first = sightings[0].fact if sightings else None
    for one in sightings:
        if first and one.fact.origin is not first.origin and producer_of(one.fact) != producer_of(first):
            return False
    return True


def call_id_of(fact: Fact) -> str | None:
    return real_id(
        fact.model_call.response_id if fact.model_call else fact.tool_call.call_id if fact.tool_call else None
    )


def id_of(sighting: Sighting) -> str | None:
    return sighting.model_call.response_id if sighting.model_call else call_id_of(sighting.fact)


def names_of(sighting: Sighting) -> frozenset[str]:
    if sighting.model_call:
        return model_identities(sighting.model_call)
    return frozenset([sighting.fact.tool_call.name] if sighting.fact.tool_call and sighting.fact.tool_call.name else [])


def model_identities(model_call: ModelCallFact) -> frozenset[str]:
    return identities_of(model_call.request_model, model_call.response_model)


def counts_of(sighting: Sighting) -> tuple[int, int] | None:
    """Returns the input and output, or None unless the span has both in full."""
    model_call = sighting.model_call
    if model_call is None or (model_call.partial and not model_call.raw_usage) or sighting.fact.failure:
        return None
    usage = usage_of(model_call)
    return None if usage.input is None or usage.output is None else (usage.input, usage.output)


def count_variants(model_call: ModelCallFact) -> set[tuple[float, float]]:
    """Returns each input and output that a producer may state, if it leaves out cache or reasoning, or adds passes."""
    own = usage_of(model_call)
    readings = set(product(input_variants(own), output_variants(own)))
    if model_call.passes:
        whole = with_passes(own, model_call.passes)
        readings.update(product(input_variants(whole), output_variants(whole)))
    return readings


def has_figures(model_call: ModelCallFact) -> bool:
    usage = usage_of(model_call)
    return bool(usage.input or usage.output or usage.units) or charge_of(model_call) is not None


def charge_of(model_call: ModelCallFact) -> int | None:
    """The charge that the seller stated, in nano-dollars. A bare `cost` is one only at OpenRouter."""
    if model_call.charge_nanos is None and model_call.quoted_nanos is not None:
        return model_call.quoted_nanos if is_openrouter(model_call.provider, model_call.host) else None
    return model_call.charge_nanos


def is_metered(sighting: Sighting) -> bool:
    return sighting.model_call is not None and sighting.model_call.rank == RANK_METER


def meter_sighting_in(group: list[Sighting]) -> Sighting | None:
    """Returns the meter's fullest sighting, if any. A background response has one for its request and each fetch."""
    metered = list(filter(is_metered, group))
    return max(metered, key=_fullness) if len(metered) > 1 else metered[0] if metered else None


def is_long_id(response_id: str) -> bool:
    """True for an id that is too long to recur by chance. A short one, such as Ollama's `chatcmpl-123`, does recur."""
    return len(response_id) >= _LONG_ID_CHARS


def max_skew_ns(response_id: str, *, within_a_service: bool) -> int:
    """How far apart in time two spans may be, and still be taken for one call because they share this id."""
    return LONGEST_SKEW_NS if is_long_id(response_id) or not within_a_service else 0


def contains(outer: Fact, inner: Fact) -> bool:
    overlap = inner.start_ns < outer.end_ns and outer.start_ns < inner.end_ns
    if not overlap or inner.start_ns < outer.start_ns - CLOCK_SLACK_NS:
        return False
    # A client's span can outlive a cancelled caller's, until its stream is closed.
    return inner.end_ns <= outer.end_ns + CLOCK_SLACK_NS or bool(outer.failure and not outer.failure.http_status)


def are_near(one: Sighting, other: Sighting, slack_ns: int = 0) -> bool:
    """True if the spans overlap, or are less than `slack_ns` apart."""
    return one.fact.start_ns < other.fact.end_ns + slack_ns and other.fact.start_ns < one.fact.end_ns + slack_ns


def are_linked(one: Sighting, other: Sighting) -> bool:
    """True if either links to the other's trace, as a gateway does that starts a trace of its own."""
    return any(
        target.fact.trace_id in (*source.fact.linked_traces, *source.place.top.linked_traces)
        for source, target in ((one, other), (other, one))
    )


def in_two_tasks(one: Sighting, other: Sighting) -> bool:
    """True if the application has declared the two to be the work of different tasks."""
    return len({(side.fact.trace_id, task) for side in (one, other) if (task := side.place.labels.task_id)}) == 2


def share_an_id(one: Sighting, other: Sighting) -> bool:
    return (own := id_of(one)) is not None and own == id_of(other)


def ids_conflict(one: Sighting, other: Sighting) -> bool:
    return len({id_of(one), id_of(other)} - {None}) == 2


def kinds_conflict(one: Sighting, other: Sighting) -> bool:
    labels, others = one.fact.call_labels, other.fact.call_labels
    return bool(labels and others and labels.call_kind != others.call_kind)


def names_conflict(one: Sighting, other: Sighting) -> bool:
    ones, others = names_of(one), names_of(other)
    return bool(ones and others) and ones.isdisjoint(others)


def counts_conflict(one: Sighting, other: Sighting) -> bool:
    if not one.model_call or not other.model_call:
        return False
    if (ones := counts_of(one)) and (others := counts_of(other)):
        higher = one.model_call if ones > others else other.model_call
        return ones != others and not (ones[0] == others[0] and higher.output_may_be_high)
    inputs = {
        usage_of(model_call).input
        for model_call in (one.model_call, other.model_call)
        if model_call.raw_usage or not model_call.partial
    }
    return len(inputs - {None}) == 2


def counts_agree(one: Sighting, other: Sighting) -> bool:
    if not counts_conflict(one, other):
        return True
    assert one.model_call is not None
    assert other.model_call is not None
    return figures_agree(one.model_call, other.model_call)


def figures_agree(one: ModelCallFact, other: ModelCallFact) -> bool:
    return restates(one, other) or restates(other, one)


def restates(plainer: ModelCallFact, fuller: ModelCallFact) -> bool:
    """True if the plainer call's counts are one of the ways to state the fuller call's."""
    stated = usage_of(plainer)
    return (stated.input, stated.output or 0) in count_variants(fuller)


def is_request_of(outer: Sighting, request: Sighting) -> bool:
    """True if a request that the meter saw within a model span is that span's own call."""
    assert outer.model_call is not None
    assert request.model_call is not None
    # The meter saw that the span above was open. Their times say less, since the clock may have been stepped.
    is_too_late = not request.model_call.enclosed and request.fact.start_ns > outer.fact.end_ns
    if is_too_late or is_other_work(outer.model_call, request.model_call):
        return False
    if not request.fact.failure or outer.fact.failure:
        return True
    # A caller may leave a stream and think nothing of it. After a refusal, its answer came from elsewhere.
    return request.model_call.ttft_ms is not None or request.model_call.response_id is not None


def is_other_work(outer: ModelCallFact, request: ModelCallFact) -> bool:
    """Whether a request made during a model call is not that call's own, as a look-up in an embedding index is not."""
    if outer.response_id and outer.response_id == request.response_id:
        return False
    if not model_identities(outer).isdisjoint(model_identities(request)):
        return False
    if outer.embedding != request.embedding:
        return True
    return (
        has_figures(request)
        and has_figures(outer)
        and not figures_agree(outer, request)
        and names_another_model(outer, request)
    )


def names_another_model(other: ModelCallFact, request: ModelCallFact) -> bool:
    """True if `other` names a different, listed model. An unlisted name may be the application's own for any model."""
    theirs, ours = model_identities(other), model_identities(request)
    given = filter(None, (other.response_model, other.request_model))
    return bool(ours) and theirs.isdisjoint(ours) and any(map(is_listed, given))


def _undo_running_totals(tree: SpanTree, sightings: list[Sighting]) -> None:
    """Reduces each call of a tool loop, which reports the usage so far, to what it adds to the call before it."""
    last: dict[bytes, tuple[ModelCallFact, Usage]] = {}
    for sighting in sorted(sightings, key=lambda sighting: time_order(sighting.fact)):
        if not (model_call := sighting.model_call) or not model_call.running_total:
            continue
        before, own_before = last.get(sighting.fact.parent_id, (None, None))
        if before and own_before and "tool" in (before.finish_reason or "").lower():
            own = difference(model_call.usage, before.usage)
            # A request holds the one before it, so a smaller difference shows that nothing was added up.
            if (own.input or 0) > (own_before.input or 0) and own.output:
                sighting.model_call = mended = copy(model_call)
                mended.usage, parent = own, tree.parent(sighting.fact)
                if parent is None or parent.role == "other":  # the application may have run the loop itself
                    mended.unread = {
                        "gen_ai.usage.input_tokens, taken for a running total": model_call.usage.input or 0
                    }
        last[sighting.fact.parent_id] = (model_call, (sighting.model_call or model_call).usage)


def _share_replies(replies: tuple[Reply, ...], sightings: list[Sighting]) -> None:
    """Pair calls with the replies in their ancestor's output, from the end, since history comes first in it."""
    unclaimed = list(reversed(replies))
    for sighting in sorted(sightings, key=lambda sighting: time_order(sighting.fact), reverse=True):
        model_call = sighting.model_call
        assert model_call is not None
        if sighting.fact.failure:
            continue
        for index, reply in enumerate(unclaimed):
            if _is_reply_to(reply, model_call):
                del unclaimed[index]
                sighting.model_call = model_call = copy(model_call)
                model_call.raw_usage = reply.usage
                model_call.rank = RANK_RAW_RESPONSE
                model_call.blind_to_cache_writes = False
                model_call.blind_to_cache_reads &= model_call.provider != "openai"  # the reply has those of any tier
                model_call.cache_hit, model_call.took_no_time = reply.cache_hit, False
                model_call.response_model = model_call.response_model or reply.model
                model_call.finish_reason = model_call.finish_reason or reply.finish_reason
                model_call.service_tier = model_call.service_tier or reply.service_tier
                model_call.region, model_call.passes = reply.region, reply.passes
                model_call.unread, model_call.cut_value = reply.unread, None
                model_call.charge_nanos = model_call.charge_nanos if reply.charge_nanos is None else reply.charge_nanos
                model_call.quoted_nanos, model_call.refusal = reply.quoted_nanos, reply.refusal
                break


def _is_reply_to(reply: Reply, model_call: ModelCallFact) -> bool:
    if model_call.response_id and (reply.cache_hit or real_id(reply.response_id) not in (None, model_call.response_id)):
        return False
    usage = model_call.usage
    return usage.input in input_variants(reply.usage) and (usage.output or 0) in output_variants(reply.usage)


def _fullness(sighting: Sighting) -> tuple[bool, bool, int, bytes]:
    assert sighting.model_call is not None
    return not sighting.fact.failure, has_figures(sighting.model_call), sighting.fact.start_ns, sighting.fact.span_id
