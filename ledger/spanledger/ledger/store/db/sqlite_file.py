"""Noticing that a SQLite file was deleted or replaced. SQLite itself goes on writing to the file that it opened."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_Identity = tuple[int, int]


class SqliteFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._opened: _Identity | None = None
        self._log: _Identity | None = None

    def note_opened(self) -> None:
        self._opened = self._opened or _identity(self._path)

    def note_written(self) -> None:
        self._log = _identity(self._beside("-wal"))

    def is_replaced(self) -> bool:
        return self._opened is not None and _identity(self._path) != self._opened

    def log_is_ours(self) -> bool:
        """Ask only while a connection is open: once the log is closed, another file can take its identity."""
        return self._log is not None and _identity(self._beside("-wal")) == self._log

    def forget(self, *, log_is_ours: bool) -> None:
        """SQLite finds its log by name, and would apply the old file's log to the new file."""
        if log_is_ours or _identity(self._path) is None:
            for suffix in ("-shm", "-wal"):
                with suppress(OSError):
                    self._beside(suffix).unlink()
        self._opened = self._log = None

    @contextmanager
    def taking_turns(self) -> Iterator[None]:
        """With all other threads and processes, so that none removes the log that another has just begun."""
        with ExitStack() as stack:
            if sys.platform != "win32":
                import fcntl

                with suppress(OSError):
                    folder = os.open(self._beside("").parent, os.O_RDONLY)
                    stack.callback(os.close, folder)
                    fcntl.flock(folder, fcntl.LOCK_EX)
            yield

    def _beside(self, suffix: str) -> Path:
        """SQLite follows symbolic links."""
        return Path(os.path.realpath(self._path) + suffix)


def _identity(path: Path) -> _Identity | None:
    try:
        found = path.stat()
    except OSError:
        return None
    return found.st_dev, found.st_ino
