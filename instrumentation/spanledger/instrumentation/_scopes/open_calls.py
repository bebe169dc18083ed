"""Model calls that are under way, so that budgets count one that several layers see only once."""

import time
from collections import deque
from collections.abc import Mapping
from typing import Any

from opentelemetry import context as otel_context
from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import Span

from spanledger.instrumentation._scopes import pairing
from spanledger.instrumentation._scopes.budgets import charge, warn_of_missing_usage
from spanledger.instrumentation._shared.scope import current_scope
from spanledger.instrumentation._shared.spend import Budget
from spanledger.ledger import attributes as names
from spanledger.ledger.accounting.calls.metered import has_figures, is_other_work
from spanledger.ledger.facts import ModelCallFact

MAX_CALLS_INSIDE = 64

# In OpenTelemetry's context, which follows the call's span into threads and generators.
_INNERMOST = otel_context.create_key("spanledger-open-call")


class OpenCall:
    """One layer's view: a hand-written call, LangChain's, or a request on the wire. The innermost with figures pays."""

    def __init__(self, model_name: str | None = None) -> None:
        self._is_closed: bool = False
        outer = otel_context.get_value(_INNERMOST)
        self._around: list[OpenCall] = [outer, *outer._around] if isinstance(outer, OpenCall) else []
        self._around = [call for call in self._around if not call._is_closed]
        self.model_name, self._start_ns = model_name, time.time_ns()
        self._budgets: tuple[Budget, ...] = current_scope.get().budgets
        self._inside: deque[ModelCallFact] = deque(maxlen=MAX_CALLS_INSIDE)
        self._paid_for: ModelCallFact | None = None

    @property
    def is_paid(self) -> bool:
        """A request within it has paid under the same model's name, so its own figures are not needed."""
        return any(inner.request_model == self.model_name for inner in self._inside if self.model_name)

    def close(self, model_call: ModelCallFact | None, *, answered: bool = False) -> None:
        """With None, there is nothing to pay."""
        self._is_closed = True
        if (
            model_call is None
            or model_call.cache_hit
            or any(not is_other_work(model_call, inner) for inner in self._inside)
        ):
            return
        if not has_figures(model_call):
            if answered and not self._around:
                warn_of_missing_usage(self._budgets, model_call)
            return
        if any(call._paid_for and not is_other_work(call._paid_for, model_call) for call in self._around):
            return  # a stream has outlived the call that opened it
        self._paid_for = model_call
        for call in self._around:
            call._inside.append(model_call)
        if self._budgets:
            # An embedding made on the way is not the model that the call around it names.
            known_as = [call.model_name for call in self._around if call.model_name and not model_call.embedding]
            charge(self._budgets, model_call, self._start_ns, known_as)


def close_with_span(call: OpenCall, span: Span, counts: Mapping[str, Any] | None = None) -> None:
    """For a call that has a span, just before that ends. The span gets `counts`, unless the meter's has them."""
    request = None
    try:
        if call.is_paid or not isinstance(span, ReadableSpan) or names.DEDUPLICATED_FROM in (span.attributes or {}):
            call.close(None)
            return
        report, failed = pairing.report_of(span, counts)
        request = pairing.pair(span, report, failed=failed) if pairing.may_need_pairing(span) else None
        call.close(None if request and has_figures(request.model_call) else report, answered=not failed)
    finally:
        if counts and not (request and has_figures(request.model_call) and not request.expects_report):
            span.set_attributes(counts)


def within(call: OpenCall | None, context: Context | None = None) -> Context:
    """A tool passes None, since the calls that it makes are its own."""
    return otel_context.set_value(_INNERMOST, call, context)


def is_innermost(call: OpenCall) -> bool:
    return otel_context.get_value(_INNERMOST) is call
