"""Entries and their findings as the public models."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

from msgspec.structs import asdict

from spanledger.ledger.figures import total
from spanledger.ledger.models import ExportFile, ReconciledDay, ReconciledRow, Reconciliation
from spanledger.ledger.models.reconciliation import AGREEING
from spanledger.ledger.reconciling.lines import Amounts, Export, moment_of
from spanledger.ledger.reconciling.matching.entries import Entry
from spanledger.ledger.reconciling.matching.verdicts import Finding

IDS_LISTED = 20


def row_of(entry: Entry, finding: Finding, explanation: dict[str, Any]) -> ReconciledRow:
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


def reconciliation_of(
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
