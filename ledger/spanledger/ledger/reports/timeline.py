"""Spend over time, for a stacked chart. Periods in which nothing was spent keep their place."""

from collections import defaultdict
from collections.abc import Iterable
from time import time_ns
from typing import Literal

from spanledger.ledger.models import Model, Totals
from spanledger.ledger.reports.periods import period_name, period_range
from spanledger.ledger.reports.totals import totals_of
from spanledger.ledger.reports.usage import Engine, coarser
from spanledger.ledger.store import PERIODS, GroupSums, Key, Question, Window
from spanledger.ledger.sums import Sums

MAX_SERIES = 7
MAX_BARS = 400
_MOST_HOURS = 49  # two days, which need not begin on the hour
_NS_PER_HOUR = 3_600 * 10**9

Measure = Literal["cost", "tokens"]


class Bar(Model):
    period: str
    totals: Totals | None
    """None where nothing was spent."""
    parts: list[float]
    """The measure of each series, and last that of all others."""


class Timeline(Model):
    period: str
    series: list[str | None]
    """The stacked dimension's largest values."""
    bars: list[Bar]
    is_cut: bool
    """There were more periods before the first."""


def timeline(groups_of: Engine, question: Question, measure: Measure) -> Timeline:
    """Along the question's finest period, or one that suits its length. Its first other dimension is stacked."""
    stacked = [name for name in question.dimensions if name not in PERIODS][:1]
    asked = next((name for name in PERIODS if name in question.dimensions), None)
    period = asked or "day"
    groups = groups_of(question.by(period, *stacked))
    if not groups:
        return Timeline(period=period, series=[], bars=[], is_cut=False)
    if not asked and (period := _suitable_period(*_extent(question.window, "day", groups))) != "day":
        groups = groups_of(question.by(period, *stacked))

    series = _largest(groups, measure) if stacked else []
    by_period: dict[str, list[GroupSums]] = defaultdict(list)
    for group in groups:
        by_period[period_name(period, _start(group))].append(group)
    names = _latest_periods(period, *_extent(question.window, period, groups))
    sums = coarser(groups, groups_of, question.by(period))
    bars = [
        _bar(name, by_period[name], sums.get(period_range(period, name)[:1], Sums()), series, measure)
        for name in names[-MAX_BARS:]
    ]
    return Timeline.model_validate({"period": period, "series": series, "bars": bars, "is_cut": len(names) > MAX_BARS})


def _start(group: GroupSums) -> int:
    return int(group.keys[0] or 0)


def _extent(window: Window, period: str, groups: list[GroupSums]) -> tuple[int, int]:
    """The window, where it has ends. It reaches into the future only as far as the spend does."""
    starts = list(map(_start, groups))
    _, end = period_range(period, period_name(period, max(starts)))
    if window.since_ns is not None or window.until_ns is not None:
        end = max(end, time_ns())
    return min(starts) if window.since_ns is None else window.since_ns, min(end, window.until_ns or end)


def _suitable_period(since_ns: int, until_ns: int) -> str:
    hours = (until_ns - since_ns) / _NS_PER_HOUR
    return "hour" if hours <= _MOST_HOURS else "day" if hours / 24 < MAX_BARS - 1 else "month"


def _latest_periods(period: str, since_ns: int, until_ns: int) -> list[str]:
    """In time order, and one more than can be shown at most."""
    names: list[str] = []
    while until_ns > since_ns and len(names) <= MAX_BARS:
        names.append(period_name(period, until_ns - 1))
        until_ns, _ = period_range(period, names[-1])
    return names[::-1]


def _size(sums: Sums, measure: Measure) -> int:
    return (sums.cost_nanos if measure == "cost" else sums.total_tokens) or 0


def _sizes(groups: Iterable[GroupSums], measure: Measure) -> dict[Key, int]:
    """By the stacked dimension's value."""
    sizes: dict[Key, int] = defaultdict(int)
    for group in groups:
        sizes[group.keys[-1]] += _size(group.sums, measure)
    return sizes


def _largest(groups: list[GroupSums], measure: Measure) -> list[Key]:
    sizes = _sizes(groups, measure)
    return sorted(filter(sizes.get, sizes), key=lambda key: (-sizes[key], str(key)))[:MAX_SERIES]


def _bar(period: str, groups: list[GroupSums], sums: Sums, series: list[Key], measure: Measure) -> Bar:
    sizes, unit = _sizes(groups, measure), 1e9 if measure == "cost" else 1
    parts = [*(sizes.pop(key, 0) for key in series), sum(sizes.values())]
    totals = totals_of(sums)
    is_quiet = totals["complete"] and not any(parts)
    return Bar.model_validate(
        {"period": period, "totals": None if is_quiet else totals, "parts": [part / unit for part in parts]}
    )
