"""No reported case and no capture is silently wrong, however its spans arrive."""

import json
import random

import pytest

from spanledger.collector.importer import Importer
from tests.support import cases, corpus, formats
from tests.support.spans import batch_of

ASSUMED_RATE, NO_USAGE, UNREAD = "calls_at_assumed_rate", "calls_without_usage", "unread_usage"

# Their spans lack a figure. Every other case must be exact.
NOT_EXACT = {
    "producers/bedrock-botocore-invoke": {NO_USAGE, "calls_without_cache_detail"},
    "producers/bedrock-openinference-invoke": {ASSUMED_RATE},
    "producers/bedrock-openllmetry-invoke": {NO_USAGE},
    "producers/claude-agent-sdk-openinference": {NO_USAGE, ASSUMED_RATE},
    "producers/crewai-openllmetry": {UNREAD},
    "producers/gemini-cli": {NO_USAGE, "calls_without_cache_detail"},
    "producers/gemini-openllmetry": {UNREAD},
    "producers/mlflow-semconv": {"calls_without_cache_detail", "calls_priced_by_name"},
    "producers/semantic-kernel-gemini": {NO_USAGE, "calls_without_cache_detail"},
    "producers/semantic-kernel-openai": {"calls_without_cache_detail"},
    "reported/attribute-cap": {UNREAD},
    "reported/cache-lifetime-unknown": {ASSUMED_RATE},
    "reported/fallback-to-request-model": {ASSUMED_RATE},
    "reported/litellm-without-usage": {NO_USAGE},
    "reported/running-totals": {NO_USAGE, UNREAD},
    "reported/speech": {NO_USAGE},
    "reported/zero-usage": {NO_USAGE},
    "sellers/refusal-without-output": {ASSUMED_RATE},
    "sellers/resold-model": {ASSUMED_RATE},
    "sellers/self-hosted": {ASSUMED_RATE},
    "sellers/subscription-provider": {ASSUMED_RATE, "calls_priced_by_name"},
    "sellers/xai-reasoning-beside": {NO_USAGE},
}
# Exact, but only because the guess was right: their spans give no lifetime for cache writes.
GUESSED_RIGHT = {
    f"producers/{name}": {ASSUMED_RATE}
    for name in (
        "agent-framework-2",
        "bedrock-botocore",
        "bedrock-openinference",
        "bedrock-openllmetry",
        "litellm-openinference",
        "litellm-otel-v2",
        "openlit",
    )
} | {"reported/claude-code": {ASSUMED_RATE}, "reported/input-without-cache": {ASSUMED_RATE}}
IN_OTLP = [case for case in cases.CASES if cases.spans_file(case).read_text().startswith('{"resourceSpans"')]
SHUFFLED = [case for case in IN_OTLP if "base64" not in case]


def check(summary, case):
    cases.assert_honest(summary, case)
    assert cases.is_exact(summary, case) is (case not in NOT_EXACT)
    assert cases.flags(summary) == (NOT_EXACT | GUESSED_RIGHT).get(case, set())


@pytest.mark.parametrize(("folder", "count"), [("reported", 36), ("producers", 39)])
def test_two_thirds_are_exact(folder, count):
    assert sum(case.startswith(folder) for case in cases.CASES) >= count
    assert sum(case.startswith(folder) for case in NOT_EXACT) <= count / 3


@pytest.mark.parametrize(
    "case",
    [
        one if one in SHUFFLED else pytest.param(one, marks=pytest.mark.databases("sqlite", "postgresql"))
        for one in cases.CASES
    ],
)
def test_imported(case, store, ledger):
    with cases.spans_file(case).open("rb") as file:
        Importer(store, pytest.fail, run_id="r").read(case, file)
    check(ledger.run_summary("r"), case)


@pytest.mark.programs
@pytest.mark.parametrize("case", SHUFFLED)
@pytest.mark.databases("sqlite", "postgresql")
def test_one_span_at_a_time_shuffled_with_repeats(case, store, ledger):
    shuffle = random.Random(case)
    requests = corpus.split_by_span(map(json.loads, cases.spans_file(case).read_text().splitlines()), "r")
    requests += shuffle.sample(requests, len(requests) // 2)
    shuffle.shuffle(requests)
    for request in requests:
        store.append(batch_of(request))
        store.catch_up()
    check(ledger.run_summary("r"), case)
    store.rebuild()
    check(ledger.run_summary("r"), case)


@pytest.mark.programs
@pytest.mark.parametrize(
    ("case", "write"),
    [
        (case, write)
        for case in SHUFFLED
        for write in (formats.console, formats.grafana)
        if not ("spring" in case and write is formats.console)  # Java has no such exporter
    ],
)
def test_from_a_file_that_has_lost_the_scopes(case, write, store, ledger):
    """A new reader that goes by its scope must be one that `likely_scope` can recognise."""
    spans = formats.joined(map(json.loads, cases.spans_file(case).read_text().splitlines()))
    assert formats.imported(store, write(spans), run_id="r") == []
    check(ledger.run_summary("r"), case)
