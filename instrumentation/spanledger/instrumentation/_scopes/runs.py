"""`run` and `session`, which label the spans in them and are no span's parent."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Span

from spanledger.instrumentation._scopes.block import Block, make_current
from spanledger.instrumentation._scopes.budgets import Spending, limits_of, spend_of
from spanledger.instrumentation._scopes.open_blocks import BlockLevel
from spanledger.instrumentation._scopes.tags import check_tags_together, tag_attributes
from spanledger.instrumentation._scopes.tasks import status_after
from spanledger.instrumentation._shared.error_messages import TextInPlay, message_of
from spanledger.instrumentation._shared.faults import contain_faults
from spanledger.instrumentation._shared.runtime import runtime
from spanledger.instrumentation._shared.scope import current_scope
from spanledger.instrumentation._shared.span_attributes import as_label, exported_message, without_none
from spanledger.instrumentation._shared.spend import Budget, Spend
from spanledger.ledger import attributes as names
from spanledger.ledger.errors import BadInput
from spanledger.ledger.spans import ErrorMessage
from spanledger.ledger.text import label


@dataclass(frozen=True)
class Run(Spending):
    """The run under way."""

    run_id: str
    _spend: Spend = field(default_factory=Spend, repr=False, compare=False)


@dataclass(frozen=True)
class Session(Spending):
    """The session under way."""

    session_id: str
    _spend: Spend = field(default_factory=Spend, repr=False, compare=False)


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
    run_id = _required(id, "run")
    labels = {names.RUN_ID: run_id, **tag_attributes("run", tags)}
    limits = limits_of("run", run_id, max_cost, max_tokens)

    @contextmanager
    def enter() -> Iterator[Run]:
        outer = current_scope.get()
        check_tags_together(outer.labels, outer.task.labels if outer.task else {}, labels)
        code = default_diagnostic_code or outer.default_diagnostic_code
        identity = {names.RUN_ID: run_id, names.RUN_EXECUTION_ID: os.urandom(8).hex()}
        start = emit_marker("run_start", identity)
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
            emit_marker("run_end", {**identity, names.RUN_STATUS: status}, start, failure)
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
    session_id = _required(id, "session")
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


def emit_marker(
    kind: str, attributes: dict[str, Any], after: Span | None = None, failure: BaseException | None = None
) -> Span:
    """A short span that carries news over OTLP and gives no usage row."""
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
        found, with_text = message_of(error, TextInPlay(is_whole=False)), bool(runtime.export_content)
        forms = (": ".join(filter(None, (type(error).__name__, form))) for form in (found.whole, found.without_values))
        exported = exported_message(span, ErrorMessage(*forms), with_text=with_text)
        span.set_attributes({names.RUN_ERROR_MESSAGE: exported, names.ERROR_WITHOUT_VALUES: not with_text})


def _required(given: object, what: str) -> str:
    if callable(given) or not (text := as_label(given)):
        raise BadInput(f'A {what} needs an id, as in {what}("my-{what}").')
    return text
