"""The gaps that belong to a run and to none of its tasks."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sqlalchemy import ColumnElement, and_, false, func, select, text, true

from spanledger.ledger.store.db.expressions import summed
from spanledger.ledger.store.db.schema import IS_SET_ASIDE, run_events, tasks
from spanledger.ledger.store.queries.base import Queries, Window, within
from spanledger.ledger.store.queries.questions import PERIODS, Question, near_in_time, task_matches

_RUN_ID = run_events.c.run_id
_END = run_events.alias()
IS_OPEN_START = (run_events.c.kind == "run_start") & ~(
    select(_END.c.kind)
    .where(_END.c.kind == "run_end", _END.c.run_id == _RUN_ID)
    .where(_END.c.execution_id.is_not_distinct_from(run_events.c.execution_id))
    .exists()
)
_HAS_TASKS = select(tasks.c.id).where(tasks.c.run_id == _RUN_ID).exists()
_COUNTS = {
    "open_runs": select(func.count(_RUN_ID.distinct())).where(IS_OPEN_START),
    "dropped_spans": select(summed(run_events.c.dropped_spans)).where(run_events.c.dropped_spans > 0),
    "unsettled_traces": select(func.count(run_events.c.trace.distinct())).where(text(IS_SET_ASIDE)),
}


class RunGapQueries(Queries):
    def of_runs(self, run_ids: Sequence[str]) -> dict[str, Counter[str]]:
        return self._by_run(**dict.fromkeys(_COUNTS, _RUN_ID.in_(run_ids)))

    def matching(self, question: Question) -> dict[str, Counter[str]]:
        """By run. A gap counts unless what is known of its run rules it out."""
        window = question.window
        in_window = and_(true(), *within(window, _RUN_ID, run_events.c.at_ns))
        asks_of_tasks = any(one.dimension not in ("run", *PERIODS) for one in question.filters)
        may_match = ~_HAS_TASKS if asks_of_tasks else true()
        ever_matches = self._has_spend(replace(question, window=Window())) if asks_of_tasks else false()
        gaps = self._by_run(
            open_runs=(in_window & may_match) | self._has_spend(question),
            dropped_spans=in_window & (may_match | ever_matches),
            # Nothing is known of when such a trace had spend.
            unsettled_traces=true() if window.run_id is None else run_events.c.run_id == window.run_id,
        )
        of_runs = [one for one in question.filters if one.dimension == "run"]
        return {run_id: found for run_id, found in gaps.items() if all(one.admits(run_id) for one in of_runs)}

    def set_aside_count(self) -> int:
        return self._connection.scalar(_COUNTS["unsettled_traces"]) or 0

    def set_aside_by_session(self, session_ids: Sequence[str]) -> Counter[str]:
        return Counter(
            self._counts("unsettled_traces", run_events.c.session_id, run_events.c.session_id.in_(session_ids))
        )

    def first_set_aside_ns(self, session_id: str) -> int | None:
        query = select(func.min(run_events.c.at_ns)).where(text(IS_SET_ASIDE), run_events.c.session_id == session_id)
        first_ns: int | None = self._connection.scalar(query)
        return first_ns

    def _by_run(self, **conditions: ColumnElement[bool]) -> dict[str, Counter[str]]:
        """Each gap is counted among the events that meet its condition."""
        gaps: dict[str, Counter[str]] = defaultdict(Counter)
        for gap, condition in conditions.items():
            for run_id, count in self._counts(gap, _RUN_ID, condition).items():
                gaps[run_id][gap] = count
        return gaps

    def _counts(self, gap: str, owner: ColumnElement[Any], condition: ColumnElement[bool]) -> dict[str, int]:
        query = _COUNTS[gap].add_columns(owner).where(condition).group_by(owner)
        return {one: count for count, one in self._connection.execute(query)}

    def _has_spend(self, question: Question) -> ColumnElement[bool]:
        near = near_in_time(self._connection, question.window, tasks.c.id)
        query = select(tasks.c.id).where(tasks.c.run_id == _RUN_ID, *near, task_matches(question))
        return query.correlate(run_events).exists()
