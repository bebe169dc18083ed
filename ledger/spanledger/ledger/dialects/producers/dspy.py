"""DSPy under OpenInference. A call's counts are only in its output, which is DSPy's response as Python prints it."""

import re

from spanledger.ledger.dialects.payloads.counts import take_counts
from spanledger.ledger.dialects.producers.openinference import OpenInference
from spanledger.ledger.dialects.values import NumberReader, parsed, parsed_repr
from spanledger.ledger.facts import ModelCallFact
from spanledger.ledger.spans import Content, Message, SpanData
from spanledger.ledger.text import label
from spanledger.ledger.usage_arithmetic import usage_by_field

# Each field has a line of its own, and the answer's text has its line breaks escaped, so it cannot pose as one.
_FIELD = re.compile(r"^    (\w+)=(.*),$", re.MULTILINE)
_COUNT = re.compile(r"(\w+)=(\d{1,15})\b")


class Dspy(OpenInference):
    def variant(self, span: SpanData) -> str:
        return "" if self.has_usage(span) else "printed"

    def amend(self, span: SpanData, call: ModelCallFact, numbers: NumberReader) -> None:
        super().amend(span, call, numbers)
        fields = _printed_fields(span)
        if self.has_usage(span) or "usage" not in fields:
            return
        counts: dict[str, float] = {name: int(count) for name, count in _COUNT.findall(fields["usage"])}
        call.usage = usage_by_field(lambda name: numbers.count(counts.get(f"{name}_tokens")))
        call.unread = take_counts(call.usage, {name: count for name, count in counts.items() if count}) or None
        model, response_id, reason = (label(parsed_repr(fields.get(key))) for key in ("model", "id", "finish_reason"))
        call.request_model, call.response_model = call.request_model or call.response_model, model
        call.response_id, call.finish_reason, call.replays_keep_id = response_id, reason, True

    def model_content(self, span: SpanData, call: ModelCallFact) -> Content:
        content = super().model_content(span, call)
        if isinstance(text := parsed_repr(_printed_fields(span).get("text")), str):
            content.result = Message("ai", text)
        return content


def _printed_fields(span: SpanData) -> dict[str, str]:
    output = parsed(span.attributes.get("output.value"))
    return dict(_FIELD.findall(output)) if isinstance(output, str) and output.startswith("Response(\n") else {}
