"""What the hooks in all HTTP clients share.

Each client has a hook where the application hands a request over, and one where it goes to the network. Between them
lie transports, middlewares and retries, which may read an answer or ask again. So the hook that is nearest the network
meters each try, and one further out meters a request only if no hook beneath it has seen that.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any
from urllib.parse import unquote, urlsplit

from spanledger.instrumentation._budgets.holds import Hold
from spanledger.instrumentation._budgets.stops import BudgetExceeded, may_have_limits
from spanledger.instrumentation._meter.attempt import Attempt, awaits_usage
from spanledger.instrumentation._meter.endpoints import (
    HttpRequest,
    ModelRequest,
    forget_last_body,
    header_reader,
    may_go_to_a_model,
    model_request,
)
from spanledger.instrumentation._meter.held_sizes import probable_size
from spanledger.instrumentation._meter.other_producers import mark_as_not_sent
from spanledger.instrumentation._scopes.blocks import restore_enclosing_blocks
from spanledger.instrumentation._shared import patches
from spanledger.instrumentation._shared.faults import contain_faults
from spanledger.instrumentation._shared.runtime import runtime
from spanledger.ledger.dialects.producers.conventions import FETCH
from spanledger.ledger.pricing.addresses import seller_of

DEFAULT_PORTS = {"http": 80, "https": 443}
_HOST_AND_PATH = re.compile(r"(?:\w+:)?//(?:[^/?#@]*+@)?([^/?#:]*)[^/?#]*([^?#]*)")  # far quicker than urlsplit


class PendingRequest:
    """A request that has passed a hook, and is waiting for its response's headers."""

    def __init__(self, attempt: Attempt, stays_in_process: Callable[[], bool]) -> None:
        self.request, self.stays_in_process = attempt.request, stays_in_process
        self.is_over = False
        self._untaken = [attempt]

    def take_attempt(self) -> Attempt | None:
        """The attempt, for one caller only, who must end it. A transport may send several tries at once."""
        try:
            return self._untaken.pop()
        except IndexError:
            return None


class AttemptHandle:
    """Ends an attempt when its body is dropped. Whatever passes the body on holds this."""

    __slots__ = ("attempt",)

    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt

    def __del__(self) -> None:
        self.attempt.abandoned()


_pending_request: ContextVar[PendingRequest | None] = ContextVar("spanledger_sending", default=None)


def enclosing_request() -> PendingRequest | None:
    """The request that an outer hook is still sending. An asyncio task may keep one in its context for longer."""
    outer = _pending_request.get()
    return outer if outer and not outer.is_over else None


def request_to_meter(http: HttpRequest) -> ModelRequest | None:
    with contain_faults("reading a request"):
        if not runtime.meter or (request := model_request(http)) is None:
            return None
        if request.work_id and awaits_usage(request.work_id):
            request.operation = FETCH  # it continues a run, whose usage belongs to the request that began it
        if (outer := enclosing_request()) is None:
            patches.reapply_lost()
        elif http.body is None and outer.request.operation == request.operation and not outer.stays_in_process():
            return outer.request  # a transport has made a stream of the body that was read further out
        return request
    return None


def model_request_at(method: str, url: str, headers: Any, body: object) -> ModelRequest | None:
    method, address = method.upper(), _HOST_AND_PATH.match(url)
    if not (address and may_go_to_a_model(method, address[1].lower(), unquote(address[2]))):
        return None
    try:
        parts = urlsplit(url)
        host, port = parts.hostname or "", parts.port or DEFAULT_PORTS.get(parts.scheme)
    except ValueError:  # the client will tell the application
        return None
    readable = body if isinstance(body, bytes | bytearray | str | Mapping) else None
    return request_to_meter(HttpRequest(method, host, port, unquote(parts.path), header_reader(headers), readable))


def begin_attempt(request: ModelRequest) -> Attempt | None:
    """Start an attempt, or take over an outer hook's. Raises BudgetExceeded, and returns None after a fault of ours."""
    attempt, request = _take_over(request)
    if attempt:
        return attempt
    if hold := _hold_for(request):
        with _marking_stops():
            hold.place(may_wait=enclosing_request() is None)  # or it might wait for the request that it is a part of
    return _start(request, hold)


async def begin_attempt_async(request: ModelRequest) -> Attempt | None:
    attempt, request = _take_over(request)
    if attempt:
        return attempt
    if hold := _hold_for(request):
        with _marking_stops():
            await hold.place_async(may_wait=enclosing_request() is None)
    return _start(request, hold)


def _take_over(request: ModelRequest) -> tuple[Attempt | None, ModelRequest]:
    """Returns an outer hook's attempt if this is its first try, and the request that a new attempt would be for."""
    if (outer := enclosing_request()) and not _is_side_request(request, outer.request):
        attempt = outer.take_attempt()
        if _is_a_try_of(request, outer):
            return attempt, outer.request
        if attempt:
            attempt.withdraw()
    return None, request


def _hold_for(request: ModelRequest) -> Hold | None:
    with contain_faults("finding a request's task"):
        restore_enclosing_blocks()
    if request.is_certain and not request.is_free and may_have_limits():
        return Hold(request.model, partial(probable_size, request))
    return None


@contextmanager
def _marking_stops() -> Iterator[None]:
    try:
        yield
    except BudgetExceeded:
        with contain_faults("marking a request as not sent"):
            mark_as_not_sent()
        raise


def _start(request: ModelRequest, hold: Hold | None) -> Attempt | None:
    with contain_faults("starting a request's span"):
        return Attempt(request, hold)
    if hold:
        hold.release()
    return None


@contextmanager
def sending(attempt: Attempt, stays_in_process: Callable[[], bool] = bool) -> Iterator[PendingRequest]:
    """Send a request inside this block. Afterwards the hook watches the response, if it can still take the attempt."""
    pending, outer = PendingRequest(attempt, stays_in_process), _pending_request.get()
    _pending_request.set(pending)
    try:
        yield pending
    except BaseException as error:
        if pending.take_attempt():
            attempt.failed(error)
        raise
    finally:
        pending.is_over = True
        forget_last_body()
        _pending_request.set(outer)


def _is_side_request(request: ModelRequest, outer: ModelRequest) -> bool:
    """True for extra work, such as an embedding for a cache. A chat translated for another API is not that."""
    return any((request.operation == kind) != (outer.operation == kind) for kind in ("embeddings", FETCH))


def _is_a_try_of(request: ModelRequest, outer: PendingRequest) -> bool:
    """True if this is the outer request again, perhaps through a proxy. The outer host then still tells the seller."""
    asked = outer.request
    return request is asked or (
        (request.operation, request.model, request.tier) == (asked.operation, asked.model, asked.tier)
        and (asked.is_certain or not request.is_certain)
        and (request.host == asked.host or not seller_of(request.host or "", "/"))
        and not outer.stays_in_process()
    )
