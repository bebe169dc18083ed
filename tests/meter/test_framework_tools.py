"""A framework's tool call is there once, in the ledger and in the other backends, with or without its own spans."""

import asyncio
from contextlib import nullcontext

import openai
import pytest

from tests.meter.test_frameworks import (
    each_form,
    each_tracing,
    instrumented,
    litellm_request,
    litellm_spans,
    pydantic_agent,
    until_litellm_has_logged,
)
from tests.meter.test_steps import ROLES, SCRIPT, detail_of, roles_of
from tests.support.agents import model_for
from tests.support.clients import KEY, openai_at
from tests.support.tool_loops import ANSWERS, QUESTION, RESULTS, SYSTEM, Says
from tests.support.wire import refusal

pytestmark = pytest.mark.programs  # importing them takes long


def stock(item: str) -> str:
    """How much is left."""
    return RESULTS["stock"]


def price(item: str) -> str:
    """What it costs."""
    return RESULTS["price"]


def tools_in(spans):
    def is_a_tool(attributes):
        return "execute_tool" in attributes.values() or attributes.get("openinference.span.kind") == "TOOL"

    return [span for span in spans if is_a_tool(span.attributes)]


def assert_each_tool_is_there_once(seen, tracing, *, inferred):
    detail = detail_of(tracing, seen)
    assert (roles_of(detail), seen.flags, len(tools_in(seen.spans))) == (ROLES, {}, 3)
    assert [call.inferred for call in detail.calls if call.type == "tool"] == [inferred] * 3
    assert all(detail.step_chars.get(index) for index, role in enumerate(ROLES) if role != "ai")
    report = tracing.ledger.tools(seen.run_id).items
    assert sorted((one.name, one.call_count) for one in report) == [("price", 1), ("stock", 2)]
    assert sum(one.estimated_input_tokens for one in report) == pytest.approx(1000, abs=1)


@each_tracing
@each_form
@pytest.mark.parametrize("api", ["chat", "responses", "anthropic", "gemini"])
def test_pydantic_ai(api, streamed, traced, wire, recording, tracing):
    async def drain(context, events):
        [event async for event in events]

    async def ask():
        agent = pydantic_agent(api, wire.url, traced, tools=[stock, price], instructions=SYSTEM)
        await agent.run(QUESTION, event_stream_handler=drain if streamed else None)

    wire.add(*[refusal(429)] * (api != "gemini"), *(ANSWERS[api](said, streamed) for said in SCRIPT))
    with recording() as seen:
        asyncio.run(ask())
    assert_each_tool_is_there_once(seen, tracing, inferred=not traced)


@each_tracing
@each_form
@pytest.mark.parametrize("api", ANSWERS)
def test_litellm(api, streamed, traced, wire, recording, tracing, exported):
    import litellm

    async def loop():
        tools = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in RESULTS]
        messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]
        request = litellm_request(api, wire.url, streamed) | {"messages": messages, "tools": tools}
        for number in (1, 2, 3):
            answer = await litellm.acompletion(**request)
            answer = litellm.stream_chunk_builder([chunk async for chunk in answer]) if streamed else answer
            await until_litellm_has_logged(exported, number * traced)
            messages.append(said := answer.choices[0].message)
            for call in said.tool_calls or ():
                messages.append({"role": "tool", "tool_call_id": call.id, "content": RESULTS[call.function.name]})

    wire.add(*[refusal(429)] * (api == "chat"), *(ANSWERS[api](said, streamed) for said in SCRIPT))
    with litellm_spans(exported) if traced else nullcontext(), recording() as seen:
        asyncio.run(loop())
    assert_each_tool_is_there_once(seen, tracing, inferred=True)
    scopes = {span.context.span_id: span.instrumentation_scope.name for span in seen.spans}
    assert {scopes[span.parent.span_id] for span in tools_in(seen.spans)} == {
        "litellm" if traced else "spanledger.meter"
    }


def test_litellms_compiled_code(wire, recording, tracing):
    import litellm

    async def loop():
        request = {"model": "anthropic/claude-haiku-4-5", "api_base": wire.url, "api_key": KEY, "max_tokens": 1000}
        messages = [{"role": "user", "content": QUESTION}]
        for _ in SCRIPT:
            blocks = (await litellm.anthropic.messages.acreate(**request, system=SYSTEM, messages=messages))["content"]
            calls = [block for block in blocks if block["type"] == "tool_use"]
            results = [{"type": "tool_result", "tool_use_id": c["id"], "content": RESULTS[c["name"]]} for c in calls]
            messages += [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]

    wire.add(*(ANSWERS["anthropic"](said, False) for said in SCRIPT))
    with recording() as seen:
        asyncio.run(loop())
    assert_each_tool_is_there_once(seen, tracing, inferred=True)


def run_agents(api, wire, streamed, traced, make_agent):
    import agents
    from openinference.instrumentation.openai_agents import OpenAIAgentsInstrumentor

    async def ask():
        kind = agents.OpenAIChatCompletionsModel if api == "chat" else agents.OpenAIResponsesModel
        agent = make_agent(agents, kind("gpt-5-mini", openai_at(wire.url, openai.AsyncOpenAI)))
        if streamed:
            assert [event async for event in agents.Runner.run_streamed(agent, QUESTION).stream_events()]
        else:
            await agents.Runner.run(agent, QUESTION)

    agents.set_trace_processors([])  # its own would send traces to OpenAI
    with instrumented(OpenAIAgentsInstrumentor()) if traced else nullcontext():
        asyncio.run(ask())


@each_tracing
@each_form
@pytest.mark.parametrize("api", ["chat", "responses"])
def test_the_openai_agents_sdk(api, streamed, traced, wire, recording, tracing):
    def shop(agents, model):
        return agents.Agent(
            "shop", instructions=SYSTEM, model=model, tools=list(map(agents.function_tool, (stock, price)))
        )

    wire.add(*(ANSWERS[api](said, streamed) for said in SCRIPT))
    with recording() as seen:
        run_agents(api, wire, streamed, traced, shop)
    assert_each_tool_is_there_once(seen, tracing, inferred=not traced)


@each_tracing
def test_a_handoff_is_one_tool_call(traced, wire, recording):
    def desk(agents, model):
        return agents.Agent("desk", model=model, handoffs=[agents.Agent("Tea shop", instructions=SYSTEM, model=model)])

    wire.add(*(ANSWERS["responses"](said, False) for said in (Says("", ("transfer_to_tea_shop",)), Says("Twelve."))))
    with recording() as seen:
        run_agents("responses", wire, False, traced, desk)
    assert seen.summary.tool_call_count == 1


@pytest.mark.parametrize("by_hand", [False, True], ids=["an agent", "tools called by hand"])
def test_langchain(by_hand, wire, recording, tracing):
    from langchain.agents import create_agent

    wire.add(*(ANSWERS["chat"](said, False) for said in SCRIPT))
    model, messages = model_for("openai", wire), [("system", SYSTEM), ("user", QUESTION)]
    with recording() as seen:
        for _ in SCRIPT if by_hand else ():
            messages.append(answer := model.bind_tools([stock, price]).invoke(messages))
            messages += [
                {"role": "tool", "tool_call_id": c["id"], "content": RESULTS[c["name"]]} for c in answer.tool_calls
            ]
        if not by_hand:
            create_agent(model, [stock, price]).invoke({"messages": messages})
    assert_each_tool_is_there_once(seen, tracing, inferred=by_hand)
