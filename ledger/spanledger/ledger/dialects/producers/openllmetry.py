"""Traceloop's OpenLLMetry instrumentations of provider clients and of LangChain, current and 0.40."""

from collections.abc import Iterator
from typing import Any

from spanledger.ledger import attributes as names
from spanledger.ledger.dialects.payloads import langchain
from spanledger.ledger.dialects.payloads.messages import from_parts, read_request, step_role, tool_request
from spanledger.ledger.dialects.producers.conventions import OPERATION, Reader
from spanledger.ledger.dialects.values import NumberReader, dig, indexed, mapping, mappings, parsed
from spanledger.ledger.facts import ModelCallFact, Reply, Role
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

    def hides_tools(self, span: SpanData, answer: Message | None) -> bool:
        return self.variant(span) != "mended"

    def model_content(self, span: SpanData, call: ModelCallFact) -> Content:
        history, answers = indexed(span.attributes, "gen_ai.prompt."), indexed(span.attributes, "gen_ai.completion.")
        if not history and not answers:
            content = super().model_content(span, call)
            if call.finish_reason == "tool_call" and span.name == "openai.response":
                call.guesses_tools = _called_no_function(span.attributes, content.result)
            return content
        call.finish_reason = call.finish_reason or label(dig(answers, -1, "finish_reason"))
        prompt = read_request(history, _read_message)
        return Content(prompt, _read_message({**answers[-1], "role": "assistant"})[-1] if answers else None)


def _called_no_function(attributes: Attributes, answer: Message | None) -> bool:
    """Of the Responses API's tools, only functions are listed, and only with content."""
    if answer:
        return not answer.tool_calls
    return "gen_ai.output.messages" in attributes and "gen_ai.tool.definitions" not in attributes


class OpenLlmetryAnthropic(OpenLlmetry):
    def amend(self, span: SpanData, call: ModelCallFact, numbers: NumberReader) -> None:
        super().amend(span, call, numbers)
        call.output_may_be_high = True  # it adds a stream's first count to the final one


def _read_message(flat: Attributes) -> list[Message]:
    content = flat.get("content")
    parts = mappings(parsed(content))
    messages = from_parts(step_role(flat.get("role")), parts if parts and "type" in parts[0] else content)
    last = messages[-1]
    last.tool_call_id = last.tool_call_id or label(flat.get("tool_call_id"))
    if calls := indexed(flat, "tool_calls."):
        last.tool_calls = [tool_request(call.get("id"), call.get("name"), call.get("arguments")) for call in calls]
    return messages


_MAX_REPLIES = 256


class OpenLlmetryLangChain(OpenLlmetry):
    """The LangChain instrumentation, as it comes or as `instrument()` mends it."""

    tool_call_id_names = (*OpenLlmetry.tool_call_id_names, f"{PROPERTIES}lc_tool_call_id")

    def agent(self, span: SpanData) -> object:
        get = span.attributes.get
        if name := get(f"{PROPERTIES}lc_agent_name") if not span.name.startswith("invoke_agent ") else None:
            return name
        # Any outermost chain is called an agent here, and an unnamed graph "LangGraph".
        name = get("gen_ai.agent.name")
        return name if name != "LangGraph" and get("gen_ai.provider.name") != "langchain" else None

    def variant(self, span: SpanData) -> str:
        return "mended" if names.CACHE_HIT in span.attributes else ""

    def repeats_its_calls(self, span: SpanData, value: Any) -> bool:
        return langchain.holds_messages(value)

    def amend(self, span: SpanData, call: ModelCallFact, numbers: NumberReader) -> None:
        get = span.attributes.get
        super().amend(span, call, numbers)
        if call.provider in (None, "langchain"):
            call.provider = label(get(f"{PROPERTIES}ls_provider"))
        if call.request_model in (None, "unknown"):
            call.request_model = label(get(f"{PROPERTIES}ls_model_name"))
        if call.response_model == "unknown":
            call.response_model = None
        if not self.variant(span):
            call.reply_in_ancestor = True
            if call.usage.cache_write == 0 and call.response_id:  # only a stream, which has no id, has a true 0
                call.usage.cache_write = None
            # LangChain renames the cached tokens of OpenAI's other tiers, and 0.62 then writes none.
            if (
                call.usage.cache_read is None
                and call.provider == "openai"
                and "gen_ai.provider.name" in span.attributes
            ):
                call.blind_to_cache_reads = True

    def replies(self, span: SpanData, numbers: NumberReader) -> tuple[Reply, ...]:
        output = span.attributes.get("gen_ai.task.output")
        if isinstance(output, str) and "usage_metadata" not in output:
            return ()
        messages = list(_ai_messages(dig(parsed(output), "outputs")))[-_MAX_REPLIES:]
        return tuple(langchain.read_reply(message, numbers) for message in messages)

    def model_content(self, span: SpanData, model_call: ModelCallFact) -> Content:
        content = super().model_content(span, model_call)
        if content.result and content.result.tool_calls:
            # Anthropic's tool blocks recur as JSON text, and Gemini's calls recur without an id.
            parts = mappings(dig(parsed(span.attributes.get("gen_ai.output.messages")), 0, "parts"))
            kept = [part for part in parts if dig(parsed(part.get("content")), "type") != "tool_use"]
            calls = content.result.tool_calls
            text = from_parts("ai", kept)[-1].text if parts else content.result.text
            content.result.text, content.result.tool_calls = text, [call for call in calls if call.id] or calls
        return content

    def tool_result(self, span: SpanData) -> object:
        output = dig(parsed(span.attributes.get("gen_ai.tool.call.result")), "output")
        fields = langchain.fields_of(output)
        return fields.get("content") if "tool_call_id" in fields else output


def _ai_messages(output: Any) -> Iterator[langchain.MessageFields]:
    """Yields every message with usage in a chain's output, in order, wherever the application put it."""
    pending = [output]
    while pending:
        value = pending.pop()
        if type(value) is str:
            continue
        if isinstance(value, (list, tuple)):
            pending.extend(reversed(value))
        elif fields := mapping(value):
            if mapping(fields.get("usage_metadata")):
                yield fields
            else:
                pending.extend(reversed(list(fields.values())))
