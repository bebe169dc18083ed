"""Reading the SDK's spans, and converting them to the ledger's `SpanData`."""

from collections import OrderedDict
from typing import Any

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import StatusCode

from spanledger.instrumentation._shared.runtime import keep_latest
from spanledger.ledger import attributes as names
from spanledger.ledger.facts import Origin
from spanledger.ledger.spans import Content, Event, SpanData, origin_of

_BYTES_PER_SPAN = 3_000  # the SDK's objects, beside their text
_MAX_ORIGINS = 256

_origins: OrderedDict[tuple[int, str, str], tuple[Origin, Resource]] = OrderedDict()
"""Origins by their resource's id and their scope. Each entry keeps its resource alive, so that the id is not reused."""


def attributes_of(span: ReadableSpan) -> dict[str, Any]:
    """A span's attributes as a plain dict. The SDK's mapping runs Python code for each key that is read."""
    attributes: Any = span.attributes
    return dict(attributes.copy()) if attributes else {}


def scope_of(span: object) -> str:
    return scope.name if isinstance(span, ReadableSpan) and (scope := span.instrumentation_scope) else ""


def opens_a_task(attributes: dict[str, Any]) -> bool:
    return names.TASK_ID in attributes and names.TASK_INHERITED not in attributes


def span_data(span: ReadableSpan, content: Content | None = None) -> SpanData:
    context, parent, scope = span.context, span.parent, span.instrumentation_scope
    assert context is not None
    return SpanData(
        context.trace_id.to_bytes(16),
        context.span_id.to_bytes(8),
        parent.span_id.to_bytes(8) if parent else b"",
        span.name,
        span.start_time or 0,
        span.end_time or 0,
        attributes_of(span),
        _origin(span.resource, scope.name if scope else "", (scope and scope.version) or ""),
        span.status.status_code is StatusCode.ERROR,
        span.status.description or "",
        bool(parent and parent.is_remote),
        [Event(event.name, event.timestamp, event.attributes or {}) for event in span.events],
        content,
        [(link.context.trace_id.to_bytes(16), link.context.span_id.to_bytes(8)) for link in span.links],
        span.dropped_attributes,
    )


def size_of(span: SpanData) -> int:
    """Roughly how many bytes of memory a queued span holds."""
    values = [*span.attributes.values(), *(value for event in span.events for value in event.attributes.values())]
    if span.content:
        values += [message.text for message in (*span.content.prompt, span.content.result) if message]
    return _BYTES_PER_SPAN + sum(len(value) for value in values if isinstance(value, str))


def _origin(resource: Resource, scope: str, version: str) -> Origin:
    key = id(resource), scope, version  # a resource's own hash serialises all its attributes each time
    if (known := _origins.get(key)) is None:
        known = origin_of(resource.attributes, scope, version), resource
        keep_latest(_origins, key, known, _MAX_ORIGINS)
    return known[0]
