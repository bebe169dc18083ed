"""The stages in order: read and narrow the exports, combine them into sheets, compare, judge, explain."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from spanledger.ledger.errors import BadInput
from spanledger.ledger.models import ReconciledRow, Reconciliation
from spanledger.ledger.reconciling.combining import narrowing
from spanledger.ledger.reconciling.combining.overlaps import check_no_page_is_missing
from spanledger.ledger.reconciling.combining.sheets import Sheet, sheets_of
from spanledger.ledger.reconciling.explaining.clues import Investigator
from spanledger.ledger.reconciling.explaining.explanations import explained
from spanledger.ledger.reconciling.explaining.implied_prices import Implied, implied_prices
from spanledger.ledger.reconciling.exports.files import read_files
from spanledger.ledger.reconciling.fetching.providers import Wanted, fetch
from spanledger.ledger.reconciling.limits import MAX_MODELS, MAX_RESULT_ROWS, File
from spanledger.ledger.reconciling.lines import DAY, Export
from spanledger.ledger.reconciling.matching.comparing import compared
from spanledger.ledger.reconciling.matching.entries import Entry
from spanledger.ledger.reconciling.matching.holdings import MINUTE, Holdings
from spanledger.ledger.reconciling.matching.verdicts import Finding, judge_all
from spanledger.ledger.reconciling.results import reconciliation_of, row_of
from spanledger.ledger.reports.commands import Commands
from spanledger.ledger.reports.parameters import Period
from spanledger.ledger.reports.questions import Terms, hints_for
from spanledger.ledger.store import Question, Snapshot


class Bill(NamedTuple):
    exports: list[Export]
    sheets: list[Sheet]
    notes: list[str]


def read_bill(
    files: File | Iterable[File], fetch_from: str | None, base_url: str | None, owners: dict[str, Terms], period: Period
) -> Bill:
    """It needs no database, so a slow provider holds no snapshot open. `owners` has those wanted, by `Owner.word`."""
    since, until, _ = period
    now = int(time.time())
    start, end = (None if one is None else int(one.timestamp()) // MINUTE * MINUTE for one in (since, until))
    exports = read_files(files)
    if not (exports or fetch_from):
        raise BadInput("Give the provider's export files, or fetch its usage with --fetch and --since.")
    check_no_page_is_missing(exports)
    if fetch_from:
        if start is None:
            raise BadInput("To fetch usage, say from when, as in --since 2026-12-01 or --since 7d.")
        today = now // DAY * DAY
        start, end = start // DAY * DAY, min(-(-(now if end is None else end) // DAY) * DAY, today + DAY)
        wanted = Wanted((start, end), today, by_workspace=bool(owners["workspace"]), by_key=bool(owners["key"]))
        exports += fetch(fetch_from, base_url, wanted)
    if not any(export.covers for export in exports):
        raise BadInput(f"{exports[0].name} has no rows, so it does not say which days it is about.")
    notes = [f"{export.name} has no rows, and was left out." for export in exports if not export.covers]
    notes += [note for export in exports for note in export.notes]

    for owner in (narrowing.PROJECT, narrowing.WORKSPACE, narrowing.KEY):
        given = owners[owner.word]
        exports = narrowing.of_owners(exports, owner, [given] if isinstance(given, str) else given or ())
    exports = narrowing.within(exports, start, end) if since or until else exports
    if not (sheets := sheets_of(exports, now, notes)):
        raise BadInput("The exports cover no time between since and until.")
    _check_size(sheets)
    return Bill([export for export in exports if export.covers], sheets, notes)


def _check_size(sheets: list[Sheet]) -> None:
    names = [{line.model or line.item for lines in sheet.reports.values() for line in lines} for sheet in sheets]
    if len(set().union(*names)) > MAX_MODELS:
        raise BadInput(f"The exports name more than {MAX_MODELS:,} models. Narrow them by project, key or time.")
    if sum(map(len, names)) > MAX_RESULT_ROWS:
        raise BadInput(f"The exports have more than {MAX_RESULT_ROWS:,} days times models. Reconcile a shorter period.")


def reconcile(
    snapshot: Snapshot, question: Question, bill: Bill, tolerance_pct: float, commands: Commands
) -> Reconciliation:
    tolerance, notes = tolerance_pct / 100, [*bill.notes, *hints_for(snapshot, question)]
    holdings = Holdings(snapshot, question, bill.sheets)
    investigator = Investigator(holdings)
    findings = {
        entry: investigator.with_known_gaps(entry, finding)
        for pairing in compared(bill.sheets, holdings, tolerance, notes)
        for entry, finding in judge_all(pairing.entries, tolerance).items()
    }
    implied = _implied_prices(findings, holdings)
    rows: list[tuple[Entry, ReconciledRow]] = []
    for entry, finding in findings.items():
        explanation = {}
        if finding.verdict == "not_traced":
            explanation = {"explanation": "No span could carry this charge."}
        elif finding.verdict != "match":
            explanation = explained(entry, finding, investigator.clues(entry, finding, implied.get(entry)), commands)
        rows.append((entry, row_of(entry, finding, explanation)))
    return reconciliation_of(rows, bill.exports, tolerance_pct, notes)


def _implied_prices(findings: dict[Entry, Finding], holdings: Holdings) -> dict[Entry, Implied]:
    implied: dict[Entry, Implied] = {}
    for provider in {entry.sheet.provider for entry, one in findings.items() if one.verdict == "price_differs"}:
        own = {entry: finding for entry, finding in findings.items() if entry.sheet.provider == provider}
        implied |= implied_prices(own, holdings)
    return implied
