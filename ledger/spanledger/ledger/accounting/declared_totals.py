"""Usage on a span above calls (rule 5): a repeat of the calls below, a remote call, or a sign of lost spans."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from spanledger.ledger.accounting.calls import Call, call_from
from spanledger.ledger.accounting.sightings import Sighting, usage_of
from spanledger.ledger.accounting.tree import Place, Tree
from spanledger.ledger.facts import Fact, Usage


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


def check_declared_totals(tree: Tree, facts: Iterable[Fact], calls: list[Call]) -> tuple[list[Call], list[Excess]]:
    """The calls of remote agents, and the tokens that a span declares beyond the calls below it."""
    declaring = [fact for fact in facts if fact.model and fact.role != "model"]
    if not declaring:
        return [], []
    own: dict[bytes, _Covered] = defaultdict(_Covered)
    delegated: dict[bytes, _Covered] = defaultdict(_Covered)

    def cover(place: Place, calls: int, input: int | None, output: int | None) -> None:
        if span := place.declaring:
            beyond_a_tool = place.tool is not tree.below(span).tool
            (delegated if beyond_a_tool else own)[span.span_id].add(calls, input, output)

    for call in calls:
        if call.model:
            usage = usage_of(call.model)
            places = [one.place for one in call.sightings if one.tree is tree and one.place.declaring]
            for place in {id(place.declaring): place for place in places}.values():
                cover(place, 1, usage.input, usage.output)

    remote, excesses = [], []
    for span in sorted(declaring, key=lambda span: -tree.below(span).depth):
        assert span.model is not None
        declared, place = usage_of(span.model), tree.at(span)
        mine, others = own[span.span_id], delegated[span.span_id]
        if not mine.calls and (span.model.leaves_out_subagents or not others.calls):
            remote.append(call_from([Sighting(span, place, tree, span.model)]))
            mine.add(1, declared.input, declared.output)
        else:
            short = _shortfall(declared, [mine] if span.model.leaves_out_subagents else [mine, others])
            if any(short):
                excesses.append(Excess(span, place, sum(short)))
                mine.add(0, *short)  # so that no ancestor reports it again
        cover(place, mine.calls, mine.input, mine.output)
        if place.declaring:
            delegated[place.declaring.span_id].add(others.calls, others.input, others.output)
    return remote, excesses


def check_wrapping_calls(calls: list[Call]) -> list[tuple[Tree, Excess]]:
    """A model span may add up several requests. It takes the figures of one, so the others must all be there."""
    wrapping = [call for call in calls if call.model and len(call.sightings) > 1]
    if not wrapping:
        return []
    inside: dict[int, _Covered] = defaultdict(_Covered)
    for call in calls:
        if call.model:
            usage = usage_of(call.model)
            for span in {id(one.place.model) for one in call.sightings if one.place.model}:
                inside[span].add(1, usage.input, usage.output)
    excesses = []
    for call in wrapping:
        outer = call.sightings[0]
        if outer.model and id(outer.fact) in inside and not _has_id_of_another(outer, call.sightings):
            short = _shortfall(usage_of(outer.model), [inside[id(outer.fact)]])
            if short[0]:  # a request has input; output alone differs where a producer miscounts a stream
                excesses.append((outer.tree, Excess(outer.fact, outer.place, sum(short))))
    return excesses


def _has_id_of_another(sighting: Sighting, group: list[Sighting]) -> bool:
    own = sighting.model and sighting.model.response_id
    return bool(own) and any(one is not sighting and one.model and one.model.response_id == own for one in group)


def _shortfall(declared: Usage, covered: list[_Covered]) -> tuple[int, int]:
    return (
        max((declared.input or 0) - sum(part.input for part in covered), 0),
        max((declared.output or 0) - sum(part.output for part in covered), 0),
    )
