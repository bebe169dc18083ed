"""Pydantic AI."""

from spanledger.ledger.dialects.convention import Reader, usage_names
from spanledger.ledger.spans import SpanData


class PydanticAi(Reader):
    cache_read_names = Reader.cache_read_names + usage_names(
        "details.cache_read_tokens", "details.cache_read_input_tokens", "details.cached_content_tokens"
    )
    cache_write_names = Reader.cache_write_names + usage_names(
        "details.cache_write_tokens", "details.cache_creation_input_tokens"
    )
    reasoning_names = Reader.reasoning_names + usage_names(
        "details.reasoning_tokens", "details.thinking_tokens", "details.thoughts_tokens"
    )
    session_names = ("pydantic_ai.root_conversation_id", *Reader.session_names)
    other_names = ("pydantic_ai.cache.established_tokens",)
    reports_cache = True
    totals_leave_out_subagents = True

    def tool_result(self, span: SpanData) -> object:
        older = span.attributes.get("tool_response")
        return super().tool_result(span) if older is None else older
