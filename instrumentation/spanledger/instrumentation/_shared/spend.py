"""A budget in this process: its limits, and what is spent and held against them."""

import math
import os
import threading
from dataclasses import dataclass, field
from typing import Any, NamedTuple

NANOS_PER_USD = 10**9


class Charge(NamedTuple):
    cost_nanos: int = 0
    tokens: int = 0
    missing_nanos: int = 0
    missing_tokens: int = 0
    """These two estimate what calls without usage have spent besides."""
    stand_in_nanos: int = 0
    """What calls without a price are charged."""

    def undone(self) -> "Charge":
        return Charge(*(-amount for amount in self))


@dataclass(eq=False)
class RunningSpend:
    """The sum of some charges, which only a holder of `spending.lock` may change."""

    cost_nanos: int = 0
    tokens: int = 0
    missing_nanos: int = 0
    missing_tokens: int = 0
    stand_in_nanos: int = 0
    holds: set[Any] = field(default_factory=set)
    """The `Hold` of each request in flight."""
    hold_ended_at: float = 0

    @property
    def charged_nanos(self) -> int:
        return self.cost_nanos + self.missing_nanos + self.stand_in_nanos

    @property
    def charged_tokens(self) -> int:
        return self.tokens + self.missing_tokens

    def add(self, charge: Charge) -> None:
        self.cost_nanos += charge.cost_nanos
        self.tokens += charge.tokens
        self.missing_nanos += charge.missing_nanos
        self.missing_tokens += charge.missing_tokens
        self.stand_in_nanos += charge.stand_in_nanos


class BudgetLimits(NamedTuple):
    """A limit that is not set is infinite."""

    owner: str
    """Whose limits they are, as an error message says it, such as "the run 'nightly'"."""
    cost_nanos: float
    tokens: float = math.inf

    @property
    def are_set(self) -> bool:
        return self.cost_nanos < math.inf or self.tokens < math.inf


class Budget(NamedTuple):
    limits: BudgetLimits
    spend: RunningSpend

    def is_used_up(self, more_nanos: int = 0, more_tokens: int = 0) -> bool:
        limits, spend = self
        return (
            spend.charged_nanos + more_nanos >= limits.cost_nanos or spend.charged_tokens + more_tokens >= limits.tokens
        )


class _Spending:
    def __init__(self) -> None:
        self.lock = threading.RLock()  # the garbage collector may end a request in the middle of another's charge


spending = _Spending()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(spending, "lock", threading.RLock()))
