"""Billed requests, and the spans that a faithful producer would have made of them."""

import itertools
from datetime import UTC, datetime, timedelta

from tests.support.billing.bill import Request, Requests, days_from
from tests.support.provider import Usage
from tests.support.spans import BASE_NS, chat

MINI, SMALL, EMBEDDING = "gpt-5-mini-2025-08-07", "gpt-4.1-mini-2025-04-14", "text-embedding-3-small"
SONNET, HAIKU = "claude-sonnet-4-5-20250929", "claude-haiku-4-5-20251001"
ROUTED = "anthropic/claude-haiku-4.5"
START = datetime(2026, 12, 14, tzinfo=UTC)
DAYS = days_from(START.date(), 3)

_numbers = itertools.count(1)


def billed(model=MINI, day=0, usage=None, *, hour=9, **more):
    """A billed request, which by default costs $0.045 on MINI, $0.45 on SONNET and $0.15 on HAIKU."""
    number = next(_numbers)
    seller = "openrouter" if "/" in model else "anthropic" if "claude" in model else "openai"
    when = START + timedelta(days=day, hours=hour, seconds=number * 7 % 3000)
    prefix = f"gen-{when.timestamp():.0f}-" if seller == "openrouter" else "id-"
    return Request(
        **{
            "when": when,
            "seller": seller,
            "model": model,
            "usage": usage or Usage(100_000, 10_000),
            "id": f"{prefix}{number:020}",
            **more,
        }
    )


def bill_of(*requests):
    return Requests(requests)


def span_of(request, parent=None, *, seconds=1, more=None, **options):
    usage, start = request.usage, (request.when.timestamp() * 10**9 - BASE_NS) / 10**6
    attributes = {
        "gen_ai.usage.cache_read.input_tokens": usage.cached_input_tokens,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens,
        "spanledger.usage.web_searches": request.searches or None,
        **({"gen_ai.operation.name": "embeddings"} if "embedding" in request.model else {}),
        **(more or {}),
    }
    options = {"model": request.model, "provider": request.seller, "id": request.id, **options}
    tokens = options.pop("tokens", (usage.input_tokens, usage.output_tokens))
    return chat(parent, start, start + seconds * 1000, tokens, more=attributes, **options)


def verdicts(found):
    """Each row's verdict, by the day's number and the row's name."""
    by_row = {((row.day - START.date()).days, row.model or row.charge): row.verdict for row in found.rows}
    assert len(by_row) == len(found.rows)
    return by_row


def differing(found):
    return [row for row in found.rows if row.verdict != "match"]
