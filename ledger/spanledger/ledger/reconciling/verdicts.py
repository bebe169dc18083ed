"""Judging whether the bill and the ledger agree on a row, or else in which way they differ."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from spanledger.ledger.models import Verdict
from spanledger.ledger.reconciling.combining import BilledPeriod
from spanledger.ledger.reconciling.ledger_side import RequestMismatches
from spanledger.ledger.reconciling.lines import COST, Amounts, ChargeKind, Line, TokenKind

ALL_MODELS = "all models"

QUANTITY_SLACK = 1e-4
"""The share by which the tokens of the costs may differ from those of the usage, for rounding."""
OWNER_LABELS = ("project_id", "workspace_id", "workspace", "api_key_id", "api_key", "user_id")

_COST_STEP_USD = 1e-9  # the ledger rounds each call's cost to a multiple of this

_ESTIMATE_FACTOR = 2  # a provider may go on with an answer that was cut off, so a gap may cost more than its estimate

_CACHE_COUNTS = ("cached_input_tokens", "cache_write_tokens")
_PLAIN_TIERS = ("default", "standard", "message")


class RowComparison(Struct, eq=False):
    """The bill's and the ledger's figures for one model or charge in one period. It becomes a row of the result."""

    period: BilledPeriod
    charge: ChargeKind
    item: str | None
    """The row's name, such as "web search" or `ALL_MODELS`. None if the row is about one model."""
    usage_lines: dict[str, list[Line]] = {}
    """The bill's lines of usage, by kind of report."""
    cost_lines: list[Line] = []
    billed: Amounts = field(default_factory=Amounts)
    recorded: Amounts = field(default_factory=Amounts)
    recorded_models: dict[str | None, int] = {}
    """The ledger's names for the row's models, each with its tokens."""
    recorded_fees_usd: float = 0.0
    requests: RequestMismatches | None = None
    has_uncounted_calls: bool = False
    """True if the ledger has further calls to the row's model that were taken as not on this bill."""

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
        names = sorted(filter(None, self.recorded_models), key=lambda name: (-self.recorded_models[name], name))
        return None if self.item else next(iter(names or self.billed_as), None)

    @property
    def tiers(self) -> list[str]:
        """The bill's service tiers, other than the standard one."""
        return sorted(tier for tier in {line.tier for line in self.lines} if tier and tier.lower() not in _PLAIN_TIERS)

    @property
    def has_quantities(self) -> bool:
        """True if each cost of the model says how many tokens it is for."""
        return all(line.amounts.input_tokens is not None for line in self.cost_lines if line.charge == "model")

    @property
    def has_owner_without_usage(self) -> bool:
        """True if the costs charge a project, workspace or key of which the usage says nothing."""
        usage = [line for lines in self.usage_lines.values() for line in lines]
        charged = [line for line in self.cost_lines if line.charge == "model" and line.amounts.cost_usd]
        for label in OWNER_LABELS if usage and not self.has_quantities else ():
            owners = {line.labels.get(label) for line in usage}
            if None not in owners and {line.labels.get(label) for line in charged} - owners - {None}:
                return True
        return False

    def billed_tokens_by_kind(self) -> dict[TokenKind, int]:
        """The bill's tokens, with the ledger's counts of the cache where the export has none."""
        unstated = {name: getattr(self.recorded, name) for name in _CACHE_COUNTS if getattr(self.billed, name) is None}
        return replace(self.billed, **unstated).tokens_by_kind()

    def cost_range(self, lines: list[Line] | None = None) -> tuple[float, float]:
        """The least and the most that the stated cost may stand for."""
        costs = [
            (line.amounts.cost_usd or 0.0, line.rounding) for line in (self.cost_lines if lines is None else lines)
        ]
        low = sum(max(usd - rounding, min(usd, 0.0)) for usd, rounding in costs)
        return low, sum(usd + rounding for usd, rounding in costs) if costs else self.period.rounding


class SizedGaps(NamedTuple):
    """What the ledger's gaps are estimated to cost, and how much of a row's difference that leaves."""

    missing_usd: float
    tokens_usd: float | None
    """The worth of the tokens that the ledger lacks, at its own rates. None if the export or the rates cannot tell."""
    unexplained_usd: float


class Judgement(NamedTuple):
    verdict: Verdict
    differs: tuple[str, ...] = ()
    """The names of the `Amounts` fields that are beyond the tolerance."""
    usage_agrees: bool = False
    """True if the export states the usage, and the ledger has the same."""
    gaps: SizedGaps | None = None
    is_incomplete: bool = False
    """True if the ledger lacks tokens here by its own account, so that the row shows no price."""
    with_billed_usage_usd: float | None = None
    """What the ledger's cost would be if it had just the billed calls. Only a row of all models has this."""

    @property
    def cache_differs(self) -> bool:
        return any(name in self.differs for name in _CACHE_COUNTS)


def judge_period(
    rows: list[RowComparison], tolerance: float, with_gaps: Callable[[RowComparison, Judgement], Judgement]
) -> dict[RowComparison, Judgement]:
    """Judge the rows of one period. Where usage and cost are in different rows, the usage explains the cost."""
    judgements = {
        row: Judgement("not_traced") if _is_for_no_request(row, rows) else judge(row, tolerance) for row in rows
    }
    counted = [row for row in rows if row.charge == "model" and row.billed.input_tokens is not None]
    judgements |= {row: with_gaps(row, judgements[row]) for row in counted}
    for row in rows:
        if judgements[row].verdict == "price_differs" and row.charge == "model" and row not in counted:
            related = [judgements[other] for other in counted if ALL_MODELS in (row.item, other.item)]
            cause: Verdict = "calls_missing" if _money_gap(row, tolerance) > 0 else "calls_extra"
            if any(other.verdict == cause for other in related):
                judgements[row] = Judgement(cause, ("cost_usd",))
            elif related and all(other.verdict == "match" for other in related):
                judgements[row] = Judgement("price_differs", ("cost_usd",), usage_agrees=True)
    return judgements | {row: with_gaps(row, judgements[row]) for row in rows if row not in counted}


def _is_for_no_request(row: RowComparison, rows: list[RowComparison]) -> bool:
    """True if a charge names no model, and neither side has requests that it could be for."""
    if row.charge == "unknown":
        uncharged = (other for other in rows if other.charge == "model" and not other.cost_lines)
        return not (row.billed.tokens or any(other.billed.tokens or other.recorded.tokens for other in uncharged))
    if row.item != ALL_MODELS or not row.billed.cost_usd or row.period.reports.keys() <= {COST}:
        return False
    return not any(side.tokens or side.calls or side.searches for one in rows for side in (one.billed, one.recorded))


def judge(row: RowComparison, tolerance: float) -> Judgement:
    billed, recorded = row.billed, row.recorded
    if row.charge in ("untraced", "code_execution") or (row.charge == "unknown" and (billed.cost_usd or 0) <= 0):
        return Judgement("not_traced")
    gaps = {name: _count_gap(row, name, tolerance) for name in ("input_tokens", "output_tokens", "searches")}
    cache = _cache_differences(billed, recorded, tolerance)
    money, calls = _money_gap(row, tolerance), _count_gap(row, "calls", tolerance)
    differs = (*(name for name, gap in gaps.items() if gap), *cache, *["calls"] * bool(calls))
    differs += ("cost_usd",) * bool(money)

    direction = sum(gaps.values()) or next(filter(None, gaps.values()), 0)
    # One span may stand for several requests, so their count decides only where there are no tokens to go by.
    if not direction and not billed.tokens:
        direction = calls
    if not direction and money and _is_due_to_usage(row, money, tolerance):
        direction = 1 if money > 0 else -1
    if not direction and billed.cost_usd == 0 and recorded.cost_usd is None and recorded.tokens and not row.lines:
        direction = -1  # unpriced, and nowhere on the bill
    if direction:
        return Judgement("calls_missing" if direction > 0 else "calls_extra", differs)
    has_usage = billed.input_tokens is not None or billed.searches is not None
    if money or (cache and billed.cost_usd is None):
        return Judgement("price_differs", differs, has_usage)
    return Judgement("match", (), has_usage)


def judge_sized_gaps(
    row: RowComparison, judgement: Judgement, tolerance: float, missing_usd: float, worths: list[float]
) -> Judgement:
    """Judge first whether gaps of this size explain the missing tokens, and then whether those explain the money.

    `worths` are what the tokens may be worth, the likeliest first. Without any, there is only the money to go by.
    """
    difference = (row.billed.cost_usd or 0) - (row.recorded.cost_usd or 0)
    tokens_usd = worths[0] if worths and worths[0] > 0 else None
    if (short := tokens_usd or difference) <= 0:
        return judgement._replace(verdict="known_gap")
    gaps = SizedGaps(missing_usd, tokens_usd, 0)
    if short > missing_usd * _ESTIMATE_FACTOR:
        return judgement._replace(gaps=gaps._replace(unexplained_usd=short - missing_usd))
    low, high = min([missing_usd, *worths]), max([missing_usd, *worths])  # a gap may have a rate of its own
    if tokens_usd and (_money_gap(row, tolerance, low) < 0 or _money_gap(row, tolerance, high) > 0):
        return judgement._replace(
            verdict="price_differs",
            differs=tuple(dict.fromkeys((*judgement.differs, "cost_usd"))),
            gaps=gaps._replace(unexplained_usd=difference - missing_usd),
        )
    return judgement._replace(verdict="known_gap", gaps=gaps)


def _usage_spread(row: RowComparison) -> float:
    """The largest share by which a token count of the ledger is off."""
    pairs = ((getattr(row.billed, name), getattr(row.recorded, name)) for name in ("input_tokens", "output_tokens"))
    return max((abs(billed - (recorded or 0)) / billed for billed, recorded in pairs if billed), default=0.0)


def _count_gap(row: RowComparison, name: str, tolerance: float) -> int:
    """Positive if the ledger has too little, negative if it has too much, and 0 within the tolerance."""
    billed, recorded = getattr(row.billed, name), getattr(row.recorded, name) or 0
    if billed is None:
        return 0
    unbilled = (row.requests and getattr(row.requests.unbilled, name)) or 0
    short, excess = billed - (recorded - unbilled), max(recorded - billed, unbilled)
    return 0 if max(short, excess) <= tolerance * billed else int(short if short >= excess else -excess)


def _money_gap(row: RowComparison, tolerance: float, added_usd: float = 0.0) -> float:
    """The dollars that the ledger is short by, negative if it has too much, and 0 within the tolerance."""
    if row.billed.cost_usd is None:
        return 0.0
    (low, high), recorded = row.cost_range(), (row.recorded.cost_usd or 0.0) + added_usd
    unbilled = (row.requests and row.requests.unbilled.cost_usd) or 0.0
    short, excess = low - (recorded - unbilled), max(recorded - high, unbilled)
    allowed = tolerance * abs(row.billed.cost_usd) + _COST_STEP_USD * max(row.recorded.calls or 0, 1000)
    return 0.0 if max(short, excess) <= allowed else short if short >= excess else -excess


def _cache_differences(billed: Amounts, recorded: Amounts, tolerance: float) -> list[str]:
    """The names of the cache counts that differ.

    They are measured against the input that was not read from the cache, since a few tokens of a rare kind cost little.
    """
    fresh = (billed.input_tokens or 0) - (billed.cached_input_tokens or 0)
    differing = []
    for name in _CACHE_COUNTS:
        if (count := getattr(billed, name)) is not None:
            gap = abs(count - (getattr(recorded, name) or 0))
            moved = abs(gap - abs((billed.input_tokens or 0) - (recorded.input_tokens or 0)))
            if gap > tolerance * max(count, fresh) or min(gap, moved) > tolerance * max(fresh, count / 10):
                differing.append(name)
    return differing


def _is_due_to_usage(row: RowComparison, money: float, tolerance: float) -> bool:
    """True if missing or extra calls explain a gap of `money` dollars, although no count is beyond the tolerance."""
    billed, recorded = row.billed, row.recorded
    if billed.input_tokens is None and billed.searches is None:  # without counts, only an empty side shows that
        return recorded.is_empty and not row.recorded_models if money > 0 else not row.cost_lines
    if money > 0 and row.has_owner_without_usage:
        return True
    # The tokens may be just within the tolerance, and their cost just beyond it.
    same_way = money * (billed.tokens - recorded.tokens) > 0
    return same_way and not _money_gap(row, tolerance + _usage_spread(row))
