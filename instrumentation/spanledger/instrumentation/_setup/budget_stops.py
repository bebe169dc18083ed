"""Letting BudgetExceeded reach the application through libraries that would wrap it, retry it or hide it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

from spanledger.instrumentation._budgets.stops import (
    BudgetExceeded,
    find_budget_stop,
    is_watched,
    watching_stops,
)
from spanledger.instrumentation._shared import patches

_GENERATED_SDKS = ("openai", "anthropic", "groq", "together", "cerebras.cloud.sdk")
_LITELLM_MODULES = (
    "litellm.litellm_core_utils.exception_mapping_utils",
    "litellm.images.main",
    "litellm.main",
    "litellm",
)

_RETRY = "langchain_core.runnables.retry:RunnableRetry"
_FALLBACKS = "langchain_core.runnables:RunnableWithFallbacks"


def let_stops_through_sdks() -> None:
    """These libraries would take the meter's stop for a connection error, and try again."""
    by_module: dict[str, Callable[[ModuleType], None]] = {
        "botocore.httpsession": partial(_patch_botocore, "URLLib3Session"),
        "aiobotocore.httpsession": partial(_patch_botocore, "AIOHTTPSession"),
        **{f"{sdk}._base_client": _patch_generated_sdk for sdk in _GENERATED_SDKS},
        **dict.fromkeys(_LITELLM_MODULES, _patch_litellm),
        "litellm.litellm_core_utils.streaming_handler": _patch_litellm_streams,
        "litellm.litellm_core_utils.fallback_utils": _patch_litellm_fallbacks,
    }
    for module, patch in by_module.items():
        patches.on_import(module, patch)


def let_stops_through_langchain() -> None:
    """`with_retry` and `with_fallbacks` cannot recover from a stop, and must not delay or hide it."""
    waits = "with_retry waits between attempts that a budget stops"
    patches.wrap(f"{_RETRY}._sync_retrying", _without_retrying_stops, without_it=waits)
    patches.wrap(f"{_RETRY}._async_retrying", _without_retrying_stops, without_it=waits)
    hides = "with_fallbacks raises the first model's error where a budget stopped the next"
    patches.wrap(f"{_FALLBACKS}.invoke", patches.wrapper_within(_preferring_a_stop), without_it=hides)
    patches.wrap(f"{_FALLBACKS}.ainvoke", patches.wrapper_within(_preferring_a_stop, is_async=True), without_it=hides)


def _wrapped_by(library: ModuleType) -> str:
    return f"{library.__name__.partition('.')[0]} may wrap BudgetExceeded in an error of its own"


def _patch_generated_sdk(base_client: ModuleType) -> None:
    for client, is_async in ((base_client.SyncAPIClient, False), (base_client.AsyncAPIClient, True)):
        unwrap = patches.wrapper_within(_unwrapping_stops, is_async=is_async)
        patches.wrap((client, "request"), unwrap, without_it=_wrapped_by(base_client))
        if hasattr(client, "_sleep_for_retry"):
            patches.wrap((client, "_sleep_for_retry"), _unless_stopped, without_it=_wrapped_by(base_client))


def _patch_botocore(session_class: str, httpsession: ModuleType) -> None:
    unwrap = patches.wrapper_within(_unwrapping_stops, is_async=session_class == "AIOHTTPSession")
    patches.wrap((getattr(httpsession, session_class), "send"), unwrap, without_it=_wrapped_by(httpsession))


@contextmanager
def _unwrapping_stops(*_: object) -> Iterator[None]:
    with watching_stops():
        try:
            yield
        except Exception as error:
            if (stop := find_budget_stop(error)) and stop is not error and is_watched(stop):
                raise stop from None
            raise


def _unless_stopped(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """An SDK waits for its next try while it handles the last one's error."""
    if (stop := find_budget_stop(sys.exception())) and is_watched(stop):
        raise stop from None
    return wrapped(*args, **kwargs)


def _patch_litellm(module: ModuleType) -> None:
    """Each of these modules has its own name for the function that turns every error into one of LiteLLM's."""
    patches.wrap((module, "exception_type"), _unless_given_a_stop, without_it=_wrapped_by(module))


def _patch_litellm_streams(module: ModuleType) -> None:
    """Some streams send their request only when they are first read."""
    _patch_litellm(module)
    _raise_stops_given_to(module.CustomStreamWrapper, "_handle_stream_fallback_error")


def _patch_litellm_fallbacks(module: ModuleType) -> None:
    _raise_stops_given_to(module, "_all_attempts_failed")


def _raise_stops_given_to(owner: Any, name: str) -> None:
    if hasattr(owner, name):  # older releases of LiteLLM lack it
        without_it = "LiteLLM may wrap BudgetExceeded in an error of its own"
        patches.wrap((owner, name), _unless_given_a_stop, without_it=without_it)


def _unless_given_a_stop(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    for argument in (*args, *kwargs.values()):
        if stop := find_budget_stop(argument):
            raise stop from None
    return wrapped(*args, **kwargs)


def _without_retrying_stops(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    retrying = wrapped(*args, **kwargs)
    would_retry = retrying.retry
    retrying.retry = lambda state: not isinstance(state.outcome.exception(), BudgetExceeded) and would_retry(state)
    return retrying


@contextmanager
def _preferring_a_stop(*_: object) -> Iterator[None]:
    """Raise the stop if a budget stopped any fallback. When all fail, LangChain raises the first one's error."""
    with watching_stops() as stops:
        try:
            yield
        except Exception as error:
            if stops and not isinstance(error, BudgetExceeded):
                raise stops[-1]  # noqa: B904 (the first model's error stays as its context)
            raise
