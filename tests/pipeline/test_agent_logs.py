"""Coding agents' logs through the real Collector."""

import random

import httpx
import pytest

from spanledger.ledger import Ledger
from spanledger.ledger.dialects.payloads import vocabulary
from tests.collector.test_agent_cases import check
from tests.ledger.test_logs import ORDINARY, WITH_USAGE
from tests.support import cases
from tests.support.logs import captured, claude_call, codex, inference, one_by_one, record
from tests.support.programs import Collector, Sink, eventually, local_url, reserved_port
from tests.support.server import Server

pytestmark = pytest.mark.programs


def post(collector, requests):
    with httpx.Client(base_url=collector.url, trust_env=False) as client:
        for request in requests:
            client.post("/v1/logs" if "resourceLogs" in request else "/v1/traces", json=request).raise_for_status()


@pytest.mark.parametrize("config", ["otel-config.yaml", "examples/existing_collector.yaml"])
def test_every_capture_shuffled_with_repeats(config, database, server, ledger):
    shuffle = random.Random(config)
    requests = [one for case in cases.AGENTS for one in one_by_one(captured(case), case)]
    requests += shuffle.sample(requests, len(requests) // 2)
    shuffle.shuffle(requests)
    with Collector(server.url, config=config) as collector:
        post(collector, requests)
        eventually(lambda: all(_passes(ledger, case) for case in cases.AGENTS))
        if config == "otel-config.yaml":
            collector.wait_until_delivered()
    for case in cases.AGENTS:
        check(ledger.run_summary(case), case)


def _passes(ledger, case):
    try:
        check(ledger.run_summary(case), case)
    except Exception:
        return False
    return True


def test_logs_wait_on_disk_through_a_kill_while_the_ledger_and_the_other_backend_are_down(tmp_path):
    with reserved_port() as port:
        collector = Collector(local_url(port), env={"LOGS_EXPORTER": "otlp_http/onward"})
        with collector:
            post(collector, [claude_call(10)])
            collector.kill()
            with Server(tmp_path / "ledger.db", port=port) as server, Ledger(server.database) as ledger:
                collector.start()
                eventually(lambda: ledger.runs().items)
                assert ledger.run_summary("r").total_tokens == 1100


def test_the_ledger_gets_only_what_may_be_usage_and_the_other_backend_gets_all():
    keys = [*vocabulary._TOKENS, *vocabulary._USAGE, "evalCount", "llm.cost", "llm.usd", "web_search_requests"]
    wanted = [record(1, **one) for one in (*WITH_USAGE, *({"attributes": {key: 5}} for key in keys))]
    wanted += [
        inference(1, (None, None)),
        codex("user_prompt", 1),
        codex("sse_event", 1, {"event.kind": "response.completed"}),
    ]
    noise = [record(1, **ORDINARY[0]), record(1), codex("sse_event", 1, {"event.kind": "response.output_text.delta"})]
    with (
        Sink() as ledger,
        Sink() as onward,
        Collector(ledger.url, env={"LOGS_EXPORTER": "otlp_http/onward", "ONWARD_ENDPOINT": onward.url}) as collector,
    ):
        post(collector, noise + wanted)
        sent = "otelcol_exporter_sent_log_records"
        eventually(lambda: collector.metric(sent, "otlp_http/onward") == len(noise + wanted))
        collector.wait_until_delivered()
        assert collector.metric(sent) == len(wanted)
