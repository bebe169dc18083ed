"""This process's copy of the ledger's budgets and balances, with what it has spent that the ledger may not know yet.

Nothing tells which calls a balance includes. So any rise of it is taken to include this process's own spend first. That
counts no call twice, and leaves out no more than all processes have spent while their spans were under way.
"""

import math
import time
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

from opentelemetry import trace

from spanledger.instrumentation._export.processor import inherited_attribute
from spanledger.instrumentation._shared.runtime import keep_latest, runtime
from spanledger.instrumentation._shared.scope import current_scope, tag_attributes
from spanledger.instrumentation._shared.spend import NANOS_PER_USD, Budget, BudgetLimits, Charge, RunningSpend, spending
from spanledger.ledger import attributes as names
from spanledger.ledger.budgets import (
    ALL,
    NS_PER_DAY,
    Account,
    BalanceFeed,
    BudgetPeriod,
    Budgets,
    budgeted_model,
    period_at,
    reset_after,
)
from spanledger.ledger.payers import TAG_PREFIX
from spanledger.ledger.pricing.catalogue import is_listed
from spanledger.ledger.privacy.credentials import masked_name
from spanledger.ledger.text import label

DELIVERED_AFTER_S = 30.0
_FALLBACK_LASTS_S = 60.0
_MAX_ALIASES = 1_000

Payer = dict[str, str]
"""A request's value for each dimension that has a budget, but for its model."""
_Key = tuple[Account, int]
"""An account with the start of a period."""


@dataclass(frozen=True)
class Balance:
    """Where a stored budget stands, as far as this process knows."""

    budget: str
    """Whose it is, as in `tag:customer=acme`."""
    per: BudgetPeriod
    max_cost_usd: float
    spent_usd: float
    remaining_usd: float
    resets_at: datetime


class AccountSpend(RunningSpend):
    """An account's spend in one period."""

    def __init__(self, account: Account, start_ns: int, in_ledger: int) -> None:
        super().__init__()
        self.account, self.start_ns, self._in_ledger = account, start_ns, in_ledger
        self._ahead = 0
        self._charged_at = 0.0
        self._has_risen_since = True
        self.has_stopped = False

    @property
    def charged_nanos(self) -> int:
        return self._in_ledger + max(self._ahead, 0)

    @property
    def resets_at(self) -> datetime:
        return reset_after(self.account.period, self.start_ns)

    def add(self, charge: Charge) -> None:
        if nanos := charge.cost_nanos + charge.missing_nanos + charge.stand_in_nanos:
            self._ahead += nanos
            self._charged_at, self._has_risen_since = time.monotonic(), False

    def follow(self, in_ledger: int) -> None:
        if (rise := in_ledger - self._in_ledger) > 0:
            self._ahead, self._has_risen_since = max(self._ahead - rise, 0), True
        self._in_ledger = in_ledger

    def is_in_ledger(self) -> bool:
        """True if spans are getting through, and have had their time. The ledger's figure is then the better one."""
        return self._has_risen_since and time.monotonic() - self._charged_at > DELIVERED_AFTER_S and not self.holds


class StoredBudgets:
    def __init__(self) -> None:
        self.of_resource: Mapping[str, str | None] = {}
        """The values that all this process's spans have."""
        self.forget()

    def forget(self) -> None:
        with spending.lock:
            self._take(Budgets())
            self._in_ledger: dict[_Key, int] = {}
            self._in_use: dict[_Key, Budget] = {}
            self._day = 0
            self._answers_as: OrderedDict[str, tuple[str, float]] = OrderedDict()
            """The model that has answered for each name that was asked for, such as a deployment's, and until when."""

    @property
    def exist(self) -> bool:
        return bool(self._budgets.kinds)

    def payer(self, given: Mapping[str, str] | None = None) -> Payer:
        """Whose the next request is, as the ledger will file it. `given` has attributes that take precedence."""
        payer, scope = {ALL: ALL}, current_scope.get()
        for dimension, name in self._attributes.items():
            value = name and (
                (given and given.get(name))
                or scope.labels.get(name)
                or (scope.task and scope.task.labels.get(name))
                or _as_stored(name, inherited_attribute(trace.get_current_span(), name))
            )
            if value := value or self.of_resource.get(dimension):
                payer[dimension] = value
        return payer

    def model_for(self, asked_for: str | None) -> str | None:
        """The model that will probably answer a request with this name."""
        answered_by, until = self._answers_as.get(asked_for or "", (None, 0))
        return answered_by if until > time.monotonic() else asked_for

    def budgets_of(self, payer: Payer, model: str | None, time_ns: int) -> list[Budget]:
        """Call it with `spending.lock`, and keep that until the result is charged or held."""
        found = []
        for dimension, period in self._budgets.kinds:
            value = budgeted_model(model) if model and dimension == "model" else payer.get(dimension)
            if value is not None:
                key = Account(dimension, value, period), period_at(period, time_ns)[0]
                if budget := self._in_use.get(key) or self._begin_to_use(key):
                    found.append(budget)
        return found

    def note_answer(self, asked_for: str | None, answered_by: str | None) -> None:
        """A listed model that another answers for may be a gateway's fallback, which a stop would make look endless."""
        if asked_for and answered_by:
            until = time.monotonic() + _FALLBACK_LASTS_S if is_listed(asked_for) else math.inf
            keep_latest(self._answers_as, asked_for, (answered_by, until), _MAX_ALIASES)

    def follow(self, feed: BalanceFeed) -> None:
        spent = {(account, start_ns): nanos for account, start_ns, nanos in feed.spent}
        budgets = None if feed.limits is None else Budgets(feed.limits)
        with spending.lock:
            if budgets is None:
                self._in_ledger |= spent
            else:
                self._take(budgets)
                self._in_ledger = spent
            for key in self._in_use.keys() & spent.keys() if budgets is None else list(self._in_use):
                self._update(key)

    def tidy(self) -> None:
        """Drops what this process need not remember. Call it only while the ledger answers."""
        now_ns = time.time_ns()

        def is_over(key: _Key) -> bool:
            return period_at(key[0].period, key[1])[1] < now_ns - NS_PER_DAY  # a clock may be set back

        for key, (_, spend) in self._in_use.copy().items():
            with spending.lock:
                if isinstance(spend, AccountSpend) and (spend.is_in_ledger() or is_over(key)):
                    self._in_use.pop(key, None)
        if self._day != now_ns // NS_PER_DAY:
            self._day = now_ns // NS_PER_DAY
            self._in_ledger = {key: nanos for key, nanos in self._in_ledger.items() if not is_over(key)}

    def _take(self, budgets: Budgets) -> None:
        self._budgets = budgets
        self._attributes = {dimension: _attribute_of(dimension) for dimension, _ in budgets.kinds if dimension != ALL}
        runtime.budgeted_attributes = tuple(filter(None, self._attributes.values()))

    def _begin_to_use(self, key: _Key) -> Budget | None:
        if (limit := self._budgets.limit_of(key[0])) is None:
            return None
        spend = AccountSpend(*key, self._in_ledger.get(key, 0))
        return self._in_use.setdefault(key, Budget(BudgetLimits(str(key[0]), limit), spend))

    def _update(self, key: _Key) -> None:
        limits, spend = self._in_use[key]
        if (limit := self._budgets.limit_of(key[0])) is None:
            del self._in_use[key]
        elif isinstance(spend, AccountSpend):
            spend.follow(self._in_ledger.get(key, 0))
            self._in_use[key] = Budget(limits._replace(cost_nanos=limit), spend)


stored_budgets = StoredBudgets()


def balance(
    *, tags: Mapping[str, object] | None = None, user: object = None, model: str | None = None
) -> Balance | None:
    """The stored budget with the least left for a request made here, or None if none applies. It reads only memory.

    `tags` and `user` add to those of the enclosing blocks, as in `balance(tags={"customer": "acme"})`.
    """
    payer = stored_budgets.payer(tag_attributes("balance", tags, user))
    with spending.lock:
        found = [
            Balance(
                budget=limits.owner,
                per=spend.account.period,
                max_cost_usd=limits.cost_nanos / NANOS_PER_USD,
                spent_usd=spend.charged_nanos / NANOS_PER_USD,
                remaining_usd=max(limits.cost_nanos - spend.charged_nanos, 0) / NANOS_PER_USD,
                resets_at=spend.resets_at,
            )
            for limits, spend in stored_budgets.budgets_of(payer, stored_budgets.model_for(model), time.time_ns())
            if isinstance(spend, AccountSpend)
        ]
    return min(found, key=lambda one: (one.remaining_usd, -one.resets_at.timestamp()), default=None)


def _attribute_of(dimension: str) -> str | None:
    if dimension.startswith(TAG_PREFIX):
        return names.TAG_PREFIX + dimension.removeprefix(TAG_PREFIX)
    return names.USER_ID if dimension == "user" else None


def _as_stored(name: str, given: object) -> str | None:
    value = label(given)
    return masked_name(value) if value and name != names.USER_ID else value
