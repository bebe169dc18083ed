"""Usage rows, with their tags and steps."""

from collections.abc import Iterator
from typing import Any, Literal

from sqlalchemy import ColumnElement, Connection, Select, func, select, text

from spanledger.ledger.store.db.bulk import batches, select_in
from spanledger.ledger.store.db.schema import IS_SET_ASIDE, calls, flags, messages, run_events, steps, tags, tasks
from spanledger.ledger.store.queries.base import IN_ORDER, Queries
from spanledger.ledger.store.queries.questions import Question, matching_tasks
from spanledger.ledger.store.queries.records import StepRecord, TaskRecord, raise_flags, records
from spanledger.ledger.store.sums.lines import flags_by
from spanledger.ledger.sums import Sums

TaskOrder = Literal["total_tokens", "cost_nanos", "duration_ms"]

_TASKS_PER_PORTION = 200
_SET_ASIDE = select(run_events.c.trace).where(text(IS_SET_ASIDE))
_FLAGS = flags_by(tasks.c.id)
_OWN_TAGS = select(tasks.c.id, tags.c.name, tags.c.value).join(
    tags, (tags.c.task == tasks.c.id) & (tags.c.tag_set == tasks.c.tag_set)
)
# The `usage_rows` view gives these two in SQL.
_HAS_A_GAP = tasks.c.trace.in_(_SET_ASIDE) | (
    select(flags.c.task).where(flags.c.task == tasks.c.id, flags.c.is_gap == 1).correlate(tasks).exists()
)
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


def raise_flags_of_tasks(connection: Connection, by_key: dict[int, Sums]) -> None:
    raise_flags({(key,): sums for key, sums in by_key.items()}, select_in(connection, _FLAGS, tasks.c.id, by_key))
    for (key,) in select_in(connection, select(tasks.c.id).where(tasks.c.trace.in_(_SET_ASIDE)), tasks.c.id, by_key):
        by_key[key].unsettled_traces = 1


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

    def keys_matching(self, question: Question) -> Iterator[list[int]]:
        """In portions, so that reading their rows takes flat memory."""
        keys = self._connection.scalars(matching_tasks(question).order_by(tasks.c.id)).all()
        return batches(keys, _TASKS_PER_PORTION)

    def with_keys(self, keys: list[int], *, with_steps: bool) -> list[TaskRecord]:
        return self._read(select(tasks).where(tasks.c.id.in_(keys)).order_by(tasks.c.id), with_steps=with_steps)

    def _read(self, query: Select[Any], *, with_steps: bool = False) -> list[TaskRecord]:
        found = {task.id: task for task in records(TaskRecord, self._connection.execute(query).all())}
        for key, name, value in select_in(self._connection, _OWN_TAGS, tasks.c.id, found):
            found[key].tags[name] = value
        raise_flags_of_tasks(self._connection, {key: task.sums for key, task in found.items()})
        if with_steps:
            steps_of: dict[int, list[StepRecord]] = {key: [] for key in found}
            for step in records(StepRecord, select_in(self._connection, _STEPS, steps.c.task, found)):
                steps_of[step.task].append(step)
            for key, task in found.items():
                task.steps = steps_of[key]
        return list(found.values())
