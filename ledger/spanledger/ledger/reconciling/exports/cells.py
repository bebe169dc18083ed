"""Numbers and times as providers write them, and as spreadsheets write them again. A time without a zone is UTC."""

import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime

from spanledger.ledger.reconciling.lines import DAY

MAX_SIZE = 10**15

_PLAIN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_DECORATION = re.compile(r"[\s'\u2019]|US\$|\$|USD", re.IGNORECASE)
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in ".,"}
_EITHER_WAY = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_OTHER_CURRENCY = re.compile(r"[€£¥₹₩]|\b(EUR|GBP|JPY|CHF|CAD|AUD|INR)\b")

EARLIEST, LATEST = 1_420_070_400, 4_102_444_800  # the years 2015 to 2099
SPREADSHEET_EPOCH = 25_569  # a spreadsheet's number for 1970-01-01
SHORTEST_MONTH = 28 * DAY

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_DATE = re.compile(
    r"(\d{1,4}|[a-z]{3,9})([-/. ]) ?(\d{1,2}|[a-z]{3,9})[-/.,]? ?(?<!\d)(\d{1,4})"
    r"(?:,?[ t](\d{1,2}):(\d\d)(?::(\d\d)(?:[.,]\d+)?)?\s?([ap]m)?)?(?: ?(?:z|utc))?"
)
_EITHER_ORDER = re.compile(r"(\d{1,2})[-/](\d{1,2})[-/]\d{2,4}\b")


def count(text: str) -> int:
    """A count has no fraction, so 1.234 and 1,234 are both above a thousand."""
    if len(text) < 16 and text.isdecimal():
        return int(text)
    bare = _bare(text)
    value = _read(bare, _decimal_mark(bare) or ("." if "," in bare else ","))
    if value < 0 or not value.is_integer():
        raise ValueError("is not a count")
    return int(value)


def amount(text: str, decimal_mark: str | None) -> float:
    """`decimal_mark` is that of the column, where another of its values shows it."""
    if decimal_mark != "," and _PLAIN.fullmatch(text):
        return _read(text, ".")
    if _OTHER_CURRENCY.search(text):
        raise ValueError("is in another currency, and the ledger counts in US dollars")
    bare = _bare(text)
    mark = _decimal_mark(bare) or decimal_mark
    if mark is None and "," in bare:
        raise ValueError("could have a decimal comma or a thousands comma. Save it without thousands separators")
    return _read(bare, mark or ".")


def decimal_mark_of(texts: list[str]) -> str | None:
    return next(filter(None, (_decimal_mark(_bare(text)) for text in texts)), None)


def _bare(text: str) -> str:
    bare = _DECORATION.sub("", unicodedata.normalize("NFKC", text)).replace("\u2212", "-")
    return f"-{bare[1:-1]}" if bare.startswith("(") and bare.endswith(")") else bare


def _decimal_mark(bare: str) -> str | None:
    last = max(bare.rfind("."), bare.rfind(","))
    if last < 0 or _EITHER_WAY.fullmatch(bare):
        return None
    mark = bare[last]
    return mark if bare.count(mark) == 1 else ".,".replace(mark, "")


def _read(bare: str, decimal_mark: str) -> float:
    whole, _, fraction = bare.partition(decimal_mark)
    thousands_mark = "," if decimal_mark == "." else "."
    if thousands_mark in whole and _GROUPED[thousands_mark].fullmatch(whole):
        whole = whole.replace(thousands_mark, "")
    plain = f"{whole}.{fraction}" if fraction else whole
    if not _PLAIN.fullmatch(plain):
        raise ValueError("is not a number")
    if abs(value := float(plain)) >= MAX_SIZE:
        raise ValueError("is too large")
    return value


def moment(text: str, *, day_first: bool | None = None) -> int:
    if text.replace(",", "").replace(".", "").replace(" ", "").isdecimal() and not _DATE.fullmatch(text):
        number = amount(text, None)
        seconds = number if number > 10**6 else round((number - SPREADSHEET_EPOCH) * DAY)
    else:
        try:
            when = datetime.fromisoformat(text)
        except ValueError:
            when = _local_form(text.lower(), day_first)
        seconds = (when if when.tzinfo else when.replace(tzinfo=UTC)).timestamp()
    if not EARLIEST <= seconds < LATEST:
        raise ValueError("is not a date from 2015 to 2099")
    return int(seconds)


def day_comes_first(texts: Iterable[str]) -> tuple[bool | None, bool]:
    """Of a column of dates like 1/2/2026: the order, if it can be told, and whether that is certain."""
    doubtful = {found[0]: (int(found[1]), int(found[2])) for found in map(_EITHER_ORDER.match, texts) if found}
    if any(first > 12 for first, _ in doubtful.values()):
        return True, True
    if any(second > 12 for _, second in doubtful.values()) or all(a == b for a, b in doubtful.values()):
        return False, True
    plausible = []  # read the wrong way round, the days of one month become one day in each month
    for order in (True, False):
        with suppress(ValueError):
            times = [moment(text, day_first=order) for text in doubtful]
            plausible += [order] if max(times) - min(times) < SHORTEST_MONTH else []
    return plausible[0] if len(plausible) == 1 else None, False


def _local_form(text: str, day_first: bool | None) -> datetime:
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
