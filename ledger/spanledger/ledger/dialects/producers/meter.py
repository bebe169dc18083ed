"""The spans of spanledger's own meter: the attributes that it writes, and the reader that reads them back."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from enum import StrEnum
from typing import Any, cast
from urllib.parse import quote, unquote

import msgspec
from msgspec.structs import asdict, replace

from spanledger.ledger import attributes as names
from spanledger.ledger.dialects.payloads.counts import bounded
from spanledger.ledger.dialects.payloads.messages import read_message
from spanledger.ledger.dialects.payloads.responses import listed_passes, nanos_of
from spanledger.ledger.dialects.producers.conventions import Reader
from spanledger.ledger.dialects.values import (
    MAX_COUNT,
    NumberReader,
    boolean,
    in_pieces,
    mapping,
    mappings,
    parsed,
    positive,
)
from spanledger.ledger.facts import RANK_METER, UNREAD_RESULTS, ModelCallFact, Role, ToolCallFact, Usage, UsageSign
from spanledger.ledger.reviews import Review
from spanledger.ledger.spans import NOT_SENT_BEFORE, Content, Message, SpanData, StepRole, ToolRequest
from spanledger.ledger.text import label
from spanledger.ledger.usage_arithmetic import usage_by_field

SCOPE = "spanledger.meter"
PAIRING_SCOPE = "spanledger.meter.pairing"

PREFIX = "spanledger.meter."
"""The prefix replaces `gen_ai.` where another span may report the same call, since other backends add those up."""
OUTCOME = f"{PREFIX}outcome"
ENCLOSED = f"{PREFIX}enclosed"
BY_MODALITY = f"{PREFIX}by_modality"
PASSES = f"{PREFIX}passes"
UNREAD = f"{PREFIX}unread"
QUOTED_USD = f"{PREFIX}quoted_usd"
REFUSAL = f"{PREFIX}refusal"
MAY_BE_REPLAYED = f"{PREFIX}may_be_replayed"
ADDS_UP_REQUESTS = f"{PREFIX}adds_up_requests"
ESTIMATE = f"{PREFIX}estimate"
REVIEW = f"{PREFIX}review"
STEPS = f"{PREFIX}steps"
THREAD = f"{PREFIX}thread"
INFERRED = "spanledger.tool.inferred"
RESULT_CHARS = "spanledger.tool.result_chars"
JOB = f"{PREFIX}job"
BATCH_NEWS = f"{PREFIX}batch_news"
SAME_AS = f"{PREFIX}same_as"

WEBSOCKET = "a WebSocket to a model"
"""The value of `JOB` for a WebSocket. As with a batch, the meter sees it begin and never sees its usage."""

_CONVENTIONS = "gen_ai."
_ASKS = "asks"
_STEP = re.compile(rf"(system|human|ai|tool|{_ASKS}) (\d{{1,12}}) ?(\S*) ?(.*)", re.DOTALL)
_decode_review = msgspec.json.Decoder(Review).decode


class AttemptOutcome(StrEnum):
    ANSWERED = "answered"
    REFUSED = "refused"
    UNSENT = "unsent"
    CUT_OFF = "cut_off"
    JOB_SUBMITTED = "job_submitted"
    NO_CALL = "no_call"


_MAY_BE_BILLED: dict[object, bool] = {
    AttemptOutcome.REFUSED: False,
    AttemptOutcome.UNSENT: False,
    AttemptOutcome.CUT_OFF: True,
}


def under_own_names(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {key.replace(_CONVENTIONS, PREFIX, 1): value for key, value in attributes.items()}


def billing_attributes(call: ModelCallFact) -> dict[str, Any]:
    """Returns attributes for the parts of a call's bill that the conventions have no names for."""
    usage = call.usage
    passes = [{"kind": one.kind, "model": one.model, **_fields_of(one.usage)} for one in call.passes or ()]
    return {
        **{f"{names.UNIT_PREFIX}{unit}": count for unit, count in (usage.units or {}).items()},
        BY_MODALITY: usage.by_modality,
        names.SERVICE_TIER: call.service_tier,
        names.REGION: call.region,
        names.CHARGE_USD: None if call.charge_nanos is None else call.charge_nanos / 10**9,
        PASSES: _json_in_pieces(passes),
        UNREAD: _json_in_pieces(bounded(call.unread or {})),
        ESTIMATE: _json_in_pieces(call.estimate and _fields_of(call.estimate)),
        REVIEW: call.review and in_pieces(msgspec.json.encode(call.review).decode()),
        QUOTED_USD: None if call.quoted_nanos is None else call.quoted_nanos / 10**9,
        ADDS_UP_REQUESTS: call.adds_up_requests or None,
        REFUSAL: call.refusal,
        names.CACHE_HIT: call.cache_hit or None,
        MAY_BE_REPLAYED: call.may_be_replayed or None,
    }


def outline_of(content: Content) -> list[str] | None:
    """A call's steps without their text. Each is a line of its role, its length and, for a tool, its id and name."""
    lines = [(str(one.role), one.chars or len(one.text or ""), one.tool_call_id, one.name) for one in content.prompt]
    if answer := content.result:
        lines += [("ai", answer.chars or 0, None, None), *((_ASKS, 0, one.id, one.name) for one in answer.tool_calls)]
    return [f"{role} {chars} {quote(id or '')} {name or ''}".rstrip() for role, chars, id, name in lines] or None


class Meter(Reader):
    def role(self, span: SpanData) -> Role:
        if INFERRED in span.attributes:
            return "tool"
        is_no_call = span.attributes.get(OUTCOME) in (AttemptOutcome.NO_CALL, AttemptOutcome.JOB_SUBMITTED)
        return "other" if is_no_call else "model"

    def is_free(self, span: SpanData) -> bool:
        return True  # so that a span that is no call has only the signs of `stated_signs`

    def stated_signs(self, span: SpanData) -> tuple[UsageSign, ...]:
        if span.attributes.get(OUTCOME) != AttemptOutcome.JOB_SUBMITTED:
            return ()
        if span.attributes.get(JOB) == WEBSOCKET:
            return (UsageSign("connection", {f"{WEBSOCKET}, whose messages the meter does not read": 0}),)
        lack = UNREAD_RESULTS if BATCH_NEWS in span.attributes else "whose cost the meter cannot read"
        return (UsageSign("job", {f"{label(span.attributes.get(JOB))}, {lack}": 0}),)

    def model_call(self, span: SpanData, numbers: NumberReader) -> ModelCallFact:
        get = span.attributes.get
        call = super().model_call(_under_conventional_names(span), numbers)
        call.enclosed = bool(boolean(get(ENCLOSED)))
        if SAME_AS in span.attributes:
            call.same_as = label(get(SAME_AS))
            return call
        call.rank, call.thread = RANK_METER, _thread_of(span)
        call.may_be_billed = _MAY_BE_BILLED.get(label(get(OUTCOME)))
        call.usage.by_modality = boolean(get(BY_MODALITY))
        call.quoted_nanos, call.refusal = nanos_of(get(QUOTED_USD)), label(get(REFUSAL))
        call.adds_up_requests = bool(boolean(get(ADDS_UP_REQUESTS)))
        call.may_be_replayed = bool(boolean(get(MAY_BE_REPLAYED)))
        if unread := _joined(get(UNREAD)):
            call.unread = _counts(parsed(unread)) or {"counts whose names were cut off": 0.5}
        call.passes = listed_passes(_joined(get(PASSES)), lambda fields: _usage_in(fields, numbers)) or None
        if ESTIMATE in span.attributes and (estimate := mapping(parsed(_joined(get(ESTIMATE))))):
            call.estimate = _usage_in(estimate, numbers)
        if REVIEW in span.attributes:
            with suppress(ValueError):  # a review that cannot be read leaves the call unexamined
                call.review = _decode_review(_joined(get(REVIEW)))
        return call

    def model_content(self, span: SpanData, call: ModelCallFact) -> Content:
        """The outline has every step. The text, if it was exported and no limit has cut it, is added to that."""
        lines, content = span.attributes.get(STEPS), Content()
        prompt, asked = [], []
        for line in lines if isinstance(lines, list | tuple) else ():
            if step := _STEP.fullmatch(str(line)):
                role, chars, id, name = step[1], int(step[2]), label(unquote(step[3])), label(step[4])
                if role == _ASKS:
                    asked.append(ToolRequest(id, name, None))
                elif role == "ai":
                    content.result = Message("ai", None, asked, chars=chars)
                else:
                    prompt.append(Message(cast(StepRole, role), None, (), id, name, NOT_SENT_BEFORE, chars=chars))
        content.prompt = prompt
        for message, said in zip(prompt, _exported_messages(span, "input"), strict=False):
            message.text = said.text
        if content.result and (answers := _exported_messages(span, "output")):
            content.result.text, content.result.tool_calls = answers[0].text, answers[0].tool_calls
        return content

    def tool_call(self, span: SpanData) -> ToolCallFact:
        return replace(super().tool_call(span), inferred=True, thread=_thread_of(span))

    def tool_message(self, span: SpanData) -> Message:
        return replace(super().tool_message(span), chars=NumberReader().count(span.attributes.get(RESULT_CHARS)))


def _under_conventional_names(span: SpanData) -> SpanData:
    return replace(span, attributes={key.replace(PREFIX, _CONVENTIONS, 1): one for key, one in span.attributes.items()})


def _exported_messages(span: SpanData, side: str) -> list[Message]:
    return [read_message(one)[-1] for one in mappings(parsed(span.attributes.get(f"gen_ai.{side}.messages")))]


def _thread_of(span: SpanData) -> int | None:
    return number if type(number := span.attributes.get(THREAD)) is int else None


def _json_in_pieces(structure: object) -> list[str] | None:
    return in_pieces(json.dumps(structure)) if structure else None


def _joined(pieces: object) -> str:
    return "".join(map(str, pieces)) if isinstance(pieces, str | list | tuple) else ""


def _fields_of(usage: Usage) -> dict[str, Any]:
    return {name: value for name, value in asdict(usage).items() if value is not None}


def _usage_in(fields: Mapping[str, Any], numbers: NumberReader) -> Usage:
    usage = usage_by_field(lambda name: numbers.count(fields.get(name)))
    usage.units, usage.by_modality = _counts(fields.get("units")), boolean(fields.get("by_modality"))
    return usage


def _counts(value: Any) -> dict[str, float] | None:
    return bounded({str(key): min(positive(count) or 0, MAX_COUNT) for key, count in mapping(value).items()}) or None
