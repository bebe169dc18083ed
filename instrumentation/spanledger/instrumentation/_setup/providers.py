"""Joining the application's tracer provider, or making one."""

import os
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor, TracerProvider

from spanledger.instrumentation._export import process_end, text_filter
from spanledger.instrumentation._export.exporters import ExportedSpans, processors_from_environment
from spanledger.instrumentation._export.labelling import ScopeLabeller
from spanledger.instrumentation._meter import other_producers
from spanledger.instrumentation._shared import patches
from spanledger.instrumentation._shared.faults import contain_faults, logger
from spanledger.instrumentation._shared.runtime import runtime
from spanledger.ledger.errors import BadInput


class ProcessorSlot(SpanProcessor):
    """A provider cannot remove a processor, so it gets this one for good, and we change what it holds."""

    def __init__(self, provider: TracerProvider) -> None:
        self.processor: SpanProcessor = ScopeLabeller()
        self.exported = ExportedSpans(partial(_other_processors, provider._active_span_processor))
        self._exporter_is_ours = provider in _made_here
        self._is_watching = False

    def watch_for_the_end(self) -> None:
        process_end.watch_for_the_end()
        if not self._is_watching:
            self._is_watching = True
            patches.on_undo(self, ProcessorSlot._stop_watching)

    def _stop_watching(self) -> None:
        self._is_watching = False
        self.exported.stop_watching()

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        self.processor.on_start(span, parent_context)
        with contain_faults("following a task's text"):
            text_filter.span_started(span, parent_context)
        if self._is_watching and type(self.processor) is ScopeLabeller:
            self.exported.watch_for_losses()
        if runtime.meter:
            with contain_faults("noting a span for the meter"):
                other_producers.span_started(span)

    def _on_ending(self, span: Span) -> None:
        """The last moment before any processor's exporter sees the span."""
        with contain_faults("keeping text off an exported span"):
            text_filter.span_ending(span, with_langchain=self._is_watching or runtime.started_langchain)

    def on_end(self, span: ReadableSpan) -> None:
        if runtime.meter:
            with contain_faults("pairing a span with its request"):
                other_producers.span_ended(span)
        self.processor.on_end(span)
        # With a ledger in this process, the application's own exporters are its own business.
        if self._is_watching and (self._exporter_is_ours or type(self.processor) is ScopeLabeller):
            self.exported.add_one()

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return self.processor.force_flush(timeout_millis)

    def shutdown(self) -> None:
        self._stop_watching()
        self.processor.shutdown()


_slots: WeakKeyDictionary[TracerProvider, ProcessorSlot] = WeakKeyDictionary()
_made_here: WeakSet[TracerProvider] = WeakSet()


def find_provider(given: trace.TracerProvider | None) -> TracerProvider:
    provider = given or trace.get_tracer_provider()
    # Logfire, for one, sets a proxy that holds the SDK's provider.
    for candidate in (provider, getattr(provider, "provider", None)):
        if isinstance(candidate, TracerProvider):
            return candidate
    if not isinstance(provider, trace.ProxyTracerProvider):
        raise BadInput(
            f"The tracer provider is a {type(provider).__name__}, but spanledger needs the SDK's TracerProvider."
        )
    made = TracerProvider()
    for processor in processors_from_environment():
        made.add_span_processor(processor)
    _made_here.add(made)
    trace.set_tracer_provider(made)
    return made


def slot_in(provider: TracerProvider) -> ProcessorSlot:
    if provider not in _slots:
        if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
            logger.warning("OTEL_SDK_DISABLED is set, so there are no spans and spanledger records nothing.")
        _slots[provider] = ProcessorSlot(provider)
        provider.add_span_processor(_slots[provider])
    _slots[provider].watch_for_the_end()
    return _slots[provider]


def _other_processors(all_processors: Any) -> list[SpanProcessor]:
    return [one for one in all_processors._span_processors if not isinstance(one, ProcessorSlot)]
