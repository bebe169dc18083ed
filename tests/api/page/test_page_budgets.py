"""The Budgets view, and the way from a balance to its spend."""

from contextlib import closing

import pytest

from spanledger.ledger.store import Store
from tests.support.budgets import cents, set_budget
from tests.support.spans import request

pytestmark = pytest.mark.programs

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def site(new_server):
    with new_server() as server:
        server.send(request(cents(12, "acme"), cents(9, MARKUP), cents(2, "cove")))
        with closing(Store(server.database).open(create=False)) as store:
            set_budget(store, 0.1, each="tag:customer")
        yield server


def test_the_fullest_come_first_and_lead_to_their_spend(show, browser):
    show("?budgets")
    assert browser.rows("#balances", "For", "Spent", "Remaining", "Used", "Stopped") == [
        ("tag:customer=acme", "$0.1200", "$0.00", "120.0%", "0"),
        (f"tag:customer={MARKUP}", "$0.0900", "$0.0100", "90.0%", "0"),
        ("tag:customer=cove", "$0.0200", "$0.0800", "20.0%", "0"),
    ]
    assert browser.attributes("#balances .meter", "data-state") == ["spent", "nearly-spent", None]
    assert browser.text("#balances time").endswith("-01 00:00 UTC")
    browser.follow("tag:customer=cove")
    assert "$0.0200" in browser.text("main")
    assert "$0.1200" not in browser.text("main")


def test_one_customer_can_be_looked_up(show, browser):
    show("?budgets")
    browser.find("[name=where]").send_keys("tag:customer=new")
    browser.follow("Show")
    assert browser.rows("#balances", "For", "Remaining") == [("tag:customer=new", "$0.1000")]
    show("?budgets&where=user%3Dann")
    assert "No budget applies" in browser.text("main")
