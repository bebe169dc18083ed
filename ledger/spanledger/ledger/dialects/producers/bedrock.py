"""Amazon Bedrock under the instrumentors of botocore and OpenLLMetry."""

from spanledger.ledger.dialects.producers.conventions import Reader
from spanledger.ledger.dialects.producers.openllmetry import OpenLlmetry
from spanledger.ledger.dialects.values import NumberReader
from spanledger.ledger.facts import ModelCallFact, Role
from spanledger.ledger.spans import SpanData


class Botocore(Reader):
    def role(self, span: SpanData) -> Role:
        names_a_provider = "gen_ai.system" in span.attributes or "gen_ai.provider.name" in span.attributes
        return super().role(span) if names_a_provider else "other"

    def variant(self, span: SpanData) -> str:
        return "" if str(span.attributes.get("rpc.method")).startswith("Converse") else "invoke"


class OpenLlmetryBedrock(OpenLlmetry):
    def amend(self, span: SpanData, call: ModelCallFact, numbers: NumberReader) -> None:
        super().amend(span, call, numbers)
        call.provider = "aws.bedrock"  # older versions name the model's maker
