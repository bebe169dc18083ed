"""otel-config.yaml in the real Collector, between senders, `serve` and the real Jaeger."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
import yaml

from spanledger.ledger import Ledger
from tests.pipeline.checks import (
    assert_equals_bill,
    assert_equals_load,
    deliver,
    metrics_of,
    post_once,
    run_python,
    summary_of,
)
from tests.support import load
from tests.support.programs import (
    PATIENCE_S,
    ROOT,
    Balancer,
    Collector,
    Jaeger,
    Sink,
    eventually,
    local_url,
    reserved_port,
)
from tests.support.provider import Reply, ToolCall, Usage
from tests.support.server import Server, spanledger
from tests.support.tool_loops import QUESTION, RESULTS, SYSTEM

pytestmark = pytest.mark.programs


@pytest.fixture(scope="module")
def jaeger():
    with Jaeger() as running:
        yield running


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory, jaeger):
    """For the tests that are about the Collector, where the kind of database plays no part."""
    database = tmp_path_factory.mktemp("collector") / "ledger.db"
    with Server(database, env={"SPANLEDGER_TRACE_VIEWER": jaeger.url}) as server:
        yield server


@pytest.fixture
def demo(tmp_path, provider):
    """Runs the demo as the run "demo": two files are summarised, one is refused half-way and one is skipped."""
    folder = tmp_path / "project"
    folder.mkdir()
    (folder / "empty.py").touch()
    for n, name in enumerate(("a.py", "b.py", "refused.py")):
        (folder / name).write_text("SECRET_RECIPE = 1\n")
        when, tools = (
            f"this file: {name}",
            (ToolCall("read_file", {"path": name}), ToolCall("list_folder", {"path": "."})),
        )
        provider.add(
            Reply(tool_calls=tools, usage=Usage(300 + n, 40 + n, reasoning_tokens=16), when=when),
            Reply("It sets a value.", usage=Usage(500 + n, 9 + n, 256), when=when, status=400 if n == 2 else 200),
        )

    def run(database, env):
        model = ("--model", "openai:gpt-5-mini", "--base-url", f"{provider.url}/v1")
        result = spanledger("demo", folder, *model, "--run", "demo", "--json", "--db", database, env=env)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return run


def operation(span):
    return span["attributes"].get("gen_ai.operation.name")


def ancestors(span, spans):
    by_id = {one["spanId"]: one for one in spans}
    while span := by_id.get(span.get("parentSpanId")):
        yield span


def test_the_demo_shows_in_jaeger_and_in_the_ledger(demo, provider, jaeger, shared_server, tmp_path):
    with Collector(shared_server.url, jaeger.otlp_url) as collector:
        in_process = demo(tmp_path / "own.db", {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url})
        collector.wait_until_delivered()
        sent = collector.metric("otelcol_exporter_sent_spans")
        eventually(lambda: collector.metric("otelcol_exporter_sent_spans", "otlp_http/traces") == sent)

    rows = shared_server.get("/api/runs/demo/usage", steps=False)["items"]
    with Ledger(tmp_path / "own.db", trace_viewer=jaeger.url) as own:
        assert rows == own.run_usage("demo", steps=False).model_dump(mode="json")["items"]
    for row in rows:
        viewer, _, trace_id = row["trace_url"].partition("/trace/")
        assert (viewer, trace_id) == (jaeger.url, row["trace_id"])
        spans = jaeger.spans(trace_id)
        assert "SECRET_RECIPE" not in json.dumps(spans)

        (root,) = (span for span in spans if not span.get("parentSpanId"))
        assert root["attributes"]["spanledger.task.subject"] == row["subject_path"]
        assert root["attributes"]["spanledger.task.status"] == row["status"]
        steps = [span for span in spans if operation(span) == "chat"]
        assert len(steps) == row["llm_step_count"] + row["failed_llm_step_count"]
        assert all(root in ancestors(step, spans) for step in steps)
        for side in ("input", "output"):
            shown = sum(int(step["attributes"].get(f"gen_ai.usage.{side}_tokens", 0)) for step in steps)
            assert shown == row[f"total_{side}_tokens"]
        parents = [operation(next(ancestors(span, spans))) for span in spans if operation(span) == "execute_tool"]
        assert parents == ["chat"] * row["tool_call_count"]

    summary = summary_of(shared_server, "demo")
    assert summary == in_process
    assert_equals_bill(summary, provider, completed_count=2, failed_count=1, skipped_count=1, tool_call_count=6)


A_FAULTY_AGENT = """
from spanledger.instrumentation import instrument
from tests.support.caching_provider import CachingProvider
from tests.support.workloads import FAULTS, Workload, perform

sound = Workload(conversations=2, files=2)
with CachingProvider() as provider:
    mended = perform(sound, "anthropic", provider)
    instrument(database=None)
    faulty = perform(sound.having(FAULTS["time_opens_system"]), "anthropic", provider)
print(faulty.run_id, faulty.bill_usd - mended.bill_usd)
"""


def test_a_finding_crosses_the_collector_without_text_and_under_a_limit_on_lengths(jaeger, shared_server):
    with Collector(shared_server.url, jaeger.otlp_url) as collector:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT": "64"}
        run_id, real_usd = run_python("-c", A_FAULTY_AGENT, env=env).stdout.split()
        collector.wait_until_delivered()
    (finding,) = shared_server.get("/api/savings", run_id=run_id)["findings"]
    assert (finding["cause"], finding["looks_like"]) == ("system_changed", "time")
    assert finding["saving_usd"] == pytest.approx(float(real_usd), rel=0.15)


A_TOOL_LOOP = """
import sys
from spanledger.instrumentation import instrument, run, task
from tests.support.tool_loops import chat_loop

instrument(database=None, export_content=sys.argv[2] == "True")
with run(f"loop-{sys.argv[2]}"), task():
    list(chat_loop(sys.argv[1], True))
"""


@pytest.mark.parametrize("with_text", [False, True])
def test_a_plain_sdks_tools_show_in_jaeger_and_its_steps_in_the_ledger(with_text, provider, jaeger, shared_server):
    provider.add(Reply(tool_calls=(ToolCall("stock", {}), ToolCall("price", {}))), Reply("Twelve."))
    with Collector(shared_server.url, jaeger.otlp_url) as collector:
        environment = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}
        run_python("-c", A_TOOL_LOOP, provider.url, str(with_text), env=environment)
        collector.wait_until_delivered()
        sent = collector.metric("otelcol_exporter_sent_spans")
        eventually(lambda: collector.metric("otelcol_exporter_sent_spans", "otlp_http/traces") == sent)

    (row,) = shared_server.get(f"/api/runs/loop-{with_text}/usage")["items"]
    texts = [SYSTEM, QUESTION, None, *RESULTS.values(), "Twelve."]
    assert [step["role"] for step in row["steps"]] == ["system", "human", "ai", "tool", "tool", "ai"]
    kept = [step.get("content") or step.get("content_preview") for step in row["steps"]]
    assert kept == [text if with_text else None for text in texts]
    sizes = shared_server.get(f"/api/tasks/{row['task_id']}")["step_chars"]
    assert list(sizes.values()) == [len(text) for text in texts if text]

    spans = jaeger.spans(row["trace_id"])
    tools = [span for span in spans if operation(span) == "execute_tool"]
    assert sorted(span["name"] for span in tools) == ["execute_tool price", "execute_tool stock"]
    for span in tools:
        asker = next(ancestors(span, spans))["attributes"]
        assert ("tool_calls" in str(asker), int(asker["server.port"])) == (True, urlsplit(provider.url).port)
        assert "gen_ai.usage.input_tokens" in asker
    assert ("confidential" in json.dumps(spans)) == with_text


def test_the_processor_and_the_collector_feed_one_database(demo, provider, database, server):
    with Collector(server.url) as collector:
        demo(database, {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.grpc_url, "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"})
        collector.wait_until_delivered()

    assert metrics_of(server)["persisted"] > 0
    (row,) = server.get("/api/runs/demo/usage", subject_path_prefix="a.py")["items"]
    # The demo's system text has the time in it, so it is new in each request.
    assert [step["role"] for step in row["steps"]] == ["system", "human", "ai", "tool", "tool", "system", "ai"]
    assert row["steps"][-1]["content"] == "It sets a value."  # the copy without text has not displaced it
    assert_equals_bill(summary_of(server, "demo"), provider, task_count=4, tool_call_count=6, status="completed")


def test_sampling_the_traces_leaves_the_ledger_whole(shared_server):
    bodies, totals = load.generate(200, seed=1, run_id="sampled")
    with Sink() as backend, Collector(shared_server.url, backend.url, env={"TRACE_SAMPLING_PERCENTAGE": "10"}) as otel:
        deliver(otel, bodies)
        otel.wait_until_delivered()
        eventually(lambda: backend.spans and otel.metric("otelcol_exporter_queue_size", "otlp_http/traces") == 0)
        assert len({span.trace_id for span in backend.spans}) < totals.traces / 4
    assert_equals_load(summary_of(shared_server, "sampled"), totals)


@pytest.mark.parametrize(("seed", "fault"), [(2, "down"), (3, "hanging")])
def test_a_failing_trace_backend_with_a_full_queue_holds_nothing_up(shared_server, seed, fault):
    bodies, totals = load.generate(300, seed=seed, run_id=fault)
    with socket.create_server(("127.0.0.1", 0)) as never_answers:
        backend_url = local_url(never_answers.getsockname()[1]) if fault == "hanging" else None
        with Collector(shared_server.url, backend_url, env={"OTELCOL_TRACE_QUEUE_BYTES": "300000"}) as collector:
            assert deliver(collector, bodies).retries == 0
            eventually(lambda: collector.metric("otelcol_exporter_enqueue_failed_spans", "otlp_http/traces"))
            collector.wait_until_delivered()
    assert_equals_load(summary_of(shared_server, fault), totals)


def test_the_collector_sends_the_ingest_token(tmp_path):
    refused, _ = load.generate(5, seed=1, run_id="refused")
    bodies, totals = load.generate(20, seed=2, run_id="r")
    with Server(
        tmp_path / "ledger.db", env={"SPANLEDGER_TOKEN": "reads", "SPANLEDGER_INGEST_TOKEN": "sends"}
    ) as server:
        with Collector(server.url, env={"SPANLEDGER_INGEST_TOKEN": "outdated"}) as collector:
            deliver(collector, refused)
            eventually(lambda: collector.metric("otelcol_exporter_send_failed_spans"))  # the docs warn of this
        with Collector(server.url, env={"SPANLEDGER_INGEST_TOKEN": "sends"}) as collector:
            deliver(collector, bodies)
            collector.wait_until_delivered()

        server.http.headers["Authorization"] = "Bearer reads"
        assert [run["run_id"] for run in server.get("/api/runs")["items"]] == ["r"]
        assert_equals_load(summary_of(server, "r"), totals)


@pytest.mark.parametrize("end", [Collector.kill, Collector.stop])
@pytest.mark.databases("sqlite")
def test_the_collector_is_ended_while_the_ledger_and_jaeger_are_down(database, end):
    bodies, totals = load.generate(150, run_id="r", batch_size=64)
    with reserved_port() as port, Collector(local_url(port)) as collector:
        for portion in (bodies[0::2], bodies[1::2]):
            assert deliver(collector, portion).retries == 0
            end(collector)
            collector.start()
        with Server(database, port=port) as server:
            collector.wait_until_delivered()
            assert_equals_load(summary_of(server, "r"), totals)


def test_a_full_ledger_queue_makes_senders_retry_and_outlasts_a_kill(tmp_path):
    bodies, totals = load.generate(60, run_id="r", batch_size=100)
    room_for_two = {"OTELCOL_LEDGER_QUEUE_BYTES": str(len(bodies[0]) * 5 // 2)}
    with reserved_port() as port, Collector(local_url(port), env=room_for_two) as collector:
        assert [post_once(collector, body).status_code for body in bodies[:3]] == [200, 200, 503]
        collector.kill()
        collector.start()
        with ThreadPoolExecutor() as pool:
            sender = pool.submit(deliver, collector, bodies[2:])
            with Server(tmp_path / "ledger.db", port=port) as server:
                sender.result(PATIENCE_S)
                collector.wait_until_delivered()
                assert_equals_load(summary_of(server, "r"), totals)


def test_two_servers_share_a_database_behind_the_collector_and_one_is_killed(database):
    bodies, totals = load.generate(40, run_id="r", batch_size=7)  # every trace spans two requests or more
    with (
        Server(database) as doomed,
        Server(database) as survivor,
        Balancer([doomed.url, survivor.url]) as balancer,
        Collector(balancer.url) as collector,
    ):
        deliver(collector, bodies[:-12])
        eventually(lambda: metrics_of(doomed)["persisted"] and metrics_of(survivor)["persisted"])
        doomed.process.kill()
        doomed.process.wait()
        assert deliver(collector, bodies[-12:]).retries == 0
        collector.wait_until_delivered()

        assert balancer.gone == {doomed.url}
        assert_equals_load(summary_of(survivor, "r"), totals)


COMPRESSIONS = {
    "otlp_http": ("none", "gzip", "deflate", "zlib", "zstd", "snappy", "x-snappy-framed", "lz4"),
    "otlp_grpc": ("none", "gzip", "zstd", "snappy"),
}


def test_every_compression_of_both_exporters(shared_server, tmp_path):
    config = yaml.safe_load((ROOT / "otel-config.yaml").read_text())
    addresses = {"otlp_http": shared_server.url, "otlp_grpc": f"http://{shared_server.grpc_address}"}
    config["exporters"] = {
        f"{kind}/{name}": {
            "endpoint": addresses[kind],
            "compression": name,
            "timeout": "60s",
            "tls": {"insecure": True},
        }
        for kind, names in COMPRESSIONS.items()
        for name in names
    }
    config["exporters"]["otlp_http/json"] = {"endpoint": shared_server.url, "compression": "zstd", "encoding": "json"}
    config["service"]["pipelines"] = {"traces": {"receivers": ["otlp"], "exporters": list(config["exporters"])}}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    bodies, totals = load.generate(60, seed=7, run_id="compressed", batch_size=600)
    before = metrics_of(shared_server)["persisted"]

    with Collector(shared_server.url, config=tmp_path / "config.yaml") as collector:
        deliver(collector, bodies)
        for name in config["exporters"]:
            eventually(lambda name=name: collector.metric("otelcol_exporter_sent_spans", name) == totals.spans)
    assert metrics_of(shared_server)["persisted"] - before == totals.spans * len(config["exporters"])
    assert_equals_load(summary_of(shared_server, "compressed"), totals)


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
@pytest.mark.parametrize("passed_on", [False, True])
def test_an_application_with_all_three_signals_gets_no_errors(shared_server, protocol, passed_on):
    run_id = f"signals-{protocol[:4]}-{passed_on}"
    exporters = dict.fromkeys(("LOGS_EXPORTER", "METRICS_EXPORTER") if passed_on else (), "otlp_http/onward")
    with Sink() as onward, Collector(shared_server.url, env={"ONWARD_ENDPOINT": onward.url, **exporters}) as collector:
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": collector.grpc_url if protocol == "grpc" else collector.url,
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_RESOURCE_ATTRIBUTES": f"spanledger.run.id={run_id}",
        }
        assert run_python("-m", "tests.pipeline.three_signals", env=env).stderr == ""
        collector.wait_until_delivered()
        eventually(lambda: onward.paths == ({"/v1/logs", "/v1/metrics"} if passed_on else set()))
    assert summary_of(shared_server, run_id)["total_tokens"] == 110
