"""Combining the exports into sheets, each with all that they say about one seller's day."""

from collections import defaultdict
from collections.abc import Hashable, Iterator

from msgspec import Struct

from spanledger.ledger.reconciling.combining.overlaps import Source, counted_once, merged, without_repeated_rows
from spanledger.ledger.reconciling.lines import ACTIVITY, COST, DAY, IDLE, USAGE, Export, Line, Span, days_of


class Sheet(Struct, eq=False):
    provider: str
    windows: tuple[Span, ...]
    """The time that it covers. That is one UTC day, unless the export covers less or has longer rows."""
    reports: dict[str, list[Line]]
    rounding: float
    """How large a charge its exports may have rounded away."""
    is_running: bool

    @property
    def start(self) -> int:
        return self.windows[0][0]

    @property
    def end(self) -> int:
        return self.windows[-1][1]

    @property
    def days(self) -> range:
        return days_of((self.start, self.end))

    @property
    def has_costs(self) -> bool:
        return COST in self.reports or ACTIVITY in self.reports


def sheets_of(exports: list[Export], now: int, notes: list[str]) -> list[Sheet]:
    conflicts: set[tuple[str, str]] = set()
    sheets: list[Sheet] = []
    for provider in sorted({export.provider for export in exports}):
        own = [export for export in exports if export.provider == provider and export.covers]
        sheets += _of_provider(provider, without_repeated_rows(own), now, conflicts)
    notes += [
        f"{taken} and {left} overlap with different figures. The larger, from {taken}, were taken."
        for taken, left in sorted(conflicts)
    ]
    return sorted(sheets, key=lambda sheet: (sheet.start, sheet.provider))


def _of_provider(
    provider: str, sourced: list[tuple[Hashable, Export]], now: int, conflicts: set[tuple[str, str]]
) -> Iterator[Sheet]:
    period_of = _periods([export for _, export in sourced])
    covering: dict[Span, dict[str, list[Export]]] = defaultdict(lambda: defaultdict(list))
    sources: dict[tuple[Span, str], dict[Hashable, Source]] = defaultdict(dict)
    for key, export in sourced:
        for period in {period_of[day] for day in days_of(export.covers)}:
            covering[period][export.report].append(export)
        for line in export.lines:
            if line.start // DAY in period_of:
                rivals = sources[period_of[line.start // DAY], export.report]
                if key not in rivals:
                    rivals[key] = Source(export.name, frozenset(export.label_names), [])
                rivals[key].lines.append(line)
    rounding = {id(export): max((line.rounding for line in export.lines), default=0.0) for _, export in sourced}

    for period, by_report in covering.items():
        sheets: dict[tuple[Span, ...], Sheet] = {}
        for report, exports in by_report.items():
            if report == IDLE and len(by_report) > 1:
                continue
            covered = (export.covers for export in exports if export.covers)
            windows = tuple(merged(((max(a, period[0]), min(b, period[1])) for a, b in covered), adjoining=True))
            sheet = sheets.setdefault(windows, Sheet(provider, windows, {}, 0.0, period[1] > now))
            sheet.rounding = max(sheet.rounding, *(rounding[id(export)] for export in exports))
            sheet.is_running |= all((export.refreshed_at or sheet.end) < sheet.end for export in exports)
            if report == IDLE:
                sheet.reports = {COST: [], USAGE: []}
            else:
                rivals = sources[period, report]
                sheet.reports[report] = counted_once(list(rivals.values()), conflicts) if rivals else []
        yield from sheets.values()


def _periods(exports: list[Export]) -> dict[int, Span]:
    """For each day that is covered: itself, or all the days that rows run across."""
    spans = {(day * DAY, (day + 1) * DAY) for export in exports for day in days_of(export.covers)}
    spans |= {(line.start, line.end) for export in exports for line in export.lines if line.end > line.start + 1}
    return {day: period for period in merged(spans) for day in days_of(period)}
