"""Gemini's own form of messages, which several producers pass on."""

from collections.abc import Mapping
from typing import Any

from spanledger.ledger.dialects.payloads.messages import from_parts, read_request, step_role, typed_part
from spanledger.ledger.dialects.values import mappings
from spanledger.ledger.spans import Message

_PART_TYPES = {
    **dict.fromkeys(("function_call", "functionCall"), "tool_call"),
    **dict.fromkeys(("function_response", "functionResponse"), "tool_result"),
    **dict.fromkeys(("inline_data", "inlineData"), "blob"),
    **dict.fromkeys(("file_data", "fileData"), "uri"),
}


def read_contents(contents: Any) -> list[Message]:
    return read_request(contents, read_content)


def read_content(turn: Mapping[str, Any]) -> list[Message]:
    return from_parts(step_role(turn.get("role")), [_typed(part) for part in mappings(turn.get("parts"))])


def _typed(part: Mapping[str, Any]) -> Mapping[str, Any]:
    return typed_part(part, _PART_TYPES) or ({"type": "reasoning"} if part.get("thought") else part)
