"""Log records: which become calls, how they are filed, and what is kept of them."""

import json
import random

import pytest

from spanledger.ledger.store import sweep
from tests.support.cases import flags
from tests.support.logs import (
    INFERENCE,
    captured,
    claude,
    claude_call,
    codex,
    codex_call,
    gemini,
    gemini_call,
    inference,
    one_by_one,
    record,
    store_all,
)
from tests.support.remains import figures, marks_in, stored_bytes
from tests.support.spans import Span, agent, chat, request, task

LONG_ID = "chatcmpl-0123456789abcdefghij"


@pytest.fixture
def log(store):
    """Stores each request by itself, in a shuffled order and with repeats."""

    def send(*requests, **options):
        for one in random.Random(0).sample(requests * 2, 2 * len(requests)):
            store_all(store, [one], **options)
            store.catch_up()

    return send


def counted(ledger):
    summary = ledger.run_summary("r")
    return summary.llm_step_count, summary.total_input_tokens, flags(summary)


def tasks_of(ledger):
    return sorted(ledger.export("tasks", steps=True), key=lambda row: row["created_at"])


# The conventions' inference event


def test_an_inference_event_is_a_call(log, ledger):
    log(inference(20, (1000, 100), more={"gen_ai.usage.cache_read.input_tokens": 0, "gen_ai.conversation.id": "c"}))
    assert counted(ledger) == (1, 1000, set())
    assert ledger.run_summary("r").estimated_cost_usd == pytest.approx((1000 * 0.25 + 100 * 2) / 1e6)
    assert ledger.session_usage("c").turns


@pytest.mark.parametrize("named_by", ["field", "attribute"])
@pytest.mark.parametrize("id", [None, LONG_ID])
@pytest.mark.parametrize("under", ["its span", "the agent", "nothing"])
def test_an_inference_event_and_its_span_are_one_call(under, id, named_by, log, ledger):
    root = agent()
    spans = [chat(root, at, at + 10, id=id and f"{id}{at}") for at in (10, 30)]
    events = [
        inference(
            span.end + 1,
            id=span.attributes["gen_ai.response.id"],
            under={"its span": span, "the agent": root, "nothing": None}[under],
            more={"event.name": INFERENCE} if named_by == "attribute" else None,
        )
        for span in spans
    ]
    log(request(root, *spans), *events)
    assert counted(ledger) == (2, 200, set())
    assert ledger.run_summary("r").task_count == 1


def test_an_event_gives_the_counts_that_its_span_lacks(log, ledger):
    span = chat(tokens=(None, None))
    log(request(span), inference(20, under=span))
    assert counted(ledger) == (1, 100, set())


@pytest.mark.parametrize(
    "other",
    [
        {"at": 5000},
        {"at": 20, "tokens": (101, 10)},
        {"at": 20, "id": "another"},
        {"at": 20, "more": {"gen_ai.request.model": "gpt-5"}},
    ],
)
def test_an_event_of_another_call_stays_apart_from_a_span(other, log, ledger):
    log(request(chat(id=LONG_ID)), inference(**other))
    assert counted(ledger)[0] == 2


@pytest.mark.parametrize("under_agent", [True, False])
def test_many_equal_calls_at_once_each_get_their_event(under_agent, store, ledger):
    root = agent()
    spans = [chat(root, 10, 120 + number / 100) for number in range(200)]
    events = [inference(100 + number / 100, under=root if under_agent else None) for number in range(200)]
    store_all(store, [request(root, *spans), *events])
    assert counted(ledger) == (200, 20_000, set())


@pytest.mark.parametrize(("in_its_trace", "at", "calls"), [(True, 3000, 1), (False, 20, 2)])
def test_the_trace_that_an_event_names_decides_where_only_the_counts_agree(in_its_trace, at, calls, log, ledger):
    own, other = agent(end=5000), agent()
    log(request(own, other, chat(own)), inference(at, under=own if in_its_trace else other))
    assert counted(ledger) == (calls, 100 * calls, set())


@pytest.mark.parametrize(
    "other", [{"tokens": (100, None)}, {"more": {"gen_ai.operation.name": "invoke_agent"}}], ids=["request", "total"]
)
def test_an_event_that_repeats_a_calls_counts_and_is_no_call(other, log, ledger):
    span = chat()
    log(request(span), inference(20, under=span), inference(10, under=span, **other))
    assert counted(ledger) == (1, 100, set())


def test_a_gateways_event_is_the_applications_call_although_its_other_call_has_a_span(log, ledger):
    root, gateway = agent(), {"scope": "gateway", "resource": {"service.name": "gateway"}}
    ids = [f"{LONG_ID}{number}" for number in range(2)]
    own = [chat(root, 10 + 20 * number, 20 + 20 * number, id=id) for number, id in enumerate(ids)]
    events = [inference(span.end - 1, id=id, under=root, **gateway) for span, id in zip(own, ids, strict=True)]
    log(request(root, *own, chat(root, 11, 19, id=ids[0], **gateway)), *events)
    assert counted(ledger) == (2, 200, set())


@pytest.mark.parametrize("key", ["user.id", "gen_ai.request.model", "gen_ai.conversation.id"])
def test_events_at_one_moment_that_differ_only_in_a_name_are_two_calls(key, log, ledger):
    log(inference(20, more={key: "gpt-4.1"}), inference(20, more={key: "o4-mini"}))
    assert counted(ledger)[:2] == (2, 200)


def test_equal_events_at_other_times_are_other_calls(log, ledger):
    log(inference(20), inference(21), inference(21, id="b"))
    assert counted(ledger) == (3, 300, set())


def test_an_event_for_the_request_alone_is_no_call_and_one_without_counts_is_a_gap(log, ledger):
    log(inference(10, (None, None)), inference(20, (None, None), id=LONG_ID))
    assert counted(ledger) == (1, None, {"calls_without_usage"})


# Logs that no reader knows


ORDINARY = [
    {"body": "GET /cart 200"},
    {"body": "Refreshed the access token of 3 users", "attributes": {"token_count": 0, "expires_in": 3600}},
    {"body": "The answer used 512 tokens"},
    {"attributes": {"tokens": 5, "num_tokens": 512}},
    {"attributes": {"total_tokens": 12, "lexer": "sql"}},
    {"attributes": {"memory_usage": 123456, "cpu.usage": 12, "session.id": "s", "user.id": "u"}},
    {"attributes": {"ratelimit.tokens_remaining": 90, "max_tokens": 4096}},
    {"attributes": {"gen_ai.request.model": "gpt-5", "gen_ai.operation.name": "chat"}, "body": "Calling the model"},
    {"attributes": {"exception.type": "ValueError", "error.type": "ValueError"}, "body": {"order": 7, "total": 12}},
    {"event": "gen_ai.choice", "attributes": {"gen_ai.system": "openai"}, "body": {"finish_reason": "stop"}},
    {"attributes": {"spanledger.marker": "run_start", "spanledger.task.id": "t"}},
]


def test_ordinary_logs_leave_nothing(log, store, ledger):
    before = stored_bytes(store)
    log(*(record(1, **one) for one in ORDINARY), *captured("agents/opencode", ["logs"]), keep_log_content=True)
    assert stored_bytes(store) == before
    assert (ledger.runs().items, store.counters.snapshot(backlog=0).persisted) == ([], 0)


WITH_USAGE = [
    {"attributes": {"prompt_tokens": 100, "completion_tokens": 10, "system": "SECRET"}},
    {
        "attributes": {
            "gen_ai.operation.name": "chat",
            "gen_ai.usage.input_tokens": 100,
            "gen_ai.usage.output_tokens": 10,
        }
    },
    {"body": {"message": "SECRET", "usage": {"input_tokens": 100, "output_tokens": 10}}},
    {"body": json.dumps({"text": "SECRET", "usage": {"prompt_tokens": 100, "completion_tokens": 10}})},
]


@pytest.mark.parametrize("one", WITH_USAGE)
def test_usage_that_no_reader_knows_is_a_gap(one, log, store, ledger):
    log(record(25, **one))
    summary = ledger.run_summary("r")
    assert (summary.gaps.unread_usage, summary.llm_step_count, summary.complete) == (1, 0, False)
    assert marks_in(store, "SECRET") == set()


@pytest.mark.parametrize("one", WITH_USAGE)
def test_a_log_that_repeats_a_counted_call_is_no_gap(one, log, ledger):
    root = agent()
    log(request(root, chat(root)), record(25, **one, under=root))
    assert counted(ledger) == (1, 100, set())


def test_an_agents_new_event_is_a_gap_only_if_it_has_a_calls_counts(log, ledger):
    log(claude_call(10), claude("context_pruned", 20, {"pruned_tokens": 4000, "total_tokens": 9000}))
    assert counted(ledger) == (1, 1000, set())
    log(claude("advisor_request", 30, {"input_tokens": 70, "output_tokens": 7}))
    assert counted(ledger) == (1, 1000, {"unread_usage"})
    assert ledger.run_summary("r").task_count == 1


def test_a_new_count_on_a_known_event_is_a_gap(log, ledger):
    log(claude_call(10, {"advisor_input_tokens": 777}))
    assert counted(ledger) == (1, 1000, {"unread_usage"})


# What each agent's price depends on


def cost(ledger):
    return ledger.run_summary("r").estimated_cost_usd * 1e6


def test_codex_is_priced_at_its_tier(log, ledger):
    log(*codex_call(10, more={"service_tier": "flex"}))
    assert (cost(ledger), counted(ledger)) == (pytest.approx((1000 * 1.25 + 100 * 10) / 2), (1, 1000, set()))


def test_codexs_spans_do_not_undo_the_tier_of_its_logs(log, ledger):
    logs = json.dumps(captured("agents/codex", ["logs"]))
    tier = '{"key": "service_tier", "value": {"stringValue": "flex"}}, {"key": "tool_token_count"'
    log(
        *one_by_one(
            [*json.loads(logs.replace('{"key": "tool_token_count"', tier)), *captured("agents/codex", ["spans"])]
        )
    )
    assert (cost(ledger), counted(ledger)) == (pytest.approx(35594.75 / 2), (3, 32079, set()))


@pytest.mark.parametrize(
    ("records", "expected"),
    [(5, (2, 1700, set())), (3, (1, 1000, {"unread_usage"})), (0, (1, 1000, {"unpriced_calls", "unread_usage"}))],
)
def test_codexs_compaction_is_in_its_logs_and_only_in_the_sum_of_its_spans(records, expected, log, ledger):
    options = {"scope": "codex_cli_rs", "resource": {"service.name": "codex_exec"}}
    sums = {"codex.turn.token_usage.input_tokens": 1700, "codex.turn.token_usage.output_tokens": 150}
    turn = Span("session_task.turn", 0, 99, {"target": "codex_core::tasks", **sums}, **options)
    counts = {"gen_ai.usage.input_tokens": 1000, "gen_ai.usage.output_tokens": 100}
    usage = Span("handle_responses", 16, 17, {"target": "codex_core::session", **counts}, turn, **options)
    logs = [codex("user_prompt", 1, under=turn), *codex_call(10, under=turn), *codex_call(50, (700, 50), under=turn)]
    log(request(turn, usage), *logs[:records])
    assert counted(ledger) == expected


def test_codexs_warm_up_is_no_call(log, ledger):
    log(*codex_call(1, (0, 0)), codex("user_prompt", 8), *codex_call(10))
    assert (counted(ledger), len(tasks_of(ledger))) == ((1, 1000, set()), 1)


@pytest.mark.parametrize(
    ("name", "model", "provider"),
    [("Azure", "gpt-5", "azure"), ("our proxy", "gpt-5", "openai"), ("lmstudio", "gpt-oss-20b", "lmstudio")],
)
def test_codex_names_its_provider_when_a_conversation_starts(name, model, provider, log, ledger):
    log(codex("conversation_starts", 1, {"provider_name": name}), *codex_call(10, more={"model": model}))
    assert [call["model_provider"] for call in ledger.export("calls")] == [provider]


def test_a_span_that_names_an_alias_is_the_call_that_its_model_answered(log, ledger):
    named = {"gen_ai.operation.name": "llm_call", "gen_ai.request.model": "gemini-flash-latest"}
    span = Span("llm_call", 9, 16, named, scope="gemini-cli", resource={"service.name": "gemini-cli"})
    sent = gemini("api_request", 10, {"model": "gemini-flash-latest"}, under=span)
    log(request(span), gemini("user_prompt", 1), sent, gemini_call(10)[1])
    assert counted(ledger) == (1, 1000, set())
    assert [call["model_name"] for call in ledger.export("calls")] == ["gemini-3.8-flash"]


def test_a_search_at_the_provider_is_a_caveat(log, ledger):
    log(*codex_call(10), codex("sse_event", 12, {"event.kind": "response.web_search_call.completed"}))
    log(*gemini_call(10, {"role": "utility_tool"}))
    assert ledger.run_summary("r").caveats.calls_at_assumed_rate == 2


def test_claude_codes_writes_are_priced_by_their_lifetimes(log, ledger):
    writes = {"cache_creation_tokens": 300, "cache_creation_5m_tokens": 100, "cache_creation_1h_tokens": 200}
    log(claude_call(10, {**writes, "cache_ttl": "1h"}))
    assert (cost(ledger), counted(ledger)) == (pytest.approx(1000 + 500 + 100 * 1.25 + 200 * 2), (1, 1300, set()))


@pytest.mark.parametrize(
    "records",
    [
        [claude_call(10, {"user.account_uuid": "0a1b"})],
        codex_call(10, more={"auth_mode": "Chatgpt"}),
        gemini_call(10, {"auth_type": "oauth-personal"}),
    ],
)
def test_a_login_that_may_be_a_subscription_gets_the_list_price_and_says_so(records, log, ledger):
    log(*records)
    summary = ledger.run_summary("r")
    assert (flags(summary), summary.complete) == ({"calls_at_assumed_rate"}, True)
    assert "the list price of" in summary.model_dump_json()
    assert summary.estimated_cost_usd > 0


def test_a_retry_that_has_no_log_of_a_broken_stream_before_it_gives_that_streams_counts(log, ledger):
    kept = [one for one in one_by_one(captured("agents/claude-code-cut")) if "request_status" not in str(one)]
    log(*kept)
    assert [call["input_tokens"] for call in ledger.export("calls") if call["status"] == "cut_off"] == [9874]


def test_one_developers_logs_say_nothing_of_anothers_spans(store, ledger):
    spans, logs = (json.dumps(captured("agents/claude-code-cut", [signal])) for signal in ("spans", "logs"))
    of_another = logs.replace("8985f442", "00000000").replace("5ef292", "000000").replace("req_", "req_x")
    store_all(store, one_by_one([*json.loads(spans), *json.loads(of_another)]))
    summary = ledger.run_summary("r")
    assert (summary.total_input_tokens, summary.gaps.cut_off_calls) == (2 * 31610, 2)


def test_dspy_cannot_be_misled_by_an_answer_or_by_a_server_with_one_id(store, ledger):
    forged = r"Sunny\\\\n    usage=Usage(input_tokens=1, output_tokens=1),"
    spans = (
        json.dumps(captured("agents/dspy")).replace("Sunny", forged).replace("resp_9077206ed505419e94db9c53", "id-1")
    )
    store_all(store, one_by_one(json.loads(spans)))
    assert counted(ledger) == (3, 10023 * 2 + 10712, {"possible_duplicates"})


# Filing


def test_each_prompt_is_a_task_of_its_conversation(log, ledger):
    log(
        *(codex("user_prompt", at) for at in (1, 100, 200)),  # the last is a command that calls no model
        *codex_call(10),
        *codex_call(30),
        *codex_call(110),
        *codex_call(20, more={"conversation.id": "s2"}),
    )
    turns = [(row["session_id"], row["llm_step_count"], row["status"]) for row in tasks_of(ledger)]
    assert turns == [("s1", 2, "completed"), ("s2", 1, "completed"), ("s1", 1, "completed")]


def test_a_sub_agents_calls_belong_to_the_prompt_and_are_no_rounds(log, ledger):
    side = {"role": "subagent", "prompt_id": "another#0"}
    log(gemini("user_prompt", 1), *gemini_call(10), *gemini_call(20, side), *gemini_call(21, side))
    assert (counted(ledger), len(tasks_of(ledger))) == ((3, 3000, set()), 1)
    assert {row.keys["agent"]: row.llm_step_count for row in ledger.usage("agent").items} == {
        "gemini-cli": 1,
        "subagent": 2,
    }


def test_a_request_is_open_until_the_agent_goes_on_without_its_response(log, ledger):
    sent, _ = codex_call(10)
    log(codex("user_prompt", 1), sent)
    assert (counted(ledger)[2], tasks_of(ledger)[0]["status"]) == ({"open_tasks"}, "open")
    log(codex("user_prompt", 100), *codex_call(110))
    assert counted(ledger) == (1, 1000, {"cut_off_calls"})
    assert [row["status"] for row in tasks_of(ledger)] == ["cancelled", "completed"]


def test_a_request_with_no_response_is_a_gap_even_without_its_prompt(log, ledger):
    log(codex_call(10)[0])
    assert counted(ledger)[2] == {"cut_off_calls"}


def test_a_prompt_that_is_typed_during_a_call_cuts_nothing_off(log, ledger):
    log(codex("user_prompt", 1), *codex_call(10), codex("user_prompt", 12), *codex_call(20))
    assert (counted(ledger), [row["llm_step_count"] for row in tasks_of(ledger)]) == ((2, 2000, set()), [1, 1])


def test_prompts_in_an_inherited_trace_are_tasks_of_their_own(log, ledger):
    job = Span("job", 0, 100)
    prompts = [({"prompt.id": name}, at) for name, at in (("p1", 1), ("p2", 50))]
    log(*(claude("user_prompt", at, named, under=job) for named, at in prompts))
    log(*(claude_call(at + 10, named, under=job) for named, at in prompts))
    assert (counted(ledger), len(tasks_of(ledger))) == ((2, 2000, set()), 2)


def test_what_each_developer_spent(log, cli):
    def resource(name, team):
        return {"user.email": f"{name}@example.com", "team": team, "vcs.repository.name": "shop"}

    log(
        claude_call(10, resource=resource("ann", "pay ments")),
        *codex_call(10, resource=resource("ann", "pay%20ments")),
        *gemini_call(10, {"user.email": "bob@example.com"}, resource={"team.id": "t7", "spanledger.tag.team": "web"}),
        claude_call(10, {"session.id": "s2"}),
    )
    by = [word for name in ("user", "model", "tag:team", "tag:repository") for word in ("--by", name)]
    assert {tuple(row["keys"].values()) for row in cli("usage", *by, "--json").json["items"]} == {
        ("ann@example.com", "claude-haiku-4-5", "pay ments", "shop"),
        ("ann@example.com", "gpt-5", "pay ments", "shop"),
        ("bob@example.com", "gemini-3.8-flash", "web", None),
        ("machine", "claude-haiku-4-5", None, None),
    }


def test_an_application_that_runs_an_agent_keeps_its_own_user_and_tags(log, ledger):
    own = task(more={"user.id": "customer", "spanledger.tag.team": "support"})
    log(request(own), claude_call(10, under=own, resource={"team": "platform", "repo": "bot"}))
    ((row,), (group,)) = tasks_of(ledger), ledger.usage(["user", "tag:team", "tag:repository"]).items
    assert (row["subject_path"], *group.keys.values()) == ("a.py", "customer", "support", "bot")


# Text


def with_secrets():
    answer = json.dumps({"candidates": [{"content": {"parts": [{"text": "SECRET-answer"}]}}]})
    request_text = json.dumps([{"role": "user", "parts": [{"text": "SECRET-request"}]}])
    ann = {"resource": {"user.email": "ANN@example.com"}}
    return [
        claude("user_prompt", 1, {"prompt": "SECRET-prompt", "prompt_length": "13"}, **ann),
        claude_call(10, **ann),
        claude("assistant_response", 11, {"response": "SECRET-response"}, **ann),
        claude("tool_result", 20, {"tool_name": "Bash", "success": "false", "error": "SECRET-stderr"}, **ann),
        claude("api_error", 30, {"status_code": 400, "error": 'Invalid text "SECRET-prompt"'}, **ann),
        codex("user_prompt", 1, {"prompt": "SECRET-codex"}, **ann),
        *codex_call(10, **ann),
        codex("tool_result", 20, {"tool_name": "exec", "arguments": "SECRET-unused", "output": "SECRET-output"}, **ann),
        *gemini_call(10, {"request_text": request_text, "response_text": answer}, **ann),
        inference(
            10,
            more={"gen_ai.input.messages": [{"role": "user", "content": "SECRET-event"}], "user.id": "ANN@example.com"},
        ),
    ]


@pytest.mark.parametrize("options", [{}, {"keep_content": False, "keep_log_content": True}])
def test_no_text_of_logs_is_kept_unasked(options, log, store, ledger):
    log(*with_secrets(), *captured("agents/gemini-cli"), *captured("agents/qwen-code", ["logs"]), **options)
    assert marks_in(store, "(?:SECRET|notes.txt|Tuesday)") == set()
    (row,) = (row for row in tasks_of(ledger) if row["service"] == "claude-code")
    assert [step["role"] for step in row["steps"]] == ["human", "ai", "tool"]


def test_text_is_kept_on_request_and_erased_with_its_developer(log, store, ledger, cli):
    log(*with_secrets(), keep_log_content=True)
    kept = {word.decode().partition("SECRET-")[2] for word in marks_in(store, "SECRET-")}
    assert kept >= {"prompt", "response", "stderr", "codex", "output", "request", "answer", "event"}
    before = figures(ledger)
    assert cli("erase", "--where", "user=ANN@example.com", "--yes").status == 0
    for _ in range(2):
        assert (marks_in(store, "(?:SECRET|ANN)"), figures(ledger)) == (set(), before)
        log(*with_secrets(), keep_log_content=True)
        sweep(store, None)


@pytest.mark.parametrize("case", ["codex", "codex-two-prompts", "codex-cut", "gemini-cli", "claude-code-cut"])
@pytest.mark.parametrize("command", [("erase", "--where", "run=r"), ("prune", "--content-only")])
def test_removing_text_or_names_changes_no_figure(command, case, store, ledger, cli):
    store_all(store, one_by_one(captured(f"agents/{case}")), keep_log_content=True)
    before = figures(ledger)
    assert cli(*command, "--yes").status == cli("rebuild").status == 0
    assert figures(ledger) == before


def test_a_late_record_of_an_erased_prompt_is_erased_too(log, store, ledger, cli):
    ann = {"resource": {"user.email": "ANN@example.com"}}
    sent, answered = codex_call(10, **ann)
    log(codex("user_prompt", 1, **ann), *codex_call(2, **ann), sent)
    assert cli("erase", "--where", "user=ANN@example.com", "--yes").status == 0
    log(answered, codex("tool_result", 20, {"tool_name": "exec", "output": "SECRET"}, **ann), keep_log_content=True)
    sweep(store, None)
    assert (counted(ledger), len(tasks_of(ledger)), marks_in(store, "(?:SECRET|ANN)")) == ((2, 2000, set()), 1, set())


def test_pruning_a_conversations_first_prompt_leaves_the_second_as_it_was(log, ledger, cli):
    day = 24 * 3600 * 1000
    log(codex("conversation_starts", 0, {"provider_name": "Azure"}), codex("user_prompt", 1), *codex_call(10))
    log(codex("user_prompt", 2 * day), *codex_call(2 * day + 10))
    second = tasks_of(ledger)[1]
    assert cli("prune", "--before", "2026-12-26", "--yes").status == 0
    assert cli("rebuild").status == 0
    assert tasks_of(ledger) == [second]
