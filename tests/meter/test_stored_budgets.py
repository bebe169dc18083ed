"""A process obeys the budgets of its ledger, or of the server that it asks."""

import asyncio
import gc
import math
import pickle
import re
from datetime import UTC, datetime, timedelta

import genai_prices
import openai
import pytest
import time_machine
from opentelemetry import trace

from spanledger.instrumentation import BudgetExceeded, balance, instrument, model_call, run, session, task
from spanledger.instrumentation._budgets import balances as balances_module
from spanledger.instrumentation._budgets import following
from spanledger.ledger import StoreUnavailable
from spanledger.ledger.pricing.changes import with_fields
from spanledger.ledger.store import Store
from tests.support import answers
from tests.support.agents import model_for
from tests.support.budgets import balances, cents, set_budget
from tests.support.clients import GPT, openai_at
from tests.support.outages import locked
from tests.support.remains import marks_in
from tests.support.server import Server, eventually, free_port
from tests.support.wire import whole

CENT = {"prompt_tokens": 8000, "completion_tokens": 4000, "prompt_tokens_details": {"cached_tokens": 0}}
ACME = {"customer": "acme"}
sqlite_only = pytest.mark.databases("sqlite")


@pytest.fixture(autouse=True)
def quick_to_follow(exported, monkeypatch):
    monkeypatch.setattr(following, "FETCH_EVERY_S", 0.02)
    monkeypatch.setattr(following, "FETCH_AFTER_A_CHANGE_S", 0.02)
    monkeypatch.setattr(following, "FIRST_FETCH_S", 30)
    yield
    monkeypatch.delenv("SPANLEDGER_ENDPOINT", raising=False)
    instrument(database=None).shutdown()


@pytest.fixture
def ask(wire):
    client = openai_at(wire.url)

    def ask(model="gpt-5-mini", answered_by=None):
        wire.answer_to = lambda _: whole(answers.chat(answered_by or model, CENT))
        return client.chat.completions.create(**{**GPT, "model": model})

    return ask


def calls_until_stopped(ask, *arguments, most=8, **labels):
    for count in range(most):
        try:
            with task(**labels):
                ask(*arguments)
        except BudgetExceeded:
            return count
    return most


def remaining(**labels):
    found = balance(**labels)
    return found and round(found.remaining_usd, 9)


def test_each_customer_has_a_balance_which_outlasts_the_process(store, database, ledger, ask, wire):
    set_budget(store, 0.03, each="tag:customer")
    set_budget(store, 0.05, where="tag:customer=bolt")
    tracing = instrument(database)
    sent = [calls_until_stopped(ask, tags={"customer": name}) for name in ("acme", "bolt", None, "acme")]
    assert sent == [3, 5, 8, 0]
    tracing.shutdown()
    tracing = instrument(database)
    assert (calls_until_stopped(ask, tags=ACME), len(wire.requests)) == (0, 16)
    assert tracing.flush()
    assert balances(ledger) == {("tag:customer=acme", "month"): 0.03, ("tag:customer=bolt", "month"): 0.05}
    assert list(balances(ledger, "stopped_requests").values()) == [3, 1]
    total = ledger.usage().total
    assert (total.llm_step_count, total.failed_llm_step_count, total.complete) == (16, 0, True)


def test_a_session_inside_a_task_spends_its_own_customers_budget(store, database, ledger, ask):
    set_budget(store, 0.01, each="tag:customer")
    tracing = instrument(database)
    with task(tags=ACME):
        with session("s", tags={"customer": "bolt"}):
            ask()
            with pytest.raises(BudgetExceeded, match="bolt"):
                ask()
        assert remaining() == 0.01
    assert tracing.flush()
    assert balances(ledger)["tag:customer=bolt", "month"] == 0.01


def test_a_call_counts_once_before_and_after_the_ledger_has_it(store, database, send, ask):
    set_budget(store, 1, each="tag:customer")
    tracing = instrument(database)
    for left in (0.99, 0.98):
        with task(tags=ACME):
            ask()
            assert remaining() == left
        assert tracing.flush()
    send(cents(10))
    store.catch_up()
    eventually(lambda: remaining(tags=ACME) != 0.98)
    assert remaining(tags=ACME) == 0.88


@sqlite_only
def test_the_stop_says_which_budget_and_when_it_resets(store, database, ledger, ask):
    with time_machine.travel(datetime(2028, 2, 28, 12, tzinfo=UTC)) as clock:
        set_budget(store, 0.01, "day", each="user")
        set_budget(store, 0.02, "month")
        tracing = instrument(database)
        assert calls_until_stopped(ask, user="ann") == 1
        with pytest.raises(BudgetExceeded) as stopped, task(user="ann"):
            ask()
        copy = pickle.loads(pickle.dumps(stopped.value))
        assert (copy.budget, copy.resets_at) == ("user=ann", datetime(2028, 2, 29, tzinfo=UTC))
        assert str(copy) == (
            "The request was not sent, because user=ann has spent $0.01 of its budget of $0.01 a day."
            " That resets at 2028-02-29 00:00 UTC."
        )
        clock.shift(timedelta(days=1))
        assert calls_until_stopped(ask, user="ann") == 1
        assert (balance(user="bob").budget, balance(user="bob").resets_at.month) == ("all spend", 3)
        assert calls_until_stopped(ask, user="bob") == 0
        clock.shift(timedelta(days=1))
        assert calls_until_stopped(ask, user="bob") == 1
        assert tracing.flush()
        assert balances(ledger) == {("user=bob", "day"): 0.01, ("all spend", "month"): 0.01}


def test_a_running_process_takes_up_a_new_changed_or_removed_budget(store, database, ask):
    tracing = instrument(database)
    assert calls_until_stopped(ask, most=2, tags=ACME) == 2
    assert tracing.flush()
    for limit, left, calls in ((0.03, 0.01, 1), (0.05, 0.02, 2), (0.01, 0, 0), (None, None, 8)):
        set_budget(store, limit, each="tag:customer")
        eventually(lambda: (found := balance(tags=ACME)) and found.max_cost_usd == limit or not (found or limit))  # noqa: B023, RUF021
        assert (remaining(tags=ACME), calls_until_stopped(ask, tags=ACME)) == (left, calls)


@sqlite_only
@pytest.mark.parametrize("where", ["a session", "an outer task", "a span above"])
def test_a_request_has_the_labels_that_the_ledger_will_give_it(where, store, database, ledger, ask):
    set_budget(store, 0.02, each="tag:customer")
    tracing = instrument(database)
    around = {
        "a session": lambda: session("s", tags=ACME),
        "an outer task": lambda: task(tags=ACME),
        "a span above": lambda: trace.get_tracer("web").start_as_current_span("GET"),
    }
    with around[where]():
        if where == "a span above":
            trace.get_current_span().set_attribute("spanledger.tag.customer", "acme")
        assert calls_until_stopped(ask) == 2
        assert tracing.flush()
        (found,) = ledger.budgets().items  # before the span with the tag has ended
    assert (found.value, found.spent_usd, found.stopped_requests) == ("acme", 0.02, 1)


@sqlite_only
def test_a_service_is_known_from_the_resource(store, database, ledger, ask):
    set_budget(store, 0.02, each="service")
    set_budget(store, 0, where="environment=staging")
    tracing = instrument(database)
    assert calls_until_stopped(ask) == 2
    assert tracing.flush()
    service = tracing.tracer_provider.resource.attributes["service.name"]
    assert balances(ledger, "stopped_requests") == {
        (f"service={service}", "month"): 1,
        ("environment=staging", "month"): 0,
    }


@sqlite_only
@pytest.mark.parametrize("asked_for", ["gpt-5-mini", "openai/gpt-5-mini", "a-deployment"])
def test_a_model_has_one_balance_under_all_its_names(asked_for, store, database, ledger, ask):
    set_budget(store, 0.02, where="model=gpt-5-mini")
    tracing = instrument(database)
    assert calls_until_stopped(ask, asked_for, "gpt-5-mini-2025-08-07") == 2
    ask("gpt-4.1")
    assert tracing.flush()
    (found,) = ledger.budgets().items
    assert (found.name, found.spent_usd, found.stopped_requests) == ("model=gpt-5-mini", 0.02, 1)


@sqlite_only
def test_a_gateways_fallback_ties_a_model_to_anothers_budget_only_for_a_while(store, database, ask, monkeypatch):
    set_budget(store, 0.01, where="model=gpt-5")
    instrument(database)
    monkeypatch.setattr(balances_module, "_FALLBACK_LASTS_S", 0)
    ask("gpt-5-mini", "gpt-5")
    assert [calls_until_stopped(ask, model, most=2) for model in ("gpt-5", "gpt-5-mini")] == [0, 2]


@sqlite_only
def test_a_tag_that_looks_like_a_credential_is_matched_as_it_is_stored(store, database, ledger, ask):
    key = "sk-proj-" + "Ab3dE6gH9" * 5
    set_budget(store, 0.02, where=f"tag:key={key}")
    instrument(database)
    assert calls_until_stopped(ask, tags={"key": key}) == 2
    assert not marks_in(store, key)


@sqlite_only
def test_work_that_outlives_the_span_with_its_tag_is_still_stopped(store, database, ask):
    set_budget(store, 0.02, each="tag:customer")
    instrument(database)
    tracer = trace.get_tracer("web")
    with tracer.start_as_current_span("GET", attributes={"spanledger.tag.customer": "acme"}):
        child = tracer.start_span("in the background")
    gc.collect()
    with trace.use_span(child, end_on_exit=True):
        assert calls_until_stopped(ask) == 2


@sqlite_only
@pytest.mark.parametrize("place", ["in another's task", "on a span in a task", "in a run"])
def test_an_erasure_finds_a_name_that_only_a_stop_has(place, store, database, ask, cli):
    set_budget(store, 0, each="user")
    tracing, name = instrument(database), "ann-kowalski"
    outer = run("night") if place == "in a run" else task("outer")
    on_a_span = trace.get_tracer("web").start_as_current_span("GET", attributes={"user.id": name})
    with pytest.raises(BudgetExceeded), outer, on_a_span if "span" in place else session("s", user=name):
        ask()
    assert tracing.flush()
    assert marks_in(store, name)
    tracing.shutdown()
    assert cli("erase", "--where", f"user={name}", "--yes").status == 0
    assert not marks_in(store, name)


@sqlite_only
def test_langchain_and_model_call_are_stopped_and_each_stop_counts_once(store, database, ledger, wire):
    set_budget(store, 0)
    tracing = instrument(database)
    with pytest.raises(BudgetExceeded):
        model_for("openai", wire, max_retries=2).with_retry().invoke("Oolong?")
    with pytest.raises(BudgetExceeded):
        openai_at(wire.url, max_retries=2).chat.completions.create(**GPT)
    with pytest.raises(BudgetExceeded), model_call("gpt-5-mini"):
        pytest.fail("its body would send the request")
    assert tracing.flush()
    assert (balances(ledger, "stopped_requests"), wire.requests) == ({("all spend", "month"): 3}, [])


@sqlite_only
def test_parallel_calls_hold_a_stored_budget(store, database, wire):
    async def ask(client, customer):
        with task(tags={"customer": customer}):
            await client.chat.completions.create(**GPT, max_completion_tokens=4000, user=customer)

    async def main():
        async with openai_at(wire.url, openai.AsyncOpenAI) as client:
            await asyncio.gather(*(ask(client, name) for name in ["acme"] * 60 + ["bolt"] * 5), return_exceptions=True)

    set_budget(store, 0.08, each="tag:customer")
    instrument(database)
    wire.answer_to = lambda _: whole(answers.chat(usage={**CENT, "prompt_tokens": 10}))
    asyncio.run(main())
    assert 10 <= sum(b"acme" in one.body for one in wire.requests) <= 12
    assert sum(b"bolt" in one.body for one in wire.requests) == 5


@sqlite_only
def test_a_model_without_a_price_is_charged_its_stand_in_here_and_in_the_ledger(store, database, ledger, ask, warnings):
    set_budget(store, 0.05)
    tracing = instrument(database)
    with task():
        ask("claude-haiku-19")
    (warning,), charged = warnings(), balance().spent_usd
    nearest = re.match(
        r"claude-haiku-19 has no price, so budgets charge it the rates of (claude-haiku-[\d-]+)", warning
    )
    rates = genai_prices.calc_price(
        genai_prices.Usage(input_tokens=8000, output_tokens=4000), nearest[1], provider_id="anthropic"
    )
    assert charged == pytest.approx(float(rates.total_price))
    calls = 1 + calls_until_stopped(ask, "claude-haiku-19", most=50)
    assert tracing.flush()
    assert (calls, len(warnings())) == (math.ceil(0.05 / charged), 1)
    assert balances(ledger) == {("all spend", "month"): pytest.approx(calls * charged)}
    total = ledger.usage().total
    assert (total.estimated_cost_usd, total.missing_cost_usd, total.gaps.unpriced_calls) == (None, None, calls)


def test_spans_that_a_killed_process_stored_and_never_settled_count_at_the_start(store, database, send, ask):
    set_budget(store, 0.05, each="tag:customer")
    send(cents(5))
    instrument(database)
    assert calls_until_stopped(ask, tags=ACME) == 0


def test_no_request_waits_for_a_locked_ledger(store, database, ask):
    set_budget(store, 0.03, each="tag:customer")
    instrument(database)
    with locked(database):
        assert calls_until_stopped(ask, tags=ACME) == 3


@sqlite_only
def test_in_an_outage_the_last_balances_and_own_spend_apply(store, database, send, ask, warnings, monkeypatch):
    def refuse(*_):
        tries.append(1)
        raise StoreUnavailable("The ledger is down.")

    tries = []
    set_budget(store, 0.05, each="tag:customer")
    send(cents(3))
    instrument(database)
    monkeypatch.setattr(Store, "balance_feed", refuse)
    eventually(lambda: len(tries) > 3)
    assert [calls_until_stopped(ask, tags={"customer": name}) for name in ("acme", "bolt")] == [2, 5]
    assert warnings() == ["Budgets go on from their last balances and this process's own spend. The ledger is down."]


@sqlite_only
def test_an_erasure_gives_a_running_process_the_balance_back(store, database, ask, cli):
    set_budget(store, 0.02, each="user")
    tracing = instrument(database)
    assert calls_until_stopped(ask, user="ann") == 2
    assert tracing.flush()
    eventually(lambda: max(balances_module.stored_budgets._in_ledger.values(), default=0) == 20_000_000)
    assert cli("erase", "--where", "user=ann", "--yes").status == 0
    eventually(lambda: remaining(user="ann") == 0.02)


@pytest.mark.programs
def test_a_process_that_only_exports_asks_the_server(store, database, send, ask, monkeypatch):
    set_budget(store, 0.05, each="tag:customer")
    fields = {"provider": "openai", "discount": "50%"}
    store.stored_prices.change(lambda stored: with_fields(stored, fields, str))
    with Server(database, env={"SPANLEDGER_FIGURES_TOKEN": "figures"}) as server:
        monkeypatch.setenv("SPANLEDGER_ENDPOINT", server.url)
        monkeypatch.setenv("SPANLEDGER_FIGURES_TOKEN", "figures")
        instrument(database=None)
        assert remaining(tags=ACME) == 0.05
        send(cents(4))
        eventually(lambda: remaining(tags=ACME) == 0.03)
    # The server is down, none of these spans reaches it, and each call costs half a cent at its prices.
    monkeypatch.setattr(balances_module, "DELIVERED_AFTER_S", 0)
    assert calls_until_stopped(ask, tags=ACME) == 6


@pytest.mark.programs
@sqlite_only
def test_a_server_that_refuses_or_is_down_stops_nothing(store, database, ask, warnings, monkeypatch):
    set_budget(store, 0)
    with Server(database, env={"SPANLEDGER_FIGURES_TOKEN": "figures"}) as server:
        for endpoint in (server.url, f"http://127.0.0.1:{free_port()}", "http://"):
            monkeypatch.setenv("SPANLEDGER_ENDPOINT", endpoint)
            instrument(database=None)
            assert ask().usage
    refused, *unreached = warnings()
    assert "answers 401. Set SPANLEDGER_FIGURES_TOKEN" in refused
    assert ["No stored budget applies until the ledger answers" in one for one in unreached] == [True, True]
