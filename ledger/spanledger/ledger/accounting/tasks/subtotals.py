"""A task's spend, split by all that a question can ask about its calls."""

from copy import copy
from itertools import takewhile
from typing import Literal, Self

from msgspec import Struct

from spanledger.ledger.accounting.calls.call import BilledPass, CountedCall
from spanledger.ledger.budgets import NS_PER_DAY
from spanledger.ledger.facts import Fact
from spanledger.ledger.figures import CALL_FLAGS, FLAG_BITS, USAGE_COLUMNS, total
from spanledger.ledger.reviews import Waste, WasteKind
from spanledger.ledger.sums import Sums, add_up

NS_PER_MINUTE = 60 * 10**9

_USAGE_COLUMNS = tuple(USAGE_COLUMNS.items())
_CALL_FLAG_BITS = tuple((name, FLAG_BITS[name]) for name in CALL_FLAGS)

_Name = str | None
SubtotalKind = Literal["model", "other", "task"]
"""What a subtotal counts: model requests, tool calls and other spans, or a task with nothing else to be found by."""


class SubtotalKey(Struct, frozen=True, gc=False):
    """What the calls of one subtotal share."""

    kind: SubtotalKind
    provider: str | None
    model: str | None
    tier: str | None
    agent: str | None
    node: str | None
    tool: str | None
    service: str | None
    environment: str | None
    user: str | None
    """None stands for the task's user."""
    tag_set: int
    minute: int


class Subtotal(Struct, gc=False):
    split: SubtotalKey
    started_ns: int
    """The start of the subtotal's first call."""
    sums: Sums
    waste: dict[WasteKind, Waste] | None = None
    """It is replaced and never changed, so copies can share it."""
    stand_in_nanos: int = 0

    def add_waste(self, found: list[Waste]) -> None:
        known = self.waste or {}
        self.waste = known | {one.kind: known[one.kind] + one if one.kind in known else one for one in found}


DayKey = tuple[int, _Name, _Name, _Name, _Name, _Name, SubtotalKind]
"""The key of the sums by day: day, provider, model, tier, service, environment and kind."""


class Subtotals:
    def __init__(self) -> None:
        self.recent: dict[SubtotalKey, Subtotal] = {}
        self.first_index = 0
        """The index of the first recent subtotal. Those before it are final, and their rows stand."""
        self._final: list[Subtotal] = []
        self._final_by_cell: dict[DayKey, Sums] = {}

    def of(
        self,
        fact: Fact,
        kind: SubtotalKind,
        provider: _Name,
        model: _Name,
        tier: _Name,
        agent: _Name,
        node: _Name,
        tool: _Name,
        user: _Name,
        tag_set: int,
    ) -> Subtotal:
        """Returns the subtotal that this span counts towards."""
        origin, minute = fact.origin, fact.start_ns // NS_PER_MINUTE
        split = SubtotalKey(
            kind, provider, model, tier, agent, node, tool, origin.service, origin.environment, user, tag_set, minute
        )
        if (subtotal := self.recent.get(split)) is None:
            subtotal = self.recent[split] = Subtotal(split, fact.start_ns, Sums())
        return subtotal

    def by_day(self) -> list[tuple[DayKey, Sums]]:
        """Returns all subtotals, in the order of their first calls. A key may come more than once."""
        return [*self._final_by_cell.items(), *[(_cell_of(one), one.sums) for one in self.recent.values()]]

    def total(self) -> Sums:
        return add_up([*self._final_by_cell.values(), *[one.sums for one in self.recent.values()]])

    def finalise(self) -> None:
        """Freezes the subtotals of every minute but the latest, which alone can still gain calls."""
        last_minute = max((split.minute for split in self.recent), default=0)
        for split in list(takewhile(lambda split: split.minute < last_minute, self.recent)):
            self._final.append(subtotal := self.recent.pop(split))
            cell = _cell_of(subtotal)
            self._final_by_cell[cell] = add_up([self._final_by_cell.get(cell) or Sums(), subtotal.sums])
        self.first_index = len(self._final)

    def reopen(self) -> None:
        """Makes every subtotal recent again, so that any may change. Call this only on a copy."""
        self.recent = {one.split: _copied(one) for one in self._final} | self.recent
        self._final, self._final_by_cell, self.first_index = [], {}, 0

    def copied(self) -> Self:
        """Returns a copy, which shares the final subtotals with this one."""
        other = copy(self)
        other.recent = {split: _copied(one) for split, one in self.recent.items()}
        return other


def add_model_call(sums: Sums, call: CountedCall) -> None:
    usage = call.usage
    for column, field in _USAGE_COLUMNS:
        if (count := getattr(usage, field)) is not None:
            setattr(sums, column, (getattr(sums, column) or 0) + count)
    if call.cost_nanos is not None:
        sums.cost_nanos = (sums.cost_nanos or 0) + call.cost_nanos
        sums.cache_saving_nanos += call.cache_saving_nanos
    if call.missing_nanos is not None:
        sums.missing_nanos = total(sums.missing_nanos, call.missing_nanos) or None
        sums.sized_gaps = (sums.sized_gaps or 0) + 1
    if call.status == "answered":
        sums.llm_step_count += 1
    else:
        sums.failed_llm_step_count += 1
    for name, bit in _CALL_FLAG_BITS if call.flags else ():
        if call.flags & bit:
            setattr(sums, name, sums[name] + 1)


def move_pass(billed: BilledPass, source: Sums, target: Sums) -> None:
    """Moves a pass's spend to the model that did the work. The call itself stays counted in `source`."""
    amounts = [(column, getattr(billed.usage, field)) for column, field in _USAGE_COLUMNS]
    for column, amount in (*amounts, ("cost_nanos", billed.cost_nanos)):
        if amount is not None:
            setattr(source, column, source[column] - amount)
            setattr(target, column, (target[column] or 0) + amount)


def _copied(subtotal: Subtotal) -> Subtotal:
    return Subtotal(subtotal.split, subtotal.started_ns, copy(subtotal.sums), subtotal.waste, subtotal.stand_in_nanos)


def _cell_of(subtotal: Subtotal) -> DayKey:
    split, day = subtotal.split, subtotal.started_ns // NS_PER_DAY
    return day, split.provider, split.model, split.tier, split.service, split.environment, split.kind
