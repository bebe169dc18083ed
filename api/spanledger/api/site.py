"""The page's files. Every address is relative, so that it holds under a proxy's path prefix."""

from hashlib import sha256
from pathlib import Path
from urllib.parse import quote

from fastapi import APIRouter, HTTPException, Request
from fastapi.openapi.docs import get_swagger_ui_html
from starlette.responses import FileResponse, HTMLResponse, RedirectResponse

from spanledger.ledger.figures import gaps_hiding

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
def index(request: Request) -> HTMLResponse:
    page = (PAGE / "index.html").read_text(encoding="utf-8").replace('"page/', f'"page/{_version()}/')
    page = page.replace("{gaps hiding tokens}", " ".join(sorted(gaps_hiding("tokens"))))
    if request.state.is_signed_in:
        page = page.replace('class="sign-out" hidden', 'class="sign-out"')
    return HTMLResponse(page, headers=PAGE_HEADERS)


@router.get("/page/{name}")
def asset(name: str) -> FileResponse:
    for file in PAGE.iterdir():
        if file.name == name and file.suffix in _TYPES:
            return FileResponse(file, headers=PAGE_HEADERS, media_type=_TYPES[file.suffix])
    raise HTTPException(404)


@router.get("/page/{version}/{name}")
def asset_to_keep(version: str, name: str) -> FileResponse:
    """Every link loads the page anew, so the browser keeps its files, under an address that changes with them."""
    response = asset(name)
    if version == _version():
        response.headers["Cache-Control"] = "private, max-age=31536000, immutable"
    return response


def _version() -> str:
    files = sorted(file for file in PAGE.iterdir() if file.suffix in _TYPES)
    return sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


@router.get("/docs")
def docs() -> HTMLResponse:
    return get_swagger_ui_html(openapi_url="openapi.json", title="spanledger")


@router.get("/{path:path}/")
def without_final_slash(request: Request, path: str) -> RedirectResponse:
    """Starlette's own redirect names the whole address, as this server sees it."""
    address = f"../{quote(path.rpartition('/')[2])}?{request.url.query}"
    return RedirectResponse(address.removesuffix("?"))
