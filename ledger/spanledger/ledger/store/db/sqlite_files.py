"""A SQLite ledger's files on disk: noticing a replaced file, file modes, the reserve, and the copies from upgrades.

SQLite gives its own files the ledger's mode. We add a reserve of spare room and the copies, and set their modes here.
"""

import glob
import os
import shutil
import stat
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, count
from pathlib import Path
from typing import BinaryIO

_Identity = tuple[int, int]

RESERVE_BYTES = 16 * 2**20
LOG_BYTES = 6 * 2**20
SCARCE_BYTES = 2**30
CLAIM_LASTS_S = 120.0  # unless it is renewed, so that a killed `prune` does not keep the writers out
_OWNER_ONLY = 0o600

_creating = threading.Lock()


class SqliteFile:
    """Notices that the file was deleted or replaced. SQLite itself would go on writing to the file that it opened."""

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
        """Deletes the old file's log too, since SQLite finds a log by name and would apply it to the new file."""
        if log_is_ours or _identity(self._path) is None:
            for suffix in ("-shm", "-wal"):
                with suppress(OSError):
                    self._beside(suffix).unlink()
        self._opened = self._log = None

    @contextmanager
    def taking_turns(self) -> Iterator[None]:
        """Locks out other threads and processes, so that none removes a log that another has just begun."""
        with ExitStack() as stack:
            if sys.platform != "win32":
                import fcntl

                with suppress(OSError):
                    folder = os.open(self._beside("").parent, os.O_RDONLY)
                    stack.callback(os.close, folder)
                    fcntl.flock(folder, fcntl.LOCK_EX)
            yield

    def _beside(self, suffix: str) -> Path:
        """The path of one of SQLite's own files. SQLite follows symbolic links to place them."""
        return Path(os.path.realpath(self._path) + suffix)


def create_if_missing(ledger: Path) -> None:
    """Call before connecting, since SQLite would create a file that others can read. Failures are left to SQLite."""
    # Closing a file drops all of the process's locks on it, so no other thread may have connected by then.
    with _creating, suppress(OSError), _created(ledger.resolve(), _OWNER_ONLY):
        pass


def restrict_to_ledgers_mode(ledger: Path) -> None:
    """Narrows the modes of the files beside the ledger. An earlier release or a chmod may have left them wider."""
    sqlite_own = [Path(f"{ledger.resolve()}{suffix}") for suffix in ("-wal", "-shm", "-journal")]
    for file in (*sqlite_own, _reserve_of(ledger), *upgrade_copies(ledger)):
        with suppress(OSError):
            if (mode := _mode_of(file)) & ~(allowed := _mode_of(ledger) | stat.S_IRWXU):
                file.chmod(mode & allowed)


def keep_reserve(ledger: Path) -> None:
    """Sets room aside once the disk is nearly full. Even deleting needs room, so `prune` frees it on a full disk."""
    with suppress(OSError):
        if (free := shutil.disk_usage(ledger.parent).free) < SCARCE_BYTES and not is_room_claimed(ledger):
            with _created(_reserve_of(ledger), _OWNER_ONLY) as file:
                file.write(os.urandom(min(RESERVE_BYTES, free // 3)))  # random, so that no disk compresses it


def is_disk_full(ledger: Path) -> bool:
    with suppress(OSError):
        return ledger.is_file() and shutil.disk_usage(ledger.parent).free < RESERVE_BYTES
    return False


def release_reserve(ledger: Path) -> None:
    with suppress(OSError):
        _reserve_of(ledger).unlink()


def claim_room(ledger: Path) -> None:
    """Makes or renews the mark that tells other writers to leave the disk's last room to `prune`."""
    with suppress(OSError):
        _claim_of(ledger).touch(_OWNER_ONLY)


def is_room_claimed(ledger: Path) -> bool:
    try:
        return abs(time.time() - _claim_of(ledger).stat().st_mtime) < CLAIM_LASTS_S
    except OSError:
        return False


def end_claim(ledger: Path) -> None:
    with suppress(OSError):
        _claim_of(ledger).unlink()


def longest_log_bytes(ledger: Path) -> int:
    """How long SQLite's log may grow. The reserve must cover all that the log has yet to move into the file."""
    with suppress(OSError):
        return min(LOG_BYTES, shutil.disk_usage(ledger.parent).free // 16)
    return LOG_BYTES


def upgrade_copies(ledger: Path) -> list[Path]:
    file = ledger.resolve()
    return sorted(file.parent.glob(f"{glob.escape(file.name)}.format-*"))


def has_room_for_copy(ledger: Path, size: int) -> bool:
    """Asks for twice the size, since the upgrade itself may need as much again for SQLite's log."""
    return shutil.disk_usage(ledger.resolve().parent).free > 2 * size + RESERVE_BYTES


def begin_copy(ledger: Path, revision: str) -> Path:
    """Creates the empty file for a copy. Every attempt uses one name, so killed attempts leave only one file."""
    unfinished = Path(f"{ledger.resolve()}.format-{revision}.partial")
    unfinished.unlink(missing_ok=True)
    with _created(unfinished, _OWNER_ONLY):
        return unfinished


def keep_copy(unfinished: Path) -> Path:
    """Gives a finished copy a free name. An earlier copy stays, as it may be of another ledger that had this path."""
    names = map(unfinished.with_suffix, chain([""], (f".{number}" for number in count(2))))
    with suppress(OSError):
        return unfinished.rename(next(name for name in names if not name.exists()))
    return unfinished


def _identity(path: Path) -> _Identity | None:
    try:
        found = path.stat()
    except OSError:
        return None
    return found.st_dev, found.st_ino


@contextmanager
def _created(path: Path, mode: int) -> Iterator[BinaryIO]:
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        with suppress(OSError):  # some file systems have no modes
            path.chmod(mode)  # the umask may have taken the owner's rights too
        yield file


def _mode_of(file: Path) -> int:
    return stat.S_IMODE(file.stat().st_mode)


def _reserve_of(ledger: Path) -> Path:
    return ledger.with_name(f"{ledger.name}-reserve")


def _claim_of(ledger: Path) -> Path:
    return ledger.with_name(f"{ledger.name}-pruning")
