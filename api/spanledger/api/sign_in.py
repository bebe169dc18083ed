"""How a browser signs in and out: a form, and a cookie that stands for the token."""

from contextlib import suppress
from html import escape
from urllib.parse import parse_qs, quote

from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from spanledger.api.access import Access, Reading, cookie_for
from spanledger.api.site import PAGE, SIGN_IN_HEADERS

SIGN_OUT_PATH = "/sign-out"
MAX_FORM_BYTES = 4096


def signed_in_for(access: Access, connection: HTTPConnection) -> Reading | None:
    """Ledgers under different paths of one host each have their own cookie, and a browser may send several."""
    pairs = (pair.strip().partition("=") for line in connection.headers.getlist("cookie") for pair in line.split(";"))
    cookies = (value for name, _, value in pairs if name == _cookie_name(access, connection))
    return next(filter(None, map(access.reading_by_cookie, cookies)), None)


def sign_in_form(request: Request, problem: str = "") -> Response:
    """Whatever address it stands in for, it posts to the page's own, since that decides the cookie's path."""
    form = (PAGE / "sign-in.html").read_text(encoding="utf-8").replace("<!-- problem -->", problem)
    if (path := request.scope["path"]) != "/":
        wanted = f"{quote(path[1:])}?{request.url.query}".removesuffix("?")
        action = f"./{'../' * (request.scope['raw_path'].count(b'/') - 1)}?next={quote(wanted, safe='')}"
        form = form.replace("<form ", f'<form action="{escape(action)}" ')
    return HTMLResponse(form, 401, {**SIGN_IN_HEADERS, "WWW-Authenticate": "Bearer"})


async def sign_in(access: Access, request: Request) -> Response:
    form = b""
    with suppress(ClientDisconnect):
        async for chunk in request.stream():
            if len(form := form + chunk) > MAX_FORM_BYTES:
                return sign_in_form(request, "That is too long for a token.")
    token = parse_qs(form.decode(errors="replace")).get("token", [""])[0].strip()
    if not access.reading_by_token(token):
        return sign_in_form(request, "That is not this server's token.")
    wanted = request.query_params.get("next") or f"?{request.url.query}".removesuffix("?")
    response = RedirectResponse(f"./{wanted}", 303)  # relative, so it cannot name another host
    _set_cookie(response, access, request, cookie_for(token))
    return response


def sign_out(access: Access, request: Request) -> Response:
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
