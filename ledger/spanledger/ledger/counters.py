"""Counters of what became of the spans that one process was given."""

import threading
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Counters:
    attempted: int = 0
    """Spans offered to the ledger."""
    persisted: int = 0
    """Spans committed, repeats included."""
    skipped_no_identity: int = 0
    """Spans and sub-agent status reports that lack the ids to file them by."""
    anomalous_value: int = 0
    """Negative, absurd or conflicting values that were set aside."""
    failed: int = 0
    """Spans that the store refused or that were dropped. A retry may since have stored the former."""
    dropped: int = 0
    """Spans given up for good."""
    backlog: int = 0
    """Spans accepted that are not yet in the totals."""


class LiveCounters:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: dict[str, int] = {}

    def add(self, **counts: int) -> None:
        with self._lock:
            for name, count in counts.items():
                self._counts[name] = self._counts.get(name, 0) + count

    def snapshot(self, *, backlog: int) -> Counters:
        with self._lock:
            return replace(Counters(**self._counts), backlog=backlog)
