"""The list of runs: before there are any, and when there are many."""

import pytest
from selenium.webdriver import Keys

from tests.api.page.sample import DAY, small
from tests.support.spans import Span, chat, request, run_marker, task

pytestmark = pytest.mark.programs


def test_an_empty_ledger_says_what_arrived_and_what_to_do(browser, new_server):
    with new_server() as server:
        browser.open(server.url)
        endpoint = f"export OTEL_EXPORTER_OTLP_ENDPOINT={server.url.rstrip('/')} "
        for way in (endpoint, "spanledger import FILE", "spanledger demo", "instrument(database="):
            assert way in browser.text()
        assert browser.texts(".notice") == []

        server.send(request(*(Span("GET /cart", 0, 5, scope="flask") for _ in range(3)), run=None))
        browser.open(server.url)
        for words in ("3 spans have arrived, but no GenAI span", "'shop'", "'flask'", "instrument the model client"):
            assert words in browser.text(".notice")


def test_batches_are_found_beneath_chat_traffic(browser, new_server):
    with new_server() as server:
        server.send(request(task(run="Nightly-1"), task(start=1, run="eval-1", error="boom")))
        server.send(request(*(task(None, DAY + n, DAY + 99, session=f"talk-{n}") for n in range(51)), run=None))
        browser.open(server.url)
        assert browser.rows("#runs", "Run") == [(f"talk-{n}",) for n in range(50, 0, -1)]
        browser.follow("Next")
        assert browser.rows("#runs", "Run") == [("talk-0",), ("eval-1",), ("Nightly-1",)]

        browser.choose("[name=kind]", "batches")
        browser.follow("Filter")
        assert browser.rows("#runs", "Run") == [("eval-1",), ("Nightly-1",)]
        browser.find("[name=search]").send_keys("night")
        browser.submit(Keys.ENTER)
        assert browser.rows("#runs", "Run") == [("Nightly-1",)]
        browser.choose("[name=status]", "failed")
        browser.follow("Filter")
        assert "No run matches." in browser.text()
        browser.open(f"{server.url}?page=9")
        assert "past the end" in browser.text()


def test_a_run_in_which_every_task_failed_is_not_green(browser, scratch):
    failed = task("a.py", error="boom")
    markers = run_marker("run_start", -1), run_marker("run_end", 2000, status="completed")
    scratch.send(request(failed, chat(failed), *markers, run="all-failed"))
    for view in ("search=all-failed", "run=all-failed", "failures&run=all-failed"):
        browser.open(f"{scratch.url}?{view}")
        assert set(browser.attributes(".status", "data-status")) == {"failed"}, view


def test_spent_on_failures_includes_cancelled_work_and_says_so(browser, scratch):
    failed, cancelled = task(error="boom"), task(error="", more={"error.type": "CancelledError"})
    scratch.send(request(failed, cancelled, small(failed, 1, 2), small(cancelled, 1, 2), run="cancelled"))
    browser.open(f"{scratch.url}?run=cancelled")
    assert browser.figures()["Spent on failures"] == ("$0.004000", "2,200 tokens; includes cancelled work")
