"""A long trace that keeps growing, settled in time proportional to what is new. The result equals `settle`'s.

Older calls are sealed: tallied once, and never looked at again. A span that could change one of them ends this path.
"""

from collections.abc import Iterable

from spanledger.ledger.accounting.sealing import Seal
from spanledger.ledger.accounting.settle import Settlement, Tallies, conclude, tally_calls
from spanledger.ledger.accounting.tasks import TaskKey, task_id_of
from spanledger.ledger.accounting.tree import Tree
from spanledger.ledger.facts import Fact
from spanledger.ledger.pricing.book import PriceBook

UNSEALED_SPANS = 256  # a call's nearest ancestors usually end soon after it


class GrowingTrace:
    def __init__(self, facts: Iterable[Fact], prices: PriceBook, *, unsealed: int = UNSEALED_SPANS) -> None:
        self.tree, self._prices, self.unsealed = Tree(facts), prices, unsealed
        self._seal = Seal(self.tree)
        self._open = list(self.tree.spans.values())
        self._tallies: Tallies = {}
        self._last_open_tasks: set[TaskKey] | None = None
        self._can_seal = not self.tree.reuses_ids and not any(map(_may_be_clone, self._open))

    def add(self, facts: list[Fact]) -> bool:
        """False if these spans need the whole trace settled again. This object is then of no further use."""
        fresh = {fact.span_id: fact for fact in facts}
        if not self._can_seal or any(fresh[fact.span_id] != fact for fact in facts):
            return False
        if any(self.tree.spans.get(span_id, fact) != fact for span_id, fact in fresh.items()):
            return False
        new = [fact for span_id, fact in fresh.items() if span_id not in self.tree.spans]
        if any(map(_may_be_clone, new)) or not self._seal.admits(new):
            return False
        self.tree.grow(new, forget=self._open)
        self._open += new
        return self._seal.is_apart_from(self._open)

    def settle(self) -> Settlement:
        """Only the tasks, and in their tallies only the calls and steps, that may differ from the last result's."""
        changing = self._changing_tasks()
        for tally in self._tallies.values():
            if tally.calls:
                tally.forget_rows()
        if self._can_seal:
            sealed, self._open = self._seal.advance(self._open, leave=self.unsealed)
            tally_calls([(self.tree, sealed)], self._prices, {self.tree: self._tallies})
        self._last_open_tasks = set(map(self._seal.task_of, self._open))
        tallies = {key: tally.copied() for key, tally in self._tallies.items() if changing is None or key in changing}
        tally_calls([(self.tree, self._open)], self._prices, {self.tree: tallies})
        settlement = conclude({self.tree: tallies}, only=changing)
        if changing is not None:
            settlement.changes_only[self.tree.trace_id] = {task_id_of(self.tree.trace_id, key) for key in changing}
        return settlement

    def _changing_tasks(self) -> set[TaskKey] | None:
        """None for all. An open span may have left its last task for another, and a frame may name any."""
        notable = self.tree.notable
        if self._last_open_tasks is None or any(fact.marker and fact.marker.frame for fact in notable):
            return None
        waiting = [fact for fact in notable if fact.task_end and fact.task_end.open_calls]
        return self._last_open_tasks | set(map(self._seal.task_of, self._open + waiting))


def _may_be_clone(fact: Fact) -> bool:
    """Clones can lie any time apart."""
    return bool(fact.call_labels and (fact.call_labels.metric_key or fact.call_labels.deduplicated_from))
