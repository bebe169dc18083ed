"""Pairing the bill's lines with the ledger's usage, so that each figure of either side lands in exactly one row.

That takes matching the names of models, matching OpenRouter's requests by id, and placing the calls whose provider or
day the ledger cannot know.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct, structs

from spanledger.ledger.model_names import model_name
from spanledger.ledger.pricing.catalogue import PriceTable
from spanledger.ledger.reconciling.combining import BilledPeriod
from spanledger.ledger.reconciling.exports.openai import openai_report_of
from spanledger.ledger.reconciling.ledger_side import NS_PER_S, LedgerSide, RecordedUsage, RequestMismatches
from spanledger.ledger.reconciling.lines import (
    ACTIVITY,
    COST,
    DAY,
    DECISIONS,
    USAGE,
    Amounts,
    ChargeKind,
    Line,
    sum_amounts,
)
from spanledger.ledger.reconciling.verdicts import ALL_MODELS, QUANTITY_SLACK, RowComparison, judge
from spanledger.ledger.store import BilledCall

_NO_MODEL = "calls that name no model"
_FEE_NAMES: dict[ChargeKind, str] = {
    "web_search": "web search",
    "file_search": "file search",
    "code_execution": "code execution",
}
_NAMES_SHOWN = 8
_OPENROUTER = "openrouter"
_ID_PREFIX = "gen-"  # OpenRouter's request ids begin with this


class ModelKey(NamedTuple):
    """A model, as precisely as bills name it. They give only a fine-tune's base, and no variant such as `:nitro`."""

    family: str
    snapshot: str | None = None


class _RequestMatches(Struct):
    """What matching OpenRouter's requests by id has found."""

    ids: set[str | None] = set()
    billed_as: dict[str, str] = {}
    """The export's name for each of the ledger's models, where the matched requests show it."""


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


def pair_up(periods: list[BilledPeriod], ledger: LedgerSide, tolerance: float, notes: list[str]) -> list[Pairing]:
    """Build the rows of each period. Whatever had to be assumed is added to `notes`."""
    matches = _match_requests(periods, ledger)
    aliases = _aliases(periods, ledger) | matches.billed_as
    overnight = defaultdict(list)
    for call in ledger.snapshot.reconciling.calls_across_midnight(ledger.question()):
        if call.request_id not in matches.ids:
            overnight[call.provider, (call.started_ns // NS_PER_S // DAY + 1) * DAY, call.model].append(call)

    pairings, adopted, logins = [], set[str](), Counter[bool]()
    for period in periods:
        recorded = [
            (key, usage)
            for key, usage in ledger.usage_during(period)
            if usage.requests or usage.fees or not usage.amounts.is_empty
        ]
        own = [(model, usage) for (provider, model), usage in recorded if provider == period.provider]
        unclaimed = [
            (model, usage)
            for (provider, model), usage in recorded
            if model and not ledger.table.find_provider(provider)
        ]
        late = [
            model for provider, midnight, model in overnight if (provider, midnight) == (period.provider, period.start)
        ]
        of_logins = [
            (model, usage) for (provider, model), usage in ledger.on_subscription(period) if provider == period.provider
        ]
        names = [*(model for model, _ in (*own, *unclaimed, *of_logins)), *late]
        pairing = Pairing(period, names, aliases, ledger.table)
        for model, usage in own:
            pairing.add_recorded(model, usage)
        for model, usage in unclaimed:
            if _add_if_closer([(pairing, usage)], model):
                adopted.add(model)
            else:
                pairing.leave_uncounted(model)
        logins += _add_logins_if_billed(pairing, of_logins, tolerance)
        pairings.append(pairing)

    moved = sum(_move_overnight(pairings, *key, calls, ledger, tolerance) for key, calls in overnight.items())
    if moved:
        notes.append(f"Calls that ran across midnight were taken as billed on the day that they ended: {moved:,}.")
    if adopted:
        notes.append(f"Calls that name no known seller were counted, since the bill has them: {_name_list(adopted)}.")
    if logins[False]:
        notes.append(
            f"Calls made under a subscription's login are on no API bill, and were left out: {logins[False]:,}."
        )
    if logins[True]:
        notes.append(f"Calls made under a login were counted, since the bill has just their usage: {logins[True]:,}.")
    if left_out := {model for pairing in pairings for model in pairing.left_out}:
        notes.append(
            f"OpenAI reports these in another usage export, so they were not compared: {_name_list(left_out)}."
        )
    return pairings


def _add_logins_if_billed(
    pairing: Pairing, usages: list[tuple[str | None, RecordedUsage]], tolerance: float
) -> Counter[bool]:
    """Add the calls under a login to each row that lacks just them. Returns the calls, by whether they were added.

    Claude Code's records do not tell a subscription's login from the Console's, whose calls are billed.
    """
    by_row, calls = defaultdict(list), Counter[bool]()
    for model, usage in usages:
        by_row[next(iter(pairing.rows_of(model)), None)].append((model, usage))
    for row, some in by_row.items():
        amounts, is_billed = sum_amounts(usage.amounts for _, usage in some), False
        if row and pairing.period.provider == "anthropic":
            before, after = (
                judge(one, tolerance) for one in (row, structs.replace(row, recorded=row.recorded + amounts))
            )
            is_billed = before.verdict != "match" == after.verdict or after.usage_agrees > before.usage_agrees
        for model, usage in some:
            if is_billed:
                pairing.add_recorded(model, usage)
            else:
                pairing.leave_uncounted(model)
        calls[is_billed] += amounts.calls or 0
    return calls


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


def match_model_names(
    provider: str, billed: Iterable[str], recorded: Iterable[str], priced_as: Mapping[str, str], table: PriceTable
) -> dict[str, ModelKey]:
    """Give each name in the export and in the ledger a key, which is equal for names of the same model.

    Snapshots of a model are kept apart only if every name says which one it is. `priced_as` gives the model behind a
    user's alias.
    """
    names = {name: _model_key(name) for name in billed}
    of_ledger = {name: _model_key(name) for name in recorded}
    families, recorded_families = ({name.family for name in side.values()} for side in (names, of_ledger))
    # Two names that are left over are one model if the price list has them in one entry.
    left_over = {
        price_list_id(table, provider, name): key for name, key in names.items() if key.family not in recorded_families
    }
    for name, key in of_ledger.items():
        if key.family not in families:
            real = priced_as.get(name, name)
            if model_name(real).family in families:
                key = ModelKey(model_name(real).family)
            elif (listing_id := price_list_id(table, provider, real)) and listing_id in left_over:
                key = ModelKey(left_over[listing_id].family)
        names[name] = key
    snapshots = defaultdict(set)
    for family, snapshot in names.values():
        snapshots[family].add(snapshot)
    return {name: ModelKey(key.family) if None in snapshots[key.family] else key for name, key in names.items()}


@lru_cache(maxsize=8192)
def price_list_id(table: PriceTable, provider: str, model: str) -> str | None:
    """The id of the model's entry in the price list, if it has one."""
    listing = table.find_listing(provider, model) or table.find_listing(provider, model_name(model).family)
    return listing.model.id if listing else None


def _model_key(model: str) -> ModelKey:
    name = model_name(model)
    return ModelKey(name.family, name.snapshot)


def _aliases(periods: list[BilledPeriod], ledger: LedgerSide) -> dict[str, str]:
    """Map the names that neither the bill nor the price list knows to the models that the user priced them as."""
    names = {line.model for period in periods for lines in period.reports.values() for line in lines}
    families = {model_name(name).family for name in names if name}
    # An entry with rates may lie over an alias on some days, and the name still stands for that model.
    same_as = {entry.covers.model: entry.same_as for entry in ledger.book.own.entries if entry.same_as}
    return {
        model: used[0]["model"] if used[0]["model"] != model.lower() else same_as.get(model.lower(), model)
        for period in periods
        for (provider, model), _ in ledger.usage_during(period)
        if model and provider == period.provider and model_name(model).family not in families
        if not price_list_id(ledger.table, provider, model) and (used := ledger.prices_used(period, [model]))
    }


def _move_overnight(
    pairings: list[Pairing],
    provider: str | None,
    midnight: int,
    model: str | None,
    calls: list[BilledCall],
    ledger: LedgerSide,
    tolerance: float,
) -> int:
    """Move calls that ran across `midnight` to the next day, if that makes both days agree. Returns how many moved.

    The ledger files a call by its start, and a provider may file it by its end.
    """
    own = [pairing for pairing in pairings if pairing.period.provider == provider]
    before, after = (
        [one for one in own if one.period.end == midnight],
        [one for one in own if one.period.start == midnight],
    )
    moves = []
    for usage in map(ledger.usage_of, calls if before or after else ()):
        move = [*((pairing, -usage) for pairing in before), *((pairing, usage) for pairing in after)]
        moves += [move] if _add_if_closer(move, model) else []
    rows = [row for pairing in (*before, *after) for row in pairing.rows_of(model)]
    if all(judge(row, tolerance).verdict == "match" for row in rows):
        return len(moves)
    for pairing, usage in (change for move in moves for change in move):
        pairing.add_recorded(model, -usage)
    return 0


def _add_if_closer(changes: list[tuple[Pairing, RecordedUsage]], model: str | None) -> bool:
    """Make all the changes and return True, if each brings its row closer to the bill. Otherwise make none."""
    for pairing, usage in changes:
        rows = pairing.rows_of(model)
        if not rows or not _brings_closer(rows[0], usage):
            return False
    for pairing, usage in changes:
        pairing.add_recorded(model, usage)
    return True


def _brings_closer(row: RowComparison, usage: RecordedUsage) -> bool:
    if row.billed.input_tokens is not None:
        shortfall, change = float(row.billed.tokens - row.recorded.tokens), float(usage.amounts.tokens)
    else:
        shortfall, change = (row.billed.cost_usd or 0) - (row.recorded.cost_usd or 0), usage.amounts.cost_usd or 0
    return abs(shortfall - change) < abs(shortfall)


def _match_requests(periods: list[BilledPeriod], ledger: LedgerSide) -> _RequestMatches:
    """Match OpenRouter's requests with the ledger's calls, one by one.

    A call that an id matches is compared on the day and under the model that it was billed for, whatever its span says.
    """
    lines = [line for period in periods for line in period.reports.get(ACTIVITY, ()) if line.request_id]
    if not lines:
        return _RequestMatches()

    unmatched, days = {line.request_id: line for line in lines}, {line.start // DAY for line in lines}
    pairs, others = [], []
    for call in ledger.snapshot.reconciling.calls_through_openrouter(ledger.question()):
        if line := unmatched.pop(call.request_id, None):
            pairs.append((line, call))
        elif call.started_ns // NS_PER_S // DAY in days and call.status != "failed":
            others.append(call)
    matches = _RequestMatches({line.request_id for line, _ in pairs}, _billed_names(pairs, lines))
    for line, call in pairs:
        _compare_request(line, call, matches, ledger)

    # If no id matches, the ledger's ids are of another kind and prove nothing. Such calls are matched by their tokens.
    alike: Counter[tuple[object, ...]] = Counter()
    for call in others:
        time = call.started_ns // NS_PER_S
        if not (
            pairs and call.request_id and (call.request_id in matches.ids or call.request_id.startswith(_ID_PREFIX))
        ):
            alike[time // DAY, call.input_tokens, call.output_tokens] += 1
        elif call.provider == _OPENROUTER and time % DAY + call.elapsed_ms / 1000 < DAY:
            found = _mismatches_at(ledger, time, call.model)
            found.extra.append(call.request_id)
            found.unbilled += ledger.usage_of(call).amounts
    for request_id, line in unmatched.items():
        if alike[key := (line.start // DAY, line.amounts.input_tokens, line.amounts.output_tokens)] > 0:
            alike[key] -= 1
        else:
            _mismatches_at(ledger, line.start, line.model).missing.append(request_id or "")
    return matches


def _billed_names(pairs: list[tuple[Line, BilledCall]], lines: list[Line]) -> dict[str, str]:
    """Map the ledger's names to the bill's. A name that stands for several models, as a router's does, is left out."""
    families = {model_name(model).family for model in {line.model for line in lines} if model}
    seen = defaultdict(set)
    for recorded, billed in {(call.model, line.model) for line, call in pairs}:
        if recorded and billed:
            seen[recorded].add(billed)
    names = {}
    for recorded, (billed, *others) in seen.items():
        ours, theirs = _model_key(recorded), _model_key(billed)
        if not others and (ours.family not in families or ours in (theirs, theirs._replace(snapshot=None))):
            names[recorded] = billed
    return names


def _mismatches_at(ledger: LedgerSide, time: int, model: str | None) -> RequestMismatches:
    usage = ledger.usage_at(time, _OPENROUTER, model)
    usage.requests = usage.requests or RequestMismatches()
    return usage.requests


def _compare_request(line: Line, call: BilledCall, matches: _RequestMatches, ledger: LedgerSide) -> None:
    """Move a call to the day and model that it was billed for, and note whether its figures differ."""
    time, model = call.started_ns // NS_PER_S, call.model if call.model in matches.billed_as else line.model
    if (call.provider, call.model) != (_OPENROUTER, model) or ledger.slot_of(time) != ledger.slot_of(line.start):
        usage = ledger.usage_of(call)
        ledger.usage_at(time, call.provider, call.model).add(-usage)
        ledger.usage_at(line.start, _OPENROUTER, model).add(usage)
    billed = line.amounts
    more_input = (call.input_tokens or 0) - (billed.input_tokens or 0)
    more_output = (call.output_tokens or 0) - (billed.output_tokens or 0)
    more_usd = (call.cost_nanos or 0) / NS_PER_S - (billed.cost_usd or 0)
    if more_input or more_output or abs(more_usd) > line.rounding:
        found = _mismatches_at(ledger, line.start, model)
        found.different.append(line.request_id or "")
        # A list price is an average over OpenRouter's hosts, so differences from it may make up for one another.
        is_stated = call.price_entry and ledger.price_entry(call.price_entry)["source"] == "seller"
        excess_usd = max(more_usd - line.rounding, 0) if is_stated else 0
        found.unbilled += Amounts(max(more_input, 0), max(more_output, 0), cost_usd=excess_usd)


def _name_list(names: set[str]) -> str:
    return ", ".join(sorted(names)[:_NAMES_SHOWN]) + (", …" if len(names) > _NAMES_SHOWN else "")
