"""Decoding an OTLP request in JSON, whose ids are hex and whose 64-bit integers are strings or numbers."""

import json
from contextlib import suppress
from typing import Any

from spanledger.collector.errors import MAX_DEPTH, TooDeep, Undecodable
from spanledger.collector.otlp_protobuf import PARENT_IS_REMOTE, STATUS_ERROR
from spanledger.ledger.dialects.values import mapping, mappings
from spanledger.ledger.facts import Origin
from spanledger.ledger.spans import Event, SpanData, origin_of


def parse_json(text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise TooDeep from None
    except json.JSONDecodeError as error:
        raise Undecodable(f"Not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}.") from error
    except ValueError as error:
        raise Undecodable(f"Not valid JSON: {error}") from None


def decode_json(request: Any, filed_run_id: str | None = None) -> list[SpanData]:
    spans = []
    for resource_spans in _objects(request, "resourceSpans"):
        for name in resource_spans.keys() & {"scope_spans", "instrumentationLibrarySpans"}:
            if "scopeSpans" not in resource_spans:  # to ignore it as an unknown field would lose its spans silently
                raise Undecodable(f"Not an OTLP request: `{name}` must be `scopeSpans`.")
        resource = _attributes(mapping(resource_spans.get("resource")).get("attributes"))
        for scope_spans in _objects(resource_spans, "scopeSpans"):
            scope = mapping(scope_spans.get("scope"))
            origin = origin_of(resource, scope.get("name", ""), scope.get("version", ""), filed_run_id)
            spans += [_span(mapping(span), origin) for span in _list(scope_spans, "spans")]
    return spans


def _list(parent: Any, key: str) -> list[Any]:
    if not isinstance(parent, dict) or not isinstance(items := parent.get(key) or [], list):
        raise Undecodable(f"Not an OTLP request: expected an object whose `{key}` is a list.")
    return items


def _objects(parent: Any, key: str) -> list[dict[str, Any]]:
    items = _list(parent, key)
    if not all(isinstance(item, dict) for item in items):
        raise Undecodable(f"Not an OTLP request: `{key}` must hold objects.")
    return items


def _span(span: Any, origin: Origin) -> SpanData:
    get, status = span.get, mapping(span.get("status"))
    return SpanData(
        _id(get("traceId")),
        _id(get("spanId")),
        _id(get("parentSpanId")),
        str(get("name") or ""),
        _integer(get("startTimeUnixNano")),
        _integer(get("endTimeUnixNano")),
        _attributes(get("attributes")),
        origin,
        status.get("code") in (STATUS_ERROR, "STATUS_CODE_ERROR"),
        str(status.get("message") or ""),
        bool(_integer(get("flags")) & PARENT_IS_REMOTE),
        [
            Event(str(event.get("name")), _integer(event.get("timeUnixNano")), _attributes(event.get("attributes")))
            for event in mappings(get("events"))
        ],
    )


def _id(text: Any) -> bytes:
    """What is not hex comes out with a length that no id has."""
    try:
        return bytes.fromhex(text or "")
    except (TypeError, ValueError):
        return b"?" + ascii(text).encode()[:64].ljust(16)


def _integer(value: Any) -> int:
    try:
        return int(value or 0)
    except (TypeError, ValueError, OverflowError):
        return 0


def _attributes(pairs: Any, depth: int = 0) -> dict[str, Any]:
    return {
        key: _value(pair.get("value"), depth) for pair in mappings(pairs) if isinstance(key := pair.get("key"), str)
    }


def _value(value: Any, depth: int) -> Any:
    for kind, content in mapping(value).items():
        if kind in ("arrayValue", "kvlistValue"):
            if depth >= MAX_DEPTH:
                raise TooDeep
            items = mapping(content).get("values")
            return (
                _attributes(items, depth + 1)
                if kind == "kvlistValue"
                else [_value(item, depth + 1) for item in mappings(items)]
            )
        if kind in ("intValue", "doubleValue") and isinstance(content, str):
            with suppress(ValueError):
                return int(content) if kind == "intValue" else float(content)
        if kind in ("stringValue", "intValue", "doubleValue", "boolValue"):
            return content
    return None
