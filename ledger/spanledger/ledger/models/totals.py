"""What all totals share."""

from datetime import datetime
from typing import Literal

from spanledger.ledger.figures import Caveats, Gaps, Model, UsageParts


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
