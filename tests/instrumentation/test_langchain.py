"""Real agents on real clients give the provider's bill."""

import asyncio
import gc
import logging
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from langchain.agents import create_agent
from langchain_core.caches import InMemoryCache
from langchain_core.output_parsers import StrOutputParser
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt
from opentelemetry import trace
from pydantic import BaseModel, ValidationError

from spanledger.instrumentation import extract_full_trace_from_state, instrument, record_subagent, run, session, task
from tests.support.agents import QUESTION, agent_for, assert_equals_bill, conversation, model_for, stock
from tests.support.provider import Reply, ToolCall, Usage

APIS = ["openai", "anthropic", "gemini"]


async def drain(stream):
    return [item async for item in stream]


WAYS = {
    "invoke": lambda agent: agent.invoke(QUESTION),
    "stream": lambda agent: list(agent.stream(QUESTION, stream_mode="messages")),
    "ainvoke": lambda agent: asyncio.run(agent.ainvoke(QUESTION)),
    "astream": lambda agent: asyncio.run(drain(agent.astream(QUESTION, stream_mode="messages"))),
}


@pytest.fixture(autouse=True)
def nothing_is_logged(caplog):
    yield
    ours = ("opentelemetry", "spanledger", "langchain_core", "asyncio")
    assert [
        one.getMessage()
        for one in caplog.get_records("call")
        if one.levelno >= logging.WARNING and one.name.startswith(ours)
    ] == []


def rows(tracing):
    assert tracing.flush()
    return tracing.ledger.run_usage("r").items


def summary(tracing):
    assert tracing.flush()
    return tracing.ledger.run_summary("r")


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("api", APIS)
def test_the_ledger_equals_the_bill(api, way, tracing, provider, exported):
    first, _ = conversation(api, scale=3)
    provider.add(*conversation(api, tools=2), first, Reply(status=400))
    agent = agent_for(provider, api, system_prompt="You keep a secret shop.")
    with run("r"):
        with task("good.py"):
            WAYS[way](agent)
        with pytest.raises(Exception, match="scripted failure"), task("bad.py"):
            WAYS[way](agent)

    total = summary(tracing)
    assert_equals_bill(total, provider)
    assert (total.tool_call_count, total.failed_llm_step_count, total.complete) == (3, 1, True)
    assert (total.wasted_tokens, dict(total.caveats)) == (4560, dict.fromkeys(dict(total.caveats), 0))
    good, bad = rows(tracing)
    assert [step.role for step in good.steps] == ["system", "human", "ai", "tool", "tool", "ai"]
    assert (good.steps[2].content, good.steps[5].content, good.steps[5].reasoning_tokens) == (
        "Let me look.",
        "There are twelve.",
        64,
    )
    assert [call.arguments for call in good.steps[2].tool_calls] == [{"item": "tea0"}, {"item": "tea1"}]
    assert {step.content_preview for step in good.steps[3:5]} == {"12 of tea0", "12 of tea1"}
    assert (bad.status, [step.role for step in bad.steps]) == ("failed", ["system", "human", "ai", "tool"])
    assert "scripted failure" in bad.error_message

    spans = {span.context.span_id: span for span in exported.get_finished_spans()}
    steps = [spans[span.parent.span_id] for span in spans.values() if span.name == "execute_tool stock"]
    assert [step.attributes["gen_ai.usage.reasoning.output_tokens"] for step in steps] == [32] * 3
    everything = str([dict(span.attributes) for span in spans.values()])
    assert not [text for text in ("secret", "twelve", "12 of") if text in everything]


def test_prompts_are_exported_when_chosen(tracing, provider, exported):
    instrument(export_content=True)
    provider.add(*conversation())
    agent_for(provider).invoke(QUESTION)
    assert any(
        "secret tea" in span.attributes.get("gen_ai.input.messages", "") for span in exported.get_finished_spans()
    )


def test_without_content_only_figures_are_kept(tracing, provider):
    tracing = instrument(content=False)
    provider.add(*conversation())
    with run("r"), task():
        agent_for(provider).invoke(QUESTION)
    (row,) = rows(tracing)
    assert_equals_bill(row, provider)
    assert [step.role for step in row.steps] == ["human", "ai", "tool", "ai"]
    assert not [text for text in ("tea", "twelve") if text in row.model_dump_json()]


def test_concurrent_tasks_and_batches_keep_their_own_calls(tracing, provider):
    agent = agent_for(provider, "anthropic")
    for n in range(1, 10):
        provider.add(*conversation("anthropic", scale=n, when=f"question-{n}."))

    def ask(n):
        return {"messages": [("user", f"question-{n}.")]}

    async def in_a_task(n):
        async with task(n):
            await agent.ainvoke(ask(n))

    async def together():
        await asyncio.gather(*map(in_a_task, (1, 2, 3)))

    def in_a_thread(n):
        with run("r"), task(n):
            agent.invoke(ask(n))

    with run("r"):
        asyncio.run(together())
        with task("batch"):
            agent.batch([ask(4), ask(5), ask(6)])
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(in_a_thread, (7, 8, 9)))
    billed = {str(n): 3200 * n for n in (1, 2, 3, 7, 8, 9)} | {"batch": 3200 * 15}
    assert {row.subject_path: row.total_input_tokens for row in rows(tracing)} == billed
    assert_equals_bill(summary(tracing), provider)


@pytest.mark.parametrize("what", ["graph", "model", "chain"])
@pytest.mark.parametrize("inside_a_task", [True, False])
def test_an_abandoned_stream_does_not_capture_the_next_task(what, inside_a_task, tracing, provider):
    model = model_for("openai", provider)
    # Sent all at once, a stream could reach the meter whole with its first chunk.
    provider.add(replace(conversation()[0], chunk_delay=0.1))
    streams = {
        "graph": lambda: agent_for(provider).stream(QUESTION),
        "model": lambda: model.stream("hello"),
        "chain": lambda: (model | StrOutputParser()).stream("hello"),
    }
    with run("r"):
        abandoned = streams[what]()
        if inside_a_task:
            with task("first"):
                next(abandoned)
            assert rows(tracing)[0].complete is (
                what == "graph"
            )  # a model's stream is still running, and may be billed
        else:
            next(abandoned)
        assert not trace.get_current_span().get_span_context().is_valid
        provider.add(*conversation(scale=2))
        with task("second"):
            del abandoned
            gc.collect()
            agent_for(provider).invoke(QUESTION)
    first, second = rows(tracing)
    assert (second.subject_path, second.total_input_tokens, second.complete) == ("second", 6400, True)
    assert first.trace_id != second.trace_id
    # A chain that is closed reads its model's stream to the end, so the meter sees the whole answer.
    assert (first.total_input_tokens, first.gaps.cut_off_calls) == ((None, 1) if what == "model" else (1500, 0))


def test_an_abandoned_async_stream_does_not_capture_the_next_task(tracing, provider):
    provider.add(conversation()[0], *conversation(scale=2))
    agent = agent_for(provider)

    async def main():
        async with task("first"):
            async for _ in agent.astream(QUESTION):
                break
        async with task("second"):
            await agent.ainvoke(QUESTION)

    with run("r"):
        asyncio.run(main())
    assert [(row.total_input_tokens, row.complete) for row in rows(tracing)] == [(1500, True), (6400, True)]


def test_seeding_random_loses_no_rows(tracing, provider):
    agent = agent_for(provider, "anthropic")
    with run("r"):
        for _ in range(3):
            random.seed(0)
            provider.add(*conversation("anthropic"))
            with task("same.py"):
                agent.invoke(QUESTION)
    assert len({row.trace_id for row in rows(tracing)}) == 3
    assert_equals_bill(summary(tracing), provider)


@pytest.mark.parametrize("api", ["openai", "anthropic"])
@pytest.mark.parametrize("streamed", [False, True])
def test_a_task_that_times_out_keeps_its_steps_and_says_what_may_be_missing(api, streamed, tracing, provider):
    slow = Reply("one two three", chunk_delay=2) if streamed else Reply("late", delay=30)
    provider.add(conversation(api)[0], slow)

    async def main():
        async with task("slow.py", timeout=30) as current:
            # Bring the deadline forward once the second request is under way, however slow this machine is.
            async with asyncio.timeout(None) as deadline:
                work = asyncio.ensure_future(
                    drain(agent.astream(QUESTION, stream_mode="messages" if streamed else "updates"))
                )
                while provider.pending:
                    await asyncio.sleep(0.01)
                deadline.reschedule(asyncio.get_running_loop().time() + 0.2)
                await work
            return current

    agent = agent_for(provider, api)
    with run("r"), pytest.raises(TimeoutError):
        asyncio.run(main())
    (row,) = rows(tracing)
    assert (row.status, row.diagnostic_code, row.llm_step_count, row.failed_llm_step_count) == (
        "failed",
        "agent_timeout",
        1,
        1,
    )
    assert {name: count for name, count in row.gaps if count} == {"cut_off_calls": 1}
    assert [step.role for step in row.steps][:3] == ["human", "ai", "tool"]
    assert row.total_input_tokens in (1500, 1510)  # Anthropic reports the input as a stream begins


def test_an_answer_from_langchains_cache_is_marked_and_free(tracing, provider, exported):
    provider.add(conversation()[1])
    model = model_for("openai", provider, cache=InMemoryCache())
    with run("r"), task():
        assert model.invoke("hello").content == model.invoke("hello").content
    (row,) = rows(tracing)
    assert_equals_bill(row, provider)
    assert [call.status for call in tracing.ledger.task(row.task_id).calls] == ["answered", "cache_hit"]
    chats = [span for span in exported.get_finished_spans() if span.name == "ChatOpenAI.chat"]
    assert [span.attributes["spanledger.cache_hit"] for span in chats] == [False, True]


def test_a_stream_without_usage_says_how_to_get_it(tracing, provider):
    provider.add(Reply("hi"))
    with run("r"), task():
        list(model_for("openai", provider, stream_usage=False).stream("hello"))
    total = summary(tracing)
    assert (total.total_tokens, total.llm_step_count, total.complete) == (None, 1, False)
    assert "stream_usage=True" in total.advice[0].message


def test_reported_zeros_stay_zeros(tracing, provider):
    provider.add(Reply("", usage=Usage(7, 0)))
    with run("r"), task():
        model_for("openai", provider).invoke("hello")
    (row,) = rows(tracing)
    assert (row.total_input_tokens, row.total_output_tokens, row.complete) == (7, 0, True)


@pytest.mark.parametrize("api", APIS)
def test_the_state_gives_the_same_totals_and_steps(api, tracing, provider):
    provider.add(*conversation(api))

    def stock(item: str) -> str:
        """A long answer."""
        return item * 1000

    with run("r"), task():
        state = agent_for(provider, api, [stock]).invoke(QUESTION)
    extracted, (row,) = extract_full_trace_from_state(state).model_dump(), rows(tracing)
    assert extracted == row.model_dump(include=set(extracted))
    assert (extracted["total_tokens"], len(extracted["steps"][2]["content_preview"])) == (3350, 2000)


def test_turns_on_one_thread_hold_only_their_own_messages(tracing, provider):
    provider.add(*conversation(), Reply("Still twelve."))
    agent, thread = agent_for(provider, checkpointer=InMemorySaver()), {"configurable": {"thread_id": "t-1"}}
    for question in (QUESTION, {"messages": [("user", "And now?")]}):
        with task():
            agent.invoke(question, thread)
    assert tracing.flush()
    assert_equals_bill(tracing.ledger.session_usage("t-1").session, provider)
    assert [step.content for step in tracing.ledger.run_usage("t-1").items[1].steps] == ["And now?", "Still twelve."]


@pytest.mark.parametrize("how", ["in a tool", "at a breakpoint"])
def test_an_interrupt_is_no_failure(how, tracing, provider):
    def stock(item: str) -> str:
        """Asks first."""
        return interrupt("May I?") if how == "in a tool" else item

    provider.add(*conversation())
    agent = agent_for(
        provider, tools=[stock], checkpointer=InMemorySaver(), interrupt_before=[] if how == "in a tool" else ["tools"]
    )
    with run("r"):
        for message in (QUESTION, Command(resume="yes") if how == "in a tool" else None):
            with task():
                agent.invoke(message, {"configurable": {"thread_id": "t"}})
    assert [row.status for row in rows(tracing)] == ["interrupted", "completed"]
    assert_equals_bill(summary(tracing), provider)


def test_a_sub_agent_is_listed_counted_once_and_never_a_round(tracing, provider):
    rounds = []
    tracing = instrument(on_round=rounds.append)
    warehouse = create_agent(model_for("anthropic", provider), [stock], name="warehouse")

    def delegate(question: str) -> str:
        """Ask the warehouse."""
        for _ in warehouse.stream({"messages": [("user", question)]}):
            tracing.flush()  # its calls are stored while all their ancestors are still open
        return "twelve"

    ask = Reply(tool_calls=(ToolCall("delegate", {"question": "tea?"}, id="d1"),))
    provider.add(ask, *conversation("anthropic"), Reply("Twelve."))
    with run("r"), session("s"), task():
        agent_for(provider, tools=[delegate], name="front").invoke(QUESTION)
    detail = tracing.ledger.task(rows(tracing)[0].task_id)
    assert_equals_bill(detail, provider)
    (record,) = detail.subagents
    assert (record.name, record.model, record.tool_call_id) == ("warehouse", "claude-sonnet-4-5-20250929", "call_d1")
    assert (record.total_tokens, record.tool_use_count, record.tool_status) == (3350, 1, "completed")
    assert [call.agent for call in detail.calls] == ["front", "front", "warehouse", "warehouse", "warehouse", "front"]
    assert [(one["type"], one["round_index"], one["had_event"]) for one in rounds] == [
        ("round_stats", 1, True),
        ("round_stats", 2, False),
    ]


def test_two_times_to_first_token_from_a_stream(tracing, provider):
    now, rounds = [0.0], []
    tracing = instrument(clock=lambda: now[0], on_round=rounds.append)
    provider.add(Reply("Hello there"), Reply(tool_calls=(ToolCall("stock"),)))
    with session("s"), task():
        for _ in range(2):
            for _ in model_for("openai", provider).stream("hi"):
                now[0] += 0.1  # the first chunk holds only the role
    assert tracing.flush()
    assert [call.ttft_ms for call in tracing.ledger.session_usage("s").calls] == [0, 0]
    assert [one["ttft_ms"] for one in {one["round_id"]: one for one in rounds}.values()] == [100, None]


def test_a_structured_answer_that_does_not_validate_is_billed(tracing, provider):
    class Count(BaseModel):
        n: int

    provider.add(Reply('{"n": "many"}', usage=Usage(2000, 50, 1024, 0, 32)))
    with run("r"), pytest.raises(ValidationError), task():
        model_for("openai", provider).with_structured_output(Count).invoke("How many?")
    assert_equals_bill(summary(tracing), provider)
    assert summary(tracing).complete


def test_a_metric_key_on_a_whole_agent_counts_its_calls_and_not_their_replay(tracing, provider):
    for _ in range(2):
        provider.add(*conversation(tools=2))
        with run("r"), session("s"), task():
            agent_for(provider).invoke(QUESTION, {"metadata": {"spanledger.metric_key": "turn-1"}})
    totals = summary(tracing)
    assert (totals.task_count, totals.total_input_tokens, totals.tool_call_count) == (1, 1500 + 1700, 2)


def test_an_interrupts_payload_stays_off_exported_spans(tracing, provider, exported):
    def stock(item: str) -> str:
        """Asks first."""
        return interrupt(f"May I look for {item}?")

    provider.add(conversation()[0])
    with run("r"), task():
        agent = agent_for(provider, tools=[stock], checkpointer=InMemorySaver())
        agent.invoke(QUESTION, {"configurable": {"thread_id": "s"}})
    assert rows(tracing)[0].status == "interrupted"
    assert not [span.name for span in exported.get_finished_spans() if "tea0" in span.to_json()]


def test_a_status_report_takes_its_session_from_the_thread_id(tracing, provider):
    def stock(item: str) -> str:
        """Delegates."""
        record_subagent(tool_call_id="c", total_tokens=900)
        return "asked"

    provider.add(*conversation())
    with task():
        agent_for(provider, tools=[stock]).invoke(QUESTION, {"configurable": {"thread_id": "s"}})
    assert tracing.flush()
    assert [one.total_tokens for one in tracing.ledger.session_usage("s").subagents] == [900]
