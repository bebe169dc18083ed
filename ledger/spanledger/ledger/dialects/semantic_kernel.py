"""Microsoft's Semantic Kernel, for Python, .NET and Java."""

from spanledger.ledger.dialects import gemini
from spanledger.ledger.dialects.convention import Reader
from spanledger.ledger.facts import ModelCallFact
from spanledger.ledger.spans import SpanData

OPERATIONS = (
    *("chat.completions", "chat.streaming_completions"),
    *("text.completions", "text.streaming_completions", "text_completions"),
)


class SemanticKernel(Reader):
    input_names = (*Reader.input_names, "gen_ai.response.prompt_tokens")
    output_names = (*Reader.output_names, "gen_ai.response.completion_tokens")
    operation_roles = Reader.operation_roles | dict.fromkeys(OPERATIONS, "model")

    def input_leaves_out_cache(self, span: SpanData) -> bool:
        return "bedrock" in str(span.attributes.get("gen_ai.system")).lower()

    def add_thoughts(self, span: SpanData, call: ModelCallFact) -> None:
        if (call.provider or "").lower().startswith(("google", "vertex")):
            gemini.add_thoughts(call)
