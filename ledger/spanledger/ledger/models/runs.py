"""Runs."""

from typing import Literal

from spanledger.ledger.figures import Model
from spanledger.ledger.models.text import Text
from spanledger.ledger.models.totals import Advice, Aggregate, ModelTotals

RunStatus = Literal["open", "completed", "failed", "cancelled", "interrupted", "incomplete"]
RunKind = Literal["batch", "chat"]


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
