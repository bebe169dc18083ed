"""Microsoft's Agent Framework for Python, and its Semantic Kernel for Python, .NET and Java."""

from spanledger.ledger.dialects.producers.conventions import Reader
from spanledger.ledger.spans import SpanData


class AgentFramework(Reader):
    """Agent Framework reports cache and reasoning only under the latest conventions, so absence proves nothing."""

    def variant(self, span: SpanData) -> str:
        return "" if span.attributes.keys().isdisjoint(self.cache_read_names) else "latest"


KERNEL_OPERATIONS = (
    *("chat.completions", "chat.streaming_completions"),
    *("text.completions", "text.streaming_completions", "text_completions"),
)


class SemanticKernel(Reader):
    scope = "semantic_kernel"
    input_names = (*Reader.input_names, "gen_ai.response.prompt_tokens")
    output_names = (*Reader.output_names, "gen_ai.response.completion_tokens")
    operation_roles = Reader.operation_roles | dict.fromkeys(KERNEL_OPERATIONS, "model")
