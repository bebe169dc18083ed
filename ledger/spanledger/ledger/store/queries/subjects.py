"""What each subject of a run or a session spent."""

from typing import Any

from sqlalchemy import ColumnElement, func, select

from spanledger.ledger.figures import FIGURES
from spanledger.ledger.store.db.expressions import summed
from spanledger.ledger.store.db.schema import tasks
from spanledger.ledger.store.queries.base import IN_ORDER, Queries
from spanledger.ledger.store.queries.records import Record, raise_flags, records
from spanledger.ledger.store.sums.lines import flags_by
from spanledger.ledger.sums import Sums

_SUMS = (
    func.max(tasks.c.subject_id).label("subject_id"),
    func.max(tasks.c.subject_path).label("subject_path"),
    func.count().label("task_count"),
    *(summed(tasks.c[name]) for name in FIGURES),
)


class SubjectSums(Record):
    subject_id: str | None
    subject_path: str | None
    task_count: int
    sums: Sums


class SubjectQueries(Queries):
    def of_run(self, run_id: str) -> list[SubjectSums]:
        """The tasks without a subject come as one."""
        return self._read(tasks.c.run_id == run_id, tasks.c.subject_id)

    def of_turns(self, session_id: str) -> list[SubjectSums]:
        """One for each turn, in order."""
        return self._read(tasks.c.session_id == session_id, *IN_ORDER)

    def _read(self, condition: ColumnElement[bool], *keys: ColumnElement[Any]) -> list[SubjectSums]:
        query = select(*(key.label(None) for key in keys), *_SUMS).where(condition).group_by(*keys).order_by(*keys)
        found = records(SubjectSums, rows := self._connection.execute(query).all())
        by_keys = {row[: len(keys)]: one.sums for row, one in zip(rows, found, strict=True)}
        raise_flags(by_keys, self._connection.execute(flags_by(*keys).where(condition)))
        return found
