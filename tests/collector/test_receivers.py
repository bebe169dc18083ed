"""OTLP over HTTP and gRPC, against a real server."""

import gzip
import json
import socket
import uuid
import zlib
from contextlib import contextmanager

import grpc
import pytest
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from spanledger.collector.otlp_json import decode_json
from spanledger.collector.receiver import Receiver
from spanledger.ledger.errors import StoreBusy
from tests.support import formats
from tests.support.offenders import COMPRESSORS, BareGrpc
from tests.support.otlp import PROTOBUF, as_protobuf, grpc_export
from tests.support.server import Server, spanledger
from tests.support.spans import chat, request

JSON = {"Content-Type": "application/json"}


@pytest.fixture
def run_id():
    return uuid.uuid4().hex


def summary(server, run_id):
    return server.get(f"/api/runs/{run_id}/usage/summary")


def post(server, body, headers):
    return server.http.post("/v1/traces", content=body, headers=headers)


def nested(depth):
    return [nested(depth - 1)] if depth else "x"


EXPORTERS = {
    "http": lambda server: HttpExporter(f"{server.url}/v1/traces"),
    "http with a final slash": lambda server: HttpExporter(f"{server.url}/v1/traces/"),
    "http gzip": lambda server: HttpExporter(f"{server.url}/v1/traces", compression=Compression.Gzip),
    "http deflate": lambda server: HttpExporter(f"{server.url}/v1/traces", compression=Compression.Deflate),
    "grpc": lambda server: GrpcExporter(server.grpc_address, insecure=True),
    "grpc gzip": lambda server: GrpcExporter(server.grpc_address, insecure=True, compression=grpc.Compression.Gzip),
}


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_the_real_exporters(shared_server, run_id, exporter):
    provider = TracerProvider(resource=Resource({"spanledger.run.id": run_id}))
    provider.add_span_processor(BatchSpanProcessor(EXPORTERS[exporter](shared_server)))
    for n in range(1, 21):
        provider.get_tracer("app").start_span("chat", attributes=chat(tokens=(1000 * n, n)).attributes).end()
    provider.shutdown()
    found = summary(shared_server, run_id)
    assert (found["total_input_tokens"], found["total_output_tokens"], found["complete"]) == (210_000, 210, True)
    assert found["estimated_cost_usd"] == pytest.approx((210_000 * 0.25 + 210 * 2) / 1e6)


@pytest.mark.parametrize(
    ("encoding", "pack"), [("identity", bytes), ("gzip", gzip.compress), ("deflate", zlib.compress)]
)
def test_json_with_upper_case_ids_numeric_times_and_unknown_fields(shared_server, run_id, encoding, pack):
    body = request(chat(trace_id="FF" + uuid.uuid4().hex[2:].upper(), span_id="F" * 16), run=run_id)
    span = body["resourceSpans"][0]["scopeSpans"][0]["spans"][0]
    span.update(startTimeUnixNano=int(span["startTimeUnixNano"]), fromTheFuture={"a": 1})
    headers = {"Content-Type": "application/json; charset=utf-8", "Content-Encoding": encoding}
    response = post(shared_server, pack(json.dumps(body).encode()), headers)
    assert (response.status_code, response.headers["content-type"], response.json()) == (200, "application/json", {})
    (row,) = shared_server.get(f"/api/runs/{run_id}/usage")["items"]
    assert (row["total_tokens"], row["trace_id"]) == (110, span["traceId"].lower())


@pytest.mark.parametrize("encoding", COMPRESSORS)
def test_each_compression_whole_and_cut_short(shared_server, run_id, encoding):
    over_http, over_grpc = (COMPRESSORS[encoding](as_protobuf(request(chat(), run=run_id))) for _ in range(2))
    headers = {**PROTOBUF, "Content-Encoding": encoding}
    assert [post(shared_server, body, headers).status_code for body in (over_http[:20], over_http)] == [400, 200]
    with BareGrpc(shared_server) as client:
        assert [client.export(body, encoding=encoding)[0] for body in (over_grpc[:20], over_grpc)] == [3, 0]
    assert summary(shared_server, run_id)["total_tokens"] == 220


def test_json_as_protobufs_own_printer_writes_it(shared_server, run_id):
    for snake_case in (False, True):
        body = formats.protobuf_json(request(chat(), run=run_id), preserving_proto_field_name=snake_case)
        assert post(shared_server, body, JSON).json() == {}
    mixed = json.dumps(request(chat(), run=run_id)).replace("intValue", "int_value").replace("spanId", "span_id")
    assert post(shared_server, mixed, JSON).json() == {}
    assert summary(shared_server, run_id)["total_tokens"] == 330


def test_grpc_refuses_what_it_would_have_to_drop(shared_server):
    with BareGrpc(shared_server) as client:
        assert client.export(WHOLE, encoding="br")[0] == 12
        assert client.export(WHOLE, method="/opentelemetry.proto.collector.metrics.v1.MetricsService/Export")[0] == 12
        assert client.export(WHOLE + bytes(5), declared=len(WHOLE))[0] == 3
        assert client.export(None)[0] == 3
        assert client.status(client.begin(b"x", declared=2**30))[0] == 8
    assert shared_server.http.get("/api/runs/refused/usage").status_code == 404


def test_an_empty_request_is_a_success(shared_server):
    assert [post(shared_server, b"", kind).status_code for kind in (PROTOBUF, JSON)] == [200, 200]
    assert not grpc_export(shared_server, b"").HasField("partial_success")


def test_an_unusable_span_costs_only_itself_and_leaves_one_gap(shared_server, run_id):
    body = request(chat(), chat(span_id="0" * 16), run=run_id)
    assert shared_server.send(body)["partialSuccess"]["rejectedSpans"] == "1"
    over_http = ExportTraceServiceResponse.FromString(post(shared_server, as_protobuf(body), PROTOBUF).content)
    for response in (over_http, grpc_export(shared_server, as_protobuf(body))):
        assert response.partial_success.rejected_spans == 1
        assert "span id" in response.partial_success.error_message
    found = summary(shared_server, run_id)
    assert (found["total_tokens"], found["complete"], found["gaps"]["dropped_spans"]) == (110, False, 1)


def test_text_that_is_not_utf8_loses_no_usage(shared_server, run_id):
    body = as_protobuf(request(chat(more={"gen_ai.agent.name": "cut-XY"}), run=run_id))
    assert post(shared_server, body.replace(b"cut-XY", b"cut-\xe2\x82"), PROTOBUF).status_code == 200
    groups = shared_server.get("/api/usage", group_by="agent", run_id=run_id)["items"]
    assert [(group["keys"]["agent"], group["total_tokens"]) for group in groups] == [("cut-\ufffd", 110)]


def test_nul_and_lone_surrogates_lose_no_usage(shared_server, run_id):
    body = request(chat(model="a\0b\ud800", more={"gen_ai.conversation.id": "s\0\udfff"}), run=run_id)
    assert post(shared_server, json.dumps(body), JSON).json() == {}
    assert [(one["model_name"], one["total_tokens"]) for one in summary(shared_server, run_id)["models"]] == [
        ("a\ufffdb\ufffd", 110)
    ]


WHOLE = as_protobuf(request(chat(), run="refused"))


@pytest.mark.parametrize(
    ("body", "headers", "status", "reason"),
    [
        (WHOLE[:-9], PROTOBUF, 400, "not a whole OTLP protobuf"),
        (gzip.compress(WHOLE)[:-9], {**PROTOBUF, "Content-Encoding": "gzip"}, 400, "truncated"),
        (zlib.compress(WHOLE)[:-9], {**PROTOBUF, "Content-Encoding": "deflate"}, 400, "truncated"),
        (WHOLE, {**PROTOBUF, "Content-Encoding": "gzip"}, 400, "damaged"),
        (WHOLE, {**PROTOBUF, "Content-Encoding": "br"}, 415, "gzip, deflate, zlib, zstd, snappy"),
        (WHOLE, {"Content-Type": "text/plain"}, 415, "Content-Type"),
        (b'{"resourceSpans": [', JSON, 400, "Not valid JSON"),
        (b"\xff\xfe\xfd", JSON, 400, "Not valid JSON"),
        (b'{"resourceSpans": 3}', JSON, 400, "resourceSpans"),
        (formats.jaeger(request(chat(), run="refused")), JSON, 400, "`data` where `resourceSpans` belongs"),
        (b'{"resourceSpans": [{"spans": [{}]}]}', JSON, 400, "`spans` where `scopeSpans` belongs"),
        (b'{"resourceSpans": [{"scopeSpans": [{"span": {"a": 1}}]}]}', JSON, 400, "`span` where `spans` belongs"),
        (b"\x12" + WHOLE[1:], PROTOBUF, 400, "unknown field 2"),
        (zlib.compress(WHOLE) * 2, {**PROTOBUF, "Content-Encoding": "zlib"}, 400, "after its end"),
        (b"[" * 100_000, JSON, 400, "nested"),
        (json.dumps(request(chat(more={"x": nested(25)}), run="refused")), JSON, 400, "24 levels"),
        (as_protobuf(request(chat(more={"x": nested(25)}), run="refused")), PROTOBUF, 400, "24 levels"),
        (gzip.compress(bytes(2**26 + 1), 1), {**PROTOBUF, "Content-Encoding": "gzip"}, 413, "64 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_refusals_give_a_reason_in_the_requests_own_format(shared_server, body, headers, status, reason):
    response = post(shared_server, body, headers)
    is_protobuf = headers["Content-Type"] == PROTOBUF["Content-Type"]
    assert response.status_code == status
    assert reason in (Status.FromString(response.content).message if is_protobuf else response.json()["message"])
    assert shared_server.http.get("/api/runs/refused/usage").status_code == 404


def test_the_deepest_value_allowed(shared_server, run_id):
    body = as_protobuf(request(chat(more={"x": nested(24)}), run=run_id))
    assert post(shared_server, body, PROTOBUF).status_code == 200
    assert summary(shared_server, run_id)["total_tokens"] == 110


def test_truncated_protobuf_over_grpc(shared_server):
    with pytest.raises(grpc.RpcError) as refusal:
        grpc_export(shared_server, WHOLE[:-9])
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_the_size_limit_is_a_setting(database):
    large, small = (as_protobuf(request(chat(more={"x": "x" * size}))) for size in (2**20, 2**19))
    with Server(database, env={"SPANLEDGER_MAX_REQUEST_MIB": "1"}) as server:
        assert [post(server, body, PROTOBUF).status_code for body in (large, iter([large]), small)] == [413, 413, 200]
        with pytest.raises(grpc.RpcError) as refusal:
            grpc_export(server, large, compression=grpc.Compression.Gzip)
        assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert summary(server, "r")["total_tokens"] == 110


@contextmanager
def refusing_writes(store):
    with store.database.writing() as connection:
        connection.exec_driver_sql("ALTER TABLE spanledger_fact_chunks RENAME TO away")
    yield
    with store.database.writing() as connection:
        connection.exec_driver_sql("ALTER TABLE away RENAME TO spanledger_fact_chunks")


def test_an_outage_gets_a_retryable_answer(server, store):
    body = as_protobuf(request(chat()))
    with refusing_writes(store):
        response = post(server, body, PROTOBUF)
        assert (response.status_code, response.headers["retry-after"]) == (503, "1")
        with pytest.raises(grpc.RpcError) as refusal:
            grpc_export(server, body)
        assert refusal.value.code() == grpc.StatusCode.UNAVAILABLE
        details = Status.FromString(dict(refusal.value.trailing_metadata())["grpc-status-details-bin"]).details
        assert RetryInfo.FromString(details[0].value).retry_delay.seconds == 1
    grpc_export(server, body)
    assert summary(server, "r")["total_tokens"] == 110


def test_a_backlog_pushes_back_until_it_is_settled(store, ledger):
    receiver, late = Receiver(store, max_backlog=2), decode_json(request(chat()))
    receiver.export(lambda: decode_json(request(chat(), chat(), chat())))
    with pytest.raises(StoreBusy, match="backlog"):
        receiver.export(lambda: late)
    store.catch_up()
    receiver.export(lambda: late)
    assert ledger.run_summary("r").total_tokens == 440


@pytest.mark.parametrize(("taken", "free"), [("--port", "--grpc-port"), ("--grpc-port", "--port")])
@pytest.mark.programs
def test_a_port_in_use(tmp_path, taken, free):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as other:
        result = spanledger("serve", "--db", tmp_path / "x.db", taken, other.getsockname()[1], free, 0)
    (message,) = result.stderr.splitlines()
    assert (result.returncode, "in use" in message, taken in message) == (2, True, True)
