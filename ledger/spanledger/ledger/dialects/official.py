"""The OpenTelemetry project's own instrumentations."""

from spanledger.ledger.dialects.convention import Reader
from spanledger.ledger.dialects.values import Figures
from spanledger.ledger.facts import Model
from spanledger.ledger.spans import SpanData


class Official(Reader):
    reports_cache = True


class OpenAiV2(Reader):
    reports_cache = False


class GoogleGenAi(Official):
    def model(self, span: SpanData, figures: Figures) -> Model:
        model = super().model(span, figures)
        # With automatic function calling, one span covers several requests and reports the last.
        model.partial_if_tools_below = True
        return model
