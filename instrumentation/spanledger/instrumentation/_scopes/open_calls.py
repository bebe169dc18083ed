"""Charging the budgets once for each model call, however many layers see it."""

import math
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace
from opentelemetry import context as otel_context
from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import Span

from spanledger.instrumentation._budgets.balances import stored_budgets
from spanledger.instrumentation._scopes import pairing
from spanledger.instrumentation._shared.faults import warn_once
from spanledger.instrumentation._shared.runtime import runtime
from spanledger.instrumentation._shared.scope import current_scope
from spanledger.instrumentation._shared.spend import Budget, Charge, RunningSpend, spending
from spanledger.ledger import attributes as names
from spanledger.ledger.accounting.calls.billing import probable_spend
from spanledger.ledger.accounting.calls.sightings import has_figures, is_other_work
from spanledger.ledger.facts import ModelCallFact

_MAX_CALLS_INSIDE = 64

_WITHOUT_USAGE = "Budgets cannot count an answer of %s that has no usage. If it is streamed, ask for usage."
_WITHOUT_PRICE = "max_cost cannot count calls to %s, which has no price. Add it to a price file, or set max_tokens."
_AT_STAND_IN = "%s has no price, so budgets charge it the rates of %s. Give it its own with `spanledger prices set`."

# The innermost open call is kept in OpenTelemetry's context, which follows its span into threads and generators.
_INNERMOST = otel_context.create_key("spanledger-open-call")


class OpenCall:
    """A model call under way, as one layer sees it: `model_call`, LangChain or the meter.

    Several layers may see one call, so only the innermost that has figures charges the budgets.
    """

    def __init__(self, model_name: str | None = None, *, is_read_later: bool = False) -> None:
        """Stored budgets learn of a call that `is_read_later` from the ledger, which alone can tell if it is new."""
        self._is_closed: bool = False
        outer = otel_context.get_value(_INNERMOST)
        self._around: list[OpenCall] = [outer, *outer._around] if isinstance(outer, OpenCall) else []
        self._around = [call for call in self._around if not call._is_closed]
        self.model_name, self._start_ns = model_name, time.time_ns()
        self._of_blocks = current_scope.get().budgets
        self._payer = stored_budgets.payer() if stored_budgets.exist and not is_read_later else None
        self._inside: deque[OpenCall] = deque(maxlen=_MAX_CALLS_INSIDE)
        """The calls within this one that have paid."""
        self._paid_for: ModelCallFact | None = None
        self._estimated: tuple[Charge, set[RunningSpend]] | None = None
        """What was charged by an estimate, and to whom."""
        self._warnings: list[tuple[Any, ...]] = []
        """Each is a message, a model's name, and any further values."""

    @property
    def is_paid(self) -> bool:
        """True if a request within this call has paid by its usage under the same model's name."""
        paid = (inner._paid_for for inner in self._inside if self.model_name)
        return any(one and one.request_model == self.model_name and has_figures(one) for one in paid)

    def advance(self, model_call: ModelCallFact) -> None:
        """Charge an estimate for a call that is still open. Closing the call gives that back."""
        with spending.lock:
            if not (self._is_closed or self._estimated):
                self._charge(model_call)

    def close(self, model_call: ModelCallFact | None, *, answered: bool = False) -> None:
        """End the call, and charge the budgets unless another layer has. With None, there is nothing to pay."""
        with spending.lock:  # so that no request finds the estimate gone and the charge still to come
            self._is_closed = True
            self.take_back_estimate()
            self._pay(model_call, answered)
        while self._warnings:  # a log's handler may be slow, so it runs without the lock
            message, model, *more = self._warnings.pop()
            warn_once(message, model or "a model with no name", *more, topic=f"{message}{model}")

    def _pay(self, model_call: ModelCallFact | None, answered: bool) -> None:
        if model_call is None or model_call.cache_hit:
            return
        own = [inner for inner in self._inside if inner._paid_for and not is_other_work(model_call, inner._paid_for)]
        if own and (not has_figures(model_call) or any(inner._had_figures for inner in own)):
            return
        if not (has_figures(model_call) or model_call.estimate):
            if answered and not self._around and any(one.limits.are_set for one in self._budgets_of(model_call)):
                self._warnings.append((_WITHOUT_USAGE, model_call.response_model or model_call.request_model))
            return
        if any(call._paid_for and not is_other_work(call._paid_for, model_call) for call in self._around):
            return  # a stream has outlived the call that opened it
        if own and answered:
            own[-1].take_back_estimate()
        self._paid_for = model_call
        for call in self._around:
            call._inside.append(self)
        if self._of_blocks or self._payer:
            self._charge(model_call)

    def take_back_estimate(self) -> None:
        """Undo the charge of an estimate, when something better is known."""
        with spending.lock:
            if self._estimated:
                (charge, spends), self._estimated = self._estimated, None
                _add_to(spends, charge.undone())

    @property
    def _had_figures(self) -> bool:
        return self._paid_for is not None and has_figures(self._paid_for)

    def _charge(self, call: ModelCallFact) -> None:
        # An embedding made on the way is not the model that the call around it names.
        other_names = [outer.model_name for outer in self._around if outer.model_name and not call.embedding]
        prices = runtime.prices()
        known = whole = probable_spend(call, prices, self._start_ns, other_names)
        budgets = self._budgets_of(call)
        spends = {budget.spend for budget in budgets}
        if call.estimate:
            known = probable_spend(replace(call, estimate=None), prices, self._start_ns, other_names)
            estimated = Charge(
                missing_nanos=whole.cost_nanos - known.cost_nanos,
                missing_tokens=whole.tokens - known.tokens,
                stand_in_nanos=whole.stand_in_nanos - known.stand_in_nanos,
            )
            self._estimated = estimated, spends
            _add_to(spends, estimated)
        _add_to(spends, Charge(known.cost_nanos, known.tokens, stand_in_nanos=known.stand_in_nanos))
        if whole.unpriced and any(budget.limits.cost_nanos < math.inf for budget in budgets):
            for name, stand_in in whole.unpriced.items():
                self._warnings.append((_AT_STAND_IN, name, stand_in) if stand_in else (_WITHOUT_PRICE, name))

    def _budgets_of(self, call: ModelCallFact) -> list[Budget]:
        if self._payer is None:
            return list(self._of_blocks)
        stored_budgets.note_answer(call.request_model, call.response_model)
        model = call.response_model or stored_budgets.model_for(call.request_model)
        return [*self._of_blocks, *stored_budgets.budgets_of(self._payer, model, self._start_ns)]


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


def _add_to(spends: set[RunningSpend], charge: Charge) -> None:
    for spend in spends:
        spend.add(charge)
