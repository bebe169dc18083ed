"""What the hooks in all HTTP clients share.

Each client has a hook where the application hands a request over, and one where it goes to the network. Between them
lie transports, middlewares and retries, which may read an answer or ask again. So the hook that is nearest the network
meters each try, and one further out meters a request only if no hook beneath it has seen that.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from urllib.parse import unquote, urlsplit
from weakref import WeakSet

from spanledger.instrumentation._meter.attempt import Attempt
from spanledger.instrumentation._meter.endpoints import (
    ModelRequest,
    Outgoing,
    header_reader,
    is_sellers_host,
    may_go_to_a_model,
    model_request,
)
from spanledger.instrumentation._meter.other_producers import mark_as_not_sent
from spanledger.instrumentation._scopes.blocks import restore_enclosing_blocks
from spanledger.instrumentation._scopes.budgets import BudgetExceeded, check_budgets
from spanledger.instrumentation._shared import patches
from spanledger.instrumentation._shared.faults import contain_faults
from spanledger.instrumentation._shared.runtime import runtime
from spanledger.ledger.dialects.producers.conventions import FETCH


class Sending:
    """A request that has passed a hook, and is waiting for its response's headers."""

    def __init__(self, attempt: Attempt, stays_in_process: Callable[[], bool]) -> None:
        self.request, self.stays_in_process = attempt.request, stays_in_process
        self.is_over = False
        self._untaken = [attempt]

    def take_attempt(self) -> Attempt | None:
        """Whoever takes it must end it. Only one can, although a transport may send several tries at once."""
        try:
            return self._untaken.pop()
        except IndexError:
            return None


_current_sending: ContextVar[Sending | None] = ContextVar("spanledger_sending", default=None)
_admitted: WeakSet[Any] = WeakSet()


def sending_around() -> Sending | None:
    """A task that began during a request keeps a copy of its context, and may outlive it."""
    outer = _current_sending.get()
    return outer if outer and not outer.is_over else None


def request_to_meter(outgoing: Outgoing) -> ModelRequest | None:
    with contain_faults("reading a request"):
        if not runtime.meter or (request := model_request(outgoing)) is None:
            return None
        if (outer := sending_around()) is None:
            patches.mend()
        elif outgoing.body is None and outer.request.operation == request.operation and not outer.stays_in_process():
            return outer.request  # a transport has made a stream of the body that was read further out
        return request
    return None


def request_at(method: str, url: str, headers: Any, body: object) -> ModelRequest | None:
    if not may_go_to_a_model(unquote(url.partition("?")[0])):
        return None
    try:
        parts = urlsplit(url)
        host, port = parts.hostname or "", parts.port
    except ValueError:  # the client will tell the application
        return None
    readable = body if isinstance(body, bytes | bytearray | str | Mapping) else None
    return request_to_meter(Outgoing(method, host, port, unquote(parts.path), header_reader(headers), readable))


def admit(request: ModelRequest, prepared: object = None) -> None:
    """Raises BudgetExceeded. A `prepared` request is not asked about again when it is sent."""
    with contain_faults("finding a request's task"):
        restore_enclosing_blocks()
    if request.is_certain and request.operation != FETCH:
        try:
            check_budgets()
        except BudgetExceeded:
            with contain_faults("marking a request as not sent"):
                mark_as_not_sent()
            raise
    if prepared is not None:
        _admitted.add(prepared)


def begin(request: ModelRequest, prepared: object = None) -> Attempt | None:
    """Raises BudgetExceeded. None after a fault of ours."""
    if (outer := sending_around()) and not _is_made_on_the_way(request, outer.request):
        attempt = outer.take_attempt()
        if _is_a_try_of(request, outer):
            if attempt:
                return attempt
            request = outer.request
        elif attempt:
            attempt.withdraw()
    if prepared in _admitted:
        _admitted.discard(prepared)
    else:
        admit(request)
    with contain_faults("starting a request's span"):
        return Attempt(request)
    return None


def _is_made_on_the_way(request: ModelRequest, outer: ModelRequest) -> bool:
    """A transport may translate a chat for another API, but an embedding, as for a cache, cannot take its place."""
    return any((request.operation == kind) != (outer.operation == kind) for kind in ("embeddings", FETCH))


def _is_a_try_of(request: ModelRequest, outer: Sending) -> bool:
    """A transport may route it through a proxy. The host that the application named then still tells the seller."""
    asked = outer.request
    return request is asked or (
        (request.operation, request.model, request.tier) == (asked.operation, asked.model, asked.tier)
        and (asked.is_certain or not request.is_certain)
        and (request.host == asked.host or not is_sellers_host(request.host or ""))
        and not outer.stays_in_process()
    )


@contextmanager
def sending(attempt: Attempt, stays_in_process: Callable[[], bool] = bool) -> Iterator[Sending]:
    """Afterwards the hook watches the response, if it can still take the attempt."""
    state, outer = Sending(attempt, stays_in_process), _current_sending.get()
    _current_sending.set(state)
    try:
        yield state
    except BaseException as error:
        if state.take_attempt():
            attempt.failed(error)
        raise
    finally:
        state.is_over = True
        _current_sending.set(outer)


class Tap:
    """Held by whatever passes a body on, so that dropping the body ends its attempt."""

    __slots__ = ("attempt",)

    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt

    def __del__(self) -> None:
        self.attempt.abandoned()
