"""The parts of the answer that sum up its rows."""

from spanledger.ledger import models
from spanledger.ledger.figures import PublicModel


class ReconciledCause(PublicModel):
    """One cause of differences, on however many days and models it shows."""

    provider: str
    verdict: models.Verdict
    rows: list[int]
    """The positions of its rows in the reconciliation's `rows`."""
    shortfall_usd: float | None
    excess_usd: float | None
    next_step: str
    commands: list[str]
    """The commands of all its rows, in the order to run them."""


class Reconciliation(models.Reconciliation):
    """The ledger against a provider's exports."""

    shortfall_usd: float | None
    """The billed cost that the ledger lacks, without `not_traced_usd`. No excess is taken off it."""
    excess_usd: float | None
    """The ledger's cost that was not billed, as with a discount. Both are null if the export has no costs."""
    shortfall_tokens: int | None
    excess_tokens: int | None
    """Both are null if the export has no usage."""
    causes: list[ReconciledCause]
    """The causes of the rows that do not match, the most expensive first."""
