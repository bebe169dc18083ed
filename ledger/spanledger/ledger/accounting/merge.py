"""Which sightings describe one call (rule 4). In doubt they stay apart: a real call must never be lost."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import lru_cache
from typing import Any

from spanledger.ledger.accounting.repeats import CLOCK_SLACK_NS
from spanledger.ledger.accounting.sightings import Sighting, call_id_of, usage_of
from spanledger.ledger.accounting.tree import time_order
from spanledger.ledger.facts import Fact
from spanledger.ledger.pricing.book import undated

Group = list[Sighting]

_DECORATION = re.compile(r"^([a-z-]+\.)+(?=[a-z])|-v\d+:\d+$|-latest$")  # Bedrock's region, maker and version; an alias


def merge(sightings: list[Sighting]) -> list[Group]:
    models = [sighting for sighting in sightings if sighting.model]
    tools = [sighting for sighting in sightings if not sighting.model]
    return _merge_kind(models) + _merge_kind(tools)


def _merge_kind(sightings: list[Sighting]) -> list[Group]:
    several_scopes = len({sighting.fact.origin.scope for sighting in sightings}) > 1
    if not several_scopes and not any(sighting.model and sighting.place.model for sighting in sightings):
        return [[sighting] for sighting in sightings]
    sightings.sort(key=lambda sighting: time_order(sighting.fact))
    groups = _Groups(sightings)
    # The strongest evidence goes first, so that weaker evidence cannot take a partner from it.
    _merge_nested(groups, sightings)
    if several_scopes:
        _merge_overlapping(groups, sightings, key=_id_of, fits=_same_by_id)
        _merge_overlapping(groups, sightings, key=_counts_of, fits=_same_by_containment)
        if any(_counts_of(one) is None or (one.model and one.model.output_may_be_high) for one in sightings):
            _merge_overlapping(groups, sightings, key=lambda _: True, fits=_same_by_containment)
    return groups.all()


class _Groups:
    def __init__(self, sightings: list[Sighting]) -> None:
        self._of = {sighting: [sighting] for sighting in sightings}

    def of(self, sighting: Sighting) -> Group:
        return self._of[sighting]

    def join(self, one: Sighting, other: Sighting) -> None:
        small, large = sorted((self._of[one], self._of[other]), key=len)
        if small is not large:
            large += small
            self._of.update(dict.fromkeys(small, large))

    def all(self) -> list[Group]:
        return list({id(group): group for group in self._of.values()}.values())


def _merge_nested(groups: _Groups, sightings: list[Sighting]) -> None:
    """A span takes one of those nested in it. Any others are further requests, or merge on other evidence."""
    by_span = {(sighting.fact.trace_id, sighting.fact.span_id): sighting for sighting in sightings}
    nested: dict[Sighting, list[Sighting]] = defaultdict(list)
    for inner in sightings:
        ancestor = inner.place.model if inner.model else inner.place.tool
        outer = ancestor and by_span.get((ancestor.trace_id, ancestor.span_id))
        if outer and _same_by_nesting(outer, inner):
            nested[outer].append(inner)
    for outer, inners in nested.items():
        groups.join(outer, min(reversed(inners), key=lambda inner: _doubts(outer, inner)))


def _merge_overlapping(
    groups: _Groups,
    sightings: list[Sighting],
    *,
    key: Callable[[Sighting], Hashable | None],
    fits: Callable[[Sighting, Sighting, Group, Group], bool],
) -> None:
    """Sweep through time. Each span takes the tightest fit among those under way, which pairs off the most."""
    alike: dict[Any, list[Sighting]] = defaultdict(list)
    for sighting in sightings:
        if (value := key(sighting)) is not None:
            alike[value].append(sighting)
    for value in sorted(alike):  # an order that calls at other times cannot change
        for later, earlier_ones in _under_way(alike[value]):
            while candidates := [
                earlier
                for earlier in earlier_ones
                if _scopes_differ(groups.of(earlier), groups.of(later))
                and fits(earlier, later, groups.of(earlier), groups.of(later))
            ]:
                groups.join(min(candidates, key=lambda earlier: _misfit(earlier, later)), later)


def _under_way(sightings: list[Sighting]) -> Iterator[tuple[Sighting, list[Sighting]]]:
    """Each span in time order, with the spans of other scopes that began before it and have not ended."""
    running: dict[str, list[Sighting]] = defaultdict(list)
    for sighting in sightings:
        scope, now = sighting.fact.origin.scope, sighting.fact.start_ns
        others: list[Sighting] = []
        for other_scope, spans in running.items():
            if other_scope != scope:
                spans[:] = [span for span in spans if span.fact.end_ns >= now]
                others += spans
        if others:
            yield sighting, others
        running[scope].append(sighting)


def _same_by_nesting(outer: Sighting, inner: Sighting) -> bool:
    if not outer.model or not inner.model:
        same_tool = _names_of(outer) == _names_of(inner) and not _ids_conflict(outer, inner)
        return same_tool and outer.fact.origin.scope != inner.fact.origin.scope
    if outer.model.embedding != inner.model.embedding or _is_failed_attempt(outer, inner):
        return False
    if _share_an_id(outer, inner):
        return True
    conflicts = _counts_conflict(outer, inner), _ids_conflict(outer, inner), _names_conflict(outer, inner)
    if outer.fact.origin.scope == inner.fact.origin.scope:  # one producer does not contradict itself
        return not (conflicts[0] or all(conflicts[1:]) or _kinds_conflict(outer, inner))
    # A framework may make up an id, name a route for its model, or add up two requests, but hardly two of these.
    return sum(conflicts) < 2 or _counts_of(outer) == _counts_of(inner) is not None


def _same_by_id(earlier: Sighting, later: Sighting, _: Group, __: Group) -> bool:
    overlap = later.fact.start_ns < earlier.fact.end_ns or later.fact.end_ns == earlier.fact.end_ns
    if not earlier.model:
        return overlap and not _names_conflict(earlier, later)
    if _counts_conflict(earlier, later):  # some servers reuse ids
        nested = _contains(earlier.fact, later.fact) or _contains(later.fact, earlier.fact)
        return nested and not _names_conflict(earlier, later)
    return overlap


def _same_by_containment(earlier: Sighting, later: Sighting, ones: Group, others: Group) -> bool:
    if not _could_wrap(earlier, later) and not _could_wrap(later, earlier):
        return False
    if not _names_of(earlier) & _names_of(later) and (_counts_of(later) is None or _counts_of(earlier) is None):
        return False
    return not any(
        _ids_conflict(one, other) or _names_conflict(one, other) for one in ones for other in others
    ) and not _counts_conflict(earlier, later)


def _could_wrap(outer: Sighting, inner: Sighting) -> bool:
    if not _contains(outer.fact, inner.fact) or _is_failed_attempt(outer, inner):
        return False
    if outer.model and inner.model and outer.model.embedding != inner.model.embedding:
        return False
    if outer.fact.trace_id != inner.fact.trace_id:
        lone = inner.model is not None and not inner.fact.parent_id
        return lone and outer.fact.origin.resource == inner.fact.origin.resource
    tasks = {outer.place.labels.task_id, inner.place.labels.task_id} - {None}
    tool = inner.place.tool
    # A tool that began during the outer span does its own work.
    under_its_tool = tool is not None and tool is not outer.place.tool and tool.start_ns > outer.fact.start_ns
    return len(tasks) < 2 and not under_its_tool


def _contains(outer: Fact, inner: Fact) -> bool:
    overlap = inner.start_ns < outer.end_ns and outer.start_ns < inner.end_ns
    if not overlap or inner.start_ns < outer.start_ns - CLOCK_SLACK_NS:
        return False
    # A client's span can outlive a cancelled caller's, until its stream is closed.
    return inner.end_ns <= outer.end_ns + CLOCK_SLACK_NS or bool(outer.failure and not outer.failure.http_status)


def _is_failed_attempt(outer: Sighting, inner: Sighting) -> bool:
    """A request that failed inside a step that succeeded was retried."""
    if not outer.model or not inner.fact.failure or outer.fact.failure:
        return False
    return not _share_an_id(outer, inner)


def _doubts(outer: Sighting, inner: Sighting) -> tuple[bool, ...]:
    return (
        not _share_an_id(outer, inner),
        _ids_conflict(outer, inner),
        _counts_conflict(outer, inner),
        bool(outer.fact.failure) != bool(inner.fact.failure),
    )


def _misfit(earlier: Sighting, later: Sighting) -> tuple[Any, ...]:
    one, other = earlier.fact, later.fact
    return (
        *_doubts(earlier, later),
        not (one.start_ns <= other.start_ns and other.end_ns <= one.end_ns),
        one.trace_id != other.trace_id,
        one.parent_id != other.parent_id,
        one.end_ns,
        time_order(one),
    )


def _scopes_differ(ones: Group, others: Group) -> bool:
    return _scopes(ones).isdisjoint(_scopes(others))


def _scopes(group: Iterable[Sighting]) -> set[str]:
    return {sighting.fact.origin.scope for sighting in group}


def _id_of(sighting: Sighting) -> str | None:
    return call_id_of(sighting.fact)


def _share_an_id(one: Sighting, other: Sighting) -> bool:
    return _id_of(one) is not None and _id_of(one) == _id_of(other)


def _kinds_conflict(one: Sighting, other: Sighting) -> bool:
    labels, others = one.fact.call_labels, other.fact.call_labels
    return bool(labels and others and labels.call_kind != others.call_kind)


def _ids_conflict(one: Sighting, other: Sighting) -> bool:
    return len({_id_of(one), _id_of(other)} - {None}) == 2


def _counts_of(sighting: Sighting) -> tuple[int, int] | None:
    """Input and output, where the span has both in full."""
    model = sighting.model
    if model is None or (model.partial and not model.raw_usage) or sighting.fact.failure:
        return None
    usage = usage_of(model)
    return None if usage.input is None or usage.output is None else (usage.input, usage.output)


def _counts_conflict(one: Sighting, other: Sighting) -> bool:
    if not one.model or not other.model:
        return False
    if (ones := _counts_of(one)) and (others := _counts_of(other)):
        higher = one.model if ones > others else other.model
        return ones != others and not (ones[0] == others[0] and higher.output_may_be_high)
    inputs = {usage_of(model).input for model in (one.model, other.model) if model.raw_usage or not model.partial}
    return len(inputs - {None}) == 2


def _names_of(sighting: Sighting) -> frozenset[str]:
    if sighting.model:
        return _plain_names(sighting.model.request_model, sighting.model.response_model)
    return frozenset([sighting.fact.tool.name] if sighting.fact.tool and sighting.fact.tool.name else [])


def _names_conflict(one: Sighting, other: Sighting) -> bool:
    ones, others = _names_of(one), _names_of(other)
    return bool(ones and others) and ones.isdisjoint(others)


@lru_cache(maxsize=1024)
def _plain_names(*models: str | None) -> frozenset[str]:
    return frozenset(undated(_DECORATION.sub("", model.lower().rpartition("/")[2])) for model in models if model)
