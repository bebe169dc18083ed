"""From a request, its answer and the answer's headers to the call that the ledger and budgets count."""

import re
from collections.abc import Mapping
from typing import Any

from spanledger.instrumentation._meter.answers import BEDROCK_METRICS, AnswerBuilder
from spanledger.instrumentation._meter.endpoints import ModelRequest
from spanledger.ledger.dialects.payloads.counts import ODD_COUNTS, note_unread
from spanledger.ledger.dialects.payloads.responses import read_response
from spanledger.ledger.dialects.producers.conventions import FETCH
from spanledger.ledger.dialects.values import NumberReader, dig, mapping, mappings, positive
from spanledger.ledger.facts import RANK_METER, ModelCallFact, Usage
from spanledger.ledger.figures import total
from spanledger.ledger.pricing.sellers import GUARDRAILS, SUBSCRIPTION_TIER
from spanledger.ledger.text import label
from spanledger.ledger.usage_arithmetic import UNKNOWN_TOOL, add_unit

_BEDROCK_COUNTS = {
    "inputTokens": ("inputTokenCount", "x-amzn-bedrock-input-token-count"),
    "outputTokens": ("outputTokenCount", "x-amzn-bedrock-output-token-count"),
    "cacheReadInputTokens": ("cacheReadInputTokenCount", "x-amzn-bedrock-cache-read-input-token-count"),
    "cacheWriteInputTokens": ("cacheWriteInputTokenCount", "x-amzn-bedrock-cache-write-input-token-count"),
}
_LATENCY, _BEDROCK_TIER = "x-amzn-bedrock-performanceconfig-latency", "x-amzn-bedrock-service-tier"
_GEMINI_TIER = "x-gemini-service-tier"
_TIERS_THAT_NO_ANSWER_REPEATS = ("completion_window", SUBSCRIPTION_TIER)
_TIERS_THAT_ARE_GRANTED = ("flex", "priority", "fast")

_CACHE_OF_ANSWERS = re.compile(r"(cf-aig-|cf-|helicone-|x-portkey-|x-openrouter-|x-)?cache(-status)?")
"""The headers in which a gateway or an HTTP cache says whether it answered by itself."""
_SENT_ONLY_WITH_A_HIT = "x-litellm-cache-key"
_CACHE_OF_PROMPTS = re.compile(r"prompt|prefix|kv")
_HIT = re.compile(r"hit\b|^(stale|updating)$", re.IGNORECASE)
_HIT_FIELDS = ("cache_hit", "cacheHit", "cached", "from_cache")


def call_from_request(request: ModelRequest) -> ModelCallFact:
    """The call as it is known before the answer."""
    return ModelCallFact(
        Usage(),
        request.provider,
        request.model,
        rank=RANK_METER,
        embedding=request.operation == "embeddings",
        host=request.host,
        fetched=request.operation == FETCH,
    )


def call_from_answer(request: ModelRequest, answer: AnswerBuilder, headers: Mapping[str, str]) -> ModelCallFact:
    body, numbers, call = answer.body, NumberReader(), call_from_request(request)
    if not (body.get("usage") or body.get("usageMetadata")) and (counts := _usage_elsewhere(body, headers, numbers)):
        body = {**body, "usage": counts}
    reply = read_response(body, numbers)
    call.usage, call.passes, call.unread = reply.usage, reply.passes, reply.unread
    call.response_id, call.response_model = reply.response_id, reply.model
    call.region, call.charge_nanos = request.region or reply.region, reply.charge_nanos
    call.quoted_nanos, call.refusal = reply.quoted_nanos, reply.refusal
    call.finish_reason = reply.finish_reason or label(body.get("finish_reason"))
    call.service_tier = _tier(request, reply.service_tier, headers)
    hits = [name for name in headers if "cache" in name and _tells_of_a_hit(name, headers[name])]
    call.cache_hit = any(name == _SENT_ONLY_WITH_A_HIT or _CACHE_OF_ANSWERS.fullmatch(name) for name in hits)
    call.may_be_replayed = not call.cache_hit and bool(hits or _mentions_a_hit(body))
    has_guardrail_units = GUARDRAILS in (call.response_model, *(one.model for one in call.passes or ()))
    if request.has_guardrail and not (has_guardrail_units or UNKNOWN_TOOL in (call.usage.units or ())):
        add_unit(call.usage, UNKNOWN_TOOL, 1)  # only a trace, which the request has not asked for, gives the units
    _complete_usage(call, request, body, numbers)
    if answer.unread:
        note_unread(call, answer.unread)
    if numbers.anomalies:
        note_unread(call, ODD_COUNTS)
    if not answer.is_intact and request.operation == "chat" and body.get("tools") and "tool_usage" not in body:
        note_unread(call, "the tool calls of an answer that was too large to read")
    return call


def proves_a_model(call: ModelCallFact, headers: Mapping[str, str]) -> bool:
    """Whether an answer proves that a model gave it. Other services may name a `model`, or count a `usage`, too."""
    if call.usage.input is not None and call.usage.output:
        return True
    is_counted_by_bedrock = any(header in headers for _, header in _BEDROCK_COUNTS.values())
    return is_counted_by_bedrock or bool(call.response_model and (call.usage.input or call.finish_reason))


def is_one_response(request: ModelRequest, call: ModelCallFact, answer: AnswerBuilder) -> bool:
    """Whether an unknown endpoint's answer is plainly one model's whole response. An agent may bill for more."""
    is_counted = call.usage.input and call.usage.output is not None and (call.response_model or call.request_model)
    has_ended = answer.is_finished and (call.finish_reason or _holds_embeddings(answer.body))
    return bool(is_counted and has_ended) and "agent" not in f"{request.job} {list(answer.body)}"


def _holds_embeddings(body: Mapping[str, Any]) -> bool:
    return body.get("object") == "list" and bool(body.get("model")) and not dig(body, "usage", "completion_tokens")


def _tells_of_a_hit(name: str, value: str) -> bool:
    is_affirmed = name.endswith(("hit", "cached", "from-cache")) and value.lower() in ("true", "1", "yes")
    is_hit = is_affirmed or _HIT.search(value) or (name == _SENT_ONLY_WITH_A_HIT and value)
    return bool(is_hit) and not _CACHE_OF_PROMPTS.search(name)


def _mentions_a_hit(fields: Mapping[str, Any], depth: int = 2) -> bool:
    return any(
        name in _HIT_FIELDS if value is True else depth and type(value) is dict and _mentions_a_hit(value, depth - 1)
        for name, value in fields.items()
    )


def _usage_elsewhere(body: Mapping[str, Any], headers: Mapping[str, str], numbers: NumberReader) -> dict[str, Any]:
    """Counts from outside the usage object. Bedrock adds its own, and Vertex counts each text that it embeds."""
    if enveloped := mapping(dig(body, "result", "usage")):  # Cloudflare
        return dict(enveloped)
    statistics = [mapping(dig(one, "embeddings", "statistics")) for one in mappings(body.get("predictions"))]
    if tokens := total(*(numbers.count(one.get("token_count")) for one in statistics)):
        return {"prompt_tokens": tokens}
    metrics = mapping(body.get(BEDROCK_METRICS))
    counts = {name: metrics.get(metric, headers.get(header)) for name, (metric, header) in _BEDROCK_COUNTS.items()}
    counts["inputTokens"] = counts["inputTokens"] or body.get("inputTextTokenCount")
    return counts if counts["inputTokens"] else {}


def _tier(request: ModelRequest, stated: str | None, headers: Mapping[str, str]) -> str | None:
    if request.tier and request.tier.startswith(_TIERS_THAT_NO_ANSWER_REPEATS):
        return request.tier
    if headers.get(_LATENCY) == "optimized":
        return "latency_optimized"
    asked = request.tier if request.tier in _TIERS_THAT_ARE_GRANTED else None
    return label(headers.get(_BEDROCK_TIER)) or stated or label(headers.get(_GEMINI_TIER)) or asked


def _complete_usage(call: ModelCallFact, request: ModelRequest, body: Mapping[str, Any], numbers: NumberReader) -> None:
    """Fill in what an operation other than chat is billed by, such as characters, seconds or images."""
    usage = call.usage
    has_figures = usage.input is not None or usage.units
    if request.operation in ("embeddings", "rerank"):
        if not has_figures and (tokens := numbers.count(dig(body, "usage", "total_tokens"))):
            usage.input, call.unread = tokens, None
        if request.operation == "rerank" and usage.input:
            usage.output = usage.output or 0
    elif request.operation == "job" and usage.input and _holds_embeddings(body):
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
