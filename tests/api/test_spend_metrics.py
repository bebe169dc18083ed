"""The gauges of spend. gpt-5-mini costs $0.25 a million input tokens, and $2 a million output tokens."""

import time
from collections import Counter

import pytest

from spanledger.api import monitoring
from spanledger.api.monitoring import SpendMetrics
from spanledger.ledger.store import PruneSelection
from tests.support.spans import chat, run_marker, task, tool
from tests.support.spend import minutes_ago


@pytest.fixture
def scrape(store, ledger, monkeypatch):
    monkeypatch.setattr(monitoring, "PATIENCE_S", 60)
    monkeypatch.setattr(monitoring, "SLOW_S", 60)
    metrics = SpendMetrics(store, ledger)

    def summed(name, *by):
        found = Counter()
        (family,) = (family for family in metrics.collect() if family.name == f"spanledger_{name}")
        assert family.type == "gauge"
        assert len({tuple(sample.labels.items()) for sample in family.samples}) == len(family.samples)
        for sample in family.samples:
            found["/".join(sample.labels[label] for label in by)] += sample.value
        return {key: round(value, 9) for key, value in found.items() if value or name != "gaps"}

    return summed


def call(minutes, parent=None, tokens=(4_000_000, 1_000_000), **options):
    return chat(parent, minutes_ago(minutes), minutes_ago(minutes) + 10, tokens, **options)


def test_spend_by_provider_model_and_service(send, scrape):
    send(call(5), call(50, resource={"service.name": "mail"}), call(70), call(9, model="unheard-of", tokens=(7, 1)))
    labels = ("provider", "model", "service")
    assert scrape("cost_usd", *labels) == {"openai/gpt-5-mini/shop": 6, "openai/gpt-5-mini/mail": 3}
    assert scrape("last_hour_cost_usd", "service") == {"shop": 3, "mail": 3}
    assert scrape("tokens", "type") == {"input": 12_000_007, "output": 3_000_001}
    assert scrape("last_hour_calls", "model") == {"gpt-5-mini": 2, "unheard-of": 1}
    assert scrape("gaps", "gap", *labels) == {"unpriced_calls/openai/unheard-of/shop": 1}


def test_a_prune_lowers_the_total_and_leaves_the_last_hour(store, send, scrape):
    send(call(500), run="old")
    send(call(5), run="new")
    assert (scrape("cost_usd"), scrape("last_hour_cost_usd")) == ({"": 6}, {"": 3})
    store.prune(PruneSelection(run_id="old"))
    assert (scrape("cost_usd"), scrape("last_hour_cost_usd")) == ({"": 3}, {"": 3})


def test_labels_are_bounded_and_the_series_still_add_up(send, scrape):
    send(*(call(5, resource={"service.name": f"pod-{number}"}) for number in range(130)))
    send(*(call(5, tokens=(8_000_000, 1_000_000), resource={"service.name": "x" * 150 + end}) for end in "ab"))
    costs = scrape("cost_usd", "service")
    assert (len(costs), costs["x" * 120], costs["(other)"], sum(costs.values())) == (100, 8, 32 * 3, 130 * 3 + 8)


def test_an_open_task_counts_once_and_is_no_other_gap_yet(send, scrape):
    root = task(start=minutes_ago(6), end=minutes_ago(1))
    stamps = {"spanledger.task.id": root.attributes["spanledger.task.id"], "spanledger.task.inherited": True}
    calls = [call(5, root, more=stamps), call(4, root, model="gpt-5", more=stamps)]
    send(run_marker("run_start", minutes_ago(7)), *calls, tool(root, minutes_ago(3), minutes_ago(2), more=stamps))

    def gaps(name):
        return {gap: count for gap, count in scrape(name, "gap").items() if count}

    assert gaps("gaps").items() >= {"open_tasks": 1, "open_runs": 1}.items()
    assert gaps("last_hour_gaps") == {"open_tasks": 1, "open_runs": 1}
    send(root, run_marker("run_end", minutes_ago(0), status="completed"))
    assert gaps("gaps") == gaps("last_hour_gaps") == {}


def test_a_scrape_gets_the_last_figures_while_the_database_is_locked(store, send, scrape, monkeypatch):
    send(call(5))
    assert scrape("cost_usd") == {"": 3}
    send(call(4))
    with store.database.exclusive():
        monkeypatch.setattr(monitoring, "PATIENCE_S", 0.05)
        time.sleep(0.1)
        assert scrape("cost_usd") == {"": 3}
        assert scrape("spend_age_seconds")[""] > 0.1
    monkeypatch.setattr(monitoring, "PATIENCE_S", 60)
    assert scrape("cost_usd") == {"": 6}
