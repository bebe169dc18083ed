"""The instrumentor's callback handler, extended with true token counts, tools under their step, and messages."""

from collections import Counter, OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any
from uuid import UUID

from langchain_core.messages.ai import add_usage
from opentelemetry import context as otel_context
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.instrumentation.langchain.callback_handler import TraceloopCallbackHandler
from opentelemetry.instrumentation.langchain.patch import LANGGRAPH_FIRST_CHILD_PENDING_KEY, LANGGRAPH_GRAPH_SPAN_KEY
from opentelemetry.instrumentation.langchain.span_utils import SpanHolder
from opentelemetry.trace import Span

from spanledger.instrumentation._langchain.current_spans import model_ended, model_started
from spanledger.instrumentation._scopes.blocks import restore_enclosing_blocks
from spanledger.instrumentation._shared import patches
from spanledger.instrumentation._shared.faults import contain_faults
from spanledger.instrumentation._shared.runtime import keep_latest
from spanledger.instrumentation._shared.scope import current_scope
from spanledger.instrumentation._shared.span_attributes import (
    Stopwatch,
    response_attributes,
    set_known_attributes,
    usage_attributes,
)
from spanledger.instrumentation._shared.span_text import (
    error_message_of,
    passing_content_to_ledger,
    remember_text,
    task_text_of,
)
from spanledger.ledger import attributes as names
from spanledger.ledger.dialects.payloads import langchain
from spanledger.ledger.dialects.payloads.messages import as_text, new_messages
from spanledger.ledger.dialects.payloads.responses import langchain_usage, read_response
from spanledger.ledger.dialects.stages.texts import storable_arguments
from spanledger.ledger.dialects.values import NumberReader, dig, mapping
from spanledger.ledger.facts import Reply, Usage
from spanledger.ledger.spans import Content, Message
from spanledger.ledger.text import label

_MAX_TOOL_REQUESTS = 2_000

_StockHandler: Any = TraceloopCallbackHandler
_RequestKey = tuple[int, int, str]  # trace, task and tool call id


class LedgerCallbackHandler(_StockHandler):  # type: ignore[misc]
    _models: "dict[UUID, _ModelRun]"
    _tools: dict[UUID, tuple[Stopwatch, Content]]
    _asked_by: OrderedDict[_RequestKey, Span]
    """The span of the model call that asked for each tool call, which becomes the tool's parent."""
    _new_parent: dict[UUID, Span]
    _metric_keys: "_MetricKeys"

    def _start_empty(self) -> None:
        self._models, self._tools, self._new_parent = {}, {}, {}
        self._asked_by, self._metric_keys = OrderedDict(), _MetricKeys()

    def on_chain_start(self, serialized: Any, inputs: Any, *, run_id: UUID, **kwargs: Any) -> None:
        super().on_chain_start(serialized, inputs, run_id=run_id, **kwargs)
        if kwargs.get("parent_run_id") is None:
            self._remember(run_id, inputs)

    def on_retriever_start(self, serialized: Any, query: str, *, run_id: UUID, **kwargs: Any) -> None:
        super().on_retriever_start(serialized, query, run_id=run_id, **kwargs)
        self._remember(run_id, query)

    def on_retriever_end(self, documents: Any, *, run_id: UUID, **kwargs: Any) -> None:
        self._remember(run_id, documents)
        super().on_retriever_end(documents, run_id=run_id, **kwargs)

    def on_chat_model_start(self, serialized: Any, messages: Any, *, run_id: UUID, **kwargs: Any) -> None:
        super().on_chat_model_start(serialized, messages, run_id=run_id, **kwargs)
        if run_id in self.spans:
            with contain_faults("reading a request"):
                self._models[run_id] = model = _ModelRun.of_chat(messages[0])
                task_text_of(self.spans[run_id].span).remember_history(messages[0])
                remember_text(self.spans[run_id].span, model.content)
                self._set_declared_attributes(run_id, kwargs.get("metadata"))
                model_started(run_id, self.spans[run_id].span)

    def on_llm_start(self, serialized: Any, prompts: list[str], *, run_id: UUID, **kwargs: Any) -> None:
        super().on_llm_start(serialized, prompts, run_id=run_id, **kwargs)
        self._remember(run_id, prompts)
        if run_id in self.spans:
            with contain_faults("reading a request"):
                self._models[run_id] = _ModelRun([Message("human", prompt) for prompt in prompts])
                self._set_declared_attributes(run_id, kwargs.get("metadata"))
                model_started(run_id, self.spans[run_id].span)

    def on_llm_new_token(self, token: Any, *, run_id: UUID, chunk: Any = None, **_: Any) -> None:
        if model := self._models.get(run_id):
            with contain_faults("reading a stream"):
                model.chunk(token, getattr(chunk, "message", None))

    def on_stream_event(self, event: Any, *, run_id: UUID, **_: Any) -> None:
        if model := self._models.get(run_id):
            model.stopwatch.stream_item(visible_text=bool(dig(event, "delta", "text")))

    def on_llm_end(self, response: Any, *, run_id: UUID, **kwargs: Any) -> None:
        self._read_answer(run_id, response)
        super().on_llm_end(response, run_id=run_id, **kwargs)
        if holder := self.spans.get(run_id):  # the stock method gives up on counts of 0, and leaves the span open
            self._end_span(holder.span, run_id)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        self._read_answer(run_id, kwargs.get("response"))
        if (holder := self.spans.get(run_id)) and isinstance(status := getattr(error, "status_code", None), int):
            holder.span.set_attribute("http.response.status_code", status)
        super().on_llm_error(error, run_id=run_id, **kwargs)

    def on_tool_start(self, serialized: Any, input_str: str, *, run_id: UUID, **kwargs: Any) -> None:
        call_id, parent = kwargs.get("tool_call_id"), self.spans.get(kwargs.get("parent_run_id"))
        if step := self._asked_by.get(_request_key(parent.span if parent else trace.get_current_span(), call_id)):
            self._new_parent[run_id] = step
        super().on_tool_start(serialized, input_str, run_id=run_id, **kwargs)
        self._new_parent.pop(run_id, None)
        self._remember(run_id, kwargs.get("inputs") or input_str)
        if holder := self.spans.get(run_id):
            with contain_faults("starting a tool"):
                self._tools[run_id] = (Stopwatch(), Content())
                set_known_attributes(holder.span, {"gen_ai.tool.call.id": call_id})
                self._set_declared_attributes(run_id, kwargs.get("metadata"))

    def on_tool_end(self, output: Any, *, run_id: UUID, **kwargs: Any) -> None:
        if run_id in self._tools:
            with contain_faults("reading a tool's result"):
                # A tool that returns a command leaves its result to the next request.
                is_command = hasattr(output, "goto")
                self._tools[run_id][1].result = (
                    None if is_command else Message("tool", as_text(getattr(output, "content", output)))
                )
                if getattr(output, "status", None) == "error":
                    self.spans[run_id].span.set_attribute("error.type", "ToolError")
        super().on_tool_end(output, run_id=run_id, **kwargs)

    def on_interrupt(self, event: Any) -> None:
        """A breakpoint pauses a graph with no exception on any span."""
        holder = self.spans.get(getattr(event, "run_id", None))
        (holder.span if holder else trace.get_current_span()).set_attribute(names.INTERRUPTED, True)

    def on_resume(self, event: Any) -> None:
        """LangGraph calls this on every handler, and logs an error where it is missing."""

    def _handle_error(self, error: BaseException, run_id: UUID, *args: Any, **kwargs: Any) -> None:
        if holder := self.spans.get(run_id):
            with contain_faults("reading an error"):  # while its traceback is at hand, which the span will not hold
                error_message_of(error, task_text_of(holder.span))
        super()._handle_error(error, run_id, *args, **kwargs)

    def _remember(self, run_id: UUID, *texts: object) -> None:
        if holder := self.spans.get(run_id):
            with contain_faults("noting a call's text"):
                task_text_of(holder.span).remember(*texts)

    def _set_declared_attributes(self, run_id: UUID, metadata: Any) -> None:
        """`spanledger.*` keys in a run's metadata declare a call's kind, key or event."""
        declared = {key: value for key, value in (metadata or {}).items() if str(key).startswith(names.PREFIX)}
        agent = {"gen_ai.agent.name": dig(metadata, "gen_ai.agent.name") or dig(metadata, "lc_agent_name")}
        key = {names.METRIC_KEY: self._metric_keys.next_for(run_id, is_model=run_id in self._models)}
        set_known_attributes(self.spans[run_id].span, declared | agent | key)

    def _read_answer(self, run_id: UUID, response: Any) -> None:
        if response is None or not (model := self._models.get(run_id)) or run_id not in self.spans:
            return
        with contain_faults("reading an answer"):
            model.finish(response)
            span = self.spans[run_id].span
            for request in model.content.result.tool_calls if model.content.result else ():
                if request.id:
                    keep_latest(self._asked_by, _request_key(span, request.id), span, _MAX_TOOL_REQUESTS)

    def _create_span(self, run_id: UUID, parent_run_id: UUID | None, *args: Any, **kwargs: Any) -> Any:
        if parent_run_id is None:
            restore_enclosing_blocks()
        self._metric_keys.start(run_id, parent_run_id, kwargs.get("metadata"))
        parent = self._new_parent.get(run_id) or _graph_awaiting_its_root()
        if parent is None:
            return super()._create_span(run_id, parent_run_id, *args, **kwargs)
        # The stock method takes a parent only from this table.
        stand_in = object()
        self.spans[stand_in] = _holder_of(parent)
        try:
            span = super()._create_span(run_id, stand_in, *args, **kwargs)
        finally:
            del self.spans[stand_in]
        if real_parent := self.spans.get(parent_run_id):
            real_parent.children.append(run_id)
        return span

    def _end_span(self, span: Span, run_id: UUID) -> None:
        for child_id in list(self.spans[run_id].children):
            if child := self.spans.get(child_id):  # its caller was cancelled, and LangChain will not report on it
                if child_id in self._models or child_id in self._tools:
                    child.span.set_attribute("error.type", "CancelledError")
                    child.span.set_status(trace.StatusCode.ERROR)
                self._end_span(child.span, child_id)
        content = None
        self._metric_keys.end(run_id)
        with contain_faults("completing a span"):
            if model := self._models.pop(run_id, None):
                content = model.content
                set_known_attributes(span, model.attributes())
                model_ended(run_id)
            elif run_id in self._tools:
                stopwatch, content = self._tools.pop(run_id)
                set_known_attributes(span, stopwatch.attributes())
        with passing_content_to_ledger(span, content):
            super()._end_span(span, run_id)


def extend_handler(handler: Any, *, permanent: bool) -> None:
    """Give the stock handler our methods, in place, since callback managers and the instrumentor already hold it."""
    if isinstance(handler, LedgerCallbackHandler):
        return
    patches.require(handler, "spans", "_create_span", "_end_span")
    patches.require(_holder_of(trace.INVALID_SPAN), "span", "children")
    LedgerCallbackHandler._start_empty(handler)
    if permanent:
        handler.__class__ = LedgerCallbackHandler
        return
    before = type(handler)
    # A class for this one patch, which can lose our methods even after others have derived theirs from it.
    handler.__class__ = extended = type(LedgerCallbackHandler.__name__, (LedgerCallbackHandler, before), {})

    def undo(handler: Any) -> None:
        if type(handler) is extended:
            handler.__class__ = before
        extended.__bases__ = (before,)

    patches.on_undo(handler, undo)


class _ModelRun:
    """What we learn of one model call, and the stock instrumentor leaves out."""

    def __init__(self, prompt: list[Message]) -> None:
        self.stopwatch = Stopwatch()
        self.content = Content(prompt)
        self._reply = Reply(Usage())
        self._streamed_usage: Any = None

    @classmethod
    def of_chat(cls, messages: Sequence[Any]) -> "_ModelRun":
        return cls(new_messages([vars(one) for one in messages], langchain.role_of, langchain.read_message))

    def chunk(self, token: Any, message: Any) -> None:
        """Usage is added up as it comes, since a stream that fails inside `invoke` hands over no partial answer."""
        if self.stopwatch.first_text_ms is None:
            self.stopwatch.stream_item(
                visible_text=bool(getattr(message, "text", None) if message is not None else token)
            )
        if usage := getattr(message, "usage_metadata", None):
            self._streamed_usage = add_usage(self._streamed_usage, usage)
            self._reply.usage = langchain_usage(self._streamed_usage, NumberReader())

    def finish(self, result: Any) -> None:
        generations = (result.generations or [[]])[0]
        if not generations:
            return
        first = generations[0]
        message = getattr(first, "message", None)
        fields = {**vars(message), "type": "ai"} if message is not None else {"type": "ai", "content": first.text}
        fields["response_metadata"] = {**mapping(first.generation_info), **mapping(fields.get("response_metadata"))}
        reply = langchain.read_reply(fields, NumberReader(), result.llm_output)
        if reply.usage.input is None:
            reply.usage = _completion_usage(mapping(result.llm_output)) or self._reply.usage
        self._reply = _unparsed_reply(fields["response_metadata"]) or reply
        self.content.result = answer = langchain.read_message(fields)[-1]
        for call in answer.tool_calls:
            # This takes a copy, since the tool may change its arguments before they are written.
            call.arguments = storable_arguments(call.arguments)

    def attributes(self) -> dict[str, Any]:
        reply, answer = self._reply, self.content.result
        return {
            **usage_attributes(reply.usage),
            **self.stopwatch.attributes(),
            **response_attributes(None if reply.cache_hit else reply.response_id, reply.model, reply.finish_reason),
            names.SERVICE_TIER: reply.service_tier,
            names.CACHE_HIT: reply.cache_hit,
            names.HAD_EVENT: True if answer and answer.tool_calls else None,
        }


class _MetricKeys:
    """Gives each call a metric key of its own.

    LangChain hands a run's metadata down to every call in it, where one key would make distinct calls look like
    repeats.
    """

    def __init__(self) -> None:
        self._by_run: dict[UUID | None, tuple[Any, Counter[bool]]] = {}
        """Each run's key, and how many model and tool calls there have been under the run that declared it."""

    def start(self, run_id: UUID, parent_run_id: UUID | None, metadata: Any) -> None:
        if (key := dig(metadata, names.METRIC_KEY)) is not None:
            above = self._by_run.get(parent_run_id)
            self._by_run[run_id] = above if above and above[0] == key else (key, Counter())

    def next_for(self, run_id: UUID, *, is_model: bool) -> Any:
        """The key itself, then `key#2` and so on, so that a replay of the run repeats the same keys."""
        if run_id not in self._by_run:
            return None
        key, calls = self._by_run[run_id]
        calls[is_model] += 1
        return key if calls[is_model] == 1 else f"{key}#{calls[is_model]}"

    def end(self, run_id: UUID) -> None:
        self._by_run.pop(run_id, None)


def _unparsed_reply(metadata: Mapping[str, Any]) -> Reply | None:
    """The reply that OpenAI's client raised over, as its structured answer was cut short or invalid. It is billed."""
    body = mapping(metadata.get("body"))
    if metadata.get("status_code") != 200 or not mapping(body.get("usage")):
        return None
    reply = read_response(body, NumberReader())
    reply.finish_reason = reply.finish_reason or label(body.get("status"))
    return reply


def _completion_usage(llm_output: Mapping[str, Any]) -> Usage | None:
    """The usage of a text-completion model, which has no message to carry it."""
    counts = mapping(llm_output.get("token_usage"))
    return Usage(counts.get("prompt_tokens"), counts.get("completion_tokens")) if "prompt_tokens" in counts else None


def _holder_of(span: Span) -> SpanHolder:
    return SpanHolder(span, None, Context(), [], "", "", "")


def _request_key(span: Span, call_id: Any) -> _RequestKey:
    return span.get_span_context().trace_id, id(current_scope.get().task), str(call_id)


def _graph_awaiting_its_root() -> Span | None:
    """The span of a graph that has no child yet. The stock handler would put a nested graph's work beside it."""
    pending: Any = otel_context.get_value(LANGGRAPH_FIRST_CHILD_PENDING_KEY)
    graph: Any = otel_context.get_value(LANGGRAPH_GRAPH_SPAN_KEY)
    if not (graph and pending and pending[0]):
        return None
    pending[0] = False
    span: Span = graph.span
    return span
