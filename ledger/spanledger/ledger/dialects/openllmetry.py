"""Traceloop's OpenLLMetry instrumentations of provider clients, current and 0.40."""

from spanledger.ledger.dialects.convention import OPERATION, Reader
from spanledger.ledger.dialects.messages import from_parts, read_request, step_role, tool_request
from spanledger.ledger.dialects.values import NumberReader, dig, indexed, mappings, parsed
from spanledger.ledger.facts import ModelCallFact, Role
from spanledger.ledger.spans import Attributes, Content, Message, SpanData
from spanledger.ledger.text import label

REQUEST_TYPE = "llm.request.type"
SPAN_KIND = "traceloop.span.kind"
PROPERTIES = "traceloop.association.properties."

_KIND_ROLES: dict[str, Role] = {"workflow": "agent", "agent": "agent", "task": "chain", "tool": "tool"}


class OpenLlmetry(Reader):
    session_names = (*Reader.session_names, f"{PROPERTIES}thread_id", f"{PROPERTIES}session_id")
    tool_names = (*Reader.tool_names, "traceloop.entity.name")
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

    def amend(self, span: SpanData, call: ModelCallFact, numbers: NumberReader) -> None:
        call.embedding = call.embedding or span.attributes.get(REQUEST_TYPE) == "embedding"

    def model_content(self, span: SpanData, call: ModelCallFact) -> Content:
        history, answers = indexed(span.attributes, "gen_ai.prompt."), indexed(span.attributes, "gen_ai.completion.")
        if not history and not answers:
            return super().model_content(span, call)
        call.finish_reason = call.finish_reason or label(dig(answers, -1, "finish_reason"))
        prompt = read_request(history, _read)
        return Content(prompt, _read({**answers[-1], "role": "assistant"})[-1] if answers else None)


class OpenLlmetryAnthropic(OpenLlmetry):
    def amend(self, span: SpanData, call: ModelCallFact, numbers: NumberReader) -> None:
        super().amend(span, call, numbers)
        call.output_may_be_high = True  # it adds a stream's first count to the final one


def _read(flat: Attributes) -> list[Message]:
    content = flat.get("content")
    parts = mappings(parsed(content))
    messages = from_parts(step_role(flat.get("role")), parts if parts and "type" in parts[0] else content)
    last = messages[-1]
    last.tool_call_id = last.tool_call_id or label(flat.get("tool_call_id"))
    if calls := indexed(flat, "tool_calls."):
        last.tool_calls = [tool_request(call.get("id"), call.get("name"), call.get("arguments")) for call in calls]
    return messages
