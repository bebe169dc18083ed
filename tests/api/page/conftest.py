"""Chromium, and real servers for it to read."""

import pytest

from tests.api.page.sample import ODD_ID, PRICES, conversation, monday, tuesday, with_gaps, with_markup
from tests.support.browser import Browser
from tests.support.server import Server
from tests.support.spans import request


@pytest.fixture(scope="session")
def chromium():
    with Browser() as running:
        yield running


@pytest.fixture
def browser(chromium):
    """Any error on the console fails the test."""
    chromium.emulate()
    chromium.console_errors()
    yield chromium
    chromium.driver.get("about:blank")
    assert chromium.console_errors() == []


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """Tests only read from it."""
    folder = tmp_path_factory.mktemp("page")
    (folder / "prices.toml").write_text(PRICES)
    options = ("--prices", str(folder / "prices.toml"), "--trace-viewer", "http://localhost:16686")
    with Server(folder / "ledger.db", *options) as server:
        runs = {"monday": monday(), "tuesday": tuesday(), "gaps": with_gaps(), ODD_ID: with_markup()}
        for run, spans in {**runs, "chat": conversation()}.items():
            server.send(request(*spans, run=run))
        yield server


@pytest.fixture(scope="session")
def scratch(tmp_path_factory):
    """Tests write to it, each under ids of its own."""
    with Server(tmp_path_factory.mktemp("page") / "ledger.db") as server:
        yield server


@pytest.fixture
def show(browser, site):
    return lambda query="": browser.open(f"{site.url.rstrip('/')}/{query}")
