"""The Langfuse SDK."""

from collections.abc import Mapping
from typing import Any

from spanledger.ledger.dialects.payloads import langchain
from spanledger.ledger.dialects.payloads.counts import take_counts
from spanledger.ledger.dialects.payloads.messages import read_message, read_request
from spanledger.ledger.dialects.payloads.responses import read_response
from spanledger.ledger.dialects.producers.conventions import OPERATION, Reader
from spanledger.ledger.dialects.values import NumberReader, dig, mapping, mappings, parsed, positive
from spanledger.ledger.facts import ModelCallFact, Reply, Role, ToolCallFact, Usage
from spanledger.ledger.spans import Content, SpanData
from spanledger.ledger.text import label

TYPE = "langfuse.observation.type"

_OBSERVATION = "langfuse.observation."
_ROLES: dict[str, Role] = {"generation": "model", "embedding": "model", "tool": "tool", "agent": "agent"}


class Langfuse(Reader):
    scope = "langfuse-sdk"
    kind_name = TYPE
    answer_names = (*Reader.answer_names, f"{_OBSERVATION}output")

    def role(self, span: SpanData) -> Role:
        if TYPE not in span.attributes or OPERATION in span.attributes:
            return super().role(span)
        if _metadata(span, "is_langchain_root") and span.name in ("LangGraph", self.agent(span)):
            return "agent"
        return _ROLES.get(str(span.attributes[TYPE]), "chain")

    def agent(self, span: SpanData) -> object:
        return span.name if span.attributes.get(TYPE) == "agent" else _metadata(span, "lc_agent_name")

    def variant(self, span: SpanData) -> str:
        if f"{_OBSERVATION}metadata.ls_provider" in span.attributes:
            return "langchain"
        return "openai" if span.name.startswith("OpenAI-") else ""

    def amend(self, span: SpanData, call: ModelCallFact, numbers: NumberReader) -> None:
        from_the_wrapper = "openai" if span.name.startswith("OpenAI-") else None
        call.provider = call.provider or label(_metadata(span, "ls_provider")) or from_the_wrapper
        call.response_model = label(span.attributes.get(f"{_OBSERVATION}model.name")) or call.response_model
        call.request_model = call.request_model or label(_metadata(span, "ls_model_name"))
        call.embedding = call.embedding or span.attributes.get(TYPE) == "embedding"
        call.service_tier = call.service_tier or label(dig(_json(span, "model.parameters"), "service_tier"))

    def response(self, span: SpanData, numbers: NumberReader) -> Reply | None:
        details = mapping(_json(span, "usage_details"))
        if "input" in details or "output" in details:
            return _from_buckets(details, numbers)
        return read_response({"usage": details}, numbers) if details else None

    def repeats_its_calls(self, span: SpanData, value: Any) -> bool:
        if self.role(span) == "model":
            return True  # its usage has been read, and its output is a message
        return _metadata(span, "ls_integration") is not None and langchain.holds_messages(value)

    def model_content(self, span: SpanData, call: ModelCallFact) -> Content:
        request, answer = _json(span, "input"), _json(span, "output")
        if request is None and answer is None:
            return super().model_content(span, call)
        # LangChain's handler lists the definitions of tools as messages.
        history = [one for one in mappings(dig(request, "messages") or request) if not mapping(one.get("content"))]
        fields = mapping(answer) or {"content": answer or span.attributes.get(f"{_OBSERVATION}output")}
        return Content(read_request(history), read_message({**fields, "role": "assistant"})[-1])

    def tool_call(self, span: SpanData) -> ToolCallFact:
        return ToolCallFact(label(span.name), label(_metadata(span, "tool_call_id")))

    def tool_result(self, span: SpanData) -> object:
        output = _json(span, "output")
        is_message = "tool_call_id" in mapping(output)
        return output["content"] if is_message and "content" in output else span.attributes.get(f"{_OBSERVATION}output")


def _json(span: SpanData, name: str) -> Any:
    return parsed(span.attributes.get(_OBSERVATION + name))


def _metadata(span: SpanData, name: str) -> Any:
    value = span.attributes.get(f"{_OBSERVATION}metadata.{name}")
    return parsed(value) or value


def _from_buckets(details: Mapping[str, Any], numbers: NumberReader) -> Reply:
    """Reads Langfuse's own form, in which `input` and `output` leave out every `input_*` and `output_*` beside them."""
    counts = {f"usage.{key}": count for key, value in details.items() if (count := positive(value))}
    tier = next((tier for tier in ("priority", "flex") if f"input_{tier}" in details), None)
    usage = Usage(numbers.count(details.get("input")), numbers.count(details.get("output")))
    for side in ("input", "output"):
        prefix = f"usage.{side}_"
        parts = [key for key in counts if key.startswith(prefix) and not key.startswith(f"{prefix}priority")]
        if parts and getattr(usage, side) is not None:
            setattr(usage, side, getattr(usage, side) + sum(int(counts[key]) for key in parts))
        counts.pop(f"usage.{side}", None)
    counts = {key.replace(f"_{tier}", ""): count for key, count in counts.items() if not key.endswith(f"_{tier}")}
    anthropic = "cache_read_input_tokens" in details or "cache_creation_input_tokens" in details
    unread = take_counts(usage, counts, input_leaves_out_cache=anthropic)
    if usage.cache_read is None and any("cache" in key for key in details):
        usage.cache_read = 0
    return Reply(usage, service_tier=tier, unread=unread or None, cache_hit=langchain.is_replayed(details))
