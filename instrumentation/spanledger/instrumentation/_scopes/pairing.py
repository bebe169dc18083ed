"""Pairing a metered request with a span that reports it without enclosing it.

LiteLLM makes its span after the answer, and a program may call `model_call` only to write down what it has received.
Such a span gets a child that names the request's span, by which the ledger merges the two.
"""

import time
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan

from spanledger.instrumentation._export.sdk_spans import scope_of, span_data
from spanledger.instrumentation._shared.runtime import keep_latest, runtime
from spanledger.instrumentation._shared.span_attributes import usage_attributes, without_none
from spanledger.ledger import attributes as names
from spanledger.ledger.accounting.calls.sightings import (
    figures_agree,
    has_figures,
    model_identities,
    names_another_model,
)
from spanledger.ledger.accounting.trace import CLOCK_SLACK_NS
from spanledger.ledger.dialects.producers import meter
from spanledger.ledger.dialects.producers.conventions import OPERATION
from spanledger.ledger.dialects.producers.registry import reader_for
from spanledger.ledger.dialects.stages.calls import read_model_call
from spanledger.ledger.dialects.stages.keys import profile_of
from spanledger.ledger.dialects.values import NumberReader
from spanledger.ledger.facts import ModelCallFact
from spanledger.ledger.text import real_id

_MAX_REQUESTS = 2_048
_MAX_SPANS = 8_192
_LONGEST_WAIT_NS = 300 * 10**9

_SCOPE_IDS = (names.RUN_ID, names.SESSION_ID, names.TASK_ID)


def _clock_offset_ns() -> int:
    """The wall clock less the monotonic one. It changes only when the clock is stepped, or the machine sleeps."""
    return time.time_ns() - time.monotonic_ns()


@dataclass(eq=False)
class UnenclosedRequest:
    """A metered request that no model span encloses."""

    span_id: int
    start_ns: int
    scope_ids: tuple[object, ...]
    model_call: ModelCallFact
    expects_report: bool
    """True if another producer was at work when the request was sent."""
    open_spans: frozenset[int]
    """The ids of other producers' spans that were open when the request was sent."""
    clock_offset_ns: int = field(default_factory=_clock_offset_ns)
    end_ns: int | None = None
    was_refused: bool = False
    reported_by: set[str] = field(default_factory=set)
    reporter: trace.SpanContext | None = None
    """The first span that reported it, if the meter's own leaves `gen_ai.usage.*` to that."""
    take_back_estimate: Callable[[], object] = bool
    """Gives the budgets back what they were charged for want of usage."""


_requests: deque[UnenclosedRequest] = deque(maxlen=_MAX_REQUESTS)
_with_request: OrderedDict[int, bool] = OrderedDict()
"""The ids of spans that have their request beneath them. True for a model span, whose children report the same."""


def scope_ids_of(attributes: Mapping[str, Any]) -> tuple[object, ...]:
    return tuple(map(attributes.get, _SCOPE_IDS))


def remember(request: UnenclosedRequest) -> None:
    _requests.append(request)


def forget_requests() -> None:
    _requests.clear()


def mark_as_having_its_request(span_id: int, *, is_model: bool = True) -> None:
    keep_latest(_with_request, span_id, is_model or _with_request.get(span_id, False), _MAX_SPANS)


def has_its_request(span_id: int) -> bool:
    return span_id in _with_request


def may_need_pairing(span: ReadableSpan) -> bool:
    """A quick test, run on every span that ends, of whether it could report an unenclosed request."""
    if not _requests or span.context is None or span.context.span_id in _with_request:
        return False
    return not (span.parent and _with_request.get(span.parent.span_id))


def report_of(span: ReadableSpan, counts: Mapping[str, Any] | None = None) -> tuple[ModelCallFact, bool]:
    """What a model span says, with any `counts` that it has yet to get, and whether its call failed."""
    data = span_data(span)
    if counts:
        data = replace(data, attributes={**data.attributes, **counts})
    reader = reader_for(data.origin, data.attributes)
    report = read_model_call(reader, data, profile_of(reader, data.attributes), NumberReader())
    report.response_id = real_id(report.response_id)
    return report, reader.failed(data)


def pair(span: ReadableSpan, report: ModelCallFact, *, failed: bool) -> UnenclosedRequest | None:
    """Find the request that a model span reports, if there is one, and emit the span that pairs the two."""
    attributes, scope = span.attributes or {}, scope_of(span)
    if report.cache_hit or names.DEDUPLICATED_FROM in attributes or span.context is None:
        return None
    start_ns, end_ns, scope_ids = span.start_time or 0, span.end_time or time.time_ns(), scope_ids_of(attributes)
    span_id, offset_ns = span.context.span_id, _clock_offset_ns()

    def is_in_time(request: UnenclosedRequest) -> bool:
        stepped_ns = abs(offset_ns - request.clock_offset_ns)
        waited_ns = start_ns - (request.end_ns or start_ns)
        return request.start_ns <= end_ns + stepped_ns and waited_ns < _LONGEST_WAIT_NS + stepped_ns

    def is_during(request: UnenclosedRequest) -> bool:
        return span_id in request.open_spans or request.start_ns >= start_ns - CLOCK_SLACK_NS

    ranks = {
        request: (*found, abs(request.start_ns - start_ns))
        for request in _requests.copy()
        if scope not in request.reported_by
        and (failed or not request.was_refused)
        and is_in_time(request)
        and (found := _match_rank(request, report, scope_ids, during=is_during(request)))
    }
    if not ranks:
        return None
    request = min(ranks, key=ranks.__getitem__)
    request.reported_by.add(scope)
    if request.expects_report:
        request.reporter = request.reporter or span.context
    mark_as_having_its_request(span.context.span_id)
    if span.parent:
        mark_as_having_its_request(span.parent.span_id, is_model=False)
    _emit_pairing(span.context, request, is_enclosed=start_ns <= request.start_ns <= end_ns)
    return request


def _match_rank(
    request: UnenclosedRequest, report: ModelCallFact, scope_ids: tuple[object, ...], *, during: bool
) -> tuple[bool, ...]:
    """How well a span's report matches a request, as a sort key with the best first. Empty if it does not match."""
    seen = request.model_call
    ids = {seen.response_id, report.response_id}
    same_id, other_id = len(ids) == 1 and None not in ids, len(ids - {None}) == 2
    both_counted = has_figures(seen) and has_figures(report)
    same_counts = both_counted and figures_agree(report, seen)
    # A span that is made on a logging thread has lost its labels, but has the request's times.
    same_scope = all(
        ours in (None, theirs) or (during and theirs is None)
        for ours, theirs in zip(request.scope_ids, scope_ids, strict=True)
    )
    if same_id and (same_counts or (same_scope and (during or not both_counted))):
        return False, not same_counts, not during
    if same_scope and same_counts and (during or not other_id) and not names_another_model(report, seen):
        return True, False, not during
    says_nothing = not (model_identities(report) or has_figures(report))  # as LiteLLM's span of some streams does
    if (
        same_scope
        and during
        and request.expects_report
        and (says_nothing or model_identities(seen) & model_identities(report))
    ):
        return True, True, False
    return ()


def _emit_pairing(parent: trace.SpanContext, request: UnenclosedRequest, *, is_enclosed: bool) -> None:
    """Emit the child span that names the request's span.

    It repeats the request's time, id and counts, which lead the store to settle the two traces together. For an
    enclosed span the store goes by the parent's times instead, so those must cover the request's.
    """
    seen = request.model_call
    figures = {OPERATION: "embeddings" if seen.embedding else "chat", "gen_ai.response.id": seen.response_id}
    attributes = meter.under_own_names(without_none(figures | usage_attributes(seen.usage)))
    runtime.tracer_for(meter.PAIRING_SCOPE).start_span(
        "spanledger.pairing",
        trace.set_span_in_context(trace.NonRecordingSpan(parent), Context()),
        attributes={**attributes, meter.SAME_AS: f"{request.span_id:016x}", meter.ENCLOSED: is_enclosed},
        start_time=request.start_ns,
    ).end(request.end_ns)
