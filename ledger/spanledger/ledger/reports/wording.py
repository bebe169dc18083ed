"""Figures as people read them, in the terminal and in the ledger's own sentences."""

from collections.abc import Iterable
from datetime import datetime
from decimal import ROUND_HALF_UP, Decimal, localcontext
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the commands import this module at start-up
    from spanledger.ledger.models import Aggregate, Call, Totals

UNKNOWN = "unknown"


def rounded(value: float, places: int) -> str:
    """The digits that JSON shows, with a half rounded away from zero. The page has the same rule."""
    with localcontext(rounding=ROUND_HALF_UP):
        return f"{Decimal(repr(value)):z,.{places}f}"


def count(value: float | None) -> str:
    return UNKNOWN if value is None else rounded(value, 0)


def money(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    size = abs(value)
    digits = 2 if size >= 100 or not size else 4 if size >= 0.01 else 6 if size >= 1e-6 else 9
    return f"{'-' if value < 0 else ''}${rounded(size, digits)}"


def percent(value: float | None) -> str:
    return UNKNOWN if value is None else f"{rounded(value, 1)}%"


def duration(ms: float | None) -> str:
    if ms is None:
        return UNKNOWN
    return f"{rounded(ms, 0)} ms" if abs(ms) < 10_000 else f"{rounded(ms / 1000, 1)} s"


def when(moment: datetime | None) -> str:
    return "-" if moment is None else f"{moment:%Y-%m-%d %H:%M:%S}"


def status_name(status: str) -> str:
    """The page has the same words."""
    return "in progress" if status == "open" else status.replace("_", " ")


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def nonzero_flags(flags: Iterable[tuple[str, int]]) -> str:
    """Lists the gaps or caveats that are not 0, each with its count."""
    return ", ".join(f"{name}: {number:,}" for name, number in flags if number)


def at_least(figure: str, *, complete: bool) -> str:
    return figure if complete or figure == UNKNOWN else f"≥ {figure}"


def about(usd: float) -> str:
    """An estimate, as short as a table's cell needs it."""
    return f"~{money(usd)}"


def cost_in_words(usd: float | None, missing_usd: float | None, *, complete: bool) -> str:
    """A cost, with the size of its gaps if they have one. The page has the same words."""
    return at_least(money(usd), complete=complete) + _missing(usd, missing_usd)


def cost_in_brief(usd: float | None, missing_usd: float | None, *, complete: bool) -> str:
    """The same for a table's cell."""
    known = at_least(money(usd), complete=complete)
    if not missing_usd:
        return known
    return about(missing_usd) if usd is None else f"{known} + {about(missing_usd)}"


def cost_of(totals: "Totals") -> str:
    return cost_in_words(totals.estimated_cost_usd, totals.missing_cost_usd, complete=totals.complete)


def cost_cell(totals: "Totals") -> str:
    return cost_in_brief(totals.estimated_cost_usd, totals.missing_cost_usd, complete=totals.complete)


def call_cost_cell(call: "Call") -> str:
    return cost_in_brief(call.estimated_cost_usd, call.missing_cost_usd, complete=not call.missing_cost_usd)


def at_most(figure: str, *, exact: bool) -> str:
    return figure if exact or figure == UNKNOWN else f"≤ {figure}"


def time_of(call: "Call") -> str:
    return at_most(duration(call.tool_latency_ms if call.type == "tool" else call.elapsed_ms), exact=not call.inferred)


def tokens_of(totals: "Totals", name: str = "total_tokens") -> str:
    return at_least(count(totals[name]), complete=not totals.gaps.hide("tokens"))


def waste_in_words(totals: "Aggregate") -> str:
    cost = at_least(money(totals.wasted_cost_usd), complete=not totals.wasted_gaps.hide("cost"))
    tokens = at_least(count(totals.wasted_tokens), complete=not totals.wasted_gaps.hide("tokens"))
    missing = _missing(totals.wasted_cost_usd, totals.wasted_missing_cost_usd)
    return f"{cost} and {tokens} tokens on failed and cancelled tasks{missing}"


def _missing(usd: float | None, missing_usd: float | None) -> str:
    return f", {'but' if usd is None else 'and'} about {money(missing_usd)} is missing" if missing_usd else ""
