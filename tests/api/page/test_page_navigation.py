"""Getting about the page: addresses, paging, the keyboard, narrow windows, colours and odd ids."""

from urllib.parse import quote

import pytest
from selenium.webdriver import Keys

from tests.api.page.sample import MARKUP, ODD_ID, first_task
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
        ("?explore&since=yesterday-ish", "yesterday-ish", 1),
    ],
)
def test_a_bad_address_gets_the_servers_message(browser, show, query, message, form_count):
    show(query)
    assert message in browser.text("[role=alert]")
    assert len(browser.texts("main form")) == form_count
    browser.expect_refusals("404", "422")


ODD = quote(ODD_ID, safe="")
VIEWS = {
    "runs": "",
    "run": f"?run={ODD}",
    "task": "?task=TASK",
    "sessions": "?sessions",
    "session": f"?session={ODD}",
    "failures": f"?failures&run={ODD}",
    "explore": "?explore&group_by=tag:note&group_by=model",
    "tasks": f"?tasks&where=run={ODD}",
    "compare": f"?compare&a={ODD}&b=monday",
}
CRAMPED = """return [...document.querySelectorAll('.scroller, td')]
    .filter((one) => one.scrollWidth > one.clientWidth + 1 || one.clientWidth < 80).map(text)"""


@pytest.mark.parametrize("view", VIEWS)
def test_markup_stays_text_and_tables_fit_a_phone(browser, show, site, view):
    browser.emulate(width=360)
    show(VIEWS[view].replace("TASK", first_task(site, ODD_ID)["task_id"]))
    assert MARKUP in browser.text()
    assert browser.texts("main :is(img, b, script, [role=alert])") == []
    assert browser.run("return document.documentElement.scrollWidth") == 360
    assert browser.run(CRAMPED) == []
    fetched = browser.run("return performance.getEntriesByType('resource').map((entry) => entry.name)")
    assert all(address.startswith(site.url) for address in fetched)


def test_links_carry_any_id(browser, show):
    show()
    browser.follow(ODD_ID)
    assert browser.text("h1") == ODD_ID
    browser.follow(MARKUP + "x" * 300)
    assert browser.texts("#steps pre") == [MARKUP] * 3  # the question, and the tool's error and result
    browser.open(browser.find(".facts a[href*=session]").get_attribute("href"))
    assert eventually(lambda: browser.rows("#rounds", "Input")) == [("100",)]


def test_the_keyboard_reaches_a_run(browser, show):
    show()
    browser.press(Keys.TAB)
    assert browser.text(":focus") == "Skip to the content"
    assert browser.find(":focus").rect["y"] >= 0
    browser.press(Keys.ENTER, *[Keys.TAB] * 6)  # past the filters, their button and the table itself
    assert browser.text(":focus") == "tuesday"
    assert browser.find(":focus").value_of_css_property("outline-style") == "solid"
    browser.submit(Keys.ENTER)
    assert browser.text("h1") == "tuesday"


def test_a_second_view_fetches_only_its_figures(browser, show):
    show()
    browser.follow("Sessions")
    fetched = browser.run("return performance.getEntriesByType('resource').filter((one) => one.transferSize)")
    assert [one["name"].rpartition("/")[2] for one in fetched] == ["sessions?limit=51&offset=0"]


def test_colours_follow_the_system(browser, show):
    def brightness(name):
        red, green, blue = browser.find("body").value_of_css_property(name)[5:].split(",")[:3]
        return (int(red) + int(green) + int(blue)) / 3

    show()
    assert brightness("color") < 60 < 200 < brightness("background-color")
    browser.emulate(scheme="dark")
    assert brightness("background-color") < 60 < 200 < brightness("color")


def test_on_a_phone_each_figure_has_its_own_title(browser, show):
    browser.emulate(width=360)
    show("?run=monday")
    titles = "return [...document.querySelector('#tasks tbody tr').cells].map((x) => getComputedStyle(x, ':before'))"
    assert browser.run(f"{titles}.filter((style) => style.display != 'none').map((style) => style.content)") == [
        f'"{title}"' for title in ("Cost", "Tokens", "Model calls", "Tool calls", "Duration", "Status")
    ]
    assert browser.run(CRAMPED) == []


@pytest.mark.parametrize("view", ["run=deep&sort=duration_ms&page=3", "tasks&where=run=deep&page=2", "session=deep"])
def test_going_back_from_a_task_returns_to_the_same_place(browser, scratch, deep_list, view):
    browser.emulate(height=400)
    browser.open(f"{scratch.url}?{view}")
    for go_back in (browser.back, lambda: browser.find(".facts a").click()):
        link = browser.run("return [...document.querySelectorAll('td a[href*=task]')].at(-1)")
        browser.run("arguments[0].scrollIntoView({ block: 'center' }); arguments[0].focus()", link)
        address, top = browser.driver.current_url, browser.run("return scrollY")
        assert top > 300
        browser.submit(Keys.ENTER)
        assert browser.texts(".kind") == ["TASK"]
        go_back()
        eventually(lambda top=top: browser.run("return scrollY") == top)
        assert browser.driver.current_url == address
    browser.expect_refusals("Back-Forward Cache")


@pytest.fixture(scope="module")
def deep_list(scratch):
    scratch.send(request(*(task(f"{n}.py", n, 2 * n, session="deep") for n in range(120)), run="deep"))
