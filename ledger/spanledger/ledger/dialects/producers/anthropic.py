"""The spans that Anthropic's Python SDK and Claude Code emit by themselves, and the Claude Agent SDK."""

from spanledger.ledger.dialects.producers.conventions import OPERATION, Reader
from spanledger.ledger.dialects.producers.openinference import OpenInference
from spanledger.ledger.dialects.values import NumberReader, boolean
from spanledger.ledger.facts import RANK_PROVIDER_SDK, ExtraPass, ModelCallFact, Role, ToolCallFact, Usage
from spanledger.ledger.spans import SpanData
from spanledger.ledger.text import label
from spanledger.ledger.usage_arithmetic import UNKNOWN_TOOL, add_unit

_COMPACTION = "anthropic.usage.compaction."


class AnthropicSdk(Reader):
    cache_write_1h_names = ("anthropic.usage.cache_creation.ephemeral_1h_input_tokens",)
    other_names = (f"{_COMPACTION}input_tokens", f"{_COMPACTION}output_tokens")

    def role(self, span: SpanData) -> Role:
        # Token counting and other free requests name a model, but no operation.
        return super().role(span) if OPERATION in span.attributes else "other"

    def is_free(self, span: SpanData) -> bool:
        return OPERATION not in span.attributes

    def amend(self, span: SpanData, call: ModelCallFact, numbers: NumberReader) -> None:
        call.rank = RANK_PROVIDER_SDK
        call.service_tier = call.service_tier or label(span.attributes.get("anthropic.response.service_tier"))
        if compacted := numbers.count(span.attributes.get(f"{_COMPACTION}input_tokens")):
            output = numbers.count(span.attributes.get(f"{_COMPACTION}output_tokens"))
            call.passes = (ExtraPass("compaction", Usage(compacted, output)),)


_CLAUDE_CODE_ROLES: dict[str, Role] = {
    "claude_code.llm_request": "model",
    "claude_code.tool": "tool",
    "claude_code.interaction": "agent",
}


class ClaudeCode(Reader):
    input_names = ("input_tokens", *Reader.input_names)
    output_names = ("output_tokens", *Reader.output_names)
    cache_read_names = ("cache_read_tokens", *Reader.cache_read_names)
    cache_write_names = ("cache_creation_tokens", *Reader.cache_write_names)
    other_names = ("result_tokens",)

    def role(self, span: SpanData) -> Role:
        return _CLAUDE_CODE_ROLES.get(span.name) or (super().role(span) if OPERATION in span.attributes else "chain")

    def failed(self, span: SpanData) -> bool:
        return super().failed(span) or boolean(span.attributes.get("success")) is False

    def variant(self, span: SpanData) -> str:
        return "own names" if "input_tokens" in span.attributes else ""

    def amend(self, span: SpanData, call: ModelCallFact, numbers: NumberReader) -> None:
        get = span.attributes.get
        call.provider = call.provider or "anthropic"
        call.request_model = label((call.request_model or str(get("model") or "")).removesuffix("[1m]"))
        call.ttft_ms = numbers.milliseconds(get("ttft_ms"))
        if (get("query_source_safe") or get("query_source")) == "web_search_tool" and call.usage.output:
            add_unit(call.usage, UNKNOWN_TOOL, 1)  # the span does not say how often it searched
        if call.usage.cache_write and (lifetime := get("cache_ttl")) in ("5m", "1h"):
            call.usage.cache_write_1h = call.usage.cache_write if lifetime == "1h" else 0

    def tool_call(self, span: SpanData) -> ToolCallFact:
        return ToolCallFact(label(span.attributes.get("tool_name")), label(span.attributes.get("tool_use_id")))


class OpenInferenceAgentSdk(OpenInference):
    """OpenInference's instrumentor of the Claude Agent SDK. It sees no requests, and states each turn's total."""

    def amend(self, span: SpanData, call: ModelCallFact, numbers: NumberReader) -> None:
        super().amend(span, call, numbers)
        # Without a cost, the total is not the SDK's own. It adds up the counts with which each stream began.
        call.partial = "llm.cost.total" not in span.attributes
