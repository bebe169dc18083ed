"""What each view shows."""

import pytest
from selenium.webdriver import Keys

from spanledger.cli.output.terminal import money
from tests.api.page.sample import LONG_TEXT, ODD_ID, first_task
from tests.support.server import eventually
from tests.support.spans import Span, chat, request, task, tool

pytestmark = pytest.mark.programs

DASH = "\N{EN DASH}"


def heights(browser):
    """Of the chart's bars, as shares of the tallest."""
    found = browser.run("return [...document.querySelectorAll('.bar')].map((x) => x.getBoundingClientRect().height)")
    return [height / max(found) for height in found]


def test_runs_are_listed_newest_first_with_their_cost_over_time(browser, show):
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
    *_, on_monday, on_tuesday = heights(browser)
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
        "Spent on failures": ("$0.004000", "2,200 tokens"),
    }
    assert browser.rows("#models", "Model", "Cost", "Calls") == [("big", "$0.1000", "2"), ("small", "$0.008000", "4")]
    assert browser.rows("#tasks", "Task", "Cost")[:2] == [("dear.py", "$0.1000"), ("lead.py", "$0.004000")]
    assert browser.rows("#reasons", "Reason", "Examples", "Tasks", "Cost wasted") == [
        ("task_failed KeyError: no row 1", "bad1.py bad2.py", "2", "$0.004000")
    ]
    # The result added 6000 - 2000 - 100 tokens to a step whose 6000 input tokens cost $0.042.
    assert browser.rows("#tools", "Tool", "Result tokens (estimate)", "Result cost (estimate)", "Mean latency") == [
        ("read_file", "3,900", "$0.0273", "200 ms"),
        ("delegate", "unknown", "unknown", "600 ms"),
    ]
    assert browser.text("#gaps") == ""


def test_unknown_is_never_zero_and_incomplete_totals_are_lower_bounds(browser, show, site):
    show("?run=gaps")
    assert browser.figures()["Cost"] == ("≥ $0.002000", "incomplete: see the gaps")
    assert browser.rows("#tasks", "Task", "Cost", "Tokens") == [
        ("priced", "$0.002000", "1,100"),
        ("silent", "unknown", "unknown"),
        ("unpriced", "unknown", "77"),
    ]
    advice = site.get("/api/runs/gaps/usage/summary")["advice"]
    assert {"calls_without_usage", "unpriced_calls"} <= {one["name"] for one in advice}
    for one in advice:
        assert " ".join(one["message"].replace("`", "").split()) in browser.text("#gaps")
    browser.follow("silent")
    assert browser.texts(".step-tokens") == ["unknown in, unknown out"]
    assert browser.attributes(".slot", "title") == ["Step 1: unknown"]
    assert "$0" not in browser.text()


def test_a_task_shows_its_steps_context_calls_and_trace(browser, show, site):
    show("?run=monday")
    browser.follow("dear.py")
    assert browser.texts(".step-head") == [
        "1 User",
        "2 Model big 2,000 in, 100 out",
        "3 Tool read_file",
        "4 Model big 6,000 in (2,000 cached), 280 out",
    ]
    assert heights(browser) == pytest.approx([1 / 3, 1], abs=0.01)
    assert browser.texts(".labels span") == ["Step 2", "Step 4"]
    assert browser.rows("#calls", "Model or tool", "Cost", "Spans and rates") == [
        ("big", "$0.0300", "2 spans merged"),
        ("read_file", DASH, "1 span"),
        ("big", "$0.0700", "1 span"),
    ]
    browser.find("#calls summary").send_keys(Keys.ENTER)
    for words in ("sdk", "From price file", "input: $10 per million", "output: $100 per million"):
        assert words in browser.text("#calls details[open]")
    assert "the end" not in browser.text("#steps")
    browser.find("#steps summary").send_keys(Keys.ENTER)
    assert LONG_TEXT in browser.text("#steps")
    trace_id = first_task(site, "monday")["trace_id"]
    assert browser.attributes("a[rel=noreferrer]", "href") == [f"http://localhost:16686/trace/{trace_id}"]


def test_a_task_lists_its_subagents(browser, show):
    show("?run=monday")
    browser.follow("lead.py")
    assert browser.rows("#subagents", "Sub-agent", "Model", "Tokens", "Cost") == [
        ("researcher", "small", "1,100", "$0.002000")
    ]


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


def test_usage_is_grouped_and_ranged_by_its_form(browser, show):
    show("?usage&since=2026-12-25")
    assert browser.rows("#groups", "Day", "Cost") == [("2026-12-25", "$0.1080"), ("2026-12-26", "$0.2200")]
    browser.find("select").send_keys("tag")
    browser.submit(Keys.TAB, "team", Keys.ENTER)
    assert browser.rows("#groups", "Tag:team", "Cost") == [("(without this tag)", "$0.2280"), ("core", "$0.1000")]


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


def test_a_subagent_known_only_from_frames_has_no_price_and_the_trace_no_link(browser, scratch):
    turn = task(None, session="frames", more={"spanledger.task.id": "remote"})
    frame = {"task_id": "remote", "tool_call_id": "c", "name": "far", "total_tokens": 900}
    attributes = {f"spanledger.subagent.{name}": value for name, value in frame.items()}
    marker = {"spanledger.marker": "subagent", "spanledger.session.id": "frames", **attributes}
    scratch.send(request(turn, Span("frame", 5, 5, marker, turn)))
    browser.open(f"{scratch.url}?session=frames")
    browser.follow("Turn 1")
    assert browser.rows("#subagents", "Sub-agent", "Tokens", "Cost", "Tool calls") == [
        ("far calls not seen: in no total", "900", "unknown", "unknown")
    ]
    assert f"Trace {turn.trace_id}" in browser.texts(".facts li")


def test_what_was_never_billed_is_not_shown_as_unknown(browser, scratch):
    failed = task("refused.py", error="slow down", more={"error.type": "RateLimitError"})
    refusal = chat(failed, 50, 60, (None, None), error="Error code: 429", more={"error.type": "RateLimitError"})
    spans = (failed, chat(failed), tool(failed, more={"gen_ai.agent.name": "kernel"}), refusal)
    scratch.send(request(*spans, run="refused"))
    browser.open(f"{scratch.url}?usage&group=agent&run=refused")
    assert browser.rows("#groups", "Agent", "Input", "Tool calls") == [
        ("chat_agent", "100", "0"),
        ("kernel", "0", "1"),
    ]
    browser.open(f"{scratch.url}?run=refused")
    browser.follow("refused.py")
    assert browser.text(".notice.bad") == "rate_limited: RateLimitError: slow down"
    assert browser.figures()["Model calls"] == ("1", "1 more failed; 1 tool call")
    assert browser.rows("#calls", "Input") == [("100",), (DASH,), (DASH,)]


def test_a_call_that_was_cut_off_has_an_unknown_cost(browser, scratch):
    slow = task("slow.py")
    cut_off = chat(slow, tokens=(None, None), error="timed out", more={"error.type": "TimeoutError"})
    scratch.send(request(slow, cut_off, run="cut-off"))
    browser.open(f"{scratch.url}?run=cut-off")
    browser.follow("slow.py")
    assert browser.rows("#calls", "Input", "Cost") == [("unknown", "unknown")]


def test_a_long_task_names_its_chart_by_the_ends_and_admits_a_cut_result(browser, scratch):
    long = task("long.py")
    result = tool(long, 500, 600, more={"gen_ai.tool.call.result": "x" * 5000})
    scratch.send(request(long, *(chat(long, 10 * n, 10 * n + 5) for n in range(7)), result, run="long-task"))
    browser.open(f"{scratch.url}?run=long-task")
    browser.follow("long.py")
    assert browser.texts(".ends span") == ["Step 1", "Step 7"]
    assert browser.texts("#steps summary") == ["The first 2,000 characters"]


def test_money_has_the_digits_of_the_terminal(browser, show):
    amounts = [0, 4e-9, 0.000052, 0.004346, 0.42, 12.5, 1234.567]
    show()
    script = "return import('./page/format.js').then(({ money }) => arguments[0].map(money))"
    assert browser.run(script, amounts) == [money(amount) for amount in amounts]
