"""grpcio, which carries the requests of xAI's SDK and of Google's older ones.

The hooks lie beneath any interceptor, so each try is seen. A method's name tells the seller on any host.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from importlib import import_module
from types import ModuleType
from typing import Any

import msgspec

from spanledger.instrumentation._meter import endpoint_table as table
from spanledger.instrumentation._meter.attempt import Attempt
from spanledger.instrumentation._meter.endpoints import ModelRequest
from spanledger.instrumentation._meter.sending import AttemptHandle, begin_attempt
from spanledger.instrumentation._shared import patches
from spanledger.instrumentation._shared.faults import contain_faults
from spanledger.instrumentation._shared.runtime import runtime
from spanledger.ledger.pricing.sellers import VERTEX_LOCATION
from spanledger.ledger.text import label

_HANDLE = "_spanledger_attempt"
_NOT_COUNTED = "requests to models over gRPC may not be metered"
_LOST_CONNECTION = re.compile("socket closed|connection reset|stream removed", re.IGNORECASE)
_HTTP_STATUSES = {
    "INVALID_ARGUMENT": 400,
    "FAILED_PRECONDITION": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "RESOURCE_EXHAUSTED": 429,
    "UNAVAILABLE": 503,
}


def patch(channel: ModuleType) -> None:
    for target, wrapper in (
        ((channel._UnaryUnaryMultiCallable, "__call__"), _sending(_take_answer)),
        ((channel._UnaryUnaryMultiCallable, "with_call"), _sending(_take_answer)),
        ((channel._UnaryUnaryMultiCallable, "future"), _sending(_watch_future)),
        ((channel._UnaryStreamMultiCallable, "__call__"), _sending(_attach)),
        ((channel._SingleThreadedUnaryStreamMultiCallable, "__call__"), _sending(_attach)),
        ((channel._StreamStreamMultiCallable, "__call__"), _sending(_attach)),
        ((channel._Rendezvous, "__next__"), _next),
    ):
        patches.wrap(target, wrapper, without_it=_NOT_COUNTED)


def patch_async(calls: ModuleType) -> None:
    for target, wrapper in (
        ((calls.UnaryUnaryCall, "__init__"), _start_async),
        ((calls.UnaryStreamCall, "__init__"), _start_async),
        ((calls.StreamStreamCall, "__init__"), _start_async),
        ((calls.UnaryUnaryCall, "_invoke"), _if_metered(_invoke)),
        ((calls._StreamResponseMixin, "_read"), _if_metered(_read)),
        ((calls.Call, "_raise_for_status"), _if_metered(_raise_for_status)),
    ):
        patches.wrap(target, wrapper, without_it=_NOT_COUNTED)


@lru_cache(maxsize=1024)
def _seller_of(method: bytes) -> str | None:
    """The provider, if this method is billed."""
    name = method.decode(errors="replace")
    if name.rpartition("/")[2] not in table.GRPC_COUNTED and table.GRPC_FREE.search(name):
        return None
    return next((seller for package, seller in table.GRPC_PACKAGES.items() if name.startswith(package)), None)


def _begin(method: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Attempt | None:
    if not (runtime.meter and isinstance(method, bytes) and (provider := _seller_of(method))):
        return None
    request = None
    with contain_faults("reading a request"):
        name = method.decode().rpartition(".")[2]
        if counted := table.GRPC_COUNTED.get(name.rpartition("/")[2]):
            model = str(getattr(args[0] if args else kwargs.get("request"), "model", ""))
            # An async call does not know its host, and on Vertex the model's location decides the rate.
            location = VERTEX_LOCATION.search(model)
            host = f"{location[0]}-aiplatform.googleapis.com" if location and location[0] != "global" else None
            request = ModelRequest(counted[0], host, provider, None, label(model.rpartition("/")[2]), answer=counted[1])
            request.port = 443 if host else None
            request.streamed = "Stream" in name or "Chunk" in name
        else:
            request = ModelRequest("job", None, provider, f"a request over gRPC ({name})", None)
    return begin_attempt(request) if request else None


def _sending(watch: Callable[[Attempt, Any], None]) -> patches.Wrapper:
    """Wraps a way to send a sync request. `watch` gets what the caller does: an answer, a future or a stream."""

    def wrapper(wrapped: Any, stub: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not (attempt := _begin(getattr(stub, "_method", None), args, kwargs)):
            return wrapped(*args, **kwargs)
        with _noting_failure(attempt):
            result = wrapped(*args, **kwargs)
        watch(attempt, result)
        return result

    return wrapper


def _take_answer(attempt: Attempt, result: Any) -> None:
    _take(attempt, result[0] if isinstance(result, tuple) else result)


def _watch_future(attempt: Attempt, future: Any) -> None:
    future.add_done_callback(
        lambda done: _take(attempt, done.result()) if done.code().name == "OK" else _fail(attempt, done)
    )


def _attach(attempt: Attempt, call: Any) -> None:
    setattr(call, _HANDLE, AttemptHandle(attempt))


def _next(wrapped: Any, stream: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not (handle := getattr(stream, _HANDLE, None)):
        return wrapped()
    handle.attempt.awaits_data()
    try:
        message = wrapped()
    except StopIteration:
        handle.attempt.body_ended()
        raise
    except BaseException as error:
        _fail(handle.attempt, error)
        raise
    _take(handle.attempt, message)
    return message


def _start_async(wrapped: Any, call: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    method = next((one for one in args if isinstance(one, bytes) and one.startswith(b"/")), None)
    if not (attempt := _begin(method, args, kwargs)):
        return wrapped(*args, **kwargs)
    _attach(attempt, call)
    with _noting_failure(attempt):
        return wrapped(*args, **kwargs)


def _if_metered(watch: Any) -> patches.Wrapper:
    def wrapper(wrapped: Any, call: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        handle = getattr(call, _HANDLE, None)
        return watch(wrapped, call, handle.attempt) if handle else wrapped(*args, **kwargs)

    return wrapper


async def _invoke(wrapped: Any, call: Any, attempt: Attempt) -> Any:
    """grpc keeps the error of a call that fails for whoever awaits it, so only the status tells of it here."""
    message = await wrapped()
    if call._cython_call.is_ok():
        _take(attempt, message)
    elif call.cancelled():
        attempt.abandoned()
    else:
        _fail(attempt, import_module("grpc.aio._call")._create_rpc_error((), await call._cython_call.status()))
    return message


async def _read(wrapped: Any, call: Any, attempt: Attempt) -> Any:
    attempt.awaits_data()
    with _noting_failure(attempt):
        message = await wrapped()
    if message is not import_module("grpc.aio").EOF:
        _take(attempt, message)
    return message


async def _raise_for_status(wrapped: Any, call: Any, attempt: Attempt) -> None:
    with _noting_failure(attempt):
        await wrapped()
    attempt.body_ended()


@contextmanager
def _noting_failure(attempt: Attempt) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        _fail(attempt, error)
        raise


def _take(attempt: Attempt, message: Any) -> None:
    """Show the attempt a message as the JSON that the seller's REST API would have sent."""
    if not attempt.has_responded:
        attempt.responded(200)
    if not attempt.wants_body:
        return
    with contain_faults("reading a provider's answer"):
        plain = type(message).pb(message) if hasattr(type(message), "pb") else message  # Google's SDKs wrap theirs
        document = msgspec.json.encode(import_module("google.protobuf.json_format").MessageToDict(plain))
        attempt.feed(b"data: %b\n\n" % document if attempt.request.streamed else document)
    if not attempt.request.streamed:
        attempt.body_ended()


def _fail(attempt: Attempt, error: Any) -> None:
    """End the attempt as refused or cut off. A timeout, a cancellation or a lost connection may still be billed."""
    code = None
    with contain_faults("recording a request that failed"):
        if isinstance(error, import_module("grpc").RpcError) and not _LOST_CONNECTION.search(error.details() or ""):
            code = error.code().name
    if attempt.has_responded or code in (None, "DEADLINE_EXCEEDED", "CANCELLED"):
        attempt.failed(error)
    else:
        attempt.responded(_HTTP_STATUSES.get(str(code), 500))
