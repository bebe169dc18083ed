"""The form in which spans and log records enter the ledger, from the span processor, a receiver or the importer."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal

from msgspec import Struct

from spanledger.ledger import attributes as names
from spanledger.ledger.facts import Origin, RecordKind, Tags
from spanledger.ledger.privacy.credentials import masked_name
from spanledger.ledger.text import int_digest, label

Attributes = Mapping[str, Any]
StepRole = Literal["system", "human", "ai", "tool"]

NOT_SENT_BEFORE = -1
"""The position of a message that its producer knows to be no resent history."""


class Event(Struct, gc=False):
    name: str
    time_ns: int
    attributes: Attributes


class ToolRequest(Struct, gc=False):
    id: str | None
    name: str | None
    arguments: Any


class Message(Struct, gc=False):
    role: StepRole
    text: str | None = None
    tool_calls: Sequence[ToolRequest] = ()
    tool_call_id: str | None = None
    name: str | None = None
    position: int = 0
    """The message's index in its request. It tells a message resent as history from one that is said again."""
    provider_tools: Sequence[str] = ()
    """The unit that is billed for each tool that the provider ran itself."""
    chars: int | None = None
    """The length of the text, where `text` is not all of it."""
    failed: bool = False
    """A tool's result says that it is an error."""


class Content(Struct, gc=False):
    """What one call adds to the conversation."""

    prompt: Sequence[Message] = ()
    """The system messages and all messages after the last answer. The rest of a request is history."""
    result: Message | None = None
    """A model's answer or a tool's result."""


class ErrorMessage(Struct, gc=False):
    whole: str
    without_values: str


class SpanData(Struct, gc=False):
    trace_id: bytes
    span_id: bytes
    parent_id: bytes
    name: str
    start_ns: int
    end_ns: int
    attributes: Attributes
    origin: Origin
    failed: bool = False
    status_message: str = ""
    parent_is_remote: bool = False
    events: Sequence[Event] = ()
    content: Content | None = None
    """Messages that were handed over in process. They take the place of those in the attributes."""
    links: Sequence[tuple[bytes, bytes]] = ()
    """The trace id and span id of each linked span."""
    dropped_attributes: int = 0
    """How many attributes the SDK left out, because the span had reached its limit."""
    error_message: ErrorMessage | None = None
    """Both forms of the error's message, handed over in process. The span itself has only one of them."""
    resource: Attributes = MappingProxyType({})
    record: RecordKind | None = None
    """Set for a log record, which arrives as "unknown"."""
    body: Any = None


def log_record(
    context: tuple[bytes, bytes],
    name: str,
    time_ns: int,
    attributes: Attributes,
    body: Any,
    origin: Origin,
    resource: Attributes,
) -> SpanData:
    """Returns a record as a span of no length and with no id, under the trace and the span that `context` names."""
    trace_id, parent_id = context
    return SpanData(
        trace_id,
        b"",
        parent_id,
        name,
        time_ns,
        time_ns,
        attributes,
        origin,
        resource=resource,
        record="unknown",
        body=body,
    )


def origin_of(resource: Attributes, scope: str, scope_version: str) -> Origin:
    identity = sorted((key, value) for key, value in resource.items() if isinstance(value, str | int))
    return Origin(
        scope=label(scope) or "",
        resource=int_digest(repr(identity)),
        service=label(resource.get("service.name")),
        run_id=label(resource.get(names.RUN_ID)),
        scope_version=label(scope_version),
        tags=tags_in(dict(identity)),
        environment=label(resource.get("deployment.environment.name") or resource.get("deployment.environment")),
    )


def tags_in(attributes: Attributes) -> Tags:
    prefix = names.TAG_PREFIX
    tags = [(key.removeprefix(prefix), label(attributes[key])) for key in attributes if key.startswith(prefix)]
    return tuple(sorted((label(name) or "", masked_name(value)) for name, value in tags if value))
