"""Arize's OpenInference instrumentations."""

import re
from typing import Any

from spanledger.ledger.dialects.payloads import langchain
from spanledger.ledger.dialects.payloads.messages import from_parts, new_messages, step_role, tool_request
from spanledger.ledger.dialects.payloads.responses import read_response
from spanledger.ledger.dialects.producers.conventions import Reader
from spanledger.ledger.dialects.values import NumberReader, dig, indexed, mapping, parsed
from spanledger.ledger.facts import ModelCallFact, Reply, Role, ToolCallFact
from spanledger.ledger.spans import Content, Message, SpanData
from spanledger.ledger.text import label

SPAN_KIND = "openinference.span.kind"
_ROLES: dict[str, Role] = {"LLM": "model", "EMBEDDING": "model", "TOOL": "tool", "AGENT": "agent"}
_SPANS_WITHOUT_CACHE = ("generation", "bedrock.invoke_model_with_response_stream")


class OpenInference(Reader):
    input_names = ("llm.token_count.prompt", *Reader.input_names)
    output_names = ("llm.token_count.completion", *Reader.output_names)
    cache_read_names = ("llm.token_count.prompt_details.cache_read", *Reader.cache_read_names)
    cache_write_names = ("llm.token_count.prompt_details.cache_write", *Reader.cache_write_names)
    reasoning_names = ("llm.token_count.completion_details.reasoning", *Reader.reasoning_names)
    response_names = ("output.value",)
    kind_name = SPAN_KIND

    def role(self, span: SpanData) -> Role:
        if SPAN_KIND not in span.attributes:  # it is set last, and so lost first to the SDK's limit
            return "model" if self.has_usage(span) else "chain"
        role = _ROLES.get(str(span.attributes.get(SPAN_KIND)).upper(), "chain")
        if role == "tool" and span.name.startswith("handoff to "):
            return "chain"
        # A LangChain agent's root is a chain that bears the agent's name.
        return "agent" if role == "chain" and span.name in (self.agent(span), "LangGraph") else role

    def agent(self, span: SpanData) -> object:
        return span.attributes.get("agent.name") or dig(parsed(span.attributes.get("metadata")), "lc_agent_name")

    def variant(self, span: SpanData) -> str:
        return span.name if span.name in _SPANS_WITHOUT_CACHE else ""

    def amend(self, span: SpanData, call: ModelCallFact, numbers: NumberReader) -> None:
        get = span.attributes.get
        call.provider = label(get("llm.provider") or get("llm.system")) or call.provider
        call.response_model = label(get("llm.model_name") or get("embedding.model_name")) or call.response_model
        parameters = mapping(parsed(get("llm.invocation_parameters")))
        call.request_model = label(parameters.get("model")) or call.request_model
        call.service_tier = call.service_tier or label(parameters.get("service_tier"))
        call.finish_reason = label(get("llm.finish_reason")) or call.finish_reason
        call.embedding = get(SPAN_KIND) == "EMBEDDING"
        for event in span.events:
            if event.name == "First Token Stream Event":
                call.ttft_ms = numbers.milliseconds((event.time_ns - span.start_ns) / 1e6)

    def response(self, span: SpanData, numbers: NumberReader) -> Reply | None:
        get = span.attributes.get
        if get("output.mime_type") == "text/plain" or not (body := mapping(parsed(get("output.value")))):
            return None
        if "generations" in body:
            return langchain.read_reply(langchain.first_generation(body), numbers, body.get("llm_output"))
        if get("llm.output_messages.0.message.content") == get("output.value"):
            return None  # an answer in JSON
        return read_response(body, numbers)

    def repeats_its_calls(self, span: SpanData, value: Any) -> bool:
        if self.role(span) == "model":
            return value is span.attributes.get("output.value")
        return span.origin.scope.endswith(".langchain") and langchain.holds_messages(value)

    def model_content(self, span: SpanData, model_call: ModelCallFact) -> Content:
        history = indexed(span.attributes, "llm.input_messages.")
        prompt = new_messages(history, lambda flat: step_role(flat.get("message.role")), _read_message)
        # The Responses API gives each item of one answer as a message.
        items = [item for flat in indexed(span.attributes, "llm.output_messages.") for item in _read_message(flat)]
        text = "".join(item.text or "" for item in items)
        return Content(prompt, Message("ai", text, [call for item in items for call in item.tool_calls]))

    def tool_call(self, span: SpanData) -> ToolCallFact:
        get = span.attributes.get
        call_id = get("tool.id") or dig(parsed(get("output.value")), "data", "tool_call_id")
        return ToolCallFact(label(get("tool.name") or span.name), label(call_id))

    def tool_result(self, span: SpanData) -> object:
        output = span.attributes.get("output.value")
        message = mapping(dig(parsed(output), "data"))
        return message.get("content") if "tool_call_id" in message else output


def _read_message(flat: dict[str, Any]) -> list[Message]:
    content = flat.get("message.content") or [
        {"type": part.get("message_content.type"), "text": part.get("message_content.text")}
        for part in indexed(flat, "message.contents.")
        if part.get("message_content.type") != "tool_use"
    ]
    call_id = label(flat.get("message.tool_call_id"))
    message = from_parts("tool" if call_id else step_role(flat.get("message.role")), content)[-1]
    message.tool_call_id = call_id
    message.tool_calls = [
        tool_request(*(call.get(f"tool_call.{key}") for key in ("id", "function.name", "function.arguments")))
        for call in indexed(flat, "message.tool_calls.")
    ]
    return [message]


_SENDING_METHOD = re.compile(r"^_?a?(stream_)?(chat|complete|predict|structured_predict)(_with_tools|_and_call)?$")


class LlamaIndex(OpenInference):
    def variant(self, span: SpanData) -> str:
        return "responses" if "Responses" in span.name else ""

    def role(self, span: SpanData) -> Role:
        role, method = super().role(span), span.name.rpartition(".")[2]
        # Every method of a model's class is marked as a call, even one that only prepares a request.
        if span.attributes.get(SPAN_KIND) == "LLM" and not self.has_usage(span) and not _SENDING_METHOD.search(method):
            return "chain"
        return "agent" if role == "chain" and span.name.endswith(("Agent.run", "AgentWorkflow.run")) else role
