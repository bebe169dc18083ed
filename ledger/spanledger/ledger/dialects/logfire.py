"""Logfire's instrumentation of the OpenAI and Anthropic clients."""

from spanledger.ledger.dialects.convention import Reader
from spanledger.ledger.dialects.responses import read_response
from spanledger.ledger.dialects.values import NumberReader, dig, mapping, parsed
from spanledger.ledger.facts import ModelCallFact, Reply
from spanledger.ledger.spans import SpanData
from spanledger.ledger.text import int_digest

_RAW_USAGE = "gen_ai.usage.raw"


class Logfire(Reader):
    other_names = (_RAW_USAGE, "logfire.json_schema", "response_data")
    reports_cache = True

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
