"""What two sightings have in common, and where they contradict each other."""

from itertools import product

from spanledger.ledger.accounting.calls.sightings import Sighting, call_id_of, usage_of
from spanledger.ledger.accounting.trace.repeats import CLOCK_SLACK_NS
from spanledger.ledger.facts import Fact, ModelCallFact
from spanledger.ledger.model_names import identities_of
from spanledger.ledger.usage_arithmetic import inputs_of, outputs_of, with_passes

LONGEST_SKEW_NS = 300 * 10**9
"""Between two clocks, where an id, a link or a common trace ties their spans together."""
NEARLY_AT_ONCE_NS = 5 * 10**9
"""Between two clocks, where nothing but the counts does."""
_LONG_ID_CHARS = 20


def contains(outer: Fact, inner: Fact) -> bool:
    overlap = inner.start_ns < outer.end_ns and outer.start_ns < inner.end_ns
    if not overlap or inner.start_ns < outer.start_ns - CLOCK_SLACK_NS:
        return False
    # A client's span can outlive a cancelled caller's, until its stream is closed.
    return inner.end_ns <= outer.end_ns + CLOCK_SLACK_NS or bool(outer.failure and not outer.failure.http_status)


def are_near(one: Sighting, other: Sighting, slack_ns: int = 0) -> bool:
    """Without slack, they must overlap."""
    return one.fact.start_ns < other.fact.end_ns + slack_ns and other.fact.start_ns < one.fact.end_ns + slack_ns


def is_long(response_id: str) -> bool:
    """True for an id that is too long to recur by chance, as Ollama's `chatcmpl-123` does."""
    return len(response_id) >= _LONG_ID_CHARS


def skew_under(response_id: str, *, within_a_service: bool) -> int:
    """How far apart in time two spans may be, and still be taken for one call because they share this id."""
    return LONGEST_SKEW_NS if is_long(response_id) or not within_a_service else 0


def id_of(sighting: Sighting) -> str | None:
    return sighting.model_call.response_id if sighting.model_call else call_id_of(sighting.fact)


def share_an_id(one: Sighting, other: Sighting) -> bool:
    return (own := id_of(one)) is not None and own == id_of(other)


def kinds_conflict(one: Sighting, other: Sighting) -> bool:
    labels, others = one.fact.call_labels, other.fact.call_labels
    return bool(labels and others and labels.call_kind != others.call_kind)


def ids_conflict(one: Sighting, other: Sighting) -> bool:
    return len({id_of(one), id_of(other)} - {None}) == 2


def in_two_tasks(one: Sighting, other: Sighting) -> bool:
    """The application has declared each of them to be another task's work."""
    return len({(side.fact.trace_id, task) for side in (one, other) if (task := side.place.labels.task_id)}) == 2


def counts_of(sighting: Sighting) -> tuple[int, int] | None:
    """Input and output, where the span has both in full."""
    model_call = sighting.model_call
    if model_call is None or (model_call.partial and not model_call.raw_usage) or sighting.fact.failure:
        return None
    usage = usage_of(model_call)
    return None if usage.input is None or usage.output is None else (usage.input, usage.output)


def counts_conflict(one: Sighting, other: Sighting) -> bool:
    if not one.model_call or not other.model_call:
        return False
    if (ones := counts_of(one)) and (others := counts_of(other)):
        higher = one.model_call if ones > others else other.model_call
        return ones != others and not (ones[0] == others[0] and higher.output_may_be_high)
    inputs = {
        usage_of(model_call).input
        for model_call in (one.model_call, other.model_call)
        if model_call.raw_usage or not model_call.partial
    }
    return len(inputs - {None}) == 2


def names_of(sighting: Sighting) -> frozenset[str]:
    if sighting.model_call:
        return model_names(sighting.model_call)
    return frozenset([sighting.fact.tool_call.name] if sighting.fact.tool_call and sighting.fact.tool_call.name else [])


def model_names(model_call: ModelCallFact) -> frozenset[str]:
    return identities_of(model_call.request_model, model_call.response_model)


def names_conflict(one: Sighting, other: Sighting) -> bool:
    ones, others = names_of(one), names_of(other)
    return bool(ones and others) and ones.isdisjoint(others)


def counts_agree(one: Sighting, other: Sighting) -> bool:
    if not counts_conflict(one, other):
        return True
    assert one.model_call is not None
    assert other.model_call is not None
    return figures_agree(one.model_call, other.model_call)


def figures_agree(one: ModelCallFact, other: ModelCallFact) -> bool:
    return restates(one, other) or restates(other, one)


def restates(plainer: ModelCallFact, fuller: ModelCallFact) -> bool:
    stated = usage_of(plainer)
    return (stated.input, stated.output or 0) in readings_of(fuller)


def readings_of(model_call: ModelCallFact) -> set[tuple[float, float]]:
    """The counts that another producer may state, if it leaves out the cache or the reasoning, or adds passes."""
    own = usage_of(model_call)
    readings = set(product(inputs_of(own), outputs_of(own)))
    if model_call.passes:
        whole = with_passes(own, model_call.passes)
        readings.update(product(inputs_of(whole), outputs_of(whole)))
    return readings


def are_linked(one: Sighting, other: Sighting) -> bool:
    """A gateway may start a trace of its own, with a link to its caller's."""
    return any(
        target.fact.trace_id in (*source.fact.linked_traces, *source.place.top.linked_traces)
        for source, target in ((one, other), (other, one))
    )
