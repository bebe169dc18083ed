"""The page's files."""

from pathlib import Path

from fastapi import APIRouter, HTTPException
from starlette.responses import FileResponse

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
def index() -> FileResponse:
    return FileResponse(PAGE / "index.html", headers=PAGE_HEADERS)


@router.get("/page/{name}")
def asset(name: str) -> FileResponse:
    for file in PAGE.iterdir():
        if file.name == name and file.suffix in _TYPES:
            return FileResponse(file, headers=PAGE_HEADERS, media_type=_TYPES[file.suffix])
    raise HTTPException(404)
