"""The requests that LiteLLM sends from compiled code, past every HTTP client. Only their results can be seen."""

import inspect
from types import ModuleType
from typing import Any

import msgspec

from spanledger.instrumentation._meter.attempt import Attempt
from spanledger.instrumentation._meter.endpoints import ModelRequest
from spanledger.instrumentation._meter.sending import begin_attempt, begin_attempt_async
from spanledger.instrumentation._shared import patches
from spanledger.instrumentation._shared.faults import contain_faults
from spanledger.instrumentation._shared.runtime import runtime
from spanledger.ledger.dialects.values import mapping
from spanledger.ledger.text import label

_OPERATIONS = {
    **dict.fromkeys(("chat_completions", "messages", "responses", "ocr"), "chat"),
    **{name: name for name in ("embeddings", "transcription")},
}


def patch(bridge: ModuleType) -> None:
    not_counted = "the requests that LiteLLM sends from compiled code are not metered, and budgets do not stop them"
    patches.wrap((bridge, "_attempt_native"), _send, without_it=not_counted)
    patches.wrap((bridge, "_aattempt_native"), _send_async, without_it=not_counted)


def _send(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not ((request := _request_in(args)) and (attempt := begin_attempt(request))):
        return wrapped(*args, **kwargs)
    try:
        return _read(wrapped(*args, **kwargs), attempt)
    except BaseException as error:
        _note_failure(error, attempt)
        raise


async def _send_async(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not ((request := _request_in(args)) and (attempt := await begin_attempt_async(request))):
        return await wrapped(*args, **kwargs)
    try:
        return _read(await wrapped(*args, **kwargs), attempt)
    except BaseException as error:
        _note_failure(error, attempt)
        raise


def _request_in(args: tuple[Any, ...]) -> ModelRequest | None:
    request = None
    with contain_faults("reading a request"):
        context = args[0]
        if runtime.meter and (operation := _OPERATIONS.get(context.route.value)):
            request = ModelRequest(operation, None, context.provider or "litellm", None, label(context.model))
            # The body is made in compiled code, from the caller's arguments, which only this closure holds.
            request.fields = mapping(inspect.getclosurevars(args[2]).nonlocals.get("kwargs")) or None
    return request


def _read(result: Any, attempt: Attempt) -> Any:
    """Meter a result and return it. A stream cannot be followed without changing its type, so its usage is missing."""
    if not hasattr(result, "value"):  # LiteLLM falls back on its Python code
        attempt.withdraw()
        return result
    with contain_faults("reading a provider's answer"):
        attempt.responded(200)
        answer = result.value.model_dump() if hasattr(result.value, "model_dump") else result.value
        if isinstance(answer, dict):
            attempt.feed(msgspec.json.encode(answer, enc_hook=lambda _: None))
    attempt.body_ended()
    return result


def _note_failure(error: BaseException, attempt: Attempt) -> None:
    """End the attempt as refused or failed. A status alone cannot tell, since LiteLLM gives one to a timeout too."""
    status, kind = getattr(error, "status_code", None), type(error).__name__
    if isinstance(status, int) and status >= 400 and kind not in ("Timeout", "APIConnectionError"):
        attempt.responded(status)
    else:
        attempt.failed(error)
