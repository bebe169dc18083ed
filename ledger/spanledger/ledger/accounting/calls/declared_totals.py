"""Usage on a span above calls (rule 5): a repeat of the calls below, a remote call, or a sign of lost spans."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from spanledger.ledger.accounting.calls.call import CountedCall, call_from
from spanledger.ledger.accounting.calls.sightings import Sighting, call_id_of, names_conflict, request_in, usage_of
from spanledger.ledger.accounting.trace import CLOCK_SLACK_NS, Place, Tree, task_key
from spanledger.ledger.facts import Fact, Usage
from spanledger.ledger.usage_arithmetic import with_passes

MAX_CALLS_BESIDE = 1_000


@dataclass
class _Covered:
    calls: int = 0
    input: int = 0
    output: int = 0

    def add(self, calls: int, input: int | None, output: int | None) -> None:
        self.calls += calls
        self.input += input or 0
        self.output += output or 0


@dataclass
class Excess:
    fact: Fact
    place: Place
    tokens: int


def check_declared_totals(
    tree: Tree, facts: Iterable[Fact], calls: list[CountedCall]
) -> tuple[list[CountedCall], list[Excess]]:
    """The calls of remote agents, and the tokens that a span declares beyond the calls below it."""
    declaring = [fact for fact in facts if fact.model_call and fact.role != "model"]
    if not declaring:
        return [], []
    own: dict[bytes, _Covered] = defaultdict(_Covered)
    delegated: dict[bytes, _Covered] = defaultdict(_Covered)

    def cover(place: Place, calls: int, input: int | None, output: int | None) -> None:
        if span := place.declaring:
            beyond_a_tool = place.tool_span is not tree.below(span).tool_span
            (delegated if beyond_a_tool else own)[span.span_id].add(calls, input, output)

    for call in calls:
        if call.model_call:
            usage = with_passes(usage_of(call.model_call), call.model_call.passes)
            places = [one.place for one in call.sightings if one.tree is tree and one.place.declaring]
            for place in {id(place.declaring): place for place in places}.values():
                cover(place, 1, usage.input, usage.output)

    remote, excesses = [], []
    in_order = sorted((call for call in calls if call.model_call and call.tree is tree), key=_start_of)
    for span in sorted(declaring, key=lambda span: -tree.below(span).depth):
        assert span.model_call is not None
        declared, place = usage_of(span.model_call), tree.at(span)
        mine, others = own[span.span_id], delegated[span.span_id]
        if not mine.calls and (span.model_call.leaves_out_subagents or not others.calls):
            beside = _calls_beside(span, place, tree, in_order)
            if (short := _repeats_of(span, beside)) is None:
                remote.append(call := call_from([Sighting(span, place, tree, span.model_call)]))
                mine.add(1, declared.input, declared.output)
                if any(not names_conflict(call.sightings[0], other.sightings[0]) for other in beside):
                    call.flag("possible_duplicates", f"totals of scope {span.origin.scope} with calls beside them")
            elif any(short):
                excesses.append(Excess(span, place, sum(short)))
                mine.add(0, *short)
        else:
            short = _shortfall(declared, [mine] if span.model_call.leaves_out_subagents else [mine, others])
            if any(short):
                excesses.append(Excess(span, place, sum(short)))
                mine.add(0, *short)  # so that no ancestor reports it again
        cover(place, mine.calls, mine.input, mine.output)
        if place.declaring:
            delegated[place.declaring.span_id].add(others.calls, others.input, others.output)
    return remote, excesses


def _start_of(call: CountedCall) -> int:
    return call.fact.start_ns


def _calls_beside(span: Fact, place: Place, tree: Tree, in_order: list[CountedCall]) -> list[CountedCall]:
    """Some producers make an agent's span a sibling of its calls, which it then spans only in time."""
    first = bisect_left(in_order, span.start_ns, key=_start_of)
    last = bisect_right(in_order, span.end_ns, key=_start_of)
    return [
        call
        for call in in_order[first : min(last, first + MAX_CALLS_BESIDE)]
        if call.fact.end_ns <= span.end_ns + CLOCK_SLACK_NS
        and call.place.declaring is place.declaring
        and call.place.tool_span is place.tool_span
        and task_key(tree, call.place) == task_key(tree, place)
        and (call.place.agent_span is place.agent_span or call.place.agent_span is tree.above(span).agent_span)
        and (span.agent is None or call.place.agent in (None, span.agent, tree.above(span).agent))
    ]


def _repeats_of(span: Fact, beside: list[CountedCall]) -> tuple[int, int] | None:
    """What a span declares beyond the calls beside it, or None unless it surely repeats them."""
    assert span.model_call is not None
    declared, covered = usage_of(span.model_call), _Covered()
    for model_call in (call.model_call for call in beside if call.model_call):
        covered.add(1, usage_of(model_call).input, usage_of(model_call).output)
    same_sum = (covered.input, covered.output) == (declared.input or 0, declared.output or 0)
    same_id = call_id_of(span) and any(
        call.model_call and call.model_call.response_id == span.model_call.response_id for call in beside
    )
    return _shortfall(declared, [covered]) if same_sum or same_id else None


def check_wrapping_calls(calls: list[CountedCall]) -> list[tuple[Tree, Excess]]:
    """A model span may add up several requests. It takes the figures of one, so the others must all be there."""
    wrapping = [call for call in calls if call.model_call and len(call.sightings) > 1]
    if not wrapping:
        return []
    inside: dict[int, _Covered] = defaultdict(_Covered)
    for call in calls:
        if call.model_call:
            usage = usage_of(call.model_call)
            for span in {id(one.place.model_span) for one in call.sightings if one.place.model_span}:
                inside[span].add(1, usage.input, usage.output)
    excesses = []
    for call in wrapping:
        outer, request = call.sightings[0], request_in(call.sightings)
        if request and not names_conflict(outer, request):
            continue  # the meter has seen every request to that model, so the span's own counts are wrong
        if outer.model_call and id(outer.fact) in inside and not _has_id_of_another(outer, call.sightings):
            short = _shortfall(usage_of(outer.model_call), [inside[id(outer.fact)]])
            if short[0]:  # a request has input; output alone differs where a producer miscounts a stream
                excesses.append((outer.tree, Excess(outer.fact, outer.place, sum(short))))
    return excesses


def _has_id_of_another(sighting: Sighting, group: list[Sighting]) -> bool:
    own = sighting.model_call and sighting.model_call.response_id
    return bool(own) and any(
        one is not sighting and one.model_call and one.model_call.response_id == own for one in group
    )


def _shortfall(declared: Usage, covered: list[_Covered]) -> tuple[int, int]:
    return (
        max((declared.input or 0) - sum(part.input for part in covered), 0),
        max((declared.output or 0) - sum(part.output for part in covered), 0),
    )
