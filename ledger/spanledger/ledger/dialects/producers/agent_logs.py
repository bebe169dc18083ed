"""What the readers of coding agents' log records have in common. Each agent's own module lists its events."""

import re
from typing import ClassVar

from spanledger.ledger.dialects.producers.conventions import Reader
from spanledger.ledger.dialects.values import NumberReader, boolean, first_of, length, positive
from spanledger.ledger.facts import RANK_PROVIDER_SDK, ModelCallFact, RecordKind, Role
from spanledger.ledger.spans import NOT_SENT_BEFORE, Content, Message, SpanData, StepRole
from spanledger.ledger.text import label

_WITHHELD = re.compile(r"[<\[]REDACTED[>\]]")


class AgentLogs(Reader):
    """Reads a record as a span whose name is the event's. `stages/records.py` gives it its ids and times."""

    name: ClassVar[str]
    """The name under which the agent's own calls are filed."""
    kinds: ClassVar[dict[str, RecordKind]]
    """What each event reports, by its name without the agent's prefix. Other events are ordinary logs."""
    summaries: ClassVar[tuple[str, ...]] = ()
    """The events that repeat the usage of others."""
    prompt_id_name: ClassVar[str | None] = None
    """The attribute that names the prompt on every record. Without one, a record belongs to the prompt before it."""
    joins_its_trace: ClassVar[bool] = False
    """True if a record's trace, where it has one, holds all the work of its prompt."""

    def event(self, span: SpanData) -> str:
        return span.name.partition(".")[2] or span.name

    def kind(self, span: SpanData) -> RecordKind | None:
        return self.kinds.get(self.event(span))

    def role(self, span: SpanData) -> Role:
        return "tool" if span.record == "tool" else "model"

    def agent(self, span: SpanData) -> object:
        return self.name

    def duration_ms(self, span: SpanData) -> float:
        """How long before the record its work began."""
        return positive(span.attributes.get("duration_ms")) or 0

    def failed(self, span: SpanData) -> bool:
        if span.record == "tool":
            return boolean(span.attributes.get("success")) is False
        return self.event(span) == "api_error"

    def error(self, span: SpanData) -> tuple[object, object]:
        """A tool's error is its result, which is text like any other."""
        attributes = span.attributes
        message = None if span.record == "tool" else first_of(attributes, ("error.message", "error_message", "error"))
        return first_of(attributes, ("error.type", "error_type")), message

    def amend(self, span: SpanData, call: ModelCallFact, numbers: NumberReader) -> None:
        call.rank = RANK_PROVIDER_SDK
        call.request_model = call.request_model or label(span.attributes.get("model"))
        call.ttft_ms = numbers.milliseconds(span.attributes.get("ttft_ms"))

    def model_content(self, span: SpanData, call: ModelCallFact) -> Content:
        return Content([logged_message("human", span, "prompt")] if span.record == "prompt" else ())


def logged_message(role: StepRole, span: SpanData, key: str) -> Message:
    """Reads a text that an agent may withhold. It gives the length in any case."""
    text, chars = span.attributes.get(key), length(span.attributes.get(f"{key}_length"))
    is_given = isinstance(text, str) and not _WITHHELD.fullmatch(text)
    return Message(role, text if is_given else None, position=NOT_SENT_BEFORE, chars=chars)
