"""What the ledger keeps of a span or a log record. Only pruning and erasing change a stored fact.

Facts are stored as MessagePack arrays, so field order is the storage format: add fields at the end, with a default.
"""

from typing import Literal

from msgspec import Struct

from spanledger.ledger.reviews import Review

Role = Literal["other", "chain", "agent", "model", "tool", "marker"]
Tags = tuple[tuple[str, str], ...]
RecordKind = Literal[
    "start", "prompt", "request", "hosted_tool", "response", "empty_response", "call", "answer", "tool", "unknown"
]
"""What a log record reports, in the order in which an agent does so.

A "response" is a model call that a "request" has announced, and a "call" is one that stands alone. An "answer" has only
the text of a call. The "start" of a conversation names its provider.
"""

# When several spans describe one call, the figures of the highest rank win.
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
    """Other billed quantities, under genai-prices' names: tokens by modality, searches, characters, seconds."""
    by_modality: bool | None = None
    """True if the producer splits tokens by modality, so that a modality missing from `units` was not used."""


class ExtraPass(_Stored):
    """Work that a request bills beside its answer, such as a compaction or an advisor's turn."""

    kind: str
    usage: Usage
    model: str | None = None
    """None means the request's own model."""


class UsageSign(_Stored):
    """Evidence of usage that no reader took. It holds no message text, and a later release may be able to read it."""

    kind: Literal["counts", "object", "marks", "dropped_attributes", "job", "connection"]
    counts: dict[str, float]
    """The counts by key. A mark of a model call, such as a key that names a model, has the count 0."""
    attribute: str | None = None
    """The key of the attribute that held the usage object."""
    input: float | None = None
    output: float | None = None
    total: float | None = None
    """`input`, `output` and `total` repeat those of the counts whose keys say what they are."""


class Origin(_Stored):
    """What the spans of one scope and resource share."""

    scope: str
    resource: int
    service: str | None = None
    run_id: str | None = None
    scope_version: str | None = None
    filed_run_id: str | None = None
    """The run that `import --run` named. It overrides every other run id."""
    tags: Tags = ()
    filed_at_ns: int = 0
    """When that import ran. The latest import decides a span's run."""
    environment: str | None = None


class MessageRef(_Stored):
    """A reference to a message. The text, if kept, is in the `messages` table, under the trace and this digest."""

    role: Literal["system", "human", "ai", "tool"]
    digest: int | None
    position: int = 0
    tool_call_id: str | None = None
    name: str | None = None
    chars: int | None = None
    """The length of the text before it was masked, cut to a preview or left out."""


class Failure(_Stored):
    type: str | None = None
    message: str | None = None
    http_status: int | None = None
    code: str | None = None
    cut_off: bool | None = None
    """`code` and `cut_off` record what a message showed before it was shortened. If it showed nothing they are empty
    and False, not None, so that a call with several spans takes them from the span whose message it would take."""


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
    """Counts in the response that we do not recognise and that may be billed, by key."""
    quoted_nanos: int | None = None
    refusal: str | None = None


class CutValue(_Stored):
    """An attribute that a limit on its length has cut off, and that may have held billed figures."""

    key: str
    shows_charges: bool = False
    """What is left of the span shows something that is billed beside the tokens."""


class ModelCallFact(_Stored):
    """A model call, or the total that an agent or chain span declares."""

    usage: Usage
    """The counts in the span's attributes, even where they are known to be incomplete."""
    provider: str | None = None
    request_model: str | None = None
    response_id: str | None = None
    finish_reason: str | None = None
    prompt: tuple[MessageRef, ...] = ()
    answer: MessageRef | None = None
    asked_for_tools: tuple[tuple[str | None, str | None], ...] = ()
    """The id and name of each tool call that the answer requests."""
    blind_to_cache_reads: bool = False
    blind_to_cache_writes: bool = False
    """These two are True if an absent cache figure does not mean that the cache went unused."""
    response_model: str | None = None
    raw_usage: Usage | None = None
    """The counts in the provider's own response, if the span holds it. They take precedence over `usage`."""
    rank: int = RANK_ATTRIBUTES
    embedding: bool = False
    ttft_ms: int | None = None
    service_tier: str | None = None
    cache_hit: bool = False
    partial: bool = False
    """`usage` may leave out billed tokens."""
    partial_if_tools_below: bool = False
    reply_in_ancestor: bool = False
    """The producer leaves the provider's response in the `replies` of a span above this one."""
    leaves_out_subagents: bool = False
    output_may_be_high: bool = False
    host: str | None = None
    region: str | None = None
    charge_nanos: int | None = None
    """What the seller says that it charged. A producer's own estimate is no charge."""
    passes: tuple[ExtraPass, ...] | None = None
    """Extra billed work, whose tokens are not included in `usage`."""
    unread: dict[str, float] | None = None
    """Counts on the span that no reader took and that repeat none of the call's figures, by key."""
    fetched: bool = False
    """The span fetches a response that an earlier request asked for."""
    stream_key: int | None = None
    """Pairs the span that opens a stream with the span that reports its end, which has the negated key."""
    running_total: bool = False
    """The counts may include those of the earlier calls of a tool loop."""
    may_be_billed: bool | None = None
    """Whether a failed request may have been billed. None leaves that to be judged from the error's text."""
    enclosed: bool = False
    """A model span above this one stands for the call that the application made."""
    same_as: str | None = None
    """The hex id of the meter's span for the request that this span's parent reports."""
    may_estimate: bool = False
    """The producer counts tokens itself where the provider sends none."""
    may_be_replayed: bool = False
    """The span mentions a hit in a cache other than the provider's prompt cache, such as a gateway's."""
    quoted_nanos: int | None = None
    """A `cost` in the response's usage. It is the charge if the seller is OpenRouter, and else a proxy's estimate."""
    refusal: str | None = None
    """The category of a refusal, where the response has a place for one. It is "none" if that place is empty."""
    took_no_time: bool = False
    """The answer came too quickly for a model, through a layer that may have had it in a cache."""
    cut_value: CutValue | None = None
    adds_up_requests: bool = False
    """The counts are those of many requests, whose sizes are unknown, so no long-context rate is applied."""
    guesses_tools: bool = False
    """The only unit in `usage` stands for a provider's tools, whose calls this span cannot show."""
    estimate: Usage | None = None
    """What the whole call probably used, where the meter did not get all its counts. It includes those that it got."""
    thread: int | None = None
    """Calls with the same number continue one conversation, as the meter saw from their requests."""
    batch_line: int | None = None
    """The key of the batch's line that this call was made from. If `fetched`, the same line elsewhere is this call."""
    has_own_id: bool = False
    """The line's response id is long and unique in its batch, so the application may have recorded the line by it."""
    review: Review | None = None
    request_id: str | None = None
    """The seller's id of the request, by which a span and a log record are paired. Other producers do not know it."""
    folds_broken_stream: bool = False
    """The counts include those of a stream that broke before this request was sent again."""
    replays_keep_id: bool = False
    """A hit in the producer's own cache repeats the response's id and counts, and is not marked."""


class Record(_Stored):
    """Marks a fact as a log record's."""

    kind: RecordKind
    part: ModelCallFact | None = None
    """What the record says of model calls, where it is none itself."""


class ToolCallFact(_Stored):
    name: str | None = None
    call_id: str | None = None
    result: MessageRef | None = None
    inferred: bool = False
    """No span timed the tool. The meter saw a model ask for it, and the next request carry its result."""
    thread: int | None = None


class Labels(Struct, array_like=True, omit_defaults=True, gc=False, frozen=True):
    """The run, task, user and tags that the application declares on a span. Descendants inherit them."""

    run_id: str | None = None
    task_id: str | None = None
    subject: str | None = None
    subject_id: str | None = None
    tool_invocation_mode: str | None = None
    tags: Tags = ()
    in_subagent: bool = False
    user: str | None = None
    are_defaults: bool = False
    """The user and the tags are a coding agent's, and give way to those of an application that runs it."""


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
    is_under_way: bool = False
    """The task is a prompt in a coding agent's logs, whose last request has no response yet."""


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


class BudgetStop(_Stored):
    """A request that a stored budget has stopped. The span's own labels say whose it was, so an erasure finds them."""

    dimension: str
    period: Literal["day", "month"]
    model: str | None = None


class Marker(_Stored):
    """An event that is no call: a run's start or end, a loss of spans, a sub-agent's status report, or a stop."""

    kind: Literal["run_start", "run_end", "dropped", "subagent", "budget_stop"]
    execution_id: str | None = None
    status: str | None = None
    error_message: str | None = None
    dropped_spans: int = 0
    report: StatusReport | None = None
    stop: BudgetStop | None = None


class BatchLine(_Stored):
    """A billed result of a batch."""

    key: int
    """A digest that tells the line from the others of its batch, wherever and whenever it is read."""
    reply: Reply
    embedding: bool = False
    created_ns: int | None = None


UNREAD_RESULTS = "whose results have not all been fetched"
"""How the details of a batch's gap end. The advice finds such gaps by it."""


class BatchNews(_Stored):
    """What one span says of a batch. The span that submitted it also has a sign of usage."""

    names: tuple[int, ...]
    """The digests of the ids of the batch and then of its file of results, as far as they are known."""
    lines: tuple[BatchLine, ...] = ()
    provider: str | None = None
    host: str | None = None
    model: str | None = None
    has_ended: bool = False
    ended_ns: int | None = None
    billed: int | None = None
    """How many lines were billed in all, according to a status or to a reader that reached the last."""
    free: int = 0
    """How many other lines that reader saw."""
    is_imported: bool = False


class Fact(_Stored):
    trace_id: bytes
    span_id: bytes
    parent_id: bytes
    """The id is empty for a root span."""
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
    """The span's process listens for rounds, so rounds are kept even outside a session."""
    signs: tuple[UsageSign, ...] = ()
    sign_labels: dict[str, str] | None = None
    """The attributes that may name the model and the provider behind the signs."""
    linked_traces: tuple[bytes, ...] = ()
    node: str | None = None
    """The LangGraph node that the span ran in."""
    batch: BatchNews | None = None
    record: Record | None = None
