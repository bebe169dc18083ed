"""A request that LangChain or a hand-written `model_call` reports too is one call, with the meter's figures."""

import asyncio

import pytest

from spanledger.instrumentation import model_call, tool_call
from tests.support import answers
from tests.support.agents import QUESTION, agent_for, model_for
from tests.support.answers import GPT_5_MINI, HAIKU, MESSAGES, PROMPT, TEXT
from tests.support.clients import GPT, GPT_STREAM, WAYS, openai_at
from tests.support.wire import events, whole

EMBEDDING = 5000 * 0.02 / 1e6


def assert_exact(seen, cost_usd, calls=1):
    assert (seen.cost, seen.calls, seen.flags, seen.task.cost_usd) == (cost_usd, (calls, 0), {}, seen.cost)


def tell(call, answer, how):
    if how != "nothing":
        call.usage(input_tokens=2000, output_tokens=499 if how == "wrong counts" else 500)
    call.response(text=TEXT, id={"its id": answer.id, "no id, as text": "None"}.get(how))


@pytest.mark.parametrize("name", ["gpt-5-mini", "our-fast-model"])
@pytest.mark.parametrize("how", ["its id", "counts", "wrong counts", "nothing"])
def test_a_model_call_around_the_request(how, name, wire, recording):
    wire.add(whole(answers.chat()))
    with recording() as seen, model_call(name, messages=MESSAGES) as call:
        tell(call, openai_at(wire.url).chat.completions.create(**GPT), how)
    assert_exact(seen, GPT_5_MINI)
    assert [(step.role, step["content"]) for step in seen.row.steps] == [("human", PROMPT), ("ai", TEXT)]
    assert seen.input_elsewhere == (0 if how == "nothing" else 2000)


@pytest.mark.parametrize("how", ["its id", "counts", "no id, as text"])
def test_a_model_call_that_writes_the_answer_down_afterwards(how, wire, recording):
    wire.add(whole(answers.chat()), whole(answers.chat()))
    with recording() as seen:
        for _ in range(2):
            answer = openai_at(wire.url).chat.completions.create(**GPT)
            with model_call("gpt-5-mini", messages=MESSAGES) as call:
                tell(call, answer, how)
    assert_exact(seen, 2 * GPT_5_MINI, calls=2)
    assert seen.input_elsewhere == 4000


def test_a_model_call_that_reads_a_stream_which_was_opened_before_it(wire, recording):
    wire.add(answers.chat_stream())
    with recording() as seen:
        stream = openai_at(wire.url).chat.completions.create(**GPT_STREAM)
        with model_call("gpt-5-mini") as call:
            tell(call, list(stream)[-1], "counts")
    assert_exact(seen, GPT_5_MINI)
    assert seen.input_elsewhere == 2000


def test_a_model_call_that_adds_up_two_requests(wire, recording):
    wire.add(whole(answers.chat()), whole(answers.chat()))
    with recording() as seen, model_call("gpt-5-mini") as call:
        WAYS["openai_chat"].ask(wire.url), WAYS["openai_chat"].ask(wire.url)
        call.usage(input_tokens=4000, output_tokens=1000, cached_input_tokens=2000)
    assert_exact(seen, 2 * GPT_5_MINI, calls=2)


def test_other_work_within_a_model_call_or_a_tool_counts_beside_it(wire, recording):
    wire.add(whole(answers.embeddings()), whole(answers.chat()))
    with recording() as seen:
        with model_call("claude-haiku-4-5", provider="anthropic") as call:  # through a client of its own
            openai_at(wire.url).embeddings.create(model="text-embedding-3-small", input=PROMPT)
            call.usage(input_tokens=2000, output_tokens=500, cached_input_tokens=1000)
        with tool_call("summarise"):
            WAYS["openai_chat"].ask(wire.url)
    assert_exact(seen, HAIKU + EMBEDDING + GPT_5_MINI, calls=3)


def test_an_agent_keeps_its_steps_and_gains_the_requests_of_its_tools(wire, recording):
    def stock() -> str:
        """How much tea is in stock."""
        openai_at(wire.url).embeddings.create(model="text-embedding-3-small", input=PROMPT)
        return WAYS["anthropic_messages"].ask(wire.url)

    wire.add(*map(whole, (answers.chat(tool="stock"), answers.embeddings(), answers.message(), answers.chat())))
    with recording() as seen:
        agent_for(wire, tools=[stock]).invoke(QUESTION)
    assert_exact(seen, 2 * GPT_5_MINI + EMBEDDING + HAIKU, calls=4)
    assert (seen.summary.tool_call_count, seen.row.steps[-1]["content"]) == (1, TEXT)
    assert seen.input_elsewhere == 2000 + 5000 + 2000 + 2000


def test_parallel_calls_with_equal_counts_stay_apart(wire, recording):
    wire.answer_to = lambda _: whole(answers.chat())
    model = model_for("openai", wire)
    with recording() as seen:
        model.batch([PROMPT] * 3)
        asyncio.run(model.abatch([PROMPT] * 3))
    assert_exact(seen, 6 * GPT_5_MINI, calls=6)
    assert seen.input_elsewhere == 12_000


def test_a_server_that_gives_a_streams_input_only_at_its_start(wire, recording):
    """llama.cpp's form of Anthropic's stream, which also has an id of another kind."""
    body = {**answers.message(), "id": "chatcmpl-1"}
    first, *rest = answers.message_events(body)
    first["message"]["usage"]["output_tokens"] = 0
    wire.add(events([first, *rest]))
    with recording() as seen:
        list(model_for("anthropic", wire).stream(PROMPT))
    assert_exact(seen, HAIKU)
