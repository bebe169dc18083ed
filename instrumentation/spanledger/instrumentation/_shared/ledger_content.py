"""Messages that reach the ledger without being on the span, where exporters would see them."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry.trace import Span

from spanledger.instrumentation._shared.error_messages import text_in_play
from spanledger.instrumentation._shared.faults import contain_faults
from spanledger.instrumentation._shared.latest import keep_latest
from spanledger.ledger.spans import Content, ErrorMessage

MAX_ERRORS_WAITING = 1_000  # there may be no processor of ours to take them

content_by_span_id: dict[int, Content] = {}
"""Only while that span is ending."""
error_by_span_id: OrderedDict[int, ErrorMessage] = OrderedDict()
"""Until that span has ended."""


def error_for_ledger(span: Span, message: ErrorMessage) -> None:
    keep_latest(error_by_span_id, span.get_span_context().span_id, message, MAX_ERRORS_WAITING)


@contextmanager
def content_for_ledger(span: Span, content: Content | None) -> Iterator[None]:
    """End the span inside this."""
    span_id = span.get_span_context().span_id
    if content is not None:
        content_by_span_id[span_id] = content
        remember_text(span, content)
    try:
        yield
    finally:
        content_by_span_id.pop(span_id, None)


def remember_text(span: Span, content: Content) -> None:
    """So that an error of the same task does not repeat it."""
    with contain_faults("noting a call's text"):
        messages = (*content.prompt, content.result) if content.result else content.prompt
        text_in_play(span).remember(*((one.text, [call.arguments for call in one.tool_calls]) for one in messages))
