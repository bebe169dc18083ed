"""Turning the instrumentor on if it is off, and mending it either way."""

import inspect
from collections.abc import Callable
from functools import cache, lru_cache, wraps
from importlib.util import find_spec
from typing import Any
from weakref import WeakKeyDictionary

from langchain_core.callbacks import BaseCallbackManager
from langchain_core.language_models import BaseChatModel, BaseLLM
from langchain_core.runnables import Runnable, RunnableBranch, RunnableWithFallbacks
from opentelemetry import trace
from opentelemetry.instrumentation import langchain as stock
from opentelemetry.instrumentation.langchain import (
    callback_handler,
    event_emitter,
    langgraph_utils,
    patch,
    span_utils,
    vendor_detection,
)
from opentelemetry.sdk.trace import TracerProvider

from spanledger.instrumentation._langchain.handler import MendedHandler
from spanledger.instrumentation._runtime import logger, runtime
from spanledger.instrumentation._streams import isolated, isolated_async


def install(provider: TracerProvider) -> None:
    # Constructing the singleton again would reset the options that the application gave it.
    instrumentor: Any = stock.LangchainInstrumentor._instance or stock.LangchainInstrumentor()
    _mend_modules()
    if not instrumentor.is_instrumented_by_opentelemetry:
        instrumentor.instrument(tracer_provider=_JoinedProvider())
    if (handler := _active_handler()) is None:
        logger.warning("The LangChain instrumentor did not start, so spanledger cannot see LangChain's calls.")
        return
    if (
        getattr(handler.tracer, "span_processor", provider._active_span_processor)
        is not provider._active_span_processor
    ):
        logger.warning("LangChain is traced by another provider. Pass that one to instrument(tracer_provider=...).")
    MendedHandler.adopt(handler)
    _wrap_streams()


class _JoinedProvider(trace.TracerProvider):
    """The instrumentor cannot be taken off again, so its tracer follows whichever provider we have joined."""

    def get_tracer(self, *args: Any, **kwargs: Any) -> Any:
        return _FollowingTracer(lru_cache(maxsize=1)(lambda provider: provider.get_tracer(*args, **kwargs)))


class _FollowingTracer:
    def __init__(self, tracer_of: Callable[[Any], trace.Tracer]) -> None:
        self._tracer_of = tracer_of

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tracer_of(runtime.provider), name)


def _active_handler() -> Any:
    handlers = BaseCallbackManager([]).inheritable_handlers
    return next((one for one in handlers if isinstance(one, callback_handler.TraceloopCallbackHandler)), None)


@cache
def _mend_modules() -> None:
    for module in (callback_handler, event_emitter, span_utils):
        module.should_send_prompts = runtime.exports_langchain_content  # type: ignore[attr-defined]
    langgraph_utils.extract_graph_structure = _once_for_each_graph(langgraph_utils.extract_graph_structure)
    # The instrumentor builds its table of vendors anew for each model call.
    detect = lru_cache(maxsize=64)(vendor_detection.detect_vendor_from_class)
    callback_handler.detect_vendor_from_class = detect  # type: ignore[attr-defined]
    patch.context_api = _QuietContext(patch.context_api)  # type: ignore[attr-defined, assignment]


def _once_for_each_graph(extract: Callable[[Any], Any]) -> Any:
    """The instrumentor draws the whole graph at every invocation, which takes longer than a step."""
    drawn: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
    return lambda graph: drawn[graph] if graph in drawn else drawn.setdefault(graph, extract(graph))


class _QuietContext:
    """The graph wrapper detaches when its stream ends, which logs an error if that is in another task.

    `isolated` restores the caller's context in any case.
    """

    def __init__(self, api: Any) -> None:
        self._api = api

    def __getattr__(self, name: str) -> Any:
        return getattr(self._api, name)

    def detach(self, token: Any) -> None:
        self._api.attach(token.old_value if isinstance(token.old_value, dict) else self._api.Context())


def _streams() -> list[tuple[Any, str]]:
    """The generators in which the instrumentor makes a span current."""
    owners: list[Any] = [BaseChatModel, BaseLLM, RunnableBranch, RunnableWithFallbacks]
    if find_spec("langgraph"):
        from langgraph.pregel import Pregel

        owners.append(Pregel)
    transforms = [(Runnable, "_transform_stream_with_config"), (Runnable, "_atransform_stream_with_config")]
    return [(owner, name) for owner in owners for name in ("stream", "astream")] + transforms


def _wrap_streams() -> None:
    for owner, name in _streams():
        method = inspect.getattr_static(owner, name)
        if not hasattr(method, "_is_isolated"):
            setattr(owner, name, _isolating(method, is_async=name.lstrip("_").startswith("a")))


def _isolating(method: Any, *, is_async: bool) -> Any:
    isolate: Any = isolated_async if is_async else isolated

    @wraps(method)
    def stream(self: Any, *args: Any, **kwargs: Any) -> Any:
        return isolate(method.__get__(self, type(self))(*args, **kwargs))

    stream._is_isolated = True  # type: ignore[attr-defined]
    return stream
