"""The accounting rules, but for merging."""

import pytest

from spanledger.ledger import NotFound
from spanledger.ledger.store.settle import transaction
from tests.support.spans import Span, agent, chat, task, tool

TOTAL = {"gen_ai.usage.input_tokens": 300, "gen_ai.usage.output_tokens": 30}


def gaps(totals):
    return {name: count for name, count in totals.gaps if count}


def only_row(ledger):
    (row,) = ledger.run_usage("r").items
    return row


@pytest.mark.parametrize(("sent", "read"), [("120", 120), (120.0, 120), ("120.0", 120), (" 120 ", 120), ("", None)])
def test_counts_are_read_in_any_form(sent, read, send, ledger, store):
    send(chat(tokens=(sent, 5)))
    assert (only_row(ledger).total_input_tokens, store.counters.snapshot(backlog=0).anomalous_value) == (read, 0)


@pytest.mark.parametrize("absurd", [-1, 2**63 - 1, 10**30, 1.5, "many", "nan", "1e400", True, [1]], ids=repr)
@pytest.mark.databases("sqlite", "postgresql")
def test_an_absurd_count_is_unknown_and_leaves_the_other_fields(absurd, send, ledger, store):
    send(chat(tokens=(absurd, 5)))
    row = only_row(ledger)
    assert (row.total_input_tokens, row.total_output_tokens, row.model_name) == (None, 5, "gpt-5-mini")
    assert gaps(row) == {"calls_without_usage": 1}
    assert store.counters.snapshot(backlog=0).anomalous_value == 1


def test_no_sum_overflows(send, ledger):
    send(*(chat(tokens=(10**9, 10**9), model="o1-pro") for _ in range(30)))
    summary = ledger.run_summary("r")
    assert (summary.total_tokens, summary.estimated_cost_usd) == (60 * 10**9, 30 * 1000 * (150 + 600))


def test_a_cache_count_above_the_input_shows_that_the_input_is_a_part(send, ledger):
    send(chat(tokens=(10, 5), more={"gen_ai.usage.cache_read_tokens": 500}))
    assert (only_row(ledger).total_input_tokens, gaps(only_row(ledger))) == (510, {})


def test_a_zero_is_a_count_but_no_answered_call_has_no_input(send, ledger):
    send(chat(tokens=(7, 0)), run="empty answer")
    send(chat(tokens=(0, 5)))
    assert (ledger.run_summary("empty answer").total_output_tokens, ledger.run_summary("empty answer").complete) == (
        0,
        True,
    )
    assert (only_row(ledger).total_input_tokens, gaps(only_row(ledger))) == (None, {"calls_without_usage": 1})


def test_aliases_of_one_figure_are_not_added(send, ledger):
    aliases = (
        "cache_write.input_tokens",
        "cache_creation.input_tokens",
        "cache_write_input_tokens",
        "cache_write_tokens",
    )
    send(chat(more={"gen_ai.usage.prompt_tokens": 100, **{f"gen_ai.usage.{name}": 30 for name in aliases}}))
    assert (only_row(ledger).total_input_tokens, only_row(ledger).cache_write_tokens) == (100, 30)


def test_a_skipped_task_is_a_true_zero_but_hides_no_unknown(send, ledger):
    send(task(more={"spanledger.task.status": "skipped"}))
    assert (only_row(ledger).total_tokens, only_row(ledger).estimated_cost_usd, only_row(ledger).complete) == (
        0,
        0,
        True,
    )
    send(chat(tokens=(None, None)))
    assert (ledger.run_summary("r").total_tokens, ledger.run_summary("r").estimated_cost_usd) == (None, None)


def test_an_agents_repeated_total_adds_nothing(send, ledger):
    root = agent(more=TOTAL)
    send(root, chat(root, 10, 20), chat(root, 30, 40, (200, 20)))
    assert (only_row(ledger).total_tokens, only_row(ledger).complete) == (330, True)


def test_a_remote_agent_counts_once_under_a_parent_that_repeats_it(send, ledger):
    root = agent(more=TOTAL)
    send(root, agent(root, 10, 20, more={**TOTAL, "gen_ai.request.model": "gpt-5-mini"}))
    assert (only_row(ledger).llm_step_count, only_row(ledger).total_tokens, only_row(ledger).complete) == (1, 330, True)


def test_a_total_above_its_calls_is_one_gap_however_often_it_is_repeated(send, ledger):
    root = agent(more=TOTAL)
    inner = agent(root, 1, 900, more=TOTAL)
    send(root, inner, chat(inner))
    assert (only_row(ledger).total_tokens, gaps(only_row(ledger))) == (110, {"unaccounted_tokens": 220})


def test_a_sub_agents_calls_do_not_hide_a_lost_call_where_totals_leave_them_out(send, ledger):
    root = agent(more=TOTAL, scope="pydantic-ai")
    delegate = tool(root, 30, 90)
    send(root, chat(root), delegate, chat(delegate, 40, 50, (5000, 500)))
    assert gaps(only_row(ledger)) == {"unaccounted_tokens": 220}


def test_a_cache_hit_is_listed_and_free(send, ledger):
    send(chat(more={"spanledger.cache_hit": True}))
    detail = ledger.task(only_row(ledger).task_id)
    assert (detail.llm_step_count, detail.total_tokens, detail.estimated_cost_usd) == (0, 0, 0)
    assert [call.status for call in detail.calls] == ["cache_hit"]


@pytest.mark.parametrize(
    ("kind", "message", "gap"),
    [
        ("RateLimitError", "Error code: 429 - slow down", False),
        ("InternalServerError", "Error code: 504 - upstream timed out", False),
        ("500", "", False),
        ("ValueError", "no such parameter", False),
        ("AI_APICallError", "You must be verified to stream this model.", False),
        ("TypeError", "fetch failed", True),
        ("LengthFinishReasonError", "Could not parse response content", True),
        ("CancelledError", "", True),
        ("APITimeoutError", "Request timed out.", True),
        ("httpx.RemoteProtocolError", "peer closed connection", True),
    ],
)
def test_a_failed_call_is_a_gap_only_if_it_may_have_been_billed(kind, message, gap, send, ledger):
    send(chat(tokens=(None, None), error=message, more={"error.type": kind}))
    assert (only_row(ledger).failed_llm_step_count, gaps(only_row(ledger))) == (1, {"cut_off_calls": 1} if gap else {})


def test_an_agent_that_recovers_from_a_tool_error_has_completed(send, ledger):
    root = agent()
    send(root, tool(root, error="boom"), chat(root, 50, 60))
    assert (only_row(ledger).status, only_row(ledger).complete) == ("completed", True)


def test_a_task_is_open_until_its_root_arrives_and_keeps_its_id(send, ledger):
    root = agent()
    send(chat(root))
    before = only_row(ledger)
    assert (before.status, before.total_tokens, gaps(before)) == (
        "open",
        110,
        {"open_tasks": 1, "calls_without_parent": 1},
    )
    send(root)
    after = only_row(ledger)
    assert (after.task_id, after.status, after.duration_ms, after.complete) == (before.task_id, "completed", 1000, True)


def test_a_missing_parent_that_is_remote_or_above_an_agent_is_no_gap(send, ledger):
    below = agent(Span("never sent", 0, 2000))
    send(below, chat(below), chat(Span("in another service", 0, 50), flags=0x300))
    assert (ledger.run_summary("r").completed_count, ledger.run_summary("r").complete) == (2, True)


def test_a_lost_span_inside_an_ended_task_is_a_gap(send, ledger):
    own = task()
    send(own, chat(Span("lost", 5, 25, parent=own), more={"spanledger.task.id": own.attributes["spanledger.task.id"]}))
    assert (only_row(ledger).status, gaps(only_row(ledger))) == ("completed", {"calls_without_parent": 1})


def test_ordinary_traces_give_no_row(send, ledger):
    request = Span("GET /", 0, 10, error="500")
    send(
        request,
        Span("SELECT", 1, 2, parent=request),
        agent(),
        Span("create", 0, 1, {"gen_ai.operation.name": "create_agent"}),
    )
    assert ledger.runs().items == []


def test_an_agent_that_failed_before_any_call_has_a_row(send, ledger):
    request = Span("POST /chat", 0, 2000)
    send(request, agent(request, error="no key", more={"error.type": "KeyError"}))
    row = only_row(ledger)
    assert (row.status, row.error_type, row.diagnostic_code, row.duration_ms) == (
        "failed",
        "KeyError",
        "task_failed",
        2000,
    )


def test_nested_tasks_are_added_once_in_tokens_and_time(send, ledger):
    outer = task("outer", 0, 1000, session="s")
    inner = task("inner", 100, 400, parent=outer)
    send(outer, inner, chat(outer), chat(inner, 110, 120, (200, 20)))
    assert [(row.subject_path, row.total_tokens) for row in ledger.run_usage("r").items] == [
        ("outer", 110),
        ("inner", 220),
    ]
    assert ledger.session_usage("s").session.wall_time_ms == 1000


def test_the_run_comes_from_the_span_an_ancestor_the_resource_the_session_or_the_trace(send, ledger):
    above = Span("job", 0, 100, {"spanledger.run.id": "ancestor"})
    bare = chat()
    send(above, chat(above), chat(more={"spanledger.run.id": "span"}), chat(), run="resource")
    send(chat(more={"session.id": "session"}), bare, run=None)
    assert {run.run_id for run in ledger.runs().items} == {"ancestor", "span", "resource", "session", bare.trace_id}


def test_a_late_root_moves_its_task_and_leaves_no_empty_run(send, ledger):
    root = agent(more={"spanledger.run.id": "nightly"})
    send(chat(root), run=None)
    assert ledger.run_summary(root.trace_id).status == "incomplete"
    send(root, run=None)
    assert [run.run_id for run in ledger.runs().items] == ["nightly"]
    with pytest.raises(NotFound):
        ledger.run_summary(root.trace_id)


def test_spans_that_reuse_ids_with_other_start_times_all_count(send, ledger):
    for start in (0, 5000, 10_000):
        root = agent(None, start, start + 100, trace_id="ab" * 16, span_id="01" * 8)
        send(root, chat(root, start + 10, start + 20, span_id="02" * 8))
        ledger.runs()
    summary = ledger.run_summary("r")
    assert (summary.completed_count, summary.total_tokens, summary.avg_duration_ms) == (3, 330, 100)


def test_cycles_and_deep_chains_lose_no_usage(send, ledger):
    own_parent = chat()
    own_parent.parent = own_parent
    one = Span("one", 0, 100)
    one.parent = Span("other", 1, 99, parent=one)
    chain = [agent()]
    for _ in range(10_000):
        chain.append(Span("link", 0, 1000, parent=chain[-1]))
    send(own_parent, one, one.parent, chat(one), *chain, chat(chain[-1]))
    assert (ledger.run_summary("r").llm_step_count, ledger.run_summary("r").total_tokens) == (3, 330)


def test_a_fault_in_the_rules_shows_as_a_gap_and_rebuild_mends_it(send, ledger, store, monkeypatch):
    send(chat())
    with monkeypatch.context() as patched:
        patched.setattr(transaction, "settle", lambda *_: 1 / 0)
        assert gaps(ledger.run_summary("r")) == {"unsettled_traces": 1}
    store.rebuild()
    assert (ledger.run_summary("r").total_tokens, ledger.run_summary("r").complete) == (110, True)


def test_a_refusal_that_reports_zeros_is_no_gap(send, ledger):
    send(chat(tokens=(0, 0), error="Error code: 429 - slow down"))
    assert gaps(only_row(ledger)) == {}


def test_a_finished_answer_counts_though_its_caller_then_failed(send, ledger):
    send(chat(error="bad JSON", more={"gen_ai.response.finish_reasons": ["length"]}))
    row = only_row(ledger)
    assert (row.llm_step_count, row.failed_llm_step_count, row.total_tokens, gaps(row)) == (1, 0, 110, {})


def test_a_model_span_with_neither_operation_nor_usage_is_a_gap(send, ledger):
    send(chat(tokens=(None, None), more={"gen_ai.operation.name": None}))
    assert gaps(only_row(ledger)) == {"calls_without_usage": 1}


def test_a_cache_count_that_was_set_aside_is_a_caveat(send, ledger):
    send(chat(more={"gen_ai.usage.cache_read.input_tokens": -5}))
    assert only_row(ledger).caveats.calls_without_cache_detail == 1


@pytest.mark.parametrize("kind", [None, "500"])
def test_a_root_that_gives_no_reason_takes_that_of_its_last_call(kind, send, ledger):
    root = Span("POST /chat", 0, 100, {"error.type": kind}, error="")
    send(root, chat(root, tokens=(None, None), error="Error code: 429", more={"error.type": "RateLimitError"}))
    row = only_row(ledger)
    assert (row.status, row.diagnostic_code, row.error_message) == ("failed", "rate_limited", "Error code: 429")


@pytest.mark.parametrize(
    ("message", "code"),
    [
        ("input length and `max_tokens` exceed context limit: 198000 + 8192 > 200000", "context_length_exceeded"),
        ("Input tokens exceed the configured limit of 272000 tokens.", "context_length_exceeded"),
        ("The next request would exceed the request_limit of 50", "recursion_limit"),
        ("Last error: This request would exceed the rate limit for your organization", "rate_limited"),
        ("429 status code (no body)", "rate_limited"),
        ("429 rows were invalid", "task_failed"),
        ("Request timed out.", "agent_timeout"),
    ],
)
def test_a_failure_known_only_by_its_words(message, code, send, ledger):
    send(agent(error=message))
    assert only_row(ledger).diagnostic_code == code
