"""Totals and steps from a LangGraph state, with no tracing."""

from collections.abc import Mapping
from typing import Any

from spanledger.ledger.dialects.payloads import langchain
from spanledger.ledger.dialects.stages.texts import storable_arguments
from spanledger.ledger.dialects.values import NumberReader
from spanledger.ledger.facts import Reply
from spanledger.ledger.figures import USAGE_COLUMNS, USAGE_PARTS
from spanledger.ledger.models import StateTrace
from spanledger.ledger.spans import Message
from spanledger.ledger.sums import Sums, add_up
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
    sums = add_up(map(_sums_of, replies)).stated()
    return StateTrace.model_validate(
        {
            "total_input_tokens": sums.input_tokens,
            "total_output_tokens": sums.output_tokens,
            **{name: sums[name] for name in ("total_tokens", *USAGE_PARTS, "llm_step_count")},
            "tool_call_count": sum(step["role"] == "tool" for step in steps),
            "steps": steps,
        }
    )


def _fields(message: Any) -> langchain.MessageFields:
    if isinstance(message, str):
        return {"content": message}
    if isinstance(message, tuple | list):
        return dict(zip(("role", "content"), message, strict=False))
    return langchain.fields_of(message) if isinstance(message, Mapping) else vars(message)


def _sums_of(reply: Reply) -> Sums:
    if reply.cache_hit:
        return Sums(cost_nanos=0)
    return Sums(llm_step_count=1, **{name: getattr(reply.usage, field) for name, field in USAGE_COLUMNS.items()})


def _answer(message: Message, reply: Reply) -> dict[str, Any]:
    sums = _sums_of(reply).stated()
    return {
        **{name: sums[name] for name in ("total_tokens", *USAGE_COLUMNS)},
        "finish_reason": reply.finish_reason,
        "model_name": reply.model,
        "tool_calls": [
            {"id": call.id, "name": call.name, "arguments": storable_arguments(call.arguments)}
            for call in message.tool_calls
        ],
    }
