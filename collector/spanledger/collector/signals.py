"""The OTLP signals that the receiver takes, and all in which they differ."""

from collections.abc import Callable
from typing import Any, NamedTuple

from google.protobuf.message import Message
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from spanledger.collector.otlp_json import decode_json, decode_json_logs
from spanledger.collector.otlp_protobuf import decode_protobuf, decode_protobuf_logs
from spanledger.ledger.spans import SpanData


class Signal(NamedTuple):
    items: str
    path: str
    grpc_method: str
    from_protobuf: Callable[[bytes, int], list[SpanData]]
    from_json: Callable[[Any, int], list[SpanData]]
    response_type: Callable[..., Message]
    rejected_field: str

    def response(self, rejected: int, reason: str) -> Message:
        partial = {self.rejected_field: rejected, "error_message": reason}
        return self.response_type(partial_success=partial if rejected else None)


TRACES = Signal(
    "spans",
    "/v1/traces",
    "/opentelemetry.proto.collector.trace.v1.TraceService/Export",
    decode_protobuf,
    decode_json,
    ExportTraceServiceResponse,
    "rejected_spans",
)
LOGS = Signal(
    "log records",
    "/v1/logs",
    "/opentelemetry.proto.collector.logs.v1.LogsService/Export",
    decode_protobuf_logs,
    decode_json_logs,
    ExportLogsServiceResponse,
    "rejected_log_records",
)
SIGNALS = (TRACES, LOGS)
