"""The way back from a task to the place in the list that led to it."""

import pytest
from selenium.webdriver import Keys

from tests.support.server import eventually
from tests.support.spans import chat, request, task

pytestmark = pytest.mark.programs

BACK = "← Back to the list"


@pytest.fixture(scope="module")
def long_task(scratch):
    """It has 210 steps, and is the last of 100 by duration."""
    long = task("long.py", 0, 1, more={"spanledger.task.id": "way-back"})
    calls = (chat(long, 10 * n, 10 * n + 4, (100 + n, 0)) for n in range(210))
    scratch.send(request(long, *calls, *(task(f"{n}.py", 0, 5000 + n) for n in range(99)), run="way-back"))


@pytest.fixture
def in_list(browser, scratch, long_task):
    """Gives the address and the scroll position of a list in which the long task's link is in view."""
    browser.emulate(height=400)
    browser.open(f"{scratch.url}?run=way-back&sort=duration_ms&page=10#tasks")
    browser.run("[...document.querySelectorAll('#tasks td a')].at(-1).scrollIntoView({ block: 'center' })")
    assert browser.run("return scrollY") > 500
    yield place_of(browser)
    browser.expect_refusals("Back-Forward Cache")


def place_of(browser):
    return browser.driver.current_url, browser.run("return scrollY")


def go_back_to(browser, place):
    browser.find(".back").click()
    eventually(lambda: browser.driver.current_url == place[0] and place_of(browser) == place)


def reload(browser):
    browser.run("window.left = true")
    browser.driver.refresh()
    eventually(lambda: not browser.texts("[aria-busy]"))


def test_bars_pages_of_steps_and_a_reload_keep_the_way_back(browser, in_list):
    browser.follow("long.py")
    browser.find(".slot[title^='Step 90:']").click()
    browser.click(".slot[title^='Step 205:']")
    browser.find(".slot[title^='Step 207:']").click()
    reload(browser)
    assert browser.attributes(":target", "id") == ["step-207"]
    go_back_to(browser, in_list)


def test_the_way_back_outlasts_the_browsers_history(browser, in_list):
    browser.follow("long.py")
    browser.run("document.querySelectorAll('.slot').forEach((bar, n) => n < 60 && bar.click())")
    assert browser.run("return navigation.entries().filter((one) => one.url.includes('run=way-back')).length") == 0
    go_back_to(browser, in_list)


def test_a_task_keeps_its_own_list_after_another_was_opened(browser, in_list):
    browser.follow("long.py")
    browser.follow("way-back")
    browser.follow("Sessions")
    browser.back()
    browser.back()
    browser.click("#steps [rel=next]")
    go_back_to(browser, in_list)


def test_a_new_tab_leads_to_the_list_and_a_pasted_address_to_the_run(browser, in_list):
    driver, first = browser.driver, browser.driver.current_window_handle
    link = browser.run("return [...document.querySelectorAll('#tasks td a')].at(-1)")
    address = link.get_attribute("href")
    link.send_keys(Keys.CONTROL, Keys.ENTER)
    (second,) = eventually(lambda: set(driver.window_handles) - {first})
    driver.switch_to.window(second)
    try:
        eventually(lambda: browser.texts(".back"))
        browser.click("#steps [rel=next]")
        browser.follow(BACK)
        assert driver.current_url == in_list[0].removesuffix("#tasks")
    finally:
        driver.close()
        driver.switch_to.window(first)
    browser.open(address)
    browser.follow("← All tasks of the run")
    assert driver.current_url.endswith("?run=way-back#tasks")
