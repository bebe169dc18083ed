"""One trace as a tree: each span once, what it inherits from its ancestors, and the task and run that it belongs to.

Spans that share their ids are either one span sent twice, or two spans of a process that seeded `random`.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from operator import attrgetter

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from spanledger.ledger.accounting.conversations import with_records_joined
from spanledger.ledger.facts import Fact, Labels, Origin
from spanledger.ledger.text import hex_digest

NO_LABELS = Labels()
_RECORD_OF = attrgetter("record")

TaskKey = str | bytes
"""A task's declared id. Calls under no task span have b"", or their root's id where the trace id was used again."""

CLOCK_SLACK_NS = 2_000_000  # JavaScript rounds start times to the millisecond
ROUNDING_NS = 2_000  # Jaeger, Grafana and the console exporter round times to about a microsecond


class PlaceInTrace(Struct, gc=False):
    """What a span inherits from its ancestors. Each span named here is the nearest of its kind."""

    top: Fact
    """The outermost ancestor that has arrived."""
    parent_missing: bool
    """True if a parent is missing that could change whose work this is."""
    labels: Labels = NO_LABELS
    session_id: str | None = None
    agent: str | None = None
    node: str | None = None
    agent_span: Fact | None = None
    tool_span: Fact | None = None
    model_span: Fact | None = None
    """The search stops at a tool's span, since a call under a tool is a call of its own."""
    subagent: Fact | None = None
    """The outermost agent under a tool."""
    awaits_subagent: bool = False
    total_span: Fact | None = None
    """A span that is no model call but declares a total."""
    reply_span: Fact | None = None
    sign_span: Fact | None = None
    depth: int = 0


class SpanTree:
    def __init__(self, facts: Iterable[Fact]) -> None:
        """Takes the facts of one trace, in any order and with any repeats."""
        given = list(facts)
        self.spans = {fact.span_id: fact for fact in given}
        self.reuses_ids = False
        if len(self.spans) < len(given):
            given = without_repeats(given)
            if len(self.spans) < len(given):
                self.reuses_ids = True
                given = _with_unique_ids(given)
            self.spans = {fact.span_id: fact for fact in given}
        if any(map(_RECORD_OF, given)):
            given = with_records_joined(list(self.spans.values()))
            self.spans = {fact.span_id: fact for fact in given}
        self.trace_id = given[0].trace_id
        self.notable = _notable(given)
        """The few spans that can decide a task's outcome."""
        self._below: dict[bytes, PlaceInTrace] = {}
        self._tops: set[bytes] = set()

    def grow(self, facts: list[Fact], *, forget: Iterable[Fact]) -> None:
        """Add spans with new ids. `forget` must hold every span that gains an ancestor."""
        self.spans.update((fact.span_id, fact) for fact in facts)
        self.notable += _notable(facts)
        for fact in forget:
            self._below.pop(fact.span_id, None)

    def above(self, fact: Fact) -> PlaceInTrace:
        """Returns the place that a span's ancestors give it."""
        if (place := self._below.get(fact.parent_id)) is not None and fact.span_id not in self._tops:
            return place
        if (parent := self.parent(fact)) is None:
            return PlaceInTrace(fact, parent_missing=bool(fact.parent_id) and not fact.parent_is_elsewhere)
        place = self.below(parent)
        return PlaceInTrace(fact, parent_missing=True) if fact.span_id in self._tops else place

    def at(self, fact: Fact) -> PlaceInTrace:
        """Returns the span's place with its own labels applied."""
        if (place := self._below.get(fact.parent_id)) is None or self._tops:
            place = self.above(fact)
        in_other_node = fact.node and fact.node != place.node
        if fact.labels or fact.agent or fact.session_id or fact.role == "agent" or fact.task_end or in_other_node:
            place = replace(place)
            _apply_labels(fact, place)
        return place

    def below(self, fact: Fact) -> PlaceInTrace:
        """Returns the place of a span's children. It does not recurse, since a chain can be 10,000 spans deep."""
        if (known := self._below.get(fact.span_id)) is not None:
            return known
        path, seen = [fact], {fact.span_id}
        while (parent := self.parent(path[-1])) is not None and parent.span_id not in self._below:
            if parent.span_id in seen:  # a cycle: its earliest span becomes the top
                cycle = path[path.index(parent) :]
                self._tops.add(min(cycle, key=time_order).span_id)
                return self.below(fact)
            path.append(parent)
            seen.add(parent.span_id)
        for span in reversed(path):
            place = self._below[span.span_id] = replace(self.above(span))
            _apply_labels(span, place)
            place.depth += 1
            if span.role == "tool":
                place.tool_span, place.model_span, place.awaits_subagent = span, None, True
            elif span.role == "model":
                place.model_span = span
            elif span.model_call:
                place.total_span = span
            if span.replies:
                place.reply_span = span
            if span.signs:
                place.sign_span = span
        return place

    def parent(self, fact: Fact) -> Fact | None:
        return None if fact.span_id in self._tops else self.spans.get(fact.parent_id)


def time_order(fact: Fact) -> tuple[int, int, bytes, bytes]:
    """A sort key that puts the earliest span first, and of two that start together the outer one."""
    return fact.start_ns, -fact.end_ns, fact.span_id, fact.trace_id


def merged_labels(first: Labels, second: Labels) -> Labels:
    """Returns the first's labels, with the second's where it has none."""
    return Labels(
        first.run_id or second.run_id,
        first.task_id or second.task_id,
        first.subject or second.subject,
        first.subject_id or second.subject_id,
        first.tool_invocation_mode or second.tool_invocation_mode,
        tuple(sorted(dict(second.tags + first.tags).items())) if second.tags else first.tags,
        first.in_subagent or second.in_subagent,
        first.user or second.user,
    )


def task_key(tree: SpanTree, place: PlaceInTrace) -> TaskKey:
    return place.labels.task_id or (place.top.span_id if tree.reuses_ids and len(place.top.span_id) > 8 else b"")


def task_id_of(trace_id: bytes, key: TaskKey) -> str:
    return hex_digest(f"{trace_id.hex()}/{key}" if isinstance(key, str) else f"{trace_id.hex()}#{key.hex()}")


def run_id_of(origin: Origin, labels: Labels, session_id: str | None, trace_id: bytes) -> str:
    return origin.filed_run_id or labels.run_id or origin.run_id or session_id or trace_id.hex()


def without_repeats(facts: Iterable[Fact]) -> list[Fact]:
    """Returns one fact for each span of a trace. Where copies differ, the fullest wins, whichever came first."""
    by_id: dict[bytes, list[Fact]] = defaultdict(list)
    for fact in facts:
        by_id[fact.span_id].append(fact)
    return [_fullest_copy(copies) for same_id in by_id.values() for copies in _by_start(same_id)]


def _notable(facts: list[Fact]) -> list[Fact]:
    return [one for one in facts if one.role in ("agent", "marker") or one.task_end or one.interrupted or one.watched]


def _apply_labels(fact: Fact, place: PlaceInTrace) -> None:
    if fact.labels and fact.labels != place.labels:
        if fact.labels.task_id not in (None, place.labels.task_id) and place.labels.task_id:
            place.agent_span = None
            place.labels = replace(place.labels, task_id=None, subject=None, subject_id=None, in_subagent=False)
        inherited, place.labels = place.labels, merged_labels(fact.labels, place.labels)
        if fact.labels.are_defaults:
            place.labels = merged_labels(Labels(tags=inherited.tags, user=inherited.user), place.labels)
    place.session_id = place.session_id or fact.session_id  # the outermost wins
    place.agent = fact.agent or place.agent
    place.node = fact.node or place.node
    if fact.role == "agent":
        place.agent_span = fact
        if fact.task_end or not (fact.labels and fact.labels.task_id):  # else a task's span is yet to come
            place.parent_missing = False
        if place.awaits_subagent and not (
            fact.task_end and fact.task_end.is_workflow and fact.labels and fact.labels.subject
        ):
            place.subagent, place.awaits_subagent = fact, False


def _by_start(same_id: list[Fact]) -> list[list[Fact]]:
    groups: list[list[Fact]] = []
    for fact in sorted(same_id, key=lambda fact: fact.start_ns):
        if not groups or fact.start_ns - groups[-1][-1].start_ns > ROUNDING_NS:
            groups.append([])
        groups[-1].append(fact)
    return groups


def _fullest_copy(copies: list[Fact]) -> Fact:
    """Returns the fullest copy of a span, filed under the run that the latest `import --run` named."""
    if all(fact == copies[0] for fact in copies[1:]):
        return copies[0]
    best = max(copies, key=_fullness)
    latest = max((fact.origin for fact in copies), key=lambda origin: (origin.filed_at_ns, origin.filed_run_id or ""))
    if latest.filed_run_id == best.origin.filed_run_id:
        return best
    return _filed(best, latest.filed_run_id, latest.filed_at_ns)


def _fullness(fact: Fact) -> tuple[object, ...]:
    """Ranks a span's copies. An import may correct its own marker, and a console's copy may lack a version or end."""
    origin, encoded = fact.origin, msgspec.msgpack.encode(_filed(fact, None, 0))
    correction = origin.filed_at_ns if fact.marker else 0
    ended, versioned = fact.end_ns > fact.start_ns, bool(origin.scope_version)
    return correction, ended, versioned, len(encoded), encoded, -origin.filed_at_ns


def _filed(fact: Fact, run_id: str | None, at_ns: int) -> Fact:
    origin = replace(fact.origin, filed_run_id=run_id, filed_at_ns=at_ns)
    return replace(fact, origin=origin)


def _with_unique_ids(facts: list[Fact]) -> list[Fact]:
    """Lengthen each later use of a span id by its start time. A child belongs to the last use before it began."""
    starts: dict[bytes, list[int]] = defaultdict(list)
    for fact in sorted(facts, key=lambda fact: fact.start_ns):
        starts[fact.span_id].append(fact.start_ns)

    def unique(span_id: bytes, at_ns: int) -> bytes:
        use = bisect_right(starts.get(span_id, ()), at_ns) - 1
        return span_id + starts[span_id][use].to_bytes(8) if use > 0 else span_id

    return [
        replace(fact, span_id=unique(fact.span_id, fact.start_ns), parent_id=unique(fact.parent_id, fact.start_ns))
        for fact in facts
    ]
