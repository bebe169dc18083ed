"""Budgets as users type them, and their balances."""

import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from spanledger.ledger.budgets import (
    ALL,
    BUDGET_DIMENSIONS,
    BUDGET_PERIODS,
    EACH,
    MAX_DIMENSION_CHARS,
    Account,
    BudgetPeriod,
    Budgets,
    budgeted_model,
    period_at,
    reset_after,
)
from spanledger.ledger.errors import BadInput, NotFound
from spanledger.ledger.models import Balance, Budget, BudgetReport
from spanledger.ledger.payers import TAG_PREFIX
from spanledger.ledger.privacy.credentials import masked_name
from spanledger.ledger.reports.parameters import dollars
from spanledger.ledger.reports.questions import (
    MAX_FILTERS,
    OneOrMore,
    listed,
    parse_dimension,
    split_filter,
    typo_hints,
)
from spanledger.ledger.store import Filter, Question, Snapshot

MAX_COST_USD = 10**9
NEARLY_SPENT = 0.8


class _Standing(NamedTuple):
    account: Account
    limit: int
    spent: float
    stops: int

    @property
    def share(self) -> float:
        return self.spent / self.limit if self.limit else max(self.spent, 1)


class BudgetGauges(NamedTuple):
    """The balances of one dimension and period, in figures that name nobody."""

    highest_share: float
    nearly_spent: int
    spent: int
    stops: int


def parse_account(snapshot: Snapshot | None, *, each: OneOrMore, where: OneOrMore, per: str | None) -> Account:
    """Checks what a budget is to cover. A snapshot makes the errors suggest the ledger's tags."""
    period = next((one for one in BUDGET_PERIODS if one == (per or "").strip().lower()), None)
    if period is None:
        raise BadInput(f"A budget needs --per day or --per month{'' if per is None else f', not {per!r}'}.")
    return Account(*_covered(snapshot, each, where), period)


def stored_account(snapshot: Snapshot, *, each: OneOrMore, where: OneOrMore, per: str | None) -> Account:
    periods = BUDGET_PERIODS if per is None else [per]
    named = [parse_account(snapshot, each=each, where=where, per=period) for period in periods]
    found = [one for one in named if one in snapshot.budgets.covering([one.value]).limits]
    if len(found) > 1:
        raise BadInput(f"There is a budget per day and one per month for {named[0]}. Say which with --per.")
    if not found:
        of_period = "" if per is None else f" per {named[0].period}"
        raise NotFound(f"There is no budget{of_period} for {named[0]}. `spanledger budgets show` lists them.")
    return found[0]


def parse_limit(max_cost: float | str | None) -> int:
    if (usd := dollars(max_cost, "--max-cost")) is None:
        raise BadInput("A budget needs a limit in dollars, as in --max-cost 50.")
    if usd > MAX_COST_USD:
        raise BadInput(f"--max-cost can be ${MAX_COST_USD:,} at most, not {max_cost!r}.")
    return round(usd * 10**9)


def hints_on(snapshot: Snapshot, covered: list[tuple[str, str]]) -> list[str]:
    """A sentence for each tag or value that a budget names and the ledger lacks."""
    if not (covered and snapshot.runs.newest(1)):
        return []
    values: dict[str, set[str]] = defaultdict(set)
    for dimension, value in covered:
        values[dimension] |= {value} - {EACH}
    values.pop(ALL, None)
    if "model" in values:  # the hints know models by their full names
        values["model"] -= set(map(budgeted_model, snapshot.dimensions.values("model", MAX_FILTERS)[0]))
    filters = tuple(Filter(dimension, frozenset(named)) for dimension, named in values.items())
    unused = (name for name in values if name in BUDGET_DIMENSIONS and not snapshot.dimensions.has_any(name))
    return [*typo_hints(snapshot, Question(filters=filters)), *(f"No task has any {name}." for name in unused)]


def budget_report(snapshot: Snapshot, where: OneOrMore, limit: int | None, offset: int) -> BudgetReport:
    if offset < 0 or (limit is not None and limit < 1):
        raise BadInput(f"limit must be 1 or more and offset 0 or more, not {limit} and {offset}.")
    if len(terms := listed(where)) > MAX_FILTERS:
        raise BadInput(f"A question can have {MAX_FILTERS} filters at most.")
    now_ns, asked = time.time_ns(), [_one_value(snapshot, term) for term in terms]
    budgets = snapshot.budgets.covering([value for _, value in asked]) if asked else snapshot.budgets.all()
    if asked:
        wanted = {(ALL, ALL), *asked, *((dimension, EACH) for dimension, _ in asked)}
        budgets = Budgets(one for one in budgets.limits.items() if one[0][:2] in wanted)
    found = sorted(_standings(snapshot, budgets, asked, now_ns), key=lambda one: (-one.share, one.account))
    # An application that asks for one customer must not wait for a search of the whole ledger.
    unused = set() if asked else {name for name, _ in budgets.kinds} - {one.account[0] for one in found if one.spent}
    return BudgetReport(
        budgets=[
            Budget(name=str(one), **_fields_of(one), max_cost_usd=nanos / 1e9)
            for one, nanos in sorted(budgets.limits.items())
        ],
        items=[_balance(one, now_ns) for one in found[offset : limit and offset + limit]],
        total=len(found),
        limit=limit,
        offset=offset,
        hints=hints_on(snapshot, [(dimension, EACH) for dimension in sorted(unused)]),
    )


def budget_gauges(snapshot: Snapshot) -> dict[tuple[str, BudgetPeriod], BudgetGauges]:
    budgets = snapshot.budgets.all()
    by_kind: dict[tuple[str, BudgetPeriod], list[_Standing]] = {kind: [] for kind in budgets.kinds}
    for one in _standings(snapshot, budgets, [], time.time_ns()):
        by_kind[one.account.dimension, one.account.period].append(one)
    gauges = {}
    for kind, standings in by_kind.items():
        shares = [one.share for one in standings if one.limit]  # a limit of 0 is meant to be spent
        nearly_spent, spent = (sum(share >= mark for share in shares) for mark in (NEARLY_SPENT, 1))
        gauges[kind] = BudgetGauges(max(shares, default=0), nearly_spent, spent, sum(one.stops for one in standings))
    return gauges


def _standings(snapshot: Snapshot, budgets: Budgets, asked: list[tuple[str, str]], now_ns: int) -> Iterator[_Standing]:
    """The accounts that were asked for, or else all that have a budget of their own, spend or a stop."""
    for dimension, period in budgets.kinds:
        start_ns, _ = period_at(period, now_ns)
        named = [value for name, value in asked or (one[:2] for one in budgets.limits) if name == dimension and value]
        only = named if asked and dimension != ALL else None
        spent = snapshot.budgets.spent(dimension, period, start_ns, only)
        stops = snapshot.budgets.stops(dimension, period, start_ns, only)
        for value in {ALL} if dimension == ALL else {*named, *spent, *stops}:
            if (limit := budgets.limit_of(account := Account(dimension, value, period))) is not None:
                yield _Standing(account, limit, spent.get(value, 0), stops.get(value, 0))


def _balance(one: _Standing, now_ns: int) -> Balance:
    return Balance(
        name=str(one.account),
        **_fields_of(one.account),
        max_cost_usd=one.limit / 1e9,
        spent_usd=one.spent / 1e9,
        remaining_usd=max(one.limit - one.spent, 0) / 1e9,
        used_pct=100 * one.spent / one.limit if one.limit else None,
        resets_at=reset_after(one.account.period, now_ns),
        stopped_requests=one.stops,
    )


def _fields_of(account: Account) -> dict[str, Any]:
    return {"dimension": account.dimension or None, "value": account.value or None, "per": account.period}


def _covered(snapshot: Snapshot | None, each: OneOrMore, where: OneOrMore) -> tuple[str, str]:
    names, terms = listed(each), listed(where)
    if len(names) + len(terms) > 1:
        raise BadInput("A budget takes one --each or one --where. You can set several, and a request must fit all.")
    if names and "=" in names[0]:
        raise BadInput(f"--each takes a name, as in --each tag:customer. For one value, use --where {names[0]}.")
    return _one_value(snapshot, terms[0]) if terms else (_dimension(snapshot, names[0]), EACH) if names else (ALL, ALL)


def _one_value(snapshot: Snapshot | None, term: str) -> tuple[str, str]:
    name, excludes, value = split_filter(term) if "=" in term else (term, False, None)
    if excludes or not (value and value.strip()):
        raise BadInput(f"A budget's --where names one value, as in tag:customer=acme, not {term!r}.")
    dimension = _dimension(snapshot, name)
    if dimension.startswith(TAG_PREFIX):
        return dimension, masked_name(value)  # as spans have it
    return dimension, budgeted_model(value) if dimension == "model" else value


def _dimension(snapshot: Snapshot | None, name: str) -> str:
    dimension = parse_dimension(snapshot, name.strip(), BUDGET_DIMENSIONS)
    if len(dimension) > MAX_DIMENSION_CHARS:
        raise BadInput(f"A budget's tag can have a name of {MAX_DIMENSION_CHARS - len(TAG_PREFIX)} characters at most.")
    return dimension
