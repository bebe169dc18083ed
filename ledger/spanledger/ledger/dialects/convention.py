"""The GenAI semantic conventions. This reads any producer that follows them; the others override its parts."""

from typing import ClassVar

from spanledger.ledger import attributes as names
from spanledger.ledger.dialects.messages import as_text, from_parts, read_request
from spanledger.ledger.dialects.values import Figures, dig, flag, mappings, parsed
from spanledger.ledger.facts import Model, Reply, Role, Tool, Usage
from spanledger.ledger.spans import Content, Message, SpanData
from spanledger.ledger.text import label

OPERATION = "gen_ai.operation.name"
SMALLEST_CACHED_PROMPT = 1024

_OPERATION_ROLES: dict[str, Role] = {
    "chat": "model",
    "generate_content": "model",
    "text_completion": "model",
    "embeddings": "model",
    "realtime_inference": "model",
    "execute_tool": "tool",
    "invoke_agent": "agent",
    "invoke_workflow": "agent",
}
# These repeat the usage of a call that was billed earlier, or have none.
_UNBILLED_OPERATIONS = ("fetch_response", "create_agent")


def _usage_names(*suffixes: str) -> tuple[str, ...]:
    return tuple(f"gen_ai.usage.{suffix}" for suffix in suffixes)


class Reader:
    # Each tuple lists aliases of one figure, never parts to add.
    input_names: ClassVar = (*_usage_names("input_tokens", "prompt_tokens"), "gen_ai.aggregated_usage.input_tokens")
    output_names: ClassVar = (
        *_usage_names("output_tokens", "completion_tokens"),
        "gen_ai.aggregated_usage.output_tokens",
    )
    cache_read_names: ClassVar = _usage_names("cache_read.input_tokens", "cache_read_input_tokens", "cache_read_tokens")
    cache_write_names: ClassVar = _usage_names(
        "cache_write.input_tokens",
        "cache_creation.input_tokens",
        "cache_creation_input_tokens",
        "cache_write_input_tokens",
        "cache_write_tokens",
    )
    reasoning_names: ClassVar = _usage_names("reasoning.output_tokens", "reasoning_tokens")
    cache_write_1h_names: ClassVar[tuple[str, ...]] = (names.CACHE_WRITE_1H_TOKENS,)

    reports_cache: ClassVar[bool | None] = None
    """True where an absent cache figure means that there was none. None where we do not know the producer."""
    totals_leave_out_subagents: ClassVar[bool] = False

    def role(self, span: SpanData) -> Role:
        attributes = span.attributes
        operation = attributes.get(OPERATION)
        if isinstance(operation, str):
            return _OPERATION_ROLES.get(operation, "chain")
        has_usage = self.has_usage(span)
        if "gen_ai.request.model" in attributes or "gen_ai.response.model" in attributes:
            # Early versions of the conventions had no operation name.
            named_so = _OPERATION_ROLES.get(span.name.partition(" ")[0]) == "model"
            return "model" if has_usage or named_so or span.failed or "gen_ai.response.id" in attributes else "chain"
        return "chain" if has_usage else "other"

    def has_usage(self, span: SpanData) -> bool:
        keys = span.attributes.keys()
        return not (keys.isdisjoint(self.input_names) and keys.isdisjoint(self.output_names))

    def agent(self, span: SpanData) -> object:
        return span.attributes.get("gen_ai.agent.name")

    def session(self, span: SpanData) -> object:
        return span.attributes.get("gen_ai.conversation.id") or span.attributes.get("session.id")

    def failed(self, span: SpanData) -> bool:
        return span.failed or "error.type" in span.attributes

    def usage(self, span: SpanData, figures: Figures) -> Usage:
        attributes, first = span.attributes, figures.first_count
        return Usage(
            first(attributes, self.input_names),
            first(attributes, self.output_names),
            first(attributes, self.cache_read_names),
            first(attributes, self.cache_write_names),
            first(attributes, self.reasoning_names),
            first(attributes, self.cache_write_1h_names),
        )

    def model(self, span: SpanData, figures: Figures) -> Model:
        get = span.attributes.get
        usage = self.usage(span, figures)
        model = Model(
            usage,
            label(get("gen_ai.provider.name") or get("gen_ai.system")),
            label(get("gen_ai.request.model")),
            label(get("gen_ai.response.id")),
            embedding=get(OPERATION) == "embeddings",
        )
        if response_model := get("gen_ai.response.model"):
            model.response_model = label(response_model)
        if reasons := get("gen_ai.response.finish_reasons"):
            model.finish_reason = label(reasons if isinstance(reasons, str) else dig(reasons, 0))
        if (seconds := get("gen_ai.response.time_to_first_chunk")) is not None:
            model.ttft_ms = figures.milliseconds(seconds, unit_ms=1000)
        if tier := (
            get(names.SERVICE_TIER)
            or get("openai.response.service_tier")
            or get("gen_ai.openai.response.service_tier")
            or get("openai.request.service_tier")
            or get("gen_ai.openai.request.service_tier")
        ):
            model.service_tier = label(tier)
        if hit := get(names.CACHE_HIT):
            model.cache_hit = bool(flag(hit))
        if self.reports_cache is False or (self.reports_cache is None and (usage.input or 0) >= SMALLEST_CACHED_PROMPT):
            model.blind_to_cache_reads = model.blind_to_cache_writes = True
        elif figures.anomalies:  # a cache figure that was sent may have been set aside
            model.blind_to_cache_reads = any(name in span.attributes for name in self.cache_read_names)
            model.blind_to_cache_writes = any(name in span.attributes for name in self.cache_write_names)
        return model

    def declared_total(self, span: SpanData, figures: Figures) -> Model | None:
        """The usage that an agent or chain span claims."""
        if not self.has_usage(span) or span.attributes.get(OPERATION) in _UNBILLED_OPERATIONS:
            return None
        model = self.model(span, figures)
        model.leaves_out_subagents = self.totals_leave_out_subagents
        return model if model.usage.input or model.usage.output else None

    def replies(self, span: SpanData, figures: Figures) -> tuple[Reply, ...]:
        """Raw responses that an agent or chain span holds for the model calls beneath it."""
        return ()

    def model_content(self, span: SpanData, model: Model) -> Content:
        get = span.attributes.get
        prompt = read_request(parsed(get("gen_ai.input.messages")))
        if (instructions := get("gen_ai.system_instructions")) and not (prompt and prompt[0].role == "system"):
            parts = parsed(instructions)
            prompt = from_parts("system", parts if isinstance(parts, list | tuple) else instructions) + prompt
        for answer in mappings(parsed(get("gen_ai.output.messages"))):
            model.finish_reason = model.finish_reason or label(answer.get("finish_reason"))
            return Content(prompt, from_parts("ai", answer.get("parts", answer.get("content")))[-1])
        return Content(prompt)

    def tool(self, span: SpanData) -> Tool:
        get = span.attributes.get
        name = get("gen_ai.tool.name") or span.name.removeprefix("execute_tool ")
        return Tool(label(name), label(get("gen_ai.tool.call.id")))

    def tool_result(self, span: SpanData) -> Message | None:
        result = span.attributes.get("gen_ai.tool.call.result")
        return None if result is None else Message("tool", as_text(result))


def adopt(model: Model, reply: Reply) -> None:
    """Fill a model call from the raw response that its own span holds."""
    if reply.usage.input is not None:
        model.raw_usage = reply.usage
        model.blind_to_cache_reads = model.blind_to_cache_writes = False
    model.response_id = model.response_id or reply.response_id
    model.response_model = reply.model or model.response_model
    model.finish_reason = model.finish_reason or reply.finish_reason
    model.service_tier = model.service_tier or reply.service_tier
    model.cache_hit = model.cache_hit or reply.cache_hit
