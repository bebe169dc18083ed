"""One attempt at a model request, from its sending to the end of its answer, and the span that tells of it.

Nothing here raises into the application, and the span is never made current.
"""

import os
import sys
import time
from collections import OrderedDict
from collections.abc import Callable
from contextvars import copy_context
from typing import Any

from opentelemetry import trace
from opentelemetry.trace import SpanKind, StatusCode

from spanledger.instrumentation._meter import figures
from spanledger.instrumentation._meter.compression import Sink, decompressing
from spanledger.instrumentation._meter.endpoints import ModelRequest, remember_as_proven
from spanledger.instrumentation._meter.events import Answer
from spanledger.instrumentation._meter.framing import Framing, framing_for
from spanledger.instrumentation._meter.other_producers import company_of_request
from spanledger.instrumentation._meter.transport_errors import was_never_sent
from spanledger.instrumentation._scopes import pairing
from spanledger.instrumentation._scopes.open_calls import OpenCall
from spanledger.instrumentation._shared.call_figures import response_attributes, usage_attributes
from spanledger.instrumentation._shared.faults import contain_faults
from spanledger.instrumentation._shared.latest import keep_latest
from spanledger.instrumentation._shared.runtime import runtime
from spanledger.instrumentation._shared.span_attributes import without_none
from spanledger.ledger import attributes as names
from spanledger.ledger.accounting.calls.metered import has_figures
from spanledger.ledger.dialects import meter
from spanledger.ledger.dialects.convention import FETCH, OPERATION
from spanledger.ledger.dialects.meter import AttemptOutcome
from spanledger.ledger.facts import ModelCallFact

MAX_BACKGROUND_RESPONSES = 10_000
ABANDONED, INCOMPLETE = "AbandonedAnswer", "IncompleteAnswer"

Header = Callable[[str], str | None]

_GATEWAY_TIMEOUTS = (504, 524)  # the provider behind the gateway went on working

_under_way: dict["Attempt", int] = {}
"""With the id of the process that sent each. Whoever takes an attempt out of this ends it."""
_in_background: OrderedDict[str, OpenCall] = OrderedDict()
"""By response id. The budgets that asked for a response pay when a fetch brings its usage."""


class Attempt:
    def __init__(self, request: ModelRequest) -> None:
        self.request, self._start_ns, self._steady_start_ns = request, time.time_ns(), time.monotonic_ns()
        self._handled_before = id(sys.exception())
        self._call = OpenCall()
        self._answer = Answer()
        self._status: int | None = None
        self._headers: dict[str, str] = {}
        self._content_type = ""
        self._framing: Framing | None = None
        self._sink: Sink | None = None
        self._first_chunk_ns: int | None = None
        if request.is_certain:
            self._open()
        else:  # it leaves no trace, unless its answer is a model's
            self._context = copy_context()
        _under_way[self] = os.getpid()

    def _open(self) -> None:
        request, self._company = self.request, company_of_request()
        # Whether a fetch or a job counts is known only later, and no other backend should take it for a call.
        self._uses_own_names = self._company.may_be_reported or request.operation == FETCH or bool(request.job)
        self._span = self._start_span()
        self._loose = self._remember_if_loose()

    def _now_ns(self) -> int:
        """Counted from the start, so that a step of the wall clock changes no duration."""
        return self._start_ns + time.monotonic_ns() - self._steady_start_ns

    @property
    def wants_body(self) -> bool:
        return self._sink is not None

    def responded(self, status: int, header: Header = lambda _: None, *, is_decompressed: bool = False) -> None:
        with contain_faults("reading a response's headers"):
            self._status, self._content_type = status, (header("content-type") or "").lower()
            if status >= 400:
                self._end(
                    AttemptOutcome.CUT_OFF if status in _GATEWAY_TIMEOUTS else AttemptOutcome.REFUSED, str(status)
                )
            elif status >= 300 or self.request.job:
                self._end(AttemptOutcome.NO_CALL if status >= 300 else AttemptOutcome.JOB_SUBMITTED)
            elif self.request.operation == "speech" and "event-stream" not in self._content_type:
                self._end(AttemptOutcome.ANSWERED)  # it is billed by the request's text
            else:
                if self.request.provider.startswith(("aws", "gcp")):
                    self._headers = {name: value for name in figures.BILLING_HEADERS if (value := header(name))}
                encoding = None if is_decompressed else header("content-encoding")
                self._sink = decompressing(encoding, self._take) if encoding else self._take

    def responded_with(self, status: int, header: Header, body: bytes, *, is_decompressed: bool = True) -> None:
        """For a response whose body has been read already."""
        self.responded(status, header, is_decompressed=is_decompressed)
        self.feed(body)
        self.body_ended()

    def feed(self, data: bytes) -> None:
        """The bytes that the caller is about to get."""
        if data and (sink := self._sink):
            try:
                sink(data)
            except Exception:  # a body that we cannot follow, whose usage will show as missing
                self._answer, self._framing, self._sink = Answer(), None, lambda _: None
            if self._answer.is_over:
                self.body_ended()

    def body_ended(self) -> None:
        self._conclude(None)

    def abandoned(self) -> None:
        """The caller has closed or dropped the body. A forked child drops its parent's, which are none of its own."""
        if self in _under_way and _under_way.get(self) == os.getpid():
            self._conclude(ABANDONED)

    def failed(self, error: BaseException) -> None:
        if self._status is not None:
            self._conclude(ABANDONED if isinstance(error, GeneratorExit) else type(error).__name__)
            return
        with contain_faults("recording a request that failed"):
            unsent = was_never_sent(error, self._handled_before)
            self._end(AttemptOutcome.UNSENT if unsent else AttemptOutcome.CUT_OFF, type(error).__name__)

    def withdraw(self) -> None:
        """It came to nothing, or other requests were made in its place, which are counted."""
        with contain_faults("recording a request"):
            self._end(AttemptOutcome.NO_CALL)

    def _take(self, data: bytes) -> None:
        if self._framing is None:
            self._framing = framing_for(self._content_type, data, self._answer)
            self._first_chunk_ns = self._now_ns()
        self._framing.feed(data)

    def _conclude(self, interruption: str | None) -> None:
        if self not in _under_way:
            return
        answer, call = self._answer, None
        with contain_faults("reading a provider's answer"):
            if self._framing:
                self._framing.finish()
            call = figures.answered(self.request, answer, self._headers)
        has_usage = call is not None and has_figures(call)
        # Bedrock's headers have the counts even where the body is never read.
        is_whole = answer.is_finished or (not answer.is_stream and (has_usage or not interruption))
        with contain_faults("recording a request"):
            if answer.error and not (answer.is_finished and has_usage):
                self._end(
                    AttemptOutcome.CUT_OFF if has_usage or answer.has_begun else AttemptOutcome.REFUSED,
                    answer.error,
                    call,
                )
            elif is_whole:
                self._end(AttemptOutcome.ANSWERED, None, call)
            else:
                self._end(AttemptOutcome.CUT_OFF, interruption or INCOMPLETE, call)

    def _end(self, outcome: AttemptOutcome, error: str | None = None, call: ModelCallFact | None = None) -> None:
        if _under_way.pop(self, None) is None:
            return
        if route := self.request.unproven_route:
            if not (call and figures.is_a_models(call, self._headers)):
                self._sink = self._framing = None
                return
            remember_as_proven(route)
            self._context.run(self._open)
        if call is None and outcome is AttemptOutcome.ANSWERED:
            call = figures.answered(self.request, Answer(), {})
        if self.request.operation == FETCH and not self._brings_usage(call):
            outcome, error, call = AttemptOutcome.NO_CALL, None, None
        if self.request.job and outcome is not AttemptOutcome.JOB_SUBMITTED:
            outcome = AttemptOutcome.JOB_SUBMITTED if outcome is AttemptOutcome.CUT_OFF else AttemptOutcome.NO_CALL
        end_ns = self._now_ns()
        try:
            self._span.set_attributes(self._named(self._ending(outcome, error, call)))
            if error:
                self._span.set_status(StatusCode.ERROR)
            if self._loose:
                self._loose.model_call, self._loose.end_ns = call or self._loose.model_call, end_ns
                self._loose.was_refused = outcome is not AttemptOutcome.ANSWERED and not (call and call.response_id)
        finally:
            self._span.end(end_ns)
        self._pay(call, answered=outcome is AttemptOutcome.ANSWERED)
        self._sink = self._framing = None

    def _brings_usage(self, call: ModelCallFact | None) -> bool:
        """Fetching a response is free. Only that of a background response tells what its request could not."""
        if call is None or not has_figures(call) or self._answer.is_pending:
            return False
        return self._answer.body.get("background") is True or call.response_id in _in_background

    def _pay(self, call: ModelCallFact | None, *, answered: bool) -> None:
        response_id = call and call.response_id
        if self.request.operation == FETCH:
            if asking := _in_background.pop(response_id or "", None):
                asking.close(call)
        elif call and response_id and self._answer.is_pending and not has_figures(call):
            keep_latest(_in_background, response_id, self._call, MAX_BACKGROUND_RESPONSES)
        else:
            self._call.close(call, answered=answered)

    def _start_span(self) -> trace.Span:
        request, company = self.request, self._company
        attributes = {
            OPERATION: request.operation,
            "gen_ai.provider.name": request.provider,
            "gen_ai.request.model": request.model,
            "gen_ai.request.stream": request.streamed or None,
            "server.address": request.host,
            meter.ENCLOSED: company.is_enclosed or None,
            meter.JOB: request.job,
            names.PARENT_UNRECORDED: company.parent_is_elsewhere or None,
        }
        name = "spanledger.request" if self._uses_own_names else f"{request.operation} {request.model or ''}".strip()
        return runtime.tracer_for(meter.SCOPE).start_span(
            name, kind=SpanKind.CLIENT, attributes=self._named(attributes), start_time=self._start_ns
        )

    def _remember_if_loose(self) -> pairing.LooseRequest | None:
        if self._company.is_enclosed or self.request.operation == FETCH or self.request.job:
            return None
        loose = pairing.LooseRequest(
            self._span.get_span_context().span_id,
            self._start_ns,
            pairing.filing_of(getattr(self._span, "attributes", {})),
            figures.asked_for(self.request),
            expects_report=self._company.may_be_reported,
            open_spans=self._company.open_spans,
        )
        pairing.remember(loose)
        return loose

    def _ending(self, outcome: AttemptOutcome, error: str | None, call: ModelCallFact | None) -> dict[str, Any]:
        attributes = {meter.OUTCOME: outcome.value, "error.type": error, "http.response.status_code": self._status}
        if call is None:
            return attributes
        first_ns = self._first_chunk_ns if self._answer.is_stream else None
        return {
            **attributes,
            **usage_attributes(call.usage),
            **meter.billing_attributes(call),
            **response_attributes(call.response_id, call.response_model, call.finish_reason),
            "gen_ai.response.time_to_first_chunk": first_ns and (first_ns - self._start_ns) / 1e9,
        }

    def _named(self, attributes: dict[str, Any]) -> dict[str, Any]:
        known = without_none(attributes)
        return meter.under_own_names(known) if self._uses_own_names else known


def abandon_all() -> None:
    """At shutdown, so that an answer that is still open leaves its gap."""
    for attempt in list(_under_way):
        attempt.abandoned()
