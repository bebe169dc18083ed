"""Calls that may repeat one another from any distance. Each claims a key, and the first to hold a key is the original.

The store keeps the claims, so a trace needs to know only which of its keys another trace holds first.
"""

from collections.abc import Container
from typing import Any, NamedTuple
from zlib import crc32

from msgspec.structs import replace

from spanledger.ledger.accounting.calls.call import CountedCall
from spanledger.ledger.accounting.calls.sightings import is_long_id, usage_of
from spanledger.ledger.accounting.trace import task_key
from spanledger.ledger.facts import RANK_METER, ModelCallFact
from spanledger.ledger.model_names import model_name
from spanledger.ledger.text import int_digest

LAST_RESORT = 2**62
"""The amount added to the rank of a failed call or a fetch, so that any other call comes before it."""

_REPEATED_RESPONSE = "calls with the same response id, model and counts as an earlier one"


class Claim(NamedTuple):
    """A call's claim to be the original. Of the claims to one key, the smallest wins."""

    rank: int
    tie_break: int
    trace_id: bytes


Claims = dict[tuple[int, bytes], Claim]
"""Each trace's best claim to a key, by key and trace id."""


def mark_repeats(calls: list[CountedCall], known_elsewhere: Container[int]) -> Claims:
    """Marks the repeats among calls in time order, and returns their claims (rule 7).

    A metric key is one call, the earliest that was answered. A repeated response is only a possible duplicate.
    """
    claims: Claims = {}
    rivals: dict[Any, list[tuple[Claim, CountedCall]]] = {}
    for call in calls:
        if call.labels.deduplicated_from:
            call.status = "clone"
            continue
        for key in claim_keys(call):
            trace_id = call.fact.trace_id
            claim = Claim(_rank(call), crc32(trace_id), trace_id)
            rivals.setdefault(key, []).append((claim, call))
            if isinstance(key, int) and claim < claims.setdefault((key, trace_id), claim):
                claims[key, trace_id] = claim
    lost_by_lines: dict[CountedCall, set[int]] = {}
    for key, holders in rivals.items():
        if key in known_elsewhere:
            original = None
        else:
            original = holders[0][1] if len(holders) == 1 else min(holders, key=lambda holder: holder[0])[1]
        for _, call in holders:
            fetched = call.model_call is not None and call.model_call.fetched
            if call.model_call and call.model_call.batch_line is not None:
                if call is not original:
                    lost_by_lines.setdefault(call, set()).add(key)
            elif call is not original and (call.labels.metric_key or fetched):
                call.status = "clone"
            elif call is not original and call.model_call and _is_own_replay(call.model_call):
                call.model_call = replace(call.model_call, cache_hit=True)
            elif call is not original:
                call.flag("possible_duplicates", _REPEATED_RESPONSE)
            elif fetched:
                call.flag("possible_duplicates", "fetches of a response whose request was not seen")
    for call, lost in lost_by_lines.items():
        own, *of_response = (key in lost for key in claim_keys(call))
        if own and call.model_call and call.model_call.fetched:
            call.status = "clone"
        elif all(of_response) and of_response:  # another line has got the same answer
            call.flag("possible_duplicates", _REPEATED_RESPONSE)
        elif any(of_response):  # only a call that is no line comes first, so the application has recorded this one
            call.status = "clone"
    return claims


def _is_own_replay(model_call: ModelCallFact) -> bool:
    """A request that the meter saw was sent, and a short id may be any answer's."""
    return model_call.replays_keep_id and model_call.rank != RANK_METER and is_long_id(model_call.response_id or "")


def _rank(call: CountedCall) -> int:
    """Of batches' lines, the submitted come first, then the fetched, the latest `import --run`, the earliest import."""
    fact, model_call = call.fact, call.model_call
    if model_call and model_call.batch_line is not None:
        if not call.sightings[0].fact.batch:  # only an imported line has a span of its own
            return LAST_RESORT + (LAST_RESORT // 4 if model_call.fetched else 0) + fact.start_ns // 8
        filed_ns, imported_ns = fact.origin.filed_at_ns, call.sightings[0].fact.start_ns
        return LAST_RESORT + LAST_RESORT // 2 + (-filed_ns if filed_ns else imported_ns) // 8
    stands_in = call.failure or (model_call and model_call.fetched and not call.labels.metric_key)
    return fact.start_ns // 2 + (LAST_RESORT if stands_in else 0)


def mark_requests_of_clones(calls: list[CountedCall]) -> None:
    """Marks the retries within a clone as clones too."""
    if clones := {id(one.fact) for call in calls if call.status == "clone" for one in call.sightings}:
        for call in calls:
            if call.is_further_request and id(call.place.model_span) in clones:
                call.status = "clone"


def claim_keys(call: CountedCall) -> tuple[Any, ...]:
    """Returns the keys that a call claims. Other traces can hold only a number. A response's is negative.

    A batch's line claims its own key. If it has an id of its own, it also claims its response twice: among all calls,
    and among lines alone. So it can tell what it has lost to.
    """
    model_call = call.model_call
    if metric_key := call.labels.metric_key:
        if session_id := call.place.session_id:
            return (int_digest(repr(("metric", session_id, metric_key, model_call is None))),)
        return ((call.fact.trace_id, task_key(call.tree, call.place), metric_key, model_call is None),)
    if model_call is None:
        return ()
    response = None if call.failure else _response_key(model_call)
    if model_call.batch_line is None:
        return () if response is None else (response,)
    return ~model_call.batch_line, *((response, response ^ 1) if response and model_call.has_own_id else ())


def _response_key(model_call: ModelCallFact) -> int | None:
    if model_call.response_id is None or model_call.cache_hit or not (usage := usage_of(model_call)).input:
        return None
    name = model_name(model_call.response_model or model_call.request_model or "").identity
    return ~int_digest(f"{model_call.response_id}\0{name}\0{usage.input}\0{usage.output}")
