"""`model_call` and `tool_call`: ordinary GenAI spans for runtimes that have no instrumentor."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from opentelemetry import context as otel_context
from opentelemetry.trace import SpanKind, set_span_in_context

from spanledger.instrumentation._budgets.stops import check_budgets
from spanledger.instrumentation._scopes.blocks import Block, BlockLevel
from spanledger.instrumentation._scopes.open_calls import OpenCall, close_with_span, context_with_call
from spanledger.instrumentation._shared.faults import contain_faults
from spanledger.instrumentation._shared.runtime import runtime
from spanledger.instrumentation._shared.span_attributes import (
    Stopwatch,
    as_label,
    message_attributes,
    record_error,
    response_attributes,
    set_known_attributes,
    usage_attributes,
    without_none,
)
from spanledger.instrumentation._shared.span_text import passing_content_to_ledger, remember_text
from spanledger.ledger import attributes as names
from spanledger.ledger.dialects.payloads.messages import as_text, new_messages, read_message, step_role, tool_request
from spanledger.ledger.dialects.producers.conventions import OPERATION
from spanledger.ledger.dialects.stages.texts import storable_arguments
from spanledger.ledger.facts import Usage
from spanledger.ledger.spans import Content, Message, ToolRequest
from spanledger.ledger.text import label

_DECLARED = (
    *("gen_ai.agent.name", names.CALL_KIND, names.METRIC_KEY, names.EVENT_ID),
    *(names.EVENT_NAME, names.USED_FALLBACK, names.DEDUPLICATED_FROM),
)


class ModelCall:
    """The model call under way. Tell it what the provider sends, which is kept even if the call then fails."""

    def __init__(self, messages: Sequence[Mapping[str, Any]]) -> None:
        self._stopwatch = Stopwatch()
        self._counts: dict[str, Any] = {}
        self._attributes: dict[str, Any] = {}
        self._text: list[str] = []
        self._requests: list[ToolRequest] = []
        self._prompt: list[Message] = []
        with contain_faults("reading a request's messages"):
            self._prompt = new_messages(messages, lambda message: step_role(message.get("role")), read_message)

    def stream_item(self, text: str | None = None) -> None:
        """Note that a stream's item of any kind has arrived. Pass its text if the user will see it."""
        self._stopwatch.stream_item(visible_text=bool(text))
        if text:
            self._text.append(text if isinstance(text, str) else _text_of(text))

    def usage(
        self,
        *,
        input_tokens: int | None = None,
        output_tokens: int | None = None,
        cached_input_tokens: int | None = None,
        cache_write_tokens: int | None = None,
        cache_write_1h_tokens: int | None = None,
        reasoning_tokens: int | None = None,
    ) -> None:
        """Set the totals so far. Input includes the cache, and output includes reasoning. An omitted figure stays."""
        given = Usage(input_tokens, output_tokens, cached_input_tokens, cache_write_tokens, reasoning_tokens)
        given.cache_write_1h = cache_write_1h_tokens
        self._counts |= without_none(usage_attributes(given))

    def response(
        self,
        *,
        id: str | None = None,
        model: str | None = None,
        finish_reason: str | None = None,
        text: str | None = None,
        service_tier: str | None = None,
        cache_hit: bool | None = None,
        had_event: bool | None = None,
    ) -> None:
        """Describe the reply. `cache_hit` says that a local cache answered, and `had_event` that it raised an event."""
        own = {names.SERVICE_TIER: service_tier, names.CACHE_HIT: cache_hit, names.HAD_EVENT: had_event}
        self._attributes |= without_none(response_attributes(id, model, finish_reason) | own)
        if text is not None:
            self._text = [_text_of(text)]

    def requested_tool(self, name: str, *, id: str | None = None, arguments: Any = None) -> None:
        """Note that the reply asks for a tool."""
        self._requests.append(tool_request(id, name, storable_arguments(arguments)))
        self._attributes[names.HAD_EVENT] = True

    def _ending(self) -> tuple[dict[str, Any], Content]:
        answer = Message("ai", "".join(self._text), self._requests)
        content = Content(self._prompt, answer)
        return self._attributes | (message_attributes(content) if runtime.export_content else {}), content


class ToolCall:
    """The tool call under way."""

    def __init__(self) -> None:
        self._stopwatch = Stopwatch()
        self._result: str | None = None

    def result(self, value: Any) -> None:
        """Set the tool's result, of which the ledger keeps the first 2,000 characters."""
        with contain_faults("reading a tool's result"):
            self._result = as_text(value)

    def _ending(self) -> tuple[dict[str, Any], Content]:
        attributes = {"gen_ai.tool.call.result": self._result} if runtime.export_content else {}
        return attributes, Content(result=Message("tool", self._result))


def model_call(
    model: str | None = None,
    *,
    provider: str | None = None,
    messages: Sequence[Mapping[str, Any]] = (),
    operation: str = "chat",
    agent: str | None = None,
    call_kind: str | None = None,
    metric_key: str | None = None,
    event_id: str | None = None,
    event_name: str | None = None,
    used_fallback: bool | None = None,
    deduplicated_from: str | None = None,
) -> Block[ModelCall]:
    """One request to a model. `messages` are `{"role", "content"}` mappings; `operation` may be "embeddings"."""
    operation = "embeddings" if call_kind == "embedding" else operation
    attributes = {OPERATION: operation, "gen_ai.request.model": model, "gen_ai.provider.name": provider}
    attributes |= _declared_attributes(
        agent, call_kind, metric_key, event_id, event_name, used_fallback, deduplicated_from
    )
    name = f"{operation} {model or ''}".strip()
    return Block(BlockLevel.CALL, lambda: _calling(ModelCall(messages), name, SpanKind.CLIENT, attributes))


def tool_call(
    name: str,
    *,
    tool_call_id: str | None = None,
    agent: str | None = None,
    call_kind: str | None = None,
    metric_key: str | None = None,
    event_id: str | None = None,
    event_name: str | None = None,
    used_fallback: bool | None = None,
    deduplicated_from: str | None = None,
) -> Block[ToolCall]:
    """One execution of a tool."""
    attributes = {OPERATION: "execute_tool", "gen_ai.tool.name": name, "gen_ai.tool.call.id": tool_call_id}
    attributes |= _declared_attributes(
        agent, call_kind, metric_key, event_id, event_name, used_fallback, deduplicated_from
    )
    return Block(BlockLevel.CALL, lambda: _calling(ToolCall(), f"execute_tool {name}", SpanKind.INTERNAL, attributes))


C = TypeVar("C", ModelCall, ToolCall)


def _declared_attributes(*values: object) -> dict[str, Any]:
    texts = (value if isinstance(value, bool) else as_label(value) for value in values)
    return dict(zip(_DECLARED, texts, strict=True))


@contextmanager
def _calling(call: C, name: str, kind: SpanKind, attributes: Mapping[str, Any]) -> Iterator[C]:
    open_call = OpenCall(label(attributes["gen_ai.request.model"])) if isinstance(call, ModelCall) else None
    if open_call and not attributes[names.DEDUPLICATED_FROM]:
        check_budgets(open_call.model_name)
    span = runtime.tracer.start_span(name, kind=kind, attributes=without_none(dict(attributes)))
    try:
        otel_context.attach(context_with_call(open_call, set_span_in_context(span)))
        yield call
    except BaseException as error:
        with contain_faults("noting a call's text"):
            remember_text(span, call._ending()[1])
        record_error(span, error)
        raise
    finally:
        content = None
        with contain_faults("ending a call"):
            ending, content = call._ending()
            set_known_attributes(span, ending | call._stopwatch.attributes())
        if open_call and isinstance(call, ModelCall):
            with contain_faults("counting a call"):
                close_with_span(open_call, span, call._counts)
        with passing_content_to_ledger(span, content):
            span.end()


def _text_of(value: object) -> str:
    with contain_faults("reading a reply's text"):
        return as_text(value) or ""
    return ""
