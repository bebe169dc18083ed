"""The rows of a CSV file or of an API page, as a table that is read a column at a time."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial
from itertools import islice
from typing import Any, TypeVar

from spanledger.ledger.errors import BadInput
from spanledger.ledger.reconciling.exports import cells
from spanledger.ledger.reconciling.limits import MAX_PAGES, MAX_ROWS
from spanledger.ledger.reconciling.lines import Export, Line, Span, extent
from spanledger.ledger.text import label

T = TypeVar("T")

_NOT_APPLICABLE = frozenset(("", "-", "--", "null", "None"))

LINES_ABOVE_HEADER = 30
MAX_HEADER_CHARS = 10_000

_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum", re.IGNORECASE)

MAX_DEPTH = 4

Page = dict[str, Any]
Row = dict[str, str]

_SPACE = re.compile(r"\s*")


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
        return self._read(column, cells.count)

    def amounts(self, column: str, decimal_mark: str | None = None) -> list[float | None]:
        mark = decimal_mark or cells.decimal_mark_of(self._cells(column) if self.has(column) else [])
        return self._read(column, partial(cells.amount, decimal_mark=mark))

    def times(self, column: str) -> list[int]:
        day_first, is_certain = cells.day_comes_first(set(self._cells(column)) if self.has(column) else ())
        if day_first is not None and not is_certain:
            order = "day" if day_first else "month"
            self.notes.append(f"{self.name}: dates were read with the {order} first, which puts them in one month.")
        return self.filled(column, self._read(column, partial(cells.moment, day_first=day_first)))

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
        texts = self._cells(column)
        known: dict[str, T | None] = {}
        for cell in dict.fromkeys(texts):
            text = cell.strip()
            try:
                known[cell] = None if text in _NOT_APPLICABLE else read(text)
            except ValueError as error:
                raise self.problem(texts.index(cell), f"{column} {text[:40]!r} {error}") from None
        return [known[cell] for cell in texts]


def csv_table(name: str, text: str, is_header: Callable[[set[str]], bool]) -> Table | None:
    """None if none of its first lines is a header. A spreadsheet may have saved the file again."""
    lines = io.StringIO(text, newline=None)
    for number, line in enumerate(islice(lines, LINES_ABOVE_HEADER), 1):
        for separator in ",;\t":
            header = [_column_name(cell) for cell in line[:MAX_HEADER_CHARS].split(separator)]
            if is_header(set(header)):
                return _table(name, header, number, lines, separator)
    return None


def _column_name(cell: str) -> str:
    return "_".join(re.findall(r"[a-z0-9]+", cell.lower()))


def _table(name: str, header: list[str], header_line: int, lines: io.StringIO, separator: str) -> Table:
    if repeated := next((column for column in header if column and header.count(column) > 1), None):
        raise BadInput(f"{name} has two columns named {repeated}.")
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    rows: list[list[str]] = []
    places, width = [], len(header)
    try:
        for row in reader:
            place = header_line + reader.line_num
            first = next((cell for cell in map(str.strip, row) if cell), None)
            if first is None or first.startswith("```") or _is_total(first, row):
                continue
            if any(map(str.strip, row[width:])):
                raise BadInput(f"{name}, line {place}: the row has more cells than the header has names.")
            if row[0].strip().lower() == header[0] != "":
                raise BadInput(f"{name}, line {place}: a second header. Give each download as a file of its own.")
            if len(rows) == MAX_ROWS:
                raise BadInput(f"{name} has more than {MAX_ROWS:,} rows. Export a shorter period.")
            rows.append(row)
            places.append(place)
    except csv.Error as error:
        raise BadInput(f"{name}, line {header_line + reader.line_num}: the CSV is broken ({error}).") from None
    # Excel may leave out empty cells at the end of a row, but it does end the last line.
    if rows and len(rows[-1]) < len(rows[0]) and not lines.getvalue().endswith("\n"):
        raise BadInput(f"{name}, line {places[-1]}: the file is cut off. Download it again.")

    def cells(column: str) -> list[str]:
        at = header.index(column)
        return [row[at] if at < len(row) else "" for row in rows]

    return Table(name, header, places, cells, "line")


def _is_total(first_cell: str, row: list[str]) -> bool:
    """A key may be named Total too, but then its row has a date."""
    return bool(_TOTAL.fullmatch(first_cell)) and not any(re.search(r"\d[-/.]\d+[-/.]\d", cell) for cell in row)


def pages_in(name: str, text: str) -> Iterator[Page]:
    """A JSON file holds one page of an API, a list of them, or several in a row."""
    decoder, at, found = json.JSONDecoder(), 0, 0
    while (space := _SPACE.match(text, at)) and space.end() < len(text):
        try:
            value, at = decoder.raw_decode(text, space.end())
        except (ValueError, RecursionError) as error:
            raise BadInput(f"{name} is not valid JSON: {error}.") from None
        is_list_of_pages = isinstance(value, list) and value and all(_is_page(one) for one in value)
        for page in value if is_list_of_pages else [{"data": value} if isinstance(value, list) else value]:
            if (found := found + 1) > MAX_PAGES:
                raise BadInput(f"{name} holds more than {MAX_PAGES:,} pages.")
            yield checked_page(name, page)


def checked_page(name: str, page: Any) -> Page:
    if isinstance(page, dict) and "error" in page and "data" not in page:
        raise BadInput(f"{name} holds the provider's error message, and no usage. Download it again.")
    if _is_page(page) and len(page["data"]) > MAX_ROWS:
        raise BadInput(f"{name} has more than {MAX_ROWS:,} rows. Export a shorter period.")
    if not _is_page(page) or not all(isinstance(item, dict) for item in page["data"]):
        raise BadInput(f"{name} is JSON, but not a page of a provider's usage or costs: it has no list under `data`.")
    return dict(page)


def has_more(page: Page) -> bool:
    return str(page.get("has_more")).lower() == "true"


def rows_of_buckets(name: str, page: Page) -> list[Row]:
    """A row for each result, with its bucket's times. An empty bucket has a row too, as in the CSV downloads."""
    rows = []
    for number, bucket in enumerate(page["data"], 1):
        results = bucket.get("results", bucket.get("result"))
        if not isinstance(results, list) or not all(isinstance(result, dict) for result in results):
            raise BadInput(f"{name}: bucket {number} has no list of results.")
        times = flattened({key: value for key, value in bucket.items() if key.startswith(("start", "end"))})
        rows += [flattened(result) | times for result in results] or [times]
    return rows


def flattened(item: Mapping[str, Any], prefix: str = "", depth: int = 0) -> Row:
    """`{"amount": {"value": 1}}` becomes `{"amount_value": "1"}`."""
    row: Row = {}
    for key, value in item.items():
        if isinstance(value, dict) and depth < MAX_DEPTH:
            row |= flattened(value, f"{prefix}{key}_", depth + 1)
        elif isinstance(value, float):
            row[prefix + key] = f"{value:.17e}"  # which no reader can take for thousands
        else:
            row[prefix + key] = "" if value is None else "…" if isinstance(value, list | dict) else str(value)
    return row


def json_table(name: str, rows: list[Row]) -> Table:
    places = list(range(1, len(rows) + 1))
    return Table(name, set().union(*rows), places, lambda column: [row.get(column, "") for row in rows], "result")


def _is_page(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("data"), list)
