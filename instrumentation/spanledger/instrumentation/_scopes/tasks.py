"""`task`: one agent invocation on one subject, and so one usage row."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager
from dataclasses import replace

from opentelemetry.trace import Span

from spanledger.instrumentation._budgets.limits import HasSpend, limits_of
from spanledger.instrumentation._budgets.stops import find_budget_stop
from spanledger.instrumentation._scopes.blocks import Block, BlockLevel, make_current
from spanledger.instrumentation._shared.faults import contain_faults, warn_once
from spanledger.instrumentation._shared.runtime import current_trio_task, runtime
from spanledger.instrumentation._shared.scope import (
    OpenTask,
    check_tags_together,
    current_scope,
    labels_for_nested_tasks,
    labels_of,
    tag_attributes,
)
from spanledger.instrumentation._shared.span_attributes import (
    as_label,
    record_error,
    set_known_attributes,
    without_none,
)
from spanledger.instrumentation._shared.spend import Budget, BudgetLimits, RunningSpend
from spanledger.ledger import attributes as names
from spanledger.ledger.accounting.trace import task_id_of
from spanledger.ledger.dialects.producers.conventions import MODEL_OPERATIONS, OPERATION
from spanledger.ledger.errors import BadInput
from spanledger.ledger.privacy.credentials import masked, masked_name
from spanledger.ledger.text import free_text, label

_MAX_OPEN_SPANS_LISTED = 1_000


class Task(HasSpend):
    """The task under way."""

    def __init__(self, task_id: str, trace_id: str) -> None:
        self.task_id = task_id
        """The id of its usage row."""
        self.trace_id = trace_id
        self.diagnostic_code: str | None = None
        """Set it to name the failure, should the task fail. An exception's own `diagnostic_code` does the same."""
        self._spend = RunningSpend()
        self._skipped = False
        self._skip_reason: str | None = None
        self._error: BaseException | str | None = None

    def skip(self, reason: str | None = None) -> None:
        """Mark the task as skipped. This does not leave the block."""
        self._skipped, self._skip_reason = True, masked(reason) if isinstance(reason, str) else reason

    def fail(self, error: BaseException | str, *, diagnostic_code: str | None = None) -> None:
        """Mark the task as failed without raising."""
        self._error, self.diagnostic_code = error, diagnostic_code or self.diagnostic_code


def task(
    subject: object = None,
    *,
    subject_id: object = None,
    tags: Mapping[str, object] | None = None,
    user: object = None,
    max_cost: float | None = None,
    max_tokens: int | None = None,
    timeout: float | None = None,
    default_diagnostic_code: str | None = None,
) -> Block[Task]:
    """One invocation of an agent on one subject. An exception marks the task as failed and propagates.

    Once `max_cost` (in dollars) or `max_tokens` is reached, a model request raises BudgetExceeded and is not sent.
    `timeout`, in seconds, needs async code: it cancels the body and raises TimeoutError.
    `default_diagnostic_code` replaces `task_failed`.
    """
    if callable(subject):
        raise BadInput("As a decorator, task needs its parentheses: @task().")
    if timeout is not None and not timeout > 0:
        raise BadInput(f"A task's timeout must be a positive number of seconds, not {timeout!r}.")
    limits = limits_of("task", None, max_cost, max_tokens)
    labels = tag_attributes("task", tags, user)
    labels |= without_none({names.TASK_SUBJECT_ID: as_label(subject_id)})
    labels |= without_none({names.TASK_SUBJECT: None if subject is None else free_text(masked_name(str(subject)))})

    def enter() -> AbstractContextManager[Task]:
        if timeout is not None:
            raise BadInput("A timeout can only cancel async code. Use `async with task(timeout=...)`.")
        return _running(labels, limits, default_diagnostic_code)

    @asynccontextmanager
    async def enter_async() -> AsyncIterator[Task]:
        with _running(labels, limits, default_diagnostic_code) as current:
            if timeout is None:
                yield current
                return
            async with _time_limit(timeout, f"The task took longer than {timeout:g} s."):
                yield current

    return Block(BlockLevel.TASK, enter, enter_async)


@contextmanager
def _running(labels: dict[str, str], limits: BudgetLimits, default_code: str | None) -> Iterator[Task]:
    outer = current_scope.get()
    check_tags_together(outer.labels, labels)
    if (open_runs := runtime.open_runs[-1:]) and not labels_of(outer):
        warn_once(
            "A task began outside the open run %r, as happens on a thread started by hand. "
            "To file it there, start the thread with contextvars.copy_context().run.",
            *open_runs,
        )
    declared_id = os.urandom(8).hex()  # not from `random`, which the application may seed
    identity = {names.TASK_ID: declared_id, **labels}
    span = runtime.tracer.start_span("invoke_workflow task", attributes={OPERATION: "invoke_workflow", **identity})
    began, trace_id = runtime.clock(), span.get_span_context().trace_id
    state = OpenTask(identity, trace_id, task_id_of(trace_id.to_bytes(16), declared_id))
    current = Task(state.task_id, f"{trace_id:032x}")

    def end(later_error: BaseException | None) -> None:
        state.ended = True
        if current._error is None and later_error is not None and status_after(later_error) != "completed":
            current._error = later_error
        with contain_faults("ending a task"):
            span.set_attribute(names.TASK_WALL_TIME_MS, runtime.milliseconds_since(began))
            _record_outcome(span, current, default_code or outer.default_diagnostic_code)
            _record_open_spans(span, state)
        span.end()

    raised = False
    try:
        budgets = (*outer.budgets, Budget(limits, current._spend))
        make_current(
            replace(outer, labels=labels_for_nested_tasks(outer.labels, labels), task=state, budgets=budgets), span
        )
        yield current
    except BaseException as error:
        raised = True
        if status_after(error) != "completed":
            current._error = error
        raise
    finally:
        state.lifetime.leave_block(end, raised=raised)


def status_after(error: BaseException | str) -> str:
    """The status of a task or run that ends with this error. LangGraph raises some to steer or pause a graph."""
    if isinstance(error, SystemExit) and not error.code:
        return "completed"
    if isinstance(error, KeyboardInterrupt | GeneratorExit) or _is_cancellation(error):
        return "cancelled"
    kinds = {kind.__name__ for kind in type(error).__mro__}
    return "completed" if "ParentCommand" in kinds else "interrupted" if "GraphBubbleUp" in kinds else "failed"


def _record_outcome(span: Span, current: Task, default_code: str | None) -> None:
    error = current._error
    if error is None:
        status = "skipped" if current._skipped else "completed"
        set_known_attributes(span, {names.TASK_STATUS: status, names.TASK_SKIP_REASON: free_text(current._skip_reason)})
        return
    status = status_after(error)
    span.set_attribute(names.TASK_STATUS, status)
    if status != "interrupted":
        record_error(span, error)
        code = current.diagnostic_code or getattr(error, "diagnostic_code", None)
        code = code or getattr(find_budget_stop(error), "diagnostic_code", None)
        timed_out = "agent_timeout" if isinstance(error, TimeoutError) else None
        set_known_attributes(
            span, {names.DIAGNOSTIC_CODE: label(code) or timed_out, names.DEFAULT_DIAGNOSTIC_CODE: default_code}
        )


def _record_open_spans(span: Span, state: OpenTask) -> None:
    """List the spans that outlive the task, as an abandoned stream's do. Each model call is a gap until it ends."""
    still_open = state.open_spans.copy()
    state.open_spans.clear()
    calls = [span_id for span_id, one in still_open.items() if one.attributes.get(OPERATION) in MODEL_OPERATIONS]
    for name, span_ids in ((names.TASK_OPEN_SPANS, list(still_open)), (names.TASK_OPEN_CALLS, calls)):
        if span_ids:
            span.set_attribute(name, [f"{span_id:016x}" for span_id in span_ids[:_MAX_OPEN_SPANS_LISTED]])


@asynccontextmanager
async def _time_limit(seconds: float, message: str) -> AsyncIterator[None]:
    """Cancel the body when the time is up, and raise TimeoutError. This works on asyncio and trio, and so on anyio."""
    if current_trio_task() is not None:
        with sys.modules["trio"].move_on_after(seconds) as scope:
            yield
        if scope.cancelled_caught:
            raise TimeoutError(message)
        return
    try:
        async with asyncio.timeout(seconds) as deadline:
            yield
    except TimeoutError as error:
        if deadline.expired():
            error.args = (message,)
        raise


def _is_cancellation(error: object) -> bool:
    """True for asyncio's or trio's cancellation. A trio nursery raises its tasks' cancellations as a group."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_cancellation, error.exceptions))
    return isinstance(error, (asyncio.CancelledError, getattr(sys.modules.get("trio"), "Cancelled", ())))
