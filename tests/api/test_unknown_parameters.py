"""Every route refuses a query parameter that it does not know, but for those that are listed here."""

import re

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from spanledger.api.access import Access
from spanledger.api.app import create_app
from tests.support.server import Server
from tests.support.spans import chat, request, task

pytestmark = pytest.mark.databases("sqlite")

TOKEN = {"Authorization": "Bearer reader"}
TAKE_ANY_QUERY = {"/", "/page/{version}/{name}", "/docs", "/openapi.json", "/health", "/metrics", "/{path:path}/"}


@pytest.fixture(scope="module")
def api(new_database):
    with Server(new_database(migrated=True), env={"SPANLEDGER_TOKEN": "reader"}) as server:
        server.http.headers.update(TOKEN)
        server.send(request(own := task(error="boom"), chat(own), run="x"))
        yield server


def routes_of(router):
    for route in router.routes:
        included = getattr(route, "original_router", None)  # newer releases of FastAPI keep each router whole
        yield from routes_of(included) if included else [route]


def handshake(api, address, **options):
    try:
        with connect(f"ws{api.url[4:]}{address}", proxy=None, **options):
            return 101, ""
    except InvalidStatus as refusal:
        return refusal.response.status_code, bytes(refusal.response.body or b"").decode()


def ask(api, route, query):
    address = f"{re.sub('{.*?}', 'x', route.path.replace('{name}', 'main.js'))}?{query}"
    if not hasattr(route, "methods"):
        return handshake(api, address, additional_headers=TOKEN)
    response = api.http.request(min(route.methods), address)
    return response.status_code, response.text


def test_every_route(api, store, ledger):
    routes = list(routes_of(create_app(store, ledger, Access())))
    assert len(routes) >= 26
    assert {route.path for route in routes} > TAKE_ANY_QUERY
    for route in routes:
        status, body = ask(api, route, "colour=red")
        if route.path in TAKE_ANY_QUERY:
            assert status in (200, 307), route.path
        else:
            assert (status, "There is no parameter 'colour'" in body) == (422, True), route.path
        assert ask(api, route, "_=1")[0] == ask(api, route, "")[0], route.path
    assert "ERROR" not in api.log


def test_every_parameter_that_openapi_describes_is_known(api):
    for path, methods in api.get("/openapi.json")["paths"].items():
        for method, operation in methods.items():
            query = {one["name"]: "1" for one in operation.get("parameters", ()) if one["in"] == "query"}
            assert "no parameter" not in api.http.request(method, re.sub("{.*?}", "x", path), params=query).text


@pytest.mark.parametrize("route", ["/api/runs", "/api/runs/x/usage", "/repo-knowledge/file-summary-runs/x/usage"])
def test_the_refusal_names_the_nearest(api, route):
    assert "Did you mean status?" in api.http.get(f"{route}?stauts=failed").json()["detail"]


def test_a_form_may_hold_only_files(api):
    refusal = api.http.post("/api/reconcile", files={"file": b"tea,rice"})
    assert (refusal.status_code, "Did you mean files?" in refusal.text) == (422, True)
    assert "not an export" in api.http.post("/api/reconcile", files={"files": b"tea,rice"}, data={"_": "1"}).text


def test_access_is_checked_first(api):
    assert api.http.get("/api/runs?stauts=failed", headers={"Authorization": "Bearer wrong"}).status_code == 401
    queries = ("token=reader", "token=reader&colour=red", "token=wrong&colour=red", "tokn=reader")
    assert [handshake(api, f"/api/sessions/s/rounds?{query}")[0] for query in queries] == [101, 422, 403, 403]


def test_spans_and_signing_in_pass_with_any_query(api):
    api.send(request(chat(), run="kept"), params={"colour": "red"})
    assert api.get("/api/runs/kept/usage/summary")["llm_step_count"] == 1
    assert api.http.post("/?run=x&colour=red", data={"token": "reader"}).headers["location"] == "./?run=x&colour=red"
    api.http.cookies.clear()
