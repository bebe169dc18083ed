"""What the ledger lacks and what it has too much, kept apart so that a discount cannot cancel missing calls."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from spanledger.ledger.reconciling.ledger_side import LedgerSide, worth_of
from spanledger.ledger.reconciling.lines import TokenKind
from spanledger.ledger.reconciling.verdicts import ALL_MODELS, Judgement, RowComparison

_BATCH_SHARE = 0.5  # of the standard rate, and no tier costs less
_PRIORITY_SHARE = 2


class Apart(NamedTuple):
    """Both are zero or more."""

    shortfall: float = 0.0
    excess: float = 0.0


def added_up(parts: Iterable[Apart]) -> Apart:
    return Apart(*map(sum, zip(*parts, strict=True)))


def tokens_apart(row: RowComparison) -> Apart:
    if row.billed.input_tokens is None:
        return Apart()
    unbilled = row.requests.unbilled if row.requests else None
    sides = []
    for name in ("input_tokens", "output_tokens"):
        short = (getattr(row.billed, name) or 0) - (getattr(row.recorded, name) or 0)
        excess = max(-short, getattr(unbilled, name, None) or 0)
        sides.append(Apart(short + excess, excess))
    return added_up(sides)


def dollars_apart(
    judgements: dict[RowComparison, Judgement], ledger: LedgerSide, tolerance: float
) -> tuple[dict[RowComparison, Apart], dict[RowComparison, Judgement]]:
    """Split the differences in cost of one period's rows.

    Also returns a new judgement for a row of all models, if its cost differs by more than its models' calls explain.
    """
    found = {row: _stated(row) if one.verdict != "not_traced" else Apart() for row, one in judgements.items()}
    revised = {}
    for main, group in _groups(list(judgements)):
        differing = [row for row in group if row.billed.input_tokens is not None and not judgements[row].usage_agrees]
        if not (differing and main.period.has_costs):
            continue
        of_usage = {row: _usage_worth(row, ledger) for row in differing}
        missing, extra = added_up(of_usage.values())
        shortfall, excess = added_up(found[row] for row in group)
        billed = sum(row.billed.cost_usd or 0 for row in group)
        whole = sum(row.recorded.cost_usd or 0 for row in group) + missing - extra
        # One model's missing calls cost what its others did. Of several models, any may have the discount.
        is_one_model = sum(row is not main for row in group) <= 1
        missing = min(missing * billed / whole, missing) if is_one_model and whole > 0 else min(missing, billed)
        hidden = max(missing - shortfall, extra - excess)
        if hidden > sum(high - low for low, high in (row.cost_range() for row in group if row.cost_lines)) + 1e-9:
            found[main] = Apart(*(usd + hidden for usd in found[main]))
        for row in (row for row in of_usage if row is not main):  # its cost is in the row of all models
            found[row] = Apart(*map(min, of_usage[row], found[main]))
            found[main] = Apart(*(whole - part for whole, part in zip(found[main], found[row], strict=True)))
        are_plain = all(judgements[row].verdict in ("calls_missing", "calls_extra") for row in differing)
        if main.billed.input_tokens is None and are_plain and _price_differs(main, differing, ledger, tolerance):
            revised[main] = Judgement("price_differs", ("cost_usd",), with_billed_usage_usd=whole)
    return found, revised


def unvalued_tokens(judgements: dict[RowComparison, Judgement], ledger: LedgerSide) -> dict[RowComparison, int]:
    """The billed tokens whose cost the ledger lacks, and that neither the bill nor any rate puts a figure on.

    Their cost is somewhere in the row of all models, where a discount on the ledger's other calls may hide it.
    """
    if all(one.verdict in ("match", "not_traced") for one in judgements.values()):
        return {}
    if not any(row.item == ALL_MODELS and row.billed.cost_usd and row.recorded.cost_usd for row in judgements):
        return {}
    return {
        row: row.billed.tokens
        for row in judgements
        if row.model and row.billed.cost_usd is None and row.billed.tokens and not _rates_of(row, ledger)
    }


def _price_differs(pooled: RowComparison, differing: list[RowComparison], ledger: LedgerSide, tolerance: float) -> bool:
    """True if the missing and the extra calls explain the cost of all models at none of their known rates."""
    least = most = pooled.recorded.cost_usd or 0.0
    for row in differing:
        cheap, dear = _usage_worth(row, ledger), _usage_worth(row, ledger, at_most=True)
        least, most = least + cheap.shortfall - dear.excess, most + dear.shortfall - cheap.excess
        if not _rates_of(row, ledger) or (row.billed.searches or 0) > (row.recorded.searches or 0):
            most = math.inf
        if (row.billed.searches or 0) < (row.recorded.searches or 0):
            least -= pooled.recorded_fees_usd
    (low, high), allowed = pooled.cost_range(), tolerance * abs(pooled.billed.cost_usd or 0) + 1e-6
    return bool(pooled.cost_lines and pooled.recorded.cost_usd) and (least > high + allowed or most < low - allowed)


def _stated(row: RowComparison) -> Apart:
    """What the two costs show by themselves, with the requests that were not billed. Rounding is no difference."""
    if row.billed.cost_usd is None:
        return Apart()
    (low, high), recorded = row.cost_range(), row.recorded.cost_usd or 0
    short = 0 if recorded and low <= recorded <= high else row.billed.cost_usd - recorded
    excess = max(-short, (row.requests and row.requests.unbilled.cost_usd) or 0)
    return Apart(short + excess, excess)


def _groups(rows: list[RowComparison]) -> Iterator[tuple[RowComparison, list[RowComparison]]]:
    """Yield the rows that hold the usage and the cost of the same calls, after the one that is about all of them."""
    of_models = [row for row in rows if row.charge == "model"]
    if pooled := next((row for row in of_models if row.item == ALL_MODELS), None):
        yield pooled, of_models
    else:
        yield from ((row, [row]) for row in of_models)


def _rates_of(row: RowComparison, ledger: LedgerSide) -> list[dict[str, float]]:
    """The rates that the ledger used for the row, or else the list's. Empty if the model has no price."""
    used = [one["rates"] for one in ledger.prices_used(row.period, row.recorded_models)]
    return used or list(filter(None, [ledger.listed_rates(row.period, row.model)]))


def _usage_worth(row: RowComparison, ledger: LedgerSide, *, at_most: bool = False) -> Apart:
    """The worth of the missing and of the extra tokens, at the lowest of their rates or else at the highest."""
    billed, recorded = row.billed_tokens_by_kind(), row.recorded.tokens_by_kind()
    short = {kind: count - recorded[kind] for kind, count in billed.items()}
    sides: tuple[dict[TokenKind, int], ...] = ({"output": short.pop("output")}, short)
    used = ledger.prices_used(row.period, row.recorded_models)
    rates, pick = _rates_of(row, ledger), max if at_most else min
    has_unknown_tier = row.tiers and not any(one.get("service_tier") for one in used)
    share = (_PRIORITY_SHARE if at_most else _BATCH_SHARE) if has_unknown_tier else 1
    worths = [share * pick((worth_of(tokens, one) for one in rates), key=abs, default=0) for tokens in sides]
    return Apart(sum(max(usd, 0) for usd in worths), sum(max(-usd, 0) for usd in worths))
