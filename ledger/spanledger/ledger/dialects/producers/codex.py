"""Codex's log records and spans. Only the records name the model and the tier, so spans alone have no price."""

import re

from spanledger.ledger.dialects.producers.agent_logs import AgentLogs
from spanledger.ledger.dialects.producers.conventions import Reader
from spanledger.ledger.dialects.values import NumberReader, boolean, positive
from spanledger.ledger.facts import ModelCallFact, RecordKind, Role
from spanledger.ledger.spans import Attributes, SpanData
from spanledger.ledger.text import label

NAME, LOG_SCOPE = "codex", "codex_otel"

_KINDS: dict[str, RecordKind] = {"conversation_starts": "start", "user_prompt": "prompt", "tool_result": "tool"}
_HOSTED_TOOL = re.compile(r"response\.(?!mcp)\w+_call\.completed")
_ABOVE_A_CALL = re.compile(
    r"turn/|op\.dispatch\.|codex\.turn_input|session_task\.|run_turn$|(try_)?run_sampling_request$|receiving_stream$"
)


def wrote_span(attributes: Attributes) -> bool:
    """The scope's name differs with the front end, but each span names the module that it comes from."""
    return str(attributes.get("target")).startswith("codex_")


class Codex(Reader):
    scope = NAME
    reasoning_names = ("codex.usage.reasoning_output_tokens", *Reader.reasoning_names)
    session_names = ("conversation.id", *Reader.session_names)

    def role(self, span: SpanData) -> Role:
        return "model" if self.has_usage(span) else "other"

    def is_noise(self, span: SpanData) -> bool:
        """Codex makes hundreds of spans for a call, and a conversation's traces are settled together."""
        return not (_ABOVE_A_CALL.match(span.name) or any("usage" in key for key in span.attributes))


class CodexLogs(AgentLogs):
    name = scope = NAME
    kinds = _KINDS
    summaries = ("turn_cost",)
    input_names = ("input_token_count",)
    output_names = ("output_token_count",)
    cache_read_names = ("cached_token_count",)
    cache_write_names = ("cache_write_token_count",)
    reasoning_names = ("reasoning_token_count",)
    other_names = ("tool_token_count",)  # it is the total
    session_names = ("conversation.id",)
    tool_names = ("tool_name",)
    tool_call_id_names = ("call_id",)

    def kind(self, span: SpanData) -> RecordKind | None:
        get, event = span.attributes.get, self.event(span)
        if event in ("api_request", "websocket_request"):
            if "responses" not in (endpoint := str(get("endpoint", "responses"))):
                return None
            # Compaction has an endpoint of its own, whose usage is in no record.
            return "call" if self.failed(span) or "compact" in endpoint else "request"
        if event != "sse_event":
            return super().kind(span)
        if _HOSTED_TOOL.fullmatch(str(get("event.kind"))):
            return "hosted_tool"
        if get("event.kind") != "response.completed" or not (self.has_usage(span) or self.failed(span)):
            return None
        is_warm_up = {str(get(key)) for key in self.usage_keys} == {"0"}
        return "empty_response" if is_warm_up else "response"

    def duration_ms(self, span: SpanData) -> float:
        return super().duration_ms(span) or positive(span.attributes.get("ttft_ms")) or 0

    def failed(self, span: SpanData) -> bool:
        get = span.attributes.get
        is_refused = (positive(get("http.response.status_code")) or 0) >= 400
        return is_refused or bool(get("error.message")) or boolean(get("success")) is False

    def amend(self, span: SpanData, call: ModelCallFact, numbers: NumberReader) -> None:
        super().amend(span, call, numbers)
        get = span.attributes.get
        call.provider = label(get("provider_name")) if span.record == "start" else "openai"
        if "chatgpt" in str(get("auth_mode")).lower():
            call.host = "chatgpt.com"
        if span.record == "response" and self.failed(span):
            call.may_be_billed = True  # the request was accepted, whatever the message says

    def tool_result(self, span: SpanData) -> object:
        return span.attributes.get("output")
