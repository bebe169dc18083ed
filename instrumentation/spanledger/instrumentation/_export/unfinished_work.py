"""How many spans have been stored for each run and task that is still under way.

If the database file is deleted, those go on in a new one, where they must not look whole.
"""

from collections.abc import Iterable

from spanledger.instrumentation._export.dropped_spans import MAX_RUNS, MAX_TASKS, DroppedSpans, LossKey, key_of
from spanledger.ledger import attributes as names
from spanledger.ledger.spans import SpanData


class UnfinishedWork:
    def __init__(self) -> None:
        self._runs: dict[str | None, int] = {}
        """Without the spans of their unfinished tasks."""
        self._tasks: dict[LossKey, int] = {}

    def note_stored(self, spans: Iterable[SpanData]) -> None:
        for span in spans:
            key, marker, for_the_run = key_of(span), span.attributes.get(names.MARKER), 1
            _, run_id, task_id = key
            if marker == "run_start" and len(self._runs) < MAX_RUNS:
                self._runs.setdefault(run_id, 0)
            elif marker == "run_end":
                self._runs.pop(run_id, None)
            elif names.TASK_STATUS in span.attributes:
                for_the_run += self._tasks.pop(key, 0)
            elif task_id:
                self._tasks[key], for_the_run = self._tasks.get(key, 0) + 1, 0
                if len(self._tasks) > MAX_TASKS:  # a span that outlives its task leaves an entry behind
                    del self._tasks[next(iter(self._tasks))]
            if run_id in self._runs:
                self._runs[run_id] += for_the_run

    def move_to(self, losses: DroppedSpans) -> None:
        by_run: dict[LossKey, int] = {(b"", run_id, None): count for run_id, count in self._runs.items() if count}
        for key, count in (by_run | self._tasks).items():
            losses.add(key, count)
        self._runs, self._tasks = dict.fromkeys(self._runs, 0), {}
