"""Tokens, foreign web pages and message text."""

import json

import grpc
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from spanledger.api.access import Access
from spanledger.ledger import BadInput
from tests.support.otlp import grpc_export
from tests.support.server import Server
from tests.support.spans import chat, request, run_marker, task, tool

READS = ["/", "/api/runs", "/metrics", "/docs", "/openapi.json", "/page/any-version/main.js"]


@pytest.fixture(scope="module")
def guarded(new_database):
    tokens = {"SPANLEDGER_TOKEN": "reader", "SPANLEDGER_INGEST_TOKEN": "sender", "SPANLEDGER_FIGURES_TOKEN": "figures"}
    with Server(new_database(), env=tokens) as server:
        yield server


def bearer(token):
    return {"Authorization": f"Bearer {token}"} if token else {}


def websocket_opens(server, query="", **options):
    try:
        with connect(f"ws{server.url[4:]}/api/sessions/s/rounds{query}", proxy=None, **options):
            return True
    except InvalidStatus:
        return False


def grpc_accepts(server, token):
    try:
        return grpc_export(server, b"", token) is not None
    except grpc.RpcError as error:
        if error.code() != grpc.StatusCode.UNAUTHENTICATED:
            raise
        return False


@pytest.mark.parametrize(
    ("token", "reads", "sends"),
    [
        (None, False, False),
        ("wrong", False, False),
        ("sender", False, True),
        ("figures", True, False),
        ("reader", True, True),
    ],
)
def test_what_each_token_may_do(guarded, token, reads, sends):
    headers = bearer(token)
    assert guarded.http.get("/health", headers=headers).status_code == 200
    assert {guarded.http.get(path, headers=headers).status_code for path in READS} == {200 if reads else 401}
    assert websocket_opens(guarded, additional_headers=headers) is reads
    assert websocket_opens(guarded, f"?token={token}") is reads
    assert guarded.http.post("/v1/traces", json={}, headers=headers).status_code == (200 if sends else 401)
    assert grpc_accepts(guarded, token) is sends


def test_the_pages_cookie_reads_from_its_own_origin_and_cannot_send(guarded):
    assert guarded.http.post("/", data={"token": "sender"}).status_code == 401
    cookie = {"Cookie": guarded.http.post("/", data={"token": "reader"}).headers["set-cookie"].partition(";")[0]}
    guarded.http.cookies.clear()
    assert guarded.http.get("/api/runs", headers=cookie).status_code == 200
    assert guarded.http.post("/v1/traces", json={}, headers=cookie).status_code == 401
    assert not websocket_opens(guarded, additional_headers=cookie, origin="http://other.example")


def test_without_a_token_a_foreign_page_can_neither_read_nor_write(shared_server):
    for foreign in ({"Host": "other.example"}, {"Origin": "http://other.example"}, {"Origin": "null"}):
        assert shared_server.http.get("/api/runs", headers=foreign).status_code == 403
        assert shared_server.http.post("/v1/traces", json=request(chat()), headers=foreign).status_code == 403
    assert not websocket_opens(shared_server, origin="http://other.example")
    assert websocket_opens(shared_server, origin=shared_server.url)
    for port, status in (("80", 403), ("3000", 200)):
        proxied = {"Origin": "http://localhost:3000", "Host": "localhost", "X-Forwarded-Port": port}
        assert shared_server.http.get("/api/runs", headers=proxied).status_code == status
    assert shared_server.http.get("/api/runs", headers={"Host": "localhost:8318"}).json()["items"] == []


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "ledger.example"])
def test_listening_beyond_loopback_needs_a_token_or_consent(host, monkeypatch):
    with pytest.raises(BadInput, match="--no-auth"):
        Access.from_environment(host=host, no_auth=False)
    assert Access.from_environment(host=host, no_auth=True).trusts_host("ledger.example")
    monkeypatch.setenv("SPANLEDGER_INGEST_TOKEN", "sender")
    assert not Access.from_environment(host=host, no_auth=False).level_by_header(None)


def test_the_figures_token_reads_every_figure_and_no_text(guarded):
    asks = {"type": "tool_call", "id": "c", "name": "search", "arguments": {"for": "private argument"}}
    messages = {
        "gen_ai.input.messages": json.dumps([{"role": "user", "content": "private prompt"}]),
        "gen_ai.output.messages": json.dumps([{"role": "assistant", "parts": ["private answer", asks]}]),
    }
    failed = task(session="s", error="private task error")
    skipped = task(more={"spanledger.task.status": "skipped", "spanledger.task.skip_reason": "private reason"})
    end = run_marker("run_end", 2000, status="failed")
    end.attributes["spanledger.run.error_message"] = "private run error"
    result = {"gen_ai.tool.call.result": "private result"}
    calls = [chat(failed, more=messages), tool(failed, id="c", more=result, error="private tool error")]
    guarded.send(request(failed, skipped, *calls, run_marker("run_start", 0), end), headers=bearer("sender"))

    def get(path, headers):
        return guarded.http.get(path, headers=headers).raise_for_status()

    task_id = get("/api/runs/r/usage?status=failed", bearer("reader")).json()["items"][0]["task_id"]
    ids = {"run_id": "r", "file_summary_run_id": "r", "session_id": "s", "task_id": task_id}
    routes = get("/openapi.json", bearer("reader")).json()["paths"]
    paths = [path.format(**ids) for path, methods in routes.items() if "get" in methods and "compare" not in path]
    paths += ["/api/compare?a=r&b=r", "/api/tasks?steps=true&format=csv"]
    paths += ["/api/_page/session?id=s&limit=9&round_limit=9&turns=0&calls=0&rounds=0"]
    cookie = {"Cookie": guarded.http.post("/", data={"token": "figures"}).headers["set-cookie"].partition(";")[0]}
    guarded.http.cookies.clear()
    whole, by_token, by_cookie = (
        "".join(get(path, headers).text for path in paths) for headers in (bearer("reader"), bearer("figures"), cookie)
    )
    kinds = ("prompt", "answer", "argument", "result", "reason", "task error", "tool error", "run error")
    assert [kind for kind in kinds if f"private {kind}" not in whole] == []
    assert "private" not in by_token + by_cookie
    detail = get(f"/api/tasks/{task_id}", bearer("figures")).json()
    assert (detail["total_tokens"], detail["diagnostic_code"], detail["step_chars"]["0"]) == (110, "task_failed", 14)


@pytest.mark.parametrize(
    "names", [("TOKEN", "INGEST_TOKEN"), ("TOKEN", "FIGURES_TOKEN"), ("INGEST_TOKEN", "FIGURES_TOKEN")]
)
def test_no_two_tokens_may_be_the_same(names, monkeypatch):
    for name in names:
        monkeypatch.setenv(f"SPANLEDGER_{name}", "same")
    with pytest.raises(BadInput, match="must differ"):
        Access.from_environment(host="127.0.0.1", no_auth=False)


def test_no_content_keeps_figures_only(database):
    asks = {"type": "tool_call", "id": "c", "name": "search", "arguments": {"for": "private"}}
    messages = {
        "gen_ai.input.messages": json.dumps([{"role": "user", "parts": [{"type": "text", "content": "private"}]}]),
        "gen_ai.output.messages": json.dumps([{"role": "assistant", "parts": [asks]}]),
    }
    with Server(database, "--no-content") as server:
        server.send(request(chat(more=messages)))
        (row,) = server.get("/api/runs/r/usage")["items"]
    assert (row["total_tokens"], row["steps"][-1]["tool_calls"][0]["name"]) == (110, "search")
    assert "private" not in json.dumps(row)
