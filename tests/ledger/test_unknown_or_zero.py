"""What is known to be 0, what is unknown, and which gaps make which figure a lower bound."""

import pytest

from spanledger.ledger.store import PruneSelection
from tests.support.spans import Span, agent, chat, task, tool
from tests.support.terminal import run_command

REFUSAL = "Error code: 429 - slow down"


def dropped(parent, count=3):
    return Span("dropped", 5, 5, {"spanledger.marker": "dropped", "spanledger.dropped_spans": count}, parent)


@pytest.mark.parametrize(
    "command", ["report r", "usage", "usage --by model", "usage --where model=gpt-5-mini", "usage --where agent=scout"]
)
def test_every_gate_fails_on_a_task_that_lost_spans_and_has_no_call(send, database, capfd, monkeypatch, command):
    lost, whole = task("lost"), task("whole")
    send(whole, chat(whole, more={"gen_ai.agent.name": "scout"}), lost, dropped(lost))
    result = run_command(capfd, monkeypatch, *command.split(), "--max-cost", "1", "--db", database)
    assert result.status == 1
    assert "dropped_spans: 3" in result.out + result.err


@pytest.mark.parametrize("spans", [(), ("refused",), ("tool",), ("refused", "tool")])
def test_a_task_that_failed_before_anything_was_billed_wasted_nothing(send, ledger, spans):
    failed, done = task("failed", error="boom"), task("done")
    below = {"refused": chat(failed, tokens=(None, None), error=REFUSAL), "tool": tool(failed)}
    send(done, chat(done), failed, *map(below.get, spans))
    summary, (reason,) = ledger.run_summary("r"), ledger.failures("r").reasons
    assert (summary.complete, summary.wasted_tokens, summary.wasted_cost_usd) == (True, 0, 0)
    assert (reason.complete, reason.wasted_tokens, reason.wasted_cost_usd) == (True, 0, 0)
    assert summary.cached_input_tokens is None  # which the answered call did not report


def test_a_model_that_only_refused_cost_nothing(send, ledger):
    send(chat(model="gpt-5-mini-2025-08-07"), chat(tokens=(None, None), error=REFUSAL))
    for rows in (ledger.run_summary("r").models, ledger.usage("model").items):
        assert [(row.failed_llm_step_count, row.total_tokens, row.estimated_cost_usd) for row in rows] == [
            (0, 110, 0.000045),
            (1, 0, 0),
        ]


@pytest.mark.parametrize(("below", "figure"), [("refused", 0), ("tool", None)])
def test_a_subagent_that_was_only_refused_cost_nothing(send, ledger, below, figure):
    delegation = tool(turn := task(), 0, 100)
    helper = agent(delegation, 0, 100, "helper")
    send(
        turn, delegation, helper, tool(helper) if below == "tool" else chat(helper, 10, 20, (None, None), error=REFUSAL)
    )
    (record,) = ledger.task(ledger.tasks().items[0].task_id).subagents
    assert (record.total_tokens, record.estimated_cost_usd) == (figure, figure)


def test_a_refusal_beside_a_call_of_unknown_cost_makes_no_zero(send, ledger):
    failed = task(error="boom")
    send(failed, chat(failed, tokens=(None, None), error=REFUSAL), chat(failed, 30, 40, (None, None)))
    summary = ledger.run_summary("r")
    assert (summary.estimated_cost_usd, summary.wasted_cost_usd, summary.wasted_tokens) == (None, None, None)


@pytest.mark.parametrize(("beside", "cost"), [("tool", 0), ("silent", None)])
def test_the_cost_of_what_a_prune_would_delete_follows_the_same_rule(send, store, beside, cost):
    send(chat(tokens=(None, None), error=REFUSAL), tool() if beside == "tool" else chat(tokens=(None, None)))
    store.catch_up()
    assert store.prune_extent(PruneSelection("r"), 0).cost_nanos == cost


def test_only_the_gaps_of_failed_tasks_and_of_no_task_make_the_waste_a_lower_bound(send, database, capfd, monkeypatch):
    def wasted():
        report = run_command(capfd, monkeypatch, "report", "r", "--db", database).out
        return " ".join(next(line for line in report.splitlines() if "Spent on failures" in line).split()[3:-6])

    failed, done = task("failed", error="boom"), task("done")
    send(failed, chat(failed, tokens=(4_000_000, 0)), done, chat(done, tokens=(None, None)), dropped(done))
    assert wasted() == "$1.0000 and 4,000,000"
    send(chat(failed, 30, 40, (7, 0), model="unheard-of"))
    assert wasted() == "≥ $1.0000 and 4,000,007"
    send(dropped(None))
    assert wasted() == "≥ $1.0000 and ≥ 4,000,007"
