"""The base reader, for any producer that follows the GenAI semantic conventions. The others override parts of it."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, ClassVar

from spanledger.ledger import attributes as names
from spanledger.ledger.dialects.payloads.messages import as_text, from_parts, read_request
from spanledger.ledger.dialects.producers.trust import Trust, trust_in
from spanledger.ledger.dialects.values import NumberReader, boolean, dig, first_of, mappings, parsed
from spanledger.ledger.facts import ModelCallFact, Reply, Role, ToolCallFact, Usage, UsageSign
from spanledger.ledger.spans import Content, Message, SpanData
from spanledger.ledger.text import label, real_id
from spanledger.ledger.usage_arithmetic import COUNT_FIELDS

OPERATION = "gen_ai.operation.name"
INFERENCE_EVENT = "gen_ai.client.inference.operation.details"
FETCH = "fetch_response"
MODEL_OPERATIONS = ("chat", "generate_content", "text_completion", "embeddings")
MODEL_SPAN_NAMES = tuple(f"{operation} " for operation in MODEL_OPERATIONS)
"""The conventions begin a span's name with its operation."""

_AGGREGATED = "gen_ai.aggregated_usage."
_EMBEDDINGS = ("embeddings", "embedding", "embed", "embed_content")
_OTHER_MODEL_OPERATIONS = (
    *("realtime_inference", "completion", "completions", "responses", "rerank", "image", "image_generation"),
    *("generate_image", "audio", "speech", "text_to_speech", "speech_to_text", "transcription"),
)
_OPERATION_ROLES: dict[str, Role] = {
    **dict.fromkeys((*MODEL_OPERATIONS, *_EMBEDDINGS, *_OTHER_MODEL_OPERATIONS), "model"),
    "execute_tool": "tool",
    "invoke_agent": "agent",
    "invoke_workflow": "agent",
}
_FREE_OPERATIONS = (FETCH, "create_agent", "count_tokens")
_STEP_OPERATIONS = ("retrieval", "vectordb", "agent_step", "execute_task", "chain", "framework", "plan", "memory")
_TIER_NAMES = (
    names.SERVICE_TIER,
    *(
        f"{prefix}{side}.service_tier"
        for side in ("response", "request")
        for prefix in ("openai.", "gen_ai.openai.", "gen_ai.")
    ),
)
_TIER_KEYS = frozenset(_TIER_NAMES)

PLAIN_KEYS = frozenset(
    (
        *(OPERATION, "gen_ai.provider.name", "gen_ai.system", "gen_ai.agent.name", "gen_ai.conversation.id"),
        *("gen_ai.response.model", "gen_ai.response.id", "gen_ai.response.finish_reasons", "server.address"),
        *("gen_ai.tool.name", "gen_ai.tool.call.id", "gen_ai.tool.type", "gen_ai.tool.call.result"),
    )
)
"""The values of these keys are never searched for usage."""


def usage_names(*suffixes: str) -> tuple[str, ...]:
    return tuple(f"gen_ai.usage.{suffix}" for suffix in suffixes)


class Reader:
    """Reads one producer's spans. Each count of `Usage` needs a `<count>_names` here, listing its attributes."""

    # Each tuple lists aliases of one figure, never parts to add.
    input_names: ClassVar[tuple[str, ...]] = (
        *usage_names("input_tokens", "prompt_tokens"),
        f"{_AGGREGATED}input_tokens",
    )
    output_names: ClassVar[tuple[str, ...]] = (
        *usage_names("output_tokens", "completion_tokens"),
        f"{_AGGREGATED}output_tokens",
    )
    cache_read_names: ClassVar[tuple[str, ...]] = usage_names(
        "cache_read.input_tokens", "cache_read_input_tokens", "cache_read_tokens"
    )
    cache_write_names: ClassVar[tuple[str, ...]] = usage_names(
        "cache_write.input_tokens",
        "cache_creation.input_tokens",
        "cache_creation_input_tokens",
        "cache_write_input_tokens",
        "cache_write_tokens",
    )
    reasoning_names: ClassVar[tuple[str, ...]] = usage_names("reasoning.output_tokens", "reasoning_tokens")
    cache_write_1h_names: ClassVar[tuple[str, ...]] = (names.CACHE_WRITE_1H_TOKENS,)
    # In each of the next three, the first attribute that has a value wins.
    session_names: ClassVar[tuple[str, ...]] = ("gen_ai.conversation.id", "session.id")
    tool_names: ClassVar[tuple[str, ...]] = ("gen_ai.tool.name",)
    tool_call_id_names: ClassVar[tuple[str, ...]] = ("gen_ai.tool.call.id",)

    operation_roles: ClassVar[dict[str, Role]] = _OPERATION_ROLES
    scope: ClassVar[str | None] = None
    """The scope under which `trust.py` lists a producer that can be given any tracer."""
    totals_leave_out_subagents: ClassVar[bool] = False
    estimates_cost: ClassVar[bool] = False
    """True if the cost on the spans is the producer's own estimate, even where the seller states a charge."""
    estimates_tokens: ClassVar[bool] = False
    """True if the producer counts tokens itself where the provider sends none."""
    kind_name: ClassVar[str | None] = None
    """The attribute in which the producer says what each span is."""
    other_names: ClassVar[tuple[str, ...]] = ()
    """Further attributes that this reader reads, or knows to say nothing new. They are no signs of usage."""
    other_prefixes: ClassVar[tuple[str, ...]] = ()
    """Attributes whose keys have one of these prefixes are treated like `other_names`."""

    response_names: ClassVar[tuple[str, ...]] = ()
    answer_names: ClassVar[tuple[str, ...]] = ("gen_ai.output.messages",)
    """These two list the attributes whose JSON holds the usage, or the answer. A limit may cut off billed figures."""

    def __init__(self) -> None:
        self.usage_keys = frozenset((*self.input_names, *self.output_names))
        self._usage_names = frozenset(key for field in COUNT_FIELDS for key in getattr(self, f"{field}_names"))
        self.taken_keys = self._usage_names | {*self.other_names}
        self._figures_under = lru_cache(maxsize=256)(self._in_order)

    def role(self, span: SpanData) -> Role:
        attributes = span.attributes
        operation = attributes.get(OPERATION)
        if operation == FETCH and self.has_usage(span):
            return "model"
        if isinstance(operation, str):
            return self.operation_roles.get(operation, "chain")
        has_usage = self.has_usage(span)
        if "gen_ai.request.model" in attributes or "gen_ai.response.model" in attributes:
            # Early versions of the conventions had no operation name.
            named_so = _OPERATION_ROLES.get(span.name.partition(" ")[0]) == "model"
            return "model" if has_usage or named_so or span.failed or "gen_ai.response.id" in attributes else "chain"
        return "chain" if has_usage else "other"

    def has_usage(self, span: SpanData) -> bool:
        return not self.usage_keys.isdisjoint(span.attributes)

    def is_noise(self, span: SpanData) -> bool:
        """Whether the span is not worth storing, even as an ancestor."""
        return False

    def is_free(self, span: SpanData) -> bool:
        """Whether the span is of work that is never billed, whatever counts it has."""
        return span.attributes.get(OPERATION) in _FREE_OPERATIONS

    def states_its_kind(self, span: SpanData) -> bool:
        """Whether a span that is no model call says so, and is not merely one that we do not recognise."""
        return self.kind_name in span.attributes or span.attributes.get(OPERATION) in _STEP_OPERATIONS

    def stated_signs(self, span: SpanData) -> tuple[UsageSign, ...]:
        """Returns the spend that a span which is no model call says it could not count."""
        return ()

    def repeats_its_calls(self, span: SpanData, value: Any) -> bool:
        """Whether all usage in this value is that of calls with spans of their own, perhaps in earlier traces."""
        return False

    def hides_tools(self, span: SpanData, answer: Message | None) -> bool:
        """Whether the provider may have run a tool that the answer does not show."""
        return not (answer and (answer.text or answer.tool_calls))

    def trust(self, span: SpanData) -> Trust:
        return trust_in(self.scope or span.origin.scope, self.variant(span), span.origin.scope_version)

    def variant(self, span: SpanData) -> str:
        """Names the kind of span, where `trust.py` tells the spans of one scope apart."""
        return ""

    def response(self, span: SpanData, numbers: NumberReader) -> Reply | None:
        """Returns the provider's own response or usage object, where a model call's span holds it."""
        return None

    def agent(self, span: SpanData) -> object:
        return span.attributes.get("gen_ai.agent.name")

    def session(self, span: SpanData) -> object:
        return first_of(span.attributes, self.session_names)

    def in_subagent(self, span: SpanData) -> bool:
        """Whether a coding agent says that this is not the work of its main conversation."""
        return False

    def failed(self, span: SpanData) -> bool:
        return span.failed or "error.type" in span.attributes

    def error(self, span: SpanData) -> tuple[object, object]:
        """Returns the type and the message of a failed span's error, as far as it declares them."""
        return span.attributes.get("error.type"), span.status_message

    def usage(self, span: SpanData, numbers: NumberReader) -> Usage:
        attributes, usage = span.attributes, Usage()
        for key, figure in self._figures_under(self._usage_names.intersection(attributes)):
            if getattr(usage, figure) is None:
                setattr(usage, figure, numbers.count(attributes[key]))
        return usage

    def _in_order(self, keys: frozenset[str]) -> tuple[tuple[str, str], ...]:
        """Pairs each key with its field of `Usage`, in the order of the aliases, so that the first valid one wins."""
        return tuple((key, field) for field in COUNT_FIELDS for key in getattr(self, f"{field}_names") if key in keys)

    def model_call(self, span: SpanData, numbers: NumberReader) -> ModelCallFact:
        get = span.attributes.get
        operation = get(OPERATION)
        call = ModelCallFact(
            self.usage(span, numbers),
            label(get("gen_ai.provider.name") or get("gen_ai.system")),
            label(get("gen_ai.request.model")),
            label(get("gen_ai.response.id")),
        )
        call.embedding, call.fetched = operation in _EMBEDDINGS, operation == FETCH
        call.may_estimate = self.estimates_tokens
        if response_model := get("gen_ai.response.model"):
            call.response_model = label(response_model)
        if reasons := get("gen_ai.response.finish_reasons"):
            call.finish_reason = label(dig(parsed(reasons) or [reasons], 0))
        if (seconds := get("gen_ai.response.time_to_first_chunk")) is not None:
            call.ttft_ms = numbers.milliseconds(seconds, unit_ms=1000)
        if not _TIER_KEYS.isdisjoint(span.attributes):
            call.service_tier = label(first_of(span.attributes, _TIER_NAMES))
        if hit := get(names.CACHE_HIT):
            call.cache_hit = bool(boolean(hit))
        if numbers.anomalies:  # a cache figure that was sent may have been set aside
            call.blind_to_cache_reads = any(name in span.attributes for name in self.cache_read_names)
            call.blind_to_cache_writes = any(name in span.attributes for name in self.cache_write_names)
        self.amend(span, call, numbers)
        return call

    def amend(self, span: SpanData, call: ModelCallFact, numbers: NumberReader) -> None:
        """Correct and complete what the conventions' attributes say of a model call."""

    def declared_total(self, span: SpanData, numbers: NumberReader) -> ModelCallFact | None:
        """Returns the usage that an agent or chain span declares."""
        if not self.has_usage(span) or self.is_free(span):
            return None
        call = self.model_call(span, numbers)
        call.leaves_out_subagents = self.totals_leave_out_subagents
        return call if call.usage.input or call.usage.output else None

    def replies(self, span: SpanData, numbers: NumberReader) -> tuple[Reply, ...]:
        """Returns the raw responses that an agent or chain span holds for the model calls beneath it."""
        return ()

    def model_content(self, span: SpanData, call: ModelCallFact) -> Content:
        get = span.attributes.get
        prompt = read_request(parsed(get("gen_ai.input.messages")))
        if (instructions := get("gen_ai.system_instructions")) and not (prompt and prompt[0].role == "system"):
            parts = parsed(instructions)
            prompt = from_parts("system", parts if isinstance(parts, list | tuple) else instructions) + prompt
        if not (answers := mappings(parsed(get("gen_ai.output.messages")))):
            return Content(prompt)
        call.finish_reason = call.finish_reason or label(answers[0].get("finish_reason"))
        first = _answer_in(answers[0])
        for other in answers[1:]:
            first.provider_tools = [*first.provider_tools, *_answer_in(other).provider_tools]
        return Content(prompt, first)

    def tool_call(self, span: SpanData) -> ToolCallFact:
        name = first_of(span.attributes, self.tool_names) or span.name.removeprefix("execute_tool ")
        return ToolCallFact(label(name), label(first_of(span.attributes, self.tool_call_id_names)))

    def tool_message(self, span: SpanData) -> Message:
        return Message("tool", as_text(self.tool_result(span)))

    def tool_result(self, span: SpanData) -> object:
        return span.attributes.get("gen_ai.tool.call.result")


class UnknownLogs(Reader):
    """Reads no call from a log record, whatever attributes it has. A logger may copy a span's onto every line."""

    def role(self, span: SpanData) -> Role:
        return "other"

    def states_its_kind(self, span: SpanData) -> bool:
        return True


def _answer_in(choice: Mapping[str, Any]) -> Message:
    return from_parts("ai", choice.get("parts") if "parts" in choice else choice.get("content"))[-1]


def adopt(call: ModelCallFact, reply: Reply) -> None:
    """Fill a model call from the raw response that its own span holds."""
    if reply.usage.input is not None or reply.usage.units:
        call.raw_usage = reply.usage
    call.response_id = real_id(call.response_id) or reply.response_id
    call.response_model = reply.model or call.response_model
    call.finish_reason = call.finish_reason or reply.finish_reason
    call.service_tier = reply.service_tier or call.service_tier
    call.cache_hit = call.cache_hit or reply.cache_hit
    call.region = reply.region or call.region
    call.passes = reply.passes or call.passes
    call.unread, call.quoted_nanos, call.refusal = reply.unread, reply.quoted_nanos, reply.refusal
    if reply.charge_nanos is not None:
        call.charge_nanos = reply.charge_nanos
