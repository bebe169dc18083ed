"""Calls that a process reports twice, in a log record and in a span, and the broken streams that a span hides."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from typing import NamedTuple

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
from spanledger.ledger.usage_arithmetic import difference

_NEIGHBOURS = 8
_BROKEN_STREAM = Failure("BrokenStream", cut_off=True)


class _Evidence(NamedTuple):
    """A record and a span may be one call if they have the same key, and are at most `reach_ns` apart."""

    of_record: Callable[[Sighting], Hashable]
    of_span: Callable[[Sighting], Hashable]
    reach_ns: int = 2**63
    is_proof: bool = False
    """True if it holds even where the counts or the names of the model differ."""


def _request_id(one: Sighting) -> str | None:
    return one.model_call.request_id if one.model_call else None


def _process(one: Sighting) -> int:
    return one.fact.origin.resource


# The strongest goes first, so that weaker evidence cannot take a partner from it.
_EVIDENCE = (
    _Evidence(_request_id, _request_id, RECORD_LAG_NS, is_proof=True),
    _Evidence(lambda record: record.fact.parent_id, lambda span: span.fact.span_id, is_proof=True),
    _Evidence(id_of, id_of, LONGEST_SKEW_NS),
    _Evidence(lambda record: next(iter(record.fact.linked_traces), None), lambda span: span.fact.trace_id),
    _Evidence(counts_of, counts_of, RECORD_LAG_NS),
    _Evidence(_process, _process, RECORD_LAG_NS // 10),
)


def merge_with_records(sightings: list[Sighting], reused_ids: Container[int]) -> tuple[list[list[Sighting]], set[str]]:
    """Merges like `merge`, after each span has got its log record."""
    pairs = _pair_records(sightings)
    apart = _unfold_broken_streams(sightings, pairs)
    if pairs:
        # `merge` does not see which spans have their record, and would give them a second one of that producer.
        paired, producers = set(pairs.values()), {producer_of(record.fact) for record in pairs.values()}
        held_back = {one for one in sightings if one.fact.record and producer_of(one.fact) in producers}
        apart += sorted(held_back - paired, key=lambda one: time_order(one.fact))
        sightings = [one for one in sightings if one not in held_back]
    groups, trusted_ids = merge(sightings, reused_ids)
    for group in groups if pairs else ():
        group += [pairs[one] for one in group if one in pairs]
    return groups + [[one] for one in apart], trusted_ids


def _pair_records(sightings: list[Sighting]) -> dict[Sighting, Sighting]:
    """Returns each span's log record, where it has one. Of several that fit, those that ended closest together win."""
    records = [one for one in sightings if one.fact.record]
    spans = [one for one in sightings if not one.fact.record] if records else []
    spans.sort(key=lambda one: (one.fact.end_ns, time_order(one.fact)))
    pairs: dict[Sighting, Sighting] = {}
    taken: set[Sighting] = set()
    for evidence in _EVIDENCE if spans else ():
        offers = _offers(
            evidence, (one for one in records if one not in taken), (one for one in spans if one not in pairs)
        )
        for span, record in sorted(offers, key=_closeness):
            if span not in pairs and record not in taken:
                pairs[span] = record
                taken.add(record)
    return pairs


def _unfold_broken_streams(sightings: list[Sighting], pairs: dict[Sighting, Sighting]) -> list[Sighting]:
    """Returns a cut-off call for each span that holds a broken stream which no record reports.

    Such a span adds the stream's counts to those of its retry. It loses them wherever records tell the two apart.
    """
    folding = [(one, call) for one in sightings if (call := one.model_call) and call.folds_broken_stream]
    logged = [one for one in sightings if one.fact.record and one.fact.failure and _input_of(one)] if folding else []
    streams = []
    for span, call in folding:
        retry, usage = pairs.get(span), Usage()
        is_logged = any(_process(one) == _process(span) and contains(span.fact, one.fact) for one in logged)
        if retry or is_logged:
            span.model_call = replace(call, usage=Usage(), adds_up_requests=False)
        if retry and retry.model_call:
            usage = difference(call.usage, retry.model_call.usage)
        if not is_logged and (usage.input or not (retry or span.fact.failure)):
            part = ModelCallFact(usage, call.provider, call.request_model, host=call.host, may_be_billed=True)
            part.response_model, part.service_tier = call.response_model, call.service_tier
            before_ns = span.fact.start_ns - 1  # so that it comes before its retry
            fact = replace(span.fact, start_ns=before_ns, end_ns=before_ns, model_call=part, failure=_BROKEN_STREAM)
            streams.append(Sighting(fact, span.place, span.tree, part))
    return streams


def _offers(
    evidence: _Evidence, records: Iterable[Sighting], spans: Iterable[Sighting]
) -> Iterator[tuple[Sighting, Sighting]]:
    by_key: dict[tuple[Hashable, ...], list[Sighting]] = defaultdict(list)
    for span in spans:
        if key := evidence.of_span(span):
            by_key[key, span.fact.role, span.fact.origin.service].append(span)
    for record in records:
        rivals = by_key.get((evidence.of_record(record), record.fact.role, record.fact.origin.service), [])
        at = bisect_left(rivals, record.fact.end_ns, key=lambda span: span.fact.end_ns)
        for span in rivals[max(at - _NEIGHBOURS, 0) : at + _NEIGHBOURS]:
            if are_near(span, record, evidence.reach_ns) and not _contradict(span, record, evidence):
                yield span, record


def _contradict(span: Sighting, record: Sighting, evidence: _Evidence) -> bool:
    if ids_conflict(span, record) or len({_request_id(span), _request_id(record)} - {None}) == 2:
        return True
    if not span.model_call:
        return names_conflict(span, record)
    if evidence.is_proof:
        return False
    if names_conflict(span, record) or len({span.fact.session_id, record.fact.session_id} - {None}) == 2:
        return True
    # A span that was left in the middle of its stream may show no error, but then it has no counts either.
    if bool(span.fact.failure) != bool(record.fact.failure) and (_input_of(span) or span.fact.failure):
        return True
    return not (span.model_call.folds_broken_stream or counts_agree(span, record))


def _closeness(pair: tuple[Sighting, Sighting]) -> tuple[object, ...]:
    span, record = pair[0].fact, pair[1].fact
    return abs(span.end_ns - record.end_ns), time_order(span), time_order(record)


def _input_of(one: Sighting) -> int | None:
    return usage_of(one.model_call).input if one.model_call else None
