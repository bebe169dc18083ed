"""The balances that the ledger works out, against sums made here, and the feed by which processes follow them."""

import random
import re
from collections import Counter
from datetime import UTC, datetime

import pytest
import time_machine

from spanledger.cli.server import Retention
from spanledger.ledger.pricing.book import PriceBook
from spanledger.ledger.pricing.terms import CallTerms
from spanledger.ledger.store import PruneSelection
from tests.support.budgets import balances, cents, now_ms, set_budget
from tests.support.remains import marks_in
from tests.support.spans import Span, chat, task

DAY_MS = 86_400_000


@pytest.fixture(autouse=True)
def on_the_tenth():
    with time_machine.travel(datetime(2027, 1, 10, 12, tzinfo=UTC)) as clock:
        yield clock


def followed(store, state):
    feed = store.balance_feed(state.get("cursor"))
    spent = {(str(account), account.period): nanos / 1e9 for account, _, nanos in feed.spent}
    state.update(cursor=feed.cursor, spent=spent if feed.limits is not None else state["spent"] | spent)
    return state["spent"]


@pytest.mark.parametrize("seed", range(2))
def test_balances_are_the_sums_of_their_periods_whenever_the_budget_was_set(seed, store, ledger, send):
    rng, kept, follower = random.Random(seed), {}, {}
    kinds = [("tag:customer", "month"), ("tag:customer", "day"), ("user", "day"), (None, "month")]
    set_at = {kind: rng.randrange(4) for kind in kinds}
    for step in range(5):
        for (each, per), at in set_at.items():
            if at == step:
                set_budget(store, 100, per, each=each)
        calls = [
            (rng.randint(1, 9), rng.choice("abc"), rng.choice("xy"), rng.choice([0, 0, 3, 12])) for _ in range(120)
        ]
        spans = [cents(n, who, at_ms=now_ms() - ago * DAY_MS, more={"user.id": user}) for n, who, user, ago in calls]
        send(*spans, *rng.sample(spans, 10), run=f"run-{step}")
        kept[step] = calls
        store.catch_up()
        if step == 3:
            store.prune(PruneSelection(f"run-{(gone := rng.randrange(4))}"))
            del kept[gone]
        followed(store, follower)
    expected = Counter()
    for count, customer, user, days_ago in (call for calls in kept.values() for call in calls):
        for name, per in ((f"tag:customer={customer}", "month"), ("all spend", "month")):
            expected[name, per] += count * (days_ago < 10)
        for name, per in ((f"tag:customer={customer}", "day"), (f"user={user}", "day")):
            expected[name, per] += count * (days_ago == 0)
    assert balances(ledger) == followed(store, follower) == {key: count / 100 for key, count in expected.items()}


def test_the_feed_has_only_what_changed_and_has_a_budget(store, send):
    set_budget(store, 1, where="tag:customer=acme")
    set_budget(store, 1, where="tag:customer=bolt")
    send(cents(1, "acme"), cents(2, "bolt"), cents(3, "other"))
    store.catch_up()
    first = store.balance_feed(None)
    assert (len(first.spent), store.balance_feed(first.cursor).spent) == (2, [])
    send(cents(1, "acme"), cents(3, "other"))
    store.catch_up()
    change = store.balance_feed(first.cursor)
    assert (change.limits, [(one.value, nanos) for one, _, nanos in change.spent]) == (None, [("acme", 20_000_000)])


def test_a_call_counts_at_once_although_its_task_is_open(store, ledger, send):
    set_budget(store, 1, each="tag:customer")
    send(cents(4, parent=task(start=now_ms())))
    store.settle_backlog(unhurried=True)
    assert followed(store, {}) == {("tag:customer=acme", "month"): 0.04}


def test_a_task_across_midnight_is_charged_to_both_days(store, ledger, send):
    set_budget(store, 1, "day", each="user")
    root = task(start=now_ms() - DAY_MS, end=now_ms(), more={"user.id": "ann"})
    send(root, cents(3, parent=root, at_ms=now_ms() - DAY_MS), cents(4, parent=root))
    assert balances(ledger) == {("user=ann", "day"): 0.04}


def test_a_stop_goes_with_its_task_and_loses_its_name_with_it(store, ledger, send, cli):
    def stopped(user, run):
        root = task(start=now_ms(), end=now_ms(), more={"user.id": user}, run=run)
        marker = {"marker": "budget_stop", "budget.dimension": "user", "budget.period": "month"}
        attributes = {f"spanledger.{name}": value for name, value in marker.items()}
        alone = Span("stop", now_ms(), now_ms(), {**attributes, "user.id": user, "spanledger.run.id": run})
        return root, cents(1, parent=root), Span("stop", now_ms(), now_ms(), attributes, root), alone

    set_budget(store, 0.01, each="user")
    spans = [*stopped("ann-kowalski", "a"), *stopped("bob-nakamura", "b")]
    send(*spans, *spans)
    assert list(balances(ledger, "stopped_requests").values()) == [2, 2]
    assert len(ledger.tasks().items) == 2
    assert (
        "This resets the budget per month on user: 1 balance"
        in cli("erase", "--where", "user=ann-kowalski", "-y").words
    )
    assert "This resets the budget per month on user: 1 balance" in cli("prune", "b", "-y").words
    (left,) = ledger.budgets().items
    assert (left.value[:7], left.spent_usd) == ("erased-", 0.01)
    assert not marks_in(store, "ann-kowalski")
    assert not marks_in(store, "bob-nakamura")


def test_retention_keeps_the_figures_that_a_budget_still_counts(store, ledger, send, on_the_tenth):
    def with_an_error(days_ago):
        root = task(start=(at_ms := now_ms() - days_ago * DAY_MS), end=at_ms, error="a private matter")
        return root, cents(1, parent=root, at_ms=at_ms)

    set_budget(store, 1, each="tag:customer")
    send(*with_an_error(12), *with_an_error(8), *with_an_error(1))
    retention = Retention(store, "3d")
    retention._round()
    assert [row.error_message for row in ledger.tasks().items] == [None, "a private matter"]
    on_the_tenth.shift(3 * DAY_MS / 1000)
    retention._round()
    assert [row.error_message for row in ledger.tasks().items] == [None, None]
    assert balances(ledger) == {("tag:customer=acme", "month"): 0.02}
    on_the_tenth.shift(30 * DAY_MS / 1000)
    retention._round()
    assert ledger.tasks().items == []


def test_an_unpriced_call_is_charged_what_its_stand_in_would_cost(store, ledger, send):
    set_budget(store, 100, each="model")
    nearest = PriceBook().stand_in(CallTerms("openai", "gpt-19-nano"), False).response_model
    send(*(chat(None, now_ms(), now_ms(), (9_000, 700), model=name) for name in ("gpt-19-nano", nearest)))
    found = balances(ledger)
    assert found["model=gpt-19-nano", "month"] == found[f"model={nearest}", "month"] > 0
    assert ledger.usage().total.gaps.unpriced_calls == 1


@pytest.mark.parametrize(
    ("provider", "host", "model", "nearest"),
    [
        ("openai", "api.openai.com", "gpt-19-mini", r"gpt-[\d.]+-mini"),
        ("openai", "api.openai.com", "text-embedding-19-large", "text-embedding-3-large"),
        ("openai", "api.openai.com", "like-no-other", r"(?!.*(image|audio|embed)).+"),
        ("openai", "api.openai.com", "tts-19", r"tts-\d+"),
        ("openai", "proxy.internal", "claude-opus-19", r"claude-opus-[\d-]+"),
        ("openai", "api.groq.com", "llama-19-70b", r"llama.*70b.*"),
        ("anthropic", None, "claude-sonnet-19-20300101", r"claude-sonnet-[\d-]+"),
        ("gcp.gemini", "generativelanguage.googleapis.com", "gemini-19-flash", r"gemini-[\d.]+-flash"),
        ("openai", "127.0.0.1", "in-house-7b", None),
        ("openai", "127.0.0.1", "gpt-oss-900b", None),
        ("ollama", "127.0.0.1", "llama19:8b", None),
    ],
)
def test_the_nearest_model_of_a_known_seller(provider, host, model, nearest):
    found = PriceBook().stand_in(CallTerms(provider, model, host=host), "embed" in model)
    assert re.fullmatch(nearest, found.response_model) if nearest else found is None
