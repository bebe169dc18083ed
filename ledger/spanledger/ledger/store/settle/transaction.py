"""Settling some traces in one transaction, together with all that are related to them."""

from collections import ChainMap, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from sqlalchemy import Connection

from spanledger.ledger.accounting.calls.candidates import connected_components
from spanledger.ledger.accounting.incremental import PROVISIONAL_SPANS, GrowingTrace
from spanledger.ledger.accounting.settle import Settlement, settle
from spanledger.ledger.accounting.trace import without_repeats
from spanledger.ledger.pricing.book import PriceBook
from spanledger.ledger.store.facts.call_index import replace_windows
from spanledger.ledger.store.facts.stored_traces import (
    StoredTrace,
    find_traces,
    load_facts,
    mark_settled,
    replace_facts,
)
from spanledger.ledger.store.rows.writing import write_results
from spanledger.ledger.store.settle import related_traces
from spanledger.ledger.store.settle.locks import LockContended, SettleLocks
from spanledger.ledger.store.settle.related_traces import ClaimChanges, LikelyDuplicates

LONG_TRACE_SPANS = 1_000
_PROVISIONAL_GROWTH = 4  # if calls were made final too early, this many times as many spans stay provisional

GrowingTraces = dict[int, tuple[int, GrowingTrace]]
"""Long traces by key, each with the version at which this process settled it."""


@dataclass(eq=False)
class _TraceGroup:
    """Traces that are settled together."""

    traces: list[StoredTrace]
    result: Settlement


class SettleTransaction:
    def __init__(
        self, connection: Connection, locks: SettleLocks, prices: PriceBook, remembered: GrowingTraces
    ) -> None:
        self.connection, self.locks, self.prices, self._remembered = connection, locks, prices, remembered
        self.grown: GrowingTraces = {}
        self.long_traces: list[int] = []
        self.mode_conflicts = 0
        self.put_off: list[set[int]] = []
        """The groups that were left unsettled, because another settler holds a part or a part is still arriving."""
        self._unavailable: set[int] = set()
        self._loaded: dict[int, StoredTrace] = {}
        self._duplicates = LikelyDuplicates()
        self._groups: dict[int, _TraceGroup] = {}
        self._pairs: set[tuple[int, int]] = set()
        self._repeating: set[int] = set()

    def settle(self, wanted: list[StoredTrace], *, may_put_off: bool = False, arriving: Iterable[int] = ()) -> None:
        """Settles these traces, which the caller has locked, with all that they link to or whose claims they change.

        With `may_put_off`, a group is left for later if another settler holds a part, or a part is still `arriving`.
        """
        self._unavailable.update(arriving)
        claims = ClaimChanges(self.connection, self.locks)
        while wanted:
            fresh = self._settle_with_related(wanted, may_put_off)
            displaced = (
                claims.replace(
                    whole=[trace.key for group in fresh if not group.result.changes_only for trace in group.traces],
                    withdrawn={held: one for group in fresh for held, one in group.result.withdrawn_claims.items()},
                    new={held: one for group in fresh for held, one in group.result.claims.items()},
                    trace_keys={trace.trace_id: trace.key for group in fresh for trace in group.traces},
                )
                - self._groups.keys()
            )
            self.locks.require(displaced)
            wanted, may_put_off = self._find_not_set_aside(displaced), False
            for trace in wanted:
                self._remembered.pop(trace.key, None)
        if not (groups := list(dict.fromkeys(self._groups.values()))):
            return
        losers = self._resettle_lost_claims(groups, claims) if claims.first_now else set()
        settled = [trace for group in groups for trace in group.traces]
        keys_by_id = {trace.trace_id: trace.key for trace in settled}
        self.mode_conflicts += write_results(self.connection, keys_by_id, [group.result for group in groups])
        self._drop_repeats([trace for trace in settled if trace.key in self._repeating])
        mark_settled(self.connection, settled, with_lost_claims=losers)
        self.long_traces += [trace.key for trace in settled if trace.received >= LONG_TRACE_SPANS]

    def _find_not_set_aside(self, keys: Collection[int]) -> list[StoredTrace]:
        return [trace for trace in find_traces(self.connection, keys) if not trace.is_set_aside]

    def _settle_with_related(self, wanted: list[StoredTrace], may_put_off: bool) -> list[_TraceGroup]:
        """Settles the traces in their groups. A result can show further links, so this repeats until none does."""
        fresh: set[int] = set()
        while wanted:
            keys = self._load_with_related(wanted)
            together = [members for members in connected_components(self._pairs) if members & keys]
            links: set[related_traces.Link] = set()
            for members in [*({key} for key in sorted(keys.difference(*together))), *together]:
                if members & self._unavailable:
                    self._put_off(members, may_put_off)
                else:
                    group = self._settle_together(sorted(members & self._loaded.keys()))
                    links.update(related_traces.links_of(group.traces, group.result))
            fresh |= keys
            self.locks.hold_keys({abs(offers) for _, offers, _ in links})
            related_traces.add_links(self.connection, links)
            found = related_traces.linked_pairs(self.connection, {trace for trace, _, _ in links})
            apart = {pair for pair in found if len({self._groups.get(key) for key in pair}) > 1} - self._pairs
            self._pairs |= apart
            wanted = [self._loaded[key] for key in sorted(set().union(*apart) & self._groups.keys())]
        groups = self._groups
        related_traces.link_pairs(
            self.connection, [pair for pair in self._duplicates.pairs if groups.keys() >= set(pair)]
        )
        related_traces.note_trust(self.connection, [one for one in self._duplicates.trusting if one[0] in groups])
        return list(dict.fromkeys(groups[key] for key in sorted(fresh) if key in groups))

    def _load_with_related(self, wanted: list[StoredTrace]) -> set[int]:
        keys: set[int] = set()
        while wanted:
            keys.update(trace.key for trace in wanted)
            unseen = [trace for trace in wanted if trace.key not in self._loaded]
            self._load(unseen)
            mistaken = self._duplicates.search(self.connection, unseen)
            self.locks.require(doubted := {key for key, _ in mistaken})
            related_traces.withdraw_trust(self.connection, mistaken)
            linked = related_traces.linked_pairs(self.connection, [trace.key for trace in unseen])
            self._pairs |= self._duplicates.pairs | linked
            related = doubted.union(*self._pairs) - self._loaded.keys() - self._unavailable
            self._unavailable |= self.locks.try_for(related)
            wanted = self._find_not_set_aside(related - self._unavailable)
        return keys

    def _load(self, traces: list[StoredTrace]) -> None:
        whole = []
        for trace in traces:
            version, growing = self._remembered.pop(trace.key, (None, None))
            if growing and version == trace.settled and not trace.has_lost_claims:
                self.grown[trace.key] = (trace.received, growing)
                load_facts(self.connection, [trace], only_new=True)
            else:
                whole.append(trace)
        load_facts(self.connection, whole)
        replace_windows(self.connection, [trace for trace in whole if trace.is_afresh])
        self._loaded.update((trace.key, trace) for trace in traces)

    def _put_off(self, members: set[int], is_allowed: bool) -> None:
        if not is_allowed:
            raise LockContended(members)
        self.put_off.append(members)
        for key in members:
            self._groups.pop(key, None)
            self.grown.pop(key, None)

    def _settle_together(self, keys: list[int]) -> _TraceGroup:
        traces = [self._loaded[key] for key in keys]
        is_first_try_alone = len(keys) == 1 and keys[0] not in self._groups
        group = _TraceGroup(traces, self._settle_alone(traces[0]) if is_first_try_alone else self._settle_whole(traces))
        self._groups.update(dict.fromkeys(keys, group))
        self._repeating.update(trace.key for trace in traces if _repeats_a_span_id(trace))
        return group

    def _settle_whole(self, traces: list[StoredTrace], lost: Collection[int] = ()) -> Settlement:
        """Settles the traces from all their facts. `lost` has the keys of claims that other traces hold first."""
        self._forget_growth(traces)
        known_elsewhere = ChainMap(self._duplicates.reused, dict.fromkeys(lost)) if lost else self._duplicates.reused
        are_connected = self._duplicates.connects(trace.key for trace in traces)
        return settle([trace.old + trace.new for trace in traces], self.prices, known_elsewhere, are_connected)

    def _forget_growth(self, traces: list[StoredTrace]) -> None:
        for trace in traces:
            self.grown.pop(trace.key, None)
            if not trace.is_whole:
                load_facts(self.connection, [trace])

    def _resettle_lost_claims(self, groups: list[_TraceGroup], claims: ClaimChanges) -> set[int]:
        """Settles again the groups that claim a key which another trace holds first. Returns their traces."""
        held_before: dict[int, list[int]] = defaultdict(list)
        for key, holder in claims.first_before.items():
            held_before[holder].append(key)
        losers: set[int] = set()
        for group in groups:
            own = {trace.key for trace in group.traces}
            keys = {key for key, _ in group.result.claims}
            if group.result.changes_only:  # its final calls' claims stand, and may have been outranked
                keys.update(*(held_before[key] for key in own))
            if lost := {key for key in keys if key in claims.first_now and claims.first_now[key] not in own}:
                group.result = self._settle_whole(group.traces, lost)
                losers |= own
        return losers

    def _settle_alone(self, trace: StoredTrace) -> Settlement:
        provisional = PROVISIONAL_SPANS
        if trace.key in self.grown:
            _, growing = self.grown[trace.key]
            if growing.add(trace.new):
                return growing.settle()
            provisional = min(growing.provisional * _PROVISIONAL_GROWTH, trace.received)
        self._forget_growth([trace])
        facts = trace.old + trace.new
        # A trace whose root has just come has most likely ended, so it is not worth remembering.
        if len(facts) < LONG_TRACE_SPANS or any(not fact.parent_id for fact in trace.new):
            return settle([facts], self.prices)
        growing = GrowingTrace(without_repeats(facts), self.prices, provisional=provisional)
        self.grown[trace.key] = (trace.received, growing)
        return growing.settle()

    def _drop_repeats(self, settled: list[StoredTrace]) -> None:
        """Deletes repeated spans from the stored facts, so that sending everything again takes no more disk."""
        shorter = []
        for trace in settled:
            facts = trace.old + trace.new
            if len(kept := without_repeats(facts)) < len(facts):
                trace.old, trace.new = kept, []
                shorter.append(trace)
        replace_facts(self.connection, shorter)
        replace_windows(self.connection, shorter)


def _repeats_a_span_id(trace: StoredTrace) -> bool:
    return trace.is_whole and len({fact.span_id for fact in trace.old + trace.new}) < len(trace.old) + len(trace.new)
