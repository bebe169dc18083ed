"""Turning the instrumentor on if it is off, and mending it either way."""

from collections.abc import Callable
from functools import lru_cache
from importlib.util import find_spec
from typing import Any
from weakref import WeakKeyDictionary

from opentelemetry.sdk.trace import TracerProvider

from spanledger.instrumentation._langchain import instrumentor
from spanledger.instrumentation._langchain.model_scope import nest_requests_under_models
from spanledger.instrumentation._langchain.recovery import let_stops_through
from spanledger.instrumentation._langchain.streams import isolate_streams, quieten_graph_streams
from spanledger.instrumentation._shared import patches
from spanledger.instrumentation._shared.faults import logger
from spanledger.instrumentation._shared.runtime import LANGCHAIN, runtime

_HANDLER = "the LangChain instrumentor's callback handler"


def patch_langchain(provider: TracerProvider) -> None:
    with patches.attempt(LANGCHAIN, without_it=instrumentor.CALLS_ARE_LOST):
        if not find_spec("langchain_core"):
            return
        stock = instrumentor.find()
        is_ours = not stock.is_instrumented_by_opentelemetry
        # Runs that are under way at shutdown keep the handler that we started, and it must not begin to export prompts.
        _keep_prompts_off_spans(permanent=is_ours)
        _spare_repeated_work()
        quieten_graph_streams()
        if is_ours:
            instrumentor.turn_on(stock)
            runtime.started_langchain = True
        handler = instrumentor.active_handler()
        _check_provider(handler, provider)
        _mend_handler(handler, permanent=is_ours)
    isolate_streams()
    nest_requests_under_models()
    let_stops_through()


def _keep_prompts_off_spans(*, permanent: bool) -> None:
    for module in ("callback_handler", "event_emitter", "span_utils"):
        patches.wrap(
            f"{LANGCHAIN}.{module}:should_send_prompts",
            lambda *_: runtime.exports_langchain_content(),
            without_it="LangChain's prompts and answers go on exported spans, unless TRACELOOP_TRACE_CONTENT is false",
            permanent=permanent,
        )


def _spare_repeated_work() -> None:
    drawn: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()

    def once_for_each_graph(draw: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        graph = args[0]
        return drawn[graph] if graph in drawn else drawn.setdefault(graph, draw(*args, **kwargs))

    patches.wrap(
        f"{LANGCHAIN}.langgraph_utils:extract_graph_structure",
        once_for_each_graph,
        without_it="a graph is drawn anew at each invocation, which takes longer than a step",
    )
    patches.wrap(
        f"{LANGCHAIN}.callback_handler:detect_vendor_from_class",
        lambda detect, _, args, kwargs: _remembered(detect, *args, **kwargs),
        without_it="the table of vendors is built anew for each model call, which takes a little time",
    )


@lru_cache(maxsize=64)
def _remembered(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _check_provider(handler: Any, provider: TracerProvider) -> None:
    with patches.attempt(_HANDLER, without_it="nothing warns if LangChain is traced by another provider"):
        ours = provider._active_span_processor
        if getattr(handler.tracer, "span_processor", ours) is not ours:
            logger.warning("LangChain is traced by another provider. Pass that one to instrument(tracer_provider=...).")


def _mend_handler(handler: Any, *, permanent: bool) -> None:
    with patches.attempt(
        _HANDLER,
        without_it="LangChain's calls lack their messages, cache writes, reasoning tokens and times to first token, "
        "and their cost may be wrong",
    ):
        from spanledger.instrumentation._langchain.handler import mend

        mend(handler, permanent=permanent)
