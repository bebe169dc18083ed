"""Parameters as users type them, checked once for Python, HTTP and the terminal."""

import math
from datetime import UTC, date, datetime, time, timedelta

from spanledger.ledger.errors import BadInput

MAX_LIMIT = 500
MAX_OFFSET = 2**31 - 1
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

Moment = datetime | date | str


def check_page(limit: int, offset: int) -> None:
    if not 1 <= limit <= MAX_LIMIT:
        raise BadInput(f"limit must be from 1 to {MAX_LIMIT}, not {limit}.")
    if not 0 <= offset <= MAX_OFFSET:
        raise BadInput(f"offset must be from 0 to {MAX_OFFSET:,}, not {offset}.")


def moment(value: Moment | None, name: str) -> datetime | None:
    """A date means its start, and a time without a zone means UTC."""
    if value is None:
        return None
    try:
        parsed = datetime.fromisoformat(value.strip()) if isinstance(value, str) else value
        parsed = parsed if isinstance(parsed, datetime) else datetime.combine(parsed, time())
        return parsed.astimezone(UTC) if parsed.tzinfo else parsed.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise BadInput(f"{name} must be a date such as 2026-12-25 or 2026-12-25T08:00Z, not {value!r}.") from None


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
