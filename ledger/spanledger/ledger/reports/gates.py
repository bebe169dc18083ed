"""Cost limits for CI."""

from decimal import Decimal
from typing import NamedTuple

from spanledger.ledger.models import Aggregate, Gate, Totals, UsageReport
from spanledger.ledger.reports.wording import raised


class Limits(NamedTuple):
    max_cost: float | None
    allow_incomplete: bool
    max_increase_pct: float | None = None


def check_spend(report: UsageReport, limits: Limits) -> Gate | None:
    """A quiet period passes. A question that names something unknown does not, since it would pass for ever."""
    is_quiet = report.total.complete and not (report.total.llm_step_count or report.total.estimated_cost_usd)
    if is_quiet and limits.max_cost is not None:
        return Gate(passed=not report.hints, reasons=report.hints)
    return check_gate("usage", report.total, limits)


def check_gate(name: str, totals: Totals, limits: Limits, baseline: tuple[str, Aggregate] | None = None) -> Gate | None:
    """None where no limit is set."""
    max_cost, allow_incomplete, max_increase_pct = limits
    if max_cost is None and max_increase_pct is None:
        return None
    relied_on = [(name, totals), *([baseline] if baseline and max_increase_pct is not None else [])]
    reasons = [reason for side in relied_on if (reason := _unfit(*side, allow_incomplete=allow_incomplete))]
    cost = _exact(totals.estimated_cost_usd)
    if max_cost is not None and cost > _exact(max_cost):
        floor = "" if totals.complete else "at least "
        reasons.append(f"{name!r} cost {floor}${cost:f}, which is over the limit of ${_exact(max_cost):f}.")
    if baseline and max_increase_pct is not None:
        before, limit = _exact(baseline[1].estimated_cost_usd), _exact(max_increase_pct)
        if before and cost > before * (1 + limit / 100):
            rise = (cost / before - 1) * 100
            subject = "Cost" if totals.complete and baseline[1].complete else "The known cost"
            reasons.append(f"{subject} rose by {rise:.2f}%, from ${before:f} to ${cost:f}. The limit is {limit:f}%.")
        elif cost and not before and not _unfit(*baseline, allow_incomplete=True):
            reasons.append(
                f"The baseline {baseline[0]!r} cost nothing, so ${cost:f} is over any percentage. Use a cost limit."
            )
    return Gate(passed=not reasons, reasons=reasons)


def _unfit(name: str, totals: Totals, *, allow_incomplete: bool) -> str | None:
    if isinstance(totals, Aggregate) and not totals.task_count:
        return f"{name!r} has no tasks, so there is nothing to check."
    if totals.complete:
        unknown = totals.estimated_cost_usd is None
        return f"The cost of {name!r} is unknown, since no model call in it reported usage." if unknown else None
    gaps = raised(totals.gaps)
    if totals.estimated_cost_usd is None:
        return f"The cost of {name!r} is unknown ({gaps})."
    return None if allow_incomplete else f"{name!r} is incomplete ({gaps}), so its true cost may be higher."


def _exact(amount: float | None) -> Decimal:
    """So that a cost right at the limit passes."""
    return Decimal(repr(amount or 0)).normalize()
