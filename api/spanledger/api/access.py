"""Who may read and who may send, applied to every HTTP request and WebSocket. A browser signs in by a form."""

import hmac
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from html import escape
from itertools import combinations
from typing import Literal
from urllib.parse import parse_qs, quote, urlsplit

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import HTMLResponse, JSONResponse, PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from spanledger.api.site import PAGE, SIGN_IN_HEADERS
from spanledger.ledger.errors import BadInput
from spanledger.ledger.models import figures_only
from spanledger.ledger.reports.parameters import is_loopback

ReadLevel = Literal["all", "figures"]
"""What a reader may see: everything, or figures without users' text."""

_TOKEN_VARIABLES = ("SPANLEDGER_TOKEN", "SPANLEDGER_INGEST_TOKEN", "SPANLEDGER_FIGURES_TOKEN")

INGEST_PATHS = ("/v1/traces", "/v1/traces/", "/v1/logs", "/v1/logs/")

RefusalBuilder = Callable[[Request, int, str, dict[str, str]], Response]

SIGN_OUT_PATH = "/sign-out"
MAX_FORM_BYTES = 4096


@dataclass(frozen=True)
class Access:
    """The server's tokens, and what each allows."""

    token: str | None = None
    ingest_token: str | None = None
    figures_token: str | None = None
    any_host: bool = False
    """Without a token, answer to every Host header and not only to loopback names."""

    @classmethod
    def from_environment(cls, *, host: str, no_auth: bool) -> "Access":
        tokens = {name: os.environ.get(name, "").strip() or None for name in _TOKEN_VARIABLES}
        for one, other in combinations(_TOKEN_VARIABLES, 2):
            if tokens[one] and tokens[one] == tokens[other]:
                raise BadInput(f"{other} must differ from {one}, or it would allow more than it should.")
        if not (any(tokens.values()) or no_auth or is_loopback(host)):
            raise BadInput(
                f"Listening on {host!r} would show the ledger to the network. Set SPANLEDGER_TOKEN, or pass --no-auth."
            )
        token, ingest_token, figures_token = tokens.values()
        return cls(token, ingest_token, figures_token, any_host=no_auth and not is_loopback(host))

    @property
    def is_open(self) -> bool:
        return not (self.has_readers or self.ingest_token)

    @property
    def has_readers(self) -> bool:
        return bool(self.token or self.figures_token)

    def cookie_name(self, host: str) -> str:
        """A browser has one set of cookies for all the ports of a host, so each server needs a name of its own."""
        return f"spanledger-{_digest(self.token or self.figures_token, f'cookie name {host.lower()}')[:12]}"

    def level_by_token(self, given: str | None) -> ReadLevel | None:
        return "all" if _same(given, self.token) else "figures" if _same(given, self.figures_token) else None

    def level_by_cookie(self, given: str) -> ReadLevel | None:
        tokens = (token for token in (self.token, self.figures_token) if token and _same(given, _cookie_for(token)))
        return self.level_by_token(next(tokens, None))

    def level_by_header(self, authorization: str | None) -> ReadLevel | None:
        return "all" if self.is_open else self.level_by_token(_bearer(authorization))

    def may_send(self, authorization: str | None) -> bool:
        given = _bearer(authorization)
        return self.is_open or _same(given, self.token) or _same(given, self.ingest_token)

    def trusts_host(self, host_header: str) -> bool:
        """Stops DNS rebinding: a foreign page can point its name at 127.0.0.1, but cannot send a loopback Host."""
        if not self.is_open or self.any_host:
            return True
        try:
            return is_loopback(urlsplit(f"//{host_header}").hostname or "")
        except ValueError:
            return False


def _cookie_for(token: str) -> str:
    """What a browser keeps in place of a token. It reads what the token reads, and cannot send."""
    return _digest(token, "spanledger page")


def _digest(token: str | None, purpose: str) -> str:
    return hmac.new(_bytes(token or ""), _bytes(purpose), "sha256").hexdigest()


def _bearer(authorization: str | None) -> str | None:
    scheme, _, credentials = (authorization or "").partition(" ")
    return credentials.strip() if scheme.lower() == "bearer" else None


def _same(given: str | None, secret: str | None) -> bool:
    return bool(given and secret and hmac.compare_digest(_bytes(given), _bytes(secret)))


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def plain_refusal(_: Request, status: int, message: str, headers: dict[str, str]) -> Response:
    return JSONResponse({"detail": message}, status, headers)


class Guard:
    """Middleware that refuses a request before any route sees it, and handles signing in and out."""

    def __init__(self, app: ASGIApp, access: Access, ingest_refusal: RefusalBuilder) -> None:
        """`ingest_refusal` words a refusal as OTLP requires."""
        self._app, self._access, self._ingest_refusal = app, access, ingest_refusal

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] != "lifespan" and scope["path"] != "/health":
            app = await self._intercept(scope, receive) or app
        before = figures_only.set(scope["type"] != "lifespan" and self._level(HTTPConnection(scope)) != "all")
        try:
            await app(scope, receive, send)
        finally:
            figures_only.reset(before)

    def _level(self, connection: HTTPConnection) -> ReadLevel | None:
        return self._access.level_by_header(_authorization(connection)) or _level_by_cookies(self._access, connection)

    async def _intercept(self, scope: Scope, receive: Receive) -> ASGIApp | None:
        """The response to give in place of the route's, or None to let the request through."""
        problem = self._problem(HTTPConnection(scope))
        if scope["type"] == "websocket":
            return WebSocketClose(1008) if problem else None
        request = Request(scope, receive)
        path, is_post = scope["path"], request.method == "POST"
        may_sign_in = self._access.has_readers and not (problem and problem[0] == 403)
        if may_sign_in and is_post and path == "/":
            return await _sign_in(self._access, request)
        if may_sign_in and is_post and path == SIGN_OUT_PATH:
            return _sign_out(self._access, request)
        if problem is None:
            request.state.is_signed_in = bool(_level_by_cookies(self._access, request))
            return None
        status, message = problem
        headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
        if path in INGEST_PATHS:
            return self._ingest_refusal(request, status, message, headers)
        is_navigation = "text/html" in request.headers.get("accept", "")
        if may_sign_in and (is_navigation or path == "/"):
            return _sign_in_form(request)
        if is_navigation:
            return PlainTextResponse(message.replace("`", ""), status, headers)
        return plain_refusal(request, status, message, headers)

    def _problem(self, connection: HTTPConnection) -> tuple[int, str] | None:
        """The status and the message with which to refuse the connection, if it must be refused."""
        access, headers = self._access, connection.headers
        host, authorization = headers.get("host", ""), _authorization(connection)
        if not access.trusts_host(host):
            return 403, "Without SPANLEDGER_TOKEN this server answers only to localhost and loopback addresses."
        if connection.scope["path"] in INGEST_PATHS:
            allowed = by_token = access.may_send(authorization)
        else:
            by_token = bool(access.level_by_header(authorization))
            allowed = bool(self._level(connection))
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

    `any_port` is for proxies that leave the port out. Browsers send a cookie to every port of its host anyway.
    """
    if "origin" not in headers or headers.get("sec-fetch-site") == "same-origin":
        return False
    forwarded = headers.get("x-forwarded-host", "").partition(",")[0].strip()
    hosts = [host.lower() for host in (headers.get("host"), forwarded) if host]
    if port := headers.get("x-forwarded-port"):
        hosts += [f"{host}:{port}" for host in hosts]
    origin = headers["origin"].partition("://")[2].lower()
    return origin not in hosts and not (any_port and origin.rpartition(":")[0] in hosts)


def _level_by_cookies(access: Access, connection: HTTPConnection) -> ReadLevel | None:
    """Tries every cookie of our name, since ledgers under different paths of one host each set their own."""
    pairs = (pair.strip().partition("=") for line in connection.headers.getlist("cookie") for pair in line.split(";"))
    cookies = (value for name, _, value in pairs if name == _cookie_name(access, connection))
    return next(filter(None, map(access.level_by_cookie, cookies)), None)


def _sign_in_form(request: Request, problem: str = "") -> Response:
    """The form always posts to the page's own address, because that decides the cookie's path."""
    form = (PAGE / "sign-in.html").read_text(encoding="utf-8").replace("<!-- problem -->", problem)
    if (path := request.scope["path"]) != "/":
        wanted = f"{quote(path[1:])}?{request.url.query}".removesuffix("?")
        action = f"./{'../' * (request.scope['raw_path'].count(b'/') - 1)}?next={quote(wanted, safe='')}"
        form = form.replace("<form ", f'<form action="{escape(action)}" ')
    return HTMLResponse(form, 401, {**SIGN_IN_HEADERS, "WWW-Authenticate": "Bearer"})


async def _sign_in(access: Access, request: Request) -> Response:
    form = b""
    with suppress(ClientDisconnect):
        async for chunk in request.stream():
            if len(form := form + chunk) > MAX_FORM_BYTES:
                return _sign_in_form(request, "That is too long for a token.")
    token = parse_qs(form.decode(errors="replace")).get("token", [""])[0].strip()
    if not access.level_by_token(token):
        return _sign_in_form(request, "That is not this server's token.")
    wanted = request.query_params.get("next") or f"?{request.url.query}".removesuffix("?")
    response = RedirectResponse(f"./{wanted}", 303)  # relative, so it cannot name another host
    _set_cookie(response, access, request, _cookie_for(token))
    return response


def _sign_out(access: Access, request: Request) -> Response:
    response = RedirectResponse("./", 303)
    _set_cookie(response, access, request, "", max_age=0)
    return response


def _set_cookie(response: Response, access: Access, request: Request, value: str, max_age: int | None = None) -> None:
    secure = request.url.scheme == "https" or request.headers.get("origin", "").startswith("https:")
    # Without a path, the browser keeps it for the page's own folder, and from others behind the same proxy.
    name = _cookie_name(access, request)
    response.set_cookie(name, value, max_age, path=None, httponly=True, samesite="lax", secure=secure)


def _cookie_name(access: Access, connection: HTTPConnection) -> str:
    forwarded = connection.headers.get("x-forwarded-host", "").partition(",")[0].strip()
    return access.cookie_name(forwarded or connection.headers.get("host", ""))
