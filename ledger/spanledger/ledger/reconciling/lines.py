"""The types that every provider's export is read into. Times are Unix seconds."""

import re
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Literal, Self, get_args

from msgspec import Struct
from msgspec.structs import astuple

from spanledger.ledger.figures import total

DAY = 86_400
TOKEN_COUNTS = ("input_tokens", "output_tokens", "cached_input_tokens", "cache_write_tokens")

Interval = tuple[int, int]
"""A start and an end. The end is not included."""
TokenKind = Literal["input", "output", "cache_read", "cache_write"]
"""Here `input` is what was neither read from the cache nor written to it."""
TOKEN_KINDS: tuple[TokenKind, ...] = get_args(TokenKind)
ChargeKind = Literal["model", "web_search", "file_search", "code_execution", "untraced", "unknown"]
"""What a line is for. `untraced` is a charge that no span could carry, such as storage."""

# The kinds of report. OpenAI has further ones, such as "completions", in place of USAGE.
COST = "cost"
USAGE = "usage"
DECISIONS = "decisions"
"""OpenAI's report of further calls to the models that its completions are about."""
ACTIVITY = "activity"
"""A report with both usage and costs."""
IDLE = "idle"
"""A file with no activity, which does not say what it is a report of."""
WHOLE_GROUP = "group"
"""The label that tells a row from all others of the same time, in an export with `pages_by_row`."""

_CACHED = re.compile(r"(?<!un)(?<!no.)(?<!no[nt].)cache")  # not as in "uncached" or "input_no_cache"


class Amounts(Struct, gc=False):
    """Usage and cost, where None means not stated. The cache counts are part of the input."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_input_tokens: int | None = None
    cache_write_tokens: int | None = None
    calls: int | None = None
    searches: int | None = None
    cost_usd: float | None = None

    def __add__(self, other: Self) -> "Amounts":
        return Amounts(*map(total, astuple(self), astuple(other)))

    def __neg__(self) -> "Amounts":
        return Amounts(*(value and -value for value in astuple(self)))

    @property
    def tokens(self) -> int:
        return (self.input_tokens or 0) + (self.output_tokens or 0)

    @property
    def is_empty(self) -> bool:
        return not (self.tokens or self.calls or self.searches or round(self.cost_usd or 0, 9))

    def tokens_by_kind(self) -> dict[TokenKind, int]:
        read, written = self.cached_input_tokens or 0, self.cache_write_tokens or 0
        plain = (self.input_tokens or 0) - read - written
        return {"input": plain, "output": self.output_tokens or 0, "cache_read": read, "cache_write": written}


def sum_amounts(parts: Iterable[Amounts]) -> Amounts:
    return Amounts(*(total(*column) for column in zip(*map(astuple, parts), strict=True)))


class Line(Struct, gc=False):
    """One row of an export."""

    start: int
    end: int
    amounts: Amounts
    model: str | None = None
    """The export's own spelling. A line whose charge is `model` but which names none stands for all models."""
    charge: ChargeKind = "model"
    item: str | None = None
    """The export's words for a charge that is not a model's."""
    token_kind: TokenKind | None = None
    tier: str | None = None
    rounding: float = 0.0
    """How many dollars the true cost may lie from the stated one."""
    request_id: str | None = None
    labels: Mapping[str, str] = {}
    """The other columns that the export is grouped by, such as project and key, with their values in lower case."""
    premium: str | None = None
    """The region or the speed, if it may have a rate of its own."""
    is_long_context: bool = False
    has_long_writes: bool = False
    """True if the line has cache writes with a longer lifetime than the usual one, which cost more."""
    hour_writes: int | None = None
    """How many of a usage line's cache writes were for an hour."""


class Export(Struct):
    """One file, or one fetched report."""

    name: str
    provider: str
    format: str
    """The format's name, as it is shown to the user."""
    report: str
    """The kind of report, such as `COST`. Two exports of one kind repeat each other where they overlap."""
    lines: list[Line]
    covers: Interval | None
    label_names: tuple[str, ...] = ()
    """The labels that at least one line has."""
    has_more: bool = False
    pages_by_row: bool = False
    """True if a page may end in the middle of a time bucket."""
    refreshed_at: int | None = None
    notes: tuple[str, ...] = ()


def day_around(time: int) -> Interval:
    return time // DAY * DAY, time // DAY * DAY + DAY


def extent(intervals: list[Interval]) -> Interval | None:
    return (min(intervals)[0], max(end for _, end in intervals)) if intervals else None


def days_of(interval: Interval | None) -> range:
    """The days that the interval touches, numbered from 1970-01-01."""
    return (
        range(interval[0] // DAY, (interval[1] - 1) // DAY + 1) if interval and interval[0] < interval[1] else range(0)
    )


def datetime_of(time: int) -> datetime:
    return datetime.fromtimestamp(time, UTC)


def token_kind_in(words: str | None) -> TokenKind | None:
    words = (words or "").lower()
    if "write" in words or "creation" in words:
        return "cache_write"
    if _CACHED.search(words):
        return "cache_read"
    return "input" if "input" in words else "output" if "output" in words else None
