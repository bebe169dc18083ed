"""Finding the traces that may hold spans of one call. `merge.py` judges only traces that are connected here.

`settle` and the store both connect traces with these functions, so the store cannot miss what `settle` would find. A
needless pair only costs time, but pairs form chains, and a whole chain is settled together. So they are kept rare.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple
from zlib import crc32

from msgspec import Struct

from spanledger.ledger.accounting.calls.sightings import (
    LONGEST_SKEW_NS,
    NEARLY_AT_ONCE_NS,
    RECORD_LAG_NS,
    call_id_of,
    count_variants,
    is_long_id,
    usage_of,
)
from spanledger.ledger.facts import Fact, ModelCallFact, Usage
from spanledger.ledger.text import int_digest, real_id

REUSE_SEEN_WITHIN_NS = LONGEST_SKEW_NS * 6 // 5
"""The period exceeds the skew, or a cached answer asked for every five minutes would chain all its traces."""
_EARLIER_HOLDERS = 16
_UNKNOWN = Usage()
_BY_TIME = attrgetter("start_ns", "end_ns")

Pair = tuple[int, int]
_MatchKey = tuple[str | int | None, ...]


class CallWindow(Struct, array_like=True, omit_defaults=True, frozen=True, gc=False):
    """When a span's call was under way, with hashes of what it says. It is stored, so field order is the format."""

    trace: int
    start_ns: int
    end_ns: int
    producer: int
    id: int
    """The hash of the response id or tool call id, or 0 if there is none."""
    has_partial_counts: bool = True
    """True if the counts cannot be compared whole, so that they do not tell this call from another."""
    resource: int = 0
    """A hash of a model span's resource. A tool's window has 0."""
    service: int = 0
    input: int | None = None
    count_hashes: tuple[int, ...] = ()
    """A hash of each pair of counts that another producer may state for this call."""
    has_long_id: bool = False
    is_root: bool = False
    is_linked: bool = False
    """True if the span links to another trace. The times are then stretched, since that may have another clock."""


class CandidatePairs(NamedTuple):
    pairs: set[Pair]
    """Enough pairs of traces to connect them, each with the smaller number first."""
    trusting: set[tuple[int, int]]
    """Each trace that would lose a pair if an id turned out to be reused, with the hash of that id."""
    reusing: set[CallWindow]
    """The windows whose producer gives their id to other calls too."""


def connected_traces(traces: Sequence[Iterable[Fact]], known_elsewhere: Container[int]) -> list[set[int]]:
    """Returns the indexes of the traces, in the groups that are judged together."""
    windows = [window for index, facts in enumerate(traces) for window in windows_of(index, facts)]
    pairs = [(index, index) for index in range(len(traces))]
    parts = defaultdict(list)
    for index, facts in enumerate(traces):
        for key in late_usage_keys(facts):
            parts[key].append(index)
    pairs += [(index, parts[-key][0]) for key, some in parts.items() if -key in parts for index in some]
    return connected_components([*pairs, *find_pairs(windows, known_elsewhere).pairs])


def windows_of(trace: int, facts: Iterable[Fact]) -> list[CallWindow]:
    windows = []
    counted: dict[bytes, ModelCallFact] = {}
    enclosed = []
    for fact in facts:
        if fact.role == "model" and (model_call := fact.model_call):
            counted[fact.span_id] = model_call
            if model_call.enclosed:
                enclosed.append((fact, model_call))
            else:
                windows.append(_model_window(trace, fact, model_call))
        elif fact.tool_call and (call_id := real_id(fact.tool_call.call_id)):
            producer, _ = _hashes(fact.origin.scope, fact.origin.service, bool(fact.record))
            windows.append(CallWindow(trace, fact.start_ns, fact.end_ns, producer, id_hash(call_id)))
    # The meter's span needs no window where its parent says the same, so it adds no second producer to a ledger.
    for fact, model_call in enclosed:
        if (parent := counted.get(fact.parent_id)) is None or _id_and_counts(parent) != _id_and_counts(model_call):
            windows.append(_model_window(trace, fact, model_call))
    return windows


def find_pairs(windows: list[CallWindow], known_elsewhere: Container[int] = ()) -> CandidatePairs:
    """Pairs traces that may hold spans of one call. `known_elsewhere` may hold the `reuse_key` of any window."""
    holders, found, pairs = defaultdict(list), CandidatePairs(set(), set(), set()), list[Pair]()
    for window in windows:
        if window.id and window.resource:
            holders[window.id].append(window)
    for some in filter(_in_several_traces, holders.values()):
        some = sorted(set(some), key=_BY_TIME)
        if reusing := {*_reusing(some), *[window for window in some if reuse_key(window) in known_elsewhere]}:
            found.reusing.update(reusing)
            some = [window for window in some if window not in reusing]
        for one, other in _pairs_by_id(some):
            pairs.append((one.trace, other.trace))
            if one.producer == other.producer or _apart_ns(one, other) > 0 or not _share_counts(one, other):
                found.trusting.update([(one.trace, one.id), (other.trace, one.id)])
    pairs += _pairs_by_time(windows, {window.id for window in found.reusing})
    found.pairs.update(pair if pair[0] < pair[1] else (pair[1], pair[0]) for pair in pairs)
    return found


def late_usage_keys(facts: Iterable[Fact]) -> Iterator[int]:
    """Yields a key for a request without usage, and its negative for a span that reports the usage, however late.

    Any span of a batch needs all the others, so it yields its keys with both signs. Imported files do not need each
    other. A coding agent's log record needs the spans of the trace that it names.
    """
    for fact in facts:
        if fact.record:
            yield from map(_logged_trace_key, fact.linked_traces)
        elif fact.labels and fact.labels.are_defaults and (fact.role != "other" or fact.signs):
            yield -_logged_trace_key(fact.trace_id)
        if news := fact.batch:
            yield from news.names if news.is_imported else (sign * name for name in news.names for sign in (1, -1))
        if (model_call := fact.model_call) is None:
            continue
        if model_call.stream_key and not fact.parent_id:
            yield model_call.stream_key
        awaits_usage = model_call.usage.input is None and not model_call.raw_usage and not fact.failure
        if (model_call.fetched or awaits_usage) and (response_id := call_id_of(fact)):
            yield int_digest(repr(("response", None, response_id))) * (-1 if model_call.fetched else 1)


def connected_components(pairs: Iterable[Pair]) -> list[set[int]]:
    """Returns the connected components of a graph with these edges."""
    group_of: dict[int, set[int]] = {}
    for one, other in pairs:
        small, large = group_of.setdefault(one, {one}), group_of.setdefault(other, {other})
        if len(small) > len(large):
            small, large = large, small
        if small is not large:
            large |= small
            group_of.update(dict.fromkeys(small, large))
    return list({id(group): group for group in group_of.values()}.values())


def id_hash(call_id: str) -> int:
    return crc32(call_id.encode())


def reuse_key(window: CallWindow) -> int:
    """Returns the key that records that this span's id is reused, which traces that are not at hand may show."""
    return hash((window.id, window.producer, window.start_ns))


def needs_clues(window: CallWindow) -> bool:
    """True for a model call whose id does not suffice to find its other spans, even if nobody reuses it."""
    return window.resource > 0 and (window.has_partial_counts or window.is_linked or not window.has_long_id)


def clues_of(windows: Iterable[CallWindow], *, sought: bool = False) -> set[int]:
    """Returns the *clues*: the hashes that the store indexes these calls under, or with `sought` those to look up.

    Two calls that may be one have a clue in common between the two sets. A window with partial counts is also indexed
    under the negatives of its id and resource, which all other windows look up.
    """
    clues: list[int] = []
    sign = -1 if sought else 1
    for window in windows:
        if window.resource:
            clues += *window.count_hashes, sign * window.id, sign * window.resource
            if window.has_partial_counts:
                clues += -sign * window.id, -sign * window.resource
        else:
            clues.append(window.id)
    return set(filter(None, clues))


def with_any_clue(windows: list[CallWindow], clues: set[int]) -> list[CallWindow]:
    """Returns the windows that hold or seek one of these clues."""
    plain = set(map(abs, clues))
    return [
        one for one in windows if one.id in plain or one.resource in plain or not plain.isdisjoint(one.count_hashes)
    ]


def _logged_trace_key(trace_id: bytes) -> int:
    return int_digest(repr(("logged", trace_id)))


def _id_and_counts(model_call: ModelCallFact) -> tuple[object, ...]:
    return (
        model_call.response_id,
        model_call.partial and not model_call.raw_usage,
        usage_of(model_call).input,
        usage_of(model_call).output,
    )


def _model_window(trace: int, fact: Fact, model_call: ModelCallFact) -> CallWindow:
    origin, response_id = fact.origin, real_id(model_call.response_id) or ""
    start_ns, end_ns, has_long_id = fact.start_ns, fact.end_ns, is_long_id(response_id)
    is_linked = bool(fact.linked_traces) and not fact.record  # a record's link is to a trace on its own clock
    if reach_ns := LONGEST_SKEW_NS if is_linked else RECORD_LAG_NS if fact.record else 0:
        start_ns, end_ns = max(start_ns - reach_ns, 0), end_ns + reach_ns
    is_partial = model_call.partial or model_call.folds_broken_stream
    usage = model_call.raw_usage or (_UNKNOWN if is_partial else model_call.usage)
    count_hashes = []
    if usage.input is not None:
        count_hashes = [int(input * 65_599 + output) & 0x7FFFFFFF for input, output in count_variants(model_call)]
        if response_id and not has_long_id:  # the id cannot find a stream whose first event was counted twice
            count_hashes += [reading + 1 for reading in count_hashes]
    producer, service = _hashes(origin.scope, origin.service, bool(fact.record))
    return CallWindow(
        trace,
        start_ns,
        end_ns,
        producer,
        id_hash(response_id),
        not count_hashes or usage.output is None or model_call.output_may_be_high or fact.failure is not None,
        origin.resource % 65_521 + 1,
        service,
        usage.input,
        tuple(count_hashes),
        has_long_id,
        not fact.parent_id or (fact.record is not None and not fact.parent_is_elsewhere),
        is_linked,
    )


@lru_cache(maxsize=1024)
def _hashes(scope: str, service: str | None, is_record: bool) -> tuple[int, int]:
    """A scope's log records count as another producer than its spans, since they report the same calls."""
    return crc32(f"{scope}\0{service}".encode()) ^ is_record, crc32(f"{service}".encode())


def _reusing(holders: list[CallWindow]) -> Iterator[CallWindow]:
    """Yields the windows whose producer reuses their id. A client and its own gateway may give it twice, at once."""
    by_producer = defaultdict(list)
    for window in holders:
        by_producer[window.producer].append(window)
    for own in by_producer.values() if len(by_producer) < len(holders) else ():
        for index, window in enumerate(own):
            beside = own[max(index - 2, 0) : index] + own[index + 1 : index + 3]
            others = [one for one in beside if abs(one.start_ns - window.start_ns) <= REUSE_SEEN_WITHIN_NS]
            if len(others) > 1 or (others and _apart_ns(others[0], window) > NEARLY_AT_ONCE_NS):
                yield window


def _pairs_by_id(holders: list[CallWindow]) -> Iterator[tuple[CallWindow, CallWindow]]:
    """Pairs the holders of an id that is not reused, on any clocks. A short id may recur, so it needs counts too."""
    for index, later in enumerate(holders):
        for earlier in holders[max(index - _EARLIER_HOLDERS, 0) : index]:
            is_telling = later.has_long_id or _share_counts(earlier, later)
            if is_telling and earlier.trace != later.trace and _apart_ns(earlier, later) <= LONGEST_SKEW_NS:
                yield earlier, later


def _pairs_by_time(windows: list[CallWindow], reused_ids: set[int]) -> Iterator[Pair]:
    """Pairs spans of different producers that are alike, and are under way at about one time."""
    seekers: dict[_MatchKey, list[CallWindow]] = defaultdict(list)
    for window in windows:
        if needs_clues(window) or window.id in reused_ids or not window.resource:
            for key in _keys_sought(window):
                seekers[key].append(window)
    if not seekers:
        return
    holders: dict[_MatchKey, list[CallWindow]] = defaultdict(list)
    with_vague = any(window.has_partial_counts for window in windows)
    for window in windows:
        for key in _keys_held(window, with_vague):
            if key in seekers:
                holders[key].append(window)
    for key, some in holders.items():
        if _in_several_traces(seekers[key] + some):
            yield from _overlapping_pairs(seekers[key], some, attrgetter("producer"), 0)
            if key[0] == "counts":
                yield from _overlapping_pairs(seekers[key], some, attrgetter("service"), NEARLY_AT_ONCE_NS)


def _keys_held(window: CallWindow, with_vague: bool) -> Iterator[_MatchKey]:
    for reading in window.count_hashes:
        yield "counts", reading, 0
        if window.id:
            yield "counts", reading, window.id
    for input in {window.input, None} if with_vague else ():
        yield "id", window.id, input
        yield "resource", window.resource, window.is_root, bool(window.id), input


def _keys_sought(window: CallWindow) -> Iterator[_MatchKey]:
    """Yields the keys that a like span would hold. Different ids tell calls apart, unless one trace links the other."""
    for reading in window.count_hashes:
        yield "counts", reading, 0 if window.is_linked else window.id
    if window.has_partial_counts and window.id:
        yield "id", window.id, window.input
    if window.has_partial_counts and window.resource:  # one of the two must be a span that has lost its parent
        for is_root in {True, not window.is_root}:
            for has_id in {False, not window.id}:
                yield "resource", window.resource, is_root, has_id, window.input


def _overlapping_pairs(
    seekers: list[CallWindow], holders: list[CallWindow], side_of: Callable[[CallWindow], int], slack_ns: int
) -> Iterator[Pair]:
    """Pairs each of `seekers` with the `holders` that are near in time and differ in `side_of`, in linear time."""
    running: dict[tuple[int, bool], list[CallWindow]] = {}
    arrivals = [(window, True) for window in seekers] + [(window, False) for window in holders]
    for window, seeks in sorted(arrivals, key=lambda arrival: arrival[0].start_ns):
        side = side_of(window)
        for (other_side, other_seeks), others in running.items():
            if others and other_side != side and other_seeks != seeks:
                met = [other for other in others if other.end_ns + slack_ns >= window.start_ns]
                yield from ((other.trace, window.trace) for other in met if other.trace != window.trace)
                # These are connected now, so the one that ends last can stand for them all.
                others[:] = [max(met, key=attrgetter("end_ns"))] if met else ()
        running.setdefault((side, seeks), []).append(window)


def _in_several_traces(windows: list[CallWindow]) -> bool:
    return len(windows) > 1 and len({window.trace for window in windows}) > 1


def _share_counts(one: CallWindow, other: CallWindow) -> bool:
    return not set(one.count_hashes).isdisjoint(other.count_hashes)


def _apart_ns(one: CallWindow, other: CallWindow) -> int:
    return max(one.start_ns - other.end_ns, other.start_ns - one.end_ns)
