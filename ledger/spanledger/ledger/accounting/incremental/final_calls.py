"""The calls of a growing trace that no other span can change, so that they are tallied only once.

A call depends on the spans above and below it, on its place in its task's order, and on the spans that it could merge
with. Those share its response id, or they overlap it in time, come from another producer, and share a tool call's id or
may be of its task.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, field

from spanledger.ledger.accounting.calls.candidates import id_hash
from spanledger.ledger.accounting.calls.likeness import skew_under
from spanledger.ledger.accounting.calls.merge import MOST_SPANS_OF_A_CALL
from spanledger.ledger.accounting.calls.sightings import Producer, call_id_of, producer_of
from spanledger.ledger.accounting.trace.filing import TaskKey, task_key
from spanledger.ledger.accounting.trace.repeats import CLOCK_SLACK_NS
from spanledger.ledger.accounting.trace.tree import Tree
from spanledger.ledger.facts import Fact

_NO_TASK, _ANY_TASK = b"", None


@dataclass
class _Final:
    span_ids: set[bytes] = field(default_factory=set)
    until_ns: dict[Hashable, int] = field(default_factory=dict)
    """By task, call id or a response id's hash: the time after which another call has to begin."""

    def extend(self, marks: Iterable[tuple[Hashable, int]]) -> None:
        for name, at_ns in marks:
            if at_ns > self.until_ns.get(name, -1):
                self.until_ns[name] = at_ns


class FinalCalls:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._final = _Final()
        self._awaited: set[bytes] = set()
        """Missing parents of the spans that are no longer open."""
        self._task_keys: dict[bytes, TaskKey] = {}
        """Of open spans, until more arrive."""
        self._producers = _producers_of(tree.spans.values())
        roles = [role for role, _ in self._producers]
        self._merging_roles = {role for role in roles if roles.count(role) > 1}
        self._uses: Counter[tuple[Producer, str]] = Counter()
        self.reused_ids: set[int] = set()
        """The hashes of the response ids that `merge` would see reused, if it had the final calls too."""
        self._count_uses(tree.spans.values())

    def admits(self, new: list[Fact]) -> bool:
        """To be asked before the spans join the tree, and followed by `is_apart_from`."""
        self._task_keys.clear()
        self._count_uses(new)
        return self._awaited.isdisjoint(fact.span_id for fact in new) and _producers_of(new) <= self._producers

    def is_apart_from(self, facts: list[Fact]) -> bool:
        return self._is_apart(list(filter(self._is_involved, facts)), self._final)

    def task_of(self, fact: Fact) -> TaskKey:
        if (key := self._task_keys.get(fact.span_id)) is None:
            key = self._task_keys[fact.span_id] = task_key(self._tree, self._tree.at(fact))
        return key

    def advance(self, facts: list[Fact], *, leave: int) -> tuple[list[Fact], list[Fact]]:
        """Returns the calls that are now final, and the spans that remain open: the latest `leave` at least."""
        if len(facts) <= leave:
            return [], facts
        facts = sorted(facts, key=lambda fact: fact.start_ns)
        horizon_ns = facts[-leave].start_ns
        involved = list(filter(self._is_involved, facts))
        finalising = list(self._candidates(involved, horizon_ns))
        final = _Final({fact.span_id for fact in finalising})
        final.extend(self._marks(finalising))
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
        """Each task's calls, up to its last quiet moment before the horizon."""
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

    def _is_apart(self, involved: Collection[Fact], final: _Final) -> bool:
        for fact in involved:
            for name in self._rivals(fact):
                if fact.start_ns <= final.until_ns.get(name, -1):
                    return False
        ancestors, _ = self._ancestors(involved)
        return final.span_ids.isdisjoint(ancestors)

    def _marks(self, facts: list[Fact]) -> Iterator[tuple[Hashable, int]]:
        for fact in facts:
            yield self.task_of(fact), self._reach_ns(fact)
            if fact.role in self._merging_roles:
                yield _ANY_TASK, fact.end_ns
            if (fact.model_call or fact.role in self._merging_roles) and (call_id := call_id_of(fact)):
                yield call_id, self._reach_ns(fact)
                if fact.model_call:
                    yield id_hash(call_id), fact.end_ns + skew_under(call_id, within_a_service=True)

    def _rivals(self, fact: Fact) -> list[Hashable]:
        """The names of the marks that a span has to begin after."""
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
        """Whether the span takes part in making calls, beyond lending its labels."""
        if fact.role == "agent" and self._tree.above(fact).tool_span:
            return True
        return fact.model_call is not None or fact.tool_call is not None or bool(fact.replies or fact.signs)

    def _ancestors(self, facts: Iterable[Fact]) -> tuple[set[bytes], set[bytes]]:
        """The ids of the spans with all their ancestors, and those of missing parents."""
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


def _producers_of(facts: Iterable[Fact]) -> set[tuple[str, Producer]]:
    return {(fact.role, producer_of(fact)) for fact in facts if fact.role in ("model", "tool")}
