"""A request's parts, in any seller's form: its settings, its tools, its system text and its messages.

An agent sends its whole history each time. So a part stays undecoded JSON until its text or its size is asked for.
"""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from spanledger.instrumentation._requests.sizes import Size, size_of_message, size_of_text, total_size
from spanledger.instrumentation._requests.wire_messages import read_item
from spanledger.ledger.dialects.values import dig, first_of, mapping, positive
from spanledger.ledger.spans import Message
from spanledger.ledger.text import label

_HISTORY_FIELDS = ("messages", "contents", "input", "prompt", "inputText", "content", "requests", "texts")
_SYSTEM_FIELDS = ("system", "instructions", "systemInstruction", "system_instruction")
_TOOL_FIELDS = ("tools", "toolConfig", "functions")
_SCHEMA_FIELDS = ("response_format", "text", "output_config", "outputConfig")
_NESTED_SETTINGS = (
    "generationConfig",
    "generation_config",
    "inferenceConfig",
    "additionalModelRequestFields",
    "options",
)
_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens", "maxTokens", "num_predict")
_CHOICES = ("n", "candidateCount")
_REASONING = ("reasoning", "reasoning_effort", "thinking", "thinkingConfig", "output_config", "think")
_OF_THE_OUTPUT = frozenset((*_LIMITS, *_CHOICES, *_REASONING))
_PREVIOUS_IDS = ("previous_response_id", "previous_interaction_id")
_STORED_HISTORY = frozenset((*_PREVIOUS_IDS, "conversation", "thread"))
_STORED_CONTENT = ("cachedContent", "cached_content", "promptVariables", "mcp_servers")
_OF_DELIVERY = frozenset(("stream", "stream_options", "diagnostics", "metadata"))
_REMOTE_TOOLS = re.compile(rb'"(?:server_url|connector_id)"\s*:\s*"')

NO_JSON = (msgspec.DecodeError, RecursionError, UnicodeError)
"""What reading a part may raise, since it is decoded only then."""

split_body = msgspec.json.Decoder(dict[str, list[Raw] | dict[str, Raw] | str | int | float | bool | None]).decode
"""Splits a body into its fields, and those into undecoded items, in one pass over its bytes."""


class Style(NamedTuple):
    """The settings that bear on how much a model writes."""

    choices: float = 1
    reasoning: int = 0
    """A digest of the settings for reasoning."""


class RequestParts:
    def __init__(self, fields: Mapping[str, Any]) -> None:
        """Takes the fields of a request's body, whose values may be JSON that has not been decoded."""
        self.fields = fields
        history = first_of(fields, _HISTORY_FIELDS) or []
        items = history if isinstance(history, list) else [history]  # a prompt may be one text
        self.messages: list[Raw] = items if items and type(items[0]) is Raw else list(map(_as_json, items))
        self.system = _as_json(system) if (system := first_of(fields, _SYSTEM_FIELDS)) else None
        self.tools = _as_json(tools) if (tools := first_of(fields, _TOOL_FIELDS)) else None
        self.length = self.length_before(len(self.messages))
        self._read: dict[int, list[Message]] = {}
        self.conversation_id = self.continues = None
        """`continues` is the id of the response or conversation whose history the seller holds."""
        if not _STORED_HISTORY.isdisjoint(fields):
            previous, conversation = map(self.setting, _PREVIOUS_IDS), self.setting("conversation")
            self.conversation_id = label(dig(conversation, "id") or conversation)
            in_thread = self.setting("thread.previous_message_id")
            self.continues = label(next(filter(None, previous), in_thread)) or self.conversation_id

    def message(self, index: int) -> list[Message]:
        """The steps in one message, which may hold the results of several tools."""
        if index not in self._read:
            self._read[index] = read_item(decoded(self.messages[index]))
        return self._read[index]

    def system_text(self) -> list[Message]:
        """The system text that the request gives apart from its messages."""
        if not (system := decoded(self.system)):
            return []
        return read_item({**(system if isinstance(system, dict) else {"content": system}), "role": "system"})

    def setting(self, path: str) -> Any:
        """The value of a field, or of one within it, as in `reasoning.effort`."""
        name, _, inner = path.partition(".")
        value = self.fields.get(name)
        return value and decoded(mapping(value).get(inner) if inner else value)

    @cached_property
    def _settings(self) -> dict[str, Any]:
        """The settings of the output, wherever the seller keeps them."""
        holders = (self.fields, *(mapping(self.setting(name)) for name in _NESTED_SETTINGS if name in self.fields))
        return {name: decoded(holder[name]) for holder in holders for name in _OF_THE_OUTPUT.intersection(holder)}

    @property
    def output_limit(self) -> float | None:
        return positive(first_of(self._settings, _LIMITS))

    @property
    def style(self) -> Style:
        reasoning = [self._settings[name] for name in _REASONING if name in self._settings]
        return Style(positive(first_of(self._settings, _CHOICES)) or 1, hash(repr(reasoning)))

    @property
    def may_be_stored(self) -> bool:
        """True for the APIs in which a later request can continue this one by its response's id."""
        return "input" in self.fields or "thread" in self.fields

    @property
    def stored_content(self) -> list[Any]:
        """The references to content that the seller puts before the messages, such as a prompt template."""
        names = (*_STORED_CONTENT, "prompt") if "input" in self.fields else _STORED_CONTENT
        return [value for name in names if name in self.fields and (value := self.setting(name))]

    @cached_property
    def beside_messages(self) -> bytes:
        """All else that bears on the answer, in one order."""
        names = sorted(name for name in self.fields.keys() - _OF_DELIVERY if self.fields[name] is not self.messages)
        return msgspec.json.encode({name: self.fields[name] for name in names}, enc_hook=str)

    def length_before(self, index: int) -> int:
        """The bytes of the tools, the system text and the messages before this one."""
        return len(self.tools or "") + len(self.system or "") + sum(map(len, self.messages[:index]))

    def size_from(self, index: int) -> Size:
        return total_size(size_of_message(decoded(one)) for one in self.messages[index:])

    def size(self) -> Size:
        """The size of all that the model reads of this request."""
        schemas = [_as_json(self.fields[name]) for name in _SCHEMA_FIELDS if name in self.fields]
        sizes = [size_of_text(bytes(one).decode(errors="replace")) for one in (self.tools, *schemas) if one]
        sizes += [size_of_message(decoded(self.system))] if self.system else []
        reads_more = self.stored_content or self.continues or _REMOTE_TOOLS.search(self.tools or b"")
        return total_size([self.size_from(0), *sizes, Size(unmeasured=int(bool(reads_more)))])


def _as_json(value: Any) -> Raw:
    return value if isinstance(value, Raw) else Raw(msgspec.json.encode(value, enc_hook=str))


def decoded(value: Any) -> Any:
    """A field of `split_body`, or an item of one, in full."""
    return msgspec.json.decode(_as_json(value)) if isinstance(value, Raw | list | dict) else value
