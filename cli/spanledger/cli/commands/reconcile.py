"""`spanledger reconcile`, which compares the ledger with a provider's bill."""

import math
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from spanledger.cli import options as opt
from spanledger.cli.commands import command
from spanledger.cli.terminal import facts, one_line, say, show, table
from spanledger.ledger.reports.wording import count, money, plural

if TYPE_CHECKING:
    from spanledger.ledger.models import ReconciledFigures, ReconciledRow, Reconciliation

ROWS_LISTED = 60
CAUSES_LISTED = 12
ROWS_EXPLAINED = 3
MODELS_NAMED = 4
IDS_NAMED = 3
FILES_LISTED = 8


@command()
def reconcile(
    files: Annotated[list[Path] | None, opt.argument("[FILE...]")] = None,
    fetch: Annotated[
        str | None,
        typer.Option(metavar="PROVIDER", help="Download the bill from openai, anthropic or openrouter. Needs --since."),
    ] = None,
    base_url: Annotated[str | None, typer.Option(metavar="URL", help="The address of the API for --fetch.")] = None,
    since: opt.Since = None,
    until: opt.Until = None,
    where: opt.Where = None,
    project: Annotated[
        list[str] | None, typer.Option(metavar="ID|NAME", help="Only this OpenAI project's part of the bill.")
    ] = None,
    workspace: Annotated[
        list[str] | None, typer.Option(metavar="ID|NAME", help="Only this workspace's part of the bill.")
    ] = None,
    key: Annotated[
        list[str] | None, typer.Option(metavar="ID|NAME", help="Only this API key's part of the bill.")
    ] = None,
    tolerance: Annotated[
        str, typer.Option(metavar="PERCENT", help="How far a model's figures for a day may differ and still agree.")
    ] = "1%",
    every_row: Annotated[bool, typer.Option("--all", help="List the rows that agree too.")] = False,
    as_json: opt.AsJson = False,
    db: opt.Db = opt.DEFAULT_DB,
) -> None:
    """Compare the ledger with a provider's bill.

    Each FILE is a provider's usage or cost export, such as OpenAI's or Anthropic's, as CSV or JSON. --fetch downloads
    them instead, with the key in OPENAI_ADMIN_KEY, ANTHROPIC_ADMIN_KEY or OPENROUTER_MANAGEMENT_KEY. --where narrows
    only the ledger. The command exits with status 1 if the two differ.

    Examples:
        spanledger reconcile usage.csv cost.csv
        spanledger reconcile --fetch openai --since 7d
    """
    from spanledger.ledger import Ledger

    with Ledger(db) as ledger:
        found = ledger.reconcile(
            files or [],
            fetch=fetch,
            base_url=base_url,
            since=since,
            until=until,
            where=where,
            project=project,
            workspace=workspace,
            key=key,
            tolerance=tolerance,
        )
    show(found, partial(show_reconciliation, every_row=every_row), as_json=as_json)
    if not found.agrees:
        raise typer.Exit(1)


def show_reconciliation(found: "Reconciliation", *, every_row: bool = False) -> None:
    from spanledger.ledger.models import AGREEING

    differing = [row for row in found.rows if row.verdict not in AGREEING]
    facts(*_headline(found))
    within = f"within {found.tolerance_pct:g}%"
    if differing:
        say(f"The ledger differs from the bill in {len(differing):,} of {plural(len(found.rows), 'row')}.", "bold red")
    elif found.rows:
        say(f"The ledger agrees with the bill: {plural(len(found.rows), 'row')}, {within}.", "green")
    else:
        say("The ledger agrees with the bill: neither has any usage.", "green")
    say()
    for file in found.files[:FILES_LISTED]:
        say(f"Read {one_line(file.name)}: {file.format}, {_period(file.since, file.until)}.")
    if len(found.files) > FILES_LISTED:
        say(f"Read {len(found.files) - FILES_LISTED:,} more.")
    for day in (day for day in found.days if day.running):
        say(f"{day.day} is still running, so its figures are not final.", "yellow")
    for note in found.notes:
        say(note, "yellow")

    listed = found.rows if every_row else [row for row in found.rows if row.verdict != "match"]
    shown = listed if every_row else listed[:ROWS_LISTED]
    cut = "" if len(shown) == len(listed) else f": {len(shown):,} of {len(listed):,}; --all lists them all"
    table(
        f"{'Rows' if every_row else 'Differences'}{cut}",
        ("Day", "Provider", "Model or charge", ">Billed tokens", ">Ledger tokens", ">Billed", ">Ledger", "Verdict"),
        map(_cells, shown),
    )
    _show_causes(found)


def _headline(found: "Reconciliation") -> list[tuple[str, str]]:
    if found.billed_usd is None:
        lines = [
            ("Billed", f"{count(found.billed_tokens)} tokens (the export has no costs)"),
            ("Ledger", f"{count(found.ledger_tokens)} tokens, {money(found.ledger_usd)}"),
            ("Shortfall", f"{count(found.shortfall_tokens)} tokens"),
            ("Excess", f"{count(found.excess_tokens)} tokens"),
        ]
    else:
        untraced = f", of which no span could carry {money(found.not_traced_usd)}" if found.not_traced_usd else ""
        gaps = f"; known gaps explain about {money(found.explained_by_gaps_usd)}" if found.explained_by_gaps_usd else ""
        lines = [
            ("Billed", f"{money(found.billed_usd)}{untraced}"),
            ("Ledger", money(found.ledger_usd)),
            ("Shortfall", f"{_size(found.shortfall_usd, found.unvalued_tokens)} billed, and not in the ledger{gaps}"),
            ("Excess", f"{_size(found.excess_usd, found.unvalued_tokens)} in the ledger, and not billed"),
        ]
    if found.accounted_pct is not None:  # rounded down, since 100% is a promise
        lines.append(("Accounted for", f"{math.floor(found.accounted_pct * 10) / 10:.1f}% of the bill"))
    elif found.unvalued_tokens:
        lines.append(("Accounted for", "unknown"))
    return lines


def _size(usd: float | None, unvalued_tokens: int) -> str:
    if not unvalued_tokens:
        return money(usd)
    return f"at least {money(usd)}" if usd else "an unknown amount"


def _cells(row: "ReconciledRow") -> tuple[str, ...]:
    figures = (row.billed, row.ledger)
    costs = ("-" if side.cost_usd is None else money(side.cost_usd) for side in figures)
    return (_day(row), row.provider, _name(row), *map(_tokens, figures), *costs, row.verdict)


def _show_causes(found: "Reconciliation") -> None:
    # A cause with commands is never cut, or following all that is printed would leave some prices wrong.
    shown = [cause for place, cause in enumerate(found.causes) if place < CAUSES_LISTED or cause.commands]
    for cause in shown:
        rows = [found.rows[position] for position in cause.rows]
        names = list(dict.fromkeys(map(_name, rows)))
        about = ", ".join(names[:MODELS_NAMED]) + (", …" if names[MODELS_NAMED:] else "")
        sides = (("shortfall", cause.shortfall_usd, cause.unvalued_tokens), ("excess", cause.excess_usd, 0))
        sizes = "".join(f", {side} {_size(usd, unvalued)}" for side, usd, unvalued in sides if usd or unvalued)
        say()
        say(
            f"{about} ({cause.provider}): {cause.verdict} on {plural(len({row.day for row in rows}), 'day')}{sizes}",
            "bold",
        )
        for row in rows[:ROWS_EXPLAINED]:
            say(f"  {_day(row)}{f', {_name(row)}' if names[1:] else ''}: {row.explanation}")
            _show_evidence(row)
        if len(rows) > ROWS_EXPLAINED:
            say(f"  And in {plural(len(rows) - ROWS_EXPLAINED, 'more row')}.")
        if cause.next_step:
            say(f"  {cause.next_step}")
        for line in cause.commands:
            say(f"    {line}")
    if len(found.causes) > len(shown):
        say()
        say(f"--json explains the other {len(found.causes) - len(shown):,} too.")


def _show_evidence(row: "ReconciledRow") -> None:
    for run in row.runs[:IDS_NAMED]:
        say(f"    run {one_line(run.run_id)}: {', '.join(f'{name} {number:,}' for name, number in run.gaps.items())}")
    for call in row.possible_duplicates[:IDS_NAMED]:
        say(
            f"    possible duplicate: span {call.span_id} of task {one_line(call.task_id)}, run {one_line(call.run_id)}"
        )
    if requests := row.requests:
        kinds = {"not in the ledger": requests.missing, "not billed": requests.extra, "different": requests.different}
        for words, ids in kinds.items():
            if ids:
                say(f"    {words}: {', '.join(map(one_line, ids[:IDS_NAMED]))}{', …' if ids[IDS_NAMED:] else ''}")


def _name(row: "ReconciledRow") -> str:
    return one_line(row.model or f"({row.charge})")


def _tokens(figures: "ReconciledFigures") -> str:
    return "-" if figures.input_tokens is None else count(figures.input_tokens + (figures.output_tokens or 0))


def _day(row: "ReconciledRow") -> str:
    return f"{_period(row.since, row.until)}{' (running)' if row.running else ''}"


def _period(since: datetime, until: datetime) -> str:
    if since.hour or since.minute or until.hour or until.minute:
        return f"{since:%Y-%m-%d %H:%M} to {until:%Y-%m-%d %H:%M}"
    last = until - timedelta(days=1)
    return f"{since:%Y-%m-%d}" if last == since else f"{since:%Y-%m-%d} to {last:%Y-%m-%d}"
