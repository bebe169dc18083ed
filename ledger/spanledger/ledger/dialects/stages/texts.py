"""Stage 6: deciding what is kept of a span's messages and of its error's message.

With content on, text is kept with its credentials masked. With content off, a message leaves its size and a
fingerprint, and an error the opening of its message without the values in it.
"""

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from hashlib import blake2b
from typing import Any

from spanledger.ledger import attributes as names
from spanledger.ledger.diagnosis import with_message
from spanledger.ledger.facts import Fact, MessageRef
from spanledger.ledger.privacy.credentials import masked, masked_json
from spanledger.ledger.privacy.error_text import NearbyText, without_values
from spanledger.ledger.spans import Content, Message, SpanData, ToolRequest
from spanledger.ledger.text import PREVIEW_CHARS, free_text, int_digest, storable

MAX_ARGUMENT_DEPTH = 64
_FINGERPRINT_KEY = os.urandom(16)
_as_json = json.JSONEncoder(ensure_ascii=False).encode

Texts = dict[tuple[bytes, int], tuple[str | None, str | None]]
"""Each message's text and tool calls (as JSON), by trace id and digest."""

_ABOUT_THE_ERROR = re.compile(r"error|exception|status")


class TextKeeper:
    """Collects the message texts of one batch, and leaves references to them in its facts."""

    def __init__(self, texts: Texts, *, keep_content: bool) -> None:
        self._texts, self._keep_content = texts, keep_content
        self._spans: dict[bytes, list[SpanData]] = defaultdict(list)
        self._around: dict[bytes, NearbyText] = {}

    def see(self, spans: Iterable[SpanData]) -> None:
        """Notes spans before they are read, since an error may repeat the text of any span of its trace."""
        if self._keep_content:
            return
        for span in spans:
            self._spans[span.trace_id].append(span)
            self._around.pop(span.trace_id, None)

    def keep(self, fact: Fact, span: SpanData, content: Content | None) -> None:
        """`content` has the messages of the fact's call, if it is one."""
        if content:
            result = content.result
            if call := fact.model_call:
                prompt = (one for one in content.prompt if one.text or one.chars or one.role == "tool")
                call.prompt = tuple([self._ref(span, one) for one in prompt])
                if result and (result.text or result.chars or result.tool_calls):
                    call.answer = self._ref(span, result)
                    if result.tool_calls:
                        call.asked_for_tools = tuple([(one.id, one.name) for one in result.tool_calls])
            elif fact.tool_call and result and (result.text or result.chars):
                fact.tool_call.result = self._ref(span, result)
        if (failure := fact.failure) and failure.message:
            kept = self._kept_of_error(failure.message, span)
            fact.failure = failure if kept == failure.message else with_message(failure, kept)
        if fact.marker and fact.marker.error_message:
            fact.marker.error_message = self._kept_of_error(fact.marker.error_message, span)

    def _ref(self, span: SpanData, message: Message) -> MessageRef:
        text, calls = message.text or None, None
        ref = MessageRef(message.role, None, message.position, message.tool_call_id, message.name)
        ref.chars = message.chars or (len(text) if text else None)
        if message.tool_calls:
            calls = _as_json([self._request(call) for call in message.tool_calls])
        if not (text or calls):
            return ref
        if not self._keep_content:
            ref.digest, text = _fingerprint(f"{text}\0{calls}"), None
        else:
            if text:
                # A preview is masked before it is cut, since half a key would not be recognised.
                is_preview = message.role == "tool"
                text = storable(masked(text[: 2 * PREVIEW_CHARS])[:PREVIEW_CHARS] if is_preview else masked(text))
            ref.digest = int_digest(f"{text}\0{calls}")
        if text or calls:
            self._texts[span.trace_id, ref.digest] = (text, calls)
        return ref

    def _request(self, call: ToolRequest) -> dict[str, Any]:
        arguments = masked_json(storable_arguments(call.arguments)) if self._keep_content else None
        return {"id": call.id, "name": call.name, "arguments": arguments}

    def _kept_of_error(self, message: str, span: SpanData) -> str | None:
        if both := span.error_message:
            return free_text(both.whole if self._keep_content else both.without_values)
        if self._keep_content or span.attributes.get(names.ERROR_WITHOUT_VALUES) is True:
            return masked(message)
        if span.trace_id not in self._around:
            others = (one for one in reversed(self._spans[span.trace_id]) if one is not span)
            self._around[span.trace_id] = NearbyText(text for one in (span, *others) for text in _texts_on(one))
        return without_values(message, self._around[span.trace_id]) or None


def _texts_on(span: SpanData) -> Iterator[str]:
    """Yields all that may be message text, since no list of attributes would cover every producer."""
    for attributes in (span.attributes, *(event.attributes for event in span.events)):
        for key, value in attributes.items():
            if isinstance(value, str | list | tuple | dict) and not _ABOUT_THE_ERROR.search(key):
                yield str(value)
    if span.content:
        yield from (message.text for message in (*span.content.prompt, span.content.result) if message and message.text)


def _fingerprint(text: str) -> int:
    """Tells one message from another where the text is not kept. Its key is secret, so no guess can be checked.

    It is shorter than a digest. Of two copies of a span, the larger wins, which is then the one with text.
    """
    found = blake2b(text.encode(errors="surrogatepass"), key=_FINGERPRINT_KEY, digest_size=4)
    return int.from_bytes(found.digest()) | 1


def storable_arguments(value: Any, depth: int = 0) -> Any:
    """Returns a tool's arguments as JSON that both databases accept."""
    if isinstance(value, str):
        return storable(value)
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if depth >= MAX_ARGUMENT_DEPTH:
        return "…"
    if isinstance(value, dict):
        return {storable(str(key)): storable_arguments(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [storable_arguments(item, depth + 1) for item in value]
    return storable(str(value))
