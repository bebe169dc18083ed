"""Two servers with tokens on one host, in one browser."""

import pytest
from selenium.webdriver import Keys

from tests.support.server import Server, eventually

pytestmark = pytest.mark.programs

SIGN_IN = "Sign in · spanledger"


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """By their tokens."""
    folder = tmp_path_factory.mktemp("tokens")
    with (
        Server(folder / "one.db", env={"SPANLEDGER_TOKEN": "one"}) as one,
        Server(folder / "two.db", env={"SPANLEDGER_TOKEN": "two"}) as two,
    ):
        yield {"one": one, "two": two}


@pytest.fixture(autouse=True)
def signed_out(browser):
    browser.driver.execute_cdp_cmd("Network.clearBrowserCookies", {})
    yield
    browser.driver.get("about:blank")
    browser.expect_refusals("401", "404", "Back-Forward Cache")


def sign_in(browser, token):
    browser.find("#token").send_keys(token)
    browser.submit(Keys.ENTER)


def test_each_server_keeps_its_own_cookie_and_signs_out_alone(browser, servers):
    for token, server in servers.items():
        browser.open(f"{server.url}?sessions")
        sign_in(browser, token)
    browser.open(f"{servers['one'].url}?sessions")
    assert "no sessions yet" in browser.text()

    browser.follow("Sign out")
    assert browser.driver.title == SIGN_IN
    browser.driver.back()
    eventually(lambda: browser.driver.title == SIGN_IN)
    browser.open(f"{servers['two'].url}?sessions")
    assert "no sessions yet" in browser.text()


def test_a_copy_of_the_cookie_is_refused_after_signing_out(browser, servers):
    browser.open(f"{servers['one'].url}?sessions")
    sign_in(browser, "one")
    (copy,) = browser.driver.get_cookies()
    browser.follow("Sign out")
    browser.driver.add_cookie(copy)
    browser.open(f"{servers['one'].url}?sessions")
    assert browser.driver.title == SIGN_IN
    sign_in(browser, "one")
    assert "no sessions yet" in browser.text()


@pytest.mark.parametrize(
    ("address", "shown"), [("?sessions", "no sessions yet"), ("?token=two", "empty"), ("api/runs?limit=7", '"limit":7')]
)
def test_a_wrong_token_gets_the_form_again_and_the_right_one_the_address(browser, servers, address, shown):
    browser.open(f"{servers['one'].url.rstrip('/')}/{address}")
    sign_in(browser, "two")
    assert browser.text("[role=alert]") == "That is not this server's token."
    sign_in(browser, "one")
    assert shown in browser.text("body")


def test_an_open_view_asks_again_when_the_cookie_is_gone(browser, servers):
    browser.open(f"{servers['one'].url}?session=s")
    sign_in(browser, "one")
    browser.driver.delete_all_cookies()
    eventually(lambda: browser.driver.title == SIGN_IN)


def test_without_a_token_there_is_nothing_to_sign_out_of(browser, show):
    show()
    assert not browser.find(".sign-out").is_displayed()
