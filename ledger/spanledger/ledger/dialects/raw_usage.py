"""Usage as providers and LangChain write it, converted so that totals include their parts."""

from collections.abc import Mapping
from typing import Any

from spanledger.ledger.dialects.values import Figures, dig, mapping, total
from spanledger.ledger.facts import Usage

_LANGCHAIN_TIERS = ("flex", "priority")


def anthropic_usage(raw: Mapping[str, Any], figures: Figures) -> Usage:
    """Anthropic's input leaves out cache reads and writes."""
    uncached = figures.count(raw.get("input_tokens"))
    read = figures.count(raw.get("cache_read_input_tokens"))
    written = figures.count(raw.get("cache_creation_input_tokens"))
    return Usage(
        input=None if uncached is None else total(uncached, read, written),
        output=figures.count(raw.get("output_tokens")),
        cache_read=read,
        cache_write=written,
        reasoning=figures.count(dig(raw, "output_tokens_details", "thinking_tokens")),
        cache_write_1h=figures.count(dig(raw, "cache_creation", "ephemeral_1h_input_tokens")),
    )


def openai_usage(raw: Mapping[str, Any], figures: Figures) -> Usage:
    """Of the Chat Completions API or the Responses API."""
    asked, answered = ("prompt", "completion") if "prompt_tokens" in raw else ("input", "output")
    return Usage(
        input=figures.count(raw.get(f"{asked}_tokens")),
        output=figures.count(raw.get(f"{answered}_tokens")),
        cache_read=figures.count(dig(raw, f"{asked}_tokens_details", "cached_tokens")),
        reasoning=figures.count(dig(raw, f"{answered}_tokens_details", "reasoning_tokens")),
    )


def gemini_usage(raw: Mapping[str, Any], figures: Figures) -> Usage:
    """Gemini's output leaves out thoughts, and it omits counts of zero. Keys are in camel or snake case."""
    counts = {key.replace("_", "").lower().removesuffix("tokencount"): value for key, value in raw.items()}
    prompt = figures.count(counts.get("prompt"))
    thoughts = figures.count(counts.get("thoughts"))
    return Usage(
        input=None if prompt is None else total(prompt, figures.count(counts.get("tooluseprompt"))),
        output=total(figures.count(counts.get("candidates")), thoughts),
        cache_read=figures.count(counts.get("cachedcontent") or 0),
        reasoning=thoughts,
    )


def langchain_tier(raw: Mapping[str, Any]) -> str | None:
    details = mapping(raw.get("input_token_details"))
    return next((tier for tier in _LANGCHAIN_TIERS if tier in details), None)


def langchain_usage(raw: Mapping[str, Any], figures: Figures) -> Usage:
    """A message's `usage_metadata`. Where writes are split by lifetime, `cache_creation` is a false 0."""
    tier = langchain_tier(raw)

    def detail(side: str, name: str) -> int | None:
        details = mapping(raw.get(f"{side}_token_details"))
        return figures.count(details.get(name, details.get(f"{tier}_{name}")))

    one_hour = detail("input", "ephemeral_1h_input_tokens")
    split = total(detail("input", "ephemeral_5m_input_tokens"), one_hour)
    written = detail("input", "cache_creation")
    return Usage(
        input=figures.count(raw.get("input_tokens")),
        output=figures.count(raw.get("output_tokens")),
        cache_read=detail("input", "cache_read"),
        cache_write=written if split is None else max(split, written or 0),
        reasoning=detail("output", "reasoning"),
        cache_write_1h=one_hour,
    )
