"""No connection may cross a fork: SQLite's locks would not follow it, and a socket would be shared."""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

FORK_WAIT_S = 10.0


class Pooled(Protocol):
    def close(self) -> None: ...
    def reset_in_child(self) -> None: ...


class _Gate:
    def __init__(self) -> None:
        self.members: weakref.WeakSet[Pooled] = weakref.WeakSet()
        self._reset()

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._in_use = self._forking = 0

    @contextmanager
    def connection_in_use(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._forking)
            self._in_use += 1
        try:
            yield
        finally:
            with self._changed:
                self._in_use -= 1
                self._changed.notify_all()

    def before_fork(self) -> None:
        with self._changed:
            self._forking += 1
            self._changed.wait_for(lambda: self._in_use <= 0, FORK_WAIT_S)
        for member in list(self.members):
            member.close()

    def in_parent(self) -> None:
        with self._changed:
            self._forking -= 1
            self._changed.notify_all()

    def in_child(self) -> None:
        self._reset()
        for member in list(self.members):
            member.reset_in_child()


gate = _Gate()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=gate.before_fork, after_in_parent=gate.in_parent, after_in_child=gate.in_child)
