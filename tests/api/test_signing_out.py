"""Signing out ends one browser's sign-in, for every copy of its cookie and on every server of the ledger."""

import asyncio
import time

import httpx
import pytest
from websockets.exceptions import ConnectionClosedError, InvalidStatus
from websockets.sync.client import connect

from spanledger.api.sign_ins import SignIn, SignIns
from spanledger.ledger.store import Store
from tests.support.server import Server, eventually
from tests.support.spans import chat, request, task

TOKENS = {"SPANLEDGER_TOKEN": "reader", "SPANLEDGER_FIGURES_TOKEN": "figures"}
BALANCER = {"X-Forwarded-Host": "ledger.example"}
DAY_S = 86_400


@pytest.fixture(scope="module")
def servers(new_database):
    database = new_database(migrated=True)
    with Server(database, env=TOKENS) as one, Server(database, env=TOKENS) as other:
        yield one, other


def ask(server, method, path, headers, **options):
    """Keeps no cookie."""
    return httpx.request(method, server.url + path, headers=headers, trust_env=False, timeout=60, **options)


def sign_in(server, token="reader", browser=BALANCER):
    """The headers that a browser sends from then on."""
    cookie = ask(server, "POST", "/", browser, data={"token": token}).headers["set-cookie"]
    return {**BALANCER, "Cookie": cookie.partition(";")[0]}


def sign_out(server, browser):
    return ask(server, "POST", "/sign-out", browser)


def statuses(browser, *servers):
    return [ask(server, "GET", "/api/runs", browser).status_code for server in servers]


def listen(server, session, browser):
    return connect(f"ws{server.url[4:]}/api/sessions/{session}/rounds", proxy=None, additional_headers=browser)


def run_sql(server, *statements):
    store = Store(server.database)
    with store.database.connected() as connection:
        for statement in statements:
            connection.exec_driver_sql(statement)
    store.close()


@pytest.mark.parametrize("token", ["reader", "figures"])
def test_a_copy_is_refused_on_every_server_and_other_browsers_stay(servers, token):
    leaving, staying = sign_in(servers[0], token), sign_in(servers[0], token)
    assert statuses(leaving, *servers) == [200, 200]
    assert sign_out(servers[0], leaving).status_code == 303
    assert statuses(leaving, *servers) == [401, 401]
    assert statuses(staying, *servers) == [200, 200]
    with pytest.raises(InvalidStatus):
        listen(servers[1], "s", leaving)

    again = sign_in(servers[1], token, leaving)
    assert statuses(again, *servers) + statuses(leaving, *servers) == [200, 200, 401, 401]


def test_it_holds_on_a_server_that_starts_later(servers):
    leaving, staying = sign_in(servers[0]), sign_in(servers[0])
    sign_out(servers[0], leaving)
    with Server(servers[0].database, env=TOKENS) as restarted:
        assert statuses(leaving, restarted) + statuses(staying, restarted) == [401, 200]


def test_it_ends_the_cookie_that_a_second_sign_in_replaced(servers):
    first = sign_in(servers[0])
    sign_out(servers[0], sign_in(servers[0], "figures", first))
    assert statuses(first, *servers) == [401, 401]


def test_another_sites_page_cannot_sign_a_browser_out(servers):
    browser = sign_in(servers[0])
    assert sign_out(servers[0], {**browser, "Origin": "http://other.example"}).status_code == 403
    assert statuses(browser, *servers) == [200, 200]


def test_open_sockets_close_and_get_no_later_round(servers):
    one, other = servers
    leaving, staying = sign_in(one), sign_in(one)
    with listen(other, "live", leaving) as busy, listen(one, "idle", leaving) as idle:
        with listen(other, "live", staying) as kept:
            sign_out(one, leaving)
            turn = task(session="live")
            other.send(request(turn, chat(turn, tokens=(123, 4))), headers={"Authorization": "Bearer reader"})
            assert "123" in kept.recv(30)
        for socket in (busy, idle):
            with pytest.raises(ConnectionClosedError, match="1008"):
                socket.recv(30)


def test_a_database_that_refuses_writes_is_admitted_and_tried_again(servers):
    one, other = servers
    if "://" in one.database:
        refuse = "ALTER TABLE spanledger_settings ADD CONSTRAINT refuse CHECK (false) NOT VALID"
        allow = "ALTER TABLE spanledger_settings DROP CONSTRAINT refuse"
    else:
        refuse = "CREATE TRIGGER refuse BEFORE INSERT ON spanledger_settings BEGIN SELECT RAISE(ABORT, 'no'); END"
        allow = "DROP TRIGGER refuse"
    run_sql(one, refuse)
    try:
        browser = sign_in(one)
        assert statuses(browser, one) == [200]
        answer = sign_out(one, browser)
        assert (answer.status_code, "Max-Age=0" in answer.headers["set-cookie"]) == (503, True)
        assert "would still work on other servers" in answer.text
        assert statuses(browser, one, other) == [401, 200]
    finally:
        run_sql(one, allow)
    eventually(lambda: statuses(browser, one, other) == [401, 401])


def test_no_cookie_is_trusted_while_the_sign_outs_cannot_be_read(servers):
    browser = sign_in(servers[0])
    run_sql(servers[0], "ALTER TABLE spanledger_settings RENAME TO away")
    try:
        answer = ask(servers[0], "GET", "/openapi.json", browser)
    finally:
        run_sql(servers[0], "ALTER TABLE away RENAME TO spanledger_settings")
    assert (answer.status_code, "cannot tell whether you are signed in" in answer.text) == (503, True)
    assert statuses(browser, servers[0]) == [200]


def test_a_cookie_cannot_be_changed_into_another():
    sign_in = SignIn("a" * 32, 1_800_000_000, "reader")
    assert SignIn.from_cookie(sign_in.cookie, ["figures", "reader"]) == sign_in
    assert SignIn.from_cookie(sign_in.cookie, ["changed"]) is None
    for old, new in (("aaaa", "baaa"), (".18", ".19"), (".18", ".018"), ("a", "é"), (".", "")):
        assert SignIn.from_cookie(sign_in.cookie.replace(old, new, 1), ["reader"]) is None


def test_a_sign_in_lasts_30_days_and_a_sign_out_is_forgotten_only_after_that(store, ledger, monkeypatch):
    now_s, sign_ins = time.time(), SignIns(store, ledger)
    ended, lasting = SignIn.begin("reader"), SignIn.begin("reader")
    asyncio.run(sign_ins.end([ended]))
    for days, found, remembered in ((29, lasting, {ended.id}), (31, None, {ended.id}), (61, None, set())):
        monkeypatch.setattr(time, "time", lambda days=days: now_s + days * DAY_S)
        asyncio.run(sign_ins.end([SignIn.begin("reader")]))
        assert asyncio.run(sign_ins.first_lasting([ended, lasting])) == found
        assert ledger.signed_out_among([ended.id]) == remembered
