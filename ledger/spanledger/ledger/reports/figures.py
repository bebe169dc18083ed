"""From summed columns to the fields that all totals share."""

from collections.abc import Iterable, Mapping
from typing import Any

from spanledger.ledger.accounting.outcome import STATUSES
from spanledger.ledger.dialects.values import total
from spanledger.ledger.models import Caveats, Gaps
from spanledger.ledger.reports.parameters import from_ns
from spanledger.ledger.store.schema import SUMS, TASK_GAPS

Sums = Mapping[Any, Any]
Fields = dict[str, Any]

_GAPS = tuple(Gaps.model_fields)
_CAVEATS = tuple(Caveats.model_fields)


def usd(nanos: float | None) -> float | None:
    return None if nanos is None else nanos / 1e9


def add_up(rows: Iterable[Sums], names: Iterable[str] = (*SUMS, *TASK_GAPS)) -> Fields:
    listed = list(rows)
    return {name: total(*(row.get(name) for row in listed)) for name in names}


def totals_of(sums: Sums, **more_gaps: int) -> Fields:
    gaps = {name: (sums.get(name) or 0) + more_gaps.get(name, 0) for name in _GAPS}
    return {
        "total_input_tokens": sums["input_tokens"],
        "total_output_tokens": sums["output_tokens"],
        "total_tokens": total(sums["input_tokens"], sums["output_tokens"]),
        "cached_input_tokens": sums["cached_input_tokens"],
        "cache_write_tokens": sums["cache_write_tokens"],
        "reasoning_tokens": sums["reasoning_tokens"],
        "llm_step_count": sums["llm_step_count"] or 0,
        "failed_llm_step_count": sums["failed_llm_step_count"] or 0,
        "tool_call_count": sums["tool_call_count"] or 0,
        "estimated_cost_usd": usd(sums["cost_nanos"]),
        "complete": not any(gaps.values()),
        "gaps": gaps,
        "caveats": {name: sums[name] or 0 for name in _CAVEATS},
    }


def without_false_zeros(sums: Fields) -> Fields:
    """Skipped tasks are true zeros, but must not turn a total of unknown figures into 0."""
    if sums["calls_without_usage"] or sums["cut_off_calls"] or sums["unpriced_calls"]:
        if sums["cost_nanos"] == 0 and (sums["unpriced_calls"] or not sums["input_tokens"]):
            sums["cost_nanos"] = None
        if not sums["input_tokens"] and not sums["output_tokens"]:
            sums.update(dict.fromkeys(SUMS[:5]))
    return sums


def aggregate_of(by_status: list[Sums], **more_gaps: int) -> Fields:
    """`by_status` has one row of sums for each status that occurs."""
    sums = without_false_zeros(add_up(by_status, (*SUMS, *TASK_GAPS, "task_count", "timed_count", "duration_ms")))
    counts = {row["status"]: row["task_count"] for row in by_status}
    fields = totals_of(sums, open_tasks=counts.get("open", 0), **more_gaps)
    wasted = [row for row in by_status if row["status"] in ("failed", "cancelled")]
    lost = add_up(wasted, ("total_tokens", "cost_nanos")) if wasted else {"total_tokens": 0, "cost_nanos": 0}
    ends = [row["ended_ns"] for row in by_status]
    cached = sums["cached_input_tokens"]
    return {
        **fields,
        **{f"{status}_count": counts.get(status, 0) for status in STATUSES},
        "started_at": from_ns(min((row["started_ns"] for row in by_status), default=None)),
        "ended_at": None if None in ends else from_ns(max(ends, default=None)),
        "task_count": sums["task_count"] or 0,
        "avg_duration_ms": _ratio(sums["duration_ms"], sums["timed_count"]),
        "avg_tokens_per_task": _ratio(fields["total_tokens"], sums["task_count"]),
        "avg_cost_per_task_usd": _ratio(fields["estimated_cost_usd"], sums["task_count"]),
        "cache_hit_pct": _ratio(cached and 100 * cached, sums["input_tokens"]),
        "cache_savings_usd": None if sums["cost_nanos"] is None or cached is None else usd(sums["cache_saving_nanos"]),
        "wasted_tokens": lost["total_tokens"],
        "wasted_cost_usd": usd(lost["cost_nanos"]),
    }


def _ratio(part: float | None, whole: float | None) -> float | None:
    return None if part is None or not whole else part / whole
