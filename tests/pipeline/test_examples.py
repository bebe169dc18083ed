"""The four ways to add the ledger to an existing set-up, each run as its file in examples/ says."""

import sys
from pathlib import Path

import pytest

from spanledger.ledger import Ledger
from tests.pipeline.checks import assert_equals_bill, run_python, summary_of
from tests.support.programs import Collector, Sink, eventually
from tests.support.provider import MockProvider, Reply, ToolCall, Usage
from tests.support.server import Server

AUTO_INSTRUMENT = [Path(sys.executable).with_name("opentelemetry-instrument")]
AUTO_SETTINGS = {
    "OTEL_METRICS_EXPORTER": "none",
    "OTEL_LOGS_EXPORTER": "none",
    "OTEL_PYTHON_DISABLED_INSTRUMENTATIONS": "openai,openai_agents",  # which only other tests install
}

ANSWER = "Yes, a dozen boxes."
CONVERSATION = [
    ("system", "You keep a corner shop."),
    ("human", "Is there any oolong left?"),
    ("ai", None),
    ("tool", "12 boxes of oolong"),
    ("ai", ANSWER),
]


@pytest.fixture
def provider():
    script = [
        Reply(tool_calls=(ToolCall("stock", {"item": "oolong"}),), usage=Usage(310, 45, reasoning_tokens=32)),
        Reply(ANSWER, usage=Usage(402, 11, cached_input_tokens=256)),
    ]
    with MockProvider(script) as running:
        yield running


@pytest.fixture
def example(provider):
    def run(name, env, launcher=()):
        model = {"OPENAI_BASE_URL": f"{provider.url}/v1", "OPENAI_API_KEY": "none"}
        result = run_python(f"examples/{name}", env=model | env, launcher=launcher)
        assert (result.stdout, result.stderr) == (f"{ANSWER}\n", "")

    return run


@pytest.fixture
def backend():
    with Sink() as sink:
        yield sink


@pytest.fixture
def ledger_file(tmp_path):
    return str(tmp_path / "ledger.db")


def conversation(row):
    return [(step["role"], step["content_preview" if step["role"] == "tool" else "content"]) for step in row["steps"]]


def progress(server):
    return [
        (run["llm_step_count"], run["tool_call_count"], run["complete"]) for run in server.get("/api/runs")["items"]
    ]


def attribute(span, name):
    return next((one.value.string_value for one in span.attributes if one.key == name), None)


def assert_private_with_the_tool_under_its_step(backend):
    exported = str(backend.requests)
    assert [text for text in ("corner shop", "oolong", "dozen") if text in exported] == []
    (tool,) = (span for span in backend.spans if attribute(span, "gen_ai.operation.name") == "execute_tool")
    steps = [span for span in backend.spans if attribute(span, "gen_ai.operation.name") == "chat"]
    assert len(steps) == 2
    assert tool.parent_span_id == min(steps, key=lambda span: span.start_time_unix_nano).span_id


def test_an_application_with_its_own_provider(example, provider, backend, ledger_file):
    example("own_provider.py", {"SPANLEDGER_DATABASE": ledger_file, "OTEL_EXPORTER_OTLP_ENDPOINT": backend.url})

    assert_private_with_the_tool_under_its_step(backend)
    (request,) = (span for span in backend.spans if span.name == "POST /questions")
    with Ledger(ledger_file) as ledger:
        (row,) = ledger.run_usage("shop").items
        assert (row.subject_path, row.trace_id) == ("ticket-7", request.trace_id.hex())
        assert conversation(row) == CONVERSATION
        assert_equals_bill(ledger.run_summary("shop"), provider, completed_count=1, tool_call_count=1)


@pytest.mark.programs
def test_no_code_change(example, provider, backend, ledger_file):
    env = {"SPANLEDGER_DATABASE": ledger_file, "SPANLEDGER_RUN": "shop", "SPANLEDGER_CONTENT": "true", **AUTO_SETTINGS}
    env |= {"OTEL_EXPORTER_OTLP_ENDPOINT": backend.url, "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf"}
    example("no_code_change.py", env, AUTO_INSTRUMENT)

    assert_private_with_the_tool_under_its_step(backend)
    with Ledger(ledger_file) as ledger:
        (row,) = ledger.run_usage("shop").items
        assert conversation(row) == CONVERSATION
        assert_equals_bill(ledger.run_summary("shop"), provider, completed_count=1, tool_call_count=1)


@pytest.mark.programs
def test_no_code_change_with_the_sampler_off(example, provider, backend, ledger_file):
    env = {"SPANLEDGER_DATABASE": ledger_file, "SPANLEDGER_RUN": "shop", "OTEL_TRACES_SAMPLER": "always_off"}
    env |= {"OTEL_EXPORTER_OTLP_ENDPOINT": backend.url, "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf"}
    example("no_code_change.py", env | AUTO_SETTINGS, AUTO_INSTRUMENT)

    assert backend.spans == []
    with Ledger(ledger_file) as ledger:
        assert_equals_bill(ledger.run_summary("shop"), provider, completed_count=1, tool_call_count=1)


@pytest.mark.programs
def test_an_exporter_pointed_straight_at_serve(example, provider, ledger_file):
    with Server(ledger_file) as server:
        example("straight_to_serve.py", {"SPANLEDGER_ENDPOINT": server.url})

        (row,) = server.get("/api/runs/shop/usage")["items"]
        assert conversation(row) == CONVERSATION
        assert_equals_bill(summary_of(server, "shop"), provider, completed_count=1, tool_call_count=1)


@pytest.mark.programs
@pytest.mark.parametrize("sampled_percentage", ["0", "100"])
def test_an_existing_collector_with_prompts_chosen(example, provider, backend, ledger_file, sampled_percentage):
    settings = {"config": "examples/existing_collector.yaml", "env": {"TRACE_SAMPLING_PERCENTAGE": sampled_percentage}}
    with Server(ledger_file) as server, Collector(server.url, backend.url, **settings) as collector:
        env = {"SPANLEDGER_RUN": "shop", "TRACELOOP_TRACE_CONTENT": "true", **AUTO_SETTINGS}
        example("no_code_change.py", env | {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.grpc_url}, AUTO_INSTRUMENT)
        eventually(lambda: progress(server) == [(2, 1, True)])
        eventually(lambda: bool(backend.spans) == (sampled_percentage == "100"))

        (row,) = server.get("/api/runs/shop/usage")["items"]
        assert conversation(row) == CONVERSATION
        assert_equals_bill(summary_of(server, "shop"), provider, completed_count=1, tool_call_count=1)
