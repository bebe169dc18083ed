"""A CSV file or an API page as a table, whose columns are read as texts, counts, amounts or times.

Numbers and times are read as providers write them, and as spreadsheets save them again. A time without a zone is UTC.
"""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache, partial
from itertools import islice
from typing import Any, TypeVar

from spanledger.ledger.errors import BadInput
from spanledger.ledger.reconciling.limits import MAX_PAGES, MAX_ROWS
from spanledger.ledger.reconciling.lines import DAY, Export, Interval, Line, extent
from spanledger.ledger.text import label

_T = TypeVar("_T")
Page = dict[str, Any]
"""One answer of a provider's API, with its items under `data`."""
FlatRow = dict[str, str]

_LINES_ABOVE_HEADER = 30
_MAX_HEADER_CHARS = 10_000
_MAX_DEPTH = 4
_MAX_NUMBER = 10**15
_EARLIEST, _LATEST = 1_420_070_400, 4_102_444_800  # the years 2015 to 2099
_SPREADSHEET_EPOCH = 25_569  # a spreadsheet's number for 1970-01-01
_SHORTEST_MONTH = 28 * DAY

_NOT_APPLICABLE = frozenset(("", "-", "--", "null", "None"))
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum", re.IGNORECASE)
_SPACE = re.compile(r"\s*")

_PLAIN_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_DECORATION = re.compile(r"[\s'\u2019]|US\$|\$|USD", re.IGNORECASE)
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in ".,"}
_AMBIGUOUS_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_OTHER_CURRENCY = re.compile(r"[€£¥₹₩]|\b(EUR|GBP|JPY|CHF|CAD|AUD|INR)\b")

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_DATE = re.compile(
    r"(\d{1,4}|[a-z]{3,9})([-/. ]) ?(\d{1,2}|[a-z]{3,9})[-/.,]? ?(?<!\d)(\d{1,4})"
    r"(?:,?[ t](\d{1,2}):(\d\d)(?::(\d\d)(?:[.,]\d+)?)?\s?([ap]m)?)?(?: ?(?:z|utc))?"
)
_AMBIGUOUS_DATE = re.compile(r"(\d{1,2})[-/](\d{1,2})[-/]\d{2,4}\b")


class Table:
    """Cells that are read a column at a time. A column that the table lacks reads as empty."""

    def __init__(
        self,
        name: str,
        columns: Iterable[str],
        positions: list[int],
        cells: Callable[[str], list[str]],
        position_word: str,
    ) -> None:
        self.name, self.columns = name, frozenset(columns)
        self._positions, self._cells, self._position_word = positions, cells, position_word
        self.notes: list[str] = []

    def __len__(self) -> int:
        return len(self._positions)

    def has(self, *columns: str) -> bool:
        return self.columns.issuperset(columns)

    def require(self, what: str, *columns: str) -> None:
        if missing := [column for column in columns if column not in self.columns]:
            raise BadInput(f"{self.name} looks like {what}, but has no {' or '.join(missing)}.")

    def texts(self, column: str) -> list[str | None]:
        return self._read(column, lambda text: label(" ".join(unicodedata.normalize("NFKC", text).split())))

    def counts(self, column: str) -> list[int | None]:
        return self._read(column, _parse_count)

    def amounts(self, column: str, decimal_mark: str | None = None) -> list[float | None]:
        mark = decimal_mark or _decimal_mark_of(self._cells(column) if self.has(column) else [])
        return self._read(column, partial(_parse_amount, decimal_mark=mark))

    def times(self, column: str) -> list[int]:
        day_first, is_certain = _day_comes_first(set(self._cells(column)) if self.has(column) else ())
        if day_first is not None and not is_certain:
            order = "day" if day_first else "month"
            self.notes.append(f"{self.name}: dates were read with the {order} first, which puts them in one month.")
        return self.required(column, self._read(column, partial(_parse_time, day_first=day_first)))

    def intervals(self, start_column: str, end_column: str) -> list[Interval]:
        intervals = list(zip(self.times(start_column), self.times(end_column), strict=True))
        for index, (start, end) in enumerate(intervals):
            if end < start:
                raise self.error_at(index, f"{end_column} is before {start_column}")
        return intervals

    def required(self, column: str, values: list[_T | None]) -> list[_T]:
        """Return a column's `values`, or raise BadInput if one is empty."""
        if None in values:
            raise self.error_at(values.index(None), f"{column} is empty")
        return [value for value in values if value is not None]

    def export(
        self,
        provider: str,
        format_name: str,
        report: str,
        rows: Iterable[Line | None],
        intervals: list[Interval],
        *labels: str,
    ) -> Export:
        """Build the export. `rows` has each row's line or None, and each line gets its values for the `labels`."""
        lines = list(rows)
        used = {column: values for column in labels if any(values := self.texts(column))}
        shared = cache(lambda row: {name: text.casefold() for name, text in zip(used, row, strict=True) if text})
        for line, row in zip(lines, zip(*used.values(), strict=True), strict=False):
            if line:
                line.labels = shared(row)
        lines_read, notes = list(filter(None, lines)), tuple(self.notes)
        return Export(self.name, provider, format_name, report, lines_read, extent(intervals), tuple(used), notes=notes)

    def check_dollars(self, column: str) -> None:
        for index, currency in enumerate(self.texts(column)):
            if currency and currency.lower() != "usd":
                raise self.error_at(index, f"the currency is {currency[:20]!r}, and the ledger counts in US dollars")

    def error_at(self, index: int, text: str) -> BadInput:
        return BadInput(f"{self.name}, {self._position_word} {self._positions[index]}: {text}.")

    def _read(self, column: str, read: Callable[[str], _T]) -> list[_T | None]:
        if column not in self.columns:
            return [None] * len(self)
        texts = self._cells(column)
        known: dict[str, _T | None] = {}
        for cell in dict.fromkeys(texts):
            text = cell.strip()
            try:
                known[cell] = None if text in _NOT_APPLICABLE else read(text)
            except ValueError as error:
                raise self.error_at(texts.index(cell), f"{column} {text[:40]!r} {error}") from None
        return [known[cell] for cell in texts]


def csv_table(name: str, text: str, is_header: Callable[[set[str]], bool]) -> Table | None:
    """Read a CSV file, with any separator that a spreadsheet may use. None if none of its first lines is a header."""
    lines = io.StringIO(text, newline=None)
    for number, line in enumerate(islice(lines, _LINES_ABOVE_HEADER), 1):
        for separator in ",;\t":
            header = [_column_name(cell) for cell in line[:_MAX_HEADER_CHARS].split(separator)]
            if is_header(set(header)):
                return _read_csv_rows(name, header, number, lines, separator)
    return None


def pages_in(name: str, text: str) -> Iterator[Page]:
    """The pages in a JSON file, which holds one, a list of them, or several in a row."""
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


def rows_of_buckets(name: str, page: Page) -> list[FlatRow]:
    """A row for each result, with its bucket's times. An empty bucket has a row too, as in the CSV downloads."""
    rows = []
    for number, bucket in enumerate(page["data"], 1):
        results = bucket.get("results", bucket.get("result"))
        if not isinstance(results, list) or not all(isinstance(result, dict) for result in results):
            raise BadInput(f"{name}: bucket {number} has no list of results.")
        times = flattened({key: value for key, value in bucket.items() if key.startswith(("start", "end"))})
        rows += [flattened(result) | times for result in results] or [times]
    return rows


def flattened(item: Mapping[str, Any], prefix: str = "", depth: int = 0) -> FlatRow:
    """`{"amount": {"value": 1}}` becomes `{"amount_value": "1"}`."""
    row: FlatRow = {}
    for key, value in item.items():
        if isinstance(value, dict) and depth < _MAX_DEPTH:
            row |= flattened(value, f"{prefix}{key}_", depth + 1)
        elif isinstance(value, float):
            row[prefix + key] = f"{value:.17e}"  # so that the point cannot be taken for a thousands mark
        else:
            row[prefix + key] = "" if value is None else "…" if isinstance(value, list | dict) else str(value)
    return row


def json_table(name: str, rows: list[FlatRow]) -> Table:
    positions = list(range(1, len(rows) + 1))
    return Table(name, set().union(*rows), positions, lambda column: [row.get(column, "") for row in rows], "result")


def _column_name(cell: str) -> str:
    return "_".join(re.findall(r"[a-z0-9]+", cell.lower()))


def _read_csv_rows(name: str, header: list[str], header_line: int, lines: io.StringIO, separator: str) -> Table:
    if repeated := next((column for column in header if column and header.count(column) > 1), None):
        raise BadInput(f"{name} has two columns named {repeated}.")
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    rows: list[list[str]] = []
    positions, width = [], len(header)
    try:
        for row in reader:
            position = header_line + reader.line_num
            first = next((cell for cell in map(str.strip, row) if cell), None)
            if first is None or first.startswith("```") or _is_total(first, row):
                continue
            if any(map(str.strip, row[width:])):
                raise BadInput(f"{name}, line {position}: the row has more cells than the header has names.")
            if row[0].strip().lower() == header[0] != "":
                raise BadInput(f"{name}, line {position}: a second header. Give each download as a file of its own.")
            if len(rows) == MAX_ROWS:
                raise BadInput(f"{name} has more than {MAX_ROWS:,} rows. Export a shorter period.")
            rows.append(row)
            positions.append(position)
    except csv.Error as error:
        raise BadInput(f"{name}, line {header_line + reader.line_num}: the CSV is broken ({error}).") from None
    # Excel may leave out empty cells at the end of a row, but it does end the last line.
    if rows and len(rows[-1]) < len(rows[0]) and not lines.getvalue().endswith("\n"):
        raise BadInput(f"{name}, line {positions[-1]}: the file is cut off. Download it again.")

    def cells(column: str) -> list[str]:
        at = header.index(column)
        return [row[at] if at < len(row) else "" for row in rows]

    return Table(name, header, positions, cells, "line")


def _is_total(first_cell: str, row: list[str]) -> bool:
    """True for a row of totals that a user has added. A key may be named Total too, but then its row has a date."""
    return bool(_TOTAL.fullmatch(first_cell)) and not any(re.search(r"\d[-/.]\d+[-/.]\d", cell) for cell in row)


def _is_page(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("data"), list)


def _parse_count(text: str) -> int:
    """A count has no fraction, so 1.234 and 1,234 are both above a thousand."""
    if len(text) < 16 and text.isdecimal():
        return int(text)
    bare = _undecorated(text)
    value = _parse_number(bare, _decimal_mark(bare) or ("." if "," in bare else ","))
    if value < 0 or not value.is_integer():
        raise ValueError("is not a count")
    return int(value)


def _parse_amount(text: str, decimal_mark: str | None) -> float:
    """`decimal_mark` is the column's, and decides where the text alone could be read either way."""
    if decimal_mark != "," and _PLAIN_NUMBER.fullmatch(text):
        return _parse_number(text, ".")
    if _OTHER_CURRENCY.search(text):
        raise ValueError("is in another currency, and the ledger counts in US dollars")
    bare = _undecorated(text)
    mark = _decimal_mark(bare) or decimal_mark
    if mark is None and "," in bare:
        raise ValueError("could have a decimal comma or a thousands comma. Save it without thousands separators")
    return _parse_number(bare, mark or ".")


def _decimal_mark_of(texts: list[str]) -> str | None:
    return next(filter(None, (_decimal_mark(_undecorated(text)) for text in texts)), None)


def _undecorated(text: str) -> str:
    bare = _DECORATION.sub("", unicodedata.normalize("NFKC", text)).replace("\u2212", "-")
    return f"-{bare[1:-1]}" if bare.startswith("(") and bare.endswith(")") else bare


def _decimal_mark(bare: str) -> str | None:
    """The decimal mark that a number shows, or None if it has no mark or could be read either way."""
    last = max(bare.rfind("."), bare.rfind(","))
    if last < 0 or _AMBIGUOUS_NUMBER.fullmatch(bare):
        return None
    mark = bare[last]
    return mark if bare.count(mark) == 1 else ".,".replace(mark, "")


def _parse_number(bare: str, decimal_mark: str) -> float:
    whole, _, fraction = bare.partition(decimal_mark)
    thousands_mark = "," if decimal_mark == "." else "."
    if thousands_mark in whole and _GROUPED[thousands_mark].fullmatch(whole):
        whole = whole.replace(thousands_mark, "")
    plain = f"{whole}.{fraction}" if fraction else whole
    if not _PLAIN_NUMBER.fullmatch(plain):
        raise ValueError("is not a number")
    if abs(value := float(plain)) >= _MAX_NUMBER:
        raise ValueError("is too large")
    return value


def _parse_time(text: str, *, day_first: bool | None = None) -> int:
    if text.replace(",", "").replace(".", "").replace(" ", "").isdecimal() and not _DATE.fullmatch(text):
        number = _parse_amount(text, None)
        seconds = number if number > 10**6 else round((number - _SPREADSHEET_EPOCH) * DAY)
    else:
        try:
            when = datetime.fromisoformat(text)
        except ValueError:
            when = _parse_local_time(text.lower(), day_first)
        seconds = (when if when.tzinfo else when.replace(tzinfo=UTC)).timestamp()
    if not _EARLIEST <= seconds < _LATEST:
        raise ValueError("is not a date from 2015 to 2099")
    return int(seconds)


def _day_comes_first(texts: Iterable[str]) -> tuple[bool | None, bool]:
    """Whether dates like 1/2/2026 have the day first (None if that cannot be told), and whether that is certain."""
    doubtful = {found[0]: (int(found[1]), int(found[2])) for found in map(_AMBIGUOUS_DATE.match, texts) if found}
    if any(first > 12 for first, _ in doubtful.values()):
        return True, True
    if any(second > 12 for _, second in doubtful.values()) or all(a == b for a, b in doubtful.values()):
        return False, True
    plausible = []  # read the wrong way round, the days of one month become one day in each month
    for order in (True, False):
        with suppress(ValueError):
            times = [_parse_time(text, day_first=order) for text in doubtful]
            plausible += [order] if max(times) - min(times) < _SHORTEST_MONTH else []
    return plausible[0] if len(plausible) == 1 else None, False


def _parse_local_time(text: str, day_first: bool | None) -> datetime:
    if not (found := _DATE.fullmatch(text)):
        raise ValueError("is not a date such as 2026-12-25")
    first, separator, second, third, hour, minute, seconds, half = found.groups()
    if len(first) == 4 and first.isdecimal():
        year, month, day = first, second, third
    elif second.isalpha() or (first.isdecimal() and (separator == "." or day_first)):
        day, month, year = first, second, third
    elif first.isalpha() or day_first is not None:
        month, day, year = first, second, third
    else:
        raise ValueError("could have the day or the month first. Save the dates as 2026-12-25, or use the download")
    try:
        return datetime(
            int(year) + (2000 if len(year) == 2 else 0),
            _MONTHS.index(month[:3]) + 1 if month.isalpha() else int(month),
            int(day),
            int(hour) % 12 + (12 if half == "pm" else 0) if half else int(hour or 0),
            int(minute or 0),
            int(seconds or 0),
            tzinfo=UTC,
        )
    except ValueError:
        raise ValueError("is not a date such as 2026-12-25") from None
