"""Which groups an answer lists and in what order, with subtotals and the sums of the groups that it leaves out."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from spanledger.ledger.errors import BadInput
from spanledger.ledger.reports.parameters import period_name
from spanledger.ledger.reports.totals import FieldValues, totals_of
from spanledger.ledger.store import PERIODS, GroupKey, GroupSums
from spanledger.ledger.sums import Sums, add_up

USUAL_GROUPS = 1_000
MAX_GROUPS = 100_000

Keys = tuple[GroupKey, ...]


@dataclass(frozen=True)
class Extent:
    """How much of an answer to list: its `top` groups, all of them, or else about `USUAL_GROUPS`."""

    top: int | None = None
    all_groups: bool = False

    def __post_init__(self) -> None:
        if self.top is not None and not (isinstance(self.top, int) and 1 <= self.top <= MAX_GROUPS):
            raise BadInput(f"top must be from 1 to {MAX_GROUPS:,}, not {self.top!r}.")

    def divide(self, groups: list[GroupSums], dimensions: Sequence[str]) -> tuple[list[GroupSums], list[GroupSums]]:
        """The groups to list, in time order or else the most expensive first, and those to leave out."""
        if self.all_groups and not self.top and len(groups) > MAX_GROUPS:
            raise BadInput(
                f"That makes {len(groups):,} groups, and the limit is {MAX_GROUPS:,}. Narrow it, or set top."
            )
        groups = sorted(groups, key=lambda group: _by_cost(group.keys, group.sums))
        most = self.top or (MAX_GROUPS if self.all_groups else USUAL_GROUPS)
        finest = next((dimensions.index(name) for name in PERIODS if name in dimensions), None)
        if self.top or finest is None:
            return groups[:most], groups[most:]
        groups.sort(key=lambda group: group.keys[finest])
        first = _first_of_whole_periods([group.keys[finest] for group in groups], most)
        return groups[first:], groups[:first]


def _by_cost(keys: Keys, sums: Sums) -> tuple[float, list[str]]:
    return -(sums.cost_nanos or 0), [str(key or "") for key in keys]


def _first_of_whole_periods(starts: list[GroupKey], most: int) -> int:
    """Where the latest periods begin that have `most` groups at most. The very latest is kept, however many it has."""
    if len(starts) <= most:
        return 0
    cut = starts[-most - 1]
    return starts.index(cut) + (0 if cut == starts[-1] else starts.count(cut))


def listing(
    groups: list[GroupSums],
    dimensions: tuple[str, ...],
    extent: Extent,
    of_runs: Mapping[GroupKey, Sums],
    by_first: Callable[[], Mapping[Keys, Sums]],
) -> FieldValues:
    """The fields of an answer that hold its groups. `by_first` adds them up by their first dimension."""
    listed, left_out = extent.divide(groups, dimensions)
    figures = partial(_figures, dimensions, of_runs)
    fields: FieldValues = {
        "items": [{**figures(group.keys, group.sums), "task_count": group.task_count} for group in listed],
        "rest": _rest(left_out),
        "group_count": len(groups),
    }
    if len(dimensions) < 2 or not listed or (extent.all_groups and not left_out):  # they could double a large file
        return fields
    sums, lacking = by_first(), defaultdict[Keys, list[GroupSums]](list)
    for group in left_out:
        lacking[group.keys[:1]].append(group)
    firsts = sorted({group.keys[:1] for group in listed}, key=lambda keys: _by_cost(keys, sums[keys]))
    if dimensions[0] in PERIODS and not extent.top:
        firsts.sort()
    subtotals = [{**figures(keys, sums[keys]), "rest": _rest(lacking.pop(keys, []))} for keys in firsts]
    beyond = [group for some in lacking.values() for group in some]
    return {**fields, "subtotals": subtotals, "beyond_subtotals": _rest(beyond)}


def _figures(dimensions: Iterable[str], of_runs: Mapping[GroupKey, Sums], values: Keys, sums: Sums) -> FieldValues:
    keys = {
        name: period_name(name, int(key or 0)) if name in PERIODS else key
        for name, key in zip(dimensions, values, strict=False)  # a subtotal has only the first
    }
    return {**totals_of(add_up([sums, of_runs[run]]) if (run := keys.get("run")) in of_runs else sums), "keys": keys}


def _rest(groups: list[GroupSums]) -> FieldValues | None:
    return {**totals_of(add_up(group.sums for group in groups)), "group_count": len(groups)} if groups else None
