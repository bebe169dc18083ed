"""Reading messages, in the formats that several producers share."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from spanledger.ledger.dialects.payloads.provider_tools import unit_of_part
from spanledger.ledger.dialects.values import mapping, mappings, parsed_or_text
from spanledger.ledger.spans import Message, StepRole, ToolRequest
from spanledger.ledger.text import label

T = TypeVar("T")

_ROLES: dict[str, StepRole] = {
    "system": "system",
    "developer": "system",
    "assistant": "ai",
    "ai": "ai",
    "model": "ai",
    "tool": "tool",
    "function": "tool",
}
_TEXT_PARTS = (None, "text", "input_text", "output_text")
_TOOL_REQUEST_PARTS = ("tool_call", "tool-call", "tool_use", "function_call")
_TOOL_RESULT_PARTS = ("tool_call_response", "tool-result", "tool_result")
_MEDIA_PARTS = (
    *("blob", "file", "input_file", "uri", "document", "audio", "input_audio", "video"),
    *("image", "image_url", "input_image", "computer_screenshot"),
)
_ENCODED_MEDIA = re.compile(r'("(?:data|bytes|blob|url|image_url)": )"(?:data:[\w/+.-]+;base64,)?[\w+/=-]{200,}"')


def step_role(role: object) -> StepRole:
    return _ROLES.get(role.lower(), "human") if isinstance(role, str) else "human"


def new_messages(
    history: Sequence[T], role_of: Callable[[T], StepRole], read: Callable[[T], Iterable[Message]]
) -> list[Message]:
    """Reads a request's leading system messages and all after its last answer. The history between is never read."""
    head, tail = new_positions(len(history), lambda position: role_of(history[position]))
    messages = []
    for position in (*range(head), *range(tail, len(history))):
        for message in read(history[position]):
            message.position = position
            messages.append(message)
    return messages


def new_positions(count: int, role_at: Callable[[int], StepRole]) -> tuple[int, int]:
    """Where a request's leading system messages end, and where the messages after its last answer begin."""
    head, tail = 0, count
    while head < count and role_at(head) == "system":
        head += 1
    while tail > head and role_at(tail - 1) != "ai":
        tail -= 1
    return head, tail


def as_text(value: Any) -> str | None:
    """Returns a tool's result as text, whatever its type."""
    if value is None or isinstance(value, str):
        return value
    parts = [value] if mapping(value).get("type") == "computer_screenshot" else mappings(value)
    if parts and all(part.get("type") in _MEDIA_PARTS or ("text" in part and len(part) <= 3) for part in parts):
        return from_parts("tool", parts)[0].text
    try:
        return _ENCODED_MEDIA.sub(r'\1"[blob]"', json.dumps(value, ensure_ascii=False, default=str))
    except (TypeError, ValueError, RecursionError):
        return None


def tool_request(call_id: object, name: object, arguments: Any) -> ToolRequest:
    return ToolRequest(label(call_id), label(name), parsed_or_text(arguments))


def from_parts(role: StepRole, content: Any) -> list[Message]:
    """Read content as a string or as typed parts. Each tool result in it becomes a message of its own."""
    if isinstance(content, str):
        return [Message(role, content)]
    if (text := _only_text(content)) is not None:
        return [Message(role, text)]
    texts: list[str] = []
    requests: list[ToolRequest] = []
    results: list[Message] = []
    provider_tools: list[str] = []
    for item in content if isinstance(content, (list, tuple)) else ():
        part = {"text": item} if isinstance(item, str) else mapping(item)
        kind = part.get("type")
        if kind in _TEXT_PARTS:
            if isinstance(text := part.get("content", part.get("text")), str):
                texts.append(text)
        elif role == "ai" and (unit := unit_of_part(part)):
            provider_tools.append(unit)
        elif kind in _TOOL_REQUEST_PARTS:
            name = part.get("name") or part.get("toolName")
            requests.append(tool_request(_call_id(part), name, _first(part, "arguments", "input", "args")))
        elif kind in _TOOL_RESULT_PARTS:
            results.append(tool_result(part))
        elif kind in _MEDIA_PARTS:
            texts.append(f"[{label(part.get('modality')) or kind}]")
    if results and not texts and not requests and not provider_tools:
        return results
    return [*results, Message(role, "".join(texts), requests, provider_tools=provider_tools)]


def typed_part(part: Mapping[str, Any], types: Mapping[str, str], id_key: str = "id") -> Mapping[str, Any] | None:
    """Rewrites a part whose type is its key, as in `{"toolUse": {...}}`, into the form that `from_parts` reads."""
    for key, kind in types.items():
        if body := mapping(part.get(key)):
            return {**body, "type": kind, "id": body.get(id_key)}
    return None


def _only_text(parts: Any) -> str | None:
    """Returns the text of a message that is one part of text. Most are, and need no sorting of parts."""
    if type(parts) is list and len(parts) == 1 and type(part := parts[0]) is dict and part.get("type") == "text":
        return text if type(text := part.get("content", part.get("text"))) is str else None
    return None


def read_message(message: Mapping[str, Any]) -> list[Message]:
    """Reads a `{role, parts}` or `{role, content}` message."""
    messages = from_parts(step_role(message.get("role")), message.get("parts", message.get("content")))
    if "tool_call_id" not in message and "tool_calls" not in message:
        return messages
    last = messages[-1]
    last.tool_call_id = last.tool_call_id or label(message.get("tool_call_id"))
    if not last.tool_calls and (calls := mappings(message.get("tool_calls"))):  # as OpenAI and LangChain write them
        named = [(call.get("id"), mapping(call.get("function")) or call) for call in calls]
        last.tool_calls = [tool_request(id, one.get("name"), _first(one, "arguments", "args")) for id, one in named]
    return messages


def read_request(history: Any, read: Callable[[Mapping[str, Any]], list[Message]] = read_message) -> list[Message]:
    messages = mappings(history)
    if len(messages) == 1:
        return [] if _role_of(messages[0]) == "ai" else read(messages[0])
    return new_messages(messages, _role_of, read)


def _role_of(message: Mapping[str, Any]) -> StepRole:
    return step_role(message.get("role"))


def tool_result(part: Mapping[str, Any]) -> Message:
    result = _first(part, "response", "result", "output", "content")
    if mapping(result).keys() == {"type", "value"}:
        result = result["value"]
    name = label(part.get("name") or part.get("toolName"))
    failed = (
        bool(part.get("is_error")) or part.get("status") in ("error", "failed") or list(mapping(result)) == ["error"]
    )
    return Message("tool", as_text(result), tool_call_id=label(_call_id(part)), name=name, failed=failed)


def _call_id(part: Mapping[str, Any]) -> Any:
    return _first(part, "call_id", "id", "toolCallId", "tool_use_id")


def _first(part: Mapping[str, Any], *keys: str) -> Any:
    return next((part[key] for key in keys if key in part), None)
