"""What each subject of a run or a session spent."""

from typing import Any

from sqlalchemy import ColumnElement, func

from spanledger.ledger.store.db.schema import tasks
from spanledger.ledger.store.queries.base import IN_ORDER, Queries
from spanledger.ledger.store.queries.records import Record, flagged_records
from spanledger.ledger.store.sums.lines import flags_by, sums_by
from spanledger.ledger.sums import Sums

_SUBJECT = [func.max(column).label(column.name) for column in tasks.c["subject_id", "subject_path"]]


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
        query = sums_by(*(key.label(None) for key in keys)).add_columns(*_SUBJECT).where(condition).order_by(*keys)
        raised = self._connection.execute(flags_by(*keys).where(condition)).all()
        return flagged_records(SubjectSums, self._connection.execute(query).all(), raised)
