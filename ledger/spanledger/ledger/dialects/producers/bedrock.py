"""Amazon Bedrock under the instrumentors of botocore and OpenLLMetry, which pass its counts on as they come."""

from spanledger.ledger.dialects.producers.conventions import Reader
from spanledger.ledger.dialects.producers.openllmetry import OpenLlmetry
from spanledger.ledger.dialects.values import NumberReader
from spanledger.ledger.facts import ModelCallFact, Role
from spanledger.ledger.spans import SpanData


class Botocore(Reader):
    reports_cache = True

    def role(self, span: SpanData) -> Role:
        names_a_provider = "gen_ai.system" in span.attributes or "gen_ai.provider.name" in span.attributes
        return super().role(span) if names_a_provider else "other"

    def input_leaves_out_cache(self, span: SpanData) -> bool:
        return True

    def amend(self, span: SpanData, call: ModelCallFact, numbers: NumberReader) -> None:
        if not str(span.attributes.get("rpc.method")).startswith("Converse"):  # only Converse has cache figures
            call.blind_to_cache_reads = call.blind_to_cache_writes = True


class OpenLlmetryBedrock(OpenLlmetry):
    def input_leaves_out_cache(self, span: SpanData) -> bool:
        return True

    def amend(self, span: SpanData, call: ModelCallFact, numbers: NumberReader) -> None:
        super().amend(span, call, numbers)
        call.provider = "aws.bedrock"  # older versions name the model's maker
