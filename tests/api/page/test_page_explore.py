"""The Explore view: asking a question, its chart and its table, and the tasks behind them."""

import csv
import json

import pytest
from selenium.webdriver import Keys

from tests.api.page.sample import CACHED, DAY, small
from tests.support.spans import chat, request, task, tool
from tests.support.spend import minutes_ago

pytestmark = pytest.mark.programs

ODD_CUSTOMER = 'a=b, "c" & d'
DECEMBER = "since=2026-12-01&until=2026-12-05"
FIRST_OF_DECEMBER = -24 * DAY


def order(subject, at, customer, *, big=0, environment="production"):
    """$0.002 on the small model, and $0.02 for each call of the big one."""
    resource = {"deployment.environment.name": environment}
    root = task(subject, at, at + 900, more={"spanledger.tag.customer": customer}, resource=resource)
    starts = range(at + 100, at + 100 + 10 * big, 10)
    calls = [chat(root, n, n + 5, (1000, 100), model="big", more={CACHED: 0}, resource=resource) for n in starts]
    return [root, small(root, at + 1, at + 5, resource=resource), tool(root, at + 6, at + 9, resource=resource), *calls]


@pytest.fixture(scope="module")
def shop(new_server):
    first, third, november = FIRST_OF_DECEMBER, FIRST_OF_DECEMBER + 2 * DAY, FIRST_OF_DECEMBER - 10 * DAY
    orders = [
        order("acme-1", first, "acme", big=2),
        order("odd-1", first + 1000, ODD_CUSTOMER, big=1),
        order("acme-3", third, "acme"),
        order("nobody-3", third + 1000, None),
        order("trial-3", third + 2000, "acme", big=5, environment="staging"),
        *(order(f"many-{n}", november + 1000 * n, f"customer-{n}", big=n) for n in range(9)),
        order("recent", minutes_ago(30), "acme", big=1),
        order("recent-trial", minutes_ago(20), "acme", environment="staging"),
    ]
    with new_server() as server:
        server.send(request(*(span for spans in orders for span in spans)))
        yield server


@pytest.fixture
def explore(browser, shop):
    return lambda question="": browser.open(f"{shop.url}?explore&{question}")


def tasks_shown(browser):
    return sorted(subject for (subject,) in browser.rows("#tasks", "Task"))


def test_the_form_asks_what_each_customer_cost_last_week_and_the_address_can_be_shared(browser, explore):
    explore()
    browser.choose("[name=group_by]:first-child", "tag:customer")
    browser.choose("[name=group_by]", "model")
    browser.choose("[name=filter]", "environment")
    browser.find("[name=value]").send_keys("production")
    assert set(browser.attributes("datalist option", "value")) == {"production", "staging"}
    browser.choose("[name=age]", "last 7 days")
    browser.follow("Show")
    address = browser.driver.current_url
    assert "/?explore&group_by=tag:customer&group_by=model&where=environment=production&since=2" in address

    browser.driver.get("about:blank")
    browser.open(address)
    assert browser.rows("#groups", "Tag: customer", "Model", "Cost") == [
        ("acme", "Subtotal", "$0.0220"),
        ("acme", "big", "$0.0200"),
        ("acme", "small", "$0.002000"),
    ]
    assert len(browser.texts(".slot")) == 8  # seven days that begin and end within one
    browser.find("[name=top]").send_keys("1")
    browser.submit(Keys.ENTER)
    assert browser.driver.current_url == f"{address}&top=1"
    assert browser.rows("#groups", "Model") == [("Subtotal",), ("big",), ("The rest: 1 group",)]
    assert browser.figures()["Cost"][0] == "$0.0220"
    assert "The 1 most expensive of 2 groups" in browser.text("#groups")


def test_the_chart_is_stacked_and_keeps_empty_days(browser, explore):
    explore(f"group_by=tag:customer&group_by=model&where=environment=production&{DECEMBER}")
    assert browser.attributes(".slot", "title") == [
        "2026-12-01: $0.0640",
        "2026-12-02: $0.00",
        "2026-12-03: $0.004000",
        "2026-12-04: $0.00",
    ]
    assert browser.texts(".ticks span") == ["$0.08", "$0.04", "$0"]
    assert browser.texts(".key") == ["acme", ODD_CUSTOMER, "(no customer)"]
    acme, odd, *_ = browser.run("return [...document.querySelectorAll('.segment')].map((x) => x.offsetHeight)")
    assert acme / odd == pytest.approx(0.042 / 0.022, rel=0.05)

    browser.follow("model")
    browser.follow("tokens")
    assert browser.attributes(".segment", "title") == [
        "2026-12-01, small: 2,200",
        "2026-12-01, big: 3,300",
        "2026-12-03, small: 2,200",
    ]


def test_rows_and_segments_open_their_tasks(browser, explore):
    question = f"group_by=tag:customer&where=environment!=staging&{DECEMBER}"
    for selector, expected in {
        "#groups tr:nth-child(1) td a": ["acme-1", "acme-3"],
        "#groups tr:nth-child(2) td a": ["odd-1"],
        "#groups tr:nth-child(3) td a": ["nobody-3"],
        ".segment[title^='2026-12-01, acme']": ["acme-1"],
    }.items():
        explore(question)
        browser.click(selector)
        assert tasks_shown(browser) == expected
    browser.follow("acme-1")
    assert browser.figures()["Cost"][0] == "$0.0420"


def test_a_part_of_a_bar_lists_its_tasks_by_their_share_with_a_total(browser, explore):
    explore(f"group_by=model&where=tag:customer=acme&{DECEMBER}")
    browser.click(".segment[title='2026-12-03, small: $0.004000']")
    assert browser.figures()["Cost"][0] == "$0.004000"
    # The shares are equal, so the task that began first leads, though the other cost 51 times as much.
    assert browser.rows("#tasks", "Task", "Cost", "Model calls", "Whole task") == [
        ("acme-3", "$0.002000", "1", "$0.002000"),
        ("trial-3", "$0.002000", "1", "$0.1020"),
    ]
    in_file = csv.DictReader(browser.download("tasks.csv").splitlines())
    assert [float(row["estimated_cost_usd"]) for row in in_file] == [0.002, 0.002]


def test_top_has_subtotals_and_rows_for_the_rest_that_add_up(browser, explore):
    explore(f"group_by=tag:customer&group_by=model&top=2&{DECEMBER}")
    assert browser.rows("#groups", "Tag: customer", "Model", "Cost") == [
        ("acme", "Subtotal", "$0.1460"),
        ("acme", "big", "$0.1400"),
        ("acme", "The rest: 1 group", "$0.006000"),
        (ODD_CUSTOMER, "Subtotal", "$0.0220"),
        (ODD_CUSTOMER, "big", "$0.0200"),
        (ODD_CUSTOMER, "The rest: 1 group", "$0.002000"),
        ("The rest: 1 group", "", "$0.002000"),
    ]
    assert browser.figures()["Cost"][0] == "$0.1700"
    browser.click("tr.subtotal a")
    assert tasks_shown(browser) == ["acme-1", "acme-3", "trial-3"]
    explore(f"group_by=tag:customer&top=1&{DECEMBER}")
    assert browser.rows("#groups", "Tag: customer", "Cost") == [("acme", "$0.1460"), ("The rest: 2 groups", "$0.0240")]


def test_the_measure_the_stack_and_the_grouping_stay(browser, explore):
    explore(f"group_by=tag:customer&group_by=model&top=3&measure=tokens&stack=model&{DECEMBER}")
    browser.choose("[name=filter]", "environment")
    browser.find("[name=value]").send_keys("production")
    browser.follow("Show")
    assert browser.attributes(".segment", "title")[1] == "2026-12-01, big: 3,300"
    browser.click(".segment[title='2026-12-01, big: 3,300']")
    assert browser.texts("#tasks h2") == ["Tasks with most tokens"]
    assert not browser.texts(".notice")
    browser.follow("duration")
    browser.follow("Explore this spend")
    assert browser.texts("h2")[-2:] == ["Tokens by hour", "By tag:customer, model"]
    assert browser.texts(".key") == ["big"]
    assert browser.attributes("[name=top]", "value") == ["3"]


def test_past_seven_values_the_rest_are_one_layer(browser, explore):
    explore("group_by=day&group_by=tag:customer&until=2026-11-22")
    assert browser.texts(".key") == [*(f"customer-{n}" for n in range(8, 1, -1)), "all others"]
    browser.click(".segment[title$='all others: $0.0240']")
    assert tasks_shown(browser) == ["many-0", "many-1"]


def test_the_answer_downloads_as_csv_and_json(browser, explore):
    explore(f"group_by=tag:customer&where=tag:customer!=&where=environment=production&{DECEMBER}")
    expected = [("acme", 0.044), (ODD_CUSTOMER, 0.022)]
    rows = csv.DictReader(browser.download("usage.csv").splitlines())
    assert [(row["tag:customer"], float(row["estimated_cost_usd"])) for row in rows] == expected
    assert [
        (one["keys"]["tag:customer"], one["estimated_cost_usd"])
        for one in json.loads(browser.download("usage.json"))["items"]
    ] == expected
    browser.follow("All these tasks")
    assert [row["subject_path"] for row in csv.DictReader(browser.download("tasks.csv").splitlines())] == [
        "acme-1",
        "odd-1",
        "acme-3",
    ]


@pytest.mark.parametrize(("dimension", "has_tools"), [("model", False), ("provider", False), ("environment", True)])
def test_tool_calls_have_no_column_among_models(browser, explore, dimension, has_tools):
    explore(f"group_by={dimension}")
    assert "Model calls" in browser.texts("#groups th")
    assert ("Tool calls" in browser.texts("#groups th")) is has_tools


@pytest.mark.parametrize(
    ("question", "hint"),
    [
        ("group_by=tag:custmer", "Did you mean tag:customer?"),
        ("group_by=modle", "Did you mean model?"),
        ("where=environment=prodution", "Did you mean 'production'?"),
        ("wher=status=failed", "no parameter wher"),
    ],
)
def test_a_typing_mistake_is_pointed_out(browser, explore, question, hint):
    explore(question)
    assert hint in browser.text(".notice")
    browser.expect_refusals("422")


def test_the_default_is_by_day_and_spend_without_a_tag_is_a_group(browser, show):
    show("?explore&since=2026-12-25")
    assert browser.rows("#groups", "Day", "Cost") == [("2026-12-26", "$0.2200"), ("2026-12-25", "$0.1080")]
    show("?explore&since=2026-12-25&group_by=tag:team")
    assert browser.rows("#groups", "Tag: team", "Cost") == [("(no team)", "$0.2280"), ("core", "$0.1000")]


@pytest.mark.parametrize("query", ["?usage", "?usage=&group=tag&tag=team", "?run=monday&usage&group=agent"])
def test_no_view_stands_in_for_one_that_does_not_exist(browser, show, query):
    show(query)
    assert "There is no view usage." in browser.text("[role=alert]")
    assert not browser.texts("table")


@pytest.mark.parametrize("query", ["?explore&run=monday", "?tasks&run=monday", "?run=monday&stauts=failed", "?serch=x"])
def test_every_view_points_out_a_parameter_that_it_ignores(browser, show, query):
    show(query)
    assert "so it was ignored" in browser.text(".notice")


def test_a_time_in_the_address_stays_in_the_form(browser, show):
    show("?explore&since=2026-12-25T12:00")
    browser.follow("Show")
    assert browser.rows("#groups", "Day") == [("2026-12-26",)]
