"""Answers with more rows than the page lists."""

import csv
import json

import pytest

from tests.api.page.sample import DAY, small
from tests.support.spans import request, task

pytestmark = pytest.mark.programs

DAYS, CUSTOMERS = 20, 70  # 1,400 tasks of $0.002, from 1 December on
BY_DAY_AND_CUSTOMER = "?explore&group_by=day&group_by=tag:customer&group_by=model"


@pytest.fixture(scope="module")
def server(new_server):
    with new_server() as running:
        for day in range(DAYS):
            at = (day - 24) * DAY
            roots = [
                task(f"{day}-{n}", at, at + 9, more={"spanledger.tag.customer": f"c{n}"}) for n in range(CUSTOMERS)
            ]
            running.send(request(*roots, *(small(root, at + 1, at + 5) for root in roots)))
        yield running


def test_whole_days_are_listed_with_the_latest_first(browser, server):
    browser.open(f"{server.url}{BY_DAY_AND_CUSTOMER}")
    assert "The latest whole days, with 980 of 1,400 groups." in browser.text("#groups")
    first = browser.rows("#groups", "Day", "Tag: customer", "Cost")
    assert first[0] == ("2026-12-20", "Subtotal", "$0.1400")
    assert [day for day, *_ in first] == ["2026-12-20"] * 71 + ["2026-12-19"] * 71
    browser.open(f"{server.url}{BY_DAY_AND_CUSTOMER}&page=7")
    *last, rest = browser.rows("#groups", "Day", "Cost")
    assert [day for day, _ in last] == ["2026-12-08"] * 71 + ["2026-12-07"] * 71
    assert rest == ("The rest: 420 groups", "$0.8400")


def test_downloads_have_every_group_and_every_task(browser, server):
    browser.open(f"{server.url}{BY_DAY_AND_CUSTOMER}")
    for name in ("usage", "tasks"):
        in_csv = list(csv.DictReader(browser.download(f"{name}.csv").splitlines()))
        in_json = json.loads(browser.download(f"{name}.json"))["items"]
        for rows in (in_csv, in_json):
            assert [float(row["estimated_cost_usd"]) for row in rows] == [0.002] * DAYS * CUSTOMERS
        if name == "usage":
            browser.follow("All these tasks")
    assert len({row["subject_path"] for row in in_csv}) == DAYS * CUSTOMERS
