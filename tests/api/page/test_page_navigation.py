"""Getting about the page: addresses, paging, the keyboard, narrow windows, colours and odd ids."""

from urllib.parse import quote

import pytest
from selenium.webdriver import Keys

from tests.api.page.sample import DAY, MARKUP, ODD_ID, first_task
from tests.support.server import eventually
from tests.support.spans import request, task

pytestmark = pytest.mark.programs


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
    browser.expect_refusals("404", "422")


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


def test_a_time_in_the_address_stays_in_the_form(browser, show):
    show("?usage&since=2026-12-25T12:00")
    browser.follow("Show")
    assert browser.rows("#groups", "Day") == [("2026-12-26",)]
