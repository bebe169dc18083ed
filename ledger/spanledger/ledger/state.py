"""Totals and steps from a LangGraph state, with no tracing."""

from collections.abc import Mapping
from typing import Any

from spanledger.ledger.accounting.calls.call import NOTHING
from spanledger.ledger.dialects import langchain_messages as langchain
from spanledger.ledger.dialects.reading import plain
from spanledger.ledger.dialects.values import NumberReader
from spanledger.ledger.facts import Reply
from spanledger.ledger.figures import USAGE_PARTS, total
from spanledger.ledger.models import StateTrace
from spanledger.ledger.spans import Message
from spanledger.ledger.text import PREVIEW_CHARS, storable


def extract_full_trace_from_state(state: Any) -> StateTrace:
    """`state` is what `invoke` returns, or a snapshot from `get_state`.

    For one agent on a fresh thread this equals the ledger's row, but for a system prompt that the agent adds outside
    its state. A state also holds earlier turns, and lacks sub-agents' calls.
    """
    values = state if isinstance(state, Mapping) else getattr(state, "values", None) or getattr(state, "value", state)
    history = (values.get("messages") if isinstance(values, Mapping) else getattr(values, "messages", None)) or ()
    steps: list[dict[str, Any]] = []
    replies: list[Reply] = []
    for fields in map(_fields, history):
        for message in langchain.read_message(fields):
            step: dict[str, Any] = {"step_index": len(steps), "role": message.role}
            text = storable(message.text) if message.text else None
            if message.role == "tool":
                step.update(
                    name=message.name, tool_call_id=message.tool_call_id, content_preview=text and text[:PREVIEW_CHARS]
                )
            elif message.role == "ai":
                replies.append(langchain.read_reply(fields, NumberReader()))
                step.update(_answer(message, replies[-1]), content=text)
            else:
                step["content"] = text
            steps.append(step)
    billed = [reply.usage for reply in replies if not reply.cache_hit]
    usages = billed or ([NOTHING] if replies else [])
    input_tokens, output_tokens = total(*(one.input for one in usages)), total(*(one.output for one in usages))
    return StateTrace.model_validate(
        {
            "total_input_tokens": input_tokens,
            "total_output_tokens": output_tokens,
            "total_tokens": total(input_tokens, output_tokens),
            **{name: total(*(getattr(one, field) for one in usages)) for name, field in USAGE_PARTS.items()},
            "llm_step_count": len(billed),
            "tool_call_count": sum(step["role"] == "tool" for step in steps),
            "steps": steps,
        }
    )


def _fields(message: Any) -> langchain.Fields:
    if isinstance(message, str):
        return {"content": message}
    if isinstance(message, tuple | list):
        return dict(zip(("role", "content"), message, strict=False))
    return langchain.fields_of(message) if isinstance(message, Mapping) else vars(message)


def _answer(message: Message, reply: Reply) -> dict[str, Any]:
    usage = NOTHING if reply.cache_hit else reply.usage
    return {
        "input_tokens": usage.input,
        "output_tokens": usage.output,
        "total_tokens": total(usage.input, usage.output),
        "cached_input_tokens": usage.cache_read,
        "reasoning_tokens": usage.reasoning,
        "finish_reason": reply.finish_reason,
        "model_name": reply.model,
        "tool_calls": [
            {"id": call.id, "name": call.name, "arguments": plain(call.arguments)} for call in message.tool_calls
        ],
    }
