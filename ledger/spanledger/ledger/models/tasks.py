"""Usage rows with their calls and steps, and the answers that list them."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from spanledger.ledger.figures import Gaps, Model, UsageParts
from spanledger.ledger.models.text import Arguments, Text
from spanledger.ledger.models.totals import Advice, Aggregate, Counts, Totals

TaskStatus = Literal["open", "completed", "failed", "skipped", "cancelled", "interrupted"]


SortKey = Literal["total_tokens", "estimated_cost_usd", "duration_ms"]


class SpanRef(Model):
    trace_id: str
    span_id: str
    scope: str


class Price(Model):
    source: Literal["genai-prices", "price file", "seller"]
    provider: str | None = None
    model: str
    service_tier: str | None = None
    above_input_tokens: int | None = None
    """Set where a long-context tier applied."""
    rates: dict[str, float]
    """Dollars per million (`_mtok`, `_mchars`), per thousand (`_kcount`) or per hour. Empty for a seller's charge."""
    region: str | None = None
    discount_pct: float | None = None
    """Your own discount on the list, which `rates` include."""


class Pass(Model):
    """Work that a request billed beside its answer. It is in the call's tokens and cost."""

    kind: str
    model_name: str | None
    input_tokens: int | None
    output_tokens: int | None
    estimated_cost_usd: float | None


class Call(UsageParts):
    task_id: str
    call_index: int
    type: Literal["model", "tool"]
    status: Literal["answered", "failed", "cut_off", "cache_hit", "clone"]
    agent: str
    call_kind: str
    metric_key: str
    event_id: str | None
    event_name: str | None
    used_fallback: bool
    model_provider: str | None
    model_name: str | None
    response_id: str | None
    tool_name: str | None
    tool_call_id: str | None
    input_tokens: int | None
    output_tokens: int | None
    total_tokens: int | None
    cache_write_1h_tokens: int | None
    estimated_cost_usd: float | None
    started_at: datetime
    ttft_ms: int | None
    """To the provider's first stream item of any kind."""
    elapsed_ms: int | None
    """A model call's duration."""
    tool_latency_ms: int | None
    error_type: str | None
    error_message: Text
    lacks: list[str]
    """The gaps and caveats that this call counts towards."""
    spans: list[SpanRef]
    price: Price | None
    node: str | None = None
    """The LangGraph node that made it."""
    units: dict[str, int | float] = Field(default_factory=dict)
    """What else it was billed by, such as `input_audio_tokens`, `web_searches` or `input_characters`."""
    passes: list[Pass] = Field(default_factory=list)
    assumptions: list[str] = Field(default_factory=list)
    """What its price assumes, where it counts towards `calls_at_assumed_rate`."""
    user: str | None = None
    tags: dict[str, str] = Field(default_factory=dict)
    """Its own, and its task's where it has none of that name. The same goes for its user."""


class Subagent(Model):
    task_id: str
    tool_call_id: str | None
    execution_id: str | None
    name: str | None
    model: str | None
    total_tokens: int | None
    tool_use_count: int | None
    duration_ms: int | None
    tool_status: str | None
    agent_status: str | None
    settled_at: datetime | None
    estimated_cost_usd: float | None
    calls_seen: bool
    """If not, its tokens are in no total."""


class PromptStep(Model):
    step_index: int
    role: Literal["system", "human"]
    content: Text


class ToolCall(Model):
    id: str | None
    name: str | None
    arguments: Arguments


class AiStep(Model):
    step_index: int
    role: Literal["ai"]
    content: Text
    input_tokens: int | None
    output_tokens: int | None
    total_tokens: int | None
    cached_input_tokens: int | None
    reasoning_tokens: int | None
    finish_reason: str | None
    model_name: str | None
    tool_calls: list[ToolCall]


class ToolStep(Model):
    step_index: int
    role: Literal["tool"]
    name: str | None
    tool_call_id: str | None
    content_preview: Text
    """2,000 characters at most."""


Step = Annotated[PromptStep | AiStep | ToolStep, Field(discriminator="role")]


class StateTrace(Counts):
    steps: list[Step]


class UsageRow(Totals):
    task_id: str
    run_id: str
    session_id: str | None
    trace_id: str
    trace_url: str | None
    subject_id: str | None
    subject_path: str | None
    model_provider: str | None
    model_name: str | None
    """The model that used most tokens."""
    status: TaskStatus
    error_type: str | None
    error_message: Text
    diagnostic_code: str | None
    skip_reason: Text
    duration_ms: int | None
    created_at: datetime
    tags: dict[str, str]
    steps: list[Step] | None = Field(default=None, exclude_if=lambda steps: steps is None)
    """Left out when not asked for."""
    user: str | None = None
    service: str | None = None
    environment: str | None = None


class UsagePage(Model):
    items: list[UsageRow]
    limit: int
    offset: int


class TaskPage(UsagePage):
    task_count: int
    """On all pages."""
    hints: list[str]


class TaskDetail(UsageRow):
    calls: list[Call]
    subagents: list[Subagent]
    advice: list[Advice]
    result_chars: dict[int, int]
    """By `step_index`: the whole length of each tool result, where it is known."""
    step_chars: dict[int, int] = Field(default_factory=dict)
    """The same for steps of every role, whether or not their text is kept."""
    hints: list[str] = Field(default_factory=list)
    """Why its steps have no text, and how to get it."""


class ConversationFigures(Model):
    call_count: int
    fallback_count: int
    wall_time_ms: int | None
    elapsed_ms: int
    """Model time: a diagnostic, never wall time."""
    tool_invocation_mode: str | None


class Turn(UsageRow, ConversationFigures):
    turn_index: int
    """Its place among all the session's tasks, in time order."""
    turn_number: int
    """The same, leaving out nested tasks. A nested task has the number of the turn that it ran in."""
    nested: bool


class Session(Aggregate, ConversationFigures):
    session_id: str
    turn_count: int
    nested_count: int
    """Those of `turn_count` that ran inside another turn."""
    anomalous_value: int
    """Turns that declared another mode than the session's."""


class SessionUsage(Model):
    session: Session
    turns: list[Turn]
    calls: list[Call]
    subagents: list[Subagent]
    """Those of the turns on this page, and those whose turn has not arrived."""
    advice: list[Advice]
    limit: int
    offset: int
    turn_count: int
    call_count: int


class SessionPage(Model):
    items: list[Session]
    limit: int
    offset: int


class FailedRun(Model):
    run_id: str
    status: str
    outcome: str
    """As in the list of runs: `failed` too if it ran to its end, but no task succeeded."""
    seen_count: int
    ok_count: int
    failed_count: int
    cancelled_count: int
    """They have no reason here, though the run's waste includes them."""
    error_message: Text
    started_at: datetime
    ended_at: datetime | None


class FailureExample(Model):
    subject_path: str | None
    task_id: str


class FailureReason(Model):
    reason_id: str
    """Pass it as `reason` for all its tasks. It is the same in every run."""
    diagnostic_code: str | None
    error_type: str | None
    message: Text
    """That of the first example."""
    count: int
    wasted_tokens: int | None
    wasted_cost_usd: float | None
    complete: bool
    gaps: Gaps
    examples: list[FailureExample]


class FailureReport(Model):
    runs: list[FailedRun]
    reasons: list[FailureReason]
    tasks: list[UsageRow]
    reason_count: int
    task_count: int
    limit: int
    offset: int
