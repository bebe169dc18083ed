"""Spans in, facts and message texts out."""

import json
import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from spanledger.ledger import attributes as names
from spanledger.ledger.dialects.convention import Reader
from spanledger.ledger.dialects.declared import NoIdentity, read_declared
from spanledger.ledger.dialects.failures import read_failure
from spanledger.ledger.dialects.producers import reader_for
from spanledger.ledger.dialects.values import Figures
from spanledger.ledger.facts import Fact, Labels, Marker, MessageRef, Model, Tool
from spanledger.ledger.spans import Message, SpanData
from spanledger.ledger.text import PREVIEW_CHARS, hex_digest, int_digest, label, storable

logger = logging.getLogger("spanledger")

LATEST_TIME_NS = 2**63 - 1
MAX_ARGUMENT_DEPTH = 64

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

    def read(self, spans: Iterable[SpanData]) -> "Batch":
        for span in spans:
            self.spans += 1
            try:
                self.facts.append(self._fact(span))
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
        attributes, figures = span.attributes, Figures()
        reader = reader_for(span.origin.scope, attributes)
        role = reader.role(span)
        parent_id = b"" if span.parent_id == _NO_SPAN else span.parent_id
        fact = Fact(span.trace_id, span.span_id, parent_id, span.start_ns, span.end_ns, span.origin, role)
        if not 0 < span.start_ns <= span.end_ns <= LATEST_TIME_NS:
            figures.anomalies += 1
            times = (time for time in (span.start_ns, span.end_ns) if 0 < time <= LATEST_TIME_NS)
            fact.start_ns = fact.end_ns = next(times, 0)
        if role == "model":
            fact.model = self._model(reader, span, figures)
        elif role == "tool":
            fact.tool = self._tool(reader, span)
        elif role != "other":
            fact.model = reader.declared_total(span, figures)
            fact.replies = reader.replies(span, figures)
        if agent := reader.agent(span):
            fact.agent = label(agent)
        if session := reader.session(span):
            fact.session_id = label(session)
        if reader.failed(span):
            read_failure(fact, span)
        fact.parent_is_elsewhere = span.parent_is_remote
        if names.PREFIX in "".join(attributes):
            read_declared(fact, attributes, figures)
        if figures.anomalies:
            fact.anomalies = figures.anomalies
            self.anomalies += figures.anomalies
        return fact

    def _model(self, reader: Reader, span: SpanData, figures: Figures) -> Model:
        model = reader.model(span, figures)
        if model.embedding:
            return model
        content = span.content or reader.model_content(span, model)
        model.prompt = tuple(
            [self._keep(span, message) for message in content.prompt if message.text or message.role == "tool"]
        )
        if (answer := content.result) and (answer.text or answer.tool_calls):
            model.answer = self._keep(span, answer)
            model.asked_for_tools = tuple([(call.id, call.name) for call in answer.tool_calls])
        return model

    def _tool(self, reader: Reader, span: SpanData) -> Tool:
        tool = reader.tool(span)
        result = span.content.result if span.content else reader.tool_result(span)
        if result and result.text:
            tool.result = self._keep(span, result)
        return tool

    def _keep(self, span: SpanData, message: Message) -> MessageRef:
        ref = MessageRef(message.role, None, message.position, message.tool_call_id, message.name)
        text, calls = message.text, None
        if text and message.role == "tool":
            ref.chars, text = len(text), text[:PREVIEW_CHARS]
        text = storable(text) if text and self.keep_content else None
        if message.tool_calls:
            calls = json.dumps(
                [
                    {
                        "id": call.id,
                        "name": call.name,
                        "arguments": plain(call.arguments) if self.keep_content else None,
                    }
                    for call in message.tool_calls
                ],
                ensure_ascii=False,
            )
        if text or calls:
            ref.digest = int_digest(f"{text}\0{calls}")
            self.texts[span.trace_id, ref.digest] = (text, calls)
        return ref

    def _reject(self, span: SpanData, reason: str) -> None:
        """Leave a gap with the span's run or trace. The gap's ids come from the span, so a resend adds none."""
        self.rejected += 1
        self.rejection = self.rejection or reason
        if names.MARKER in span.attributes:
            return
        run_id = span.origin.filed_run_id or label(span.attributes.get(names.RUN_ID)) or span.origin.run_id
        has_trace = len(span.trace_id) == 16 and span.trace_id != _NO_TRACE
        if run_id or has_trace:
            identity = (span.trace_id, span.span_id, span.name, span.start_ns, span.end_ns, run_id)
            made_up = bytes.fromhex(hex_digest(repr(identity)))
            at = min(max(span.start_ns, 0), LATEST_TIME_NS)
            labels = Labels(run_id, label(span.attributes.get(names.TASK_ID)))
            trace_id = span.trace_id if has_trace else made_up
            marker = Marker("dropped", dropped_spans=1)
            self.facts.append(
                Fact(trace_id, made_up[:8], b"", at, at, span.origin, "marker", labels=labels, marker=marker)
            )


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
