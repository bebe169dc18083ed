"""Calling `on_round` on a thread of its own, so that it can hold up neither the agent nor the writer."""

import queue
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

from spanledger.instrumentation._shared.faults import logger
from spanledger.instrumentation._shared.runtime import keep_latest
from spanledger.ledger.reports.sessions import round_changes
from spanledger.ledger.store import Store

OnRound = Callable[[dict[str, Any]], object]

_MAX_WAITING_ROUNDS = 10_000
_MAX_TRACES = 10_000
MAX_OTHERS_ROUNDS = 1_000


class RoundListener:
    def __init__(self, callback: OnRound) -> None:
        self._callback = callback
        self.reset_cursor()
        self._own_traces: OrderedDict[bytes, None] = OrderedDict()
        self._waiting: queue.Queue[dict[str, Any] | None] = queue.Queue(_MAX_WAITING_ROUNDS)
        self._warned: set[str] = set()
        self._thread = threading.Thread(target=self._deliver, name="spanledger-rounds", daemon=True)
        self._thread.start()

    def reset_cursor(self) -> None:
        """Forget how far the rounds have been read, as is needed when the database is replaced."""
        self._cursor: int | None = None
        self._is_caught_up = True

    def watch(self, store: Store, trace_ids: Iterable[bytes]) -> None:
        """Follow the rounds of these traces. Call it before their spans are stored."""
        if self._is_caught_up:
            with store.reading(settle_first=False) as snapshot:
                latest = snapshot.rounds.latest_cursor()
            # What came since is other processes' work. It may correct a round of ours, but is not worth a long read.
            if self._cursor is None or latest - self._cursor > MAX_OTHERS_ROUNDS:
                self._cursor = latest
            self._is_caught_up = False
        for trace_id in trace_ids:
            keep_latest(self._own_traces, trace_id, None, _MAX_TRACES)

    def collect(self, store: Store) -> None:
        """Queue the followed rounds that have changed since the last call."""
        if self._cursor is None:
            return
        with store.reading(settle_first=False) as snapshot:
            changes = round_changes(snapshot, None, self._cursor)
        self._cursor, self._is_caught_up = changes.cursor, True
        for message, trace_id in zip(changes.messages, changes.trace_ids, strict=True):
            if trace_id in self._own_traces:
                self._put(message)

    def wait(self, timeout_s: float) -> None:
        if threading.current_thread() is not self._thread:
            with self._waiting.all_tasks_done:
                self._waiting.all_tasks_done.wait_for(lambda: not self._waiting.unfinished_tasks, timeout_s)

    def stop(self) -> None:
        self._put(None)

    def _put(self, message: dict[str, Any] | None) -> None:
        try:
            self._waiting.put_nowait(message)
        except queue.Full:
            self._warn_once("on_round is too slow, so it misses rounds. The ledger has them all.")

    def _deliver(self) -> None:
        while (message := self._waiting.get()) is not None:
            try:
                self._callback(message)
            except BaseException as error:
                self._warn_once("on_round raised an exception. It will still be called.", error)
            self._waiting.task_done()
        self._waiting.task_done()

    def _warn_once(self, warning: str, error: BaseException | None = None) -> None:
        if warning not in self._warned:
            self._warned.add(warning)
            logger.warning(warning, exc_info=error)
