"""Who may read and who may send, applied to every HTTP request and WebSocket. A browser signs in by a form."""

import hmac
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from html import escape
from itertools import combinations
from typing import Literal
from urllib.parse import parse_qs, quote, urlsplit

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import HTMLResponse, JSONResponse, PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from spanledger.api.sign_ins import SignIn, SignIns, as_bytes, digest
from spanledger.api.site import PAGE, SIGN_IN_HEADERS
from spanledger.ledger.errors import BadInput, LedgerError
from spanledger.ledger.models import figures_only
from spanledger.ledger.reports.parameters import is_loopback

ReadLevel = Literal["all", "figures"]
"""What a reader may see: everything, or figures without users' text."""

_TOKEN_VARIABLES = ("SPANLEDGER_TOKEN", "SPANLEDGER_INGEST_TOKEN", "SPANLEDGER_FIGURES_TOKEN")

INGEST_PATHS = ("/v1/traces", "/v1/traces/", "/v1/logs", "/v1/logs/")

RefusalBuilder = Callable[[Request, int, str, dict[str, str]], Response]

SIGN_OUT_PATH = "/sign-out"
MAX_FORM_BYTES = 4096

_UNRECORDED = (
    "You are signed out, but the database could not record it. Until it does, a copy of this browser's cookie would"
    " still work on other servers, and here after a restart. Changing the token ends every sign-in."
)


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
        return bool(self.reading_tokens)

    @property
    def reading_tokens(self) -> list[str]:
        return [token for token in (self.token, self.figures_token) if token]

    @property
    def sending_variable(self) -> str | None:
        """The name of the variable whose token a sender should use, if any token can send."""
        return "SPANLEDGER_INGEST_TOKEN" if self.ingest_token else "SPANLEDGER_TOKEN" if self.token else None

    def cookie_name(self, host: str) -> str:
        """A browser has one set of cookies for all the ports of a host, so each server needs a name of its own."""
        return f"spanledger-{digest(self.token or self.figures_token or '', f'cookie name {host.lower()}')[:12]}"

    def level_by_token(self, given: str | None) -> ReadLevel | None:
        return "all" if _same(given, self.token) else "figures" if _same(given, self.figures_token) else None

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


def _bearer(authorization: str | None) -> str | None:
    scheme, _, credentials = (authorization or "").partition(" ")
    return credentials.strip() if scheme.lower() == "bearer" else None


def _same(given: str | None, secret: str | None) -> bool:
    return bool(given and secret and hmac.compare_digest(as_bytes(given), as_bytes(secret)))


def plain_refusal(_: Request, status: int, message: str, headers: dict[str, str]) -> Response:
    return JSONResponse({"detail": message}, status, headers)


class Guard:
    """Middleware that refuses a request before any route sees it, and handles signing in and out."""

    def __init__(self, app: ASGIApp, access: Access, sign_ins: SignIns, ingest_refusal: RefusalBuilder) -> None:
        """`ingest_refusal` words a refusal as OTLP requires."""
        self._app, self._access, self._sign_ins, self._ingest_refusal = app, access, sign_ins, ingest_refusal

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, level = self._app, None
        if scope["type"] != "lifespan" and scope["path"] != "/health":
            app, level = await self._admit(
                Request(scope, receive) if scope["type"] == "http" else HTTPConnection(scope)
            )
        before = figures_only.set(level != "all")
        try:
            await app(scope, receive, send)
        finally:
            figures_only.reset(before)

    async def _admit(self, connection: HTTPConnection) -> tuple[ASGIApp, ReadLevel | None]:
        """What answers the connection, which is the routes or a response in their place, and what it may read."""
        access, path = self._access, connection.scope["path"]
        if problem := self._wrong_place(connection):
            return self._refusal(connection, 403, problem), None
        if path in INGEST_PATHS:
            if access.may_send(_authorization(connection)):
                return self._app, None
            problem = "Send SPANLEDGER_INGEST_TOKEN or SPANLEDGER_TOKEN as `Authorization: Bearer <token>`."
            return self._refusal(connection, 401, problem), None
        if access.has_readers and isinstance(connection, Request) and connection.method == "POST":
            if path == "/":
                return await self._sign_in(connection), None
            if path == SIGN_OUT_PATH:
                return await self._sign_out(connection), None
        try:
            level = await self._level(connection)
        except LedgerError:  # its text names the database, which this reader may have no right to know
            problem = "The database is unavailable, so the server cannot tell whether you are signed in. Try again."
            return self._refusal(connection, 503, problem), None
        if level:
            connection.state.is_signed_in = bool(_sign_ins_of(access, connection))
            connection.state.current_level = partial(self._level, connection)
            return self._app, level
        if access.has_readers:
            problem = "Send the token as `Authorization: Bearer <token>`. The ingest token cannot read."
        else:
            problem = "This server only takes spans. Start it with SPANLEDGER_TOKEN to read from it."
        return self._refusal(connection, 401, problem), None

    async def _level(self, connection: HTTPConnection) -> ReadLevel | None:
        if level := self._access.level_by_header(_authorization(connection)):
            return level
        sign_in = await self._sign_ins.first_lasting(_sign_ins_of(self._access, connection))
        return self._access.level_by_token(sign_in.token) if sign_in else None

    def _wrong_place(self, connection: HTTPConnection) -> str | None:
        """Why the connection must be refused for the host that it names or the page that it comes from, if it must."""
        access, headers, authorization = self._access, connection.headers, _authorization(connection)
        if not access.trusts_host(headers.get("host", "")):
            return "Without SPANLEDGER_TOKEN this server answers only to localhost and loopback addresses."
        is_ingest = connection.scope["path"] in INGEST_PATHS
        by_token = access.may_send(authorization) if is_ingest else access.level_by_header(authorization)
        if _is_foreign(headers, any_port=not access.is_open) and (access.is_open or not by_token):
            return "Requests from other web pages are refused. A proxy must pass on the Host header, with its port."
        return None

    def _refusal(self, request: HTTPConnection, status: int, message: str) -> ASGIApp:
        if not isinstance(request, Request):
            return WebSocketClose(1008)
        headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(status, {})
        if (path := request.scope["path"]) in INGEST_PATHS:
            return self._ingest_refusal(request, status, message, headers)
        is_navigation = "text/html" in request.headers.get("accept", "")
        if status == 401 and self._access.has_readers and (is_navigation or path == "/"):
            return _sign_in_form(request)
        if is_navigation:
            return PlainTextResponse(message.replace("`", ""), status, headers)
        return plain_refusal(request, status, message, headers)

    async def _sign_in(self, request: Request) -> Response:
        form = b""
        with suppress(ClientDisconnect):
            async for chunk in request.stream():
                if len(form := form + chunk) > MAX_FORM_BYTES:
                    return _sign_in_form(request, "That is too long for a token.")
        token = parse_qs(form.decode(errors="replace")).get("token", [""])[0].strip()
        if not self._access.level_by_token(token):
            return _sign_in_form(request, "That is not this server's token.")
        # The new cookie keeps the id of the one that it replaces, so that signing out ends both.
        replaced = None
        with suppress(LedgerError):
            replaced = await self._sign_ins.first_lasting(_sign_ins_of(self._access, request))
        wanted = request.query_params.get("next") or f"?{request.url.query}".removesuffix("?")
        response = RedirectResponse(f"./{wanted}", 303)  # relative, so it cannot name another host
        _set_cookie(response, self._access, request, SignIn.begin(token, replaced.id if replaced else None).cookie)
        return response

    async def _sign_out(self, request: Request) -> Response:
        is_recorded = await self._sign_ins.end(_sign_ins_of(self._access, request))
        response = RedirectResponse("./", 303) if is_recorded else PlainTextResponse(_UNRECORDED, 503)
        _set_cookie(response, self._access, request, "", max_age=0)
        return response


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


def _sign_ins_of(access: Access, connection: HTTPConnection) -> list[SignIn]:
    """Tries every cookie of our name, since ledgers under different paths of one host each set their own."""
    pairs = (pair.strip().partition("=") for line in connection.headers.getlist("cookie") for pair in line.split(";"))
    cookies = (value for name, _, value in pairs if name == _cookie_name(access, connection))
    return [found for cookie in cookies if (found := SignIn.from_cookie(cookie, access.reading_tokens))]


def _sign_in_form(request: Request, problem: str = "") -> Response:
    """The form always posts to the page's own address, because that decides the cookie's path."""
    form = (PAGE / "sign-in.html").read_text(encoding="utf-8").replace("<!-- problem -->", problem)
    if (path := request.scope["path"]) != "/":
        wanted = f"{quote(path[1:])}?{request.url.query}".removesuffix("?")
        action = f"./{'../' * (request.scope['raw_path'].count(b'/') - 1)}?next={quote(wanted, safe='')}"
        form = form.replace("<form ", f'<form action="{escape(action)}" ')
    return HTMLResponse(form, 401, {**SIGN_IN_HEADERS, "WWW-Authenticate": "Bearer"})


def _set_cookie(response: Response, access: Access, request: Request, value: str, max_age: int | None = None) -> None:
    secure = request.url.scheme == "https" or request.headers.get("origin", "").startswith("https:")
    # Without a path, the browser keeps it for the page's own folder, and from others behind the same proxy.
    name = _cookie_name(access, request)
    response.set_cookie(name, value, max_age, path=None, httponly=True, samesite="lax", secure=secure)


def _cookie_name(access: Access, connection: HTTPConnection) -> str:
    forwarded = connection.headers.get("x-forwarded-host", "").partition(",")[0].strip()
    return access.cookie_name(forwarded or connection.headers.get("host", ""))
