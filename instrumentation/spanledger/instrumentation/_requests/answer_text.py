"""What an answer says: its text, the tools that it asks for, and the size of all that it has streamed.

A stream's events are only put aside as they pass, and are read many at a time, which is several times quicker.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypedDict
from zlib import crc32

import msgspec

from spanledger.instrumentation._requests.sizes import Size, size_of_text, total_size
from spanledger.instrumentation._requests.wire_messages import answer_in, read_item
from spanledger.instrumentation._shared.runtime import runtime
from spanledger.ledger.dialects.payloads.messages import as_text, tool_request
from spanledger.ledger.dialects.values import dig, mappings, parsed
from spanledger.ledger.spans import Message

_PENDING_BYTES = 32 * 1024
_MAX_TOOL_CALLS = 1_000
_MAX_KEPT_CHARS = 2_000_000
_OPENING_CHARS = 2_000  # kept even where no text is wanted, so that an error's message can be cleared of it
_UNEXPECTED_SHAPE = (TypeError, AttributeError, LookupError, ValueError, RecursionError)  # which must not cost the bill

_DOCUMENTS = re.compile(rb"data: ?(\{.*)").findall
_DATA_LINES = re.compile(rb"data:(.*)").findall
_EVENTS = re.compile(rb"\r?\n\r?\n").split


class _Event(TypedDict, total=False):
    """The fields of an event that may hold output. The others are not decoded."""

    type: Any
    choices: Any
    candidates: Any
    delta: Any
    message: Any
    response: Any
    item: Any
    step: Any
    content_block: Any
    start: Any
    contentBlockStart: Any
    contentBlockDelta: Any


_decode_events = msgspec.json.Decoder(list[_Event]).decode


@dataclass
class _StreamedCall:
    id: object
    name: object
    arguments: Any = None
    pieces: list[str] = field(default_factory=list)
    checksum: int = 0
    """Of all the pieces, since only the first may be kept."""


class AnswerText:
    def __init__(self) -> None:
        self.size = Size()
        """The size of the output so far, with the tools' arguments, any thinking and any further choices."""
        self._pending: list[bytes] = []
        self._pending_bytes = self._chars = 0
        self._room = _MAX_KEPT_CHARS if runtime.keeps_content or runtime.export_content else _OPENING_CHARS
        self._kept: list[str] = []
        self._calls: list[_StreamedCall] = []
        self._calls_by_index: dict[object, _StreamedCall] = {}
        self._said: list[str] = []
        self._unsaid: list[Any] = []
        """These two hold the text, and the other output, of the events that are being read."""

    def add_events(self, events: bytes) -> None:
        """Take whole server-sent events."""
        self._pending.append(events)
        self._pending_bytes += len(events)
        if self._pending_bytes > _PENDING_BYTES:
            self._read_pending()

    def add_document(self, event: bytes) -> None:
        self.add_events(b"data:%b\n\n" % event)

    def add_whole(self, body: Mapping[str, Any]) -> None:
        with suppress(*_UNEXPECTED_SHAPE):
            self._take_message(answer_in(body))

    def add_decoded(self, events: list[Any]) -> None:
        for event in events:
            try:  # noqa: SIM105 (`suppress` costs as much as reading the event)
                self._take_event(event)
            except _UNEXPECTED_SHAPE:
                pass

    def message(self, body: Mapping[str, Any]) -> Message:
        """The answer so far. `body` stands in for a stream whose only output is in its last event."""
        self._read_pending()
        if not (self._chars or self._calls):
            self.add_whole(body)
            self._read_pending()
        requests = [tool_request(one.id, one.name, "".join(one.pieces) or one.arguments) for one in self._calls]
        return Message("ai", "".join(self._kept), requests, chars=self._chars or None)

    def digests_of_arguments(self) -> list[int]:
        """One for each tool call of the last `message`."""
        return [one.checksum or hash(as_text(one.arguments)) for one in self._calls]

    def _read_pending(self) -> None:
        pending, self._pending, self._pending_bytes = b"\n\n".join(self._pending), [], 0
        if pending:
            self.add_decoded(_events_in(pending))
        if self._said or self._unsaid:
            said = "".join(one for one in self._said if type(one) is str)
            unsaid = "".join(one for one in self._unsaid if type(one) is str)
            self.size = total_size([self.size, size_of_text(said + unsaid)])
            self._chars, self._said, self._unsaid = self._chars + len(said), [], []
            self._keep(self._kept, said)

    def _take_event(self, event: Any) -> None:
        if choices := event.get("choices"):
            for choice in choices:
                self._take_choice(choice)
        elif candidates := event.get("candidates"):
            for part in candidates[0]["content"]["parts"]:
                self._take_part(part)
        elif delta := event.get("delta"):
            self._take_delta(delta, event.get("type"))
        elif block := event.get("content_block") or event.get("item") or event.get("step") or event.get("start"):
            self._start_block(block, event.get("type"))
        elif inner := event.get("contentBlockDelta") or event.get("contentBlockStart"):  # Nova's own stream
            self._take_event(inner)
        elif "type" not in event:  # Ollama
            self._take_message(answer_in(event))

    def _take_choice(self, choice: Any) -> None:
        delta, is_first = choice.get("delta") or choice, not choice.get("index")
        if text := delta.get("content") or delta.get("text") or delta.get("refusal"):
            (self._said if is_first else self._unsaid).append(text if type(text) is str else as_text(text) or "")
            if "tool_calls" not in delta:
                return
        self._unsaid.append(delta.get("reasoning_content") or delta.get("reasoning"))
        for call in (delta.get("tool_calls") or ()) if is_first else ():
            function = call.get("function") or call.get("custom") or {}
            known = self._calls_by_index.get(call.get("index"))
            is_another = function.get("name") and not (known and known.id and call.get("id") in (known.id, None, ""))
            if known is None or is_another:  # some servers give every call the same index, or none
                known = self._start_call(call.get("id"), function.get("name"), index=call.get("index"))
            self._take_arguments(function.get("arguments") or function.get("input"), known)

    def _take_part(self, part: Any) -> None:
        if "text" not in part:
            self._take_message(read_item({"role": "model", "parts": [part]})[-1])
        else:
            (self._unsaid if part.get("thought") else self._said).append(part["text"])

    def _take_delta(self, delta: Any, kind: object) -> None:
        if type(delta) is str:  # OpenAI's Responses, which repeats a call's arguments when they are complete
            if kind in ("response.output_text.delta", "response.refusal.delta"):
                self._said.append(delta)
            elif kind in ("response.function_call_arguments.delta", "response.custom_tool_call_input.delta"):
                self._unsaid.append(delta)
        elif text := delta.get("text"):
            self._said.append(text)
        else:
            self._unsaid.append(delta.get("thinking") or dig(delta, "reasoningContent", "text"))
            arguments = delta.get("partial_json") or delta.get("arguments") or dig(delta, "toolUse", "input")
            self._take_arguments(arguments, self._calls_by_index.get(None))

    def _start_block(self, block: Any, kind: object) -> None:
        self._calls_by_index.clear()  # the deltas that follow are this block's
        if kind == "response.output_item.added":
            return
        item = (
            {"role": "assistant", "content": [block]} if "toolUse" in block or kind == "content_block_start" else block
        )
        if block.get("type") == "text":
            self._said.append(block["text"])
        for call in read_item(item)[-1].tool_calls:
            self._start_call(call.id, call.name).arguments = call.arguments

    def _take_message(self, message: Message) -> None:
        self._said.append(message.text or "")
        for call in message.tool_calls:
            self._start_call(call.id, call.name).arguments = call.arguments
            self._unsaid.append(as_text(call.arguments) or "")

    def _start_call(self, call_id: object, name: Any, index: object = None) -> _StreamedCall:
        call = _StreamedCall(call_id, name)
        if len(self._calls) < _MAX_TOOL_CALLS:
            self._calls.append(call)
            self._calls_by_index[index] = call
        self._unsaid.append(name)
        return call

    def _take_arguments(self, piece: object, call: _StreamedCall | None) -> None:
        if piece and (text := as_text(piece)):
            self._unsaid.append(text)
            if call:
                call.checksum = crc32(text.encode(errors="replace"), call.checksum)
                self._keep(call.pieces, text)

    def _keep(self, pieces: list[str], text: str) -> None:
        if text and self._room > 0:
            pieces.append(text[: self._room])
            self._room -= len(text)


def _events_in(events: bytes) -> list[Any]:
    with suppress(ValueError, RecursionError):
        return _decode_events(b"[%b]" % b",".join(_DOCUMENTS(events)))
    # An event is broken, or has its data on several lines.
    return list(mappings([parsed(b"".join(_DATA_LINES(one)).decode(errors="replace")) for one in _EVENTS(events)]))
