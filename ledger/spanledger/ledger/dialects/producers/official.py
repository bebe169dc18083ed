"""The OpenTelemetry project's instrumentation of Google's client. Its others need only the base reader."""

from spanledger.ledger.dialects.producers.conventions import Reader
from spanledger.ledger.dialects.values import NumberReader
from spanledger.ledger.facts import ModelCallFact
from spanledger.ledger.spans import SpanData


class GoogleGenAi(Reader):
    def amend(self, span: SpanData, call: ModelCallFact, numbers: NumberReader) -> None:
        # With automatic function calling, one span covers several requests and reports the last.
        call.partial_if_tools_below = True
