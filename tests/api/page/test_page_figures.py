"""What is unknown, a lower bound or exact, and how money is rounded."""

import pytest

from spanledger.ledger.reports.wording import money
from tests.api.page.sample import first_task, small
from tests.support.spans import chat, request, task, tool

pytestmark = pytest.mark.programs

DASH = "\N{EN DASH}"


def test_unknown_is_never_zero_and_incomplete_totals_are_lower_bounds(browser, show, site):
    show("?run=gaps")
    assert browser.figures()["Cost"] == ("≥ $0.002000", "incomplete: see the gaps")
    assert browser.rows("#tasks", "Task", "Cost", "Tokens") == [
        ("silent", "unknown", "unknown"),
        ("unpriced", "unknown", "77"),
        ("priced", "$0.002000", "1,100"),
    ]
    advice = site.get("/api/runs/gaps/usage/summary")["advice"]
    assert {"calls_without_usage", "unpriced_calls"} <= {one["name"] for one in advice}
    for one in advice:
        assert " ".join(one["message"].replace("`", "").split()) in browser.text("#gaps")
    assert f"List prices are as of {site.get('/api/runs/gaps/usage/summary')['prices_as_of']}." in browser.text()
    browser.follow("silent")
    assert browser.texts(".step-tokens") == ["unknown in, unknown out"]
    assert browser.attributes(".slot", "title") == ["Step 1: unknown"]
    assert "$0" not in browser.text()


def test_what_was_never_billed_is_not_shown_as_unknown(browser, scratch):
    failed = task("refused.py", error="slow down", more={"error.type": "RateLimitError"})
    refusal = chat(failed, 50, 60, (None, None), error="Error code: 429", more={"error.type": "RateLimitError"})
    spans = (failed, chat(failed), tool(failed, more={"gen_ai.agent.name": "kernel"}), refusal)
    scratch.send(request(*spans, run="refused"))
    browser.open(f"{scratch.url}?explore&group_by=agent&where=run=refused")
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


def test_money_has_the_digits_of_the_terminal(browser, show):
    halves = {0.01005: "$0.0101", 0.03125: "$0.0313", 0.0000125: "$0.000013", 100.125: "$100.13", 1.00005: "$1.0001"}
    amounts = [*halves, 0, 4e-9, 0.000052, 0.004346, 0.42, 12.5, 99.99995, 1234.567, *(n * 5e-7 for n in range(999))]
    show()
    module = "document.querySelector('script').src.replace('main.js', 'format.js')"
    script = f"return import({module})" + ".then(({ money }) => arguments[0].map(money))"
    assert browser.run(script, amounts) == [money(amount) for amount in amounts]
    assert browser.run(script, list(halves)) == list(halves.values())


def test_a_missing_price_makes_a_lower_bound_of_the_cost_only(browser, scratch):
    mixed = task("mixed.py", session="one-unpriced", error="boom")
    spans = (mixed, small(mixed, 10, 20), chat(mixed, 30, 40, (70, 7), model="home-made"))
    scratch.send(request(*spans, run="one-unpriced"))
    views = ("run=", "session=", "explore&group_by=run&where=run=", "tasks&where=run=", "failures&run=", "search=")
    task_id = first_task(scratch, "one-unpriced")["task_id"]
    for view in (*(f"{view}one-unpriced" for view in views), f"task={task_id}"):
        browser.open(f"{scratch.url}?{view}")
        assert set(browser.texts(".bound")) == {"≥ $0.002000"}, view
        assert "1,177" in browser.text()


def test_unpriced_tasks_stand_above_a_long_list_that_is_sorted_by_cost(browser, scratch):
    priced, unpriced = [task(f"{n}.py", n) for n in range(60)], task("unpriced.py")
    calls = [*(small(one, 100, 110) for one in priced), chat(unpriced, model="home-made")]
    scratch.send(request(*priced, unpriced, task("free.py"), *calls, run="long-list"))
    for view in ("run=long-list", "run=long-list&sort=estimated_cost_usd", "tasks&where=run=long-list"):
        browser.open(f"{scratch.url}?{view}")
        assert browser.rows("#incomplete", "Task", "Cost") == [("unpriced.py", "unknown")]
        assert browser.find("#incomplete").rect["y"] < browser.find("#tasks").rect["y"]


def test_advice_shows_code_as_code(browser, show):
    show("?run=gaps")
    assert {"--free", "stream_usage=True"} <= set(browser.texts("#gaps code"))
    assert browser.text("#gaps pre").startswith("spanledger prices set")
    assert "`" not in browser.text()
