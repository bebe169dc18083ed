"""Finding the calls that some spans describe, each once and with its price. `calls_in` runs the package's steps."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable
from typing import NamedTuple

from spanledger.ledger.accounting.calls.batches import batches_in, states_usage
from spanledger.ledger.accounting.calls.billing import bill
from spanledger.ledger.accounting.calls.call import CountedCall, call_from
from spanledger.ledger.accounting.calls.candidates import connected_traces
from spanledger.ledger.accounting.calls.claims import Claims, mark_repeats, mark_requests_of_clones
from spanledger.ledger.accounting.calls.merge import flag_lookalikes
from spanledger.ledger.accounting.calls.records import merge_with_records
from spanledger.ledger.accounting.calls.sightings import meter_sighting_in, sightings_in
from spanledger.ledger.accounting.calls.usage_checks import (
    UnaccountedTokens,
    check_declared_totals,
    check_wrapping_calls,
    unexplained_signs,
)
from spanledger.ledger.accounting.trace import SpanTree, time_order
from spanledger.ledger.facts import UNREAD_RESULTS, Fact
from spanledger.ledger.pricing.book import PriceBook

TraceSpans = tuple[SpanTree, Iterable[Fact]]
"""A trace, and those of its spans that are to be counted."""
UnreadSpan = tuple[SpanTree, Fact, str]
"""A span that shows usage which no call explains, with its scope and keys in words."""


class CountedCalls(NamedTuple):
    calls: list[CountedCall]
    excesses: list[tuple[SpanTree, UnaccountedTokens]]
    unread: list[UnreadSpan]
    claims: Claims
    trusts_ids: bool
    """True if the result rests on an id that is not seen to be reused, so that a span at any time could change it."""


class _MergedCalls(NamedTuple):
    calls: list[CountedCall]
    by_tree: dict[SpanTree, list[CountedCall]]
    excesses: list[tuple[SpanTree, UnaccountedTokens]]
    trusted_ids: set[str]


def calls_in(
    parts: list[TraceSpans], prices: PriceBook, known_elsewhere: Container[int], are_connected: bool
) -> CountedCalls:
    """Merges, checks and prices the calls in these spans.

    `known_elsewhere` is what other spans show: the keys that they claim first, and the ids that they reuse.
    """
    groups = [parts]
    if len(parts) > 1 and not are_connected:
        together = connected_traces([facts for _, facts in parts], known_elsewhere)
        groups = [[parts[index] for index in sorted(indices)] for indices in together]
    judged = [_merge_and_check(group, known_elsewhere) for group in groups]
    calls = [call for one in judged for call in one.calls]
    batches = batches_in(parts)
    lines = [call for batch in batches for call in batch.calls()]
    if len(judged) > 1 or lines:
        calls += lines
        calls = _in_order(calls)
    claims = mark_repeats(calls, known_elsewhere)
    mark_requests_of_clones(calls)
    excesses, unread = [], list[UnreadSpan]()
    for group, one in zip(groups, judged, strict=True):
        flag_lookalikes(one.calls, one.trusted_ids)
        _bill_all(one.calls, prices)
        excesses += one.excesses
        found = [(tree, *sign) for tree, facts in group for sign in unexplained_signs(tree, facts, one.by_tree[tree])]
        unread += _not_in_logs(found, one.calls) if found else ()
    if batches:
        _bill_all(lines, prices)
        closed = {id(span.fact) for batch in batches if batch.is_complete for span in batch.submissions}
        unread = [found for found in unread if id(found[1]) not in closed]
        given_way = {id(span) for batch in batches if batch.is_complete for span in batch.model_spans}
        calls = [call for call in calls if id(call.fact) not in given_way or not _is_bare(call)]
        unread += [(one.home.tree, one.home.fact, f"a batch, {UNREAD_RESULTS}") for one in batches if one.lacks_lines]
    return CountedCalls(calls, excesses, unread, claims, any(one.trusted_ids for one in judged))


def _not_in_logs(unread: list[UnreadSpan], calls: list[CountedCall]) -> list[UnreadSpan]:
    """Leaves out an agent's totals that its log records cover. Those also report the calls that have no span."""
    inputs, named = Counter[bytes](), set[bytes]()
    for call in calls:
        linked = {trace_id for one in call.sightings if one.fact.record for trace_id in one.fact.linked_traces}
        inputs.update(dict.fromkeys(linked or [call.fact.trace_id], call.usage.input or 0))
        named |= linked

    def is_covered(fact: Fact) -> bool:
        return fact.trace_id in named and all(0 < (sign.input or 0) <= inputs[fact.trace_id] for sign in fact.signs)

    return [found for found in unread if not is_covered(found[1])]


def _is_bare(call: CountedCall) -> bool:
    """True for a model span that states nothing, and has no request of its own."""
    return len(call.sightings) == 1 and not (call.failure or states_usage(call.fact))


def _merge_and_check(parts: list[TraceSpans], reused_ids: Container[int]) -> _MergedCalls:
    sightings = [sighting for tree, facts in parts for sighting in sightings_in(tree, facts)]
    groups, trusted_ids = merge_with_records(sightings, reused_ids)
    calls = list(map(call_from, groups))
    by_tree: dict[SpanTree, list[CountedCall]] = defaultdict(list)
    if len(parts) == 1:
        by_tree[parts[0][0]] = list(calls)
    else:
        for call in calls:
            for tree in {sighting.tree for sighting in call.sightings}:
                by_tree[tree].append(call)
    excesses = check_wrapping_calls(calls) if len(calls) < len(sightings) else []
    for tree, facts in parts:
        remote_calls, excess = check_declared_totals(tree, facts, by_tree[tree])
        by_tree[tree] += remote_calls
        _assign_to_subagents(tree, facts, by_tree[tree])
        calls += remote_calls
        excesses += [(tree, one) for one in excess]
    return _MergedCalls(_in_order(calls), by_tree, excesses, trusted_ids)


def _in_order(calls: list[CountedCall]) -> list[CountedCall]:
    """Sorts calls by time. A span around a whole tool loop is one call with its last request, and takes its turn."""
    around_loops = {id(call.place.model_span) for call in calls if call.is_further_request and not call.failure}

    def order(call: CountedCall) -> tuple[int, int, bytes, bytes]:
        request = (
            meter_sighting_in(call.sightings) if any(id(one.fact) in around_loops for one in call.sightings) else None
        )
        return time_order((request or call).fact)

    return sorted(calls, key=order if around_loops else lambda call: time_order(call.fact))


def _bill_all(calls: list[CountedCall], prices: PriceBook) -> None:
    above_tools = {
        id(one.place.model_span) for call in calls if call.tool_call for one in call.sightings if one.place.model_span
    }
    for call in calls:
        if call.model_call:
            has_tools_below = bool(above_tools) and any(id(one.fact) in above_tools for one in call.sightings)
            bill(call, prices, has_tools_below=has_tools_below)


def _assign_to_subagents(tree: SpanTree, facts: Iterable[Fact], calls: list[CountedCall]) -> None:
    """Gives each call that is a sub-agent's its `subagent`: the span of an agent that runs under a tool."""
    if not (below_tools := [call for call in calls if call.place.tool_span]):
        return
    under_tool: dict[bytes, list[Fact]] = defaultdict(list)
    for agent in _subagent_spans(tree, facts):
        if tool := tree.above(agent).tool_span:
            under_tool[tool.span_id].append(agent)
    for call in below_tools:
        if call.tree is tree and (tool := call.place.tool_span):
            call.subagent = call.place.subagent
            if call.subagent is None or tree.above(call.subagent).tool_span is not tool:
                # Some producers put a sub-agent's work beside its span, not under it.
                start = call.fact.start_ns
                running = [one for one in under_tool.get(tool.span_id, ()) if one.start_ns <= start <= one.end_ns]
                named = [one for one in running if one.agent == call.agent]
                call.subagent = next(iter(named or running), call.subagent)


def _subagent_spans(tree: SpanTree, facts: Iterable[Fact]) -> list[Fact]:
    agents = [fact for fact in facts if fact.role == "agent" and tree.above(fact).tool_span]
    return sorted((agent for agent in agents if tree.at(agent).subagent is agent), key=time_order)
