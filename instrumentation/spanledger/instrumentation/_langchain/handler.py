"""The instrumentor's callback handler, with true token figures, tools under their step, and messages for the ledger."""

from collections import OrderedDict
from typing import Any
from uuid import UUID

from opentelemetry import context as otel_context
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.instrumentation.langchain.callback_handler import TraceloopCallbackHandler
from opentelemetry.instrumentation.langchain.patch import LANGGRAPH_FIRST_CHILD_PENDING_KEY, LANGGRAPH_GRAPH_SPAN_KEY
from opentelemetry.instrumentation.langchain.span_utils import SpanHolder
from opentelemetry.trace import Span

from spanledger.instrumentation._langchain.metric_keys import MetricKeys
from spanledger.instrumentation._langchain.model_run import ModelRun
from spanledger.instrumentation._langchain.model_scope import model_ended, model_started
from spanledger.instrumentation._scopes.open_blocks import restore_enclosing_blocks
from spanledger.instrumentation._shared import patches
from spanledger.instrumentation._shared.call_figures import Stopwatch
from spanledger.instrumentation._shared.error_messages import message_of, text_in_play
from spanledger.instrumentation._shared.faults import contain_faults
from spanledger.instrumentation._shared.latest import keep_latest
from spanledger.instrumentation._shared.ledger_content import content_for_ledger, remember_text
from spanledger.instrumentation._shared.scope import current_scope
from spanledger.instrumentation._shared.span_attributes import set_known_attributes
from spanledger.ledger import attributes as names
from spanledger.ledger.dialects.messages import as_text
from spanledger.ledger.dialects.values import dig
from spanledger.ledger.spans import Content, Message

MAX_REMEMBERED_TOOL_REQUESTS = 2_000

_Stock: Any = TraceloopCallbackHandler
_RequestKey = tuple[int, int, str]  # trace, task and tool call id


class LedgerCallbackHandler(_Stock):  # type: ignore[misc]
    _models: dict[UUID, ModelRun]
    _tools: dict[UUID, tuple[Stopwatch, Content]]
    _asked_by: OrderedDict[_RequestKey, Span]
    _new_parent: dict[UUID, Span]
    _metric_keys: MetricKeys

    def _start_empty(self) -> None:
        self._models, self._tools, self._new_parent = {}, {}, {}
        self._asked_by, self._metric_keys = OrderedDict(), MetricKeys()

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
                self._models[run_id] = model = ModelRun.of_chat(messages[0])
                text_in_play(self.spans[run_id].span).remember_history(messages[0])
                remember_text(self.spans[run_id].span, model.content)
                self._label(run_id, kwargs.get("metadata"))
                model_started(run_id, self.spans[run_id].span)

    def on_llm_start(self, serialized: Any, prompts: list[str], *, run_id: UUID, **kwargs: Any) -> None:
        super().on_llm_start(serialized, prompts, run_id=run_id, **kwargs)
        self._remember(run_id, prompts)
        if run_id in self.spans:
            with contain_faults("reading a request"):
                self._models[run_id] = ModelRun([Message("human", prompt) for prompt in prompts])
                self._label(run_id, kwargs.get("metadata"))
                model_started(run_id, self.spans[run_id].span)

    def on_llm_new_token(self, token: Any, *, run_id: UUID, chunk: Any = None, **_: Any) -> None:
        if model := self._models.get(run_id):
            with contain_faults("reading a stream"):
                model.chunk(token, getattr(chunk, "message", None))

    def on_stream_event(self, event: Any, *, run_id: UUID, **_: Any) -> None:
        if model := self._models.get(run_id):
            model.watch.stream_item(visible_text=bool(dig(event, "delta", "text")))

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
                self._label(run_id, kwargs.get("metadata"))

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
                message_of(error, text_in_play(holder.span))
        super()._handle_error(error, run_id, *args, **kwargs)

    def _remember(self, run_id: UUID, *texts: object) -> None:
        if holder := self.spans.get(run_id):
            with contain_faults("noting a call's text"):
                text_in_play(holder.span).remember(*texts)

    def _label(self, run_id: UUID, metadata: Any) -> None:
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
                    keep_latest(self._asked_by, _request_key(span, request.id), span, MAX_REMEMBERED_TOOL_REQUESTS)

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
                watch, content = self._tools.pop(run_id)
                set_known_attributes(span, watch.attributes())
        with content_for_ledger(span, content):
            super()._end_span(span, run_id)


def mend(handler: Any, *, permanent: bool) -> None:
    """Change its class in place, since callback managers and the instrumentor's wrappers already hold this object."""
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
    handler.__class__ = mended = type(LedgerCallbackHandler.__name__, (LedgerCallbackHandler, before), {})

    def undo(handler: Any) -> None:
        if type(handler) is mended:
            handler.__class__ = before
        mended.__bases__ = (before,)

    patches.on_undo(handler, undo)


def _holder_of(span: Span) -> SpanHolder:
    return SpanHolder(span, None, Context(), [], "", "", "")


def _request_key(span: Span, call_id: Any) -> _RequestKey:
    return span.get_span_context().trace_id, id(current_scope.get().task), str(call_id)


def _graph_awaiting_its_root() -> Span | None:
    """The stock handler puts a nested graph's work beside the graph's span, and leaves that span empty."""
    pending: Any = otel_context.get_value(LANGGRAPH_FIRST_CHILD_PENDING_KEY)
    graph: Any = otel_context.get_value(LANGGRAPH_GRAPH_SPAN_KEY)
    if not (graph and pending and pending[0]):
        return None
    pending[0] = False
    span: Span = graph.span
    return span
