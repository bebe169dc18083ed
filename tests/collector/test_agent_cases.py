"""The captures of coding agents, as logs, as spans and as both, however they arrive."""

import random

import pytest

from spanledger.ledger import Ledger
from spanledger.ledger.store import Store
from tests.support import cases
from tests.support.logs import captured, item_of, one_by_one, store_all

CUT_OFF = {"cut_off_calls"}
FLAGS = {
    "agents/claude-code-cut": CUT_OFF,
    "agents/claude-code-cut-after-500": CUT_OFF,
    "agents/claude-code-cut-then-400": CUT_OFF,
    "agents/codex-cut": CUT_OFF,
    "agents/codex-interrupted": {"open_tasks"},
    "agents/copilot-cli": {"calls_priced_by_name"},  # it names GitHub as the provider, whoever serves the call
}
# The prompts that were typed and the tools that ran, as the scripts of the captures have them.
PROMPTS_AND_TOOLS = {
    "claude-code": (1, 3),
    "claude-code-cut": (1, 1),
    "claude-code-cut-after-500": (1, 0),
    "claude-code-cut-then-400": (1, 0),
    "claude-code-errors": (2, 1),
    "claude-code-spans": (3, 2),
    "codex": (1, 2),
    "codex-cut": (1, 0),
    "codex-interrupted": (1, 1),
    "codex-two-prompts": (2, 2),
    "copilot-cli": (1, 2),
    "dspy": (3, 0),
    "gemini-cli": (1, 3),
    "gemini-cli-errors": (1, 1),
    "opencode": (1, 2),
    "qwen-code": (1, 2),
}
WITH_BOTH = [case for case in cases.AGENTS if captured(case, ["logs"]) and captured(case, ["spans"])]
WITH_BOTH.remove("agents/opencode")  # its logs have no usage


def check(summary, case):
    cases.assert_honest(summary, case)
    assert cases.flags(summary) == FLAGS.get(case, set())
    assert (summary.task_count, summary.tool_call_count) == PROMPTS_AND_TOOLS[case.removeprefix("agents/")]
    if case.startswith("agents/claude-code-cut"):  # only the end of the broken stream's output is unknown
        assert summary.total_input_tokens == cases.expected(case)["summary"]["total_input_tokens"]
        assert summary.gaps.cut_off_calls == 1


@pytest.mark.parametrize("case", cases.AGENTS)
def test_imported_twice(case, cli, ledger):
    for _ in range(2):
        assert cli("import", *sorted((cases.FOLDER / case).glob("*.jsonl")), "--run", "r").status == 0
        check(ledger.run_summary("r"), case)


@pytest.mark.parametrize("signals", [("logs",), ("logs", "spans")])
@pytest.mark.parametrize("case", ["claude-code-spans", "codex", "gemini-cli", "qwen-code"])
def test_each_call_is_one_step_after_the_prompt(case, signals, store, ledger):
    store_all(store, one_by_one(captured(f"agents/{case}", signals)), keep_log_content=True)
    roles = [step["role"] for row in ledger.export("tasks", steps=True) for step in row["steps"]]
    calls = len(cases.expected(f"agents/{case}")["billed"])
    assert (roles[0], roles.count("ai"), roles.count("tool")) == ("human", calls, PROMPTS_AND_TOOLS[case][1])


@pytest.mark.programs
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("case", cases.AGENTS)
@pytest.mark.databases("sqlite", "postgresql")
def test_one_at_a_time_shuffled_with_repeats(case, seed, store, ledger):
    shuffle, requests = random.Random(f"{case} {seed}"), one_by_one(captured(case))
    requests += shuffle.sample(requests, len(requests) // 2)
    shuffle.shuffle(requests)
    for request in requests:
        store_all(store, [request])
        store.catch_up()
    check(ledger.run_summary("r"), case)
    store.rebuild()
    check(ledger.run_summary("r"), case)


@pytest.mark.parametrize("case", WITH_BOTH)
def test_logs_alone(case, store, ledger):
    store_all(store, one_by_one(captured(case, ["logs"])))
    check(ledger.run_summary("r"), case)


@pytest.mark.parametrize("case", WITH_BOTH)
def test_logs_without_trace_context_still_find_their_spans(case, store, ledger):
    logs = one_by_one(captured(case, ["logs"]))
    for request in logs:
        for key in ("traceId", "spanId"):
            item_of(request).pop(key, None)
    for requests in (one_by_one(captured(case, ["spans"])), logs):
        store_all(store, requests)
        store.catch_up()
    summary = ledger.run_summary("r")
    cases.assert_honest(summary, case)
    assert cases.flags(summary) == FLAGS.get(case, set())


@pytest.mark.parametrize("case", WITH_BOTH)
def test_spans_alone_are_exact_or_flagged(case, store, ledger):
    store_all(store, one_by_one(captured(case, ["spans"])))
    summary, known = ledger.run_summary("r"), cases.expected(case)["summary"]
    assert cases.is_exact(summary, case) or not summary.complete
    assert (summary.total_input_tokens or 0) <= known["total_input_tokens"]
    if "codex" in case:  # the spans lack the tier, so any price could be wrong
        assert summary.estimated_cost_usd is None
    if "claude-code-cut" in case:
        assert [call["status"] for call in ledger.export("calls")].count("cut_off") == 1


@pytest.mark.programs
@pytest.mark.parametrize("case", WITH_BOTH)
def test_no_single_lost_record_is_silent_or_counts_a_call_twice(case, new_database):
    logs, spans = (one_by_one(captured(case, [signal])) for signal in ("logs", "spans"))
    for lost in (one for one in logs if "_token" in str(one) or "api_request" in str(one)):
        store = Store(new_database(migrated=True)).open(create=False)
        store_all(store, [*spans, *(one for one in logs if one is not lost)])
        summary = Ledger(store).run_summary("r")
        store.close()
        assert cases.is_exact(summary, case) or not summary.complete, item_of(lost)
        billed = cases.expected(case)["summary"]["total_input_tokens"]
        assert summary.total_input_tokens <= billed, item_of(lost)
        if "claude" in case or "qwen" in case:  # their spans have all the counts
            assert (summary.total_input_tokens, summary.caveats.calls_priced_by_name) == (billed, 0), item_of(lost)
