"""The limits of a run, a session or a task, and what it has spent in this process."""

import math
from collections import OrderedDict
from decimal import Decimal
from numbers import Real

from spanledger.instrumentation._shared.runtime import keep_latest
from spanledger.instrumentation._shared.spend import NANOS_PER_USD, BudgetLimits, RunningSpend, spending
from spanledger.ledger.errors import BadInput

_MAX_REMEMBERED_IDS = 10_000

_spend_by_id: OrderedDict[tuple[str, str], RunningSpend] = OrderedDict()


class HasSpend:
    """Gives a run, session or task its running figures, which need no database."""

    _spend: RunningSpend

    @property
    def cost_usd(self) -> float:
        """The cost so far in this process. A call that has no price adds nothing."""
        return self._spend.cost_nanos / NANOS_PER_USD

    @property
    def missing_cost_usd(self) -> float:
        """An estimate of what calls without usage have cost besides. Budgets count it too."""
        return self._spend.missing_nanos / NANOS_PER_USD

    @property
    def total_tokens(self) -> int:
        """The input and output tokens so far in this process."""
        return self._spend.tokens


def limits_of(kind: str, name: str | None, max_cost: object, max_tokens: object) -> BudgetLimits:
    for argument, unit, value in (("max_cost", "dollars", max_cost), ("max_tokens", "tokens", max_tokens)):
        is_number = isinstance(value, Real | Decimal) and not isinstance(value, bool)
        if value is not None and not (is_number and _as_float(value) >= 0):
            raise BadInput(f"A {kind}'s {argument} must be a number of {unit}, 0 or more, not {value!r}.")
    cost_nanos = round(_as_float(max_cost) * NANOS_PER_USD, 0)
    return BudgetLimits(f"the {kind} {name!r}" if name else f"the {kind}", cost_nanos, _as_float(max_tokens))


def spend_of(kind: str, id: str) -> RunningSpend:
    """The spend that all blocks with this id share. A session is opened for each turn, and a run perhaps per thread."""
    with spending.lock:
        spend = _spend_by_id.get((kind, id)) or RunningSpend()
        keep_latest(_spend_by_id, (kind, id), spend, _MAX_REMEMBERED_IDS)
        return spend


def forget_spend() -> None:
    with spending.lock:
        _spend_by_id.clear()


def _as_float(limit: object) -> float:
    return float(limit) if isinstance(limit, Real | Decimal) else math.inf
