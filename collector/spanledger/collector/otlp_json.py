"""Decoding an OTLP request in JSON.

The specification asks for hex ids and lowerCamelCase keys. Protobuf's own printers write base64 ids, the names of enums
and often snake_case, and old versions call a scope a library. All are read, since an ignored key would lose spans.
"""

import base64
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import msgspec

from spanledger.collector.limits import MAX_DEPTH, MAX_REQUEST_BYTES, MIB, Allowance, RequestLimit, TooDeep, Undecodable
from spanledger.collector.otlp_protobuf import PARENT_IS_REMOTE, STATUS_ERROR
from spanledger.ledger.dialects.values import mapping, mappings
from spanledger.ledger.facts import Origin
from spanledger.ledger.spans import Attributes, Event, SpanData, log_record

_KEYS = frozenset(
    """resourceSpans resource scopeSpans schemaUrl scope version spans traceId spanId parentSpanId traceState flags name
    kind startTimeUnixNano endTimeUnixNano attributes droppedAttributesCount events droppedEventsCount links
    droppedLinksCount status code message timeUnixNano key value values stringValue boolValue intValue doubleValue
    bytesValue arrayValue kvlistValue resourceLogs scopeLogs logRecords observedTimeUnixNano severityNumber severityText
    body eventName""".split()  # noqa: SIM905
)
_SPELLINGS = {key.lower(): key for key in _KEYS} | {
    "batches": "resourceSpans",
    "instrumentationlibraryspans": "scopeSpans",
    "instrumentationlibrarylogs": "scopeLogs",
    "instrumentationlibrary": "scope",
}
_ERROR_CODES = (STATUS_ERROR, str(STATUS_ERROR), "STATUS_CODE_ERROR", "ERROR")

OtlpFields = Mapping[str, Any]
"""An OTLP message as a JSON object, with its keys spelt as in the specification."""


class _SkippedSpan(msgspec.Struct, gc=False):
    """A span that is counted without being built."""


class _Outline(msgspec.Struct, gc=False):
    """The keys that lead to the spans, in each format. The decoder skips all else without building it."""

    result: "_Outline | None" = None
    trace: "_Outline | None" = None
    resourceSpans: "tuple[_Outline, ...]" = ()
    resource_spans: "tuple[_Outline, ...]" = ()
    batches: "tuple[_Outline, ...]" = ()
    data: "tuple[_Outline, ...]" = ()
    scopeSpans: "tuple[_Outline, ...]" = ()
    scope_spans: "tuple[_Outline, ...]" = ()
    instrumentationLibrarySpans: "tuple[_Outline, ...]" = ()
    spans: tuple[_SkippedSpan, ...] = ()
    resourceLogs: "tuple[_Outline, ...]" = ()
    scopeLogs: "tuple[_Outline, ...]" = ()
    logRecords: tuple[_SkippedSpan, ...] = ()

    def span_count(self) -> int:
        count = 0
        for field in filter(None, msgspec.structs.astuple(self)):
            parts = field if isinstance(field, tuple) else (field,)
            count += sum(map(_Outline.span_count, parts)) if isinstance(parts[0], _Outline) else len(parts)
        return count


def parse_json(body: bytes, max_bytes: int = MAX_REQUEST_BYTES) -> Any:
    check_json(body, Allowance(max_bytes))
    try:
        return json.loads(body)
    except (RecursionError, ValueError) as error:
        raise not_json(error) from None


def check_json(body: bytes, allowance: Allowance) -> None:
    """Raise TooLarge if a document holds too much to be parsed, since the parser has no limit of its own.

    A body that is too short to do harm is left to the decoders, which count as they go.
    """
    brackets = allowance.check_brackets(body)
    if len(body) > allowance.maximum(RequestLimit.FIELDS) and brackets + body.count(b",") > allowance.maximum(
        RequestLimit.FIELDS
    ):
        _check_fields(body, allowance)
    if brackets > allowance.maximum(RequestLimit.EVENTS):
        with suppress(msgspec.DecodeError, RecursionError, UnicodeError):
            allowance.check(RequestLimit.SPANS, msgspec.json.decode(body, type=_Outline).span_count())


def not_json(error: Exception) -> Undecodable:
    if isinstance(error, json.JSONDecodeError):
        return Undecodable(f"Not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}.")
    return TooDeep() if isinstance(error, RecursionError) else Undecodable(f"Not valid JSON: {error}")


def decode_json(request: Any, max_bytes: int = MAX_REQUEST_BYTES) -> list[SpanData]:
    allowance = Allowance(max_bytes)
    scopes = _scopes(request, ("resourceSpans", "scopeSpans", "spans"), allowance)
    return [_span(span, origin, resource, allowance) for listed, origin, resource in scopes for span in listed]


def decode_json_logs(request: Any, max_bytes: int = MAX_REQUEST_BYTES) -> list[SpanData]:
    scopes = _scopes(request, ("resourceLogs", "scopeLogs", "logRecords"), Allowance(max_bytes))
    return [_record(record, origin, resource) for listed, origin, resource in scopes for record in listed]


def fields_of(message: Any) -> OtlpFields:
    """Return a message's fields under the names that the specification gives them."""
    fields = mapping(message)
    if fields.keys() <= _KEYS:
        return fields
    respelled: dict[str, Any] = {}
    for key, value in fields.items():
        name = _SPELLINGS.get(key.replace("_", "").lower(), key)
        respelled[name] = respelled.get(name) or value
    return respelled


def parse_id(text: Any) -> bytes:
    """Decode an id from hex or base64. Anything else comes out with a length that no id has."""
    with suppress(TypeError, ValueError):
        return bytes.fromhex(text or "")
    with suppress(TypeError, ValueError):
        if len(text) in (11, 12, 22, 24) and len(decoded := _from_base64(text)) in (8, 16):
            return decoded
    return b"?" + ascii(text).encode()[:64].ljust(16)


def parse_int(value: Any) -> int:
    with suppress(TypeError, ValueError, OverflowError, KeyError):
        if isinstance(value, dict):  # some releases of the JavaScript exporter write the two halves
            return int(value["high"]) << 32 | int(value["low"]) & 0xFFFFFFFF
        return int(value or 0)
    return 0


def _scopes(
    request: Any, path: tuple[str, str, str], allowance: Allowance
) -> Iterator[tuple[Iterator[OtlpFields], Origin, Attributes]]:
    """Yield the spans or the records of each scope. `path` has the keys that lead to them."""
    resources, scopes, items = path
    for of_resource in _groups(request, resources, allowance):
        resource = _attributes(fields_of(of_resource.get("resource")).get("attributes"))
        for of_scope in _groups(of_resource, scopes, allowance):
            if listed := _list(of_scope, items):
                allowance.spend(RequestLimit.SPANS, len(listed))
                scope = fields_of(of_scope.get("scope"))
                origin = allowance.origin(resource, scope.get("name", ""), scope.get("version", ""), len(listed))
                yield map(fields_of, listed), origin, resource


def _list(parent: Any, key: str) -> list[Any]:
    fields = fields_of(parent)
    if not isinstance(parent, dict) or not isinstance(items := fields.get(key) or [], list):
        raise Undecodable(f"Not an OTLP request: expected an object whose `{key}` is a list.")
    if key not in fields:
        for other, value in fields.items():
            if other not in ("resource", "scope") and value and isinstance(value, list | dict):
                raise Undecodable(f"Not an OTLP request: it has `{other[:60]}` where `{key}` belongs.")
    return items


def _groups(parent: Any, key: str, allowance: Allowance) -> list[OtlpFields]:
    items = _list(parent, key)
    allowance.spend(RequestLimit.GROUPS, len(items))
    if not all(isinstance(item, dict) for item in items):
        raise Undecodable(f"Not an OTLP request: `{key}` must hold objects.")
    return list(map(fields_of, items))


def _span(span: OtlpFields, origin: Origin, resource: Attributes, allowance: Allowance) -> SpanData:
    get, status = span.get, fields_of(span.get("status"))
    events, links = mappings(get("events")), mappings(get("links"))
    if events or links:
        allowance.spend(RequestLimit.EVENTS, len(events) + len(links))
    return SpanData(
        parse_id(get("traceId")),
        parse_id(get("spanId")),
        parse_id(get("parentSpanId")),
        str(get("name") or ""),
        parse_int(get("startTimeUnixNano")),
        parse_int(get("endTimeUnixNano")),
        _attributes(get("attributes")),
        origin,
        status.get("code") in _ERROR_CODES,
        str(status.get("message") or ""),
        bool(parse_int(get("flags")) & PARENT_IS_REMOTE),
        [
            Event(
                str(event.get("name") or ""), parse_int(event.get("timeUnixNano")), _attributes(event.get("attributes"))
            )
            for event in map(fields_of, events)
        ],
        links=[(parse_id(link.get("traceId")), parse_id(link.get("spanId"))) for link in map(fields_of, links)],
        dropped_attributes=parse_int(get("droppedAttributesCount")),
        resource=resource,
    )


def _record(record: OtlpFields, origin: Origin, resource: Attributes) -> SpanData:
    get = record.get
    return log_record(
        (parse_id(get("traceId")), parse_id(get("spanId"))),
        str(get("eventName") or ""),
        parse_int(get("timeUnixNano")) or parse_int(get("observedTimeUnixNano")),
        _attributes(get("attributes")),
        _value(get("body"), 0),
        origin,
        resource,
    )


def _from_base64(text: str) -> bytes:
    """Decode either alphabet, with or without padding, as protobuf allows."""
    return base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True)


def _attributes(pairs: Any, depth: int = 0) -> dict[str, Any]:
    if isinstance(pairs, dict):
        return {key: _value(value, depth) for key, value in pairs.items()}
    if pairs and not isinstance(pairs, list):
        raise Undecodable("Not an OTLP request: `attributes` must be a list.")
    attributes = {}
    for pair in pairs or ():
        if not isinstance(pair, dict) or "key" not in pair:
            pair = fields_of(pair)
        if isinstance(key := pair.get("key"), str):
            attributes[key] = _value(pair.get("value"), depth)
    return attributes


def _value(value: Any, depth: int) -> Any:
    """Unwrap an `AnyValue`. A value without its typed wrapper stands for itself."""
    if not isinstance(value, dict):
        return value
    for kind, content in value.items():
        if kind == "stringValue" and content is not None:
            return content
        kind = _SPELLINGS.get(kind.replace("_", "").lower())
        if content is None:
            continue
        if kind in ("stringValue", "boolValue", "intValue", "doubleValue", "bytesValue"):
            return _scalar(kind, content)
        if kind in ("arrayValue", "kvlistValue", "value"):
            if depth >= MAX_DEPTH:
                raise TooDeep
            if kind == "value":  # Go's JSON encoder keeps the name of the `oneof`
                return _value(content, depth + 1)
            items = fields_of(content).get("values")
            if kind == "kvlistValue":
                return _attributes(items, depth + 1)
            return [_value(item, depth + 1) for item in items] if isinstance(items, list) else []
    return value if any(value.values()) else None


def _scalar(kind: str, content: Any) -> Any:
    with suppress(ValueError):
        if kind == "intValue" and isinstance(content, str | dict):
            return int(content) if isinstance(content, str) else parse_int(content)
        if kind == "doubleValue" and isinstance(content, str):
            return float(content)
        if kind == "bytesValue" and isinstance(content, str):
            return _from_base64(content)
    return content


def _check_fields(body: bytes, allowance: Allowance) -> None:
    """Count the fields: one follows each opening bracket and each comma that stands outside any text."""
    bare, in_text, fields = body.replace(b"\\\\", b"").replace(b'\\"', b""), 0, 0
    for start in range(0, len(bare), MIB):
        pieces = bare[start : start + MIB].split(b'"')
        fields += sum(map(b"".join(pieces[in_text::2]).count, b"{[,"))
        in_text = (in_text + len(pieces) - 1) % 2
        allowance.check(RequestLimit.FIELDS, fields)
