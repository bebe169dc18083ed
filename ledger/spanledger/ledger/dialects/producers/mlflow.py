"""MLflow Tracing, whose attributes are all JSON."""

from typing import Any

from spanledger.ledger.dialects.payloads import langchain
from spanledger.ledger.dialects.payloads.counts import counts_in, take_counts
from spanledger.ledger.dialects.payloads.messages import read_message, read_request
from spanledger.ledger.dialects.payloads.responses import read_response
from spanledger.ledger.dialects.producers.conventions import Reader
from spanledger.ledger.dialects.values import NumberReader, dig, mapping, parsed, parsed_or_text
from spanledger.ledger.facts import ModelCallFact, Reply, Role, ToolCallFact, Usage
from spanledger.ledger.spans import Content, SpanData
from spanledger.ledger.text import label

SPAN_TYPE = "mlflow.spanType"

_ROLES: dict[str, Role] = {
    "CHAT_MODEL": "model",
    "LLM": "model",
    "EMBEDDING": "model",
    "TOOL": "tool",
    "AGENT": "agent",
}
_USAGE, _OUTPUTS = "mlflow.chat.tokenUsage", "mlflow.spanOutputs"


class Mlflow(Reader):
    scope = "mlflow.tracing.provider"
    kind_name = SPAN_TYPE
    response_names = (_OUTPUTS,)

    def role(self, span: SpanData) -> Role:
        if SPAN_TYPE not in span.attributes:
            return super().role(span)
        return "agent" if span.name == "LangGraph" else _ROLES.get(str(_json(span, SPAN_TYPE)), "chain")

    def session(self, span: SpanData) -> object:
        session = super().session(span)
        return parsed(session) or session

    def variant(self, span: SpanData) -> str:
        return "langchain" if span.attributes.get("mlflow.message.format") == '"langchain"' else ""

    def usage(self, span: SpanData, numbers: NumberReader) -> Usage:
        if not (stated := mapping(_json(span, _USAGE))):
            return super().usage(span, numbers)
        usage = Usage(numbers.count(stated.get("input_tokens")), numbers.count(stated.get("output_tokens")))
        usage.cache_write_1h = numbers.count(stated.get("cache_creation_input_tokens_above_1hr"))
        take_counts(usage, counts_in("usage", stated))
        return usage

    def amend(self, span: SpanData, call: ModelCallFact, numbers: NumberReader) -> None:
        asked_for = _json(span, "mlflow.llm.model") or dig(_json(span, "mlflow.spanInputs"), "model")
        call.provider = label(_json(span, "mlflow.llm.provider")) or call.provider
        call.request_model = label(asked_for) or call.request_model
        call.embedding = call.embedding or _json(span, SPAN_TYPE) == "EMBEDDING"

    def response(self, span: SpanData, numbers: NumberReader) -> Reply | None:
        outputs = mapping(_json(span, _OUTPUTS))
        return read_response(outputs, numbers) if outputs.get("usage") or outputs.get("usage_metadata") else None

    def repeats_its_calls(self, span: SpanData, value: Any) -> bool:
        if self.role(span) == "model":
            return value is span.attributes.get(_OUTPUTS)
        return "ls_integration" in str(span.attributes.get("metadata")) and langchain.holds_messages(value)

    def model_content(self, span: SpanData, call: ModelCallFact) -> Content:
        if SPAN_TYPE not in span.attributes:
            return super().model_content(span, call)
        outputs = mapping(_json(span, _OUTPUTS))
        answer = mapping(dig(outputs, "choices", 0, "message")) or outputs
        prompt = read_request(dig(_json(span, "mlflow.spanInputs"), "messages"))
        return Content(prompt, read_message({**answer, "role": "assistant"})[-1] if answer else None)

    def tool_call(self, span: SpanData) -> ToolCallFact:
        if SPAN_TYPE not in span.attributes:
            return super().tool_call(span)
        return ToolCallFact(label(span.name), label(_json(span, "tool_call_id")))

    def tool_result(self, span: SpanData) -> object:
        if (output := _json(span, _OUTPUTS)) is None:
            return super().tool_result(span)
        return output.get("content") if "tool_call_id" in mapping(output) else output


def _json(span: SpanData, name: str) -> Any:
    return parsed_or_text(span.attributes.get(name))
