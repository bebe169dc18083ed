"""The spans that Anthropic's Python SDK emits by itself."""

from typing import ClassVar

from spanledger.ledger.dialects.convention import OPERATION, Reader
from spanledger.ledger.dialects.values import Figures
from spanledger.ledger.facts import RANK_PROVIDER_SDK, Model, Role
from spanledger.ledger.spans import SpanData
from spanledger.ledger.text import label


class AnthropicSdk(Reader):
    cache_write_1h_names: ClassVar = ("anthropic.usage.cache_creation.ephemeral_1h_input_tokens",)
    reports_cache = True

    def role(self, span: SpanData) -> Role:
        # Token counting and other free requests name a model, but no operation.
        return super().role(span) if OPERATION in span.attributes else "other"

    def model(self, span: SpanData, figures: Figures) -> Model:
        model = super().model(span, figures)
        model.rank = RANK_PROVIDER_SDK
        model.service_tier = model.service_tier or label(span.attributes.get("anthropic.response.service_tier"))
        return model
