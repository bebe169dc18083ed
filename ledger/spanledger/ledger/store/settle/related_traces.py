"""How stored traces depend on each other: by links, which settle them together, and by claims, which do not.

Traces are linked if they may hold the same calls, or one task's status reports. A link stays while its traces are
stored: a trace that has lost its reason for a link must settle its former relations once more, and a needless link only
costs time.

Any number of traces can claim one key. Each needs to know only which trace holds the key first.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

from sqlalchemy import Connection, bindparam, select

from spanledger.ledger.accounting.calls import candidates
from spanledger.ledger.accounting.calls.candidates import Pair, late_usage_keys
from spanledger.ledger.accounting.calls.claims import LAST_RESORT, Claims
from spanledger.ledger.accounting.settle import Settlement
from spanledger.ledger.store.db.schema import claims, links
from spanledger.ledger.store.db.statements import delete_in, insert_rows, row_type, select_in
from spanledger.ledger.store.facts.call_index import matching_windows
from spanledger.ledger.store.facts.stored_traces import StoredTrace
from spanledger.ledger.store.settle.locks import SettleLocks
from spanledger.ledger.text import int_digest

Link = tuple[int, int, int]  # a trace, the key that it offers and the key that it wants

_NOTHING = 0  # a key that no trace offers
_LinkRow = row_type(links)

_ClaimRow = row_type(claims)
_DELETE_CLAIM = claims.delete().where(claims.c.key == bindparam("held"), claims.c.trace == bindparam("holder"))
# One step down the index for each key, however many traces claim it.
_FIRST_HOLDERS = f"""
    SELECT wanted.value, (
        SELECT trace FROM {claims.name} AS c WHERE c.key = wanted.value ORDER BY c.rank, c.tie_break LIMIT 1
    ) FROM {{}} WHERE EXISTS (SELECT 1 FROM {claims.name} AS c WHERE c.key = wanted.value)
"""


def links_of(group: list[StoredTrace], result: Settlement) -> Iterator[Link]:
    """Yields the keys by which later traces find this group. Those of the whole group go under its first trace."""
    for trace in group:
        yield from ((trace.key, key, -key) for key in late_usage_keys(trace.new))
    yield from _declared_links(group[0].key, result)


def _declared_links(trace: int, result: Settlement) -> Iterator[Link]:
    """Yields the links that bring a sub-agent's status reports together with their task, and with each other."""
    turns = [(task.session_id, (task.task_id, task.labels.task_id)) for task in result.tasks]
    for session_id, names in turns + [(replay.session_id, replay.names) for replay in result.replays]:
        for name in filter(None, names if session_id else ()):
            key = _link_key("task", session_id, name)
            yield trace, key, -key
    for reported in result.reported_subagents:
        key = _link_key("task", reported.session_id, reported.task_id)
        yield trace, -key, key
        key = _link_key("frames", reported.session_id, reported.task_id)
        yield trace, key, key


def _link_key(kind: str, session_id: str | None, name: str) -> int:
    return int_digest(repr((kind, session_id, name)))


def add_links(connection: Connection, new: set[Link]) -> None:
    rows = [_LinkRow(trace=trace, offers=offers, wants=wants) for trace, offers, wants in sorted(new)]
    insert_rows(connection, links, rows, if_new=True)


def link_pairs(connection: Connection, pairs: Iterable[tuple[int, int]]) -> None:
    add_links(connection, {(trace, key, key) for pair in pairs for key in [int_digest(repr(pair))] for trace in pair})


def linked_pairs(connection: Connection, keys: Iterable[int]) -> set[tuple[int, int]]:
    """Returns enough pairs to connect these traces with all that they are directly linked to."""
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


def all_linked_pairs(connection: Connection, keys: set[int]) -> set[tuple[int, int]]:
    """Like `linked_pairs`, but follows any number of links."""
    pairs: set[tuple[int, int]] = set()
    seen, pending = set(keys), keys
    while pending:
        pairs |= (found := linked_pairs(connection, pending))
        pending = {key for pair in found for key in pair} - seen
        seen |= pending
    return pairs


@dataclass
class LikelyDuplicates:
    """The stored traces that may hold the same calls as one transaction's, by the rules that `settle` goes by."""

    pairs: set[Pair] = field(default_factory=set)
    reused: dict[int, None] = field(default_factory=dict)
    """The `reuse_key`s of spans whose id is reused. `settle` needs them, since it lacks the traces that show it."""
    trusting: set[tuple[int, int]] = field(default_factory=set)
    _groups: set[frozenset[int]] = field(default_factory=set)

    def connects(self, keys: Iterable[int]) -> bool:
        """True if `settle` would only find again that these traces belong together."""
        return not self.reused and frozenset(keys) in self._groups

    def search(self, connection: Connection, traces: list[StoredTrace]) -> set[tuple[int, int]]:
        """Searches around these traces. Returns each stored trace that trusts a reused id, with the id's hash."""
        found = candidates.find_pairs(matching_windows(connection, traces, partial(_trusting_traces, connection)))
        self.reused.update(dict.fromkeys(map(candidates.reuse_key, found.reusing)))
        self.trusting |= found.trusting
        own = {trace.key for trace in traces}
        groups = [
            frozenset(group) for group in candidates.connected_components(found.pairs) if not group.isdisjoint(own)
        ]
        self._groups.update(groups)
        reached = set[int]().union(*groups)
        self.pairs.update(pair for pair in found.pairs if pair[0] in reached)
        reusing = {(window.trace, window.id) for window in found.reusing}
        return reusing & _trusting_traces(connection, {id_hash for _, id_hash in reusing})


def note_trust(connection: Connection, trusting: Iterable[tuple[int, int]]) -> None:
    """Records that traces were paired by a response id alone. Each offers the id's hash, so a later reuse finds it."""
    add_links(connection, {(trace, id_hash, _NOTHING) for trace, id_hash in trusting})


def withdraw_trust(connection: Connection, trusting: Iterable[tuple[int, int]]) -> None:
    for trace, id_hash in trusting:
        connection.execute(links.delete().where(links.c.trace == trace, links.c.offers == id_hash))


def _trusting_traces(connection: Connection, id_hashes: Iterable[int]) -> set[tuple[int, int]]:
    return set(map(tuple, select_in(connection, select(links.c.trace, links.c.offers), links.c.offers, id_hashes)))


class ClaimChanges:
    """The claims of one transaction, and the first holders of the keys that they contest."""

    def __init__(self, connection: Connection, locks: SettleLocks) -> None:
        self._connection, self._locks = connection, locks
        self.first_before: dict[int, int] = {}
        self.first_now: dict[int, int] = {}

    def replace(self, whole: list[int], withdrawn: Claims, new: Claims, trace_keys: dict[bytes, int]) -> set[int]:
        """Writes the claims, first deleting all of the `whole` traces'. Returns who gained or lost a first place."""
        connection = self._connection
        earlier = keys_claimed_by(connection, whole)
        keys = {key for key, _ in new}
        concerned = keys | earlier | {key for key, _ in withdrawn}
        self._locks.hold_keys(concerned)
        before = first_holders(connection, concerned)
        if earlier:
            delete_in(connection, claims.c.trace, whole)
        if withdrawn:
            connection.execute(
                _DELETE_CLAIM, [{"held": key, "holder": trace_keys[trace_id]} for key, trace_id in withdrawn]
            )
        rows = [
            _ClaimRow(key=key, rank=claim.rank, tie_break=claim.tie_break, trace=trace_keys[trace_id])
            for (key, trace_id), claim in sorted(new.items())
        ]
        insert_rows(connection, claims, rows)
        contested = set(before)
        if len(keys) < len(new):
            contested |= {key for key, count in Counter(key for key, _ in new).items() if count > 1}
        now = first_holders(connection, contested)
        self.first_before = before | self.first_before
        self.first_now = {key: trace for key, trace in self.first_now.items() if key not in contested} | now
        moved = [key for key, trace in before.items() if now.get(key) != trace]
        return {trace for key in moved for trace in (before[key], now.get(key)) if trace is not None}


def first_holders(connection: Connection, keys: Collection[int]) -> dict[int, int]:
    """Maps each key to the trace that holds it first. A key that no trace claims is left out."""
    if not keys:
        return {}
    if connection.dialect.name == "sqlite":
        rows = connection.exec_driver_sql(_FIRST_HOLDERS.format("json_each(?) AS wanted"), (json.dumps(list(keys)),))
    else:
        rows = connection.exec_driver_sql(
            _FIRST_HOLDERS.format("unnest(%b::bigint[]) AS wanted (value)"), (list(keys),)
        )
    return {key: trace for key, trace in rows}  # noqa: C416


def keys_claimed_by(connection: Connection, traces: Iterable[int]) -> set[int]:
    return {row.key for row in select_in(connection, select(claims.c.key), claims.c.trace, traces)}


def replays(connection: Connection, traces: set[int], their_keys: set[int]) -> set[tuple[int, int]]:
    """Pairs each of these traces with every other trace that has a clone of one of its calls.

    The others are those that claim its metric keys or fetch its responses. A repeated response is no clone.
    """
    claimants = select(claims.c.key, claims.c.trace)
    fetchers = claimants.where(claims.c.rank >= LAST_RESORT)
    found = select_in(connection, fetchers, claims.c.key, [key for key in their_keys if key < 0])
    holders = first_holders(connection, {key for key in their_keys if key >= 0} | {key for key, _ in found})
    first = {key: holder for key, holder in holders.items() if holder in traces}
    found += select_in(connection, claimants, claims.c.key, [key for key in first if key >= 0])
    return {(first[key], trace) for key, trace in found if first.get(key, trace) != trace}
