"""A bounded memory of this process's recent requests, in which each new one finds the request that it continues."""

import time
from collections import deque
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from opentelemetry.trace import SpanContext

from spanledger.instrumentation._requests.caching.recent import Sent
from spanledger.instrumentation._scopes.pairing import UnenclosedRequest
from spanledger.ledger import attributes as names
from spanledger.ledger.facts import Usage

_MAX_TURNS = 4_096
_MAX_RIVALS = 64


class TaskKey(NamedTuple):
    """What makes a row in the ledger: a declared task, or else a trace."""

    trace_id: int
    task_id: object


def task_key_of(span: Any) -> TaskKey:
    return TaskKey(span.get_span_context().trace_id, getattr(span, "attributes", {}).get(names.TASK_ID))


class Ask(NamedTuple):
    """A tool call that an answer has asked for."""

    id: str | None
    name: str | None
    arguments: int
    """A digest of the arguments."""


class Result(NamedTuple):
    """The result of an `Ask`."""

    name: str | None
    chars: int
    digest: int
    """Of the tool's name, its arguments and the result's text."""


@dataclass(slots=True, eq=False)
class Turn:
    """One request and its answer. Only `sent` leads to any text, and only until `recent` forgets that."""

    task: TaskKey
    opening: int
    """A digest of the system text."""
    message_count: int
    length: int
    """The bytes of the request's parts."""
    model_span: SpanContext
    unenclosed: UnenclosedRequest | None
    began_ns: int = field(default_factory=time.monotonic_ns)
    thread: int | None = None
    """A number that the turns of one conversation share, from its first tool call on."""
    open_asks: list[Ask] = field(default_factory=list)
    answered_ns: int = 0
    is_continued: bool = False
    """True once a request that continues it has been answered."""
    usage: Usage | None = None
    """As billed or as estimated, and None if neither is known."""
    sent: Sent | None = None
    results: tuple[Result, ...] = ()
    """The results of its asks, once a later request has carried them."""
    depth: int = 0
    results_seen: dict[int, tuple[int, int]] | None = None
    """The results in its conversation, each with the `depth` and the order in which it first came."""
    repeated_tool: str | None = None
    repeated_tokens: int = 0
    """The input that repeated results make up."""


class TurnIndex:
    """The latest turns, each under a few keys. It takes no lock, and a race costs at most one link between turns."""

    def __init__(self) -> None:
        self._by_key: dict[Hashable, list[Turn]] = {}
        self._added: deque[tuple[Turn, list[Hashable]]] = deque()

    def add(self, turn: Turn, keys: list[Hashable]) -> None:
        keys = [*keys, *((turn.task, key) for key in keys)]
        for key in keys:
            self._by_key.setdefault(key, []).append(turn)
        self._added.append((turn, keys))
        if len(self._added) > _MAX_TURNS:
            oldest, its_keys = self._added.popleft()
            for key in its_keys:
                with suppress(KeyError, ValueError):
                    self._by_key[key].remove(oldest)
                    if not self._by_key[key]:
                        del self._by_key[key]

    def find(self, key: Hashable, task: TaskKey | None = None, *, only_waiting: bool = False) -> list[Turn]:
        """The latest turns under a key, in one task or in all, and perhaps only those that wait for a tool."""
        found = reversed(self._by_key.get(key if task is None else (task, key), ()))
        return list(islice((turn for turn in found if turn.open_asks or not only_waiting), _MAX_RIVALS))

    def clear(self) -> None:
        self._by_key, self._added = {}, deque()


answered = TurnIndex()
"""Turns by the digest of their last message, and by the ids under which the seller keeps their history."""
asking = TurnIndex()
"""Turns by the id and the name of each tool call that they ask for. Other traffic cannot push these out."""
