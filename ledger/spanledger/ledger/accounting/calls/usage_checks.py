"""Checking the counted calls against the usage that other spans show, so that a lost call leaves a gap.

A total that a span declares repeats the calls below it, is a remote call, or shows that spans were lost (rule 5). A
sign of usage, which no reader could take, is a gap unless a call around it explains it.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from spanledger.ledger.accounting.calls.batches import states_usage
from spanledger.ledger.accounting.calls.call import CountedCall, call_from
from spanledger.ledger.accounting.calls.sightings import (
    Sighting,
    call_id_of,
    meter_sighting_in,
    names_conflict,
    names_of,
    usage_of,
)
from spanledger.ledger.accounting.trace import CLOCK_SLACK_NS, PlaceInTrace, SpanTree, task_key
from spanledger.ledger.facts import Fact, Usage, UsageSign
from spanledger.ledger.model_names import identities_of
from spanledger.ledger.pricing.catalogue import is_listed
from spanledger.ledger.usage_arithmetic import (
    input_variants,
    output_variants,
    restatements,
    sum_usage,
    total_variants,
    with_passes,
)

_MAX_CALLS_BESIDE = 1_000

_MAX_KEYS_NAMED = 6
_LOG_RECORD_NS = 5_000_000  # a span this short only reports on earlier work

_UsageBySubset = dict[Hashable, Usage]
"""The usage of all calls beneath a span, and of each kind of subset that a producer might add up."""


@dataclass
class UnaccountedTokens:
    """The tokens that a span declares beyond the calls below it."""

    fact: Fact
    place: PlaceInTrace
    tokens: int


@dataclass
class _CallTotals:
    calls: int = 0
    input: int = 0
    output: int = 0

    def add(self, calls: int, input: int | None, output: int | None) -> None:
        self.calls += calls
        self.input += input or 0
        self.output += output or 0


def check_declared_totals(
    tree: SpanTree, facts: Iterable[Fact], calls: list[CountedCall]
) -> tuple[list[CountedCall], list[UnaccountedTokens]]:
    """Returns the calls of remote agents, and the tokens that spans declare beyond the calls below them (rule 5)."""
    declaring = [fact for fact in facts if fact.model_call and fact.role != "model"]
    if not declaring:
        return [], []
    own: dict[bytes, _CallTotals] = defaultdict(_CallTotals)
    delegated: dict[bytes, _CallTotals] = defaultdict(_CallTotals)

    def cover(place: PlaceInTrace, calls: int, input: int | None, output: int | None) -> None:
        if span := place.total_span:
            beyond_a_tool = place.tool_span is not tree.below(span).tool_span
            (delegated if beyond_a_tool else own)[span.span_id].add(calls, input, output)

    for call in calls:
        if call.model_call:
            usage = with_passes(usage_of(call.model_call), call.model_call.passes)
            places = [one.place for one in call.sightings if one.tree is tree and one.place.total_span]
            for place in {id(place.total_span): place for place in places}.values():
                cover(place, 1, usage.input, usage.output)

    remote, excesses = [], []
    in_order = sorted((call for call in calls if call.model_call and call.tree is tree), key=_start_of)
    for span in sorted(declaring, key=lambda span: -tree.below(span).depth):
        assert span.model_call is not None
        declared, place = usage_of(span.model_call), tree.at(span)
        mine, others = own[span.span_id], delegated[span.span_id]
        if not mine.calls and (span.model_call.leaves_out_subagents or not others.calls):
            beside = _calls_beside(span, place, tree, in_order)
            if (short := _excess_if_repeated(span, beside)) is None:
                remote.append(call := call_from([Sighting(span, place, tree, span.model_call)]))
                mine.add(1, declared.input, declared.output)
                if any(not names_conflict(call.sightings[0], other.sightings[0]) for other in beside):
                    call.flag("possible_duplicates", f"totals of scope {span.origin.scope} with calls beside them")
            elif any(short):
                excesses.append(UnaccountedTokens(span, place, sum(short)))
                mine.add(0, *short)
        else:
            short = _shortfall(declared, [mine] if span.model_call.leaves_out_subagents else [mine, others])
            if any(short):
                excesses.append(UnaccountedTokens(span, place, sum(short)))
                mine.add(0, *short)  # so that no ancestor reports it again
        cover(place, mine.calls, mine.input, mine.output)
        if place.total_span:
            delegated[place.total_span.span_id].add(others.calls, others.input, others.output)
    return remote, excesses


def check_wrapping_calls(calls: list[CountedCall]) -> list[tuple[SpanTree, UnaccountedTokens]]:
    """Returns the tokens that model spans declare beyond their requests. One span may add up several requests."""
    wrapping = [call for call in calls if call.model_call and len(call.sightings) > 1]
    if not wrapping:
        return []
    inside: dict[int, _CallTotals] = defaultdict(_CallTotals)
    for call in calls:
        if call.model_call:
            usage = usage_of(call.model_call)
            for span in {id(one.place.model_span) for one in call.sightings if one.place.model_span}:
                inside[span].add(1, usage.input, usage.output)
    excesses = []
    for call in wrapping:
        outer, request = call.sightings[0], meter_sighting_in(call.sightings)
        if request and not names_conflict(outer, request):
            continue  # the meter has seen every request to that model, so the span's own counts are wrong
        if outer.model_call and id(outer.fact) in inside and not _has_id_of_another(outer, call.sightings):
            short = _shortfall(usage_of(outer.model_call), [inside[id(outer.fact)]])
            if short[0]:  # a request has input; output alone differs where a producer miscounts a stream
                excesses.append((outer.tree, UnaccountedTokens(outer.fact, outer.place, sum(short))))
    return excesses


def unexplained_signs(tree: SpanTree, facts: Iterable[Fact], calls: list[CountedCall]) -> list[tuple[Fact, str]]:
    """Returns the spans with a sign of usage that no call explains, each with its scope and keys in words."""
    if not (signed := [fact for fact in facts if fact.signs]):
        return []
    around = _CallsAround(tree, [call for call in calls if call.model_call], signed)
    found = []
    for fact in signed:
        if signs := [sign for sign in fact.signs if not around.explain(fact, sign)]:
            keys = (key for sign in signs for key in ([sign.attribute] if sign.attribute else sign.counts))
            found.append((fact, keys_in_scope(fact, keys)))
    return found


def keys_in_scope(fact: Fact, keys: Iterable[str]) -> str:
    """Returns the details of an `unread_usage` gap."""
    return f"scope {fact.origin.scope or '(none)'}: {', '.join(sorted(set(keys))[:_MAX_KEYS_NAMED])}"


def _start_of(call: CountedCall) -> int:
    return call.fact.start_ns


def _calls_beside(span: Fact, place: PlaceInTrace, tree: SpanTree, in_order: list[CountedCall]) -> list[CountedCall]:
    """Returns the calls during a span, for producers that make an agent's span a sibling of its calls."""
    first = bisect_left(in_order, span.start_ns, key=_start_of)
    last = bisect_right(in_order, span.end_ns, key=_start_of)
    return [
        call
        for call in in_order[first : min(last, first + _MAX_CALLS_BESIDE)]
        if call.fact.end_ns <= span.end_ns + CLOCK_SLACK_NS
        and call.place.total_span is place.total_span
        and call.place.tool_span is place.tool_span
        and task_key(tree, call.place) == task_key(tree, place)
        and (call.place.agent_span is place.agent_span or call.place.agent_span is tree.above(span).agent_span)
        and (span.agent is None or call.place.agent in (None, span.agent, tree.above(span).agent))
    ]


def _excess_if_repeated(span: Fact, beside: list[CountedCall]) -> tuple[int, int] | None:
    """Returns what a span declares beyond the calls beside it, or None unless it surely repeats them."""
    assert span.model_call is not None
    declared, covered = usage_of(span.model_call), _CallTotals()
    for model_call in (call.model_call for call in beside if call.model_call):
        covered.add(1, usage_of(model_call).input, usage_of(model_call).output)
    same_sum = (covered.input, covered.output) == (declared.input or 0, declared.output or 0)
    same_id = call_id_of(span) and any(
        call.model_call and call.model_call.response_id == span.model_call.response_id for call in beside
    )
    return _shortfall(declared, [covered]) if same_sum or same_id else None


def _has_id_of_another(sighting: Sighting, group: list[Sighting]) -> bool:
    own = sighting.model_call and sighting.model_call.response_id
    return bool(own) and any(
        one is not sighting and one.model_call and one.model_call.response_id == own for one in group
    )


def _shortfall(declared: Usage, covered: list[_CallTotals]) -> tuple[int, int]:
    return (
        max((declared.input or 0) - sum(part.input for part in covered), 0),
        max((declared.output or 0) - sum(part.output for part in covered), 0),
    )


class _CallsAround:
    def __init__(self, tree: SpanTree, calls: list[CountedCall], signed: list[Fact]) -> None:
        self._tree, self._signed = tree, signed
        self._calls = sorted(calls, key=lambda call: call.fact.start_ns)
        self._starts = [call.fact.start_ns for call in self._calls]
        self._latest_ends = list(accumulate((call.fact.end_ns for call in self._calls), max))

    def explain(self, fact: Fact, sign: UsageSign) -> bool:
        above = self._tree.above(fact).model_span
        if sign.kind == "job":
            return states_usage(above) if fact.batch else bool(above)
        if sign.kind == "connection":  # the application may record its answers itself
            return bool(above) or self._last_unmetered_end_ns >= fact.start_ns
        if sign.kind in ("marks", "dropped_attributes"):
            return bool(above) or fact.span_id in self._beneath or self._any_during(fact)
        related = list(self._beneath.get(fact.span_id, {}).values())
        related += self._usages_of_span.get(above.span_id, []) if above else []
        if any(_repeats(sign, usage) for usage in related):
            return True
        # A lone count may be an estimate or a part, and need only fit in.
        if (sign.input is None or sign.output is None) and related:
            return max(sign.counts.values()) <= max(max(total_variants(usage)) for usage in related)
        return any(
            _repeats(sign, usage) and _could_report_on(fact, sign, call)
            for call, usage in self._by_figure.get(sign.output or max(sign.counts.values()), ())
        )

    def _any_during(self, fact: Fact) -> bool:
        """True if a call of the span's model and agent overlaps it. Some producers put a span beside its calls."""
        named = [name for name in (fact.sign_labels or {}).values() if is_listed(name)]
        models, agent = identities_of(*named), self._tree.above(fact).agent_span
        begun = bisect_right(self._starts, fact.end_ns + CLOCK_SLACK_NS)
        for index in reversed(range(max(begun - _MAX_CALLS_BESIDE, 0), begun)):
            if self._latest_ends[index] < fact.start_ns - CLOCK_SLACK_NS:
                break
            call = self._calls[index]
            names = frozenset[str]().union(*map(names_of, call.sightings))
            if (
                call.fact.end_ns >= fact.start_ns - CLOCK_SLACK_NS
                and not (models and names and models.isdisjoint(names))
                and (fact.role != "agent" or call.place.agent_span is None or call.place.agent_span is agent)
            ):
                return True
        return False

    @cached_property
    def _last_unmetered_end_ns(self) -> int:
        return max((call.fact.end_ns for call in self._calls if not meter_sighting_in(call.sightings)), default=0)

    @cached_property
    def _usages_of_span(self) -> dict[bytes, list[Usage]]:
        return {one.fact.span_id: _usages(call) for call in self._calls for one in call.sightings}

    @cached_property
    def _by_figure(self) -> dict[float, list[tuple[CountedCall, Usage]]]:
        index = defaultdict(list)
        for call in self._calls:
            for usage in _usages(call):
                for figure in restatements(usage):
                    index[figure].append((call, usage))
        return index

    @cached_property
    def _beneath(self) -> dict[bytes, _UsageBySubset]:
        parts: dict[bytes, dict[Hashable, list[Usage]]] = defaultdict(lambda: defaultdict(list))
        for call in self._calls:
            place = next((one.place for one in call.sightings if one.tree is self._tree and one.place.sign_span), None)
            if place and place.sign_span and call.model_call:
                subsets: list[Hashable] = [
                    "all",
                    ("embedding", call.model_call.embedding),
                    ("model", call.model_name),
                    ("agent", call.agent),
                ]
                for subset in (*subsets, ("tool", id(place.tool_span)), ("status", call.status)):
                    parts[place.sign_span.span_id][subset].append(_usages(call)[0])
        sums: dict[bytes, _UsageBySubset] = {}
        for fact in sorted(self._signed, key=lambda fact: -self._tree.below(fact).depth):
            if fact.span_id in parts:
                sums[fact.span_id] = {subset: sum_usage(usages) for subset, usages in parts[fact.span_id].items()}
                if outer := self._tree.above(fact).sign_span:
                    for subset, usage in sums[fact.span_id].items():
                        parts[outer.span_id][subset].append(usage)
        return sums


def _usages(call: CountedCall) -> list[Usage]:
    """Returns each form in which another span may repeat this call's usage: its total, each span's, and each pass's."""
    assert call.model_call is not None
    own = [
        usage for one in call.sightings if one.model_call for usage in (usage_of(one.model_call), one.model_call.usage)
    ]
    return [with_passes(usage_of(call.model_call), call.model_call.passes), *own, *(one.usage for one in call.passes)]


def _repeats(sign: UsageSign, usage: Usage) -> bool:
    if sign.input is None and sign.output is None and sign.total is None:
        return restatements(usage).issuperset(sign.counts.values())
    return (
        (sign.input is None or sign.input in input_variants(usage))
        and (sign.output is None or sign.output in output_variants(usage))
        and (sign.total is None or sign.total in total_variants(usage))
    )


def _could_report_on(fact: Fact, sign: UsageSign, call: CountedCall) -> bool:
    """True if the times fit. A response is handed on to later steps, but plain counts belong to the span's own time."""
    if call.fact.start_ns > fact.end_ns + CLOCK_SLACK_NS:
        return False
    is_a_record = sign.kind == "object" or fact.end_ns - fact.start_ns <= _LOG_RECORD_NS
    return is_a_record or call.fact.end_ns >= fact.start_ns - CLOCK_SLACK_NS
