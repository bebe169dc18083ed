"""Gemini's own forms, which several producers pass on: its messages, and an output count without the thoughts."""

import re
from collections.abc import Mapping
from typing import Any

from spanledger.ledger.dialects.payloads.messages import from_parts, read_request, step_role, typed_part
from spanledger.ledger.dialects.values import mappings
from spanledger.ledger.facts import ModelCallFact
from spanledger.ledger.spans import Message

_THINKING_MODEL = re.compile(r"gemini-(?!1\.|2\.0-flash(?!-thinking)|embedding)", re.IGNORECASE)
_PART_TYPES = {
    **dict.fromkeys(("function_call", "functionCall"), "tool_call"),
    **dict.fromkeys(("function_response", "functionResponse"), "tool_result"),
    **dict.fromkeys(("inline_data", "inlineData"), "blob"),
}


def may_think(model_name: str | None) -> bool:
    return bool(_THINKING_MODEL.search(model_name or ""))


def add_thoughts(call: ModelCallFact, *, has_total: bool = False, reports_thoughts: bool = False) -> None:
    """Adds thoughts to an output that is Gemini's count of the answer alone. A total itself shows what is missing."""
    usage = call.usage
    if usage.output is None or not may_think(call.response_model or call.request_model):
        return
    if usage.reasoning is not None:
        usage.output += usage.reasoning
    elif not (has_total or reports_thoughts):
        call.partial = True


def read_contents(contents: Any) -> list[Message]:
    return read_request(contents, read_content)


def read_content(turn: Mapping[str, Any]) -> list[Message]:
    return from_parts(step_role(turn.get("role")), [_typed(part) for part in mappings(turn.get("parts"))])


def _typed(part: Mapping[str, Any]) -> Mapping[str, Any]:
    return typed_part(part, _PART_TYPES) or ({"type": "reasoning"} if part.get("thought") else part)
