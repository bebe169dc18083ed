"""Generators that keep their tracing context to themselves.

A generator runs in its caller's context, so a span that it makes current stays current between items, and for good if
the caller abandons it. These swap the context in for each step and out again.
"""

from collections.abc import AsyncGenerator, Generator
from typing import Any, TypeVar

from spanledger.instrumentation._stays import Position, rejoin

T = TypeVar("T")


class _OwnContext:
    def __init__(self) -> None:
        rejoin()
        self._other = Position.current()

    def _swap(self, *_: object) -> None:
        position, self._other = self._other, Position.current()
        position.make_current()

    __enter__ = __exit__ = _swap


def isolated(inner: Generator[T, Any, Any]) -> Generator[T, Any, Any]:
    own = _OwnContext()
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


async def isolated_async(inner: AsyncGenerator[T, Any]) -> AsyncGenerator[T, Any]:
    own = _OwnContext()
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
