"""A provider's response: its usage object, the tools that the provider ran, and all else that the charge depends on."""

from collections.abc import Callable, Mapping
from typing import Any

from spanledger.ledger.dialects.payloads.counts import CountsByKey, counts_in, note_unread, take_counts
from spanledger.ledger.dialects.payloads.provider_tools import (
    add_grounding,
    add_provider_tools,
    guardrail_usage,
    mentions_other_work,
    units_in,
)
from spanledger.ledger.dialects.values import (
    NumberReader,
    dig,
    first_of,
    is_mapping,
    mapping,
    mappings,
    parsed,
    positive,
)
from spanledger.ledger.facts import ExtraPass, Reply, Usage
from spanledger.ledger.figures import total
from spanledger.ledger.pricing.rates import MODALITIES
from spanledger.ledger.pricing.sellers import GUARDRAILS
from spanledger.ledger.text import label
from spanledger.ledger.usage_arithmetic import UNKNOWN_TOOL, add_unit, sum_usage

RawUsage = Mapping[str, Any]

MAX_PASSES = 64
MAX_CHARGE_USD = 1_000_000

_XAI_TICKS_PER_USD = 10**10


def read_response(body: Mapping[str, Any], numbers: NumberReader) -> Reply:
    """Reads a response of OpenAI's, Anthropic's, Gemini's or Bedrock's API, as sent or as their SDKs dump it."""
    raw = mapping(first_of(body, ("usage", "usageMetadata", "usage_metadata")) or dig(body, "x_groq", "usage"))
    raw = mapping(raw.get("billed_units") or dig(body, "meta", "billed_units")) or raw  # Cohere's
    usage, unread = read_usage(raw, numbers)
    reply = Reply(
        usage,
        response_id=label(first_of(body, ("id", "responseId", "response_id"))),
        model=label(
            first_of(body, ("model", "modelVersion", "model_version"))
            or dig(body, "trace", "promptRouter", "invokedModelId")
        ),
        finish_reason=label(_finish_reason(body)),
        service_tier=label(_tier(body, raw)),
        region=label(raw.get("inference_geo")),
        unread=unread or None,
    )
    if "cost" in raw or "cost_in_usd_ticks" in raw:
        _read_charge(reply, raw)
    if details := mapping(body.get("stop_details")):
        reply.refusal = label(details.get("category")) or "none"
    if "iterations" in raw:
        _read_passes(reply, raw, numbers)
    _read_provider_tools(reply, body, raw, numbers)
    return reply


def listed_passes(attribute: Any, usage_of: Callable[[RawUsage], Usage]) -> tuple[ExtraPass, ...]:
    """Reads passes from a JSON list, each of whose items has a `kind`, a `model` and its counts."""
    if not isinstance(listed := parsed(attribute or ()), list | tuple):
        return (ExtraPass("unreadable", Usage()),)  # a limit on its length has cut it, which makes a gap
    items = mappings(listed)[:MAX_PASSES]
    return tuple(ExtraPass(label(one.get("kind")) or "pass", usage_of(one), label(one.get("model"))) for one in items)


def nanos_of(usd: object) -> int | None:
    if isinstance(usd, bool) or not isinstance(usd, int | float | str):
        return None
    amount = 0 if usd in (0, "0", "0.0") else positive(usd)
    return None if amount is None or amount > MAX_CHARGE_USD else round(amount * 10**9)


def _finish_reason(body: Mapping[str, Any]) -> Any:
    first = mapping(dig(body, "choices", 0) or dig(body, "candidates", 0)) or body
    return first_of(first, ("finish_reason", "finishReason", "stop_reason", "stopReason"))


def _tier(body: Mapping[str, Any], raw: RawUsage) -> Any:
    if raw.get("speed") == "fast":
        return "fast"
    tier = first_of(raw, ("service_tier", "serviceTier", "trafficType", "traffic_type"))
    if dig(body, "performanceConfig", "latency") == "optimized":
        return "latency_optimized"
    return tier or body.get("service_tier") or dig(body, "serviceTier", "type")


def _read_charge(reply: Reply, raw: RawUsage) -> None:
    """Reads the seller's stated charge. Proxies write an estimate under `cost` too, so a bare one is only quoted."""
    cost = raw.get("cost")
    if is_mapping(cost):  # Perplexity
        reply.charge_nanos = nanos_of(dig(cost, "total_cost"))
    elif ticks := positive(raw.get("cost_in_usd_ticks")):
        reply.charge_nanos = nanos_of(ticks / _XAI_TICKS_PER_USD)
    elif not ("is_byok" in raw or "cost_details" in raw):
        reply.quoted_nanos = nanos_of(cost)
    elif (fee := nanos_of(cost)) is not None:
        # With the user's own key, OpenRouter charges its fee and the provider the rest.
        upstream = nanos_of(dig(raw, "cost_details", "upstream_inference_cost")) if raw.get("is_byok") else 0
        if upstream is not None:
            reply.charge_nanos = fee + upstream
        elif fee:
            note_unread(reply, "usage.cost, a fee beside the provider's own charge")


def _read_passes(reply: Reply, raw: RawUsage, numbers: NumberReader) -> None:
    """Reads Anthropic's `iterations`. The top-level counts cover only those of the model that answered."""
    entries = mappings(raw.get("iterations"))
    answered_by = next((one.get("model") for one in entries if one.get("type") == "fallback_message"), None)
    answering: list[Usage] = []
    passes: list[ExtraPass] = []
    for entry in entries:
        kind, usage = str(entry.get("type")), read_usage(entry, numbers)[0]
        if kind == "fallback_message" or (kind == "message" and answered_by in (None, entry.get("model"))):
            answering.append(usage)
        elif (kind == "message" and not usage.output) or len(passes) == MAX_PASSES:
            # Whether a refusal without output is billed depends on its category, which the response does not give.
            reply.unread = {**(reply.unread or {}), f"usage.iterations.{kind[:40]}.input_tokens": usage.input or 0}
        else:
            name = "declined" if kind == "message" else kind.removesuffix("_message")
            passes.append(ExtraPass(label(name) or "pass", usage, label(entry.get("model"))))
    if passes:
        reply.passes = tuple(passes)
        if answering and "prompt_tokens" in raw:  # LiteLLM has added them all up
            units, reply.usage = reply.usage.units, sum_usage(answering)
            reply.usage.units = units
    reply.model = label(answered_by) or reply.model


def _read_provider_tools(reply: Reply, body: Mapping[str, Any], raw: RawUsage, numbers: NumberReader) -> None:
    usage, stated = reply.usage, mapping(body.get("tool_usage"))
    units = units_in(body)
    if "web_search" in stated or "web_search_requests" in mapping(raw.get("server_tool_use")):
        units = [unit for unit in units if unit != "web_searches"]
        add_unit(usage, "web_searches", numbers.count(dig(stated, "web_search", "num_requests")))
    if dig(stated, "image_gen", "total_tokens"):
        units = [unit for unit in units if unit != "images"]
        tool = next((one for one in mappings(body.get("tools")) if one.get("type") == "image_generation"), {})
        drawing, model = read_usage(stated["image_gen"], numbers)[0], label(tool.get("model")) or "gpt-image-1"
        reply.passes = (*(reply.passes or ()), ExtraPass("image_generation", drawing, model))
    if drawn := mapping(body.get("svg_usage")):
        reply.passes = (
            *(reply.passes or ()),
            ExtraPass("svg", read_usage(drawn, numbers)[0], label(drawn.get("model"))),
        )
    add_provider_tools(usage, units)
    add_grounding(usage, body, raw, numbers)
    if (guarding := guardrail_usage(body, numbers)) and usage.input:
        reply.passes = (*(reply.passes or ()), ExtraPass("guardrail", guarding, GUARDRAILS))
    elif guarding:  # no model has run
        reply.usage, reply.model = guarding, GUARDRAILS
    elif not usage.units and mentions_other_work(body):
        add_unit(usage, UNKNOWN_TOOL, 1)


# Usage objects as providers and LangChain write them, converted so that totals include their parts.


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


def read_usage(raw: RawUsage, numbers: NumberReader) -> tuple[Usage, CountsByKey]:
    """Reads any provider's usage object, whose keys tell the provider. Also returns the counts that we do not know."""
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


def _anthropic(raw: RawUsage, numbers: NumberReader) -> Usage:
    return Usage(
        input=numbers.count(raw.get("input_tokens")),
        output=numbers.count(raw.get("output_tokens")),
        cache_read=numbers.count(raw.get("cache_read_input_tokens")),
        cache_write=numbers.count(raw.get("cache_creation_input_tokens")),
        reasoning=numbers.count(dig(raw, "output_tokens_details", "thinking_tokens")),
        cache_write_1h=numbers.count(dig(raw, "cache_creation", "ephemeral_1h_input_tokens")),
    )


def _openai(raw: RawUsage, numbers: NumberReader) -> Usage:
    """Reads the usage of Chat Completions, Responses, Images or Realtime, and of the hosts that imitate them."""
    asked, answered = ("prompt", "completion") if "prompt_tokens" in raw else ("input", "output")
    details = mapping(raw.get(f"{asked}_tokens_details"))
    return Usage(
        input=numbers.count(raw.get(f"{asked}_tokens")),
        output=numbers.count(raw.get(f"{answered}_tokens")),
        cache_read=numbers.count(details.get("cached_tokens")),
        reasoning=numbers.count(dig(raw, f"{answered}_tokens_details", "reasoning_tokens")),
        by_modality=details.get("audio_tokens") is not None or None,
    )


def _bedrock(raw: RawUsage, numbers: NumberReader) -> Usage:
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


def _gemini(raw: RawUsage, numbers: NumberReader) -> Usage:
    """Reads Gemini's usage, in camel or snake case. Its output leaves out thoughts, and it omits counts of zero."""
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


def _interaction_as_gemini(raw: RawUsage) -> RawUsage:
    """Renames the counts of Gemini's Interactions API, which has the same figures under other names."""
    renamed = {_INTERACTION_NAMES.get(key, key): value for key, value in raw.items() if key != "initial_input_tokens"}
    for key in [key for key in renamed if key.endswith("TokensDetails")]:
        renamed[key] = [{**one, "tokenCount": one.get("tokens")} for one in mappings(renamed[key])]
    return renamed


def langchain_tier(raw: RawUsage) -> str | None:
    details = mapping(raw.get("input_token_details"))
    return next((tier for tier in _LANGCHAIN_TIERS if tier in details), None)


def langchain_usage(raw: RawUsage, numbers: NumberReader) -> Usage:
    """Reads a message's `usage_metadata`. Where writes are split by lifetime, `cache_creation` is a false 0."""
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
