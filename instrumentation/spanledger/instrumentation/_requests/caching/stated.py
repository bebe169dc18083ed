"""The cache diagnostics that Anthropic and OpenAI put in an answer, if the request names the one before it."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from spanledger.instrumentation._requests.caching.comparison import Comparison
from spanledger.ledger.dialects.values import NumberReader, dig, mapping
from spanledger.ledger.facts import Usage
from spanledger.ledger.reviews import Change

# Another model and a compaction are no faults, and the other reasons say that the provider cannot tell.
_REASONS = {
    "system_changed": Change("system_changed"),
    "tools_changed": Change("tools_changed"),
    "messages_changed": Change("history_changed"),
    "input_changed": Change("history_changed"),
    "prompt_cache_key_changed": Change("settings_changed", setting="prompt_cache_key"),
    "text_format_changed": Change("settings_changed", setting="text.format"),
    "reasoning_effort_changed": Change("settings_changed", setting="reasoning.effort"),
    "verbosity_changed": Change("settings_changed", setting="text.verbosity"),
    "service_tier_changed": Change("settings_changed", setting="service_tier"),
}


def with_diagnostics(own: Change | None, body: Mapping[str, Any], usage: Usage, compared: Comparison) -> Change | None:
    """The provider's word decides the cause. Where we saw the same, our position and our count are the more exact."""
    stated = mapping(dig(body, "diagnostics", "cache_miss_reason") or body.get("prompt_cache_diagnostics"))
    if not stated:
        return own
    reason = str(stated.get("reason") or stated.get("type"))
    if reason == "context_compacted":
        return None
    if not (change := _REASONS.get(reason)):
        return own
    if own and own.tokens:
        # OpenAI's input includes the system text.
        agrees = own.cause == change.cause or (reason, own.cause) == ("input_changed", "system_changed")
        return replace(own if agrees else change, tokens=own.tokens, may_be_meant=False, is_stated=True)
    missed = NumberReader().count(stated.get("cache_missed_input_tokens") or stated.get("cache_missed_tokens")) or 0
    if reusable := NumberReader().count(stated.get("comparison_reusable_tokens")):
        missed = min(missed, reusable - (usage.cache_read or 0))
    tokens = min(missed, (usage.input or 0) - (usage.cache_read or 0))
    is_meant = change.cause in compared.parts_with_new_content(has_read=bool(usage.cache_read))
    return replace(change, tokens=tokens, is_stated=True) if tokens > 0 and not is_meant else own
