"""httpx and httpx2, which carry the requests of nearly every provider's SDK."""

from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import contextmanager
from contextvars import Context, copy_context
from functools import cache, partial
from types import ModuleType
from typing import Any

from spanledger.instrumentation._meter.attempt import Attempt
from spanledger.instrumentation._meter.endpoints import HttpRequest, ModelRequest, RequestBody, may_go_to_a_model
from spanledger.instrumentation._meter.sending import (
    DEFAULT_PORTS,
    AttemptHandle,
    PendingRequest,
    begin_attempt,
    begin_attempt_async,
    enclosing_request,
    request_to_meter,
    sending,
)
from spanledger.instrumentation._shared import patches
from spanledger.instrumentation._shared.faults import contain_faults

_IN_PROCESS_TRANSPORTS = ("ASGI", "WSGI", "TestClient")

_senders: dict[int, Context] = {}
"""Each sender's context, by the id of its request's stream. A transport may hand the request to another thread."""


def patch(httpx: ModuleType) -> None:
    """Hook clients and transports. Wrapping `send` would hide redirects, and change how OpenAI's SDK reads answers."""
    send = partial(_send, _stream_class(_MeteredSyncStream, httpx.SyncByteStream))
    send_async = partial(_send_async, _stream_class(_MeteredAsyncStream, httpx.AsyncByteStream))
    not_counted = f"requests through a custom transport of {httpx.__name__} may not be metered"
    no_retries = f"the retries of a transport that wraps {httpx.__name__}'s own are not recorded"
    # The classes are taken from their own modules, because their public names may be mocked just now.
    clients, transports = httpx._client, httpx._transports.default
    for target, wrapper, without_it in (
        ((clients.Client, "_send_single_request"), send, not_counted),
        ((clients.AsyncClient, "_send_single_request"), send_async, not_counted),
        ((transports.HTTPTransport, "handle_request"), send, no_retries),
        ((transports.AsyncHTTPTransport, "handle_async_request"), send_async, no_retries),
    ):
        patches.wrap(target, wrapper, without_it=without_it, innermost=True)


def _send(stream_class: type, wrapped: Any, sender: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    prepared = args[0] if args else kwargs.get("request")
    if not (_may_be_metered(prepared) and (attempt := _begin(sender, prepared))):
        return wrapped(*args, **kwargs)
    with _sending(attempt, sender, prepared) as pending:
        response = wrapped(*args, **kwargs)
    return _watched(response, pending, stream_class)


def _send_async(stream_class: type, wrapped: Any, sender: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not _may_be_metered(prepared := args[0] if args else kwargs.get("request")):
        return wrapped(*args, **kwargs)

    async def metered() -> Any:
        if not (attempt := await _begin_async(sender, prepared)):
            return await wrapped(*args, **kwargs)
        with _sending(attempt, sender, prepared) as pending:
            response = await wrapped(*args, **kwargs)
        return _watched(response, pending, stream_class)

    return metered()


def _request_of(prepared: Any) -> ModelRequest | None:
    url = prepared.url
    port = url.port or DEFAULT_PORTS.get(url.scheme)
    return request_to_meter(
        HttpRequest(prepared.method, url.host, port, url.path, prepared.headers.get, _body_of(prepared))
    )


def _may_be_metered(prepared: Any) -> bool:
    path = getattr(getattr(prepared, "url", None), "path", None)
    return isinstance(path, str) and may_go_to_a_model(prepared.method, prepared.url.host, path)


def _body_of(prepared: Any) -> RequestBody:
    if (fields := getattr(prepared.stream, "fields", None)) is not None:  # a form, whose files stay unread
        return {field.name: getattr(field, "value", None) for field in fields}
    content = getattr(prepared, "_content", None) or getattr(prepared.stream, "_stream", None)
    return content if isinstance(content, bytes) else None


def _is_client(sender: Any) -> bool:
    return hasattr(sender, "_transport_for_url")


def _begin(sender: Any, prepared: Any) -> Attempt | None:
    def begin_here() -> Attempt | None:
        return begin_attempt(request) if (request := _request_of(prepared)) else None

    context = _senders_context(sender, prepared)
    return context.copy().run(begin_here) if context else begin_here()


async def _begin_async(sender: Any, prepared: Any) -> Attempt | None:
    if _senders_context(sender, prepared):  # a request that has passed the client has no more to wait for
        return _begin(sender, prepared)
    return await begin_attempt_async(request) if (request := _request_of(prepared)) else None


def _senders_context(sender: Any, prepared: Any) -> Context | None:
    return None if _is_client(sender) or enclosing_request() else _senders.get(id(prepared.stream))


@contextmanager
def _sending(attempt: Attempt, sender: Any, prepared: Any) -> Iterator[PendingRequest]:
    if not _is_client(sender):
        with sending(attempt) as pending:
            yield pending
        return
    with sending(attempt, lambda: _stays_in_process(sender, prepared)) as pending:
        _senders[key := id(prepared.stream)] = copy_context()
        try:
            yield pending
        finally:
            _senders.pop(key, None)


def _stays_in_process(client: Any, prepared: Any) -> bool:
    kind = type(client._transport_for_url(prepared.url)).__name__
    return any(word in kind for word in _IN_PROCESS_TRANSPORTS)


def _watched(response: Any, pending: PendingRequest, stream_class: type) -> Any:
    with contain_faults("watching a response"):
        if attempt := pending.take_attempt():
            if (content := getattr(response, "_content", None)) is not None:  # a transport has read it already
                attempt.responded_with(response.status_code, response.headers, content)
                return response
            attempt.responded(response.status_code, response.headers)
            if attempt.wants_body:
                response.stream = stream_class(response.stream, attempt)
    return response


@cache
def _stream_class(metered: type, stream_kind: type) -> type:
    """A metered stream that also derives from the library's stream class, which each library checks for."""
    return type(metered.__name__, (metered, stream_kind), {})


class _MeteredStream:
    """A response's stream that shows the attempt each chunk as it passes."""

    def __init__(self, stream: Any, attempt: Attempt) -> None:
        self._stream, self._handle = stream, AttemptHandle(attempt)

    @property
    def elapsed(self) -> Any:
        """httpx2 reads a response's time from its stream."""
        return getattr(self._stream, "elapsed", None)


class _MeteredSyncStream(_MeteredStream):
    def __iter__(self) -> Iterator[bytes]:
        attempt = self._handle.attempt
        try:
            attempt.awaits_data()
            for chunk in self._stream:
                attempt.feed(chunk)
                yield chunk
                attempt.awaits_data()
        except BaseException as error:
            attempt.failed(error)
            raise
        attempt.body_ended()

    def close(self) -> None:
        self._handle.attempt.abandoned()
        self._stream.close()


class _MeteredAsyncStream(_MeteredStream):
    async def __aiter__(self) -> AsyncIterator[bytes]:
        attempt, chunks = self._handle.attempt, aiter(self._stream)
        try:
            attempt.awaits_data()
            async for chunk in chunks:
                attempt.feed(chunk)
                yield chunk
                attempt.awaits_data()
            attempt.body_ended()
        except BaseException as error:
            attempt.failed(error)
            raise
        finally:
            if isinstance(chunks, AsyncGenerator):
                await chunks.aclose()

    async def aclose(self) -> None:
        self._handle.attempt.abandoned()
        await self._stream.aclose()
