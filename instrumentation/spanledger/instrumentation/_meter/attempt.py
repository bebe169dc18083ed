"""One attempt at a model request, from its sending to the end of its answer, and the span that tells of it.

Nothing here raises into the application, and the span is never made current.
"""

import os
import sys
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextvars import copy_context
from typing import Any

from opentelemetry import trace
from opentelemetry.trace import SpanKind, StatusCode

from spanledger.instrumentation._meter.bodies import Framing, Sink, decompressing, framing_for
from spanledger.instrumentation._meter.endpoints import ModelRequest, remember_as_proven
from spanledger.instrumentation._meter.events import BEDROCK_METRICS, Answer
from spanledger.instrumentation._meter.other_producers import company_of_request
from spanledger.instrumentation._scopes import pairing
from spanledger.instrumentation._scopes.budgets import OpenCall
from spanledger.instrumentation._shared.faults import contain_faults
from spanledger.instrumentation._shared.runtime import keep_latest, runtime
from spanledger.instrumentation._shared.span_attributes import response_attributes, usage_attributes, without_none
from spanledger.ledger import attributes as names
from spanledger.ledger.accounting.calls.sightings import has_figures
from spanledger.ledger.dialects.payloads.responses import read_response
from spanledger.ledger.dialects.producers import meter
from spanledger.ledger.dialects.producers.conventions import FETCH, OPERATION
from spanledger.ledger.dialects.producers.meter import AttemptOutcome
from spanledger.ledger.dialects.values import NumberReader, dig, mapping, mappings, positive
from spanledger.ledger.facts import RANK_METER, ModelCallFact, Usage
from spanledger.ledger.figures import total
from spanledger.ledger.text import label
from spanledger.ledger.usage_arithmetic import add_unit

# JOINED One attempt at a model request, from its sending to the end of its answer, and the span that tells of it.
# JOINED
# JOINED Nothing here raises into the application, and the span is never made current.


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
                    self._headers = {name: value for name in BILLING_HEADERS if (value := header(name))}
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
            call = answered(self.request, answer, self._headers)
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
            if not (call and is_a_models(call, self._headers)):
                self._sink = self._framing = None
                return
            remember_as_proven(route)
            self._context.run(self._open)
        if call is None and outcome is AttemptOutcome.ANSWERED:
            call = answered(self.request, Answer(), {})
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
            asked_for(self.request),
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


# JOINED Whether a request had left when its client gave up. One that had may be billed.


_NEVER_SENT = frozenset(
    (
        *("ConnectError", "ConnectTimeout", "PoolTimeout", "ProxyError", "UnsupportedProtocol", "LocalProtocolError"),
        *("ConnectionTimeoutError", "ClientProxyConnectionError", "ClientHttpProxyError", "InvalidURL"),
        *("EndpointConnectionError", "ConnectTimeoutError", "ProxyConnectionError", "NewConnectionError"),
        *("ConnectionRefusedError", "gaierror", "SSLCertVerificationError", "BudgetExceeded"),
    )
)
# LiteLLM's transport calls some of these a failure to connect.
_SENT = frozenset(("ServerDisconnectedError", "SocketTimeoutError", "ClientPayloadError", "ClientOSError"))


def was_never_sent(error: BaseException, handled_before: int) -> bool:
    """`handled_before` is the id of the error that the caller was handling, with which the chain goes on."""
    kinds: set[str] = set()
    seen, cause = {handled_before, id(None)}, error
    while id(cause) not in seen:
        seen.add(id(cause))
        kinds.add(type(cause).__name__)
        cause = cause.__cause__ or cause.__context__  # type: ignore[assignment]
    failed_to_connect = any(kind in _NEVER_SENT or kind.startswith("ClientConnector") for kind in kinds)
    return failed_to_connect and kinds.isdisjoint(_SENT)


# JOINED From a request and its answer to the call that the ledger and the budgets count.


_BEDROCK_COUNTS = {
    "inputTokens": ("inputTokenCount", "x-amzn-bedrock-input-token-count"),
    "outputTokens": ("outputTokenCount", "x-amzn-bedrock-output-token-count"),
    "cacheReadInputTokens": ("cacheReadInputTokenCount", "x-amzn-bedrock-cache-read-input-token-count"),
    "cacheWriteInputTokens": ("cacheWriteInputTokenCount", "x-amzn-bedrock-cache-write-input-token-count"),
}
_LATENCY, _BEDROCK_TIER = "x-amzn-bedrock-performanceconfig-latency", "x-amzn-bedrock-service-tier"
_GEMINI_TIER = "x-gemini-service-tier"
_TIERS_THAT_ARE_GRANTED = ("flex", "priority", "fast")

BILLING_HEADERS = (_LATENCY, _BEDROCK_TIER, _GEMINI_TIER, *(header for _, header in _BEDROCK_COUNTS.values()))


def asked_for(request: ModelRequest) -> ModelCallFact:
    """All that is known before the answer."""
    return ModelCallFact(
        Usage(),
        request.provider,
        request.model,
        rank=RANK_METER,
        embedding=request.operation == "embeddings",
        host=request.host,
        fetched=request.operation == FETCH,
    )


def answered(request: ModelRequest, answer: Answer, headers: Mapping[str, str]) -> ModelCallFact:
    body, numbers, call = answer.body, NumberReader(), asked_for(request)
    if not (body.get("usage") or body.get("usageMetadata")) and (counts := _usage_elsewhere(body, headers, numbers)):
        body = {**body, "usage": counts}
    reply = read_response(body, numbers)
    call.usage, call.passes, call.unread = reply.usage, reply.passes, reply.unread
    call.response_id, call.response_model = reply.response_id, reply.model
    call.region, call.charge_nanos = reply.region, reply.charge_nanos
    call.finish_reason = reply.finish_reason or label(body.get("finish_reason"))
    call.service_tier = _tier(request, reply.service_tier, headers)
    _complete_for_its_kind(call, request, body, numbers)
    if numbers.anomalies:
        call.unread = {**(call.unread or {}), "counts that are no whole numbers": 0.5}
    if not answer.is_intact and request.operation == "chat" and body.get("tools") and "tool_usage" not in body:
        call.unread = {**(call.unread or {}), "the tool calls of an answer that was too large to read": 0.5}
    return call


def is_a_models(call: ModelCallFact, headers: Mapping[str, str]) -> bool:
    """Whether an answer proves that a model gave it. Other services may name a `model`, or count a `usage`, too."""
    if call.usage.input is not None and call.usage.output:
        return True
    is_counted_by_bedrock = any(header in headers for _, header in _BEDROCK_COUNTS.values())
    return is_counted_by_bedrock or bool(call.response_model and (call.usage.input or call.finish_reason))


def _usage_elsewhere(body: Mapping[str, Any], headers: Mapping[str, str], numbers: NumberReader) -> dict[str, Any]:
    """Bedrock counts for the models whose own answer does not, and Vertex counts each text that it embeds."""
    statistics = [mapping(dig(one, "embeddings", "statistics")) for one in mappings(body.get("predictions"))]
    if tokens := total(*(numbers.count(one.get("token_count")) for one in statistics)):
        return {"prompt_tokens": tokens}
    metrics = mapping(body.get(BEDROCK_METRICS))
    counts = {name: metrics.get(metric, headers.get(header)) for name, (metric, header) in _BEDROCK_COUNTS.items()}
    counts["inputTokens"] = counts["inputTokens"] or body.get("inputTextTokenCount")
    return counts if counts["inputTokens"] else {}


def _tier(request: ModelRequest, stated: str | None, headers: Mapping[str, str]) -> str | None:
    if request.tier and request.tier.startswith("completion_window"):  # the answer does not repeat it
        return request.tier
    if headers.get(_LATENCY) == "optimized":
        return "latency_optimized"
    asked = request.tier if request.tier in _TIERS_THAT_ARE_GRANTED else None
    return label(headers.get(_BEDROCK_TIER)) or stated or label(headers.get(_GEMINI_TIER)) or asked


def _complete_for_its_kind(
    call: ModelCallFact, request: ModelRequest, body: Mapping[str, Any], numbers: NumberReader
) -> None:
    usage = call.usage
    has_figures = usage.input is not None or usage.units
    if request.operation in ("embeddings", "rerank"):
        if not has_figures and (tokens := numbers.count(dig(body, "usage", "total_tokens"))):
            usage.input, call.unread = tokens, None
        if request.operation == "rerank" and usage.input:
            usage.output = usage.output or 0
    elif request.operation == "speech" and not has_figures:
        add_unit(usage, "input_characters", request.characters)
    elif request.operation == "transcription" and not has_figures:
        add_unit(usage, "audio_seconds", positive(body.get("duration")))
    elif request.operation == "image_generation":
        if not has_figures and isinstance(pictures := body.get("data") or body.get("predictions"), list):
            add_unit(usage, "images", len(pictures))
        elif not dig(body, "usage", "output_tokens_details"):
            add_unit(usage, "output_image_tokens", usage.output)
