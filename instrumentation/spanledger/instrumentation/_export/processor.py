"""The span processors. `ScopeLabeller` labels spans as they start, and `UsageSpanProcessor` also stores them."""

import atexit
import inspect
import os
import threading
import weakref
from collections import OrderedDict
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor

from spanledger.instrumentation._export.process_end import EXIT_WAIT_S, save_at_process_end
from spanledger.instrumentation._export.round_listener import OnRound
from spanledger.instrumentation._export.sdk_spans import attributes_of, opens_a_task, scope_of, span_data
from spanledger.instrumentation._export.writer import MAX_QUEUE_SPANS, SpanWriter, running_writers
from spanledger.instrumentation._shared.faults import contain_faults, logger
from spanledger.instrumentation._shared.runtime import content_from_environment, keep_latest, runtime
from spanledger.instrumentation._shared.scope import OpenTask, current_scope, labels_for_nested_tasks, labels_of
from spanledger.instrumentation._shared.span_text import content_by_span_id, error_by_span_id
from spanledger.ledger import BadInput, Ledger, StoreUnavailable
from spanledger.ledger import attributes as names
from spanledger.ledger.counters import Counters
from spanledger.ledger.dialects.producers.conventions import OPERATION
from spanledger.ledger.dialects.producers.registry import is_genai
from spanledger.ledger.dialects.stages.signs import may_show_usage
from spanledger.ledger.pricing.catalogue import find_provider
from spanledger.ledger.store import FilePath, Location, Store, default_prices

_LOCK_WAIT_S = 1.0
_OPEN_PATIENCE_S = 2.0
_MAX_AWAITED = 50_000
_MAX_RECENT = 1_024
_MAX_OPEN_SPANS = 100_000
_CONVERSATION_ID = "gen_ai.conversation.id"
_PARENT = "_spanledger_parent"

_open_spans: dict[int, tuple[OpenTask, dict[str, str]]] = {}
"""The task and labels of each span under way in a task. A child inherits them where the scope does not reach."""


class ScopeLabeller(SpanProcessor):
    """Labels each span with its run, session and task, so that it is filed even if its ancestors never arrive."""

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        with contain_faults("labelling a span"):
            own, parent = attributes_of(span), trace.get_current_span(parent_context)
            if isinstance(parent, ReadableSpan):
                setattr(span, _PARENT, weakref.ref(parent))
            if names.MARKER not in own and names.TASK_INHERITED not in own:
                labels = _labels_for(span, own, parent)
                span.set_attributes({name: value for name, value in labels.items() if name not in own})

    def on_end(self, span: ReadableSpan) -> None:
        if span.context and (entry := _open_spans.pop(span.context.span_id, None)):
            entry[0].open_spans.pop(span.context.span_id, None)

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return True


class UsageSpanProcessor(ScopeLabeller):
    """Feeds a ledger, for a provider that you build yourself. Its hooks only enqueue, and never raise."""

    def __init__(
        self,
        database: Location | None = None,
        *,
        content: bool | None = None,
        prices: FilePath | None = None,
        on_round: OnRound | None = None,
        max_queue_spans: int = MAX_QUEUE_SPANS,
    ) -> None:
        """Raises BadInput for a bad setting. A database that is only unavailable is opened when it is back."""
        if on_round is not None and (not callable(on_round) or inspect.iscoroutinefunction(on_round)):
            raise BadInput("on_round must be a plain function. It is called on a thread of spanledger's.")
        if not isinstance(max_queue_spans, int) or max_queue_spans < 1:
            raise BadInput(f"max_queue_spans must be a positive integer, not {max_queue_spans!r}.")
        content = content_from_environment() if content is None else content
        if not isinstance(content, bool):
            raise BadInput(f"content must be True or False, not {content!r}.")
        if not isinstance(prices, str | os.PathLike | None):
            raise BadInput(f"prices must be the path of a price file, not {prices!r}.")
        store = Store(database, prices=prices or default_prices(), lock_wait_s=_LOCK_WAIT_S, own_traces_only=True)
        self._store, self.ledger = store, Ledger(store)
        """The reading side of the same database."""
        try:
            is_open = bool(store.open(create=True, patience_s=_OPEN_PATIENCE_S))
        except StoreUnavailable as error:
            is_open = False
            logger.warning(
                "spanledger will keep spans in memory and retry, and no stored budget applies yet: %s", error
            )
        # This loads the price list. On the writer's thread, a fork could catch it half imported, and hang the child.
        find_provider("openai")
        runtime.prices = store.prices
        self._filter = _LedgerSpanFilter()
        self._writer = SpanWriter(
            store, is_open=is_open, content=content, on_round=on_round, max_queue_spans=max_queue_spans
        )
        running_writers.add(self._writer)
        self._keeps_content = content
        _running.add(self)
        _note_who_keeps_content()
        save_at_process_end()

    def on_end(self, span: ReadableSpan) -> None:
        with contain_faults("queueing a span"):
            super().on_end(span)
            for needed in self._filter.needed_with(span):
                span_id = needed.context.span_id if needed.context else 0
                data = span_data(needed, content_by_span_id.get(span_id))
                data.error_message = error_by_span_id.pop(span_id, None)
                self._writer.put(data)

    def force_flush(self, timeout_millis: float = 30_000) -> bool:
        """True only if all that has ended is stored, and nothing was dropped since the last flush."""
        return self._writer.flush(timeout_millis / 1000)

    def shutdown(self) -> None:
        _running.discard(self)
        _note_who_keeps_content()
        running_writers.discard(self._writer)
        self._writer.stop(EXIT_WAIT_S)

    @property
    def counters(self) -> Counters:
        return self._writer.counters()

    def _restart_in_child(self) -> None:
        self._filter = _LedgerSpanFilter()
        self._writer.store.reset_in_child()
        self._writer.start()


class _LedgerSpanFilter:
    """Picks the ended spans that the ledger needs: GenAI spans and their ancestors. Other traffic writes nothing."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a finalised generator can end a span in the middle of this
        self._awaited: OrderedDict[tuple[int, int], None] = OrderedDict()
        self._recent: OrderedDict[tuple[int, int], ReadableSpan] = OrderedDict()
        """Spans passed over, in case background work that they started turns out to be GenAI."""

    def needed_with(self, span: ReadableSpan) -> list[ReadableSpan]:
        """The span and those of its ancestors that were passed over earlier, or nothing if the span is not needed."""
        if span.context is None:
            return []
        attributes, key = attributes_of(span), (span.context.trace_id, span.context.span_id)
        wanted = opens_a_task(attributes) or is_genai(scope_of(span), attributes)
        if not wanted:
            events = (event.attributes or {} for event in span.events)
            wanted = may_show_usage(attributes, events, lost_some=span.dropped_attributes > 0)
        with self._lock:
            if self._awaited.pop(key, False) is False and not wanted:
                keep_latest(self._recent, key, span, _MAX_RECENT)
                return []
            needed = [span]
            while (parent := needed[-1].parent) and not parent.is_remote:
                key = (parent.trace_id, parent.span_id)
                if key not in self._recent:
                    keep_latest(self._awaited, key, None, _MAX_AWAITED)
                    break
                needed.append(self._recent.pop(key))
            return needed


def inherited_attribute(span: object, name: str) -> object:
    """The attribute of this span, or of the nearest of its ancestors that has it and is still in memory."""
    while isinstance(span, ReadableSpan):
        if (value := (span.attributes or {}).get(name)) is not None:
            return value
        span = (parent := getattr(span, _PARENT, None)) and parent()
    return None


def _labels_for(span: Span, own: dict[str, Any], parent: trace.Span) -> dict[str, Any]:
    scope, context, above = current_scope.get(), span.get_span_context(), parent.get_span_context()
    task, labels = scope.task, dict(labels_of(scope))
    within_task = labels
    if task is None or task.trace_id != context.trace_id:
        task, within_task = _open_spans.get(above.span_id, (None, {}))
        labels = within_task | labels
    added: dict[str, Any] = dict(labels)
    if names.SESSION_ID in labels:
        added[_CONVERSATION_ID] = labels[names.SESSION_ID]
    if task and names.TASK_ID not in own:
        # A block that was opened inside the task overrules its tags and its user.
        of_task = {name: within_task.get(name, value) for name, value in task.labels.items()}
        added |= {**of_task, names.TASK_INHERITED: True}
        if len(_open_spans) < _MAX_OPEN_SPANS:
            _open_spans[context.span_id] = (task, labels_for_nested_tasks(labels, of_task))
            task.open_spans[context.span_id] = span
    if isinstance(parent, ReadableSpan):
        # The ledger would learn these from the ancestor only when that ends, and never if the process is killed.
        for name in runtime.budgeted_attributes:
            if name not in added and (value := inherited_attribute(parent, name)) is not None:
                added[name] = value
        if nesting := _nesting_below(parent):
            added[names.NESTING] = nesting
    elif above.is_valid and not above.is_remote and not above.trace_flags.sampled:
        added[names.PARENT_UNRECORDED] = True
    return added


def _nesting_below(parent: ReadableSpan) -> str | None:
    """Whether a child of this span is in a tool or a sub-agent, which its ancestors would show only when they end."""
    attributes = attributes_of(parent)
    nesting, operation = attributes.get(names.NESTING), attributes.get(OPERATION)
    if nesting == "subagent" or (nesting == "tool" and operation == "invoke_agent"):
        return "subagent"
    return "tool" if nesting == "tool" or operation == "execute_tool" else None


_running: set[UsageSpanProcessor] = set()


def _note_who_keeps_content() -> None:
    runtime.keeps_content = any(processor._keeps_content for processor in list(_running))


def _shut_down_all() -> None:
    for processor in list(_running):
        processor.shutdown()


def _restart_all() -> None:
    for processor in _running:
        processor._restart_in_child()


atexit.register(_shut_down_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_all)
