"""The entries that become rows, and whether each agrees with the bill, or else in which way it differs."""

from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import astuple

from spanledger.ledger.models import Verdict
from spanledger.ledger.reconciling.combining import Sheet
from spanledger.ledger.reconciling.lines import Amounts, Charge, Line

ALL_MODELS = "all models"

A_NANO = 1e-9  # the ledger rounds each call's cost to this

_CACHE_COUNTS = ("cached_input_tokens", "cache_write_tokens")


class Requests(Struct):
    """What matching requests by their ids has left over."""

    missing: list[str] = []
    extra: list[str] = []
    different: list[str] = []
    unbilled: Amounts = field(default_factory=Amounts)
    """What the ledger has beyond each request's bill, which must not make up for other requests."""

    def __add__(self, other: "Requests") -> "Requests":
        return Requests(*(mine + theirs for mine, theirs in zip(astuple(self), astuple(other), strict=True)))


class Spend(Struct):
    """Some of the ledger's calls to one model."""

    amounts: Amounts = field(default_factory=Amounts)
    fees: dict[Charge, Amounts] = {}
    """Their cost is a part of that in `amounts`."""
    requests: Requests | None = None

    def __neg__(self) -> "Spend":
        return Spend(-self.amounts, {charge: -fee for charge, fee in self.fees.items()})

    def add(self, other: "Spend") -> None:
        self.amounts += other.amounts
        for charge, fee in other.fees.items():
            self.fees[charge] = self.fees.get(charge, Amounts()) + fee
        if other.requests:
            self.requests = other.requests + (self.requests or Requests())


class Entry(Struct, eq=False):
    """What becomes a row: a model or a charge of one sheet, with the bill's side and the ledger's."""

    sheet: Sheet
    charge: Charge
    item: str | None
    """What it is for, unless that is one model."""
    usage_lines: dict[str, list[Line]] = {}
    """By report."""
    cost_lines: list[Line] = []
    billed: Amounts = field(default_factory=Amounts)
    held: Amounts = field(default_factory=Amounts)
    held_models: dict[str | None, int] = {}
    """The ledger's names, each with its tokens."""
    held_fees_usd: float = 0.0
    requests: Requests | None = None

    @property
    def lines(self) -> list[Line]:
        return [line for lines in (*self.usage_lines.values(), self.cost_lines) for line in lines]

    @property
    def is_billed(self) -> bool:
        return bool(self.cost_lines or (self.usage_lines and (self.charge != "web_search" or self.billed.searches)))

    @property
    def billed_as(self) -> list[str]:
        return [] if self.item else list(dict.fromkeys(line.model for line in self.lines if line.model))

    @property
    def model(self) -> str | None:
        names = sorted(filter(None, self.held_models), key=lambda name: (-self.held_models[name], name))
        return None if self.item else next(iter(names or self.billed_as), None)

    def cost_range(self, lines: list[Line] | None = None) -> tuple[float, float]:
        """The least and the most that the stated cost may stand for."""
        costs = [(line.amounts.cost_usd or 0.0, line.rounding) for line in lines or self.cost_lines]
        low = sum(max(usd - rounding, min(usd, 0.0)) for usd, rounding in costs)
        return low, sum(usd + rounding for usd, rounding in costs) if costs else self.sheet.rounding


class Finding(NamedTuple):
    verdict: Verdict
    differs: tuple[str, ...] = ()
    usage_agrees: bool = False
    """The export has the usage, and the ledger has the same."""

    @property
    def is_of_cache(self) -> bool:
        return any(name in self.differs for name in _CACHE_COUNTS)


def judge_all(entries: list[Entry], tolerance: float) -> dict[Entry, Finding]:
    """Of one sheet. Where usage and money are in different entries, the usage explains the money."""
    findings = {entry: judge(entry, tolerance) for entry in entries}
    counted = [entry for entry in entries if entry.charge == "model" and entry.billed.input_tokens is not None]
    for entry in entries:
        if findings[entry].verdict == "price_differs" and entry.charge == "model" and entry not in counted:
            related = [findings[other] for other in counted if ALL_MODELS in (entry.item, other.item)]
            cause: Verdict = "calls_missing" if _money_gap(entry, tolerance) > 0 else "calls_extra"
            if any(other.verdict == cause for other in related):
                findings[entry] = Finding(cause, ("cost_usd",))
            elif related and all(other.verdict == "match" for other in related):
                findings[entry] = Finding("price_differs", ("cost_usd",), usage_agrees=True)
    return findings


def judge(entry: Entry, tolerance: float) -> Finding:
    billed, held = entry.billed, entry.held
    if entry.charge in ("untraced", "code_execution") or (entry.charge == "unknown" and (billed.cost_usd or 0) <= 0):
        return Finding("not_traced")
    gaps = {name: _count_gap(entry, name, tolerance) for name in ("input_tokens", "output_tokens", "searches")}
    cache = _cache_differences(billed, held, tolerance)
    money, calls = _money_gap(entry, tolerance), _count_gap(entry, "calls", tolerance)
    differs = (*(name for name, gap in gaps.items() if gap), *cache, *["calls"] * bool(calls))
    differs += ("cost_usd",) * bool(money)

    direction = sum(gaps.values()) or next(filter(None, gaps.values()), 0)
    # One span may stand for several requests, so their count decides only where there are no tokens to go by.
    if not direction and not billed.tokens:
        direction = calls
    if not direction and money and _is_due_to_usage(entry, money, tolerance):
        direction = 1 if money > 0 else -1
    if not direction and billed.cost_usd == 0 and held.cost_usd is None and held.tokens and not entry.lines:
        direction = -1  # unpriced, and nowhere on the bill
    if direction:
        return Finding("calls_missing" if direction > 0 else "calls_extra", differs)
    has_usage = billed.input_tokens is not None or billed.searches is not None
    if money or (cache and billed.cost_usd is None):
        return Finding("price_differs", differs, has_usage)
    return Finding("match", (), has_usage)


def usage_spread(entry: Entry) -> float:
    """The largest share by which a token count of the ledger is off."""
    pairs = ((getattr(entry.billed, name), getattr(entry.held, name)) for name in ("input_tokens", "output_tokens"))
    return max((abs(billed - (held or 0)) / billed for billed, held in pairs if billed), default=0.0)


def _count_gap(entry: Entry, name: str, tolerance: float) -> int:
    """Positive if the ledger has too little, negative if it has too much, and 0 within the tolerance."""
    billed, held = getattr(entry.billed, name), getattr(entry.held, name) or 0
    if billed is None:
        return 0
    unbilled = (entry.requests and getattr(entry.requests.unbilled, name)) or 0
    short, excess = billed - (held - unbilled), max(held - billed, unbilled)
    return 0 if max(short, excess) <= tolerance * billed else int(short if short >= excess else -excess)


def _money_gap(entry: Entry, tolerance: float) -> float:
    if entry.billed.cost_usd is None:
        return 0.0
    (low, high), held = entry.cost_range(), entry.held.cost_usd or 0.0
    unbilled = (entry.requests and entry.requests.unbilled.cost_usd) or 0.0
    short, excess = low - (held - unbilled), max(held - high, unbilled)
    allowed = tolerance * abs(entry.billed.cost_usd) + A_NANO * max(entry.held.calls or 0, 1000)
    return 0.0 if max(short, excess) <= allowed else short if short >= excess else -excess


def _cache_differences(billed: Amounts, held: Amounts, tolerance: float) -> list[str]:
    """Measured against the input that was not read from the cache, since a few tokens of a rare kind cost little."""
    fresh = (billed.input_tokens or 0) - (billed.cached_input_tokens or 0)
    differing = []
    for name in _CACHE_COUNTS:
        if (count := getattr(billed, name)) is not None:
            gap = abs(count - (getattr(held, name) or 0))
            moved = abs(gap - abs((billed.input_tokens or 0) - (held.input_tokens or 0)))
            if gap > tolerance * max(count, fresh) or min(gap, moved) > tolerance * max(fresh, count / 10):
                differing.append(name)
    return differing


def _is_due_to_usage(entry: Entry, money: float, tolerance: float) -> bool:
    billed, held = entry.billed, entry.held
    if billed.input_tokens is None and billed.searches is None:  # only a side with nothing at all shows it
        return held.is_nothing and not entry.held_models if money > 0 else not entry.cost_lines
    # The tokens may be just within the tolerance, and their cost just beyond it.
    same_way = money * (billed.tokens - held.tokens) > 0
    return same_way and not _money_gap(entry, tolerance + usage_spread(entry))
