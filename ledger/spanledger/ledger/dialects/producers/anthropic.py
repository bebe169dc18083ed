"""The spans that Anthropic's Python SDK emits by itself, and OpenInference's of the Claude Agent SDK."""

from spanledger.ledger.dialects.producers.conventions import OPERATION, Reader
from spanledger.ledger.dialects.producers.openinference import OpenInference
from spanledger.ledger.dialects.values import NumberReader
from spanledger.ledger.facts import RANK_PROVIDER_SDK, ExtraPass, ModelCallFact, Role, Usage
from spanledger.ledger.spans import SpanData
from spanledger.ledger.text import label

_COMPACTION = "anthropic.usage.compaction."


class AnthropicSdk(Reader):
    cache_write_1h_names = ("anthropic.usage.cache_creation.ephemeral_1h_input_tokens",)
    other_names = (f"{_COMPACTION}input_tokens", f"{_COMPACTION}output_tokens")

    def role(self, span: SpanData) -> Role:
        # Token counting and other free requests name a model, but no operation.
        return super().role(span) if OPERATION in span.attributes else "other"

    def is_free(self, span: SpanData) -> bool:
        return OPERATION not in span.attributes

    def amend(self, span: SpanData, call: ModelCallFact, numbers: NumberReader) -> None:
        call.rank = RANK_PROVIDER_SDK
        call.service_tier = call.service_tier or label(span.attributes.get("anthropic.response.service_tier"))
        if compacted := numbers.count(span.attributes.get(f"{_COMPACTION}input_tokens")):
            output = numbers.count(span.attributes.get(f"{_COMPACTION}output_tokens"))
            call.passes = (ExtraPass("compaction", Usage(compacted, output)),)


class OpenInferenceAgentSdk(OpenInference):
    """OpenInference's instrumentor of the Claude Agent SDK. It sees no requests, and states each turn's total."""

    def amend(self, span: SpanData, call: ModelCallFact, numbers: NumberReader) -> None:
        super().amend(span, call, numbers)
        # Without a cost, the total is not the SDK's own. It adds up the counts with which each stream began.
        call.partial = "llm.cost.total" not in span.attributes
