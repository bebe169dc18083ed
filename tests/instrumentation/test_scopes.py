"""`run`, `session`, `task`, the call helpers and sub-agents' status reports."""

import asyncio
from contextlib import suppress

import pytest
from opentelemetry import trace

from spanledger.instrumentation import instrument, model_call, record_subagent, run, session, task, tool_call
from spanledger.ledger import BadInput


def spend(tokens=100, **options):
    with model_call("gpt-5-mini", provider="openai", **options) as call:
        call.usage(input_tokens=tokens, output_tokens=0, cached_input_tokens=0)


def rows(tracing):
    assert tracing.flush()
    return tracing.ledger.run_usage("r").items


class Clock:
    now = 1000.0

    def __call__(self):
        return self.now

    def advance(self, ms):
        self.now += ms / 1000


def test_scopes_as_decorators_of_every_kind_of_function(tracing):
    @task("plain")
    def plain():
        spend(1)

    @task("coroutine")
    async def coroutine():
        await asyncio.sleep(0)
        spend(2)

    @task("generator")
    def generator():
        yield
        spend(3)

    @task("async generator")
    async def async_generator():
        yield
        spend(4)

    @run("r")
    @session("s")
    async def main():
        plain()
        await asyncio.gather(coroutine(), coroutine())
        for _ in generator():
            plain()  # between items, the generator's task is not current
        async for _ in async_generator():
            pass

    asyncio.run(main())
    found = rows(tracing)
    assert [row.total_tokens for row in found] == [1, 2, 2, 3, 1, 4]
    assert ({row.session_id for row in found}, len({row.trace_id for row in found})) == ({"s"}, 6)


def test_a_task_joins_the_applications_span_and_stamps_all_below_it(tracing, exported):
    tracer = trace.get_tracer("app")
    with (
        run("r"),
        session("s"),
        tracer.start_as_current_span("request") as request,
        task("a.py", subject_id=7, tags={"team": "x"}) as current,
        tracer.start_as_current_span("query"),
    ):
        spend()
    (row,) = rows(tracing)
    assert (row.task_id, row.subject_id, row.tags) == (current.task_id, "7", {"team": "x"})
    assert int(row.trace_id, 16) == request.get_span_context().trace_id
    query = next(span.attributes for span in exported.get_finished_spans() if span.name == "query")
    assert [query[name] for name in ("spanledger.run.id", "gen_ai.conversation.id", "spanledger.task.subject")] == [
        "r",
        "s",
        "a.py",
    ]


def test_outcomes(tracing):
    async def times_out():
        async with task(timeout=0.01):
            spend()
            await asyncio.sleep(30)

    with run("r"):
        with task() as current:
            current.skip("empty")
        with task() as current:
            current.fail("no summary", diagnostic_code="summary_failed")
        with pytest.raises(TimeoutError):
            asyncio.run(times_out())
        with suppress(asyncio.CancelledError), task():
            raise asyncio.CancelledError
    assert [
        (row.status, row.diagnostic_code, row.total_tokens, row.error_message or row.skip_reason)
        for row in rows(tracing)
    ] == [
        ("skipped", None, 0, "empty"),
        ("failed", "summary_failed", 0, "no summary"),
        ("failed", "agent_timeout", 100, "The task took longer than 0.01 s."),
        ("cancelled", None, 0, None),
    ]


def test_a_run_and_its_task_are_open_until_they_end(tracing):
    with suppress(KeyError), run("r"):
        with task("a.py"):
            spend()
            (row,) = rows(tracing)
            during = tracing.ledger.run_summary("r")
        raise KeyError("config")
    assert (row.status, row.subject_path, row.total_tokens) == ("open", "a.py", 100)
    assert (during.status, during.gaps.open_runs, during.gaps.open_tasks, during.ended_at) == ("open", 1, 1, None)
    assert tracing.flush()
    after = tracing.ledger.run_summary("r")
    assert (after.status, after.error_message, after.complete) == ("failed", "KeyError: 'config'", True)
    with run("r"):
        pass
    assert tracing.flush()
    assert tracing.ledger.run_summary("r").status == "completed"


def test_misuse_is_named():
    for misuse in (lambda: run(""), lambda: session(None), lambda: task(timeout=0), lambda: task(print)):
        with pytest.raises(BadInput):
            misuse()
    with pytest.raises(BadInput, match="async with"), task(timeout=1):
        pass


def test_exact_times_with_an_injected_clock(tracing):
    clock, rounds = Clock(), []
    tracing = instrument(clock=clock, on_round=rounds.append)

    async def lookup(started):
        async with tool_call("lookup"):
            await started.wait()

    async def turn():
        async with task() as current:
            with model_call("gpt-5-mini", provider="openai") as call:
                clock.advance(50)
                call.stream_item()
                clock.advance(73)
                call.stream_item("Hello")
                clock.advance(333)
                call.usage(input_tokens=10, cached_input_tokens=5)
                call.stream_item()
                call.usage(output_tokens=20)  # trails the last text
                call.requested_tool("lookup")
            started = asyncio.Event()
            tools = asyncio.gather(*(lookup(started) for _ in range(3)))
            await asyncio.sleep(0)
            clock.advance(200)
            started.set()
            await tools
            return current.task_id

    with session("s"):
        task_id = asyncio.run(turn())
    assert tracing.flush()
    usage = tracing.ledger.session_usage("s")
    assert (usage.session.wall_time_ms, usage.session.elapsed_ms, usage.session.call_count) == (656, 456, 4)
    assert [(call.ttft_ms, call.elapsed_ms, call.tool_latency_ms, call.total_tokens) for call in usage.calls] == [
        (50, 456, None, 30),
        *[(None, None, 200, 0)] * 3,
    ]
    (message,) = rounds
    assert message == {
        "type": "round_stats",
        "round_index": 1,
        "ttft_ms": 123,
        "elapsed_ms": 456,
        "prompt_tokens": 10,
        "completion_tokens": 20,
        "total_tokens": 30,
        "cached_tokens": 5,
        "had_event": True,
        "task_id": task_id,
        "round_id": message["round_id"],
    }


def test_a_stream_that_fails_keeps_what_it_had_reported(tracing):
    with (
        run("r"),
        suppress(ConnectionError),
        task(),
        model_call("gpt-5-mini", messages=[{"role": "user", "content": "Hi"}]) as call,
    ):
        call.usage(input_tokens=40)
        call.stream_item("Hel")
        raise ConnectionError
    (row,) = rows(tracing)
    assert (row.total_input_tokens, row.total_output_tokens, row.gaps.cut_off_calls) == (40, None, 1)
    assert [step.content for step in row.steps] == ["Hi", "Hel"]


def test_an_exception_in_on_round_reaches_nobody(tracing, caplog):
    seen = []
    tracing = instrument(on_round=lambda message: seen.append(message["round_index"]) or 1 / 0)
    with run("r"), task():
        spend()
        spend(call_kind="argument_fallback")
        spend(operation="embeddings")
        spend()
    assert (rows(tracing)[0].llm_step_count, seen, caplog.text.count("on_round raised")) == (4, [1, 2], 1)


def records(tracing):
    assert tracing.flush()
    return tracing.ledger.session_usage("s").subagents


def test_status_reports_update_one_record(tracing):
    with run("r"), session("s"), task():
        record_subagent(
            tool_call_id="c",
            name="scout",
            model="",
            total_tokens=0,
            duration_ms=0,
            tool_use_count=0,
            agent_status="async_launched",
        )
        (early,) = records(tracing) if spend() is None else ()
        record_subagent(
            tool_call_id="c", tool_status="running", agent_status="completed", total_tokens=900, duration_ms=-5
        )
        (running,) = records(tracing)
        record_subagent(tool_call_id="c", tool_status="success")
        (settled,) = records(tracing)
        record_subagent(tool_call_id="c", tool_status="running", agent_status="odd")
        record_subagent(tool_call_id="c", execution_id="second", tool_status="failed")
    assert (early.model, early.total_tokens, early.duration_ms, early.tool_use_count, early.settled_at) == (
        None,
        None,
        None,
        0,
        None,
    )
    assert (running.name, running.total_tokens, running.duration_ms, running.settled_at) == ("scout", 900, None, None)
    late, second = records(tracing)
    assert settled.settled_at is not None
    assert (late.tool_status, late.agent_status, late.settled_at, second.execution_id) == (
        "success",
        "odd",
        settled.settled_at,
        "second",
    )
    (row,) = rows(tracing)
    assert (row.total_tokens, row.gaps.subagents_without_calls, tracing.counters.anomalous_value) == (100, 1, 1)


def test_a_status_report_for_a_sub_agent_whose_calls_were_seen_is_no_gap(tracing):
    operation = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "scout"}
    scout = trace.get_tracer("app").start_as_current_span("scout", attributes=operation)
    with run("r"), session("s"), task() as current, tool_call("delegate", tool_call_id="c"), scout:
        spend(900)
    record_subagent(session_id="s", task_id=current.task_id, tool_call_id="c", total_tokens=901, agent_status="done")
    (record,) = records(tracing)
    assert (record.total_tokens, record.agent_status, rows(tracing)[0].complete) == (900, "done", True)


def test_a_status_report_without_identity_writes_nothing(tracing, exported):
    assert record_subagent(tool_call_id="c", task_id="t") is None
    record_subagent(session_id="s", task_id="t", tool_call_id="")
    record_subagent(session_id="s", tool_call_id="c", total_tokens=object())
    assert (tracing.counters.skipped_no_identity, exported.get_finished_spans()) == (3, ())


def test_a_stale_status_report_lowers_no_figure_of_a_settled_record(tracing):
    with session("s"), task():
        record_subagent(tool_call_id="c", total_tokens=900, tool_status="completed")
        record_subagent(tool_call_id="c", total_tokens=100, tool_status="running")
    assert [(one.total_tokens, one.tool_status) for one in records(tracing)] == [(900, "completed")]


@pytest.mark.parametrize("again", [{"metric_key": "k"}, {"deduplicated_from": "k"}])
def test_a_replayed_turn_lists_no_second_sub_agent(again, tracing):
    for options in ({"metric_key": "k"}, again):
        with session("s"), task():
            spend(**options)
            record_subagent(tool_call_id="c", total_tokens=900)
    assert len(records(tracing)) == 1


def test_a_fallback_inside_an_open_call_is_a_call_of_its_own(tracing):
    with run("r"), task(), model_call("gpt-5-mini", provider="openai") as call:
        spend(100, call_kind="argument_fallback")
        call.usage(input_tokens=100, output_tokens=0)
    assert rows(tracing)[0].total_tokens == 200


@pytest.mark.parametrize("text", [b"hi", {"delta": "hi"}, [{"type": "text", "text": "hi"}]])
def test_text_of_another_type_costs_no_usage(text, tracing):
    with run("r"), task(), model_call("gpt-5-mini") as call:
        call.stream_item(text)
        call.usage(input_tokens=7, output_tokens=1)
    assert rows(tracing)[0].total_tokens == 8


def test_a_second_call_of_instrument_keeps_the_first_handle_true(tracing):
    assert instrument(content=False) is tracing
    with run("r"), task():
        spend()
    assert rows(tracing)[0].total_tokens == 100


@pytest.mark.parametrize("setting", [{"content": "false"}, {"export_content": "no"}, {"prices": 5}])
def test_a_setting_of_the_wrong_type_is_named(setting, tracing):
    with pytest.raises(BadInput, match=next(iter(setting))):
        instrument(**setting)
