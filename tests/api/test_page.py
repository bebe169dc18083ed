"""The page in Chromium, against real servers. Expected figures are worked out by hand from PRICES."""

import json
from urllib.parse import quote

import pytest
from selenium.webdriver import Keys

from tests.support.browser import Browser
from tests.support.server import Server, eventually
from tests.support.spans import Span, agent, chat, request, task, tool

pytestmark = pytest.mark.programs

PRICES = """
[models.big]
input_mtok = 10
cache_read_mtok = 1
output_mtok = 100
[models.small]
input_mtok = 1
output_mtok = 10
"""
DAY = 86_400_000
CACHED = "gen_ai.usage.cache_read.input_tokens"
MARKUP = "<img src=x onerror=alert(1)><b>bold</b></pre><script>alert(2)</script>"
ODD_ID = f"夜/a b?c#d&e=%2F+{MARKUP}"
LONG_TEXT = "word " * 200 + "the end"


def says(role, text):
    return json.dumps([{"role": role, "parts": [{"type": "text", "content": text}]}])


def small(parent, start, end, tokens=(1000, 100), more=None, **options):
    """By default $0.001 in and $0.001 out."""
    return chat(parent, start, end, tokens, model="small", more={CACHED: 0, **(more or {})}, **options)


def monday():
    """$0.10 for dear.py, $0.004 for lead.py and $0.002 for each of two failures."""
    dear = task("dear.py", 0, 3000, more={"spanledger.tag.team": "core"})
    question = {"gen_ai.input.messages": says("user", "Summarise dear.py"), CACHED: 0}
    first = chat(dear, 10, 500, (2000, 100), model="big", id="first", more=question)  # 0.02 + 0.01
    answer = {"gen_ai.output.messages": says("assistant", LONG_TEXT), CACHED: 2000}
    lead = task("lead.py", 100, 1100)
    delegation = tool(lead, 300, 900, "delegate", id="call-1")
    researcher = agent(delegation, 310, 890, "researcher")
    failed = [task(f"bad{n}.py", 200, 700, error=f"no row {n}", more={"error.type": "KeyError"}) for n in (1, 2)]
    return [
        *(dear, first, chat(first, 11, 499, (2000, 100), model="big", id="first", scope="sdk", more={CACHED: 0})),
        tool(dear, 600, 800, "read_file", more={"gen_ai.tool.call.result": "print(1)"}),
        chat(dear, 900, 2000, (6000, 280), model="big", more=answer),  # 0.04 + 0.002 + 0.028
        *(lead, small(lead, 110, 200), delegation, researcher, small(researcher, 320, 800)),
        *(span for one in failed for span in (one, small(one, 210, 300))),
    ]


def tuesday():
    dear = task("dear.py", DAY, DAY + 1000)
    return [dear, chat(dear, DAY + 10, DAY + 20, (10_000, 1200), model="big", more={CACHED: 0})]  # 0.10 + 0.12


def with_gaps():
    """One priced call, one without usage and one without a price."""
    priced, silent, unpriced = (task(name, -DAY, -DAY + 100) for name in ("priced", "silent", "unpriced"))
    return [
        *(priced, small(priced, -DAY, -DAY + 10)),
        *(silent, chat(silent, -DAY, -DAY + 10, (None, None), model="big")),
        *(unpriced, chat(unpriced, -DAY, -DAY + 10, (70, 7), model="home-made")),
    ]


def with_markup():
    at, tags = -2 * DAY, {"error.type": MARKUP, "spanledger.tag.note": MARKUP}
    turn = task(MARKUP + "x" * 300, at, at + 100, session=ODD_ID, error=MARKUP, more=tags)
    texts = {"gen_ai.input.messages": says("user", MARKUP), "gen_ai.agent.name": MARKUP}
    return [
        turn,
        chat(turn, at + 1, at + 10, model=MARKUP, more=texts),
        tool(turn, at + 20, at + 30, MARKUP, error=MARKUP, more={"gen_ai.tool.call.result": MARKUP}),
    ]


def conversation():
    at, mode = -3 * DAY, {"spanledger.tool_invocation_mode": "dual_agent"}
    quick = task(None, at, at + 400, session="talk", more=mode)
    slow = task(None, at + 1000, at + 3500, session="talk", more=mode)
    fallback = {"gen_ai.agent.name": "kernel", "spanledger.call_kind": "argument_fallback"}
    return [
        *(quick, small(quick, at + 10, at + 310, more={"gen_ai.response.time_to_first_chunk": 0.12})),
        *(slow, small(slow, at + 1010, at + 1510, (3000, 100)), small(slow, at + 1600, at + 1800, more=fallback)),
        tool(slow, at + 2000, at + 2200, "search", more={"gen_ai.agent.name": "kernel"}),
    ]


@pytest.fixture(scope="module")
def chromium():
    with Browser() as running:
        yield running


@pytest.fixture
def browser(chromium):
    """Any error on the console fails the test."""
    chromium.emulate()
    chromium.console_errors()
    yield chromium
    chromium.driver.get("about:blank")
    assert chromium.console_errors() == []


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Tests only read from it."""
    folder = tmp_path_factory.mktemp("page")
    (folder / "prices.toml").write_text(PRICES)
    options = ("--prices", str(folder / "prices.toml"), "--trace-viewer", "http://localhost:16686")
    with Server(folder / "ledger.db", *options) as server:
        runs = {"monday": monday(), "tuesday": tuesday(), "gaps": with_gaps(), ODD_ID: with_markup()}
        for run, spans in {**runs, "chat": conversation()}.items():
            server.send(request(*spans, run=run))
        yield server


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    """Tests write to it, each under ids of its own."""
    with Server(tmp_path_factory.mktemp("page") / "ledger.db") as server:
        yield server


@pytest.fixture
def show(browser, site):
    return lambda query="": browser.open(f"{site.url.rstrip('/')}/{query}")


def first_task(server, run):
    return server.get(f"/api/runs/{quote(run, safe='')}/usage")["items"][0]


def heights(browser):
    """Of the chart's bars, as shares of the tallest."""
    found = browser.run("return [...document.querySelectorAll('.bar')].map((x) => x.getBoundingClientRect().height)")
    return [height / max(found) for height in found]


def expect_refusals(browser, *signs):
    """Chromium logs every refused request, even those that the page expects."""
    assert [error for error in browser.console_errors() if not any(sign in error for sign in signs)] == []


def test_runs_are_listed_newest_first_with_their_cost_over_time(browser, show):
    show()
    assert browser.rows("#runs", "Run", "Cost", "Tokens", "Tasks", "Failed")[:4] == [
        ("tuesday", "$0.2200", "11,200", "1", "0"),
        ("monday", "$0.1080", "12,780", "4", "2"),
        ("gaps", "≥ $0.0020", "≥ 1,177", "3", "0"),
        (ODD_ID, "unknown", "110", "1", "1"),
    ]
    assert browser.attributes(".slot", "title")[1:] == [
        f"{ODD_ID}: unknown",
        "gaps: at least $0.0020",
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
        "Spent on failures": ("$0.0040", "2,200 tokens"),
    }
    assert browser.rows("#models", "Model", "Cost", "Calls") == [("big", "$0.1000", "2"), ("small", "$0.0080", "4")]
    assert browser.rows("#tasks", "Task", "Cost")[:2] == [("dear.py", "$0.1000"), ("lead.py", "$0.0040")]
    assert browser.rows("#reasons", "Reason", "Examples", "Tasks", "Cost wasted") == [
        ("task_failed KeyError: no row 1", "bad1.py bad2.py", "2", "$0.0040")
    ]
    # The result added 6000 - 2000 - 100 tokens to a step whose 6000 input tokens cost $0.042.
    assert browser.rows("#tools", "Tool", "Result tokens (estimate)", "Result cost (estimate)", "Mean latency") == [
        ("read_file", "3,900", "$0.0273", "200 ms"),
        ("delegate", "unknown", "unknown", "600 ms"),
    ]
    assert browser.text("#gaps") == ""


def test_sort_and_filter_live_in_the_address(browser, show):
    show("?run=monday")
    browser.follow("duration")
    browser.follow("completed")
    address = browser.driver.current_url
    assert address.endswith("?run=monday&sort=duration_ms&status=completed#tasks")
    browser.driver.get("about:blank")
    browser.open(address)
    assert browser.rows("#tasks", "Task", "Duration") == [("dear.py", "3.0 s"), ("lead.py", "1.0 s")]
    assert browser.texts("#tasks [aria-current]") == ["duration", "completed"]


def test_unknown_is_never_zero_and_incomplete_totals_are_lower_bounds(browser, show, site):
    show("?run=gaps")
    assert browser.figures()["Cost"] == ("≥ $0.0020", "incomplete: see the gaps")
    assert browser.rows("#tasks", "Task", "Cost", "Tokens") == [
        ("priced", "$0.0020", "1,100"),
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
    assert browser.rows("#calls", "Model or tool", "Cost", "Spans and rates") == [
        ("big", "$0.0300", "2 spans merged"),
        ("read_file", "–", "1 span"),  # noqa: RUF001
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
        ("researcher", "small", "1,100", "$0.0020")
    ]


def test_a_session_shows_its_architecture_turns_calls_and_rounds(browser, show):
    show("?sessions")
    assert ("talk", "dual_agent", "$0.0080") in browser.rows("main", "Session", "Architecture", "Cost")
    browser.follow("talk")
    assert browser.figures()["Architecture"] == ("dual_agent", "1 fallback")
    assert browser.figures()["Wall time"] == ("2.9 s", "2 turns")
    assert browser.rows("#calls", "Turn", "Agent", "Kind", "Duration") == [
        ("Turn 1", "chat_agent", "chat_completion", "300 ms"),
        ("Turn 2", "chat_agent", "chat_completion", "500 ms"),
        ("Turn 2", "kernel", "argument_fallback", "200 ms"),
        ("Turn 2", "kernel", "tool_execution", "200 ms"),
    ]
    rounds = eventually(lambda: browser.rows("#rounds", "Turn", "Round", "First text", "Input"))
    assert rounds == [("Turn 2", "1", "unknown", "3,000"), ("Turn 1", "1", "120 ms", "1,000")]
    assert browser.rows("#turns", "Turn", "Wall time") == [("Turn 1", "400 ms"), ("Turn 2", "2.5 s")]
    browser.follow("wall time")
    assert browser.rows("#turns", "Turn") == [("Turn 2",), ("Turn 1",)]


def test_failures_of_all_runs_and_of_one(browser, show):
    show("?failures")
    assert browser.rows("#runs", "Run", "OK", "Failed") == [("monday", "2", "2"), (ODD_ID, "0", "1")]
    assert browser.rows("#reasons", "Tasks") == [("2",), ("1",)]
    browser.follow("2")
    assert sorted(browser.rows("#tasks", "Task", "Cost")) == [("bad1.py", "$0.0020"), ("bad2.py", "$0.0020")]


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
    cost, *_ = browser.rows("#totals", "Figure", "A: monday", "B: tuesday", "Change", "Relative")
    assert cost == ("Cost", "$0.1080", "$0.2200", "+$0.1120", "+103.7%")
    assert browser.rows("#subjects", "Subject", "Change") == [("dear.py", "+$0.1200")]
    assert "different subjects" in browser.text(".notice")


@pytest.mark.parametrize(
    ("query", "message", "form_count"),
    [
        ("?run=nothing", "There is no run 'nothing'.", 0),
        ("?task=nothing", "There is no task 'nothing'.", 0),
        ("?compare&a=monday&b=nothing", "There is no run or session 'nothing'.", 1),
        ("?usage&since=yesterday-ish", "yesterday-ish", 1),
    ],
)
def test_a_bad_address_gets_the_servers_message(browser, show, query, message, form_count):
    show(query)
    assert message in browser.text("[role=alert]")
    assert len(browser.texts("form")) == form_count
    expect_refusals(browser, "404", "422")


ODD = quote(ODD_ID, safe="")
VIEWS = {
    "runs": "",
    "run": f"?run={ODD}",
    "task": "?task=TASK",
    "sessions": "?sessions",
    "session": f"?session={ODD}",
    "failures": f"?failures&run={ODD}",
    "usage": "?usage&group=model",
    "compare": f"?compare&a={ODD}&b=monday",
}


@pytest.mark.parametrize("view", VIEWS)
def test_markup_stays_text_and_a_narrow_window_does_not_overflow(browser, show, site, view):
    browser.emulate(width=360)
    show(VIEWS[view].replace("TASK", first_task(site, ODD_ID)["task_id"]))
    assert MARKUP in browser.text()
    assert browser.texts("main :is(img, b, script, [role=alert])") == []
    assert browser.run("return document.documentElement.scrollWidth") == 360
    fetched = browser.run("return performance.getEntriesByType('resource').map((entry) => entry.name)")
    assert all(address.startswith(site.url) for address in fetched)


def test_links_carry_any_id(browser, show):
    show()
    browser.follow(ODD_ID)
    assert browser.text("h1") == ODD_ID
    browser.follow(MARKUP + "x" * 300)
    assert browser.texts("#steps pre") == [MARKUP, MARKUP]
    browser.open(browser.find(".facts a[href*=session]").get_attribute("href"))
    assert eventually(lambda: browser.rows("#rounds", "Input")) == [("100",)]


def test_the_keyboard_reaches_a_run(browser, show):
    show()
    browser.press(Keys.TAB)
    assert browser.text(":focus") == "Skip to the content"
    assert browser.find(":focus").rect["y"] >= 0
    browser.press(Keys.ENTER, Keys.TAB, Keys.TAB)
    assert browser.text(":focus") == "tuesday"
    assert browser.find(":focus").value_of_css_property("outline-style") == "solid"
    browser.submit(Keys.ENTER)
    assert browser.text("h1") == "tuesday"


def test_colours_follow_the_system(browser, show):
    def brightness(name):
        red, green, blue = browser.find("body").value_of_css_property(name)[5:].split(",")[:3]
        return (int(red) + int(green) + int(blue)) / 3

    show()
    assert brightness("color") < 60 < 200 < brightness("background-color")
    browser.emulate(scheme="dark")
    assert brightness("background-color") < 60 < 200 < brightness("color")


def test_runs_are_paged(browser, scratch):
    scratch.send(request(*(task("a.py", DAY + n, DAY + n + 1, run=f"paged-{n}") for n in range(51))))
    browser.open(scratch.url)
    assert browser.rows("#runs", "Run") == [(f"paged-{n}",) for n in range(50, 0, -1)]
    browser.follow("Next")
    assert browser.driver.current_url.endswith("?page=2")
    assert browser.rows("#runs", "Run")[0] == ("paged-0",)
    browser.open(f"{scratch.url}?page=9")
    assert "past the end" in browser.text()


def in_turn(turn):
    """What `instrument()` stamps on a span, so that it is filed before its turn's span arrives."""
    names = ("spanledger.task.id", "gen_ai.conversation.id")
    return {"spanledger.task.inherited": True, **{name: turn.attributes[name] for name in names}}


def test_rounds_appear_are_corrected_and_are_retracted_live(browser, scratch):
    def shows(*rows):
        eventually(lambda: browser.rows("#rounds", "Input", "Tool or event") == list(rows), timeout=10)

    browser.open(f"{scratch.url}?session=live")
    assert "Waiting" in browser.text()
    turn = task(None, session="live")
    scratch.send(request(chat(turn, 10, 20, (100, 10), more=in_turn(turn))))
    shows(("100", "no"))
    eventually(lambda: browser.figures().get("Tokens") == ("≥ 110", "≥ 100 in, ≥ 10 out"))
    assert "Waiting" not in browser.text()
    browser.run("document.querySelector('#turns td a').focus()")

    delegation = tool(turn, 30, 90, more=in_turn(turn))
    helper = agent(delegation, 31, 89, "researcher")
    scratch.send(request(chat(helper, 40, 50, (200, 10), more=in_turn(turn))))
    shows(("200", "no"), ("100", "no"))
    scratch.send(request(helper, delegation))  # the first reply led to a tool, and the second was a sub-agent's
    shows(("100", "yes"))

    scratch.send(request(turn))
    eventually(lambda: browser.figures()["Tokens"][0] == "320")
    assert browser.text(":focus") == "Turn 1"
    expect_refusals(browser, "404")


def test_thousands_of_rounds_are_drawn_a_page_at_a_time(browser, scratch):
    turn = task(None, 0, 10_000, session="long")
    scratch.send(request(turn, *(chat(turn, 2 * n, 2 * n + 1, (n, 1)) for n in range(1, 3001))))
    browser.open(f"{scratch.url}?session=long&calls=2")
    eventually(lambda: "of 3,000" in browser.text("#rounds .pager"), timeout=10)
    assert browser.rows("#rounds", "Round") == [(f"{n:,}",) for n in range(3000, 2980, -1)]
    assert browser.rows("#calls", "Input")[0] == ("51",)
    assert browser.rows("#turns", "Calls") == [("3,000",)]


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


def test_a_token_an_empty_ledger_and_a_restart(browser, tmp_path):
    """One story, because each server takes seconds to start."""
    database, env = tmp_path / "ledger.db", {"SPANLEDGER_TOKEN": "a-token-for-this-test"}
    bearer = {"Authorization": f"Bearer {env['SPANLEDGER_TOKEN']}"}
    first, second = (task(None, start, start + 100, session="s") for start in (0, 1000))
    with Server(database, env=env) as server:
        browser.open(f"{server.url}?sessions")
        browser.find("#token").send_keys("wrong")
        browser.submit(Keys.ENTER)
        assert browser.text("[role=alert]") == "That is not this server's token."
        browser.find("#token").send_keys(env["SPANLEDGER_TOKEN"])
        browser.submit(Keys.ENTER)
        assert "no sessions yet" in browser.text()

        browser.follow("Runs")
        endpoint = f"OTEL_EXPORTER_OTLP_ENDPOINT={server.url.rstrip('/')} "
        for way in (endpoint, "spanledger import FILE", "spanledger demo", "instrument()"):
            assert way in browser.text()

        server.send(request(first, chat(first)), headers=bearer)
        browser.open(f"{server.url}?session=s")
        eventually(lambda: browser.rows("#rounds", "Input") == [("100",)])
    eventually(lambda: browser.text("[role=status]") == "reconnecting")

    with Server(database, env=env, port=server.http.base_url.port) as server:
        server.send(request(second, chat(second, 1010, 1020, (200, 10))), headers=bearer)
        eventually(lambda: browser.rows("#rounds", "Input") == [("200",), ("100",)])
        assert browser.text("[role=status]") == "live"

        browser.driver.delete_all_cookies()
        eventually(lambda: browser.driver.title == "Sign in · spanledger")
    expect_refusals(browser, "401", "ERR_CONNECTION", "WebSocket connection")
