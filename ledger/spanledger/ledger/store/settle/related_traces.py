"""Finding the traces that must be settled together, because they may hold the same calls or one task's status reports.

A link between traces stays while they are stored: a trace that has lost its reason to be linked must settle its former
relations once more, and a needless link only costs time.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

from sqlalchemy import Connection, select

from spanledger.ledger.accounting.calls import candidates
from spanledger.ledger.accounting.calls.candidates import Pair, part_keys
from spanledger.ledger.accounting.settle import Settlement
from spanledger.ledger.store.db.schema import links
from spanledger.ledger.store.db.statements import insert_rows, row_type, select_in
from spanledger.ledger.store.facts.call_windows import windows_like
from spanledger.ledger.store.facts.chunks import StoredTrace
from spanledger.ledger.text import int_digest

# JOINED Finding the traces that must be settled together, because they may hold the same calls or
# JOINED one task's status reports.
# JOINED
# JOINED A link between traces stays while they are stored: a trace that has lost its reason to be
# JOINED linked must settle its former
# JOINED relations once more, and a needless link only costs time.


Link = tuple[int, int, int]  # a trace, the key that it offers and the key that it wants

_NOTHING = 0  # a key that no trace offers
_LinkRow = row_type(links)


def link_pairs(connection: Connection, pairs: Iterable[tuple[int, int]]) -> None:
    add_links(connection, {(trace, key, key) for pair in pairs for key in [int_digest(repr(pair))] for trace in pair})


def links_of(group: list[StoredTrace], result: Settlement) -> Iterator[Link]:
    """A group stays together, so any one of its traces can hold the links that its result declares."""
    for trace in group:
        yield from ((trace.key, key, -key) for key in part_keys(trace.new))
    yield from _declared_links(group[0].key, result)


def note_trust(connection: Connection, trusting: Iterable[tuple[int, int]]) -> None:
    """A trace that only a response id pairs with another offers the id's hash, so that a reuse of the id finds it."""
    add_links(connection, {(trace, id_hash, _NOTHING) for trace, id_hash in trusting})


def trusting_traces(connection: Connection, id_hashes: Iterable[int]) -> set[tuple[int, int]]:
    return set(map(tuple, select_in(connection, select(links.c.trace, links.c.offers), links.c.offers, id_hashes)))


def withdraw_trust(connection: Connection, trusting: Iterable[tuple[int, int]]) -> None:
    for trace, id_hash in trusting:
        connection.execute(links.delete().where(links.c.trace == trace, links.c.offers == id_hash))


def add_links(connection: Connection, new: set[Link]) -> None:
    rows = [_LinkRow(trace=trace, offers=offers, wants=wants) for trace, offers, wants in sorted(new)]
    insert_rows(connection, links, rows, if_new=True)


def _declared_links(trace: int, result: Settlement) -> Iterator[Link]:
    """A status report and its task want each other."""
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


def linked_pairs(connection: Connection, keys: Iterable[int]) -> set[tuple[int, int]]:
    """Enough pairs to connect these traces with all that are related to them."""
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
    """Through any number of links."""
    pairs: set[tuple[int, int]] = set()
    seen, pending = set(keys), keys
    while pending:
        pairs |= (found := linked_pairs(connection, pending))
        pending = {key for pair in found for key in pair} - seen
        seen |= pending
    return pairs


# JOINED The stored traces that may hold the same calls as some others, by the rules that `settle` itself goes by.


@dataclass
class LikelyDuplicates:
    """What the searches of one transaction have found."""

    pairs: set[Pair] = field(default_factory=set)
    reused: dict[int, None] = field(default_factory=dict)
    """For `settle`, which does not get the traces that show an id to be reused."""
    trusting: set[tuple[int, int]] = field(default_factory=set)
    _groups: set[frozenset[int]] = field(default_factory=set)

    def connects(self, keys: Iterable[int]) -> bool:
        """True if `settle` would only find again that these traces belong together."""
        return not self.reused and frozenset(keys) in self._groups

    def search(self, connection: Connection, traces: list[StoredTrace]) -> set[tuple[int, int]]:
        """Returns the stored traces that trust an id which has turned out to be reused, each with the id's hash."""
        found = candidates.search(windows_like(connection, traces, partial(trusting_traces, connection)))
        self.reused.update(dict.fromkeys(map(candidates.reuse_key, found.reusing)))
        self.trusting |= found.trusting
        own = {trace.key for trace in traces}
        groups = [frozenset(group) for group in candidates.groups_of(found.pairs) if not group.isdisjoint(own)]
        self._groups.update(groups)
        reached = set[int]().union(*groups)
        self.pairs.update(pair for pair in found.pairs if pair[0] in reached)
        reusing = {(window.trace, window.id) for window in found.reusing}
        return reusing & trusting_traces(connection, {id_hash for _, id_hash in reusing})
