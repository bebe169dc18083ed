"""Stopping a request whose budget is used up."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime

from spanledger.instrumentation._budgets.balances import AccountSpend, stored_budgets
from spanledger.instrumentation._export.writer import running_writers
from spanledger.instrumentation._shared.faults import contain_faults
from spanledger.instrumentation._shared.runtime import runtime
from spanledger.instrumentation._shared.scope import current_scope
from spanledger.instrumentation._shared.spend import NANOS_PER_USD, Budget, spending
from spanledger.ledger import attributes as names


class BudgetExceeded(Exception):
    """A model request was not sent, because a stored budget or its run, session or task has reached a limit."""

    diagnostic_code = "budget_exceeded"
    budget: str = ""
    """Which it was, as in `tag:customer=acme` or `the run 'nightly'`."""
    resets_at: datetime | None = None
    """When a stored budget begins its next day or month. None for the limit of a block."""


_watchers: ContextVar[tuple[list[BudgetExceeded], ...]] = ContextVar("spanledger_stops", default=())


def may_have_limits() -> bool:
    return stored_budgets.exist or any(budget.limits.are_set for budget in current_scope.get().budgets)


def budgets_here(model: str | None) -> list[Budget]:
    """The budgets that limit a request made here. Call it with `spending.lock`."""
    found = [budget for budget in reversed(current_scope.get().budgets) if budget.limits.are_set]
    if stored_budgets.exist:
        found += stored_budgets.budgets_of(stored_budgets.payer(), stored_budgets.model_for(model), time.time_ns())
    return found


def check_budgets(model: str | None = None) -> None:
    """Raise BudgetExceeded if a budget is used up. Call it before a request is sent."""
    with spending.lock:
        used_up = [budget for budget in budgets_here(model) if budget.is_used_up()]
    if used_up:
        raise stop_for(used_up)


def stop_for(used_up: list[Budget]) -> BudgetExceeded:
    """Names the stored budget that lasts longest, if there is one, and has the ledger count the stop."""
    budget = max(used_up, key=lambda one: one.spend.resets_at.timestamp() if isinstance(one.spend, AccountSpend) else 0)
    limits, spend = budget
    stop = BudgetExceeded(f"The request was not sent, because {limits.owner} has {_what_is_used(budget)}")
    stop.budget = limits.owner
    if isinstance(spend, AccountSpend):
        stop.resets_at = spend.resets_at
        with contain_faults("recording a budget's stop"):
            _record(spend)
    for seen in _watchers.get():
        seen.append(stop)
    return stop


@contextmanager
def watching_stops() -> Iterator[list[BudgetExceeded]]:
    """Gives a list that gets each stop within the block, even if something catches it."""
    outer, seen = _watchers.get(), list[BudgetExceeded]()
    _watchers.set((*outer, seen))
    try:
        yield seen
    finally:
        _watchers.set(outer)


def is_watched(stop: BudgetExceeded) -> bool:
    """True if it happened within the innermost `watching_stops`, and is not one that the caller is handling."""
    return any(stop in seen for seen in _watchers.get()[-1:])


def find_budget_stop(error: BaseException | str | None) -> BudgetExceeded | None:
    """The BudgetExceeded that this error is, or that a library has wrapped in it."""
    pending, seen = [error], set()
    while pending:
        if isinstance(one := pending.pop(), BudgetExceeded):
            return one
        if isinstance(one, BaseException) and id(one) not in seen:
            seen.add(id(one))
            grouped = one.exceptions if isinstance(one, BaseExceptionGroup) else ()
            pending += [one.__cause__ or one.__context__, *grouped]
    return None


def _what_is_used(budget: Budget) -> str:
    limits, spend = budget
    if spend.charged_nanos < limits.cost_nanos:
        used = f"used {spend.charged_tokens:,} tokens of its max_tokens of {limits.tokens:,.0f}."
        return used + _including(spend.missing_tokens and f"{spend.missing_tokens:,}", "usage")
    spent, limit = f"spent {_dollars(spend.charged_nanos)} of its", _dollars(limits.cost_nanos)
    if isinstance(spend, AccountSpend):
        reset = f"{spend.resets_at:%Y-%m-%d %H:%M} UTC"
        return f"{spent} budget of {limit} a {spend.account.period}. That resets at {reset}."
    estimates = ((spend.missing_nanos, "usage"), (spend.stand_in_nanos, "a price"))
    return f"{spent} max_cost of {limit}." + "".join(
        _including(nanos and _dollars(nanos), of) for nanos, of in estimates
    )


def _including(estimate: object, lacking: str) -> str:
    return f" That includes an estimate of {estimate} for calls without {lacking}." if estimate else ""


def _dollars(nanos: float) -> str:
    whole, _, fraction = f"{nanos / NANOS_PER_USD:,.9f}".partition(".")
    return f"${whole}.{fraction.rstrip('0'):0<2}"


def _record(spend: AccountSpend) -> None:
    dimension, value, period = spend.account
    span = runtime.tracer.start_span("spanledger.budget_stop")
    # It becomes a marker only now, so that it has got the labels that the request would have had.
    span.set_attributes({names.MARKER: "budget_stop", names.BUDGET_DIMENSION: dimension, names.BUDGET_PERIOD: period})
    if dimension == "model":
        span.set_attribute(names.BUDGET_MODEL, value)
    span.end()
    if not spend.has_stopped:  # other processes should learn of it soon, and so should this one's successor
        spend.has_stopped = True
        for writer in list(running_writers):
            writer.hurry()
