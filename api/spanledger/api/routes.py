"""The public API. Each route declares its parameters and hands them to one method of `Ledger`."""

from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any, Literal

import anyio
import msgspec
from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from pydantic import BaseModel, create_model
from starlette.datastructures import UploadFile
from starlette.requests import ClientDisconnect
from starlette.types import Message

from spanledger.api.downloads import FileFormat, download
from spanledger.api.parameters import PageLimit, PageOffset, TheLedger, check_names
from spanledger.ledger import BadInput, models
from spanledger.ledger.budgets import FEED_PATH
from spanledger.ledger.errors import StoreBusy
from spanledger.ledger.reconciling.limits import MAX_BYTES, MAX_FILES, too_large
from spanledger.ledger.reports.listing import MAX_GROUPS
from spanledger.ledger.reports.parameters import MAX_LIMIT
from spanledger.ledger.store import DIMENSIONS

MAX_BODY_BYTES = MAX_BYTES + MAX_FILES * 1024  # with each part's headers
UPLOAD_DEADLINE_S = 120
RECONCILED_AT_ONCE = 2  # each may take ten times its files' size in memory

When = Annotated[
    str | None, Query(description="An ISO month, date or time (UTC unless it names a zone), or an age such as 7d")
]
Filters = Annotated[list[str] | None, Query(description="NAME=VALUE or NAME!=VALUE. An empty value means none.")]
BodyFormat = Annotated[FileFormat, Query(alias="format")]
AllRows = Annotated[bool, Query(alias="all", description="Every row, as a file. CSV has them all by default.")]
Sort = Annotated[models.SortKey | None, Query(description="Largest first. By default rows come as they began.")]
Complete = Annotated[bool | None, Query(description="False keeps the rows that have a gap.")]
Owners = Annotated[list[str] | None, Query(description="An id or a name. Only that part of the exports is compared.")]
Reason = Annotated[str | None, Query(description="A `reason_id`: only the tasks that failed for this reason.")]

_OR_CSV: dict[int | str, dict[str, Any]] = {200: {"content": {"text/csv": {}}}}
_FILE = {"type": "string", "format": "binary"}
_EXPORTS_BODY: dict[str, Any] = {
    "multipart/form-data": {"schema": {"type": "object", "properties": {"files": {"type": "array", "items": _FILE}}}},
    "application/octet-stream": {"schema": _FILE},
}


class Problem(BaseModel):
    detail: str


router = APIRouter(
    responses={
        404: {"model": Problem, "description": "Unknown id"},
        422: {"model": Problem, "description": "Bad parameter"},
        503: {"model": Problem, "description": "The database is unavailable"},
    }
)


async def _row_query(
    limit: PageLimit = 100,
    offset: PageOffset = 0,
    subject_path_prefix: str | None = None,
    status: models.TaskStatus | None = None,
    sort: Sort = None,
    steps: bool = True,
    complete: Complete = None,
) -> dict[str, Any]:
    filters = {"subject_path_prefix": subject_path_prefix, "status": status, "complete": complete}
    return {"limit": limit, "offset": offset, "sort": sort, "steps": steps, **filters}


RowQuery = Annotated[dict[str, Any], Depends(_row_query)]


# Runs, tasks and sessions.


@router.get("/api/runs")
def list_runs(
    ledger: TheLedger,
    limit: PageLimit = 100,
    offset: PageOffset = 0,
    search: Annotated[str | None, Query(description="A part of the id, in upper or lower case.")] = None,
    status: Annotated[models.RunStatus | None, Query(description="Only the runs with this `outcome`.")] = None,
    kind: Annotated[models.RunKind | None, Query(description="`chat` is the work that names no run.")] = None,
) -> models.RunPage:
    """The runs, newest first."""
    return ledger.runs(limit=limit, offset=offset, search=search, status=status, kind=kind)


@router.get("/api/runs/{run_id:text}/usage/summary")
def run_summary(ledger: TheLedger, run_id: str) -> models.RunSummary:
    """A run's totals, its cost by model, and advice on its gaps."""
    return ledger.run_summary(run_id)


@router.get("/api/runs/{run_id:text}/usage")
def run_usage(ledger: TheLedger, run_id: str, query: RowQuery) -> models.UsagePage:
    """One usage row for each task of a run."""
    return ledger.run_usage(run_id, **query)


@router.get("/api/runs/{run_id:text}/failures")
def run_failures(
    ledger: TheLedger, run_id: str, reason: Reason = None, limit: PageLimit = 100, offset: PageOffset = 0
) -> models.FailureReport:
    """Why a run's tasks failed. `limit` and `offset` apply to `tasks`."""
    return ledger.failures(run_id, reason=reason, limit=limit, offset=offset)


@router.get("/api/runs/{run_id:text}/tools")
def run_tools(ledger: TheLedger, run_id: str) -> models.ToolReport:
    """Each tool's calls in a run, and an estimate of what its results cost."""
    return ledger.tools(run_id)


@router.get("/api/tasks/{task_id:text}")
def task(ledger: TheLedger, task_id: str) -> models.TaskDetail:
    """One usage row with its steps, its sub-agents, and the spans and rates behind each call."""
    return ledger.task(task_id)


@router.get("/api/sessions")
def list_sessions(ledger: TheLedger, limit: PageLimit = 100, offset: PageOffset = 0) -> models.SessionPage:
    """The sessions, the most recently active first."""
    return ledger.sessions(limit=limit, offset=offset)


@router.get("/api/sessions/{session_id:text}/usage")
def session_usage(
    ledger: TheLedger, session_id: str, limit: PageLimit = 100, offset: PageOffset = 0
) -> models.SessionUsage:
    """A session's totals, with one page of its turns and one of its calls. The WebSocket `…/rounds` is live."""
    return ledger.session_usage(session_id, limit=limit, offset=offset)


@router.get("/api/failures")
def failures(
    ledger: TheLedger, reason: Reason = None, limit: PageLimit = 100, offset: PageOffset = 0
) -> models.FailureReport:
    """Why tasks failed, in all runs. `limit` and `offset` apply to `tasks`."""
    return ledger.failures(reason=reason, limit=limit, offset=offset)


@router.get("/api/compare")
def compare(
    ledger: TheLedger,
    a: Annotated[str, Query(description="The baseline: the id of a run or a session.")],
    b: Annotated[str, Query(description="The run or session to compare with it.")],
    kind: Literal["runs", "sessions"] | None = None,
    max_increase: Annotated[str | None, Query(description="The gate's limit on the rise in cost, in percent.")] = None,
    max_cost: Annotated[str | None, Query(description="The gate's limit on the cost of `b`, in dollars.")] = None,
    max_missing: Annotated[
        str | None, Query(description="The share of the cost, in percent, that may be missing. The gate counts it in.")
    ] = None,
    allow_incomplete: bool = False,
    top: Annotated[int, Query(description="The length of each list of subjects.")] = 20,
) -> models.Comparison:
    """Two runs or two sessions side by side."""
    return ledger.compare(
        a,
        b,
        kind=kind,
        max_increase=max_increase,
        max_cost=max_cost,
        max_missing=max_missing,
        allow_incomplete=allow_incomplete,
        top=top,
    )


# Questions about spend over all runs.


@router.get("/api/usage", response_model=models.UsageReport, responses=_OR_CSV)
def usage(
    ledger: TheLedger,
    group_by: Annotated[list[str], Query(description=f"{', '.join(DIMENSIONS)} or tag:NAME")] = ["day"],  # noqa: B006
    where: Filters = None,
    since: When = None,
    until: When = None,
    run_id: str | None = None,
    top: Annotated[int | None, Query(ge=1, le=MAX_GROUPS, description="Only the most expensive groups")] = None,
    body_format: BodyFormat = "json",
    all_rows: AllRows = False,
) -> models.UsageReport | Response:
    """Spend by group, over all runs. `since` is included, and `until` is not."""
    is_file = all_rows or body_format == "csv"
    found = ledger.usage(group_by, where=where, since=since, until=until, run_id=run_id, top=top, all_groups=is_file)
    return download("usage", body_format, found, found.items) if is_file else found


@router.get("/api/tasks", response_model=models.TaskPage, responses=_OR_CSV)
def find_tasks(
    ledger: TheLedger,
    where: Filters = None,
    since: When = None,
    until: When = None,
    run_id: str | None = None,
    limit: Annotated[int | None, Query(ge=1, le=MAX_LIMIT, description="100 by default, and all in a file.")] = None,
    offset: PageOffset = 0,
    sort: Sort = None,
    steps: bool = False,
    complete: Complete = None,
    finding: Annotated[str | None, Query(description="A `finding_id`: only the tasks that show it.")] = None,
    matching: Annotated[bool, Query(description="Count only each task's calls that match, and add a total.")] = False,
    body_format: BodyFormat = "json",
    all_rows: AllRows = False,
) -> models.TaskPage | Response:
    """The tasks behind any figure. Each row has the whole task's totals, unless `matching` is set."""
    asked: dict[str, Any] = {"where": where, "since": since, "until": until, "run_id": run_id, "finding": finding}
    asked |= {"offset": offset, "sort": sort, "steps": steps, "complete": complete, "matching": matching}
    if not all_rows and body_format == "json":
        return ledger.tasks(**asked, limit=limit or 100)
    with ledger.all_tasks(**asked) as (page, items):
        return download("tasks", body_format, page, islice(items, limit))


@router.get("/api/savings")
def savings(
    ledger: TheLedger,
    run_id: str | None = None,
    where: Filters = None,
    since: When = None,
    until: When = None,
    as_model: Annotated[list[str] | None, Query(description="Also price the same calls at this model.")] = None,
    as_tier: Annotated[list[str] | None, Query(description="The same for batch, flex, priority or standard.")] = None,
    max_waste: Annotated[str | None, Query(description="The gate's limit on what could be saved, in percent.")] = None,
) -> models.SavingsReport:
    """What to change, and what that would have saved."""
    return ledger.savings(
        run_id, where=where, since=since, until=until, as_model=as_model, as_tier=as_tier, max_waste=max_waste
    )


@router.get("/api/budgets")
def budgets(
    ledger: TheLedger,
    where: Annotated[list[str] | None, Query(description="NAME=VALUE: only the balances that apply to it.")] = None,
    limit: Annotated[int | None, Query(ge=1, description="By default all are listed.")] = None,
    offset: PageOffset = 0,
) -> models.BudgetReport:
    """The stored budgets and their balances, the fullest first."""
    return ledger.budgets(where, limit=limit, offset=offset)


@router.get(FEED_PATH, include_in_schema=False)
def balance_feed(ledger: TheLedger, cursor: str | None = None, prices: str | None = None) -> Response:
    """What `instrument(database=None)` follows."""
    return Response(msgspec.json.encode(ledger.balance_feed(cursor, prices)), media_type="application/json")


@router.get("/api/dimensions")
def dimensions(ledger: TheLedger) -> models.Dimensions:
    """What there is to group and filter by."""
    return ledger.dimensions()


# Reconciling.


@router.post(
    "/api/reconcile",
    openapi_extra={"requestBody": {"required": True, "content": _EXPORTS_BODY}},
    responses={413: {"model": Problem, "description": "Too large"}},
)
async def reconcile(
    request: Request,
    ledger: TheLedger,
    where: Filters = None,
    project: Owners = None,
    workspace: Owners = None,
    key: Owners = None,
    since: When = None,
    until: When = None,
    tolerance: Annotated[str, Query(description="How far a row may be off, as a percentage.")] = "1%",
) -> models.Reconciliation:
    """Compares the ledger with a provider's exports: a form's files, or one file as the body. They are not stored."""
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise HTTPException(413, str(too_large()))
    state = request.app.state
    if state.reconciling >= RECONCILED_AT_ONCE:
        raise StoreBusy("Other exports are being reconciled. Send this again in a moment.")
    state.reconciling += 1
    try:
        files = await _uploads(request)
        narrowing: dict[str, Any] = {"where": where, "project": project, "workspace": workspace, "key": key}
        work = partial(ledger.reconcile, files, since=since, until=until, tolerance=tolerance, **narrowing)
        return await anyio.to_thread.run_sync(work)
    finally:
        state.reconciling -= 1


async def _uploads(request: Request) -> list[tuple[str, bytes]]:
    """The name and the bytes of each file, within the limits on size and time."""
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


# The two routes of a run, under the names that file-summary services use.

_RENAMED = {"run_id": "file_summary_run_id", "task_count": "file_count", "avg_tokens_per_task": "avg_tokens_per_file"}
_TOKEN_SUMS = (
    *("total_input_tokens", "total_output_tokens", "total_tokens"),
    *("cached_input_tokens", "cache_write_tokens", "reasoning_tokens", "wasted_tokens"),
)


def _file_summary_model(name: str, source: type[BaseModel], **overrides: Any) -> Any:
    fields: dict[str, Any] = {
        _RENAMED.get(field, field): (int, ...) if field in _TOKEN_SUMS else (info.annotation, info)
        for field, info in source.model_fields.items()
    }
    return create_model(name, **fields | overrides)


if TYPE_CHECKING:
    FileUsageRow = BaseModel
    FileRunSummary = BaseModel
else:
    FileUsageRow = _file_summary_model("FileUsageRow", models.UsageRow)
    FileModelTotals = _file_summary_model("FileModelTotals", models.ModelTotals)
    FileRunSummary = _file_summary_model("FileRunSummary", models.RunSummary, models=(list[FileModelTotals], ...))


class FileUsagePage(BaseModel):
    items: list[FileUsageRow]
    limit: int
    offset: int


def _file_summary_fields(source: BaseModel) -> dict[str, Any]:
    """Renames the fields, and gives 0 for an unknown token sum. `complete` and `gaps` still say that it is unknown."""
    return {_RENAMED.get(name, name): (value or 0) if name in _TOKEN_SUMS else value for name, value in source}


@router.get("/repo-knowledge/file-summary-runs/{file_summary_run_id:text}/usage/summary")
def file_run_summary(ledger: TheLedger, file_summary_run_id: str) -> FileRunSummary:
    """A run's summary, in which tasks are called files and an unknown token sum is 0."""
    summary = ledger.run_summary(file_summary_run_id)
    return FileRunSummary.model_validate(
        {**_file_summary_fields(summary), "models": list(map(_file_summary_fields, summary.models))}
    )


@router.get("/repo-knowledge/file-summary-runs/{file_summary_run_id:text}/usage")
def file_run_usage(ledger: TheLedger, file_summary_run_id: str, query: RowQuery) -> FileUsagePage:
    """A run's usage rows, in which an unknown token sum is 0."""
    page = ledger.run_usage(file_summary_run_id, **query)
    return FileUsagePage.model_validate({**dict(page), "items": list(map(_file_summary_fields, page.items))})
