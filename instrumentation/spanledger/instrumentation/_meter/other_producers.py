"""Whether another producer reports the same request or tool call. Its span and ours must be one, in every backend."""

import sys
import weakref
from contextvars import ContextVar
from typing import NamedTuple

from opentelemetry import trace
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider

from spanledger.instrumentation._export.sdk_spans import attributes_of, scope_of, span_data
from spanledger.instrumentation._requests.tool_spans import note_report
from spanledger.instrumentation._requests.turns import task_key_of
from spanledger.instrumentation._scopes import pairing
from spanledger.instrumentation._shared.runtime import LANGCHAIN, TRACER_NAME, runtime
from spanledger.ledger import attributes as names
from spanledger.ledger.dialects.producers import meter
from spanledger.ledger.dialects.producers.conventions import MODEL_OPERATIONS, MODEL_SPAN_NAMES, OPERATION
from spanledger.ledger.dialects.producers.registry import is_genai, reader_for

_MAX_OPEN_SPANS = 16

_SCOPES_WITHOUT_TOTALS = (TRACER_NAME, LANGCHAIN)
_OWN_ROLES = {**dict.fromkeys(MODEL_OPERATIONS, "model"), "execute_tool": "tool"}
_LITELLM_CALLBACKS = ("callbacks", "success_callback", "_async_success_callback")

_started: ContextVar[tuple[weakref.ref[ReadableSpan], ...]] = ContextVar("spanledger_started_spans", default=())
"""The open spans that began in this context, newest first. Some producers never make theirs current."""


class SurroundingSpans(NamedTuple):
    """What the spans that are open when a request is sent say about it."""

    model_span: ReadableSpan | None
    """The nearest model span above the request."""
    may_be_reported: bool
    parent_is_elsewhere: bool
    """True if the current span belongs to another tracer provider."""
    open_spans: frozenset[int]
    """The ids of the open spans that are beside the request, and not above it."""

    @property
    def is_enclosed(self) -> bool:
        return self.model_span is not None


def span_started(span: ReadableSpan) -> None:
    # Ours are current while their requests are sent, but an SDK may open a span of its own within a `model_call`.
    scope = scope_of(span)
    if not scope.startswith((TRACER_NAME, LANGCHAIN)) or (scope == TRACER_NAME and span.kind is trace.SpanKind.CLIENT):
        still_open = [ref for ref in _started.get() if (other := ref()) is not None and other.end_time is None]
        _started.set((weakref.ref(span), *still_open[:_MAX_OPEN_SPANS]))


def span_ended(span: ReadableSpan) -> None:
    if (scope := scope_of(span)).startswith(meter.SCOPE):
        return
    role = _role_of(span)
    if role == "tool":
        data = span_data(span)
        note_report(reader_for(data.origin, data.attributes).tool_call(data), task_key_of(span))
    elif role == "model" and scope != TRACER_NAME and pairing.may_need_pairing(span):  # `model_call` pairs itself
        report, failed = pairing.report_of(span)
        pairing.pair(span, report, failed=failed)


def spans_around_request() -> SurroundingSpans:
    """Returns what the open spans say about the request that is being sent.

    In doubt `may_be_reported` is set, which only keeps the request's counts out of other backends' sums.
    """
    current = trace.get_current_span()
    spans = {
        span.context.span_id: span
        for span in (current, *(ref() for ref in _started.get()))
        if isinstance(span, ReadableSpan) and span.context and span.end_time is None
    }
    provider = runtime.provider
    parent_is_elsewhere = (
        isinstance(current, ReadableSpan)
        and isinstance(provider, TracerProvider)
        and current.resource is not provider.resource
    )
    model_span, may_be_reported, beyond_a_tool = None, False, False
    span_id = current.get_span_context().span_id
    while above := spans.pop(span_id, None):
        role = None if beyond_a_tool else _role_of(above)
        beyond_a_tool |= role == "tool"
        if role == "model" and not parent_is_elsewhere:
            model_span = model_span or above
            pairing.mark_as_having_its_request(span_id)
        may_be_reported |= _may_state_counts(above, role)
        span_id = above.parent.span_id if above.parent else 0
    may_be_reported = (
        may_be_reported
        or any(not pairing.has_its_request(key) and _may_state_counts(one, _role_of(one)) for key, one in spans.items())
        or _litellm_has_callbacks()
    )
    return SurroundingSpans(model_span, may_be_reported, parent_is_elsewhere, frozenset(spans))


def mark_as_not_sent() -> None:
    """Mark the current model span as stopped by a budget. Anthropic's SDK, for one, records only an ordinary error."""
    current = trace.get_current_span()
    if isinstance(current, ReadableSpan) and current.is_recording() and _role_of(current) == "model":
        current.set_attribute(names.NOT_SENT, True)


def _may_state_counts(span: ReadableSpan, role: str | None) -> bool:
    """True if a span may come to hold counts. Some producers name a span's role late, or count on the agent's span."""
    return role == "model" or (role not in (None, "tool") and scope_of(span) not in _SCOPES_WITHOUT_TOTALS)


def _role_of(span: ReadableSpan) -> str | None:
    """A span's role, such as "model" or "tool", or None if the span is not about models."""
    scope = scope_of(span)
    if scope in _SCOPES_WITHOUT_TOTALS:
        operation = (span.attributes or {}).get(OPERATION)
        role = _OWN_ROLES.get(str(operation), "chain")
        if scope == TRACER_NAME and role != "tool":  # LiteLLM writes its operation on the task's span
            return "model" if span.kind is trace.SpanKind.CLIENT else "chain"
        return role
    if not is_genai(scope, attributes_of(span)):
        return "chain" if span.name.startswith(MODEL_SPAN_NAMES) else None
    data = span_data(span)
    return reader_for(data.origin, data.attributes).role(data)


def _litellm_has_callbacks() -> bool:
    """True if LiteLLM has callbacks, which make their spans only after the answer has come."""
    settings = getattr(sys.modules.get("litellm"), "__dict__", {})
    return any(settings.get(name) for name in _LITELLM_CALLBACKS)
