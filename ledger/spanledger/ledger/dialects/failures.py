"""A span's error, from wherever its producer put it, and how much of its message is kept."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from spanledger.ledger import attributes as names
from spanledger.ledger.diagnosis import http_status_in, with_message
from spanledger.ledger.dialects.values import flag
from spanledger.ledger.facts import Fact, Failure
from spanledger.ledger.privacy.credentials import masked
from spanledger.ledger.privacy.error_text import Surroundings, without_values
from spanledger.ledger.spans import SpanData
from spanledger.ledger.text import label, note

# LangGraph steers with exceptions, which instrumentors record as errors.
_INTERRUPTS = ("GraphInterrupt", "NodeInterrupt", "GraphDrained")
_HANDOFFS = ("ParentCommand",)
_STOPPED_BY_A_BUDGET = "BudgetExceeded"

_ABOUT_THE_ERROR = re.compile(r"error|exception|status")
_TYPE_IN_MESSAGE = re.compile(r"([A-Z]\w{0,80}(?:Error|Exception|Interrupt|Exit|Command|Exceeded))(?:[:(]|$)")


def read_failure(fact: Fact, span: SpanData) -> None:
    exception = next((event.attributes for event in reversed(span.events) if event.name == "exception"), {})
    own = span.status_message or exception.get("exception.message")
    message = note(span.error_message.whole if span.error_message else own)
    declared = label(span.attributes.get("error.type"))
    kind = declared or label(exception.get("exception.type"))
    if kind is None and (named := _TYPE_IN_MESSAGE.match(message or "")):
        kind = named[1]
    kind = kind and kind.rpartition(".")[2]
    if kind in _INTERRUPTS:
        fact.interrupted = True
    elif kind not in _HANDOFFS:
        is_shortened = span.attributes.get(names.ERROR_WITHOUT_VALUES) is True  # its status is then in the attribute
        evidence = (span.attributes.get("http.response.status_code"), declared, None if is_shortened else message)
        fact.failure = failure = Failure(kind or None, message, http_status_in(*evidence))
        if is_shortened and message:
            failure.code = label(span.attributes.get(names.ERROR_CODE)) or ""
            failure.cut_off = bool(flag(span.attributes.get(names.ERROR_CUT_OFF)))


class KeptMessages:
    """What is kept of the error messages in one batch."""

    def __init__(self, *, with_text: bool) -> None:
        self._with_text = with_text
        self._spans: dict[bytes, list[SpanData]] = defaultdict(list)
        self._around: dict[bytes, Surroundings] = {}

    def see(self, spans: Iterable[SpanData]) -> None:
        """An error may repeat the text of any span of its trace."""
        if self._with_text:
            return
        for span in spans:
            self._spans[span.trace_id].append(span)
            self._around.pop(span.trace_id, None)

    def apply(self, fact: Fact, span: SpanData) -> None:
        if (failure := fact.failure) and failure.message:
            kept = self._of(failure.message, span)
            fact.failure = failure if kept == failure.message else with_message(failure, kept)
        if fact.marker and fact.marker.error_message:
            fact.marker.error_message = self._of(fact.marker.error_message, span)

    def _of(self, message: str, span: SpanData) -> str | None:
        if both := span.error_message:
            return note(both.whole if self._with_text else both.without_values)
        if self._with_text or span.attributes.get(names.ERROR_WITHOUT_VALUES) is True:
            return masked(message)
        if span.trace_id not in self._around:
            others = (one for one in reversed(self._spans[span.trace_id]) if one is not span)
            self._around[span.trace_id] = Surroundings(text for one in (span, *others) for text in _texts_on(one))
        return without_values(message, self._around[span.trace_id]) or None


def _texts_on(span: SpanData) -> Iterator[str]:
    """All that may be message text, since no list of attributes would cover every producer."""
    for attributes in (span.attributes, *(event.attributes for event in span.events)):
        for key, value in attributes.items():
            if isinstance(value, str | list | tuple | dict) and not _ABOUT_THE_ERROR.search(key):
                yield str(value)
    if span.content:
        yield from (message.text for message in (*span.content.prompt, span.content.result) if message and message.text)


def was_never_sent(fact: Fact, span: SpanData) -> bool:
    """A library may have opened its span for a request before a budget stopped that. Not all name the error."""
    if not (fact.role == "model" and fact.model_call and fact.failure):
        return False
    if fact.failure.type != _STOPPED_BY_A_BUDGET and span.attributes.get(names.NOT_SENT) is not True:
        return False
    usage = fact.model_call.raw_usage or fact.model_call.usage
    return not (usage.input or usage.output or usage.units)
