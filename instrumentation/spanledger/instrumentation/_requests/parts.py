"""A request's parts, in any seller's form: its settings, its tools, its system text and its messages.

An agent sends its whole history each time. So a part stays undecoded JSON until it is asked for, and its size is
remembered under its digest.
"""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import msgspec
from msgspec import Raw
from xxhash import xxh3_64_intdigest

from spanledger.instrumentation._requests.sizes import Size, size_of_message, size_of_text, total_size
from spanledger.instrumentation._requests.wire_messages import read_item
from spanledger.ledger.dialects.values import dig, first_of, mapping, positive
from spanledger.ledger.spans import Message
from spanledger.ledger.text import label

HISTORY_FIELDS = ("messages", "contents", "input", "prompt", "inputText", "content", "requests", "texts")
_SYSTEM_FIELDS = ("system", "instructions", "systemInstruction", "system_instruction")
_TOOL_FIELDS = ("tools", "toolConfig", "functions")
_SCHEMA_FIELDS = ("response_format", "text", "output_config", "outputConfig")
_NESTED_SETTINGS = ("generationConfig", "generation_config", "inferenceConfig", "options")
_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens", "maxTokens", "num_predict")
_PREVIOUS_IDS = ("previous_response_id", "previous_interaction_id")
_STORED_CONTENT = ("cachedContent", "cached_content", "promptVariables")
_MAX_SIZES = 16_384

decode_items = msgspec.json.Decoder(list[Raw]).decode


class RequestParts:
    def __init__(self, fields: Mapping[str, Any]) -> None:
        """Takes the fields of a request's body, whose values may be JSON that has not been decoded."""
        self._fields = fields
        history = first_of(fields, HISTORY_FIELDS)
        self.messages: list[Raw] = (
            history if type(history) is list and type(history[0]) is Raw else items_in(_as_json(history or []))
        )
        self.system = _as_json(system) if (system := first_of(fields, _SYSTEM_FIELDS)) else None
        self.tools = _as_json(tools) if (tools := first_of(fields, _TOOL_FIELDS)) else None
        self._read: dict[int, list[Message]] = {}

    def message(self, index: int) -> list[Message]:
        """The steps in one message, which may hold the results of several tools."""
        if index not in self._read:
            self._read[index] = read_item(_decoded(self.messages[index]))
        return self._read[index]

    def system_text(self) -> list[Message]:
        """The system text that the request gives apart from its messages."""
        if not (system := _decoded(self.system)):
            return []
        return read_item({**(system if isinstance(system, dict) else {"content": system}), "role": "system"})

    def setting(self, name: str) -> Any:
        return _decoded(self._fields.get(name))

    @property
    def output_limit(self) -> float | None:
        holders = (self._fields, *(mapping(self.setting(name)) for name in _NESTED_SETTINGS))
        limits = (positive(_decoded(holder.get(name))) for holder in holders for name in _LIMITS)
        return next(filter(None, limits), None)

    @cached_property
    def continues(self) -> str | None:
        """The id of the response or conversation whose history the seller holds, and which the request leaves out."""
        previous = _decoded(first_of(self._fields, _PREVIOUS_IDS))
        return label(previous or dig(self.setting("thread"), "previous_message_id")) or self.conversation_id

    @property
    def conversation_id(self) -> str | None:
        conversation = self.setting("conversation")
        return label(dig(conversation, "id") or conversation)

    @cached_property
    def size_of_messages(self) -> Size:
        return total_size(_message_sizes.of(self.messages))

    @cached_property
    def size(self) -> Size:
        """The size of all that the model reads of this request."""
        schemas = [_as_json(self._fields[name]) for name in _SCHEMA_FIELDS if name in self._fields]
        definitions = _definition_sizes.of([self.tools, *schemas] if self.tools else schemas)
        system = _message_sizes.of([self.system]) if self.system else []
        is_stored = any(map(self.setting, _STORED_CONTENT)) or ("input" in self._fields and self.setting("prompt"))
        return total_size([self.size_of_messages, *system, *definitions, Size(unmeasured=int(bool(is_stored)))])


def is_list(value: Raw) -> bool:
    return bytes(memoryview(value)[:1]) == b"["


def items_in(value: Raw) -> list[Raw]:
    """The items of a list, still undecoded. Any other value, such as a prompt that is one text, is one item."""
    return decode_items(value) if is_list(value) else [value]


class _KnownSizes:
    """Sizes by digest, in two generations, so that those in use stay while memory is bounded."""

    def __init__(self, measure: Callable[[Raw], Size]) -> None:
        self._measure = measure
        self._recent: dict[int, Size] = {}
        self._older: dict[int, Size] = {}

    def of(self, parts: list[Raw]) -> list[Size]:
        digests = list(map(xxh3_64_intdigest, parts))
        return [self._recent.get(one) or self._add(one, part) for one, part in zip(digests, parts, strict=True)]

    def _add(self, digest: int, part: Raw) -> Size:
        if len(self._recent) >= _MAX_SIZES:
            self._older, self._recent = self._recent, {}
        size = self._recent[digest] = self._older.get(digest) or self._measure(part)
        return size


def _as_json(value: Any) -> Raw:
    return value if isinstance(value, Raw) else Raw(msgspec.json.encode(value, enc_hook=str))


def _decoded(value: Any) -> Any:
    return msgspec.json.decode(value) if isinstance(value, Raw) else value


_message_sizes = _KnownSizes(lambda part: size_of_message(_decoded(part)))
_definition_sizes = _KnownSizes(lambda part: size_of_text(bytes(part).decode(errors="replace")))
