"""The whole ledger under any sampler, and ids that `random.seed` cannot repeat."""

import os
import random
from collections.abc import Sequence
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import Tracer, TracerProvider
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.trace.sampling import Decision, Sampler, SamplingResult
from opentelemetry.trace import Link, SpanKind, TraceState

from spanledger.instrumentation._runtime import SCOPE_NAME, current_scope
from spanledger.ledger.dialects.producers import is_genai

# The conventions name a span after its operation, for producers that set attributes only later.
_GENAI_NAMES = (
    "chat ",
    "generate_content ",
    "text_completion ",
    "embeddings ",
    "execute_tool ",
    "invoke_agent",
    "invoke_workflow",
)

_private_random = random.Random()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_private_random.seed)


class UnseededIds(RandomIdGenerator):
    def generate_span_id(self) -> int:
        return _private_random.getrandbits(64) or 1

    def generate_trace_id(self) -> int:
        return _private_random.getrandbits(128) or 1


class LedgerSampler(Sampler):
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
            self._scope == SCOPE_NAME
            or (task is not None and not task.ended)
            or is_genai(self._scope, attributes or {})
            or name.startswith(_GENAI_NAMES)
            or (parent.is_recording() and not parent.get_span_context().trace_flags.sampled)
        )
        return SamplingResult(Decision.RECORD_ONLY, attributes, result.trace_state) if wanted else result

    def get_description(self) -> str:
        return self._inner.get_description()


def adapt(provider: TracerProvider) -> None:
    """A tracer keeps the sampler and id generator that it was made with, so each one is adapted, old and new."""
    if type(provider.id_generator) is RandomIdGenerator:
        provider.id_generator = UnseededIds()
    make_tracer = provider.get_tracer

    def get_tracer(*args: Any, **kwargs: Any) -> trace.Tracer:
        return _adapted(make_tracer(*args, **kwargs))

    provider.get_tracer = get_tracer  # type: ignore[method-assign]
    for tracer in list(provider._tracers.values()):
        _adapted(tracer)


def _adapted(tracer: trace.Tracer) -> trace.Tracer:
    if isinstance(tracer, Tracer) and not isinstance(tracer.sampler, LedgerSampler):
        tracer.sampler = LedgerSampler(tracer.sampler, tracer._instrumentation_scope.name)
        if type(tracer.id_generator) is RandomIdGenerator:
            tracer.id_generator = UnseededIds()
    return tracer
