"""Claude Code's spans and log records. The Claude Agent SDK emits the same."""

from spanledger.ledger.dialects.producers.agent_logs import AgentLogs, logged_message
from spanledger.ledger.dialects.producers.conventions import OPERATION, Reader
from spanledger.ledger.dialects.values import NumberReader, boolean, length, positive
from spanledger.ledger.facts import ModelCallFact, RecordKind, Role
from spanledger.ledger.spans import Content, Message, SpanData
from spanledger.ledger.text import label
from spanledger.ledger.usage_arithmetic import UNKNOWN_TOOL, add_unit

SCOPE = "com.anthropic.claude_code"

_ROLES: dict[str, Role] = {
    "claude_code.llm_request": "model",
    "claude_code.tool": "tool",
    "claude_code.interaction": "agent",
}
_KINDS: dict[str, RecordKind] = {
    "user_prompt": "prompt",
    "api_request": "call",
    "api_error": "call",
    "assistant_response": "answer",
    "tool_result": "tool",
}
_SELLERS = {"bedrock": "aws.bedrock", "vertex": "gcp.vertex_ai", "foundry": "azure"}


class ClaudeCode(Reader):
    input_names = ("input_tokens", *Reader.input_names)
    output_names = ("output_tokens", *Reader.output_names)
    cache_read_names = ("cache_read_tokens", *Reader.cache_read_names)
    cache_write_names = ("cache_creation_tokens", *Reader.cache_write_names)
    other_names = ("result_tokens",)
    session_names = ("session.id", "gen_ai.conversation.id")  # a sub-agent has a conversation id of its own
    tool_names = ("tool_name",)
    tool_call_id_names = ("tool_use_id",)

    def role(self, span: SpanData) -> Role:
        return _ROLES.get(span.name) or (super().role(span) if OPERATION in span.attributes else "chain")

    def in_subagent(self, span: SpanData) -> bool:
        return "agent_id" in span.attributes

    def failed(self, span: SpanData) -> bool:
        return super().failed(span) or boolean(span.attributes.get("success")) is False

    def variant(self, span: SpanData) -> str:
        return "own names" if "input_tokens" in span.attributes else ""

    def amend(self, span: SpanData, call: ModelCallFact, numbers: NumberReader) -> None:
        get = span.attributes.get
        seller = _SELLERS.get(str(get("anthropic.provider")))
        call.provider = seller or call.provider or "anthropic"
        # Only a login names an account. The records do not say whether that is a subscription or the Console's.
        if get("user.account_uuid") and not seller:
            call.host = "claude.ai"
        call.request_model = label((call.request_model or str(get("model") or "")).removesuffix("[1m]"))
        call.request_id, call.ttft_ms = label(get("request_id")), numbers.milliseconds(get("ttft_ms"))
        if (get("query_source_safe") or get("query_source")) == "web_search_tool" and call.usage.output:
            add_unit(call.usage, UNKNOWN_TOOL, 1)  # it does not say how often it searched
        if call.usage.cache_write and call.usage.cache_write_1h is None and get("cache_ttl") in ("5m", "1h"):
            call.usage.cache_write_1h = call.usage.cache_write if get("cache_ttl") == "1h" else 0
        # `attempt` counts the retries after an HTTP error, and begins again after a stream that broke.
        sent = sum(event.name == "gen_ai.request.attempt" for event in span.events)
        if call.usage.input is not None and sent > (positive(get("attempt")) or sent):
            call.folds_broken_stream = call.adds_up_requests = True


class ClaudeCodeLogs(AgentLogs, ClaudeCode):
    name, kinds = "claude-code", _KINDS
    prompt_id_name, joins_its_trace = "prompt.id", True
    cache_write_1h_names = ("cache_creation_1h_tokens",)

    def agent(self, span: SpanData) -> object:
        return span.attributes.get("agent.name") or ("subagent" if self.in_subagent(span) else self.name)

    def failed(self, span: SpanData) -> bool:
        return super().failed(span) or span.attributes.get("request_status") in ("failed", "cancelled")

    def error(self, span: SpanData) -> tuple[object, object]:
        kind, message = super().error(span)
        return "Cancelled" if span.attributes.get("request_status") == "cancelled" else kind, message

    def amend(self, span: SpanData, call: ModelCallFact, numbers: NumberReader) -> None:
        AgentLogs.amend(self, span, call, numbers)
        ClaudeCode.amend(self, span, call, numbers)

    def model_content(self, span: SpanData, call: ModelCallFact) -> Content:
        if span.record == "answer":
            return Content(result=logged_message("ai", span, "response"))
        return super().model_content(span, call)

    def tool_message(self, span: SpanData) -> Message:
        error = span.attributes.get("error")
        size = length(span.attributes.get("tool_result_size_bytes"))
        return Message("tool", error if isinstance(error, str) else None, chars=size)
