"""aiohttp, which carries the async requests of google-genai and aiobotocore."""

from asyncio import IncompleteReadError
from collections.abc import Mapping
from contextvars import ContextVar
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from spanledger.instrumentation._meter.attempt import Attempt
from spanledger.instrumentation._meter.sending import begin_attempt_async, model_request_at, sending
from spanledger.instrumentation._shared import patches
from spanledger.instrumentation._shared.faults import contain_faults
from spanledger.instrumentation._shared.patches import Proxy

_awaiting_headers: WeakKeyDictionary[Any, Attempt] = WeakKeyDictionary()
"""The attempt of each response that awaits its headers. aiohttp makes a response as it sends, and starts it later."""
_decompresses: ContextVar[bool | None] = ContextVar("spanledger_aiohttp_decompresses", default=None)
"""The current request's `auto_decompress`, which its response does not keep."""


def patch(aiohttp: ModuleType) -> None:
    not_counted = "requests through aiohttp that make no connection are not recorded"
    patches.wrap((aiohttp.client.ClientSession, "_request"), _request, without_it=not_counted, innermost=True)
    no_middlewares = "answers that a middleware of aiohttp reads or asks for again are not counted"
    with patches.skip_on_error("aiohttp:ClientRequest.send", without_it=no_middlewares):
        request, response = aiohttp.client_reqrep.ClientRequest, aiohttp.client_reqrep.ClientResponse
        patches.require(request, "send")  # neither is of use without the other
        patches.require(response, "start")
        patches.wrap((request, "send"), _send, without_it=no_middlewares, innermost=True)
        patches.wrap((response, "start"), _start, without_it=no_middlewares, innermost=True)


def _request(wrapped: Any, session: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    request = None
    with contain_faults("reading a request"):
        method, url = (*args, *(kwargs[name] for name in ("method", "str_or_url")[len(args) :]))[:2]
        base = getattr(session, "_base_url", None)
        address = str(url) if base is None else str(session._build_url(url))
        request = model_request_at(method, address, kwargs.get("headers") or session.headers, _body_given(kwargs))
    if request is None:
        return wrapped(*args, **kwargs)

    async def metered() -> Any:
        if not (attempt := await begin_attempt_async(request)):
            return await wrapped(*args, **kwargs)
        outer_choice = _decompresses.get()
        _decompresses.set(kwargs.get("auto_decompress"))
        try:
            with sending(attempt) as pending:
                response = await wrapped(*args, **kwargs)
            if pending.take_attempt():
                _watch(response, session, attempt)
            return response
        finally:
            _decompresses.set(outer_choice)

    return metered()


def _send(wrapped: Any, prepared: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    request = None
    with contain_faults("reading a request"):
        request = model_request_at(prepared.method, str(prepared.url), prepared.headers, _body_in(prepared.body))
    if request is None:
        return wrapped(*args, **kwargs)

    async def metered() -> Any:
        if not (attempt := await begin_attempt_async(request)):
            return await wrapped(*args, **kwargs)
        with sending(attempt):
            response = await wrapped(*args, **kwargs)
        _awaiting_headers[response] = attempt
        return response

    return metered()


def _start(wrapped: Any, response: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (attempt := _awaiting_headers.pop(response, None)) is None:
        return wrapped(*args, **kwargs)

    async def metered() -> Any:
        session = getattr(response, "_session", None)  # the response drops this once its body has arrived
        with sending(attempt):
            started = await wrapped(*args, **kwargs)
        _watch(response, session, attempt)
        return started

    return metered()


def _body_given(kwargs: Mapping[str, Any]) -> object:
    if (document := kwargs.get("json")) is not None:
        return document if isinstance(document, Mapping) else {}
    body = kwargs.get("data")
    if (fields := getattr(body, "_fields", None)) is not None and hasattr(body, "add_field"):  # a form
        return {options["name"]: value for options, _, value in fields}
    return _body_in(body)


def _body_in(payload: Any) -> object:
    return getattr(payload, "_value", payload)


def _watch(response: Any, session: Any, attempt: Attempt) -> None:
    with contain_faults("watching a response"):
        if isinstance(body := getattr(response, "_body", None), bytes):
            attempt.responded_with(response.status, response.headers, body)
            return
        chosen = _decompresses.get()
        decompresses = getattr(session, "auto_decompress", True) if chosen is None else chosen
        attempt.responded(response.status, response.headers, is_decompressed=decompresses)
        if attempt.wants_body:
            response.content = _MeteredReader(response.content, attempt)


def _reading(name: str) -> Any:
    async def read(self: "_MeteredReader", *args: Any, **kwargs: Any) -> Any:
        self._attempt.awaits_data()
        try:
            result = await getattr(self.__wrapped__, name)(*args, **kwargs)
        except BaseException as error:
            # A caller may go on reading after its own timeout, so only the stream's error is the end.
            if self.__wrapped__.exception() is not None:
                self._attempt.failed(error)
            elif isinstance(error, IncompleteReadError):
                self._pass_on(error.partial)
            raise
        self._pass_on(result[0] if isinstance(result, tuple) else result)
        return result

    return read


def _iterating(name: str) -> Any:
    """One of the reader's own iterators, made to read through `_MeteredReader`."""
    return lambda self, *args, **kwargs: getattr(self.__wrapped__.__class__, name)(self, *args, **kwargs)


class _MeteredReader(Proxy):
    """A response's `content`, which shows the attempt all that is read from it."""

    __slots__ = ("_attempt",)

    def __init__(self, reader: Any, attempt: Attempt) -> None:
        super().__init__(reader)
        self._attempt = attempt

    read, readany, readchunk = _reading("read"), _reading("readany"), _reading("readchunk")
    readline, readuntil, readexactly = _reading("readline"), _reading("readuntil"), _reading("readexactly")
    iter_any, iter_chunks, iter_chunked = _iterating("iter_any"), _iterating("iter_chunks"), _iterating("iter_chunked")
    __aiter__ = _iterating("__aiter__")

    def read_nowait(self, *args: Any, **kwargs: Any) -> Any:
        self._pass_on(data := self.__wrapped__.read_nowait(*args, **kwargs))
        return data

    def set_exception(self, *args: Any, **kwargs: Any) -> None:
        """The response calls this when it is closed or released."""
        self._give_up()
        self.__wrapped__.set_exception(*args, **kwargs)

    def __del__(self) -> None:
        self._give_up()

    def _pass_on(self, data: bytes) -> None:
        self._attempt.feed(data)
        if self.__wrapped__.at_eof():
            self._attempt.body_ended()

    def _give_up(self) -> None:
        """End the attempt, after reading what is buffered: an answer that nobody reads may have arrived whole."""
        reader = self.__wrapped__
        if self._attempt.wants_body and reader.is_eof():
            self._attempt.feed(b"".join(getattr(reader, "_buffer", ()))[getattr(reader, "_buffer_offset", 0) :])
        self._attempt.abandoned()
