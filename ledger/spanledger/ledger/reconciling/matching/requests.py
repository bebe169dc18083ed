"""Matching OpenRouter's requests with the ledger's calls, one by one.

A call that an id matches is compared on the day and under the model that it was billed for, whatever its span says.
"""

from collections import Counter, defaultdict

from msgspec import Struct

from spanledger.ledger.model_names import model_name
from spanledger.ledger.reconciling.billed_models import billed_model
from spanledger.ledger.reconciling.combining.sheets import Sheet
from spanledger.ledger.reconciling.lines import ACTIVITY, DAY, Amounts, Line
from spanledger.ledger.reconciling.matching.entries import Requests
from spanledger.ledger.reconciling.matching.holdings import NS, Holdings
from spanledger.ledger.store import BilledCall

PROVIDER = "openrouter"
ID_PREFIX = "gen-"


class Matches(Struct):
    ids: set[str | None] = set()
    billed_as: dict[str, str] = {}
    """The export's name for each of the ledger's that the matches have shown."""


def match_requests(sheets: list[Sheet], holdings: Holdings) -> Matches:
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
