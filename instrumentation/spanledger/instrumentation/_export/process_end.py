"""Saving spans where `atexit` comes too late or never: at SIGTERM, at `os._exit`, and as a pool's worker returns."""

import asyncio
import ctypes
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

from spanledger.instrumentation._shared import patches
from spanledger.instrumentation._shared.faults import contain_faults

EXIT_WAIT_S = 10.0
RESULT_WAIT_S = 3.0

_POOL_MODULES = ("multiprocessing.pool", "concurrent.futures.process")
_SPANS_ARE_LOST = "the last spans before a SIGTERM are lost"
_TERM = int(signal.SIGTERM)
_DEFAULT = 0

# The module under `signal`, so that it does not matter how the application imported that.
_core: Any = vars(signal)["_signal"]
_set_handler, _get_handler, _SIG_DFL = _core.signal, _core.getsignal, _core.SIG_DFL


class _SpanBuffer(Protocol):
    """Something that holds ended spans in memory: the writer, or a provider's exporters."""

    is_stalled: bool
    """True if the last `save` failed, and the buffer has not recovered since."""

    def save(self, timeout_s: float, *, last_chance: bool) -> None: ...


_unsaved: dict[_SpanBuffer, None] = {}


def save_at_process_end() -> None:
    _sigterm.turn_on()
    patches.wrap("os:_exit", _save_and_exit, without_it="the last spans of a forked worker, such as Celery's, are lost")
    # A pool's worker may have looked up its queue's `put` before we were there, but not this.
    patches.wrap(
        "multiprocessing.reduction:ForkingPickler.dumps",
        _save_before_result,
        without_it="a pool's results can reach its parent a moment before their spans reach the ledger",
    )


def mark_unsaved(buffer: _SpanBuffer) -> None:
    if buffer not in _unsaved:
        _unsaved[buffer] = None
        _sigterm.update()


def mark_saved(buffer: _SpanBuffer) -> None:
    if _unsaved.pop(buffer, False) is None:
        _sigterm.update()


def _save_all() -> None:
    deadline = time.monotonic() + EXIT_WAIT_S
    for buffer in list(_unsaved):
        while True:
            # Celery's parent sends SIGTERM to a child that is leaving, and the child's handler calls `sys.exit`.
            with suppress(SystemExit):
                with contain_faults("saving spans as the process ends"):
                    buffer.save(max(deadline - time.monotonic(), 0), last_chance=True)
                break


def _save_and_exit(exit_now: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    try:
        _save_all()
    finally:
        exit_now(*args, **kwargs)


def _save_before_result(dumps: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Save before a worker sends its result, since the parent may then read the ledger or kill the worker."""
    if _unsaved and _is_pool_worker() and not asyncio._get_running_loop():
        deadline = time.monotonic() + RESULT_WAIT_S
        for buffer in list(_unsaved):
            if not buffer.is_stalled:
                with contain_faults("saving a job's spans"):
                    buffer.save(max(deadline - time.monotonic(), 0), last_chance=False)
    return dumps(*args, **kwargs)


def _is_pool_worker() -> bool:
    """True only in a pool. Other children of `multiprocessing` may be serving requests, as uvicorn's are."""
    target = getattr(multiprocessing.current_process(), "_target", None)
    return getattr(target, "__module__", None) in _POOL_MODULES


def _reset_in_child() -> None:
    _unsaved.clear()
    _sigterm.reset_in_child()


class _SigtermDeferrer:
    """Puts off a default SIGTERM until spans are saved, in a way that the application cannot see.

    Our handler stands in for the default and for nothing else. Python runs a handler only between two steps of the main
    thread, so a long call into C would put the signal off for as long as it lasts. The operating system therefore keeps
    the real default whenever there is nothing to save. Only Python's C interface can switch that from any thread.
    """

    def __init__(self, has_unsaved: Callable[[], bool], save: Callable[[], None]) -> None:
        self._has_unsaved, self._save = has_unsaved, save
        self._handler = self._handle  # one object, to know it by
        self._is_on = self._is_handling = self._is_stale = False
        self._lock = threading.RLock()
        self._forking: set[int] = set()
        self._pythons_action: int | None = None
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._before_fork, after_in_parent=self._in_parent)

    def turn_on(self) -> None:
        if self._is_on or os.name != "posix":
            return
        with patches.skip_on_error("SIGTERM", without_it=_SPANS_ARE_LOST):
            address, number = ctypes.c_void_p, ctypes.c_int
            self._get_action = ctypes.PYFUNCTYPE(address, number)(("PyOS_getsig", ctypes.pythonapi))
            self._set_action = ctypes.PYFUNCTYPE(address, number, address)(("PyOS_setsig", ctypes.pythonapi))
            patches.wrap((_core, "signal"), self._signal, without_it=_SPANS_ARE_LOST)
            patches.wrap((_core, "getsignal"), self._getsignal, without_it=_SPANS_ARE_LOST)
            patches.on_undo(self, _SigtermDeferrer._turn_off)
            self._is_on = True
            self.update()

    def update(self) -> None:
        """Call when `has_unsaved` changes. It never waits, since a signal may have stopped the lock's holder."""
        self._is_stale = True
        while self._is_on and self._is_stale and self._lock.acquire(blocking=False):
            try:
                self._is_stale = False
                self._stand_in_for_the_default()
                self._switch(catch=self._is_handling or (self._has_unsaved() and not self._forking))
            finally:
                self._lock.release()

    def _stand_in_for_the_default(self) -> None:
        if _get_handler(_TERM) is _SIG_DFL and not self._get_action(_TERM):
            with suppress(ValueError):  # only the main thread may, so the next update tries again
                _set_handler(_TERM, self._handler)
                self._pythons_action = self._get_action(_TERM)

    def reset_in_child(self) -> None:
        self._lock, self._forking, self._is_handling = threading.RLock(), set(), False
        self.update()

    def _stands_in(self) -> bool:
        """True if our handler is in place, and the application has set none of its own, in Python or in C."""
        return _get_handler(_TERM) is self._handler and self._get_action(_TERM) in (None, self._pythons_action)

    def _switch(self, *, catch: bool) -> None:
        if self._stands_in():
            self._set_action(_TERM, self._pythons_action if catch else _DEFAULT)

    def _handle(self, *_: object) -> None:
        if self._is_handling:
            return
        self._is_handling = True
        try:
            self._save()
        finally:
            with self._lock:
                self._set_action(_TERM, _DEFAULT)
                os.kill(os.getpid(), _TERM)
            # A container's first process outlives a default SIGTERM.
            self._is_handling = False
            self.update()

    def _signal(self, set_handler: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Wraps `signal.signal`, since uvicorn and others put the default back and then raise the signal again."""
        if not args or args[0] != _TERM:
            return set_handler(*args, **kwargs)
        with self._lock:
            previous = set_handler(*args, **kwargs)
        self.update()
        return _SIG_DFL if previous is self._handler else previous

    def _getsignal(self, get_handler: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Hides our handler. Some libraries set theirs only over the default, and some call the one that they find."""
        handler = get_handler(*args, **kwargs)
        return _SIG_DFL if handler is self._handler else handler

    def _before_fork(self) -> None:
        """Use the real default during a fork, as Python forgets a signal caught in a child's first moments."""
        with self._lock:
            self._forking.add(threading.get_ident())
            self.update()

    def _in_parent(self) -> None:
        self._forking.discard(threading.get_ident())
        self.update()

    def _turn_off(self) -> None:
        with self._lock:
            self._is_on = False
            if self._stands_in():
                self._set_action(_TERM, _DEFAULT)
                with suppress(ValueError):
                    _set_handler(_TERM, _SIG_DFL)


_sigterm = _SigtermDeferrer(lambda: bool(_unsaved), _save_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_in_child)
