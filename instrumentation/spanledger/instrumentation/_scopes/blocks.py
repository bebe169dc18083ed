"""The machinery behind `run`, `session`, `task` and the calls: entering a block, and knowing which are current.

Most of it is there for generators, which have no context of their own. A block in one stays current in the consumer
between items, ends out of order, and is missing where each item is fetched in a fresh context, as Starlette does. An
`OpenBlock` knows its generator, so that all three can be put right.
"""

import asyncio
import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    aclosing,
    asynccontextmanager,
    contextmanager,
)
from dataclasses import replace
from enum import IntEnum
from types import FrameType, TracebackType
from typing import Any, Generic, NamedTuple, TypeVar, cast

from opentelemetry import context as otel_context
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Span

from spanledger.instrumentation._shared import patches
from spanledger.instrumentation._shared.runtime import current_trio_task
from spanledger.instrumentation._shared.scope import Scope, current_scope

T = TypeVar("T")

F = TypeVar("F", bound=Callable[..., Any])


class BlockLevel(IntEnum):
    """The kinds of block, from the outermost to the innermost."""

    RUN = 0
    SESSION = 1
    TASK = 2
    CALL = 3


class ContextSnapshot(NamedTuple):
    """Our scope and OpenTelemetry's context, as they were at one point."""

    scope: Scope
    context: Context

    @classmethod
    def take(cls) -> "ContextSnapshot":
        return cls(current_scope.get(), otel_context.get_current())

    def carried_into(self, worker: "ContextSnapshot") -> "ContextSnapshot":
        """The snapshot in which a worker does deferred work. Outside a task, the worker keeps its own parent span."""
        return self if self.scope.task else ContextSnapshot(self.scope, worker.context)

    def restore(self) -> None:
        current_scope.set(self.scope)
        otel_context.attach(self.context)


class Block(Generic[T]):
    """One object that serves as a `with` block, an `async with` block and a decorator.

    Each use gets fresh state, and the application's exception always propagates.
    """

    def __init__(
        self,
        level: BlockLevel,
        enter: Callable[[], AbstractContextManager[T]],
        enter_async: Callable[[], AbstractAsyncContextManager[T]] | None = None,
    ) -> None:
        self._level, self._enter = level, enter
        self._enter_async = enter_async or self._enter_from_async
        self._entered: list[tuple[FrameType, Any]] = []

    @asynccontextmanager
    async def _enter_from_async(self) -> AsyncIterator[T]:
        with self._enter() as value:
            yield value

    @contextmanager
    def _opened(self, with_frame: FrameType | None = None) -> Iterator[T]:
        with OpenBlock(self._level, with_frame) as block, self._enter() as value:
            block.entered()
            yield value

    @asynccontextmanager
    async def _opened_async(self, with_frame: FrameType | None = None) -> AsyncIterator[T]:
        with OpenBlock(self._level, with_frame) as block:
            async with self._enter_async() as value:
                block.entered()
                yield value

    def __enter__(self) -> T:
        with_frame = _frame_of_with_statement(sys._getframe(1))
        manager = self._opened(with_frame)
        value = manager.__enter__()
        self._entered.append((with_frame, manager))
        return value

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._take_use_of(sys._getframe(1)).__exit__(kind, error, traceback)

    async def __aenter__(self) -> T:
        with_frame = _frame_of_with_statement(sys._getframe(1))
        manager = self._opened_async(with_frame)
        value = await manager.__aenter__()
        self._entered.append((with_frame, manager))
        return value

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await self._take_use_of(sys._getframe(1)).__aexit__(kind, error, traceback)

    def _take_use_of(self, caller: FrameType) -> Any:
        """Remove and return the use that this caller entered, since threads and coroutines may share one block."""
        with_frame, uses = _frame_of_with_statement(caller), self._entered[::-1]
        use = next((use for use in uses if use[0] is with_frame), uses[0])
        self._entered.remove(use)
        return use[1]

    def __call__(self, function: F) -> F:
        def plain(*args: Any, **kwargs: Any) -> Any:
            with self._opened():
                return function(*args, **kwargs)

        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            async with self._opened_async():
                return await function(*args, **kwargs)

        def generator(*args: Any, **kwargs: Any) -> Any:
            def body() -> Any:
                with self._opened():
                    return (yield from function(*args, **kwargs))

            return (yield from isolated(body()))

        async def async_generator(*args: Any, **kwargs: Any) -> Any:
            async def body() -> Any:
                async with self._opened_async(), aclosing(function(*args, **kwargs)) as items:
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


class OpenBlock:
    """One use of a block. Leaving it also undoes whatever the body left current."""

    _level: BlockLevel
    _outside: ContextSnapshot

    def __init__(self, level: BlockLevel, with_frame: FrameType | None) -> None:
        patches.reapply_lost()
        restore_enclosing_blocks()
        for outer in _current_blocks():
            if outer._level < level or not outer._is_suspended():
                break
            outer._outside.restore()  # this block follows that one, and is no part of it
        self._level, self._thread_and_task = level, _thread_and_task()
        self._generator = with_frame if with_frame and _is_generator(with_frame) else None
        self._outside = self._inside = ContextSnapshot.take()
        self._abandoned = False

    def __enter__(self) -> "OpenBlock":
        current_scope.set(replace(self._outside.scope, block=self))
        if self._generator:
            _blocks_by_generator.setdefault(self._generator, []).append(self)
        return self

    def entered(self) -> None:
        """Note that the block has made its scope and its span current."""
        if self._generator:
            self._inside = ContextSnapshot.take()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        above: list[OpenBlock] = []
        for block in _current_blocks():
            if block is self:
                # A generator may be finalised much later, in the middle of other work.
                if not self._generator or all(one._generator for one in above):
                    self._outside.restore()
                    _drop_abandoned()
                break
            above.append(block)
        if self._generator:
            self._abandoned, self._inside = isinstance(error, GeneratorExit), self._outside
            _blocks_by_generator[self._generator].remove(self)
            if not _blocks_by_generator[self._generator]:
                del _blocks_by_generator[self._generator]

    def _is_suspended(self) -> bool:
        """True if the block's generator is paused.

        Only its consumer can tell, as other threads may be working for it.
        """
        if self not in _blocks_by_generator.get(self._generator, ()) or self._thread_and_task != _thread_and_task():
            return False
        return all(frame is not self._generator for frame in _stack())


_blocks_by_generator: dict[FrameType | None, list[OpenBlock]] = {}
"""The open blocks of each generator, outermost first."""


def make_current(scope: Scope, span: Span | None = None) -> None:
    """Make a scope, and perhaps a span, current until the enclosing block is left."""
    current_scope.set(scope)
    if span is not None:
        otel_context.attach(trace.set_span_in_context(span))


def restore_enclosing_blocks() -> None:
    """Makes current the blocks that the calling generator opened, and drops abandoned ones. Call it before a span."""
    _drop_abandoned()
    if _blocks_by_generator and (own := next(filter(None, map(_blocks_by_generator.get, _stack())), None)):
        innermost, current = own[-1], set(_current_blocks())
        others = current.difference(_blocks_of(innermost._inside.scope))
        if innermost not in current and all(block._generator for block in others):
            innermost._inside.restore()


def isolated(inner: Generator[T, Any, Any], begin: Callable[[], None] | None = None) -> Generator[T, Any, Any]:
    """Wrap a generator so that it keeps its tracing context to itself. `begin` runs there before its first step.

    Otherwise a span that it makes current stays so between items, and for good if the caller abandons the generator.
    """
    own = _GeneratorContext(begin)
    step: Any = inner.send
    value: Any = None
    while True:
        try:
            with own:
                item = step(value)
        except StopIteration as stop:
            return stop.value
        try:
            step, value = inner.send, (yield item)
        except GeneratorExit:
            with own:
                inner.close()
            raise
        except BaseException as error:
            step, value = inner.throw, error


async def isolated_async(
    inner: AsyncGenerator[T, Any], begin: Callable[[], None] | None = None
) -> AsyncGenerator[T, Any]:
    own = _GeneratorContext(begin)
    step: Any = inner.asend
    value: Any = None
    while True:
        try:
            with own:
                item = await step(value)
        except StopAsyncIteration:
            return
        try:
            step, value = inner.asend, (yield item)
        except GeneratorExit:
            with own:
                await inner.aclose()
            raise
        except BaseException as error:
            step, value = inner.athrow, error


class _GeneratorContext:
    """Swaps a generator's tracing context in for each step, and out again."""

    def __init__(self, begin: Callable[[], None] | None) -> None:
        restore_enclosing_blocks()
        self._other = ContextSnapshot.take()
        if begin:
            with self:
                begin()

    def _swap(self, *_: object) -> None:
        snapshot, self._other = self._other, ContextSnapshot.take()
        snapshot.restore()

    __enter__ = __exit__ = _swap


def _frame_of_with_statement(frame: FrameType) -> FrameType:
    """The frame with the `with` statement, beyond any context managers that the application has wrapped around ours."""
    while frame.f_back and (_in_contextlib(frame) or (_is_generator(frame) and _in_contextlib(frame.f_back))):
        frame = frame.f_back
    return frame


def _drop_abandoned() -> None:
    while (block := current_scope.get().block) and block._abandoned:
        block._outside.restore()


def _current_blocks() -> Iterator[OpenBlock]:
    return _blocks_of(current_scope.get())


def _blocks_of(scope: Scope) -> Iterator[OpenBlock]:
    while block := scope.block:
        yield block
        scope = block._outside.scope


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def _thread_and_task() -> tuple[int, int]:
    return threading.get_ident(), id(_current_async_task())


def _current_async_task() -> object | None:
    loop = asyncio._get_running_loop()
    return (loop and asyncio.current_task(loop)) or current_trio_task()


def _is_generator(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR))


def _in_contextlib(frame: FrameType) -> bool:
    return frame.f_globals is vars(contextlib)
