"""The stages in order: read and narrow the exports, combine them into sheets, compare, judge, explain, add up."""

import time
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from msgspec.structs import asdict

from spanledger.ledger.errors import BadInput
from spanledger.ledger.figures import total
from spanledger.ledger.models import AGREEING, ExportFile, ReconciledDay, ReconciledRow, Reconciliation
from spanledger.ledger.reconciling import combining
from spanledger.ledger.reconciling.combining import Sheet, sheets_of
from spanledger.ledger.reconciling.entries import Entry, Finding, judge_all
from spanledger.ledger.reconciling.explanations import Investigator, explained
from spanledger.ledger.reconciling.exports.files import read_files
from spanledger.ledger.reconciling.fetching import Wanted, fetch
from spanledger.ledger.reconciling.implied_prices import Implied, implied_prices
from spanledger.ledger.reconciling.limits import MAX_MODELS, MAX_RESULT_ROWS, File
from spanledger.ledger.reconciling.lines import DAY, Amounts, Export, moment_of
from spanledger.ledger.reconciling.matching import MINUTE, Holdings, compared
from spanledger.ledger.reports.advice import Commands
from spanledger.ledger.reports.parameters import Period
from spanledger.ledger.reports.questions import OneOrMore, hints_for
from spanledger.ledger.store import Question, Snapshot

IDS_LISTED = 20


class Bill(NamedTuple):
    exports: list[Export]
    sheets: list[Sheet]
    notes: list[str]


def read_bill(
    files: File | Iterable[File],
    fetch_from: str | None,
    base_url: str | None,
    owners: dict[str, OneOrMore],
    period: Period,
) -> Bill:
    """It needs no database, so a slow provider holds no snapshot open. `owners` has those wanted, by `Owner.word`."""
    since, until, _ = period
    now = int(time.time())
    start, end = (None if one is None else int(one.timestamp()) // MINUTE * MINUTE for one in (since, until))
    exports = read_files(files)
    if not (exports or fetch_from):
        raise BadInput("Give the provider's export files, or fetch its usage with --fetch and --since.")
    combining.check_no_page_is_missing(exports)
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

    for owner in (combining.PROJECT, combining.WORKSPACE, combining.KEY):
        given = owners[owner.word]
        exports = combining.of_owners(exports, owner, [given] if isinstance(given, str) else given or ())
    exports = combining.within(exports, start, end) if since or until else exports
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
        rows.append((entry, _row_of(entry, finding, explanation)))
    return _reconciliation_of(rows, bill.exports, tolerance_pct, notes)


def _implied_prices(findings: dict[Entry, Finding], holdings: Holdings) -> dict[Entry, Implied]:
    implied: dict[Entry, Implied] = {}
    for provider in {entry.sheet.provider for entry, one in findings.items() if one.verdict == "price_differs"}:
        own = {entry: finding for entry, finding in findings.items() if entry.sheet.provider == provider}
        implied |= implied_prices(own, holdings)
    return implied


def _row_of(entry: Entry, finding: Finding, explanation: dict[str, Any]) -> ReconciledRow:
    sheet, requests, held = entry.sheet, entry.requests, entry.held
    if held.is_nothing and not entry.held_models:  # the ledger has no such call, which is not unknown
        held = Amounts(**{name: None if value is None else 0 for name, value in asdict(entry.billed).items()})
    ids = {kind: getattr(requests, kind, [])[:IDS_LISTED] for kind in ("missing", "extra", "different")}
    return ReconciledRow.model_validate(
        {
            "day": moment_of(sheet.start).date(),
            "since": moment_of(sheet.start),
            "until": moment_of(sheet.end),
            "running": sheet.is_running,
            "provider": sheet.provider,
            "model": entry.model,
            "billed_as": entry.billed_as,
            "charge": entry.item,
            "billed": _figures(entry.billed),
            "ledger": _figures(held),
            "verdict": finding.verdict,
            "requests": ids if any(ids.values()) else None,
            **explanation,
        }
    )


def _reconciliation_of(
    found: list[tuple[Entry, ReconciledRow]], exports: list[Export], tolerance_pct: float, notes: list[str]
) -> Reconciliation:
    found = sorted(found, key=lambda pair: _place(pair[1]))
    rows = [row for _, row in found]
    whole = _sums(rows)
    if not rows and any(export.covers for export in exports):
        whole = dict.fromkeys(whole, 0)
    billed_usd, ledger_usd = whole["billed_usd"], whole["ledger_usd"]
    days = [
        ReconciledDay(day=day, agrees=_agree(some), running=any(row.running for row in some), **_sums(some))
        for day, some in ((day, list(some)) for day, some in groupby(rows, lambda row: row.day))
    ]
    return Reconciliation(
        agrees=_agree(rows),
        difference_usd=None if billed_usd is None else round(billed_usd - (ledger_usd or 0), 9),
        not_traced_usd=_usd(row.billed.cost_usd for row in rows if row.verdict == "not_traced") or 0,
        accounted_pct=_accounted_pct([entry for entry, _ in found]),
        tolerance_pct=tolerance_pct,
        files=[_file(export) for export in exports],
        notes=list(dict.fromkeys(notes)),
        days=days,
        rows=rows,
        **whole,
    )


def _place(row: ReconciledRow) -> tuple[Any, ...]:
    return row.day, row.provider, row.model is None, row.model or row.charge or "", row.since, row.until


def _agree(rows: list[ReconciledRow]) -> bool:
    return all(row.verdict in AGREEING for row in rows)


def _sums(rows: list[ReconciledRow]) -> dict[str, Any]:
    """Like with like: the ledger's figures of the rows for which the export gives them."""
    priced = [row for row in rows if row.billed.cost_usd is not None]
    counted = [row for row in rows if row.billed.input_tokens is not None]
    return {
        "billed_usd": _usd(row.billed.cost_usd for row in priced),
        "ledger_usd": _usd(row.ledger.cost_usd for row in priced or rows),
        "billed_tokens": total(*(total(row.billed.input_tokens, row.billed.output_tokens) for row in counted)),
        "ledger_tokens": total(*(total(row.ledger.input_tokens, row.ledger.output_tokens) for row in counted or rows)),
    }


def _accounted_pct(entries: list[Entry]) -> float | None:
    parts: Sequence[tuple[float, float]] = [
        (billed, billed if held and held >= entry.cost_range()[0] else held)  # rounding is no shortfall
        for entry in entries
        for billed, held in [(entry.billed.cost_usd or 0, entry.held.cost_usd or 0)]
        if billed > 0
    ] or [(entry.billed.tokens, entry.held.tokens) for entry in entries]
    whole = sum(billed for billed, _ in parts)
    return round(100 * sum(map(min, parts)) / whole, 4) if whole else None


def _file(export: Export) -> ExportFile:
    since, until = map(moment_of, export.covers or (0, 0))
    return ExportFile(name=export.name, provider=export.provider, format=export.format, since=since, until=until)


def _figures(amounts: Amounts) -> dict[str, Any]:
    return asdict(amounts) | {"cost_usd": _usd([amounts.cost_usd])}


def _usd(parts: Iterable[float | None]) -> float | None:
    known = [part for part in parts if part is not None]
    return round(sum(known), 9) + 0.0 if known else None  # never -0.0
