"""Labelling each span with its run, session and task, so that it is filed even if its ancestors never arrive."""

from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor

from spanledger.instrumentation._export.sdk_spans import attributes_of
from spanledger.instrumentation._shared.faults import contain_faults
from spanledger.instrumentation._shared.scope import OpenTask, current_scope, labels_of
from spanledger.ledger import attributes as names
from spanledger.ledger.dialects.producers.conventions import OPERATION

MAX_OPEN_SPANS = 100_000
_CONVERSATION_ID = "gen_ai.conversation.id"

_open: dict[int, tuple[OpenTask, dict[str, str]]] = {}
"""The task and labels of each span under way in a task. A child inherits them where the scope does not reach."""


class ScopeLabeller(SpanProcessor):
    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        with contain_faults("labelling a span"):
            own = attributes_of(span)
            if names.MARKER not in own and names.TASK_INHERITED not in own:
                labels = _labels_for(span, own, trace.get_current_span(parent_context))
                span.set_attributes({name: value for name, value in labels.items() if name not in own})

    def on_end(self, span: ReadableSpan) -> None:
        if span.context and (entry := _open.pop(span.context.span_id, None)):
            entry[0].open_spans.pop(span.context.span_id, None)

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return True


def _labels_for(span: Span, own: dict[str, Any], parent: trace.Span) -> dict[str, Any]:
    scope, context, above = current_scope.get(), span.get_span_context(), parent.get_span_context()
    task, labels = scope.task, dict(labels_of(scope))
    if task is None or task.trace_id != context.trace_id:
        task, inherited = _open.get(above.span_id, (None, {}))
        labels = inherited | labels
    added: dict[str, Any] = dict(labels)
    if names.SESSION_ID in labels:
        added[_CONVERSATION_ID] = labels[names.SESSION_ID]
    if task and names.TASK_ID not in own:
        added |= {**task.labels, names.TASK_INHERITED: True}
        if len(_open) < MAX_OPEN_SPANS:
            _open[context.span_id] = (task, labels)
            task.open_spans[context.span_id] = span
    if isinstance(parent, ReadableSpan):
        if nesting := _nesting_below(parent):
            added[names.NESTING] = nesting
    elif above.is_valid and not above.is_remote and not above.trace_flags.sampled:
        added[names.PARENT_UNRECORDED] = True
    return added


def _nesting_below(parent: ReadableSpan) -> str | None:
    """Says at once that a call is a sub-agent's, which its ancestors would show only when they end."""
    attributes = attributes_of(parent)
    nesting, operation = attributes.get(names.NESTING), attributes.get(OPERATION)
    if nesting == "subagent" or (nesting == "tool" and operation == "invoke_agent"):
        return "subagent"
    return "tool" if nesting == "tool" or operation == "execute_tool" else None
