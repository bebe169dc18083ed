"""Setting the ledger's spend against each sheet, with the calls whose seller or day the ledger cannot know."""

from collections import defaultdict

from spanledger.ledger.model_names import model_name
from spanledger.ledger.pricing.catalogue import find_provider
from spanledger.ledger.reconciling.billed_models import listed_as
from spanledger.ledger.reconciling.combining.sheets import Sheet
from spanledger.ledger.reconciling.lines import DAY
from spanledger.ledger.reconciling.matching.entries import Entry, Spend
from spanledger.ledger.reconciling.matching.holdings import NS, Holdings
from spanledger.ledger.reconciling.matching.pairing import Pairing
from spanledger.ledger.reconciling.matching.requests import match_requests
from spanledger.ledger.reconciling.matching.verdicts import judge
from spanledger.ledger.store import BilledCall

NAMES_SHOWN = 8


def compared(sheets: list[Sheet], holdings: Holdings, tolerance: float, notes: list[str]) -> list[Pairing]:
    matches = match_requests(sheets, holdings)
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
