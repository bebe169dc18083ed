"""Microsoft's Agent Framework for Python, and its Semantic Kernel for Python, .NET and Java."""

from spanledger.ledger.dialects.payloads import gemini
from spanledger.ledger.dialects.producers.conventions import Reader
from spanledger.ledger.facts import ModelCallFact
from spanledger.ledger.spans import SpanData


class AgentFramework(Reader):
    """Agent Framework reports cache and reasoning only under the latest conventions, so absence proves nothing."""

    def add_thoughts(self, span: SpanData, call: ModelCallFact) -> None:
        if call.provider == "gcp.gemini":
            gemini.add_thoughts(call, reports_thoughts=call.usage.cache_read is not None)


KERNEL_OPERATIONS = (
    *("chat.completions", "chat.streaming_completions"),
    *("text.completions", "text.streaming_completions", "text_completions"),
)


class SemanticKernel(Reader):
    input_names = (*Reader.input_names, "gen_ai.response.prompt_tokens")
    output_names = (*Reader.output_names, "gen_ai.response.completion_tokens")
    operation_roles = Reader.operation_roles | dict.fromkeys(KERNEL_OPERATIONS, "model")

    def input_leaves_out_cache(self, span: SpanData) -> bool:
        return "bedrock" in str(span.attributes.get("gen_ai.system")).lower()

    def add_thoughts(self, span: SpanData, call: ModelCallFact) -> None:
        if (call.provider or "").lower().startswith(("google", "vertex")):
            gemini.add_thoughts(call)
