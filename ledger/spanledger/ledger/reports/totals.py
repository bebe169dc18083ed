"""From summed figures to the fields that all totals share."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from spanledger.ledger.accounting.tasks.outcome import STATUSES
from spanledger.ledger.figures import CAVEATS, GAPS, USAGE_PARTS, total
from spanledger.ledger.reports.parameters import from_ns
from spanledger.ledger.store import GroupKey, Question, Snapshot, StatusSums
from spanledger.ledger.sums import Sums, add_up

FieldValues = dict[str, Any]
"""The values of a public model's fields, before it validates them."""


def usd(nanos: float | None) -> float | None:
    return None if nanos is None else nanos / 1e9


def totals_of(sums: Sums) -> FieldValues:
    sums, gaps = sums.stated(), {name: getattr(sums, name) for name in GAPS}
    return {
        "total_input_tokens": sums.input_tokens,
        "total_output_tokens": sums.output_tokens,
        "total_tokens": sums.total_tokens,
        **{name: sums[name] for name in (*USAGE_PARTS, "llm_step_count", "failed_llm_step_count", "tool_call_count")},
        "estimated_cost_usd": usd(sums.cost_nanos),
        "missing_cost_usd": usd(sums.missing_cost_nanos()),
        "complete": not any(gaps.values()),
        "gaps": gaps,
        "caveats": {name: getattr(sums, name) for name in CAVEATS},
    }


def gaps_of_runs(snapshot: Snapshot, question: Question) -> dict[GroupKey, Sums]:
    """The gaps that belong to a run and to none of its tasks, by the run's id."""
    return {run_id: Sums(**gaps) for run_id, gaps in snapshot.run_gaps.matching(question).items()}


def waste_of(parts: Sequence[Sums]) -> FieldValues:
    """The waste fields for the sums of failed or cancelled tasks. With no such task, the waste is a true 0."""
    sums = add_up(parts or [Sums(cost_nanos=0)]).stated()
    return {
        "wasted_tokens": sums.total_tokens,
        "wasted_cost_usd": usd(sums.cost_nanos),
        "missing_cost_usd": usd(sums.missing_cost_nanos()),
    }


def with_lost_spans(wasted: Sequence[Sums], gaps_of_no_task: Sums) -> Sums:
    """Lost spans may be those of a failed task. Work that is still going on has not failed."""
    return add_up([replace(gaps_of_no_task, open_runs=0), *wasted])


def aggregate_of(by_status: Sequence[StatusSums], gaps_of_no_task: Sums) -> FieldValues:
    sums = add_up([gaps_of_no_task, *(one.sums for one in by_status)]).stated()
    counts = {one.status: one.task_count for one in by_status}
    task_count, fields = sum(counts.values()), totals_of(sums)
    wasted = [one.sums for one in by_status if one.status in ("failed", "cancelled")]
    with_lost = with_lost_spans(wasted, gaps_of_no_task)
    awaiting = total(*(one.sums.calls_without_parent for one in by_status if one.status == "open"))
    ends = [one.ended_ns for one in by_status]
    cached, duration_ms = sums.cached_input_tokens, total(*(one.duration_ms for one in by_status))
    return {
        **waste_of(wasted),
        **fields,  # whose `missing_cost_usd` is that of all tasks
        **{f"{status}_count": counts.get(status, 0) for status in STATUSES},
        "started_at": from_ns(min((one.started_ns for one in by_status), default=None)),
        "ended_at": None if None in ends else from_ns(max((end or 0 for end in ends), default=None)),
        "task_count": task_count,
        "calls_awaiting_parent": awaiting,
        "avg_duration_ms": _ratio(duration_ms, sum(one.timed_count for one in by_status)),
        "avg_tokens_per_task": _ratio(sums.total_tokens, task_count),
        "avg_cost_per_task_usd": _ratio(fields["estimated_cost_usd"], task_count),
        "cache_hit_pct": _ratio(cached and 100 * cached, sums.input_tokens),
        "cache_savings_usd": None if sums.cost_nanos is None or cached is None else usd(sums.cache_saving_nanos),
        "wasted_gaps": with_lost.gaps(),
        "wasted_missing_cost_usd": usd(with_lost.missing_cost_nanos()),
    }


def _ratio(part: float | None, whole: float | None) -> float | None:
    return None if part is None or not whole else part / whole
