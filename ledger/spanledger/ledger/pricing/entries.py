"""One of the user's own prices: the calls that it covers, and what they cost."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from typing import NamedTuple

STANDARD_TIER = "standard"


class Coverage(NamedTuple):
    """Names are in lower case, and None covers all. Days are in UTC, and `until` is not included."""

    model: str | None = None
    provider: str | None = None
    host: str | None = None
    tier: str | None = None
    since: date | None = None
    until: date | None = None

    @property
    def is_only_a_name(self) -> bool:
        return self == Coverage(self.model)

    @property
    def rank(self) -> tuple[int, ...]:
        """Where several entries cover a call, the lowest applies."""
        unsaid = (part is None for part in (self.model, self.tier, self.host, self.provider))
        return (*unsaid, -(self.since or date.min).toordinal(), (self.until or date.max).toordinal())

    def holds_on(self, day: date) -> bool:
        return (self.since or date.min) <= day < (self.until or date.max)

    def meets(self, other: "Coverage") -> bool:
        """Whether one call could be covered by both, under the same name."""
        first_day = max(self.since or date.min, other.since or date.min)
        names_agree = all(None in pair or pair[0] == pair[1] for pair in zip(self[:4], other[:4], strict=True))
        return names_agree and self.holds_on(first_day) and other.holds_on(first_day)

    def __str__(self) -> str:
        words = ("at", "on the host", "at the tier", "from", "until")
        limits = [f"{word} {_printable(str(part))}" for word, part in zip(words, self[1:], strict=True) if part]
        return " ".join(["every model" if self.model is None else _printable(self.model), *limits])


@dataclass(frozen=True)
class OwnPrice:
    """It has either rates, or a discount, a real model or both."""

    covers: Coverage
    rates: Mapping[str, Decimal] | None = field(default=None, hash=False)
    """A free model's are empty."""
    discount_pct: Decimal | None = None
    same_as: str | None = None

    @property
    def price(self) -> str:
        if self.rates is not None:
            return rates_in_words(self.rates)
        parts = [f"priced as {_printable(self.same_as)}"] if self.same_as else []
        return ", ".join(parts if self.discount_pct is None else [*parts, f"{plain(self.discount_pct)}% off the list"])

    def __str__(self) -> str:
        return f"{self.covers}: {self.price}"


def rates_in_words(rates: Mapping[str, Decimal] | Mapping[str, float]) -> str:
    of_tokens = [
        f"${plain(usd)} {name.removesuffix('_mtok').replace('_', ' ')}"
        for name, usd in rates.items()
        if name.endswith("_mtok")
    ]
    others = [f"${plain(usd)} {_unit(name)}" for name, usd in rates.items() if not name.endswith("_mtok")]
    return "; ".join([f"{', '.join(of_tokens)} per million tokens", *others] if of_tokens else others) or "free"


def _unit(rate: str) -> str:
    return f"per thousand {rate.removesuffix('_kcount').replace('_', ' ')}" if rate.endswith("_kcount") else rate


def plain(number: float | Decimal) -> str:
    """With no exponent and no trailing zeros."""
    return f"{Decimal(f'{float(number):.10g}'):f}"


def _printable(name: str) -> str:
    return name if name.isprintable() else ascii(name)
