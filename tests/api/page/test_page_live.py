"""The page while its server changes: rounds that arrive, a restart and a token."""

import pytest
from selenium.webdriver import Keys

from tests.support.server import Server, eventually
from tests.support.spans import agent, chat, request, task, tool

pytestmark = pytest.mark.programs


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
    browser.expect_refusals("401", "ERR_CONNECTION", "WebSocket connection")
