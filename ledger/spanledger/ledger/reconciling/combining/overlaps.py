"""Counting once what several files say about the same time.

Files add up where they are about different things, such as two projects. Otherwise the one that says more is taken,
since a later download of a day holds all that an earlier one did.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from msgspec.structs import astuple, replace

from spanledger.ledger.errors import BadInput
from spanledger.ledger.model_names import model_name
from spanledger.ledger.reconciling.lines import IDLE, WHOLE_GROUP, Export, Line, Span, added


class Source(NamedTuple):
    """Lines that do not repeat one another."""

    name: str
    label_names: frozenset[str]
    lines: list[Line]


def check_no_page_is_missing(exports: list[Export]) -> None:
    for page in exports:
        if page.has_more and not any(_follows(other, page) for other in exports):
            raise BadInput(
                f"{page.name} is one page of several (has_more is true), and the next is not among the files."
                " Save the other pages too, by passing next_page as `page`, or use --fetch."
            )


def without_repeated_rows(exports: list[Export]) -> list[tuple[Hashable, Export]]:
    """Each with its source. Requests, and the rows of a chain of pages, are each known by an identity of their own."""
    chains = {export.report for export in exports if export.pages_by_row and export.has_more}
    seen: dict[Hashable, Line] = {}
    sourced: list[tuple[Hashable, Export]] = []
    for index, export in enumerate(exports):
        if not (export.lines and export.lines[0].request_id) and not (export.pages_by_row and export.report in chains):
            sourced.append((index, export))
            continue
        lines = [line for line in export.lines if seen.setdefault(_identity(line), line) is line]
        sourced.append((export.format, replace(export, lines=lines)))
    return sourced


def counted_once(sources: list[Source], conflicts: set[tuple[str, str]]) -> list[Line]:
    """`conflicts` gets the names of each file that was taken and one that said less."""
    if len(sources) == 1:
        return sources[0].lines
    slots = [start for start, _ in merged({(line.start, line.end) for one in sources for line in one.lines})]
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


def merged(spans: Iterable[Span], *, adjoining: bool = False) -> list[Span]:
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


def _identity(line: Line) -> Hashable:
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
