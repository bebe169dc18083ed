"""urllib3, which carries the requests of botocore and of the requests library.

Its response is read in many ways, and callers rely on its type. So it gets no proxy, and is watched where it takes
bytes from the connection.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import ModuleType
from typing import Any

from spanledger.instrumentation._meter.attempt import Attempt
from spanledger.instrumentation._meter.endpoints import ModelRequest
from spanledger.instrumentation._meter.sending import AttemptHandle, begin_attempt, model_request_at, sending
from spanledger.instrumentation._shared import patches
from spanledger.instrumentation._shared.faults import contain_faults

_HANDLE = "_spanledger_attempt"
_PARAMETERS = ("method", "url", "body", "headers")


def patch(urllib3: ModuleType) -> None:
    pool, response = urllib3.connectionpool.HTTPConnectionPool, urllib3.response.HTTPResponse
    not_counted = "requests through urllib3, requests and boto3 may not be metered"
    patches.wrap((pool, "urlopen"), partial(_send, _PARAMETERS), without_it=not_counted, innermost=True)
    if not urllib3.__version__.startswith("1."):  # in 1.x this method returns the standard library's response
        no_retries = "urllib3's own retries are not recorded"
        send = partial(_send, ("conn", *_PARAMETERS))
        patches.wrap((pool, "_make_request"), send, without_it=no_retries, innermost=True)
    not_read = "answers through urllib3, requests and boto3 may show as gaps"
    reads = dict.fromkeys(("_fp_read", "_update_chunk_length", "_handle_chunk"), _read)
    for name, wrapper in {**reads, "_error_catcher": _guard, "close": _close}.items():
        patches.wrap((response, name), wrapper, without_it=not_read)


def _send(parameters: tuple[str, ...], wrapped: Any, pool: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    request = _request_of(pool, dict(zip(parameters, args, strict=False), **kwargs))
    if not (request and (attempt := begin_attempt(request))):
        return wrapped(*args, **kwargs)
    with sending(attempt) as pending:
        response = wrapped(*args, **kwargs)
    if pending.take_attempt():
        with contain_faults("watching a response"):
            _watch(response, attempt)
    return response


def _request_of(pool: Any, given: dict[str, Any]) -> ModelRequest | None:
    with contain_faults("reading a request"):
        url = str(given.get("url"))
        if url.startswith("/"):  # the URL is absolute only for a proxy
            host = f"[{pool.host}]" if ":" in pool.host else pool.host
            url = f"//{host}:{pool.port or ''}{url}"
        return model_request_at(str(given.get("method")), url, given.get("headers") or pool.headers, given.get("body"))
    return None


def _watch(response: Any, attempt: Attempt) -> None:
    status, headers = response.status, response.headers
    if not hasattr(response, "_fp_read"):  # one of another class, such as vcr's, holds its whole body
        attempt.responded_with(status, headers, response.data)
    elif isinstance(response._body, bytes):
        attempt.responded_with(status, headers, response._body, is_decompressed=response.decode_content)
    else:
        attempt.responded(status, headers)
        if attempt.wants_body:
            setattr(response, _HANDLE, AttemptHandle(attempt))


def _read(wrapped: Any, response: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not (handle := getattr(response, _HANDLE, None)):
        return wrapped(*args, **kwargs)
    handle.attempt.awaits_data()
    if (data := wrapped(*args, **kwargs)) is not None:  # `_update_chunk_length` only waits for a chunk to begin
        handle.attempt.feed(data)
    return data


def _guard(wrapped: Any, response: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Wraps `_error_catcher`, inside which urllib3 makes every read, to see a body end or fail."""
    guard, handle = wrapped(*args, **kwargs), getattr(response, _HANDLE, None)
    return _until_the_end(guard, response, handle.attempt) if handle else guard


@contextmanager
def _until_the_end(guard: AbstractContextManager[None], response: Any, attempt: Attempt) -> Iterator[None]:
    try:
        with guard:
            yield
    except BaseException as error:
        attempt.failed(error)
        raise
    if response.isclosed():
        attempt.body_ended()


def _close(wrapped: Any, response: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if handle := getattr(response, _HANDLE, None):
        handle.attempt.abandoned()
    return wrapped(*args, **kwargs)
