"""A task's calls, added one by one in time order."""

from copy import copy
from typing import Self

from msgspec.structs import replace

from spanledger.ledger.accounting.calls import Call
from spanledger.ledger.accounting.rounds import Round, is_fallback, is_round, round_of
from spanledger.ledger.accounting.steps import Transcript
from spanledger.ledger.accounting.totals import Totals
from spanledger.ledger.accounting.tree import NO_LABELS, Place, merged
from spanledger.ledger.facts import Fact, Failure, Origin

NS_PER_DAY = 86_400 * 10**9

SubtotalKey = tuple[str | None, str | None, str, str | None, int]  # provider, model, agent, service, day


class Tally:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.first_index = 0
        self.transcript = Transcript()
        self.subtotals: dict[SubtotalKey, Totals] = {}
        self.subtotal_starts: dict[SubtotalKey, int] = {}
        self.by_subagent: dict[bytes, Totals] = {}
        self.subagent_models: dict[bytes, str] = {}
        self.round_calls: list[Call] = []
        self.rounds_with_tools: set[int] = set()
        self.clones = self.fallbacks = self.elapsed_ms = self.unaccounted_tokens = 0
        self.labels = NO_LABELS
        self.session_id: str | None = None
        self.origin: Origin | None = None
        self.first_start_ns: int | None = None
        self.tops: dict[bytes, Fact] = {}
        """The outermost spans above the calls, where nothing is missing above them."""
        self.missing_parents: dict[bytes, int] = {}
        """How many calls hang from each span that has not arrived."""
        self.last_call_failure: Failure | None = None
        self._last_place: Place | None = None

    def forget_rows(self) -> None:
        """Keep the sums, but not the calls and steps that have been written and cannot change."""
        self.calls, self.first_index = [], self.call_count
        self.transcript.forget_steps()

    def copied(self) -> Self:
        other = copy(self)
        other.calls, other.transcript = list(self.calls), self.transcript.copied()
        other.subtotals = {key: copy(totals) for key, totals in self.subtotals.items()}
        other.by_subagent = {key: copy(totals) for key, totals in self.by_subagent.items()}
        for name in (
            "subtotal_starts",
            "subagent_models",
            "round_calls",
            "rounds_with_tools",
            "tops",
            "missing_parents",
        ):
            setattr(other, name, copy(getattr(self, name)))
        return other

    @property
    def call_count(self) -> int:
        return self.first_index + len(self.calls)

    @property
    def is_replay(self) -> bool:
        return 0 < self.clones == self.call_count

    def note(self, fact: Fact, place: Place) -> None:
        """Learn where the task is filed from one of its spans. The first to say wins."""
        if place is self._last_place:
            return
        self._last_place = place
        if place.labels != self.labels:
            self.labels = merged(self.labels, place.labels)
        self.session_id = self.session_id or place.session_id
        if self.origin is None:
            self.origin, self.first_start_ns = fact.origin, fact.start_ns
        if not place.cut_off:
            self.tops[place.top.span_id] = place.top

    def add(self, call: Call) -> None:
        index = self.first_index + len(self.calls)
        self.calls.append(call)
        self.note(call.fact, call.place)
        if call.status == "clone":
            self.clones += 1
            return
        if call.place.cut_off:
            missing = call.place.top.parent_id
            self.missing_parents[missing] = self.missing_parents.get(missing, 0) + 1
        self.transcript.add(call, index)
        self.last_call_failure = call.failure
        if call.model:
            self._add_model_call(call)
        else:
            self._subtotal(call).tool_call_count += 1
            if call.subagent:
                self._of_subagent(call.subagent).tool_call_count += 1
            elif not call.place.labels.in_subagent:
                self.rounds_with_tools.add(len(self.round_calls) - 1)

    def rounds(self) -> list[Round]:
        rounds = [round_of(call) for call in self.round_calls]
        return [
            replace(one, had_event=index in self.rounds_with_tools) if one.had_event is None else one
            for index, one in enumerate(rounds)
        ]

    def _add_model_call(self, call: Call) -> None:
        if is_round(call):
            self.round_calls.append(call)
        if call.status == "cache_hit":
            return
        self._subtotal(call).add_model_call(call)
        self.fallbacks += is_fallback(call)
        self.elapsed_ms += call.elapsed_ms
        if call.subagent:
            self._of_subagent(call.subagent).add_model_call(call)
            if call.model_name:
                self.subagent_models.setdefault(call.subagent.span_id, call.model_name)

    def _subtotal(self, call: Call) -> Totals:
        fact = call.fact
        key = (call.provider, call.model_name, call.agent, fact.origin.service, fact.start_ns // NS_PER_DAY)
        if (totals := self.subtotals.get(key)) is None:
            totals = self.subtotals[key] = Totals()
            self.subtotal_starts[key] = fact.start_ns
        return totals

    def _of_subagent(self, agent: Fact) -> Totals:
        return self.by_subagent.setdefault(agent.span_id, Totals())
