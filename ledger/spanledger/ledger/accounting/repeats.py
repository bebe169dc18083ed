"""Spans that share their ids: either one span sent twice, or two spans of a process that seeded `random`."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable

import msgspec

from spanledger.ledger.facts import Fact

CLOCK_SLACK_NS = 2_000_000  # JavaScript rounds start times to the millisecond


def without_repeats(facts: Iterable[Fact]) -> list[Fact]:
    """One fact for each span of a trace. Where copies differ, the fullest wins, whichever came first."""
    best: dict[tuple[bytes, int], Fact] = {}
    for fact in facts:
        kept = best.setdefault((fact.span_id, fact.start_ns), fact)
        if kept is not fact and kept != fact:
            best[fact.span_id, fact.start_ns] = max(kept, fact, key=_fullness)
    return list(best.values())


def _fullness(fact: Fact) -> tuple[bool, int, bytes]:
    encoded = msgspec.msgpack.encode(fact)
    return fact.origin.filed_run_id is not None, len(encoded), encoded


def with_unique_ids(facts: list[Fact]) -> list[Fact]:
    """Lengthen each later use of a span id by its start time. A child belongs to the last use before it began."""
    starts: dict[bytes, list[int]] = defaultdict(list)
    for fact in sorted(facts, key=lambda fact: fact.start_ns):
        starts[fact.span_id].append(fact.start_ns)

    def unique(span_id: bytes, at_ns: int) -> bytes:
        use = bisect_right(starts.get(span_id, ()), at_ns) - 1
        return span_id + starts[span_id][use].to_bytes(8) if use > 0 else span_id

    return [
        msgspec.structs.replace(
            fact, span_id=unique(fact.span_id, fact.start_ns), parent_id=unique(fact.parent_id, fact.start_ns)
        )
        for fact in facts
    ]
