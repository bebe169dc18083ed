"""The index of call windows, from which the store finds the traces that may hold the same call.

A row holds the windows that one commit brought, in one slot of time, for a block of traces. Longer calls have longer
slots. A row also lists its ids and its clues (hashes that alike calls share), so that few rows need to be decoded. It
counts the windows that need clues, so that most searches can use the ids alone.

Windows are committed with their facts. So of two traces, the one that arrives later always finds the other.
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import cache
from itertools import chain
from typing import Any

from msgspec.msgpack import Decoder, encode
from sqlalchemy import Connection, Select, or_, select

from spanledger.ledger.accounting.calls.candidates import (
    REUSE_SEEN_WITHIN_NS,
    CallWindow,
    clues_of,
    id_hash,
    needs_clues,
    windows_of,
    with_any_clue,
)
from spanledger.ledger.accounting.calls.sightings import LONGEST_SKEW_NS, NEARLY_AT_ONCE_NS
from spanledger.ledger.facts import Fact
from spanledger.ledger.store.db.schema import call_index, call_windows
from spanledger.ledger.store.db.statements import batches, delete_in, insert_rows, row_type, select_in
from spanledger.ledger.store.facts.stored_traces import StoredTrace, codecs

# These four are part of the storage format.
_SLOT_BITS = (33, 37, 41, 45, 49)  # by level: 8.6 seconds, 2 minutes, 37 minutes, 10 hours and 6 days
_LEVEL_SHIFT = 40
_TRACES_PER_BLOCK = 4_096
_SEVERAL = -1  # the `producer` of a row that has more than one

_SECOND_BITS = 30
_RANGES_PER_QUERY = 200
_ROWS_THAT_SHOW_REUSE = 8  # of one id, producer and slot; three would do, if no span were ever sent twice

_IndexRow = row_type(call_index)
_PRODUCERS = select(call_index.c.producer).distinct()
_RESPONSE_IDS = select(*call_index.c["id", "slot", "producer", "response_ids"])
_TOOL_IDS = select(*call_index.c["id", "slot", "producer", "tool_ids", "needs_clues"])
_CLUES = select(*call_index.c["id", "clues"])
_decode_numbers = Decoder(list[int]).decode
_decode_by_producer = Decoder(dict[int, list[int]]).decode
_decode_entries = Decoder(list[tuple[int, CallWindow]]).decode

_VersionedWindow = tuple[int, CallWindow]
"""The version that a trace had once a span had arrived, and that span's window."""


def store_windows(connection: Connection, traces: Iterable[tuple[int, int, list[Fact]]]) -> None:
    """Indexes newly stored facts. Each trace is given as its key, its version and those facts."""
    _insert(connection, [(version, one) for key, version, facts in traces for one in windows_of(key, facts)])


def replace_windows(connection: Connection, loaded: list[StoredTrace]) -> None:
    """Indexes the loaded facts of these traces again. Spans that arrived after the load keep their windows."""
    due = {one: trace.received for trace in loaded for one in windows_of(trace.key, trace.old + trace.new)}
    _remove(connection, {trace.key: trace.received for trace in loaded}, due)
    _insert(connection, [(version, window) for window, version in due.items()])


def delete_windows(connection: Connection, keys: Iterable[int]) -> None:
    _remove(connection, dict.fromkeys(keys, sys.maxsize), {})


def matching_windows(
    connection: Connection, traces: list[StoredTrace], any_trusted: Callable[[set[int]], object]
) -> list[CallWindow]:
    """Returns the windows that share an id or a clue with the loaded facts of these traces, their own included.

    If only one producer is nearby and it repeats no id, the search is skipped. `any_trusted` forces it, by saying that
    a stored link relies on one of these ids.
    """
    seconds, response_ids, tool_ids = set(), set(), set()
    for fact in chain.from_iterable(trace.old + trace.new for trace in traces):
        if fact.model_call:
            response_ids.add(fact.model_call.response_id)
        elif fact.tool_call:
            tool_ids.add(fact.tool_call.call_id)
        else:
            continue
        seconds.add((fact.start_ns >> _SECOND_BITS, fact.end_ns >> _SECOND_BITS, bool(fact.linked_traces)))
    near, far = _slots_around(seconds, NEARLY_AT_ONCE_NS), _slots_around(seconds, REUSE_SEEN_WITHIN_NS)
    producers = {row.producer for row in _in_slots(connection, _PRODUCERS, far)}
    one_producer, hashes = len(producers) < 2 and _SEVERAL not in producers, _hashes_of(response_ids)
    if one_producer and not any_trusted(hashes):
        ids = [one for row in _in_slots(connection, _RESPONSE_IDS, near) for one in _decode_numbers(row.response_ids)]
        if len(set(ids)) == len(ids):
            return []
    hits = _IndexHits()
    hits.add_ids(_in_slots(connection, _RESPONSE_IDS, far), hashes)
    hits.add_ids(rows := [] if one_producer else _in_slots(connection, _TOOL_IDS, near), _hashes_of(tool_ids))
    # Where the ids suffice, the matching rows already hold these traces' own windows.
    own, up_to = [], {trace.key: trace.received for trace in traces}
    if hits.skipped_rows or any(row.needs_clues for row in rows):
        own = list({window for trace in traces for window in windows_of(trace.key, trace.old + trace.new)})
        up_to.update((trace.key, -1) for trace in traces if trace.is_whole)
        hits.add_clues([] if one_producer else _in_slots(connection, _CLUES, near), own)
    bodies = select_in(connection, select(call_index.c.body), call_index.c.id, hits.rows)
    entries = chain.from_iterable(_decode_body(body) for (body,) in bodies)
    found = [entry for entry in entries if own or entry[1].id in hits.ids]
    return with_any_clue(own + [one for at, one in found if at <= up_to.get(one.trace, at)], hits.ids | hits.clues)


def _insert(connection: Connection, entries: list[_VersionedWindow]) -> None:
    by_row = defaultdict(list)
    for entry in entries:
        window, level = entry[1], 0
        while (window.end_ns - window.start_ns) >> _SLOT_BITS[level] and level < len(_SLOT_BITS) - 1:
            level += 1
        slot = level << _LEVEL_SHIFT | window.start_ns >> _SLOT_BITS[level]
        by_row[slot, window.trace // _TRACES_PER_BLOCK].append(entry)
    rows = [_IndexRow(slot=slot, block=block, **_packed(some)) for (slot, block), some in by_row.items()]
    insert_rows(connection, call_index, rows)


def _packed(entries: list[_VersionedWindow]) -> dict[str, bytes | int]:
    by_producer = _by_producer(windows := [window for _, window in entries])
    return {
        "producer": windows[0].producer if len(by_producer) == 1 else _SEVERAL,
        "needs_clues": sum(map(needs_clues, windows)),
        "response_ids": encode([id for id, _ in {(one.id, one.trace) for one in windows if one.resource and one.id}]),
        "tool_ids": encode([id for id, _ in {(one.id, one.trace) for one in windows if not one.resource}]),
        "clues": encode({producer: clues_of(some) for producer, some in by_producer.items()}),
        "body": codecs.compress(encode(entries)),
    }


def _decode_body(body: bytes) -> list[_VersionedWindow]:
    return _decode_entries(codecs.decompress(body))


def _by_producer(windows: list[CallWindow]) -> dict[int, list[CallWindow]]:
    by_producer = defaultdict(list)
    for window in windows:
        by_producer[window.producer].append(window)
    return by_producer


def _remove(connection: Connection, up_to: dict[int, int], keep: dict[CallWindow, int]) -> None:
    """Removes each trace's windows up to its version in `up_to`, except those in `keep`.

    A kept window stays in its row and is popped from `keep`. So a settler that has chosen that row, and is about to
    read it, still finds the window.
    """
    if not up_to:
        return
    connection.execute(call_windows.delete())  # what processes of earlier formats have written since
    blocks = sorted({key // _TRACES_PER_BLOCK for key in up_to})
    query = select(call_index.c.id, call_index.c.body).order_by(call_index.c.id).with_for_update()
    emptied = []
    for row, body in select_in(connection, query, call_index.c.block, blocks):
        entries = _decode_body(body)
        kept = [(at, one) for at, one in entries if at > up_to.get(one.trace, -1) or keep.pop(one, None) is not None]
        if not kept:
            emptied.append(row)
        elif len(kept) < len(entries):
            connection.execute(call_index.update().where(call_index.c.id == row), _packed(kept))
    delete_in(connection, call_index.c.id, emptied)


def _hashes_of(ids: set[str | None]) -> set[int]:
    return set(map(id_hash, filter(None, ids)))


class _IndexHits:
    """The ids and clues that some windows share with stored ones, and the rows that must be decoded for them."""

    def __init__(self) -> None:
        self.ids: set[int] = set()
        self.clues: set[int] = set()
        self.rows: set[int] = set()
        self.skipped_rows = False

    def add_ids(self, rows: list[Any], own: set[int]) -> None:
        """Adds the `own` ids that are stored more than once. A few rows suffice to show that an id is reused."""
        found = [(row, ids) for row in rows if (ids := list(filter(own.__contains__, _decode_numbers(row[3]))))]
        stored = Counter(chain.from_iterable(ids for _, ids in found))
        self.ids.update([one for one, count in stored.items() if count > 1])
        common = {one for one in self.ids if stored[one] > _ROWS_THAT_SHOW_REUSE}
        seen = Counter[tuple[int, int, int]]()
        for (row, slot, producer, *_), ids in sorted(found, key=lambda hit: hit[0][0]):
            shared, skipped = self.ids.intersection(ids), 0
            for one in shared & common:
                seen[one, slot, producer] += 1
                skipped += seen[one, slot, producer] > _ROWS_THAT_SHOW_REUSE
            self.skipped_rows |= skipped > 0
            if len(shared) > skipped:
                self.rows.add(row)

    def add_clues(self, rows: list[Any], windows: list[CallWindow]) -> None:
        """Adds the clues that a row holds and that one of these windows, from another producer, seeks."""
        sought = {producer: clues_of(some, sought=True) for producer, some in _by_producer(windows).items()}

        @cache
        def sought_from(holder: int) -> set[int]:
            return set[int]().union(*(numbers for producer, numbers in sought.items() if producer != holder))

        for row, held in rows:
            for producer, numbers in _decode_by_producer(held).items():
                if found := sought_from(producer).intersection(numbers):
                    self.clues |= found
                    self.rows.add(row)


def _in_slots(connection: Connection, query: "Select[*tuple[Any, ...]]", slots: list[tuple[int, int]]) -> list[Any]:
    conditions = (or_(*(call_index.c.slot.between(*one) for one in some)) for some in batches(slots, _RANGES_PER_QUERY))
    return [row for condition in conditions for row in connection.execute(query.where(condition)).all()]


def _slots_around(seconds: set[tuple[int, int, bool]], margin_ns: int) -> list[tuple[int, int]]:
    """Ranges of the slots, at every level, whose windows may be within the margin of these calls' windows."""
    times = _merged_ranges(
        ((start << _SECOND_BITS) - reach_ns, (end + 1 << _SECOND_BITS) + reach_ns)
        for start, end, is_linked in seconds
        for reach_ns in [margin_ns + LONGEST_SKEW_NS * is_linked]
    )
    return _merged_ranges(
        (level << _LEVEL_SHIFT | max((start >> bits) - 1, 0), level << _LEVEL_SHIFT | end >> bits)
        for start, end in times
        for level, bits in enumerate(_SLOT_BITS)
    )


def _merged_ranges(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    joined: list[tuple[int, int]] = []
    for start, end in sorted(ranges):
        if joined and start <= joined[-1][1] + 1:
            joined[-1] = (joined[-1][0], max(end, joined[-1][1]))
        else:
            joined.append((start, end))
    return joined
