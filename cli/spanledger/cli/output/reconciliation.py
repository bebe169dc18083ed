"""The ledger against a provider's bill."""

import math
from collections import defaultdict
from datetime import datetime, timedelta

from spanledger.cli.output.terminal import facts, one_line, say, table
from spanledger.ledger.models import AGREEING, ReconciledFigures, ReconciledRow, Reconciliation
from spanledger.ledger.reports.wording import count, money, plural

ROWS_LISTED = 60
CAUSES_LISTED = 12
DAYS_EXPLAINED = 3
IDS_NAMED = 3
FILES_LISTED = 8


def show_reconciliation(found: Reconciliation, *, every_row: bool = False) -> None:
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
    _show_causes(differing)


def _headline(found: Reconciliation) -> list[tuple[str, str]]:
    if found.billed_usd is None:
        difference = count((found.billed_tokens or 0) - (found.ledger_tokens or 0))
        lines = [
            ("Billed", f"{count(found.billed_tokens)} tokens (the export has no costs)"),
            ("Ledger", f"{count(found.ledger_tokens)} tokens, {money(found.ledger_usd)}"),
            ("Difference", f"{difference} tokens"),
        ]
    else:
        untraced = f", of which no span could carry {money(found.not_traced_usd)}" if found.not_traced_usd else ""
        lines = [
            ("Billed", money(found.billed_usd)),
            ("Ledger", money(found.ledger_usd)),
            ("Difference", f"{money(found.difference_usd)}{untraced}"),
        ]
    if found.accounted_pct is not None:  # rounded down, since 100% is a promise
        lines.append(("Accounted for", f"{math.floor(found.accounted_pct * 10) / 10:.1f}% of the bill"))
    return lines


def _cells(row: ReconciledRow) -> tuple[str, ...]:
    figures = (row.billed, row.ledger)
    costs = ("-" if side.cost_usd is None else money(side.cost_usd) for side in figures)
    return (_day(row), row.provider, _name(row), *map(_tokens, figures), *costs, row.verdict)


def _show_causes(rows: list[ReconciledRow]) -> None:
    """Days that have one cause are told together, and the dearest cause first."""
    causes = defaultdict(list)
    for row in rows:
        causes[row.provider, _name(row), row.verdict, row.next_step, *row.commands].append(row)
    ordered = sorted(causes.values(), key=lambda some: -sum(map(_size, some)))
    told = set()
    for some in ordered[:CAUSES_LISTED]:
        first = some[0]
        say()
        say(f"{_name(first)} ({first.provider}): {first.verdict}", "bold")
        for row in some[:DAYS_EXPLAINED]:
            say(f"  {_day(row)}: {row.explanation}")
            _show_evidence(row)
        if len(some) > DAYS_EXPLAINED:
            say(f"  And on {plural(len(some) - DAYS_EXPLAINED, 'more day')}.")
        if first.next_step:
            say(f"  {first.next_step}")
        for command in first.commands if tuple(first.commands) not in told else ():
            say(f"    {command}")
        told.add(tuple(first.commands))
    if len(ordered) > CAUSES_LISTED:
        say()
        say(f"--json explains the other {len(ordered) - CAUSES_LISTED:,} too.")


def _show_evidence(row: ReconciledRow) -> None:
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


def _size(row: ReconciledRow) -> float:
    return 0.0 if row.billed.cost_usd is None else abs(row.billed.cost_usd - (row.ledger.cost_usd or 0))


def _name(row: ReconciledRow) -> str:
    return one_line(row.model or f"({row.charge})")


def _tokens(figures: ReconciledFigures) -> str:
    return "-" if figures.input_tokens is None else count(figures.input_tokens + (figures.output_tokens or 0))


def _day(row: ReconciledRow) -> str:
    return f"{_period(row.since, row.until)}{' (running)' if row.running else ''}"


def _period(since: datetime, until: datetime) -> str:
    if since.hour or since.minute or until.hour or until.minute:
        return f"{since:%Y-%m-%d %H:%M} to {until:%Y-%m-%d %H:%M}"
    last = until - timedelta(days=1)
    return f"{since:%Y-%m-%d}" if last == since else f"{since:%Y-%m-%d} to {last:%Y-%m-%d}"
