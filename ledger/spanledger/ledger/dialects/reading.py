"""Spans in, facts and message texts out."""

import json
import logging
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any

from spanledger.ledger import attributes as names
from spanledger.ledger.dialects.convention import Reader
from spanledger.ledger.dialects.declared import NoIdentity, read_declared
from spanledger.ledger.dialects.failures import KeptMessages, read_failure, was_never_sent
from spanledger.ledger.dialects.graph_nodes import node_of
from spanledger.ledger.dialects.messages import as_text
from spanledger.ledger.dialects.model_calls import check_answered, complete
from spanledger.ledger.dialects.producers import reader_for
from spanledger.ledger.dialects.signs.finding import find_signs
from spanledger.ledger.dialects.signs.shapes import Shape, shape_of
from spanledger.ledger.dialects.values import NumberReader
from spanledger.ledger.facts import Fact, Labels, Marker, MessageRef, ModelCallFact, ToolCallFact
from spanledger.ledger.privacy.credentials import masked, masked_json
from spanledger.ledger.spans import Content, Message, SpanData, ToolRequest
from spanledger.ledger.text import PREVIEW_CHARS, hex_digest, int_digest, label, storable

logger = logging.getLogger("spanledger")

LATEST_TIME_NS = 2**63 - 1
MAX_ARGUMENT_DEPTH = 64
MAX_LINKS = 4

_FINGERPRINT_KEY = os.urandom(16)
_as_json = json.JSONEncoder(ensure_ascii=False).encode
_NO_CONTENT = Content()
_NO_TRACE, _NO_SPAN = bytes(16), bytes(8)


@dataclass
class Batch:
    """What one commit stores."""

    keep_content: bool = True
    facts: list[Fact] = field(default_factory=list)
    texts: dict[tuple[bytes, int], tuple[str | None, str | None]] = field(default_factory=dict)
    """Text and tool calls (as JSON), by trace id and digest."""
    spans: int = 0
    anomalies: int = 0
    without_identity: int = 0
    rejected: int = 0
    rejection: str = ""
    """Why the first unusable span was rejected."""

    def __post_init__(self) -> None:
        self._error_messages = KeptMessages(with_text=self.keep_content)

    def read(self, spans: Iterable[SpanData]) -> "Batch":
        spans = list(spans)
        self._error_messages.see(spans)
        for span in spans:
            self.spans += 1
            try:
                fact = self._fact(span)
                if fact.failure or fact.marker:
                    self._error_messages.apply(fact, span)
                self.facts.append(fact)
            except NoIdentity as error:
                self.without_identity += 1
                self._reject(span, str(error))
            except Exception as error:  # one span must never cost the others
                logger.exception("Could not read span %s", span.span_id.hex())
                self._reject(span, f"span {span.span_id.hex()} could not be read: {type(error).__name__}")
        return self

    def _fact(self, span: SpanData) -> Fact:
        if len(span.trace_id) != 16 or len(span.span_id) != 8 or span.trace_id == _NO_TRACE or span.span_id == _NO_SPAN:
            raise NoIdentity("a span needs a trace id of 16 bytes and a span id of 8, neither all zeros")
        parent_id = b"" if span.parent_id == _NO_SPAN else span.parent_id
        fact = Fact(span.trace_id, span.span_id, parent_id, span.start_ns, span.end_ns, span.origin)
        fact.parent_is_elsewhere = span.parent_is_remote
        if not 0 < span.start_ns <= span.end_ns <= LATEST_TIME_NS:
            fact.anomalies = 1
            times = (time for time in (span.start_ns, span.end_ns) if 0 < time <= LATEST_TIME_NS)
            fact.start_ns = fact.end_ns = next(times, 0)
        if span.links:
            others = {trace_id for trace_id, _ in span.links if trace_id != span.trace_id and len(trace_id) == 16}
            fact.linked_traces = tuple(sorted(others)[:MAX_LINKS])
        reader = reader_for(span.origin, span.attributes)
        shape = shape_of(reader, span.attributes)
        if not shape.is_blank or span.failed or span.events or span.dropped_attributes:
            self._fill(fact, reader, span, shape)
        self.anomalies += fact.anomalies
        return fact

    def _fill(self, fact: Fact, reader: Reader, span: SpanData, shape: Shape) -> None:
        attributes, numbers = span.attributes, NumberReader()
        fact.role = role = reader.role(span)
        failed = reader.failed(span)
        if role == "model":
            fact.model_call = self._model(reader, span, shape, numbers, failed)
        elif role == "tool":
            fact.tool_call = self._tool(reader, span)
        elif role != "other":
            if total := reader.declared_total(span, numbers):
                complete(total, reader, span, shape, numbers)
                fact.model_call = total
            fact.replies = reader.replies(span, numbers)
        if agent := reader.agent(span):
            fact.agent = label(agent)
        if session := reader.session(span):
            fact.session_id = label(session)
        if shape.has_node:
            fact.node = node_of(attributes)
        if failed:
            read_failure(fact, span)
            if was_never_sent(fact, span):
                fact.role, fact.model_call = "chain", None
        if shape.has_declared:
            read_declared(fact, attributes, numbers)
        if fact.role not in ("model", "marker"):
            if shape.may_have_signs or span.events or span.dropped_attributes:
                find_signs(fact, reader, span, shape)
            fact.signs += reader.stated_signs(span)
        fact.anomalies += numbers.anomalies

    def _model(
        self, reader: Reader, span: SpanData, shape: Shape, numbers: NumberReader, failed: bool
    ) -> ModelCallFact:
        model_call = reader.model(span, numbers)
        complete(model_call, reader, span, shape, numbers)
        content = _NO_CONTENT if model_call.embedding else span.content or reader.model_content(span, model_call)
        check_answered(model_call, span, content.result, failed=failed)
        model_call.prompt = tuple([self._keep(span, one) for one in content.prompt if one.text or one.role == "tool"])
        if (answer := content.result) and (answer.text or answer.tool_calls):
            model_call.answer = self._keep(span, answer)
            if answer.tool_calls:
                model_call.asked_for_tools = tuple([(call.id, call.name) for call in answer.tool_calls])
        return model_call

    def _tool(self, reader: Reader, span: SpanData) -> ToolCallFact:
        tool_call = reader.tool(span)
        result = span.content.result if span.content else Message("tool", as_text(reader.tool_result(span)))
        if result and result.text:
            tool_call.result = self._keep(span, result)
        return tool_call

    def _keep(self, span: SpanData, message: Message) -> MessageRef:
        text, calls = message.text or None, None
        ref = MessageRef(message.role, None, message.position, message.tool_call_id, message.name)
        ref.chars = len(text) if text else None
        if message.tool_calls:
            calls = _as_json([self._request(call) for call in message.tool_calls])
        if not (text or calls):
            return ref
        if not self.keep_content:
            ref.digest, text = _fingerprint(f"{text}\0{calls}"), None
        else:
            if text:
                # A preview is masked before it is cut, since half a key is not known for one.
                is_preview = message.role == "tool"
                text = storable(masked(text[: 2 * PREVIEW_CHARS])[:PREVIEW_CHARS] if is_preview else masked(text))
            ref.digest = int_digest(f"{text}\0{calls}")
        if text or calls:
            self.texts[span.trace_id, ref.digest] = (text, calls)
        return ref

    def _request(self, call: ToolRequest) -> dict[str, Any]:
        arguments = masked_json(plain(call.arguments)) if self.keep_content else None
        return {"id": call.id, "name": call.name, "arguments": arguments}

    def _reject(self, span: SpanData, reason: str) -> None:
        """Leave a gap with the span's run or trace. The gap's ids come from the span, so a resend adds none."""
        self.rejected += 1
        self.rejection = self.rejection or reason
        if names.MARKER in span.attributes:
            return
        run_id = label(span.attributes.get(names.RUN_ID)) or span.origin.run_id
        has_trace = len(span.trace_id) == 16 and span.trace_id != _NO_TRACE
        if run_id or span.origin.filed_run_id or has_trace:
            identity = (span.trace_id, span.span_id, span.name, span.start_ns, span.end_ns, run_id)
            made_up = bytes.fromhex(hex_digest(repr(identity)))
            at = min(max(span.start_ns, 0), LATEST_TIME_NS)
            labels = Labels(run_id, label(span.attributes.get(names.TASK_ID)))
            trace_id = span.trace_id if has_trace else made_up
            marker = Marker("dropped", dropped_spans=1)
            self.facts.append(
                Fact(trace_id, made_up[:8], b"", at, at, span.origin, "marker", labels=labels, marker=marker)
            )


def _fingerprint(text: str) -> int:
    """Tells one message from another, where the text is not kept. Nobody can check a guess against it.

    It is shorter than a digest, so of two copies of a span the one with text is the fuller, and wins.
    """
    found = blake2b(text.encode(errors="surrogatepass"), key=_FINGERPRINT_KEY, digest_size=4)
    return int.from_bytes(found.digest()) | 1


def plain(value: Any, depth: int = 0) -> Any:
    """A tool's arguments as JSON that both databases accept."""
    if isinstance(value, str):
        return storable(value)
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if depth >= MAX_ARGUMENT_DEPTH:
        return "…"
    if isinstance(value, dict):
        return {storable(str(key)): plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, depth + 1) for item in value]
    return storable(str(value))
