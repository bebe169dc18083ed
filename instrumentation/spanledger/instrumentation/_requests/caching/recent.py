"""A bounded memory of the prompts that this process has sent, in which a new one finds its closest predecessors.

It takes no lock. A race costs at most one comparison.
"""

from collections import OrderedDict
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from spanledger.instrumentation._requests.caching.prompts import FIRST_MESSAGE, START, SYSTEM, TOOLS, Position, Prompt
from spanledger.instrumentation._shared.runtime import keep_latest

MAX_BYTES = 24 * 1024 * 1024
_MAX_PROMPTS = 2_048
_SAMPLE_BYTES = 256
_MAX_RUNS = 1_024
_SEVERAL_TASKS = object()


class Sender(NamedTuple):
    cache: Hashable
    """The address, the model and any stored content, which between them have one cache."""
    task: Hashable
    run_id: Hashable


class Keys(NamedTuple):
    """The keys under which a prompt is found, the most telling first."""

    close: list[int]
    """These find a prompt with the same opening, first message or task."""
    loose: list[int]
    """These find one even if a part of its opening differs. The last finds any."""
    opening: int


_NO_KEYS = Keys([], [], 0)


@dataclass(slots=True, eq=False)
class Sent:
    """A request, and what it has put in the seller's cache."""

    prompt: Prompt | None
    """None once it has been forgotten."""
    sender: Sender
    keys: Keys
    sent_ns: int
    entries: dict[Position, int] = field(default_factory=dict)
    """Where entries end, each with the time at which it expires, as if no small change had been made."""
    shared: Position = START
    """The end of the prefix that it has in common with other conversations."""
    shared_tokens: int | None = None
    input_tokens: int | None = None
    shown_output_tokens: int = 0


class RecentPrompts:
    """Each run is judged on its own traffic, since a mended run differs from the last in just a small change.

    Where each run has one task, as in a service that makes one for each request, those runs are judged together.
    """

    def __init__(self) -> None:
        self._readable: dict[int, Sent] = {}
        self._under_way: dict[int, Sent] = {}
        self._held: OrderedDict[Sent, int] = OrderedDict()
        self._held_bytes = 0
        self._only_tasks: OrderedDict[Hashable, object] = OrderedDict()

    def keys_of(self, prompt: Prompt, sender: Sender, habit: Hashable) -> Keys:
        """`habit` is how the request uses the cache. A run that does so otherwise is another version."""
        is_alone = self._only_tasks.get(sender.run_id, sender.task) == sender.task
        keep_latest(self._only_tasks, sender.run_id, sender.task if is_alone else _SEVERAL_TASKS, _MAX_RUNS)
        scopes = [hash((sender.cache, sender.run_id))]
        if is_alone and sender.run_id:
            scopes.append(hash((sender.cache, None, habit)))
        opening, first, loose = _samples_of(prompt)

        def keys(kind: str, samples: tuple[Hashable, ...]) -> list[int]:
            return [hash((scope, kind, *numbered)) for scope in scopes for numbered in enumerate(samples)]

        return Keys(keys("close", (first, opening, sender.task)), keys("loose", loose), hash((sender.cache, opening)))

    def readable(self, keys: list[int], run_id: Hashable) -> list[Sent]:
        """The latest prompts under these keys that are in the cache."""
        return self._found(self._readable, keys, run_id)

    def under_way(self, keys: Keys, run_id: Hashable) -> list[Sent]:
        found = self._found(self._under_way, [*keys.close, keys.loose[-1]], run_id)
        return [one for one in found if one not in self._held]

    def _found(self, index: dict[int, Sent], keys: list[int], run_id: Hashable) -> list[Sent]:
        return [
            one
            for one in dict.fromkeys(filter(None, map(index.get, keys)))
            if one.sender.run_id == run_id or self._only_tasks.get(one.sender.run_id) is not _SEVERAL_TASKS
        ]

    def has_opening_under_way(self, keys: Keys) -> bool:
        return keys.opening in self._under_way

    def add_under_way(self, sent: Sent) -> None:
        self._under_way |= dict.fromkeys((*sent.keys.close, *sent.keys.loose, sent.keys.opening), sent)

    def add_readable(self, sent: Sent, length: int) -> None:
        _remove(self._under_way, sent)
        self._readable |= dict.fromkeys((*sent.keys.close, *sent.keys.loose), sent)
        self._held[sent] = length
        self._held_bytes += length
        with suppress(KeyError):
            while self._held_bytes > MAX_BYTES or len(self._held) > _MAX_PROMPTS:
                oldest, its_length = self._held.popitem(last=False)
                self._held_bytes -= its_length
                self.forget(oldest)

    def forget(self, sent: Sent) -> None:
        sent.prompt, length = None, self._held.pop(sent, 0)
        self._held_bytes -= length
        _remove(self._readable, sent)
        _remove(self._under_way, sent)
        sent.keys, sent.entries = _NO_KEYS, {}

    def clear(self) -> None:
        for sent in [*self._held, *self._under_way.values()]:
            self.forget(sent)
        self._only_tasks.clear()


def _samples_of(prompt: Prompt) -> tuple[Hashable, Hashable, tuple[Hashable, ...]]:
    """Digests of the opening, of the start of the first message, and of some parts of the opening."""
    segments, end = prompt.segments, prompt.opening_end
    system = b"".join([segments[SYSTEM], *segments[FIRST_MESSAGE:end]])
    tools, whole = xxh3_64_intdigest(segments[TOOLS]), xxh3_64_intdigest(system)
    first = xxh3_64_intdigest(memoryview(segments[end])[: 4 * _SAMPLE_BYTES]) if end < len(segments) else None
    # Agents often share a header or a footer. So two samples lie deep in the text, each counted from one end.
    deep = 1 << (len(system) * 3 // 4).bit_length() >> 1
    starts = (len(system) - deep, deep, len(system) - _SAMPLE_BYTES, 0)
    parts = (hash(system[start : start + _SAMPLE_BYTES]) for start in starts)
    return (tools, whole), first, (whole, *parts, tools, None)


def _remove(index: dict[int, Sent], sent: Sent) -> None:
    close, loose, opening = sent.keys
    for key in (*close, *loose, opening) if index else ():
        if index.get(key) is sent:
            index.pop(key, None)


recent = RecentPrompts()
