"""Why tasks failed."""

from datetime import datetime

from spanledger.ledger.figures import Gaps, Model
from spanledger.ledger.models.tasks import UsageRow
from spanledger.ledger.models.text import Text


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
