"""`report`, `failures` and `tools`, which report on one run or session."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from spanledger.cli import options as opt
from spanledger.cli.commands import command
from spanledger.cli.commands.questions import task_table, tool_table
from spanledger.cli.commands.savings import reasons_in_brief, show_finding
from spanledger.cli.terminal import (
    end_with_gate,
    facts,
    one_line,
    part_shown,
    say,
    show,
    show_advice,
    show_price_date,
    table,
)
from spanledger.ledger import BadInput
from spanledger.ledger.reports.wording import (
    at_least,
    call_cost_cell,
    cost_cell,
    cost_in_brief,
    cost_in_words,
    cost_of,
    count,
    duration,
    money,
    nonzero_flags,
    percent,
    plural,
    status_name,
    time_of,
    tokens_of,
    waste_in_words,
    when,
)

if TYPE_CHECKING:
    from spanledger.ledger import Ledger
    from spanledger.ledger.models import (
        Aggregate,
        FailureReason,
        FailureReport,
        RunSummary,
        SessionUsage,
        ToolReport,
        Totals,
        Turn,
        UsageRow,
    )

TASKS_SHOWN = 10


@command()
def report(
    run: opt.RunId = None,
    session: Annotated[str | None, typer.Option(metavar="ID", help="Report on this session instead of a run.")] = None,
    max_cost: opt.MaxCost = None,
    max_missing: opt.MaxMissing = None,
    allow_incomplete: opt.AllowIncomplete = False,
    limit: opt.PageSize = 100,
    offset: opt.PageStart = 0,
    as_json: opt.AsJson = False,
    db: opt.Db = opt.DEFAULT_DB,
) -> None:
    """Show what a run or a session cost, and what is missing.

    RUN is the id of a run, by default the latest. --limit and --offset page a session's turns and calls.

    Examples:
        spanledger report
        spanledger report nightly-42 --max-cost 5 --max-missing 5%
        spanledger report --session chat-7
    """
    from spanledger.ledger import Ledger
    from spanledger.ledger.reports.gates import check_gate, gate_limits

    if run is not None and session is not None:
        raise BadInput("Name a run or a session, not both.")
    limits = gate_limits(max_cost=max_cost, max_missing=max_missing, allow_incomplete=allow_incomplete)
    with Ledger(db) as ledger:
        if session is None:
            summary = ledger.run_summary(run)
            show(summary, partial(show_run, ledger), as_json=as_json)
            gate = check_gate(summary.run_id, summary, limits)
        else:
            found = ledger.session_usage(session, limit=limit, offset=offset)
            show(found, _show_session, as_json=as_json)
            gate = check_gate(session, found.session, limits)
    end_with_gate(gate, has_body=as_json)


@command()
def failures(
    run: opt.RunId = None,
    reason: Annotated[
        str | None,
        typer.Option(
            metavar="ID", help="Only the tasks that failed for this reason. The report gives each reason's id."
        ),
    ] = None,
    limit: opt.PageSize = 100,
    offset: opt.PageStart = 0,
    as_json: opt.AsJson = False,
    db: opt.Db = opt.DEFAULT_DB,
) -> None:
    """Show why tasks failed, and what the failures cost.

    RUN is the id of a run. Without it, the report covers all runs. --limit and --offset page the failed tasks.

    Examples:
        spanledger failures
        spanledger failures nightly-42
    """
    from spanledger.ledger import Ledger
    from spanledger.ledger.reports.advice import ShellCommands

    with Ledger(db) as ledger:
        found = ledger.failures(run, reason=reason, limit=limit, offset=offset)
    show(found, partial(_show_failures, partial(ShellCommands(db).failures, run)), as_json=as_json)


@command()
def tools(run: opt.RunId = None, as_json: opt.AsJson = False, db: opt.Db = opt.DEFAULT_DB) -> None:
    """Show each tool's calls, errors, latency and cost.

    RUN is the id of a run, by default the latest. A tool's cost is an estimate for the input tokens that its results
    added.

    Examples:
        spanledger tools
        spanledger tools nightly-42
    """
    from spanledger.ledger import Ledger
    from spanledger.ledger.reports.advice import ShellCommands

    with Ledger(db) as ledger:
        show(ledger.tools(run), partial(_show_tools, ShellCommands(db).report), as_json=as_json)


def show_run(ledger: "Ledger", run: "RunSummary") -> None:
    from spanledger.ledger.accounting.tasks.outcome import STATUSES

    remark = "" if run.outcome == run.status else " (it ran to its end, but no task succeeded)"
    title = f"Run {one_line(run.run_id, 600)}: {status_name(run.outcome)}{remark}"
    say(title, "bold red" if run.outcome == "failed" else "bold")
    header = [("Started", f"{when(run.started_at)} UTC")]
    header += [("Error", one_line(run.error_message))] if run.error_message else []
    if not run.task_count:
        facts(*header)
        say("This run has no tasks.")
        show_advice(run.advice, went_well=run.outcome == "completed")
        return
    statuses = ", ".join(f"{run[f'{name}_count']:,} {status_name(name)}" for name in STATUSES if run[f"{name}_count"])
    missing_each = run.missing_cost_usd and run.missing_cost_usd / run.task_count
    cost_each = cost_in_brief(run.avg_cost_per_task_usd, missing_each, complete=run.complete)
    average = f"{cost_each}, {tokens_of(run, 'avg_tokens_per_task')} tokens, {duration(run.avg_duration_ms)}"
    facts(
        *header,
        ("Tasks", f"{run.task_count:,} ({statuses})"),
        *_total_facts(run, reasons_in_brief(run.failed_calls)),
        ("Per task", average),
    )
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
                cost_cell(model),
            )
            for model in run.models
        ),
    )
    _show_expensive_tasks(ledger, run)
    show_advice(run.advice, went_well=run.outcome == "completed")
    show_price_date(run.prices_as_of)
    if run.largest_finding:
        say()
        show_finding(run.largest_finding, "The largest saving:")


def _show_expensive_tasks(ledger: "Ledger", run: "RunSummary") -> None:
    tasks = partial(ledger.run_usage, run.run_id, steps=False)
    has_cost = run.estimated_cost_usd is not None
    expensive = tasks(limit=TASKS_SHOWN, sort="estimated_cost_usd" if has_cost else "total_tokens").items
    _cost_table("Most expensive tasks", expensive)
    if has_cost and not run.complete and run.task_count > TASKS_SHOWN:
        # Tasks sort by what is known of their cost, so the most expensive of all may be an incomplete one.
        incomplete = tasks(limit=TASKS_SHOWN + 1, sort="total_tokens", complete=False).items
        cut = f": the {TASKS_SHOWN} with most tokens" if len(incomplete) > TASKS_SHOWN else ""
        _cost_table(f"Tasks whose cost is incomplete{cut}", incomplete[:TASKS_SHOWN])


def _cost_table(title: str, rows: "list[UsageRow]") -> None:
    headers = ("Task", "Status", ">Model calls", ">Tokens", ">Duration", ">Cost")
    task_table(title, headers, (row for row in rows if row.status != "skipped"))


def _total_facts(totals: "Aggregate", why_failed: str = "") -> list[tuple[str, str]]:
    cache = (("cached", totals.cached_input_tokens), ("written to the cache", totals.cache_write_tokens))
    return [
        ("Cost", cost_of(totals)),
        ("Tokens", tokens_of(totals)),
        ("  input", count(totals.total_input_tokens) + _parts(*cache)),
        ("  output", count(totals.total_output_tokens) + _parts(("reasoning", totals.reasoning_tokens))),
        ("Model calls", f"{totals.llm_step_count:,}{_failed(totals)}{why_failed}"),
        ("Tool calls", count(totals.tool_call_count)),
        ("Cache hit rate", f"{percent(totals.cache_hit_pct)} of input; saving: {money(totals.cache_savings_usd)}"),
        ("Spent on failures", waste_in_words(totals)),
    ]


def _failed(totals: "Totals") -> str:
    return f", {totals.failed_llm_step_count:,} more failed" if totals.failed_llm_step_count else ""


def _parts(*parts: tuple[str, int | None]) -> str:
    known = [f"{tokens:,} {name}" for name, tokens in parts if tokens is not None]
    return f" ({', '.join(known)})" if known else ""


def _show_session(usage: "SessionUsage") -> None:
    session = usage.session
    nested = f", with {plural(session.nested_count, 'nested task')}" if session.nested_count else ""
    turns = sorted(usage.turns, key=lambda turn: (turn.turn_number, turn.nested))
    numbers = {turn.task_id: str(turn.turn_number) for turn in turns}
    order = {task_id: position for position, task_id in enumerate(numbers)}
    say(f"Session {one_line(session.session_id, 600)}", "bold")
    facts(
        ("Architecture", one_line(session.tool_invocation_mode) or "not declared"),
        ("Turns", count(session.turn_count - session.nested_count) + nested),
        *_total_facts(session),
        ("Fallbacks", count(session.fallback_count)),
        ("Wall time", duration(session.wall_time_ms)),
        ("Model time", f"{duration(session.elapsed_ms)} (calls may overlap)"),
    )
    table(
        f"Turns{part_shown(usage.offset, len(usage.turns), usage.turn_count)}",
        (">Turn", "Status", ">Calls", ">Tool calls", ">Fallbacks", ">Tokens", ">Wall time", ">Cost"),
        (
            (
                _number(turn),
                status_name(turn.status),
                *map(count, (turn.call_count, turn.tool_call_count, turn.fallback_count)),
                tokens_of(turn),
                duration(turn.wall_time_ms),
                cost_cell(turn),
            )
            for turn in turns
        ),
    )
    table(
        f"Calls{part_shown(usage.offset, len(usage.calls), usage.call_count)}",
        ("Agent", "Kind", "Model or tool", ">Tokens", ">Duration", ">Cost"),
        (
            (
                *map(one_line, (call.agent, call.call_kind, call.model_name or call.tool_name)),
                count(call.total_tokens),
                time_of(call),
                call_cost_cell(call),
            )
            for call in usage.calls
        ),
    )
    table(
        "Sub-agents",
        (">Turn", "Sub-agent", "Tool call id", "Tool status", ">Tokens", ">Duration"),
        (
            (
                numbers.get(one.task_id, "-"),
                *map(one_line, (one.name, one.tool_call_id, one.tool_status)),
                count(one.total_tokens),
                duration(one.duration_ms),
            )
            for one in sorted(usage.subagents, key=lambda one: order.get(one.task_id, len(order)))
        ),
    )
    show_advice(usage.advice)
    show_price_date(usage.prices_as_of)


def _number(turn: "Turn") -> str:
    return f"in {turn.turn_number}" if turn.nested else str(turn.turn_number)


def _show_failures(command_for_reason: Callable[[str], str], report: "FailureReport") -> None:
    if not report.runs:
        say(
            "Nothing failed." if report.complete else f"Nothing is known to have failed ({nonzero_flags(report.gaps)})."
        )
        return
    say(f"{plural(report.task_count, 'failed task')}, for {plural(report.reason_count, 'reason')}.", "bold")
    facts(*_spend_facts(report))
    if not report.complete:
        say(f"Incomplete; {nonzero_flags(report.gaps)}. A run's report says what to do.", "yellow")
    table(
        "Latest runs with failures",
        ("Run", "Status", ">Tasks", ">OK", ">Failed", ">Cancelled", "Started (UTC)", "Error"),
        (
            (
                one_line(run.run_id),
                status_name(run.outcome),
                *map(count, (run.seen_count, run.ok_count, run.failed_count, run.cancelled_count)),
                when(run.started_at),
                one_line(run.error_message),
            )
            for run in report.runs
        ),
    )
    for reason in report.reasons:
        _show_reason(reason)
        say(f"  All its tasks: {command_for_reason(reason.reason_id)}", "dim")
    if len(report.reasons) < report.reason_count:
        say(f"\nThese are the {len(report.reasons):,} most common of {report.reason_count:,} reasons.")
    if any(run.cancelled_count for run in report.runs):
        say("\nCancelled tasks are not listed or counted here. A run's “Spent on failures” includes them.")
    _show_failed_tasks(report)


def _spend_facts(failed: "FailureReport | FailureReason") -> list[tuple[str, str]]:
    return [
        ("Cost", cost_in_words(failed.wasted_cost_usd, failed.missing_cost_usd, complete=failed.complete)),
        ("Tokens", at_least(count(failed.wasted_tokens), complete=not failed.gaps.hide("tokens"))),
    ]


def _show_reason(reason: "FailureReason") -> None:
    examples = (f"{one_line(one.subject_path) or '-'} (task {one.task_id})" for one in reason.examples)
    say()
    say(f"{reason.count:,} x {one_line(reason.diagnostic_code)}", "bold")
    facts(
        ("  Error", ": ".join(filter(None, (one_line(reason.error_type), one_line(reason.message, 400))))),
        *((f"  {name}", value) for name, value in _spend_facts(reason)),
        ("  Examples", "\n".join(examples)),
    )


def _show_failed_tasks(report: "FailureReport") -> None:
    if report.task_count and not report.tasks:
        say(f"\nThere are no failed tasks at --offset {report.offset}.")
    title = f"Failed tasks{part_shown(report.offset, len(report.tasks), report.task_count)}"
    task_table(title, ("Run", "Task", ">Id", "Code", ">Tokens", ">Cost"), report.tasks)


def _show_tools(command_for_run: Callable[[str], str], report: "ToolReport") -> None:
    if not report.items:
        say(f"The run {report.run_id!r} has no tool calls.")
        return
    tool_table(f"Tools of run {one_line(report.run_id)}", report.items)
    say()
    say(f"* {report.method}", "dim")
    if any(tool.inferred_count for tool in report.items):
        say("≤ marks the time from a model's answer to the next request, where no span timed the tool.", "dim")
    if not report.complete:
        say(f"The run is incomplete. To see what is missing, run:\n{command_for_run(report.run_id)}", "yellow")
