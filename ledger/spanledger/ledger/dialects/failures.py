"""A span's error, from wherever its producer put it."""

import re

from spanledger.ledger import attributes as names
from spanledger.ledger.diagnosis import http_status_in
from spanledger.ledger.facts import Fact, Failure
from spanledger.ledger.spans import SpanData
from spanledger.ledger.text import label, note

# LangGraph steers with exceptions, which instrumentors record as errors.
_INTERRUPTS = ("GraphInterrupt", "NodeInterrupt", "GraphDrained")
_HANDOFFS = ("ParentCommand",)
_STOPPED_BY_A_BUDGET = "BudgetExceeded"

_TYPE_IN_MESSAGE = re.compile(r"([A-Z]\w{0,80}(?:Error|Exception|Interrupt|Exit|Command|Exceeded))(?:[:(]|$)")


def read_failure(fact: Fact, span: SpanData) -> None:
    exception = next((event.attributes for event in reversed(span.events) if event.name == "exception"), {})
    message = note(span.status_message or exception.get("exception.message"))
    declared = label(span.attributes.get("error.type"))
    kind = declared or label(exception.get("exception.type"))
    if kind is None and (named := _TYPE_IN_MESSAGE.match(message or "")):
        kind = named[1]
    kind = kind and kind.rpartition(".")[2]
    if kind in _INTERRUPTS:
        fact.interrupted = True
    elif kind not in _HANDOFFS:
        evidence = (span.attributes.get("http.response.status_code"), declared, message)
        fact.failure = Failure(kind or None, message, http_status_in(*evidence))


def was_never_sent(fact: Fact, span: SpanData) -> bool:
    """A library may have opened its span for a request before a budget stopped that. Not all name the error."""
    if not (fact.role == "model" and fact.model and fact.failure):
        return False
    if fact.failure.type != _STOPPED_BY_A_BUDGET and span.attributes.get(names.NOT_SENT) is not True:
        return False
    usage = fact.model.raw_usage or fact.model.usage
    return not (usage.input or usage.output or usage.units)
