"""The index of calls' windows, from which the store finds the traces that may hold the same call.

A row holds the windows that one commit brought, in one slot of time, for a block of traces. Longer calls have longer
slots. A row also lists its ids and clues, so that few rows need to be decoded, and counts the windows that need clues,
so that most searches can do with the ids.
Windows are committed with their facts. So of two traces, the one that arrives later always finds the other.
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import cache
from itertools import chain
from typing import Any

from msgspec.msgpack import Decoder, encode
from sqlalchemy import BigInteger, Column, Connection, Index, Integer, LargeBinary, Select, Table, or_, select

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
from spanledger.ledger.store.db import schema
from spanledger.ledger.store.db.statements import batches, delete_in, insert_rows, row_type, select_in
from spanledger.ledger.store.facts.chunks import StoredTrace, codecs

# These are part of the format.
SLOT_BITS = (33, 37, 41, 45, 49)  # by level: 8.6 seconds, 2 minutes, 37 minutes, 10 hours and 6 days
LEVEL_SHIFT = 40
TRACES_PER_BLOCK = 4_096
SEVERAL = -1  # in the place of a row's producer

_SECOND_BITS = 30
_RANGES_PER_QUERY = 200
_ROWS_THAT_SHOW_REUSE = 8  # of one id, producer and slot; three would do, if no span were ever sent twice

call_index = Table(
    "spanledger_call_index",
    schema.metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    *(Column(name, BigInteger, nullable=False) for name in ("slot", "producer", "block", "needs_clues")),
    *(Column(name, LargeBinary, nullable=False) for name in ("response_ids", "tool_ids", "clues", "body")),
    Index("spanledger_call_index_by_slot", "slot", "producer"),
    Index("spanledger_call_index_by_block", "block"),
)
_Row = row_type(call_index)
_PRODUCERS = select(call_index.c.producer).distinct()
_RESPONSE_IDS = select(*call_index.c["id", "slot", "producer", "response_ids"])
_TOOL_IDS = select(*call_index.c["id", "slot", "producer", "tool_ids", "needs_clues"])
_CLUES = select(*call_index.c["id", "clues"])
_decode_numbers = Decoder(list[int]).decode
_decode_by_producer = Decoder(dict[int, list[int]]).decode
_decode_entries = Decoder(list[tuple[int, CallWindow]]).decode

Entry = tuple[int, CallWindow]
"""A window, after the version that its trace had once the span had arrived."""


def store_windows(connection: Connection, traces: Iterable[tuple[int, int, list[Fact]]]) -> None:
    """Each trace comes as its key, its version and some facts."""
    _insert(connection, [(version, one) for key, version, facts in traces for one in windows_of(key, facts)])


def replace_windows(connection: Connection, loaded: list[StoredTrace]) -> None:
    """Those of spans that have arrived since the traces were loaded stay."""
    due = {one: trace.received for trace in loaded for one in windows_of(trace.key, trace.old + trace.new)}
    _take_out(connection, {trace.key: trace.received for trace in loaded}, due)
    _insert(connection, [(version, window) for window, version in due.items()])


def delete_windows(connection: Connection, keys: Iterable[int]) -> None:
    _take_out(connection, dict.fromkeys(keys, sys.maxsize), {})


def _insert(connection: Connection, entries: list[Entry]) -> None:
    by_row = defaultdict(list)
    for entry in entries:
        window, level = entry[1], 0
        while (window.end_ns - window.start_ns) >> SLOT_BITS[level] and level < len(SLOT_BITS) - 1:
            level += 1
        slot = level << LEVEL_SHIFT | window.start_ns >> SLOT_BITS[level]
        by_row[slot, window.trace // TRACES_PER_BLOCK].append(entry)
    rows = [_Row(slot=slot, block=block, **_packed(some)) for (slot, block), some in by_row.items()]
    insert_rows(connection, call_index, rows)


def _packed(entries: list[Entry]) -> dict[str, bytes | int]:
    by_producer = _by_producer(windows := [window for _, window in entries])
    return {
        "producer": windows[0].producer if len(by_producer) == 1 else SEVERAL,
        "needs_clues": sum(map(needs_clues, windows)),
        "response_ids": encode([id for id, _ in {(one.id, one.trace) for one in windows if one.resource and one.id}]),
        "tool_ids": encode([id for id, _ in {(one.id, one.trace) for one in windows if not one.resource}]),
        "clues": encode({producer: clues_of(some) for producer, some in by_producer.items()}),
        "body": codecs.compress(encode(entries)),
    }


def _decode_body(body: bytes) -> list[Entry]:
    return _decode_entries(codecs.decompress(body))


def _by_producer(windows: list[CallWindow]) -> dict[int, list[CallWindow]]:
    by_producer = defaultdict(list)
    for window in windows:
        by_producer[window.producer].append(window)
    return by_producer


def _take_out(connection: Connection, up_to: dict[int, int], but: dict[CallWindow, int]) -> None:
    """The windows of these traces, up to these versions. One of `but` stays in its row, and is crossed off there.

    So a settler that has chosen a row, and is about to read it, still finds the window.
    """
    if not up_to:
        return
    connection.execute(schema.call_windows.delete())  # what processes of earlier formats have written since
    blocks = sorted({key // TRACES_PER_BLOCK for key in up_to})
    query = select(call_index.c.id, call_index.c.body).order_by(call_index.c.id).with_for_update()
    emptied = []
    for row, body in select_in(connection, query, call_index.c.block, blocks):
        entries = _decode_body(body)
        kept = [(at, one) for at, one in entries if at > up_to.get(one.trace, -1) or but.pop(one, None) is not None]
        if not kept:
            emptied.append(row)
        elif len(kept) < len(entries):
            connection.execute(call_index.update().where(call_index.c.id == row), _packed(kept))
    delete_in(connection, call_index.c.id, emptied)


def windows_like(
    connection: Connection, traces: list[StoredTrace], has_doubts: Callable[[set[int]], object]
) -> list[CallWindow]:
    """The windows of these traces' loaded facts that share an id or a clue with others, and those others.

    Where one producer is alone and repeats no id at once, there are none, unless the caller `has_doubts` about the ids.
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
    is_alone, hashes = len(producers) < 2 and SEVERAL not in producers, _hashes_of(response_ids)
    if is_alone and not has_doubts(hashes):
        ids = [one for row in _in_slots(connection, _RESPONSE_IDS, near) for one in _decode_numbers(row.response_ids)]
        if len(set(ids)) == len(ids):
            return []
    hits = _Hits()
    hits.add_ids(_in_slots(connection, _RESPONSE_IDS, far), hashes)
    hits.add_ids(rows := [] if is_alone else _in_slots(connection, _TOOL_IDS, near), _hashes_of(tool_ids))
    # Where the ids suffice, the rows that hold them have these traces' own windows too.
    own, up_to = [], {trace.key: trace.received for trace in traces}
    if hits.skipped_rows or any(row.needs_clues for row in rows):
        own = list({window for trace in traces for window in windows_of(trace.key, trace.old + trace.new)})
        up_to.update((trace.key, -1) for trace in traces if trace.is_whole)
        hits.add_clues([] if is_alone else _in_slots(connection, _CLUES, near), own)
    bodies = select_in(connection, select(call_index.c.body), call_index.c.id, hits.rows)
    entries = chain.from_iterable(_decode_body(body) for (body,) in bodies)
    found = [entry for entry in entries if own or entry[1].id in hits.ids]
    return with_any_clue(own + [one for at, one in found if at <= up_to.get(one.trace, at)], hits.ids | hits.clues)


def _hashes_of(ids: set[str | None]) -> set[int]:
    return set(map(id_hash, filter(None, ids)))


class _Hits:
    """The ids and clues that some windows share with stored ones, and the rows that must be decoded for them."""

    def __init__(self) -> None:
        self.ids: set[int] = set()
        self.clues: set[int] = set()
        self.rows: set[int] = set()
        self.skipped_rows = False

    def add_ids(self, rows: list[Any], own: set[int]) -> None:
        """Those that are stored more than once. A reused one needs only a few of its rows to show that."""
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
        """What a row holds, and a window of another producer seeks."""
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
    times = _joined(
        ((start << _SECOND_BITS) - reach_ns, (end + 1 << _SECOND_BITS) + reach_ns)
        for start, end, is_linked in seconds
        for reach_ns in [margin_ns + LONGEST_SKEW_NS * is_linked]
    )
    return _joined(
        (level << LEVEL_SHIFT | max((start >> bits) - 1, 0), level << LEVEL_SHIFT | end >> bits)
        for start, end in times
        for level, bits in enumerate(SLOT_BITS)
    )


def _joined(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    joined: list[tuple[int, int]] = []
    for start, end in sorted(ranges):
        if joined and start <= joined[-1][1] + 1:
            joined[-1] = (joined[-1][0], max(end, joined[-1][1]))
        else:
            joined.append((start, end))
    return joined
