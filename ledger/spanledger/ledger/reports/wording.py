"""Figures as people read them, in the terminal and in the ledger's own sentences."""

from collections.abc import Iterable
from datetime import datetime
from decimal import ROUND_HALF_UP, Decimal, localcontext
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the commands import this module at start-up
    from spanledger.ledger.models import Gaps, Totals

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


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def nonzero_flags(flags: Iterable[tuple[str, int]]) -> str:
    """Lists the gaps or caveats that are not 0, each with its count."""
    return ", ".join(f"{name}: {number:,}" for name, number in flags if number)


def at_least(figure: str, *, complete: bool) -> str:
    return figure if complete or figure == UNKNOWN else f"≥ {figure}"


def cost_of(totals: "Totals", name: str = "estimated_cost_usd") -> str:
    return at_least(money(totals[name]), complete=totals.complete)


def tokens_of(totals: "Totals", name: str = "total_tokens") -> str:
    return at_least(count(totals[name]), complete=not totals.gaps.hide("tokens"))


def cost_and_tokens(usd: float | None, tokens: int | None, gaps: "Gaps") -> str:
    cost = at_least(money(usd), complete=not gaps.hide("cost"))
    return f"{cost} and {at_least(count(tokens), complete=not gaps.hide('tokens'))} tokens"
