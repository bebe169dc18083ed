"""Logs over HTTP and gRPC, and in files."""

import gzip
import json
import logging

import grpc
import pytest
from opentelemetry.exporter.otlp.proto.grpc.log_exporter import OTLPLogExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.log_exporter import OTLPLogExporter as HttpExporter
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import SimpleLogRecordProcessor
from opentelemetry.sdk.resources import Resource

from spanledger.collector.limits import RequestLimit, TooLarge
from spanledger.collector.otlp_json import decode_json_logs
from spanledger.collector.otlp_protobuf import decode_protobuf_logs
from spanledger.collector.signals import LOGS
from tests.pipeline.checks import metrics_of, summary_of
from tests.support import cases
from tests.support.logs import INFERENCE, captured, claude, claude_call, one_by_one, record
from tests.support.otlp import PROTOBUF, as_protobuf
from tests.support.server import Server

TOKENS = {"SPANLEDGER_TOKEN": "read", "SPANLEDGER_INGEST_TOKEN": "send", "SPANLEDGER_FIGURES_TOKEN": "figures"}


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


@pytest.fixture(scope="module")
def guarded(new_database):
    with Server(new_database(migrated=True), "--max-request-mib", "1", env=TOKENS) as server:
        server.http.headers.update(bearer("read"))
        yield server


def over_grpc(server, body, token):
    with grpc.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        return channel.unary_unary(LOGS.grpc_method)(body, timeout=60, metadata=[("authorization", f"Bearer {token}")])


@pytest.mark.parametrize("case", ["agents/claude-code", "agents/codex", "agents/gemini-cli"])
def test_each_transport_gives_the_same_records(case, guarded):
    for request in one_by_one(captured(case, ["logs"]), case[7:]):
        body = as_protobuf(request)
        assert guarded.http.post("/v1/logs", json=request, headers=bearer("send")).json() == {}
        zipped = {**PROTOBUF, **bearer("send"), "Content-Encoding": "gzip"}
        assert guarded.http.post("/v1/logs/", content=gzip.compress(body), headers=zipped).status_code == 200
        assert over_grpc(guarded, body, "send") == b""
    assert cases.is_exact(summary_of(guarded, case[7:]), case)


@pytest.mark.parametrize("transport", ["http", "grpc"])
def test_the_python_sdks_exporters(transport, guarded, caplog):
    headers = {"authorization": "Bearer send"}
    exporter = (
        HttpExporter(f"{guarded.url}/v1/logs", headers=headers)
        if transport == "http"
        else GrpcExporter(guarded.grpc_address, insecure=True, headers=tuple(headers.items()))
    )
    provider = LoggerProvider(Resource({"spanledger.run.id": transport}))
    provider.add_log_record_processor(SimpleLogRecordProcessor(exporter))
    usage = {"gen_ai.request.model": "gpt-5", "gen_ai.usage.input_tokens": 70, "gen_ai.usage.output_tokens": 7}
    provider.get_logger("app").emit(event_name=INFERENCE, attributes=usage)
    provider.get_logger("app").emit(body="An ordinary line")
    provider.shutdown()
    assert [one for one in caplog.records if one.levelno >= logging.ERROR] == []
    assert (summary_of(guarded, transport)["total_tokens"], summary_of(guarded, transport)["task_count"]) == (77, 1)


@pytest.mark.parametrize("token", ["wrong", "figures"])
def test_logs_need_a_token_that_may_send(token, guarded):
    assert guarded.http.post("/v1/logs", json=claude_call(10), headers=bearer(token)).status_code == 401
    with pytest.raises(grpc.RpcError) as refusal:
        over_grpc(guarded, as_protobuf(claude_call(10)), token)
    assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_logs_have_the_limits_of_spans(guarded):
    assert guarded.http.post("/v1/logs", json=record(1, body="x" * 2**20)).status_code == 413
    assert guarded.http.post("/v1/logs", content=b"\xff\xff", headers=PROTOBUF).status_code == 400
    assert guarded.http.post("/v1/logs", json={"resourceSpans": [{}]}).status_code == 400
    many = {"resourceLogs": [{"scopeLogs": [{"logRecords": [{}] * (RequestLimit.SPANS.value[0] + 1)}]}]}
    for decode, request in ((decode_json_logs, many), (decode_protobuf_logs, as_protobuf(many))):
        with pytest.raises(TooLarge, match="100,000 spans or log records"):
            decode(request)


@pytest.mark.programs
def test_the_counters_count_the_records_that_are_kept_and_a_kill_loses_none(database):
    with Server(database) as server:
        for request in (claude_call(10), claude("plugin_loaded", 11), record(12, body="GET /cart")):
            server.http.post("/v1/logs", json=request).raise_for_status()
        assert [metrics_of(server)[name] for name in ("attempted", "persisted")] == [1, 1]
        server.process.kill()
    with Server(database) as server:
        assert summary_of(server, "r")["total_tokens"] == 1100


@pytest.mark.parametrize(
    ("flags", "is_kept"), [((), False), (("--log-content",), True), (("--log-content", "--no-content"), False)]
)
def test_import_keeps_text_only_on_request(flags, is_kept, cli, ledger):
    imported = cli("import", cases.FOLDER / "agents/gemini-cli/logs.jsonl", *flags)
    assert imported.words == "Read 28 log records, and kept 12 about calls."
    assert ("sum them up" in json.dumps(list(ledger.export("tasks", steps=True)))) is is_kept


def test_a_broken_line_of_logs_leaves_a_gap(cli, ledger, tmp_path):
    whole, broken = json.dumps(claude_call(10)), json.dumps(claude_call(20))[:200]
    (tmp_path / "logs.jsonl").write_text(f"{broken}\n{whole}\n")
    imported = cli("import", tmp_path / "logs.jsonl")
    assert (imported.status, "line 1" in imported.err) == (2, True)
    assert (ledger.run_summary("r").llm_step_count, ledger.run_summary("r").gaps.dropped_spans) == (1, 1)
