"""Parameters as users type them, checked once for Python, HTTP and the terminal."""

import ipaddress
import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from typing import NamedTuple

from spanledger.ledger.errors import BadInput

MAX_LIMIT = 500
MAX_OFFSET = 2**31 - 1
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
CLOCK_SKEW = timedelta(minutes=5)

Moment = datetime | date | str

_NAMED_DAYS: dict[str, Callable[[date], date]] = {
    "today": lambda today: today,
    "yesterday": lambda today: today - timedelta(days=1),
    "this-week": lambda today: today - timedelta(days=today.weekday()),
    "last-week": lambda today: today - timedelta(days=today.weekday() + 7),
    "this-month": lambda today: today.replace(day=1),
    "last-month": lambda today: (today - timedelta(days=today.day)).replace(day=1),
}
_MOMENTS = (
    "a date such as 2026-12, 2026-12-25 or 2026-12-25T08:00Z, an age such as 30m, 12h, 7d or 2w, "
    f"or one of {', '.join(_NAMED_DAYS)}"
)
_MONTH = re.compile(r"\d{4}-\d\d")
_UNITS = {"m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_AGO = re.compile(r"(\d{1,9}) ?([mhdwHDW])")  # M could be a month

_FORMATS = {"hour": "%Y-%m-%dT%H:00Z", "day": "%Y-%m-%d", "month": "%Y-%m"}
_LONGEST = {"hour": timedelta(hours=1), "day": timedelta(days=1), "month": timedelta(days=31)}


@dataclass(frozen=True)
class Paging:
    limit: int
    offset: int

    def __post_init__(self) -> None:
        if not 1 <= self.limit <= MAX_LIMIT:
            raise BadInput(f"limit must be from 1 to {MAX_LIMIT}, not {self.limit}.")
        if not 0 <= self.offset <= MAX_OFFSET:
            raise BadInput(f"offset must be from 0 to {MAX_OFFSET:,}, not {self.offset}.")


class Period(NamedTuple):
    since: datetime | None = None
    until: datetime | None = None
    end: datetime | None = None
    """Where the period really ends: at `until`, or where a relative `since` implies."""


def check_choice(name: str, value: str | None, choices: Collection[str]) -> None:
    if value is not None and value not in choices:
        raise BadInput(f"{name} must be one of {', '.join(choices)}, not {value!r}.")


def moment(value: Moment | None, name: str) -> datetime | None:
    """Reads a time. A month or a date means its start, a time without a zone means UTC, and `7d` is seven days ago."""
    if value is None:
        return None
    try:
        parsed = _typed(value.strip()) if isinstance(value, str) else value
        parsed = parsed if isinstance(parsed, datetime) else datetime.combine(parsed, time())
        return parsed.astimezone(UTC) if parsed.tzinfo else parsed.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise BadInput(f"{name} must be {_MOMENTS}, not {value!r}.") from None


def _typed(text: str) -> datetime:
    return _relative(text) or datetime.fromisoformat(f"{text}-01" if _MONTH.fullmatch(text) else text)


def named_day(text: str) -> date | None:
    """The day on which `today`, `last-month` and the like begin. A week begins on Monday."""
    start_of = _NAMED_DAYS.get(text.lower().replace(" ", "-"))
    return start_of(_this_minute().date()) if start_of else None


def _relative(text: str) -> datetime | None:
    now = _this_minute()  # the ledger's sums are no finer, so every way to a total then cuts at the same calls
    if day := named_day(text):
        return datetime.combine(day, time(), UTC)
    found = _AGO.fullmatch(text)
    return now - timedelta(**{_UNITS[found[2].lower()]: int(found[1])}) if found else None


def _this_minute() -> datetime:
    return datetime.now(UTC).replace(second=0, microsecond=0)


def period_of(since: Moment | None, until: Moment | None) -> Period:
    """Reads a period. One that is counted back from now ends now, so a span dated in the future is not recent."""
    start, end = moment(since, "since"), moment(until, "until")
    if start and end and start >= end:
        raise BadInput("since must be earlier than until, which is not included.")
    if end or not (isinstance(since, str) and _relative(since.strip())):
        return Period(start, end, end)
    midnight = datetime.combine(_this_minute().date() + timedelta(days=1), time(), UTC)
    return Period(start, None, midnight if named_day(since.strip()) else latest_plausible_time())


def fixed_period(since: str | None, until: str | None, *, with_this_minute: bool = False) -> dict[str, str | None]:
    """A period in words that mean the same whenever they are read. One that ends now ends on a whole minute."""
    period = period_of(since, until)
    end = period.until
    if period.since and period.end and not end:
        end = max(_this_minute() + timedelta(minutes=with_this_minute), period.since + timedelta(minutes=1))
    return {"since": _spelt(period.since), "until": _spelt(end)}


def _spelt(when: datetime | None) -> str | None:
    if when is None:
        return None
    if when.time() == time():
        return when.date().isoformat()
    return f"{when.replace(tzinfo=None).isoformat().removesuffix(':00')}Z"


def latest_plausible_time() -> datetime:
    """The latest time that can be true. A span that is dated later comes from a wrong clock."""
    return _this_minute() + CLOCK_SKEW


def cut_off(value: str | None, name: str) -> datetime | None:
    """Reads the time before which to delete. It refuses `6m`, which could be taken for minutes and mean months."""
    if value and re.fullmatch(r"\s*\d+\s*m\s*", value, re.IGNORECASE):
        raise BadInput(f"{name} takes hours, days or weeks, as in 90d. {value!r} could mean minutes or months.")
    return moment(value, name)


def to_ns(when: datetime) -> int:
    return min(max((when - EPOCH) // timedelta(microseconds=1) * 1000, 0), 2**63 - 1)


def from_ns(time_ns: int | None) -> datetime | None:
    return None if time_ns is None else EPOCH + timedelta(microseconds=time_ns // 1000)


def percentage(value: float | str | None, name: str) -> float | None:
    return _amount(value, str(value).strip().removesuffix("%"), f"{name} must be a percentage such as 10%")


def dollars(value: float | str | None, name: str) -> float | None:
    return _amount(value, str(value).strip().removeprefix("$"), f"{name} must be an amount of dollars such as 2.50")


def _amount(value: object, text: str, expected: str) -> float | None:
    if value is None:
        return None
    try:
        if math.isfinite(number := float(text)) and number >= 0:
            return number
    except ValueError:
        pass
    raise BadInput(f"{expected}, not {value!r}.")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def period_name(period: str, start_ns: int) -> str:
    """An hour, a day or a month as users read and type it, in UTC."""
    return (EPOCH + timedelta(microseconds=start_ns // 1000)).strftime(_FORMATS[period])


def period_range(period: str, name: str) -> tuple[int, int]:
    """The start and the end of an hour, a day or a month, in nanoseconds."""
    try:
        start = datetime.strptime(name.strip(), _FORMATS[period]).replace(tzinfo=UTC)
        end = start + _LONGEST[period]
    except (ValueError, OverflowError):
        example = datetime(2026, 12, 25, 8, tzinfo=UTC).strftime(_FORMATS[period])
        raise BadInput(f"A filter on {period} looks like {period}={example}, not {period}={name}.") from None
    return to_ns(start), to_ns(end.replace(day=1) if period == "month" else end)
