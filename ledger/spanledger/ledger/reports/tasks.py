"""Usage rows."""

from collections import defaultdict
from typing import Any, get_args

from sqlalchemy import Connection, Select, func, select

from spanledger.ledger.errors import BadInput, NotFound
from spanledger.ledger.models import TaskDetail, TaskStatus, UsagePage
from spanledger.ledger.reports.advice import advice_for
from spanledger.ledger.reports.calls import CALLS, read_calls, read_subagents
from spanledger.ledger.reports.figures import Fields, totals_of
from spanledger.ledger.reports.parameters import from_ns
from spanledger.ledger.reports.steps import steps_of
from spanledger.ledger.reports.trace_links import TraceViewer
from spanledger.ledger.store.bulk import select_in
from spanledger.ledger.store.schema import calls, subagents, tags, tasks
from spanledger.ledger.text import storable

IN_ORDER = (tasks.c.started_ns, tasks.c.task_id)
_SORTS = {
    "total_tokens": tasks.c.total_tokens,
    "estimated_cost_usd": tasks.c.cost_nanos,
    "duration_ms": tasks.c.duration_ms,
}


def read_rows(connection: Connection, query: Select[Any], viewer: TraceViewer | None, *, steps: bool) -> list[Fields]:
    """The fields of a usage row, beside the stored columns."""
    columns = tasks.c.keys()
    rows = [dict(zip(columns, row, strict=True)) for row in connection.execute(query).all()]
    keys = [row["id"] for row in rows]
    found_steps = steps_of(connection, keys) if steps else None
    found_tags: dict[int, dict[str, str]] = defaultdict(dict)
    for key, name, value in select_in(connection, select(tags), tags.c.task, keys):
        found_tags[key][name] = value
    for row in rows:
        row.update(
            totals_of(row, open_tasks=int(row["status"] == "open")),
            trace_url=viewer and viewer.url(row["trace_id"], row["started_ns"], row["ended_ns"]),
            created_at=from_ns(row["started_ns"]),
            tags=found_tags[row["id"]],
            steps=None if found_steps is None else found_steps[row["id"]],
        )
    return rows


def usage_page(
    connection: Connection,
    run_id: str,
    viewer: TraceViewer | None,
    *,
    limit: int,
    offset: int,
    subject_path_prefix: str | None,
    status: str | None,
    sort: str | None,
    steps: bool,
) -> UsagePage:
    # Sorting ids alone is much quicker than sorting whole rows.
    chosen = select(tasks.c.id).where(tasks.c.run_id == run_id)
    if subject_path_prefix:
        # Not LIKE, which has wildcards, and ignores case in SQLite.
        prefix = storable(subject_path_prefix)
        chosen = chosen.where(func.substr(tasks.c.subject_path, 1, len(prefix)) == prefix)
    if status is not None:
        if status not in get_args(TaskStatus):
            raise BadInput(f"status must be one of {', '.join(get_args(TaskStatus))}, not {status!r}.")
        chosen = chosen.where(tasks.c.status == status)
    if sort is not None and sort not in _SORTS:
        raise BadInput(f"sort must be one of {', '.join(_SORTS)}, not {sort!r}.")
    order = (_SORTS[sort].desc().nulls_last(), *IN_ORDER) if sort else IN_ORDER
    query = select(tasks).where(tasks.c.id.in_(chosen.order_by(*order).limit(limit).offset(offset))).order_by(*order)
    items = read_rows(connection, query, viewer, steps=steps)
    return UsagePage.model_validate({"items": items, "limit": limit, "offset": offset})


def task_detail(connection: Connection, task_id: str, viewer: TraceViewer | None) -> TaskDetail:
    for row in read_rows(connection, select(tasks).where(tasks.c.task_id == task_id), viewer, steps=True):
        found = read_calls(connection, CALLS.where(tasks.c.id == row["id"]).order_by(calls.c.call_index))
        delegations = select(subagents).where(subagents.c.trace == row["trace"], subagents.c.task_id == task_id)
        advice = advice_for(row, (call.model_name for call in found if "unpriced_calls" in call.lacks))
        return TaskDetail.model_validate(
            {**row, "calls": found, "subagents": read_subagents(connection, delegations), "advice": advice}
        )
    raise NotFound(f"There is no task {task_id!r}.")
