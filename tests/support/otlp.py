"""Hand-made requests in protobuf, and a bare gRPC client for them."""

import base64
import copy

import grpc
from google.protobuf.json_format import ParseDict
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)

PROTOBUF = {"Content-Type": "application/x-protobuf"}


def as_protobuf(request):
    return as_message(request).SerializeToString()


def as_message(request):
    """OTLP/JSON has ids in hex, where protobuf's own JSON has base64."""
    request = copy.deepcopy(request)
    is_logs = "resourceLogs" in request
    path = ("resourceLogs", "scopeLogs", "logRecords") if is_logs else ("resourceSpans", "scopeSpans", "spans")
    for resource in request[path[0]]:
        for scope in resource[path[1]]:
            for item in scope[path[2]]:
                for holder in (item, *item.get("links", ())):
                    for key in holder.keys() & {"traceId", "spanId", "parentSpanId"}:
                        holder[key] = base64.b64encode(bytes.fromhex(holder[key])).decode()
    message = ExportLogsServiceRequest() if is_logs else ExportTraceServiceRequest()
    return ParseDict(request, message, max_recursion_depth=500)


def grpc_export(server, body, token=None, **options):
    with grpc.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        export = channel.unary_unary("/opentelemetry.proto.collector.trace.v1.TraceService/Export")
        metadata = [("authorization", f"Bearer {token}")] if token else []
        return ExportTraceServiceResponse.FromString(export(body, timeout=60, metadata=metadata, **options))
