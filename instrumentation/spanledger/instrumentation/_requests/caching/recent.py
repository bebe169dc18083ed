"""A bounded memory of the prompts that this process has sent, in which a new one finds its closest predecessors.

It takes no lock. A race costs at most one comparison.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from spanledger.instrumentation._requests.caching.prompts import FIRST_MESSAGE, START, SYSTEM, TOOLS, Position, Prompt

MAX_BYTES = 24 * 1024 * 1024
_MAX_PROMPTS = 2_048
_SAMPLE_BYTES = 256
_OPENING, _CLOSE_KEYS = 1, 3
"""The index of the key for the tools and the system text, and how many keys find a prompt with the same work."""


@dataclass(slots=True, eq=False)
class Sent:
    """A request, and what it has put in the seller's cache."""

    prompt: Prompt | None
    """None once it has been forgotten."""
    keys: list[Hashable]
    sent_ns: int
    run_id: object
    entries: dict[Position, int] = field(default_factory=dict)
    """Where entries end, each with the time at which it expires, as if no small change had been made."""
    shared: Position = START
    """The end of the prefix that it has in common with other conversations."""
    shared_tokens: int | None = None
    input_tokens: int | None = None
    shown_output_tokens: int = 0


class Sender(NamedTuple):
    cache: Hashable
    """The address and the model, which between them have one cache."""
    task: Hashable
    run_id: object


def keys_of(prompt: Prompt, sender: Sender) -> list[Hashable]:
    """The keys under which a prompt is found. The later ones find a prompt even if a part of its opening differs."""
    segments, end = prompt.segments, prompt.opening_end
    tools = xxh3_64_intdigest(segments[TOOLS])
    system = b"".join([segments[SYSTEM], *segments[FIRST_MESSAGE:end]])
    first = bytes(memoryview(segments[end])[: 4 * _SAMPLE_BYTES]) if end < len(segments) else b""
    whole = xxh3_64_intdigest(system)
    samples = (
        hash(first),
        (tools, whole),
        sender.task,
        whole,
        hash(system[-_SAMPLE_BYTES:]),
        hash(system[:_SAMPLE_BYTES]),
        tools,
    )
    return [hash((sender.cache, *numbered)) for numbered in enumerate((*samples, None))]


class RecentPrompts:
    def __init__(self) -> None:
        self._readable: dict[Hashable, Sent] = {}
        self._under_way: dict[Hashable, Sent] = {}
        self._held: OrderedDict[Sent, int] = OrderedDict()
        self._held_bytes = 0

    def readable(self, keys: list[Hashable]) -> Iterator[tuple[Sent, bool]]:
        """The latest prompts under these keys that are in the cache, each with whether its key is a close one."""
        for number, key in enumerate(keys):
            if found := self._readable.get(key):
                yield found, number < _CLOSE_KEYS

    def under_way(self, keys: list[Hashable]) -> list[Sent]:
        found = (self._under_way.get(key) for key in (*keys[:_CLOSE_KEYS], keys[-1]))
        return [one for one in dict.fromkeys(found) if one and one not in self._held]

    def has_opening_under_way(self, keys: list[Hashable]) -> bool:
        return keys[_OPENING] in self._under_way

    def add_under_way(self, sent: Sent) -> None:
        self._under_way |= dict.fromkeys(sent.keys, sent)

    def add_readable(self, sent: Sent, length: int) -> None:
        _remove(self._under_way, sent)
        self._readable |= dict.fromkeys(sent.keys, sent)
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
        sent.keys, sent.entries = [], {}

    def clear(self) -> None:
        for sent in [*self._held, *self._under_way.values()]:
            self.forget(sent)


def _remove(index: dict[Hashable, Sent], sent: Sent) -> None:
    for key in sent.keys if index else ():
        if index.get(key) is sent:
            index.pop(key, None)


recent = RecentPrompts()
