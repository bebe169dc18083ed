"""Turning the stock instrumentor on if it is off, in a way that can be undone, and patching it either way."""

from collections.abc import Callable
from functools import lru_cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from weakref import WeakKeyDictionary

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

from spanledger.instrumentation._langchain.current_spans import (
    isolate_streams,
    nest_requests_under_models,
    quieten_graph_streams,
)
from spanledger.instrumentation._shared import patches
from spanledger.instrumentation._shared.faults import logger
from spanledger.instrumentation._shared.patches import Wrapper
from spanledger.instrumentation._shared.runtime import LANGCHAIN, runtime

_CALLS_ARE_LOST = "LangChain's calls may not be recorded"
_HANDLER = "the LangChain instrumentor's callback handler"


def patch_langchain(provider: TracerProvider) -> None:
    with patches.skip_on_error(LANGCHAIN, without_it=_CALLS_ARE_LOST):
        if not find_spec("langchain_core"):
            return
        stock = _find_instrumentor()
        is_ours = not stock.is_instrumented_by_opentelemetry
        # Runs that are under way at shutdown keep the handler that we started, and it must not begin to export prompts.
        _keep_prompts_off_spans(permanent=is_ours)
        _cache_repeated_work()
        quieten_graph_streams()
        if is_ours:
            _turn_on(stock)
            runtime.started_langchain = True
        handler = _active_handler()
        _check_provider(handler, provider)
        _extend_handler(handler, permanent=is_ours)
    isolate_streams()
    nest_requests_under_models()


def _find_instrumentor() -> Any:
    kind = import_module(LANGCHAIN).LangchainInstrumentor
    with patches.skip_on_error(
        LANGCHAIN, without_it="any options that the application gave the instrumentor are reset"
    ):
        if kind._instance:  # constructing the singleton again resets them
            return kind._instance
    return kind()


def _turn_on(instrumentor: Any) -> None:
    """Start the instrumentor, with its patches in our registry. Its own `uninstrument` leaves every method patched."""
    package: Any = import_module(LANGCHAIN)
    own_wrap = None
    with patches.skip_on_error(LANGCHAIN, without_it="LangChain is still traced after shutdown()"):
        patches.require(instrumentor, "_is_instrumented_by_opentelemetry")
        own_wrap, package.wrap_function_wrapper = package.wrap_function_wrapper, _wrap_through_registry
        patches.on_undo(instrumentor, lambda stopped: setattr(stopped, "_is_instrumented_by_opentelemetry", False))
    try:
        instrumentor.instrument(tracer_provider=_FollowingProvider())
    finally:
        if own_wrap:
            package.wrap_function_wrapper = own_wrap


def _wrap_through_registry(module: str, name: str, wrapper: Wrapper) -> None:
    detail_is_lost = "LangChain's traces lack some detail, such as a graph's span or a request's trace header"
    adds_the_handler = module.startswith("langchain_core.")
    patches.wrap(f"{module}:{name}", wrapper, without_it=_CALLS_ARE_LOST if adds_the_handler else detail_is_lost)


def _active_handler() -> Any:
    from langchain_core.callbacks import BaseCallbackManager

    for handler in BaseCallbackManager([]).inheritable_handlers:
        if any(kind.__module__.startswith(LANGCHAIN) for kind in type(handler).__mro__):
            return handler
    raise LookupError("the instrumentor did not start")


def _keep_prompts_off_spans(*, permanent: bool) -> None:
    for module in ("callback_handler", "event_emitter", "span_utils"):
        patches.wrap(
            f"{LANGCHAIN}.{module}:should_send_prompts",
            lambda *_: runtime.exports_langchain_content(),
            without_it="LangChain's prompts and answers go on exported spans, unless TRACELOOP_TRACE_CONTENT is false",
            permanent=permanent,
        )


def _cache_repeated_work() -> None:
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
    with patches.skip_on_error(_HANDLER, without_it="nothing warns if LangChain is traced by another provider"):
        ours = provider._active_span_processor
        if getattr(handler.tracer, "span_processor", ours) is not ours:
            logger.warning("LangChain is traced by another provider. Pass that one to instrument(tracer_provider=...).")


def _extend_handler(handler: Any, *, permanent: bool) -> None:
    with patches.skip_on_error(
        _HANDLER,
        without_it="LangChain's calls lack their messages, cache writes, reasoning tokens and times to first token, "
        "and their cost may be wrong",
    ):
        from spanledger.instrumentation._langchain.handler import extend_handler

        extend_handler(handler, permanent=permanent)


class _FollowingProvider(trace.TracerProvider):
    """Follows our current provider.

    The instrumentor takes its tracer once, but `instrument()` may later join another.
    """

    def get_tracer(self, *args: Any, **kwargs: Any) -> Any:
        return _FollowingTracer(lru_cache(maxsize=1)(lambda provider: provider.get_tracer(*args, **kwargs)))


class _FollowingTracer:
    def __init__(self, tracer_of: Callable[[Any], trace.Tracer]) -> None:
        self._tracer_of = tracer_of

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tracer_of(runtime.provider), name)
