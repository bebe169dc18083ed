"""The stages in order: read and narrow the exports, combine them into periods, pair, judge, explain, add up."""

import time
from collections.abc import Iterable, Iterator
from datetime import date
from itertools import groupby
from typing import Any, NamedTuple

from msgspec.structs import asdict

from spanledger.ledger.errors import BadInput
from spanledger.ledger.figures import total
from spanledger.ledger.models import AGREEING, ExportFile, ReconciledDay, ReconciledRow, Reconciliation
from spanledger.ledger.pricing.book import PriceBook
from spanledger.ledger.reconciling import combining
from spanledger.ledger.reconciling.causes import ExplainedRow, causes_of
from spanledger.ledger.reconciling.combining import BilledPeriod, billed_periods
from spanledger.ledger.reconciling.evidence import EvidenceLookup
from spanledger.ledger.reconciling.explanations import Explanation, explain, explain_untraced
from spanledger.ledger.reconciling.exports.files import read_files
from spanledger.ledger.reconciling.fetching import FetchOptions, fetch
from spanledger.ledger.reconciling.implied_prices import implied_prices
from spanledger.ledger.reconciling.ledger_side import MINUTE, LedgerSide
from spanledger.ledger.reconciling.limits import MAX_MODELS, MAX_RESULT_ROWS, PathOrContent
from spanledger.ledger.reconciling.lines import DAY, Amounts, Export, datetime_of
from spanledger.ledger.reconciling.matching import pair_up
from spanledger.ledger.reconciling.price_commands import price_advice
from spanledger.ledger.reconciling.shortfalls import Apart, added_up, dollars_apart, tokens_apart, unvalued_tokens
from spanledger.ledger.reconciling.verdicts import Judgement, RowComparison, judge_period
from spanledger.ledger.reports.advice import ShellCommands
from spanledger.ledger.reports.parameters import Period
from spanledger.ledger.reports.questions import OneOrMore, typo_hints
from spanledger.ledger.reports.wording import money
from spanledger.ledger.store import Question, Snapshot

_IDS_LISTED = 20
_LEAST_NOTED_USD = 0.0001


class ProviderBill(NamedTuple):
    """The exports, the periods that they were combined into, and notes for the user on how they were read."""

    exports: list[Export]
    periods: list[BilledPeriod]
    notes: list[str]


def read_bill(
    files: PathOrContent | Iterable[PathOrContent],
    fetch_from: str | None,
    base_url: str | None,
    owners: dict[str, OneOrMore],
    asked: Period,
) -> ProviderBill:
    """Read or fetch the exports, and narrow them. `owners` has the wanted ids or names by `OwnerKind.word`.

    This is apart from `reconcile` so that a slow provider holds no snapshot of the database open.
    """
    since, until, _ = asked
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
        options = FetchOptions((start, end), today, by_workspace=bool(owners["workspace"]), by_key=bool(owners["key"]))
        exports += fetch(fetch_from, base_url, options)
    if not any(export.covers for export in exports):
        raise BadInput(f"{exports[0].name} has no rows, so it does not say which days it is about.")
    notes = [f"{export.name} has no rows, and was left out." for export in exports if not export.covers]
    notes += [note for export in exports for note in export.notes]

    for owner in (combining.PROJECT, combining.WORKSPACE, combining.KEY):
        given = owners[owner.word]
        exports = combining.narrowed_to_owners(exports, owner, [given] if isinstance(given, str) else given or ())
    exports = combining.narrowed_to_time(exports, start, end) if since or until else exports
    if not (periods := billed_periods(exports, now, notes)):
        raise BadInput("The exports cover no time between since and until.")
    _check_size(periods)
    return ProviderBill([export for export in exports if export.covers], periods, notes)


def reconcile(
    snapshot: Snapshot, question: Question, bill: ProviderBill, tolerance_pct: float, book: PriceBook
) -> Reconciliation:
    tolerance, notes = tolerance_pct / 100, [*bill.notes, *typo_hints(snapshot, question)]
    ledger, commands = LedgerSide(snapshot, question, bill.periods, book), ShellCommands(snapshot.location)
    lookup = EvidenceLookup(ledger, tolerance)
    judgements: dict[RowComparison, Judgement] = {}
    dollars: dict[RowComparison, Apart] = {}
    unvalued: dict[RowComparison, int] = {}
    for pairing in pair_up(bill.periods, ledger, tolerance, notes):
        of_period = judge_period(pairing.rows, tolerance, lookup.with_known_gaps)
        apart, revised = dollars_apart(of_period, ledger, tolerance)
        judgements |= of_period | revised
        dollars |= apart
        unvalued |= unvalued_tokens(of_period, ledger)
    implied, results = implied_prices(judgements, ledger), []
    advice = price_advice(implied, ledger, commands)
    for row, judgement in judgements.items():
        explanation = Explanation({}, [])
        if judgement.verdict == "not_traced":
            explanation = explain_untraced(row)
        elif judgement.verdict != "match":
            evidence = lookup.evidence(row, judgement, implied.get(row), advice.get(row))
            explanation = explain(row, judgement, evidence, commands)
        sizes = dollars[row], tokens_apart(row), unvalued.get(row, 0)
        results.append(ExplainedRow(_row_of(row, judgement, explanation), explanation.steps, *sizes))
    return _reconciliation_of(results, bill.exports, tolerance_pct, notes, snapshot.prices.as_of())


def _check_size(periods: list[BilledPeriod]) -> None:
    names = [{line.model or line.item for lines in period.reports.values() for line in lines} for period in periods]
    if len(set().union(*names)) > MAX_MODELS:
        raise BadInput(f"The exports name more than {MAX_MODELS:,} models. Narrow them by project, key or time.")
    if sum(map(len, names)) > MAX_RESULT_ROWS:
        raise BadInput(f"The exports have more than {MAX_RESULT_ROWS:,} days times models. Reconcile a shorter period.")


def _row_of(row: RowComparison, judgement: Judgement, explanation: Explanation) -> ReconciledRow:
    period, requests, recorded = row.period, row.requests, row.recorded
    if recorded.is_empty and not row.recorded_models:  # having no calls is zero, and not unknown
        recorded = Amounts(**{name: None if value is None else 0 for name, value in asdict(row.billed).items()})
    ids = {kind: getattr(requests, kind, [])[:_IDS_LISTED] for kind in ("missing", "extra", "different")}
    return ReconciledRow.model_validate(
        {
            "day": datetime_of(period.start).date(),
            "since": datetime_of(period.start),
            "until": datetime_of(period.end),
            "running": period.is_running,
            "provider": period.provider,
            "model": row.model,
            "billed_as": row.billed_as,
            "charge": row.item,
            "billed": _figures(row.billed),
            "ledger": _figures(recorded),
            "verdict": judgement.verdict,
            "requests": ids if any(ids.values()) else None,
            "next_step": " ".join(explanation.steps) or None,
            **explanation.fields,
        }
    )


def _reconciliation_of(
    found: list[ExplainedRow],
    exports: list[Export],
    tolerance_pct: float,
    notes: list[str],
    prices_as_of: date | None,
) -> Reconciliation:
    found = sorted(found, key=lambda one: _row_order(one.row))
    rows = [one.row for one in found]
    whole = _sums(rows)
    if not rows and any(export.covers for export in exports):
        whole = dict.fromkeys(whole, 0)
    billed_usd, ledger_usd = whole["billed_usd"], whole["ledger_usd"]
    days = [
        ReconciledDay(day=day, agrees=_agree(some), running=any(row.running for row in some), **_sums(some))
        for day, some in ((day, list(some)) for day, some in groupby(rows, lambda row: row.day))
    ]
    has_costs, has_usage = billed_usd is not None, whole["billed_tokens"] is not None
    unvalued, shortfall_usd = (
        sum(one.unvalued_tokens for one in found),
        _usd([0, *(one.dollars.shortfall for one in found)]),
    )
    return Reconciliation(
        agrees=_agree(rows),
        difference_usd=None if billed_usd is None else round(billed_usd - (ledger_usd or 0), 9),
        shortfall_usd=shortfall_usd if has_costs and (shortfall_usd or not unvalued) else None,
        unvalued_tokens=unvalued,
        excess_usd=_usd([0, *(one.dollars.excess for one in found)]) if has_costs else None,
        shortfall_tokens=round(sum(one.tokens.shortfall for one in found)) if has_usage else None,
        excess_tokens=round(sum(one.tokens.excess for one in found)) if has_usage else None,
        not_traced_usd=_usd(row.billed.cost_usd for row in rows if row.verdict == "not_traced") or 0,
        explained_by_gaps_usd=_usd(map(_explained_by_gaps, rows)) or 0,
        accounted_pct=None if unvalued else _accounted_pct(found, whole["billed_tokens"]),
        tolerance_pct=tolerance_pct,
        files=[_export_file(export) for export in exports],
        notes=list(dict.fromkeys([*notes, *_notes_on_sizes(found)])),
        days=days,
        rows=rows,
        causes=causes_of(found, has_costs=has_costs),
        prices_as_of=prices_as_of,
        **whole,
    )


def _notes_on_sizes(found: list[ExplainedRow]) -> Iterator[str]:
    """Say what the headline leaves out, and what it has beyond the causes."""
    if names := sorted({one.row.model or "" for one in found if one.unvalued_tokens}):
        yield (
            f"The costs name no model, and no price is known for {', '.join(names)}. So the shortfall and the excess"
            " may both be larger. Export the costs by model to see them."
        )
    shortfall, excess = added_up(one.dollars for one in found if one.row.verdict == "match")
    if max(shortfall, excess) >= _LEAST_NOTED_USD and not _agree([one.row for one in found]):
        yield (
            f"Rows that agree within the tolerance add {money(shortfall)} to the shortfall and {money(excess)} to the"
            " excess."
        )


def _explained_by_gaps(row: ReconciledRow) -> float:
    if row.missing_cost_usd is None:
        return 0
    short_usd = max((row.billed.cost_usd or 0) - (row.ledger.cost_usd or 0), 0)
    return min(short_usd, row.missing_cost_usd) if row.unexplained_usd else short_usd


def _row_order(row: ReconciledRow) -> tuple[Any, ...]:
    return row.day, row.provider, row.model is None, row.model or row.charge or "", row.since, row.until


def _agree(rows: list[ReconciledRow]) -> bool:
    return all(row.verdict in AGREEING for row in rows)


def _sums(rows: list[ReconciledRow]) -> dict[str, Any]:
    """The totals of both sides. The ledger's include only rows for which the export has that figure, if any has."""
    priced = [row for row in rows if row.billed.cost_usd is not None]
    counted = [row for row in rows if row.billed.input_tokens is not None]
    return {
        "billed_usd": _usd(row.billed.cost_usd for row in priced),
        "ledger_usd": _usd(row.ledger.cost_usd for row in priced or rows),
        "billed_tokens": total(*(total(row.billed.input_tokens, row.billed.output_tokens) for row in counted)),
        "ledger_tokens": total(*(total(row.ledger.input_tokens, row.ledger.output_tokens) for row in counted or rows)),
    }


def _accounted_pct(found: list[ExplainedRow], billed_tokens: int | None) -> float | None:
    """The share of the bill that the ledger has, by cost or else by tokens. An excess makes up for no shortfall."""
    charges = [(one.row.verdict, max(one.row.billed.cost_usd or 0, 0)) for one in found]
    if whole := sum(usd for _, usd in charges):
        lacking = sum(one.dollars.shortfall for one in found) + sum(usd for of, usd in charges if of == "not_traced")
    else:
        whole, lacking = billed_tokens or 0, sum(one.tokens.shortfall for one in found)
    return round(100 * max(1 - lacking / whole, 0), 4) if whole else None


def _export_file(export: Export) -> ExportFile:
    since, until = map(datetime_of, export.covers or (0, 0))
    return ExportFile(name=export.name, provider=export.provider, format=export.format, since=since, until=until)


def _figures(amounts: Amounts) -> dict[str, Any]:
    return asdict(amounts) | {"cost_usd": _usd([amounts.cost_usd])}


def _usd(parts: Iterable[float | None]) -> float | None:
    known = [part for part in parts if part is not None]
    return round(sum(known), 9) + 0.0 if known else None  # never -0.0
