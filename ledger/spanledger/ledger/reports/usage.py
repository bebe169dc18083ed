"""Spend in any grouping: as a table, over time, or as series for monitoring."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from time import time_ns
from typing import Literal, NamedTuple

from spanledger.ledger.figures import GAPS, TASK_FLAGS, PublicModel
from spanledger.ledger.models import Totals, UsageReport
from spanledger.ledger.reports.advice import advice_for
from spanledger.ledger.reports.listing import Extent, listing
from spanledger.ledger.reports.parameters import Period, period_name, period_of, period_range
from spanledger.ledger.reports.questions import parse_question, typo_hints
from spanledger.ledger.reports.totals import FieldValues, gaps_of_runs, totals_of
from spanledger.ledger.store import (
    KIND,
    MODEL_DIMENSIONS,
    MODEL_NAMES,
    PERIODS,
    GroupKey,
    GroupSums,
    Question,
    Snapshot,
    TimeRange,
)
from spanledger.ledger.sums import Sums, add_up

MAX_BARS = 400
MAX_CHART_SERIES = 7
MAX_MONITORED_SERIES = 100
MAX_SERIES_LABEL_CHARS = 120
_MOST_HOURS = 49  # two days, which need not begin on the hour
_NS_PER_HOUR = 3_600 * 10**9
_OF_AGENT = ("agent", "node", "tool")

GroupQuery = Callable[[Question], list[GroupSums]]
"""Adds up a question's groups, in the store or in the copy in ClickHouse."""
Measure = Literal["cost", "tokens"]


class Bar(PublicModel):
    period: str
    totals: Totals | None
    """The period's totals, or None if nothing was spent."""
    parts: list[float]
    """The measure of each series, and last that of all others."""


class Timeline(PublicModel):
    """The data of a stacked chart. Periods in which nothing was spent keep their place."""

    period: str
    series: list[str | None]
    """The stacked dimension's largest values."""
    bars: list[Bar]
    is_cut: bool
    """Whether there were more periods before the first bar."""


class SeriesLabels(NamedTuple):
    """The labels of a series in /metrics. An empty label means none."""

    provider: str = ""
    model: str = ""
    service: str = ""


_OTHERS = SeriesLabels("(other)", "(other)", "(other)")


@dataclass(frozen=True)
class SpendSeries:
    """Spend for a monitoring system: a bounded number of series, which add up to the ledger's totals."""

    series: dict[SeriesLabels, Sums]
    whole: Sums
    """The total, which carries the gaps of tasks and runs. Under labels, one task could count several times."""


def usage_report(
    snapshot: Snapshot, question: Question, groups_of: GroupQuery, *, extent: Extent, period: Period
) -> UsageReport:
    is_by_model = any(dimension in MODEL_DIMENSIONS for dimension in question.dimensions)
    groups = groups_of(question.by(*question.dimensions, KIND) if is_by_model else question)
    of_runs = gaps_of_runs(snapshot, question)
    total = _total(groups, groups_of, question, of_runs)

    if is_by_model:  # tools have none
        groups = [GroupSums(one.keys[:-1], one.task_count, one.sums) for one in groups if one.keys[-1] == "model"]
    by_first = partial(_coarser, groups, groups_of, question.by(*question.dimensions[:1]))
    by_model = groups_of(question.by("model")) if total["gaps"]["unpriced_calls"] else ()
    unpriced = (group.keys[0] for group in by_model if group.sums.unpriced_calls)
    return UsageReport.model_validate(
        {
            **listing(groups, question.dimensions, extent, of_runs, by_first),
            "dimensions": question.dimensions,
            "since": period.since,
            "until": period.until,
            "total": total,
            "advice": advice_for(snapshot, total, unpriced, partial(snapshot.advice.matching, question)),
            "hints": typo_hints(snapshot, question),
            "prices_as_of": snapshot.prices.as_of(),
        }
    )


def total_of(snapshot: Snapshot, question: Question) -> FieldValues:
    """The `total` that `usage_report` would give."""
    groups_of = snapshot.usage.groups
    return _total(groups_of(question.by()), groups_of, question, gaps_of_runs(snapshot, question))


def _total(
    groups: list[GroupSums], groups_of: GroupQuery, question: Question, of_runs: Mapping[GroupKey, Sums]
) -> FieldValues:
    whole = add_up(_coarser(groups, groups_of, question.by()).values())
    return totals_of(add_up([whole, *of_runs.values(), *_gaps_that_may_match(groups_of, question, whole)]))


def _coarser(groups: list[GroupSums], groups_of: GroupQuery, question: Question) -> dict[tuple[GroupKey, ...], Sums]:
    """Adds the groups up by their first keys, which are the dimensions of `question`."""
    if len(groups) > 1 and any(getattr(group.sums, name) for group in groups for name in TASK_FLAGS):
        groups = groups_of(question)  # a task's own gaps stand in each of its groups, so those do not add up
    parts: dict[tuple[GroupKey, ...], list[Sums]] = {}
    for group in groups:
        parts.setdefault(group.keys[: len(question.dimensions)], []).append(group.sums)
    return {keys: add_up(sums) for keys, sums in parts.items()}


def _gaps_that_may_match(groups_of: GroupQuery, question: Question, matching: Sums) -> Iterator[Sums]:
    """The gaps that the filters leave out only because it is not known which model, agent or tool they concern."""
    of_model = [one for one in question.filters if one.dimension in MODEL_DIMENSIONS]
    if of_model or any(one.dimension in _OF_AGENT for one in question.filters):
        others = (one for one in question.filters if one.dimension not in (*MODEL_DIMENSIONS, *_OF_AGENT))
        for group in groups_of(Question((), tuple(others), question.window)):
            yield Sums(**{name: group.sums[name] - matching[name] for name, gap in GAPS.items() if gap.of_any_model})
    if of_model:
        others = (one for one in question.filters if one not in of_model)
        for group in groups_of(Question((*MODEL_DIMENSIONS, KIND), tuple(others), question.window)):
            keys = dict(zip((*MODEL_DIMENSIONS, KIND), group.keys, strict=True))
            met = MODEL_NAMES if keys["model"] in question.aliases else ()
            unmet = [
                keys[one.dimension] for one in of_model if not (one.dimension in met or one.admits(keys[one.dimension]))
            ]
            if keys[KIND] != "task" and (unmet or keys[KIND] != "model") and not any(unmet):
                yield group.sums.only_call_gaps()


def timeline(groups_of: GroupQuery, question: Question, measure: Measure) -> Timeline:
    """Charts spend by the question's finest period, or one that suits it, stacked by its first other dimension."""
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
    sums = _coarser(groups, groups_of, question.by(period))
    bars = [
        _bar(name, by_period[name], sums.get(period_range(period, name)[:1], Sums()), series, measure)
        for name in names[-MAX_BARS:]
    ]
    return Timeline.model_validate({"period": period, "series": series, "bars": bars, "is_cut": len(names) > MAX_BARS})


def _start(group: GroupSums) -> int:
    return int(group.keys[0] or 0)


def _extent(window: TimeRange, period: str, groups: list[GroupSums]) -> tuple[int, int]:
    """The start and the end of the chart: the window, where it has ends. It runs into the future only with spend."""
    starts = list(map(_start, groups))
    _, end = period_range(period, period_name(period, max(starts)))
    if window.since_ns is not None or window.until_ns is not None:
        end = max(end, time_ns())
    return min(starts) if window.since_ns is None else window.since_ns, min(end, window.until_ns or end)


def _suitable_period(since_ns: int, until_ns: int) -> str:
    hours = (until_ns - since_ns) / _NS_PER_HOUR
    return "hour" if hours <= _MOST_HOURS else "day" if hours / 24 < MAX_BARS - 1 else "month"


def _latest_periods(period: str, since_ns: int, until_ns: int) -> list[str]:
    """The names of the last periods in time order, at most one more than can be shown."""
    names: list[str] = []
    while until_ns > since_ns and len(names) <= MAX_BARS:
        names.append(period_name(period, until_ns - 1))
        until_ns, _ = period_range(period, names[-1])
    return names[::-1]


def _size(sums: Sums, measure: Measure) -> int:
    return (sums.cost_nanos if measure == "cost" else sums.total_tokens) or 0


def _sizes(groups: Iterable[GroupSums], measure: Measure) -> dict[GroupKey, int]:
    """The measure for each value of the stacked dimension."""
    sizes: dict[GroupKey, int] = defaultdict(int)
    for group in groups:
        sizes[group.keys[-1]] += _size(group.sums, measure)
    return sizes


def _largest(groups: list[GroupSums], measure: Measure) -> list[GroupKey]:
    sizes = _sizes(groups, measure)
    return sorted(filter(sizes.get, sizes), key=lambda key: (-sizes[key], str(key)))[:MAX_CHART_SERIES]


def _bar(period: str, groups: list[GroupSums], sums: Sums, series: list[GroupKey], measure: Measure) -> Bar:
    sizes, unit = _sizes(groups, measure), 1e9 if measure == "cost" else 1
    parts = [*(sizes.pop(key, 0) for key in series), sum(sizes.values())]
    totals = totals_of(sums)
    is_quiet = totals["complete"] and not any(parts)
    return Bar.model_validate(
        {"period": period, "totals": None if is_quiet else totals, "parts": [part / unit for part in parts]}
    )


def all_spend(snapshot: Snapshot) -> SpendSeries:
    question = Question()
    return _series(snapshot, question, [group.sums for group in snapshot.usage.groups(question)])


def last_hour_of_spend(snapshot: Snapshot) -> SpendSeries:
    """The last hour's spend, without open tasks' own gaps, since the spans that are still to come may close them."""
    question = parse_question(snapshot, period=period_of("1h", None))
    by_status = snapshot.usage.groups(question.by("status"))
    parts = [Sums(open_tasks=group.task_count) if group.keys == ("open",) else group.sums for group in by_status]
    return _series(snapshot, question, parts)


def _series(snapshot: Snapshot, question: Question, of_tasks: list[Sums]) -> SpendSeries:
    of_runs = list(gaps_of_runs(snapshot, question).values())
    groups = snapshot.usage.groups(question.by(*SeriesLabels._fields))
    groups.sort(key=lambda one: (-(one.sums.cost_nanos or 0), -one.sums.llm_step_count, str(one.keys)))
    parts: dict[SeriesLabels, list[Sums]] = defaultdict(list)
    for rank, group in enumerate(groups):
        labels = SeriesLabels(*(str(key or "")[:MAX_SERIES_LABEL_CHARS] for key in group.keys))
        parts[labels if rank < MAX_MONITORED_SERIES else _OTHERS].append(group.sums)
    return SpendSeries({labels: add_up(sums).stated() for labels, sums in parts.items()}, add_up(of_tasks + of_runs))
