"""Which blocks are current.

A generator has no context of its own. A block in one stays current in the consumer between items, ends out of order,
and is missing where each item is fetched in a fresh context, as Starlette does. An `OpenBlock` knows its generator,
so that all three can be put right.
"""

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

from spanledger.instrumentation._scopes.event_loops import current_async_task
from spanledger.instrumentation._shared import patches
from spanledger.instrumentation._shared.scope import Scope, current_scope


class BlockLevel(IntEnum):
    """From the outermost to the innermost."""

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
        """For work that is done later. Outside a task, its parent span is the application's business."""
        return self if self.scope.task else ContextSnapshot(self.scope, worker.context)

    def restore(self) -> None:
        current_scope.set(self.scope)
        otel_context.attach(self.context)


class OpenBlock:
    """One use of a block. Leaving it also undoes whatever the body left current."""

    _level: BlockLevel
    _outside: ContextSnapshot

    def __init__(self, level: BlockLevel, with_frame: FrameType | None) -> None:
        patches.mend()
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
        """The block has made its scope and its span current."""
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
        """Other threads and async tasks may be the generator's own work, so only its consumer can tell."""
        if self not in _blocks_by_generator.get(self._generator, ()) or self._thread_and_task != _thread_and_task():
            return False
        return all(frame is not self._generator for frame in _stack())


_blocks_by_generator: dict[FrameType | None, list[OpenBlock]] = {}
"""The open blocks of each generator, outermost first."""


def restore_enclosing_blocks() -> None:
    """Call before work begins, so that it is filed under the blocks that its code stands in."""
    _drop_abandoned()
    if _blocks_by_generator and (own := next(filter(None, map(_blocks_by_generator.get, _stack())), None)):
        innermost, current = own[-1], set(_current_blocks())
        others = current.difference(_blocks_of(innermost._inside.scope))
        if innermost not in current and all(block._generator for block in others):
            innermost._inside.restore()


def frame_of_with_statement(frame: FrameType) -> FrameType:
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
    return threading.get_ident(), id(current_async_task())


def _is_generator(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR))


def _in_contextlib(frame: FrameType) -> bool:
    return frame.f_globals is vars(contextlib)
