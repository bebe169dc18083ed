"""The formats that `import` reads: telling which one a JSON object is in, and decoding its spans.

OTLP/JSON goes to `otlp_json`. Jaeger, Grafana and the console exporter leave parts of a span out, and the helpers at
the end make up for that.
"""

import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC
from typing import Any

from msgspec.structs import replace

from spanledger.collector.limits import Allowance, RequestLimit, Undecodable
from spanledger.collector.otlp_json import decode_json, decode_json_logs, fields_of, parse_id, parse_int
from spanledger.ledger.dialects.producers.registry import likely_scope
from spanledger.ledger.dialects.values import boolean, dig, iso_time_ns, mapping, mappings, parsed
from spanledger.ledger.facts import Origin
from spanledger.ledger.spans import Attributes, Event, SpanData

FORMATS = (
    "OTLP/JSON, a download from Jaeger, Tempo or Grafana, the output of Python's console exporter, or a batch's results"
)

# The Collector's file exporter can write all signals to one file.
_OTHER_SIGNALS = {"resourcemetrics", "resourceprofiles"}
# An application's own log records carry span ids too, so those are no sign of a span.
_SPAN_KEYS = {"starttimeunixnano", "spankind", "spancontext", "localendpoint", "operationname"}

_NS_PER_US = 1_000
_SDK_ATTRIBUTE_LIMIT = 128
_HEX = re.compile(r"(?:0x)?([0-9a-fA-F]+)")
_KINDS_WITH_REMOTE_PARENT = ("server", "consumer")
_JAEGER_NO_SERVICE = "OTLPResourceNoServiceName"
_GRAFANA_KINDS = {2: "server", 5: "consumer"}


class NotSpans(Undecodable):
    """The document is JSON of some other kind, with no sign of a span."""


@dataclass
class DecodedDocument:
    spans: list[SpanData] = field(default_factory=list)
    missing: str | None = None
    """A message for the user, if the document itself says that it lacks some spans."""
    from_console: bool = False


def decode_document(document: dict[str, Any], max_bytes: int) -> DecodedDocument:
    """Decode the spans of a JSON object in any of the `FORMATS`. Raises Undecodable or TooLarge."""
    if _is_console_span(document):
        return DecodedDocument([_decode_console(document, Allowance(max_bytes))], from_console=True)
    if _is_grafana_download(document):
        return DecodedDocument(_decode_grafana(document, max_bytes))
    # Jaeger's API v3 and Tempo's API v2 each wrap a request.
    request = document.get("result", document.get("trace", document))
    if "resourceLogs" in (fields := fields_of(request)):
        spans = decode_json(request, max_bytes) if "resourceSpans" in fields else []
        return DecodedDocument(spans + decode_json_logs(request, max_bytes))
    if request == {} or "resourceSpans" in fields:
        partial = f"Tempo returned only a part of the trace: {_quoted(document.get('message'))}"
        return DecodedDocument(
            decode_json(request, max_bytes), partial if document.get("status") == "PARTIAL" else None
        )
    traces, failure = document.get("data", [document]), _failure_in(document)
    if isinstance(traces, list) and all(map(_is_jaeger_trace, traces)) and (traces or not failure):
        allowance = Allowance(max_bytes)
        spans = [span for trace in traces for span in _decode_jaeger(trace, allowance)]
        return DecodedDocument(spans, failure and f"Jaeger could not return every trace: {failure}")
    keys = {key.replace("_", "").lower() for key in document}
    if keys & _OTHER_SIGNALS:
        return DecodedDocument()
    if failure:
        raise NotSpans(f"This is an error message, and not a trace: {failure}")
    if "traceID" in mapping(dig(document, "traces", 0)):
        raise NotSpans("This is a list of search results. Download each trace from /api/traces/<id>.")
    is_span = keys & _SPAN_KEYS or {"kind", "parentid"} <= keys
    named = ", ".join(repr(key[:30]) for key in list(document)[:5])
    raise (Undecodable if is_span else NotSpans)(f"An object with the keys {named} is not {FORMATS}.")


def _failure_in(document: dict[str, Any]) -> str | None:
    message = dig(document, "errors", 0, "msg") or dig(document, "error", "message")
    return _quoted(message) if message else None


def _quoted(message: Any) -> str:
    return f"{str(message)[:200]!r}."


def _is_jaeger_trace(value: Any) -> bool:
    return isinstance(value, dict) and ("traceID" in value or "processes" in value)


def _decode_jaeger(trace: Mapping[str, Any], allowance: Allowance) -> list[SpanData]:
    """Decode a trace as Jaeger's page downloads it, and as its `/api/traces` gives it."""
    if not isinstance(listed := trace.get("spans"), list):
        raise Undecodable("Not a whole Jaeger trace: it has no list of `spans`.")
    allowance.spend(RequestLimit.SPANS, len(listed))
    processes = {name: _jaeger_resource(process) for name, process in mapping(trace.get("processes")).items()}
    found = []
    for span in map(mapping, listed):
        tags = _jaeger_tags(span.get("tags"))
        resource = processes.get(str(span.get("processID"))) or _jaeger_resource(span.get("process"))
        found.append((span, tags, resource, (id(resource) if resource else 0, *_jaeger_scope(tags))))
    counts = Counter(source for *_, source in found)
    origins: dict[tuple[int, str, str], Origin] = {}
    spans = []
    for span, tags, resource, source in found:
        if source not in origins:
            origins[source] = allowance.origin(resource, *source[1:], counts[source])
        spans.append(_jaeger_span(span, tags, origins[source], allowance))
        spans[-1].resource = resource
    return spans


def _jaeger_resource(process: Any) -> dict[str, Any]:
    service = mapping(process).get("serviceName")
    return _jaeger_tags(mapping(process).get("tags")) | (
        {} if service in (None, _JAEGER_NO_SERVICE) else {"service.name": service}
    )


def _jaeger_scope(tags: dict[str, Any]) -> tuple[str, str]:
    name, version = (
        str(tags.pop(f"otel.scope.{part}", tags.pop(f"otel.library.{part}", ""))) for part in ("name", "version")
    )
    return name, version


def _jaeger_span(span: Mapping[str, Any], tags: dict[str, Any], origin: Origin, allowance: Allowance) -> SpanData:
    logs, references = mappings(span.get("logs")), mappings(span.get("references"))
    allowance.spend(RequestLimit.EVENTS, len(logs) + len(references))
    trace_id, start_ns = padded_id(span.get("traceID"), 16), parse_int(span.get("startTime")) * _NS_PER_US
    parent_id, links = _jaeger_relations(trace_id, references)

    # Jaeger has turned these fields of the span into tags.
    status, error = tags.pop("otel.status_code", None), boolean(tags.get("error"))
    if error:
        del tags["error"]
    message, kind = tags.pop("otel.status_description", ""), tags.pop("span.kind", None)
    dropped = parse_int(tags.pop("otel.dropped_attributes_count", 0))
    for key in ("w3c.tracestate", "internal.span.format"):
        tags.pop(key, None)
    return SpanData(
        trace_id,
        padded_id(span.get("spanID"), 8),
        parent_id or padded_id(span.get("parentSpanID"), 8),
        str(span.get("operationName") or ""),
        start_ns,
        start_ns + parse_int(span.get("duration")) * _NS_PER_US,
        tags,
        origin,
        bool(error) or status == "ERROR",
        str(message),
        _has_remote_parent(kind),
        list(map(_jaeger_event, logs)),
        links=links,
        dropped_attributes=dropped or _likely_dropped(tags),
    )


def _jaeger_relations(trace_id: bytes, references: list[Mapping[str, Any]]) -> tuple[bytes, list[tuple[bytes, bytes]]]:
    """Return the parent's id and the links. A parent that is linked to as well has only a FOLLOWS_FROM reference."""
    related = [
        (one.get("refType") == "CHILD_OF", (padded_id(one.get("traceID"), 16), padded_id(one.get("spanID"), 8)))
        for one in references
    ]
    parent = max((one for one in related if one[1][0] == trace_id), key=lambda one: one[0], default=None)
    return parent[1][1] if parent else b"", [one[1] for one in related if not (one is parent and one[0])]


def _jaeger_event(log: Mapping[str, Any]) -> Event:
    fields = _jaeger_tags(log.get("fields"))
    return Event(str(fields.pop("event", "")), parse_int(log.get("timestamp")) * _NS_PER_US, fields)


def _jaeger_tags(tags: Any) -> dict[str, Any]:
    return _with_arrays({key: _jaeger_value(tag) for tag in mappings(tags) if isinstance(key := tag.get("key"), str)})


def _jaeger_value(tag: Mapping[str, Any]) -> Any:
    """Restore a tag's type. Large integers come as text, and so does every value from some of Jaeger's stores."""
    kind, value = tag.get("type"), tag.get("value")
    with suppress(TypeError, ValueError, OverflowError):
        if kind == "float64":
            return float(value)  # type: ignore[arg-type]
        if isinstance(value, str) and kind in ("int64", "bool"):
            return int(value) if kind == "int64" else boolean(value)
    return value


def _is_grafana_download(document: Mapping[str, Any]) -> bool:
    """Grafana writes times as numbers, where Tempo itself writes them as text."""
    start = dig(document, "batches", 0, "instrumentationLibrarySpans", 0, "spans", 0, "startTimeUnixNano")
    return isinstance(start, int | float)


def _decode_grafana(document: Mapping[str, Any], max_bytes: int) -> list[SpanData]:
    """Decode a trace that Grafana downloaded. It looks like Tempo's OTLP, but is rebuilt from Grafana's own table."""
    kinds = {
        (padded_id(span.get("traceId"), 16), padded_id(span.get("spanId"), 8)): span.get("kind")
        for batch in mappings(document["batches"])
        for library in mappings(batch.get("instrumentationLibrarySpans"))
        for span in mappings(library.get("spans"))
    }
    for batch in mappings(document["batches"]):
        for pair in mappings(dig(batch, "resource", "attributes")):
            if isinstance(pair, dict) and isinstance(text := dig(pair, "value", "stringValue"), str):
                pair["value"] = _as_array(str(pair.get("key")), text)
    spans = decode_json(document, max_bytes)
    batch_origin = None
    for span in spans:
        # Grafana files all the spans of a service under the scope of the first.
        scope, version = likely_scope(span.name, span.attributes, span.origin.scope)
        if span.origin is not batch_origin:
            batch_origin = span.origin
        elif scope != span.origin.scope:
            span.origin = replace(span.origin, scope=scope, scope_version=version or None)
        kind = kinds.get((span.trace_id, span.span_id))
        span.parent_is_remote |= _has_remote_parent(_GRAFANA_KINDS.get(kind) if isinstance(kind, int) else kind)
        span.attributes = _with_arrays(span.attributes)
        span.dropped_attributes = span.dropped_attributes or _likely_dropped(span.attributes)
        for event in span.events:
            event.name = event.name or str(event.attributes.get("message", ""))  # older versions keep it there
    return spans


def _is_console_span(document: Mapping[str, Any]) -> bool:
    return "span_id" in mapping(document.get("context")) and "start_time" in document and "span_kind" not in document


def _decode_console(span: Mapping[str, Any], allowance: Allowance) -> SpanData:
    """Decode a span as the Python SDK's `ConsoleSpanExporter` prints it, which is `span.to_json()`.

    That names no scope, unless the application's formatter has added one, so the scope is guessed.
    """
    get, status = span.get, mapping(span.get("status"))
    events, links = mappings(get("events")), mappings(get("links"))
    allowance.spend(RequestLimit.EVENTS, len(events) + len(links))
    resource, scope = mapping(get("resource")), mapping(get("instrumentation_scope"))
    name, attributes = str(get("name") or ""), dict(mapping(get("attributes")))
    resource = mapping(resource.get("attributes", resource))  # older SDKs print them without the wrapper
    named = (scope["name"], scope.get("version", "")) if scope.get("name") else likely_scope(name, attributes)
    return SpanData(
        *_console_ids(span),
        padded_id(get("parent_id"), 8),
        name,
        _console_time_ns(get("start_time")),
        _console_time_ns(get("end_time")),
        attributes,
        allowance.origin(resource, named[0], named[1], 1),
        status.get("status_code") == "ERROR",
        str(status.get("description") or ""),
        _has_remote_parent(get("kind")),
        [
            Event(
                str(event.get("name") or ""), _console_time_ns(event.get("timestamp")), mapping(event.get("attributes"))
            )
            for event in events
        ],
        links=list(map(_console_ids, links)),
        dropped_attributes=_likely_dropped(attributes),
        resource=resource,
    )


def _console_ids(span_or_link: Mapping[str, Any]) -> tuple[bytes, bytes]:
    context = mapping(span_or_link.get("context"))
    return padded_id(context.get("trace_id"), 16), padded_id(context.get("span_id"), 8)


def _console_time_ns(text: Any) -> int:
    """Parse a time, or return 0 if it is absent, as is the end of a span that was printed while it ran."""
    return iso_time_ns(text, UTC)


def padded_id(text: Any, size: int) -> bytes:
    """Decode an id of `size` bytes, which may lack its leading zeros or have 0x before it."""
    if isinstance(text, str) and (digits := _HEX.fullmatch(text)) and len(digits[1]) <= 2 * size:
        return bytes.fromhex(digits[1].zfill(2 * size))
    return parse_id(text)


def _with_arrays(attributes: Attributes) -> dict[str, Any]:
    return {key: _as_array(key, value) if isinstance(value, str) else value for key, value in attributes.items()}


def _as_array(key: str, text: str) -> Any:
    """Restore an array that Jaeger or Grafana wrote as JSON text. By OpenTelemetry's naming rules, its key is a plural.

    Nested values stay text, which is how most producers send them anyway.
    """
    if key.endswith("s") and text.startswith("[") and not text.startswith("[{"):
        items = parsed(text)
        if isinstance(items, list) and not any(isinstance(item, list | dict) for item in items):
            return items
    return text


def _likely_dropped(attributes: Attributes) -> int:
    """Guess the count of dropped attributes: a span that is exactly full is taken to have lost one."""
    return int(len(attributes) == _SDK_ATTRIBUTE_LIMIT)


def _has_remote_parent(kind: Any) -> bool:
    """Guess from a span's kind what its flags would say. `kind` is spelt `server`, `SpanKind.SERVER` or the like."""
    return isinstance(kind, str) and kind.lower().endswith(_KINDS_WITH_REMOTE_PARENT)
