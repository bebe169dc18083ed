"""One attempt at a model request, from its sending to the end of its answer, and the span that tells of it.

Nothing here raises into the application, and the span is never made current.
"""

import os
import sys
import time
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from contextvars import copy_context
from dataclasses import replace
from typing import Any

import msgspec
from opentelemetry import trace
from opentelemetry.trace import SpanKind, StatusCode

from spanledger.instrumentation._budgets.holds import Hold
from spanledger.instrumentation._meter.answered_calls import (
    call_from_answer,
    call_from_request,
    is_one_response,
    proves_a_model,
)
from spanledger.instrumentation._meter.answers import AnswerBuilder
from spanledger.instrumentation._meter.batches import BATCH_FORMATS, BatchAnswer
from spanledger.instrumentation._meter.bodies import BodyParser, Sink, decompressing, parser_for
from spanledger.instrumentation._meter.endpoint_table import AWS, GEMINI, VERTEX, AnswerFormat
from spanledger.instrumentation._meter.endpoints import ModelRequest, remember_as_proven
from spanledger.instrumentation._meter.held_sizes import note_answered
from spanledger.instrumentation._meter.hosted_work import HostedWorkAnswer
from spanledger.instrumentation._meter.other_answers import AssistantsRunAnswer, OllamaAnswer, XaiGrpcAnswer
from spanledger.instrumentation._meter.other_producers import spans_around_request
from spanledger.instrumentation._requests.exchange import Exchange
from spanledger.instrumentation._requests.parts import NO_JSON
from spanledger.instrumentation._scopes import pairing
from spanledger.instrumentation._scopes.open_calls import OpenCall
from spanledger.instrumentation._shared.faults import contain_faults
from spanledger.instrumentation._shared.runtime import keep_latest, runtime
from spanledger.instrumentation._shared.span_attributes import response_attributes, usage_attributes, without_none
from spanledger.instrumentation._shared.span_text import passing_content_to_ledger
from spanledger.ledger import attributes as names
from spanledger.ledger.accounting.calls.sightings import has_figures
from spanledger.ledger.dialects.payloads.counts import note_unread
from spanledger.ledger.dialects.producers import meter
from spanledger.ledger.dialects.producers.conventions import FETCH, OPERATION
from spanledger.ledger.dialects.producers.meter import AttemptOutcome
from spanledger.ledger.facts import ModelCallFact

_MAX_BACKGROUND_RESPONSES = 10_000
_ABANDONED, _INCOMPLETE = "AbandonedAnswer", "IncompleteAnswer"

_GATEWAY_TIMEOUTS = (504, 524)  # the provider behind the gateway went on working

_NEVER_SENT = frozenset(
    (
        *("ConnectError", "ConnectTimeout", "PoolTimeout", "ProxyError", "UnsupportedProtocol", "LocalProtocolError"),
        *("ConnectionTimeoutError", "ClientProxyConnectionError", "ClientHttpProxyError", "InvalidURL"),
        *("EndpointConnectionError", "ConnectTimeoutError", "ProxyConnectionError", "NewConnectionError"),
        *("ConnectionRefusedError", "gaierror", "SSLCertVerificationError", "BudgetExceeded"),
    )
)

# These errors come after sending, although LiteLLM's transport reports some of them as a failure to connect.
_SENT = frozenset(("ServerDisconnectedError", "SocketTimeoutError", "ClientPayloadError", "ClientOSError"))

# OpenRouter's guide to streaming says that these go on, and bill the whole answer, while the others stop.
_FINISH_ABANDONED_STREAMS = (GEMINI, VERTEX, AWS)

_BUILDERS = {
    AnswerFormat.OLLAMA: OllamaAnswer,
    AnswerFormat.XAI_GRPC: XaiGrpcAnswer,
    AnswerFormat.ASSISTANTS_RUN: AssistantsRunAnswer,
}

_under_way: dict["Attempt", int] = {}
"""The open attempts, each with the id of the process that sent it. Whoever takes one out of this ends it."""
_in_background: OrderedDict[str, OpenCall] = OrderedDict()
"""The calls that asked for a background response, by its id. Their budgets pay when a fetch brings its usage."""


class Attempt:
    """A client's hook calls `responded` and `feed`, and then `body_ended`, `abandoned` or `failed`."""

    def __init__(self, request: ModelRequest, hold: Hold | None = None, *, is_read_later: bool = False) -> None:
        self._hold = hold
        self.request, self._start_ns, self._steady_start_ns = request, time.time_ns(), time.monotonic_ns()
        self._handled_before = id(sys.exception())
        self._call = OpenCall(is_read_later=is_read_later)
        self._answer: AnswerBuilder = _BUILDERS.get(request.answer, AnswerBuilder)()
        self._status: int | None = None
        self._headers: dict[str, str] = {}
        self._content_type = ""
        self._parser: BodyParser | None = None
        self._sink: Sink | None = None
        self._first_chunk_ns: int | None = None
        self._exchange: Exchange | None = None
        self._has_stopped = False
        if request.is_certain:
            self._open()
        else:  # the request gets no span unless its answer proves that a model gave it
            self._context = copy_context()
        if request.answer is AnswerFormat.HOSTED_WORK:
            self._answer = HostedWorkAnswer(request, _record_hosted_call, is_enclosed=self._around.is_enclosed)
        elif request.answer in BATCH_FORMATS:
            self._answer = BatchAnswer(request, self._around)
        _under_way[self] = os.getpid()

    def _open(self) -> None:
        request, self._around = self.request, spans_around_request()
        # Whether a fetch or a job counts is known only later, and no other backend should take it for a call.
        self._uses_own_names = self._around.may_be_reported or request.operation == FETCH or bool(request.job)
        self._span, self._asked = self._start_span(), call_from_request(request)
        self._unenclosed = self._remember_if_unenclosed()
        if request.fields and request.asks_one_model:
            with contain_faults("reading a request's parts"), suppress(*NO_JSON):
                self._exchange = Exchange(
                    request.fields,
                    self._asked,
                    self._answer.text,
                    self._span,
                    self._start_ns,
                    self._around.model_span,
                    self._unenclosed,
                )

    def _now_ns(self) -> int:
        """The time, counted from the attempt's start, so that a step of the wall clock changes no duration."""
        return self._start_ns + time.monotonic_ns() - self._steady_start_ns

    @property
    def wants_body(self) -> bool:
        return self._sink is not None

    @property
    def has_responded(self) -> bool:
        return self._status is not None

    def responded(
        self, status: int, headers: Mapping[str, str] | None = None, *, is_decompressed: bool = False
    ) -> None:
        with contain_faults("reading a response's headers"):
            self._status = status
            self._headers = {name.lower(): value for name, value in (headers or {}).items()}
            self._content_type = self._headers.get("content-type", "").lower()
            if status >= 400:
                self._end(
                    AttemptOutcome.CUT_OFF if status in _GATEWAY_TIMEOUTS else AttemptOutcome.REFUSED, str(status)
                )
            elif status >= 300 or (self.request.job and self.request.answer is AnswerFormat.MODEL):
                self._end(AttemptOutcome.NO_CALL if status >= 300 else AttemptOutcome.JOB_SUBMITTED)
            elif self.request.operation == "speech" and "event-stream" not in self._content_type:
                self._end(AttemptOutcome.ANSWERED)  # it is billed by the request's text
            else:
                encoding = None if is_decompressed else self._headers.get("content-encoding")
                answer = self._answer
                take = answer.sink_for(status, self._headers) if isinstance(answer, BatchAnswer) else self._take
                self._sink = decompressing(encoding, take) if encoding else take
                if self._exchange and self in _under_way:
                    self._exchange.answer_began()
                if self._hold and self in _under_way:
                    self._hold.pay_so_far = self._pay_so_far if self.request.streamed else None
                    self._hold.awaits_reader()

    def responded_with(
        self, status: int, headers: Mapping[str, str], body: bytes, *, is_decompressed: bool = True
    ) -> None:
        """Take a whole response, whose body has been read already."""
        self.responded(status, headers, is_decompressed=is_decompressed)
        self.feed(body)
        self.body_ended()

    def awaits_data(self) -> None:
        """The caller is reading the body. A hook calls this before each read, so that others know it worth a wait."""
        if self._hold:
            self._hold.awaits_data()

    def feed(self, data: bytes) -> None:
        """Take a copy of the bytes that the caller is about to get."""
        if self._hold:
            self._hold.awaits_reader()
        if data and (sink := self._sink):
            try:
                sink(data)
            except Exception:  # a body that we cannot follow, whose usage will show as missing
                self._answer, self._parser, self._sink = AnswerBuilder(), None, lambda _: None
            if self._answer.is_over:
                self.body_ended()
            elif self._answer.is_finished and not self._has_stopped:
                self._has_stopped = True
                with contain_faults("reading an answer's text"):
                    self._read_text()

    def body_ended(self) -> None:
        self._conclude(None)

    def abandoned(self) -> None:
        """The caller has closed or dropped the body. A forked child drops its parent's, which are none of its own."""
        if self in _under_way and _under_way.get(self) == os.getpid():
            self._conclude(_ABANDONED)

    def failed(self, error: BaseException) -> None:
        if self._status is not None:
            self._conclude(_ABANDONED if isinstance(error, GeneratorExit) else type(error).__name__)
            return
        with contain_faults("recording a request that failed"):
            unsent = _was_never_sent(error, self._handled_before)
            self._end(AttemptOutcome.UNSENT if unsent else AttemptOutcome.CUT_OFF, type(error).__name__)

    def withdraw(self) -> None:
        """End the attempt as no call: it came to nothing, or other requests were made and counted in its place."""
        with contain_faults("recording a request"):
            self._end(AttemptOutcome.NO_CALL)

    def _take(self, data: bytes) -> None:
        if self._parser is None:
            in_lines = self.request.streamed and self.request.answer is AnswerFormat.OLLAMA
            self._parser = parser_for(self._content_type, data, self._answer, in_lines=in_lines)
            self._first_chunk_ns = self._now_ns()
        self._parser.feed(data)

    def _read_text(self) -> None:
        if self._exchange:
            self._exchange.answered(self._answer.body, self._now_ns())

    def _conclude(self, interruption: str | None) -> None:
        if self not in _under_way:
            return
        answer, call = self._answer, None
        if isinstance(answer, BatchAnswer):
            with contain_faults("reading a batch"):
                self._span.set_attributes(answer.finish(is_whole=not interruption))
            with contain_faults("recording a request"):
                self._end(AttemptOutcome.JOB_SUBMITTED if self.request.job else AttemptOutcome.NO_CALL)
            return
        with contain_faults("reading a provider's answer"):
            if self._parser:
                self._parser.finish()
            call = call_from_answer(self.request, answer, self._headers)
        has_usage = call is not None and has_figures(call)
        # Bedrock's headers have the counts even where the body is never read.
        is_whole = answer.is_finished or (not answer.is_stream and (has_usage or not interruption))
        with contain_faults("recording a request"):
            for listed in (one for one in answer.listed if awaits_usage(str(one.get("id")))):
                Attempt(self.request).responded_with(200, {}, msgspec.json.encode(listed))
            if call and has_usage and self.request.answer is AnswerFormat.UNKNOWN and not answer.is_pending:
                self._count_stated_usage(call)
            if answer.is_no_call:
                self._end(AttemptOutcome.NO_CALL)
            elif self.request.job:
                self._end(AttemptOutcome.JOB_SUBMITTED)
            elif answer.error and not (answer.is_finished and has_usage):
                self._end(
                    AttemptOutcome.CUT_OFF if has_usage or answer.has_begun else AttemptOutcome.REFUSED,
                    answer.error,
                    call,
                )
            elif is_whole:
                self._end(AttemptOutcome.ANSWERED, None, call)
            else:
                self._end(AttemptOutcome.CUT_OFF, interruption or _INCOMPLETE, call)

    def _count_stated_usage(self, call: ModelCallFact) -> None:
        """Turn a job into a call. Unless it is plainly one, it keeps its gap, or is left to the span around it."""
        if not is_one_response(self.request, call, self._answer):
            if self._around.is_enclosed:
                return
            call.adds_up_requests = True
            note_unread(call, f"{self.request.job}, which may bill for more")
        self.request = replace(self.request, job=None)
        self._unenclosed = self._remember_if_unenclosed()

    def _end(self, outcome: AttemptOutcome, error: str | None = None, call: ModelCallFact | None = None) -> None:
        if _under_way.pop(self, None) is None:
            return
        try:
            self._record(outcome, error, call)
        finally:
            if self._hold:
                self._hold.release()

    def _record(self, outcome: AttemptOutcome, error: str | None, call: ModelCallFact | None) -> None:
        if route := self.request.unproven_route:
            if not (call and proves_a_model(call, self._headers)):
                self._sink = self._parser = None
                return
            remember_as_proven(route)
            self._context.run(self._open)
        if call is None and outcome is AttemptOutcome.ANSWERED:
            call = call_from_answer(self.request, AnswerBuilder(), {})
        if self.request.operation == FETCH and not self._brings_usage(call):
            outcome, error, call = AttemptOutcome.NO_CALL, None, None
        if self.request.job and outcome is not AttemptOutcome.JOB_SUBMITTED:
            outcome = AttemptOutcome.JOB_SUBMITTED if outcome is AttemptOutcome.CUT_OFF else AttemptOutcome.NO_CALL
        exchange, is_billed = self._exchange, outcome in (AttemptOutcome.ANSWERED, AttemptOutcome.CUT_OFF)
        paid_for, steps, content = call, {}, None
        if exchange:
            with contain_faults("reading a request's parts"), suppress(*NO_JSON):
                if outcome is AttemptOutcome.NO_CALL or (error and self._around.may_be_reported):
                    exchange.take_back_steps()  # the next try, or another producer's span, tells of them
                if is_billed:
                    self._read_text()
                    call, paid_for = exchange.ended(
                        call or call_from_request(self.request),
                        self._answer.body,
                        is_cut_off=bool(error),
                        goes_on=self._goes_on_unseen(),
                    )
                steps, content = exchange.attributes(), exchange.content() if runtime.keeps_content else None
            exchange.close()
        end_ns = self._now_ns()
        with contain_faults("charging a request"):  # before the ledger can have it, or a balance would count it twice
            self._pay(paid_for, answered=outcome is AttemptOutcome.ANSWERED)
        try:
            self._span.set_attributes(self._named(self._final_attributes(outcome, error, call)) | without_none(steps))
            if error:
                self._span.set_status(StatusCode.ERROR)
            if self._unenclosed:
                self._unenclosed.model_call, self._unenclosed.end_ns = call or self._unenclosed.model_call, end_ns
                self._unenclosed.was_refused = outcome is not AttemptOutcome.ANSWERED and not (
                    call and call.response_id
                )
        finally:
            with passing_content_to_ledger(self._span, content):
                self._span.end(end_ns)
        self._sink = self._parser = self._exchange = None

    def _pay_so_far(self, is_unread: bool) -> None:
        """A model writes to the end of its answer while the connection is open, even if nobody reads."""
        with contain_faults("reading a request's parts"), suppress(*NO_JSON):
            if exchange := self._exchange:
                goes_on = is_unread or self._goes_on_unseen()
                self._call.advance(exchange.so_far(call_from_request(self.request), goes_on=goes_on))

    def _goes_on_unseen(self) -> bool:
        """True if the model writes a whole answer, of which we have not seen all."""
        request, answer = self.request, self._answer
        stops = request.streamed and request.provider not in _FINISH_ABANDONED_STREAMS
        has_stopped = answer.is_finished or (stops and self._status not in _GATEWAY_TIMEOUTS)
        runs_on = answer.is_pending and (answer.body.get("background") or not answer.is_stream)
        return runs_on or not (has_stopped and answer.is_intact)

    def _brings_usage(self, call: ModelCallFact | None) -> bool:
        """True if this fetch brings the usage of a background response. Any other fetch is free, and no call."""
        if call is None or not self._answer.body.get("usage") or self._answer.is_pending:
            return False
        is_in_background = self._answer.body.get("background") is True and has_figures(call)
        return is_in_background or call.response_id in _in_background

    def _pay(self, call: ModelCallFact | None, *, answered: bool) -> None:
        response_id = call and call.response_id
        if self.request.operation == FETCH:
            if asking := _in_background.pop(response_id or "", None):
                asking.close(call)
        elif call and response_id and self._answer.is_pending and not has_figures(call):
            keep_latest(_in_background, response_id, self._call, _MAX_BACKGROUND_RESPONSES)
            if call.estimate:  # a stream that was left early is pending too, and is seldom fetched
                self._call.close(call)
        else:
            self._call.close(call, answered=answered)
            if call and answered and not call.cache_hit:
                note_answered(self.request, call)

    def _start_span(self) -> trace.Span:
        request, around = self.request, self._around
        attributes = {
            OPERATION: request.operation,
            "gen_ai.provider.name": request.provider,
            "gen_ai.request.model": request.model,
            "gen_ai.request.stream": request.streamed or None,
            "server.address": request.host,
            "server.port": request.port,
            meter.ENCLOSED: around.is_enclosed or None,
            meter.JOB: request.job,
            names.PARENT_UNRECORDED: around.parent_is_elsewhere or None,
        }
        name = "spanledger.request" if self._uses_own_names else f"{request.operation} {request.model or ''}".strip()
        return runtime.tracer_for(meter.SCOPE).start_span(
            name, kind=SpanKind.CLIENT, attributes=self._named(attributes), start_time=self._start_ns
        )

    def _remember_if_unenclosed(self) -> pairing.UnenclosedRequest | None:
        if self._around.is_enclosed or self.request.operation == FETCH or self.request.job:
            return None
        unenclosed = pairing.UnenclosedRequest(
            self._span.get_span_context().span_id,
            self._start_ns,
            pairing.scope_ids_of(getattr(self._span, "attributes", {})),
            self._asked,
            expects_report=self._around.may_be_reported,
            open_spans=self._around.open_spans,
            take_back_estimate=self._call.take_back_estimate,
        )
        pairing.remember(unenclosed)
        return unenclosed

    def _final_attributes(
        self, outcome: AttemptOutcome, error: str | None, call: ModelCallFact | None
    ) -> dict[str, Any]:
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


def awaits_usage(response_id: str) -> bool:
    return response_id in _in_background


def _record_hosted_call(call: ModelCallFact) -> None:
    """Record a call that a seller has made for hosted work. It has been made already, so no budget can stop it."""
    with contain_faults("recording a request"):
        request = ModelRequest("chat", call.host, call.provider or "", None, call.request_model)
        Attempt(request, is_read_later=True)._end(AttemptOutcome.ANSWERED, None, call)


def abandon_all() -> None:
    """End every open attempt at shutdown, so that an answer that is still being read leaves its gap."""
    for attempt in list(_under_way):
        attempt.abandoned()


def _was_never_sent(error: BaseException, handled_before: int) -> bool:
    """True if the client gave up before the request left. A request that had left may be billed.

    `handled_before` is the id of the error that the caller was already handling, where the search of the chain stops.
    """
    kinds: set[str] = set()
    seen, cause = {handled_before, id(None)}, error
    while id(cause) not in seen:
        seen.add(id(cause))
        kinds.add(type(cause).__name__)
        cause = cause.__cause__ or cause.__context__  # type: ignore[assignment]
    failed_to_connect = any(kind in _NEVER_SENT or kind.startswith("ClientConnector") for kind in kinds)
    return failed_to_connect and kinds.isdisjoint(_SENT)
