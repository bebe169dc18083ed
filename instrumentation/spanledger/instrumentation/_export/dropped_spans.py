"""Spans that the writer had to drop, remembered until they can be stored as gaps."""

import os
import time

from spanledger.ledger import attributes as names
from spanledger.ledger.facts import Fact, Labels, Marker, Origin
from spanledger.ledger.spans import SpanData
from spanledger.ledger.text import label

MAX_TASKS = 10_000
MAX_RUNS = 10_000
OVERFLOW_RUN = "spanledger-dropped-spans"

LossKey = tuple[bytes, str | None, str | None]  # trace id, run id, task id


class DroppedSpans:
    """By task while there is room, then by run, and last under one run of their own."""

    def __init__(self) -> None:
        self._counts: dict[LossKey, int] = {}

    def __bool__(self) -> bool:
        return bool(self._counts)

    def add(self, key: LossKey, count: int = 1) -> None:
        if key not in self._counts and len(self._counts) >= MAX_TASKS:
            key = (b"", key[1] or OVERFLOW_RUN, None)
        if key not in self._counts and len(self._counts) >= MAX_TASKS + MAX_RUNS:
            key = (b"", OVERFLOW_RUN, None)
        self._counts[key] = self._counts.get(key, 0) + count

    def as_facts(self) -> list[Fact]:
        now, origin = time.time_ns(), Origin("spanledger", 0)
        return [
            Fact(
                *(trace_id or os.urandom(16), os.urandom(8), b"", now, now, origin, "marker"),
                labels=Labels(run_id, task_id),
                marker=Marker("dropped", dropped_spans=count),
            )
            for (trace_id, run_id, task_id), count in self._counts.items()
        ]


def key_of(span: SpanData) -> LossKey:
    get = span.attributes.get
    run_id = get(names.RUN_ID) or span.origin.run_id or get(names.SESSION_ID) or get("gen_ai.conversation.id")
    return span.trace_id, label(run_id), label(get(names.TASK_ID))


def ids_concerned(spans: list[SpanData], limit: int = 5) -> str:
    """For a warning."""
    kinds = {"run": names.RUN_ID, "session": names.SESSION_ID, "subject": names.TASK_SUBJECT}
    found = {kind: [span.attributes.get(name) for span in spans] for kind, name in kinds.items()}
    found["trace"] = [span.trace_id.hex() for span in spans]
    found["tool call"] = [span.attributes.get(f"{names.SUBAGENT_PREFIX}tool_call_id") for span in spans]
    distinct = {kind: [value for value in dict.fromkeys(map(label, values)) if value] for kind, values in found.items()}
    return "; ".join(
        f"{kind} {', '.join(map(repr, values[:limit]))}{', ...' if len(values) > limit else ''}"
        for kind, values in distinct.items()
        if values
    )
