"""All tasks or calls, a page at a time, so that memory stays flat."""

from collections.abc import Iterator
from typing import Any

from sqlalchemy import ColumnElement, Connection, select

from spanledger.ledger.models import UsageRow
from spanledger.ledger.reports.calls import CALLS, call_of
from spanledger.ledger.reports.tasks import read_rows
from spanledger.ledger.reports.trace_links import TraceViewer
from spanledger.ledger.store.schema import calls, tasks

_TASKS_PER_PAGE = 200

Record = dict[str, Any]


def export_tasks(
    connection: Connection, where: list[ColumnElement[bool]], viewer: TraceViewer | None, *, steps: bool
) -> Iterator[Record]:
    for keys in _pages(connection, where):
        for row in read_rows(
            connection, select(tasks).where(tasks.c.id.in_(keys)).order_by(tasks.c.id), viewer, steps=steps
        ):
            yield UsageRow.model_validate(row).model_dump(mode="json")


def export_calls(connection: Connection, where: list[ColumnElement[bool]]) -> Iterator[Record]:
    for keys in _pages(connection, where):
        query = CALLS.where(tasks.c.id.in_(keys), calls.c.status != "clone").order_by(calls.c.task, calls.c.call_index)
        for row in connection.execute(query).mappings():
            yield {"run_id": row["run_id"], "session_id": row["session_id"], **call_of(row).model_dump(mode="json")}


def _pages(connection: Connection, where: list[ColumnElement[bool]]) -> Iterator[list[int]]:
    keys = connection.scalars(select(tasks.c.id).where(*where).order_by(tasks.c.id)).all()
    for start in range(0, len(keys), _TASKS_PER_PAGE):
        yield list(keys[start : start + _TASKS_PER_PAGE])
