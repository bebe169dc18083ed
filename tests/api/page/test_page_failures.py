"""From a reason to its tasks."""

import pytest

from tests.support.sized_gaps import spent
from tests.support.spans import chat, request, task

pytestmark = pytest.mark.programs


def test_a_reason_opens_all_its_tasks_in_its_run_and_in_all(browser, server):
    server.send(request(*(task(f"t{n}", n, error=f"HTTP {504 if n < 3 else 500}") for n in range(55)), run="a/b"))
    server.send(request(task("older", -9, error="HTTP 500"), task(error="", more={"error.type": "CancelledError"})))
    browser.open(f"{server.url}?run=a/b")
    assert browser.rows("#reasons", "Tasks") == [("52",), ("3",)]
    browser.open(browser.find("#reasons a[href*=reason]").get_attribute("href"))
    assert browser.rows("#tasks", "Task") == [(f"t{n}",) for n in range(3, 53)]
    browser.follow("Next")
    assert browser.rows("#tasks", "Task") == [("t53",), ("t54",)]
    browser.follow("All runs")
    assert browser.rows("#reasons", "Tasks") == [("53",)]
    assert browser.rows("#runs", "Run", "Cancelled") == [("a/b", "0"), ("r", "1")]
    assert "Cancelled tasks are not listed" in browser.text("#runs")
    browser.follow("All reasons")
    assert browser.rows("#reasons", "Tasks") == [("53",), ("3",)]


def test_the_total_follows_the_filters_and_says_what_it_lacks(browser, server):
    server.send(request(*spent("x", 1, error="HTTP 500"), *spent("y", 2, 0.5, error="HTTP 504"), run="a"))
    server.send(request(*spent("x", 4, error="HTTP 500"), *spent("well", 8), run="b"))
    browser.open(f"{server.url}?failures")
    assert browser.figures() == {
        "Cost": ("≥ $7.0000", "and about $0.5000 is missing"),
        "Tokens": ("≥ 28,000,000", ""),
        "Failed tasks": ("3", "2 reasons"),
    }
    browser.open(browser.find("#reasons a[href*=reason]").get_attribute("href"))
    assert browser.figures()["Cost"][0] == "$5.0000"
    browser.open(f"{server.url}?failures&run=b")
    assert browser.figures()["Cost"][0] == "$4.0000"

    server.send(request(own := task(error="boom"), chat(own, model="home-made"), run="b"))
    browser.open(f"{server.url}?failures&run=b")
    assert browser.figures()["Cost"] == ("≥ $4.0000", "incomplete; unpriced calls: 1")
