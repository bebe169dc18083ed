"""Comparisons and gates."""

from collections.abc import Callable

from spanledger.cli.output.terminal import complain, count, duration, money, one_line, percent, say, table
from spanledger.ledger.models import Comparison, Gate

Format = Callable[[float | None], str]

_FIGURES: dict[str, tuple[str, Format]] = {
    "estimated_cost_usd": ("Cost", money),
    "total_tokens": ("Tokens", count),
    "total_input_tokens": ("  input", count),
    "total_output_tokens": ("  output", count),
    "cached_input_tokens": ("  read from cache", count),
    "llm_step_count": ("Model calls", count),
    "tool_call_count": ("Tool calls", count),
    "task_count": ("Tasks", count),
    "failed_count": ("  failed", count),
    "cache_hit_pct": ("Cache hits", percent),
    "wasted_cost_usd": ("Wasted", money),
    "avg_cost_per_task_usd": ("Cost per task", money),
    "avg_tokens_per_task": ("Tokens per task", count),
    "avg_duration_ms": ("Time per task", duration),
    "fallback_count": ("Fallbacks", count),
    "wall_time_ms": ("Wall time", duration),
    "elapsed_ms": ("Model time", duration),
}


def show_comparison(found: Comparison) -> None:
    say(f"A: {one_line(found.a.id, 600)}\nB: {one_line(found.b.id, 600)}", "bold")
    rows = []
    for change in found.changes:
        name, shown = _FIGURES[change.name]
        relative = "" if change.change_pct is None else f"{change.change_pct:+.1f}%"
        rows.append((name, shown(change.a), shown(change.b), _signed(change.change, shown), relative))
    table("Totals", ("", ">A", ">B", ">Change", ">%"), rows)
    table(
        "Subjects that moved most",
        ("Subject", ">A", ">B", ">Change", ">Tokens"),
        (
            (
                one_line(one.subject),
                *map(money, (one.a_cost_usd, one.b_cost_usd)),
                _signed(one.cost_change_usd, money),
                _signed(one.token_change, count),
            )
            for one in found.subjects
        ),
    )
    say()
    for warning in found.warnings:
        say(f"Warning: {warning}", "yellow")


def _signed(value: float | None, shown: Format) -> str:
    return f"+{shown(value)}" if value and value > 0 else shown(value)


def show_gate(gate: Gate, *, as_json: bool) -> None:
    """With --json, standard output holds the body alone."""
    lines = [f"Gate failed: {reason}" for reason in gate.reasons] or ["Gate passed."]
    for line in lines:
        if as_json:
            complain(line)
        else:
            say(line, "green" if gate.passed else "bold red")
