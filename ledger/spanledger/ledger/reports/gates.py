"""The limits on cost that make a gate for CI."""

import math
from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple

from spanledger.ledger.errors import BadInput
from spanledger.ledger.models import Aggregate, Gate, SavingsReport, Totals, UsageReport
from spanledger.ledger.reports.parameters import dollars, percentage
from spanledger.ledger.reports.wording import money, nonzero_flags


class GateLimits(NamedTuple):
    max_cost: float | None
    max_increase_pct: float | None
    max_missing_pct: float | None
    """The largest share that the missing cost may have of the known and the missing cost together."""
    allow_incomplete: bool

    @property
    def are_set(self) -> bool:
        return (self.max_cost, self.max_increase_pct, self.max_missing_pct) != (None, None, None)


def gate_limits(
    *,
    max_cost: float | str | None,
    max_missing: float | str | None,
    allow_incomplete: bool,
    max_increase: float | str | None = None,
) -> GateLimits:
    """Reads the limits as users type them."""
    missing_pct = percentage(max_missing, "--max-missing")
    if missing_pct is not None and missing_pct > 100:
        raise BadInput(f"--max-missing is a share of the whole cost, so it is at most 100%, not {max_missing!r}.")
    if missing_pct is not None and allow_incomplete:
        raise BadInput("Choose --max-missing, which counts gaps in, or --allow-incomplete, which ignores them.")
    increase_pct = percentage(max_increase, "--max-increase")
    return GateLimits(dollars(max_cost, "--max-cost"), increase_pct, missing_pct, allow_incomplete)


class _Cost(NamedTuple):
    """The cost that a gate judges."""

    name: str
    totals: Totals
    limits: GateLimits

    @property
    def missing_pct(self) -> Decimal | None:
        if self.totals.missing_cost_usd is None:
            return None
        missing = _exact(self.totals.missing_cost_usd)
        return missing and 100 * missing / (missing + _exact(self.totals.estimated_cost_usd))

    @property
    def includes_missing(self) -> bool:
        share, limit = self.missing_pct, self.limits.max_missing_pct
        return not self.totals.complete and share is not None and limit is not None and share <= _exact(limit)

    @property
    def is_lower_bound(self) -> bool:
        return not (self.totals.complete or self.includes_missing)

    @property
    def usd(self) -> Decimal:
        missing = self.totals.missing_cost_usd if self.includes_missing else 0
        return (_exact(self.totals.estimated_cost_usd) + _exact(missing)).normalize()

    def __str__(self) -> str:
        if not self.includes_missing:
            return f"${self.usd:f}"
        return f"about ${self.usd:f} (with the ${_exact(self.totals.missing_cost_usd):f} that is missing)"

    def why_unfit(self) -> str | None:
        name, totals = self.name, self.totals
        if isinstance(totals, Aggregate) and not totals.task_count:
            return f"{name!r} has no tasks, so there is nothing to check."
        is_unknown = totals.estimated_cost_usd is None
        if totals.complete:
            return f"The cost of {name!r} is unknown, since no model call in it reported usage." if is_unknown else None
        if self.includes_missing or (self.limits.allow_incomplete and not is_unknown):
            return None
        gaps = nonzero_flags(totals.gaps)
        if is_unknown:
            return f"The cost of {name!r} is unknown ({gaps}).{self._about_size()}"
        return f"{name!r} is incomplete ({gaps}), so its true cost may be higher.{self._about_size()}"

    def _about_size(self) -> str:
        share, limit = self.missing_pct, self.limits.max_missing_pct
        allowed = f"--max-missing {_exact(limit):f}%"
        if share is None:
            return "" if limit is None else f" Some of these gaps have no size, so {allowed} cannot cover them."
        shown = Decimal(math.ceil(share * 100)) / 100  # rounded up, so that it never seems to be within the limit
        size = f" About {money(self.totals.missing_cost_usd)} is missing, which is {shown:.2f}% of the whole."
        if limit is not None:
            return f"{size} That is more than {allowed} allows."
        return f"{size} With --max-missing {math.ceil(share)}%, the gate would add it to the cost and judge the sum."


def check_spend(report: UsageReport, limits: GateLimits) -> Gate | None:
    """Checks the total of `usage`. A period with no spend passes, unless a filter names an unknown tag or value."""
    is_quiet = report.total.complete and not (report.total.llm_step_count or report.total.estimated_cost_usd)
    if is_quiet and limits.are_set:
        return Gate(passed=not report.hints, reasons=report.hints)
    return check_gate("usage", report.total, limits)


def check_waste(report: SavingsReport, limit_pct: float | None) -> Gate | None:
    """Checks the saving against the spend that was examined, so that unexamined spend cannot hide it."""
    if limit_pct is None:
        return None
    examined, limit = _exact(report.examined_cost_usd), _exact(limit_pct)
    if not examined:
        is_quiet = report.complete and not report.cost_usd and report.run_id is None
        reasons = report.hints if is_quiet else [f"There is nothing to judge. {report.verdict}"]
    elif (share := 100 * _exact(report.saving_usd) / examined) > limit:
        shown = Decimal(math.ceil(share * 100)) / 100  # rounded up, so that it never seems to be within the limit
        reasons = [
            f"{money(report.saving_usd)} could be saved, or {shown:.2f}% of what was examined. The limit is {limit:f}%."
        ]
    else:
        reasons = []
    return Gate(passed=not reasons, reasons=reasons)


def check_gate(
    name: str, totals: Totals, limits: GateLimits, baseline: tuple[str, Aggregate] | None = None
) -> Gate | None:
    """Checks totals against the limits, and against a baseline if there is one. None if no limit is set."""
    if not limits.are_set:
        return None
    cost = _Cost(name, totals, limits)
    before = _Cost(*baseline, limits) if baseline and limits.max_increase_pct is not None else None
    reasons = [reason for side in (cost, before) if side and (reason := side.why_unfit())]
    if limits.max_cost is not None and cost.usd > _exact(limits.max_cost):
        floor = "at least " if cost.is_lower_bound else ""
        reasons.append(f"{name!r} cost {floor}{cost}, which is over the limit of ${_exact(limits.max_cost):f}.")
    if before:
        reasons += _over_increase(before, cost, _exact(limits.max_increase_pct))
    return Gate(passed=not reasons, reasons=reasons)


def _over_increase(before: _Cost, after: _Cost, limit_pct: Decimal) -> Iterator[str]:
    if before.usd and after.usd > before.usd * (1 + limit_pct / 100):
        rise = (after.usd / before.usd - 1) * 100
        subject = "The known cost" if before.is_lower_bound or after.is_lower_bound else "Cost"
        yield f"{subject} rose by {rise:.2f}%, from {before} to {after}. The limit is {limit_pct:f}%."
    elif after.usd and not before.usd and (before.totals.estimated_cost_usd is not None or before.includes_missing):
        yield f"The baseline {before.name!r} cost nothing, so {after} is over any percentage. Use a cost limit."


def _exact(amount: float | None) -> Decimal:
    """The amount as JSON shows it, so that a cost right at the limit passes."""
    return Decimal(repr(amount or 0)).normalize()
