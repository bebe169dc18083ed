"""What the ledger answers with, in Python and over HTTP. None is unknown, never zero."""

from contextvars import ContextVar
from datetime import date, datetime
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from spanledger.ledger.figures import Caveats, Gaps, PublicModel, UsageParts

__all__ = [
    "Advice",
    "Aggregate",
    "AiStep",
    "Call",
    "Caveats",
    "Change",
    "Comparison",
    "ComparisonPart",
    "ConversationFigures",
    "Counts",
    "Dimension",
    "Dimensions",
    "ExportFile",
    "FailedRun",
    "FailureExample",
    "FailureReason",
    "FailureReport",
    "FlaggedCall",
    "Gaps",
    "Gate",
    "ModelTotals",
    "Pass",
    "Price",
    "PromptStep",
    "ReconciledDay",
    "ReconciledFigures",
    "ReconciledRow",
    "Reconciliation",
    "Run",
    "RunGaps",
    "RunKind",
    "RunPage",
    "RunStatus",
    "RunSummary",
    "Session",
    "SessionPage",
    "SessionUsage",
    "Side",
    "SortKey",
    "SpanRef",
    "SpendChange",
    "StateTrace",
    "Step",
    "Subagent",
    "SubjectChange",
    "TaskDetail",
    "TaskPage",
    "TaskStatus",
    "ToolCall",
    "ToolReport",
    "ToolStep",
    "ToolUsage",
    "Totals",
    "Turn",
    "UnmatchedRequests",
    "UsageGroup",
    "UsagePage",
    "UsageReport",
    "UsageRow",
]

figures_only: ContextVar[bool] = ContextVar("figures_only", default=False)
"""The server sets it for a whole request, so that no route or format can forget it."""

_UNLESS_HIDDEN = AfterValidator(lambda value: None if figures_only.get() else value)

Text = Annotated[str | None, _UNLESS_HIDDEN]
"""Users' text. It is empty in any answer that is made for a reader of figures only."""
Arguments = Annotated[Any, _UNLESS_HIDDEN]


RunStatus = Literal["open", "completed", "failed", "cancelled", "interrupted", "incomplete"]
RunKind = Literal["batch", "chat"]

Bound = Literal["exact", "at_least", "at_most", "unknown"]
"""How the true change relates to the one given: `at_least` if B's figure is a lower bound, `at_most` if A's is, and
`unknown` if both are."""


class Advice(PublicModel):
    kind: Literal["gap", "caveat"]
    name: str
    count: int
    message: str
    """What is missing, and what to do about it."""
    in_progress: bool = False
    """The gap is that of work which has not ended, and should close when it does."""


class Counts(UsageParts):
    total_input_tokens: int | None
    """Includes cache reads and writes."""
    total_output_tokens: int | None
    """Includes reasoning."""
    total_tokens: int | None
    llm_step_count: int
    """Model calls that were answered."""
    tool_call_count: int


class Totals(Counts):
    failed_llm_step_count: int
    estimated_cost_usd: float | None
    complete: bool
    gaps: Gaps
    caveats: Caveats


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
    wasted_gaps: Gaps
    """Those that make the waste a lower bound."""


class Gate(PublicModel):
    passed: bool
    reasons: list[str]
    """Why it failed."""


class Run(Aggregate):
    run_id: str
    status: RunStatus
    outcome: RunStatus
    """The status, except that a run which ended well with no completed task is judged by its tasks."""
    error_message: Text


class RunSummary(Run):
    models: list[ModelTotals]
    advice: list[Advice]


class RunPage(PublicModel):
    items: list[Run]
    limit: int
    offset: int


class UsageGroup(Totals):
    task_count: int
    keys: dict[str, str | None]
    """Each dimension's value."""


class UsageReport(PublicModel):
    dimensions: list[str]
    since: datetime | None
    until: datetime | None
    items: list[UsageGroup]
    total: Totals
    group_count: int
    advice: list[Advice]
    hints: list[str]
    """About tags and values that the question names and the ledger lacks."""
    engine: Literal["sql", "clickhouse"] = "sql"
    lag_seconds: float = 0
    """The answer may lack the changes of this many seconds. Only ClickHouse can lag."""


class Dimension(PublicModel):
    name: str
    values: list[str]
    """The 50 commonest."""
    value_count: int | None
    """None for a period of time."""


class Dimensions(PublicModel):
    items: list[Dimension]


class Side(Aggregate):
    id: str


class Change(PublicModel):
    name: str
    a: float | None
    b: float | None
    change: float | None
    change_pct: float | None
    bound: Bound
    """The true change is `at_least` this if B's figure has gaps, `at_most` if A's has, and `unknown` if both have."""


class SpendChange(PublicModel):
    a_task_count: int
    b_task_count: int
    a_tokens: int | None
    b_tokens: int | None
    a_cost_usd: float | None
    b_cost_usd: float | None
    cost_change_usd: float | None
    token_change: int | None
    cost_bound: Bound
    token_bound: Bound


class SubjectChange(SpendChange):
    subject: str


class ComparisonPart(SpendChange):
    """Every task of both sides is in one part, whatever `top` cuts from the lists."""

    name: Literal["changed", "unchanged", "added", "removed", "without_subject"]
    subject_count: int


class Comparison(PublicModel):
    kind: Literal["runs", "sessions"]
    a: Side
    b: Side
    verdict: str
    """What can be said of the cost, in a sentence."""
    changes: list[Change]
    parts: list[ComparisonPart]
    """Those that have tasks."""
    subjects: list[SubjectChange]
    """Those on both sides that moved most."""
    added_subjects: list[SubjectChange]
    """The most expensive of those that only B has."""
    removed_subjects: list[SubjectChange]
    """The most expensive of those that only A has."""
    changed_count: int
    only_in_a_count: int
    only_in_b_count: int
    warnings: list[str]
    gate: Gate | None


class ToolUsage(PublicModel):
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


class ToolReport(PublicModel):
    run_id: str
    items: list[ToolUsage]
    complete: bool
    method: str


TaskStatus = Literal["open", "completed", "failed", "skipped", "cancelled", "interrupted"]


SortKey = Literal["total_tokens", "estimated_cost_usd", "duration_ms"]


class SpanRef(PublicModel):
    trace_id: str
    span_id: str
    scope: str


class Price(PublicModel):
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


class Pass(PublicModel):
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


class Subagent(PublicModel):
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


class PromptStep(PublicModel):
    step_index: int
    role: Literal["system", "human"]
    content: Text


class ToolCall(PublicModel):
    id: str | None
    name: str | None
    arguments: Arguments


class AiStep(PublicModel):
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


class ToolStep(PublicModel):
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


class UsagePage(PublicModel):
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
    step_chars: dict[int, int]
    """The whole length of each step's text, by `step_index`, whether or not the text is kept."""
    hints: list[str]
    """Why the steps have no text, and how to get it."""


class ConversationFigures(PublicModel):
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


class SessionUsage(PublicModel):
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


class SessionPage(PublicModel):
    items: list[Session]
    limit: int
    offset: int


class FailedRun(PublicModel):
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


class FailureExample(PublicModel):
    subject_path: str | None
    task_id: str


class FailureReason(PublicModel):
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


class FailureReport(PublicModel):
    runs: list[FailedRun]
    reasons: list[FailureReason]
    tasks: list[UsageRow]
    reason_count: int
    task_count: int
    limit: int
    offset: int


Verdict = Literal["match", "calls_missing", "known_gap", "calls_extra", "price_differs", "not_traced"]
AGREEING = ("match", "not_traced")


class ReconciledFigures(PublicModel):
    """Null where the export does not say, or where the figure is in another row of the day."""

    input_tokens: int | None
    """With those that were read from the cache or written to it."""
    output_tokens: int | None
    cached_input_tokens: int | None
    cache_write_tokens: int | None
    calls: int | None
    searches: int | None
    cost_usd: float | None


class FlaggedCall(PublicModel):
    run_id: str
    task_id: str
    span_id: str
    request_id: str | None


class RunGaps(PublicModel):
    run_id: str
    gaps: dict[str, int]


class UnmatchedRequests(PublicModel):
    """The first of the provider's ids of each kind."""

    missing: list[str]
    """Billed, and not in the ledger."""
    extra: list[str]
    """In the ledger, and not billed, or billed fewer times."""
    different: list[str]
    """In both, with other figures."""


class ReconciledRow(PublicModel):
    day: date
    since: datetime
    until: datetime
    """With `since`, the time that was compared. It is the UTC day, unless the export covers less or has longer rows."""
    running: bool
    """The day has not ended, or the provider has not counted all of it."""
    provider: str
    model: str | None
    """The ledger's name where it has the model, else the export's."""
    billed_as: list[str]
    """The export's names for it."""
    charge: str | None
    """What a row without a model is for."""
    billed: ReconciledFigures
    ledger: ReconciledFigures
    verdict: Verdict
    differs: list[str] = Field(default_factory=list)
    """The figures that are further apart than the tolerance."""
    explanation: str | None = None
    next_step: str | None = None
    commands: list[str] = Field(default_factory=list)
    runs: list[RunGaps] = Field(default_factory=list)
    """Some of the runs whose gaps may explain it."""
    possible_duplicates: list[FlaggedCall] = Field(default_factory=list)
    requests: UnmatchedRequests | None = None
    implied_rates: dict[str, float] | None = None
    """Dollars per million `input`, `output`, `cache_read` and `cache_write` tokens."""
    implied_discount_pct: float | None = None


class ReconciledDay(PublicModel):
    day: date
    billed_usd: float | None
    ledger_usd: float | None
    billed_tokens: int | None
    ledger_tokens: int | None
    agrees: bool
    running: bool


class ExportFile(PublicModel):
    name: str
    provider: str
    format: str
    since: datetime
    until: datetime


class Reconciliation(PublicModel):
    agrees: bool
    """Every row's verdict is `match` or `not_traced`."""
    billed_usd: float | None
    """Null if the export has no costs."""
    ledger_usd: float | None
    """If the export has costs, only of the rows that it has them for."""
    difference_usd: float | None
    """Billed less ledger."""
    not_traced_usd: float
    billed_tokens: int | None
    ledger_tokens: int | None
    accounted_pct: float | None
    """The share of the bill, or else of its tokens, that the ledger has. One row's excess makes up for no other row."""
    tolerance_pct: float
    files: list[ExportFile]
    notes: list[str]
    days: list[ReconciledDay]
    rows: list[ReconciledRow]
