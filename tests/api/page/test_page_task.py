"""A task's view: its steps, its context and its calls."""

import pytest
from selenium.webdriver import Keys

from tests.api.page.sample import LONG_TEXT, first_task
from tests.support.spans import Span, chat, request, task, tool

pytestmark = pytest.mark.programs

DASH = "\N{EN DASH}"


def test_a_task_shows_its_steps_context_calls_and_trace(browser, show, site):
    show("?run=monday")
    browser.follow("dear.py")
    assert browser.texts(".step-head") == [
        "1 User",
        "2 Model big 2,000 in, 100 out",
        "3 Tool read_file 8 characters",
        "4 Model big 6,000 in (2,000 cached), 280 out",
    ]
    assert browser.bar_heights() == pytest.approx([1 / 3, 1], abs=0.01)
    assert browser.texts(".labels span") == ["Step 2", "Step 4"]
    assert browser.rows("#calls", "Model or tool", "Cost", "Spans and rates") == [
        ("big", "$0.0300", "2 spans merged"),
        ("read_file", DASH, "1 span"),
        ("big", "$0.0700", "1 span"),
    ]
    # The input grew by 4,000 tokens, of which 100 were the model's own output.
    assert browser.rows("#tools", "Tool", "Result tokens (estimate)") == [("read_file", "3,900")]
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


def test_a_long_task_names_its_chart_by_the_ends_and_admits_a_cut_result(browser, scratch):
    long = task("long.py")
    result = tool(long, 500, 600, more={"gen_ai.tool.call.result": "x" * 5000})
    scratch.send(request(long, *(chat(long, 10 * n, 10 * n + 5) for n in range(9)), result, run="long-task"))
    browser.open(f"{scratch.url}?run=long-task")
    browser.follow("long.py")
    assert browser.texts(".ends span") == ["Step 1", "Step 9"]
    assert browser.texts("#steps summary") == ["The first 2,000 characters"]


def test_a_tool_result_shows_its_whole_size_and_a_bar_opens_its_step(browser, scratch):
    long = task("steps.py", 0, 9000)
    result = tool(long, 5, 8, more={"gen_ai.tool.call.result": "x" * 5000})
    calls = [chat(long, 10 * n, 10 * n + 4, (100 * n + 100, 1)) for n in range(210)]
    scratch.send(request(long, *calls, result, run="steps"))
    browser.open(f"{scratch.url}?task={first_task(scratch, 'steps')['task_id']}")
    assert browser.text("#step-2 .step-head") == "2 Tool search 5,000 characters"
    assert browser.texts("#context :is(.unit, .ticks span)") == ["Input tokens", "30,000", "15,000", "0"]
    browser.find(".slot[title^='Step 90:']").click()
    assert browser.text(":target .step-tokens") == "8,900 in, 1 out"
    browser.click(".slot[title^='Step 211:']")  # on the second page of steps
    assert browser.text(":target .step-tokens") == "21,000 in, 1 out"
    assert browser.run("return document.querySelector(':target').getBoundingClientRect().top < innerHeight")


def test_a_long_error_is_folded_wherever_it_shows(browser, scratch):
    failed = task("traceback.py", error=LONG_TEXT, session="long-error")
    scratch.send(request(failed, tool(failed, error=LONG_TEXT), run="long-error"))
    task_id = first_task(scratch, "long-error")["task_id"]
    for view in (f"task={task_id}", "run=long-error", "failures&run=long-error", "session=long-error"):
        browser.open(f"{scratch.url}?{view}")
        assert "the end" not in browser.text(), view
        browser.find(".folded summary").click()
        assert LONG_TEXT in browser.text()
