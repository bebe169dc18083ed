"""A run's report."""

from functools import partial

from spanledger.cli.output.tasks import task_table
from spanledger.cli.output.terminal import (
    facts,
    one_line,
    say,
    show_advice,
    table,
)
from spanledger.ledger import Ledger
from spanledger.ledger.accounting.tasks.outcome import STATUSES
from spanledger.ledger.models import Aggregate, RunSummary, Totals, UsageRow
from spanledger.ledger.reports.wording import (
    cost_and_tokens,
    cost_of,
    count,
    duration,
    money,
    percent,
    tokens_of,
    when,
)

DEAREST_TASKS = 10


def total_facts(totals: Aggregate) -> list[tuple[str, str]]:
    cache = (("read from cache", totals.cached_input_tokens), ("written to it", totals.cache_write_tokens))
    waste = cost_and_tokens(totals.wasted_cost_usd, totals.wasted_tokens, totals.wasted_gaps)
    return [
        ("Cost", cost_of(totals)),
        ("Tokens", tokens_of(totals)),
        ("  input", count(totals.total_input_tokens) + _parts(*cache)),
        ("  output", count(totals.total_output_tokens) + _parts(("reasoning", totals.reasoning_tokens))),
        ("Calls", f"{totals.llm_step_count:,} to models{_failed(totals)}, {totals.tool_call_count:,} to tools"),
        ("Cache hits", f"{percent(totals.cache_hit_pct)} of input; saved {money(totals.cache_savings_usd)}"),
        ("Wasted", f"{waste} on failed and cancelled tasks"),
    ]


def _failed(totals: Totals) -> str:
    return f", {totals.failed_llm_step_count:,} failed" if totals.failed_llm_step_count else ""


def _parts(*parts: tuple[str, int | None]) -> str:
    known = [f"{tokens:,} {name}" for name, tokens in parts if tokens is not None]
    return f" ({', '.join(known)})" if known else ""


def show_run(ledger: Ledger, run: RunSummary) -> None:
    remark = "" if run.outcome == run.status else " (it ran to its end, but no task succeeded)"
    say(f"Run {one_line(run.run_id, 600)}: {run.outcome}{remark}", "bold red" if run.outcome == "failed" else "bold")
    header = [("Began", f"{when(run.started_at)} UTC")]
    header += [("Error", one_line(run.error_message))] if run.error_message else []
    if not run.task_count:
        facts(*header)
        say("This run has no tasks.")
        show_advice(run.advice, went_well=run.outcome == "completed")
        return
    statuses = ", ".join(f"{run[f'{name}_count']:,} {name}" for name in STATUSES if run[f"{name}_count"])
    cost_each = cost_of(run, "avg_cost_per_task_usd")
    average = f"{cost_each}, {tokens_of(run, 'avg_tokens_per_task')} tokens, {duration(run.avg_duration_ms)}"
    facts(*header, ("Tasks", f"{run.task_count:,} ({statuses})"), *total_facts(run), ("Per task", average))
    table(
        "Cost by model",
        ("Model", "Provider", ">Calls", ">Input", ">Output", ">Cost"),
        (
            (
                one_line(model.model_name) or "unknown",
                one_line(model.model_provider) or "unknown",
                count(model.llm_step_count) + _failed(model),
                tokens_of(model, "total_input_tokens"),
                tokens_of(model, "total_output_tokens"),
                cost_of(model),
            )
            for model in run.models
        ),
    )
    _show_tasks(ledger, run)
    show_advice(run.advice, went_well=run.outcome == "completed")


def _show_tasks(ledger: Ledger, run: RunSummary) -> None:
    tasks = partial(ledger.run_usage, run.run_id, steps=False)
    has_cost = run.estimated_cost_usd is not None
    dearest = tasks(limit=DEAREST_TASKS, sort="estimated_cost_usd" if has_cost else "total_tokens").items
    _task_table("Dearest tasks", dearest)
    if has_cost and not run.complete and run.task_count > DEAREST_TASKS:
        # They sort by what is known of their cost, so the dearest of all may be among them.
        doubtful = tasks(limit=DEAREST_TASKS + 1, sort="total_tokens", complete=False).items
        cut = f": the {DEAREST_TASKS} with most tokens" if len(doubtful) > DEAREST_TASKS else ""
        _task_table(f"Tasks whose cost is incomplete{cut}", doubtful[:DEAREST_TASKS])


def _task_table(title: str, rows: list[UsageRow]) -> None:
    headers = ("Subject", "Status", ">Steps", ">Tokens", ">Time", ">Cost")
    task_table(title, headers, (row for row in rows if row.status != "skipped"))
