"""A sighting is one span's account of a call. Several may describe the same call."""

from collections import defaultdict
from collections.abc import Iterable
from copy import copy

from msgspec import Struct
from msgspec.structs import replace

from spanledger.ledger.accounting.trace.tree import Place, Tree, time_order
from spanledger.ledger.facts import RANK_RAW_RESPONSE, Fact, ModelCallFact, Reply, Usage
from spanledger.ledger.text import real_id
from spanledger.ledger.usage_arithmetic import usage_by_field

Producer = tuple[str, str | None]
"""A scope in a service. It reports a call once, unless it nests spans or also serves as its own gateway."""


class Sighting(Struct, gc=False, eq=False):
    fact: Fact
    place: Place
    tree: Tree
    model_call: ModelCallFact | None
    """The fact's, completed from an ancestor where the producer leaves the response there."""


def usage_of(model_call: ModelCallFact) -> Usage:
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


def sightings_in(tree: Tree, facts: Iterable[Fact]) -> list[Sighting]:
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
            if model_call.reply_in_ancestor and sighting.place.replying:
                waiting[sighting.place.replying.span_id].append(sighting)
    for span_id, group in waiting.items():
        _share_replies(tree.spans[span_id].replies, group)
    if has_running_totals:
        _undo_running_totals(tree, sightings)
    return sightings


def _undo_running_totals(tree: Tree, sightings: list[Sighting]) -> None:
    """Each call of a tool loop reports the usage so far, so its own is what it adds to the call before it."""
    last: dict[bytes, tuple[ModelCallFact, Usage]] = {}
    for sighting in sorted(sightings, key=lambda sighting: time_order(sighting.fact)):
        if not (model_call := sighting.model_call) or not model_call.running_total:
            continue
        before, own_before = last.get(sighting.fact.parent_id, (None, None))
        if before and own_before and "tool" in (before.finish_reason or "").lower():
            own = _difference(model_call.usage, before.usage)
            # A request holds the one before it, so a smaller difference shows that nothing was added up.
            if (own.input or 0) > (own_before.input or 0) and own.output:
                sighting.model_call = mended = copy(model_call)
                mended.usage, parent = own, tree.parent(sighting.fact)
                if parent is None or parent.role == "other":  # the application may have run the loop itself
                    mended.unread = {
                        "gen_ai.usage.input_tokens, taken for a running total": model_call.usage.input or 0
                    }
        last[sighting.fact.parent_id] = (model_call, (sighting.model_call or model_call).usage)


def _difference(later: Usage, earlier: Usage) -> Usage:
    def count_of(name: str) -> int | None:
        count = getattr(later, name)
        return None if count is None else max(count - (getattr(earlier, name) or 0), 0)

    return usage_by_field(count_of)


def _share_replies(replies: tuple[Reply, ...], sightings: list[Sighting]) -> None:
    """Pair calls with the replies in their ancestor's output, from the end, since history comes first in it."""
    unclaimed = list(reversed(replies))
    for sighting in sorted(sightings, key=lambda sighting: time_order(sighting.fact), reverse=True):
        model_call = sighting.model_call
        assert model_call is not None
        if sighting.fact.failure:
            continue
        for index, reply in enumerate(unclaimed):
            if _answers(reply, model_call):
                del unclaimed[index]
                sighting.model_call = model_call = copy(model_call)
                model_call.raw_usage = reply.usage
                model_call.rank = RANK_RAW_RESPONSE
                model_call.blind_to_cache_writes = False
                model_call.cache_hit = reply.cache_hit
                model_call.response_model = model_call.response_model or reply.model
                model_call.finish_reason = model_call.finish_reason or reply.finish_reason
                model_call.service_tier = model_call.service_tier or reply.service_tier
                model_call.region, model_call.passes = reply.region, reply.passes
                model_call.charge_nanos = model_call.charge_nanos if reply.charge_nanos is None else reply.charge_nanos
                break


def _answers(reply: Reply, model_call: ModelCallFact) -> bool:
    if model_call.response_id and (reply.cache_hit or real_id(reply.response_id) not in (None, model_call.response_id)):
        return False
    usage = model_call.usage
    return usage.input is not None and (reply.usage.input, reply.usage.output or 0) == (usage.input, usage.output or 0)
