"""Decoding an OTLP request in protobuf."""

from collections.abc import Iterator, Sequence
from functools import cache
from operator import attrgetter
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.descriptor import Descriptor, FileDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue

from spanledger.collector.limits import MAX_DEPTH, MAX_REQUEST_BYTES, Allowance, RequestLimit, TooDeep, Undecodable
from spanledger.ledger.facts import Origin
from spanledger.ledger.spans import Attributes, Event, SpanData, log_record

STATUS_ERROR = 2
PARENT_IS_REMOTE = 0x200
_SAFE_TO_PARSE_BYTES = 2**20  # a smaller body takes little memory, so it is counted after parsing, which is quicker

_VARINT, _FIXED_64, _LENGTH_PREFIXED, _FIXED_32 = 0, 1, 2, 5
_SMALLEST_FIELD_BYTES = 2
_COUNTED = {
    "ResourceSpans": RequestLimit.GROUPS,
    "ScopeSpans": RequestLimit.GROUPS,
    "Span": RequestLimit.SPANS,
    "ResourceLogs": RequestLimit.GROUPS,
    "ScopeLogs": RequestLimit.GROUPS,
    "LogRecord": RequestLimit.SPANS,
    "Event": RequestLimit.EVENTS,
    "Link": RequestLimit.EVENTS,
}
_Layout = dict[int, tuple["_Layout", RequestLimit | None]]
"""Maps the tag of each field that holds a message to that message's layout, and to the limit that it counts towards."""


def decode_protobuf(body: bytes, max_bytes: int = MAX_REQUEST_BYTES) -> list[SpanData]:
    allowance, spans = Allowance(max_bytes), []
    request = _parse(body, allowance, ExportTraceServiceRequest)
    for listed, origin, resource in _scopes(request, ("resource_spans", "scope_spans", "spans"), allowance):
        for span in listed:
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
                data.events = [Event(one.name, one.time_unix_nano, _attributes(one.attributes)) for one in span.events]
            if span.links:
                allowance.spend(RequestLimit.EVENTS, len(span.links))
                data.links = [(link.trace_id, link.span_id) for link in span.links]
            data.dropped_attributes, data.resource = span.dropped_attributes_count, resource
            spans.append(data)
    return spans


def decode_protobuf_logs(body: bytes, max_bytes: int = MAX_REQUEST_BYTES) -> list[SpanData]:
    allowance = Allowance(max_bytes)
    request = _parse(body, allowance, ExportLogsServiceRequest)
    return [
        log_record(
            (record.trace_id, record.span_id),
            record.event_name,
            record.time_unix_nano or record.observed_time_unix_nano,
            _attributes(record.attributes),
            record.body.string_value or _value(record.body, 0),
            origin,
            resource,
        )
        for listed, origin, resource in _scopes(request, ("resource_logs", "scope_logs", "log_records"), allowance)
        for record in listed
    ]


def _scopes(request: Any, path: tuple[str, str, str], allowance: Allowance) -> Iterator[tuple[Any, Origin, Attributes]]:
    """Yield the spans or the records of each scope. `path` names the fields that lead to them."""
    resources, scopes, items = map(attrgetter, path)
    allowance.spend(RequestLimit.GROUPS, len(resources(request)))
    for of_resource in resources(request) or _checked_empty(request):
        resource = _attributes(of_resource.resource.attributes)
        allowance.spend(RequestLimit.GROUPS, len(scopes(of_resource)))
        for of_scope in scopes(of_resource) or _checked_empty(of_resource):
            listed, scope = items(of_scope), of_scope.scope
            allowance.spend(RequestLimit.SPANS, len(listed))
            yield listed, allowance.origin(resource, scope.name, scope.version, len(listed)), resource


def _checked_empty(message: Message) -> list[Any]:
    """Return no items for a message that has none. Raises if it has unknown fields, which could hold the spans."""
    if unknown := UnknownFieldSet(message):
        number = unknown[0].field_number
        raise Undecodable(f"Not an OTLP request: it has the unknown field {number} where its spans or logs belong.")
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


def _parse(body: bytes, allowance: Allowance, request_type: type[Message]) -> Message:
    try:
        if len(body) > _SAFE_TO_PARSE_BYTES:
            check_protobuf(body, allowance, request_type)
        return request_type.FromString(body)
    except IndexError:
        raise Undecodable("The body is not a whole OTLP protobuf request.") from None
    except DecodeError:
        pass
    # Go senders pass on text that was cut in the middle of a character, which must not cost the whole batch.
    try:
        lenient = _lenient_type(request_type.DESCRIPTOR).FromString(body)
    except DecodeError as error:
        reason = str(error).rpartition("': ")[2]
        raise Undecodable(f"The body is not a whole OTLP protobuf request, or is nested too deep: {reason}") from None
    _mend_text(lenient, request_type.DESCRIPTOR)
    return request_type.FromString(lenient.SerializeToString())


@cache
def _lenient_type(request: Descriptor) -> type[Message]:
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

    add(request.file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(request.full_name))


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


@cache
def _request_layout(request: Descriptor) -> _Layout:
    return _layout_of(request, {})


def _layout_of(message: Any, known: dict[str, _Layout]) -> _Layout:
    if message.full_name not in known:
        layout = known[message.full_name] = {}
        for field in message.fields:
            if inner := field.message_type:
                layout[field.number << 3 | _LENGTH_PREFIXED] = _layout_of(inner, known), _COUNTED.get(inner.name)
    return known[message.full_name]


def check_protobuf(body: bytes, allowance: Allowance, request_type: type[Message] = ExportTraceServiceRequest) -> None:
    """Count what a request holds before it is parsed, since the parser has no limit of its own.

    Raises TooLarge, or IndexError for a body that is no protobuf. It looks inside spans only while the rest of the body
    is long enough to hold too many fields.
    """
    allowance.check_brackets(body)
    fields_left, counts = allowance.maximum(RequestLimit.FIELDS), dict.fromkeys(RequestLimit, 0)
    at, end, layout, size = 0, len(body), _request_layout(request_type.DESCRIPTOR), len(body)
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
