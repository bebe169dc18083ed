"""How the terminal words and rounds what it shows."""

import pytest

from spanledger.cli import terminal
from spanledger.ledger.reports.wording import money
from tests.support.spans import agent, chat, run_marker, task, tool

ROUNDED = {
    0: "$0.00",
    4e-9: "$0.000000004",
    0.0000125: "$0.000013",
    0.0004375: "$0.000438",
    0.01235: "$0.0124",
    0.03125: "$0.0313",
    1.00005: "$1.0001",
    100.125: "$100.13",
    1234.565: "$1,234.57",
}


@pytest.mark.parametrize(("usd", "shown"), ROUNDED.items())
def test_a_half_is_rounded_up(usd, shown):
    assert money(usd) == shown


def test_a_missing_price_bounds_the_cost_and_not_the_tokens(send, cli):
    work = task(error="boom")
    send(work, chat(work, tokens=(1000, 0)), chat(work, 30, 40, (70, 7), model="home-made"))
    words = cli("report").words
    assert "Cost ≥ $0.000250 Tokens 1,077 " in words
    assert "Spent on failures ≥ $0.000250 and 1,077 tokens on failed and cancelled tasks" in words
    send(chat(work, 50, 60, (None, None)))
    assert "Tokens ≥ 1,077 " in cli("report").words


def test_an_unpriced_task_is_listed_however_many_priced_ones_there_are(send, cli):
    priced, unpriced = [task(f"{n}.py") for n in range(11)], task("unpriced.py")
    send(*priced, *map(chat, priced), unpriced, chat(unpriced, model="home-made"))
    _, _, after = cli("report").words.partition("Tasks whose cost is incomplete")
    assert "unpriced.py completed 1 110 1,000 ms unknown Incomplete" in after
    assert after.count(".py") == 1


def test_a_run_whose_tasks_all_failed_is_not_green(send, cli, monkeypatch):
    send(run_marker("run_start", 0), task(error="boom"), run_marker("run_end", 2000, status="completed"))
    styles = []
    monkeypatch.setattr(terminal._console(), "print", lambda text, **_: styles.append(getattr(text, "style", "")))
    cli("report")
    assert "bold red" in styles
    assert "green" not in styles


def test_a_run_whose_tasks_all_failed_says_so(send, cli):
    send(run_marker("run_start", 0), task(error="boom"), run_marker("run_end", 2000, status="completed"))
    assert "Run r: failed (it ran to its end, but no task succeeded)" in cli("report").words


def test_a_session_in_mid_turn_is_in_progress_and_subagents_name_their_turn(send, cli):
    first, second = task(None, 0, 900, session="s"), task(None, 1000, 1900, session="s")
    delegation = tool(second, 1100, 1500, id="call-1")
    send(first, task("inner", 10, 20, parent=first), second, delegation, agent(delegation, 1110, 1490, "scout"))
    send(chat(task(), 2000, 2100, more={"gen_ai.conversation.id": "s"}))
    words = cli("report", "--session", "s").words
    for part in ("Turns 3, with 1 nested task", "in 1 completed", "3 in progress", "2 scout call-1"):
        assert part in words
    assert "work is in progress" in words
    assert "never arrived" not in words


def test_every_report_marks_tokens_that_are_a_lower_bound(send, cli):
    work = task(error="boom")
    send(work, chat(work, tokens=(1000, 50)), chat(work, 30, 40, (None, None)))
    assert "≥ 1,050 ≥ $" in cli("failures").words.partition("Failed tasks")[2]
    assert "Total 2 ≥ 1,000 " in cli("usage").words
    assert "Tokens ≥ 1,000 in, ≥ 50 out" in cli("task", cli("find", "--json").json["items"][0]["task_id"]).words
