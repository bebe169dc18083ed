"""The law that every way to a total gives the same figures and the same gaps. Each is held against a plain sum."""

import json
import random
from collections import Counter
from contextlib import closing
from datetime import timedelta
from decimal import Decimal
from operator import itemgetter

import pytest

from spanledger.api.monitoring import SpendMetrics
from spanledger.ledger import Ledger
from spanledger.ledger.reports.questions import parse_question
from spanledger.ledger.reports.usage import timeline
from spanledger.ledger.store import Store
from tests.releases.answers import connect
from tests.support.spans import batch_of, request
from tests.support.spend import (
    START,
    Traffic,
    added_up,
    check_answer,
    expected_groups,
    figures_of,
    matches,
    may_match,
    term,
)

CALL_GAPS = ("calls_without_usage", "cut_off_calls", "unpriced_calls")
MIDDLE = START + timedelta(days=4, hours=5, minutes=7)
QUESTIONS = [
    ([], None, None),
    ([], MIDDLE, None),
    ([("status", True, "failed")], None, MIDDLE),
    ([("tag:customer", True, "acme")], None, None),
    ([("user", False, "ann"), ("tag:plan", True, None)], START + timedelta(days=1), MIDDLE),
    ([("model_family", True, "gpt-5-mini"), ("service", True, "mail")], None, None),
    ([("tier", True, "standard"), ("tool", False, "fetch")], MIDDLE, None),
    ([("tool", True, "search")], None, None),
    ([("model", True, "gpt-5-mini-2025-08-07")], None, MIDDLE),
]


# In a small ledger, whole totals are unknown or zero.
@pytest.fixture(scope="module", params=[(1, 120), (2, 4), (3, 4), (4, 2), (5, 2)], ids=str)
def sent(request, new_database):
    seed, tasks = request.param
    database, traffic = new_database(), Traffic(random.Random(seed), tasks)
    with closing(Store(database).open(create=True)) as store:
        _deliver(store, traffic)
        yield store, database, traffic.calls


def _deliver(store, traffic):
    for spans in traffic.deliveries:
        store.append(batch_of(request(*spans, run=None)))
        store.catch_up()


def by(calls, name):
    return {key: sums for (key,), sums in expected_groups(calls, [name]).items()}


def of_rows(rows):
    return {int(row["subject_path"].removesuffix(".py")): figures_of(row, 1) for row in rows}


def exact(usd):
    return usd and round(Decimal(usd), 9)


def of_calls(rows):
    return Counter(
        (
            row["total_tokens"],
            exact(row["estimated_cost_usd"]),
            exact(row["missing_cost_usd"]),
            row["tier"],
            row["tool"],
        )
        for row in rows
    )


def test_summaries_of_runs_and_sessions(sent):
    store, _, calls = sent
    ledger = Ledger(store)
    assert {run.run_id: figures_of(run, run.task_count) for run in ledger.runs().items} == by(calls, "run")
    sessions = {one.session_id: figures_of(one, one.task_count) for one in ledger.sessions().items}
    assert sessions == by([call for call in calls if call["session"]], "session")
    for run_id in by(calls, "run"):
        summary, own = ledger.run_summary(run_id), [call for call in calls if call["run"] == run_id]
        by_model = expected_groups([call for call in own if call["model"]], ["provider", "model"])
        rows = {(one.model_provider, one.model_name): one for one in summary.models}
        assert {keys: figures_of(one, by_model[keys]["tasks"]) for keys, one in rows.items()} == by_model
        failed = added_up([call for call in own if call["status"] == "failed"])
        cost = exact(summary.wasted_cost_usd)
        assert (summary.wasted_tokens, cost) == ((failed["tokens"], failed["cost"]) if failed["tasks"] else (0, 0))
        assert +Counter(dict(summary.wasted_gaps)) == failed["gaps"]
        assert exact(summary.wasted_missing_cost_usd) == failed["missing"]
        for reason in ledger.failures(run_id).reasons:
            assert exact(reason.missing_cost_usd) == failed["missing"]
            assert (reason.wasted_tokens, reason.gaps) == (summary.wasted_tokens, summary.wasted_gaps)


@pytest.mark.parametrize("engine", ["sql", pytest.param("clickhouse", marks=pytest.mark.programs)])
def test_usage(sent, engine, tmp_path):
    store, _, calls = sent
    with Ledger(store, analytics=engine == "clickhouse" and f"chdb:{tmp_path}") as ledger:
        for question in QUESTIONS:
            for dimensions in (
                [],
                ["run"],
                ["day", "service"],
                ["model"],
                ["tier"],
                ["tool"],
                ["tag:customer", "user"],
            ):
                assert check_answer(ledger, calls, dimensions, *question).engine == engine


@pytest.mark.parametrize(("filters", "since", "until"), QUESTIONS)
def test_find_and_export(sent, filters, since, until):
    store, _, calls = sent
    ledger, asked = Ledger(store), {"where": [term(*one) for one in filters], "since": since, "until": until}
    chosen = [call for call in calls if any(test(call, filters, since, until) for test in (matches, may_match))]
    tasks = {task: sums for task, sums in by(calls, "task").items() if task in {call["task"] for call in chosen}}
    assert of_rows(ledger.tasks(limit=500, **asked).items) == of_rows(ledger.export("tasks", **asked)) == tasks
    incomplete = ledger.tasks(limit=500, complete=False, **asked).items
    assert of_rows(incomplete) == {task: sums for task, sums in tasks.items() if sums["gaps"]}

    exported, made = (
        list(ledger.export("calls", **asked)),
        [call for call in chosen if call["kind"] not in ("task", "lost")],
    )
    assert of_calls(exported) == Counter(map(itemgetter("tokens", "cost", "missing", "tier", "tool"), made))
    assert Counter(gap for call in exported for gap in call["lacks"] if gap in CALL_GAPS) == sum(
        (call["gaps"] for call in made), Counter()
    )
    payers = Counter((call["user"], call["tag:customer"]) for call in made)
    assert Counter((call["user"], call["tags"].get("customer")) for call in exported) == payers


def test_the_views(sent):
    _, database, calls = sent
    with closing(connect(database)) as db:
        rows = db.execute("SELECT subject_path, total_tokens, cost_nano_usd, complete FROM usage_rows").fetchall()
        of_view = db.execute("SELECT total_tokens, cost_nano_usd, user_id, tags FROM usage_calls").fetchall()
        sizes = db.execute("SELECT subject_path, missing_cost_usd FROM usage_rows").fetchall()
        sizes_of_calls = db.execute("SELECT missing_cost_usd, tier, tool FROM usage_calls").fetchall()
    assert {subject: exact(usd) for subject, usd in sizes} == {
        f"{task}.py": sums["missing"] for task, sums in by(calls, "task").items()
    }
    assert Counter((exact(usd), tier, tool) for usd, tier, tool in sizes_of_calls) == Counter(
        (call["missing"], call["tier"], call["tool"]) for call in calls if call["kind"] not in ("task", "lost")
    )
    assert {subject: (tokens, nanos, bool(complete)) for subject, tokens, nanos, complete in rows} == {
        f"{task}.py": (sums["tokens"], sums["cost"] and sums["cost"] * 10**9, not sums["gaps"])
        for task, sums in by(calls, "task").items()
    }
    assert Counter(
        (*row, (json.loads(tags) if isinstance(tags, str) else tags).get("customer")) for *row, tags in of_view
    ) == Counter(
        (call["tokens"], call["cost"] and call["cost"] * 10**9, call["user"], call["tag:customer"])
        for call in calls
        if call["kind"] not in ("task", "lost")
    )


def test_the_metrics(sent, monkeypatch):
    store, _, calls = sent
    monkeypatch.setattr("spanledger.api.monitoring.PATIENCE_S", 60)
    samples = {family.name: family.samples for family in SpendMetrics(store, Ledger(store)).collect()}
    gaps = Counter()
    for sample in samples["spanledger_gaps"]:
        gaps[sample.labels["gap"]] += sample.value
    assert +gaps == added_up(calls)["gaps"]
    costs = {
        tuple(sample.labels[name] or None for name in ("model", "service")): round(Decimal(sample.value), 9)
        for sample in samples["spanledger_cost_usd"]
    }
    groups = expected_groups(calls, ["model", "service"])
    assert costs == {keys: sums["cost"] for keys, sums in groups.items() if sums["cost"] is not None}
    for name, figure in (("tokens", "tokens"), ("calls", "answered"), ("failed_calls", "failed")):
        assert sum(sample.value for sample in samples[f"spanledger_{name}"]) == (added_up(calls)[figure] or 0)


def test_the_chart(sent):
    store, _, calls = sent
    with store.reading() as snapshot:
        chart = timeline(snapshot.usage.groups, parse_question(snapshot, group_by=["day", "agent"]), "tokens")
    days = {day: sums for day, sums in by(calls, "day").items() if sums["tokens"] or sums["gaps"]}
    assert {bar.period: figures_of(bar.totals, days[bar.period]["tasks"]) for bar in chart.bars if bar.totals} == days
