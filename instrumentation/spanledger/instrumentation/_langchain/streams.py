"""The generators in which the instrumentor makes a span current, and would leave it so between items."""

from functools import partial
from typing import Any

from spanledger.instrumentation._langchain.model_scope import CHAT_MODEL, TEXT_MODEL, begin_model_stream
from spanledger.instrumentation._scopes.isolated_streams import isolated, isolated_async
from spanledger.instrumentation._shared import patches
from spanledger.instrumentation._shared.runtime import LANGCHAIN

_RUNNABLES = "langchain_core.runnables"
# Each class, with the name of its stream and that of its async stream.
_STREAMS = (
    (f"{_RUNNABLES}:RunnableBranch", "stream", "astream"),
    (f"{_RUNNABLES}:RunnableWithFallbacks", "stream", "astream"),
    ("langgraph.pregel:Pregel", "stream", "astream"),
    (f"{_RUNNABLES}:Runnable", "_transform_stream_with_config", "_atransform_stream_with_config"),
    (CHAT_MODEL, "stream", "astream"),
    (TEXT_MODEL, "stream", "astream"),
)


def isolate_streams() -> None:
    without_it = "calls made during or after an unfinished LangChain stream may be filed under that stream"
    for owner, stream, async_stream in _STREAMS:
        begin = begin_model_stream if owner in (CHAT_MODEL, TEXT_MODEL) else None
        patches.wrap(f"{owner}.{stream}", partial(_isolate, isolated, begin), without_it=without_it)
        patches.wrap(f"{owner}.{async_stream}", partial(_isolate, isolated_async, begin), without_it=without_it)


def _isolate(isolate: Any, begin: Any, stream: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return isolate(stream(*args, **kwargs), begin)


def quieten_graph_streams() -> None:
    patches.replace(
        f"{LANGCHAIN}.patch:context_api",
        lambda api: api if isinstance(api, _QuietContext) else _QuietContext(api),
        without_it="OpenTelemetry logs an error when a graph's stream ends in another asyncio task",
    )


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
