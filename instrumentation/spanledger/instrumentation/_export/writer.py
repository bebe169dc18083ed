"""A bounded queue of ended spans, and the one thread that stores them.

Nothing here can raise into the agent or wait on its thread. Spans that are lost are stored later as gaps.
"""

import os
import random
import threading
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from weakref import WeakSet

from opentelemetry import context as otel_context

from spanledger.instrumentation._export import process_end
from spanledger.instrumentation._export.round_listener import OnRound, RoundListener
from spanledger.instrumentation._export.sdk_spans import size_of
from spanledger.instrumentation._shared.faults import contain_faults, logger
from spanledger.ledger import attributes as names
from spanledger.ledger.counters import Counters
from spanledger.ledger.dialects.reading import Batch
from spanledger.ledger.errors import BadInput, LedgerError, StoreBusy
from spanledger.ledger.facts import Fact, Labels, Marker, Origin
from spanledger.ledger.spans import SpanData
from spanledger.ledger.store import Store
from spanledger.ledger.text import label

MAX_QUEUE_SPANS = 20_000
_MAX_QUEUE_BYTES = 128 * 1024 * 1024
_RESERVE_SPANS = 1_000  # for the ends of tasks and runs, which would otherwise stay open for ever
_SPANS_PER_COMMIT = 1_000
_GATHER_S = 0.25
SETTLE_EVERY_S = 2.0  # while spans keep coming and nobody waits, since most of a settle's cost is fixed
_FIRST_RETRY_S, _LONGEST_RETRY_S = 0.05, 2.0
OPEN_EVERY_S = 1.0

_MAX_TASKS = 10_000
_MAX_RUNS = 10_000
_OVERFLOW_RUN = "spanledger-dropped-spans"

_LossKey = tuple[bytes, str | None, str | None]  # trace id, run id, task id

_jitter = random.Random()


class SpanWriter:
    def __init__(
        self, store: Store, *, is_open: bool, content: bool, on_round: OnRound | None, max_queue_spans: int
    ) -> None:
        self.store, self._is_open, self._content, self._on_round = store, is_open, content, on_round
        self._max_spans = max_queue_spans
        self.start()

    def start(self) -> None:
        """Begin with an empty queue and a new thread. In a forked child, the parent keeps the waiting spans."""
        self._changed = threading.Condition()
        self._queue: deque[tuple[SpanData, int]] = deque()
        self._bytes = self._attempted = self._accepted = self._stored = self._counted_as_failed = 0
        self._announced = 0
        """How many spans have been stored and settled, so that any listener has been told of their rounds."""
        self._losses, self._lost_since_flush = _DroppedSpans(), False
        self._loss_facts: list[Fact] = []
        self._flush_goal = 0
        self._settle_due = 0.0
        self._hurry = self._stopping = self._is_failing = self.is_stalled = False
        self._store_error: Exception | None = None
        """Why the last attempt to store failed. Each attempt's is a new object."""
        self._stored_counts = _StoredSpanCounts()
        self._replacements, self._stored_in_earlier_files = self.store.replacements, 0
        self._must_follow_file = False
        self._warned: set[str] = set()
        self._listener = RoundListener(self._on_round) if self._on_round else None
        threading.Thread(target=self._work, name="spanledger-writer", daemon=True).start()

    def put(self, span: SpanData) -> None:
        size = size_of(span)
        attributes = span.attributes
        reserve = _RESERVE_SPANS if names.TASK_STATUS in attributes or names.RUN_EXECUTION_ID in attributes else 0
        with self._changed:
            # Not under the counters' lock, which a signal's handler could then keep from the worker.
            self._attempted += 1
            fits = reserve or not self._queue or self._bytes + size <= _MAX_QUEUE_BYTES
            if fits and len(self._queue) < self._max_spans + reserve and not self._stopping:
                self._queue.append((span, size))
                self._bytes += size
                self._accepted += 1
                process_end.mark_unsaved(self)
                self._hurry |= len(self._queue) >= min(_SPANS_PER_COMMIT, self._max_spans // 2) and not self._is_failing
                if len(self._queue) == 1 or self._hurry:
                    self._changed.notify_all()
                return
            self._losses.add(_loss_key(span))
            self._lost_since_flush = True
        self.store.counters.add(failed=1, dropped=1)
        if self._first_warning_about("dropping"):
            cause = "it has been shut down" if self._stopping else "its queue is full"
            logger.warning("spanledger is dropping spans because %s (%s).", cause, _describe_ids([span]))

    def hurry(self) -> None:
        with self._changed:
            self._hurry |= not self._is_failing
            self._changed.notify_all()

    def flush(self, timeout_s: float) -> bool:
        """True only if all that has ended is stored, and nothing was dropped since the last flush."""
        if self.store.is_replaced() or self._replacements != self.store.replacements:
            self._must_follow_file = True
        stored = self._wait_until_stored(timeout_s, give_up_on=BadInput)
        with self._changed:
            lost = self._lost_since_flush
            self._lost_since_flush = lost and not stored
        return stored and not lost

    def save(self, timeout_s: float, *, last_chance: bool) -> None:
        """Wait for the queue to be stored.

        An outage ends the wait, but a lock does not: it is usually a sibling's turn.
        """
        goal = self._accepted
        stored = self._wait_until_stored(timeout_s, give_up_on=Exception)
        self.is_stalled = self._announced < goal
        if last_chance and not stored and (left := self._waiting_spans()):
            logger.warning("spanledger ends with %d spans not stored (%s).", len(left), _describe_ids(left))

    def stop(self, timeout_s: float) -> None:
        if self._stopping:
            return
        self._wait_until_stored(timeout_s, give_up_on=BadInput)
        with self._changed:
            self._stopping = True
            left = self._waiting_spans()
            process_end.mark_saved(self)
            self._changed.notify_all()
        if left:
            self._count_as_failed(self._accepted)
            self.store.counters.add(dropped=len(left))
            logger.warning("spanledger stopped with %d spans not stored (%s).", len(left), _describe_ids(left))
        if self._listener:
            self._listener.stop()

    def _wait_until_stored(self, timeout_s: float, *, give_up_on: type[Exception]) -> bool:
        deadline, earlier = time.monotonic() + timeout_s, self._store_error

        def is_over() -> bool:
            error = self._store_error
            if error is not earlier and isinstance(error, give_up_on) and not isinstance(error, StoreBusy):
                return True
            return self._announced >= goal and not (self._losses or self._loss_facts or self._must_follow_file)

        with self._changed:
            self._flush_goal = goal = self._accepted
            self._hurry |= not is_over()
            self._changed.notify_all()
            self._changed.wait_for(is_over, timeout_s)
            stored = self._stored >= goal and not self._must_follow_file
        if self._listener:
            self._listener.wait(max(deadline - time.monotonic(), 0))
        return stored

    def _waiting_spans(self) -> list[SpanData]:
        return [span for span, _ in self._queue.copy()]

    def counters(self) -> Counters:
        counted = self.store.counters.snapshot(backlog=len(self._queue))
        return replace(counted, attempted=counted.attempted + self._attempted)

    def _work(self) -> None:
        otel_context.attach(otel_context.set_value(otel_context._SUPPRESS_INSTRUMENTATION_KEY, True))
        batch: Batch | None = None
        spans: list[SpanData] = []
        pause_s, unsettled = _GATHER_S, False
        while self._wait(pause_s, busy=batch is not None or unsettled):
            is_put_off = False
            try:
                if batch is None:
                    spans, batch = self._next_batch()
                self._store(spans, batch)
                batch, unsettled, self._store_error = None, True, None
                is_put_off = self._can_settle_later()
                unsettled = is_put_off or not self._settle()
                pause_s, self._is_failing, self.is_stalled = _GATHER_S, False, False
            except Exception as error:
                pause_s = min(pause_s * 2, _LONGEST_RETRY_S) if self._is_failing else _FIRST_RETRY_S
                self._is_failing = True
                if batch is not None:
                    self._report_failure(error)
                    self._store_error = error
            with self._changed:
                if batch is None and not is_put_off:
                    self._announced = self._stored
                if not (self._queue or self._losses or self._loss_facts):
                    process_end.mark_saved(self)
                self._changed.notify_all()
        self.store.close()

    def _wait(self, pause_s: float, *, busy: bool) -> bool:
        """Wait for work, and then for more of it to gather. Returns False once the writer is stopping."""
        while True:
            with self._changed:
                if self._changed.wait_for(
                    lambda: busy or self._queue or self._losses or self._must_follow_file or self._stopping,
                    None if self._is_open else OPEN_EVERY_S,
                ):
                    self._changed.wait_for(lambda: self._hurry or self._stopping, pause_s * _jitter.uniform(0.8, 1))
                    self._hurry = False
                    return not self._stopping
            # Budgets need the database even while there is nothing to store. An outage is reported once there is.
            with contain_faults("opening the ledger"), suppress(LedgerError):
                self._open()

    def _open(self) -> None:
        if not self._is_open:
            self.store.open(create=True, patience_s=0)
            self._is_open = True

    def _next_batch(self) -> tuple[list[SpanData], Batch]:
        """Read the oldest spans. They stay in the queue, and count against its limit, until they are stored."""
        with self._changed:
            spans = [self._queue[index][0] for index in range(min(len(self._queue), _SPANS_PER_COMMIT))]
        batch = Batch(self._content).read(spans)
        for fact in batch.facts if self._listener else ():
            fact.watched = fact.role == "model"
        return spans, batch

    def _store(self, spans: list[SpanData], batch: Batch) -> None:
        self._open()
        self._follow_file()
        if self._listener:
            self._listener.watch(self.store, {span.trace_id for span in spans})
        self._store_losses()
        self.store.append(batch)
        self._stored_counts.note_stored(spans)
        with self._changed:
            for _ in spans:
                self._bytes -= self._queue.popleft()[1]
            self._stored += len(spans)
            self._hurry |= len(self._queue) >= _SPANS_PER_COMMIT or self._stored < self._flush_goal
            if not self._queue:
                self._warned.clear()

    def _follow_file(self) -> None:
        """Move on to a new database file if the old one was deleted or replaced, and count what it held as lost."""
        self.store.follow_replaced_file(create=True)
        with self._changed:
            if self._replacements != self.store.replacements:
                self._replacements = self.store.replacements
                self._lost_since_flush |= self._stored > self._stored_in_earlier_files
                self._stored_in_earlier_files = self._stored
                self._stored_counts.move_to(self._losses)
                if self._listener:
                    self._listener.reset_cursor()
            self._must_follow_file = False

    def _store_losses(self) -> None:
        """Store dropped spans as gaps. A retry sends the same facts, since a commit may have landed unacknowledged."""
        while self._loss_facts or self._losses:
            if not self._loss_facts:
                with self._changed:
                    losses, self._losses = self._losses, _DroppedSpans()
                self._loss_facts = losses.as_facts()
            self.store.append(Batch(facts=self._loss_facts))
            self._loss_facts = []
            if len(self._queue) >= self._max_spans:
                return  # only storing the queue can stop further losses

    def _can_settle_later(self) -> bool:
        is_awaited = self._listener is not None or self._flush_goal > self._announced
        return bool(self._queue) and not is_awaited and time.monotonic() < self._settle_due

    def _settle(self) -> bool:
        self._settle_due = time.monotonic() + (_GATHER_S if self.store.has_budgets else SETTLE_EVERY_S)
        finished = self.store.settle_backlog(unhurried=self._listener is None)
        if self._listener:
            self._listener.collect(self.store)
        return finished

    def _report_failure(self, error: Exception) -> None:
        with self._changed:
            waiting, accepted = self._waiting_spans(), self._accepted
        status_reports = [span for span in waiting if span.attributes.get(names.MARKER) == "subagent"]
        if not isinstance(error, StoreBusy):  # waiting for a lock is no failure yet
            self._count_as_failed(accepted)
        concerned = status_reports if status_reports and self._first_warning_about("status reports") else []
        if waiting and self._first_warning_about("store"):
            concerned = waiting  # which include the status reports
        if concerned:
            message = "spanledger cannot store %d spans and will retry (%s): %s"
            is_unexpected = not isinstance(error, LedgerError)
            logger.warning(message, len(concerned), _describe_ids(concerned), error, exc_info=is_unexpected)

    def _count_as_failed(self, accepted: int) -> None:
        """Count each waiting span as failed only once, however often it is tried."""
        self.store.counters.add(failed=accepted - max(self._counted_as_failed, self._stored))
        self._counted_as_failed = accepted

    def _first_warning_about(self, topic: str) -> bool:
        is_new = topic not in self._warned
        self._warned.add(topic)
        return is_new


running_writers: WeakSet[SpanWriter] = WeakSet()


class _DroppedSpans:
    """Counts dropped spans: by task while there is room, then by run, and last under one run of their own."""

    def __init__(self) -> None:
        self._counts: dict[_LossKey, int] = {}

    def __bool__(self) -> bool:
        return bool(self._counts)

    def add(self, key: _LossKey, count: int = 1) -> None:
        if key not in self._counts and len(self._counts) >= _MAX_TASKS:
            key = (b"", key[1] or _OVERFLOW_RUN, None)
        if key not in self._counts and len(self._counts) >= _MAX_TASKS + _MAX_RUNS:
            key = (b"", _OVERFLOW_RUN, None)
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


class _StoredSpanCounts:
    """How many spans have been stored for each run and task that is still under way.

    If the database file is deleted, those runs and tasks go on in a new one, where they must not look complete.
    """

    def __init__(self) -> None:
        self._runs: dict[str | None, int] = {}
        """The count for each run, without the spans of its unfinished tasks."""
        self._tasks: dict[_LossKey, int] = {}

    def note_stored(self, spans: Iterable[SpanData]) -> None:
        for span in spans:
            key, marker, for_the_run = _loss_key(span), span.attributes.get(names.MARKER), 1
            _, run_id, task_id = key
            if marker == "run_start" and len(self._runs) < _MAX_RUNS:
                self._runs.setdefault(run_id, 0)
            elif marker == "run_end":
                self._runs.pop(run_id, None)
            elif names.TASK_STATUS in span.attributes:
                for_the_run += self._tasks.pop(key, 0)
            elif task_id:
                self._tasks[key], for_the_run = self._tasks.get(key, 0) + 1, 0
                if len(self._tasks) > _MAX_TASKS:  # a span that outlives its task leaves an entry behind
                    del self._tasks[next(iter(self._tasks))]
            if run_id in self._runs:
                self._runs[run_id] += for_the_run

    def move_to(self, losses: _DroppedSpans) -> None:
        by_run: dict[_LossKey, int] = {(b"", run_id, None): count for run_id, count in self._runs.items() if count}
        for key, count in (by_run | self._tasks).items():
            losses.add(key, count)
        self._runs, self._tasks = dict.fromkeys(self._runs, 0), {}


def _loss_key(span: SpanData) -> _LossKey:
    get = span.attributes.get
    run_id = get(names.RUN_ID) or span.origin.run_id or get(names.SESSION_ID) or get("gen_ai.conversation.id")
    return span.trace_id, label(run_id), label(get(names.TASK_ID))


def _describe_ids(spans: list[SpanData], limit: int = 5) -> str:
    """The runs, sessions and other ids that these spans belong to, for a warning."""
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
