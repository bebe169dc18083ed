"""Gemini CLI's spans and log records, and the log records of Qwen Code, which began as a copy of it."""

from collections.abc import Mapping
from typing import Any

from spanledger.ledger.dialects.payloads import gemini
from spanledger.ledger.dialects.producers.agent_logs import AgentLogs
from spanledger.ledger.dialects.producers.conventions import OPERATION, Reader
from spanledger.ledger.dialects.values import NumberReader, dig, length, mapping, mappings, parsed
from spanledger.ledger.facts import ModelCallFact, RecordKind, Role, ToolCallFact
from spanledger.ledger.spans import Content, Message, SpanData
from spanledger.ledger.text import label
from spanledger.ledger.usage_arithmetic import TOOL_PROMPT, UNKNOWN_TOOL, add_unit

SCOPE, QWEN_SCOPE = "gemini-cli", "qwen-code"

_ROLES: dict[str, Role] = {"llm_call": "model", "tool_call": "tool", "agent_call": "agent"}
_KINDS: dict[str, RecordKind] = {
    "user_prompt": "prompt",
    "api_request": "request",
    "api_response": "response",
    "api_error": "response",
    "tool_call": "tool",
}
_SELLERS = {"vertex-ai": "gcp.vertex_ai", "openai": "openai", "anthropic": "anthropic", "qwen-oauth": "qwen"}
_HOSTS_OF_LOGINS = {
    **dict.fromkeys(("oauth-personal", "cloud-shell", "compute-default-credentials"), "cloudcode-pa.googleapis.com"),
    "qwen-oauth": "portal.qwen.ai",
}


class GeminiCli(Reader):
    """Gemini CLI has operations of its own, and writes messages in Gemini's form."""

    tool_call_id_names = (*Reader.tool_call_id_names, "gen_ai.tool.call_id")
    operation_roles = Reader.operation_roles | _ROLES
    kind_name = OPERATION

    def amend(self, span: SpanData, call: ModelCallFact, numbers: NumberReader) -> None:
        call.provider = call.provider or "gcp.gemini"
        call.embedding = "embedding" in (call.request_model or "")

    def model_content(self, span: SpanData, call: ModelCallFact) -> Content:
        get = span.attributes.get
        prompt = gemini.read_contents(parsed(get("gen_ai.input.messages")))
        if prompt and isinstance(instructions := parsed(get("gen_ai.system_instructions")), str):
            prompt.insert(0, Message("system", instructions))
        return Content(prompt, _joined(_chunks_in(get("gen_ai.output.messages"))))

    def tool_call(self, span: SpanData) -> ToolCallFact:
        call = super().tool_call(span)
        call.call_id = call.call_id and call.call_id.removeprefix(f"{call.name}__")  # as the next request has it
        return call


class GeminiCliLogs(AgentLogs):
    """A sub-agent's records have prompt ids that say nothing of the user's prompt, so none is used."""

    name, kinds = SCOPE, _KINDS
    input_names = ("input_token_count",)
    output_names = ("output_token_count",)
    cache_read_names = ("cached_content_token_count",)
    reasoning_names = ("thoughts_token_count",)
    other_names = ("tool_token_count",)
    tool_names = ("function_name",)
    tool_call_id_names = ("call_id",)

    def variant(self, span: SpanData) -> str:
        return "logs"

    def agent(self, span: SpanData) -> object:
        role = span.attributes.get("role")
        return span.attributes.get("subagent_name") or (self.name if role in (None, "main") else role)

    def in_subagent(self, span: SpanData) -> bool:
        return self.agent(span) != self.name

    def amend(self, span: SpanData, call: ModelCallFact, numbers: NumberReader) -> None:
        super().amend(span, call, numbers)
        get, usage = span.attributes.get, call.usage
        login = str(get("auth_type"))
        call.provider = _SELLERS.get(login) or ("gcp.gemini" if self.name == SCOPE or login == "gemini" else None)
        call.host = _HOSTS_OF_LOGINS.get(login)
        call.response_id, call.finish_reason = label(get("response_id")), label(dig(get("finish_reasons"), -1))
        if usage.input and (of_tools := numbers.count(get("tool_token_count"))):
            usage.input += of_tools
            add_unit(usage, TOOL_PROMPT, of_tools)
        if usage.output and _may_have_searched(span):
            add_unit(usage, UNKNOWN_TOOL, 1)

    def model_content(self, span: SpanData, call: ModelCallFact) -> Content:
        get = span.attributes.get
        if span.record == "request":
            return Content(gemini.read_contents(parsed(get("request_text"))))
        if span.record == "response":
            return Content(result=self._answer(get("response_text")))
        return super().model_content(span, call)

    def _answer(self, text: object) -> Message | None:
        return _joined([mapping(dig(chunk, "candidates", 0, "content")) for chunk in _chunks_in(text)])

    def tool_message(self, span: SpanData) -> Message:
        return Message("tool", chars=length(span.attributes.get("content_length")))


class QwenCodeLogs(GeminiCliLogs):
    name, joins_its_trace = QWEN_SCOPE, True
    summaries = ("chat_compression", "arena_agent_completed", "arena_session_ended")

    def _answer(self, text: object) -> Message | None:
        return Message("ai", text) if isinstance(text, str) else None


def _may_have_searched(span: SpanData) -> bool:
    """A search is billed beside the tokens, and is one of the calls that the agent's own tools make."""
    answer = span.attributes.get("response_text")
    return "webSearchQueries" in str(answer) if answer else span.attributes.get("role") == "utility_tool"


def _chunks_in(value: object) -> list[Mapping[str, Any]]:
    answer = parsed(value)
    return mappings(answer if isinstance(answer, list) else [answer])


def _joined(chunks: list[Mapping[str, Any]]) -> Message | None:
    parts = [part for chunk in chunks for part in mappings(chunk.get("parts"))]
    return gemini.read_content({"role": "model", "parts": parts})[-1] if parts else None
