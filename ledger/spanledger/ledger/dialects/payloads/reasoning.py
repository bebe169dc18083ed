"""The sellers whose count of the output leaves out the reasoning that they bill."""

import re
from functools import lru_cache
from typing import NamedTuple

from spanledger.ledger.dialects.values import first_of
from spanledger.ledger.spans import SpanData


class ReasoningBeside(NamedTuple):
    models: re.Pattern[str]
    seller: re.Pattern[str]
    """The provider or host that counts so. Any other may pass those counts on, or convert them."""
    is_in_total: bool = True


GEMINI = ReasoningBeside(
    # Google's own API and the one that imitates OpenAI's. Source: the reference of `UsageMetadata`.
    re.compile(r"gemini-(?!1\.|2\.0-flash(?!-thinking)|embedding)", re.IGNORECASE),
    re.compile(r"^(google|gcp|vertex|gemini)|googleapis\.com"),
)
XAI = ReasoningBeside(
    # Chat completions and gRPC, but not the Responses API. Source: genai-prices' extractors for xAI.
    re.compile(r"grok-(?!2|3(?!-mini)|beta|vision|imagine|voice|.*non-reasoning)", re.IGNORECASE),
    re.compile(r"\bx[_.-]?ai\b"),
)
PERPLEXITY = ReasoningBeside(
    # Source: Perplexity's price list, which bills reasoning at a rate of its own.
    re.compile(r"sonar-deep-research", re.IGNORECASE),
    re.compile(r"perplexity"),
    is_in_total=False,
)

CONVERTING_RESELLERS = re.compile(r"openrouter|^gateway|ai-gateway\.vercel|bedrock|litellm| gen-$")
"""These state an output that includes the reasoning, whatever the maker does. OpenRouter's ids begin `gen-`."""

_API_KEYS = ("openai.api.type", "url.path", "url.full", "ai.model.provider")
_RESPONSES = re.compile(r"[rR]esponses?\b")
_CHAT_COMPLETIONS = re.compile(r"chat[_/.]?completion|\w\.chat\b", re.IGNORECASE)


@lru_cache(maxsize=1024)
def reasoning_beside(model: str | None) -> ReasoningBeside | None:
    return next((rule for rule in (GEMINI, XAI, PERPLEXITY) if rule.models.search(model or "")), None)


def used_responses_api(span: SpanData) -> bool | None:
    """True for the Responses API, False for chat completions, and None if the span does not say."""
    said = f"{first_of(span.attributes, _API_KEYS)} {span.attributes.get('gen_ai.operation.name')} {span.name}"
    return True if _RESPONSES.search(said) else False if _CHAT_COMPLETIONS.search(said) else None
