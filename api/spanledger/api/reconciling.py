"""`POST /api/reconcile`. The files are read and then forgotten."""

from functools import partial
from typing import Annotated, Any

import anyio
from fastapi import APIRouter, HTTPException, Query, Request
from starlette.datastructures import UploadFile
from starlette.requests import ClientDisconnect
from starlette.types import Message

from spanledger.api.parameters import PROBLEMS, Problem, TheLedger, check_names
from spanledger.ledger import BadInput, models
from spanledger.ledger.errors import StoreBusy
from spanledger.ledger.reconciling.limits import MAX_BYTES, MAX_FILES, too_large

MAX_BODY_BYTES = MAX_BYTES + MAX_FILES * 1024  # with each part's headers
UPLOAD_DEADLINE_S = 120
AT_ONCE = 2  # each may take ten times its files' size in memory

router = APIRouter(prefix="/api", responses={**PROBLEMS, 413: {"model": Problem, "description": "Too large"}})

Several = Annotated[list[str] | None, Query()]

_FILE = {"type": "string", "format": "binary"}
_BODY: dict[str, Any] = {
    "multipart/form-data": {"schema": {"type": "object", "properties": {"files": {"type": "array", "items": _FILE}}}},
    "application/octet-stream": {"schema": _FILE},
}


@router.post("/reconcile", openapi_extra={"requestBody": {"required": True, "content": _BODY}})
async def reconcile(
    request: Request,
    ledger: TheLedger,
    where: Several = None,
    project: Several = None,
    workspace: Several = None,
    key: Several = None,
    since: str | None = None,
    until: str | None = None,
    tolerance: Annotated[str, Query(description="A percentage")] = "1%",
) -> models.Reconciliation:
    """Hold the ledger against a provider's exports: the files of a form, or one file as the body."""
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise HTTPException(413, str(too_large()))
    state = request.app.state
    if getattr(state, "reconciling", 0) >= AT_ONCE:
        raise StoreBusy("Other exports are being reconciled. Send this again in a moment.")
    state.reconciling = getattr(state, "reconciling", 0) + 1
    try:
        files = await _files(request)
        narrowing: dict[str, Any] = {"where": where, "project": project, "workspace": workspace, "key": key}
        work = partial(ledger.reconcile, files, since=since, until=until, tolerance=tolerance, **narrowing)
        return await anyio.to_thread.run_sync(work)
    finally:
        state.reconciling -= 1


async def _files(request: Request) -> list[tuple[str, bytes]]:
    size = 0

    async def receive() -> Message:
        nonlocal size
        message = await request.receive()
        if (size := size + len(message.get("body", b""))) > MAX_BODY_BYTES:
            raise HTTPException(413, str(too_large()))
        return message

    bounded = Request(request.scope, receive)
    try:
        with anyio.fail_after(UPLOAD_DEADLINE_S):
            if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
                return [("The body", await bounded.body())]
            async with bounded.form(max_files=MAX_FILES, max_fields=MAX_FILES) as form:
                advice = "The form must hold files, in the field `files`. Options go in the query string."
                check_names(form, ["files"], "form field", advice)
                parts = [part for part in form.getlist("files") if isinstance(part, UploadFile)]
                if not parts or len(parts) < len(form.getlist("files")):
                    raise BadInput(advice)
                return [(part.filename or "The file", await part.read()) for part in parts]
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, f"The files did not arrive in full within {UPLOAD_DEADLINE_S} seconds.") from None
