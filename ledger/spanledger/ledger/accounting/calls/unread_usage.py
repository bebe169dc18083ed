"""Signs of usage on spans that are no model calls, held against the calls around them."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable
from functools import cached_property
from itertools import accumulate

from spanledger.ledger.accounting.calls.call import CountedCall
from spanledger.ledger.accounting.calls.declared_totals import MAX_CALLS_BESIDE
from spanledger.ledger.accounting.calls.sightings import names_of, request_in, usage_of
from spanledger.ledger.accounting.trace import CLOCK_SLACK_NS, Tree
from spanledger.ledger.facts import Fact, Sign, Usage
from spanledger.ledger.model_names import identities_of
from spanledger.ledger.pricing.catalogue import is_listed
from spanledger.ledger.usage_arithmetic import added, inputs_of, outputs_of, restatements, totals_of, with_passes

KEYS_NAMED = 6
LOG_RECORD_NS = 5_000_000  # a span this short only reports on earlier work

_Sums = dict[Hashable, Usage]
"""Of all calls beneath a span, and of each kind of subset that a producer might add up."""


def keys_in_scope(fact: Fact, keys: Iterable[str]) -> str:
    return f"scope {fact.origin.scope or '(none)'}: {', '.join(sorted(set(keys))[:KEYS_NAMED])}"


def unexplained(tree: Tree, facts: Iterable[Fact], calls: list[CountedCall]) -> list[tuple[Fact, str]]:
    """The spans with a sign that no call explains, each with its scope and keys in words."""
    if not (signed := [fact for fact in facts if fact.signs]):
        return []
    around = _CallsAround(tree, [call for call in calls if call.model_call], signed)
    found = []
    for fact in signed:
        if signs := [sign for sign in fact.signs if not around.explain(fact, sign)]:
            keys = (key for sign in signs for key in ([sign.attribute] if sign.attribute else sign.counts))
            found.append((fact, keys_in_scope(fact, keys)))
    return found


class _CallsAround:
    def __init__(self, tree: Tree, calls: list[CountedCall], signed: list[Fact]) -> None:
        self._tree, self._signed = tree, signed
        self._calls = sorted(calls, key=lambda call: call.fact.start_ns)
        self._starts = [call.fact.start_ns for call in self._calls]
        self._latest_ends = list(accumulate((call.fact.end_ns for call in self._calls), max))

    def explain(self, fact: Fact, sign: Sign) -> bool:
        above = self._tree.above(fact).model_span
        if sign.kind == "job":
            return bool(above)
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
            return max(sign.counts.values()) <= max(max(totals_of(usage)) for usage in related)
        return any(
            _repeats(sign, usage) and _could_report_on(fact, sign, call)
            for call, usage in self._by_figure.get(sign.output or max(sign.counts.values()), ())
        )

    def _any_during(self, fact: Fact) -> bool:
        """Some producers put a span beside its calls. Those of another model or another agent are not its own."""
        named = [name for name in (fact.sign_labels or {}).values() if is_listed(name)]
        models, agent = identities_of(*named), self._tree.above(fact).agent_span
        begun = bisect_right(self._starts, fact.end_ns + CLOCK_SLACK_NS)
        for index in reversed(range(max(begun - MAX_CALLS_BESIDE, 0), begun)):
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
        return max((call.fact.end_ns for call in self._calls if not request_in(call.sightings)), default=0)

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
    def _beneath(self) -> dict[bytes, _Sums]:
        parts: dict[bytes, dict[Hashable, list[Usage]]] = defaultdict(lambda: defaultdict(list))
        for call in self._calls:
            place = next((one.place for one in call.sightings if one.tree is self._tree and one.place.with_signs), None)
            if place and place.with_signs and call.model_call:
                subsets: list[Hashable] = [
                    "all",
                    ("embedding", call.model_call.embedding),
                    ("model", call.model_name),
                    ("agent", call.agent),
                ]
                for subset in (*subsets, ("tool", id(place.tool_span)), ("status", call.status)):
                    parts[place.with_signs.span_id][subset].append(_usages(call)[0])
        sums: dict[bytes, _Sums] = {}
        for fact in sorted(self._signed, key=lambda fact: -self._tree.below(fact).depth):
            if fact.span_id in parts:
                sums[fact.span_id] = {subset: added(usages) for subset, usages in parts[fact.span_id].items()}
                if outer := self._tree.above(fact).with_signs:
                    for subset, usage in sums[fact.span_id].items():
                        parts[outer.span_id][subset].append(usage)
        return sums


def _usages(call: CountedCall) -> list[Usage]:
    """All that it billed, then each span's own account, which a replayed answer keeps."""
    assert call.model_call is not None
    own = [
        usage for one in call.sightings if one.model_call for usage in (usage_of(one.model_call), one.model_call.usage)
    ]
    return [with_passes(usage_of(call.model_call), call.model_call.passes), *own, *(one.usage for one in call.passes)]


def _repeats(sign: Sign, usage: Usage) -> bool:
    if sign.input is None and sign.output is None and sign.total is None:
        return restatements(usage).issuperset(sign.counts.values())
    return (
        (sign.input is None or sign.input in inputs_of(usage))
        and (sign.output is None or sign.output in outputs_of(usage))
        and (sign.total is None or sign.total in totals_of(usage))
    )


def _could_report_on(fact: Fact, sign: Sign, call: CountedCall) -> bool:
    """A response is handed on to later steps. Counts under keys belong to the span's own time."""
    if call.fact.start_ns > fact.end_ns + CLOCK_SLACK_NS:
        return False
    is_a_record = sign.kind == "object" or fact.end_ns - fact.start_ns <= LOG_RECORD_NS
    return is_a_record or call.fact.end_ns >= fact.start_ns - CLOCK_SLACK_NS
