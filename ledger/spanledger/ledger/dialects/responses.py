"""A provider's whole response: its usage, and all else in it that the charge depends on."""

from collections.abc import Callable, Mapping
from typing import Any

from spanledger.ledger.dialects.provider_tools import UNKNOWN_TOOL, add_provider_tools, unit_of_part
from spanledger.ledger.dialects.raw_usage import Raw, read_usage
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
from spanledger.ledger.text import label
from spanledger.ledger.usage_arithmetic import add_unit, added

MAX_PASSES = 64
MAX_CHARGE_USD = 1_000_000

_XAI_TICKS_PER_USD = 10**10


def read_response(body: Mapping[str, Any], numbers: NumberReader) -> Reply:
    """In the shape of OpenAI's, Anthropic's, Gemini's or Bedrock's API, as sent or as their SDKs dump it."""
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
        charge_nanos=_charge(raw),
        unread=unread or None,
    )
    if "iterations" in raw:
        _read_passes(reply, raw, numbers)
    _read_provider_tools(reply, body, raw, numbers)
    return reply


def listed_passes(attribute: Any, usage_of: Callable[[Raw], Usage]) -> tuple[ExtraPass, ...]:
    """From a JSON list, each of whose items has a `kind`, a `model` and its counts."""
    items = mappings(parsed(attribute))[:MAX_PASSES]
    return tuple(ExtraPass(label(one.get("kind")) or "pass", usage_of(one), label(one.get("model"))) for one in items)


def nanos_of(usd: object) -> int | None:
    if isinstance(usd, bool) or not isinstance(usd, int | float | str):
        return None
    amount = 0 if usd in (0, "0", "0.0") else positive(usd)
    return None if amount is None or amount > MAX_CHARGE_USD else round(amount * 10**9)


def _finish_reason(body: Mapping[str, Any]) -> Any:
    first = mapping(dig(body, "choices", 0) or dig(body, "candidates", 0)) or body
    return first_of(first, ("finish_reason", "finishReason", "stop_reason", "stopReason"))


def _tier(body: Mapping[str, Any], raw: Raw) -> Any:
    if raw.get("speed") == "fast":
        return "fast"
    tier = first_of(raw, ("service_tier", "serviceTier", "trafficType", "traffic_type"))
    if dig(body, "performanceConfig", "latency") == "optimized":
        return "latency_optimized"
    return tier or body.get("service_tier") or dig(body, "serviceTier", "type")


def _charge(raw: Raw) -> int | None:
    """Proxies write their own estimate under `cost` too, so it counts only in the sellers' own shapes."""
    cost = raw.get("cost")
    if is_mapping(cost):  # Perplexity
        return nanos_of(dig(cost, "total_cost"))
    if ticks := positive(raw.get("cost_in_usd_ticks")):
        return nanos_of(ticks / _XAI_TICKS_PER_USD)
    if (fee := nanos_of(cost)) is None or not ("is_byok" in raw or "cost_details" in raw):
        return None
    # With the user's own key, OpenRouter charges its fee and the provider the rest.
    upstream = nanos_of(dig(raw, "cost_details", "upstream_inference_cost")) if raw.get("is_byok") else 0
    return None if upstream is None else fee + upstream


def _read_passes(reply: Reply, raw: Raw, numbers: NumberReader) -> None:
    """Anthropic's top-level counts cover only the iterations of the model that answered."""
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
            units, reply.usage = reply.usage.units, added(answering)
            reply.usage.units = units
    reply.model = label(answered_by) or reply.model


def _read_provider_tools(reply: Reply, body: Mapping[str, Any], raw: Raw, numbers: NumberReader) -> None:
    usage, stated = reply.usage, mapping(body.get("tool_usage"))
    units = [unit for part in mappings(first_of(body, ("output", "content"))) if (unit := unit_of_part(part))]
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
    for tool in mappings(raw.get("grounding_tool_count")):
        unit = "web_searches" if tool.get("type") == "google_search" else UNKNOWN_TOOL
        add_unit(usage, unit, numbers.count(tool.get("count")))
    for candidate in mappings(body.get("candidates")) or [body]:
        grounding = mapping(first_of(candidate, ("groundingMetadata", "grounding_metadata")))
        queries = first_of(grounding, ("webSearchQueries", "web_search_queries"))
        units += ["web_searches" for query in queries if query] if isinstance(queries, list) else []
    add_provider_tools(usage, units)
