"""The rows of a CSV file or of an API page, read a column at a time."""

import unicodedata
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import TypeVar

from spanledger.ledger.errors import BadInput
from spanledger.ledger.reconciling.exports import numbers, times
from spanledger.ledger.reconciling.lines import Export, Line, Span, extent
from spanledger.ledger.text import label

T = TypeVar("T")

_NOT_APPLICABLE = frozenset(("", "-", "--", "null", "None"))


class Table:
    """A column that the table lacks reads as empty."""

    def __init__(
        self, name: str, columns: Iterable[str], places: list[int], cells: Callable[[str], list[str]], place_word: str
    ) -> None:
        self.name, self.columns = name, frozenset(columns)
        self._places, self._cells, self._place_word = places, cells, place_word
        self.notes: list[str] = []

    def __len__(self) -> int:
        return len(self._places)

    def has(self, *columns: str) -> bool:
        return self.columns.issuperset(columns)

    def require(self, what: str, *columns: str) -> None:
        if missing := [column for column in columns if column not in self.columns]:
            raise BadInput(f"{self.name} looks like {what}, but has no {' or '.join(missing)}.")

    def texts(self, column: str) -> list[str | None]:
        return self._read(column, lambda text: label(" ".join(unicodedata.normalize("NFKC", text).split())))

    def counts(self, column: str) -> list[int | None]:
        return self._read(column, numbers.count)

    def amounts(self, column: str, decimal_mark: str | None = None) -> list[float | None]:
        mark = decimal_mark or numbers.decimal_mark_of(self._cells(column) if self.has(column) else [])
        return self._read(column, partial(numbers.amount, decimal_mark=mark))

    def times(self, column: str) -> list[int]:
        day_first, is_certain = times.day_comes_first(set(self._cells(column)) if self.has(column) else ())
        if day_first is not None and not is_certain:
            order = "day" if day_first else "month"
            self.notes.append(f"{self.name}: dates were read with the {order} first, which puts them in one month.")
        return self.filled(column, self._read(column, partial(times.moment, day_first=day_first)))

    def spans(self, start_column: str, end_column: str) -> list[Span]:
        spans = list(zip(self.times(start_column), self.times(end_column), strict=True))
        for index, (start, end) in enumerate(spans):
            if end < start:
                raise self.problem(index, f"{end_column} is before {start_column}")
        return spans

    def filled(self, column: str, values: list[T | None]) -> list[T]:
        if None in values:
            raise self.problem(values.index(None), f"{column} is empty")
        return [value for value in values if value is not None]

    def export(
        self, provider: str, form: str, report: str, rows: Iterable[Line | None], spans: list[Span], *labels: str
    ) -> Export:
        """`rows` has each row's line, if it has one. Each line gets its row's values for the columns in `labels`."""
        lines = list(rows)
        used = {column: values for column in labels if any(values := self.texts(column))}
        shared = cache(lambda row: {name: text.casefold() for name, text in zip(used, row, strict=True) if text})
        for line, row in zip(lines, zip(*used.values(), strict=True), strict=False):
            if line:
                line.labels = shared(row)
        lines_read, notes = list(filter(None, lines)), tuple(self.notes)
        return Export(self.name, provider, form, report, lines_read, extent(spans), tuple(used), notes=notes)

    def check_dollars(self, column: str) -> None:
        for index, currency in enumerate(self.texts(column)):
            if currency and currency.lower() != "usd":
                raise self.problem(index, f"the currency is {currency[:20]!r}, and the ledger counts in US dollars")

    def problem(self, index: int, text: str) -> BadInput:
        return BadInput(f"{self.name}, {self._place_word} {self._places[index]}: {text}.")

    def _read(self, column: str, read: Callable[[str], T]) -> list[T | None]:
        if column not in self.columns:
            return [None] * len(self)
        cells = self._cells(column)
        known: dict[str, T | None] = {}
        for cell in dict.fromkeys(cells):
            text = cell.strip()
            try:
                known[cell] = None if text in _NOT_APPLICABLE else read(text)
            except ValueError as error:
                raise self.problem(cells.index(cell), f"{column} {text[:40]!r} {error}") from None
        return [known[cell] for cell in cells]
