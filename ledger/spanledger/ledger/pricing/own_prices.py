"""The user's own prices: the calls that each entry covers, what they cost, and finding the entries for a call."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from typing import NamedTuple

from spanledger.ledger.model_names import model_name
from spanledger.ledger.pricing.catalogue import Listing
from spanledger.ledger.pricing.terms import STANDARD_TIER, Sale

GLOBAL_REGION = "global"
NO_PROVIDER = "unknown"
"""The provider in an entry for the calls that name none."""
LISTED = "listed"

NAME_FIELDS = 5
"""How many of a coverage's first fields are names."""

_NS_PER_DAY = 86_400 * 10**9
_EPOCH = date(1970, 1, 1)


class Coverage(NamedTuple):
    """The calls that an entry is for. None covers all. Names are lower case, days UTC, and `until` is excluded."""

    model: str | None = None
    provider: str | None = None
    host: str | None = None
    tier: str | None = None
    region: str | None = None
    above: int | None = None
    """The count of input tokens that a call must exceed."""
    since: date | None = None
    until: date | None = None

    @property
    def is_only_a_name(self) -> bool:
        return self == Coverage(self.model)

    @property
    def rank(self) -> tuple[int, ...]:
        """The order of precedence. Where several entries cover a call, the lowest applies."""
        unsaid = (part is None for part in (self.model, self.tier, self.region, self.host, self.provider))
        return (
            *unsaid,
            -(self.above or 0),
            -(self.since or date.min).toordinal(),
            (self.until or date.max).toordinal(),
        )

    def holds_on(self, day: date) -> bool:
        return (self.since or date.min) <= day < (self.until or date.max)

    def overlaps(self, other: "Coverage") -> bool:
        """Whether one call could be covered by both, under the same name."""
        first_day = max(self.since or date.min, other.since or date.min)
        names_agree = all(
            None in pair or pair[0] == pair[1] for pair in zip(self[:NAME_FIELDS], other[:NAME_FIELDS], strict=True)
        )
        return names_agree and self.holds_on(first_day) and other.holds_on(first_day)

    def __str__(self) -> str:
        words = ("at", "on the host", "at the tier", "in the region", "with input above", "from", "until")
        limits = [f"{word} {_printable(str(part))}" for word, part in zip(words, self[1:], strict=True) if part]
        return " ".join(["every model" if self.model is None else _printable(self.model), *limits])


@dataclass(frozen=True)
class OwnPrice:
    """One of the user's entries. It has rates, or else any of the other fields."""

    covers: Coverage
    rates: Mapping[str, Decimal] | None = field(default=None, hash=False)
    """The rates are empty for a free model."""
    discount_pct: Decimal | None = None
    same_as: str | None = None
    fees: Mapping[str, Decimal] = field(default_factory=dict, hash=False)
    """Single rates that are added to the price that a call otherwise has."""
    is_listed: bool = False
    """The user confirms the rates that would be assumed. This changes no price."""

    @property
    def sets_the_price(self) -> bool:
        return self.rates is not None or self.discount_pct is not None or self.same_as is not None

    @property
    def price(self) -> str:
        if self.rates is not None:
            return rates_in_words(self.rates)
        parts = (
            self.is_listed and "the assumed rates are right",
            self.same_as and f"priced as {_printable(self.same_as)}",
            self.discount_pct is not None and f"{plain_number(self.discount_pct)}% off the list",
            self.fees and f"with {rates_in_words(self.fees)}",
        )
        return ", ".join(map(str, filter(None, parts)))

    def __str__(self) -> str:
        return f"{self.covers}: {self.price}"


class OwnPrices:
    def __init__(self, entries: Sequence[OwnPrice]) -> None:
        self._by_model: dict[str | None, list[OwnPrice]] = defaultdict(list)
        for entry in entries:
            self._by_model[entry.covers.model].append(entry)
        changes = {day for entry in entries for day in (entry.covers.since, entry.covers.until) if day}
        self._least_sizes = sorted({0, *(entry.covers.above + 1 for entry in entries if entry.covers.above)})
        self._first_days = [date.min, *sorted(changes)]
        self._changes_ns = [first_ns_of(day) for day in self._first_days[1:]]

    def size_of(self, input_tokens: int) -> int:
        """Returns the least count of input tokens that the same entries cover as this one."""
        return self._least_sizes[bisect_right(self._least_sizes, input_tokens) - 1]

    def period_of(self, time_ns: int) -> date:
        """Returns the first day of the stretch around a time in which no entry begins or ends."""
        return self._first_days[bisect_right(self._changes_ns, time_ns)]

    def for_models(self, models: Iterable[str]) -> list[OwnPrice]:
        """Returns the entries for these models, whatever else they are limited to. The fullest spelling comes first."""
        spellings = (one for model in models for one in model_name(model).spellings)
        return [entry for name in dict.fromkeys(spellings) for entry in self._by_model.get(name, ())]

    def covering(
        self, models: Iterable[str], sale: Sale, listing: Listing | None, day: date, size: int
    ) -> list[OwnPrice]:
        """Returns the entries that cover a call, in order of precedence."""
        seller, vendor = sale.seller or NO_PROVIDER, _vendor(sale, listing)
        found = [entry for entry in self.for_models(models) if entry.covers.provider in (None, seller, vendor)]
        for entry in self._by_model.get(None, ()):
            if entry.covers.provider in (None, vendor) or (entry.covers.provider == seller != "openai"):
                found.append(entry)
        found = [entry for entry in found if _admits(entry.covers, sale, day) and size > (entry.covers.above or -1)]
        return sorted(found, key=lambda entry: entry.covers.rank)


def first_ns_of(day: date) -> int:
    return (day - _EPOCH).days * _NS_PER_DAY


def rates_in_words(rates: Mapping[str, Decimal] | Mapping[str, float]) -> str:
    of_tokens = [
        f"${plain_number(usd)} {name.removesuffix('_mtok').replace('_', ' ')}"
        for name, usd in rates.items()
        if name.endswith("_mtok")
    ]
    others = [f"${plain_number(usd)} {_unit(name)}" for name, usd in rates.items() if not name.endswith("_mtok")]
    return "; ".join([f"{', '.join(of_tokens)} per million tokens", *others] if of_tokens else others) or "free"


def plain_number(number: float | Decimal) -> str:
    """Formats a number with no exponent and no trailing zeros."""
    return f"{Decimal(f'{float(number):.10g}'):f}"


def _unit(rate: str) -> str:
    return f"per thousand {rate.removesuffix('_kcount').replace('_', ' ')}" if rate.endswith("_kcount") else rate


def _printable(name: str) -> str:
    return name if name.isprintable() else ascii(name)


def _vendor(sale: Sale, listing: Listing | None) -> str | None:
    """Returns the provider whose list prices the call. Any OpenAI-compatible client says that it calls OpenAI."""
    is_unknown = sale.seller == "openai" or not (sale.host_of or sale.named)
    return listing.provider.id if listing and is_unknown else sale.seller


def _admits(covers: Coverage, sale: Sale, day: date) -> bool:
    return (
        covers.holds_on(day)
        and covers.tier in (None, sale.tier or STANDARD_TIER)
        and covers.region in (None, sale.region or GLOBAL_REGION)
        and (covers.host is None or covers.host.strip("[]") == sale.terms.host)
    )
