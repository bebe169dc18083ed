"""A long trace that keeps growing, settled in time proportional to what is new. The result equals `settle`'s.

Calls merge only when they overlap in time or are nested. So at a moment when no call is under way, the calls before
it can be sealed: tallied once, and never looked at again. A span that could change a sealed call ends this path.
"""

from collections.abc import Iterable

from spanledger.ledger.accounting.settle import Settlement, Tallies, conclude, tally_calls
from spanledger.ledger.accounting.tree import Tree
from spanledger.ledger.facts import Fact
from spanledger.ledger.pricing.book import PriceBook

UNSEALED_SPANS = 64  # a call's nearest ancestors usually end just after it


class GrowingTrace:
    def __init__(self, facts: Iterable[Fact], prices: PriceBook, *, unsealed: int = UNSEALED_SPANS) -> None:
        self.tree, self._prices, self._unsealed = Tree(facts), prices, unsealed
        self._open = list(self.tree.spans.values())
        self._tallies: Tallies = {}
        self._sealed_until_ns = -1
        self._sealed: set[bytes] = set()
        """Sealed spans that a new descendant could change."""
        self._awaited: set[bytes] = set()
        """Missing parents of sealed spans."""
        self._can_seal = not self.tree.reuses_ids and not any(map(_may_be_clone, self._open))

    def add(self, facts: list[Fact]) -> bool:
        """False if these spans need the whole trace settled again. This object is then of no further use."""
        fresh = {fact.span_id: fact for fact in facts}
        if not self._can_seal or any(fresh[fact.span_id] != fact for fact in facts):
            return False
        if any(self.tree.spans.get(span_id, fact) != fact for span_id, fact in fresh.items()):
            return False
        new = [fact for span_id, fact in fresh.items() if span_id not in self.tree.spans]
        if any(fact.span_id in self._awaited or _may_be_clone(fact) for fact in new):
            return False
        self.tree.grow(new, forget=self._open)
        self._open += new
        return self._is_apart(self._open, self._sealed, self._sealed_until_ns)

    def settle(self) -> Settlement:
        """Each task's tally holds only the calls and steps that may differ from the last result's."""
        for tally in self._tallies.values():
            tally.forget_rows()
        if self._can_seal:
            self._seal()
        tallies = {key: tally.copied() for key, tally in self._tallies.items()}
        tally_calls([(self.tree, self._open)], self._prices, {self.tree: tallies})
        return conclude({self.tree: tallies})

    def _seal(self) -> None:
        involved = sorted((fact for fact in self._open if self._is_involved(fact)), key=lambda fact: fact.start_ns)
        last_child_starts = {fact.parent_id: fact.start_ns for fact in involved}  # a step's tools begin after its end
        cut, until_ns, busy_until_ns = 0, self._sealed_until_ns, self._sealed_until_ns
        for index, fact in enumerate(involved[: max(len(involved) - self._unsealed + 1, 0)]):
            if index and fact.start_ns > busy_until_ns:
                cut, until_ns = index, busy_until_ns
            busy_until_ns = max(busy_until_ns, fact.end_ns, last_child_starts.get(fact.span_id, 0))
        sealing = involved[:cut]
        ids = {fact.span_id for fact in sealing}
        ancestors, awaited = self._ancestors(sealing)
        # No span that holds figures for its descendants may have them on both sides.
        if not sealing or any(self._is_involved(fact) and fact.span_id not in ids for fact in ancestors.values()):
            return
        rest = [fact for fact in self._open if fact.span_id not in ancestors]
        if not self._is_apart(rest, ids, until_ns):
            return
        tally_calls([(self.tree, sealing)], self._prices, {self.tree: self._tallies})
        self._open, self._sealed_until_ns = rest, until_ns
        self._sealed |= ids
        self._awaited |= awaited

    def _is_involved(self, fact: Fact) -> bool:
        """Whether the span takes part in making calls, beyond lending its labels."""
        if fact.role == "agent" and self.tree.above(fact).tool:
            return True
        return fact.model is not None or fact.tool is not None or bool(fact.replies)

    def _is_apart(self, facts: list[Fact], sealed: set[bytes], until_ns: int) -> bool:
        if any(self._is_involved(fact) and fact.start_ns <= until_ns for fact in facts):
            return False
        ancestors, _ = self._ancestors(facts)
        return sealed.isdisjoint(ancestors)

    def _ancestors(self, facts: list[Fact]) -> tuple[dict[bytes, Fact], set[bytes]]:
        """The spans with all their ancestors, and the ids of missing parents."""
        found: dict[bytes, Fact] = {}
        missing = set()
        for fact in facts:
            span: Fact | None = fact
            while span and span.span_id not in found:
                found[span.span_id] = span
                if span.parent_id not in self.tree.spans:
                    missing.add(span.parent_id)
                span = self.tree.spans.get(span.parent_id)
        return found, missing


def _may_be_clone(fact: Fact) -> bool:
    """Clones can lie any time apart."""
    return bool(fact.call_labels and (fact.call_labels.metric_key or fact.call_labels.deduplicated_from))
