"""Joining the application's tracer provider, or making one, and fitting it with our processor, sampler and ids."""

import os
import random
from collections.abc import Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor, Tracer, TracerProvider
from opentelemetry.sdk.trace.id_generator import IdGenerator, RandomIdGenerator
from opentelemetry.sdk.trace.sampling import Decision, Sampler, SamplingResult
from opentelemetry.trace import Link, SpanKind, TraceState

from spanledger.instrumentation._export import process_end, text_filter
from spanledger.instrumentation._export.exporters import ExporterMonitor, processors_from_environment
from spanledger.instrumentation._export.processor import ScopeLabeller
from spanledger.instrumentation._meter import other_producers
from spanledger.instrumentation._shared import patches
from spanledger.instrumentation._shared.faults import contain_faults, logger
from spanledger.instrumentation._shared.runtime import TRACER_NAME, runtime
from spanledger.instrumentation._shared.scope import current_scope
from spanledger.ledger.dialects.producers.conventions import MODEL_SPAN_NAMES
from spanledger.ledger.dialects.producers.registry import is_genai
from spanledger.ledger.errors import BadInput

# The conventions name a span after its operation, for producers that set attributes only later.
_GENAI_NAMES = (*MODEL_SPAN_NAMES, "execute_tool ", "invoke_agent", "invoke_workflow")
_SAMPLER_DECIDES = "calls that the application's sampler drops are not recorded"
_IDS_MAY_REPEAT = "calls can be lost where random.seed() repeats their ids"

_private_random = random.Random()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_private_random.seed)


class _ProcessorSlot(SpanProcessor):
    """Our one processor on a provider. A provider cannot remove a processor, so we change what this one holds."""

    def __init__(self, provider: TracerProvider) -> None:
        self.processor: SpanProcessor = ScopeLabeller()
        self.exporters = ExporterMonitor(partial(_other_processors, provider._active_span_processor))
        self._exporter_is_ours = provider in _made_here
        self._is_watching = False

    def save_at_process_end(self) -> None:
        process_end.save_at_process_end()
        if not self._is_watching:
            self._is_watching = True
            patches.on_undo(self, _ProcessorSlot._stop_watching)

    def _stop_watching(self) -> None:
        self._is_watching = False
        self.exporters.stop_watching()

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        self.processor.on_start(span, parent_context)
        with contain_faults("following a task's text"):
            text_filter.span_started(span, parent_context)
        if self._is_watching and type(self.processor) is ScopeLabeller:
            self.exporters.watch_for_losses()
        if runtime.meter:
            with contain_faults("noting a span for the meter"):
                other_producers.span_started(span)

    def _on_ending(self, span: Span) -> None:
        """The SDK calls this at the last moment before any processor's exporter sees the span."""
        with contain_faults("keeping text off an exported span"):
            text_filter.span_ending(span, with_langchain=self._is_watching or runtime.started_langchain)

    def on_end(self, span: ReadableSpan) -> None:
        if runtime.meter:
            with contain_faults("pairing a span with its request"):
                other_producers.span_ended(span)
        self.processor.on_end(span)
        # With a ledger in this process, the application's own exporters are its own business.
        if self._is_watching and (self._exporter_is_ours or type(self.processor) is ScopeLabeller):
            self.exporters.span_ended()

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return self.processor.force_flush(timeout_millis)

    def shutdown(self) -> None:
        self._stop_watching()
        self.processor.shutdown()


_slots: WeakKeyDictionary[TracerProvider, _ProcessorSlot] = WeakKeyDictionary()
_made_here: WeakSet[TracerProvider] = WeakSet()


def find_provider(given: trace.TracerProvider | None) -> TracerProvider:
    """The given provider or else the global one, which is made if the application has set none."""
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


def slot_of(provider: TracerProvider) -> _ProcessorSlot:
    if provider not in _slots:
        if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
            logger.warning("OTEL_SDK_DISABLED is set, so there are no spans and spanledger records nothing.")
        _slots[provider] = _ProcessorSlot(provider)
        provider.add_span_processor(_slots[provider])
    _slots[provider].save_at_process_end()
    return _slots[provider]


def patch_sampling(provider: TracerProvider) -> None:
    """Record every call under any sampler, and with unique ids.

    A tracer keeps the sampler and id generator that it was made with, so each tracer is patched, old and new.
    """
    patches.replace((provider, "id_generator"), _unseeded, without_it=_IDS_MAY_REPEAT)
    patches.wrap((provider, "get_tracer"), _get_tracer, without_it=f"{_SAMPLER_DECIDES}, and {_IDS_MAY_REPEAT}")
    with patches.skip_on_error(
        (provider, "_tracers"),
        without_it=f"for tracers made before instrument(), {_SAMPLER_DECIDES}, and {_IDS_MAY_REPEAT}",
    ):
        for tracer in list(provider._tracers.values()):
            _patch_tracer(tracer)


class _UnseededIds(RandomIdGenerator):
    """Ids that `random.seed` cannot repeat."""

    def generate_span_id(self) -> int:
        return _private_random.getrandbits(64) or 1

    def generate_trace_id(self) -> int:
        return _private_random.getrandbits(128) or 1


class _LedgerSampler(Sampler):
    """Records the tasks and GenAI work that the application's sampler drops. Exporters still skip those spans."""

    def __init__(self, inner: Sampler, scope: str) -> None:
        self._inner, self._scope = inner, scope

    def should_sample(
        self,
        parent_context: Context | None,
        trace_id: int,
        name: str,
        kind: SpanKind | None = None,
        attributes: Any = None,
        links: Sequence[Link] | None = None,
        trace_state: TraceState | None = None,
    ) -> SamplingResult:
        result = self._inner.should_sample(parent_context, trace_id, name, kind, attributes, links)
        if result.decision is not Decision.DROP:
            return result
        task, parent = current_scope.get().task, trace.get_current_span(parent_context)
        wanted = (
            self._scope == TRACER_NAME
            or (task is not None and not task.ended)
            or is_genai(self._scope, attributes or {})
            or name.startswith(_GENAI_NAMES)
            or (parent.is_recording() and not parent.get_span_context().trace_flags.sampled)
        )
        return SamplingResult(Decision.RECORD_ONLY, attributes, result.trace_state) if wanted else result

    def get_description(self) -> str:
        return self._inner.get_description()


def _other_processors(all_processors: Any) -> list[SpanProcessor]:
    return [one for one in all_processors._span_processors if not isinstance(one, _ProcessorSlot)]


def _get_tracer(get_tracer: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> trace.Tracer:
    return _patch_tracer(get_tracer(*args, **kwargs))


def _patch_tracer(tracer: trace.Tracer) -> trace.Tracer:
    if isinstance(tracer, Tracer) and not isinstance(getattr(tracer, "sampler", None), _LedgerSampler):
        patches.replace(
            (tracer, "sampler"),
            lambda sampler: _LedgerSampler(sampler, tracer._instrumentation_scope.name),
            without_it=_SAMPLER_DECIDES,
        )
        patches.replace((tracer, "id_generator"), _unseeded, without_it=_IDS_MAY_REPEAT)
    return tracer


def _unseeded(generator: IdGenerator) -> IdGenerator:
    """Swaps the SDK's default id generator for one that `random.seed()` cannot make repeat. Any other is kept."""
    # `type()` would not see through the proxy that an earlier patch left.
    return _UnseededIds() if generator.__class__ is RandomIdGenerator else generator
