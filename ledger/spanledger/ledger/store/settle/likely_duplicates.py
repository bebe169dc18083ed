"""The stored traces that may hold the same calls as some others, by the rules that `settle` itself goes by."""

from dataclasses import dataclass, field

from sqlalchemy import Connection

from spanledger.ledger.accounting.calls import candidates
from spanledger.ledger.accounting.calls.candidates import Pair
from spanledger.ledger.accounting.calls.sightings import call_id_of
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
    """Each trace that only an id pairs with another, and the id's hash."""

    def search(self, connection: Connection, traces: list[StoredTrace]) -> set[tuple[int, int]]:
        """Returns the stored traces that trust an id which has turned out to be reused, each with the id's hash."""
        models = (fact for trace in traces for fact in trace.old + trace.new if fact.model)
        trusted_before = trusting_traces(
            connection, set(map(candidates.id_hash, filter(None, map(call_id_of, models))))
        )
        windows = windows_like(connection, traces, has_doubts=bool(trusted_before))
        by_time = {(min(pair), max(pair)) for pair in candidates.pairs_by_time(windows)}
        pairs, reusers = set(by_time), set[tuple[int, int]]()
        for holders in candidates.holders_by_id(windows):
            if reused := candidates.reusing(holders):
                self.reused.update(dict.fromkeys(map(candidates.reuse_key, reused)))
                reusers.update((window.trace, window.id) for window in reused)
            for one, other in candidates.pairs_by_id(holders, reused):
                if (pair := (min(one.trace, other.trace), max(one.trace, other.trace))) not in by_time:
                    pairs.add(pair)
                    self.trusting.update((trace, one.id) for trace in pair)
        own = {trace.key for trace in traces}
        reached = set[int]().union(*(group for group in candidates.groups_of(pairs) if not group.isdisjoint(own)))
        self.pairs.update(pair for pair in pairs if pair[0] in reached)
        return trusted_before & reusers
