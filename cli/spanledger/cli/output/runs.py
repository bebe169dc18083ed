"""A run's report."""

from spanledger.cli.output.terminal import (
    at_least,
    count,
    duration,
    facts,
    money,
    one_line,
    percent,
    say,
    show_advice,
    table,
    when,
)
from spanledger.ledger import Ledger
from spanledger.ledger.accounting.outcome import STATUSES
from spanledger.ledger.models import Aggregate, RunSummary, Totals

DEAREST_TASKS = 10


def cost_of(totals: Totals) -> str:
    return at_least(money(totals.estimated_cost_usd), complete=totals.complete)


def total_facts(totals: Aggregate) -> list[tuple[str, str]]:
    failed_calls = f", {totals.failed_llm_step_count:,} failed" if totals.failed_llm_step_count else ""
    cache = (("read from cache", totals.cached_input_tokens), ("written to it", totals.cache_write_tokens))
    return [
        ("Cost", cost_of(totals)),
        ("Tokens", at_least(count(totals.total_tokens), complete=totals.complete)),
        ("  input", count(totals.total_input_tokens) + _parts(*cache)),
        ("  output", count(totals.total_output_tokens) + _parts(("reasoning", totals.reasoning_tokens))),
        ("Calls", f"{totals.llm_step_count:,} to models{failed_calls}, {totals.tool_call_count:,} to tools"),
        ("Cache hits", f"{percent(totals.cache_hit_pct)} of input; saved {money(totals.cache_savings_usd)}"),
        (
            "Wasted",
            f"{money(totals.wasted_cost_usd)} and {count(totals.wasted_tokens)} tokens on failed and cancelled tasks",
        ),
    ]


def _parts(*parts: tuple[str, int | None]) -> str:
    known = [f"{tokens:,} {name}" for name, tokens in parts if tokens is not None]
    return f" ({', '.join(known)})" if known else ""


def show_run(ledger: Ledger, run: RunSummary) -> None:
    say(f"Run {one_line(run.run_id, 600)}: {run.status}", "bold")
    header = [("Began", f"{when(run.started_at)} UTC")]
    header += [("Error", one_line(run.error_message))] if run.error_message else []
    if not run.task_count:
        facts(*header)
        say("This run has no tasks.")
        show_advice(run.advice)
        return
    statuses = ", ".join(f"{run[f'{name}_count']:,} {name}" for name in STATUSES if run[f"{name}_count"])
    average = (
        f"{money(run.avg_cost_per_task_usd)}, {count(run.avg_tokens_per_task)} tokens, {duration(run.avg_duration_ms)}"
    )
    facts(*header, ("Tasks", f"{run.task_count:,} ({statuses})"), *total_facts(run), ("Per task", average))
    table(
        "Cost by model",
        ("Model", "Provider", ">Calls", ">Input", ">Output", ">Cost"),
        (
            (
                one_line(model.model_name) or "unknown",
                one_line(model.model_provider) or "unknown",
                *map(count, (model.llm_step_count, model.total_input_tokens, model.total_output_tokens)),
                cost_of(model),
            )
            for model in run.models
        ),
    )
    sort = "total_tokens" if run.estimated_cost_usd is None else "estimated_cost_usd"
    dearest = ledger.run_usage(run.run_id, limit=DEAREST_TASKS, sort=sort, steps=False)  # type: ignore[arg-type]
    table(
        "Dearest tasks",
        ("Subject", "Status", ">Steps", ">Tokens", ">Time", ">Cost"),
        (
            (
                one_line(row.subject_path) or row.task_id,
                row.status,
                *map(count, (row.llm_step_count, row.total_tokens)),
                duration(row.duration_ms),
                cost_of(row),
            )
            for row in dearest.items
            if row.status != "skipped"
        ),
    )
    show_advice(run.advice)
