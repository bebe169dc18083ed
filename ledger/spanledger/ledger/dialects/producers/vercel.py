"""The Vercel AI SDK: versions 5 and 6 with names of their own, and version 7, which follows the conventions."""

from spanledger.ledger.dialects.payloads.messages import as_text, read_request, tool_request
from spanledger.ledger.dialects.payloads.responses import read_response
from spanledger.ledger.dialects.producers.conventions import Reader
from spanledger.ledger.dialects.values import NumberReader, dig, mapping, mappings, parsed, parsed_or_text
from spanledger.ledger.facts import ModelCallFact, Reply, Role, ToolCallFact, Usage
from spanledger.ledger.figures import total
from spanledger.ledger.spans import Content, Message, SpanData
from spanledger.ledger.text import label

OPERATION_ID = "ai.operationId"
_METADATA = "ai.response.providerMetadata"


class Vercel7(Reader):
    totals_leave_out_subagents = True

    def amend(self, span: SpanData, call: ModelCallFact, numbers: NumberReader) -> None:
        if call.ttft_ms is None:
            seconds = span.attributes.get("gen_ai.client.operation.time_to_first_chunk")
            call.ttft_ms = numbers.milliseconds(seconds, unit_ms=1000)
        if (call.response_id or "").startswith("aitxt-"):
            call.response_id = None  # made up locally


class Vercel(Vercel7):
    input_names = ("ai.usage.inputTokens", "ai.usage.promptTokens", "ai.usage.tokens", *Reader.input_names)
    output_names = ("ai.usage.outputTokens", "ai.usage.completionTokens", *Reader.output_names)
    cache_read_names = ("ai.usage.inputTokenDetails.cacheReadTokens", "ai.usage.cachedInputTokens")
    cache_write_names = ("ai.usage.inputTokenDetails.cacheWriteTokens",)
    reasoning_names = ("ai.usage.outputTokenDetails.reasoningTokens", "ai.usage.reasoningTokens")
    session_names = (*Reader.session_names, "ai.telemetry.metadata.sessionId")
    kind_name = OPERATION_ID
    scope = "ai"
    other_names = response_names = (_METADATA,)
    answer_names = ("ai.response.toolCalls",)

    def role(self, span: SpanData) -> Role:
        operation = str(span.attributes.get(OPERATION_ID))
        if operation.endswith((".doGenerate", ".doStream", ".doEmbed")):
            return "model"
        return "tool" if operation == "ai.toolCall" else "chain" if ".embed" in operation else "agent"

    def agent(self, span: SpanData) -> object:
        return span.attributes.get("ai.telemetry.functionId")

    def amend(self, span: SpanData, call: ModelCallFact, numbers: NumberReader) -> None:
        get = span.attributes.get
        super().amend(span, call, numbers)
        call.provider = label(get("ai.model.provider")) or call.provider
        call.request_model = label(get("ai.model.id")) or call.request_model
        call.response_model = label(get("ai.response.model")) or call.response_model
        call.finish_reason = label(get("ai.response.finishReason")) or call.finish_reason
        call.ttft_ms = numbers.milliseconds(get("ai.response.msToFirstChunk"))
        call.embedding = ".embed" in str(get(OPERATION_ID))
        if (response_id := label(get("ai.response.id"))) and not response_id.startswith("aitxt-"):
            call.response_id = response_id
        if call.embedding:
            return
        metadata = mapping(parsed(get(_METADATA)))
        call.service_tier = call.service_tier or label(dig(metadata, "openai", "serviceTier"))
        if variant := self.variant(span):
            _mend_version_5(call, streamed=variant.endswith("stream"))

    def variant(self, span: SpanData) -> str:
        if any(key.startswith("ai.usage.inputTokenDetails.") for key in span.attributes):
            return ""
        return "version 5 stream" if "ai.usage.inputTokens" in span.attributes else "version 5"

    def response(self, span: SpanData, numbers: NumberReader) -> Reply | None:
        if self.role(span) != "model":
            return None  # a parent's metadata is its last step's
        metadata = mapping(parsed(span.attributes.get(_METADATA)))
        if raw := mapping(dig(metadata, "anthropic", "usage")):
            return read_response({"usage": raw}, numbers)
        google = mapping(metadata.get("google") or metadata.get("vertex"))
        return read_response(google, numbers) if google.get("usageMetadata") else None

    def model_content(self, span: SpanData, model_call: ModelCallFact) -> Content:
        get = span.attributes.get
        calls = [
            tool_request(call.get("toolCallId"), call.get("toolName"), call.get("input", call.get("args")))
            for call in mappings(parsed(get("ai.response.toolCalls")))
        ]
        text = as_text(get("ai.response.text") or get("ai.response.object"))
        return Content(read_request(parsed(get("ai.prompt.messages"))), Message("ai", text, calls))

    def tool_call(self, span: SpanData) -> ToolCallFact:
        return ToolCallFact(
            label(span.attributes.get("ai.toolCall.name")), label(span.attributes.get("ai.toolCall.id"))
        )

    def tool_result(self, span: SpanData) -> object:
        return parsed_or_text(span.attributes.get("ai.toolCall.result"))


def _mend_version_5(call: ModelCallFact, *, streamed: bool) -> None:
    """Corrects version 5, which passes on the provider's counts, and has cache reads and reasoning only for streams."""
    usage, provider = call.usage, call.provider or ""
    if provider == "gateway" or "bedrock" in provider:  # these name the maker in the model's id
        provider = call.request_model or ""
    if "anthropic" in provider and usage.input is not None:
        call.partial = True  # cache writes are missing from the input, and no attribute has them
        call.usage = Usage(total(usage.input, usage.cache_read), usage.output, usage.cache_read)
    elif provider.startswith(("google", "vertex")) and usage.output is not None:
        call.partial = not streamed
        call.usage = Usage(usage.input, total(usage.output, usage.reasoning), usage.cache_read, None, usage.reasoning)
