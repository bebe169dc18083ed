"""Writing a call's counts, times, messages and errors as span attributes, for every part that makes spans."""

import json
from collections.abc import Sequence
from typing import Any

from opentelemetry.trace import Span, Status, StatusCode

from spanledger.instrumentation._shared.runtime import runtime
from spanledger.instrumentation._shared.span_text import error_message_of, pass_error_to_ledger, task_text_of
from spanledger.ledger import attributes as names
from spanledger.ledger.diagnosis import http_status_in, with_message
from spanledger.ledger.facts import Failure, Usage
from spanledger.ledger.spans import Content, ErrorMessage, Message
from spanledger.ledger.text import label


class Stopwatch:
    """Times a call, and the first item and first visible text of its stream."""

    def __init__(self) -> None:
        self._began = runtime.clock()
        self.first_item_ms: int | None = None
        self.first_text_ms: int | None = None

    def stream_item(self, *, visible_text: bool) -> None:
        if self.first_item_ms is None or (visible_text and self.first_text_ms is None):
            now_ms = runtime.milliseconds_since(self._began)
            self.first_item_ms = now_ms if self.first_item_ms is None else self.first_item_ms
            self.first_text_ms = now_ms if visible_text else None

    def attributes(self) -> dict[str, Any]:
        first = self.first_item_ms
        return {
            names.ELAPSED_MS: runtime.milliseconds_since(self._began),
            names.FIRST_ITEM_MS: first,
            names.FIRST_TEXT_MS: self.first_text_ms,
            "gen_ai.response.time_to_first_chunk": None if first is None else first / 1000,
        }


def response_attributes(id: str | None, model: str | None, finish_reason: str | None) -> dict[str, Any]:
    reasons = finish_reason and [finish_reason]
    return {"gen_ai.response.id": id, "gen_ai.response.model": model, "gen_ai.response.finish_reasons": reasons}


def usage_attributes(usage: Usage) -> dict[str, Any]:
    return {
        "gen_ai.usage.input_tokens": usage.input,
        "gen_ai.usage.output_tokens": usage.output,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read,
        # The conventions have had two names for cache writes, and both are in use.
        "gen_ai.usage.cache_write.input_tokens": usage.cache_write,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning,
        names.CACHE_WRITE_1H_TOKENS: usage.cache_write_1h,
    }


def message_attributes(content: Content) -> dict[str, Any]:
    answer = content.result and _messages_json([content.result])
    return {"gen_ai.input.messages": _messages_json(content.prompt), "gen_ai.output.messages": answer}


def record_error(span: Span, error: BaseException | str) -> None:
    kind = type(error).__name__ if isinstance(error, BaseException) else None
    message, with_text = error_message_of(error, task_text_of(span)), bool(runtime.export_content)
    span.set_attributes(error_attributes(kind, message, with_text=with_text))
    status = getattr(error, "status_code", None)
    set_known_attributes(
        span, {"error.type": kind, "http.response.status_code": status if isinstance(status, int) else None}
    )
    span.set_status(Status(StatusCode.ERROR, exported_message(span, message, with_text=with_text)))


def exported_message(span: Span, message: ErrorMessage, *, with_text: bool) -> str:
    """The form of an error's message to put on the span.

    A ledger in this process is passed both forms, since it has a content setting of its own.
    """
    pass_error_to_ledger(span, message)
    return message.whole if with_text else message.without_values


def error_attributes(kind: str | None, message: ErrorMessage, *, with_text: bool) -> dict[str, Any]:
    """What the whole message tells, as attributes, so that a ledger behind the exporter can do without the text."""
    if with_text:
        return {}
    failure = with_message(Failure(kind, message.whole, http_status_in(message.whole)), None)
    facts = {names.ERROR_CODE: failure.code or None, names.ERROR_CUT_OFF: failure.cut_off or None}
    return without_none({names.ERROR_WITHOUT_VALUES: True, "http.response.status_code": failure.http_status, **facts})


def set_known_attributes(span: Span, attributes: dict[str, Any]) -> None:
    span.set_attributes(without_none(attributes))


def as_label(value: object) -> str | None:
    """An id or a name as a label. The application may give any object, such as a UUID."""
    return None if value is None else label(str(value))


def without_none(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}


def _messages_json(messages: Sequence[Message]) -> str:
    def parts(message: Message) -> list[dict[str, Any]]:
        if message.role == "tool":
            return [{"type": "tool_call_response", "id": message.tool_call_id, "response": message.text}]
        calls = [
            {"type": "tool_call", "id": one.id, "name": one.name, "arguments": one.arguments}
            for one in message.tool_calls
        ]
        return [{"type": "text", "content": message.text}, *calls]

    roles = {"human": "user", "ai": "assistant"}
    return json.dumps([{"role": roles.get(one.role, one.role), "parts": parts(one)} for one in messages])
