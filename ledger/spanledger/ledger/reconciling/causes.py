"""Gathering the rows that differ by their cause, so that each cause is told once."""

from collections import defaultdict
from typing import NamedTuple

from spanledger.ledger.models import ReconciledCause, ReconciledRow
from spanledger.ledger.reconciling.explanations import RUNS_WITH_COMMANDS
from spanledger.ledger.reconciling.shortfalls import Apart, added_up
from spanledger.ledger.reconciling.verdicts import ALL_MODELS


class ExplainedRow(NamedTuple):
    row: ReconciledRow
    steps: list[str]
    dollars: Apart
    tokens: Apart
    unvalued_tokens: int


def causes_of(found: list[ExplainedRow], *, has_costs: bool) -> list[ReconciledCause]:
    """The rows must be in the answer's order, in which each day's models come before its row of all models."""
    positions, of_models = defaultdict(list), {}
    for position, (row, steps, *_) in enumerate(found):
        if row.verdict != "match":
            cause, day = (row.provider, row.verdict, *steps[:1]), (row.provider, row.verdict, row.since)
            if row.model:
                of_models[day] = cause
            elif row.charge == ALL_MODELS and row.verdict != "price_differs":  # it repeats what a model's row shows
                cause = of_models.get(day, cause)
            positions[cause].append(position)

    def size(some: list[int]) -> tuple[float, float]:
        return sum(sum(found[one].dollars) for one in some), sum(sum(found[one].tokens) for one in some)

    return [_cause(found, some, has_costs) for some in sorted(positions.values(), key=size, reverse=True)]


def _cause(found: list[ExplainedRow], positions: list[int], has_costs: bool) -> ReconciledCause:
    some = [found[position] for position in positions]
    shortfall, excess = (round(usd, 9) for usd in added_up(one.dollars for one in some))
    unvalued = sum(one.unvalued_tokens for one in some)
    return ReconciledCause(
        provider=some[0].row.provider,
        verdict=some[0].row.verdict,
        rows=positions,
        shortfall_usd=shortfall if has_costs and (shortfall or not unvalued) else None,
        unvalued_tokens=unvalued,
        excess_usd=excess if has_costs else None,
        next_step=" ".join(dict.fromkeys(step for one in some for step in one.steps)),
        commands=_commands([one.row for one in some if one.row.commands]),
    )


def _commands(rows: list[ReconciledRow]) -> list[str]:
    if rows and rows[0].verdict == "price_differs":  # each row ends in a rebuild, and the earliest serves all
        return [*dict.fromkeys(command for row in rows for command in row.commands[:-1]), rows[0].commands[-1]]
    return list(dict.fromkeys(command for row in rows for command in row.commands))[:RUNS_WITH_COMMANDS]
