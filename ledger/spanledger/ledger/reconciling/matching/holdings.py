"""The ledger's side: its spend in the time that the sheets cover."""

import json
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any

from spanledger.ledger.figures import CALL_FLAGS
from spanledger.ledger.reconciling.combining import Sheet
from spanledger.ledger.reconciling.lines import DAY, TOKEN_COUNTS, Amounts, Charge, Span
from spanledger.ledger.reconciling.matching.entries import Spend
from spanledger.ledger.reports.totals import usd
from spanledger.ledger.store import BilledCall, Question, Snapshot, TimeRange

NS = 10**9
MINUTE = 60  # the ledger's sums are no finer

_FEE_UNITS: dict[str, Charge] = {
    "web_searches": "web_search",
    "storage_searches": "file_search",
    "code_executions": "code_execution",
}

Seller = tuple[str | None, str | None]
"""A provider and a model."""
PriceEntry = dict[str, Any]


class Holdings:
    """Time is cut into slots at each midnight and at each edge of a sheet."""

    def __init__(self, snapshot: Snapshot, question: Question, sheets: list[Sheet]) -> None:
        self.snapshot, self._question = snapshot, question
        self.providers = {sheet.provider for sheet in sheets}
        edges = {edge for sheet in sheets for window in sheet.windows for edge in _in_minutes(window)}
        # A call may be billed on the day after its start.
        self.span = (min(edges) // DAY * DAY - DAY, -(-max(edges) // DAY) * DAY + DAY)
        self._cuts = sorted({*edges, *range(self.span[0], self.span[1] + 1, DAY)})
        self._slots: dict[int, dict[Seller, Spend]] = defaultdict(lambda: defaultdict(Spend))
        self._flags: dict[tuple[int, Seller], Counter[str]] = defaultdict(Counter)
        self.price_entry = lru_cache(maxsize=None)(lambda key: json.loads(snapshot.reconciling.price_entry(key)))
        self._load_sums()
        for call in snapshot.reconciling.calls_with_fees(self.question()):
            self.at(call.started_ns // NS, call.provider, call.model).add(Spend(fees=self._fees(call)))

    def question(self, span: Span | None = None) -> Question:
        """The user's, for a part of the time or all of it."""
        since, until = (edge * NS for edge in span or self.span)
        asked = self._question.window
        until = until if asked.until_ns is None else min(until, asked.until_ns)
        return replace(self._question, window=TimeRange(max(since, asked.since_ns or 0), until, asked.run_id))

    def slot_of(self, time: int) -> int:
        return bisect_right(self._cuts, time) - 1

    def at(self, time: int, provider: str | None, model: str | None) -> Spend:
        return self._slots[self.slot_of(time)][provider, model]

    def during(self, sheet: Sheet) -> Iterator[tuple[Seller, Spend]]:
        """Of all providers."""
        return (item for slot in self._slots_of(sheet) for item in self._slots.get(slot, {}).items())

    def flags(self, sheet: Sheet, seller: Seller) -> Counter[str]:
        return sum((self._flags.get((slot, seller), Counter()) for slot in self._slots_of(sheet)), Counter())

    def spend_of(self, call: BilledCall) -> Spend:
        tokens = (call.input_tokens, call.output_tokens, call.cached_input_tokens, call.cache_write_tokens)
        amounts = Amounts(*tokens, int(call.status == "answered"), None, usd(call.cost_nanos))
        return Spend(amounts, self._fees(call) if call.details else {})

    def prices(self, sheet: Sheet, models: Iterable[str | None]) -> list[PriceEntry]:
        """The entries that the calls to these models were priced by, with each one's most used first."""
        keys = (
            key for model in models for day in sheet.days for key in self._prices.get((day, sheet.provider, model), ())
        )
        return list(map(self.price_entry, dict.fromkeys(keys)))

    @cached_property
    def _prices(self) -> dict[tuple[int, str | None, str | None], list[int]]:
        """This reads all calls, so it waits until it is needed."""
        used = defaultdict(list)
        for one in self.snapshot.reconciling.prices_used(self.question()):
            used[one.day_ns // NS // DAY, one.provider, one.model].append(one.price_entry)
        return used

    def _slots_of(self, sheet: Sheet) -> list[int]:
        ranges = (range(*(bisect_left(self._cuts, edge) for edge in _in_minutes(one))) for one in sheet.windows)
        return sorted({slot for some in ranges for slot in some})

    def _load_sums(self) -> None:
        cut_days = {cut // DAY for cut in self._cuts if cut % DAY}
        for span in (None, *(piece for piece in pairwise(self._cuts) if piece[0] // DAY in cut_days)):
            for group in self.snapshot.usage.groups(self.question(span).by("day", "provider", "model")):
                (day_ns, provider, model), sums = group.keys, group.sums
                if span is None and day_ns // NS // DAY in cut_days:
                    continue
                time = span[0] if span else day_ns // NS
                tokens = {name: sums[name] for name in TOKEN_COUNTS}
                amounts = Amounts(**tokens, calls=sums["llm_step_count"], cost_usd=usd(sums["cost_nanos"]))
                self.at(time, provider, model).add(Spend(amounts))
                self._flags[self.slot_of(time), (provider, model)].update({name: sums[name] for name in CALL_FLAGS})

    def _fees(self, call: BilledCall) -> dict[Charge, Amounts]:
        units = json.loads(call.details or "{}").get("units", {})
        rates = self.price_entry(call.price_entry)["rates"] if call.price_entry else {}
        return {
            charge: Amounts(searches=round(units[unit]), cost_usd=rate and rate * units[unit] / 1000)
            for unit, charge in _FEE_UNITS.items()
            if unit in units
            for rate in [rates.get(f"{unit}_kcount")]
        }


def _in_minutes(window: Span) -> Span:
    return window[0] // MINUTE * MINUTE, -(-window[1] // MINUTE) * MINUTE
