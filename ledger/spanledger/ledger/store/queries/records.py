"""What the queries return. A field is filled from the column of its name; `sums` from those of the figures."""

from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any, TypeVar

from msgspec import Struct

from spanledger.ledger.accounting.tasks.subagents import Subagent
from spanledger.ledger.figures import FIGURES
from spanledger.ledger.sums import Sums


class Record(Struct, gc=False):
    pass


R = TypeVar("R", bound=Record)


def records(kind: type[R], rows: Sequence[Any]) -> list[R]:
    """A field that has no column keeps its default, so it must come last."""
    if not rows:
        return []
    at = {name: index for index, name in enumerate((*rows[0]._fields, "sums"))}
    fields = itemgetter(*(at[name] for name in kind.__struct_fields__ if name in at))
    if "sums" not in kind.__struct_fields__:
        return [kind(*fields(row)) for row in map(tuple, rows)]
    figures = itemgetter(*(at[name] for name in FIGURES if name in at))
    return [kind(*fields((*row, Sums(*figures(row))))) for row in map(tuple, rows)]


def raise_flags(sums: Mapping[tuple[Any, ...], Sums], rows: Iterable[Sequence[Any]]) -> None:
    """The rows are those of `flags_by`, for the same keys."""
    for *keys, flag, count in rows:
        setattr(sums[tuple(keys)], flag, count)


def flagged_records(kind: type[R], rows: Sequence[Any], raised: Sequence[Any]) -> list[R]:
    """The rows are those of `sums_by`, and `raised` those of `flags_by` for the same keys."""
    found: list[Any] = records(kind, rows)
    if raised:
        key_count = len(raised[0]) - 2
        raise_flags({row[:key_count]: one.sums for row, one in zip(rows, found, strict=True)}, raised)
    return found


class StepRecord(Record):
    task: int
    step_index: int
    role: str
    name: str | None
    tool_call_id: str | None
    chars: int | None
    content: str | None
    tool_calls: str | None
    """JSON."""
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
    tags: dict[str, str] = {}
    steps: list[StepRecord] | None = None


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
    lacks: int
    """`FLAG_BITS`."""
    name: str | None
    """Of the model or the tool."""
    provider: str | None
    request_id: str | None
    """The response's id, or the tool call's."""
    cache_write_1h_tokens: int | None
    merged_spans: str | None
    """JSON."""
    details: str | None
    """JSON."""
    price: str | None
    """JSON."""
    error_type: str | None
    error_message: str | None
    agent: str | None
    node: str | None
    call_kind: str | None
    metric_key: str | None
    event_id: str | None
    event_name: str | None
    used_fallback: int | None
    user: str | None
    tag_set: int
    sums: Sums
    tags: dict[str, str] = {}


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


class SubagentRecord(Subagent, Record):
    task_id: str = ""


class StatusSums(Record):
    """The tasks of one run or session that have one status."""

    owner: str
    """The run's or the session's id."""
    status: str
    task_count: int
    timed_count: int
    """Tasks whose duration is known."""
    duration_ms: int | None
    started_ns: int
    ended_ns: int | None
    sums: Sums


class TurnSums(StatusSums):
    mode: str | None
    call_count: int
    fallback_count: int
    elapsed_ms: int
    wall_time_ms: int | None
    anomalous_value: int
    nested_count: int


class TurnPlace(Record):
    """What it takes to number a session's task."""

    id: int
    task_id: str
    trace: int
    status: str
    started_ns: int
    nested: int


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


class GroupSums(Record):
    keys: tuple[Any, ...]
    """One for each of the question's dimensions."""
    task_count: int
    sums: Sums


def groups_from(lines: Iterable[Sequence[Any]]) -> list[GroupSums]:
    """There is one line for each group and flag."""
    groups, raised = {}, []
    for line in map(tuple, lines):
        (*keys, flag, count), figures = line[: -len(FIGURES)], line[-len(FIGURES) :]
        if count and flag:
            raised.append((*keys, flag, count))
        elif count:
            groups[tuple(keys)] = GroupSums(tuple(keys), count, Sums(*figures))
    raise_flags({keys: group.sums for keys, group in groups.items()}, raised)
    return list(groups.values())


class RoundRecord(Record):
    trace_id: bytes
    task_id: str
    round_id: str
    round_index: int
    ttft_ms: int | None
    elapsed_ms: int | None
    prompt_tokens: int | None
    completion_tokens: int | None
    total_tokens: int | None
    cached_tokens: int | None
    had_event: int
    retracted: int
