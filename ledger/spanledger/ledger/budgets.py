"""The budgets that a ledger stores: what each covers, their periods, and the feed by which processes follow them."""

import re
from collections.abc import Iterable
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache
from typing import Literal, NamedTuple, get_args

from msgspec import Struct

from spanledger.ledger.model_names import model_name

BudgetPeriod = Literal["day", "month"]
BUDGET_PERIODS: tuple[BudgetPeriod, ...] = get_args(BudgetPeriod)
BUDGET_DIMENSIONS = ("user", "service", "environment", "model")
"""What a budget can select by, besides `tag:NAME`."""
MAX_DIMENSION_CHARS = 100  # a dimension shares an entry of an index with a value

ALL = ""
"""The dimension, and the only value, of a budget that covers all spend."""
EACH = ""
"""The value of a budget that gives each value of its dimension a balance of its own."""

FEED_PATH = "/api/budgets/feed"
NS_PER_DAY = 86_400 * 10**9
_EPOCH = date(1970, 1, 1)
_DASH_IN_VERSION = re.compile(r"(?<=\b\d)-(?=\d\b)")


class Account(NamedTuple):
    """What a budget covers, or what a balance is kept for."""

    dimension: str
    value: str
    period: BudgetPeriod

    def __str__(self) -> str:
        if self.dimension == ALL:
            return "all spend"
        return f"each {self.dimension}" if self.value == EACH else f"{self.dimension}={self.value}"


class Budgets:
    def __init__(self, limits: Iterable[tuple[Account, int]] = ()) -> None:
        self.limits = dict(limits)
        """The nano-dollars that each budget allows."""
        self.kinds = sorted({(account.dimension, account.period) for account in self.limits})

    def limit_of(self, account: Account) -> int | None:
        """A budget for this very value takes the place of the one for each value."""
        limit = self.limits.get(account)
        return self.limits.get(Account(account.dimension, EACH, account.period)) if limit is None else limit


class BalanceFeed(Struct):
    """What has changed since a cursor."""

    cursor: str
    spent: list[tuple[Account, int, int]] = []
    """Accounts, each with the start of a period and the nano-dollars that were spent in it."""
    limits: list[tuple[Account, int]] | None = None
    """Every budget, if the follower must start afresh. Then `spent` is whole too."""
    own_prices: str | None = None
    """The ledger's price file, for a follower that cannot read the database and has another."""


def period_at(period: BudgetPeriod, time_ns: int) -> tuple[int, int]:
    """The start and the end of the UTC day or month that holds this time."""
    return _period_of_day(period, time_ns // NS_PER_DAY)


@lru_cache(maxsize=256)
def _period_of_day(period: BudgetPeriod, day: int) -> tuple[int, int]:
    start = end = _EPOCH + timedelta(day)
    if period == "month":
        start = start.replace(day=1)
        end = (start + timedelta(31)).replace(day=1) - timedelta(1)
    return (start - _EPOCH).days * NS_PER_DAY, ((end - _EPOCH).days + 1) * NS_PER_DAY


def reset_after(period: BudgetPeriod, time_ns: int) -> datetime:
    return datetime.fromtimestamp(period_at(period, time_ns)[1] // 10**9, UTC)


@lru_cache(maxsize=4096)
def budgeted_model(name: str) -> str:
    """The name under which budgets know a model. A request and its answer often spell it differently."""
    family = model_name(name).family or name
    return family if family.startswith("claude") else _DASH_IN_VERSION.sub(".", family)
