"""OpenLIT."""

from spanledger.ledger.dialects.payloads import gemini
from spanledger.ledger.dialects.producers.conventions import Reader
from spanledger.ledger.facts import ModelCallFact
from spanledger.ledger.spans import SpanData


class OpenLit(Reader):
    reports_cache = True
    estimates_cost = True
    estimates_tokens = True

    def input_leaves_out_cache(self, span: SpanData) -> bool:
        """OpenLIT passes on each SDK's own input count."""
        return span.origin.scope.endswith((".anthropic", ".bedrock"))

    def add_thoughts(self, span: SpanData, call: ModelCallFact) -> None:
        if span.origin.scope.endswith((".google_ai_studio", ".google_adk", ".vertexai")):
            gemini.add_thoughts(call, reports_thoughts=not span.origin.scope.endswith(".vertexai"))
