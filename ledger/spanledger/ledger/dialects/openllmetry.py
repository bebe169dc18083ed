"""Traceloop's OpenLLMetry instrumentations of provider clients, current and 0.40."""

from typing import Any

from spanledger.ledger.dialects.convention import OPERATION, Reader
from spanledger.ledger.dialects.messages import from_parts, new_messages, step_role, tool_request
from spanledger.ledger.dialects.values import NumberReader, dig, indexed, mappings, parsed
from spanledger.ledger.facts import Model, Role, Tool
from spanledger.ledger.spans import Content, Message, SpanData
from spanledger.ledger.text import label

REQUEST_TYPE = "llm.request.type"
SPAN_KIND = "traceloop.span.kind"
PROPERTIES = "traceloop.association.properties."

_THREAD_ID, _SESSION_ID = f"{PROPERTIES}thread_id", f"{PROPERTIES}session_id"
_KIND_ROLES: dict[str, Role] = {"workflow": "agent", "agent": "agent", "task": "chain", "tool": "tool"}


class OpenLlmetry(Reader):
    kind_name = SPAN_KIND
    reports_cache = True

    def role(self, span: SpanData) -> Role:
        attributes = span.attributes
        if OPERATION not in attributes:
            if attributes.get(REQUEST_TYPE) in ("chat", "completion", "embedding"):
                return "model"
            if role := _KIND_ROLES.get(str(attributes.get(SPAN_KIND))):
                return role
        return super().role(span)

    def session(self, span: SpanData) -> object:
        get = span.attributes.get
        return super().session(span) or get(_THREAD_ID) or get(_SESSION_ID)

    def model(self, span: SpanData, numbers: NumberReader) -> Model:
        model = super().model(span, numbers)
        model.embedding = model.embedding or span.attributes.get(REQUEST_TYPE) == "embedding"
        return model

    def model_content(self, span: SpanData, model: Model) -> Content:
        history, answers = indexed(span.attributes, "gen_ai.prompt."), indexed(span.attributes, "gen_ai.completion.")
        if not history and not answers:
            return super().model_content(span, model)
        model.finish_reason = model.finish_reason or label(dig(answers, -1, "finish_reason"))
        prompt = new_messages(history, lambda flat: step_role(flat.get("role")), _read)
        return Content(prompt, _read({**answers[-1], "role": "assistant"})[-1] if answers else None)

    def tool(self, span: SpanData) -> Tool:
        tool = super().tool(span)
        if "gen_ai.tool.name" not in span.attributes:
            tool.name = label(span.attributes.get("traceloop.entity.name")) or tool.name
        return tool


class OpenLlmetryAnthropic(OpenLlmetry):
    def model(self, span: SpanData, numbers: NumberReader) -> Model:
        model = super().model(span, numbers)
        model.output_may_be_high = True  # it adds a stream's first count to the final one
        return model


def _read(flat: dict[str, Any]) -> list[Message]:
    content = flat.get("content")
    parts = mappings(parsed(content))
    messages = from_parts(step_role(flat.get("role")), parts if parts and "type" in parts[0] else content)
    last = messages[-1]
    last.tool_call_id = last.tool_call_id or label(flat.get("tool_call_id"))
    if calls := indexed(flat, "tool_calls."):
        last.tool_calls = [tool_request(call.get("id"), call.get("name"), call.get("arguments")) for call in calls]
    return messages
