"""Pydantic AI, and Logfire's instrumentation of the OpenAI and Anthropic clients."""

from spanledger.ledger.dialects.payloads.responses import read_response
from spanledger.ledger.dialects.producers.conventions import Reader, usage_names
from spanledger.ledger.dialects.values import NumberReader, dig, mapping, parsed
from spanledger.ledger.facts import ModelCallFact, Reply
from spanledger.ledger.spans import SpanData
from spanledger.ledger.text import int_digest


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
    totals_leave_out_subagents = True

    def variant(self, span: SpanData) -> str:
        """Its client of OpenAI's API adds reasoning to the output only at the hosts that it knows to leave it out."""
        return "known host" if str(span.attributes.get("server.address")).endswith((".x.ai", ".googleapis.com")) else ""

    def tool_result(self, span: SpanData) -> object:
        older = span.attributes.get("tool_response")
        return super().tool_result(span) if older is None else older


_RAW_USAGE = "gen_ai.usage.raw"


class Logfire(Reader):
    response_names = (_RAW_USAGE,)
    other_names = (_RAW_USAGE, "logfire.json_schema", "response_data")

    def amend(self, span: SpanData, call: ModelCallFact, numbers: NumberReader) -> None:
        get = span.attributes.get
        # A stream is a span that ends as it opens, and a log record beside it with the answer.
        if get("logfire.span_type") == "log" or not (self.has_usage(span) or call.response_id or self.failed(span)):
            request = (span.origin.resource, span.parent_id, call.request_model, get("gen_ai.input.messages"))
            call.stream_key = int_digest(repr(request)) * (-1 if get("logfire.span_type") == "log" else 1)

    def response(self, span: SpanData, numbers: NumberReader) -> Reply | None:
        raw = mapping(
            parsed(span.attributes.get(_RAW_USAGE)) or dig(parsed(span.attributes.get("response_data")), "usage")
        )
        return read_response({"usage": raw}, numbers) if raw else None
