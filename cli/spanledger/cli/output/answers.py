"""Failures, tools, spend, and what a prune would delete."""

from spanledger.cli.output.runs import cost_of
from spanledger.cli.output.terminal import (
    at_least,
    count,
    duration,
    facts,
    money,
    one_line,
    plural,
    say,
    show_advice,
    table,
    when,
)
from spanledger.ledger.models import FailureReport, PrunePlan, ToolReport, Totals, UsageReport


def show_failures(report: FailureReport) -> None:
    if not report.runs:
        say("Nothing failed.")
        return
    say(f"{plural(report.task_count, 'failed task')}, for {plural(report.reason_count, 'reason')}.", "bold")
    table(
        "Runs",
        ("Run", "Status", ">Seen", ">OK", ">Failed", "Began (UTC)", "Error"),
        (
            (
                one_line(run.run_id),
                run.status,
                *map(count, (run.seen_count, run.ok_count, run.failed_count)),
                when(run.started_at),
                one_line(run.error_message),
            )
            for run in report.runs
        ),
    )
    for reason in report.reasons:
        say()
        say(f"{reason.count:,} x {one_line(reason.diagnostic_code)}", "bold")
        wasted = f"{money(reason.wasted_cost_usd)} and {count(reason.wasted_tokens)} tokens"
        facts(
            ("  Error", ": ".join(filter(None, (one_line(reason.error_type), one_line(reason.message, 400))))),
            ("  Wasted", wasted if reason.wasted_tokens is None else at_least(wasted, complete=reason.complete)),
            (
                "  Examples",
                "\n".join(f"{one_line(one.subject_path) or '-'} (task {one.task_id})" for one in reason.examples),
            ),
        )
    shown = f"{report.offset + 1:,} to {report.offset + len(report.tasks):,} of {report.task_count:,} (see --offset)"
    table(
        "Failed tasks" if len(report.tasks) == report.task_count else f"Failed tasks {shown}",
        ("Run", "Subject", "Code", ">Tokens", ">Cost"),
        (
            (
                *map(one_line, (row.run_id, row.subject_path or row.task_id, row.diagnostic_code)),
                count(row.total_tokens),
                cost_of(row),
            )
            for row in report.tasks
        ),
    )


def show_tools(report: ToolReport) -> None:
    if not report.items:
        say(f"The run {report.run_id!r} has no tool calls.")
        return
    table(
        f"Tools of run {one_line(report.run_id)}",
        ("Tool", ">Calls", ">Errors", ">Mean", ">p95", ">Added*", ">All sent*", ">Cost*"),
        (
            (
                one_line(tool.name) or "unknown",
                *map(count, (tool.call_count, tool.error_count)),
                *map(duration, (tool.avg_latency_ms, tool.p95_latency_ms)),
                *map(count, (tool.estimated_result_tokens, tool.estimated_input_tokens)),
                money(tool.estimated_cost_usd),
            )
            for tool in report.items
        ),
    )
    say()
    say(f"* Input tokens due to the tool's results. {report.method}", "dim")
    if not report.complete:
        say("The run is incomplete; `spanledger report` says what is missing.", "yellow")


def show_usage(report: UsageReport) -> None:
    if not report.items:
        say("There is no usage in this range.")
        return

    def figures(totals: Totals) -> tuple[str, ...]:
        counts = (
            totals.llm_step_count,
            totals.total_input_tokens,
            totals.cached_input_tokens,
            totals.total_output_tokens,
        )
        return (*map(count, counts), cost_of(totals))

    rows = [(one_line(group.key) or "(none)", count(group.task_count), *figures(group)) for group in report.items]
    cut = "" if len(rows) == report.group_count else f": {len(rows):,} of {report.group_count:,} groups"
    table(
        f"Usage by {one_line(report.group_by)}{cut}",
        ("Group", ">Tasks", ">Calls", ">Input", ">Cached", ">Output", ">Cost"),
        [*rows, ("Total", "", *figures(report.total))],
    )
    show_advice(report.advice)


def show_prune_plan(plan: PrunePlan, *, content_only: bool) -> None:
    if not plan.run_count:
        say("Nothing matches, so there is nothing to delete.")
        return
    tasks = (
        f"{plural(plan.task_count, 'task')} with {plural(plan.call_count, 'call')} ({money(plan.estimated_cost_usd)})"
    )
    say(f"To delete: {'the message text of ' if content_only else ''}{tasks}, in {plural(plan.run_count, 'run')}:")
    for run_id in plan.run_ids:
        say(f"  {one_line(run_id)}")
    if plan.run_count > len(plan.run_ids):
        say(f"  and {plan.run_count - len(plan.run_ids):,} more")
