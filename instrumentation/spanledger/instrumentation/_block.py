"""One object that serves as a `with` block, an `async with` block and a decorator."""

import functools
import inspect
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    aclosing,
    asynccontextmanager,
    contextmanager,
    suppress,
)
from types import FrameType, TracebackType
from typing import Any, Generic, TypeVar, cast

from opentelemetry import context as otel_context
from opentelemetry import trace
from opentelemetry.trace import Span, Status, StatusCode

from spanledger.instrumentation._runtime import Scope, current_scope
from spanledger.instrumentation._stays import Level, Stay, holder_of_block
from spanledger.instrumentation._streams import isolated, isolated_async
from spanledger.ledger.text import note

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class Block(Generic[T]):
    """Each use gets fresh state, and the application's exception always propagates."""

    def __init__(
        self,
        level: Level,
        enter: Callable[[], AbstractContextManager[T]],
        enter_async: Callable[[], AbstractAsyncContextManager[T]] | None = None,
    ) -> None:
        self._level, self._enter = level, enter
        self._enter_async = enter_async or self._sync_in_async
        self._entered: list[tuple[FrameType, Any]] = []

    @asynccontextmanager
    async def _sync_in_async(self) -> AsyncIterator[T]:
        with self._enter() as value:
            yield value

    @contextmanager
    def _used(self, holder: FrameType | None = None) -> Iterator[T]:
        with Stay(self._level, holder) as stay, self._enter() as value:
            stay.entered()
            yield value

    @asynccontextmanager
    async def _used_async(self, holder: FrameType | None = None) -> AsyncIterator[T]:
        with Stay(self._level, holder) as stay:
            async with self._enter_async() as value:
                stay.entered()
                yield value

    def __enter__(self) -> T:
        holder = holder_of_block(sys._getframe(1))
        manager = self._used(holder)
        value = manager.__enter__()
        self._entered.append((holder, manager))
        return value

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._use_by(sys._getframe(1)).__exit__(kind, error, traceback)

    async def __aenter__(self) -> T:
        holder = holder_of_block(sys._getframe(1))
        manager = self._used_async(holder)
        value = await manager.__aenter__()
        self._entered.append((holder, manager))
        return value

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await self._use_by(sys._getframe(1)).__aexit__(kind, error, traceback)

    def _use_by(self, caller: FrameType) -> Any:
        """Threads and coroutines may be in one block at once."""
        holder, uses = holder_of_block(caller), self._entered[::-1]
        use = next((use for use in uses if use[0] is holder), uses[0])
        self._entered.remove(use)
        return use[1]

    def __call__(self, function: F) -> F:
        def plain(*args: Any, **kwargs: Any) -> Any:
            with self._used():
                return function(*args, **kwargs)

        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            async with self._used_async():
                return await function(*args, **kwargs)

        def generator(*args: Any, **kwargs: Any) -> Any:
            def body() -> Any:
                with self._used():
                    return (yield from function(*args, **kwargs))

            return (yield from isolated(body()))

        async def async_generator(*args: Any, **kwargs: Any) -> Any:
            async def body() -> Any:
                async with self._used_async(), aclosing(function(*args, **kwargs)) as items:
                    async for item in items:
                        yield item

            async with aclosing(isolated_async(body())) as items:
                async for item in items:
                    yield item

        kinds = (
            (inspect.iscoroutinefunction, coroutine),
            (inspect.isasyncgenfunction, async_generator),
            (inspect.isgeneratorfunction, generator),
        )
        wrapper: Any = next((wrapper for test, wrapper in kinds if test(function)), plain)
        return cast(F, functools.wraps(function)(wrapper))


def make_current(scope: Scope, span: Span | None = None) -> None:
    """Until the block is left."""
    current_scope.set(scope)
    if span is not None:
        otel_context.attach(trace.set_span_in_context(span))


def describe(error: BaseException | str) -> str:
    with suppress(Exception):
        return note(str(error)) or ""
    return ""


def record_error(span: Span, error: BaseException | str) -> None:
    if isinstance(error, BaseException):
        span.set_attribute("error.type", type(error).__name__)
        if isinstance(status := getattr(error, "status_code", None), int):
            span.set_attribute("http.response.status_code", status)
    span.set_status(Status(StatusCode.ERROR, describe(error)))


def set_known(span: Span, attributes: dict[str, Any]) -> None:
    span.set_attributes(known(attributes))


def known(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}
