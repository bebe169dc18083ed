"""Applying `Access` to every HTTP request and WebSocket."""

from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.requests import HTTPConnection, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from spanledger.api.access import Access, Reading
from spanledger.api.sign_in import SIGN_OUT_PATH, sign_in, sign_in_form, sign_out, signed_in_for
from spanledger.ledger.models.text import figures_only

INGEST_PATHS = ("/v1/traces", "/v1/traces/")

Refusal = Callable[[Request, int, str, dict[str, str]], Response]


def plain_refusal(_: Request, status: int, message: str, headers: dict[str, str]) -> Response:
    return JSONResponse({"detail": message}, status, headers)


class Guard:
    def __init__(self, app: ASGIApp, access: Access, ingest_refusal: Refusal) -> None:
        """`ingest_refusal` words a refusal as OTLP requires."""
        self._app, self._access, self._ingest_refusal = app, access, ingest_refusal

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] != "lifespan" and scope["path"] != "/health":
            app = await self._refusal(scope, receive) or app
        before = figures_only.set(scope["type"] != "lifespan" and self._reading(HTTPConnection(scope)) != "all")
        try:
            await app(scope, receive, send)
        finally:
            figures_only.reset(before)

    def _reading(self, connection: HTTPConnection) -> Reading | None:
        return self._access.reading(_authorization(connection)) or signed_in_for(self._access, connection)

    async def _refusal(self, scope: Scope, receive: Receive) -> ASGIApp | None:
        problem = self._problem(HTTPConnection(scope))
        if scope["type"] == "websocket":
            return WebSocketClose(1008) if problem else None
        request = Request(scope, receive)
        path, is_post = scope["path"], request.method == "POST"
        may_sign_in = self._access.has_readers and not (problem and problem[0] == 403)
        if may_sign_in and is_post and path == "/":
            return await sign_in(self._access, request)
        if may_sign_in and is_post and path == SIGN_OUT_PATH:
            return sign_out(self._access, request)
        if problem is None:
            request.state.is_signed_in = bool(signed_in_for(self._access, request))
            return None
        status, message = problem
        headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
        if path in INGEST_PATHS:
            return self._ingest_refusal(request, status, message, headers)
        is_navigation = "text/html" in request.headers.get("accept", "")
        if may_sign_in and (is_navigation or path == "/"):
            return sign_in_form(request)
        if is_navigation:
            return PlainTextResponse(message.replace("`", ""), status, headers)
        return plain_refusal(request, status, message, headers)

    def _problem(self, connection: HTTPConnection) -> tuple[int, str] | None:
        access, headers = self._access, connection.headers
        host, authorization = headers.get("host", ""), _authorization(connection)
        if not access.trusts_host(host):
            return 403, "Without SPANLEDGER_TOKEN this server answers only to localhost and loopback addresses."
        if connection.scope["path"] in INGEST_PATHS:
            allowed = by_token = access.may_send(authorization)
        else:
            by_token = bool(access.reading(authorization))
            allowed = bool(self._reading(connection))
        if _is_foreign(headers, any_port=not access.is_open) and (access.is_open or not by_token):
            return (
                403,
                "Requests from other web pages are refused. A proxy must pass on the Host header, with its port.",
            )
        if allowed:
            return None
        if connection.scope["path"] in INGEST_PATHS:
            return 401, "Send SPANLEDGER_INGEST_TOKEN or SPANLEDGER_TOKEN as `Authorization: Bearer <token>`."
        if not access.has_readers:
            return 401, "This server only takes spans. Start it with SPANLEDGER_TOKEN to read from it."
        return 401, "Send the token as `Authorization: Bearer <token>`. The ingest token cannot read."


def _authorization(connection: HTTPConnection) -> str | None:
    if connection.scope["type"] == "websocket" and "token" in connection.query_params:
        return f"Bearer {connection.query_params['token']}"  # a browser's WebSocket cannot set headers
    return connection.headers.get("authorization")


def _is_foreign(headers: Headers, *, any_port: bool) -> bool:
    """Whether a browser sends this for another site's page. Such a page can set none of these headers.

    `any_port` is for proxies that leave the port out. Where a cookie decides, the host's other ports get it anyway.
    """
    if "origin" not in headers or headers.get("sec-fetch-site") == "same-origin":
        return False
    forwarded = headers.get("x-forwarded-host", "").partition(",")[0].strip()
    hosts = [host.lower() for host in (headers.get("host"), forwarded) if host]
    if port := headers.get("x-forwarded-port"):
        hosts += [f"{host}:{port}" for host in hosts]
    origin = headers["origin"].partition("://")[2].lower()
    return origin not in hosts and not (any_port and origin.rpartition(":")[0] in hosts)
