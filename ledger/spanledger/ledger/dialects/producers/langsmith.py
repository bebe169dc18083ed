"""LangSmith in OpenTelemetry mode."""

from typing import Any

from spanledger.ledger.dialects.payloads import langchain
from spanledger.ledger.dialects.producers.conventions import Reader, adopt
from spanledger.ledger.dialects.values import NumberReader, dig, parsed
from spanledger.ledger.facts import ModelCallFact, Role
from spanledger.ledger.spans import Content, SpanData
from spanledger.ledger.text import label

SPAN_KIND = "langsmith.span.kind"
_METADATA = "langsmith.metadata."


class LangSmith(Reader):
    session_names = (*Reader.session_names, f"{_METADATA}thread_id")
    scope = "langsmith"
    kind_name = SPAN_KIND
    response_names = (f"{_METADATA}usage_metadata",)
    answer_names = ("gen_ai.completion",)
    other_names = ("gen_ai.completion", f"{_METADATA}usage_metadata")

    def role(self, span: SpanData) -> Role:
        kind = span.attributes.get(SPAN_KIND)
        if kind in ("llm", "embedding"):
            return "model"
        return "tool" if kind == "tool" else "agent" if span.name == self.agent(span) else "chain"

    def agent(self, span: SpanData) -> object:
        return span.attributes.get(f"{_METADATA}lc_agent_name")

    def variant(self, span: SpanData) -> str:
        return "langchain" if f"{_METADATA}ls_provider" in span.attributes else ""

    def repeats_its_calls(self, span: SpanData, value: Any) -> bool:
        return langchain.holds_messages(value)

    def amend(self, span: SpanData, call: ModelCallFact, numbers: NumberReader) -> None:
        get = span.attributes.get
        call.provider = label(get(f"{_METADATA}ls_provider")) or call.provider
        call.request_model = label(get(f"{_METADATA}ls_model_name")) or call.request_model
        call.embedding = call.embedding or get(SPAN_KIND) == "embedding"
        result = parsed(get("gen_ai.completion"))
        message = {"usage_metadata": parsed(get(f"{_METADATA}usage_metadata")), **langchain.first_generation(result)}
        adopt(call, langchain.read_reply(message, numbers, dig(result, "llm_output")))

    def model_content(self, span: SpanData, call: ModelCallFact) -> Content:
        prompt = langchain.read_request(dig(parsed(span.attributes.get("gen_ai.prompt")), "messages", 0))
        answer = langchain.first_generation(parsed(span.attributes.get("gen_ai.completion")))
        return Content(prompt, langchain.read_message({**answer, "type": "ai"})[-1] if answer else None)

    def tool_result(self, span: SpanData) -> object:
        output = dig(parsed(span.attributes.get("gen_ai.completion")), "output")
        return langchain.fields_of(output).get("content", output)
