"""LangChain's messages, as several producers serialise them and as the in-process glue sees them."""

from collections.abc import Mapping
from typing import Any

from spanledger.ledger.dialects.messages import as_text, from_parts, new_messages, step_role, tool_request
from spanledger.ledger.dialects.raw_usage import langchain_tier, langchain_usage
from spanledger.ledger.dialects.values import Figures, dig, mapping, mappings
from spanledger.ledger.facts import Reply
from spanledger.ledger.spans import Message, StepRole
from spanledger.ledger.text import label

Fields = Mapping[str, Any]


def fields_of(serialised: Any) -> Fields:
    """A message's fields, out of the wrapper that `dumpd` or `message_to_dict` puts around them."""
    outer = mapping(serialised)
    return mapping(outer.get("kwargs") or outer.get("data") or outer)


def role_of(fields: Fields) -> StepRole:
    return step_role(str(fields.get("role") or fields.get("type")).removesuffix("MessageChunk"))


def read_message(fields: Fields) -> list[Message]:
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


def read_reply(fields: Fields, figures: Figures, llm_output: Any = None) -> Reply:
    """What an AI message says of the call that produced it."""
    usage = mapping(fields.get("usage_metadata"))
    metadata = {**mapping(llm_output), **mapping(fields.get("response_metadata"))}
    fast = "fast" if dig(metadata, "usage", "speed") == "fast" else None
    tier = fast or metadata.get("service_tier") or dig(metadata, "usage", "service_tier") or langchain_tier(usage)
    return Reply(
        usage=langchain_usage(usage, figures),
        response_id=label(metadata.get("id")),
        model=label(metadata.get("model_name") or metadata.get("model")),
        finish_reason=label(metadata.get("finish_reason") or metadata.get("stop_reason")),
        service_tier=label(tier),
        cache_hit=usage.get("total_cost") == 0,  # the only sign that LangChain's own cache answered
    )


def first_generation(result: Any) -> Fields:
    """The message in a serialised `LLMResult`."""
    return fields_of(dig(result, "generations", 0, 0, "message"))
