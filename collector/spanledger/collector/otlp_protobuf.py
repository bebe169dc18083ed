"""Decoding an OTLP request in protobuf."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.descriptor import FileDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue

from spanledger.collector.limits import MAX_DEPTH, MAX_REQUEST_BYTES, Allowance, RequestLimit, TooDeep, Undecodable
from spanledger.ledger.spans import Event, SpanData

STATUS_ERROR = 2
PARENT_IS_REMOTE = 0x200
_SAFE_TO_PARSE_BYTES = 2**20  # a smaller body takes little memory, so it is counted after parsing, which is quicker

_VARINT, _FIXED_64, _LENGTH_PREFIXED, _FIXED_32 = 0, 1, 2, 5
_SMALLEST_FIELD_BYTES = 2
_COUNTED = {
    "ResourceSpans": RequestLimit.GROUPS,
    "ScopeSpans": RequestLimit.GROUPS,
    "Span": RequestLimit.SPANS,
    "Event": RequestLimit.EVENTS,
    "Link": RequestLimit.EVENTS,
}
_Layout = dict[int, tuple["_Layout", RequestLimit | None]]
"""Maps the tag of each field that holds a message to that message's layout, and to the limit that it counts towards."""


def decode_protobuf(body: bytes, max_bytes: int = MAX_REQUEST_BYTES) -> list[SpanData]:
    allowance, spans = Allowance(max_bytes), []
    request = _parse(body, allowance)
    allowance.spend(RequestLimit.GROUPS, len(request.resource_spans))
    for resource_spans in request.resource_spans or _checked_empty(request):
        resource = _attributes(resource_spans.resource.attributes)
        allowance.spend(RequestLimit.GROUPS, len(resource_spans.scope_spans))
        for scope_spans in resource_spans.scope_spans or _checked_empty(resource_spans):
            allowance.spend(RequestLimit.SPANS, len(scope_spans.spans))
            scope = scope_spans.scope
            origin = allowance.origin(resource, scope.name, scope.version, len(scope_spans.spans))
            for span in scope_spans.spans:
                data = SpanData(
                    span.trace_id,
                    span.span_id,
                    span.parent_span_id,
                    span.name,
                    span.start_time_unix_nano,
                    span.end_time_unix_nano,
                    _attributes(span.attributes),
                    origin,
                )
                if span.HasField("status") and span.status.code == STATUS_ERROR:
                    data.failed, data.status_message = True, span.status.message
                if span.flags & PARENT_IS_REMOTE:
                    data.parent_is_remote = True
                if span.events:
                    allowance.spend(RequestLimit.EVENTS, len(span.events))
                    data.events = [
                        Event(one.name, one.time_unix_nano, _attributes(one.attributes)) for one in span.events
                    ]
                if span.links:
                    allowance.spend(RequestLimit.EVENTS, len(span.links))
                    data.links = [(link.trace_id, link.span_id) for link in span.links]
                data.dropped_attributes = span.dropped_attributes_count
                spans.append(data)
    return spans


def _checked_empty(message: Message) -> list[Any]:
    """Return no items for a message that has none. Raises if it has unknown fields, which could hold the spans."""
    if unknown := UnknownFieldSet(message):
        number = unknown[0].field_number
        raise Undecodable(f"Not an OTLP trace request: it has the unknown field {number} where its spans belong.")
    return []


def _attributes(pairs: Sequence[KeyValue], depth: int = 0) -> dict[str, Any]:
    attributes = {}
    for pair in pairs[:]:  # a list is quicker to go through than protobuf's own container
        # Most values are strings or integers, and asking for those is quicker than asking which kind it is.
        value = pair.value
        attributes[pair.key] = value.string_value or value.int_value or _value(value, depth)
    return attributes


def _value(value: AnyValue, depth: int) -> Any:
    kind = value.WhichOneof("value")
    if kind not in ("array_value", "kvlist_value"):
        return getattr(value, kind) if kind else None
    if depth >= MAX_DEPTH:
        raise TooDeep
    if kind == "array_value":
        return [_value(item, depth + 1) for item in value.array_value.values]
    return _attributes(value.kvlist_value.values, depth + 1)


def _parse(body: bytes, allowance: Allowance) -> ExportTraceServiceRequest:
    try:
        if len(body) > _SAFE_TO_PARSE_BYTES:
            check_protobuf(body, allowance)
        return ExportTraceServiceRequest.FromString(body)
    except IndexError:
        raise Undecodable("The body is not a whole OTLP protobuf request.") from None
    except DecodeError:
        pass
    # Go senders pass on text that was cut in the middle of a character, which must not cost the whole batch.
    try:
        lenient = _lenient_request_type().FromString(body)
    except DecodeError as error:
        reason = str(error).rpartition("': ")[2]
        raise Undecodable(f"The body is not a whole OTLP protobuf request, or is nested too deep: {reason}") from None
    _mend_text(lenient, ExportTraceServiceRequest.DESCRIPTOR)
    return ExportTraceServiceRequest.FromString(lenient.SerializeToString())


@cache
def _lenient_request_type() -> type[Message]:
    """The request's type with bytes in place of strings, which can be parsed although a text is not valid UTF-8."""
    pool = descriptor_pool.DescriptorPool()

    def add(file: FileDescriptor) -> None:
        for dependency in file.dependencies:
            add(dependency)
        copy = descriptor_pb2.FileDescriptorProto.FromString(file.serialized_pb)
        for message in copy.message_type:
            for field in (*message.field, *(field for nested in message.nested_type for field in nested.field)):
                if field.type == field.TYPE_STRING:
                    field.type = field.TYPE_BYTES
        pool.Add(copy)

    add(ExportTraceServiceRequest.DESCRIPTOR.file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(ExportTraceServiceRequest.DESCRIPTOR.full_name))


def _mend_text(message: Any, strict: Any) -> None:
    for field, value in message.ListFields():
        declared = strict.fields_by_name[field.name]
        if declared.message_type:
            for child in [value] if isinstance(value, Message) else value:
                _mend_text(child, declared.message_type)
        elif declared.type == declared.TYPE_STRING and not isinstance(value, bytes):
            message.ClearField(field.name)  # entity references, which the ledger does not read
        elif declared.type == declared.TYPE_STRING:
            setattr(message, field.name, value.decode(errors="replace").encode())


def _layout_of(message: Any, known: dict[str, _Layout]) -> _Layout:
    if message.full_name not in known:
        layout = known[message.full_name] = {}
        for field in message.fields:
            if inner := field.message_type:
                layout[field.number << 3 | _LENGTH_PREFIXED] = _layout_of(inner, known), _COUNTED.get(inner.name)
    return known[message.full_name]


_REQUEST_LAYOUT = _layout_of(ExportTraceServiceRequest.DESCRIPTOR, {})


def check_protobuf(body: bytes, allowance: Allowance) -> None:
    """Count what a request holds before it is parsed, since the parser has no limit of its own.

    Raises TooLarge, or IndexError for a body that is no protobuf. It looks inside spans only while the rest of the body
    is long enough to hold too many fields.
    """
    allowance.check_brackets(body)
    fields_left, counts = allowance.maximum(RequestLimit.FIELDS), dict.fromkeys(RequestLimit, 0)
    at, end, layout, size = 0, len(body), _REQUEST_LAYOUT, len(body)
    outer: list[tuple[int, _Layout]] = []
    while at < size:
        while at >= end:
            end, layout = outer.pop()
        if (fields_left := fields_left - 1) < 0:
            allowance.check(RequestLimit.FIELDS, allowance.maximum(RequestLimit.FIELDS) + 1)
        tag, at = body[at], at + 1
        if tag > 127:
            tag, at = _varint(body, at - 1)
        wire_type = tag & 7
        if wire_type in (_LENGTH_PREFIXED, _VARINT):
            number, at = body[at], at + 1
            if number > 127:
                number, at = _varint(body, at - 1)
            if wire_type == _VARINT:
                continue
            if (inner := layout.get(tag)) is None:
                at += number
                continue
            if limit := inner[1]:
                counts[limit] += 1
                allowance.check(limit, counts[limit])
            if number and (limit is RequestLimit.GROUPS or size - at > fields_left * _SMALLEST_FIELD_BYTES):
                outer.append((end, layout))
                end, layout = at + number, inner[0]
            else:
                at += number
        elif wire_type in (_FIXED_64, _FIXED_32):
            at += 8 if wire_type == _FIXED_64 else 4
        else:
            raise IndexError(f"wire type {wire_type}")


def _varint(body: bytes, at: int) -> tuple[int, int]:
    number = 0
    for shift in range(0, 70, 7):
        byte, at = body[at], at + 1
        number |= (byte & 127) << shift
        if byte < 128:
            return number, at
    raise IndexError("a number without end")
