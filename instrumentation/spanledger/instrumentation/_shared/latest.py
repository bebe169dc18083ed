"""Remembering things in a process that may run for ever."""

from collections import OrderedDict
from contextlib import suppress
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


def keep_latest(entries: OrderedDict[K, V], key: K, value: V, most: int) -> None:
    """Make this the newest entry, and forget the oldest if there are more than `most`."""
    entries[key] = value
    with suppress(KeyError):  # another thread may take entries out meanwhile
        entries.move_to_end(key)
        if len(entries) > most:
            entries.popitem(last=False)
