"""Agents that a seller runs. Their usage is read wherever an answer states it, and counted once."""

import pytest

from spanledger.instrumentation import BudgetExceeded, model_call
from tests.support.answers import PROMPT
from tests.support.clients import anthropic_at, bedrock_at, openai_at
from tests.support.wire import amazon_frames, events, whole

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

SAY = [{"type": "user.message", "content": [{"type": "text", "text": PROMPT}]}]


def tokens(seen):
    return seen.summary.total_input_tokens, seen.summary.total_output_tokens


def counts(steps):
    """At Haiku's $1, $0.10 and $5, each step costs $0.0017."""
    return {"input_tokens": 1000 * steps, "cache_read_input_tokens": 2000 * steps, "output_tokens": 100 * steps}


def session(id, steps, **agent):
    return {
        "type": "session",
        "id": id,
        "agent": {"model": {"id": "claude-haiku-4-5"}, **agent},
        "usage": counts(steps),
    }


def step(number):
    return {"type": "span.model_request_end", "id": f"sevt_{number}", "model_usage": counts(1)}


def total(steps):
    return {"type": "session.usage", "id": f"sevt_total_{steps}", "usage": counts(steps)}


def test_steps_and_running_totals_are_counted_once_however_they_arrive(wire, recording, warnings):
    sessions = anthropic_at(wire.url).beta.sessions
    wire.add(whole(session("s1", 0)), whole({"data": []}), events([step(1), total(1), step(2), total(2)]))
    wire.add(whole(session("s1", 3)), whole({"data": [step(1), {"text": "x" * 20_000}, step(2), step(3), step(4)]}))
    wire.add(whole(session("s1", 4)))
    with recording() as seen:
        sessions.create(agent="a1", environment_id="e1")
        sessions.events.send("s1", events=SAY)
        assert len(list(sessions.events.stream("s1"))) == 4
        assert seen.task.cost_usd == pytest.approx(0.0034)
        sessions.retrieve("s1")
        sessions.events.list("s1")
        assert seen.task.cost_usd == pytest.approx(0.0068)
        sessions.retrieve("s1")
    assert (tokens(seen), seen.cost, seen.flags) == ((12_000, 400), 0.0068, {"unread_usage": 2})
    assert warnings() == []


def test_a_spent_budget_stops_the_next_turn_but_no_read_or_interrupt(wire, recording):
    sessions = anthropic_at(wire.url).beta.sessions
    wire.add(whole(session("s2", 0)), whole(session("s2", 1)), whole({}), whole(session("s2", 1)))
    with recording(max_cost=0.001) as seen:
        sessions.create(agent="a1", environment_id="e1")
        sessions.retrieve("s2")
        with pytest.raises(BudgetExceeded):
            sessions.events.send("s2", events=SAY)
        sessions.events.send("s2", events=[{"type": "user.interrupt"}])
        sessions.retrieve("s2")
    assert (len(wire.requests), seen.cost, seen.flags) == (4, 0.0017, {"unread_usage": 1})


def test_the_task_that_submitted_the_work_pays_for_it(wire, recording, tracing):
    sessions = anthropic_at(wire.url).beta.sessions
    wire.add(whole(session("s3", 0)), whole(session("s3", 1)))
    with recording() as submitting:
        sessions.create(agent="a1", environment_id="e1")
    with recording() as reading:
        sessions.retrieve("s3")
    assert (submitting.task.cost_usd, reading.cost, reading.flags) == (pytest.approx(0.0017), 0, {})
    assert tracing.ledger.run_summary(submitting.run_id).estimated_cost_usd == pytest.approx(0.0017)


def test_of_a_session_that_began_elsewhere_only_the_new_steps_count(wire, recording):
    sessions = anthropic_at(wire.url).beta.sessions
    wire.add(whole(session("s4", 50)), whole({}), events([step(51), total(51)]), whole(session("s4", 51)))
    with recording() as seen:
        sessions.retrieve("s4")
        sessions.events.send("s4", events=SAY)
        list(sessions.events.stream("s4"))
        sessions.retrieve("s4")
    assert (tokens(seen), seen.cost, seen.flags) == ((3000, 100), 0.0017, {"unread_usage": 1})


def test_a_turn_in_a_model_call_is_left_to_it_and_the_next_is_priced(wire, recording):
    sessions = anthropic_at(wire.url).beta.sessions
    wire.add(whole(session("s10", 0)), whole({}), events([step(1)]), whole({}), events([step(1), step(2), total(2)]))
    with recording() as seen:
        sessions.create(agent="a1", environment_id="e1")
        with model_call("claude-haiku-4-5", provider="anthropic") as call:
            sessions.events.send("s10", events=SAY)
            list(sessions.events.stream("s10"))
            call.usage(input_tokens=3000, cached_input_tokens=2000, cache_write_tokens=0, output_tokens=100)
        sessions.events.send("s10", events=SAY)
        list(sessions.events.stream("s10"))
    assert (tokens(seen), seen.cost, seen.flags) == ((6000, 200), 0.0034, {"unread_usage": 2})


def test_lists_archiving_and_threads_state_usage_too(wire, recording):
    sessions = anthropic_at(wire.url).beta.sessions
    wire.add(whole(session("s11", 0)), events([step(1)]))
    wire.add(whole({"data": [session("another's", 9), session("s11", 2)]}), whole(session("s11", 3)))
    with recording(max_cost=0.001) as seen:
        sessions.create(agent="a1", environment_id="e1")
        list(sessions.threads.events.stream("t1", session_id="s11"))
        sessions.list()
        sessions.archive("s11")
    assert (seen.calls, seen.cost, seen.flags) == ((3, 0), 0.0051, {"unread_usage": 1})


def test_a_total_that_adds_only_searches_lacks_no_tokens(wire, recording):
    sessions = anthropic_at(wire.url).beta.sessions
    searched = {**session("s12", 1), "usage": {**counts(1), "server_tool_use": {"web_search_requests": 3}}}
    wire.add(whole(session("s12", 1)), whole(searched))
    with recording() as seen:
        sessions.create(agent="a1", environment_id="e1")
        sessions.retrieve("s12")
    assert (tokens(seen), seen.cost, seen.flags) == ((3000, 100), 0.0017 + 0.03, {"unread_usage": 1})


def test_a_total_of_many_requests_gets_no_long_context_rate(wire, recording):
    state = session("s9", 0, model={"id": "claude-sonnet-4-5"})
    wire.add(whole(state), whole({**state, "usage": {"input_tokens": 900_000, "output_tokens": 50_000}}))
    sessions = anthropic_at(wire.url).beta.sessions
    with recording() as seen:
        sessions.create(agent="a1", environment_id="e1")
        sessions.retrieve("s9")
    assert (seen.cost, seen.task.cost_usd) == (0.9 * 3 + 0.05 * 15, seen.cost)


def test_the_tokens_of_subagents_borrow_no_price(wire, recording):
    sessions = anthropic_at(wire.url).beta.sessions
    wire.add(whole(session("s5", 0, multiagent={"type": "coordinator"})), events([step(1)]))
    wire.add(events([step(2)]), whole(session("s5", 3)))
    with recording() as seen:
        sessions.create(agent="a1", environment_id="e1")
        list(sessions.events.stream("s5"))
        list(sessions.threads.events.stream("t1", session_id="s5"))
        sessions.retrieve("s5")
    assert (tokens(seen), seen.cost, seen.flags) == ((9000, 300), 0.0017, {"unread_usage": 1, "unpriced_calls": 2})


def test_a_model_call_around_the_submission_reports_the_work_itself(wire, recording):
    sessions = anthropic_at(wire.url).beta.sessions
    wire.add(whole(session("s6", 0)), whole(session("s6", 1)))
    with recording() as seen, model_call("claude-haiku-4-5", provider="anthropic") as call:
        sessions.create(agent="a1", environment_id="e1")
        sessions.retrieve("s6")
        call.usage(input_tokens=6000, cached_input_tokens=4000, cache_write_tokens=0, output_tokens=200)
    assert (tokens(seen), seen.cost, seen.flags) == ((6000, 200), 0.0034, {})


def test_openais_sessions(wire, recording):
    def usage(turns):  # at gpt-5-mini's $0.25, $0.025 and $2, each turn costs $0.0005
        cached = {"cached_tokens": 2000 * turns}
        return {"input_tokens": 3000 * turns, "input_tokens_details": cached, "output_tokens": 100 * turns}

    state = {"id": "s7", "object": "agent.session", "agent": {"model": "gpt-5-mini"}}
    turn = {"id": "t1", "object": "agent.session.turn", "status": "completed", "usage": usage(1)}
    stream = [
        {"type": "agent.session.created", "session": state},
        *[{"type": "agent.session.turn.output_text.delta", "delta": "Tea"}] * 4,
        {"type": "agent.session.turn.completed", "turn": turn, "usage": usage(1)},
        {"type": "agent.session.idle", "session": {**state, "usage": usage(1)}},
    ]
    wire.add(events(stream), whole(turn), whole({**state, "usage": usage(2)}), whole({**state, "usage": usage(2)}))
    sessions = openai_at(wire.url).beta.agents.sessions
    with recording() as seen:
        list(sessions.create(agent_id="a1", environment={"type": "none"}, input=PROMPT, stream=True))
        sessions.turns.retrieve("t1", session_id="s7")
        assert seen.task.cost_usd == pytest.approx(0.0005)
        sessions.retrieve("s7")
        sessions.retrieve("s7")
    assert (tokens(seen), seen.cost, seen.flags) == ((6000, 200), 0.001, {"unread_usage": 1})


def test_an_evaluation(wire, recording):
    run = {"id": "evalrun_1", "object": "eval.run", "model": "gpt-5-mini", "status": "queued"}
    used = {"model_name": "gpt-5-mini", "prompt_tokens": 3000, "cached_tokens": 2000, "completion_tokens": 100}
    wire.add(whole(run), *[whole({**run, "status": "completed", "per_model_usage": [used]})] * 2)
    runs = openai_at(wire.url).evals.runs
    with recording() as seen:
        runs.create("e1", data_source={"type": "jsonl"})
        for _ in range(2):
            runs.retrieve("evalrun_1", eval_id="e1")
    assert (seen.cost, seen.flags) == (0.0005, {"unread_usage": 1})


def test_bedrocks_agents(wire, recording):
    def trace(**part):
        return "trace", {"trace": {"orchestrationTrace": part}}

    asked = trace(modelInvocationInput={"foundationModel": "amazon.nova-pro-v1:0"})
    answered = trace(modelInvocationOutput={"metadata": {"usage": {"inputTokens": 1000, "outputTokens": 100}}})
    wire.add(amazon_frames([asked, answered, asked, answered, asked, answered, ("chunk", {"bytes": "VGVh"})]))
    agents = bedrock_at(wire.url, service="bedrock-agent-runtime")
    with recording() as seen:
        answer = agents.invoke_agent(agentId="a1", agentAliasId="a2", sessionId="s8", inputText=PROMPT)
        assert len(list(answer["completion"])) == 7
    assert (seen.calls, seen.cost, seen.flags) == ((3, 0), 3 * (0.0008 + 0.00032), {"unread_usage": 1})


def test_agentcores_harness(wire, recording):
    used = "metadata", {"usage": {"inputTokens": 1000, "outputTokens": 100}, "metrics": {"latencyMs": 1}}
    wire.add(amazon_frames([("messageStop", {"stopReason": "tool_use"}), used] * 2))
    model = {"bedrockModelConfig": {"modelId": "amazon.nova-pro-v1:0"}}
    core = bedrock_at(wire.url, service="bedrock-agentcore")
    with recording() as seen:
        list(core.invoke_harness(harnessArn="arn", runtimeSessionId="s" * 40, messages=[], model=model)["stream"])
    assert (seen.calls, seen.cost, seen.flags) == ((2, 0), 2 * (0.0008 + 0.00032), {"unread_usage": 1})


RUN_USAGE = {"prompt_tokens": 3000, "completion_tokens": 100, "prompt_token_details": {"cached_tokens": 2000}}
RUN_COST = 0.002 + 0.001 + 0.0008  # gpt-4.1, at $2, $0.50 and $8


def run(id, status, **more):
    usage = RUN_USAGE if status == "completed" else None
    return {"id": id, "object": "thread.run", "model": "gpt-4.1", "status": status, "usage": usage, **more}


def test_an_assistants_run_is_exact_once_its_end_is_fetched(wire, recording):
    id = "run_0123456789abcdefghijklmn"
    wire.add(*(whole(run(id, status)) for status in ("queued", "requires_action", "queued", "completed", "completed")))
    runs = openai_at(wire.url).beta.threads.runs
    with recording(max_cost=0.001) as seen:
        runs.create("t1", assistant_id="a1")
        runs.retrieve(id, thread_id="t1")
        runs.submit_tool_outputs(id, thread_id="t1", tool_outputs=[])
        for _ in range(2):
            runs.retrieve(id, thread_id="t1")
        with pytest.raises(BudgetExceeded):
            runs.create("t1", assistant_id="a1")
    assert (seen.calls, seen.cost, seen.task.cost_usd, seen.flags) == ((1, 0), RUN_COST, seen.cost, {})


def test_a_list_or_a_cancel_ends_the_runs_of_this_process_and_old_runs_are_free(wire, recording):
    *ids, old = (f"run_{number}0123456789abcdefghijklm" for number in range(4))
    listed = whole({"object": "list", "data": [run(id, "completed") for id in (old, *ids[:2])]})
    wire.add(*(whole(run(id, "queued")) for id in ids), listed, listed)
    wire.add(whole(run(ids[2], "cancelled", usage=RUN_USAGE)), whole(run(old, "completed")))
    runs = openai_at(wire.url).beta.threads.runs
    with recording() as seen:
        for _ in ids:
            runs.create("t1", assistant_id="a1")
        runs.list("t1")
        runs.list("t1")
        runs.cancel(ids[2], thread_id="t1")
        runs.retrieve(old, thread_id="t1")
    assert (seen.calls, seen.cost, seen.task.cost_usd, seen.flags) == ((3, 0), 3 * RUN_COST, seen.cost, {})


def test_a_run_that_failed_before_it_used_anything_is_free(wire, recording, warnings):
    nothing = {"usage": {"prompt_tokens": 0, "completion_tokens": 0}, "last_error": {"code": "rate_limit_exceeded"}}
    polled, streamed = (f"run_{number}0123456789abcdefghijklm" for number in "ab")
    wire.add(whole(run(polled, "queued")), whole(run(polled, "failed", **nothing)))
    wire.add(events([run(streamed, "queued"), run(streamed, "failed", **nothing)], done=True))
    runs = openai_at(wire.url).beta.threads.runs
    with recording(max_cost=1) as seen:
        runs.create_and_poll(thread_id="t1", assistant_id="a1", poll_interval_ms=1)
        list(runs.create("t1", assistant_id="a1", stream=True))
    assert (seen.calls, seen.cost, seen.flags, warnings()) == ((0, 2), 0, {}, [])


def test_a_streamed_run_counts_without_its_steps(wire, recording):
    id = "run_1123456789abcdefghijklmn"
    its_step = {"id": "step_1", "object": "thread.run.step", "status": "completed", "usage": RUN_USAGE}
    stream = events([run(id, "queued"), its_step, run(id, "completed")], done=True)
    wire.add(stream, whole(run(id, "completed")))
    runs = openai_at(wire.url).beta.threads.runs
    with recording() as seen:
        list(runs.create("t1", assistant_id="a1", stream=True))
        runs.retrieve(id, thread_id="t1")
    assert (seen.calls, seen.cost, seen.task.cost_usd, seen.flags) == ((1, 0), RUN_COST, seen.cost, {})


def test_a_run_may_go_on_from_within_its_own_stream(wire, recording):
    id = "run_2123456789abcdefghijklmn"
    first = events([*[run(id, "in_progress")] * 4, run(id, "requires_action")], done=True)
    wire.add(first, events([run(id, "completed")], done=True))
    runs = openai_at(wire.url).beta.threads.runs
    with recording() as seen:
        stream = runs.create("t1", assistant_id="a1", stream=True)
        for _ in range(5):
            next(stream)
        list(runs.submit_tool_outputs(id, thread_id="t1", tool_outputs=[], stream=True))
        list(stream)
    assert (seen.calls, seen.cost, seen.task.cost_usd, seen.flags) == ((1, 0), RUN_COST, seen.cost, {})


@pytest.mark.parametrize(
    "answer", [run("run_2", "queued"), run("run_3", "completed", tools=[{"type": "code_interpreter"}])]
)
def test_a_run_that_is_never_fetched_or_has_hosted_tools_keeps_a_gap(answer, wire, recording):
    wire.add(whole(answer))
    with recording() as seen:
        openai_at(wire.url).beta.threads.create_and_run(assistant_id="a1")
    assert seen.flags["unread_usage"] == 1
    assert any("Assistants run" in advice.message for advice in seen.summary.advice)
