"""Google's Agent Development Kit and Genkit."""

from collections.abc import Mapping
from typing import Any

from spanledger.ledger.dialects.payloads import gemini, reasoning
from spanledger.ledger.dialects.payloads.counts import counts_in, take_counts
from spanledger.ledger.dialects.payloads.messages import as_text, from_parts, read_request, step_role, typed_part
from spanledger.ledger.dialects.payloads.responses import read_response
from spanledger.ledger.dialects.producers.conventions import Reader
from spanledger.ledger.dialects.values import NumberReader, dig, mapping, mappings, parsed, parsed_or_text
from spanledger.ledger.facts import ModelCallFact, Reply, Role, ToolCallFact, Usage
from spanledger.ledger.spans import Content, Message, SpanData
from spanledger.ledger.text import label

_ADK = "gcp.vertex.agent"


class Adk(Reader):
    """Versions 1 and 2 of the Agent Development Kit."""

    session_names = (*Reader.session_names, f"{_ADK}.session_id")
    other_names = response_names = (f"{_ADK}.llm_response",)
    totals_leave_out_subagents = True

    def role(self, span: SpanData) -> Role:
        if span.attributes.get("gen_ai.tool.name") == "(merged tools)":
            return "chain"  # a summary of parallel tools, which have spans of their own
        return "model" if span.name == "call_llm" else super().role(span)

    def amend(self, span: SpanData, call: ModelCallFact, numbers: NumberReader) -> None:
        if call.provider == _ADK:
            call.provider = None
        if self.variant(span):  # it leaves thoughts out of the output, and may not name the model
            call.partial = bool(reasoning.GEMINI.models.search(call.request_model or "gemini-"))

    def variant(self, span: SpanData) -> str:
        return "version 1" if span.name == "call_llm" or (span.origin.scope_version or "").startswith("1.") else ""

    def response(self, span: SpanData, numbers: NumberReader) -> Reply | None:
        body = _adk_json(span, "llm_response")
        return read_response(body, numbers) if body.get("usage_metadata") else None

    def model_content(self, span: SpanData, call: ModelCallFact) -> Content:
        request, answer = _adk_json(span, "llm_request"), mapping(_adk_json(span, "llm_response").get("content"))
        if not request and not answer:
            return super().model_content(span, call)
        prompt = gemini.read_contents(request.get("contents"))
        if instruction := as_text(dig(request, "config", "system_instruction")):
            prompt.insert(0, Message("system", instruction))
        return Content(prompt, gemini.read_content({**answer, "role": "model"})[-1] if answer else None)

    def tool_result(self, span: SpanData) -> object:
        return _adk_json(span, "tool_response") or super().tool_result(span)


def _adk_json(span: SpanData, name: str) -> Mapping[str, Any]:
    return mapping(parsed(span.attributes.get(f"{_ADK}.{name}")))


GENKIT_TYPE = "genkit:type"

_SUBTYPE, _OUTPUT = "genkit:metadata:subtype", "genkit:output"
_PART_TYPES = {"toolRequest": "tool_call", "toolResponse": "tool_result", "media": "blob"}
_GENKIT_ROLES: dict[str, Role] = {
    **dict.fromkeys(("model", "background-model", "embedder"), "model"),
    **dict.fromkeys(("tool", "tool.v2"), "tool"),
    **dict.fromkeys(("flow", "agent"), "agent"),
}


class Genkit(Reader):
    """Genkit's spans hold each action's input and output as JSON."""

    scope = "genkit-tracer"
    kind_name = GENKIT_TYPE

    def role(self, span: SpanData) -> Role:
        return _GENKIT_ROLES.get(str(span.attributes.get(_SUBTYPE)), "chain")

    def failed(self, span: SpanData) -> bool:
        return super().failed(span) or span.attributes.get("genkit:state") == "error"

    def amend(self, span: SpanData, call: ModelCallFact, numbers: NumberReader) -> None:
        plugin, _, name = str(span.attributes.get("genkit:name") or span.name).partition("/")
        call.provider, call.request_model = (label(plugin), label(name)) if name else (None, label(plugin))
        call.embedding = span.attributes.get(_SUBTYPE) == "embedder"
        output = _genkit_output(span)
        call.finish_reason = label(_genkit_answer(output).get("finishReason"))
        stated = mapping(output.get("usage"))
        call.usage = Usage(
            input=numbers.count(stated.get("inputTokens")),
            output=numbers.count(stated.get("outputTokens")),
            cache_read=numbers.count(stated.get("cachedContentTokens")),
            reasoning=numbers.count(stated.get("thoughtsTokens")),
        )
        # Genkit counts characters and files by itself, and nobody bills them.
        tokens = {key: value for key, value in stated.items() if "Tokens" in key} | {**mapping(stated.get("custom"))}
        counts = counts_in("usage", tokens)
        call.unread = take_counts(call.usage, counts, input_leaves_out_cache=plugin == "anthropic") or None

    def response(self, span: SpanData, numbers: NumberReader) -> Reply | None:
        output = _genkit_output(span)
        for body in map(mapping, (output.get("raw"), output.get("custom"))):
            if body.get("usage") or body.get("usageMetadata"):
                return read_response(body, numbers)
        return None

    def repeats_its_calls(self, span: SpanData, value: Any) -> bool:
        return self.role(span) == "model"

    def model_content(self, span: SpanData, call: ModelCallFact) -> Content:
        prompt = read_request(dig(parsed(span.attributes.get("genkit:input")), "messages"), _genkit_message)
        answer = mapping(_genkit_answer(_genkit_output(span)).get("message"))
        return Content(prompt, _genkit_message({**answer, "role": "model"})[-1] if answer else None)

    def tool_call(self, span: SpanData) -> ToolCallFact:
        return ToolCallFact(label(span.attributes.get("genkit:name") or span.name))

    def tool_result(self, span: SpanData) -> object:
        return parsed_or_text(span.attributes.get(_OUTPUT))


def _genkit_output(span: SpanData) -> Mapping[str, Any]:
    return mapping(parsed(span.attributes.get(_OUTPUT)))


def _genkit_answer(output: Mapping[str, Any]) -> Mapping[str, Any]:
    return mapping(dig(output, "candidates", 0)) or output


def _genkit_message(message: Mapping[str, Any]) -> list[Message]:
    parts = [typed_part(part, _PART_TYPES, "ref") or part for part in mappings(message.get("content"))]
    return from_parts(step_role(message.get("role")), parts)
