"""Google's Agent Development Kit, versions 1 and 2."""

import re
from collections.abc import Mapping
from typing import Any

from spanledger.ledger.dialects.convention import Reader, adopt
from spanledger.ledger.dialects.messages import as_text, from_parts, new_messages, step_role
from spanledger.ledger.dialects.raw_usage import gemini_usage
from spanledger.ledger.dialects.values import Figures, dig, mapping, mappings, parsed
from spanledger.ledger.facts import Model, Reply, Role
from spanledger.ledger.spans import Content, Message, SpanData
from spanledger.ledger.text import label

_OWN = "gcp.vertex.agent"
_THINKING_MODEL = re.compile(r"gemini-(?!1\.|2\.0-flash(?!-thinking))", re.IGNORECASE)


class Adk(Reader):
    reports_cache = True
    totals_leave_out_subagents = True

    def role(self, span: SpanData) -> Role:
        if span.attributes.get("gen_ai.tool.name") == "(merged tools)":
            return "chain"  # a summary of parallel tools, which have spans of their own
        return "model" if span.name == "call_llm" else super().role(span)

    def session(self, span: SpanData) -> object:
        return super().session(span) or span.attributes.get(f"{_OWN}.session_id")

    def model(self, span: SpanData, figures: Figures) -> Model:
        model = super().model(span, figures)
        if model.provider == _OWN:
            model.provider = None
        if span.name == "call_llm" or (span.origin.scope_version or "").startswith("1."):
            # Version 1 leaves thoughts out of the output, and has no cache attribute.
            model.partial = bool(_THINKING_MODEL.search(model.request_model or "gemini-"))
            model.blind_to_cache_reads = model.blind_to_cache_writes = True
            response = _json(span, "llm_response")
            if raw := mapping(response.get("usage_metadata")):
                adopt(model, Reply(gemini_usage(raw, figures), model=label(response.get("model_version"))))
        return model

    def model_content(self, span: SpanData, model: Model) -> Content:
        request, answer = _json(span, "llm_request"), mapping(_json(span, "llm_response").get("content"))
        if not request and not answer:
            return super().model_content(span, model)
        prompt = new_messages(mappings(request.get("contents")), lambda turn: step_role(turn.get("role")), _read)
        if instruction := as_text(dig(request, "config", "system_instruction")):
            prompt.insert(0, Message("system", instruction))
        return Content(prompt, _read({**answer, "role": "model"})[-1] if answer else None)

    def tool_result(self, span: SpanData) -> Message | None:
        result = _json(span, "tool_response")
        return Message("tool", as_text(result)) if result else super().tool_result(span)


def _json(span: SpanData, name: str) -> Mapping[str, Any]:
    return mapping(parsed(span.attributes.get(f"{_OWN}.{name}")))


def _read(turn: Mapping[str, Any]) -> list[Message]:
    return from_parts(step_role(turn.get("role")), [_typed(part) for part in mappings(turn.get("parts"))])


def _typed(part: Mapping[str, Any]) -> Mapping[str, Any]:
    for key, kind in (("function_call", "tool_call"), ("function_response", "tool_result"), ("inline_data", "blob")):
        if body := mapping(part.get(key)):
            return {**body, "type": kind}
    return {"type": "reasoning"} if part.get("thought") else part
