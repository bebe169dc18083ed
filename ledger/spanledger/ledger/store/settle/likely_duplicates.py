"""The stored traces that may hold the same calls as some others, by the rules that `settle` itself goes by."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

from sqlalchemy import Connection

from spanledger.ledger.accounting.calls import candidates
from spanledger.ledger.accounting.calls.candidates import Pair
from spanledger.ledger.store.facts.call_windows import windows_like
from spanledger.ledger.store.facts.chunks import StoredTrace
from spanledger.ledger.store.settle.related_traces import trusting_traces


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
