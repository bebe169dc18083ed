"""The particulars behind flags, for advice."""

from sqlalchemy import ColumnElement, and_, func, select, text, true

from spanledger.ledger.store.db.schema import IS_SET_ASIDE, days, findings, run_events, tasks
from spanledger.ledger.store.queries.base import Queries
from spanledger.ledger.store.queries.questions import Question, near_in_time, task_matches

_LOOKED_AT = 2_000


class FindingQueries(Queries):
    """Particulars come distinct and in order, and are those of one flag."""

    def of_run(self, run_id: str, flag: str, limit: int) -> list[str]:
        return self._some(flag, limit, findings.c.run_id == run_id, run_events.c.run_id == run_id)

    def of_task(self, key: int, flag: str, limit: int) -> list[str]:
        of_trace = run_events.c.trace.in_(select(tasks.c.trace).where(tasks.c.id == key))
        return self._some(flag, limit, findings.c.task == key, of_trace)

    def of_session(self, session_id: str, flag: str, limit: int) -> list[str]:
        of_turns = findings.c.task.in_(select(tasks.c.id).where(tasks.c.session_id == session_id))
        return self._some(flag, limit, of_turns, run_events.c.session_id == session_id)

    def matching(self, question: Question, flag: str, limit: int) -> list[str]:
        has_spend = select(tasks.c.id).where(tasks.c.id == findings.c.task, task_matches(question)).exists()
        near = near_in_time(self._connection, question.window, findings.c.task)
        return self._some(flag, limit, and_(has_spend, *near), true())

    def first_unpriced_day_ns(self) -> int | None:
        """In the whole ledger."""
        query = select(func.min(days.c.started_ns)).where(days.c.flag == "unpriced_calls")
        first: int | None = self._connection.scalar(query)
        return first

    def _some(
        self, flag: str, limit: int, of_findings: ColumnElement[bool], of_events: ColumnElement[bool]
    ) -> list[str]:
        """They are examples, so a flag on a million tasks must not make its advice slow."""
        query = select(findings.c.particulars).where(of_findings, findings.c.flag == flag)
        if flag == "unsettled_traces":
            query = select(run_events.c.execution_id + ": " + run_events.c.error_message).where(
                text(IS_SET_ASIDE), of_events
            )
        return sorted(set(self._connection.scalars(query.limit(_LOOKED_AT))))[:limit]
