"""The ledger held against a provider's export."""

from datetime import date, datetime
from typing import Literal

from pydantic import Field

from spanledger.ledger.figures import Model

Verdict = Literal["match", "calls_missing", "known_gap", "calls_extra", "price_differs", "not_traced"]
AGREEING = ("match", "not_traced")


class ReconciledFigures(Model):
    """Null where the export does not say, or where the figure is in another row of the day."""

    input_tokens: int | None
    """With those that were read from the cache or written to it."""
    output_tokens: int | None
    cached_input_tokens: int | None
    cache_write_tokens: int | None
    calls: int | None
    searches: int | None
    cost_usd: float | None


class FlaggedCall(Model):
    run_id: str
    task_id: str
    span_id: str
    request_id: str | None


class RunGaps(Model):
    run_id: str
    gaps: dict[str, int]


class UnmatchedRequests(Model):
    """The first of the provider's ids of each kind."""

    missing: list[str]
    """Billed, and not in the ledger."""
    extra: list[str]
    """In the ledger, and not billed, or billed fewer times."""
    different: list[str]
    """In both, with other figures."""


class ReconciledRow(Model):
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


class ReconciledDay(Model):
    day: date
    billed_usd: float | None
    ledger_usd: float | None
    billed_tokens: int | None
    ledger_tokens: int | None
    agrees: bool
    running: bool


class ExportFile(Model):
    name: str
    provider: str
    format: str
    since: datetime
    until: datetime


class Reconciliation(Model):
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
