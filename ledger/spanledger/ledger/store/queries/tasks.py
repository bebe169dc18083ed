"""Usage rows, with their tags and steps."""

from collections.abc import Iterator
from typing import Any, Literal

from sqlalchemy import ColumnElement, Select, func, or_, select, text

from spanledger.ledger.figures import GAPS, TASK_SUMS
from spanledger.ledger.store.db.bulk import batches, select_in
from spanledger.ledger.store.db.schema import IS_SET_ASIDE, calls, messages, run_events, steps, tags, tasks
from spanledger.ledger.store.queries.base import IN_ORDER, Queries, Window, within
from spanledger.ledger.store.queries.questions import Question, matching_tasks
from spanledger.ledger.store.queries.records import StepRecord, TaskRecord, records

TaskOrder = Literal["total_tokens", "cost_nanos", "duration_ms"]

_TASKS_PER_PORTION = 200
_SET_ASIDE = select(run_events.c.trace).where(text(IS_SET_ASIDE))
_HAS_A_GAP = or_(
    tasks.c.status == "open",
    tasks.c.trace.in_(_SET_ASIDE),
    *(func.coalesce(tasks.c[name], 0) > 0 for name in GAPS if name in TASK_SUMS),
)
# The `usage_rows` view gives the same in SQL.
_STEPS = (
    select(
        *(steps.c[name] for name in ("task", "step_index", "role", "name", "tool_call_id", "chars")),
        messages.c.content,
        messages.c.tool_calls,
        *(calls.c[name] for name in ("input_tokens", "output_tokens", "cached_input_tokens", "reasoning_tokens")),
        calls.c.finish_reason,
        calls.c.result_chars,
        calls.c.name.label("model_name"),
    )
    .outerjoin(messages, (messages.c.trace == steps.c.trace) & (messages.c.digest == steps.c.digest))
    .outerjoin(calls, (calls.c.task == steps.c.task) & (calls.c.call_index == steps.c.call_index))
    .order_by(steps.c.task, steps.c.step_index)
)


def _as_complete_as(complete: bool | None) -> list[ColumnElement[bool]]:
    return [] if complete is None else [~_HAS_A_GAP if complete else _HAS_A_GAP]


def _matching(question: Question, complete: bool | None) -> Select[Any]:
    return matching_tasks(question).where(*_as_complete_as(complete))


class TaskQueries(Queries):
    def one(self, task_id: str) -> TaskRecord | None:
        return next(iter(self._read(select(tasks).where(tasks.c.task_id == task_id), with_steps=True)), None)

    def of_run(
        self,
        run_id: str,
        *,
        limit: int,
        offset: int,
        subject_prefix: str | None,
        status: str | None,
        complete: bool | None,
        largest_first: TaskOrder | None,
        with_steps: bool,
    ) -> list[TaskRecord]:
        # Sorting ids alone is much quicker than sorting whole rows.
        chosen = select(tasks.c.id).where(tasks.c.run_id == run_id, *_as_complete_as(complete))
        if subject_prefix:
            # Not LIKE, which has wildcards, and ignores case in SQLite.
            chosen = chosen.where(func.substr(tasks.c.subject_path, 1, len(subject_prefix)) == subject_prefix)
        if status is not None:
            chosen = chosen.where(tasks.c.status == status)
        return self._page(chosen, limit, offset, largest_first, with_steps=with_steps)

    def matching(
        self,
        question: Question,
        complete: bool | None,
        *,
        limit: int,
        offset: int,
        largest_first: TaskOrder | None,
        with_steps: bool,
    ) -> list[TaskRecord]:
        return self._page(_matching(question, complete), limit, offset, largest_first, with_steps=with_steps)

    def count_matching(self, question: Question, complete: bool | None) -> int:
        found = _matching(question, complete).subquery()
        return self._connection.scalar(select(func.count()).select_from(found)) or 0

    def _page(
        self, chosen: Select[Any], limit: int, offset: int, largest_first: TaskOrder | None, *, with_steps: bool
    ) -> list[TaskRecord]:
        order = (tasks.c[largest_first].desc().nulls_last(), *IN_ORDER) if largest_first else IN_ORDER
        page = chosen.order_by(*order).limit(limit).offset(offset)
        return self._read(select(tasks).where(tasks.c.id.in_(page)).order_by(*order), with_steps=with_steps)

    def of_session(self, session_id: str, limit: int, offset: int) -> list[TaskRecord]:
        query = select(tasks).where(tasks.c.session_id == session_id).order_by(*IN_ORDER)
        return self._read(query.limit(limit).offset(offset))

    def keys_within(self, window: Window, where: Question) -> Iterator[list[int]]:
        """The matching tasks that began in the window. In portions, so that reading their rows takes flat memory."""
        query = matching_tasks(where) if where.filters else select(tasks.c.id)
        query = query.where(*within(window, tasks.c.run_id, tasks.c.started_ns)).order_by(tasks.c.id)
        return batches(self._connection.scalars(query).all(), _TASKS_PER_PORTION)

    def with_keys(self, keys: list[int], *, with_steps: bool) -> list[TaskRecord]:
        return self._read(select(tasks).where(tasks.c.id.in_(keys)).order_by(tasks.c.id), with_steps=with_steps)

    def _read(self, query: Select[Any], *, with_steps: bool = False) -> list[TaskRecord]:
        found = {task.id: task for task in records(TaskRecord, self._connection.execute(query).all(), TASK_SUMS)}
        for key, name, value in select_in(self._connection, select(tags), tags.c.task, found):
            found[key].tags[name] = value
        traces = {task.trace for task in found.values()}
        unsettled = {row.trace for row in select_in(self._connection, _SET_ASIDE, run_events.c.trace, traces)}
        for task in found.values() if unsettled else ():
            task.is_set_aside = task.trace in unsettled
        if with_steps:
            steps_of: dict[int, list[StepRecord]] = {key: [] for key in found}
            for step in records(StepRecord, select_in(self._connection, _STEPS, steps.c.task, found)):
                steps_of[step.task].append(step)
            for key, task in found.items():
                task.steps = steps_of[key]
        return list(found.values())
