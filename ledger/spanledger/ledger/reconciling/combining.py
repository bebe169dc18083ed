"""From exports to sheets: all that they say about a seller's day, said once, and narrowed to what was asked for."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import astuple, replace

from spanledger.ledger.errors import BadInput
from spanledger.ledger.model_names import model_name
from spanledger.ledger.reconciling.lines import (
    ACTIVITY,
    COST,
    DAY,
    IDLE,
    USAGE,
    WHOLE_GROUP,
    Export,
    Line,
    Span,
    added,
    days_of,
)

NAMES_SHOWN = 10


class Source(NamedTuple):
    """Lines that do not repeat one another."""

    name: str
    label_names: frozenset[str]
    lines: list[Line]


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
        sheets += _of_provider(provider, _without_repeated_rows(own), now, conflicts)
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
            windows = tuple(_merged(((max(a, period[0]), min(b, period[1])) for a, b in covered), adjoining=True))
            sheet = sheets.setdefault(windows, Sheet(provider, windows, {}, 0.0, period[1] > now))
            sheet.rounding = max(sheet.rounding, *(rounding[id(export)] for export in exports))
            sheet.is_running |= all((export.refreshed_at or sheet.end) < sheet.end for export in exports)
            if report == IDLE:
                sheet.reports = {COST: [], USAGE: []}
            else:
                rivals = sources[period, report]
                sheet.reports[report] = _counted_once(list(rivals.values()), conflicts) if rivals else []
        yield from sheets.values()


def _periods(exports: list[Export]) -> dict[int, Span]:
    """For each day that is covered: itself, or all the days that rows run across."""
    spans = {(day * DAY, (day + 1) * DAY) for export in exports for day in days_of(export.covers)}
    spans |= {(line.start, line.end) for export in exports for line in export.lines if line.end > line.start + 1}
    return {day: period for period in _merged(spans) for day in days_of(period)}


def check_no_page_is_missing(exports: list[Export]) -> None:
    for page in exports:
        if page.has_more and not any(_follows(other, page) for other in exports):
            raise BadInput(
                f"{page.name} is one page of several (has_more is true), and the next is not among the files."
                " Save the other pages too, by passing next_page as `page`, or use --fetch."
            )


def _without_repeated_rows(exports: list[Export]) -> list[tuple[Hashable, Export]]:
    """Each with its source. Requests, and the rows of a chain of pages, are each known by an identity of their own."""
    chains = {export.report for export in exports if export.pages_by_row and export.has_more}
    seen: dict[Hashable, Line] = {}
    sourced: list[tuple[Hashable, Export]] = []
    for index, export in enumerate(exports):
        if not (export.lines and export.lines[0].request_id) and not (export.pages_by_row and export.report in chains):
            sourced.append((index, export))
            continue
        lines = [line for line in export.lines if seen.setdefault(_row_identity(line), line) is line]
        sourced.append((export.format, replace(export, lines=lines)))
    return sourced


def _counted_once(sources: list[Source], conflicts: set[tuple[str, str]]) -> list[Line]:
    """Files add up where they are about different things, such as two projects. Otherwise the one that says more is
    taken, since a later download of a day holds all that an earlier one did.

    `conflicts` gets the names of each file that was taken and one that said less.
    """
    if len(sources) == 1:
        return sources[0].lines
    slots = [start for start, _ in _merged({(line.start, line.end) for one in sources for line in one.lines})]
    labels = sorted(frozenset.intersection(*(one.label_names for one in sources)) - {WHOLE_GROUP})
    by_model = all(line.model or line.charge != "model" for one in sources for line in one.lines)
    # OpenRouter's requests and its sums by day may have quite different names for one model.
    by_model &= len({one.lines[0].request_id is None for one in sources}) == 1
    cells: dict[Hashable, dict[int, list[Line]]] = defaultdict(lambda: defaultdict(list))
    for index, source in enumerate(sources):
        for line in source.lines:
            # One format names the model of a search and another does not.
            what = by_model and (
                model_name(line.model).family if line.model and line.charge == "model" else line.charge
            )
            cells[bisect_right(slots, line.start), what, *map(line.labels.get, labels)][index].append(line)
    lines = []
    for rivals in cells.values():
        ranges = {index: _size(some) for index, some in rivals.items()}
        floor = max(low for low, _ in ranges.values())
        fullest = [index for index, (_, high) in ranges.items() if high >= floor]
        best = max(fullest, key=lambda index: _detail(rivals[index]))
        conflicts.update((sources[best].name, sources[index].name) for index in rivals if index not in fullest)
        lines += rivals[best]
    return lines


def _merged(spans: Iterable[Span], *, adjoining: bool = False) -> list[Span]:
    whole: list[Span] = []
    for start, end in sorted(spans):
        if whole and (start < whole[-1][1] or (adjoining and start == whole[-1][1])):
            whole[-1] = (whole[-1][0], max(end, whole[-1][1]))
        else:
            whole.append((start, end))
    return whole


def _follows(other: Export, page: Export) -> bool:
    if page.covers is None:
        return False
    if page.pages_by_row:
        return other.pages_by_row and other.format == page.format and not other.has_more
    is_alike = other.provider == page.provider and (other.report == page.report or IDLE in (other.report, page.report))
    return is_alike and other.covers is not None and other.covers[0] <= page.covers[1] < other.covers[1]


def _row_identity(line: Line) -> Hashable:
    return line.request_id or (line.start, line.end, line.model, line.labels.get(WHOLE_GROUP), astuple(line.amounts))


def _size(lines: list[Line]) -> tuple[float, float]:
    """The least and the most that they may stand for."""
    amounts = added(line.amounts for line in lines)
    if amounts.cost_usd is None:
        size = amounts.tokens or amounts.searches or amounts.calls or 0
        return size, size
    slack = sum(line.rounding for line in lines) + 1e-6
    return abs(amounts.cost_usd) - slack, abs(amounts.cost_usd) + slack


def _detail(lines: list[Line]) -> tuple[float, ...]:
    first = lines[0]
    return (
        any(line.model for line in lines),
        sum(line.amounts.tokens for line in lines),
        first.request_id is not None,
        -first.rounding,
        first.token_kind is not None,
        first.amounts.calls is not None,
    )


class Owner(NamedTuple):
    word: str
    providers: tuple[str, ...]
    id_labels: tuple[str, ...]
    name_labels: tuple[str, ...]


PROJECT = Owner("project", ("openai",), ("project_id",), ("project_name",))
WORKSPACE = Owner("workspace", ("anthropic", "openrouter"), ("workspace_id",), ("workspace",))
KEY = Owner("key", ("openai", "anthropic", "openrouter"), ("api_key_id",), ("api_key", "api_key_name"))


def of_owners(exports: list[Export], owner: Owner, given: Sequence[str]) -> list[Export]:
    """Each of `given` is an id or a name. The exports of providers that have no such owners stay whole."""
    if not given:
        return exports
    concerned = [export for export in exports if export.provider in owner.providers]
    if not concerned:
        raise BadInput(f"Only the exports of {' and '.join(owner.providers)} can be narrowed by {owner.word}.")
    wanted = {" ".join(one.split()).casefold(): one for one in given}
    known = {_identity(line, owner) for export in concerned for line in export.lines}
    for export in concerned:
        is_grouped = set(export.label_names) & {*owner.id_labels, *owner.name_labels}
        if export.lines and not is_grouped and not (owner is WORKSPACE and set(wanted) == {"default"}):
            raise BadInput(
                f"{export.name} does not say which {owner.word} each row belongs to."
                f" Export it grouped by {owner.word}, or filtered to yours."
            )
    for value, typed in wanted.items():
        if known and not any(value in identity for identity in known):
            shown = sorted({name or one for one, name in known} - {""})[:NAMES_SHOWN] if owner is not KEY else []
            others = f" They have {', '.join(shown)}." if shown else ""
            raise BadInput(f"No row of the exports belongs to the {owner.word} {typed!r}.{others}")
    # One file may have only the name, and another only the id.
    chosen = {part for identity in known if wanted.keys() & identity for part in identity if part}

    def is_wanted(line: Line) -> bool:
        one, name = _identity(line, owner)
        return bool(wanted.keys() & (one, name)) or (not (one and name) and (one or name) in chosen)

    return [
        replace(export, lines=list(filter(is_wanted, export.lines))) if export.provider in owner.providers else export
        for export in exports
    ]


def within(exports: list[Export], since: int | None, until: int | None) -> list[Export]:
    """A bound that falls inside a provider's row moves out to that row's edge."""
    narrowed = []
    for export in exports:
        if export.covers:
            start, end = export.covers
            start, end = start if since is None else max(start, since), end if until is None else min(end, until)
            lines = [line for line in export.lines if line.end > start and line.start < end] if start < end else []
            start, end = min([start, *(line.start for line in lines)]), max([end, *(line.end for line in lines)])
            export = replace(export, lines=lines, covers=(start, end) if start < end else None)
        narrowed.append(export)
    return narrowed


def _identity(line: Line, owner: Owner) -> tuple[str, str]:
    one, name = (next(filter(None, map(line.labels.get, some)), "") for some in (owner.id_labels, owner.name_labels))
    return one, name or ("default" if owner is WORKSPACE and not one else "")  # which Anthropic's API gives no id
