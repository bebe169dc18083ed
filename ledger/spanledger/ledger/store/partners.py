"""Finding the traces that must be settled together, because they may hold the same calls or one task's frames.

A link is never removed while its trace is stored: a trace that has lost its reason to be linked must settle its former
partners once more, and a needless link only costs time.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from zlib import crc32

import msgspec
from sqlalchemy import Connection, select

from spanledger.ledger.accounting.repeats import CLOCK_SLACK_NS
from spanledger.ledger.accounting.settle import Settlement
from spanledger.ledger.facts import Fact
from spanledger.ledger.store.bulk import insert_rows, select_in
from spanledger.ledger.store.schema import call_windows, links
from spanledger.ledger.text import int_digest

_SLOT_BITS = 33  # 8.6 seconds
_MAX_SLOTS = 1024  # a call that lasts over two hours is compared for its first two only

Link = tuple[int, int, int]  # a trace, the key that it offers and the key that it wants


class _Window(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """Enough of a call to rule out nearly all others. `merge` decides about the rest."""

    id_hash: int
    start_ns: int
    length_ns: int
    resource: int = 0
    input_tokens: int | None = None
    lone: bool = False


_DECODER = msgspec.msgpack.Decoder(list[_Window])
_Windows = dict[tuple[int, int, int], list[_Window]]  # by time slot, scope and trace
_scope_hash = lru_cache(maxsize=1024)(lambda scope: crc32(scope.encode()))


def link_duplicates(connection: Connection, new_facts: dict[int, list[Fact]]) -> None:
    """Only spans of different scopes merge across traces, so a ledger with one producer reads nothing here."""
    fresh = _windows(new_facts)
    insert_rows(connection, call_windows, [(*key, msgspec.msgpack.encode(windows)) for key, windows in fresh.items()])
    scopes = {scope for _, scope, _ in fresh}
    query = (
        select(call_windows).where(call_windows.c.scope != min(scopes)) if len(scopes) == 1 else select(call_windows)
    )
    slots: dict[int, _Slot] = defaultdict(_Slot)
    for slot, scope, trace, body in select_in(connection, query, call_windows.c.slot, {key[0] for key in fresh}):
        slots[slot].add(scope, trace, _DECODER.decode(body))
    pairs = {
        (min(trace, other), max(trace, other))
        for (slot, scope, trace), windows in fresh.items()
        if slot in slots
        for window in windows
        for other in slots[slot].partners(scope, trace, window)
    }
    rows = [(trace, key, key) for pair in pairs for key in [int_digest(repr(pair))] for trace in pair]
    insert_rows(connection, links, rows, if_new=True)


def _windows(new_facts: dict[int, list[Fact]]) -> _Windows:
    windows: _Windows = defaultdict(list)
    for trace, facts in new_facts.items():
        for fact in facts:
            start, length = fact.start_ns, fact.end_ns - fact.start_ns
            if fact.role == "model" and (model := fact.model):
                tokens = model.raw_usage.input if model.raw_usage else None if model.partial else model.usage.input
                id_hash = crc32(model.response_id.encode()) if model.response_id else 0
                window = _Window(id_hash, start, length, fact.origin.resource % 65_521 + 1, tokens, not fact.parent_id)
            elif fact.tool and fact.tool.call_id:
                window = _Window(crc32(fact.tool.call_id.encode()), start, length)
            else:
                continue
            scope, first = _scope_hash(fact.origin.scope), start >> _SLOT_BITS
            windows[first, scope, trace].append(window)
            if (last := fact.end_ns >> _SLOT_BITS) > first:
                for slot in range(first + 1, min(last, first + _MAX_SLOTS) + 1):
                    windows[slot, scope, trace].append(window)
    return windows


_Entry = tuple[int, _Window]


class _Slot:
    """The calls under way in one slot of time, by scope."""

    def __init__(self) -> None:
        self._scopes: dict[int, dict[object, list[_Entry]]] = defaultdict(lambda: defaultdict(list))

    def add(self, scope: int, trace: int, windows: list[_Window]) -> None:
        index = self._scopes[scope]
        for window in windows:
            if window.id_hash:
                index[window.id_hash].append((trace, window))
            if window.resource:
                index[window.resource, window.lone, window.input_tokens].append((trace, window))
                index[window.resource, window.lone].append((trace, window))

    def partners(self, scope: int, trace: int, window: _Window) -> Iterator[int]:
        for other_scope, index in self._scopes.items():
            if other_scope != scope:
                for key in _keys_to_try(window):
                    for other_trace, other in index.get(key, ()):
                        if other_trace != trace and _may_be_same(window, other):
                            yield other_trace


def _keys_to_try(window: _Window) -> Iterator[object]:
    yield window.id_hash
    for lone in (True, False) if window.lone else (True,):
        if window.input_tokens is None:
            yield window.resource, lone
        else:
            yield window.resource, lone, window.input_tokens
            yield window.resource, lone, None


def _may_be_same(one: _Window, other: _Window) -> bool:
    if one.start_ns > other.start_ns + other.length_ns or other.start_ns > one.start_ns + one.length_ns:
        return False
    if one.id_hash and other.id_hash:
        return one.id_hash == other.id_hash
    return any(
        inner.lone and inner.start_ns >= outer.start_ns - CLOCK_SLACK_NS
        for inner, outer in ((one, other), (other, one))
    )


def declared_links(trace: int, alone: Settlement) -> Iterator[Link]:
    """A metric key links all traces that use it in a session. A frame and its task want each other."""
    turns = [(task.session_id, (task.task_id, task.labels.task_id)) for task in alone.tasks]
    for session_id, names in turns + [(replay.session_id, replay.names) for replay in alone.replays]:
        for name in filter(None, names if session_id else ()):
            key = _link_key("task", session_id, name)
            yield trace, key, -key
    for call in (call for task in alone.tasks if task.session_id for call in task.tally.calls):
        if call.labels.metric_key and call.place.session_id:
            key = _link_key("metric", call.place.session_id, call.labels.metric_key)
            yield trace, key, key
    for framed in alone.frames:
        key = _link_key("task", framed.session_id, framed.task_id)
        yield trace, -key, key
        key = _link_key("frames", framed.session_id, framed.task_id)
        yield trace, key, key


def _link_key(kind: str, session_id: str | None, name: str) -> int:
    return int_digest(repr((kind, session_id, name)))


def linked_pairs(connection: Connection, keys: Iterable[int]) -> set[tuple[int, int]]:
    """Enough pairs to connect these traces with all their partners."""
    wanted: dict[int, list[int]] = defaultdict(list)
    for trace, wants in select_in(connection, select(links.c.trace, links.c.wants), links.c.trace, keys):
        wanted[wants].append(trace)
    pairs = set()
    first_offer: dict[int, int] = {}
    for trace, offers in select_in(connection, select(links.c.trace, links.c.offers), links.c.offers, wanted):
        first_offer.setdefault(offers, trace)
        pairs.add((wanted[offers][0], trace))
    pairs.update((one, trace) for key, trace in first_offer.items() for one in wanted[key])
    return {(one, other) for one, other in pairs if one != other}


def groups_of(pairs: Iterable[tuple[int, int]]) -> list[set[int]]:
    group_of: dict[int, set[int]] = {}
    for pair in pairs:
        small, large = sorted((group_of.setdefault(key, {key}) for key in pair), key=len)
        if small is not large:
            large |= small
            group_of.update(dict.fromkeys(small, large))
    return list({id(group): group for group in group_of.values()}.values())
