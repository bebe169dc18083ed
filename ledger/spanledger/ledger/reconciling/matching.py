"""The ledger's side: its spend in the time that the sheets cover."""

import json
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any

from msgspec import Struct, structs

from spanledger.ledger.figures import CALL_FLAGS
from spanledger.ledger.model_names import model_name
from spanledger.ledger.pricing.catalogue import find_provider
from spanledger.ledger.reconciling.billed_models import billed_model, listed_as, matched, openai_report_of
from spanledger.ledger.reconciling.combining import Sheet
from spanledger.ledger.reconciling.entries import ALL_MODELS, Entry, Requests, Spend, judge
from spanledger.ledger.reconciling.lines import (
    ACTIVITY,
    COST,
    DAY,
    TOKEN_COUNTS,
    USAGE,
    Amounts,
    Charge,
    Line,
    Span,
    added,
)
from spanledger.ledger.reports.totals import usd
from spanledger.ledger.store import BilledCall, Question, Snapshot, TimeRange

# JOINED The ledger's side: its spend in the time that the sheets cover.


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


# JOINED Pairing what a sheet bills with what the ledger holds. Each figure of either side lands in exactly one entry.
# JOINED
# JOINED An entry is usually one model. There are two exceptions, which the export decides:
# JOINED
# JOINED - Usage or costs that are not split by model are *pooled* in the entry `ALL_MODELS`. The
# JOINED other of the two may still be
# JOINED   split, and then a model's tokens and its cost are in different entries.
# JOINED - A fee that names no model, such as OpenAI's for searches, is *apart* in an entry of its
# JOINED own. The ledger's fees of that
# JOINED   kind then move there from their models.


NO_MODEL = "calls that name no model"
FEE_NAMES: dict[Charge, str] = {
    "web_search": "web search",
    "file_search": "file search",
    "code_execution": "code execution",
}


class Pairing:
    def __init__(self, sheet: Sheet, held_names: Iterable[str | None], priced_as: Mapping[str, str]) -> None:
        self.sheet = sheet
        self.left_out: set[str] = set()
        """The ledger's models of a kind that none of the sheet's reports is about."""
        self._entries: dict[Hashable, Entry] = {}
        self._usage = {report: lines for report, lines in sheet.reports.items() if report != COST}
        usage = [line for lines in self._usage.values() for line in lines]
        costs = [*sheet.reports.get(COST, ()), *sheet.reports.get(ACTIVITY, ())]
        names = {line.model for line in (*usage, *costs) if line.model}
        self._keys = matched(sheet.provider, names, filter(None, held_names), priced_as)
        self._usage_is_pooled, self._cost_is_pooled = (
            any(line.charge == "model" and line.model is None for line in lines) for lines in (usage, costs)
        )
        self._fee_costs_apart = _fees_without_model(costs if sheet.has_costs else usage)
        self._fee_counts_apart = self._fee_costs_apart | _fees_without_model(usage)
        self._counts_calls = sheet.provider != "anthropic" or any(line.amounts.calls is not None for line in usage)
        self._billed_usage = {self._key(line.model) for line in usage if line.charge == "model"}
        for report, lines in self._usage.items():
            for line in lines:
                self._add_usage(report, line)
        for line in costs:
            self._entry_for(line, self._fee_costs_apart, pooled=self._cost_is_pooled).cost_lines.append(line)
        for entry in self._entries.values():
            entry.billed = _billed(entry)
            if self._usage_is_pooled and not entry.item:
                entry.billed = Amounts(cost_usd=entry.billed.cost_usd)
            if sheet.has_costs and not entry.cost_lines and not entry.item and not self._cost_is_pooled:
                entry.billed.cost_usd = 0.0

    @property
    def entries(self) -> list[Entry]:
        return [one for one in self._entries.values() if one.is_billed or not one.held.is_nothing]

    def entries_of(self, model: str | None) -> list[Entry]:
        """Where the tokens and the cost of one of the ledger's models go: none, or these two, which may be the same."""
        has_usage, has_costs = self._has_usage_of(model), self.sheet.has_costs
        if not (has_usage or has_costs):
            return []
        usage_key = ALL_MODELS if self._usage_is_pooled else self._key(model)
        cost_key = ALL_MODELS if self._cost_is_pooled else self._key(model)
        for_usage = self._entry(usage_key if has_usage else cost_key)
        for_cost = self._entry(cost_key if has_costs else usage_key)
        if has_costs and for_cost.billed.cost_usd is None:
            for_cost.billed.cost_usd = 0.0
        # A charge for a model that the usage lacks shows that the usage report is not about that model.
        if has_usage and not for_usage.usage_lines and not for_usage.billed.cost_usd:
            calls = 0 if self._counts_calls else None
            for_usage.billed = structs.replace(for_usage.billed, input_tokens=0, output_tokens=0, calls=calls)
        return [for_usage, for_cost]

    def hold(self, model: str | None, spend: Spend) -> None:
        """Set some of the ledger's spend against the bill."""
        for charge in spend.fees.keys() & self._fee_counts_apart:
            fee = spend.fees[charge]
            cost = fee.cost_usd if charge in self._fee_costs_apart else None
            self._entry(FEE_NAMES[charge], charge).held += structs.replace(fee, cost_usd=cost)
        if not (entries := self.entries_of(model)):
            self.left_out.update([model] if model else [])
            return
        for_usage, for_cost = entries
        usd = spend.amounts.cost_usd
        for charge, fee in spend.fees.items():
            if charge in self._fee_costs_apart:
                usd = usd and usd - (fee.cost_usd or 0)
            else:
                for_cost.held_fees_usd += fee.cost_usd or 0
        for_cost.held += Amounts(cost_usd=usd)
        if self._has_usage_of(model) or not (self._usage_is_pooled and for_usage.item == ALL_MODELS):
            searches = None if "web_search" in self._fee_counts_apart else spend.fees.get("web_search")
            for_usage.held += structs.replace(
                spend.amounts, cost_usd=None, searches=searches.searches if searches else None
            )
        if spend.requests:
            for_usage.requests = spend.requests + (for_usage.requests or Requests())
        for entry in set(entries) if not spend.amounts.is_nothing else ():
            entry.held_models[model] = entry.held_models.get(model, 0) + spend.amounts.tokens

    def _key(self, model: str | None) -> Hashable:
        return self._keys[model] if model else NO_MODEL

    def _has_usage_of(self, model: str | None) -> bool:
        if USAGE in self._usage or ACTIVITY in self._usage or self._key(model) in self._billed_usage:
            return True
        return openai_report_of(model or "") in self._usage.keys() - {"moderations"}

    def _add_usage(self, report: str, line: Line) -> None:
        if line.charge == "model" and line.amounts.searches is not None and "web_search" in self._fee_counts_apart:
            searches = Line(line.start, line.end, Amounts(searches=line.amounts.searches), charge="web_search")
            self._add_usage(report, searches)
            line = structs.replace(line, amounts=structs.replace(line.amounts, searches=None))
        entry = self._entry_for(line, self._fee_counts_apart, pooled=self._usage_is_pooled)
        entry.usage_lines.setdefault(report, []).append(line)

    def _entry_for(self, line: Line, fees_apart: set[Charge], *, pooled: bool) -> Entry:
        if line.charge in fees_apart:
            return self._entry(FEE_NAMES[line.charge], line.charge)
        if line.charge in ("untraced", "unknown"):
            return self._entry(line.item or "a charge without a line item", line.charge)
        return self._entry(ALL_MODELS if pooled else self._key(line.model))

    def _entry(self, key: Hashable, charge: Charge = "model") -> Entry:
        if (entry := self._entries.get((key, charge))) is None:
            entry = self._entries[key, charge] = Entry(self.sheet, charge, key if isinstance(key, str) else None)
        return entry


def _fees_without_model(lines: list[Line]) -> set[Charge]:
    return {line.charge for line in lines if line.charge in FEE_NAMES and line.model is None}


def _billed(entry: Entry) -> Amounts:
    """Two of OpenAI's reports may count the same calls. Its costs have token counts too, if the usage is not given."""
    reports = (structs.astuple(added(line.amounts for line in lines)) for lines in entry.usage_lines.values())
    stated = ([value for value in column if value is not None] for column in zip(*reports, strict=True))
    billed = Amounts(*(max(values, default=None) for values in stated))
    costs = added(line.amounts for line in entry.cost_lines)
    if not entry.usage_lines and all(line.amounts.input_tokens is not None for line in entry.cost_lines):
        billed = costs
    return structs.replace(billed, cost_usd=costs.cost_usd)


# JOINED Setting the ledger's spend against each sheet, with the calls whose seller or day the ledger cannot know.


NAMES_SHOWN = 8

PROVIDER = "openrouter"
ID_PREFIX = "gen-"


class Matches(Struct):
    ids: set[str | None] = set()
    billed_as: dict[str, str] = {}
    """The export's name for each of the ledger's that the matches have shown."""


def compared(sheets: list[Sheet], holdings: Holdings, tolerance: float, notes: list[str]) -> list[Pairing]:
    matches = _match_requests(sheets, holdings)
    aliases = _aliases(sheets, holdings) | matches.billed_as
    overnight = defaultdict(list)
    for call in holdings.snapshot.reconciling.calls_across_midnight(holdings.question()):
        if call.request_id not in matches.ids:
            overnight[call.provider, (call.started_ns // NS // DAY + 1) * DAY, call.model].append(call)

    pairings, adopted = [], set[str]()
    for sheet in sheets:
        held = [
            (seller, spend)
            for seller, spend in holdings.during(sheet)
            if spend.requests or spend.fees or not spend.amounts.is_nothing
        ]
        own = [(model, spend) for (provider, model), spend in held if provider == sheet.provider]
        unclaimed = [(model, spend) for (provider, model), spend in held if model and not find_provider(provider)]
        late = [
            model for provider, midnight, model in overnight if (provider, midnight) == (sheet.provider, sheet.start)
        ]
        pairing = Pairing(sheet, [*(model for model, _ in (*own, *unclaimed)), *late], aliases)
        for model, spend in own:
            pairing.hold(model, spend)
        adopted.update(model for model, spend in unclaimed if _hold_if_closer([(pairing, spend)], model))
        pairings.append(pairing)

    moved = sum(_move_overnight(pairings, *key, calls, holdings, tolerance) for key, calls in overnight.items())
    if moved:
        notes.append(f"Calls that ran across midnight were taken as billed on the day that they ended: {moved:,}.")
    if adopted:
        notes.append(f"Calls that name no known seller were counted, since the bill has them: {_some(adopted)}.")
    if left_out := {model for pairing in pairings for model in pairing.left_out}:
        notes.append(f"OpenAI reports these in another usage export, so they were not compared: {_some(left_out)}.")
    return pairings


def _aliases(sheets: list[Sheet], holdings: Holdings) -> dict[str, str]:
    """The models that the user's price entries give for names of their own."""
    names = {line.model for sheet in sheets for lines in sheet.reports.values() for line in lines}
    families = {model_name(name).family for name in names if name}
    return {
        model: used[0]["model"]
        for sheet in sheets
        for (provider, model), _ in holdings.during(sheet)
        if model and provider == sheet.provider and model_name(model).family not in families
        if not listed_as(provider, model) and (used := holdings.prices(sheet, [model]))
    }


def _move_overnight(
    pairings: list[Pairing],
    provider: str | None,
    midnight: int,
    model: str | None,
    calls: list[BilledCall],
    holdings: Holdings,
    tolerance: float,
) -> int:
    """The ledger files a call by its start, and a provider may file it by its end. Only if that makes both agree."""
    own = [pairing for pairing in pairings if pairing.sheet.provider == provider]
    before, after = (
        [one for one in own if one.sheet.end == midnight],
        [one for one in own if one.sheet.start == midnight],
    )
    moves = []
    for spend in map(holdings.spend_of, calls if before or after else ()):
        move = [*((pairing, -spend) for pairing in before), *((pairing, spend) for pairing in after)]
        moves += [move] if _hold_if_closer(move, model) else []
    entries = [entry for pairing in (*before, *after) for entry in pairing.entries_of(model)]
    if all(judge(entry, tolerance).verdict == "match" for entry in entries):
        return len(moves)
    for pairing, spend in (change for move in moves for change in move):
        pairing.hold(model, -spend)
    return 0


def _hold_if_closer(changes: list[tuple[Pairing, Spend]], model: str | None) -> bool:
    for pairing, spend in changes:
        entries = pairing.entries_of(model)
        if not entries or not _brings_closer(entries[0], spend):
            return False
    for pairing, spend in changes:
        pairing.hold(model, spend)
    return True


def _brings_closer(entry: Entry, spend: Spend) -> bool:
    if entry.billed.input_tokens is not None:
        lacking, change = float(entry.billed.tokens - entry.held.tokens), float(spend.amounts.tokens)
    else:
        lacking, change = (entry.billed.cost_usd or 0) - (entry.held.cost_usd or 0), spend.amounts.cost_usd or 0
    return abs(lacking - change) < abs(lacking)


def _some(names: set[str]) -> str:
    return ", ".join(sorted(names)[:NAMES_SHOWN]) + (", …" if len(names) > NAMES_SHOWN else "")


def _match_requests(sheets: list[Sheet], holdings: Holdings) -> Matches:
    """OpenRouter's requests with the ledger's calls, one by one.

    A call that an id matches is compared on the day and under the model that it was billed for, whatever its span says.
    """
    lines = [line for sheet in sheets for line in sheet.reports.get(ACTIVITY, ()) if line.request_id]
    if not lines:
        return Matches()

    unmatched, days = {line.request_id: line for line in lines}, {line.start // DAY for line in lines}
    pairs, others = [], []
    for call in holdings.snapshot.reconciling.calls_through_openrouter(holdings.question()):
        if line := unmatched.pop(call.request_id, None):
            pairs.append((line, call))
        elif call.started_ns // NS // DAY in days and call.status != "failed":
            others.append(call)
    matches = Matches({line.request_id for line, _ in pairs}, _names(pairs, lines))
    for line, call in pairs:
        _hold_against(line, call, matches, holdings)

    # Where no id matches, the ledger's are of another kind and prove nothing.
    alike: Counter[tuple[object, ...]] = Counter()
    for call in others:
        time = call.started_ns // NS
        if not (
            pairs and call.request_id and (call.request_id in matches.ids or call.request_id.startswith(ID_PREFIX))
        ):
            alike[time // DAY, call.input_tokens, call.output_tokens] += 1
        elif call.provider == PROVIDER and time % DAY + call.elapsed_ms / 1000 < DAY:
            found = _requests_at(holdings, time, call.model)
            found.extra.append(call.request_id)
            found.unbilled += holdings.spend_of(call).amounts
    for request_id, line in unmatched.items():
        if alike[key := (line.start // DAY, line.amounts.input_tokens, line.amounts.output_tokens)] > 0:
            alike[key] -= 1
        else:
            _requests_at(holdings, line.start, line.model).missing.append(request_id or "")
    return matches


def _names(pairs: list[tuple[Line, BilledCall]], lines: list[Line]) -> dict[str, str]:
    """Only those that stand for one model, which a router's name does not."""
    families = {model_name(model).family for model in {line.model for line in lines} if model}
    seen = defaultdict(set)
    for held, billed in {(call.model, line.model) for line, call in pairs}:
        if held and billed:
            seen[held].add(billed)
    names = {}
    for held, (billed, *others) in seen.items():
        ours, theirs = billed_model(held), billed_model(billed)
        if not others and (ours.family not in families or ours in (theirs, theirs._replace(snapshot=None))):
            names[held] = billed
    return names


def _requests_at(holdings: Holdings, time: int, model: str | None) -> Requests:
    spend = holdings.at(time, PROVIDER, model)
    spend.requests = spend.requests or Requests()
    return spend.requests


def _hold_against(line: Line, call: BilledCall, matches: Matches, holdings: Holdings) -> None:
    time, model = call.started_ns // NS, call.model if call.model in matches.billed_as else line.model
    if (call.provider, call.model) != (PROVIDER, model) or holdings.slot_of(time) != holdings.slot_of(line.start):
        spend = holdings.spend_of(call)
        holdings.at(time, call.provider, call.model).add(-spend)
        holdings.at(line.start, PROVIDER, model).add(spend)
    billed = line.amounts
    more_input = (call.input_tokens or 0) - (billed.input_tokens or 0)
    more_output = (call.output_tokens or 0) - (billed.output_tokens or 0)
    more_usd = (call.cost_nanos or 0) / NS - (billed.cost_usd or 0)
    if more_input or more_output or abs(more_usd) > line.rounding:
        found = _requests_at(holdings, line.start, model)
        found.different.append(line.request_id or "")
        # A list price is an average over OpenRouter's hosts, so those may make up for one another.
        is_stated = call.price_entry and holdings.price_entry(call.price_entry)["source"] == "seller"
        excess_usd = max(more_usd - line.rounding, 0) if is_stated else 0
        found.unbilled += Amounts(max(more_input, 0), max(more_output, 0), cost_usd=excess_usd)
