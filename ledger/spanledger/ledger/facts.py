"""What the ledger keeps of a span. Only pruning and erasing change a fact once its reader has returned it.

Facts are stored as MessagePack arrays, so field order is the storage format: add fields at the end, with a default.
"""

from typing import Literal

from msgspec import Struct

Role = Literal["other", "chain", "agent", "model", "tool", "marker"]
Tags = tuple[tuple[str, str], ...]

# Whose figures win when several spans describe one call.
RANK_ATTRIBUTES = 0
RANK_RAW_RESPONSE = 1
RANK_PROVIDER_SDK = 2
RANK_METER = 3


class _Stored(Struct, array_like=True, omit_defaults=True, gc=False):
    pass


class Usage(_Stored):
    """Token counts. None is unreported. Input includes cache reads and writes; output includes reasoning."""

    input: int | None = None
    output: int | None = None
    cache_read: int | None = None
    cache_write: int | None = None
    reasoning: int | None = None
    cache_write_1h: int | None = None
    units: dict[str, float] | None = None
    """All else that is billed, under genai-prices' names: parts by modality, searches, characters, seconds."""
    by_modality: bool | None = None
    """The producer splits tokens by modality, so a modality that `units` lacks was not used."""


class ExtraPass(_Stored):
    """Work that a request bills beside its answer, such as a compaction or an advisor's turn."""

    kind: str
    usage: Usage
    model: str | None = None
    """None is the request's own."""


class Sign(_Stored):
    """Evidence of usage that no reader took. It holds no message text, and a later release may be able to read it."""

    kind: Literal["counts", "object", "marks", "dropped_attributes", "job", "connection"]
    counts: dict[str, float]
    """By key. The marks of a model call, such as a model's name, have 0."""
    attribute: str | None = None
    """The one whose value held the usage object."""
    input: float | None = None
    output: float | None = None
    total: float | None = None
    """Those of the counts whose keys say which they are."""


class Origin(_Stored):
    """What the spans of one scope and resource share."""

    scope: str
    resource: int
    service: str | None = None
    run_id: str | None = None
    scope_version: str | None = None
    filed_run_id: str | None = None
    """From `import --run`. It overrides every other run id."""
    tags: Tags = ()
    filed_at_ns: int = 0
    """When that import ran. The latest decides a span's run."""
    environment: str | None = None


class MessageRef(_Stored):
    """A message. Its text, if that is kept, lies in the `messages` table, under its trace and this digest."""

    role: Literal["system", "human", "ai", "tool"]
    digest: int | None
    position: int = 0
    tool_call_id: str | None = None
    name: str | None = None
    chars: int | None = None
    """The length of its text, before that was masked, cut to a preview or left out."""


class Failure(_Stored):
    type: str | None = None
    message: str | None = None
    http_status: int | None = None
    code: str | None = None
    cut_off: bool | None = None
    """What the message told, where it is not kept whole. Where it told nothing they are empty and false, and not None,
    so that a call with several spans takes them from the same span as it would have taken the message."""


class Reply(_Stored):
    """What a raw response says of a model call. A chain span may hold it for a call beneath it."""

    usage: Usage
    response_id: str | None = None
    model: str | None = None
    finish_reason: str | None = None
    service_tier: str | None = None
    cache_hit: bool = False
    region: str | None = None
    charge_nanos: int | None = None
    passes: tuple[ExtraPass, ...] | None = None
    unread: dict[str, float] | None = None
    """Counts in it that we do not know, and that may be billed."""


class ModelCallFact(_Stored):
    """A model call, or the total that an agent or chain span declares."""

    usage: Usage
    """As the attributes give it, even where that is known to be a part."""
    provider: str | None = None
    request_model: str | None = None
    response_id: str | None = None
    finish_reason: str | None = None
    prompt: tuple[MessageRef, ...] = ()
    answer: MessageRef | None = None
    asked_for_tools: tuple[tuple[str | None, str | None], ...] = ()
    """The id and name of each."""
    blind_to_cache_reads: bool = False
    blind_to_cache_writes: bool = False
    response_model: str | None = None
    raw_usage: Usage | None = None
    """From the provider's response, where the span holds it."""
    rank: int = RANK_ATTRIBUTES
    embedding: bool = False
    ttft_ms: int | None = None
    service_tier: str | None = None
    cache_hit: bool = False
    partial: bool = False
    """`usage` may leave out billed tokens."""
    partial_if_tools_below: bool = False
    reply_in_ancestor: bool = False
    leaves_out_subagents: bool = False
    output_may_be_high: bool = False
    host: str | None = None
    region: str | None = None
    charge_nanos: int | None = None
    """What the seller says that it charged. A producer's own estimate is no charge."""
    passes: tuple[ExtraPass, ...] | None = None
    """They are not in `usage`."""
    unread: dict[str, float] | None = None
    """Counts on its span that no reader took and that repeat none of its figures, by key."""
    fetched: bool = False
    """The span fetches a response that an earlier request asked for."""
    stream_key: int | None = None
    """Pairs the span that opens a stream with the one that reports its end, which has the negative."""
    running_total: bool = False
    """The counts may include those of the earlier calls of a tool loop."""
    may_be_billed: bool | None = None
    """Of a request that failed, where the span knows better than its error's text."""
    enclosed: bool = False
    """A model span above it stands for the call that the application made."""
    same_as: str | None = None
    """The hex id of the meter's span for the request that this span's parent reports."""
    may_estimate: bool = False
    """The producer counts tokens itself where the provider sends none."""
    may_be_replayed: bool = False
    """Its span speaks of a hit in some cache, which is not the provider's cache of prompts."""


class ToolCallFact(_Stored):
    name: str | None = None
    call_id: str | None = None
    result: MessageRef | None = None


class Labels(Struct, array_like=True, omit_defaults=True, gc=False, frozen=True):
    """Where the application files a span. Descendants inherit these."""

    run_id: str | None = None
    task_id: str | None = None
    subject: str | None = None
    subject_id: str | None = None
    tool_invocation_mode: str | None = None
    tags: Tags = ()
    in_subagent: bool = False
    user: str | None = None


class TaskEnd(_Stored):
    """What a task's own span says of its outcome."""

    is_workflow: bool = False
    status: str | None = None
    wall_time_ms: int | None = None
    diagnostic_code: str | None = None
    default_diagnostic_code: str | None = None
    skip_reason: str | None = None
    open_spans: tuple[str, ...] = ()
    open_calls: tuple[str, ...] = ()


class CallLabels(_Stored):
    """What the application declares of a call."""

    elapsed_ms: int | None = None
    first_item_ms: int | None = None
    first_text_ms: int | None = None
    had_event: bool | None = None
    metric_key: str | None = None
    call_kind: str | None = None
    event_id: str | None = None
    event_name: str | None = None
    used_fallback: bool | None = None
    deduplicated_from: str | None = None


class StatusReport(_Stored):
    """A status report from a sub-agent that runs elsewhere."""

    task_id: str
    tool_call_id: str
    execution_id: str | None = None
    name: str | None = None
    model: str | None = None
    total_tokens: int | None = None
    tool_use_count: int | None = None
    duration_ms: int | None = None
    tool_status: str | None = None
    agent_status: str | None = None


class Marker(_Stored):
    kind: Literal["run_start", "run_end", "dropped", "subagent"]
    execution_id: str | None = None
    status: str | None = None
    error_message: str | None = None
    dropped_spans: int = 0
    report: StatusReport | None = None


class Fact(_Stored):
    trace_id: bytes
    span_id: bytes
    parent_id: bytes
    """Empty for a root."""
    start_ns: int
    end_ns: int
    origin: Origin
    role: Role = "other"
    tool_call: ToolCallFact | None = None
    model_call: ModelCallFact | None = None
    agent: str | None = None
    session_id: str | None = None
    labels: Labels | None = None
    call_labels: CallLabels | None = None
    task_end: TaskEnd | None = None
    failure: Failure | None = None
    interrupted: bool = False
    parent_is_elsewhere: bool = False
    """The parent is remote or was not recorded, so its absence is no gap."""
    replies: tuple[Reply, ...] = ()
    marker: Marker | None = None
    anomalies: int = 0
    watched: bool = False
    """Its process listens for rounds, so they are kept even outside a session."""
    signs: tuple[Sign, ...] = ()
    sign_labels: dict[str, str] | None = None
    """The attributes that may name the model and the provider behind the signs."""
    linked_traces: tuple[bytes, ...] = ()
    node: str | None = None
    """The LangGraph node that it ran in."""
