"""Setting the ledger's spend against each sheet, with the calls whose seller or day the ledger cannot know."""

from collections import Counter, defaultdict

from msgspec import Struct

from spanledger.ledger.model_names import model_name
from spanledger.ledger.pricing.catalogue import find_provider
from spanledger.ledger.reconciling.billed_models import billed_model, listed_as
from spanledger.ledger.reconciling.combining import Sheet
from spanledger.ledger.reconciling.lines import ACTIVITY, DAY, Amounts, Line
from spanledger.ledger.reconciling.matching.entries import Entry, Requests, Spend, judge
from spanledger.ledger.reconciling.matching.holdings import NS, Holdings
from spanledger.ledger.reconciling.matching.pairing import Pairing
from spanledger.ledger.store import BilledCall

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
