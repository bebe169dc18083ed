"""Keeping the right span current while LangChain works.

A model's span must be current while the model works, so that its SDK's spans and the meter's lie beneath it. The
instrumentor never makes it so, since a callback cannot know in which context the run will end. In streams it has the
opposite fault: it makes a span current in a generator, and would leave it so between items.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any
from uuid import UUID

from opentelemetry import context as otel_context
from opentelemetry import trace

from spanledger.instrumentation._budgets.stops import BudgetExceeded, check_budgets
from spanledger.instrumentation._scopes.blocks import isolated, isolated_async
from spanledger.instrumentation._scopes.open_calls import OpenCall, close_with_span, context_with_call, is_innermost
from spanledger.instrumentation._shared import patches
from spanledger.instrumentation._shared.patches import Wrapper
from spanledger.instrumentation._shared.runtime import LANGCHAIN

_CHAT_MODEL = "langchain_core.language_models:BaseChatModel"
_TEXT_MODEL = "langchain_core.language_models:BaseLLM"

_RUNNABLES = "langchain_core.runnables"

# Each class, with the name of its stream and that of its async stream.
_STREAMS = (
    (f"{_RUNNABLES}:RunnableBranch", "stream", "astream"),
    (f"{_RUNNABLES}:RunnableWithFallbacks", "stream", "astream"),
    ("langgraph.pregel:Pregel", "stream", "astream"),
    (f"{_RUNNABLES}:Runnable", "_transform_stream_with_config", "_atransform_stream_with_config"),
    (_CHAT_MODEL, "stream", "astream"),
    (_TEXT_MODEL, "stream", "astream"),
)

_NOT_NESTED = "LangChain's calls and the requests that they make are matched only by their times and counts"
_NOT_STOPPED = "budgets stop only those of LangChain's calls that the meter sees"
_STREAM_AWAITS_ITS_SPAN = otel_context.create_key("spanledger-model-stream")

_model_runs: dict[UUID | None, tuple[trace.Span, OpenCall]] = {}


def model_started(run_id: UUID, span: trace.Span) -> None:
    _model_runs[run_id] = span, OpenCall(getattr(span, "attributes", {}).get("gen_ai.request.model"))
    if otel_context.get_value(_STREAM_AWAITS_ITS_SPAN):  # a stream's own context needs no restoring
        otel_context.attach(otel_context.set_value(_STREAM_AWAITS_ITS_SPAN, False))
        _make_current(run_id)


def model_ended(run_id: UUID) -> None:
    if found := _model_runs.pop(run_id, None):
        close_with_span(found[1], found[0])


def nest_requests_under_models() -> None:
    patches.wrap(f"{_CHAT_MODEL}._generate_with_cache", patches.wrapper_within(_generating), without_it=_NOT_NESTED)
    patches.wrap(
        f"{_CHAT_MODEL}._agenerate_with_cache",
        patches.wrapper_within(_generating, is_async=True),
        without_it=_NOT_NESTED,
    )
    patches.wrap(f"{_TEXT_MODEL}._generate_helper", _complete, without_it=_NOT_NESTED)
    patches.wrap(f"{_TEXT_MODEL}._agenerate_helper", _complete_async, without_it=_NOT_NESTED)
    # LangChain calls this only once its cache has missed, and an answer from the cache is free.
    patches.wrap(f"{_CHAT_MODEL}._should_stream", _after_checking_budgets, without_it=_NOT_STOPPED)
    with patches.skip_on_error(_CHAT_MODEL, without_it=_NOT_NESTED):
        if not find_spec("langchain_core"):
            return
        from langchain_core.language_models import BaseChatModel

        for name, isolate in (("_iter_v2_events", isolated), ("_aiter_v2_events", isolated_async)):
            if hasattr(BaseChatModel, name):  # older releases have no such stream
                patches.wrap((BaseChatModel, name), _event_stream(isolate), without_it=_NOT_NESTED)


def isolate_streams() -> None:
    without_it = "calls made during or after an unfinished LangChain stream may be filed under that stream"
    for owner, stream, async_stream in _STREAMS:
        begin = _begin_model_stream if owner in (_CHAT_MODEL, _TEXT_MODEL) else None
        patches.wrap(f"{owner}.{stream}", partial(_isolate, isolated, begin), without_it=without_it)
        patches.wrap(f"{owner}.{async_stream}", partial(_isolate, isolated_async, begin), without_it=without_it)


def quieten_graph_streams() -> None:
    patches.replace(
        f"{LANGCHAIN}.patch:context_api",
        lambda api: api if isinstance(api, _QuietContext) else _QuietContext(api),
        without_it="OpenTelemetry logs an error when a graph's stream ends in another asyncio task",
    )


def _begin_model_stream() -> None:
    check_budgets()
    otel_context.attach(otel_context.set_value(_STREAM_AWAITS_ITS_SPAN, True))


def _make_current(run_id: UUID | None) -> None:
    if found := _model_runs.get(run_id):
        otel_context.attach(context_with_call(found[1], trace.set_span_in_context(found[0])))


@contextmanager
def _working_for(run_manager: Any) -> Iterator[None]:
    outside = otel_context.get_current()
    _make_current(getattr(run_manager, "run_id", None))
    try:
        yield
    finally:
        otel_context.attach(outside)


def _generating(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> AbstractContextManager[None]:
    return _working_for(kwargs.get("run_manager"))


def _run_managers(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The run manager of each prompt of a text model's request. The first gets the request's usage."""
    return args[2] if len(args) > 2 else kwargs.get("run_managers", ())


def _complete(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    managers = _run_managers(args, kwargs)
    try:
        check_budgets()
    except BudgetExceeded as stop:
        for manager in managers:
            manager.on_llm_error(stop)
        raise
    with _working_for(next(iter(managers), None)):
        return wrapped(*args, **kwargs)


async def _complete_async(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    managers = _run_managers(args, kwargs)
    try:
        check_budgets()
    except BudgetExceeded as stop:
        for manager in managers:
            await manager.on_llm_error(stop)
        raise
    with _working_for(next(iter(managers), None)):
        return await wrapped(*args, **kwargs)


def _after_checking_budgets(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    check_budgets()
    return wrapped(*args, **kwargs)


def _event_stream(isolate: Any) -> Wrapper:
    def wrapper(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        run_id = getattr(kwargs.get("run_manager"), "run_id", None)
        if run_id in _model_runs and is_innermost(_model_runs[run_id][1]):
            check_budgets()
            return wrapped(*args, **kwargs)

        def begin() -> None:
            check_budgets()
            _make_current(run_id)

        return isolate(wrapped(*args, **kwargs), begin)

    return wrapper


def _isolate(isolate: Any, begin: Any, stream: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return isolate(stream(*args, **kwargs), begin)


class _QuietContext:
    """OpenTelemetry's context API, with a `detach` that logs no error.

    The instrumentor's graph wrapper detaches when its stream ends, which may be in another asyncio task. `isolated`
    restores the caller's context in any case.
    """

    def __init__(self, api: Any) -> None:
        self._api = api

    def __getattr__(self, name: str) -> Any:
        return getattr(self._api, name)

    def detach(self, token: Any) -> None:
        self._api.attach(token.old_value if isinstance(token.old_value, dict) else self._api.Context())
