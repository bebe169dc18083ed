"""The OpenTelemetry project's own instrumentations."""

from spanledger.ledger.dialects.payloads import gemini
from spanledger.ledger.dialects.producers.conventions import Reader
from spanledger.ledger.dialects.values import NumberReader
from spanledger.ledger.facts import ModelCallFact
from spanledger.ledger.spans import SpanData


class Official(Reader):
    reports_cache = True


class OpenAiV2(Reader):
    """The OpenAI instrumentation follows the conventions, and leaves out the cache."""


class GoogleGenAi(Official):
    def amend(self, span: SpanData, call: ModelCallFact, numbers: NumberReader) -> None:
        # With automatic function calling, one span covers several requests and reports the last.
        call.partial_if_tools_below = True


class VertexAi(Reader):
    """Also reads OpenLLMetry's Vertex AI instrumentor, which has the same scope and states a total."""

    def add_thoughts(self, span: SpanData, call: ModelCallFact) -> None:
        if call.usage.reasoning is None:
            gemini.add_thoughts(call, has_total=any(key.endswith(".total_tokens") for key in span.attributes))
