"""Carrying the scope into work that runs outside its block: in a thread pool, or after a web endpoint returns."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from types import ModuleType
from typing import Any

from spanledger.instrumentation._scopes.blocks import ContextSnapshot, restore_enclosing_blocks
from spanledger.instrumentation._shared import patches
from spanledger.instrumentation._shared.faults import contain_faults
from spanledger.instrumentation._shared.patches import Proxy, Wrapper
from spanledger.instrumentation._shared.scope import current_scope

_WORK_ATTRIBUTE = "_spanledger_work"


@dataclass
class _WebRequest:
    work: "list[_DeferredWork]" = field(default_factory=list)
    is_over: bool = False
    """True once the request has been served. An asyncio task that it began may outlive it."""


_current_request: ContextVar[_WebRequest | None] = ContextVar("spanledger_request", default=None)


def carry_scope_into_thread_pools() -> None:
    """A pool's workers lack their submitter's context, which would take a batch's tasks out of their run."""
    patches.wrap(
        "concurrent.futures:ThreadPoolExecutor.submit",
        _submit,
        without_it="work in a thread pool is filed under no run, session or task",
    )


def carry_scope_into_responses() -> None:
    """Starlette and FastAPI stream a response, and run background tasks, after the endpoint has left its blocks."""
    streams = "a streamed response is filed under no run, session or task"
    background = "a background task is filed under no run, session or task"
    for module, owner, wrappers, without_it in (
        ("starlette.applications", "Starlette", {"__call__": _serve}, "a task does not wait for its response"),
        ("starlette.responses", "StreamingResponse", {"__init__": _new_stream}, streams),
        ("sse_starlette.sse", "EventSourceResponse", {"__init__": _new_stream}, streams),
        ("starlette.background", "BackgroundTask", {"__init__": _new_job, "__call__": _run_job}, background),
    ):
        patches.on_import(module, partial(_wrap, owner, wrappers, without_it))


def _submit(submit: Any, pool: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # A subclass may carry the context itself, or pickle the work.
    if type(pool) is ThreadPoolExecutor and args and current_scope.get().block:
        args = (partial(_call_in, ContextSnapshot.take(), args[0]), *args[1:])
    return submit(*args, **kwargs)


def _call_in(submitted: ContextSnapshot, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    own = ContextSnapshot.take()
    submitted.carried_into(own).restore()
    try:
        return function(*args, **kwargs)
    finally:
        own.restore()


def _wrap(owner: str, wrappers: Mapping[str, Wrapper], without_it: str, module: ModuleType) -> None:
    with patches.skip_on_error(f"{module.__name__}:{owner}", without_it=without_it):
        for name, wrapper in wrappers.items():
            patches.wrap((getattr(module, owner), name), wrapper, without_it=without_it)


class _DeferredWork:
    """A stream or background task, which runs in the scope that made it. Its task waits until the request is over."""

    def __init__(self, *, must_finish: bool) -> None:
        self._snapshot, self._must_finish = ContextSnapshot.take(), must_finish
        self._has_begun = self._is_over = False
        # Only the end of a request can tell that the work will never be done, so no task waits outside one.
        task, request = self._snapshot.scope.task, _current_request.get()
        self._lifetime = None
        if task and request and not request.is_over:
            self._lifetime = task.lifetime
            self._lifetime.hold(self)
            request.work.append(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """A deep copy or a pickle of a background task belongs to no request."""
        return type(None), ()

    async def step(self, function: Callable[[], Awaitable[Any]]) -> Any:
        own = ContextSnapshot.take()
        (self._snapshot if self._has_begun else self._snapshot.carried_into(own)).restore()
        self._has_begun = True
        try:
            return await function()
        except BaseException as error:
            self.end(None if isinstance(error, StopAsyncIteration) else error)
            raise
        finally:
            self._snapshot = ContextSnapshot.take()
            own.restore()

    def end(self, error: BaseException | None = None) -> None:
        was_over, self._is_over = self._is_over, True
        if self._lifetime and not was_over:
            self._lifetime.release(self, error)

    def give_up(self) -> None:
        self.end(asyncio.CancelledError("The response was not sent to its end.") if self._must_finish else None)


class _CarriedStream(Proxy):
    """A response's body, read in its scope. Not being a generator, it leaves the closing of the body as it was."""

    __slots__ = ("_carried_items", "_carried_work")

    def __init__(self, stream: Any) -> None:
        super().__init__(stream)
        self._carried_work = _DeferredWork(must_finish=True)
        self._carried_items: AsyncIterator[Any] | None = None

    def __aiter__(self) -> "_CarriedStream":
        return self

    async def __anext__(self) -> Any:
        return await self._carried_work.step(self._next)

    def _next(self) -> Awaitable[Any]:
        if self._carried_items is None:
            self._carried_items = aiter(self.__wrapped__)
        return anext(self._carried_items)


def _is_in_block() -> bool:
    restore_enclosing_blocks()
    return current_scope.get().block is not None


async def _serve(call: Any, app: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if args and args[0].get("type") == "lifespan":
        return await call(*args, **kwargs)
    outer, request = _current_request.get(), _WebRequest()
    _current_request.set(request)
    try:
        return await call(*args, **kwargs)
    finally:
        _current_request.set(outer)
        request.is_over = True
        while request.work:
            request.work.pop().give_up()


def _new_stream(init: Any, response: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    init(*args, **kwargs)
    with contain_faults("carrying the scope into a response"):
        if _is_in_block():
            response.body_iterator = _CarriedStream(response.body_iterator)


def _new_job(init: Any, background: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    init(*args, **kwargs)
    with contain_faults("carrying the scope into a background task"):
        if _is_in_block():
            setattr(background, _WORK_ATTRIBUTE, _DeferredWork(must_finish=False))


async def _run_job(call: Any, background: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (work := getattr(background, _WORK_ATTRIBUTE, None)) is None:
        return await call(*args, **kwargs)
    try:
        return await work.step(partial(call, *args, **kwargs))
    finally:
        work.end()
