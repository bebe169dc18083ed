"""From a request and its answer to the call that the ledger and the budgets count."""

from collections.abc import Mapping
from typing import Any

from spanledger.instrumentation._meter.endpoints import ModelRequest
from spanledger.instrumentation._meter.events import BEDROCK_METRICS, Answer
from spanledger.ledger.dialects.convention import FETCH
from spanledger.ledger.dialects.responses import read_response
from spanledger.ledger.dialects.values import NumberReader, dig, mapping, mappings, positive
from spanledger.ledger.facts import RANK_METER, ModelCallFact, Usage
from spanledger.ledger.figures import total
from spanledger.ledger.text import label
from spanledger.ledger.usage_arithmetic import add_unit

_BEDROCK_COUNTS = {
    "inputTokens": ("inputTokenCount", "x-amzn-bedrock-input-token-count"),
    "outputTokens": ("outputTokenCount", "x-amzn-bedrock-output-token-count"),
    "cacheReadInputTokens": ("cacheReadInputTokenCount", "x-amzn-bedrock-cache-read-input-token-count"),
    "cacheWriteInputTokens": ("cacheWriteInputTokenCount", "x-amzn-bedrock-cache-write-input-token-count"),
}
_LATENCY, _BEDROCK_TIER = "x-amzn-bedrock-performanceconfig-latency", "x-amzn-bedrock-service-tier"
_GEMINI_TIER = "x-gemini-service-tier"
_TIERS_THAT_ARE_GRANTED = ("flex", "priority", "fast")

BILLING_HEADERS = (_LATENCY, _BEDROCK_TIER, _GEMINI_TIER, *(header for _, header in _BEDROCK_COUNTS.values()))


def asked_for(request: ModelRequest) -> ModelCallFact:
    """All that is known before the answer."""
    return ModelCallFact(
        Usage(),
        request.provider,
        request.model,
        rank=RANK_METER,
        embedding=request.operation == "embeddings",
        host=request.host,
        fetched=request.operation == FETCH,
    )


def answered(request: ModelRequest, answer: Answer, headers: Mapping[str, str]) -> ModelCallFact:
    body, numbers, call = answer.body, NumberReader(), asked_for(request)
    if not (body.get("usage") or body.get("usageMetadata")) and (counts := _usage_elsewhere(body, headers, numbers)):
        body = {**body, "usage": counts}
    reply = read_response(body, numbers)
    call.usage, call.passes, call.unread = reply.usage, reply.passes, reply.unread
    call.response_id, call.response_model = reply.response_id, reply.model
    call.region, call.charge_nanos = reply.region, reply.charge_nanos
    call.finish_reason = reply.finish_reason or label(body.get("finish_reason"))
    call.service_tier = _tier(request, reply.service_tier, headers)
    _complete_for_its_kind(call, request, body, numbers)
    if numbers.anomalies:
        call.unread = {**(call.unread or {}), "counts that are no whole numbers": 0.5}
    if not answer.is_intact and request.operation == "chat" and body.get("tools") and "tool_usage" not in body:
        call.unread = {**(call.unread or {}), "the tool calls of an answer that was too large to read": 0.5}
    return call


def is_a_models(call: ModelCallFact, headers: Mapping[str, str]) -> bool:
    """Whether an answer proves that a model gave it. Other services may name a `model`, or count a `usage`, too."""
    if call.usage.input is not None and call.usage.output:
        return True
    is_counted_by_bedrock = any(header in headers for _, header in _BEDROCK_COUNTS.values())
    return is_counted_by_bedrock or bool(call.response_model and (call.usage.input or call.finish_reason))


def _usage_elsewhere(body: Mapping[str, Any], headers: Mapping[str, str], numbers: NumberReader) -> dict[str, Any]:
    """Bedrock counts for the models whose own answer does not, and Vertex counts each text that it embeds."""
    statistics = [mapping(dig(one, "embeddings", "statistics")) for one in mappings(body.get("predictions"))]
    if tokens := total(*(numbers.count(one.get("token_count")) for one in statistics)):
        return {"prompt_tokens": tokens}
    metrics = mapping(body.get(BEDROCK_METRICS))
    counts = {name: metrics.get(metric, headers.get(header)) for name, (metric, header) in _BEDROCK_COUNTS.items()}
    counts["inputTokens"] = counts["inputTokens"] or body.get("inputTextTokenCount")
    return counts if counts["inputTokens"] else {}


def _tier(request: ModelRequest, stated: str | None, headers: Mapping[str, str]) -> str | None:
    if request.tier and request.tier.startswith("completion_window"):  # the answer does not repeat it
        return request.tier
    if headers.get(_LATENCY) == "optimized":
        return "latency_optimized"
    asked = request.tier if request.tier in _TIERS_THAT_ARE_GRANTED else None
    return label(headers.get(_BEDROCK_TIER)) or stated or label(headers.get(_GEMINI_TIER)) or asked


def _complete_for_its_kind(
    call: ModelCallFact, request: ModelRequest, body: Mapping[str, Any], numbers: NumberReader
) -> None:
    usage = call.usage
    has_figures = usage.input is not None or usage.units
    if request.operation in ("embeddings", "rerank"):
        if not has_figures and (tokens := numbers.count(dig(body, "usage", "total_tokens"))):
            usage.input, call.unread = tokens, None
        if request.operation == "rerank" and usage.input:
            usage.output = usage.output or 0
    elif request.operation == "speech" and not has_figures:
        add_unit(usage, "input_characters", request.characters)
    elif request.operation == "transcription" and not has_figures:
        add_unit(usage, "audio_seconds", positive(body.get("duration")))
    elif request.operation == "image_generation":
        if not has_figures and isinstance(pictures := body.get("data") or body.get("predictions"), list):
            add_unit(usage, "images", len(pictures))
        elif not dig(body, "usage", "output_tokens_details"):
            add_unit(usage, "output_image_tokens", usage.output)
