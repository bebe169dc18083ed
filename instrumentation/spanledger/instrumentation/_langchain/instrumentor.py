"""Turning the stock instrumentor on, in a way that can be undone."""

from collections.abc import Callable
from functools import lru_cache
from importlib import import_module
from typing import Any

from opentelemetry import trace

from spanledger.instrumentation._shared import patches
from spanledger.instrumentation._shared.proxies import Wrapper
from spanledger.instrumentation._shared.runtime import LANGCHAIN, runtime

CALLS_ARE_LOST = "LangChain's calls may not be recorded"


def find() -> Any:
    kind = import_module(LANGCHAIN).LangchainInstrumentor
    with patches.attempt(LANGCHAIN, without_it="any options that the application gave the instrumentor are reset"):
        if kind._instance:  # constructing the singleton again resets them
            return kind._instance
    return kind()


def turn_on(instrumentor: Any) -> None:
    """Its own `uninstrument` leaves every method patched, so it is made to patch through our registry."""
    package: Any = import_module(LANGCHAIN)
    own_wrap = None
    with patches.attempt(LANGCHAIN, without_it="LangChain is still traced after shutdown()"):
        patches.require(instrumentor, "_is_instrumented_by_opentelemetry")
        own_wrap, package.wrap_function_wrapper = package.wrap_function_wrapper, _wrap_through_registry
        patches.on_undo(instrumentor, lambda stopped: setattr(stopped, "_is_instrumented_by_opentelemetry", False))
    try:
        instrumentor.instrument(tracer_provider=_FollowingProvider())
    finally:
        if own_wrap:
            package.wrap_function_wrapper = own_wrap


def active_handler() -> Any:
    from langchain_core.callbacks import BaseCallbackManager

    for handler in BaseCallbackManager([]).inheritable_handlers:
        if any(kind.__module__.startswith(LANGCHAIN) for kind in type(handler).__mro__):
            return handler
    raise LookupError("the instrumentor did not start")


def _wrap_through_registry(module: str, name: str, wrapper: Wrapper) -> None:
    detail_is_lost = "LangChain's traces lack some detail, such as a graph's span or a request's trace header"
    adds_the_handler = module.startswith("langchain_core.")
    patches.wrap(f"{module}:{name}", wrapper, without_it=CALLS_ARE_LOST if adds_the_handler else detail_is_lost)


class _FollowingProvider(trace.TracerProvider):
    """The instrumentor takes its tracer once, and a later `instrument()` may join another provider."""

    def get_tracer(self, *args: Any, **kwargs: Any) -> Any:
        return _FollowingTracer(lru_cache(maxsize=1)(lambda provider: provider.get_tracer(*args, **kwargs)))


class _FollowingTracer:
    def __init__(self, tracer_of: Callable[[Any], trace.Tracer]) -> None:
        self._tracer_of = tracer_of

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tracer_of(runtime.provider), name)
