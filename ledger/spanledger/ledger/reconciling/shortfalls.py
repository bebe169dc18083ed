"""What the ledger lacks and what it has too much, kept apart so that a discount cannot cancel missing calls."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from spanledger.ledger.reconciling.ledger_side import LedgerSide, worth_of
from spanledger.ledger.reconciling.lines import TokenKind
from spanledger.ledger.reconciling.verdicts import ALL_MODELS, Judgement, RowComparison

_BATCH_SHARE = 0.5  # of the standard rate, and no tier costs less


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


def dollars_apart(judgements: dict[RowComparison, Judgement], ledger: LedgerSide) -> dict[RowComparison, Apart]:
    """Split the differences in cost of one period's rows."""
    found = {row: _stated(row) if one.verdict != "not_traced" else Apart() for row, one in judgements.items()}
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
        missing = min(missing * billed / whole, missing) if len(group) == 1 and whole > 0 else min(missing, billed)
        hidden = max(missing - shortfall, extra - excess)
        if hidden > sum(high - low for low, high in (row.cost_range() for row in group if row.cost_lines)) + 1e-9:
            found[main] = Apart(*(usd + hidden for usd in found[main]))
        for row in (row for row in of_usage if row is not main):  # its cost is in the row of all models
            found[row] = Apart(*map(min, of_usage[row], found[main]))
            found[main] = Apart(*(whole - part for whole, part in zip(found[main], found[row], strict=True)))
    return found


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


def _usage_worth(row: RowComparison, ledger: LedgerSide) -> Apart:
    """The worth of the missing and of the extra tokens. Where rates differ it takes the lowest, to overstate none."""
    billed, recorded = row.billed_tokens_by_kind(), row.recorded.tokens_by_kind()
    short = {kind: count - recorded[kind] for kind, count in billed.items()}
    sides: tuple[dict[TokenKind, int], ...] = ({"output": short.pop("output")}, short)
    used = ledger.prices_used(row.period, row.recorded_models)
    rates = [one["rates"] for one in used] or [ledger.listed_rates(row.period, row.model)]
    share = _BATCH_SHARE if row.tiers and not any(one.get("service_tier") for one in used) else 1
    worths = [share * min((worth_of(tokens, one) for one in rates), key=abs) for tokens in sides]
    return Apart(sum(max(usd, 0) for usd in worths), sum(max(-usd, 0) for usd in worths))
