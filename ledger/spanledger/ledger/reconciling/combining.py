"""The bill's side: narrowing the exports to what was asked for, and combining them into periods with no repeats."""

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
    Interval,
    Line,
    days_of,
    sum_amounts,
)

_NAMES_SHOWN = 10


class OwnerKind(NamedTuple):
    """Projects, workspaces or keys: which providers have them, and which labels hold their ids and names."""

    word: str
    providers: tuple[str, ...]
    id_labels: tuple[str, ...]
    name_labels: tuple[str, ...]


PROJECT = OwnerKind("project", ("openai",), ("project_id",), ("project_name",))
WORKSPACE = OwnerKind("workspace", ("anthropic", "openrouter"), ("workspace_id",), ("workspace",))
KEY = OwnerKind("key", ("openai", "anthropic", "openrouter"), ("api_key_id",), ("api_key", "api_key_name"))


class _Source(NamedTuple):
    """Lines that do not repeat one another."""

    name: str
    label_names: frozenset[str]
    lines: list[Line]


class BilledPeriod(Struct, eq=False):
    """All that the exports say about one provider's day, with nothing said twice."""

    provider: str
    windows: tuple[Interval, ...]
    """The time that is covered. That is one UTC day, unless the export covers less or has longer rows."""
    reports: dict[str, list[Line]]
    rounding: float
    """The largest charge that the exports may have rounded away, in dollars."""
    is_running: bool
    """True if the period had not ended when the provider computed its figures."""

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


def check_no_page_is_missing(exports: list[Export]) -> None:
    for page in exports:
        if page.has_more and not any(_is_next_page(other, page) for other in exports):
            raise BadInput(
                f"{page.name} is one page of several (has_more is true), and the next is not among the files."
                " Save the other pages too, by passing next_page as `page`, or use `spanledger reconcile --fetch`."
            )


def narrowed_to_owners(exports: list[Export], owner: OwnerKind, given: Sequence[str]) -> list[Export]:
    """Keep the lines of the `given` ids or names. The exports of providers that have no such owners stay whole."""
    if not given:
        return exports
    concerned = [export for export in exports if export.provider in owner.providers]
    if not concerned:
        raise BadInput(f"Only the exports of {' and '.join(owner.providers)} can be narrowed by {owner.word}.")
    wanted = {" ".join(one.split()).casefold(): one for one in given}
    known = {_id_and_name(line, owner) for export in concerned for line in export.lines}
    for export in concerned:
        is_grouped = set(export.label_names) & {*owner.id_labels, *owner.name_labels}
        if export.lines and not is_grouped and not (owner is WORKSPACE and set(wanted) == {"default"}):
            raise BadInput(
                f"{export.name} does not say which {owner.word} each row belongs to."
                f" Export it grouped by {owner.word}, or filtered to yours."
            )
    for value, typed in wanted.items():
        if known and not any(value in identity for identity in known):
            shown = sorted({name or one for one, name in known} - {""})[:_NAMES_SHOWN] if owner is not KEY else []
            others = f" They have {', '.join(shown)}." if shown else ""
            raise BadInput(f"No row of the exports belongs to the {owner.word} {typed!r}.{others}")
    # One file may have only the name, and another only the id.
    chosen = {part for identity in known if wanted.keys() & identity for part in identity if part}

    def is_wanted(line: Line) -> bool:
        owner_id, name = _id_and_name(line, owner)
        return bool(wanted.keys() & (owner_id, name)) or (not (owner_id and name) and (owner_id or name) in chosen)

    return [
        replace(export, lines=list(filter(is_wanted, export.lines))) if export.provider in owner.providers else export
        for export in exports
    ]


def narrowed_to_time(exports: list[Export], since: int | None, until: int | None) -> list[Export]:
    """Keep the lines between the bounds. A bound that falls inside a provider's row moves out to that row's edge."""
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


def billed_periods(exports: list[Export], now: int, notes: list[str]) -> list[BilledPeriod]:
    """Combine the exports into periods, in time order. Files that disagree are named in `notes`."""
    conflicts: set[tuple[str, str]] = set()
    periods: list[BilledPeriod] = []
    for provider in sorted({export.provider for export in exports}):
        own = [export for export in exports if export.provider == provider and export.covers]
        periods += _periods_of_provider(provider, _without_repeated_rows(own), now, conflicts)
    notes += [
        f"{taken} and {left} overlap with different figures. The larger, from {taken}, were taken."
        for taken, left in sorted(conflicts)
    ]
    return sorted(periods, key=lambda period: (period.start, period.provider))


def _is_next_page(other: Export, page: Export) -> bool:
    if page.covers is None:
        return False
    if page.pages_by_row:
        return other.pages_by_row and other.format == page.format and not other.has_more
    is_alike = other.provider == page.provider and (other.report == page.report or IDLE in (other.report, page.report))
    return is_alike and other.covers is not None and other.covers[0] <= page.covers[1] < other.covers[1]


def _id_and_name(line: Line, owner: OwnerKind) -> tuple[str, str]:
    owner_id, name = (
        next(filter(None, map(line.labels.get, some)), "") for some in (owner.id_labels, owner.name_labels)
    )
    # Anthropic's API gives the default workspace no id.
    return owner_id, name or ("default" if owner is WORKSPACE and not owner_id else "")


def _periods_of_provider(
    provider: str, sourced: list[tuple[Hashable, Export]], now: int, conflicts: set[tuple[str, str]]
) -> Iterator[BilledPeriod]:
    days_around = _whole_days([export for _, export in sourced])
    covering: dict[Interval, dict[str, list[Export]]] = defaultdict(lambda: defaultdict(list))
    sources: dict[tuple[Interval, str], dict[Hashable, _Source]] = defaultdict(dict)
    for key, export in sourced:
        for whole_days in {days_around[day] for day in days_of(export.covers)}:
            covering[whole_days][export.report].append(export)
        for line in export.lines:
            if line.start // DAY in days_around:
                rivals = sources[days_around[line.start // DAY], export.report]
                if key not in rivals:
                    rivals[key] = _Source(export.name, frozenset(export.label_names), [])
                rivals[key].lines.append(line)
    rounding = {id(export): max((line.rounding for line in export.lines), default=0.0) for _, export in sourced}

    for whole_days, by_report in covering.items():
        periods: dict[tuple[Interval, ...], BilledPeriod] = {}
        for report, exports in by_report.items():
            if report == IDLE and len(by_report) > 1:
                continue
            covered = (export.covers for export in exports if export.covers)
            windows = tuple(
                _merged(((max(a, whole_days[0]), min(b, whole_days[1])) for a, b in covered), adjoining=True)
            )
            period = periods.setdefault(windows, BilledPeriod(provider, windows, {}, 0.0, whole_days[1] > now))
            period.rounding = max(period.rounding, *(rounding[id(export)] for export in exports))
            period.is_running |= all((export.refreshed_at or period.end) < period.end for export in exports)
            if report == IDLE:
                period.reports = {COST: [], USAGE: []}
            else:
                rivals = sources[whole_days, report]
                period.reports[report] = _counted_once(list(rivals.values()), conflicts) if rivals else []
        yield from periods.values()


def _whole_days(exports: list[Export]) -> dict[int, Interval]:
    """Map each covered day to the days that must be compared with it: itself, or all that its rows run across."""
    intervals = {(day * DAY, (day + 1) * DAY) for export in exports for day in days_of(export.covers)}
    intervals |= {(line.start, line.end) for export in exports for line in export.lines if line.end > line.start + 1}
    return {day: whole_days for whole_days in _merged(intervals) for day in days_of(whole_days)}


def _without_repeated_rows(exports: list[Export]) -> list[tuple[Hashable, Export]]:
    """Pair each export with the key of its `_Source`.

    Lists of requests, and pages that continue one another, share a key and lose the rows that they repeat.
    """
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


def _counted_once(sources: list[_Source], conflicts: set[tuple[str, str]]) -> list[Line]:
    """Add up files that are about different things, such as two projects, and otherwise take the larger figures.

    A later download of a day holds all that an earlier one did. `conflicts` gets the names of each file that was taken
    and of one that said less.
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
        ranges = {index: _size_range(some) for index, some in rivals.items()}
        floor = max(low for low, _ in ranges.values())
        fullest = [index for index, (_, high) in ranges.items() if high >= floor]
        best = max(fullest, key=lambda index: _detail_rank(rivals[index]))
        conflicts.update((sources[best].name, sources[index].name) for index in rivals if index not in fullest)
        lines += rivals[best]
    return lines


def _merged(intervals: Iterable[Interval], *, adjoining: bool = False) -> list[Interval]:
    whole: list[Interval] = []
    for start, end in sorted(intervals):
        if whole and (start < whole[-1][1] or (adjoining and start == whole[-1][1])):
            whole[-1] = (whole[-1][0], max(end, whole[-1][1]))
        else:
            whole.append((start, end))
    return whole


def _row_identity(line: Line) -> Hashable:
    return line.request_id or (line.start, line.end, line.model, line.labels.get(WHOLE_GROUP), astuple(line.amounts))


def _size_range(lines: list[Line]) -> tuple[float, float]:
    """The least and the most that the lines may stand for: in dollars if they have costs, and else as a count."""
    amounts = sum_amounts(line.amounts for line in lines)
    if amounts.cost_usd is None:
        size = amounts.tokens or amounts.searches or amounts.calls or 0
        return size, size
    slack = sum(line.rounding for line in lines) + 1e-6
    return abs(amounts.cost_usd) - slack, abs(amounts.cost_usd) + slack


def _detail_rank(lines: list[Line]) -> tuple[float, ...]:
    """A sort key that prefers the more detailed of two files that agree."""
    first = lines[0]
    return (
        any(line.model for line in lines),
        sum(line.amounts.tokens for line in lines),
        first.request_id is not None,
        -first.rounding,
        first.token_kind is not None,
        first.amounts.calls is not None,
    )
