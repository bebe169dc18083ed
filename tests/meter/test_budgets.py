"""Limits on a run, a session or a task. Most of these tests have no database."""

import asyncio
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from decimal import Decimal

import openai
import pytest
from langchain_core.caches import InMemoryCache
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage

from spanledger.instrumentation import BudgetExceeded, instrument, model_call, run, session, task
from spanledger.instrumentation._budgets import holds
from spanledger.ledger import BadInput
from tests.support import answers
from tests.support.agents import QUESTION, agent_for, model_for
from tests.support.answers import GPT_5_MINI, PROMPT
from tests.support.clients import CLAUDE, GPT, anthropic_at, openai_at
from tests.support.wire import refusal, whole


@pytest.fixture(autouse=True)
def without_a_database(exported):
    tracing = instrument(database=None)
    yield
    tracing.shutdown()


@pytest.fixture
def ask(wire):
    client = openai_at(wire.url, max_retries=2)

    def ask(*arguments, **fields):
        wire.add(whole(answers.chat(*arguments, **fields)))
        return client.chat.completions.create(**{**GPT, "model": arguments[0] if arguments else "gpt-5-mini"})

    return ask


def calls_until_stopped(ask):
    for count in range(10):
        try:
            ask()
        except BudgetExceeded:
            return count
    return None


@pytest.mark.parametrize("block", [lambda **limits: run("r", **limits), lambda **limits: session("s", **limits), task])
@pytest.mark.parametrize(
    ("limits", "calls"),
    [
        ({"max_cost": 0.003}, 3),  # at $0.001275 a call
        ({"max_cost": Decimal("0.00255")}, 2),
        ({"max_tokens": 5000}, 2),
        ({"max_tokens": 5001, "max_cost": 1}, 3),
        ({"max_cost": 0}, 0),
    ],
)
def test_a_limit_that_is_reached_stops_every_further_request(block, limits, calls, ask, wire):
    with block(**limits) as current:
        assert (calls_until_stopped(ask), calls_until_stopped(ask)) == (calls, 0)
    assert len(wire.requests) == calls
    assert (current.cost_usd, current.total_tokens) == (pytest.approx(calls * GPT_5_MINI), calls * 2500)
    ask()


def test_the_error_names_the_limit_and_survives_a_process_boundary(ask):
    with run("night", max_cost=0.002), task(max_cost=1):
        ask(), ask()
        with pytest.raises(BudgetExceeded) as stopped:
            ask()
    message = "The request was not sent, because the run 'night' has spent $0.00255 of its max_cost of $0.002."
    assert str(pickle.loads(pickle.dumps(stopped.value))) == message


def test_each_task_has_its_own_budget_within_the_runs(ask):
    @task(max_tokens=5000)
    def work():
        return calls_until_stopped(ask)

    with run("r", max_tokens=12_000):
        assert [work() for _ in range(4)] == [2, 2, 1, 0]


def test_a_sessions_budget_covers_all_its_turns(ask):
    counts = []
    for session_id in ("ada", "ada", "bob", "ada"):
        with session(session_id, max_tokens=5000), task(max_tokens=1):
            counts.append(calls_until_stopped(ask))
    assert counts == [1, 1, 1, 0]


@pytest.mark.parametrize("value", [-1, float("nan"), "5", True])
@pytest.mark.parametrize("name", ["max_cost", "max_tokens"])
def test_a_bad_limit(name, value):
    with pytest.raises(BadInput, match=f"task's {name} must be a number"):
        task(**{name: value})


def test_concurrent_tasks_pay_only_for_their_own_requests(wire):
    async def work(client, calls):
        with task(max_tokens=2500 * calls) as current, suppress(BudgetExceeded):
            for _ in range(10):
                await client.chat.completions.create(**GPT)
        return current.total_tokens

    async def work_side_by_side():
        async with openai_at(wire.url, openai.AsyncOpenAI) as client:
            return await asyncio.gather(*(work(client, calls) for calls in (1, 2, 3)))

    wire.answer_to = lambda _: whole(answers.chat())
    assert asyncio.run(work_side_by_side()) == [2500, 5000, 7500]


def test_an_sdk_does_not_retry_once_another_request_has_used_the_budget_up(ask, wire, monkeypatch):
    monkeypatch.setattr(holds, "LONGEST_WAIT_S", 0)  # the provider answers the first only after the second

    def refuse_after_spending(request):
        del wire.answer_to
        spend()
        return refusal(429)

    with task(max_tokens=1), ThreadPoolExecutor(1) as pool:
        go = threading.Event()
        other = pool.submit(lambda: (go.wait(10), ask()))
        spend = lambda: (go.set(), other.result())  # noqa: E731
        wire.answer_to = refuse_after_spending
        with pytest.raises(BudgetExceeded):
            anthropic_at(wire.url, max_retries=5).messages.create(**CLAUDE)
    assert len(wire.requests) == 2


async def drain(stream):
    return [item async for item in stream]


RUNNING = {
    "invoke": lambda model: model.invoke(PROMPT),
    "ainvoke": lambda model: asyncio.run(model.ainvoke(PROMPT)),
    "stream": lambda model: list(model.stream(PROMPT)),
    "astream": lambda model: asyncio.run(drain(model.astream(PROMPT))),
    "batch": lambda model: model.batch([PROMPT, PROMPT]),
    "abatch": lambda model: asyncio.run(model.abatch([PROMPT, PROMPT])),
}


@pytest.mark.parametrize("way", RUNNING)
@pytest.mark.parametrize("recovery", ["with_retry", "with_fallbacks"])
def test_langchain_neither_retries_nor_falls_back(recovery, way, wire, monkeypatch):
    first, second = model_for("openai", wire, max_retries=2), model_for("anthropic", wire)
    model = first.with_retry(stop_after_attempt=9) if recovery == "with_retry" else first.with_fallbacks([second])
    monkeypatch.setattr("tenacity.wait_exponential_jitter.__call__", lambda *_: 1 / 0)
    with pytest.raises(BudgetExceeded), task(max_cost=0):
        RUNNING[way](model)
    assert wire.requests == []


def test_a_stopped_fallback_is_not_hidden_behind_the_first_error(wire):
    model = (model_for("openai", wire) | (lambda _: 1 / 0)).with_fallbacks([model_for("anthropic", wire)])
    wire.add(whole(answers.chat()))
    with pytest.raises(BudgetExceeded), task(max_tokens=1):
        model.invoke(PROMPT)
    assert len(wire.requests) == 1


def test_an_answer_from_langchains_cache_is_free_and_not_stopped(wire):
    model = model_for("openai", wire, cache=InMemoryCache())
    wire.add(whole(answers.chat()))
    with task(max_tokens=1) as current:
        assert model.invoke(PROMPT).text == model.invoke(PROMPT).text
    assert current.total_tokens == 2500


def test_calls_that_the_meter_cannot_see_count_too():
    usage = {"input_tokens": 70, "output_tokens": 30, "total_tokens": 100}
    local = GenericFakeChatModel(messages=iter([AIMessage("Hi", usage_metadata=usage)] * 2))
    with task(max_tokens=1100) as current:
        with model_call("gpt-5-mini") as call:
            call.usage(input_tokens=900, output_tokens=100)
        local.invoke(PROMPT)
        with pytest.raises(BudgetExceeded):
            local.invoke(PROMPT)
        with pytest.raises(BudgetExceeded), model_call("gpt-5-mini"):
            pytest.fail("its body would send the request")
    assert (current.cost_usd, current.total_tokens) == (pytest.approx((900 * 0.25 + 100 * 2) / 1e6), 1100)


def test_a_model_with_no_price_warns_once_and_only_under_max_cost(ask, warnings):
    with task(max_tokens=10**6):
        ask("in-house-7b")
    assert warnings() == []
    with run("r", max_cost=1), task() as current:
        ask("in-house-7b"), ask("in-house-7b")
    (warning,) = warnings()
    assert ("in-house-7b" in warning, current.cost_usd, current.total_tokens) == (True, 0, 5000)


def test_a_known_sellers_model_with_no_price_uses_up_max_cost(ask, warnings):
    with task(max_cost=0.001) as current:
        ask("gpt-19")  # no model of that family costs as little as $0.001 for 2,500 tokens
        with pytest.raises(BudgetExceeded, match="for calls without a price"):
            ask("gpt-19")
    (warning,) = warnings()
    assert ("rates of gpt-" in warning, current.cost_usd, current.missing_cost_usd) == (True, 0, 0)


def test_a_stream_without_usage_warns_once_where_no_meter_estimates_it(wire, warnings):
    instrument(meter=False)
    wire.answer_to = lambda _: answers.chat_stream(with_usage=False)
    with task(max_tokens=1):
        for _ in range(2):
            list(model_for("openai", wire).stream(PROMPT))
    instrument(meter=True)
    (warning,) = warnings()
    assert "has no usage" in warning


@pytest.mark.parametrize("source", ["a file", "the ledger"])
def test_budgets_use_your_own_prices(source, ask, tmp_path):
    prices = tmp_path / "prices.toml"
    prices.write_text('[models."in-house-7b"]\ninput_mtok = 10\noutput_mtok = 20\n')
    if source == "a file":
        instrument(database=None, prices=prices)
    else:
        instrument(database=tmp_path / "ledger.db", prices=prices).shutdown()
        instrument(database=tmp_path / "ledger.db")
    with task() as current:
        ask("in-house-7b")
    instrument(database=None)
    assert current.cost_usd == pytest.approx((2000 * 10 + 500 * 20) / 1e6)


def test_a_runaway_agent_is_stopped_and_shows_among_the_failures(wire, tmp_path):
    tracing = instrument(database=tmp_path / "ledger.db")
    wire.answer_to = lambda _: whole(answers.chat(tool="stock"))
    with run("r"), pytest.raises(BudgetExceeded), task(subject="loop", max_cost=0.005):
        agent_for(wire).invoke(QUESTION)
    assert tracing.flush()
    summary, (reason,) = tracing.ledger.run_summary("r"), tracing.ledger.failures("r").reasons
    instrument(database=None)
    assert (summary.llm_step_count, summary.failed_llm_step_count, summary.complete) == (4, 0, True)
    assert (reason.diagnostic_code, reason.wasted_cost_usd) == ("budget_exceeded", pytest.approx(4 * GPT_5_MINI))
