"""What every export is read into. Times are Unix seconds, and a range leaves out its end."""

import re
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Literal, Self

from msgspec import Struct
from msgspec.structs import astuple

from spanledger.ledger.figures import total

DAY = 86_400
TOKEN_COUNTS = ("input_tokens", "output_tokens", "cached_input_tokens", "cache_write_tokens")

Span = tuple[int, int]
TokenKind = Literal["input", "output", "cache_read", "cache_write"]
"""Here `input` is what was neither read from the cache nor written to it."""
Charge = Literal["model", "web_search", "file_search", "code_execution", "untraced", "unknown"]

COST = "cost"
USAGE = "usage"
ACTIVITY = "activity"
"""Usage and cost in one."""
IDLE = "idle"
"""A file with no activity, which does not say what it is a report of."""
WHOLE_GROUP = "group"
"""The label that tells a row from all others of its time, in an export that `pages_by_row`."""

_CACHED = re.compile(r"(?<!un)(?<!no.)(?<!no[nt].)cache")  # not as in "uncached" or "input_no_cache"


class Amounts(Struct, gc=False):
    """None is not stated. The cache counts are part of the input."""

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
    def is_nothing(self) -> bool:
        return not (self.tokens or self.calls or self.searches or round(self.cost_usd or 0, 9))

    def of_kind(self, kind: TokenKind) -> int:
        read, written = self.cached_input_tokens or 0, self.cache_write_tokens or 0
        plain = (self.input_tokens or 0) - read - written
        return {"input": plain, "output": self.output_tokens or 0, "cache_read": read, "cache_write": written}[kind]


def added(parts: Iterable[Amounts]) -> Amounts:
    return Amounts(*(total(*column) for column in zip(*map(astuple, parts), strict=True)))


class Line(Struct, gc=False):
    start: int
    end: int
    amounts: Amounts
    model: str | None = None
    """As the export writes it. A line of the charge `model` without one stands for all models."""
    charge: Charge = "model"
    item: str | None = None
    """The export's words for a charge that is not a model's."""
    token_kind: TokenKind | None = None
    tier: str | None = None
    rounding: float = 0.0
    """How many dollars the true cost may lie from the stated one."""
    request_id: str | None = None
    labels: Mapping[str, str] = {}
    """Whatever else it is grouped by, such as project and key, in lower case."""


class Export(Struct):
    name: str
    provider: str
    format: str
    """In words for the user."""
    report: str
    """What it is a report of. Two exports of one report repeat each other where they overlap."""
    lines: list[Line]
    covers: Span | None
    label_names: tuple[str, ...] = ()
    """Those that any of its lines has."""
    has_more: bool = False
    pages_by_row: bool = False
    """Its pages may end in the middle of a time bucket."""
    refreshed_at: int | None = None
    notes: tuple[str, ...] = ()


def day_around(time: int) -> Span:
    return time // DAY * DAY, time // DAY * DAY + DAY


def extent(spans: list[Span]) -> Span | None:
    return (min(spans)[0], max(end for _, end in spans)) if spans else None


def days_of(span: Span | None) -> range:
    """Counted from 1970."""
    return range(span[0] // DAY, (span[1] - 1) // DAY + 1) if span and span[0] < span[1] else range(0)


def moment_of(time: int) -> datetime:
    return datetime.fromtimestamp(time, UTC)


def token_kind_in(words: str | None) -> TokenKind | None:
    words = (words or "").lower()
    if "write" in words or "creation" in words:
        return "cache_write"
    if _CACHED.search(words):
        return "cache_read"
    return "input" if "input" in words else "output" if "output" in words else None
