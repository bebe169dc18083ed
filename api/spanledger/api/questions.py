"""Questions about spend over all runs."""

from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Response

from spanledger.api.parameters import PROBLEMS, Limit, Offset, TheLedger
from spanledger.ledger import models
from spanledger.ledger.reports.spreadsheets import answer_rows, as_csv
from spanledger.ledger.reports.usage import MAX_TOP, all_groups
from spanledger.ledger.store import DIMENSIONS

When = Annotated[
    str | None, Query(description="An ISO date or time (UTC unless it names a zone), or an age such as 7d")
]
Where = Annotated[list[str] | None, Query(description="NAME=VALUE or NAME!=VALUE. An empty value means none.")]
Format = Annotated[Literal["json", "csv"], Query(alias="format")]

_OR_CSV: dict[int | str, dict[str, Any]] = {200: {"content": {"text/csv": {}}}}


router = APIRouter(prefix="/api", responses=PROBLEMS)


@router.get("/usage", response_model=models.UsageReport, responses=_OR_CSV)
def usage(
    ledger: TheLedger,
    group_by: Annotated[list[str], Query(description=f"{', '.join(DIMENSIONS)} or tag:NAME")] = ["day"],  # noqa: B006
    where: Where = None,
    since: When = None,
    until: When = None,
    run_id: str | None = None,
    top: Annotated[int | None, Query(ge=1, le=MAX_TOP, description="Only the most expensive groups")] = None,
    body_format: Format = "json",
) -> models.UsageReport | Response:
    """`until` is not included."""
    ask = partial(ledger.usage, group_by, where=where, since=since, until=until, run_id=run_id)
    if body_format == "json":
        return ask(top=top)
    return _download(ask(top=top) if top else all_groups(ask), "usage.csv")


@router.get("/tasks", response_model=models.TaskPage, responses=_OR_CSV)
def find_tasks(
    ledger: TheLedger,
    where: Where = None,
    since: When = None,
    until: When = None,
    run_id: str | None = None,
    limit: Limit = 100,
    offset: Offset = 0,
    sort: Annotated[models.SortKey | None, Query(description="Largest first. By default as they began.")] = None,
    steps: bool = False,
    complete: Annotated[bool | None, Query(description="False keeps the rows that have a gap.")] = None,
    body_format: Format = "json",
) -> models.TaskPage | Response:
    """The tasks behind any figure. Each row has the whole task's totals."""
    found = ledger.tasks(
        where=where,
        since=since,
        until=until,
        run_id=run_id,
        limit=limit,
        offset=offset,
        sort=sort,
        steps=steps,
        complete=complete,
    )
    return _download(found, "tasks.csv") if body_format == "csv" else found


@router.get("/dimensions")
def dimensions(ledger: TheLedger) -> models.Dimensions:
    """What there is to group and filter by."""
    return ledger.dimensions()


def _download(answer: models.UsageReport | models.TaskPage, name: str) -> Response:
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return Response(as_csv(answer_rows(answer)).encode("utf-8-sig"), media_type="text/csv", headers=headers)
