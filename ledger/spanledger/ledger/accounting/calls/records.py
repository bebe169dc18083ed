"""Calls that a process reports twice, in a log record and in a span, and the broken streams that a span hides."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from typing import Literal, NamedTuple

from msgspec.structs import replace

from spanledger.ledger.accounting.calls.merge import merge
from spanledger.ledger.accounting.calls.sightings import (
    LONGEST_SKEW_NS,
    RECORD_LAG_NS,
    Sighting,
    are_near,
    contains,
    counts_agree,
    counts_of,
    id_of,
    ids_conflict,
    names_conflict,
    producer_of,
    usage_of,
)
from spanledger.ledger.accounting.trace import time_order
from spanledger.ledger.facts import Failure, ModelCallFact, Usage
from spanledger.ledger.usage_arithmetic import difference, sum_usage

_NEIGHBOURS = 64
_BROKEN_STREAM = Failure("BrokenStream", cut_off=True)


class _Evidence(NamedTuple):
    """A record and a span may be one call if they have the same key, and are at most `reach_ns` apart."""

    of_record: Callable[[Sighting], Hashable]
    of_span: Callable[[Sighting], Hashable]
    strength: Literal["proof", "tie", "likeness"]
    """A proof holds even if the counts or the models differ, and a tie even if the sessions or the traces do."""
    reach_ns: int = 2**63


def _request_id(one: Sighting) -> str | None:
    return one.model_call.request_id if one.model_call else None


def _counts_in_trace(one: Sighting) -> Hashable:
    return (counts := counts_of(one)) and (counts, one.fact.trace_id)


def _sender(one: Sighting) -> Hashable:
    """Developers with the same version of an agent may have the same resource."""
    return one.fact.origin.resource, one.fact.session_id


# The strongest goes first, so that weaker evidence cannot take a partner from it.
_EVIDENCE = (
    _Evidence(_request_id, _request_id, "proof", RECORD_LAG_NS),
    _Evidence(lambda record: record.fact.parent_id, lambda span: span.fact.span_id, "proof"),
    _Evidence(id_of, id_of, "tie", LONGEST_SKEW_NS),
    _Evidence(lambda record: next(iter(record.fact.linked_traces), None), lambda span: span.fact.trace_id, "tie"),
    _Evidence(_counts_in_trace, _counts_in_trace, "likeness", LONGEST_SKEW_NS),
    _Evidence(counts_of, counts_of, "likeness", RECORD_LAG_NS),
    _Evidence(_sender, _sender, "likeness", RECORD_LAG_NS // 10),
)


def merge_with_records(sightings: list[Sighting], reused_ids: Container[int]) -> tuple[list[list[Sighting]], set[str]]:
    """Merges like `merge`, after each span has got its log record."""
    pairs = _pair_records(sightings)
    apart = _unfold_broken_streams(sightings, pairs)
    if pairs:
        # `merge` does not see which spans have their record. Without an id, it would give them a second one.
        paired, producers = set(pairs.values()), {producer_of(record.fact) for record in pairs.values()}
        left = (one for one in sightings if one.fact.record and one not in paired and not id_of(one))
        apart += [one for one in left if producer_of(one.fact) in producers]
        held_back = paired.union(apart)
        sightings = [one for one in sightings if one not in held_back]
    groups, trusted_ids = merge(sightings, reused_ids)
    for group in groups if pairs else ():
        group += [pairs[one] for one in group if one in pairs]
    return groups + [[one] for one in apart], trusted_ids


def _pair_records(sightings: list[Sighting]) -> dict[Sighting, Sighting]:
    """Returns each span's log record, where it has one."""
    pairs: dict[Sighting, Sighting] = {}
    if records := [one for one in sightings if one.fact.record]:
        records.sort(key=_by_end)
        spans = sorted((one for one in sightings if not one.fact.record), key=_by_end)
        for evidence in _EVIDENCE if spans else ():
            taken = set(pairs.values())
            free_records = [one for one in records if one not in taken]
            pairs.update(_pairs_by(evidence, free_records, [one for one in spans if one not in pairs]))
    return pairs


def _pairs_by(
    evidence: _Evidence, records: Iterable[Sighting], spans: Iterable[Sighting]
) -> Iterator[tuple[Sighting, Sighting]]:
    """Gives each record in turn the free span that fits it and has ended closest to it."""
    free: dict[tuple[Hashable, ...], list[Sighting]] = defaultdict(list)
    for span in spans:
        if key := evidence.of_span(span):
            free[key, span.fact.role, span.fact.origin.service].append(span)
    for record in records:
        rivals = free.get((evidence.of_record(record), record.fact.role, record.fact.origin.service), [])
        end_ns = record.fact.end_ns
        middle = bisect_left(rivals, end_ns, key=lambda span: span.fact.end_ns)
        nearby = range(max(middle - _NEIGHBOURS, 0), min(middle + _NEIGHBOURS, len(rivals)))
        for _, at in sorted((abs(rivals[at].fact.end_ns - end_ns), at) for at in nearby):
            if _fits(rivals[at], record, evidence):
                yield rivals.pop(at), record
                break


def _fits(span: Sighting, record: Sighting, evidence: _Evidence) -> bool:
    if not are_near(span, record, evidence.reach_ns):
        return False
    if ids_conflict(span, record) or len({_request_id(span), _request_id(record)} - {None}) == 2:
        return False
    if span.model_call and evidence.strength == "proof":
        return True
    if names_conflict(span, record) or (evidence.strength == "likeness" and _are_filed_apart(span, record)):
        return False
    if not span.model_call:
        return True
    # A span that was left in the middle of its stream may show no error, but then it has no counts either.
    if bool(span.fact.failure) != bool(record.fact.failure) and (_usage(span).input or span.fact.failure):
        return False
    return span.model_call.folds_broken_stream or counts_agree(span, record)


def _are_filed_apart(span: Sighting, record: Sighting) -> bool:
    sessions = {span.fact.session_id or span.place.session_id, record.fact.session_id} - {None}
    if span.tree is record.tree:
        return len(sessions) == 2 and span.fact.session_id is not None
    return len(sessions) == 2 or record.fact.parent_is_elsewhere  # the record names another trace


def _unfold_broken_streams(sightings: list[Sighting], pairs: dict[Sighting, Sighting]) -> list[Sighting]:
    """Returns a cut-off call for each span that holds a broken stream which no record reports.

    Such a span adds the stream's counts to those of its retry. It keeps only those that no record has.
    """
    folding = [(one, call) for one in sightings if (call := one.model_call) and call.folds_broken_stream]
    broken = [one for one in sightings if one.fact.record and one.fact.failure and _usage(one).input] if folding else []
    streams = []
    for span, call in folding:
        retry, usage = pairs.get(span), Usage()
        logged = [one for one in broken if _sender(one) == _sender(span) and contains(span.fact, one.fact)]
        if retry:
            usage = difference(call.usage, _usage(retry))
            span.model_call = replace(call, usage=Usage(), adds_up_requests=False)
        elif logged:
            rest = difference(call.usage, sum_usage(map(_usage, logged)))
            span.model_call = replace(call, usage=rest, adds_up_requests=False)
        if not logged and (usage.input or not (retry or span.fact.failure)):
            part = ModelCallFact(usage, call.provider, call.request_model, host=call.host, may_be_billed=True)
            part.response_model, part.service_tier = call.response_model, call.service_tier
            before_ns = span.fact.start_ns - 1  # so that it comes before its retry
            fact = replace(span.fact, start_ns=before_ns, end_ns=before_ns, model_call=part, failure=_BROKEN_STREAM)
            streams.append(Sighting(fact, span.place, span.tree, part))
    return streams


def _by_end(one: Sighting) -> tuple[object, ...]:
    return one.fact.end_ns, time_order(one.fact)


def _usage(one: Sighting) -> Usage:
    return usage_of(one.model_call) if one.model_call else Usage()
