"""Usage rows."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from spanledger.ledger.figures import Model
from spanledger.ledger.models.calls import Call, Subagent
from spanledger.ledger.models.steps import Step
from spanledger.ledger.models.text import Text
from spanledger.ledger.models.totals import Advice, Totals

TaskStatus = Literal["open", "completed", "failed", "skipped", "cancelled", "interrupted"]


SortKey = Literal["total_tokens", "estimated_cost_usd", "duration_ms"]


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
