"""Calls that look like one, where the evidence did not suffice to merge them."""

from collections import defaultdict
from collections.abc import Hashable

from spanledger.ledger.accounting.calls.call import CountedCall
from spanledger.ledger.accounting.calls.likeness import (
    LONGEST_SKEW_NS,
    NEARLY_AT_ONCE_NS,
    are_linked,
    are_near,
    counts_agree,
    counts_of,
    id_of,
    ids_conflict,
    in_two_tasks,
    is_long,
    names_conflict,
    readings_of,
    skew_under,
)
from spanledger.ledger.accounting.calls.merge import MAX_RIVALS
from spanledger.ledger.accounting.calls.sightings import Sighting, have_one_producer, producer_of


def flag_lookalikes(calls: list[CountedCall], trusted_ids: set[str]) -> None:
    """The calls are in time order, and the later of two is flagged. `trusted_ids` are those that `merge` returned."""
    counted = [
        call for call in calls if call.model_call and call.status == "answered" and not call.model_call.cache_hit
    ]
    if not trusted_ids and have_one_producer([call.sightings[0] for call in counted]):
        return  # that producer tells each call from the others
    earlier: dict[Hashable, list[CountedCall]] = defaultdict(list)
    for call in counted:
        keys: set[Hashable] = {own for one in call.sightings if (own := id_of(one)) in trusted_ids}
        keys.update(*(readings_of(one.model_call) for one in call.sightings if one.model_call and counts_of(one)))
        rivals = (other for key in keys for other in earlier[key][-MAX_RIVALS:])
        if scopes := sorted({other.fact.origin.scope for other in rivals if _look_alike(other, call, trusted_ids)}):
            own = call.fact.origin.scope
            call.flag(
                "possible_duplicates", f"calls of scope {own} at the same time as like calls of scope {scopes[0]}"
            )
        for key in keys:
            earlier[key].append(call)


def _look_alike(earlier: CountedCall, later: CountedCall, trusted_ids: set[str]) -> bool:
    pairs = [(one, other) for one in earlier.sightings for other in later.sightings]
    if any(_alike_by_id(one, other) for one, other in pairs if id_of(one) == id_of(other) in trusted_ids):
        return True
    return not any(_tell_apart(*pair) for pair in pairs) and any(_alike_by_counts(*pair) for pair in pairs)


def _alike_by_id(one: Sighting, other: Sighting) -> bool:
    """Under a long id, other counts are one call miscounted, and another name may be a gateway's route."""
    response_id, has_other_name = id_of(one) or "", names_conflict(one, other)
    if is_long(response_id):
        is_alike = counts_agree(one, other) or not has_other_name
    else:
        is_alike = _have_like_counts(one, other) and not has_other_name
    within_a_service = one.fact.origin.service == other.fact.origin.service
    return is_alike and are_near(one, other, skew_under(response_id, within_a_service=within_a_service))


def _alike_by_counts(one: Sighting, other: Sighting) -> bool:
    """Services have a clock each. Within one, the calls must overlap."""
    slack_ns = 0
    if one.fact.origin.service != other.fact.origin.service:
        slack_ns = LONGEST_SKEW_NS if one.tree is other.tree or are_linked(one, other) else NEARLY_AT_ONCE_NS
    return are_near(one, other, slack_ns) and _have_like_counts(one, other)


def _have_like_counts(one: Sighting, other: Sighting) -> bool:
    return bool(counts_of(one) and counts_of(other)) and counts_agree(one, other)


def _tell_apart(one: Sighting, other: Sighting) -> bool:
    return (
        producer_of(one.fact) == producer_of(other.fact)
        or names_conflict(one, other)
        or (ids_conflict(one, other) and not are_linked(one, other))
        or in_two_tasks(one, other)
        # A tool that began during the earlier call does its own work.
        or (one.tree is other.tree and other.place.tool_span not in (None, one.place.tool_span))
    )
