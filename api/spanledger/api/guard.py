"""Applying `Access` to every HTTP request and WebSocket."""

from collections.abc import Callable
from urllib.parse import parse_qs

from starlette.requests import HTTPConnection, Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from spanledger.api.access import Access
from spanledger.api.site import PAGE, SIGN_IN_HEADERS

COOKIE = "spanledger"
INGEST_PATH = "/v1/traces"
MAX_FORM_BYTES = 4096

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
        await app(scope, receive, send)

    async def _refusal(self, scope: Scope, receive: Receive) -> ASGIApp | None:
        problem = self._problem(HTTPConnection(scope))
        if scope["type"] == "websocket":
            return WebSocketClose(1008) if problem else None
        request = Request(scope, receive)
        if scope["path"] == "/" and self._access.token and not (problem and problem[0] == 403):
            if request.method == "POST":
                return await self._sign_in(request)
            if problem:
                return _sign_in_form("")
        if problem is None:
            return None
        refuse = self._ingest_refusal if scope["path"] == INGEST_PATH else plain_refusal
        return refuse(request, *problem, {"WWW-Authenticate": "Bearer"} if problem[0] == 401 else {})

    def _problem(self, connection: HTTPConnection) -> tuple[int, str] | None:
        access, headers = self._access, connection.headers
        host, origin, authorization = headers.get("host", ""), headers.get("origin"), headers.get("authorization")
        if connection.scope["type"] == "websocket" and "token" in connection.query_params:
            authorization = f"Bearer {connection.query_params['token']}"  # a browser's WebSocket cannot set headers
        if not access.trusts_host(host):
            return 403, "Without SPANLEDGER_TOKEN this server answers only to localhost and loopback addresses."
        if connection.scope["path"] == INGEST_PATH:
            allowed = by_token = access.may_send(authorization)
        else:
            allowed, by_token = (
                access.may_read(authorization, connection.cookies.get(COOKIE)),
                access.may_read(authorization),
            )
        foreign = origin is not None and origin.partition("://")[2].lower() != host.lower()
        if foreign and (access.is_open or not by_token):
            return 403, "Requests from other web pages are refused."
        if allowed:
            return None
        if access.token is None and connection.scope["path"] != INGEST_PATH:
            return 401, "This server only takes spans. Start it with SPANLEDGER_TOKEN to read from it."
        return 401, "Send the token as `Authorization: Bearer <token>`. The ingest token cannot read."

    async def _sign_in(self, request: Request) -> Response:
        form = b""
        async for chunk in request.stream():
            if len(form := form + chunk) > MAX_FORM_BYTES:
                return _sign_in_form("That is too long for a token.")
        if not self._access.is_token(parse_qs(form.decode(errors="replace")).get("token", [""])[0].strip()):
            return _sign_in_form("That is not this server's token.")
        response = RedirectResponse(f"./?{request.url.query}".removesuffix("?"), 303)
        secure = request.url.scheme == "https"
        response.set_cookie(COOKIE, self._access.cookie, httponly=True, samesite="lax", secure=secure)
        return response


def _sign_in_form(problem: str) -> Response:
    form = (PAGE / "sign-in.html").read_text(encoding="utf-8").replace("<!-- problem -->", problem)
    return HTMLResponse(form, 401, {**SIGN_IN_HEADERS, "WWW-Authenticate": "Bearer"})
