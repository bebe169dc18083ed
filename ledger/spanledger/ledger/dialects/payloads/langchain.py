"""LangChain's messages, as several producers serialise them and as the in-process glue sees them."""

from collections.abc import Mapping
from typing import Any

from spanledger.ledger.dialects.payloads.counts import counts_in, take_counts
from spanledger.ledger.dialects.payloads.messages import as_text, from_parts, new_messages, step_role, tool_request
from spanledger.ledger.dialects.payloads.responses import langchain_tier, langchain_usage, read_response
from spanledger.ledger.dialects.values import NumberReader, dig, mapping, mappings
from spanledger.ledger.facts import Reply
from spanledger.ledger.spans import Message, StepRole
from spanledger.ledger.text import label

MessageFields = Mapping[str, Any]


def fields_of(serialised: Any) -> MessageFields:
    """Returns a message's fields, without the wrapper that `dumpd` or `message_to_dict` puts around them."""
    outer = mapping(serialised)
    return mapping(outer.get("kwargs") or outer.get("data") or outer)


def role_of(fields: MessageFields) -> StepRole:
    return step_role(str(fields.get("role") or fields.get("type")).removesuffix("MessageChunk"))


def read_message(fields: MessageFields) -> list[Message]:
    role = role_of(fields)
    if role == "tool":
        call_id, name = label(fields.get("tool_call_id")), label(fields.get("name"))
        return [Message(role, as_text(fields.get("content")), tool_call_id=call_id, name=name)]
    messages = from_parts(role, fields.get("content"))
    if calls := mappings(fields.get("tool_calls")):
        messages[-1].tool_calls = [tool_request(call.get("id"), call.get("name"), call.get("args")) for call in calls]
    return messages


def read_request(serialised: Any) -> list[Message]:
    return new_messages([fields_of(message) for message in mappings(serialised)], role_of, read_message)


def read_reply(fields: MessageFields, numbers: NumberReader, llm_output: Any = None) -> Reply:
    """Returns what an AI message says of the call that produced it."""
    stated = mapping(fields.get("usage_metadata"))
    metadata = {**mapping(llm_output), **mapping(fields.get("response_metadata"))}
    # LangChain's own usage lacks much of the provider's, which the metadata may still hold.
    raw = {**metadata, "usage": metadata.get("usage") or metadata.get("token_usage"), "content": fields.get("content")}
    reply, usage = read_response(raw, NumberReader()), langchain_usage(stated, numbers)
    # Behind `ChatOpenAI`, a seller's reasoning may lie beside the output, which the total then shows.
    excess = take_counts(usage, counts_in("usage", {"total_tokens": stated.get("total_tokens")}))
    if (reply.usage.input, reply.usage.output) == (usage.input, usage.output):
        usage.cache_read = reply.usage.cache_read if usage.cache_read is None else usage.cache_read
    else:
        reply.unread = excess or None
        if (usage.input or 0) > (reply.usage.input or 0) > 0:
            reply.passes = None  # LangChain's usage may include them
    if reply.usage.units:
        usage.units = (usage.units or {}) | reply.usage.units
    usage.by_modality = reply.usage.by_modality
    reply.usage = usage
    reply.model = label(metadata.get("model_name")) or reply.model
    reply.service_tier = reply.service_tier or langchain_tier(stated)
    reply.cache_hit = is_replayed(stated)
    return reply


def is_replayed(usage: Mapping[str, Any]) -> bool:
    """True if LangChain's own cache answered. It leaves no other sign than this."""
    return usage.get("total_cost") == 0


def holds_messages(value: Any) -> bool:
    """Whether a value holds serialised AI messages. A callback handler has given each of their calls a span."""
    return isinstance(value, str) and ("usage_metadata" in value or "response_metadata" in value)


def first_generation(result: Any) -> MessageFields:
    """Returns the first message in a serialised `LLMResult`."""
    return fields_of(dig(result, "generations", 0, 0, "message"))
