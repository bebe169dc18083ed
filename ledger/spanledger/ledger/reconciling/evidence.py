"""What the ledger knows about a row that differs, such as its gaps, its duplicates and the prices that it used."""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cache, cached_property
from typing import NamedTuple

from spanledger.ledger.model_names import model_name
from spanledger.ledger.models import FlaggedCall, RunGaps
from spanledger.ledger.reconciling.implied_prices import Doubt, ImpliedPrice
from spanledger.ledger.reconciling.ledger_side import NS_PER_S, LedgerSide, ProviderModel, worth_of
from spanledger.ledger.reconciling.lines import DAY, Amounts, datetime_of
from spanledger.ledger.reconciling.model_keys import price_list_id
from spanledger.ledger.reconciling.price_commands import PriceAdvice
from spanledger.ledger.reconciling.verdicts import Judgement, RowComparison, judge_sized_gaps
from spanledger.ledger.reports.totals import usd
from spanledger.ledger.sums import add_up

_RUNS_LISTED = 10
_DUPLICATES_LISTED = 10

_GapsByRun = dict[str, Counter[str]]


class RowEvidence(NamedTuple):
    """What the ledger knows about a row's day and model."""

    runs: list[RunGaps]
    flags: Counter[str]
    duplicates: list[FlaggedCall]
    other_providers: list[str]
    """The providers under which the ledger has the same model, and which no export is about."""
    price_sources: set[str]
    implied: ImpliedPrice | Doubt | None
    why_empty: str | None
    """Why the ledger has no call at all to hold against the row, if that is known."""
    is_narrowed: bool
    advice: PriceAdvice | None
    is_listed: bool
    """Whether the price list has the row's model."""


class EvidenceLookup:
    """Looks up the evidence for rows that differ. Each query is made once, and only if it is needed."""

    def __init__(self, ledger: LedgerSide, tolerance: float) -> None:
        self._ledger, self._snapshot, self._tolerance = ledger, ledger.snapshot, tolerance
        self._gaps_of_runs = cache(lambda interval: self._snapshot.run_gaps.matching(ledger.question(interval)))

    def with_known_gaps(self, row: RowComparison, judgement: Judgement) -> Judgement:
        """Change the verdict to `known_gap` if the bill is higher and the ledger knew that it was incomplete.

        That includes a higher cost in an export without usage, for which a gap is still the likeliest cause. Gaps
        that have a size change the verdict only if they are large enough.
        """
        lacks_usage = judgement.verdict == "price_differs" and not judgement.usage_agrees
        if not (judgement.verdict == "calls_missing" or lacks_usage) or row.charge == "unknown" or not self._gaps(row):
            return judgement
        judgement = judgement._replace(is_incomplete=True)
        if lacks_usage and (row.recorded.cost_usd is None or (row.billed.cost_usd or 0) <= row.recorded.cost_usd):
            return judgement
        if (missing_usd := self._size_of_gaps(row)) is None:
            return judgement._replace(verdict="known_gap")
        return judge_sized_gaps(row, judgement, self._tolerance, missing_usd, self._worths_of_missing_tokens(row))

    def _size_of_gaps(self, row: RowComparison) -> float | None:
        concerns = self._concerns(row)
        sums = add_up(sums for key, sums in self._ledger.sums_during(row.period) if concerns(key))
        are_in_sums = all(sums[name] for gaps in self._gaps(row).values() for name in gaps)
        return usd(sums.missing_cost_nanos()) if are_in_sums else None

    def _worths_of_missing_tokens(self, row: RowComparison) -> list[float]:
        """At each of the rates that the ledger used for the row. Those used most for its largest model come first."""
        models = sorted(row.recorded_models, key=lambda name: -row.recorded_models[name])
        if row.billed.input_tokens is None or not (prices := self._ledger.prices_used(row.period, models)):
            return []
        # An export that does not split its input says nothing of the cache, so only the rest can be told from it.
        is_split = row.billed.cached_input_tokens is not None
        recorded = row.recorded if is_split else Amounts(row.recorded.input_tokens, row.recorded.output_tokens)
        worths = [worth_of((row.billed + -recorded).tokens_by_kind(), one["rates"]) for one in prices]
        return worths if is_split else [*worths, 0]  # they may have been read from the cache, for next to nothing

    def evidence(
        self, row: RowComparison, judgement: Judgement, implied: ImpliedPrice | Doubt | None, advice: PriceAdvice | None
    ) -> RowEvidence:
        period, ledger = row.period, self._ledger
        keys = [(period.provider, model) for model in row.recorded_models]
        flags = sum((ledger.flags(period, key) for key in keys), Counter[str]())
        gaps = self._gaps(row) if judgement.verdict == "known_gap" or judgement.gaps else {}
        for found in gaps.values():
            flags.update(found)
        worst = sorted(gaps, key=lambda run_id: (-gaps[run_id].total(), run_id))[:_RUNS_LISTED]
        duplicates = [
            call
            for day in (period.days if flags["possible_duplicates"] else ())
            for key in keys
            for call in self._duplicates.get((day, key), ())
        ]
        others = {
            provider or "no provider"
            for (provider, model), usage in ledger.usage_during(period)
            if provider not in ledger.providers and model and row.model and not usage.amounts.is_empty
            if model_name(model).family == model_name(row.model).family
        }
        priced = ledger.prices_used(period, row.recorded_models) if judgement.verdict == "price_differs" else []
        return RowEvidence(
            runs=[RunGaps(run_id=run_id, gaps=gaps[run_id]) for run_id in worst],
            flags=flags,
            duplicates=duplicates[:_DUPLICATES_LISTED],
            other_providers=sorted(others),
            price_sources={one["source"] for one in priced},
            implied=implied,
            why_empty=self._why_empty(row, is_elsewhere=bool(others)) if judgement.verdict == "calls_missing" else None,
            is_narrowed=bool(ledger.question().filters),
            advice=advice,
            is_listed=bool(row.model and price_list_id(ledger.table, period.provider, row.model)),
        )

    def _why_empty(self, row: RowComparison, *, is_elsewhere: bool) -> str | None:
        ledger, compared = self._ledger, row.period.days
        if row.recorded_models or not row.recorded.is_empty:
            return None
        if not (days := ledger.days_with_calls):
            return (
                "The ledger has no model calls at all. Check that it is the database that your application writes to."
            )
        if compared[-1] < days[0] or compared[0] > days[-1] or not self._has_calls_on_billed_days:
            first, last = (datetime_of(day * DAY).date() for day in (days[0], days[-1]))
            return (
                f"The ledger has no calls on these days. Its first is of {first}, and its last of {last}. Export days"
                " on which it was recording, or choose them with `--since` and `--until`."
            )
        if ledger.question().filters and ledger.matches_no_call:
            return "No call of these days matches `--where`. Correct it, or leave it out."
        called = {provider for day in compared for provider, _ in ledger.models_called(day)}
        if not called and not is_elsewhere:
            return (
                "The ledger has no calls at all on these days, though it has some before and after. Check whether the"
                " application was recording then, and whether those days were pruned."
            )
        provider = row.period.provider
        if provider not in called and all(map(ledger.table.find_provider, called)) and not is_elsewhere:
            return (
                f"The ledger has no call to {provider} on these days, only to other providers. Check that the client"
                f" for {provider} is instrumented, and that this is the ledger which it writes to."
            )
        return None

    @cached_property
    def _has_calls_on_billed_days(self) -> bool:
        return not {day for period in self._ledger.periods for day in period.days}.isdisjoint(
            self._ledger.days_with_calls
        )

    def _concerns(self, row: RowComparison) -> Callable[[ProviderModel], bool]:
        """Tells whether the ledger's calls under a provider and a model may be among those of the row."""
        families = {model_name(name).family for name in (*row.billed_as, *row.recorded_models) if name}

        def concerns(key: ProviderModel) -> bool:
            provider, model = key
            may_be_of_provider = provider == row.period.provider or not self._ledger.table.find_provider(provider)
            return may_be_of_provider and bool(model is None or row.item or model_name(model).family in families)

        return concerns

    def _gaps(self, row: RowComparison) -> _GapsByRun:
        period, concerns = row.period, self._concerns(row)
        found: _GapsByRun = defaultdict(Counter)
        parts = [self._gaps_of_runs((period.start, period.end))]
        for day in period.days:
            parts += (by_run for key, by_run in self._gaps_by_day.get(day, {}).items() if concerns(key))
        for run_id, gaps in (item for part in parts for item in part.items()):
            found[run_id].update(gaps)
        return found

    @cached_property
    def _gaps_by_day(self) -> dict[int, dict[ProviderModel, _GapsByRun]]:
        found: dict[int, dict[ProviderModel, _GapsByRun]] = defaultdict(
            lambda: defaultdict(lambda: defaultdict(Counter))
        )
        for one in self._snapshot.reconciling.gaps_by_run(self._ledger.question()):
            gaps = {name: count for name, count in one.sums.items() if count}
            found[one.day_ns // NS_PER_S // DAY][one.provider, one.model][one.run_id].update(gaps)
        return found

    @cached_property
    def _duplicates(self) -> dict[tuple[int, ProviderModel], list[FlaggedCall]]:
        found = defaultdict(list)
        for one in self._snapshot.reconciling.possible_duplicates(self._ledger.question(), _DUPLICATES_LISTED):
            call = FlaggedCall(run_id=one.run_id, task_id=one.task_id, span_id=one.span_id, request_id=one.request_id)
            found[one.started_ns // NS_PER_S // DAY, (one.provider, one.model)].append(call)
        return found
