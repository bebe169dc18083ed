"""What each view shows."""

import pytest
from selenium.webdriver import Keys

from tests.api.page.sample import ODD_ID
from tests.support.server import eventually

pytestmark = pytest.mark.programs


def test_runs_are_listed_newest_first_with_a_chart_of_their_cost(browser, show):
    show()
    assert browser.rows("#runs", "Run", "Cost", "Tokens", "Tasks", "Failed")[:4] == [
        ("tuesday", "$0.2200", "11,200", "1", "0"),
        ("monday", "$0.1080", "12,780", "4", "2"),
        ("gaps", "≥ $0.002000", "≥ 1,177", "3", "0"),
        (ODD_ID, "unknown", "110", "1", "1"),
    ]
    assert browser.attributes(".slot", "title")[1:] == [
        f"{ODD_ID}: unknown",
        "gaps: at least $0.002000",
        "monday: $0.1080",
        "tuesday: $0.2200",
    ]
    *_, on_monday, on_tuesday = browser.bar_heights()
    assert on_monday / on_tuesday == pytest.approx(0.108 / 0.22, abs=0.01)


def test_a_run_shows_totals_models_tasks_failures_and_tools(browser, show):
    show()
    browser.follow("monday")
    assert browser.driver.current_url.endswith("/?run=monday")
    assert browser.driver.title == "monday · spanledger"
    assert browser.figures() == {
        "Cost": ("$0.1080", "$0.0270 a task"),
        "Tokens": ("12,780", "12,000 in, 780 out"),
        "Model calls": ("6", "2 tool calls"),
        "Tasks": ("4", "2 completed, 2 failed"),
        "Cache hit rate": ("16.7%", "saving: $0.0180"),
        "Spent on failures": ("$0.004000", "2,200 tokens; includes cancelled work"),
    }
    assert browser.rows("#models", "Model", "Cost", "Calls") == [("big", "$0.1000", "2"), ("small", "$0.008000", "4")]
    assert browser.rows("#tasks", "Task", "Cost")[:2] == [("dear.py", "$0.1000"), ("lead.py", "$0.004000")]
    assert browser.rows("#reasons", "Reason", "Examples", "Tasks", "Cost") == [
        ("task_failed KeyError: no row 1", "bad1.py bad2.py", "2", "$0.004000")
    ]
    # The result added 6000 - 2000 - 100 tokens to a step whose 6000 input tokens cost $0.042.
    assert browser.rows("#tools", "Tool", "Result tokens (estimate)", "Result cost (estimate)", "Mean latency") == [
        ("read_file", "3,900", "$0.0273", "200 ms"),
        ("delegate", "unknown", "unknown", "600 ms"),
    ]
    assert browser.text("#gaps") == ""


def test_a_session_shows_its_architecture_turns_calls_and_rounds(browser, show):
    show("?sessions")
    assert ("talk", "dual_agent", "$0.008000") in browser.rows("main", "Session", "Architecture", "Cost")
    browser.follow("talk")
    assert browser.figures()["Architecture"] == ("dual_agent", "1 fallback")
    assert browser.figures()["Wall time"] == ("2.9 s", "2 turns")
    assert browser.rows("#calls", "Turn", "Agent", "Kind", "Duration") == [
        ("Turn 1", "chat_agent", "chat_completion", "300 ms"),
        ("Turn 2", "chat_agent", "chat_completion", "500 ms"),
        ("Turn 2", "kernel", "argument_fallback", "200 ms"),
        ("Turn 2", "kernel", "tool_execution", "200 ms"),
    ]
    rounds = [("Turn 2", "1", "unknown", "3,000"), ("Turn 1", "1", "120 ms", "1,000")]
    eventually(lambda: browser.rows("#rounds", "Turn", "Round", "First text", "Input") == rounds)
    assert browser.rows("#turns", "Turn", "Wall time") == [("Turn 1", "400 ms"), ("Turn 2", "2.5 s")]
    browser.follow("wall time")
    assert browser.rows("#turns", "Turn") == [("Turn 2",), ("Turn 1",)]


def test_failures_of_all_runs_and_of_one(browser, show):
    show("?failures")
    assert browser.rows("#runs", "Run", "OK", "Failed") == [("monday", "2", "2"), (ODD_ID, "0", "1")]
    assert browser.rows("#reasons", "Tasks") == [("2",), ("1",)]
    browser.follow("2")
    assert sorted(browser.rows("#tasks", "Task", "Cost")) == [("bad1.py", "$0.002000"), ("bad2.py", "$0.002000")]


def test_two_runs_are_compared(browser, show):
    show("?run=tuesday")
    browser.open(browser.find(".facts a").get_attribute("href"))
    browser.find("[name=a]").send_keys("monday")
    browser.submit(Keys.ENTER)
    cost, *_ = browser.rows("#totals", "Figure", "A", "B", "Change", "Relative")
    assert browser.texts("#totals .facts li") == ["A: monday", "B: tuesday"]
    assert cost == ("Cost", "$0.1080", "$0.2200", "+$0.1120", "+103.7%")
    assert browser.rows("#subjects", "Subject", "Change") == [("dear.py", "+$0.1200")]
    assert "different subjects" in browser.text(".notice")
