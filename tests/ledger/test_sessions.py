import subprocess
import sys
from pathlib import Path

import pytest

from spanledger.ledger import Ledger
from tests.support.spans import agent, chat, task, tool

EXAMPLE = Path(__file__).parents[2] / "examples" / "two_architectures.py"


def key(name):
    return {"spanledger.metric_key": name}


@pytest.mark.programs
@pytest.mark.databases("sqlite")
def test_one_conversation_in_both_architectures(database, monkeypatch):
    monkeypatch.setenv("SPANLEDGER_DATABASE", database)

    def converse():
        subprocess.run([sys.executable, EXAMPLE], check=True, capture_output=True, timeout=120)
        with Ledger() as ledger:
            return [ledger.session_usage(f"demo-{mode}") for mode in ("chat_agent_tools", "dual_agent")]

    direct, dual = converse()
    assert direct.session.tool_call_count == dual.session.tool_call_count == 2
    assert (direct.session.total_input_tokens, dual.session.total_input_tokens) == (
        2 * 900 + 3 * 1000,
        2 * 400 + 600 + 3 * 500,
    )
    assert ([turn.fallback_count for turn in dual.turns], direct.session.fallback_count) == ([0, 0, 1], 0)
    assert dual.turns[2].estimated_cost_usd - dual.turns[0].estimated_cost_usd == pytest.approx(
        (600 * 0.25 + 20 * 2) / 1e6
    )
    assert [(call.agent, call.call_kind, call.used_fallback, call.event_name) for call in dual.calls[-3:-1]] == [
        ("event_agent", "argument_fallback", True, "reschedule"),
        ("event_kernel", "tool_execution", True, "reschedule"),
    ]
    assert {turn.tool_invocation_mode for turn in dual.turns} == {"dual_agent"}
    assert converse() == [direct, dual]


def test_a_key_is_the_earliest_answered_call_whichever_arrives_first(send, ledger):
    turns = [task(start=start, end=start + 100, session="s") for start in (0, 200, 400)]
    send(turns[2], chat(turns[2], 410, 420, (300, 0), more=key("k")))
    assert ledger.session_usage("s").session.total_tokens == 300
    send(turns[0], chat(turns[0], 10, 20, (None, None), error="Error code: 500", more=key("k")))
    send(turns[1], chat(turns[1], 210, 220, (200, 0), more=key("k")))
    found = ledger.session_usage("s").session
    assert (found.total_tokens, found.turn_count, found.wall_time_ms, found.call_count) == (200, 1, 100, 1)


def test_a_key_reaches_no_further_than_its_session_or_task(send, ledger):
    for root in (task(session="s"), task(session="t"), task(), task()):
        send(root, chat(root, 10, 20, more=key("k")), chat(root, 30, 40, more=key("k")))
    assert ledger.run_summary("r").llm_step_count == 4


def test_clones_are_shown_with_their_task_and_count_nowhere(send, ledger):
    turn = task(session="s")
    send(turn, chat(turn), chat(turn, 30, 40), tool(turn, 50, 60, more={"spanledger.deduplicated_from": "x"}))
    usage = ledger.session_usage("s")
    assert (usage.call_count, usage.session.tool_call_count, len({call.metric_key for call in usage.calls})) == (
        2,
        0,
        2,
    )
    assert [call.status for call in ledger.task(usage.turns[0].task_id).calls] == ["answered", "answered", "clone"]


def test_failed_fallbacks_count_as_fallbacks(send, ledger):
    turn, kind = task(session="s"), {"spanledger.call_kind": "argument_fallback"}
    send(turn, chat(turn, 10, 20, (None, None), error="Error code: 429", more=kind), chat(turn, 30, 45, more=kind))
    assert (ledger.session_usage("s").session.fallback_count, ledger.session_usage("s").session.elapsed_ms) == (2, 25)


def test_the_mode_never_changes(send, ledger, store):
    for start, mode in ((500, "dual_agent"), (0, "chat_agent_tools"), (900, None)):
        send(task(start=start, session="s", more={"spanledger.tool_invocation_mode": mode}))
        ledger.sessions()
    store.rebuild()
    (found,) = ledger.sessions().items
    assert (found.tool_invocation_mode, found.anomalous_value) == ("dual_agent", 1)
    assert store.counters.snapshot(backlog=0).anomalous_value == 1


def test_the_outermost_session_wins(send, ledger):
    turn = task(session="outer")
    inner = agent(turn, more={"gen_ai.conversation.id": "thread"})
    send(inner, chat(inner))
    assert [one.session_id for one in ledger.sessions().items] == ["thread"]
    send(turn)
    assert [one.session_id for one in ledger.sessions().items] == ["outer"]


def test_pages_are_capped_and_totals_whole(send, ledger):
    for n in range(30):
        turn = task(start=n * 100, end=n * 100 + 50, session="s")
        send(turn, *(chat(turn, n * 100 + i, n * 100 + i + 1, (10 * n + i, 0)) for i in range(n % 4)))
    billed = [10 * n + i for n in range(30) for i in range(n % 4)]
    for offset in (0, 7, 28, 41, 100):
        page = ledger.session_usage("s", limit=4, offset=offset)
        assert [call.input_tokens for call in page.calls] == billed[offset : offset + 4]
        assert [turn.turn_index for turn in page.turns] == list(range(1, 31))[offset : offset + 4]
        assert (page.turn_count, page.call_count, page.session.total_tokens) == (30, len(billed), sum(billed))


def test_frames_may_come_before_their_task_and_name_it_as_it_was_declared(send, ledger):
    turn = task(session="s")
    frame = {"spanledger.marker": "subagent", "gen_ai.conversation.id": "s", "spanledger.subagent.tool_call_id": "c"}
    frame["spanledger.subagent.task_id"] = turn.attributes["spanledger.task.id"]
    send(agent(None, 20, 21, more={**frame, "spanledger.subagent.tool_status": "error"}))
    assert ledger.runs().items == []
    send(
        agent(
            None,
            10,
            11,
            more={**frame, "spanledger.subagent.total_tokens": 50, "spanledger.subagent.tool_status": "running"},
        )
    )
    send(turn)
    detail = ledger.task(ledger.run_usage("r").items[0].task_id)
    assert [(one.total_tokens, one.tool_status) for one in detail.subagents] == [(50, "error")]
    assert detail.gaps.subagents_without_calls == 1


def test_a_nested_task_has_the_number_of_the_turn_that_it_ran_in(send, ledger):
    slow, quick, last = (task(name, start, 900, session="s") for name, start in (("slow", 0), ("quick", 5), ("z", 99)))
    send(last, quick, slow, task("early", 0, 4, parent=slow), task("late", 50, 60, parent=slow))
    usage = ledger.session_usage("s")
    assert {turn.subject_path: (turn.turn_number, turn.nested) for turn in usage.turns} == {
        "slow": (1, False),
        "early": (1, True),
        "quick": (2, False),
        "late": (1, True),
        "z": (3, False),
    }
    assert ([turn.turn_index for turn in usage.turns], usage.session.nested_count) == ([1, 2, 3, 4, 5], 2)


def test_a_missing_parent_is_work_in_progress_only_while_its_task_is_open(send, ledger):
    def in_progress():
        return {one.name: one.in_progress for one in ledger.session_usage("s").advice if one.kind == "gap"}

    send(chat(task(), more={"gen_ai.conversation.id": "s"}))
    assert in_progress() == {"open_tasks": True, "calls_without_parent": True}
    ended = task(session="s")
    names = {name: ended.attributes[name] for name in ("spanledger.task.id", "gen_ai.conversation.id")}
    send(ended, chat(tool(ended), more={"spanledger.task.inherited": True, **names}))
    assert in_progress() == {"open_tasks": True, "calls_without_parent": False}


def test_the_list_of_sessions_may_lag_behind_their_tasks(send, ledger, store):
    send(task(session="new"), task(session="listed"))
    store.catch_up()
    with store.database.writing() as connection:
        connection.exec_driver_sql("UPDATE spanledger_sessions SET session_id = 'gone' WHERE session_id = 'new'")
    assert [one.session_id for one in ledger.sessions().items] == ["listed"]
    assert ledger.session_usage("new").turn_count == 1
