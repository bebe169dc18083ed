"""The particulars behind flags, for advice."""

from sqlalchemy import ColumnElement, and_, func, select, text

from spanledger.ledger.store.db.schema import IS_SET_ASIDE, days, findings, run_events, tasks
from spanledger.ledger.store.queries.base import Queries
from spanledger.ledger.store.queries.questions import Question, near_in_time, task_matches

_LOOKED_AT = 2_000
_SET_ASIDE = "unsettled_traces"


class FindingQueries(Queries):
    """Particulars come distinct and in order, and are those of one flag."""

    def of_run(self, run_id: str, flag: str, limit: int) -> list[str]:
        if flag == _SET_ASIDE:
            return self._set_aside(limit, run_events.c.run_id == run_id)
        return self._some(findings.c.run_id == run_id, flag, limit)

    def of_task(self, key: int, flag: str, limit: int) -> list[str]:
        if flag == _SET_ASIDE:
            return self._set_aside(limit, run_events.c.trace.in_(select(tasks.c.trace).where(tasks.c.id == key)))
        return self._some(findings.c.task == key, flag, limit)

    def of_session(self, session_id: str, flag: str, limit: int) -> list[str]:
        if flag == _SET_ASIDE:
            return self._set_aside(limit, run_events.c.session_id == session_id)
        return self._some(findings.c.task.in_(select(tasks.c.id).where(tasks.c.session_id == session_id)), flag, limit)

    def matching(self, question: Question, flag: str, limit: int) -> list[str]:
        if flag == _SET_ASIDE:
            return self._set_aside(limit)
        has_spend = select(tasks.c.id).where(tasks.c.id == findings.c.task, task_matches(question)).exists()
        near = near_in_time(self._connection, question.window, findings.c.task)
        return self._some(and_(has_spend, *near), flag, limit)

    def first_unpriced_day_ns(self) -> int | None:
        """In the whole ledger."""
        first: int | None = self._connection.scalar(
            select(func.min(days.c.started_ns)).where(days.c.flag == "unpriced_calls")
        )
        return first

    def _set_aside(self, limit: int, *conditions: ColumnElement[bool]) -> list[str]:
        query = select(run_events.c.execution_id, run_events.c.error_message).where(text(IS_SET_ASIDE), *conditions)
        found = self._connection.execute(query.limit(_LOOKED_AT))
        return sorted({f"{trace_id}: {cause}" for trace_id, cause in found})[:limit]

    def _some(self, condition: ColumnElement[bool], flag: str, limit: int) -> list[str]:
        """They are examples, so a flag on a million tasks must not make its advice slow."""
        query = select(findings.c.particulars).where(condition, findings.c.flag == flag).limit(_LOOKED_AT)
        return sorted(set(self._connection.scalars(query)))[:limit]
