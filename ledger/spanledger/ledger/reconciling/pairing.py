"""The rows of one period, laid out so that each figure of the bill and of the ledger lands in exactly one."""

from collections.abc import Hashable, Iterable, Mapping

from msgspec import structs

from spanledger.ledger.pricing.catalogue import PriceTable
from spanledger.ledger.reconciling.combining import BilledPeriod
from spanledger.ledger.reconciling.exports.openai import openai_report_of
from spanledger.ledger.reconciling.ledger_side import RecordedUsage, RequestMismatches
from spanledger.ledger.reconciling.lines import (
    ACTIVITY,
    COST,
    DECISIONS,
    USAGE,
    Amounts,
    ChargeKind,
    Line,
    sum_amounts,
)
from spanledger.ledger.reconciling.model_keys import match_model_names
from spanledger.ledger.reconciling.verdicts import ALL_MODELS, QUANTITY_SLACK, RowComparison

_NO_MODEL = "calls that name no model"
_FEE_NAMES: dict[ChargeKind, str] = {
    "web_search": "web search",
    "file_search": "file search",
    "code_execution": "code execution",
}


class Pairing:
    """The rows of one period. They start with the bill's figures, and `add_recorded` adds the ledger's.

    A row is usually one model. There are two exceptions, which the export decides:

    - Usage or costs that are not split by model are *pooled* in the row `ALL_MODELS`. The other of the two may still be
      split, and then a model's tokens and its cost are in different rows.
    - A fee that names no model, such as OpenAI's for searches, is *apart* in a row of its own. The ledger's fees of
      that kind then move there from their models.
    """

    def __init__(
        self,
        period: BilledPeriod,
        recorded_names: Iterable[str | None],
        priced_as: Mapping[str, str],
        table: PriceTable,
    ) -> None:
        self.period = period
        self.left_out: set[str] = set()
        """The ledger's models of a kind that none of the period's reports is about."""
        self._rows: dict[Hashable, RowComparison] = {}
        self._usage = {report: lines for report, lines in period.reports.items() if report != COST}
        usage_lines = [line for lines in self._usage.values() for line in lines]
        cost_lines = [*period.reports.get(COST, ()), *period.reports.get(ACTIVITY, ())]
        names = {line.model for line in (*usage_lines, *cost_lines) if line.model}
        self._keys = match_model_names(period.provider, names, filter(None, recorded_names), priced_as, table)
        self._usage_is_pooled, self._cost_is_pooled = (
            any(line.charge == "model" and line.model is None for line in lines) for lines in (usage_lines, cost_lines)
        )
        self._fee_costs_apart = _fees_without_model(cost_lines if period.has_costs else usage_lines)
        self._fee_counts_apart = self._fee_costs_apart | _fees_without_model(usage_lines)
        self._counts_calls = period.provider != "anthropic" or any(
            line.amounts.calls is not None for line in usage_lines
        )
        self._billed_usage = {self._key(line.model) for line in usage_lines if line.charge == "model"}
        for report, lines in self._usage.items():
            for line in lines:
                self._add_usage(report, line)
        for line in cost_lines:
            self._row_for(line, self._fee_costs_apart, pooled=self._cost_is_pooled).cost_lines.append(line)
        for row in self._rows.values():
            row.billed = _billed_amounts(row)
            if self._usage_is_pooled and not row.item:
                row.billed = Amounts(cost_usd=row.billed.cost_usd)
            if period.has_costs and not row.cost_lines and not row.item and not self._cost_is_pooled:
                row.billed.cost_usd = 0.0

    @property
    def rows(self) -> list[RowComparison]:
        return [one for one in self._rows.values() if one.is_billed or not one.recorded.is_empty]

    def rows_of(self, model: str | None) -> list[RowComparison]:
        """The rows for a model's tokens and for its cost, which may be the same. Empty if no report covers it."""
        has_usage, has_costs = self._has_usage_of(model), self.period.has_costs
        if not (has_usage or has_costs):
            return []
        usage_key = ALL_MODELS if self._usage_is_pooled else self._key(model)
        cost_key = ALL_MODELS if self._cost_is_pooled else self._key(model)
        for_usage = self._row(usage_key if has_usage else cost_key)
        for_cost = self._row(cost_key if has_costs else usage_key)
        if has_costs and for_cost.billed.cost_usd is None:
            for_cost.billed.cost_usd = 0.0
        # A charge for a model that the usage lacks shows that the usage report is not about that model.
        if has_usage and not for_usage.usage_lines and not for_usage.billed.cost_usd:
            calls = 0 if self._counts_calls else None
            for_usage.billed = structs.replace(for_usage.billed, input_tokens=0, output_tokens=0, calls=calls)
        return [for_usage, for_cost]

    def add_recorded(self, model: str | None, usage: RecordedUsage) -> None:
        """Add some of the ledger's usage of a model to its rows."""
        for charge in usage.fees.keys() & self._fee_counts_apart:
            fee = usage.fees[charge]
            cost = fee.cost_usd if charge in self._fee_costs_apart else None
            self._row(_FEE_NAMES[charge], charge).recorded += structs.replace(fee, cost_usd=cost)
        if not (rows := self.rows_of(model)):
            self.left_out.update([model] if model else [])
            return
        for_usage, for_cost = rows
        usd = usage.amounts.cost_usd
        for charge, fee in usage.fees.items():
            if charge in self._fee_costs_apart:
                usd = usd and usd - (fee.cost_usd or 0)
            else:
                for_cost.recorded_fees_usd += fee.cost_usd or 0
        for_cost.recorded += Amounts(cost_usd=usd)
        if self._has_usage_of(model) or not (self._usage_is_pooled and for_usage.item == ALL_MODELS):
            searches = None if "web_search" in self._fee_counts_apart else usage.fees.get("web_search")
            for_usage.recorded += structs.replace(
                usage.amounts, cost_usd=None, searches=searches.searches if searches else None
            )
        if usage.requests:
            for_usage.requests = usage.requests + (for_usage.requests or RequestMismatches())
        for row in set(rows) if not usage.amounts.is_empty else ():
            row.recorded_models[model] = row.recorded_models.get(model, 0) + usage.amounts.tokens

    def leave_uncounted(self, model: str | None) -> None:
        for row in self.rows_of(model):
            row.has_uncounted_calls = True

    def _key(self, model: str | None) -> Hashable:
        return self._keys[model] if model else _NO_MODEL

    def _has_usage_of(self, model: str | None) -> bool:
        if USAGE in self._usage or ACTIVITY in self._usage or self._key(model) in self._billed_usage:
            return True
        return openai_report_of(model or "") in self._usage.keys() - {"moderations"}

    def _add_usage(self, report: str, line: Line) -> None:
        if line.charge == "model" and line.amounts.searches is not None and "web_search" in self._fee_counts_apart:
            searches = Line(line.start, line.end, Amounts(searches=line.amounts.searches), charge="web_search")
            self._add_usage(report, searches)
            line = structs.replace(line, amounts=structs.replace(line.amounts, searches=None))
        row = self._row_for(line, self._fee_counts_apart, pooled=self._usage_is_pooled)
        row.usage_lines.setdefault(report, []).append(line)

    def _row_for(self, line: Line, fees_apart: set[ChargeKind], *, pooled: bool) -> RowComparison:
        if line.charge in fees_apart:
            return self._row(_FEE_NAMES[line.charge], line.charge)
        if line.charge in ("untraced", "unknown"):
            return self._row(line.item or "a charge without a line item", line.charge)
        return self._row(ALL_MODELS if pooled else self._key(line.model))

    def _row(self, key: Hashable, charge: ChargeKind = "model") -> RowComparison:
        if (row := self._rows.get((key, charge))) is None:
            row = self._rows[key, charge] = RowComparison(self.period, charge, key if isinstance(key, str) else None)
        return row


def _fees_without_model(lines: list[Line]) -> set[ChargeKind]:
    return {line.charge for line in lines if line.charge in _FEE_NAMES and line.model is None}


def _billed_amounts(row: RowComparison) -> Amounts:
    """The bill's figures for a row.

    Two of OpenAI's reports may count the same calls, so the larger count is taken, but decisions are in no other.
    Its costs have token counts too. They are used if no usage was given, or if the usage is older or narrower.
    """
    sums = {report: sum_amounts(line.amounts for line in lines) for report, lines in row.usage_lines.items()}
    decisions, reports = sums.pop(DECISIONS, Amounts()), map(structs.astuple, sums.values())
    stated = ([value for value in column if value is not None] for column in zip(*reports, strict=True))
    billed = Amounts(*(max(values, default=None) for values in stated)) + decisions
    costs = sum_amounts(line.amounts for line in row.cost_lines)
    if not row.usage_lines and all(line.amounts.input_tokens is not None for line in row.cost_lines):
        billed = costs
    elif row.usage_lines and costs.tokens > billed.tokens * (1 + QUANTITY_SLACK) and row.has_quantities:
        billed = structs.replace(costs, searches=billed.searches)
    return structs.replace(billed, cost_usd=costs.cost_usd)
