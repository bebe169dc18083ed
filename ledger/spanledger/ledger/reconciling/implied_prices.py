"""The prices that a bill implies, where the usage agrees and the money does not.

A rounded charge gives a range of prices. Days whose ranges meet are taken together, which narrows the range, and the
simplest number in it is the one that a contract most likely has.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple, get_args

from spanledger.ledger.model_names import model_name
from spanledger.ledger.pricing.rates import RATE_NAMES
from spanledger.ledger.reconciling.entries import ALL_MODELS, Entry, Finding, usage_spread
from spanledger.ledger.reconciling.lines import TokenKind
from spanledger.ledger.reconciling.matching import Holdings, PriceEntry

SLACK = 1e-5  # for the rounding that no export states
SHARE = "share"

Range = tuple[float, float]
Evidence = dict[str, Range]
"""Of the rate for each kind of token, or of the bill's `SHARE` of the list price."""
Used = Mapping[Entry, list[PriceEntry]]
"""What the ledger priced each entry's calls by."""

_PLAIN_RATES = {f"{kind}_mtok": kind for kind in get_args(TokenKind)}


class Implied(NamedTuple):
    is_for_all_models: bool
    rates: dict[str, float]
    """By their keys in a price file. A user's rates replace all of the list's, so those for searches are here too."""
    discount_pct: float | None
    since: int
    until: int | None

    @property
    def by_kind(self) -> dict[str, float]:
        return {kind: self.rates[name] for name, kind in _PLAIN_RATES.items() if name in self.rates}


def implied_prices(findings: Mapping[Entry, Finding], holdings: Holdings) -> dict[Entry, Implied]:
    """Of one provider, whose entries are in time order."""
    used = {
        entry: holdings.prices(entry.sheet, entry.held_models)
        for entry, finding in findings.items()
        if entry.charge == "model" and (entry.model or entry.item == ALL_MODELS) and entry.cost_lines
        if finding.verdict in ("match", "price_differs") and not finding.is_of_cache
    }
    by_model = defaultdict(list)
    for entry in used:
        by_model[entry.model and model_name(entry.model).family].append(entry)
    implied: dict[Entry, Implied] = {}
    for entries in by_model.values():
        runs = list(_alike(entries, used))
        for (run, evidence), later in zip(runs, [*runs[1:], None], strict=True):
            differing = [entry for entry in run if findings[entry].verdict == "price_differs"]
            # A row that rounding hides from the difference has the price too.
            for entry in differing:
                until = later[0][0].sheet.start if later and later[0][0].sheet.start > entry.sheet.start else None
                if found := _implied(entry, evidence, used[entry], run[0].sheet.start, until):
                    implied[entry] = found
    return _for_whole_provider(implied, findings, used)


def _alike(entries: list[Entry], used: Used) -> Iterator[tuple[list[Entry], Evidence]]:
    run: list[Entry] = []
    common: Evidence = {}
    for entry in entries:
        evidence = _evidence(entry, used[entry])
        narrowed = {name: _meet(found, common.get(name, found)) for name, found in evidence.items()}
        if run and ((SHARE in evidence) != (SHARE in common) or any(low > high for low, high in narrowed.values())):
            yield run, common
            run, common, narrowed = [], {}, evidence
        run.append(entry)
        common |= narrowed
    if run:
        yield run, common


def _evidence(entry: Entry, used: list[PriceEntry]) -> Evidence:
    rates, share = _rates_by_kind(entry), _share(entry)
    if share is None:
        return rates
    ours = used[0]["rates"] if used and all(one["rates"] == used[0]["rates"] for one in used) else {}
    for kind, (low, high) in rates.items():  # with one set of rates, each kind shows whether all were cut alike
        least, most = _rate_range(ours, kind)
        share = _meet(share, (low / most, high / least)) if least else share
    if share[0] > share[1]:
        return rates
    if paid := _share_of_list(used):
        return {SHARE: _times(share, paid)}
    return rates or {kind: _times(share, ours[name]) for name, kind in _PLAIN_RATES.items() if name in ours}


def _share(entry: Entry) -> Range | None:
    """The bill's, of the ledger's cost."""
    if not (held := entry.held.cost_usd):
        return None
    (low, high), slack = entry.cost_range(), SLACK + usage_spread(entry)
    fees = entry.held_fees_usd if entry.held_fees_usd < held else 0.0  # which a discount may or may not cover
    shares = [usd / held for usd in (low, high)] + [(usd - fees) / (held - fees) for usd in (low, high)]
    return max(min(shares) * (1 - slack), 0.0), max(shares) * (1 + slack)


def _rates_by_kind(entry: Entry) -> Evidence:
    lines = [line for line in entry.cost_lines if line.charge == "model"]
    if entry.item or not all(line.token_kind for line in lines):
        return {}
    tokens = entry.held if entry.billed.input_tokens is None else entry.billed
    rates = {}
    for kind in get_args(TokenKind):
        if (of_kind := [line for line in lines if line.token_kind == kind]) and (count := tokens.of_kind(kind)) > 0:
            low, high = entry.cost_range(of_kind)
            rates[kind] = (low / count * 1e6 * (1 - SLACK), high / count * 1e6 * (1 + SLACK))
    return rates


def _implied(entry: Entry, evidence: Evidence, used: list[PriceEntry], since: int, until: int | None) -> Implied | None:
    ours = {name: usd for name, usd in used[0]["rates"].items() if name in RATE_NAMES} if used and entry.model else {}
    discount = None
    if SHARE in evidence:
        of_list, paid = _simplest(*evidence[SHARE], step=0.05), _share_of_list(used) or 1
        if abs(of_list - paid) < SLACK:
            return None
        ours = {
            name: float(f"{usd / paid * (of_list if name.endswith('_mtok') else 1):.6g}") for name, usd in ours.items()
        }
        discount = _percent_off(of_list) if of_list <= 1 else None
    elif evidence and entry.model:
        ours |= {f"{kind}_mtok": _simplest(*found, near=ours.get(f"{kind}_mtok")) for kind, found in evidence.items()}
    else:
        return None
    implied = Implied(not entry.model, ours, discount, since, until)
    return implied if implied.by_kind or discount is not None else None


def _share_of_list(used: list[PriceEntry]) -> float | None:
    """What the ledger charged, if it took the same discount, or none, off the list for all of these."""
    discounts = {0 if one["source"] == "genai-prices" else one.get("discount_pct") for one in used}
    return 1 - discount / 100 if len(discounts) == 1 and (discount := discounts.pop()) is not None else None


def _for_whole_provider(
    implied: dict[Entry, Implied], findings: Mapping[Entry, Finding], used: Used
) -> dict[Entry, Implied]:
    """One discount stands for all, if several models have it and none speaks against it."""
    if len({entry.model for entry in implied}) < 2 or any(one.discount_pct is None for one in implied.values()):
        return implied
    since = min(entry.sheet.start for entry in implied)
    later = [entry for entry in used if entry.sheet.start >= since]
    paid = _share_of_list([one for entry in later for one in used[entry]])
    shares = [share for share in map(_share, later) if share]
    low, high = max(low for low, _ in shares), min(high for _, high in shares)
    if not paid or low > high or any(findings[entry].verdict != "match" and entry not in implied for entry in used):
        return implied
    discount = _percent_off(_simplest(*_times((low, high), paid), step=0.05))
    return {
        entry: one._replace(is_for_all_models=True, discount_pct=discount, since=since, until=None)
        for entry, one in implied.items()
    }


def _percent_off(share: float) -> float:
    return round(100 * (1 - share), 6)


def _times(ends: Range, factor: float) -> Range:
    return ends[0] * factor, ends[1] * factor


def _rate_range(rates: Mapping[str, float], kind: str) -> Range:
    """A kind has more than one rate where lifetimes or modalities differ."""
    plain = rates.get(f"{kind}_mtok", rates.get("input_mtok", 0.0))
    side, _, direction = kind.partition("_")
    others = [rate for name, rate in rates.items() if name.startswith(side) and direction in name and "mtok" in name]
    return min([plain, *others]), max([plain, *others])


def _meet(one: Range, other: Range) -> Range:
    return max(one[0], other[0]), min(one[1], other[1])


def _simplest(low: float, high: float, *, near: float | None = None, step: float | None = None) -> float:
    middle = (low + high) / 2
    likely = [near, round(round(middle / step) * step, 9) if step else None]
    candidates = [*likely, *(float(f"{middle:.{digits}g}") for digits in range(1, 10))]
    return next((one for one in candidates if one is not None and low <= one <= high), middle)
