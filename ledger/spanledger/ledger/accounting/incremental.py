"""Settling a long trace that keeps growing, in time proportional to what is new. The result equals `settle`'s.

Older calls become *final*: they are tallied once and never looked at again. The other spans are *open*, and are counted
afresh each time. If a new span could change a final call, the whole trace must be settled again.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, field

from spanledger.ledger.accounting.calls.candidates import id_hash
from spanledger.ledger.accounting.calls.claims import Claims
from spanledger.ledger.accounting.calls.merge import MOST_SPANS_OF_A_CALL
from spanledger.ledger.accounting.calls.sightings import Producer, call_id_of, max_skew_ns, producer_of
from spanledger.ledger.accounting.settle import Settlement, Tallies, settle, settlement_of, tally_calls
from spanledger.ledger.accounting.trace import CLOCK_SLACK_NS, SpanTree, TaskKey, task_id_of, task_key
from spanledger.ledger.facts import Fact
from spanledger.ledger.pricing.book import PriceBook

PROVISIONAL_SPANS = 256  # a call's nearest ancestors usually end soon after it

_NO_TASK, _ANY_TASK = b"", None


class GrowingTrace:
    def __init__(self, facts: Iterable[Fact], prices: PriceBook, *, provisional: int = PROVISIONAL_SPANS) -> None:
        self.tree, self._prices, self.provisional = SpanTree(facts), prices, provisional
        self._final_calls = _FinalCalls(self.tree)
        self._open = list(self.tree.spans.values())
        self._tallies: Tallies = {}
        self._last_open_tasks: set[TaskKey] | None = None
        self._known: set[int] = set()
        """The keys that final calls have claimed, and the hashes of the ids that are seen to be reused."""
        self._open_claims: Claims = {}
        self._services = _services_of(self._open)
        self._can_finalise = not (self.tree.reuses_ids or len(self._services) > 1 or any(map(_reaches_far, self._open)))

    def add(self, facts: list[Fact]) -> bool:
        """Adds spans. Returns False if the whole trace must be settled again, and this object is then of no use."""
        fresh = {fact.span_id: fact for fact in facts}
        if not self._can_finalise or any(fresh[fact.span_id] != fact for fact in facts):
            return False
        if any(self.tree.spans.get(span_id, fact) != fact for span_id, fact in fresh.items()):
            return False
        new = [fact for span_id, fact in fresh.items() if span_id not in self.tree.spans]
        if any(map(_reaches_far, new)) or not _services_of(new) <= self._services or not self._final_calls.admits(new):
            return False
        self.tree.grow(new, forget=self._open)
        self._open += new
        return self._final_calls.is_apart_from(self._open)

    def settle(self) -> Settlement:
        """Returns only the tasks, and in their tallies only the calls and steps, that may have changed."""
        changing = self._changing_tasks()
        for tally in self._tallies.values():
            if tally.calls:
                tally.forget_rows()
        final: list[Fact] = []
        if self._can_finalise:
            final, self._open = self._final_calls.advance(self._open, leave=self.provisional)
        self._known |= self._final_calls.reused_ids
        now_final = tally_calls([(self.tree, final)], self._prices, {self.tree: self._tallies}, self._known)
        final_claims = self._new_among(now_final.claims)
        self._known.update(key for key, _ in final_claims)
        self._last_open_tasks = set(map(self._final_calls.task_of, self._open))
        tallies = {key: tally.copied() for key, tally in self._tallies.items() if changing is None or key in changing}
        still_open = tally_calls([(self.tree, self._open)], self._prices, {self.tree: tallies}, self._known)
        if self._can_finalise and any(one.unread or one.trusts_ids for one in (now_final, still_open)):
            # A call anywhere in the trace may explain the usage, or reuse the id.
            self._can_finalise = False
            return settle([self.tree.spans.values()], self._prices)
        settlement = settlement_of({self.tree: tallies}, only=changing)
        settlement.withdrawn_claims, self._open_claims = self._open_claims, self._new_among(still_open.claims)
        settlement.claims = final_claims | self._open_claims
        if changing is not None:
            settlement.changes_only[self.tree.trace_id] = {task_id_of(self.tree.trace_id, key) for key in changing}
        return settlement

    def _new_among(self, claims: Claims) -> Claims:
        return {held: claim for held, claim in claims.items() if held[0] not in self._known}

    def _changing_tasks(self) -> set[TaskKey] | None:
        """Returns the tasks whose rows may change, or None for all, since a status report may name any task."""
        notable = self.tree.notable
        if self._last_open_tasks is None or any(fact.marker and fact.marker.report for fact in notable):
            return None
        waiting = [fact for fact in notable if fact.task_end and fact.task_end.open_calls]
        # An open span may have left its last task for another.
        return self._last_open_tasks | set(map(self._final_calls.task_of, self._open + waiting))


@dataclass
class _FinalSpans:
    """Some final calls' spans, and how far in time they reach."""

    span_ids: set[bytes] = field(default_factory=set)
    until_ns: dict[Hashable, int] = field(default_factory=dict)
    """For each task, call id or response id's hash, the time after which any other call must begin."""

    def extend(self, entries: Iterable[tuple[Hashable, int]]) -> None:
        for name, at_ns in entries:
            if at_ns > self.until_ns.get(name, -1):
                self.until_ns[name] = at_ns


class _FinalCalls:
    """Decides which calls no other span can change, so that they are tallied only once.

    A call depends on the spans above and below it, on its place in its task's order, and on the spans that it could
    merge with. Such a span shares its response id. Or it overlaps the call in time, comes from another producer, and
    shares a tool call's id or may be of the same task.
    """

    def __init__(self, tree: SpanTree) -> None:
        self._tree = tree
        self._final = _FinalSpans()
        self._awaited: set[bytes] = set()
        """The ids of the missing parents of spans that are no longer open."""
        self._task_keys: dict[bytes, TaskKey] = {}
        """A cache of the open spans' tasks, valid until more spans arrive."""
        self._producers = _producers_of(tree.spans.values())
        roles = [role for role, _ in self._producers]
        self._merging_roles = {role for role in roles if roles.count(role) > 1}
        self._uses: Counter[tuple[Producer, str]] = Counter()
        self.reused_ids: set[int] = set()
        """The hashes of the response ids that `merge` would see reused, if it had the final calls too."""
        self._count_uses(tree.spans.values())

    def admits(self, new: list[Fact]) -> bool:
        """False if a span is an awaited parent or has a new producer. Call this before the spans join the tree."""
        self._task_keys.clear()
        self._count_uses(new)
        return self._awaited.isdisjoint(fact.span_id for fact in new) and _producers_of(new) <= self._producers

    def is_apart_from(self, facts: list[Fact]) -> bool:
        """True if these spans cannot change a final call. Call this after `admits`, once they are in the tree."""
        return self._is_apart(list(filter(self._is_involved, facts)), self._final)

    def task_of(self, fact: Fact) -> TaskKey:
        if (key := self._task_keys.get(fact.span_id)) is None:
            key = self._task_keys[fact.span_id] = task_key(self._tree, self._tree.at(fact))
        return key

    def advance(self, facts: list[Fact], *, leave: int) -> tuple[list[Fact], list[Fact]]:
        """Returns the spans of the calls that are now final, and those that stay open: at least the latest `leave`."""
        if len(facts) <= leave:
            return [], facts
        facts = sorted(facts, key=lambda fact: fact.start_ns)
        horizon_ns = facts[-leave].start_ns
        involved = list(filter(self._is_involved, facts))
        finalising = list(self._candidates(involved, horizon_ns))
        final = _FinalSpans({fact.span_id for fact in finalising})
        final.extend(self._until_entries(finalising))
        provisional = {fact.span_id: fact for fact in involved if fact.span_id not in final.span_ids}
        fixed, awaited = self._ancestors(finalising)
        # No span that holds figures for its descendants may have them on both sides.
        if not fixed.isdisjoint(provisional) or not self._is_apart(provisional.values(), final):
            return [], facts
        self._final.span_ids |= final.span_ids
        self._final.extend(final.until_ns.items())
        others = [fact for fact in facts if fact.span_id not in fixed and fact.span_id not in provisional]
        also_fixed, also_awaited = self._ancestors([fact for fact in others if fact.end_ns < horizon_ns])
        fixed |= also_fixed
        self._awaited |= awaited | also_awaited
        return finalising, [
            fact for fact in facts if fact.span_id not in fixed or fact.span_id in provisional or fact.marker
        ]

    def _count_uses(self, facts: Iterable[Fact]) -> None:
        for fact in facts:
            if fact.role == "model" and (response_id := call_id_of(fact)):
                self._uses[use := (producer_of(fact), response_id)] += 1
                if self._uses[use] > MOST_SPANS_OF_A_CALL:
                    self.reused_ids.add(id_hash(response_id))

    def _candidates(self, involved: list[Fact], horizon_ns: int) -> Iterator[Fact]:
        """Yields each task's calls, up to its last quiet moment before the horizon."""
        last_child_starts = {fact.parent_id: fact.start_ns for fact in involved}  # a step's tools begin after its end
        by_task: dict[TaskKey, list[Fact]] = defaultdict(list)
        for fact in involved:
            by_task[self.task_of(fact)].append(fact)
        for of_task in by_task.values():
            cut, busy_until_ns = 0, -1
            for index, fact in enumerate(of_task):
                if busy_until_ns < min(fact.start_ns, horizon_ns):
                    cut = index
                busy_until_ns = max(busy_until_ns, self._reach_ns(fact), last_child_starts.get(fact.span_id, 0))
            yield from of_task if busy_until_ns < horizon_ns else of_task[:cut]

    def _is_apart(self, involved: Collection[Fact], final: _FinalSpans) -> bool:
        for fact in involved:
            for name in self._until_keys(fact):
                if fact.start_ns <= final.until_ns.get(name, -1):
                    return False
        ancestors, _ = self._ancestors(involved)
        return final.span_ids.isdisjoint(ancestors)

    def _until_entries(self, facts: list[Fact]) -> Iterator[tuple[Hashable, int]]:
        """Yields, by task and by call id, the time until which a new span could still change these spans' calls."""
        for fact in facts:
            yield self.task_of(fact), self._reach_ns(fact)
            if fact.role in self._merging_roles:
                yield _ANY_TASK, fact.end_ns
            if (fact.model_call or fact.role in self._merging_roles) and (call_id := call_id_of(fact)):
                yield call_id, self._reach_ns(fact)
                if fact.model_call:
                    yield id_hash(call_id), fact.end_ns + max_skew_ns(call_id, within_a_service=True)

    def _until_keys(self, fact: Fact) -> list[Hashable]:
        """Returns the keys of `until_ns` whose times this span must begin after."""
        task = self.task_of(fact)
        names: list[Hashable] = [task]
        if fact.role in self._merging_roles:
            names.append(_ANY_TASK if task == _NO_TASK else _NO_TASK)
        if call_id := call_id_of(fact):
            names += [call_id] if id_hash(call_id) in self.reused_ids else [call_id, id_hash(call_id)]
        return names

    def _reach_ns(self, fact: Fact) -> int:
        declares_a_total = fact.model_call is not None and fact.role != "model"  # perhaps of the calls beside it
        return (
            fact.end_ns + CLOCK_SLACK_NS * declares_a_total
            if declares_a_total or fact.role in self._merging_roles
            else fact.start_ns
        )

    def _is_involved(self, fact: Fact) -> bool:
        """True if the span describes a call or is a sub-agent. Other spans only pass their labels down."""
        if fact.role == "agent" and self._tree.above(fact).tool_span:
            return True
        return fact.model_call is not None or fact.tool_call is not None or bool(fact.replies or fact.signs)

    def _ancestors(self, facts: Iterable[Fact]) -> tuple[set[bytes], set[bytes]]:
        """Returns the ids of these spans and all their ancestors, and the ids of the parents that are missing."""
        found: set[bytes] = set()
        missing, spans = set(), self._tree.spans
        for fact in facts:
            span: Fact | None = fact
            while span and span.span_id not in found:
                found.add(span.span_id)
                if span.parent_id not in spans:
                    missing.add(span.parent_id)
                span = spans.get(span.parent_id)
        return found, missing


def _reaches_far(fact: Fact) -> bool:
    """True if the span can change a call however far apart they are in time, as a fetch or a metric key can."""
    if fact.model_call and (fact.model_call.fetched or fact.model_call.stream_key or fact.model_call.running_total):
        return True
    labels = fact.call_labels
    return bool(fact.batch or fact.record or (labels and (labels.metric_key or labels.deduplicated_from)))


def _services_of(facts: Iterable[Fact]) -> set[str | None]:
    """Returns the services with model spans. Their clocks may differ, so their calls can merge without an overlap."""
    return {fact.origin.service for fact in facts if fact.role == "model"}


def _producers_of(facts: Iterable[Fact]) -> set[tuple[str, Producer]]:
    return {(fact.role, producer_of(fact)) for fact in facts if fact.role in ("model", "tool")}
