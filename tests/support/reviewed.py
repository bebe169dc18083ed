"""Hand-made spans of the meter, with the review that it would have written."""

import json

from tests.support.spans import chat

CLAUDE = {"model": "claude-sonnet-4-5", "provider": "anthropic"}
TIME_IN_SYSTEM = {"cause": "system_changed", "character": 11, "looks_like": "time"}


def reviewed(parent, start=10, tokens=(10_000, 100), *, read=0, written=0, more=None, review=None, **options):
    """An answered call. `review` has the fields of the attribute, and by default there was nothing to find."""
    attributes = {
        "spanledger.meter.outcome": "answered",
        "spanledger.meter.review": json.dumps(review or {}),
        "gen_ai.usage.cache_read.input_tokens": read,
        "gen_ai.usage.cache_write.input_tokens": written,
        "spanledger.usage.cache_write_1h.input_tokens": 0,
    }
    return chat(parent, start, start + 5, tokens, scope="spanledger.meter", more=attributes | (more or {}), **options)


def changed(tokens, **fields):
    return {"change": {**TIME_IN_SYSTEM, "tokens": tokens, **fields}}


def refused(parent, start=10, status=429, **options):
    attributes = {"spanledger.meter.outcome": "refused", "http.response.status_code": status, "error.type": str(status)}
    return chat(parent, start, start + 5, (None, None), scope="spanledger.meter", more=attributes, error="", **options)
