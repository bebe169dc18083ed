"""Stage 3: reading a span's error, from wherever its producer put it."""

import re

from spanledger.ledger import attributes as names
from spanledger.ledger.diagnosis import http_status_in
from spanledger.ledger.dialects.producers.conventions import Reader
from spanledger.ledger.dialects.values import boolean, first_of
from spanledger.ledger.facts import Fact, Failure
from spanledger.ledger.spans import SpanData
from spanledger.ledger.text import free_text, label

# LangGraph steers with exceptions, which instrumentors record as errors.
_INTERRUPTS = ("GraphInterrupt", "NodeInterrupt", "GraphDrained")
_HANDOFFS = ("ParentCommand",)
_STOPPED_BY_A_BUDGET = "BudgetExceeded"
_STATUS_KEYS = ("http.response.status_code", "status_code")

_TYPE_IN_MESSAGE = re.compile(r"([A-Z]\w{0,80}(?:Error|Exception|Interrupt|Exit|Command|Exceeded))(?:[:(]|$)")


def read_failure(fact: Fact, reader: Reader, span: SpanData) -> None:
    exception = next((event.attributes for event in reversed(span.events) if event.name == "exception"), {})
    stated_type, stated_message = reader.error(span)
    own = stated_message or exception.get("exception.message")
    message = free_text(span.error_message.whole if span.error_message else own)
    declared = label(stated_type)
    kind = declared or label(exception.get("exception.type"))
    if kind is None and (named := _TYPE_IN_MESSAGE.match(message or "")):
        kind = named[1]
    kind = kind and kind.rpartition(".")[2]
    if kind in _INTERRUPTS:
        fact.interrupted = True
    elif kind not in _HANDOFFS:
        is_shortened = span.attributes.get(names.ERROR_WITHOUT_VALUES) is True  # its status is then in the attribute
        evidence = (first_of(span.attributes, _STATUS_KEYS), declared, None if is_shortened else message)
        fact.failure = failure = Failure(kind or None, message, http_status_in(*evidence))
        if is_shortened and message:
            failure.code = label(span.attributes.get(names.ERROR_CODE)) or ""
            failure.cut_off = bool(boolean(span.attributes.get(names.ERROR_CUT_OFF)))
    if _was_never_sent(fact, span):
        fact.role, fact.model_call = "chain", None


def _was_never_sent(fact: Fact, span: SpanData) -> bool:
    """True if a budget stopped the request after its library had opened this span. Such a span is no call."""
    if not (fact.role == "model" and fact.model_call and fact.failure):
        return False
    if fact.failure.type != _STOPPED_BY_A_BUDGET and span.attributes.get(names.NOT_SENT) is not True:
        return False
    usage = fact.model_call.raw_usage or fact.model_call.usage
    return not (usage.input or usage.output or usage.units)
