"""The prices that a bill implies, where the usage agrees and the money does not.

A rounded charge gives a range of prices. Days whose ranges meet are taken together, which narrows the range, and the
simplest number in it is the one that a contract most likely has.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple, get_args

from spanledger.ledger.model_names import model_name
from spanledger.ledger.pricing.rates import RATE_NAMES
from spanledger.ledger.reconciling.ledger_side import LedgerSide, PriceEntry
from spanledger.ledger.reconciling.lines import TokenKind
from spanledger.ledger.reconciling.verdicts import ALL_MODELS, Judgement, RowComparison, usage_spread

_SLACK = 1e-5  # allows for rounding that no export states
_SHARE = "share"

_Range = tuple[float, float]
_PriceRanges = dict[str, _Range]
"""The possible rates for each kind of token, or under `_SHARE` the bill's possible share of the list price."""
_PricesByRow = Mapping[RowComparison, list[PriceEntry]]
"""The price entries that the ledger priced each row's calls by."""

_PLAIN_RATES = {f"{kind}_mtok": kind for kind in get_args(TokenKind)}


class ImpliedPrice(NamedTuple):
    is_for_all_models: bool
    rates: dict[str, float]
    """The rates by their keys in a price file. A user's rates replace all of the list's, so searches are included."""
    discount_pct: float | None
    since: int
    until: int | None

    @property
    def by_kind(self) -> dict[str, float]:
        return {kind: self.rates[name] for name, kind in _PLAIN_RATES.items() if name in self.rates}


def implied_prices(
    judgements: Mapping[RowComparison, Judgement], ledger: LedgerSide
) -> dict[RowComparison, ImpliedPrice]:
    """The implied price of each row whose price differs. The rows must be of one provider, and in time order."""
    used = {
        row: ledger.prices_used(row.period, row.recorded_models)
        for row, judgement in judgements.items()
        if row.charge == "model" and (row.model or row.item == ALL_MODELS) and row.cost_lines
        if judgement.verdict in ("match", "price_differs") and not (judgement.cache_differs or judgement.is_incomplete)
    }
    by_model = defaultdict(list)
    for row in used:
        by_model[row.model and model_name(row.model).family].append(row)
    implied: dict[RowComparison, ImpliedPrice] = {}
    for rows in by_model.values():
        stretches = list(_stretches_at_one_price(rows, used))
        for (stretch, ranges), later in zip(stretches, [*stretches[1:], None], strict=True):
            differing = [row for row in stretch if judgements[row].verdict == "price_differs"]
            # A row that rounding hides from the difference has the price too.
            for row in differing:
                until = later[0][0].period.start if later and later[0][0].period.start > row.period.start else None
                if found := _implied_price(row, ranges, used[row], stretch[0].period.start, until):
                    implied[row] = found
    return _for_whole_provider(implied, judgements, used)


def _stretches_at_one_price(
    rows: list[RowComparison], used: _PricesByRow
) -> Iterator[tuple[list[RowComparison], _PriceRanges]]:
    """Split one model's rows into stretches that a single price can explain, each with that price's ranges."""
    stretch: list[RowComparison] = []
    common: _PriceRanges = {}
    for row in rows:
        ranges = _price_ranges(row, used[row])
        narrowed = {name: _intersection(found, common.get(name, found)) for name, found in ranges.items()}
        if stretch and ((_SHARE in ranges) != (_SHARE in common) or any(low > high for low, high in narrowed.values())):
            yield stretch, common
            stretch, common, narrowed = [], {}, ranges
        stretch.append(row)
        common |= narrowed
    if stretch:
        yield stretch, common


def _price_ranges(row: RowComparison, used: list[PriceEntry]) -> _PriceRanges:
    rates, share = _rates_by_kind(row), _billed_share(row)
    if share is None:
        return rates
    our_rates = used[0]["rates"] if used and all(one["rates"] == used[0]["rates"] for one in used) else {}
    for kind, (low, high) in rates.items():  # with one set of rates, each kind shows whether all were cut alike
        least, most = _rate_range(our_rates, kind)
        share = _intersection(share, (low / most, high / least)) if least else share
    if share[0] > share[1]:
        return rates
    if paid := _share_of_list(used):
        return {_SHARE: _scaled(share, paid)}
    return rates or {kind: _scaled(share, our_rates[name]) for name, kind in _PLAIN_RATES.items() if name in our_rates}


def _billed_share(row: RowComparison) -> _Range | None:
    """The bill's cost as a share of the ledger's."""
    if not (recorded := row.recorded.cost_usd):
        return None
    (low, high), slack = row.cost_range(), _SLACK + usage_spread(row)
    fees = row.recorded_fees_usd if row.recorded_fees_usd < recorded else 0.0  # a discount may or may not cover them
    shares = [usd / recorded for usd in (low, high)] + [(usd - fees) / (recorded - fees) for usd in (low, high)]
    return max(min(shares) * (1 - slack), 0.0), max(shares) * (1 + slack)


def _rates_by_kind(row: RowComparison) -> _PriceRanges:
    lines = [line for line in row.cost_lines if line.charge == "model"]
    if row.item or not all(line.token_kind for line in lines):
        return {}
    tokens = row.recorded if row.billed.input_tokens is None else row.billed
    rates = {}
    for kind in get_args(TokenKind):
        if (of_kind := [line for line in lines if line.token_kind == kind]) and (
            count := tokens.tokens_of_kind(kind)
        ) > 0:
            low, high = row.cost_range(of_kind)
            rates[kind] = (low / count * 1e6 * (1 - _SLACK), high / count * 1e6 * (1 + _SLACK))
    return rates


def _implied_price(
    row: RowComparison, ranges: _PriceRanges, used: list[PriceEntry], since: int, until: int | None
) -> ImpliedPrice | None:
    our_rates = (
        {name: usd for name, usd in used[0]["rates"].items() if name in RATE_NAMES} if used and row.model else {}
    )
    discount = None
    if _SHARE in ranges:
        of_list, paid = _simplest(*ranges[_SHARE], step=0.05), _share_of_list(used) or 1
        if abs(of_list - paid) < _SLACK:
            return None
        our_rates = {
            name: float(f"{usd / paid * (of_list if name.endswith('_mtok') else 1):.6g}")
            for name, usd in our_rates.items()
        }
        discount = _percent_off(of_list) if of_list <= 1 else None
    elif ranges and row.model:
        our_rates |= {
            f"{kind}_mtok": _simplest(*found, near=our_rates.get(f"{kind}_mtok")) for kind, found in ranges.items()
        }
    else:
        return None
    implied = ImpliedPrice(not row.model, our_rates, discount, since, until)
    return implied if implied.by_kind or discount is not None else None


def _share_of_list(used: list[PriceEntry]) -> float | None:
    """The share of the list price that the ledger charged, or None unless it is the same for all these entries."""
    discounts = {0 if one["source"] == "genai-prices" else one.get("discount_pct") for one in used}
    return 1 - discount / 100 if len(discounts) == 1 and (discount := discounts.pop()) is not None else None


def _for_whole_provider(
    implied: dict[RowComparison, ImpliedPrice], judgements: Mapping[RowComparison, Judgement], used: _PricesByRow
) -> dict[RowComparison, ImpliedPrice]:
    """Replace the models' discounts with one for the provider, if several have it and no row speaks against it."""
    if len({row.model for row in implied}) < 2 or any(one.discount_pct is None for one in implied.values()):
        return implied
    since = min(row.period.start for row in implied)
    later = [row for row in used if row.period.start >= since]
    paid = _share_of_list([one for row in later for one in used[row]])
    shares = [share for share in map(_billed_share, later) if share]
    low, high = max(low for low, _ in shares), min(high for _, high in shares)
    if not paid or low > high or any(judgements[row].verdict != "match" and row not in implied for row in used):
        return implied
    discount = _percent_off(_simplest(*_scaled((low, high), paid), step=0.05))
    return {
        row: one._replace(is_for_all_models=True, discount_pct=discount, since=since, until=None)
        for row, one in implied.items()
    }


def _percent_off(share: float) -> float:
    return round(100 * (1 - share), 6)


def _scaled(ends: _Range, factor: float) -> _Range:
    return ends[0] * factor, ends[1] * factor


def _rate_range(rates: Mapping[str, float], kind: str) -> _Range:
    """The lowest and the highest rate for a kind of token, which differ by cache lifetime or by modality."""
    plain = rates.get(f"{kind}_mtok", rates.get("input_mtok", 0.0))
    side, _, direction = kind.partition("_")
    others = [rate for name, rate in rates.items() if name.startswith(side) and direction in name and "mtok" in name]
    return min([plain, *others]), max([plain, *others])


def _intersection(one: _Range, other: _Range) -> _Range:
    return max(one[0], other[0]), min(one[1], other[1])


def _simplest(low: float, high: float, *, near: float | None = None, step: float | None = None) -> float:
    """The likeliest number in a range: `near`, a multiple of `step`, or else the one with the fewest digits."""
    middle = (low + high) / 2
    likely = [near, round(round(middle / step) * step, 9) if step else None]
    candidates = [*likely, *(float(f"{middle:.{digits}g}") for digits in range(1, 10))]
    return next((one for one in candidates if one is not None and low <= one <= high), middle)
