"""LiteLLM's `otel` callback, in the SDK and in the proxy."""

import re
from typing import Any

from spanledger.ledger.dialects.payloads.responses import read_response
from spanledger.ledger.dialects.producers.conventions import OPERATION, Reader
from spanledger.ledger.dialects.values import NumberReader, boolean, mapping, parsed_repr, positive
from spanledger.ledger.facts import ModelCallFact, Reply, Role
from spanledger.ledger.spans import SpanData
from spanledger.ledger.text import label
from spanledger.ledger.usage_arithmetic import UNKNOWN_TOOL, add_unit

CALL_ID = "litellm.call_id"

_USAGE_OBJECT = "metadata.usage_object"
_RAW_SPAN = "raw_gen_ai_request"
_REQUEST_TYPE = "llm.request.type"
_STRUCTURES = ("usage", "usageMetadata", "content", "output", "candidates", "tool_usage")
_NO_MODEL_CALL = re.compile(r"mcp|tool|file|batch|vector_store|retrieve|get_|list_|delete|cancel|moderation")


class LiteLlm(Reader):
    scope = "litellm"
    response_names = (_USAGE_OBJECT,)
    other_names = (_USAGE_OBJECT, "hidden_params")
    estimates_cost = True
    estimates_tokens = True

    def role(self, span: SpanData) -> Role:
        if span.name == _RAW_SPAN:
            return "model"
        operation = span.attributes.get(_REQUEST_TYPE) or span.attributes.get(OPERATION)
        if not operation or _is_on_the_callers_span(span):
            return "chain" if operation else "other"
        if span.attributes.get(OPERATION) in ("execute_tool", "invoke_agent"):
            return super().role(span)
        return "chain" if _NO_MODEL_CALL.search(str(operation)) else "model"

    def amend(self, span: SpanData, call: ModelCallFact, numbers: NumberReader) -> None:
        get = span.attributes.get
        call.embedding = call.embedding or "embedding" in str(get(_REQUEST_TYPE))
        call.cache_hit = call.cache_hit or bool(boolean(get("litellm.cache_hit")))
        if positive(get("litellm.cost.tool_usage")):  # the newer exporter shows searches only in its estimate
            add_unit(call.usage, UNKNOWN_TOOL, 1)
        if span.name == _RAW_SPAN:
            call.provider = label(next((key.split(".")[1] for key in span.attributes if key.startswith("llm.")), None))

    def declared_total(self, span: SpanData, numbers: NumberReader) -> ModelCallFact | None:
        if total := super().declared_total(span, numbers):
            total.partial = _is_on_the_callers_span(span)  # that span keeps only one call's figures
        return total

    def response(self, span: SpanData, numbers: NumberReader) -> Reply | None:
        if span.name == _RAW_SPAN:
            fields = {key.split(".", 2)[-1]: value for key, value in span.attributes.items() if key.startswith("llm.")}
            body = {key: parsed_repr(value) if key in _STRUCTURES else value for key, value in fields.items()}
            return read_response({key: value for key, value in body.items() if value != ""}, numbers)
        raw = None if _is_on_the_callers_span(span) else mapping(parsed_repr(span.attributes.get(_USAGE_OBJECT)))
        return read_response({"usage": raw}, numbers) if raw else None

    def repeats_its_calls(self, span: SpanData, value: Any) -> bool:
        return span.name == _RAW_SPAN


def _is_on_the_callers_span(span: SpanData) -> bool:
    """True if LiteLLM wrote on an application's span. Inside one, it opens no span of its own."""
    return not span.origin.scope.startswith("litellm") and span.origin.scope != "" and span.name != "litellm_request"
