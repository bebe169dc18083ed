"""Which gaps have a size, and what it is. gpt-5-mini costs $0.25, $0.025 from the cache, and $2 a million tokens."""

import json

import pytest

from spanledger.ledger.accounting.calls.billing import probable_spend
from spanledger.ledger.dialects.producers import meter
from spanledger.ledger.facts import ModelCallFact, Usage
from spanledger.ledger.pricing.book import PriceBook
from spanledger.ledger.pricing.changes import with_fields
from tests.support.spans import BASE_NS, chat, run_marker, task

pytestmark = pytest.mark.databases("sqlite")

ESTIMATE = {"input": 4000, "output": 500}  # $0.002
NONE = (None, None)


def metered(parent, tokens=NONE, estimate=ESTIMATE, outcome="cut_off", more=None, start=10, **options):
    attributes = {meter.OUTCOME: outcome, meter.ESTIMATE: estimate and json.dumps(estimate), **(more or {})}
    error = None if outcome == "answered" else "ReadTimeout"
    return chat(parent, start, start + 10, tokens, scope=meter.SCOPE, error=error, more=attributes, **options)


@pytest.mark.parametrize(
    ("options", "cost", "missing"),
    [
        ({}, None, 0.002),
        ({"outcome": "answered"}, None, 0.002),
        ({"tokens": (4000, 1)}, 0.001002, 0.000998),
        ({"tokens": (40_000, 1)}, 0.010002, 0),
        ({"estimate": ESTIMATE | {"cache_read": 2000}}, None, 0.00155),
        ({"more": {"spanledger.service_tier": "batch"}}, None, 0.001),
        ({"tokens": (100, 10), "outcome": "answered"}, 0.000045, 0),
        ({"outcome": "refused"}, 0, 0),
        ({"estimate": None}, None, None),
        ({"estimate": {"output": 500}}, None, None),
        ({"model": "unheard-of"}, None, None),
        ({"model": "unheard-of", "tokens": (4000, 1)}, None, None),
        ({"model": "tts-1"}, None, None),
        ({"more": {meter.UNREAD: '{"usage.widgets": 7}'}}, None, None),
        ({"outcome": "answered", "more": {meter.PASSES: '[{"kind": "advisor"}]'}}, 0, None),
    ],
    ids=str,
)
def test_a_call_and_its_totals_agree_on_what_is_missing(send, ledger, options, cost, missing):
    root = task()
    send(root, metered(root, **options))
    detail = ledger.task(ledger.run_usage("r").items[0].task_id)
    assert (detail.estimated_cost_usd or None) == (cost or None)
    found = (*detail.calls, detail, ledger.run_summary("r"), ledger.usage().total)
    assert [one.missing_cost_usd for one in found] == [missing] * 4


def test_one_gap_without_a_size_leaves_unknown_only_the_totals_that_hold_it(send, ledger):
    sized, mixed, never_ended = task(), task(), task(more={"spanledger.task.open_calls": ["ab" * 8]})
    send(sized, metered(sized), run="sized")
    send(mixed, metered(mixed), metered(mixed, estimate=None, start=50), run="mixed")
    send(never_ended, metered(never_ended), run="never ended")
    send(still_open := task(), metered(still_open), run_marker("run_start", 0), run="open")
    by_run = {group.keys["run"]: group.missing_cost_usd for group in ledger.usage("run").items}
    assert by_run == {"sized": 0.002, "mixed": None, "never ended": None, "open": None}
    assert {run.run_id: run.missing_cost_usd for run in ledger.runs().items} == by_run
    assert ledger.run_usage("open").items[0].missing_cost_usd == 0.002


@pytest.mark.parametrize("outcome", ["answered", "cut_off"])
def test_nothing_is_missing_if_a_gateway_has_the_whole_answer(send, ledger, outcome):
    root = task()
    request = metered(root, outcome=outcome, id="chatcmpl-7f3a9c1e5b2d4f60a8c7")
    whole = {"more": {"gen_ai.response.finish_reasons": ["stop"]}, "resource": {"service.name": "gateway"}}
    send(root, request, chat(request, 11, 19, (100, 10), id="chatcmpl-7f3a9c1e5b2d4f60a8c7", scope="gateway", **whole))
    summary = ledger.run_summary("r")
    assert (summary.estimated_cost_usd, summary.missing_cost_usd) == (0.000045, 0)


def test_a_price_gives_the_gap_its_size(send, store, ledger):
    root = task()
    send(root, metered(root, model="in-house"))
    assert ledger.run_summary("r").missing_cost_usd is None
    fields = {"model": "in-house", "input_mtok": 1, "output_mtok": 10}
    store.stored_prices.change(lambda stored: with_fields(stored, fields, str))
    store.rebuild()
    assert ledger.run_summary("r").missing_cost_usd == 0.009


@pytest.mark.parametrize(
    ("model", "counted", "estimate", "expected"),
    [
        ("gpt-5-mini", Usage(100, 10), None, (45_000, 110, [])),
        ("gpt-5-mini", Usage(), Usage(**ESTIMATE), (2_000_000, 4500, [])),
        ("gpt-5-mini", Usage(40_000, 1), Usage(**ESTIMATE), (10_002_000, 40_001, [])),
        ("unheard-of", Usage(), Usage(**ESTIMATE), (0, 4500, ["unheard-of"])),
    ],
)
def test_what_a_budget_is_charged(model, counted, estimate, expected):
    spend = probable_spend(ModelCallFact(counted, "openai", model, estimate=estimate), PriceBook(), BASE_NS)
    assert (spend.cost_nanos, spend.tokens, list(spend.unpriced)) == expected
