"""A period that is chosen on the page becomes dates, so that its address, its links and its files do not drift."""

import csv
from calendar import monthrange
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qs, urlsplit

import pytest

from tests.api.page.sample import small
from tests.support.spans import request, task
from tests.support.spend import minutes_ago

pytestmark = pytest.mark.programs


def spend(server, subject, minutes):
    """$0.002, so many minutes ago."""
    root = task(subject, at := minutes_ago(minutes), at + 900)
    server.send(request(root, small(root, at + 1, at + 5)))


@pytest.fixture(scope="module")
def server(new_server):
    with new_server() as running:
        spend(running, "earlier", 30)
        yield running


def period_of(address):
    asked = parse_qs(urlsplit(address).query)
    return tuple(datetime.fromisoformat(asked[end][0]).replace(tzinfo=UTC) for end in ("since", "until"))


def choose(browser, address, label):
    browser.open(address)
    browser.choose("[name=age]", label)
    browser.follow("Show")
    return period_of(browser.driver.current_url)


def test_later_spend_changes_neither_the_shared_address_nor_the_download(browser, new_server):
    with new_server() as server:
        spend(server, "earlier", 30)
        since, until = choose(browser, f"{server.url}?explore", "last 7 days")
        assert until - since == timedelta(days=7)
        assert all(end in browser.text() for end in (f"from {since:%Y-%m-%d}", f"before {until:%Y-%m-%d}"))
        spend(server, "later", -1)
        [row] = csv.DictReader(browser.download("usage.csv").splitlines())
        assert float(row["estimated_cost_usd"]) == 0.002
        browser.open(browser.driver.current_url)
        assert browser.figures()["Cost"][0] == "$0.002000"


def test_an_age_in_a_bookmark_shows_the_newest_spend_and_gives_dates_to_every_link(browser, server):
    spend(server, "just now", 0)
    browser.open(f"{server.url}?explore&since=7d")
    assert browser.figures()["Cost"][0] == "$0.004000"
    assert browser.find("[name=age]").get_attribute("value") == "7d"
    [(since, until)] = set(map(period_of, browser.attributes("#groups a, a.slot", "href")))
    assert until - since == timedelta(days=7, minutes=1)


@pytest.mark.parametrize("view", ["explore", "savings"])
def test_yesterday_last_week_and_last_month_are_whole(browser, server, view):
    today = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    address = f"{server.url}?{view}"
    assert choose(browser, address, "yesterday") == (today - timedelta(days=1), today)
    monday = datetime.fromisocalendar(*today.isocalendar()[:2], 1).replace(tzinfo=UTC)
    assert choose(browser, address, "last week") == (monday - timedelta(weeks=1), monday)
    since, until = choose(browser, address, "last month")
    assert (until, (until - since).days) == (today.replace(day=1), monthrange(since.year, since.month)[1])
    assert f"The period is from {since:%Y-%m-%d}, before {until:%Y-%m-%d} (UTC)." in browser.text()
