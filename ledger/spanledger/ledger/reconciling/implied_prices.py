"""The prices that a bill proves, where the usage agrees and the money does not.

Each day of each model must show its price by itself, and the price is advised for those days only. A price that was
fitted to anything else would make the money match, and so hide the fault.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from enum import Enum, auto
from typing import NamedTuple

from spanledger.ledger.pricing.rates import RATE_NAMES
from spanledger.ledger.pricing.terms import STANDARD_TIER
from spanledger.ledger.reconciling.bill_parts import BillPart, parts_of
from spanledger.ledger.reconciling.ledger_side import LedgerSide, PriceEntry, worth_of
from spanledger.ledger.reconciling.lines import ACTIVITY, DAY, TOKEN_KINDS, Amounts, Line, TokenKind, datetime_of
from spanledger.ledger.reconciling.verdicts import QUANTITY_SLACK, Judgement, RowComparison

_SLACK = 1e-5  # allows for rounding that no export states
_WIDEST_RANGE = 0.001  # any wider, and two discounts with one decimal would both fit
_LEAST_CHANGE_OF_MIX = 1.05
_SPECIAL_TERMS = ("service_tier", "region", "above_input_tokens")

_Range = tuple[float, float]


class Doubt(Enum):
    """Why a row proves no price."""

    NO_MODEL = auto()
    NO_USAGE = auto()
    NO_COSTS = auto()
    FILES_DIFFER = auto()
    CACHE_LIFETIME = auto()
    AVERAGE = auto()
    PART_OF_DAY = auto()
    PREPAID = auto()
    TIERS = auto()
    ROUNDED = auto()
    NOT_BY_KIND = auto()
    SEVERAL_RATES = auto()
    UNSTEADY = auto()


class ImpliedPrice(NamedTuple):
    rates: dict[str, float]
    """The rates by their keys in a price file. A user's rates replace all of the list's, so searches are included."""
    discount_pct: float | None
    since: int
    until: int
    billed_kinds: tuple[TokenKind, ...]
    """The kinds of token on the bill. Any other rate is the one in force, or follows from the discount."""
    is_from_total: bool = False
    """True if only the day's total shows the price, so that other rates for each kind of token would fit too."""

    @property
    def by_kind(self) -> dict[str, float]:
        return {kind: self.rates[f"{kind}_mtok"] for kind in self.billed_kinds if f"{kind}_mtok" in self.rates}


def implied_prices(
    judgements: Mapping[RowComparison, Judgement], ledger: LedgerSide
) -> dict[RowComparison, ImpliedPrice | Doubt]:
    """What each model's row says about its price, unless the ledger's counts are at fault. Rows are in time order."""
    searches = {row.period: row for row in judgements if row.charge == "web_search"}
    by_model = defaultdict(list)
    for row, judgement in judgements.items():
        counts_are_right = not (judgement.cache_differs or judgement.is_incomplete)
        if row.charge == "model" and judgement.verdict in ("match", "price_differs") and counts_are_right:
            by_model[row.period.provider, *sorted(row.billed_as)].append(row)
    found: dict[RowComparison, ImpliedPrice | Doubt] = {}
    for rows in by_model.values():
        if differing := [row for row in rows if judgements[row].verdict == "price_differs"]:
            daily = _confirmed({row: _price_of_day(row, ledger, searches.get(row.period)) for row in rows})
            found |= _joined({row: daily[row] for row in differing}, ledger)
    return found


def _price_of_day(row: RowComparison, ledger: LedgerSide, searches: RowComparison | None) -> ImpliedPrice | Doubt:
    if not row.model:
        return Doubt.NO_MODEL
    if not row.cost_lines:
        return Doubt.NO_COSTS
    if row.billed.input_tokens is None:
        return Doubt.NO_USAGE
    period = row.period
    if period.is_running or period.start % DAY or period.windows != ((period.start, period.start + DAY),):
        return Doubt.PART_OF_DAY
    if period.provider == "anthropic" and "priority" in row.tiers:
        return Doubt.PREPAID
    used = ledger.prices_used(period, row.recorded_models)
    if {tier.lower() for tier in row.tiers} - {one.get("service_tier") for one in used}:
        return Doubt.TIERS
    if any(ledger.flags(period, (period.provider, model))["unpriced_calls"] for model in row.recorded_models):
        used = []
    hourly = [line.hour_writes for line in row.lines if line.hour_writes is not None]
    has_lifetimes = bool(hourly and used)
    if has_lifetimes and abs(sum(hourly) - ledger.hour_writes(period, row.recorded_models)) > QUANTITY_SLACK * sum(
        hourly
    ):
        return Doubt.CACHE_LIFETIME
    if (parts := parts_of(row)) is None:
        return Doubt.FILES_DIFFER
    day = _Day(row, used, searches)
    if day.has_one_rate_a_kind and any(line.has_long_writes for line in row.lines):
        return Doubt.CACHE_LIFETIME if used and not has_lifetimes else Doubt.SEVERAL_RATES
    sizes = {line.is_long_context for line in row.cost_lines if line.charge == "model"}
    if day.has_one_rate_a_kind and len(sizes) > 1 and not row.has_quantities:
        return Doubt.SEVERAL_RATES
    price = day.price()
    return price if isinstance(price, Doubt) or day.fits_each(parts, price) else Doubt.AVERAGE


class _Day:
    """One model's bill for one day, beside the prices that the ledger used for it."""

    def __init__(self, row: RowComparison, used: list[PriceEntry], searches: RowComparison | None) -> None:
        self._row, self._used, self._searches = row, used, searches
        self._rates = {name: usd for name, usd in used[0]["rates"].items() if name in RATE_NAMES} if used else {}
        self._tokens = {kind: count for kind, count in row.billed_tokens_by_kind().items() if count}
        self._lines = [line for line in row.cost_lines if line.charge == "model"]
        self._is_by_kind = all(line.token_kind for line in self._lines)
        self._recorded_usd = (row.recorded.cost_usd or 0) - row.recorded_fees_usd
        # The ledger rounds each call to a billionth of a dollar.
        self._rounding = 1e-9 * (row.recorded.calls or 1) + _SLACK * self._recorded_usd
        self.has_one_rate_a_kind = all(one["rates"] == used[0]["rates"] for one in used) and (
            not used or abs(worth_of(row.recorded.tokens_by_kind(), self._rates) - self._recorded_usd) <= self._rounding
        )

    def price(self) -> ImpliedPrice | Doubt:
        if any(line.amounts.cost_usd and line.token_kind not in (None, *self._tokens) for line in self._lines):
            return Doubt.NO_USAGE
        paid = _share_of_list(self._used)
        if paid and (share := self._share_of_recorded()):
            return self._share_of_list_price((share[0] * paid, share[1] * paid), paid)
        if not self._is_by_kind:
            return Doubt.NOT_BY_KIND
        if not self._can_take_rates:
            return Doubt.SEVERAL_RATES
        rates = dict(self._rates)
        for kind, count in self._tokens.items():
            low, high = (usd / count * 1e6 for usd in self._cost_range(kind))
            if not low <= rates.get(f"{kind}_mtok", -1) <= high:
                if high - low > _WIDEST_RANGE * high:
                    return Doubt.ROUNDED
                rates[f"{kind}_mtok"] = _simplest(low, high)
        is_price = "input_mtok" in rates and min(rates.values()) >= 0
        return self._implied(rates, None) if is_price else Doubt.SEVERAL_RATES

    def fits_each(self, parts: list[BillPart], price: ImpliedPrice) -> bool:
        """True if every part of the bill has this price by itself."""
        row, tables = self._row, [price.rates]
        if not self.has_one_rate_a_kind:  # then the price is a discount, and a part may have had any of the rates
            share = (1 - (price.discount_pct or 0) / 100) / (_share_of_list(self._used) or 1)
            tables = [{name: usd * share for name, usd in one["rates"].items()} for one in self._used]
        rates = {kind: [usd / 1e6 for one in tables for usd in self._rates_for(kind, one)] for kind in TOKEN_KINDS}
        plain = {kind: (min(some), max(some)) for kind, some in rates.items()}
        either = rates["input"] + (rates["cache_write"] if row.recorded.cache_write_tokens else [])
        with_writes = plain | {"input": (min(either), max(either))}
        fees = row.recorded_fees_usd if ACTIVITY in row.period.reports else 0
        for part in parts:
            bounds = with_writes if part.may_hide_writes else plain
            least, most = (sum(count * bounds[kind][end] for kind, count in part.tokens.items()) for end in (0, 1))
            low, high = self._widened(part.lines)
            if least > high + 1e-9 or most + fees < low - 1e-9:
                return False
        return True

    @property
    def _can_take_rates(self) -> bool:
        """False if plain rates, which replace all that the list says, would price some of the calls wrongly."""
        terms = {one.get(term) for one in self._used for term in _SPECIAL_TERMS}
        return self.has_one_rate_a_kind and not any(terms - {STANDARD_TIER})

    def _share_of_recorded(self) -> _Range | None:
        """The share of the ledger's rates that was billed. None unless one share fits every kind of token."""
        row, total = self._row, self._cost_range(None)
        fees = row.recorded_fees_usd if ACTIVITY in row.period.reports else 0  # there the cost includes them
        if self.has_one_rate_a_kind:
            least = most = worth_of(self._tokens, self._rates) + fees
        elif row.billed_tokens_by_kind() == row.recorded.tokens_by_kind():
            least, most = self._recorded_usd + fees - self._rounding, self._recorded_usd + fees + self._rounding
        else:
            return None
        if least <= 0:
            return None
        low, high = total[0] / most, total[1] / least
        for kind, count in self._tokens.items() if self._is_by_kind else ():
            rates = [rate for one in self._used for rate in self._rates_for(kind, one["rates"])]
            if min(rates):
                billed = self._cost_range(kind)
                low, high = (
                    max(low, billed[0] / count * 1e6 / max(rates)),
                    min(high, billed[1] / count * 1e6 / min(rates)),
                )
        return (low, high) if 0 <= low <= high else None

    def _rates_for(self, kind: TokenKind, rates: Mapping[str, float]) -> list[float]:
        """The rates that a kind of token may have had, which differ by cache lifetime or by modality."""
        plain = rates.get(f"{kind}_mtok", rates.get("input_mtok", 0.0))
        side, _, direction = kind.partition("_")
        names = (name for name in rates if name.startswith(side) and direction in name and "mtok" in name)
        return [plain] if self.has_one_rate_a_kind else [plain, *(rates[name] for name in names)]

    def _share_of_list_price(self, shares: _Range, paid: float) -> ImpliedPrice | Doubt:
        if shares[1] - shares[0] > _WIDEST_RANGE:
            return Doubt.ROUNDED
        share = _simplest(*shares)
        is_discount = share <= 1 and self._searches_cost(share / paid)
        if not (is_discount or self._can_take_rates):
            return Doubt.SEVERAL_RATES
        billed = {f"{kind}_mtok" for kind in self._tokens}
        rates = {
            name: float(f"{usd * (share / paid if is_discount or name in billed else 1):.9g}")
            for name, usd in self._rates.items()
        }
        found = self._implied(rates, round(100 * (1 - share), 6) if is_discount else None)
        return found._replace(is_from_total=not (self._is_by_kind and self.has_one_rate_a_kind))

    def _searches_cost(self, share: float) -> bool:
        """False if the bill's searches speak against a discount, which would come off them too."""
        row = self._searches or self._row
        lines = [line for line in row.cost_lines if line.charge == "web_search"]
        recorded = row.recorded.cost_usd if self._searches else row.recorded_fees_usd
        if not (lines and recorded):
            return True
        low, high = self._widened(lines)
        return low <= recorded * share <= high

    def _cost_range(self, kind: TokenKind | None) -> _Range:
        return self._widened([line for line in self._lines if kind in (None, line.token_kind)])

    def _widened(self, lines: list[Line]) -> _Range:
        low, high = self._row.cost_range(lines)
        return low - abs(low) * _SLACK, high + abs(high) * _SLACK

    def _implied(self, rates: dict[str, float], discount_pct: float | None) -> ImpliedPrice:
        return ImpliedPrice(rates, discount_pct, self._row.period.start, self._row.period.end, tuple(self._tokens))


def _confirmed(daily: dict[RowComparison, ImpliedPrice | Doubt]) -> dict[RowComparison, ImpliedPrice | Doubt]:
    """Doubt those of a model's prices that may be averages of several, such as a batch's and the standard one."""
    days_at: dict[object, dict[RowComparison, ImpliedPrice]] = defaultdict(dict)
    shown = {row: price for row, price in daily.items() if isinstance(price, ImpliedPrice)}
    # A day that the user gave rates of their own shows a discount as rates.
    discounts = {tuple(one.by_kind.items()): one.discount_pct for one in shown.values() if one.discount_pct is not None}
    for row, price in shown.items():
        days_at[discounts.get(tuple(price.by_kind.items()), _terms(price))][row] = price
    confirmed = dict(daily)
    for terms, days in days_at.items():
        prices = list(days.values())
        # The first or the last of several days may be the one in whose course the price changed.
        is_edge = len(shown) > 1 and not days.keys().isdisjoint((next(iter(shown)), next(reversed(shown))))
        is_only_one = not (days_at.keys() - {terms, 0} or is_edge)
        if all(one.is_from_total for one in prices) and not _mixes_differ([row.billed for row in days]):
            is_by_kind = all(line.token_kind for row in days for line in row.cost_lines if line.charge == "model")
            confirmed |= dict.fromkeys(days, Doubt.SEVERAL_RATES if is_by_kind else Doubt.NOT_BY_KIND)
        elif len(days) == 1 and terms != 0 and not (is_only_one and _is_round(prices[0])):
            confirmed |= dict.fromkeys(days, Doubt.UNSTEADY)
    return confirmed


def _joined(
    daily: dict[RowComparison, ImpliedPrice | Doubt], ledger: LedgerSide
) -> dict[RowComparison, ImpliedPrice | Doubt]:
    """Give days that follow one another at one price the same dates, so that one entry covers them."""
    joined = dict(daily)
    for run in _runs(daily, ledger):
        since, until = min(one.since for one in run.values()), max(one.until for one in run.values())
        joined |= {row: one._replace(since=since, until=until) for row, one in run.items()}
    return joined


def _runs(
    daily: dict[RowComparison, ImpliedPrice | Doubt], ledger: LedgerSide
) -> Iterator[dict[RowComparison, ImpliedPrice]]:
    """A run also ends where one of the user's entries for the model begins, since the later start would win."""
    run: dict[RowComparison, ImpliedPrice] = {}
    follows: object = None
    for row, price in daily.items():
        if isinstance(price, ImpliedPrice):
            own = ledger.book.entries.for_models(name.lower() for name in row.recorded_models if name)
            begins = any(entry.covers.since == datetime_of(price.since).date() for entry in own)
            if run and (begins or follows != (price.since, _terms(price), row.recorded_models.keys())):
                yield run
                run = {}
            run[row], follows = price, (price.until, _terms(price), row.recorded_models.keys())
    if run:
        yield run


def _terms(price: ImpliedPrice) -> object:
    """What a contract would say, which is 0 for the list price."""
    return tuple(sorted(price.rates.items())) if price.discount_pct is None else price.discount_pct


def _is_round(price: ImpliedPrice) -> bool:
    if price.discount_pct is not None:
        return round(price.discount_pct, 1) == price.discount_pct
    return all(float(f"{usd:.4g}") == usd for usd in price.by_kind.values())


def _mixes_differ(days: list[Amounts]) -> bool:
    """True if each kind's share of the tokens varies so much that a rate of its own would show in the totals."""
    mixes = [[count / day.tokens for count in day.tokens_by_kind().values()] for day in days if day.tokens]
    kinds = [shares for shares in zip(*mixes, strict=True) if any(shares)]
    # The odds are compared, since a share that is near the whole has no room to grow.
    ends = [(min(shares), max(shares)) for shares in kinds]
    return len(kinds) == 1 or all(
        most * (1 - least) > least * (1 - most) * _LEAST_CHANGE_OF_MIX for least, most in ends
    )


def _share_of_list(used: list[PriceEntry]) -> float | None:
    """The share of the list price that the ledger charged, or None unless it is the same for all these entries."""
    discounts = {0 if one["source"] == "genai-prices" else one.get("discount_pct") for one in used}
    return 1 - discount / 100 if len(discounts) == 1 and (discount := discounts.pop()) is not None else None


def _simplest(low: float, high: float) -> float:
    """The number with the fewest digits in a range."""
    middle = (low + high) / 2
    return next((one for digits in range(1, 10) if low <= (one := float(f"{middle:.{digits}g}")) <= high), middle)
