"""The chart of a task's context: whose each bar is, and what made it grow."""

import pytest

from tests.api.page.sample import LONG_TEXT, first_task
from tests.support.logs import captured
from tests.support.server import eventually
from tests.support.spans import agent, chat, request, task, tool

pytestmark = pytest.mark.programs

IN_VIEW = """const { top, bottom } = document.querySelector(arguments[0]).getBoundingClientRect();
    return top >= 0 && bottom <= innerHeight"""
COLOURS = "return [...document.querySelectorAll('.bar')].map((bar) => getComputedStyle(bar).backgroundColor)"


def result(parent, at, name, text, end=None):
    return tool(parent, at, end or at + 1, name, more={"gen_ai.tool.call.result": text})


def show_task(browser, scratch, run, *spans):
    scratch.send(request(*spans, run=run))
    browser.open(f"{scratch.url}?task={first_task(scratch, run)['task_id']}")


@pytest.mark.parametrize("width", [1200, 360])
def test_the_tall_bar_opens_the_longest_of_parallel_results_on_the_page_before(browser, scratch, width):
    long = task("long.py", 0, 9000)
    before = [chat(long, 10 * n, 10 * n + 4, (1000, 10)) for n in range(192)]
    results = [result(long, 2000 + n, f"read_{n}", LONG_TEXT * (40 if n == 1 else 1)) for n in range(8)]
    browser.emulate(width=width, height=600)
    show_task(browser, scratch, f"tall-{width}", long, *before, *results, chat(long, 3000, 3010, (13_000, 10)))
    browser.click("#steps [rel=next]")
    assert (
        browser.text("#step-201 .step-body .detail")
        == "+12,000 input tokens since step 192. Likeliest source: step 194."
    )
    browser.run("window.left = true; document.querySelector('.slot:last-child').click()")
    eventually(lambda: browser.run("return !window.left") and browser.texts(":target"))
    assert browser.text(":target .step-head") == "194 Tool read_1 40,280 characters"
    assert browser.run(IN_VIEW, ":target")
    assert (
        browser.text(":target .step-effect")
        == "This went into the input of step 201, which grew by 12,000 tokens to 13,000."
    )
    browser.click(":target .step-effect a")
    assert browser.text(":target .step-tokens") == "13,000 in, 10 out"


def test_bars_and_steps_say_whose_they_are_and_each_agent_grows_by_itself(browser, scratch):
    lead = task("lead.py")
    delegation = result(lead, 30, "delegate", "a short report", end=200)
    helper = agent(delegation, 31, 199, "researcher")
    own = [chat(helper, 40, 50, (300, 10)), result(helper, 60, "fetch", LONG_TEXT), chat(helper, 70, 80, (9000, 10))]
    show_task(
        browser,
        scratch,
        "whose",
        lead,
        chat(lead, 10, 20, (1000, 10)),
        delegation,
        helper,
        *own,
        chat(lead, 300, 310, (1200, 10)),
    )
    main, sub = "chat_agent", "researcher (in delegate)"
    assert browser.texts(".step-head .key") == [main, main, sub, sub, sub, main]
    assert browser.texts("figcaption .key") == [main, sub]
    assert browser.attributes(".slot", "title") == [
        f"Step 1: 1,000, {main}",
        f"Step 3: 300, {sub}",
        f"Step 5: 9,000, {sub}, +8,700 since step 3",
        f"Step 6: 1,200, {main}, +200 since step 1",
    ]
    assert browser.attributes(".slot", "href") == ["#step-1", "#step-3", "#step-4", "#step-2"]
    first, second, third, fourth = browser.run(COLOURS)
    assert first == fourth != second == third


def test_a_coding_agents_side_call_is_told_from_its_conversation(browser, scratch):
    for logs in captured("agents/gemini-cli", ["logs"]):
        scratch.http.post("/v1/logs", json=logs).raise_for_status()
    browser.open(f"{scratch.url}?session=057e1051-db57-4b30-994d-775f9b3335dc")
    browser.follow("Turn 1")
    assert [title.partition(": ")[2].partition(" since")[0] for title in browser.attributes(".slot", "title")] == [
        "480, utility_router",
        "10,741, gemini-cli",
        "11,320, gemini-cli, +579",
        "12,228, gemini-cli, +908",
    ]


def test_a_failed_call_is_marked_among_the_steps_and_in_the_chart(browser, scratch):
    own = task("flaky.py")
    broken = chat(own, 50, 60, (900, 5), error="Server error", more={"error.type": "500"})
    failed_tool = tool(own, 30, 40, error="No such file")
    show_task(browser, scratch, "flaky", own, chat(own), failed_tool, broken, chat(own, 70, 80, (900, 10)))
    assert browser.texts(".step-outcome") == ["failed No such file", "cut off 500: Server error"]
    assert browser.attributes(".slot.marked", "title") == ["Step 3: 900, cut off, +800 since step 1"]
    assert browser.texts("figcaption .key") == ["failed or cut off"]
    assert browser.attributes(".slot", "href") == ["#step-1", "#step-2", "#step-2"]
