"""The gaps that belong to a run and to none of its tasks, for a question over all runs."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from sqlalchemy import ColumnElement, and_, false, func, select, text, true

from spanledger.ledger.store.db.bulk import select_in
from spanledger.ledger.store.db.schema import IS_SET_ASIDE, run_events, tasks
from spanledger.ledger.store.queries.base import Queries, Window, within
from spanledger.ledger.store.queries.questions import PERIODS, Question, near_in_time, task_matches

_RUN_ID = run_events.c.run_id
_END = run_events.alias()
_HAS_ENDED = (
    select(_END.c.kind)
    .where(_END.c.kind == "run_end", _END.c.run_id == _RUN_ID)
    .where(_END.c.execution_id.is_not_distinct_from(run_events.c.execution_id))
    .exists()
)
_HAS_TASKS = select(tasks.c.id).where(tasks.c.run_id == _RUN_ID).exists()


class RunGapQueries(Queries):
    def matching(self, question: Question) -> dict[str, Counter[str]]:
        """By run. A gap counts unless what is known of its run rules it out."""
        window = question.window
        in_window = and_(true(), *within(window, _RUN_ID, run_events.c.at_ns))
        has_spend = self._has_spend(question)
        asks_of_tasks = any(one.dimension not in ("run", *PERIODS) for one in question.filters)
        may_match = ~_HAS_TASKS if asks_of_tasks else true()
        ever_matches = self._has_spend(replace(question, window=Window())) if asks_of_tasks else false()
        gaps: dict[str, Counter[str]] = defaultdict(Counter)
        is_open = (run_events.c.kind == "run_start") & ~_HAS_ENDED
        for run_id in self._connection.scalars(select(_RUN_ID).where(is_open, (in_window & may_match) | has_spend)):
            gaps[run_id]["open_runs"] = 1
        dropped = select(_RUN_ID, run_events.c.dropped_spans).where(run_events.c.dropped_spans > 0, in_window)
        for run_id, count in self._connection.execute(dropped.where(may_match | ever_matches)):
            gaps[run_id]["dropped_spans"] += count
        # Nothing is known of when such a trace had spend.
        set_aside = select(_RUN_ID, run_events.c.trace).distinct().where(text(IS_SET_ASIDE))
        for run_id in self._connection.scalars(set_aside.where(*within(Window(run_id=window.run_id), _RUN_ID, None))):
            gaps[run_id]["unsettled_traces"] += 1
        of_runs = [one for one in question.filters if one.dimension == "run"]
        return {run_id: found for run_id, found in gaps.items() if all(one.admits(run_id) for one in of_runs)}

    def set_aside_count(self) -> int:
        query = select(func.count(run_events.c.trace.distinct())).where(text(IS_SET_ASIDE))
        return self._connection.scalar(query) or 0

    def set_aside_by_session(self, session_ids: Sequence[str]) -> Counter[str]:
        query = select(run_events.c.session_id, run_events.c.trace).distinct().where(text(IS_SET_ASIDE))
        return Counter(
            row.session_id for row in select_in(self._connection, query, run_events.c.session_id, session_ids)
        )

    def first_set_aside_ns(self, session_id: str) -> int | None:
        query = select(func.min(run_events.c.at_ns)).where(text(IS_SET_ASIDE), run_events.c.session_id == session_id)
        first_ns: int | None = self._connection.scalar(query)
        return first_ns

    def _has_spend(self, question: Question) -> ColumnElement[bool]:
        near = near_in_time(self._connection, question.window, tasks.c.id)
        query = select(tasks.c.id).where(tasks.c.run_id == _RUN_ID, *near, task_matches(question))
        return query.correlate(run_events).exists()
