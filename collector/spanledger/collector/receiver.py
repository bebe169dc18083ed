"""What both transports hand their requests to: it stores spans, settles them afterwards and pushes back."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from spanledger.collector.bodies import Spool
from spanledger.collector.limits import MAX_REQUEST_BYTES
from spanledger.ledger.dialects.reading import Batch
from spanledger.ledger.errors import BadInput, LedgerError, StoreBusy, StoreUnavailable
from spanledger.ledger.spans import SpanData
from spanledger.ledger.store import Store

logger = logging.getLogger("spanledger")

RETRY_AFTER_S = 1  # Python's exporter drops a batch at once if told to wait beyond its deadline
MAX_BACKLOG_SPANS = 50_000
SETTLE_DELAY_S = 0.25  # lets the rest of a trace arrive, and makes commits fewer
BUSY_SPANS = range(500, 12_500)  # a backlog that shows a busy sender, and is cheaper to settle once it has grown
BUSY_DELAYS = 3
IDLE_CHECK_S = 2.0  # for what other processes left unsettled
CHORES_INTERVAL_S = 600.0
TURN_WAIT_S = 8.0

_BEHIND = "The ledger is working through a backlog. Send this again."


class Receiver:
    def __init__(
        self,
        store: Store,
        *,
        keep_content: bool = True,
        max_request_bytes: int = MAX_REQUEST_BYTES,
        max_backlog: int = MAX_BACKLOG_SPANS,
    ) -> None:
        self.max_request_bytes, self.spool = max_request_bytes, Spool(max_request_bytes)
        self._store, self._keep_content, self._max_backlog = store, keep_content, max_backlog
        self._backlog = 0
        # Decoding holds the interpreter anyway, so more requests at once would only take more memory.
        self._turns = ThreadPoolExecutor(2, thread_name_prefix="spanledger-intake")
        self._work, self._stopping = threading.Event(), threading.Event()
        self._worker = threading.Thread(target=self._settle_in_background, name="spanledger-settler", daemon=True)

    def start(self) -> None:
        self._worker.start()

    def stop(self) -> None:
        """Call once no request is under way. What is not settled now will be by the next reader."""
        self._stopping.set()
        self._work.set()
        self._worker.join(timeout=20)

    async def export_in_turn(self, decode: Callable[[], list[SpanData]]) -> ExportTraceServiceResponse:
        """For a request that has arrived in full. While it waits for a turn it holds no thread."""
        job = self._turns.submit(self.export, decode)
        answer = asyncio.wrap_future(job)
        await asyncio.wait([answer], timeout=TURN_WAIT_S)
        if job.cancel():
            raise StoreBusy(_BEHIND)
        return await answer

    def export(self, decode: Callable[[], list[SpanData]]) -> ExportTraceServiceResponse:
        """Returns once the spans are committed. Raises BadInput if `decode` does, and else only StoreUnavailable."""
        if self._is_behind():
            raise StoreBusy(_BEHIND)
        try:
            spans = decode()
        except BadInput as error:
            logger.warning("Refused a request: %r", str(error))
            # Its frames hold all that was decoded, and would stay until the next collection of cycles.
            error.__context__ = None
            raise error.with_traceback(None) from None
        self._store.counters.add(attempted=len(spans))
        try:
            batch = Batch(self._keep_content).read(spans)
            self._store.append(batch)
        except Exception as error:
            self._store.counters.add(failed=len(spans))
            logger.warning(
                "Refused %d spans for now: %s", len(spans), error, exc_info=not isinstance(error, LedgerError)
            )
            raise StoreUnavailable("The ledger's database is unavailable. Send this again.") from error
        self._backlog += len(spans)
        self._work.set()
        response = ExportTraceServiceResponse()
        if batch.rejected:
            logger.warning("Rejected %d of %d spans: %s", batch.rejected, len(spans), batch.rejection)
            response.partial_success.rejected_spans = batch.rejected
            response.partial_success.error_message = batch.rejection
        return response

    def _is_behind(self) -> bool:
        """`_backlog` is an upper estimate. The database is asked only when that passes the limit."""
        if self._backlog > self._max_backlog:
            self._work.set()
            try:
                self._backlog = self._store.backlog()
            except LedgerError:
                return True
        return self._backlog > self._max_backlog

    def _let_spans_gather(self) -> bool:
        """True if the server is stopping."""
        for _ in range(BUSY_DELAYS):
            if self._stopping.wait(SETTLE_DELAY_S) or self._backlog not in BUSY_SPANS:
                break
        return self._stopping.is_set()

    def _settle_in_background(self) -> None:
        next_chores, failing, finished = 0.0, False, True
        while True:
            self._work.wait(IDLE_CHECK_S if finished else SETTLE_DELAY_S)
            stopping = self._let_spans_gather()
            self._work.clear()
            try:
                urgent = stopping or self._backlog > self._max_backlog // 2
                finished = self._store.settle_backlog(unhurried=not urgent)
                self._backlog = self._store.backlog()
                if time.monotonic() > next_chores:
                    self._store.do_chores()
                    next_chores = time.monotonic() + CHORES_INTERVAL_S
                failing = False
            except Exception as error:
                if not failing and not isinstance(error, StoreBusy):
                    logger.warning("Cannot settle for now: %s", error, exc_info=not isinstance(error, LedgerError))
                    failing = True
            if stopping:
                return
