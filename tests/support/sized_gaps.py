"""Runs whose gaps have a size. A million input tokens of gpt-5-mini cost $0.25."""

import json

from spanledger.ledger.dialects.producers import meter
from tests.support.spans import chat, task


def estimated(input_tokens, output_tokens=0):
    """The options that make a span the meter's, of a call that was cut off before any count came."""
    estimate = json.dumps({"input": input_tokens, "output": output_tokens})
    more = {meter.OUTCOME: "cut_off", meter.ESTIMATE: [estimate]}
    return {"tokens": (None, None), "more": more, "scope": meter.SCOPE, "error": "timed out"}


def spent(subject, usd=0, missing_usd=0, **options):
    own = task(subject, **options)
    answered = [chat(own, tokens=(round(usd * 4e6), 0))] if usd else []
    return [own, *answered, *([chat(own, 30, 40, **estimated(round(missing_usd * 4e6)))] if missing_usd else [])]
