"""Usage objects as providers and LangChain write them, converted so that totals include their parts."""

from collections.abc import Mapping
from typing import Any

from spanledger.ledger.dialects.counts import take_counts
from spanledger.ledger.dialects.signs.usage_objects import CountsByKey, counts_in
from spanledger.ledger.dialects.values import NumberReader, dig, mapping, mappings, positive
from spanledger.ledger.facts import Usage
from spanledger.ledger.figures import total
from spanledger.ledger.pricing.units import MODALITIES
from spanledger.ledger.usage_arithmetic import add_unit

Raw = Mapping[str, Any]

_LANGCHAIN_TIERS = ("flex", "priority")
_GEMINI_DETAILS = {
    "prompt": "input_{}_tokens",
    "tooluseprompt": "input_{}_tokens",
    "cache": "cache_{}_read_tokens",
    "candidates": "output_{}_tokens",
    "response": "output_{}_tokens",
}
_INTERACTION_NAMES = {
    "total_input_tokens": "promptTokenCount",
    "total_output_tokens": "candidatesTokenCount",
    "total_thought_tokens": "thoughtsTokenCount",
    "total_cached_tokens": "cachedContentTokenCount",
    "total_tool_use_tokens": "toolUsePromptTokenCount",
    "total_tokens": "totalTokenCount",
    "input_tokens_by_modality": "promptTokensDetails",
    "output_tokens_by_modality": "candidatesTokensDetails",
    "cached_tokens_by_modality": "cacheTokensDetails",
    "tool_use_tokens_by_modality": "toolUsePromptTokensDetails",
}


def read_usage(raw: Raw, numbers: NumberReader) -> tuple[Usage, CountsByKey]:
    """Of any provider, told by its keys. With it come the counts that we do not know."""
    if not raw:
        return Usage(), {}
    if "total_input_tokens" in raw:
        raw = _interaction_as_gemini(raw)
    if "promptTokenCount" in raw or "prompt_token_count" in raw:
        usage, exclusive = _gemini(raw, numbers), False
    elif "inputTokens" in raw:
        usage, exclusive = _bedrock(raw, numbers), not ("cachedContentTokens" in raw or "cachedInputTokens" in raw)
    elif "prompt_tokens" in raw or "input_tokens_details" in raw or "input_token_details" in raw:
        usage, exclusive = _openai(raw, numbers), False
    else:
        usage, exclusive = _anthropic(raw, numbers), True
    if raw.get("type") == "duration":
        add_unit(usage, "audio_seconds", positive(raw.get("seconds")))
    return usage, take_counts(usage, counts_in("usage", raw), input_leaves_out_cache=exclusive)


def _anthropic(raw: Raw, numbers: NumberReader) -> Usage:
    return Usage(
        input=numbers.count(raw.get("input_tokens")),
        output=numbers.count(raw.get("output_tokens")),
        cache_read=numbers.count(raw.get("cache_read_input_tokens")),
        cache_write=numbers.count(raw.get("cache_creation_input_tokens")),
        reasoning=numbers.count(dig(raw, "output_tokens_details", "thinking_tokens")),
        cache_write_1h=numbers.count(dig(raw, "cache_creation", "ephemeral_1h_input_tokens")),
    )


def _openai(raw: Raw, numbers: NumberReader) -> Usage:
    """Of Chat Completions, Responses, Images or Realtime, and of the hosts that imitate them."""
    asked, answered = ("prompt", "completion") if "prompt_tokens" in raw else ("input", "output")
    details = mapping(raw.get(f"{asked}_tokens_details"))
    return Usage(
        input=numbers.count(raw.get(f"{asked}_tokens")),
        output=numbers.count(raw.get(f"{answered}_tokens")),
        cache_read=numbers.count(details.get("cached_tokens")),
        reasoning=numbers.count(dig(raw, f"{answered}_tokens_details", "reasoning_tokens")),
        by_modality=details.get("audio_tokens") is not None or None,
    )


def _bedrock(raw: Raw, numbers: NumberReader) -> Usage:
    usage = Usage(
        input=numbers.count(raw.get("inputTokens")),
        output=numbers.count(raw.get("outputTokens")),
        cache_read=numbers.count(raw.get("cacheReadInputTokens")),
        cache_write=numbers.count(raw.get("cacheWriteInputTokens")),
    )
    if lifetimes := mappings(raw.get("cacheDetails")):
        usage.cache_write_1h = total(
            0, *(numbers.count(one.get("inputTokens")) for one in lifetimes if one.get("ttl") == "1h")
        )
    return usage


def _gemini(raw: Raw, numbers: NumberReader) -> Usage:
    """Gemini's output leaves out thoughts, and it omits counts of zero. Keys are in camel or snake case."""
    counts = {str(key).replace("_", "").lower().removesuffix("tokencount"): value for key, value in raw.items()}
    prompt, thoughts = numbers.count(counts.get("prompt")), numbers.count(counts.get("thoughts"))
    usage = Usage(
        input=None if prompt is None else total(prompt, numbers.count(counts.get("tooluseprompt"))),
        output=total(numbers.count(counts.get("candidates", counts.get("response"))), thoughts),
        cache_read=numbers.count(counts.get("cachedcontent") or 0),
        reasoning=thoughts,
    )
    if usage.output is None and prompt is not None and numbers.count(counts.get("total")) == usage.input:
        usage.output = 0
    for part, unit in _GEMINI_DETAILS.items():
        for detail in mappings(counts.get(f"{part}tokensdetails")):
            usage.by_modality = usage.by_modality or "output" in unit or not usage.output or None
            if (modality := str(detail.get("modality")).lower().rpartition(".")[2]) in MODALITIES:
                count = numbers.count(detail.get("tokenCount", detail.get("token_count")))
                add_unit(usage, unit.format(modality), count)
    return usage


def _interaction_as_gemini(raw: Raw) -> Raw:
    """Gemini's Interactions API has the same figures under other names."""
    renamed = {_INTERACTION_NAMES.get(key, key): value for key, value in raw.items() if key != "initial_input_tokens"}
    for key in [key for key in renamed if key.endswith("TokensDetails")]:
        renamed[key] = [{**one, "tokenCount": one.get("tokens")} for one in mappings(renamed[key])]
    return renamed


def langchain_tier(raw: Raw) -> str | None:
    details = mapping(raw.get("input_token_details"))
    return next((tier for tier in _LANGCHAIN_TIERS if tier in details), None)


def langchain_usage(raw: Raw, numbers: NumberReader) -> Usage:
    """A message's `usage_metadata`. Where writes are split by lifetime, `cache_creation` is a false 0."""
    tier = langchain_tier(raw)
    details = {side: mapping(raw.get(f"{side}_token_details")) for side in ("input", "output")}

    def detail(side: str, name: str) -> int | None:
        count = details[side].get(name, tier and details[side].get(f"{tier}_{name}"))
        return None if count is None else numbers.count(count)

    one_hour = detail("input", "ephemeral_1h_input_tokens")
    split = total(detail("input", "ephemeral_5m_input_tokens"), one_hour)
    written = detail("input", "cache_creation")
    usage = Usage(
        input=numbers.count(raw.get("input_tokens")),
        output=numbers.count(raw.get("output_tokens")),
        cache_read=detail("input", "cache_read"),
        cache_write=written if split is None else max(split, written or 0),
        reasoning=detail("output", "reasoning"),
        cache_write_1h=one_hour if split is None else one_hour or 0,
    )
    for side in ("input", "output"):
        for modality in MODALITIES:
            if count := detail(side, modality):
                add_unit(usage, f"{side}_{modality}_tokens", count)
    return usage
