"""Which blocks are current.

A generator has no context of its own. A block in one stays current in the consumer between items, ends out of order,
and is missing where each item is fetched in a fresh context, as Starlette does. A `Stay` knows its generator, so that
all three can be put right.
"""

import asyncio
import contextlib
import inspect
import sys
import threading
from collections.abc import Iterator
from dataclasses import replace
from enum import IntEnum
from types import FrameType
from typing import NamedTuple

from opentelemetry import context as otel_context
from opentelemetry.context import Context

from spanledger.instrumentation._runtime import Scope, current_scope


class Level(IntEnum):
    RUN = 0
    SESSION = 1
    TASK = 2
    CALL = 3


class Position(NamedTuple):
    scope: Scope
    context: Context

    @classmethod
    def current(cls) -> "Position":
        return cls(current_scope.get(), otel_context.get_current())

    def make_current(self) -> None:
        current_scope.set(self.scope)
        otel_context.attach(self.context)


class Stay:
    """One use of a block. Leaving it also undoes whatever the body left current."""

    _level: Level
    _outside: Position

    def __init__(self, level: Level, holder: FrameType | None) -> None:
        rejoin()
        for outer in _current_stays():
            if outer._level < level or not outer._is_suspended():
                break
            outer._outside.make_current()  # this block follows that one, and is no part of it
        self._level, self._worker = level, _worker()
        self._generator = holder if holder and _is_generator(holder) else None
        self._outside = self._inside = Position.current()
        self._abandoned = False

    def __enter__(self) -> "Stay":
        current_scope.set(replace(self._outside.scope, stay=self))
        if self._generator:
            _held.setdefault(self._generator, []).append(self)
        return self

    def entered(self) -> None:
        """The block has made its scope and its span current."""
        if self._generator:
            self._inside = Position.current()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        above: list[Stay] = []
        for stay in _current_stays():
            if stay is self:
                # A generator may be finalised much later, in the middle of other work.
                if not self._generator or all(one._generator for one in above):
                    self._outside.make_current()
                    _drop_abandoned()
                break
            above.append(stay)
        if self._generator:
            self._abandoned, self._inside = isinstance(error, GeneratorExit), self._outside
            _held[self._generator].remove(self)
            if not _held[self._generator]:
                del _held[self._generator]

    def _is_suspended(self) -> bool:
        """Other threads and asyncio tasks may be the generator's own work, so only its consumer can tell."""
        if self not in _held.get(self._generator, ()) or self._worker != _worker():
            return False
        return all(frame is not self._generator for frame in _stack())


_held: dict[FrameType | None, list[Stay]] = {}
"""The open blocks of each generator, outermost first."""


def rejoin() -> None:
    """Call before work begins, so that it is filed under the blocks that its code stands in."""
    _drop_abandoned()
    if _held and (own := next(filter(None, map(_held.get, _stack())), None)):
        innermost, current = own[-1], set(_current_stays())
        others = current.difference(_stays_of(innermost._inside.scope))
        if innermost not in current and all(stay._generator for stay in others):
            innermost._inside.make_current()


def holder_of_block(frame: FrameType) -> FrameType:
    """The frame with the `with` statement, beyond any context managers that the application has wrapped around ours."""
    while frame.f_back and (_in_contextlib(frame) or (_is_generator(frame) and _in_contextlib(frame.f_back))):
        frame = frame.f_back
    return frame


def _drop_abandoned() -> None:
    while (stay := current_scope.get().stay) and stay._abandoned:
        stay._outside.make_current()


def _current_stays() -> Iterator[Stay]:
    return _stays_of(current_scope.get())


def _stays_of(scope: Scope) -> Iterator[Stay]:
    while stay := scope.stay:
        yield stay
        scope = stay._outside.scope


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def _worker() -> tuple[int, int]:
    loop = asyncio._get_running_loop()
    return threading.get_ident(), id(loop and asyncio.current_task(loop))


def _is_generator(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR))


def _in_contextlib(frame: FrameType) -> bool:
    return frame.f_globals is vars(contextlib)
