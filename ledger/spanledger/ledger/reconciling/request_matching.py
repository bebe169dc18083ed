"""Matching the requests in OpenRouter's export with the ledger's calls, one by one."""

from collections import Counter, defaultdict

from msgspec import Struct

from spanledger.ledger.model_names import model_name
from spanledger.ledger.reconciling.combining import BilledPeriod
from spanledger.ledger.reconciling.ledger_side import NS_PER_S, LedgerSide, RequestMismatches
from spanledger.ledger.reconciling.lines import (
    ACTIVITY,
    DAY,
    Amounts,
    Line,
)
from spanledger.ledger.reconciling.model_keys import model_key
from spanledger.ledger.store import BilledCall

_OPENROUTER = "openrouter"
_ID_PREFIX = "gen-"  # OpenRouter's request ids begin with this


class RequestMatches(Struct):
    """What matching OpenRouter's requests by id has found."""

    ids: set[str | None] = set()
    billed_as: dict[str, str] = {}
    """The export's name for each of the ledger's models, where the matched requests show it."""


def match_requests(periods: list[BilledPeriod], ledger: LedgerSide) -> RequestMatches:
    """A call that an id matches is compared on the day and under the model of its bill, whatever its span says."""
    lines = [line for period in periods for line in period.reports.get(ACTIVITY, ()) if line.request_id]
    if not lines:
        return RequestMatches()

    unmatched, days = {line.request_id: line for line in lines}, {line.start // DAY for line in lines}
    pairs, others = [], []
    for call in ledger.snapshot.reconciling.calls_through_openrouter(ledger.question()):
        if line := unmatched.pop(call.request_id, None):
            pairs.append((line, call))
        elif call.started_ns // NS_PER_S // DAY in days and call.status != "failed":
            others.append(call)
    matches = RequestMatches({line.request_id for line, _ in pairs}, _billed_names(pairs, lines))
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
        ours, theirs = model_key(recorded), model_key(billed)
        if not others and (ours.family not in families or ours in (theirs, theirs._replace(snapshot=None))):
            names[recorded] = billed
    return names


def _mismatches_at(ledger: LedgerSide, time: int, model: str | None) -> RequestMismatches:
    usage = ledger.usage_at(time, _OPENROUTER, model)
    usage.requests = usage.requests or RequestMismatches()
    return usage.requests


def _compare_request(line: Line, call: BilledCall, matches: RequestMatches, ledger: LedgerSide) -> None:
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
