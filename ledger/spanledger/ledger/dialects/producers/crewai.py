"""CrewAI under OpenInference and OpenLLMetry. Its calls need the instrumentor of the provider's client as well."""

from typing import Any

from spanledger.ledger.dialects.producers.openinference import SPAN_KIND, OpenInference
from spanledger.ledger.dialects.producers.openllmetry import OpenLlmetry
from spanledger.ledger.facts import UsageSign
from spanledger.ledger.spans import SpanData


def _is_a_crews_total(value: Any) -> bool:
    """True for a crew's total. It cannot show that calls are missing, so an agent with no calls shows that instead.

    The total holds all that each agent's model object has ever used: in earlier kickoffs too, and a shared one twice.
    """
    return isinstance(value, str) and "successful_requests" in value


class OpenInferenceCrewAi(OpenInference):
    def repeats_its_calls(self, span: SpanData, value: Any) -> bool:
        return _is_a_crews_total(value) or super().repeats_its_calls(span, value)

    def stated_signs(self, span: SpanData) -> tuple[UsageSign, ...]:
        ran = span.attributes.get(SPAN_KIND) == "AGENT" and not span.failed
        return (UsageSign("marks", {f"{SPAN_KIND} AGENT": 0}),) if ran else ()


class OpenLlmetryCrewAi(OpenLlmetry):
    def repeats_its_calls(self, span: SpanData, value: Any) -> bool:
        return _is_a_crews_total(value)
