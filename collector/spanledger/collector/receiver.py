"""The receiver that both transports hand requests to. It stores spans, settles them later, and refuses when behind."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from google.protobuf.message import Message

from spanledger.collector.bodies import UploadQuota
from spanledger.collector.limits import MAX_REQUEST_BYTES
from spanledger.collector.signals import TRACES, Signal
from spanledger.ledger.dialects.reading import Batch
from spanledger.ledger.errors import BadInput, LedgerError, StoreBusy, StoreUnavailable
from spanledger.ledger.spans import SpanData
from spanledger.ledger.store import Store

logger = logging.getLogger("spanledger")

RETRY_AFTER_S = 1  # Python's exporter drops a batch at once if told to wait beyond its deadline
MAX_BACKLOG_SPANS = 50_000
SETTLE_DELAY_S = 0.25  # lets the rest of a trace arrive, and makes commits fewer
_BUSY_BACKLOG = range(500, 12_500)  # a backlog that shows a busy sender, and is cheaper to settle once it has grown
_DELAYS_WHEN_BUSY = 3
IDLE_CHECK_S = 2.0  # how often to look for spans that other processes left unsettled
CHORES_INTERVAL_S = 600.0
TURN_WAIT_S = 8.0

_BEHIND = "The ledger is working through a backlog. Send this again."


class Receiver:
    def __init__(
        self,
        store: Store,
        *,
        keep_content: bool = True,
        keep_log_content: bool = False,
        max_request_bytes: int = MAX_REQUEST_BYTES,
        max_backlog: int = MAX_BACKLOG_SPANS,
    ) -> None:
        self.max_request_bytes, self.upload_quota = max_request_bytes, UploadQuota(max_request_bytes)
        self._store, self._max_backlog = store, max_backlog
        self._new_batch = partial(Batch, keep_content, keep_log_content)
        self._backlog = 0
        # Decoding holds the interpreter anyway, so more requests at once would only take more memory.
        self._intake_threads = ThreadPoolExecutor(2, thread_name_prefix="spanledger-intake")
        self._has_work, self._stopping = threading.Event(), threading.Event()
        self._worker = threading.Thread(target=self._settle_in_background, name="spanledger-settler", daemon=True)

    def start(self) -> None:
        self._worker.start()

    def stop(self) -> None:
        """Call this once no request is under way. The next reader settles whatever is not settled now."""
        self._stopping.set()
        self._has_work.set()
        self._worker.join(timeout=20)

    async def export_in_turn(self, decode: Callable[[], list[SpanData]], signal: Signal) -> Message:
        """Wait for a free thread and run `export` on it. While the request waits, it holds no thread."""
        job = self._intake_threads.submit(self.export, decode, signal)
        answer = asyncio.wrap_future(job)
        await asyncio.wait([answer], timeout=TURN_WAIT_S)
        if job.cancel():
            raise StoreBusy(_BEHIND)
        return await answer

    def export(self, decode: Callable[[], list[SpanData]], signal: Signal = TRACES) -> Message:
        """Store the spans, and return once they are committed. Raises `decode`'s BadInput, or StoreUnavailable."""
        if self._is_behind():
            raise StoreBusy(_BEHIND)
        try:
            spans = decode()
        except BadInput as error:
            logger.warning("Refused a request: %r", str(error))
            # The traceback holds all that was decoded, and would stay until the next collection of cycles.
            error.__context__ = None
            raise error.with_traceback(None) from None
        batch = self._new_batch().read(spans)
        self._store.counters.add(attempted=batch.spans)
        try:
            self._store.append(batch)
        except Exception as error:
            self._store.counters.add(failed=batch.spans)
            is_foreseen = isinstance(error, LedgerError)
            logger.warning("Refused %d %s for now: %s", len(spans), signal.items, error, exc_info=not is_foreseen)
            raise StoreUnavailable("The ledger's database is unavailable. Send this again.") from error
        if batch.facts:
            self._backlog += len(batch.facts)
            self._has_work.set()
        if batch.rejected:
            logger.warning("Rejected %d of %d %s: %s", batch.rejected, len(spans), signal.items, batch.rejection)
        return signal.response(batch.rejected, batch.rejection)

    def _is_behind(self) -> bool:
        """True if too many spans are unsettled. The database is asked only once `_backlog`, an upper bound, says so."""
        if self._backlog > self._max_backlog:
            self._has_work.set()
            try:
                self._backlog = self._store.backlog()
            except LedgerError:
                return True
        return self._backlog > self._max_backlog

    def _let_spans_gather(self) -> bool:
        """Wait for more spans before settling, and longer for a busy sender. Returns True if the server is stopping."""
        for _ in range(_DELAYS_WHEN_BUSY):
            if self._stopping.wait(SETTLE_DELAY_S) or self._backlog not in _BUSY_BACKLOG:
                break
        return self._stopping.is_set()

    def _settle_in_background(self) -> None:
        next_chores, failing, finished = 0.0, False, True
        while True:
            self._has_work.wait(IDLE_CHECK_S if finished else SETTLE_DELAY_S)
            stopping = self._let_spans_gather()
            self._has_work.clear()
            try:
                urgent = stopping or self._backlog > self._max_backlog // 2
                finished = self._store.settle_backlog(unhurried=not urgent)
                self._backlog = self._store.backlog()
                if time.monotonic() > next_chores:
                    self._store.run_upkeep()
                    next_chores = time.monotonic() + CHORES_INTERVAL_S
                failing = False
            except Exception as error:
                if not failing and not isinstance(error, StoreBusy):
                    logger.warning("Cannot settle for now: %s", error, exc_info=not isinstance(error, LedgerError))
                    failing = True
            if stopping:
                return
