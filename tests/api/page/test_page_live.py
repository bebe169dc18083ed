"""The page while its server changes: rounds that arrive, an outage and a prune."""

import signal

import pytest

from tests.api.page.sample import first_task, small
from tests.support.logs import captured
from tests.support.server import Server, eventually, spanledger
from tests.support.spans import agent, chat, request, task, tool

pytestmark = pytest.mark.programs

DASH = "\N{EN DASH}"


def in_turn(turn):
    """What `instrument()` stamps on a span, so that it is filed before its turn's span arrives."""
    names = ("spanledger.task.id", "gen_ai.conversation.id")
    return {"spanledger.task.inherited": True, **{name: turn.attributes[name] for name in names}}


def test_rounds_appear_are_corrected_and_are_retracted_live(browser, scratch):
    def shows(*rows):
        eventually(lambda: browser.rows("#rounds", "Input", "Tool or event") == list(rows))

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
    browser.expect_refusals("404")


def test_thousands_of_rounds_are_drawn_a_page_at_a_time(browser, scratch):
    turn = task(None, 0, 10_000, session="long")
    scratch.send(request(turn, *(chat(turn, 2 * n, 2 * n + 1, (n, 1)) for n in range(1, 3001))))
    browser.open(f"{scratch.url}?session=long&calls=2")
    eventually(lambda: "of 3,000" in browser.text("#rounds .pager"))
    assert browser.rows("#rounds", "Round") == [(f"{n:,}",) for n in range(3000, 2980, -1)]
    assert browser.rows("#calls", "Input")[0] == ("51",)
    assert browser.rows("#turns", "Calls") == [("3,000",)]


def test_a_turn_under_way_is_in_progress_and_no_warning(browser, scratch):
    turn = task(None, session="mid-turn")
    scratch.send(request(small(turn, 10, 20, more=in_turn(turn)), run="mid-turn"))
    for view in ("session=mid-turn", "run=mid-turn", f"task={first_task(scratch, 'mid-turn')['task_id']}"):
        browser.open(f"{scratch.url}?{view}")
        assert browser.text(".notice.progress strong") == "In progress"
        assert browser.figures()["Cost"] == ("≥ $0.002000", "so far")
        assert "in progress" in browser.texts(".status")
        assert browser.texts(".notice.gap, .lack") == []

    browser.open(f"{scratch.url}?session=mid-turn")
    scratch.send(request(turn, run="mid-turn"))
    eventually(lambda: browser.figures()["Cost"] == ("$0.002000", "estimated"))
    assert browser.texts(".notice") == []


def test_a_span_that_is_missing_from_an_ended_turn_is_still_a_warning(browser, scratch):
    turn = task(None, session="lost-span")
    scratch.send(request(turn, small(agent(turn, name="lost"), 10, 20, more=in_turn(turn)), run="lost-span"))
    browser.open(f"{scratch.url}?session=lost-span")
    assert "never arrived" in browser.text(".notice.gap")


def test_a_server_that_hangs_is_not_live(browser, scratch):
    turn = task(None, session="hang")
    scratch.send(request(turn, chat(turn), run="hang"))
    browser.open(f"{scratch.url}?session=hang")
    eventually(lambda: browser.text("[role=status]") == "live")
    scratch.process.send_signal(signal.SIGSTOP)
    try:
        eventually(lambda: browser.text("[role=status]") == "not answering")
        assert "The figures below are from" in browser.text(".notice")
        assert browser.texts(".stale .figures")
    finally:
        scratch.process.send_signal(signal.SIGCONT)
    eventually(lambda: browser.text("[role=status]") == "live" and not browser.texts(".notice, .stale"))


def test_a_pruned_session_says_so_and_drops_its_figures(browser, scratch):
    turn = task(None, session="pruned")
    scratch.send(request(turn, chat(turn), run="pruned"))
    browser.open(f"{scratch.url}?session=pruned")
    assert browser.figures()["Tokens"][0] == "110"
    assert spanledger("prune", "pruned", "--yes", "--db", scratch.database).returncode == 0
    eventually(lambda: browser.text("[role=status]") == "deleted")
    assert "no longer in the ledger" in browser.text(".notice")
    assert browser.figures() == {}
    browser.expect_refusals("404")


def test_the_view_catches_up_after_a_restart(browser, tmp_path):
    first, second = (task(None, start, start + 100, session="s") for start in (0, 1000))
    with Server(tmp_path / "ledger.db") as server:
        server.send(request(first, chat(first)))
        browser.open(f"{server.url}?session=s")
        assert browser.rows("#rounds", "Input") == [("100",)]
    eventually(lambda: browser.text("[role=status]") == "reconnecting")
    eventually(lambda: "The server does not answer" in browser.text("[role=alert]"))

    with Server(server.database, port=server.http.base_url.port) as server:
        server.send(request(second, chat(second, 1010, 1020, (200, 10))))
        eventually(lambda: browser.rows("#rounds", "Input") == [("200",), ("100",)])
        eventually(lambda: browser.text("[role=status]") == "live")
        browser.driver.get("about:blank")
    browser.expect_refusals("ERR_CONNECTION", "WebSocket connection")


def test_a_long_session_numbers_its_turns_by_time_and_keeps_sub_agents_under_theirs(browser, scratch):
    for number in range(60, 0, -1):
        at = 1000 * number
        turn = task(None, at, at + 900, session="sixty")
        spans = [turn, chat(turn, at + 1, at + 2, (number, 1))]
        if number in (2, 50):
            delegation = tool(turn, at + 10, at + 800)
            helper = task("researcher", at + 11, at + 700, parent=delegation, session="sixty")
            spans += [delegation, helper, chat(helper, at + 20, at + 30, (1000 + number, 1))]
        scratch.send(request(*spans, run="sixty"))

    browser.open(f"{scratch.url}?session=sixty")
    turns = [(f"Turn {number}", str(number + 1)) for number in range(1, 61)]
    helpers = {number: (f"researcher in turn {number}", f"{1001 + number:,}") for number in (2, 50)}
    assert browser.figures()["Wall time"][1] == "60 turns"
    assert browser.rows("#turns", "Turn", "Tokens") == [*turns[:2], helpers[2], *turns[2:50], helpers[50]]
    assert browser.rows("#rounds", "Turn", "Input")[:12] == [
        *((f"Turn {number}", str(number)) for number in range(60, 50, -1)),
        ("Turn 50 sub-agent", "1,050"),
        ("Turn 50", "50"),
    ]
    browser.click("#turns [rel=next]")
    assert browser.rows("#turns", "Turn", "Tokens") == turns[50:]
    assert browser.text("#turns .pager").startswith("51\N{EN DASH}60 of 60")


def test_a_coding_agents_conversation_fills_its_sessions_page(browser, scratch):
    first, *later = captured("agents/codex-two-prompts")
    scratch.http.post("/v1/logs", json=first).raise_for_status()
    browser.open(f"{scratch.url}?session=01a2cf4e-0359-7cd0-b9ba-faebac382081")
    for logs in later:
        scratch.http.post("/v1/logs", json=logs).raise_for_status()
    rounds = [
        ("Turn 2", "10,100", "answered"),
        ("Turn 2", "9,900", "answered"),
        ("Turn 1", "9,500", "answered"),
        ("Turn 1", DASH, "failed http 500"),
        ("Turn 1", "9,000", "answered"),
    ]
    eventually(lambda: browser.rows("#rounds", "Turn", "Input", "Status") == rounds)


def test_a_round_that_fails_is_marked_live_and_only_what_may_be_billed_is_unknown(browser, scratch):
    turn = task(None, session="refused")
    scratch.send(request(chat(turn, 10, 20, (None, None), more=in_turn(turn))))
    browser.open(f"{scratch.url}?session=refused")
    # The first two begin at the same time.
    refused = chat(turn, 10, 30, (None, None), error="Server error", more={"error.type": "500", **in_turn(turn)})
    timed_out = chat(turn, 40, 50, (None, None), error="Too slow", more={"error.type": "TimeoutError", **in_turn(turn)})
    scratch.send(request(refused, timed_out))
    rounds = {
        ("unknown", "unknown", "answered"),
        (DASH, DASH, "failed 500: Server error"),
        ("unknown", "unknown", "cut off TimeoutError: Too slow"),
    }
    eventually(lambda: set(browser.rows("#rounds", "Input", "First text", "Status")) == rounds)
    assert (DASH, DASH) in browser.rows("#calls", "Input", "First item")
