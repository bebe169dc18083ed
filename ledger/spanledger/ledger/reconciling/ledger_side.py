"""The ledger's side: what it recorded in the time that the bill covers."""

import json
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any

from msgspec import Struct, field
from msgspec.structs import astuple

from spanledger.ledger.figures import CALL_FLAGS
from spanledger.ledger.pricing.book import PriceBook
from spanledger.ledger.pricing.terms import CallTerms
from spanledger.ledger.reconciling.combining import BilledPeriod
from spanledger.ledger.reconciling.lines import DAY, TOKEN_COUNTS, Amounts, ChargeKind, Interval, TokenKind
from spanledger.ledger.reports.totals import usd
from spanledger.ledger.store import BilledCall, Question, Snapshot, TimeRange
from spanledger.ledger.sums import Sums, add_up

NS_PER_S = 10**9
MINUTE = 60  # the ledger's sums are no finer
_CALLS_READ, _SPANS_READ = 20_000, 100_000  # how many stored spans can be read in under a second
_FEE_UNITS: dict[str, ChargeKind] = {
    "web_searches": "web_search",
    "storage_searches": "file_search",
    "code_executions": "code_execution",
}

ProviderModel = tuple[str | None, str | None]
PriceEntry = dict[str, Any]
"""A price that the ledger stored with a call, parsed from its JSON."""


class RequestMismatches(Struct):
    """The ids of the requests that only the bill has, that only the ledger has, and whose figures differ."""

    missing: list[str] = []
    extra: list[str] = []
    different: list[str] = []
    unbilled: Amounts = field(default_factory=Amounts)
    """What the ledger has beyond each request's bill. It must not make up for other requests that are missing."""

    def __add__(self, other: "RequestMismatches") -> "RequestMismatches":
        return RequestMismatches(*(mine + theirs for mine, theirs in zip(astuple(self), astuple(other), strict=True)))


class RecordedUsage(Struct):
    """The sum of some of the ledger's calls to one model."""

    amounts: Amounts = field(default_factory=Amounts)
    fees: dict[ChargeKind, Amounts] = {}
    """Searches and code executions. Their cost is included in `amounts`."""
    requests: RequestMismatches | None = None

    def __neg__(self) -> "RecordedUsage":
        return RecordedUsage(-self.amounts, {charge: -fee for charge, fee in self.fees.items()})

    def add(self, other: "RecordedUsage") -> None:
        self.amounts += other.amounts
        for charge, fee in other.fees.items():
            self.fees[charge] = self.fees.get(charge, Amounts()) + fee
        if other.requests:
            self.requests = other.requests + (self.requests or RequestMismatches())


class LedgerSide:
    """The ledger's usage by provider and model, in slots of time cut at each midnight and each edge of a period."""

    def __init__(self, snapshot: Snapshot, question: Question, periods: list[BilledPeriod], book: PriceBook) -> None:
        self.snapshot, self._question, self.book, self.table = snapshot, question, book, book.table
        self.periods, self._list = periods, PriceBook(table=book.table)
        self.providers = {period.provider for period in periods}
        edges = {edge for period in periods for window in period.windows for edge in _in_minutes(window)}
        # A call may be billed on the day after its start.
        self.interval = (min(edges) // DAY * DAY - DAY, -(-max(edges) // DAY) * DAY + DAY)
        self._cuts = sorted({*edges, *range(self.interval[0], self.interval[1] + 1, DAY)})
        self._slots: dict[int, dict[ProviderModel, RecordedUsage]] = defaultdict(lambda: defaultdict(RecordedUsage))
        self._sums: dict[int, dict[ProviderModel, Sums]] = defaultdict(dict)
        self.price_entry = lru_cache(maxsize=None)(lambda key: json.loads(snapshot.reconciling.price_entry(key)))
        self._load_sums()
        for call in snapshot.reconciling.calls_with_fees(self.question()):
            self.usage_at(call.started_ns // NS_PER_S, call.provider, call.model).add(
                RecordedUsage(fees=self._fees(call))
            )
        self._on_subscription: dict[int, dict[ProviderModel, RecordedUsage]] = defaultdict(
            lambda: defaultdict(RecordedUsage)
        )
        self._set_subscriptions_aside()

    def question(self, interval: Interval | None = None) -> Question:
        """The user's question, narrowed to `interval` or else to all the time that is compared."""
        since, until = (edge * NS_PER_S for edge in interval or self.interval)
        asked = self._question.window
        until = until if asked.until_ns is None else min(until, asked.until_ns)
        return replace(self._question, window=TimeRange(max(since, asked.since_ns or 0), until, asked.run_id))

    def slot_of(self, time: int) -> int:
        return bisect_right(self._cuts, time) - 1

    def usage_at(self, time: int, provider: str | None, model: str | None) -> RecordedUsage:
        """The usage in the slot around `time`. Callers add to it to move a call to another day or model."""
        return self._slots[self.slot_of(time)][provider, model]

    def usage_during(self, period: BilledPeriod) -> Iterator[tuple[ProviderModel, RecordedUsage]]:
        """The usage of every provider in the period, slot by slot."""
        return (item for slot in self._slots_of(period) for item in self._slots.get(slot, {}).items())

    def on_subscription(self, period: BilledPeriod) -> Iterator[tuple[ProviderModel, RecordedUsage]]:
        """The usage under a subscription's login, which `usage_during` leaves out."""
        return (item for slot in self._slots_of(period) for item in self._on_subscription.get(slot, {}).items())

    @cached_property
    def days_with_calls(self) -> list[int]:
        """The days on which the ledger has model calls, in order, whatever the question."""
        groups = self.snapshot.usage.groups(Question().by("day"))
        return sorted(group.keys[0] // NS_PER_S // DAY for group in groups if group.sums["llm_step_count"])

    @cached_property
    def matches_no_call(self) -> bool:
        return not any(sums["llm_step_count"] for period in self.periods for _, sums in self.sums_during(period))

    def filters_out(self, period: BilledPeriod, key: ProviderModel) -> bool:
        """True if the ledger has more calls to this model in the period than the question keeps."""
        if not self._question.filters:
            return False
        kept = sum(sums["llm_step_count"] for one, sums in self.sums_during(period) if one == key)
        return kept < sum(self._all_calls[day, *key] for day in period.days)

    def models_called(self, day: int) -> list[ProviderModel]:
        """The models that the ledger has calls to on a day, whatever the question."""
        return self._models_by_day.get(day, [])

    @cached_property
    def terms_of_calls(self) -> tuple[dict[int, list[CallTerms]], bool]:
        """The terms of each day's calls, whatever the question, and whether they are of all calls or of a sample."""
        every = self._all_calls.total() // _CALLS_READ + 1
        seen = self.snapshot.reconciling.terms_of_calls(Question(window=self.question().window), every, _SPANS_READ)
        by_day = defaultdict(list)
        for day, terms in sorted(seen.by_day, key=repr):
            by_day[day].append(terms)
        return by_day, seen.is_whole

    @cached_property
    def _models_by_day(self) -> dict[int, list[ProviderModel]]:
        found = defaultdict(list)
        for day, provider, model in +self._all_calls:
            found[day].append((provider, model))
        return found

    @cached_property
    def _all_calls(self) -> Counter[tuple[Any, ...]]:
        groups = self.snapshot.usage.groups(Question(window=self.question().window).by("day", "provider", "model"))
        return Counter({(one.keys[0] // NS_PER_S // DAY, *one.keys[1:]): one.sums["llm_step_count"] for one in groups})

    def flags(self, period: BilledPeriod, key: ProviderModel) -> Counter[str]:
        sums = add_up(self._sums[slot].get(key) or Sums() for slot in self._slots_of(period))
        return +Counter({name: sums[name] for name in CALL_FLAGS})

    def sums_during(self, period: BilledPeriod) -> Iterator[tuple[ProviderModel, Sums]]:
        """The sums as the ledger has them, before any call is moved to another day or model."""
        return (item for slot in self._slots_of(period) for item in self._sums[slot].items())

    def usage_of(self, call: BilledCall) -> RecordedUsage:
        tokens = (call.input_tokens, call.output_tokens, call.cached_input_tokens, call.cache_write_tokens)
        amounts = Amounts(*tokens, int(call.status == "answered"), None, usd(call.cost_nanos))
        return RecordedUsage(amounts, self._fees(call) if call.details else {})

    def prices_used(self, period: BilledPeriod, models: Iterable[str | None]) -> list[PriceEntry]:
        """The price entries that calls to these models were priced by. Each model's most used entry comes first."""
        keys = (
            key
            for model in models
            for day in period.days
            for key in self._price_keys.get((day, period.provider, model), ())
        )
        return list(map(self.price_entry, dict.fromkeys(keys)))

    def hour_writes(self, period: BilledPeriod, models: Iterable[str | None]) -> int:
        """The tokens that priced calls to these models wrote to the cache for an hour."""
        keys = ((day, period.provider, model) for model in models for day in period.days)
        return sum(sum(self._price_keys.get(key, {}).values()) for key in keys)

    def listed_rates(self, period: BilledPeriod, model: str | None) -> dict[str, float]:
        """The list's standard rates, for a model of which the ledger has no call. Empty if it is not listed."""
        start_ns = period.start * NS_PER_S
        tariff = (
            self._list.tariff(CallTerms(provider=period.provider, response_model=model), start_ns) if model else None
        )
        band = tariff.band(start_ns, 0) if tariff else None
        return json.loads(band.rates.entry)["rates"] if band else {}

    @cached_property
    def _price_keys(self) -> dict[tuple[int, str | None, str | None], dict[int, int]]:
        """The entries' keys by day, provider and model, with their `hour_writes`. It reads every call, so is lazy."""
        used: dict[tuple[int, str | None, str | None], dict[int, int]] = defaultdict(dict)
        for one in self.snapshot.reconciling.prices_used(self.question()):
            used[one.day_ns // NS_PER_S // DAY, one.provider, one.model][one.price_entry] = int(one.hour_writes or 0)
        return used

    def _slots_of(self, period: BilledPeriod) -> list[int]:
        ranges = (range(*(bisect_left(self._cuts, edge) for edge in _in_minutes(one))) for one in period.windows)
        return sorted({slot for some in ranges for slot in some})

    def _load_sums(self) -> None:
        cut_days = {cut // DAY for cut in self._cuts if cut % DAY}
        for interval in (None, *(piece for piece in pairwise(self._cuts) if piece[0] // DAY in cut_days)):
            for group in self.snapshot.usage.groups(self.question(interval).by("day", "provider", "model")):
                (day_ns, provider, model), sums = group.keys, group.sums
                if interval is None and day_ns // NS_PER_S // DAY in cut_days:
                    continue
                time = interval[0] if interval else day_ns // NS_PER_S
                tokens = {name: sums[name] for name in TOKEN_COUNTS}
                amounts = Amounts(**tokens, calls=sums["llm_step_count"], cost_usd=usd(sums["cost_nanos"]))
                self.usage_at(time, provider, model).add(RecordedUsage(amounts))
                self._sums[self.slot_of(time)][provider, model] = sums

    def _set_subscriptions_aside(self) -> None:
        if not any(one["calls_at_assumed_rate"] for sums in self._sums.values() for one in sums.values()):
            return
        for call in self.snapshot.reconciling.calls_on_subscription(self.question()):
            slot = self.slot_of(call.started_ns // NS_PER_S)
            self._on_subscription[slot][call.provider, call.model].add(self.usage_of(call))
        for slot, by_model in self._on_subscription.items():
            for key, usage in by_model.items():
                rest = self._slots[slot][key]
                rest.add(-usage)
                if not (rest.amounts.tokens or rest.amounts.calls):  # what is left of the cost is an error of floats
                    del self._slots[slot][key]

    def _fees(self, call: BilledCall) -> dict[ChargeKind, Amounts]:
        units = json.loads(call.details or "{}").get("units", {})
        rates = self.price_entry(call.price_entry)["rates"] if call.price_entry else {}
        return {
            charge: Amounts(searches=round(units[unit]), cost_usd=rate and rate * units[unit] / 1000)
            for unit, charge in _FEE_UNITS.items()
            if unit in units
            for rate in [rates.get(f"{unit}_kcount")]
        }


def worth_of(tokens: Mapping[TokenKind, int], rates: Mapping[str, float]) -> float:
    """The dollars for these tokens at a price entry's plain rates."""
    return sum(count * rates.get(f"{kind}_mtok", rates.get("input_mtok", 0)) for kind, count in tokens.items()) / 1e6


def _in_minutes(window: Interval) -> Interval:
    return window[0] // MINUTE * MINUTE, -(-window[1] // MINUTE) * MINUTE
