"""Adding figures up, and telling unknown from zero. Every total, in accounting and in reports, is made of these."""

from collections.abc import Iterable
from itertools import compress
from typing import TYPE_CHECKING, Any, Self

from msgspec import Struct, defstruct
from msgspec.structs import astuple, replace

from spanledger.ledger.figures import (
    CALL_GAPS,
    FIGURES,
    FLAGS,
    GAPS,
    OPTIONAL_FIGURES,
    SIZE_OF_GAPS,
    UNKNOWN_UNLESS_REPORTED,
    USAGE_COLUMNS,
    total,
)

_NAMES = (*FIGURES, *FLAGS)
_INDEXES = range(len(_NAMES))
_INDEXES_OF_UNKNOWNS = tuple(map(_NAMES.index, UNKNOWN_UNLESS_REPORTED))
_ZEROS, _UNKNOWN_TOKENS = dict.fromkeys(UNKNOWN_UNLESS_REPORTED, 0), dict.fromkeys(USAGE_COLUMNS)

if TYPE_CHECKING:

    class _Fields(Struct):
        def __init__(self, *values: float | None, **figures: float | None) -> None: ...
        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...

else:
    _Fields = defstruct("_Fields", [(name, Any, None if name in OPTIONAL_FIGURES else 0) for name in _NAMES], gc=False)


class Sums(_Fields):
    """Has a field for each of `FIGURES`, and then one for each of `FLAGS`. None means that nothing was reported."""

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)

    @property
    def total_tokens(self) -> int | None:
        return total(self.input_tokens, self.output_tokens)

    def flags(self) -> dict[str, int]:
        """Returns the count of each gap and caveat that is above zero."""
        counts = astuple(self)[len(FIGURES) :]
        return dict(compress(zip(FLAGS, counts, strict=True), counts)) if any(counts) else {}

    def only_call_gaps(self) -> "Sums":
        """The gaps of the calls and their size, with none of the spend."""
        return Sums(**{name: self[name] for name in (*CALL_GAPS, *SIZE_OF_GAPS)})

    def gaps(self) -> dict[str, int]:
        """Returns the count of each gap that is above zero."""
        return {name: count for name, count in self.flags().items() if name in GAPS}

    def missing_cost_nanos(self) -> float | None:
        """Returns an estimate of what the gaps cost: 0 if there is no gap, and None if any has no size."""
        return (self.missing_nanos or 0) if sum(self.gaps().values()) == (self.sized_gaps or 0) else None

    def stated(self) -> Self:
        """Returns the sums as shown to a user. Add up first: these zeros would pass for reported ones in a larger sum.

        Work that cannot have been billed took 0 tokens and cost 0. That is tool calls, refused requests, and whatever
        accounting has given a cost of 0. But beside a call whose figures are missing, a 0 would be a false claim.
        """
        if self.cost_nanos:
            return self
        if not any(map(self.__getitem__, CALL_GAPS)):
            is_unbilled = self.cost_nanos == 0 or self.tool_call_count or self.failed_llm_step_count
            return replace(self, **_ZEROS) if is_unbilled and not (self.llm_step_count or self.total_tokens) else self
        cost_nanos = self.cost_nanos if self.input_tokens and not self.unpriced_calls else None
        return replace(self, cost_nanos=cost_nanos, **({} if self.total_tokens else _UNKNOWN_TOKENS))


def add_up(parts: Iterable[Sums]) -> Sums:
    rest = iter(parts)
    sums = list(astuple(next(rest, None) or Sums()))
    for part in rest:
        values = astuple(part)
        for index in compress(_INDEXES, values):
            sums[index] = (sums[index] or 0) + values[index]
        for index in _INDEXES_OF_UNKNOWNS:
            if sums[index] is None:
                sums[index] = values[index]
    return Sums(*sums)
