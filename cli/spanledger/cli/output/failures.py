"""Why tasks failed."""

from spanledger.cli.output.tasks import task_table
from spanledger.cli.output.terminal import facts, one_line, part_shown, say, table
from spanledger.ledger.models import FailureReason, FailureReport
from spanledger.ledger.reports.wording import cost_and_tokens, count, plural, when


def show_failures(report: FailureReport) -> None:
    if not report.runs:
        say("Nothing failed.")
        return
    say(f"{plural(report.task_count, 'failed task')}, for {plural(report.reason_count, 'reason')}.", "bold")
    table(
        "Runs",
        ("Run", "Status", ">Seen", ">OK", ">Failed", ">Cancelled", "Began (UTC)", "Error"),
        (
            (
                one_line(run.run_id),
                run.outcome,
                *map(count, (run.seen_count, run.ok_count, run.failed_count, run.cancelled_count)),
                when(run.started_at),
                one_line(run.error_message),
            )
            for run in report.runs
        ),
    )
    for reason in report.reasons:
        _show_reason(reason)
    if len(report.reasons) < report.reason_count:
        say(f"\nThese are the {len(report.reasons):,} most common of {report.reason_count:,} reasons.")
    if any(run.cancelled_count for run in report.runs):
        say("\nCancelled tasks are not listed here, but the waste in a run's report includes them.")
    _show_tasks(report)


def _show_reason(reason: FailureReason) -> None:
    examples = (f"{one_line(one.subject_path) or '-'} (task {one.task_id})" for one in reason.examples)
    say()
    say(f"{reason.count:,} x {one_line(reason.diagnostic_code)}", "bold")
    facts(
        ("  Error", ": ".join(filter(None, (one_line(reason.error_type), one_line(reason.message, 400))))),
        ("  Wasted", cost_and_tokens(reason.wasted_cost_usd, reason.wasted_tokens, reason.gaps)),
        ("  Examples", "\n".join(examples)),
        ("  All its tasks", f"--reason {reason.reason_id}"),
    )


def _show_tasks(report: FailureReport) -> None:
    if report.task_count and not report.tasks:
        say(f"\nThere are no failed tasks at --offset {report.offset}.")
    title = f"Failed tasks{part_shown(report.offset, len(report.tasks), report.task_count)}"
    task_table(title, ("Run", "Subject", ">Task", "Code", ">Tokens", ">Cost"), report.tasks)
