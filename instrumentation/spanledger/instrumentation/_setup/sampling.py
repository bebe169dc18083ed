"""The whole ledger under any sampler, and ids that `random.seed` cannot repeat."""

import os
import random
from collections.abc import Sequence
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import Tracer, TracerProvider
from opentelemetry.sdk.trace.id_generator import IdGenerator, RandomIdGenerator
from opentelemetry.sdk.trace.sampling import Decision, Sampler, SamplingResult
from opentelemetry.trace import Link, SpanKind, TraceState

from spanledger.instrumentation._shared import patches
from spanledger.instrumentation._shared.runtime import TRACER_NAME
from spanledger.instrumentation._shared.scope import current_scope
from spanledger.ledger.dialects.convention import MODEL_SPAN_NAMES
from spanledger.ledger.dialects.producers import is_genai

# The conventions name a span after its operation, for producers that set attributes only later.
_GENAI_NAMES = (*MODEL_SPAN_NAMES, "execute_tool ", "invoke_agent", "invoke_workflow")

_SAMPLER_DECIDES = "calls that the application's sampler drops are not recorded"
_IDS_MAY_REPEAT = "calls can be lost where random.seed() repeats their ids"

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
            self._scope == TRACER_NAME
            or (task is not None and not task.ended)
            or is_genai(self._scope, attributes or {})
            or name.startswith(_GENAI_NAMES)
            or (parent.is_recording() and not parent.get_span_context().trace_flags.sampled)
        )
        return SamplingResult(Decision.RECORD_ONLY, attributes, result.trace_state) if wanted else result

    def get_description(self) -> str:
        return self._inner.get_description()


def patch_sampling(provider: TracerProvider) -> None:
    """A tracer keeps the sampler and id generator that it was made with, so each one is patched, old and new."""
    patches.replace((provider, "id_generator"), _unseeded, without_it=_IDS_MAY_REPEAT)
    patches.wrap((provider, "get_tracer"), _get_tracer, without_it=f"{_SAMPLER_DECIDES}, and {_IDS_MAY_REPEAT}")
    with patches.attempt(
        (provider, "_tracers"),
        without_it=f"for tracers made before instrument(), {_SAMPLER_DECIDES}, and {_IDS_MAY_REPEAT}",
    ):
        for tracer in list(provider._tracers.values()):
            _patched(tracer)


def _get_tracer(get_tracer: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> trace.Tracer:
    return _patched(get_tracer(*args, **kwargs))


def _patched(tracer: trace.Tracer) -> trace.Tracer:
    if isinstance(tracer, Tracer) and not isinstance(getattr(tracer, "sampler", None), LedgerSampler):
        patches.replace(
            (tracer, "sampler"),
            lambda sampler: LedgerSampler(sampler, tracer._instrumentation_scope.name),
            without_it=_SAMPLER_DECIDES,
        )
        patches.replace((tracer, "id_generator"), _unseeded, without_it=_IDS_MAY_REPEAT)
    return tracer


def _unseeded(generator: IdGenerator) -> IdGenerator:
    """Not `type()`, which would not see through the proxy that an earlier patch left in a tracer."""
    return UnseededIds() if generator.__class__ is RandomIdGenerator else generator
