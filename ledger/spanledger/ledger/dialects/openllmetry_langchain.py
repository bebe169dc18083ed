"""OpenLLMetry's LangChain instrumentation, as it comes or as `instrument()` mends it."""

from collections.abc import Iterator
from typing import Any

from spanledger.ledger import attributes as names
from spanledger.ledger.dialects import langchain_messages as langchain
from spanledger.ledger.dialects.messages import from_parts
from spanledger.ledger.dialects.openllmetry import PROPERTIES, OpenLlmetry
from spanledger.ledger.dialects.values import NumberReader, dig, mapping, mappings, parsed
from spanledger.ledger.facts import ModelCallFact, Reply
from spanledger.ledger.spans import Content, SpanData
from spanledger.ledger.text import label

_MAX_REPLIES = 256


class OpenLlmetryLangChain(OpenLlmetry):
    tool_call_id_names = (*OpenLlmetry.tool_call_id_names, f"{PROPERTIES}lc_tool_call_id")

    def agent(self, span: SpanData) -> object:
        get = span.attributes.get
        if name := get(f"{PROPERTIES}lc_agent_name") if not span.name.startswith("invoke_agent ") else None:
            return name
        # Any outermost chain is called an agent here, and an unnamed graph "LangGraph".
        name = get("gen_ai.agent.name")
        return name if name != "LangGraph" and get("gen_ai.provider.name") != "langchain" else None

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
        if names.CACHE_HIT not in span.attributes:  # the mended instrumentor always says, and has true figures
            call.reply_in_ancestor = True
            streamed = call.response_id is None
            if not call.usage.cache_write and not (streamed and call.usage.cache_write == 0):
                call.usage.cache_write, call.blind_to_cache_writes = None, True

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


def _ai_messages(output: Any) -> Iterator[langchain.Fields]:
    """Every message with usage in a chain's output, in order, wherever the application put it."""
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
