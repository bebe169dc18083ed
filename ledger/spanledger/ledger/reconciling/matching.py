"""Placing the ledger's usage in the bill's rows, also where the ledger cannot know a call's provider, day or payer."""

from collections import Counter, defaultdict

from msgspec import structs

from spanledger.ledger.model_names import model_name
from spanledger.ledger.reconciling.combining import BilledPeriod
from spanledger.ledger.reconciling.ledger_side import NS_PER_S, LedgerSide, RecordedUsage
from spanledger.ledger.reconciling.lines import (
    DAY,
    sum_amounts,
)
from spanledger.ledger.reconciling.model_keys import price_list_id
from spanledger.ledger.reconciling.pairing import Pairing
from spanledger.ledger.reconciling.request_matching import match_requests
from spanledger.ledger.reconciling.verdicts import RowComparison, judge
from spanledger.ledger.store import BilledCall

_NAMES_SHOWN = 8


def pair_up(periods: list[BilledPeriod], ledger: LedgerSide, tolerance: float, notes: list[str]) -> list[Pairing]:
    """Build the rows of each period. Whatever had to be assumed is added to `notes`."""
    matches = match_requests(periods, ledger)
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


def _name_list(names: set[str]) -> str:
    return ", ".join(sorted(names)[:_NAMES_SHOWN]) + (", …" if len(names) > _NAMES_SHOWN else "")
