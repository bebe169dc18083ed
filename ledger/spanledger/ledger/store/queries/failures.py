"""Failed tasks."""

from collections.abc import Iterator

from sqlalchemy import select

from spanledger.ledger.figures import FIGURES
from spanledger.ledger.store.db.schema import runs, tasks
from spanledger.ledger.store.queries.base import IN_ORDER, Queries
from spanledger.ledger.store.queries.records import Record, records
from spanledger.ledger.store.queries.tasks import raise_flags_of_tasks
from spanledger.ledger.sums import Sums

_TASKS_PER_PORTION = 2_000


class FailedTask(Record):
    id: int
    task_id: str
    run_id: str
    run_started_ns: int
    subject_path: str | None
    diagnostic_code: str | None
    error_type: str | None
    error_message: str | None
    sums: Sums


class FailureQueries(Queries):
    def tasks(self, run_id: str | None) -> Iterator[FailedTask]:
        """In the order in which they began."""
        columns = [tasks.c[name] for name in (*FailedTask.__struct_fields__, *FIGURES) if name in tasks.c]
        run_start = select(runs.c.started_ns).where(runs.c.run_id == tasks.c.run_id).scalar_subquery()
        query = select(*columns, run_start.label("run_started_ns")).where(tasks.c.status == "failed")
        if run_id is not None:
            query = query.where(tasks.c.run_id == run_id)
        for rows in self._connection.execute(query.order_by(*IN_ORDER)).partitions(_TASKS_PER_PORTION):
            found = records(FailedTask, rows)
            raise_flags_of_tasks(self._connection, {task.id: task.sums for task in found})
            yield from found
