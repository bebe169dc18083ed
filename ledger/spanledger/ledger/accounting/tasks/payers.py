"""Whose spend it is. A call's own user and tags decide, and its task's stand in for those that it lacks."""

from collections.abc import Iterable

from msgspec.structs import replace

from spanledger.ledger.accounting.calls.call import CountedCall
from spanledger.ledger.accounting.trace.tree import merged
from spanledger.ledger.facts import Labels, Origin, Tags


def labels_of(call: CountedCall) -> Labels:
    """Any of the application's spans for a call may name its payer. A gateway's labels are the gateway's own."""
    labels = call.place.labels
    if len(call.sightings) == 1:
        return labels
    for one in reversed(call.sightings):
        if (own := one.fact.labels) and own != labels and one.fact.origin.service == call.fact.origin.service:
            labels = merged(Labels(tags=own.tags, user=own.user), labels)
    return labels


class Payers:
    """The users and the sets of tags among a task's calls."""

    def __init__(self) -> None:
        self._users: set[str] = set()
        self._numbers: dict[tuple[Tags, Tags], int] = {}
        """By the tags of the span and of its resource. Rows refer to a set by number, so that it can yet change."""

    def note(self, labels: Labels, origin: Origin) -> int:
        """Returns the number of the span's set of tags."""
        if labels.user:
            self._users.add(labels.user)
        return self._numbers.setdefault((labels.tags, origin.tags), len(self._numbers))

    def of_task(self, labels: Labels, declared: Labels, origin: Origin) -> tuple[Labels, list[Tags]]:
        """The task's labels, and the whole of each set of tags. One of the sets is the task's.

        A task has what its own span declares. Beyond that, it has what its calls name, unless they disagree.
        """
        implied = _overlaid(origin.tags, _undisputed(tags for tags, _ in self._numbers))
        own = _overlaid(implied, declared.tags)
        sets = [_overlaid(implied, of_resource, declared.tags, tags) for tags, of_resource in self._numbers]
        user = declared.user or (next(iter(self._users)) if len(self._users) == 1 else None)
        return replace(labels, tags=own, user=user), sets if own in sets else [*sets, own]


def _undisputed(sets: Iterable[Tags]) -> Tags:
    values: dict[str, str | None] = {}
    for tags in sets:
        for name, value in tags:
            if values.setdefault(name, value) != value:
                values[name] = None
    return tuple((name, value) for name, value in values.items() if value is not None)


def _overlaid(*layers: Tags) -> Tags:
    """A later layer's value wins."""
    return tuple(sorted(dict(sum(layers, ())).items())) if any(layers) else ()
