"""The page's files and its own data. Every address is relative, so that it holds under a proxy's path prefix."""

from contextlib import suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

from fastapi import APIRouter, HTTPException, Query, Request
from fastapi.openapi.docs import get_swagger_ui_html
from starlette.responses import FileResponse, HTMLResponse, RedirectResponse

from spanledger.api.parameters import Limit, Offset, TheStore, takes_any_query
from spanledger.ledger.figures import gaps_hiding
from spanledger.ledger.reports.advice import arrivals_hint
from spanledger.ledger.reports.parameters import Paging, period_of
from spanledger.ledger.reports.questions import question_of
from spanledger.ledger.reports.sessions import SessionView, session_view
from spanledger.ledger.reports.usage import Measure, Timeline, timeline
from spanledger.ledger.store import CopyUnavailable
from spanledger.ledger.text import label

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
    files = sorted(file for file in PAGE.iterdir() if file.suffix in _TYPES)
    return sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


# These routes change with the page, and are no part of the public API.
@router.get("/api/_page/arrivals")
def arrivals(store: TheStore) -> dict[str, str | None]:
    with store.reading() as snapshot:
        return {"hint": None if snapshot.runs.newest(1) else arrivals_hint(snapshot)}


@router.get("/api/_page/timeline")
def spend_over_time(
    request: Request,
    store: TheStore,
    group_by: Annotated[list[str], Query()],
    where: Annotated[list[str] | None, Query()] = None,
    since: str | None = None,
    until: str | None = None,
    measure: Measure = "cost",
) -> Timeline:
    """From the engine that `/api/usage` would use."""
    period = period_of(since, until)
    analytics = request.app.state.analytics
    can_ask_copy = analytics and analytics.ready_to_answer() is not None
    with store.reading() as snapshot:
        question = question_of(snapshot, group_by=group_by, where=where, period=period)
        if can_ask_copy:
            with suppress(CopyUnavailable):
                return timeline(partial(analytics.groups, snapshot), question, measure)
        return timeline(snapshot.usage.groups, question, measure)


@router.get("/api/_page/session")
def session(
    store: TheStore, id: str, limit: Limit, round_limit: Limit, turns: Offset, calls: Offset, rounds: Offset
) -> SessionView:
    """`turns`, `calls` and `rounds` are offsets."""
    pages = {"turns": Paging(limit, turns), "calls": Paging(limit, calls), "rounds": Paging(round_limit, rounds)}
    with store.reading() as snapshot:
        return session_view(snapshot, label(id) or "", **pages)


@router.get("/docs")
@takes_any_query
def docs() -> HTMLResponse:
    return get_swagger_ui_html(openapi_url="openapi.json", title="spanledger")


@router.get("/{path:path}/")
@takes_any_query
def without_final_slash(request: Request, path: str) -> RedirectResponse:
    """Starlette's own redirect names the whole address, as this server sees it."""
    address = f"../{quote(path.rpartition('/')[2])}?{request.url.query}"
    return RedirectResponse(address.removesuffix("?"))
