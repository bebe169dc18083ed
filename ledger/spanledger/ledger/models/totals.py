"""Totals, and the answers that are made of them."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from spanledger.ledger.figures import Caveats, Gaps, Model, UsageParts
from spanledger.ledger.models.text import Text

RunStatus = Literal["open", "completed", "failed", "cancelled", "interrupted", "incomplete"]
RunKind = Literal["batch", "chat"]

Bound = Literal["exact", "at_least", "at_most", "unknown"]
"""How the true change relates to the one given: `at_least` if B's figure is a lower bound, `at_most` if A's is, and
`unknown` if both are."""


class Advice(Model):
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


class Gate(Model):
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


class RunPage(Model):
    items: list[Run]
    limit: int
    offset: int


class PrunePlan(Model):
    run_count: int
    task_count: int
    call_count: int
    estimated_cost_usd: float | None
    run_ids: list[str]
    """The first 20."""
    traces_without_rows: int = 0
    """They hold no spend of their own, such as web requests."""


class UsageGroup(Totals):
    key: str | None
    """Where there is one dimension."""
    task_count: int
    keys: dict[str, str | None] = Field(default_factory=dict)
    """Each dimension's value."""


class UsageReport(Model):
    group_by: str
    """With commas between several."""
    since: datetime | None
    until: datetime | None
    items: list[UsageGroup]
    total: Totals
    group_count: int
    advice: list[Advice]
    dimensions: list[str] = Field(default_factory=list)
    hints: list[str] = Field(default_factory=list)
    """About tags and values that the question names and the ledger lacks."""
    engine: Literal["sql", "clickhouse"] = "sql"
    lag_seconds: float = 0
    """The answer may lack the changes of this many seconds. Only ClickHouse can lag."""


class Dimension(Model):
    name: str
    values: list[str]
    """The 50 commonest."""
    value_count: int | None
    """None for a period of time."""


class Dimensions(Model):
    items: list[Dimension]


class Side(Aggregate):
    id: str


class Change(Model):
    name: str
    a: float | None
    b: float | None
    change: float | None
    change_pct: float | None
    bound: Bound
    """The true change is `at_least` this if B's figure has gaps, `at_most` if A's has, and `unknown` if both have."""


class SpendChange(Model):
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


class Comparison(Model):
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
