"""What a provider has charged, request by request. The rates are typed in from the providers' price pages."""

import csv
import io
from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

from tests.support.provider import Usage

KINDS = ("input", "cache_read", "cache_write", "output")
USD_PER_MILLION = {
    "gpt-5-2025-08-07": ("1.25", "0.125", "0", "10"),
    "gpt-5-mini-2025-08-07": ("0.25", "0.025", "0", "2"),
    "gpt-4.1-mini-2025-04-14": ("0.4", "0.1", "0", "1.6"),
    "text-embedding-3-small": ("0.02", "0", "0", "0"),
    "claude-sonnet-4-5-20250929": ("3", "0.3", "3.75", "15"),
    "claude-haiku-4-5-20251001": ("1", "0.1", "1.25", "5"),
    "anthropic/claude-haiku-4.5": ("1", "0.1", "1.25", "5"),
    "openai/gpt-5-mini": ("0.25", "0.025", "0", "2"),
}
USD_PER_SEARCH = Decimal("0.01")


@dataclass(frozen=True)
class Request:
    when: datetime
    seller: str
    model: str
    usage: Usage
    id: str | None = None
    searches: int = 0
    owner: str = "shop"
    """The request's project or workspace, which has one key."""
    share: Decimal = Decimal(1)
    """The share of the list price that was charged."""
    output_share: Decimal | None = None
    """The same for the output, if it differs."""
    product: str = "messages_api"
    """Anthropic's product. With OpenAI, "decisions" stands for that endpoint."""

    @property
    def day(self):
        return self.when.date()

    def tokens(self, kind):
        read, written = self.usage.cached_input_tokens, self.usage.cache_write_tokens
        return (self.usage.input_tokens - read - written, read, written, self.usage.output_tokens)[KINDS.index(kind)]

    def usd(self, kind=None):
        if kind is None:
            return sum(map(self.usd, (*KINDS, "searches")))
        if kind == "searches":
            return self.searches * USD_PER_SEARCH * self.share
        share = self.output_share if kind == "output" and self.output_share else self.share
        return self.tokens(kind) * Decimal(USD_PER_MILLION[self.model][KINDS.index(kind)]) * share / 10**6


class Requests(list):
    def tokens(self, *kinds):
        return sum(one.tokens(kind) for one in self for kind in kinds)

    def usd(self, kind=None):
        return sum(one.usd(kind) for one in self)

    @property
    def input_tokens(self):
        return self.tokens("input", "cache_read", "cache_write")

    @property
    def searches(self):
        return sum(one.searches for one in self)

    def of(self, **wanted):
        return Requests(one for one in self if all(getattr(one, name) == value for name, value in wanted.items()))

    def by(self, *names):
        """Group the requests by these fields, as pairs of each group's first request and the group."""
        groups = defaultdict(Requests)
        for one in self:
            groups[tuple(getattr(one, name) for name in names)].append(one)
        return [(group[0], group) for _, group in sorted(groups.items())]


def days_from(first: date, count: int):
    return [first + timedelta(days=number) for number in range(count)]


def midnight(day: date):
    return datetime.combine(day, time(), UTC)


def as_csv(header: str, rows):
    """Write only the columns in `header`, as the downloads of that header's time did."""
    text = io.StringIO()
    writer = csv.DictWriter(text, header.split(","), extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()
