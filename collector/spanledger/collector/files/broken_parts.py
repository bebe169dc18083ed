"""The parts of a file that could not be read: the messages about them, and the gap that they leave on its runs."""

import re
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from spanledger.collector.files.formats import padded_id
from spanledger.collector.files.scanner import Piece
from spanledger.ledger.dialects.reading import Batch
from spanledger.ledger.facts import Fact, Marker, Origin
from spanledger.ledger.store import RunEvent, Store
from spanledger.ledger.text import hex_digest

STRETCHES_NAMED = 5

_FILE_KEY = re.compile(r"file (\w+) (\w+) (\d+)")  # stored as the marker's execution id
_IDS = [
    (re.compile(rf'"{name}_?id": ?"([^"]{{1,40}})"', re.IGNORECASE), size)
    for name, size in (("trace", 16), ("span", 8))
]


@dataclass
class _Stretch:
    """Skipped pieces with nothing readable between them. One fault in a pretty-printed object can make many pieces."""

    line: int
    last_line: int
    problem: str
    left_gap: bool = False
    looks_like_spans: bool = False


@dataclass
class SkippedParts:
    """What was skipped in one file, summed up in a few messages however much it is."""

    stretches: int = 0
    spans_at_least: int = 0
    """The fewest spans that were lost: one for each stretch that looked like spans."""
    gap: int = 0
    """The spans that the run shows as dropped: one for each stretch, and one for each further object that begins in it.
    """
    _named: list[_Stretch] = field(default_factory=list)
    _open: _Stretch | None = None
    _last_line: int = 0

    def add(self, piece: Piece, *, leaves_gap: bool = True) -> None:
        if self._open is None:
            self._open = _Stretch(piece.line, piece.last_line, piece.problem or "")
            self.stretches += 1
            if len(self._named) < STRETCHES_NAMED:
                self._named.append(self._open)
        stretch = self._open
        stretch.last_line = self._last_line = piece.last_line
        if leaves_gap:
            self.gap += not stretch.left_gap or (piece.looks_like_spans and piece.text.startswith("{"))
            self.spans_at_least += piece.looks_like_spans and not stretch.looks_like_spans
            stretch.left_gap, stretch.looks_like_spans = True, stretch.looks_like_spans or piece.looks_like_spans

    def end_stretch(self) -> None:
        self._open = None

    def messages(self, name: str) -> list[str]:
        lines = [
            f"{name}, line {one.line}: {one.problem}"
            + (f" Nothing could be read up to line {one.last_line}." if one.last_line > one.line else "")
            for one in self._named
        ]
        if more := self.stretches - len(self._named):
            lines.append(f"{name}: {more:,} more broken part{'s' * (more > 1)}, up to line {self._last_line}.")
        return lines


class FileGaps:
    """Records one file's gap, and ends the gaps of earlier files that it mends. `see` every fact, then `record`.

    A file is known by its first and last readable span, not by its name: people pipe files in, and use one name again.
    A later file takes its place if it has those two spans, and at least as many spans as the broken one must have had.
    """

    def __init__(self, store: Store, filed_run_id: str | None) -> None:
        self._store, self._filed_run_id = store, filed_run_id
        self._earlier: dict[tuple[str, str, int], list[RunEvent]] = defaultdict(list)
        with store.reading() as snapshot:
            for event in snapshot.runs.dropped_span_events():
                if key := _FILE_KEY.fullmatch(event.execution_id or ""):
                    self._earlier[key[1], key[2], int(key[3])].append(event)
        self._unseen_ids = {span for key in self._earlier for span in key[:2]}
        self._spans, self._first, self._last, self._fallback_id = 0, "", "", ""
        self._traces: set[bytes] = set()
        self._declared_runs: dict[str, int] = {}

    def see(self, facts: Iterable[Fact]) -> None:
        for fact in facts:
            self._spans += 1
            lines = fact.batch.lines if fact.batch and fact.batch.is_imported else ()  # each import gives them new ids
            self._last = f"{lines[0].key:x}" if lines else (fact.trace_id + fact.span_id).hex()
            self._first = self._first or self._last
            self._unseen_ids.discard(self._last)
            if (fact.role != "other" or fact.batch) and not self._filed_run_id:
                self._traces.add(fact.trace_id)
            if run_id := self._filed_run_id or (fact.labels and fact.labels.run_id) or fact.origin.run_id:
                self._declared_runs[run_id] = min(self._declared_runs.get(run_id, fact.start_ns), fact.start_ns)

    def see_broken(self, text: str) -> None:
        """Remember the first ids in a broken text, by which a file with no readable span is known."""
        if not self._fallback_id:
            ids = [padded_id(found[1], size).hex() for pattern, size in _IDS if (found := pattern.search(text))]
            self._fallback_id = "".join(ids) if len(ids) == len(_IDS) else hex_digest(text)

    def record(self, gap: int, spans_lost: int) -> None:
        """Store the markers that open and end gaps. Call this once the file's facts are stored."""
        spans = self._spans + spans_lost
        key = f"file {self._first or self._fallback_id} {self._last or self._fallback_id} {spans}"
        wanted = {(run_id, at_ns, key): gap for run_id, at_ns in self._affected_runs().items()} if gap else {}
        if not self._spans:
            self._unseen_ids.discard(self._fallback_id)
        ended = {
            (event.run_id, event.at_ns, event.execution_id or ""): 0
            for (first, last, spans_then), events in self._earlier.items()
            if spans >= spans_then and first not in self._unseen_ids and last not in self._unseen_ids
            for event in events
            if wanted or not gap  # a file that only repeats others has no run to take the gap
        }
        now_ns = time.time_ns()
        self._store.append(
            Batch(facts=[_marker(identity, count, now_ns) for identity, count in (ended | wanted).items()])
        )

    def _affected_runs(self) -> dict[str, int]:
        """The runs that the file filled, each with a time at which it was under way."""
        if self._filed_run_id:
            return self._declared_runs or {self._filed_run_id: time.time_ns()}
        with self._store.reading() as snapshot:
            return snapshot.runs.of_traces(self._traces) or self._declared_runs


def _marker(identity: tuple[str, int, str], count: int, now_ns: int) -> Fact:
    """A fact that sets a run's gap for a file. The latest with the same `identity` counts, so a 0 ends the gap."""
    (run_id, at_ns, key), made_up = identity, bytes.fromhex(hex_digest(repr(identity)))
    origin = Origin("spanledger", 0, filed_run_id=run_id, filed_at_ns=now_ns)
    marker = Marker("dropped", execution_id=key, dropped_spans=count)
    return Fact(made_up, made_up[:8], b"", at_ns, at_ns, origin, "marker", marker=marker)
