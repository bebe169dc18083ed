"""Duplicates become one call, and calls that only look alike stay apart."""

import itertools

import pytest

from tests.support.spans import SDK, Span, agent, chat, task, tool

CLAUDE = {"model": "claude-sonnet-4-5", "provider": "anthropic"}


def bill(ledger):
    summary = ledger.run_summary("r")
    return summary.llm_step_count, summary.total_input_tokens, summary.total_output_tokens


def test_the_sdk_wins_and_each_span_gives_its_best_fields(send, ledger):
    root = agent(name="support")
    outer = chat(root, 10, 30, (100, 11), id="m1", more={"gen_ai.usage.cache_creation.input_tokens": 0}, **CLAUDE)
    inner = chat(
        root, 12, 28, (100, 10), id="m1", scope=SDK, more={"gen_ai.usage.cache_write.input_tokens": 40}, **CLAUDE
    )
    send(root, outer, inner)
    (call,) = ledger.task(ledger.run_usage("r").items[0].task_id).calls
    assert (call.output_tokens, call.cache_write_tokens, call.agent, call.elapsed_ms) == (10, 40, "support", 20)
    assert [(span.span_id, span.scope) for span in call.spans] == [(outer.span_id, "app"), (inner.span_id, SDK)]
    assert call.estimated_cost_usd == pytest.approx((60 * 3 + 40 * 3.75 + 10 * 15) / 1e6)


def test_three_spans_of_one_call(send, ledger):
    root = agent()
    middle = chat(root, 12, 28, scope="client")
    send(root, chat(root, 10, 30, scope="framework"), middle, chat(middle, 13, 27, scope=SDK))
    assert bill(ledger) == (1, 100, 10)


def test_concurrent_calls_of_one_scope_stay_apart_with_equal_counts_and_ids(send, ledger):
    root = agent()
    send(root, chat(root, 10, 40, id="same"), chat(root, 15, 35, id="same"), chat(root, 20, 30, id="same"))
    assert bill(ledger) == (3, 300, 30)


def test_an_id_that_a_server_reuses_later_is_another_call(send, ledger):
    root = agent()
    send(root, chat(root, 10, 20, id="chatcmpl-1", scope="a"), chat(root, 20, 30, id="chatcmpl-1", scope="b"))
    assert bill(ledger) == (2, 200, 20)


@pytest.mark.parametrize(
    "inner",
    [{"id": "other"}, {"tokens": (101, 10)}, {"tokens": (100, 9)}, {"model": "gpt-5"}, {"end": 45}],
    ids=["id", "input", "output", "model", "not contained"],
)
def test_containment_is_no_evidence_against_a_conflict(inner, send, ledger):
    root = agent()
    send(root, chat(root, 10, 40, id="one", scope="a"), chat(root, **{"start": 15, "end": 35, "scope": "b", **inner}))
    assert ledger.run_summary("r").llm_step_count == 2


def test_containment_pairs_one_to_one(send, ledger):
    root = agent()
    outers = [chat(root, 10, 100, scope="a"), chat(root, 11, 50, scope="a")]
    inners = [chat(root, 20, 40, scope="b"), chat(root, 30, 90, scope="b"), chat(root, 31, 45, scope="b")]
    send(root, *outers, *inners)
    assert bill(ledger) == (3, 300, 30)


@pytest.mark.parametrize("step_tokens", [(200, 20), (300, 30)], ids=["reports the last", "reports the sum"])
def test_two_requests_under_one_framework_step(step_tokens, send, ledger):
    step = chat(None, 10, 50, step_tokens, **CLAUDE)
    send(
        step,
        chat(step, 11, 20, (100, 10), id="a", scope=SDK, **CLAUDE),
        chat(step, 21, 40, (200, 20), id="b", scope=SDK, **CLAUDE),
    )
    assert bill(ledger) == (2, 300, 30)


def test_a_refused_attempt_inside_a_step_that_succeeded(send, ledger):
    step = chat(None, 10, 50)
    send(
        step,
        chat(step, 11, 20, (None, None), scope="b", error="Error code: 429 - slow down"),
        chat(step, 21, 40, scope="b"),
    )
    summary = ledger.run_summary("r")
    assert (summary.llm_step_count, summary.failed_llm_step_count, summary.complete) == (1, 1, True)


def test_a_call_under_a_tool_under_a_model_span_is_its_own(send, ledger):
    step = chat(None, 10, 90, scope="a")
    delegate = tool(step, 20, 80, scope="a")
    send(step, delegate, chat(delegate, 30, 70, scope="b"))
    assert bill(ledger) == (2, 200, 20)


def test_an_embedding_inside_a_chat_call_is_its_own(send, ledger):
    step = chat(None, 10, 90)
    send(
        step,
        chat(
            step,
            20,
            30,
            (7, None),
            model="text-embedding-3-small",
            scope="b",
            more={"gen_ai.operation.name": "embeddings"},
        ),
    )
    assert bill(ledger) == (2, 107, 10)
    assert ledger.run_summary("r").complete


def test_calls_of_two_tasks_in_one_trace_stay_apart(send, ledger):
    request = Span("request", 0, 1000)
    one, other = task("a", parent=request), task("b", parent=request)
    send(request, one, other, chat(one, 10, 40, scope="a"), chat(other, 15, 35, scope="b"))
    assert bill(ledger) == (2, 200, 20)


@pytest.mark.parametrize("response_id", ["m1", None])
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_a_lone_client_span_joins_its_agent_in_any_order(order, response_id, send, ledger):
    root = agent()
    spans = [root, chat(root, 10, 30, id=response_id, scope="framework"), chat(None, 12, 28, id=response_id, scope=SDK)]
    for index in order:
        send(spans[index], run=None)
        ledger.runs()
    (run,) = ledger.runs().items
    assert (run.run_id, run.task_count, run.llm_step_count, run.total_tokens) == (root.trace_id, 1, 1, 110)


def test_a_lone_span_of_another_process_stays_apart(send, ledger):
    root = agent()
    send(root, chat(root, 10, 30), chat(None, 12, 28, scope=SDK, resource={"service.instance.id": "elsewhere"}))
    assert bill(ledger) == (2, 200, 20)


def test_one_lone_span_cannot_serve_two_agents(send, ledger):
    first, second = agent(), agent()
    send(first, chat(first, 10, 30), second, chat(second, 9, 31))
    send(chat(None, 12, 28, scope=SDK))
    assert bill(ledger) == (2, 200, 20)


def test_a_long_call_finds_its_duplicate_in_another_trace(send, ledger):
    root = agent(end=700_000)
    send(root, chat(root, 10, 600_000, id="m1"))
    ledger.runs()
    send(chat(None, 500_000, 599_000, id="m1", scope=SDK))
    assert bill(ledger) == (1, 100, 10)


@pytest.mark.parametrize(
    ("inner", "nested", "executions"),
    [
        ({"scope": "mcp"}, True, 1),
        ({"scope": "mcp", "id": "c1"}, False, 1),
        ({}, True, 2),
        ({"id": "c1"}, False, 2),
        ({"scope": "mcp", "name": "fetch"}, True, 2),
        ({"scope": "mcp", "id": "c2"}, False, 2),
    ],
)
def test_tool_executions(inner, nested, executions, send, ledger):
    root = agent()
    outer = tool(root, 10, 40, id="c1")
    send(root, outer, tool(outer if nested else root, 15, 35, **inner))
    assert ledger.run_summary("r").tool_call_count == executions


@pytest.mark.parametrize(
    ("outer", "inner", "expected"),
    [((None, None), (50, 5), (2, 50, 5)), ((100, 10), (None, None), (2, 100, 10))],
)
def test_a_nested_call_with_another_id_and_model_is_another_call(outer, inner, expected, send, ledger):
    step = chat(None, 10, 90, outer, id="chatcmpl-1")
    send(step, chat(step, 20, 30, inner, id="msg_1", scope=SDK, **CLAUDE))
    assert (bill(ledger), ledger.run_summary("r").gaps.calls_without_usage) == (expected, 1)


def test_one_producers_nested_spans_with_other_counts_are_two_calls(send, ledger):
    step = chat(None, 10, 90)
    send(step, chat(step, 20, 30, (50, 5)))
    assert bill(ledger) == (2, 150, 15)


def test_a_step_that_adds_up_requests_shows_the_one_that_is_missing(send, ledger):
    step = chat(None, 10, 90, (300, 30))
    send(step, chat(step, 20, 30, (100, 10), id="first", scope="client"))
    assert ledger.run_summary("r").gaps.unaccounted_tokens == 220
    send(chat(step, 40, 50, (200, 20), id="second", scope="client"))
    assert (bill(ledger), ledger.run_summary("r").complete) == ((2, 300, 30), True)


@pytest.mark.parametrize("other", [{"end": 60}, {"end": 30, "model": "gpt-5"}], ids=["overlapping", "another model"])
def test_a_reused_id_with_other_counts_is_another_call(other, send, ledger):
    send(chat(None, 10, 40, id="1", scope="a"), chat(None, 20, tokens=(50, 5), id="1", scope="b", **other))
    assert bill(ledger) == (2, 150, 15)


@pytest.mark.parametrize("name", ["us.anthropic.claude-sonnet-4-5-20250929-v1:0", "claude-sonnet-4-5-latest"])
def test_a_hosts_id_or_an_alias_names_the_same_model(name, send, ledger):
    root = agent()
    send(root, chat(root, 10, 40, model=name, scope="a"), chat(root, 15, 35, scope="b", **CLAUDE))
    assert bill(ledger) == (1, 100, 10)


def test_a_producer_that_overcounts_a_stream_still_merges_and_is_corrected(send, ledger):
    root = agent()
    client = chat(root, 15, 35, (100, 11), scope="opentelemetry.instrumentation.anthropic", **CLAUDE)
    send(root, chat(root, 10, 40, scope="framework", **CLAUDE), client)
    assert bill(ledger) == (1, 100, 10)
