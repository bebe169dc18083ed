"""Letting a budget's stop through the libraries that would wrap it as a connection error and try again."""

from types import ModuleType
from typing import Any

from spanledger.instrumentation._meter import httpx_clients
from spanledger.instrumentation._meter.sending import admit, request_at
from spanledger.instrumentation._scopes.budgets import has_limits, stop_behind
from spanledger.instrumentation._shared import patches
from spanledger.instrumentation._shared.faults import contain_faults
from spanledger.instrumentation._shared.scope import current_scope

GENERATED_SDKS = ("openai", "anthropic", "groq", "together", "cerebras.cloud.sdk")
LITELLM_MODULES = (
    "litellm.litellm_core_utils.exception_mapping_utils",
    "litellm.images.main",
    "litellm.main",
    "litellm",
)


def _wrapped_by(library: ModuleType) -> str:
    return f"{library.__name__.partition('.')[0]} may wrap BudgetExceeded in an error of its own"


def patch_generated_sdk(base_client: ModuleType) -> None:
    """These build each attempt's request just outside the block in which they wrap errors."""

    def build(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        prepared = wrapped(*args, **kwargs)
        if request := httpx_clients.request_of(prepared) if has_limits(current_scope.get().budgets) else None:
            admit(request, prepared)
        return prepared

    patches.wrap((base_client.BaseClient, "_build_request"), build, without_it=_wrapped_by(base_client))


def patch_botocore(session_class: str, httpsession: ModuleType) -> None:
    def send(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args and has_limits(current_scope.get().budgets):
            request, prepared = None, args[0]
            with contain_faults("reading a request"):
                request = request_at(prepared.method, prepared.url, prepared.headers, prepared.body)
            if request:
                admit(request)
        return wrapped(*args, **kwargs)

    patches.wrap((getattr(httpsession, session_class), "send"), send, without_it=_wrapped_by(httpsession))


def patch_litellm(module: ModuleType) -> None:
    """Each of these modules has its own name for the function that turns every error into one of LiteLLM's."""
    patches.wrap((module, "exception_type"), _unless_given_a_stop, without_it=_wrapped_by(module))


def patch_litellm_streams(module: ModuleType) -> None:
    """Some streams send their request only when they are first read."""
    patch_litellm(module)
    _raise_stops_given_to(module.CustomStreamWrapper, "_handle_stream_fallback_error")


def patch_litellm_fallbacks(module: ModuleType) -> None:
    _raise_stops_given_to(module, "_all_attempts_failed")


def _raise_stops_given_to(owner: Any, name: str) -> None:
    if hasattr(owner, name):  # older releases have none
        without_it = "LiteLLM may wrap BudgetExceeded in an error of its own"
        patches.wrap((owner, name), _unless_given_a_stop, without_it=without_it)


def _unless_given_a_stop(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    for argument in (*args, *kwargs.values()):
        if stop := stop_behind(argument):
            raise stop from None
    return wrapped(*args, **kwargs)
