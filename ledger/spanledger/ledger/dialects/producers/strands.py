"""Strands Agents, whose messages are span events in Bedrock's format."""

from collections.abc import Mapping
from typing import Any

from spanledger.ledger.dialects.payloads.messages import from_parts, new_messages, step_role, typed_part
from spanledger.ledger.dialects.producers.conventions import Reader
from spanledger.ledger.dialects.values import NumberReader, dig, mappings, parsed
from spanledger.ledger.facts import ModelCallFact
from spanledger.ledger.spans import Content, Event, Message, SpanData, StepRole
from spanledger.ledger.text import label


class Strands(Reader):
    totals_leave_out_subagents = True

    def failed(self, span: SpanData) -> bool:
        return super().failed(span) or span.attributes.get("gen_ai.tool.status") == "error"

    def amend(self, span: SpanData, call: ModelCallFact, numbers: NumberReader) -> None:
        if call.provider == "strands-agents":
            call.provider = None
        if call.ttft_ms is None:
            call.ttft_ms = numbers.milliseconds(span.attributes.get("gen_ai.server.time_to_first_token"))

    def model_content(self, span: SpanData, call: ModelCallFact) -> Content:
        history = [event for event in span.events if event.name.endswith(".message")]
        if not history:
            return super().model_content(span, call)
        prompt = new_messages(
            history, _role, lambda event: _read_message(_role(event), event.attributes.get("content"))
        )
        choice = _choice(span)
        call.finish_reason = call.finish_reason or label(choice.get("finish_reason"))
        return Content(prompt, _read_message("ai", choice["message"])[-1] if "message" in choice else None)

    def tool_result(self, span: SpanData) -> object:
        result = _choice(span).get("message")
        return super().tool_result(span) if result is None else parsed(result) or result


def _choice(span: SpanData) -> Mapping[str, Any]:
    return next((event.attributes for event in span.events if event.name == "gen_ai.choice"), {})


def _role(event: Event) -> StepRole:
    return step_role(dig(event.name.split("."), 1))


def _read_message(role: StepRole, content: Any) -> list[Message]:
    blocks = mappings(parsed(content))
    return from_parts(role, [_typed(block) for block in blocks] if blocks else content)


def _typed(block: Mapping[str, Any]) -> Mapping[str, Any]:
    typed = typed_part(block, {"toolUse": "tool_use", "toolResult": "tool_result"}, "toolUseId")
    return typed or (block if "text" in block else {"type": next(iter(block), "")})
