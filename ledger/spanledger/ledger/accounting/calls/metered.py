"""The meter's sightings. It read the provider's own answer, so other spans of the call cannot contradict it."""

from spanledger.ledger.accounting.calls.likeness import figures_agree, model_names
from spanledger.ledger.accounting.calls.sightings import Sighting, usage_of
from spanledger.ledger.facts import RANK_METER, ModelCallFact
from spanledger.ledger.pricing.catalogue import is_listed


def is_metered(sighting: Sighting) -> bool:
    return sighting.model_call is not None and sighting.model_call.rank == RANK_METER


def request_in(group: list[Sighting]) -> Sighting | None:
    """The meter's sighting that tells most: a background response has one for its request and one for each fetch."""
    metered = list(filter(is_metered, group))
    return max(metered, key=_telling) if len(metered) > 1 else metered[0] if metered else None


def _telling(sighting: Sighting) -> tuple[bool, bool, int, bytes]:
    assert sighting.model_call is not None
    return not sighting.fact.failure, has_figures(sighting.model_call), sighting.fact.start_ns, sighting.fact.span_id


def has_figures(model_call: ModelCallFact) -> bool:
    usage = usage_of(model_call)
    return bool(usage.input or usage.output or usage.units) or model_call.charge_nanos is not None


def is_other_work(outer: ModelCallFact, request: ModelCallFact) -> bool:
    """Whether a request made during a model call is not that call's own, as a look-up in an embedding index is not."""
    if outer.response_id and outer.response_id == request.response_id:
        return False
    if not model_names(outer).isdisjoint(model_names(request)):
        return False
    if outer.embedding != request.embedding:
        return True
    return (
        has_figures(request)
        and has_figures(outer)
        and not figures_agree(outer, request)
        and names_a_rival(outer, request)
    )


def names_a_rival(other: ModelCallFact, request: ModelCallFact) -> bool:
    """A name that no price list has may be the application's own for any model."""
    theirs, ours = model_names(other), model_names(request)
    given = filter(None, (other.response_model, other.request_model))
    return bool(ours) and theirs.isdisjoint(ours) and any(map(is_listed, given))


def is_request_of(outer: Sighting, request: Sighting) -> bool:
    assert outer.model_call is not None
    assert request.model_call is not None
    # The meter saw that the span above was open. Their times say less, since the clock may have been stepped.
    is_too_late = not request.model_call.enclosed and request.fact.start_ns > outer.fact.end_ns
    if is_too_late or is_other_work(outer.model_call, request.model_call):
        return False
    if not request.fact.failure or outer.fact.failure:
        return True
    # A caller may leave a stream and think nothing of it. After a refusal, its answer came from elsewhere.
    return request.model_call.ttft_ms is not None or request.model_call.response_id is not None
