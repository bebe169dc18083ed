"""Reading tasks and what they hold: their tags, steps, calls and sub-agents."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from msgspec import field
from sqlalchemy import ColumnElement, Connection, FromClause, Select, and_, case, func, select, text

from spanledger.ledger.accounting.tasks.subagents import SettledSubagent
from spanledger.ledger.figures import FIGURES
from spanledger.ledger.store.db import schema
from spanledger.ledger.store.db.schema import calls, flags, messages, runs, steps, subagents, subtotals, tags, tasks
from spanledger.ledger.store.db.statements import batches, select_in
from spanledger.ledger.store.queries.questions import CallSource, Question, matching_tasks, near_in_time
from spanledger.ledger.store.queries.records import IN_ORDER, Queries, Record, flagged_records, raise_flags, records
from spanledger.ledger.store.sums import CONCERNS_SUBTOTAL, flags_by, sums_by
from spanledger.ledger.sums import Sums

_TASKS_PER_PORTION, _CALLS_PER_PORTION, _FAILURES_PER_PORTION = 200, 1_000, 2_000
_GOLDEN_RATIO = 2_654_435_761  # of 2**32
_SET_ASIDE = select(schema.run_events.c.trace).where(text(schema.IS_SET_ASIDE))
_FLAGS = flags_by(tasks.c.id)
_OWN_TAGS = select(tasks.c.id, tags.c.name, tags.c.value).join(
    tags, (tags.c.task == tasks.c.id) & (tags.c.tag_set == tasks.c.tag_set)
)
# The `usage_rows` view states these two again, as its `complete` and `steps`.
_HAS_A_GAP = tasks.c.trace.in_(_SET_ASIDE) | (
    select(flags.c.task).where(flags.c.task == tasks.c.id, flags.c.is_gap == 1).correlate(tasks).exists()
)
_STEPS = (
    select(
        *(steps.c[name] for name in ("task", "step_index", "role", "name", "tool_call_id", "chars", "call_index")),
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

_SIZES = {
    "total_tokens": tasks.c.total_tokens,
    "estimated_cost_usd": tasks.c.cost_nanos,
    "duration_ms": tasks.c.duration_ms,
}
_MATCHING_SIZES: dict[str, ColumnElement[Any]] = {
    "estimated_cost_usd": subtotals.c.cost_nanos,
    "total_tokens": func.coalesce(subtotals.c.input_tokens, 0) + func.coalesce(subtotals.c.output_tokens, 0),
}
_SUBJECT = [func.max(column).label(column.name) for column in tasks.c["subject_id", "subject_path", "task_id"]]

_IS_COUNTED = calls.c.status != "clone"
_DERIVED = ("user", "tier", "tool", "service", "environment")
_CALL_COLUMNS: tuple[Any, ...] = (
    *(column for column in calls.c if column.name not in _DERIVED),
    calls.c.lacks.label("flag_bits"),
    *tasks.c["task_id", "trace_id", "run_id", "session_id"],
    *(CallSource(Question()).key(name).label(name) for name in _DERIVED),
    select(schema.price_entries.c.entry).where(schema.price_entries.c.id == calls.c.price_entry).label("price"),
)
_CALLS = select(*_CALL_COLUMNS).join_from(tasks, calls, calls.c.task == tasks.c.id)


class RowOptions(NamedTuple):
    """The paging, order and options that every list of usage rows takes."""

    limit: int
    offset: int
    largest_first: str | None
    """One of `_SIZES`."""
    with_steps: bool
    complete: bool | None
    matching: bool = False
    """Whether the order and `complete` go by the part of each task that matches a question."""


class StepRecord(Record):
    task: int
    step_index: int
    role: str
    name: str | None
    tool_call_id: str | None
    chars: int | None
    call_index: int | None
    content: str | None
    tool_calls: str | None
    """The tools that the message asked for, as JSON."""
    input_tokens: int | None
    output_tokens: int | None
    cached_input_tokens: int | None
    reasoning_tokens: int | None
    finish_reason: str | None
    model_name: str | None
    result_chars: int | None


class TaskRecord(Record):
    id: int
    """The store's own key."""
    trace: int
    task_id: str
    run_id: str
    session_id: str | None
    trace_id: str
    subject_id: str | None
    subject_path: str | None
    user_id: str | None
    service: str | None
    environment: str | None
    model_provider: str | None
    model_name: str | None
    status: str
    error_type: str | None
    error_message: str | None
    diagnostic_code: str | None
    skip_reason: str | None
    started_ns: int
    ended_ns: int | None
    duration_ms: int | None
    call_count: int
    fallback_count: int
    elapsed_ms: int
    sums: Sums
    tags: dict[str, str] = field(default_factory=dict)
    steps: list[StepRecord] | None = None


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


class SubjectSums(Record):
    subject_id: str | None
    subject_path: str | None
    task_id: str
    """Any one of the tasks."""
    task_count: int
    sums: Sums


class CallRecord(Record):
    task: int
    task_id: str
    trace_id: str
    run_id: str
    session_id: str | None
    call_index: int
    span_id: str
    scope: str
    is_tool: int
    status: str
    started_ns: int
    elapsed_ms: int
    ttft_ms: int | None
    flag_bits: int
    """The call's gaps and caveats, as `FLAG_BITS`."""
    name: str | None
    """The model's name, or the tool's."""
    provider: str | None
    request_id: str | None
    """The response's id, or the tool call's."""
    cache_write_1h_tokens: int | None
    merged_spans: str | None
    """This field, `details` and `price` hold JSON."""
    details: str | None
    price: str | None
    error_type: str | None
    error_message: str | None
    agent: str | None
    node: str | None
    thread: int | None
    tier: str | None
    tool: str | None
    call_kind: str | None
    metric_key: str | None
    event_id: str | None
    event_name: str | None
    used_fallback: int | None
    user: str | None
    service: str | None
    environment: str | None
    tag_set: int
    sums: Sums
    tags: dict[str, str] = field(default_factory=dict)


class ThreadCall(Record):
    """A call as the tool report needs it."""

    task: int
    thread: int | None
    is_tool: int
    status: str
    name: str | None
    elapsed_ms: int
    result_chars: int | None
    call_kind: str | None
    input_tokens: int | None
    output_tokens: int | None
    reasoning_tokens: int | None
    input_cost_nanos: int | None
    cost_nanos: int | None
    details: str | None

    @property
    def inferred(self) -> bool:
        return bool(self.details and json.loads(self.details).get("inferred"))


class SubagentRecord(SettledSubagent, Record):
    task_id: str = ""


def _raise_flags_of_tasks(connection: Connection, by_key: dict[int, Sums]) -> None:
    raise_flags({(key,): sums for key, sums in by_key.items()}, select_in(connection, _FLAGS, tasks.c.id, by_key))
    for (key,) in select_in(connection, select(tasks.c.id).where(tasks.c.trace.in_(_SET_ASIDE)), tasks.c.id, by_key):
        by_key[key].unsettled_traces = 1


def _completeness_conditions(
    complete: bool | None, has_gap: ColumnElement[bool] = _HAS_A_GAP
) -> list[ColumnElement[bool]]:
    return [] if complete is None else [~has_gap if complete else has_gap]


def _matching(question: Question, rows: RowOptions) -> Select[Any]:
    has_gap = _HAS_A_GAP
    if rows.matching:
        flagged = matching_tasks(question).join(flags, CONCERNS_SUBTOTAL).where(flags.c.is_gap == 1)
        has_gap = tasks.c.trace.in_(_SET_ASIDE) | tasks.c.id.in_(flagged)
    return matching_tasks(question).where(*_completeness_conditions(rows.complete, has_gap))


class TaskQueries(Queries):
    def one(self, task_id: str) -> TaskRecord | None:
        return next(iter(self._read(select(tasks).where(tasks.c.task_id == task_id), with_steps=True)), None)

    def of_run(self, run_id: str, rows: RowOptions, subject_prefix: str | None, status: str | None) -> list[TaskRecord]:
        # Sorting ids alone is much quicker than sorting whole rows.
        chosen = select(tasks.c.id).where(tasks.c.run_id == run_id, *_completeness_conditions(rows.complete))
        if subject_prefix:
            # Not LIKE, which has wildcards, and ignores case in SQLite.
            chosen = chosen.where(func.substr(tasks.c.subject_path, 1, len(subject_prefix)) == subject_prefix)
        if status is not None:
            chosen = chosen.where(tasks.c.status == status)
        return list(self.with_keys(self._page(chosen, rows, _SIZES), with_steps=rows.with_steps))

    def matching(self, question: Question, rows: RowOptions) -> list[int]:
        """Returns the keys of a page of tasks."""
        is_spend = subtotals.c.model.is_(None) | subtotals.c.model.not_in(question.aliases)  # an alias adds only gaps
        parts = {name: func.sum(case((is_spend, size))) for name, size in _MATCHING_SIZES.items()}
        return self._page(_matching(question, rows), rows, {**_SIZES, **parts} if rows.matching else _SIZES)

    def count_matching(self, question: Question, rows: RowOptions) -> int:
        found = _matching(question, rows).subquery()
        return self._connection.scalar(select(func.count()).select_from(found)) or 0

    def _page(self, keys: Select[Any], rows: RowOptions, sizes: Mapping[str, ColumnElement[Any]]) -> list[int]:
        order = (sizes[rows.largest_first].desc().nulls_last(), *IN_ORDER) if rows.largest_first else IN_ORDER
        return list(self._connection.scalars(keys.order_by(*order).limit(rows.limit).offset(rows.offset)))

    def of_session(self, session_id: str, limit: int, offset: int) -> list[TaskRecord]:
        query = select(tasks).where(tasks.c.session_id == session_id).order_by(*IN_ORDER)
        return self._read(query.limit(limit).offset(offset))

    def keys_matching(self, question: Question) -> list[int]:
        return list(self._connection.scalars(matching_tasks(question).order_by(tasks.c.id)))

    def with_keys(self, keys: list[int], *, with_steps: bool) -> Iterator[TaskRecord]:
        """Yields the tasks in the order of `keys`. It reads a portion at a time, so that memory stays constant."""
        for some in batches(keys, _TASKS_PER_PORTION):
            found = {
                task.id: task for task in self._read(select(tasks).where(tasks.c.id.in_(some)), with_steps=with_steps)
            }
            yield from (found[key] for key in some if key in found)

    def failed(self, run_id: str | None) -> Iterator[FailedTask]:
        """Yields the failed tasks in the order in which they began."""
        columns = [tasks.c[name] for name in (*FailedTask.__struct_fields__, *FIGURES) if name in tasks.c]
        run_start = select(runs.c.started_ns).where(runs.c.run_id == tasks.c.run_id).scalar_subquery()
        query = select(*columns, run_start.label("run_started_ns")).where(tasks.c.status == "failed")
        if run_id is not None:
            query = query.where(tasks.c.run_id == run_id)
        for rows in self._connection.execute(query.order_by(*IN_ORDER)).partitions(_FAILURES_PER_PORTION):
            found = records(FailedTask, rows)
            _raise_flags_of_tasks(self._connection, {task.id: task.sums for task in found})
            yield from found

    def subjects_of_run(self, run_id: str) -> list[SubjectSums]:
        """Returns the sums for each subject. The tasks without a subject form one group."""
        return self._subjects(tasks.c.run_id == run_id, tasks.c.subject_id)

    def subjects_of_turns(self, session_id: str) -> list[SubjectSums]:
        """Returns the subject and the sums of each turn, in order."""
        return self._subjects(tasks.c.session_id == session_id, *IN_ORDER)

    def attempts(self, run_id: str, subject_ids: Iterable[str]) -> list[tuple[str, str]]:
        """Returns pairs of a subject's id and a task's. Each subject's most expensive task comes first."""
        query = select(tasks.c.subject_id, tasks.c.task_id).where(tasks.c.run_id == run_id)
        query = query.order_by(tasks.c.cost_nanos.desc().nulls_last(), *IN_ORDER)
        return select_in(self._connection, query, tasks.c.subject_id, subject_ids)

    def _subjects(self, condition: ColumnElement[bool], *keys: ColumnElement[Any]) -> list[SubjectSums]:
        query = sums_by(*(key.label(None) for key in keys)).add_columns(*_SUBJECT).where(condition).order_by(*keys)
        raised = self._connection.execute(flags_by(*keys).where(condition)).all()
        return flagged_records(SubjectSums, self._connection.execute(query).all(), raised)

    def _read(self, query: Select[Any], *, with_steps: bool = False) -> list[TaskRecord]:
        found = {task.id: task for task in records(TaskRecord, self._connection.execute(query).all())}
        for key, name, value in select_in(self._connection, _OWN_TAGS, tasks.c.id, found):
            found[key].tags[name] = value
        _raise_flags_of_tasks(self._connection, {key: task.sums for key, task in found.items()})
        if with_steps:
            steps_of: dict[int, list[StepRecord]] = {key: [] for key in found}
            for step in records(StepRecord, select_in(self._connection, _STEPS, steps.c.task, found)):
                steps_of[step.task].append(step)
            for key, task in found.items():
                task.steps = steps_of[key]
        return list(found.values())


class CallQueries(Queries):
    def of_task(self, task: TaskRecord) -> Iterator[CallRecord]:
        """Yields the task's calls in order, including clones."""
        return self._read(_CALLS.where(tasks.c.id == task.id).order_by(calls.c.call_index))

    def matching(self, question: Question) -> Iterator[CallRecord]:
        """Yields the calls that `usage` adds up. It reads a few tasks at a time, so that memory stays constant."""
        spend = CallSource(question)
        keys = self._connection.scalars(spend.query(self._connection, calls.c.task).distinct().order_by(calls.c.task))
        query = spend.query(self._connection, *_CALL_COLUMNS).order_by(calls.c.task, calls.c.call_index)
        for some in batches(keys.all(), _TASKS_PER_PORTION):
            yield from self._read(query.where(calls.c.task.in_(some)))

    def of_session(self, session_id: str, limit: int, offset: int) -> Iterator[CallRecord]:
        """Yields a page of calls. The turns' counts say which turns hold the page, so no other call is read."""
        counts = select(tasks.c.id, tasks.c.call_count).where(tasks.c.session_id == session_id, tasks.c.call_count > 0)
        keys, skipped, reached = [], 0, 0
        for key, count in self._connection.execute(counts.order_by(*IN_ORDER).limit(offset + limit)).all():
            if reached + count <= offset:
                skipped += count
            elif reached < offset + limit:
                keys.append(key)
            reached += count
        query = _CALLS.where(tasks.c.id.in_(keys), _IS_COUNTED).order_by(*IN_ORDER, calls.c.call_index)
        return self._read(query.limit(limit).offset(offset - skipped))

    def unanswered(self, task_ids: Iterable[str], starts_ns: Iterable[int]) -> Iterator[CallRecord]:
        """Yields the model calls of these tasks that began at one of these times, and that no provider answered."""
        conditions = (tasks.c.task_id.in_(task_ids), calls.c.started_ns.in_(starts_ns), calls.c.is_tool == 0)
        return self._read(_CALLS.where(*conditions, _IS_COUNTED, calls.c.status != "answered"))

    def in_threads_of_run(self, run_id: str) -> Iterator[ThreadCall]:
        """Yields the run's calls task by task, and each task's in order."""
        return self._in_threads(calls.c.task.in_(select(tasks.c.id).where(tasks.c.run_id == run_id)))

    def in_threads_of_task(self, task: TaskRecord) -> Iterator[ThreadCall]:
        return self._in_threads(calls.c.task == task.id)

    def in_threads_matching(self, question: Question, share: float) -> Iterator[ThreadCall]:
        """Yields the calls of this share of the matching tasks. Only the calls that match have their costs."""
        chosen = matching_tasks(question).where(*near_in_time(self._connection, question.window, tasks.c.id))
        if share < 1:  # the keys are scattered first, since every n-th task may be the same agent's
            chosen = chosen.where(tasks.c.id * _GOLDEN_RATIO % 2**32 < int(share * 2**32))
        return self._in_threads(calls.c.task.in_(chosen), CallSource(question))

    def _in_threads(self, condition: ColumnElement[bool], priced: CallSource | None = None) -> Iterator[ThreadCall]:
        columns: dict[str, ColumnElement[Any]] = {name: calls.c[name] for name in ThreadCall.__struct_fields__}
        source: FromClause = calls
        if priced and (matches := priced.conditions()):
            columns |= {name: case((and_(*matches), calls.c[name])) for name in ("input_cost_nanos", "cost_nanos")}
            source = priced.source
        query = select(*columns.values()).select_from(source).where(condition, _IS_COUNTED)
        return (ThreadCall(*row) for row in self._connection.execute(query.order_by(calls.c.task, calls.c.call_index)))

    def subagents_of_task(self, task: TaskRecord) -> list[SubagentRecord]:
        return self._subagents(subagents.c.trace == task.trace, subagents.c.task_id == task.task_id)

    def subagents_of_turns(self, session_id: str, task_ids: list[str]) -> list[SubagentRecord]:
        """Returns the sub-agents of these turns, and those of the session whose turn has not arrived."""
        has_turn = select(tasks.c.id).where(tasks.c.task_id == subagents.c.task_id).exists()
        return self._subagents(subagents.c.session_id == session_id, subagents.c.task_id.in_(task_ids) | ~has_turn)

    def _subagents(self, *conditions: ColumnElement[bool]) -> list[SubagentRecord]:
        order = (subagents.c.trace, subagents.c.task_id, subagents.c.position)
        return records(
            SubagentRecord, self._connection.execute(select(subagents).where(*conditions).order_by(*order)).all()
        )

    def _read(self, query: Select[Any]) -> Iterator[CallRecord]:
        for rows in self._connection.execute(query).partitions(_CALLS_PER_PORTION):
            found, tag_sets = records(CallRecord, rows), defaultdict[tuple[int, int], dict[str, str]](dict)
            for row in select_in(self._connection, select(tags), tags.c.task, {call.task for call in found}):
                tag_sets[row.task, row.tag_set][row.name] = row.value
            for call in found:
                call.tags = tag_sets[call.task, call.tag_set]
                yield call
