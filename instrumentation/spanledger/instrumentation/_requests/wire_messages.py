"""The messages of requests and of whole answers, as each seller's API writes them."""

from collections.abc import Mapping
from typing import Any

from spanledger.ledger.dialects.payloads import gemini
from spanledger.ledger.dialects.payloads.messages import as_text, from_parts, read_message, tool_request, tool_result
from spanledger.ledger.dialects.values import dig, first_of, mapping, mappings
from spanledger.ledger.spans import Message
from spanledger.ledger.text import label

_BEDROCK_BLOCKS = {"toolUse": "tool_use", "toolResult": "tool_result", "reasoningContent": "reasoning"}
_BEDROCK_MEDIA = ("image", "document", "video", "audio")
_SAID_BY_THE_USER = ("text", "image", "audio", "video", "document")


def read_item(item: Any) -> list[Message]:
    """Reads one entry of a request's history, or of an answer's output."""
    if not isinstance(item, dict):
        return [Message("human", item if isinstance(item, str) else None)]
    if "parts" in item:
        return gemini.read_content(item)
    if "role" not in item:
        return _read_typed_item(item)
    if isinstance(blocks := item.get("content"), list):
        item = {**item, "content": list(map(_typed_block, blocks))}
    messages = read_message(item)
    if messages[-1].role == "tool":
        messages[-1].name = messages[-1].name or label(item.get("name") or item.get("tool_name"))
    return messages


def answer_in(body: Mapping[str, Any]) -> Message:
    """What the model says in a whole answer, or in one event of Gemini or Ollama. Only the first choice is read."""
    choice = mapping(dig(body, "choices", 0))
    turn = choice.get("message") or dig(body, "candidates", 0, "content") or dig(body, "output", "message")
    if turn := mapping(turn or body.get("message")):
        items = [{"role": "assistant", **turn}]
    elif text := choice.get("text") or body.get("content") or body.get("response"):
        items = [{"role": "assistant", "content": text}]
    else:
        items = list(map(dict, mappings(first_of(body, ("output", "steps")))))
    said = [message for item in items for message in read_item(item) if message.role != "tool"]
    return Message("ai", "".join(one.text or "" for one in said), [call for one in said for call in one.tool_calls])


def _read_typed_item(item: dict[str, Any]) -> list[Message]:
    """Reads an item of OpenAI's Responses or of Gemini's Interactions, where a tool's call or result stands alone."""
    kind = str(item.get("type"))
    if kind.endswith(("_output", "_result")) and "call_id" in item:
        return [tool_result(item)]
    if kind == "function_call" or (kind.endswith("_call") and "call_id" in item):
        arguments = first_of(item, ("arguments", "input", "action", "operation"))
        name = item.get("name") or kind.removesuffix("_call")
        return [Message("ai", None, [tool_request(item.get("call_id") or item.get("id"), name, arguments)])]
    if kind in _SAID_BY_THE_USER or kind == "user_input":
        return from_parts("human", item.get("content") or [item])
    return from_parts("ai", item.get("content")) if kind == "model_output" else [Message("ai")]


def _typed_block(block: Any) -> Any:
    """Gives a type to a block of Bedrock's, whose one key says what it is."""
    if not isinstance(block, dict) or len(block) != 1:
        return block
    ((key, body),) = block.items()
    if key == "json":
        return {"text": as_text(body)}
    if key in _BEDROCK_MEDIA:
        return {"type": key}
    if key not in _BEDROCK_BLOCKS or not isinstance(body, dict) or body.get("type") == "server_tool_use":
        return block
    results = [_typed_block(one) for one in mappings(body.get("content"))]
    return {**body, "type": _BEDROCK_BLOCKS[key], "id": body.get("toolUseId"), "content": results}
