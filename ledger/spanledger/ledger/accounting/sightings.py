"""A sighting is one span's account of a call. Several may describe the same call."""

from collections import defaultdict
from collections.abc import Iterable
from copy import copy

from msgspec import Struct

from spanledger.ledger.accounting.tree import Place, Tree, time_order
from spanledger.ledger.facts import RANK_RAW_RESPONSE, Fact, Model, Reply, Usage


class Sighting(Struct, gc=False, eq=False):
    fact: Fact
    place: Place
    tree: Tree
    model: Model | None
    """The fact's, completed from an ancestor where the producer leaves the response there."""


def usage_of(model: Model) -> Usage:
    return model.raw_usage or model.usage


def call_id_of(fact: Fact) -> str | None:
    return fact.model.response_id if fact.model else fact.tool.call_id if fact.tool else None


def sightings_in(tree: Tree, facts: Iterable[Fact]) -> list[Sighting]:
    sightings = [Sighting(fact, tree.at(fact), tree, fact.model) for fact in facts if fact.role in ("model", "tool")]
    waiting: dict[bytes, list[Sighting]] = defaultdict(list)
    for sighting in sightings:
        if sighting.model and sighting.model.reply_in_ancestor and sighting.place.replying:
            waiting[sighting.place.replying.span_id].append(sighting)
    for span_id, group in waiting.items():
        _share_replies(tree.spans[span_id].replies, group)
    return sightings


def _share_replies(replies: tuple[Reply, ...], sightings: list[Sighting]) -> None:
    """Pair calls with the replies in their ancestor's output, from the end, since history comes first in it."""
    unclaimed = list(reversed(replies))
    for sighting in sorted(sightings, key=lambda sighting: time_order(sighting.fact), reverse=True):
        model = sighting.model
        assert model is not None
        if sighting.fact.failure:
            continue
        for index, reply in enumerate(unclaimed):
            if _answers(reply, model):
                del unclaimed[index]
                sighting.model = model = copy(model)
                model.raw_usage = reply.usage
                model.rank = RANK_RAW_RESPONSE
                model.blind_to_cache_writes = False
                model.cache_hit = reply.cache_hit
                model.response_model = model.response_model or reply.model
                model.finish_reason = model.finish_reason or reply.finish_reason
                model.service_tier = model.service_tier or reply.service_tier
                break


def _answers(reply: Reply, model: Model) -> bool:
    if model.response_id and (reply.cache_hit or reply.response_id not in (None, model.response_id)):
        return False
    usage = model.usage
    return usage.input is not None and (reply.usage.input, reply.usage.output or 0) == (usage.input, usage.output or 0)
