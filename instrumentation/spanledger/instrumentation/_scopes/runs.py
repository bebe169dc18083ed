"""`run`, `session` and `record_subagent`. None is a span's parent: they speak through labels and marker spans."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from opentelemetry import context, trace
from opentelemetry.context import Context
from opentelemetry.trace import Span

from spanledger.instrumentation._budgets.limits import HasSpend, limits_of, spend_of
from spanledger.instrumentation._export.writer import running_writers
from spanledger.instrumentation._scopes.blocks import Block, BlockLevel, make_current, restore_enclosing_blocks
from spanledger.instrumentation._scopes.tasks import status_after
from spanledger.instrumentation._shared.faults import contain_faults
from spanledger.instrumentation._shared.runtime import runtime
from spanledger.instrumentation._shared.scope import Scope, check_tags_together, current_scope, tag_attributes
from spanledger.instrumentation._shared.span_attributes import as_label, exported_message, without_none
from spanledger.instrumentation._shared.span_text import TaskText, error_message_of
from spanledger.instrumentation._shared.spend import Budget, RunningSpend
from spanledger.ledger import attributes as names
from spanledger.ledger.dialects.values import dig
from spanledger.ledger.errors import BadInput
from spanledger.ledger.spans import ErrorMessage
from spanledger.ledger.text import label


@dataclass(frozen=True)
class Run(HasSpend):
    """The run under way."""

    run_id: str
    _spend: RunningSpend = field(default_factory=RunningSpend, repr=False, compare=False)


@dataclass(frozen=True)
class Session(HasSpend):
    """The session under way."""

    session_id: str
    _spend: RunningSpend = field(default_factory=RunningSpend, repr=False, compare=False)


def run(
    id: object,
    *,
    tags: Mapping[str, object] | None = None,
    max_cost: float | None = None,
    max_tokens: int | None = None,
    default_diagnostic_code: str | None = None,
) -> Block[Run]:
    """A batch of tasks. Its start and end are recorded, so one that crashed does not look finished.

    Once `max_cost` (in dollars) or `max_tokens` is reached, a model request raises BudgetExceeded and is not sent.
    `default_diagnostic_code` replaces `task_failed` in its tasks.
    """
    run_id = _required_id(id, "run")
    labels = {names.RUN_ID: run_id, **tag_attributes("run", tags)}
    limits = limits_of("run", run_id, max_cost, max_tokens)

    @contextmanager
    def enter() -> Iterator[Run]:
        outer = current_scope.get()
        check_tags_together(outer.labels, outer.task.labels if outer.task else {}, labels)
        code = default_diagnostic_code or outer.default_diagnostic_code
        identity = {names.RUN_ID: run_id, names.RUN_EXECUTION_ID: os.urandom(8).hex()}
        start = _emit_marker("run_start", identity)
        status, failure = "completed", None
        spend = spend_of("run", run_id)
        inner = replace(outer, budgets=(*outer.budgets, Budget(limits, spend)))
        try:
            make_current(replace(inner, labels={**outer.labels, **labels}, default_diagnostic_code=code))
            runtime.open_runs.append(run_id)
            yield Run(run_id, spend)
        except BaseException as error:
            if (status := status_after(error)) != "completed":
                failure = error
            raise
        finally:
            runtime.open_runs.remove(run_id)
            # One trace for both markers, so that a sampler keeps both or neither.
            _emit_marker("run_end", {**identity, names.RUN_STATUS: status}, start, failure)
            del failure  # its traceback holds this frame

    return Block(BlockLevel.RUN, enter)


def session(
    id: object,
    *,
    tags: Mapping[str, object] | None = None,
    user: object = None,
    max_cost: float | None = None,
    max_tokens: int | None = None,
    tool_invocation_mode: str | None = None,
) -> Block[Session]:
    """A conversation, whose tasks are its turns. Where sessions nest, the outermost id and the innermost tags win.

    `max_cost` and `max_tokens` are as for `run`, and cover every block with this id in the process.
    """
    session_id = _required_id(id, "session")
    limits = limits_of("session", session_id, max_cost, max_tokens)
    labels = without_none({names.SESSION_ID: session_id, names.TOOL_INVOCATION_MODE: label(tool_invocation_mode)})
    tagged = tag_attributes("session", tags, user)

    @contextmanager
    def enter() -> Iterator[Session]:
        outer = current_scope.get()
        check_tags_together(outer.labels, outer.task.labels if outer.task else {}, tagged)
        spend = spend_of("session", session_id)
        budgets = (*outer.budgets, Budget(limits, spend))
        make_current(replace(outer, labels={**labels, **outer.labels, **tagged}, budgets=budgets))
        yield Session(session_id, spend)

    return Block(BlockLevel.SESSION, enter)


def record_subagent(
    *,
    tool_call_id: str | None = None,
    session_id: str | None = None,
    task_id: str | None = None,
    execution_id: str | None = None,
    name: str | None = None,
    model: str | None = None,
    total_tokens: int | None = None,
    tool_use_count: int | None = None,
    duration_ms: float | None = None,
    tool_status: str | None = None,
    agent_status: str | None = None,
) -> None:
    """Report the status of a sub-agent that runs elsewhere. This never raises.

    There is one record for each session, task, tool call and execution, and a field that a report omits keeps its
    value. The session and the task default to those in scope.
    """
    with contain_faults("recording a sub-agent's status report"):
        restore_enclosing_blocks()
        scope = current_scope.get()
        session = as_label(_session_in(scope) if session_id is None else session_id)
        task = as_label(scope.task and scope.task.task_id if task_id is None else task_id)
        if not (session and task and as_label(tool_call_id)):
            for writer in list(running_writers):
                writer.store.counters.add(attempted=1, skipped_no_identity=1)
            return
        ids = {"task_id": task, "tool_call_id": tool_call_id, "execution_id": execution_id}
        texts = {"name": name, "model": model, "tool_status": tool_status, "agent_status": agent_status}
        figures = {"total_tokens": total_tokens, "tool_use_count": tool_use_count, "duration_ms": duration_ms}
        fields = {names.SUBAGENT_PREFIX + key: as_label(value) for key, value in (ids | texts).items()}
        fields |= {names.SUBAGENT_PREFIX + key: _exportable(value) for key, value in figures.items()}
        _emit_marker("subagent", {names.SESSION_ID: session, **fields})


def _emit_marker(
    kind: str, attributes: dict[str, Any], after: Span | None = None, failure: BaseException | None = None
) -> Span:
    """Emit a short span that carries an event over OTLP, and gives no usage row."""
    span: Span = trace.INVALID_SPAN
    with contain_faults("recording a marker"):
        parent = trace.set_span_in_context(after or trace.INVALID_SPAN, Context())
        span = runtime.tracer.start_span(
            f"spanledger.{kind}", parent, attributes={names.MARKER: kind, **without_none(attributes)}
        )
        if failure is not None:
            _record_failure(span, failure)
        span.end()
    return span


def _record_failure(span: Span, error: BaseException) -> None:
    with contain_faults("reading an error"):
        found, with_text = error_message_of(error, TaskText(is_complete=False)), bool(runtime.export_content)
        forms = (": ".join(filter(None, (type(error).__name__, form))) for form in (found.whole, found.without_values))
        exported = exported_message(span, ErrorMessage(*forms), with_text=with_text)
        span.set_attributes({names.RUN_ERROR_MESSAGE: exported, names.ERROR_WITHOUT_VALUES: not with_text})


def _required_id(given: object, what: str) -> str:
    if callable(given) or not (text := as_label(given)):
        raise BadInput(f'A {what} needs an id, as in {what}("my-{what}").')
    return text


def _session_in(scope: Scope) -> object:
    """The open session's id, or else the graph's thread id, which the LangChain instrumentor keeps in the context."""
    return scope.labels.get(names.SESSION_ID) or dig(context.get_value("association_properties"), "thread_id")


def _exportable(value: Any) -> Any:
    """A reported figure in a form that OTLP can carry. The ledger decides whether it is plausible."""
    can_cross = value is None or isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**63)
    return value if can_cross else str(value)
