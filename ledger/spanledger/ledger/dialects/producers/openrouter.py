"""OpenRouter Broadcast, in which the seller reports each request itself."""

from typing import Any

from spanledger.ledger.dialects.payloads.messages import as_text, read_request
from spanledger.ledger.dialects.payloads.responses import nanos_of
from spanledger.ledger.dialects.producers.conventions import Reader
from spanledger.ledger.dialects.values import NumberReader, boolean, dig, parsed
from spanledger.ledger.facts import ModelCallFact, Role
from spanledger.ledger.spans import Content, Message, SpanData

SERVICE = "openrouter"

_TYPE = "span.type"
_METADATA = ("span.metadata.", "trace.metadata.")


class OpenRouterBroadcast(Reader):
    scope = SERVICE
    cache_read_names = ("gen_ai.usage.input_tokens.cached", *Reader.cache_read_names)
    cache_write_names = ("gen_ai.usage.input_tokens.cache_write", *Reader.cache_write_names)
    reasoning_names = ("gen_ai.usage.output_tokens.reasoning", *Reader.reasoning_names)
    other_prefixes = _METADATA  # they repeat the counts, some by another tokenizer
    kind_name = _TYPE

    def role(self, span: SpanData) -> Role:
        return "chain" if self.is_free(span) else super().role(span)

    def is_free(self, span: SpanData) -> bool:
        """True for OpenRouter's attempts at each host and the spans that group requests, which look like calls."""
        return span.attributes.get(_TYPE) not in (None, "generation")

    def amend(self, span: SpanData, call: ModelCallFact, numbers: NumberReader) -> None:
        call.provider = SERVICE  # the span names the model's maker, but the bill is OpenRouter's
        call.charge_nanos = nanos_of(span.attributes.get("gen_ai.usage.total_cost"))
        if boolean(_of_generation(span, "is_byok")):
            # With the user's own key, OpenRouter charges its fee and the provider the rest.
            fee, rest = (nanos_of(_of_generation(span, name)) for name in ("usage", "byok_usage_inference"))
            call.charge_nanos = None if fee is None or rest is None else fee + rest
        elif not call.charge_nanos and not (call.request_model or "").endswith(":free"):
            call.charge_nanos = None  # the user may have their own key, with the metadata turned off

    def model_content(self, span: SpanData, call: ModelCallFact) -> Content:
        get = span.attributes.get
        text = as_text(dig(parsed(get("gen_ai.completion")), "completion"))
        return Content(read_request(dig(parsed(get("gen_ai.prompt")), "messages")), Message("ai", text))


def _of_generation(span: SpanData, name: str) -> Any:
    keys = (f"{prefix}openrouter_generation.{name}" for prefix in _METADATA)
    return next((span.attributes[key] for key in keys if key in span.attributes), None)
