"""What the ledger answers with, in Python and over HTTP. None is unknown, never zero."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

TaskStatus = Literal["open", "completed", "failed", "skipped", "cancelled", "interrupted"]
SortKey = Literal["total_tokens", "estimated_cost_usd", "duration_ms"]


class Model(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True, defer_build=True)

    def __getitem__(self, name: str) -> Any:
        """So that code written for the API's JSON reads these too."""
        if name not in type(self).model_fields:
            raise KeyError(name)
        return getattr(self, name)


class Gaps(Model):
    """Reasons why spend may be missing."""

    calls_without_usage: int = 0
    unpriced_calls: int = 0
    open_tasks: int = 0
    open_runs: int = 0
    cut_off_calls: int = 0
    dropped_spans: int = 0
    calls_without_parent: int = 0
    unaccounted_tokens: int = 0
    subagents_without_calls: int = 0


class Caveats(Model):
    """Reasons why the money may be off, though input and output are whole."""

    calls_without_cache_detail: int = 0
    calls_priced_by_name: int = 0


class Advice(Model):
    kind: Literal["gap", "caveat"]
    name: str
    count: int
    message: str
    """What is missing, and what to do about it."""


class Counts(Model):
    total_input_tokens: int | None
    """Includes cache reads and writes."""
    total_output_tokens: int | None
    """Includes reasoning."""
    total_tokens: int | None
    cached_input_tokens: int | None
    cache_write_tokens: int | None
    reasoning_tokens: int | None
    llm_step_count: int
    """Model calls that were answered."""
    tool_call_count: int


class Totals(Counts):
    failed_llm_step_count: int
    estimated_cost_usd: float | None
    complete: bool
    gaps: Gaps
    caveats: Caveats


class PromptStep(Model):
    step_index: int
    role: Literal["system", "human"]
    content: str | None


class ToolCall(Model):
    id: str | None
    name: str | None
    arguments: Any


class AiStep(Model):
    step_index: int
    role: Literal["ai"]
    content: str | None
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
    content_preview: str | None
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
    error_message: str | None
    diagnostic_code: str | None
    skip_reason: str | None
    duration_ms: int | None
    created_at: datetime
    tags: dict[str, str]
    steps: list[Step] | None = Field(default=None, exclude_if=lambda steps: steps is None)
    """Left out when not asked for."""


class UsagePage(Model):
    items: list[UsageRow]
    limit: int
    offset: int


class SpanRef(Model):
    trace_id: str
    span_id: str
    scope: str


class Price(Model):
    source: Literal["genai-prices", "price file"]
    provider: str | None = None
    model: str
    service_tier: str | None = None
    above_input_tokens: int | None = None
    """Set where a long-context tier applied."""
    rates: dict[str, float]
    """Dollars per million tokens; `requests_kcount` is per thousand requests."""


class Call(Model):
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
    cached_input_tokens: int | None
    cache_write_tokens: int | None
    cache_write_1h_tokens: int | None
    reasoning_tokens: int | None
    estimated_cost_usd: float | None
    started_at: datetime
    ttft_ms: int | None
    """To the provider's first stream item of any kind."""
    elapsed_ms: int | None
    """A model call's duration."""
    tool_latency_ms: int | None
    error_type: str | None
    error_message: str | None
    lacks: list[str]
    """The gaps and caveats that this call counts towards."""
    spans: list[SpanRef]
    price: Price | None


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


class TaskDetail(UsageRow):
    calls: list[Call]
    subagents: list[Subagent]
    advice: list[Advice]


class ModelTotals(Totals):
    model_provider: str | None
    model_name: str | None


class Aggregate(Totals):
    """Totals over a set of tasks."""

    started_at: datetime
    ended_at: datetime | None
    task_count: int
    open_count: int
    completed_count: int
    failed_count: int
    skipped_count: int
    cancelled_count: int
    interrupted_count: int
    avg_duration_ms: float | None
    avg_tokens_per_task: float | None
    avg_cost_per_task_usd: float | None
    cache_hit_pct: float | None
    cache_savings_usd: float | None
    """What the same calls would have cost with no prompt cache, less what they did cost."""
    wasted_tokens: int | None
    """Spent on failed and cancelled tasks."""
    wasted_cost_usd: float | None


class Run(Aggregate):
    run_id: str
    status: Literal["open", "completed", "failed", "cancelled", "interrupted", "incomplete"]
    error_message: str | None


class RunSummary(Run):
    models: list[ModelTotals]
    advice: list[Advice]


class RunPage(Model):
    items: list[Run]
    limit: int
    offset: int


class ConversationFigures(Model):
    call_count: int
    fallback_count: int
    wall_time_ms: int | None
    elapsed_ms: int
    """Model time: a diagnostic, never wall time."""
    tool_invocation_mode: str | None


class Turn(UsageRow, ConversationFigures):
    turn_index: int


class Session(Aggregate, ConversationFigures):
    session_id: str
    turn_count: int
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
    seen_count: int
    ok_count: int
    failed_count: int
    error_message: str | None
    started_at: datetime
    ended_at: datetime | None


class FailureExample(Model):
    subject_path: str | None
    task_id: str


class FailureReason(Model):
    diagnostic_code: str | None
    error_type: str | None
    message: str | None
    """That of the first example."""
    count: int
    wasted_tokens: int | None
    wasted_cost_usd: float | None
    complete: bool
    examples: list[FailureExample]


class FailureReport(Model):
    runs: list[FailedRun]
    reasons: list[FailureReason]
    tasks: list[UsageRow]
    reason_count: int
    task_count: int
    limit: int
    offset: int


class ToolUsage(Model):
    name: str | None
    call_count: int
    error_count: int
    avg_latency_ms: float
    p95_latency_ms: int
    max_latency_ms: int
    estimated_result_tokens: int | None
    """Input tokens that its results added to the next step."""
    estimated_input_tokens: int | None
    """The same, with every later step that sent them again."""
    estimated_cost_usd: float | None


class ToolReport(Model):
    run_id: str
    items: list[ToolUsage]
    complete: bool
    method: str


class UsageGroup(Totals):
    key: str | None
    task_count: int


class UsageReport(Model):
    group_by: str
    since: datetime | None
    until: datetime | None
    items: list[UsageGroup]
    total: Totals
    group_count: int
    advice: list[Advice]


class Gate(Model):
    passed: bool
    reasons: list[str]
    """Why it failed."""


class Side(Aggregate):
    id: str


class Change(Model):
    name: str
    a: float | None
    b: float | None
    change: float | None
    change_pct: float | None


class SubjectChange(Model):
    subject: str
    a_tokens: int | None
    b_tokens: int | None
    a_cost_usd: float | None
    b_cost_usd: float | None
    cost_change_usd: float | None
    token_change: int | None


class Comparison(Model):
    kind: Literal["runs", "sessions"]
    a: Side
    b: Side
    changes: list[Change]
    subjects: list[SubjectChange]
    """Those on both sides that moved most."""
    only_in_a_count: int
    only_in_b_count: int
    warnings: list[str]
    gate: Gate | None


class PrunePlan(Model):
    run_count: int
    task_count: int
    call_count: int
    estimated_cost_usd: float | None
    run_ids: list[str]
    """The first 20."""
