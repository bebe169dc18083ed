"""Pairing what a sheet bills with what the ledger holds. Each figure of either side lands in exactly one entry.

An entry is usually one model. There are two exceptions, which the export decides:

- Usage or costs that are not split by model are *pooled* in the entry `ALL_MODELS`. The other of the two may still be
  split, and then a model's tokens and its cost are in different entries.
- A fee that names no model, such as OpenAI's for searches, is *apart* in an entry of its own. The ledger's fees of that
  kind then move there from their models.
"""

from collections.abc import Hashable, Iterable, Mapping

from msgspec.structs import astuple, replace

from spanledger.ledger.reconciling.billed_models import matched, openai_report_of
from spanledger.ledger.reconciling.combining import Sheet
from spanledger.ledger.reconciling.lines import ACTIVITY, COST, USAGE, Amounts, Charge, Line, added
from spanledger.ledger.reconciling.matching.entries import ALL_MODELS, Entry, Requests, Spend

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
            for_usage.billed = replace(for_usage.billed, input_tokens=0, output_tokens=0, calls=calls)
        return [for_usage, for_cost]

    def hold(self, model: str | None, spend: Spend) -> None:
        """Set some of the ledger's spend against the bill."""
        for charge in spend.fees.keys() & self._fee_counts_apart:
            fee = spend.fees[charge]
            cost = fee.cost_usd if charge in self._fee_costs_apart else None
            self._entry(FEE_NAMES[charge], charge).held += replace(fee, cost_usd=cost)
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
            for_usage.held += replace(spend.amounts, cost_usd=None, searches=searches.searches if searches else None)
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
            line = replace(line, amounts=replace(line.amounts, searches=None))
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
    reports = (astuple(added(line.amounts for line in lines)) for lines in entry.usage_lines.values())
    stated = ([value for value in column if value is not None] for column in zip(*reports, strict=True))
    billed = Amounts(*(max(values, default=None) for values in stated))
    costs = added(line.amounts for line in entry.cost_lines)
    if not entry.usage_lines and all(line.amounts.input_tokens is not None for line in entry.cost_lines):
        billed = costs
    return replace(billed, cost_usd=costs.cost_usd)
