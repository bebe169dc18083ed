"""A long trace that keeps growing, settled in time proportional to what is new. The result equals `settle`'s.

Older calls are final: tallied once, and never looked at again. A span that could change one of them ends this path.
"""

from collections.abc import Iterable

from spanledger.ledger.accounting.calls.claims import Claims
from spanledger.ledger.accounting.incremental.final_calls import FinalCalls
from spanledger.ledger.accounting.settle import Settlement, Tallies, conclude, settle, tally_calls
from spanledger.ledger.accounting.trace.filing import TaskKey, task_id_of
from spanledger.ledger.accounting.trace.tree import Tree
from spanledger.ledger.facts import Fact
from spanledger.ledger.pricing.book import PriceBook

PROVISIONAL_SPANS = 256  # a call's nearest ancestors usually end soon after it


class GrowingTrace:
    def __init__(self, facts: Iterable[Fact], prices: PriceBook, *, provisional: int = PROVISIONAL_SPANS) -> None:
        self.tree, self._prices, self.provisional = Tree(facts), prices, provisional
        self._final_calls = FinalCalls(self.tree)
        self._open = list(self.tree.spans.values())
        self._tallies: Tallies = {}
        self._last_open_tasks: set[TaskKey] | None = None
        self._known: set[int] = set()
        """The keys that final calls have claimed, and the ids that are seen to be reused."""
        self._open_claims: Claims = {}
        self._services = _services_of(self._open)
        self._can_finalise = not (self.tree.reuses_ids or len(self._services) > 1 or any(map(_reaches_far, self._open)))

    def add(self, facts: list[Fact]) -> bool:
        """False if these spans need the whole trace settled again. This object is then of no further use."""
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
        """Only the tasks, and in their tallies only the calls and steps, that may differ from the last result's."""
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
        settlement = conclude({self.tree: tallies}, only=changing)
        settlement.withdrawn_claims, self._open_claims = self._open_claims, self._new_among(still_open.claims)
        settlement.claims = final_claims | self._open_claims
        if changing is not None:
            settlement.changes_only[self.tree.trace_id] = {task_id_of(self.tree.trace_id, key) for key in changing}
        return settlement

    def _new_among(self, claims: Claims) -> Claims:
        return {held: claim for held, claim in claims.items() if held[0] not in self._known}

    def _changing_tasks(self) -> set[TaskKey] | None:
        """None for all. An open span may have left its last task for another, and a status report may name any."""
        notable = self.tree.notable
        if self._last_open_tasks is None or any(fact.marker and fact.marker.report for fact in notable):
            return None
        waiting = [fact for fact in notable if fact.task_end and fact.task_end.open_calls]
        return self._last_open_tasks | set(map(self._final_calls.task_of, self._open + waiting))


def _reaches_far(fact: Fact) -> bool:
    """Whether the span can change a call that lies any time away."""
    if fact.model_call and (fact.model_call.fetched or fact.model_call.stream_key or fact.model_call.running_total):
        return True
    return bool(fact.call_labels and (fact.call_labels.metric_key or fact.call_labels.deduplicated_from))


def _services_of(facts: Iterable[Fact]) -> set[str | None]:
    """Calls of two services merge without an overlap, since their clocks may differ."""
    return {fact.origin.service for fact in facts if fact.role == "model"}
