"""Reading runs: their status, their sums by status and by model, and the gaps that belong to a whole run."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

from sqlalchemy import ColumnElement, FromClause, and_, bindparam, case, false, func, select, text, true

from spanledger.ledger.figures import FIGURES
from spanledger.ledger.store.db import schema
from spanledger.ledger.store.db.schema import flag_blocks, run_blocks, run_events, runs, tasks, traces
from spanledger.ledger.store.db.statements import select_in, summed
from spanledger.ledger.store.queries.questions import PERIODS, Question, TimeRange, near_in_time, task_matches, within
from spanledger.ledger.store.queries.records import (
    IN_ORDER,
    GroupSums,
    Queries,
    Record,
    StatusSums,
    flagged_records,
    groups_from,
    records,
)
from spanledger.ledger.store.sums import regrouped

_RUN_ID = run_events.c.run_id
_END = run_events.alias()
_IS_START, _IS_END = run_events.c.kind == "run_start", run_events.c.kind == "run_end"
_IS_OPEN_START = _IS_START & ~(
    select(_END.c.kind)
    .where(_END.c.kind == "run_end", _END.c.run_id == _RUN_ID)
    .where(_END.c.execution_id.is_not_distinct_from(run_events.c.execution_id))
    .exists()
)
_HAS_TASKS = select(tasks.c.id).where(tasks.c.run_id == _RUN_ID).exists()
_GAP_COUNTS = {
    "open_runs": select(func.count(_RUN_ID.distinct())).where(_IS_OPEN_START),
    "dropped_spans": select(summed(run_events.c.dropped_spans)).where(run_events.c.dropped_spans > 0),
    "unsettled_traces": select(func.count(run_events.c.trace.distinct())).where(text(schema.IS_SET_ASIDE)),
}

_BAD_ENDS = {"failed": "failed", "cancelled": "cancelled"}
_ENDINGS = {"completed": "completed", **_BAD_ENDS, "interrupted": "interrupted"}


# A run's status is computed in SQL, for a row of `runs`, so that the database can search and page by what reports show.
# Several processes may each open the same run, at once or as a second attempt.
def _first(table: FromClause, column: Any, *conditions: ColumnElement[bool], order: Sequence[Any] = ()) -> Any:
    """A subquery for the first of the run's rows that match. With EXISTS, PostgreSQL may read the whole table."""
    query = select(column).where(table.c.run_id == runs.c.run_id, *conditions).correlate_except(table)
    return query.order_by(*order).limit(1).scalar_subquery()


def _has(table: FromClause, condition: ColumnElement[bool]) -> Any:
    return _first(table, table.c.run_id, condition).is_not(None)


def _rank(status: ColumnElement[str], names: Collection[str]) -> ColumnElement[int]:
    return case({name: rank for rank, name in enumerate(names)}, value=status, else_=len(names))


def _status_from_tasks(verdicts: dict[str, str], without_tasks: str) -> ColumnElement[str]:
    """The verdict for the first of these statuses that any task has. Tasks that were all skipped count as completed."""
    verdict = case(verdicts, value=run_blocks.c.status, else_="completed")
    return func.coalesce(_first(run_blocks, verdict, order=[_rank(run_blocks.c.status, verdicts)]), without_tasks)


def _of_worst_end(column: ColumnElement[Any]) -> Any:
    """A subquery for a column of the run's end event with the worst status. Ends since its latest start come first."""
    start = run_events.alias()
    is_later = (start.c.run_id == run_events.c.run_id) & (start.c.at_ns > run_events.c.at_ns)
    is_superseded = select(start.c.kind).where(start.c.kind == "run_start", is_later).correlate(run_events).exists()
    order = (is_superseded, _rank(run_events.c.status, _BAD_ENDS), run_events.c.at_ns)
    return _first(run_events, column, _IS_END, order=order)


def _status(if_ended_well: Any) -> ColumnElement[str]:
    as_ended = _of_worst_end(case(_BAD_ENDS, value=run_events.c.status, else_=if_ended_well))
    unmarked = _status_from_tasks({"open": "incomplete", **_ENDINGS}, without_tasks="incomplete")
    return case((_has(run_events, _IS_OPEN_START), "open"), else_=func.coalesce(as_ended, unmarked))


def _kind() -> ColumnElement[str]:
    """A run is a chat if its first task named no run, and so was filed under its session or its trace."""
    is_unnamed = (tasks.c.session_id == tasks.c.run_id) | (tasks.c.trace_id == tasks.c.run_id)
    first_is_unnamed = _first(tasks, case((is_unnamed, 1)), order=IN_ORDER) == 1
    return case((_has(run_events, _IS_START), "batch"), (first_is_unnamed, "chat"), else_="batch")


_OUTCOME, _RUN_KIND = _status(_status_from_tasks(_ENDINGS, without_tasks="completed")), _kind()
_HAS_FAILURES = _has(run_blocks, run_blocks.c.status == "failed") | _has(run_events, run_events.c.status == "failed")
_NEWEST_FIRST = select(runs.c.run_id).order_by(runs.c.started_ns.desc(), runs.c.run_id.desc())
_RUNS = select(
    runs,
    _status("completed").label("status"),
    _OUTCOME.label("outcome"),
    _of_worst_end(run_events.c.error_message).label("error_message"),
    _first(run_events, func.max(run_events.c.at_ns), _IS_END).label("last_end_ns"),
).where(runs.c.run_id.in_(bindparam("run_ids", expanding=True)))
_BY_STATUS = select(
    run_blocks.c.run_id.label("owner"),
    run_blocks.c.status,
    func.min(run_blocks.c.started_ns).label("started_ns"),
    func.max(run_blocks.c.ended_ns).label("ended_ns"),
    *(summed(run_blocks.c[name]) for name in ("task_count", "timed_count", "duration_ms", *FIGURES)),
).group_by(run_blocks.c.run_id, run_blocks.c.status)
_FLAG_KEYS = flag_blocks.c["run_id", "status", "flag"]
_FLAGS = select(*_FLAG_KEYS, summed(flag_blocks.c.count)).group_by(*_FLAG_KEYS)
_BY_MODEL = regrouped(schema.model_blocks, schema.model_blocks.c.provider, schema.model_blocks.c.model)


class RunRecord(Record):
    run_id: str
    status: str
    outcome: str
    error_message: str | None
    started_ns: int
    last_end_ns: int | None
    """None if no end was recorded."""


class RunEvent(Record):
    run_id: str
    at_ns: int
    execution_id: str


class RunQueries(Queries):
    def exists(self, run_id: str) -> bool:
        return self._connection.scalar(select(runs.c.run_id).where(runs.c.run_id == run_id)) is not None

    def newest(
        self, limit: int, offset: int = 0, *, search: str = "", outcome: str | None = None, kind: str | None = None
    ) -> list[str]:
        conditions = [runs.c.run_id.icontains(search, autoescape=True)] if search else []
        conditions += [column == one for column, one in ((_RUN_KIND, kind), (_OUTCOME, outcome)) if one]
        return list(self._connection.scalars(_NEWEST_FIRST.where(*conditions).limit(limit).offset(offset)))

    def latest(self, present_ns: int) -> str | None:
        """The newest run. One dated in the future comes last, or a wrong clock would make it the latest for good."""
        so_far = _NEWEST_FIRST.where(runs.c.started_ns < present_ns)
        found: str | None = self._connection.scalar(so_far.limit(1))
        return found or self._connection.scalar(_NEWEST_FIRST.limit(1))

    def newest_with_failures(self, run_id: str | None, limit: int) -> list[str]:
        query = _NEWEST_FIRST.where(_HAS_FAILURES, *([] if run_id is None else [runs.c.run_id == run_id]))
        return list(self._connection.scalars(query.limit(limit)))

    def with_ids(self, run_ids: Sequence[str]) -> list[RunRecord]:
        """Returns the runs that exist, in the order of the ids."""
        found = {
            run.run_id: run for run in records(RunRecord, self._connection.execute(_RUNS, {"run_ids": run_ids}).all())
        }
        return [found[run_id] for run_id in run_ids if run_id in found]

    def by_status(self, run_ids: Sequence[str]) -> list[StatusSums]:
        rows = select_in(self._connection, _BY_STATUS, run_blocks.c.run_id, run_ids)
        return flagged_records(StatusSums, rows, select_in(self._connection, _FLAGS, flag_blocks.c.run_id, run_ids))

    def by_model(self, run_id: str) -> list[GroupSums]:
        """Returns the run's sums, keyed by provider and model."""
        return groups_from(self._connection.execute(_BY_MODEL.where(schema.model_blocks.c.run_id == run_id)))

    def of_traces(self, trace_ids: Iterable[bytes]) -> dict[str, int]:
        """Maps each run that has tasks in these traces to the start of the first such task."""
        query = select(tasks.c.run_id, func.min(tasks.c.started_ns)).join(traces, traces.c.id == tasks.c.trace)
        rows = select_in(self._connection, query.group_by(tasks.c.run_id), traces.c.trace_id, trace_ids)
        return dict(sorted(map(tuple, rows), reverse=True))

    def dropped_span_events(self) -> list[RunEvent]:
        """Returns the events for dropped spans whose marker says what they were dropped from."""
        query = select(run_events).where(run_events.c.dropped_spans > 0, run_events.c.execution_id.is_not(None))
        return records(RunEvent, self._connection.execute(query).all())


class RunGapQueries(Queries):
    """The gaps that belong to a run and to none of its tasks."""

    def of_runs(self, run_ids: Sequence[str]) -> dict[str, Counter[str]]:
        return self._by_run(**dict.fromkeys(_GAP_COUNTS, _RUN_ID.in_(run_ids)))

    def matching(self, question: Question) -> dict[str, Counter[str]]:
        """Returns the gaps by run. A gap counts unless what is known of its run rules it out."""
        window = question.window
        in_window = and_(true(), *within(window, _RUN_ID, run_events.c.at_ns))
        asks_of_tasks = any(one.dimension not in ("run", *PERIODS) for one in question.filters)
        may_match = ~_HAS_TASKS if asks_of_tasks else true()
        ever_matches = self._has_spend(replace(question, window=TimeRange())) if asks_of_tasks else false()
        gaps = self._by_run(
            open_runs=(in_window & may_match) | self._has_spend(question),
            dropped_spans=in_window & (may_match | ever_matches),
            # Nothing is known of when such a trace had spend.
            unsettled_traces=true() if window.run_id is None else run_events.c.run_id == window.run_id,
        )
        of_runs = [one for one in question.filters if one.dimension == "run"]
        return {run_id: found for run_id, found in gaps.items() if all(one.admits(run_id) for one in of_runs)}

    def set_aside_count(self) -> int:
        return self._connection.scalar(_GAP_COUNTS["unsettled_traces"]) or 0

    def set_aside_by_session(self, session_ids: Sequence[str]) -> Counter[str]:
        return Counter(
            self._counts("unsettled_traces", run_events.c.session_id, run_events.c.session_id.in_(session_ids))
        )

    def first_set_aside_ns(self, session_id: str) -> int | None:
        query = select(func.min(run_events.c.at_ns)).where(
            text(schema.IS_SET_ASIDE), run_events.c.session_id == session_id
        )
        first_ns: int | None = self._connection.scalar(query)
        return first_ns

    def _by_run(self, **conditions: ColumnElement[bool]) -> dict[str, Counter[str]]:
        """Counts each named gap by run, among the events that meet its condition."""
        gaps: dict[str, Counter[str]] = defaultdict(Counter)
        for gap, condition in conditions.items():
            for run_id, count in self._counts(gap, _RUN_ID, condition).items():
                gaps[run_id][gap] = count
        return gaps

    def _counts(self, gap: str, owner: ColumnElement[Any], condition: ColumnElement[bool]) -> dict[str, int]:
        query = _GAP_COUNTS[gap].add_columns(owner).where(condition).group_by(owner)
        return {one: count for count, one in self._connection.execute(query)}

    def _has_spend(self, question: Question) -> ColumnElement[bool]:
        near = near_in_time(self._connection, question.window, tasks.c.id)
        query = select(tasks.c.id).where(tasks.c.run_id == _RUN_ID, *near, task_matches(question))
        return query.correlate(run_events).exists()
