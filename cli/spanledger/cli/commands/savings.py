"""`spanledger savings`, which says what to change and what that would save."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from spanledger.cli import options as opt
from spanledger.cli.commands import command
from spanledger.cli.terminal import complain, end_with_gate, facts, one_line, say, show, show_price_date, table
from spanledger.ledger.reports.wording import cost_in_brief, count, money, percent, plural

if TYPE_CHECKING:
    from spanledger.ledger.models import Alternative, FailedCalls, FailedTasks, Finding, SavingsReport

_REASONS_NAMED = 3


@command()
def savings(
    run: opt.RunId = None,
    where: opt.Where = None,
    since: opt.Since = None,
    until: opt.Until = None,
    as_model: Annotated[
        list[str] | None,
        typer.Option(metavar="MODEL", help="Also price the same calls at this model. Can be repeated."),
    ] = None,
    as_tier: Annotated[
        list[str] | None,
        typer.Option(metavar="TIER", help="Also price them at batch, flex, priority or standard. Can be repeated."),
    ] = None,
    max_waste: Annotated[
        str | None,
        typer.Option(metavar="PERCENT", help="Exit with status 1 if more than this share could be saved, such as 10%."),
    ] = None,
    as_json: opt.AsJson = False,
    db: opt.Db = opt.DEFAULT_DB,
) -> None:
    """Say what to change, and what that would save.

    RUN is the id of a run. Without it, the report covers all runs. It finds lost cache hits and repeated work in the
    requests that `instrument()` has read.

    Examples:
        spanledger savings nightly-42
        spanledger savings --where tag:customer=acme --since 7d
        spanledger savings --since 30d --as-model gpt-5-mini --as-tier batch
        spanledger savings pr-97 --max-waste 10%
    """
    from spanledger.ledger import Ledger
    from spanledger.ledger.reports.advice import ShellCommands

    with Ledger(db) as ledger:
        found = ledger.savings(
            run, where=where, since=since, until=until, as_model=as_model, as_tier=as_tier, max_waste=max_waste
        )

    def command_for(finding: "Finding") -> str:
        return ShellCommands(db).find(
            {"finding": finding.finding_id, "run": run, "since": since, "until": until}, where or ()
        )

    show(found, partial(_show_savings, command_for), as_json=as_json)
    for hint in found.hints:
        complain(hint)
    end_with_gate(found.gate, has_body=as_json)


def _show_savings(command_for: "Callable[[Finding], str]", report: "SavingsReport") -> None:
    say(report.verdict, "bold")
    for number, finding in enumerate(report.findings, 1):
        say()
        examples = (f"{one.task_id}  {one_line(one.subject_path)}" for one in finding.examples)
        show_finding(finding, f"{number}.", ("  Examples", "\n".join(examples)))
        say(f"  All its tasks: {command_for(finding)}", "dim")
    if len(report.findings) < report.finding_count:
        say(f"\nThese are the {len(report.findings):,} largest of {report.finding_count:,} findings.")
    _show_alternatives(report)
    _show_other_costs(report)
    if report.cost_usd:
        say()
        show_price_date(report.prices_as_of)


def show_finding(finding: "Finding", title: str, *more: tuple[str, str]) -> None:
    size = f"{money(finding.saving_usd)} ({percent(finding.saving_pct)})"
    say(f"{title} {finding.cause}, {size}", "bold")
    whose = f"{one_line(finding.model) or 'an unknown model'}, by {one_line(finding.agent)}"
    facts(
        ("  What happens", one_line(finding.description, 600)),
        ("  Where", f"{plural(finding.calls, 'call')} to {whose}"),
        ("  What to do", one_line(finding.advice, 900)),
        *more,
    )


def _show_alternatives(report: "SavingsReport") -> None:
    rows = (
        (one_line(one.model) or "the same", one.tier or "the same", money(one.cost_usd), _change(one))
        for one in report.alternatives
    )
    table("The same calls at other prices", ("Model", "Tier", ">Cost", ">Change"), rows)
    if report.caution:
        say(report.caution)
    for one in report.alternatives:
        remarks = [f"the price assumes {assumed}" for assumed in one.assumptions]
        remarks += [f"the cost stays the same for {plural(one.unchanged_calls, 'call')}"] * bool(one.unchanged_calls)
        remarks += [f"there is no price for {plural(one.unpriced_calls, 'call')}"] * bool(one.unpriced_calls)
        if remarks:
            say(f"At {' and '.join(filter(None, (one_line(one.model), one.tier)))}, {'; '.join(remarks)}.", "yellow")


def _change(alternative: "Alternative") -> str:
    return ("+" if (alternative.change_pct or 0) > 0 else "") + percent(alternative.change_pct)


def _show_other_costs(report: "SavingsReport") -> None:
    tools = [(one_line(one.name) or "(no name)", count(one.call_count), money(one.cost_usd)) for one in report.tools]
    table("Tools whose results cost most", ("Tool", ">Calls", ">Result cost (estimate)"), tools)
    if tools and report.tools_sample_pct:
        say(f"The figures are scaled up from a sample with {percent(report.tools_sample_pct)} of the cost.", "dim")
    failures = [(f"Failed calls: {_reason(one)}", count(one.count), _cost(one)) for one in report.failed_calls]
    if (tasks := report.failed_tasks).count:
        failures.append(("Failed and cancelled tasks", count(tasks.count), _cost(tasks)))
    table("Retries and failures", ("What", ">Count", ">Cost"), failures)
    if tools or failures:
        say("\nThese costs are not counted in the saving, and may overlap.", "dim")


def _cost(failed: "FailedCalls | FailedTasks") -> str:
    return cost_in_brief(failed.cost_usd, failed.missing_cost_usd, complete=failed.missing_cost_usd == 0)


def _reason(failed: "FailedCalls") -> str:
    return one_line(failed.reason, 60) or "reason unknown until `spanledger rebuild`"


def reasons_in_brief(failed: "list[FailedCalls]") -> str:
    """The commonest reasons for which calls failed, to follow their number."""
    named = [f"{one.count:,} with {_reason(one)}" for one in failed[:_REASONS_NAMED] if one.reason]
    return f" ({', '.join(named)})" if named else ""
