"""From the SDK's spans to the ledger's."""

from functools import lru_cache
from typing import Any

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import StatusCode

from spanledger.ledger import attributes as names
from spanledger.ledger.facts import Origin
from spanledger.ledger.spans import Content, Event, SpanData, origin_of

_BYTES_PER_SPAN = 3_000  # the SDK's objects, beside their text


def attributes_of(span: ReadableSpan) -> dict[str, Any]:
    """A plain copy. The SDK's mapping runs Python code for each key that is looked up or copied."""
    attributes: Any = span.attributes
    return dict(attributes.copy()) if attributes else {}


def opens_a_task(attributes: dict[str, Any]) -> bool:
    return names.TASK_ID in attributes and names.TASK_INHERITED not in attributes


def span_data(span: ReadableSpan, content: Content | None) -> SpanData:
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
        _origin(_ByIdentity(span.resource), scope.name if scope else "", (scope and scope.version) or ""),
        span.status.status_code is StatusCode.ERROR,
        span.status.description or "",
        bool(parent and parent.is_remote),
        [Event(event.name, event.timestamp, event.attributes or {}) for event in span.events],
        content,
        [(link.context.trace_id.to_bytes(16), link.context.span_id.to_bytes(8)) for link in span.links],
        span.dropped_attributes,
    )


def size_of(span: SpanData) -> int:
    """Roughly the memory that it holds."""
    values = [*span.attributes.values(), *(value for event in span.events for value in event.attributes.values())]
    if span.content:
        values += [message.text for message in (*span.content.prompt, span.content.result) if message]
    return _BYTES_PER_SPAN + sum(len(value) for value in values if isinstance(value, str))


class _ByIdentity:
    """A resource as a cache key. Its own hash serialises all its attributes each time."""

    def __init__(self, resource: Resource) -> None:
        self.resource = resource

    def __hash__(self) -> int:
        return id(self.resource)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.resource is self.resource


@lru_cache(maxsize=256)
def _origin(same: _ByIdentity, scope: str, version: str) -> Origin:
    return origin_of(same.resource.attributes, scope, version)
