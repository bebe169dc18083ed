"""A bounded queue and the one worker that empties it. Nothing here can raise into the agent or wait on its thread."""

import math
import multiprocessing
import random
import threading
import time
from collections import deque

from opentelemetry import context as otel_context

from spanledger.instrumentation._listener import OnRound, RoundListener
from spanledger.instrumentation._losses import Losses, ids_concerned
from spanledger.instrumentation._runtime import logger, runtime
from spanledger.instrumentation._sdk_spans import size_of
from spanledger.ledger import attributes as names
from spanledger.ledger.counters import Counters, LiveCounters
from spanledger.ledger.dialects.reading import Batch
from spanledger.ledger.errors import LedgerError, StoreBusy
from spanledger.ledger.facts import Fact
from spanledger.ledger.spans import SpanData
from spanledger.ledger.store.store import Store

MAX_QUEUE_SPANS = 20_000
MAX_QUEUE_BYTES = 128 * 1024 * 1024
RESERVE_SPANS = 1_000  # for the ends of tasks and runs, which would otherwise stay open for ever
SPANS_PER_COMMIT = 1_000
GATHER_S = 0.25
FIRST_RETRY_S, LONGEST_RETRY_S = 0.05, 2.0
WORKER_PROCESS_FLUSH_S = 15.0

_jitter = random.Random()


class Writer:
    def __init__(
        self, store: Store, *, is_open: bool, content: bool, on_round: OnRound | None, max_queue_spans: int
    ) -> None:
        self.store, self._is_open, self._content, self._on_round = store, is_open, content, on_round
        self._max_spans = max_queue_spans
        self.start()

    def start(self) -> None:
        """Also in a forked child, whose parent keeps the spans that were waiting."""
        self.store.counters = self.store.settler.counters = LiveCounters()
        self._changed = threading.Condition()
        self._queue: deque[tuple[SpanData, int]] = deque()
        self._bytes = self._accepted = self._stored = self._counted_as_failed = 0
        self._announced = 0
        """Spans whose rounds have been looked for."""
        self._losses, self._lost_since_flush = Losses(), False
        self._gaps: list[Fact] = []
        self._flush_goal = 0
        self._hurry = self._stopping = self.failing = False
        self.worth_waiting_until = math.inf
        """An outage ends the wait at once. A lock is usually a sibling's turn, and ends it only if it lasts."""
        self._warned: set[str] = set()
        self._listener = RoundListener(self._on_round) if self._on_round else None
        threading.Thread(target=self._work, name="spanledger-writer", daemon=True).start()

    def put(self, span: SpanData) -> None:
        size = size_of(span)
        attributes = span.attributes
        reserve = RESERVE_SPANS if names.TASK_STATUS in attributes or names.RUN_EXECUTION_ID in attributes else 0
        self.store.counters.add(attempted=1)
        with self._changed:
            fits = reserve or not self._queue or self._bytes + size <= MAX_QUEUE_BYTES
            if fits and len(self._queue) < self._max_spans + reserve and not self._stopping:
                self._queue.append((span, size))
                self._bytes += size
                self._accepted += 1
                self._hurry |= len(self._queue) >= min(SPANS_PER_COMMIT, self._max_spans // 2) and not self.failing
                if len(self._queue) == 1 or self._hurry:
                    self._changed.notify_all()
                return
            self._losses.add(span)
            self._lost_since_flush = True
        self.store.counters.add(failed=1, dropped=1)
        if self._is_news("dropping"):
            cause = "it has been shut down" if self._stopping else "its queue is full"
            logger.warning("spanledger is dropping spans because %s (%s).", cause, ids_concerned([span]))

    def flush(self, timeout_s: float) -> bool:
        """True only if all that has ended is stored, and nothing was dropped since the last flush."""
        deadline = time.monotonic() + timeout_s
        with self._changed:
            self._flush_goal = goal = self._accepted
            self._hurry = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._announced >= goal and not self._losses and not self._gaps, timeout_s)
            stored, lost = self._stored >= goal, self._lost_since_flush
            self._lost_since_flush = lost and not stored
        if self._listener:
            self._listener.wait(max(deadline - time.monotonic(), 0))
        return stored and not lost

    def stop(self, timeout_s: float) -> None:
        if self._stopping:
            return
        self.flush(timeout_s)
        with self._changed:
            self._stopping = True
            left = [span for span, _ in self._queue]
            self._changed.notify_all()
        if left:
            self._count_as_failed(self._accepted)
            self.store.counters.add(dropped=len(left))
            logger.warning("spanledger stopped with %d spans not stored (%s).", len(left), ids_concerned(left))
        if self._listener:
            self._listener.stop()

    def counters(self) -> Counters:
        return self.store.counters.snapshot(backlog=len(self._queue))

    def _work(self) -> None:
        otel_context.attach(otel_context.set_value(otel_context._SUPPRESS_INSTRUMENTATION_KEY, True))
        batch: Batch | None = None
        spans: list[SpanData] = []
        pause_s, unsettled = GATHER_S, False
        while self._wait(pause_s, busy=batch is not None or unsettled):
            try:
                if batch is None:
                    spans, batch = self._next_batch()
                self._store(spans, batch)
                batch, unsettled, self.worth_waiting_until = None, True, math.inf
                unsettled = not self._settle()
                pause_s, self.failing = GATHER_S, False
            except Exception as error:
                pause_s = min(pause_s * 2, LONGEST_RETRY_S) if self.failing else FIRST_RETRY_S
                self.failing = True
                if batch is not None:
                    patience_s = WORKER_PROCESS_FLUSH_S if isinstance(error, StoreBusy) else 0
                    self.worth_waiting_until = min(self.worth_waiting_until, time.monotonic() + patience_s)
                    self._report(error)
            if batch is None:
                with self._changed:
                    self._announced = self._stored
                    self._changed.notify_all()
        self.store.close()

    def _wait(self, pause_s: float, *, busy: bool) -> bool:
        """For work, and then for more of it to gather. False once the writer is stopping."""
        with self._changed:
            self._changed.wait_for(lambda: busy or self._queue or self._losses or self._stopping)
            self._changed.wait_for(lambda: self._hurry or self._stopping, pause_s * _jitter.uniform(0.8, 1))
            self._hurry = False
            return not self._stopping

    def _next_batch(self) -> tuple[list[SpanData], Batch]:
        """The spans stay in the queue, and count against its limit, until they are stored."""
        with self._changed:
            spans = [self._queue[index][0] for index in range(min(len(self._queue), SPANS_PER_COMMIT))]
        batch = Batch(self._content).read(spans)
        for fact in batch.facts if self._listener else ():
            fact.watched = fact.role == "model"
        return spans, batch

    def _store(self, spans: list[SpanData], batch: Batch) -> None:
        if not self._is_open:
            self.store.open(create=True, patience_s=0)
            self._is_open = True
        if self._listener:
            self._listener.watch(self.store, {span.trace_id for span in spans})
        self._store_losses()
        self.store.append(batch)
        with self._changed:
            for _ in spans:
                self._bytes -= self._queue.popleft()[1]
            self._stored += len(spans)
            self._hurry |= len(self._queue) >= SPANS_PER_COMMIT or self._stored < self._flush_goal
            if not self._queue:
                self._warned.clear()

    def _store_losses(self) -> None:
        """The same facts are sent until they are stored, since a commit may have landed unacknowledged."""
        while self._gaps or self._losses:
            if not self._gaps:
                with self._changed:
                    losses, self._losses = self._losses, Losses()
                self._gaps = losses.as_facts()
            self.store.append(Batch(facts=self._gaps))
            self._gaps = []
            if len(self._queue) >= self._max_spans:
                return  # only storing the queue can stop further losses

    def _settle(self) -> bool:
        finished = self.store.settler.catch_up(let_long_traces_rest=self._listener is None)
        if self._listener:
            self._listener.collect(self.store)
        return finished

    def _report(self, error: Exception) -> None:
        with self._changed:
            waiting, accepted = [span for span, _ in self._queue.copy()], self._accepted
        frames = [span for span in waiting if span.attributes.get(names.MARKER) == "subagent"]
        if not isinstance(error, StoreBusy):  # waiting for a lock is no failure yet
            self._count_as_failed(accepted)
        for topic, concerned in (("store", waiting), ("frames", frames)):
            if concerned and self._is_news(topic):
                message = "spanledger cannot store %d spans and will retry (%s): %s"
                logger.warning(
                    message,
                    len(concerned),
                    ids_concerned(concerned),
                    error,
                    exc_info=not isinstance(error, LedgerError),
                )
                if concerned is waiting and frames:
                    self._warned.add("frames")

    def _count_as_failed(self, accepted: int) -> None:
        """Each span once, however often it is tried."""
        self.store.counters.add(failed=accepted - max(self._counted_as_failed, self._stored))
        self._counted_as_failed = accepted

    def _is_news(self, topic: str) -> bool:
        is_new = topic not in self._warned
        self._warned.add(topic)
        return is_new


def flush_if_worker_process() -> None:
    """A pool ends its workers with SIGTERM, which runs no exit handler, so each task is stored before it returns."""
    if multiprocessing.parent_process() is not None:
        for writer in list(runtime.writers):
            if (left_s := writer.worth_waiting_until - time.monotonic()) > 0:
                writer.flush(min(left_s, WORKER_PROCESS_FLUSH_S))
