"""The page's files and its own data. Every address is relative, so that it holds under a proxy's path prefix."""

from hashlib import sha256
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

from fastapi import APIRouter, HTTPException, Query, Request
from fastapi.openapi.docs import get_swagger_ui_html
from starlette.responses import FileResponse, HTMLResponse, RedirectResponse

from spanledger.api.parameters import PageLimit, PageOffset, TheLedger, takes_any_query
from spanledger.ledger.figures import gaps_hiding
from spanledger.ledger.reports.parameters import Paging, fixed_period
from spanledger.ledger.reports.sessions import SessionView
from spanledger.ledger.reports.usage import Measure, Timeline

PAGE = Path(__file__).parent / "page"

_POLICY = "default-src 'none'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'; img-src 'self' data:"
_HEADERS = {"X-Content-Type-Options": "nosniff", "Referrer-Policy": "same-origin", "Cache-Control": "no-cache"}
PAGE_HEADERS = {
    **_HEADERS,
    "Content-Security-Policy": f"{_POLICY}; script-src 'self'; style-src 'self'; connect-src 'self'",
}
SIGN_IN_HEADERS = {**_HEADERS, "Content-Security-Policy": f"{_POLICY}; style-src 'unsafe-inline'"}
_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}

router = APIRouter(include_in_schema=False)


@router.get("/")
@takes_any_query
def index(request: Request) -> HTMLResponse:
    page = (PAGE / "index.html").read_text(encoding="utf-8").replace('"page/', f'"page/{_version()}/')
    page = page.replace("{gaps hiding tokens}", " ".join(sorted(gaps_hiding("tokens"))))
    if request.state.is_signed_in:
        page = page.replace('class="sign-out" hidden', 'class="sign-out"')
    return HTMLResponse(page, headers=PAGE_HEADERS)


@router.get("/page/{version}/{name}")
@takes_any_query
def asset(version: str, name: str) -> FileResponse:
    """Every link loads the page anew, so the browser keeps its files, under an address that changes with them."""
    for file in PAGE.iterdir():
        if file.name == name and file.suffix in _TYPES:
            keep = {"Cache-Control": "private, max-age=31536000, immutable"} if version == _version() else {}
            return FileResponse(file, headers=PAGE_HEADERS | keep, media_type=_TYPES[file.suffix])
    raise HTTPException(404)


def _version() -> str:
    """A digest of the page's files."""
    files = sorted(file for file in PAGE.iterdir() if file.suffix in _TYPES)
    return sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


# The routes under /api/_page change with the page, and are no part of the public API.
@router.get("/api/_page/arrivals")
def arrivals(ledger: TheLedger) -> dict[str, str | None]:
    return {"hint": ledger.arrivals_hint()}


@router.get("/api/_page/period")
def period(since: str | None = None, until: str | None = None, with_this_minute: bool = False) -> dict[str, str | None]:
    return fixed_period(since, until, with_this_minute=with_this_minute)


@router.get("/api/_page/setup")
def setup(request: Request, ledger: TheLedger) -> dict[str, str | bool | None]:
    """What a command needs in order to reach this ledger. It holds no secret."""
    access, (database, needs_password) = request.app.state.access, ledger.public_location()
    sending = {"is_open": access.is_open, "token_variable": access.sending_variable}
    return {"database": database, "needs_password": needs_password, **sending}


@router.get("/api/_page/timeline")
def spend_over_time(
    ledger: TheLedger,
    group_by: Annotated[list[str], Query()],
    where: Annotated[list[str] | None, Query()] = None,
    since: str | None = None,
    until: str | None = None,
    measure: Measure = "cost",
) -> Timeline:
    return ledger.timeline(group_by, where=where, since=since, until=until, measure=measure)


@router.get("/api/_page/session")
def session(
    ledger: TheLedger,
    id: str,
    limit: PageLimit,
    round_limit: PageLimit,
    turns: PageOffset,
    calls: PageOffset,
    rounds: PageOffset,
) -> SessionView:
    """`turns`, `calls` and `rounds` are offsets."""
    pages = {"turns": Paging(limit, turns), "calls": Paging(limit, calls), "rounds": Paging(round_limit, rounds)}
    return ledger.session_view(id, **pages)


@router.get("/docs")
@takes_any_query
def docs() -> HTMLResponse:
    return get_swagger_ui_html(openapi_url="openapi.json", title="spanledger")


@router.get("/{path:path}/")
@takes_any_query
def without_final_slash(request: Request, path: str) -> RedirectResponse:
    """Redirects relatively. Starlette's own redirect names the address as this server sees it, without the prefix."""
    address = f"../{quote(path.rpartition('/')[2])}?{request.url.query}"
    return RedirectResponse(address.removesuffix("?"))
