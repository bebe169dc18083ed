"""Google's Agent Development Kit, versions 1 and 2."""

from collections.abc import Mapping
from typing import Any

from spanledger.ledger.dialects import gemini
from spanledger.ledger.dialects.convention import Reader
from spanledger.ledger.dialects.messages import as_text
from spanledger.ledger.dialects.responses import read_response
from spanledger.ledger.dialects.values import NumberReader, dig, mapping, parsed
from spanledger.ledger.facts import ModelCallFact, Reply, Role
from spanledger.ledger.spans import Content, Message, SpanData

_OWN = "gcp.vertex.agent"


class Adk(Reader):
    session_names = (*Reader.session_names, f"{_OWN}.session_id")
    other_names = (f"{_OWN}.llm_response",)
    reports_cache = True
    totals_leave_out_subagents = True

    def role(self, span: SpanData) -> Role:
        if span.attributes.get("gen_ai.tool.name") == "(merged tools)":
            return "chain"  # a summary of parallel tools, which have spans of their own
        return "model" if span.name == "call_llm" else super().role(span)

    def amend(self, span: SpanData, call: ModelCallFact, numbers: NumberReader) -> None:
        if call.provider == _OWN:
            call.provider = None
        if span.name == "call_llm" or (span.origin.scope_version or "").startswith("1."):
            # Version 1 leaves thoughts out of the output, and has no cache attribute.
            call.partial = gemini.may_think(call.request_model or "gemini-")
            call.blind_to_cache_reads = call.blind_to_cache_writes = True

    def response(self, span: SpanData, numbers: NumberReader) -> Reply | None:
        body = _json(span, "llm_response")
        return read_response(body, numbers) if body.get("usage_metadata") else None

    def model_content(self, span: SpanData, call: ModelCallFact) -> Content:
        request, answer = _json(span, "llm_request"), mapping(_json(span, "llm_response").get("content"))
        if not request and not answer:
            return super().model_content(span, call)
        prompt = gemini.read_contents(request.get("contents"))
        if instruction := as_text(dig(request, "config", "system_instruction")):
            prompt.insert(0, Message("system", instruction))
        return Content(prompt, gemini.read_content({**answer, "role": "model"})[-1] if answer else None)

    def tool_result(self, span: SpanData) -> object:
        return _json(span, "tool_response") or super().tool_result(span)


def _json(span: SpanData, name: str) -> Mapping[str, Any]:
    return mapping(parsed(span.attributes.get(f"{_OWN}.{name}")))
