"""Genkit, whose spans hold each action's input and output as JSON."""

from collections.abc import Mapping
from typing import Any

from spanledger.ledger.dialects.convention import Reader
from spanledger.ledger.dialects.counts import take_counts
from spanledger.ledger.dialects.messages import from_parts, read_request, step_role, typed_part
from spanledger.ledger.dialects.responses import read_response
from spanledger.ledger.dialects.signs.usage_objects import counts_in
from spanledger.ledger.dialects.values import NumberReader, dig, mapping, mappings, parsed, parsed_or_text
from spanledger.ledger.facts import ModelCallFact, Reply, Role, ToolCallFact, Usage
from spanledger.ledger.spans import Content, Message, SpanData
from spanledger.ledger.text import label

TYPE = "genkit:type"

_SUBTYPE, _OUTPUT = "genkit:metadata:subtype", "genkit:output"
_PART_TYPES = {"toolRequest": "tool_call", "toolResponse": "tool_result", "media": "blob"}
_ROLES: dict[str, Role] = {
    **dict.fromkeys(("model", "background-model", "embedder"), "model"),
    **dict.fromkeys(("tool", "tool.v2"), "tool"),
    **dict.fromkeys(("flow", "agent"), "agent"),
}


class Genkit(Reader):
    kind_name = TYPE

    def role(self, span: SpanData) -> Role:
        return _ROLES.get(str(span.attributes.get(_SUBTYPE)), "chain")

    def failed(self, span: SpanData) -> bool:
        return super().failed(span) or span.attributes.get("genkit:state") == "error"

    def amend(self, span: SpanData, call: ModelCallFact, numbers: NumberReader) -> None:
        plugin, _, name = str(span.attributes.get("genkit:name") or span.name).partition("/")
        call.provider, call.request_model = (label(plugin), label(name)) if name else (None, label(plugin))
        call.embedding = span.attributes.get(_SUBTYPE) == "embedder"
        output = _output(span)
        call.finish_reason = label(_answer(output).get("finishReason"))
        stated = mapping(output.get("usage"))
        call.usage = Usage(
            input=numbers.count(stated.get("inputTokens")),
            output=numbers.count(stated.get("outputTokens")),
            cache_read=numbers.count(stated.get("cachedContentTokens")),
            reasoning=numbers.count(stated.get("thoughtsTokens")),
        )
        # Its counts of characters and files are its own, and nobody bills them.
        tokens = {key: value for key, value in stated.items() if "Tokens" in key} | {**mapping(stated.get("custom"))}
        counts = counts_in("usage", tokens)
        call.unread = take_counts(call.usage, counts, input_leaves_out_cache=plugin == "anthropic") or None

    def response(self, span: SpanData, numbers: NumberReader) -> Reply | None:
        output = _output(span)
        for body in map(mapping, (output.get("raw"), output.get("custom"))):
            if body.get("usage") or body.get("usageMetadata"):
                return read_response(body, numbers)
        return None

    def repeats_its_calls(self, span: SpanData, value: Any) -> bool:
        return self.role(span) == "model"

    def model_content(self, span: SpanData, call: ModelCallFact) -> Content:
        prompt = read_request(dig(parsed(span.attributes.get("genkit:input")), "messages"), _read)
        answer = mapping(_answer(_output(span)).get("message"))
        return Content(prompt, _read({**answer, "role": "model"})[-1] if answer else None)

    def tool(self, span: SpanData) -> ToolCallFact:
        return ToolCallFact(label(span.attributes.get("genkit:name") or span.name))

    def tool_result(self, span: SpanData) -> object:
        return parsed_or_text(span.attributes.get(_OUTPUT))


def _output(span: SpanData) -> Mapping[str, Any]:
    return mapping(parsed(span.attributes.get(_OUTPUT)))


def _answer(output: Mapping[str, Any]) -> Mapping[str, Any]:
    return mapping(dig(output, "candidates", 0)) or output


def _read(message: Mapping[str, Any]) -> list[Message]:
    parts = [typed_part(part, _PART_TYPES, "ref") or part for part in mappings(message.get("content"))]
    return from_parts(step_role(message.get("role")), parts)
