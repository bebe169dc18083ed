"""Deciding which sightings describe one call (rule 4).

In doubt they stay apart, since a real call must never be lost. `flag_lookalikes` then flags the doubtful ones.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from functools import partial
from itertools import combinations
from typing import Any

from spanledger.ledger.accounting.calls.call import CountedCall
from spanledger.ledger.accounting.calls.candidates import id_hash
from spanledger.ledger.accounting.calls.sightings import (
    LONGEST_SKEW_NS,
    NEARLY_AT_ONCE_NS,
    Producer,
    Sighting,
    are_linked,
    are_near,
    contains,
    count_variants,
    counts_agree,
    counts_conflict,
    counts_of,
    have_one_producer,
    id_of,
    ids_conflict,
    in_two_tasks,
    is_long_id,
    is_request_of,
    kinds_conflict,
    max_skew_ns,
    meter_sighting_in,
    names_conflict,
    names_of,
    producer_of,
    share_an_id,
)
from spanledger.ledger.accounting.trace import time_order

_SameCall = list[Sighting]
"""The sightings of one call."""

_MAX_RIVALS = 64
MOST_SPANS_OF_A_CALL = 2
"""One producer can have two spans of a call: a client's, and that of its own gateway."""


class _Partition:
    """A partition of sightings into calls, whose groups can be joined."""

    def __init__(self, groups: list[_SameCall]) -> None:
        self._of = {sighting: group for group in groups for sighting in group}

    def of(self, sighting: Sighting) -> _SameCall:
        return self._of[sighting]

    def join(self, one: Sighting, other: Sighting) -> None:
        small, large = self._of[one], self._of[other]
        if len(small) > len(large):
            small, large = large, small
        if small is not large:
            large += small
            for sighting in small:
                self._of[sighting] = large

    def all(self) -> list[_SameCall]:
        return list({id(group): group for group in self._of.values()}.values())


def merge(sightings: list[Sighting], reused_ids: Container[int]) -> tuple[list[_SameCall], set[str]]:
    """Returns the calls, and the response ids that were taken to be one call's because no reuse of them is seen."""
    if _are_all_apart(sightings):
        groups = [[sighting] for sighting in sightings]
    else:
        groups = _merge_kind([one for one in sightings if one.model_call])
        groups += _merge_kind([one for one in sightings if not one.model_call])
    ids = [
        (model_call.response_id, id(group))
        for group in groups
        for one in group
        if (model_call := one.model_call) and model_call.response_id
    ]
    return _merge_by_id_alone(groups, reused_ids) if len(dict(ids)) < len(set(ids)) else (groups, set())


def flag_lookalikes(calls: list[CountedCall], trusted_ids: set[str]) -> None:
    """Flags the later of two calls that look like one. The calls are in time order, and `trusted_ids` are `merge`'s."""
    counted = [
        call for call in calls if call.model_call and call.status == "answered" and not call.model_call.cache_hit
    ]
    if not trusted_ids and have_one_producer([call.sightings[0] for call in counted]):
        return  # that producer tells each call from the others
    earlier: dict[Hashable, list[CountedCall]] = defaultdict(list)
    for call in counted:
        keys: set[Hashable] = {own for one in call.sightings if (own := id_of(one)) in trusted_ids}
        keys.update(*(count_variants(one.model_call) for one in call.sightings if one.model_call and counts_of(one)))
        rivals = (other for key in keys for other in earlier[key][-_MAX_RIVALS:])
        if scopes := sorted({other.fact.origin.scope for other in rivals if _look_alike(other, call, trusted_ids)}):
            own = call.fact.origin.scope
            call.flag(
                "possible_duplicates", f"calls of scope {own} at the same time as like calls of scope {scopes[0]}"
            )
        for key in keys:
            earlier[key].append(call)


def _are_all_apart(sightings: list[Sighting]) -> bool:
    """True in most traces: they have one producer, and no model span that is in another or is a part of another."""
    parts = [
        one
        for one in sightings
        if one.model_call and (one.place.model_span or one.model_call.fetched or one.model_call.stream_key)
    ]
    return not parts and have_one_producer(sightings)


def _merge_kind(sightings: list[Sighting]) -> list[_SameCall]:
    """Merges sightings of one kind: all of models, or all of tools."""
    if _are_all_apart(sightings):
        return [[sighting] for sighting in sightings]
    producers = len(_producers(sightings))
    sightings.sort(key=lambda sighting: time_order(sighting.fact))
    groups = _Partition([[sighting] for sighting in sightings])
    # The strongest evidence goes first, so that weaker evidence cannot take a partner from it.
    _merge_pairings(groups, sightings)
    _merge_nested(groups, sightings)
    if any(one.model_call and (one.model_call.fetched or one.model_call.stream_key) for one in sightings):
        _merge_parts(groups, sightings)

    def some_lack_a_producer() -> bool:
        return producers > 1 and any(len(_producers(group)) < producers for group in groups.all())

    if not some_lack_a_producer():
        return groups.all()
    _merge_overlapping(groups, sightings, key=id_of, fits=_same_by_id)
    if some_lack_a_producer():
        _merge_overlapping(groups, sightings, key=counts_of, fits=_same_by_containment)
        if any(counts_of(one) is None or (one.model_call and one.model_call.output_may_be_high) for one in sightings):
            _merge_overlapping(groups, sightings, key=lambda _: True, fits=_same_by_containment)
        _merge_across_services(groups, sightings)
    return groups.all()


def _merge_pairings(groups: _Partition, sightings: list[Sighting]) -> None:
    """Joins each of the meter's pairing spans to the request that it names, which its parent does not enclose."""
    if pairings := [(one, one.model_call.same_as) for one in sightings if one.model_call and one.model_call.same_as]:
        by_span_id = {one.fact.span_id.hex(): one for one in sightings}
        for pairing, span_id in pairings:
            if request := by_span_id.get(span_id):
                groups.join(pairing, request)


def _merge_nested(groups: _Partition, sightings: list[Sighting]) -> None:
    """Joins each span to one of those nested in it. Any others are further requests, or merge on other evidence."""
    by_span = {(sighting.fact.trace_id, sighting.fact.span_id): sighting for sighting in sightings}
    nested: dict[Sighting, list[Sighting]] = defaultdict(list)
    for inner in sightings:
        ancestor = inner.place.model_span if inner.model_call else inner.place.tool_span
        outer = ancestor and by_span.get((ancestor.trace_id, ancestor.span_id))
        if outer and inner.model_call and inner.model_call.same_as:  # the meter has said that these two are one call
            groups.join(outer, inner)
        elif outer:
            nested[outer].append(inner)
    # The innermost first, so that a span is judged with the meter's account of it.
    for outer in sorted(nested, key=lambda outer: -outer.place.depth):
        doubts = {
            inner: found
            for inner in reversed(nested[outer])
            if (found := _nested_match_rank(outer, inner, groups.of(inner))) is not None
        }
        if doubts:
            groups.join(outer, min(doubts, key=doubts.__getitem__))


def _nested_match_rank(outer: Sighting, inner: Sighting, group: _SameCall) -> tuple[bool, ...] | None:
    """Returns a key that sorts the likeliest inner span first, or None if the two are not one call."""
    request = meter_sighting_in(group)
    if request is None or request.fact.origin.service != outer.fact.origin.service:
        return (*_doubts(outer, inner), True) if _same_by_nesting(outer, inner) else None
    if not is_request_of(outer, request):
        return None
    # Among equals the last attempt wins, since its outcome is the call's.
    shares_its_id = share_an_id(outer, inner) or share_an_id(outer, request)
    return not shares_its_id, False, names_conflict(outer, request), not counts_agree(outer, request), False


def _merge_parts(groups: _Partition, sightings: list[Sighting]) -> None:
    """Joins a fetch to the request that it fetches, and a stream's end to the span that opened it."""
    by_id: dict[str, Sighting] = {}
    open_streams: dict[int, deque[Sighting]] = defaultdict(deque)
    for sighting in sorted(sightings, key=lambda one: bool(one.model_call and one.model_call.fetched)):
        model_call = sighting.model_call
        assert model_call is not None
        if model_call.response_id:
            first = by_id.setdefault(model_call.response_id, sighting)
            if model_call.fetched:
                groups.join(first, sighting)
        if model_call.stream_key and model_call.stream_key > 0:
            open_streams[model_call.stream_key].append(sighting)
        elif model_call.stream_key and open_streams[-model_call.stream_key]:
            groups.join(open_streams[-model_call.stream_key].popleft(), sighting)


def _merge_across_services(groups: _Partition, sightings: list[Sighting]) -> None:
    """Joins spans with equal counts and an id or a link. They need not overlap, since a gateway has its own clock."""
    alike: dict[tuple[Hashable, str | bytes], list[Sighting]] = defaultdict(list)
    for sighting in sightings:
        if counts := counts_of(sighting):
            if response_id := id_of(sighting):
                alike[counts, response_id].append(sighting)
            for trace_id in {sighting.fact.trace_id, *sighting.fact.linked_traces, *sighting.place.top.linked_traces}:
                alike[counts, trace_id].append(sighting)
    for (_, shared), rivals in alike.items():
        # A producer that has the id twice reuses it.
        if isinstance(shared, str) and len(rivals) > len(_producers(rivals)):
            continue
        for index, later in enumerate(rivals):
            for earlier in reversed(rivals[max(index - _MAX_RIVALS, 0) : index]):
                apart = earlier.fact.origin.service != later.fact.origin.service
                near = later.fact.start_ns - earlier.fact.end_ns <= LONGEST_SKEW_NS
                by_id = isinstance(shared, str) and apart and (is_long_id(shared) or not in_two_tasks(earlier, later))
                if (
                    (are_linked(earlier, later) or by_id)
                    and near
                    and not names_conflict(earlier, later)
                    and _producers_differ(groups.of(earlier), groups.of(later))
                ):
                    groups.join(earlier, later)
                    break


def _merge_by_id_alone(calls: list[_SameCall], reused_ids: Container[int]) -> tuple[list[_SameCall], set[str]]:
    """Joins spans by an id that is not reused. This finds a gateway on any clock, even under its client's producer."""
    holders: dict[str, list[tuple[Sighting, _SameCall]]] = defaultdict(list)
    for group in calls:
        for one in group:
            if one.model_call and one.model_call.response_id:
                holders[one.model_call.response_id].append((one, group))
    doubtful = {
        response_id: sorted((one for one, _ in held), key=lambda one: time_order(one.fact))
        for response_id, held in holders.items()
        if any(group is not held[0][1] for _, group in held) and id_hash(response_id) not in reused_ids
    }
    if not (trusted := {response_id: held for response_id, held in doubtful.items() if not _show_reuse(held)}):
        return calls, set()
    groups = _Partition(calls)
    for response_id, held in trusted.items():
        for earlier, later in combinations(held[:_MAX_RIVALS], 2):
            if _same_by_id_alone(earlier, later, is_long_id(response_id)):
                groups.join(earlier, later)
    return groups.all(), set(trusted)


def _show_reuse(holders: list[Sighting]) -> bool:
    """True if a producer has the id on more spans than one call can have, or on two that are plainly two calls."""
    by_producer = defaultdict(list)
    for one in holders:
        by_producer[producer_of(one.fact)].append(one)
    return any(
        len(own) > MOST_SPANS_OF_A_CALL or (len(own) == 2 and not are_near(own[0], own[1]) and not counts_agree(*own))
        for own in by_producer.values()
    )


def _same_by_id_alone(earlier: Sighting, later: Sighting, has_long_id: bool) -> bool:
    if any(one.model_call and (one.model_call.cache_hit or one.model_call.may_be_replayed) for one in (earlier, later)):
        return False
    if earlier.fact.origin.service == later.fact.origin.service:
        return has_long_id and not in_two_tasks(earlier, later) and _same_by_id(earlier, later, [], [])
    if not has_long_id and in_two_tasks(earlier, later):
        return False
    has_counts = counts_of(earlier) and counts_of(later) and counts_agree(earlier, later)
    return bool(has_counts) and are_near(earlier, later, LONGEST_SKEW_NS) and not names_conflict(earlier, later)


def _merge_overlapping(
    groups: _Partition,
    sightings: list[Sighting],
    *,
    key: Callable[[Sighting], Hashable | None],
    fits: Callable[[Sighting, Sighting, _SameCall, _SameCall], bool],
) -> None:
    """Sweep through time. Each span takes the tightest fit among those under way, which pairs off the most."""
    alike: dict[Any, list[Sighting]] = defaultdict(list)
    for sighting in sightings:
        if (value := key(sighting)) is not None:
            alike[value].append(sighting)
    for value in sorted(alike):  # an order that calls at other times cannot change
        for later, earlier_ones in _under_way(alike[value]):
            while candidates := [
                earlier
                for earlier in earlier_ones
                if _producers_differ(groups.of(earlier), groups.of(later))
                and fits(earlier, later, groups.of(earlier), groups.of(later))
            ]:
                groups.join(min(candidates, key=partial(_fit_order, later)) if candidates[1:] else candidates[0], later)


def _under_way(sightings: list[Sighting]) -> Iterator[tuple[Sighting, list[Sighting]]]:
    """Yields each span in time order, with the spans of other producers that began before it and have not ended."""
    running: dict[Producer, list[Sighting]] = defaultdict(list)
    for sighting in sightings:
        producer, now = producer_of(sighting.fact), sighting.fact.start_ns
        others: list[Sighting] = []
        for other_producer, spans in running.items():
            if other_producer != producer:
                spans[:] = [span for span in spans if span.fact.end_ns >= now]
                others += spans
        if others:
            yield sighting, others
        running[producer].append(sighting)


def _same_by_nesting(outer: Sighting, inner: Sighting) -> bool:
    if not outer.model_call or not inner.model_call:
        same_tool = names_of(outer) == names_of(inner) and not ids_conflict(outer, inner)
        return same_tool and outer.fact.origin.scope != inner.fact.origin.scope
    if outer.model_call.embedding != inner.model_call.embedding or _is_failed_attempt(outer, inner):
        return False
    if share_an_id(outer, inner):
        return True
    conflicts = counts_conflict(outer, inner), ids_conflict(outer, inner), names_conflict(outer, inner)
    if producer_of(outer.fact) == producer_of(inner.fact):  # one producer does not contradict itself
        return not (conflicts[0] or all(conflicts[1:]) or kinds_conflict(outer, inner))
    # A framework may make up an id, name a route for its model, or add up two requests, but hardly two of these.
    return sum(conflicts) < 2 or counts_of(outer) == counts_of(inner) is not None


def _same_by_id(earlier: Sighting, later: Sighting, _: _SameCall, __: _SameCall) -> bool:
    overlap = later.fact.start_ns < earlier.fact.end_ns or later.fact.end_ns == earlier.fact.end_ns
    if not earlier.model_call:
        return overlap and not names_conflict(earlier, later)
    # An id alone is no evidence, since some servers return one id for everything.
    if overlap and (counts := counts_of(earlier)) and counts == counts_of(later):
        return True
    if not overlap or names_conflict(earlier, later):
        return False
    return counts_agree(earlier, later) or _differ_by_a_first_event(earlier, later)


def _differ_by_a_first_event(one: Sighting, other: Sighting) -> bool:
    """True if the outputs differ by 1, as when a producer adds a stream's first event to its final count."""
    ones, others = counts_of(one), counts_of(other)
    nested = contains(one.fact, other.fact) or contains(other.fact, one.fact)
    return bool(nested and ones and others and ones[0] == others[0] and abs(ones[1] - others[1]) == 1)


def _same_by_containment(earlier: Sighting, later: Sighting, ones: _SameCall, others: _SameCall) -> bool:
    if not _could_wrap(earlier, later) and not _could_wrap(later, earlier):
        return False
    same_setting = names_of(earlier) & names_of(later) and earlier.fact.origin.service == later.fact.origin.service
    if not same_setting and (counts_of(later) is None or counts_of(earlier) is None):
        return False
    return not any(
        ids_conflict(one, other) or names_conflict(one, other) for one in ones for other in others
    ) and not counts_conflict(earlier, later)


def _could_wrap(outer: Sighting, inner: Sighting) -> bool:
    if not contains(outer.fact, inner.fact) or _is_failed_attempt(outer, inner):
        return False
    if outer.model_call and inner.model_call and outer.model_call.embedding != inner.model_call.embedding:
        return False
    if outer.fact.trace_id != inner.fact.trace_id:
        lone = inner.model_call is not None and not inner.fact.parent_id
        return lone and outer.fact.origin.resource == inner.fact.origin.resource
    tool = inner.place.tool_span
    # A tool that began during the outer span does its own work.
    under_its_tool = tool is not None and tool is not outer.place.tool_span and tool.start_ns > outer.fact.start_ns
    return not (under_its_tool or in_two_tasks(outer, inner))


def _is_failed_attempt(outer: Sighting, inner: Sighting) -> bool:
    """True if the inner request failed within a call that succeeded, and so was retried."""
    if not outer.model_call or not inner.fact.failure or outer.fact.failure:
        return False
    return not share_an_id(outer, inner)


def _doubts(outer: Sighting, inner: Sighting) -> tuple[bool, ...]:
    return (
        not share_an_id(outer, inner),
        ids_conflict(outer, inner),
        counts_conflict(outer, inner),
        bool(outer.fact.failure) != bool(inner.fact.failure),
    )


def _fit_order(later: Sighting, earlier: Sighting) -> tuple[Any, ...]:
    one, other = earlier.fact, later.fact
    return (
        *_doubts(earlier, later),
        not (one.start_ns <= other.start_ns and other.end_ns <= one.end_ns),
        one.trace_id != other.trace_id,
        one.parent_id != other.parent_id,
        one.end_ns,
        time_order(one),
    )


def _producers_differ(ones: _SameCall, others: _SameCall) -> bool:
    return ones is not others and _producers(ones).isdisjoint(_producers(others))


def _producers(group: Iterable[Sighting]) -> set[Producer]:
    return {producer_of(sighting.fact) for sighting in group}


def _look_alike(earlier: CountedCall, later: CountedCall, trusted_ids: set[str]) -> bool:
    pairs = [(one, other) for one in earlier.sightings for other in later.sightings]
    if any(_alike_by_id(one, other) for one, other in pairs if id_of(one) == id_of(other) in trusted_ids):
        return True
    return not any(_tell_apart(*pair) for pair in pairs) and any(_alike_by_counts(*pair) for pair in pairs)


def _alike_by_id(one: Sighting, other: Sighting) -> bool:
    """True if two spans with one response id look like one call. They must be near in time.

    A short id needs like counts and no other model. A long id needs only one of the two, since a producer may
    miscount, and a gateway may name its route in place of the model.
    """
    response_id, has_other_name = id_of(one) or "", names_conflict(one, other)
    if is_long_id(response_id):
        is_alike = counts_agree(one, other) or not has_other_name
    else:
        is_alike = _have_like_counts(one, other) and not has_other_name
    within_a_service = one.fact.origin.service == other.fact.origin.service
    return is_alike and are_near(one, other, max_skew_ns(response_id, within_a_service=within_a_service))


def _alike_by_counts(one: Sighting, other: Sighting) -> bool:
    """True for like counts at about one time. Within a service, which has one clock, the calls must overlap."""
    slack_ns = 0
    if one.fact.origin.service != other.fact.origin.service:
        slack_ns = LONGEST_SKEW_NS if one.tree is other.tree or are_linked(one, other) else NEARLY_AT_ONCE_NS
    return are_near(one, other, slack_ns) and _have_like_counts(one, other)


def _have_like_counts(one: Sighting, other: Sighting) -> bool:
    return bool(counts_of(one) and counts_of(other)) and counts_agree(one, other)


def _tell_apart(one: Sighting, other: Sighting) -> bool:
    return (
        producer_of(one.fact) == producer_of(other.fact)
        or names_conflict(one, other)
        or (ids_conflict(one, other) and not are_linked(one, other))
        or in_two_tasks(one, other)
        # A tool that began during the earlier call does its own work.
        or (one.tree is other.tree and other.place.tool_span not in (None, one.place.tool_span))
    )
