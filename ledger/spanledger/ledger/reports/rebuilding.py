"""How a rebuild moved the totals."""

from collections.abc import Iterable
from typing import NamedTuple

from spanledger.ledger.reports.totals import usd
from spanledger.ledger.store import Rebuilt
from spanledger.ledger.sums import Sums, add_up


class Spend(NamedTuple):
    cost_usd: float | None
    calls: int
    tokens: int
    unpriced_calls: int


class Move(NamedTuple):
    before: Spend
    after: Spend

    @property
    def change_usd(self) -> float:
        return round((self.after.cost_usd or 0) - (self.before.cost_usd or 0), 9)


def whole_move(rebuilt: Rebuilt) -> Move:
    return Move(_spend(rebuilt.before.values()), _spend(rebuilt.after.values()))


def moves_by_model(rebuilt: Rebuilt) -> list[tuple[str | None, str | None, Move]]:
    """Provider, model and move, with the largest change of cost first."""
    sides = (rebuilt.before, rebuilt.after)
    moves = [
        (*key, Move(*(_spend([side[key]] if key in side else []) for side in sides))) for key in sides[0] | sides[1]
    ]
    return sorted((one for one in moves if one[2].before != one[2].after), key=lambda one: -abs(one[2].change_usd))


def _spend(parts: Iterable[Sums]) -> Spend:
    sums = add_up([Sums(cost_nanos=0), *parts]).stated()
    return Spend(usd(sums.cost_nanos), sums.llm_step_count, sums.total_tokens or 0, sums.unpriced_calls)
