"""Budgets: what a run, a session or a task has spent in this process, and stopping requests at its limits."""

import math
import os
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Mapping
from decimal import Decimal
from numbers import Real
from typing import Any

from msgspec.structs import replace
from opentelemetry import context as otel_context
from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import Span

from spanledger.instrumentation._scopes import pairing
from spanledger.instrumentation._shared.faults import logger, warn_once
from spanledger.instrumentation._shared.runtime import keep_latest, runtime
from spanledger.instrumentation._shared.scope import Budget, BudgetLimits, RunningSpend, current_scope
from spanledger.ledger import attributes as names
from spanledger.ledger.accounting.calls.billing import probable_spend
from spanledger.ledger.accounting.calls.sightings import has_figures, is_other_work
from spanledger.ledger.errors import BadInput
from spanledger.ledger.facts import ModelCallFact
from spanledger.ledger.pricing.book import PriceBook
from spanledger.ledger.pricing.price_file import read_price_file
from spanledger.ledger.store import FilePath, default_prices

_MAX_REMEMBERED_IDS = 10_000
_MAX_CALLS_INSIDE = 64
_NANOS_PER_USD = 10**9

# The innermost open call is kept in OpenTelemetry's context, which follows its span into threads and generators.
_INNERMOST = otel_context.create_key("spanledger-open-call")

_lock = threading.RLock()  # the garbage collector may end a request in the middle of another's charge

_spend_by_id: OrderedDict[tuple[str, str], RunningSpend] = OrderedDict()


class BudgetExceeded(Exception):
    """A model request was not sent, because its run, session or task has reached a limit."""

    diagnostic_code = "budget_exceeded"


class HasSpend:
    """Gives a run, session or task its running figures, which need no database."""

    _spend: RunningSpend

    @property
    def cost_usd(self) -> float:
        """The cost so far in this process. A call that has no price adds nothing."""
        return self._spend.cost_nanos / _NANOS_PER_USD

    @property
    def missing_cost_usd(self) -> float:
        """An estimate of what calls without usage have cost besides. Budgets count it too."""
        return self._spend.missing_nanos / _NANOS_PER_USD

    @property
    def total_tokens(self) -> int:
        """The input and output tokens so far in this process."""
        return self._spend.tokens


def limits_of(kind: str, name: str | None, max_cost: object, max_tokens: object) -> BudgetLimits:
    for argument, unit, value in (("max_cost", "dollars", max_cost), ("max_tokens", "tokens", max_tokens)):
        is_number = isinstance(value, Real | Decimal) and not isinstance(value, bool)
        if value is not None and not (is_number and _as_float(value) >= 0):
            raise BadInput(f"A {kind}'s {argument} must be a number of {unit}, 0 or more, not {value!r}.")
    cost_nanos = round(_as_float(max_cost) * _NANOS_PER_USD, 0)
    return BudgetLimits(f"the {kind} {name!r}" if name else f"the {kind}", cost_nanos, _as_float(max_tokens))


def spend_of(kind: str, id: str) -> RunningSpend:
    """The spend that all blocks with this id share. A session is opened for each turn, and a run perhaps per thread."""
    with _lock:
        spend = _spend_by_id.get((kind, id)) or RunningSpend()
        keep_latest(_spend_by_id, (kind, id), spend, _MAX_REMEMBERED_IDS)
        return spend


def forget_spend() -> None:
    with _lock:
        _spend_by_id.clear()


def price_budgets_by(path: FilePath | None) -> None:
    """Load the budgets' prices where there is no database. A bad file only warns, so that spans are still exported."""
    book = PriceBook()
    try:
        if path := path or default_prices():
            book = PriceBook(read_price_file(path))
            book.check_aliases()
    except BadInput as error:
        logger.warning("Budgets may not use your own prices. %s", error)
    runtime.prices = lambda: book


def has_limits(budgets: tuple[Budget, ...]) -> bool:
    return any(min(limits.cost_nanos, limits.tokens) < math.inf for limits, _ in budgets)


def check_budgets() -> None:
    """Raise BudgetExceeded if an open block has reached a limit. Call it before a request is sent."""
    for limits, spend in reversed(current_scope.get().budgets):
        if (cost_nanos := spend.cost_nanos + spend.missing_nanos) >= limits.cost_nanos:
            used = f"spent {_dollars(cost_nanos)} of its max_cost of {_dollars(limits.cost_nanos)}"
            estimated = spend.missing_nanos and _dollars(spend.missing_nanos)
        elif (tokens := spend.tokens + spend.missing_tokens) >= limits.tokens:
            used = f"used {tokens:,} tokens of its max_tokens of {limits.tokens:,.0f}"
            estimated = spend.missing_tokens and f"{spend.missing_tokens:,}"
        else:
            continue
        spend.stopped_requests += 1
        note = f" That includes an estimate of {estimated} for calls without usage." if estimated else ""
        raise BudgetExceeded(f"The request was not sent, because {limits.owner} has {used}.{note}")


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


class OpenCall:
    """A model call under way, as one layer sees it: `model_call`, LangChain or the meter.

    Several layers may see one call, so only the innermost that has figures charges the budgets.
    """

    def __init__(self, model_name: str | None = None) -> None:
        self._is_closed: bool = False
        outer = otel_context.get_value(_INNERMOST)
        self._around: list[OpenCall] = [outer, *outer._around] if isinstance(outer, OpenCall) else []
        self._around = [call for call in self._around if not call._is_closed]
        self.model_name, self._start_ns = model_name, time.time_ns()
        self._budgets: tuple[Budget, ...] = current_scope.get().budgets
        self._inside: deque[OpenCall] = deque(maxlen=_MAX_CALLS_INSIDE)
        """The calls within this one that have paid."""
        self._paid_for: ModelCallFact | None = None
        self._estimated: tuple[int, int] | None = None
        """The nano-dollars and tokens that were charged by an estimate."""

    @property
    def is_paid(self) -> bool:
        """True if a request within this call has paid by its usage under the same model's name."""
        paid = (inner._paid_for for inner in self._inside if self.model_name)
        return any(one and one.request_model == self.model_name and has_figures(one) for one in paid)

    @property
    def has_limits(self) -> bool:
        return has_limits(self._budgets)

    def advance(self, model_call: ModelCallFact) -> None:
        """Charge an estimate for a call that is still open. Closing the call gives that back."""
        with _lock:
            if not self._is_closed:
                self._charge(model_call)

    def close(self, model_call: ModelCallFact | None, *, answered: bool = False) -> None:
        """End the call, and charge the budgets unless another layer has. With None, there is nothing to pay."""
        with _lock:
            self._is_closed = True
            self.take_back_estimate()
        if model_call is None or model_call.cache_hit:
            return
        own = [inner for inner in self._inside if inner._paid_for and not is_other_work(model_call, inner._paid_for)]
        if own and (not has_figures(model_call) or any(inner._had_figures for inner in own)):
            return
        if not (has_figures(model_call) or model_call.estimate):
            if answered and not self._around:
                _warn_of_missing_usage(self._budgets, model_call)
            return
        if any(call._paid_for and not is_other_work(call._paid_for, model_call) for call in self._around):
            return  # a stream has outlived the call that opened it
        if own and answered:
            own[-1].take_back_estimate()
        self._paid_for = model_call
        for call in self._around:
            call._inside.append(self)
        if self._budgets:
            self._charge(model_call)

    def take_back_estimate(self) -> None:
        """Undo the charge of an estimate, when something better is known."""
        if paid := self._estimated:
            self._estimated = None
            self._add(0, 0, -paid[0], -paid[1])

    @property
    def _had_figures(self) -> bool:
        return self._paid_for is not None and has_figures(self._paid_for)

    def _charge(self, call: ModelCallFact) -> None:
        # An embedding made on the way is not the model that the call around it names.
        other_names = [outer.model_name for outer in self._around if outer.model_name and not call.embedding]
        prices = runtime.prices()
        known = whole = probable_spend(call, prices, self._start_ns, other_names)
        if call.estimate:
            known = probable_spend(replace(call, estimate=None), prices, self._start_ns, other_names)
            self._estimated = whole.cost_nanos - known.cost_nanos, whole.tokens - known.tokens
        self._add(known.cost_nanos, known.tokens, *(self._estimated or (0, 0)))
        if whole.unpriced and any(budget.limits.cost_nanos < math.inf for budget in self._budgets):
            message = (
                "max_cost cannot count calls to %s, which has no price. Add it to a price file, or set max_tokens."
            )
            name = whole.unpriced[0] or "a model with no name"
            warn_once(message, name, topic=message + name)

    def _add(self, cost_nanos: int, tokens: int, missing_nanos: int, missing_tokens: int) -> None:
        with _lock:
            for spend in {budget.spend for budget in self._budgets}:
                spend.cost_nanos += cost_nanos
                spend.tokens += tokens
                spend.missing_nanos += missing_nanos
                spend.missing_tokens += missing_tokens


def close_with_span(call: OpenCall, span: Span, counts: Mapping[str, Any] | None = None) -> None:
    """Close a call just before its span ends. The span gets `counts`, unless the meter's span has them."""
    request = None
    try:
        if call.is_paid or not isinstance(span, ReadableSpan) or names.DEDUPLICATED_FROM in (span.attributes or {}):
            call.close(None)
            return
        report, failed = pairing.report_of(span, counts)
        request = pairing.pair(span, report, failed=failed) if pairing.may_need_pairing(span) else None
        if request and has_figures(report) and not (failed or has_figures(request.model_call)):
            request.take_back_estimate()
        call.close(None if request and has_figures(request.model_call) else report, answered=not failed)
    finally:
        if counts and not (request and has_figures(request.model_call) and not request.expects_report):
            span.set_attributes(counts)


def context_with_call(call: OpenCall | None, context: Context | None = None) -> Context:
    """A context in which `call` is the innermost. A tool passes None, since the calls that it makes are its own."""
    return otel_context.set_value(_INNERMOST, call, context)


def is_innermost(call: OpenCall) -> bool:
    return otel_context.get_value(_INNERMOST) is call


def _warn_of_missing_usage(budgets: tuple[Budget, ...], call: ModelCallFact) -> None:
    if has_limits(budgets):
        message = "Budgets cannot count an answer of %s that has no usage. If it is streamed, ask for usage."
        name = call.response_model or call.request_model or "a model with no name"
        warn_once(message, name, topic=message + name)


def _as_float(limit: object) -> float:
    return float(limit) if isinstance(limit, Real | Decimal) else math.inf


def _dollars(nanos: float) -> str:
    whole, _, fraction = f"{nanos / _NANOS_PER_USD:,.9f}".partition(".")
    return f"${whole}.{fraction.rstrip('0'):0<2}"


def _new_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_lock)
