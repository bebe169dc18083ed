"""Frameworks on top of the SDKs, with and without spans of their own. A request is one call, in every backend."""

import asyncio
import time
from contextlib import contextmanager, nullcontext

import openai
import pytest
import time_machine
from opentelemetry import trace

from spanledger.instrumentation import BudgetExceeded, run, task
from tests.support import answers
from tests.support.answers import GEMINI_FLASH, GPT_5_MINI, HAIKU, MESSAGES, NOVA_PRO, PROMPT, TEXT
from tests.support.clients import KEY, WAYS, openai_at
from tests.support.wire import SILENCE, refusal, whole

pytestmark = pytest.mark.programs  # importing them takes long

each_form = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
each_tracing = pytest.mark.parametrize("traced", [False, True], ids=["alone", "with its own spans"])

APIS = {
    "chat": (answers.chat, answers.chat_stream, GPT_5_MINI),
    "responses": (answers.response, answers.response_stream, GPT_5_MINI),
    "anthropic": (answers.message, answers.message_stream, HAIKU),
    "gemini": (answers.gemini, answers.gemini_stream, GEMINI_FLASH),
    "bedrock": (answers.converse, answers.converse_stream, NOVA_PRO),
}


def answer_of(api, streamed, **fields):
    body, as_stream, _ = APIS[api]
    return (as_stream if streamed else whole)(body(**fields))


def stock() -> str:
    """How much tea is in stock."""
    return "12"


def assert_counted_once(seen, api, calls=1):
    assert (seen.cost, seen.calls, seen.flags) == (APIS[api][2] * calls, (calls, 0), {})
    assert seen.task.cost_usd == seen.cost
    ours = [span for span in seen.spans if span.instrumentation_scope.name.startswith("spanledger")]
    counted_by_us = sum(span.attributes.get("gen_ai.usage.input_tokens", 0) for span in ours)
    assert counted_by_us in (0, seen.input_elsewhere)


def pydantic_agent(api, url, traced, tools=(stock,), **options):
    from pydantic_ai import Agent
    from pydantic_ai.models import anthropic, google
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.google import GoogleProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    if api == "anthropic":
        model = anthropic.AnthropicModel("claude-haiku-4-5", provider=AnthropicProvider(base_url=url, api_key=KEY))
    elif api == "gemini":
        model = google.GoogleModel("gemini-2.5-flash", provider=GoogleProvider(base_url=url, api_key=KEY))
    else:
        kind = OpenAIChatModel if api == "chat" else OpenAIResponsesModel
        model = kind("gpt-5-mini", provider=OpenAIProvider(base_url=f"{url}/v1", api_key=KEY))
    agent = Agent(model, tools=tools, model_settings={"max_tokens": 1000}, **options)
    agent.instrument = traced
    return agent


async def ask_pydantic(agent, streamed):
    if not streamed:
        return (await agent.run(PROMPT)).output
    async with agent.run_stream(PROMPT) as result:
        return await result.get_output()


@each_tracing
@each_form
@pytest.mark.parametrize("api", ["chat", "responses", "anthropic", "gemini"])
def test_pydantic_ai(api, streamed, traced, wire, recording):
    async def ask_twice():
        agent = pydantic_agent(api, wire.url, traced)
        assert await ask_pydantic(agent, streamed) == TEXT
        await ask_pydantic(agent, streamed)

    wire.add(answer_of(api, streamed), answer_of(api, streamed))
    with pytest.raises(BudgetExceeded), recording(max_tokens=2500) as seen:
        asyncio.run(ask_twice())
    assert_counted_once(seen, api)
    assert (len(wire.requests), seen.row.diagnostic_code) == (1, "budget_exceeded")


@each_tracing
def test_pydantic_ai_keeps_its_tools_beside_a_retry(traced, wire, recording):
    wire.add(refusal(429), answer_of("chat", False, tool="stock"), answer_of("chat", False))
    with recording() as seen:
        asyncio.run(ask_pydantic(pydantic_agent("chat", wire.url, traced), False))
    assert (seen.cost, seen.calls, seen.flags, seen.summary.tool_call_count) == (2 * GPT_5_MINI, (2, 1), {}, 1)


@contextmanager
def litellm_spans(exported):
    import litellm
    from litellm.integrations.opentelemetry import OpenTelemetry

    litellm.callbacks = [OpenTelemetry(tracer_provider=trace.get_tracer_provider())]
    try:
        yield
    finally:
        litellm.logging_callback_manager._reset_all_callbacks()


def litellm_request(api, url, streamed):
    model, base = {
        "chat": ("openai/gpt-5-mini", f"{url}/v1"),
        "responses": ("openai/responses/gpt-5-mini", f"{url}/v1"),
        "anthropic": ("anthropic/claude-haiku-4-5", url),
        "gemini": ("gemini/gemini-2.5-flash", f"{url}/v1beta"),
        "bedrock": ("bedrock/converse/amazon.nova-pro-v1:0", url),
    }[api]
    request = {"model": model, "api_base": base, "api_key": KEY, "messages": MESSAGES, "num_retries": 2}
    request |= {"aws_region_name": "us-east-1"} if api == "bedrock" else {}
    return request | ({"stream": True, "stream_options": {"include_usage": True}} if streamed else {})


def text_of(chunks):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


async def ask_litellm(request, is_async):
    import litellm

    answer = await litellm.acompletion(**request) if is_async else litellm.completion(**request)
    if not request.get("stream"):
        return answer.choices[0].message.content
    return text_of([chunk async for chunk in answer] if is_async else answer)


async def until_litellm_has_logged(exported, calls):
    """It makes its spans later, on a thread or a task of its own."""
    deadline = time.monotonic() + 20
    while sum(span.instrumentation_scope.name == "litellm" for span in exported.get_finished_spans()) < calls:
        assert time.monotonic() < deadline
        await asyncio.sleep(0.01)
    await asyncio.sleep(0.2)


@each_tracing
@each_form
@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("api", APIS)
def test_litellm(api, is_async, streamed, traced, wire, recording, exported):
    async def ask_twice():
        request = litellm_request(api, wire.url, streamed)
        assert await ask_litellm(request, is_async) == TEXT
        await until_litellm_has_logged(exported, traced)
        with pytest.raises(BudgetExceeded):
            await ask_litellm(request, is_async)
        await until_litellm_has_logged(exported, traced)

    wire.add(answer_of(api, streamed), answer_of(api, streamed))
    with litellm_spans(exported) if traced else nullcontext(), recording(max_tokens=2500) as seen:
        asyncio.run(ask_twice())
    assert_counted_once(seen, api)
    assert len(wire.requests) == 1


@pytest.mark.parametrize("in_a_task", [False, True])
def test_litellms_spans_end_before_they_begin_when_the_clock_steps_back(in_a_task, wire, tracing, exported):
    async def ask_twice():
        for calls in (1, 2):
            await ask_litellm(litellm_request("chat", wire.url, False), True)
            await until_litellm_has_logged(exported, calls)

    wire.answer_to = lambda _: clock.shift(-2) or whole(answers.chat())
    with time_machine.travel(time.time()) as clock, litellm_spans(exported), run(f"stepped-{in_a_task}"):  # noqa: SIM117
        with task() if in_a_task else nullcontext():
            asyncio.run(ask_twice())
    assert tracing.flush()
    summary = tracing.ledger.run_summary(f"stepped-{in_a_task}")
    assert (summary.llm_step_count, summary.estimated_cost_usd) == (2, pytest.approx(2 * GPT_5_MINI))


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("way", ["fallbacks", "router"])
def test_litellm_tries_no_other_model_after_a_stop(way, is_async, wire, recording):
    import litellm

    first, second = (litellm_request(api, wire.url, False) for api in ("chat", "anthropic"))
    for one in (first, second):
        del one["messages"], one["num_retries"]
    if way == "router":
        models = [{"model_name": "a", "litellm_params": first}, {"model_name": "b", "litellm_params": second}]
        asked, request = litellm.Router(models, fallbacks=[{"a": ["b"]}], num_retries=0), {"model": "a"}
    else:
        asked, request = litellm, {**first, "fallbacks": [second]}
    ask = (lambda **all: asyncio.run(asked.acompletion(**all))) if is_async else asked.completion
    try:
        with pytest.raises(BudgetExceeded), recording(max_cost=0) as seen:
            ask(**request, messages=MESSAGES)
    finally:
        litellm.logging_callback_manager._reset_all_callbacks()
    assert (wire.requests, seen.calls, seen.flags) == ([], (0, 0), {})


@each_tracing
def test_litellm_sends_anthropics_own_form_from_compiled_code(traced, wire, recording, exported):
    import litellm

    async def ask(**options):
        request = {"model": "anthropic/claude-haiku-4-5", "api_base": wire.url, "api_key": KEY, "max_tokens": 1000}
        return await litellm.anthropic.messages.acreate(**request, messages=MESSAGES, **options)

    async def ask_until_stopped():
        with pytest.raises(litellm.RateLimitError):
            await ask()
        assert (await ask())["content"][0]["text"] == TEXT
        await until_litellm_has_logged(exported, traced)
        with pytest.raises(BudgetExceeded):
            await ask()

    async def stream():
        assert [chunk async for chunk in await ask(stream=True)]

    wire.add(refusal(429), answer_of("anthropic", False), answer_of("anthropic", True), SILENCE)
    with litellm_spans(exported) if traced else nullcontext(), recording(max_tokens=2500) as seen:
        asyncio.run(ask_until_stopped())
    assert (seen.cost, seen.calls, seen.flags, seen.task.cost_usd) == (HAIKU, (1, 1), {}, seen.cost)
    with recording() as unseen:
        asyncio.run(stream())
        with pytest.raises(litellm.Timeout):
            asyncio.run(ask(timeout=0.5))
    assert unseen.flags == {"calls_without_usage": 1, "cut_off_calls": 1}


@contextmanager
def instrumented(instrumentor):
    instrumentor.instrument()
    try:
        yield
    finally:
        instrumentor.uninstrument()


@each_tracing
@each_form
@pytest.mark.parametrize("api", ["chat", "responses"])
def test_the_openai_agents_sdk(api, streamed, traced, wire, recording):
    import agents
    from openinference.instrumentation.openai_agents import OpenAIAgentsInstrumentor

    async def ask_twice():
        kind = agents.OpenAIChatCompletionsModel if api == "chat" else agents.OpenAIResponsesModel
        model = kind("gpt-5-mini", openai_at(wire.url, openai.AsyncOpenAI, max_retries=2))
        agent = agents.Agent("shop", model=model, tools=[agents.function_tool(stock)])
        for _ in range(2):
            if streamed:
                result = agents.Runner.run_streamed(agent, PROMPT)
                assert [event async for event in result.stream_events()]
            else:
                result = await agents.Runner.run(agent, PROMPT)
            assert result.final_output == TEXT

    agents.set_trace_processors([])  # its own would send traces to OpenAI
    wire.add(answer_of(api, streamed, tool="stock"), answer_of(api, streamed), answer_of(api, streamed))
    with (
        instrumented(OpenAIAgentsInstrumentor()) if traced else nullcontext(),
        pytest.raises(BudgetExceeded),
        recording(max_tokens=5000) as seen,
    ):
        asyncio.run(ask_twice())
    assert_counted_once(seen, api, calls=2)
    assert (len(wire.requests), seen.summary.tool_call_count) == (2, 1)
    assert seen.input_elsewhere == (0 if traced else 4000)  # OpenInference has names of its own


@pytest.mark.parametrize("name", [name for name in WAYS if name.startswith(("openai", "azure"))])
def test_an_instrumentor_of_the_sdk(name, wire, recording):
    from openinference.instrumentation.openai import OpenAIInstrumentor

    ask, answer, _ = WAYS[name]
    wire.add(answer())
    with instrumented(OpenAIInstrumentor()), recording(max_tokens=2500) as seen:
        assert ask(wire.url) == TEXT
        with pytest.raises(BudgetExceeded):
            ask(wire.url)
    assert_counted_once(seen, "chat")
    assert seen.input_elsewhere == 0
