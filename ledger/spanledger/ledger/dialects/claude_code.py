"""Claude Code, and the Claude Agent SDK, which runs it."""

from spanledger.ledger.dialects.convention import OPERATION, Reader
from spanledger.ledger.dialects.openinference import OpenInference
from spanledger.ledger.dialects.provider_tools import UNKNOWN_TOOL
from spanledger.ledger.dialects.values import NumberReader, flag
from spanledger.ledger.facts import ModelCallFact, Role, ToolCallFact
from spanledger.ledger.spans import SpanData
from spanledger.ledger.text import label
from spanledger.ledger.usage_arithmetic import add_unit

_ROLES: dict[str, Role] = {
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
    reports_cache = True

    def role(self, span: SpanData) -> Role:
        return _ROLES.get(span.name) or (super().role(span) if OPERATION in span.attributes else "chain")

    def failed(self, span: SpanData) -> bool:
        return super().failed(span) or flag(span.attributes.get("success")) is False

    def input_leaves_out_cache(self, span: SpanData) -> bool:
        return "input_tokens" in span.attributes

    def amend(self, span: SpanData, call: ModelCallFact, numbers: NumberReader) -> None:
        get = span.attributes.get
        call.provider = call.provider or "anthropic"
        call.request_model = label((call.request_model or str(get("model") or "")).removesuffix("[1m]"))
        call.ttft_ms = numbers.milliseconds(get("ttft_ms"))
        if (get("query_source_safe") or get("query_source")) == "web_search_tool" and call.usage.output:
            add_unit(call.usage, UNKNOWN_TOOL, 1)  # the span does not say how often it searched
        if call.usage.cache_write and (lifetime := get("cache_ttl")) in ("5m", "1h"):
            call.usage.cache_write_1h = call.usage.cache_write if lifetime == "1h" else 0

    def tool(self, span: SpanData) -> ToolCallFact:
        return ToolCallFact(label(span.attributes.get("tool_name")), label(span.attributes.get("tool_use_id")))


class OpenInferenceAgentSdk(OpenInference):
    """It sees no requests, and states each turn's total."""

    def amend(self, span: SpanData, call: ModelCallFact, numbers: NumberReader) -> None:
        super().amend(span, call, numbers)
        # Without a cost, the total is not the SDK's own. It adds up the counts with which each stream began.
        call.partial = "llm.cost.total" not in span.attributes
