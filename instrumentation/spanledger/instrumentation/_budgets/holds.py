"""Holds: a request in flight keeps its probable cost back from its budgets, and those that no longer fit wait.

A request waits only for holds that can end without it. That rules out its caller's own, and a stream that nobody reads.
"""

import asyncio
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from functools import partial

from spanledger.instrumentation._budgets.stops import budgets_here, stop_for
from spanledger.instrumentation._shared.faults import contain_faults
from spanledger.instrumentation._shared.runtime import current_trio_task
from spanledger.instrumentation._shared.scope import current_scope
from spanledger.instrumentation._shared.spend import NANOS_PER_USD, Budget, RunningSpend, spending

LONGEST_WAIT_S = 60.0
UNREAD_AFTER_S = 2.0
_LOST_AFTER_S = 900.0  # longer than the SDKs' own timeouts
_FIRST_LOOKS_EVERY_S, _OTHERS_LOOK_EVERY_S = 0.25, 2.0
_TRIO_LOOKS_EVERY_S = 0.05
# Hardly any request costs as much. While a budget has this for every hold, none needs to be measured.
AMPLE = _AMPLE_NANOS, _AMPLE_TOKENS = 20 * NANOS_PER_USD, 1_000_000

Measure = Callable[[], tuple[int, int]]
"""Estimates the nano-dollars and the tokens of a request."""

_placed: set["Hold"] = set()
_queues: dict[RunningSpend, dict["_Waiter", None]] = {}


class Hold:
    def __init__(self, model: str | None, measure: Measure) -> None:
        self._model = model
        self._measure: Measure | None = measure
        self._nanos = self._tokens = 0
        self._spends: list[RunningSpend] = []
        self.pay_so_far: Callable[[bool], None] | None = None
        """Charges a stream that a request cannot wait for. It is told whether the stream lies unread."""
        self._caller, self._has_reader, self._moves_until = _caller(), False, time.monotonic() + _LOST_AFTER_S

    def awaits_data(self) -> None:
        if not self._has_reader:  # a stream may be handed on before it is read, but seldom after
            self._caller, self._has_reader = _caller(), True
        self._moves_until = time.monotonic() + _LOST_AFTER_S

    def awaits_reader(self) -> None:
        self._moves_until = time.monotonic() + UNREAD_AFTER_S

    def release(self) -> None:
        """Call it once the request has been charged."""
        with spending.lock:
            _placed.discard(self)
            spends, self._spends, self._measure, self.pay_so_far = self._spends, [], None, None
            for spend in spends:
                spend.holds.discard(self)
                spend.hold_ended_at = time.monotonic()
                _wake_first(spend)

    def place(self, *, may_wait: bool) -> None:
        """Raises BudgetExceeded if a budget is used up, before or after a wait. An event loop's thread never waits."""
        if self._try(None, may_wait=may_wait and isinstance(self._caller[0], int)):
            return
        woken: queue.SimpleQueue[None] = queue.SimpleQueue()  # which is safe to use from the garbage collector
        with closing(self._pauses(partial(woken.put, None))) as pauses:
            for pause_s in pauses:
                with suppress(queue.Empty):
                    woken.get(timeout=pause_s)

    async def place_async(self, *, may_wait: bool) -> None:
        if self._try(None, may_wait=may_wait and not isinstance(self._caller[0], int)):
            return
        if current_trio_task():
            with closing(self._pauses(bool)) as pauses:
                for _ in pauses:
                    await sys.modules["trio"].sleep(_TRIO_LOOKS_EVERY_S)
            return
        woken = asyncio.Event()
        with closing(self._pauses(partial(asyncio.get_running_loop().call_soon_threadsafe, woken.set))) as pauses:
            for pause_s in pauses:
                with suppress(TimeoutError):
                    async with asyncio.timeout(pause_s):
                        await woken.wait()
                woken.clear()

    def _pauses(self, wake: Callable[[], object]) -> Generator[float]:
        """Tries again after each pause, until the hold is placed. Only a queue's first is woken, and wakes the next."""
        waiter = _Waiter(wake)
        try:
            while not self._try(waiter, may_wait=waiter.patience_s > 0):
                pause_s = _FIRST_LOOKS_EVERY_S if waiter.is_first else _OTHERS_LOOK_EVERY_S
                yield max(min(pause_s, waiter.patience_s), 0)
        finally:
            waiter.queue_for(None)

    def _try(self, waiter: "_Waiter | None", *, may_wait: bool) -> bool:
        while True:
            with spending.lock:
                budgets, chores = budgets_here(self._model), set[Callable[[], None]]()
                if not (used_up := [one for one in budgets if one.is_used_up()]):
                    full = [one.spend for one in budgets if one.spend.holds and self._is_full(one, chores)]
                    if _queues and not (waiter and waiter.spend):
                        full += [one.spend for one in budgets if self._must_queue_for(one.spend)]
                    if not chores:
                        if full and may_wait:
                            if waiter:
                                waiter.queue_for(full[0])
                            return False
                        self._hold(budgets)
                        return True
            if used_up:
                raise stop_for(used_up)
            for chore in chores:  # these take a while, and so are done without the lock
                chore()

    def _must_queue_for(self, spend: RunningSpend) -> bool:
        """A new request goes behind those that wait, unless they may be waiting for its caller."""
        return spend in _queues and all(hold._caller != self._caller for hold in spend.holds)

    def _is_full(self, budget: Budget, chores: set[Callable[[], None]]) -> bool:
        """Whether the holds that are worth waiting for take all that is left. It is so only once `chores` are done."""
        holds: list[Hold] = list(budget.spend.holds)
        if not budget.is_used_up(len(holds) * _AMPLE_NANOS, len(holds) * _AMPLE_TOKENS):
            return False
        now, nanos, tokens = time.monotonic(), 0, 0
        for hold in holds:
            if hold._caller == self._caller or hold._moves_until < now:
                chores.update([partial(hold._pay_once, hold._caller != self._caller)] if hold.pay_so_far else ())
            elif hold._measure:
                chores.add(hold._take_measure)
            else:
                nanos, tokens = nanos + hold._nanos, tokens + hold._tokens
        return budget.is_used_up(nanos, tokens)

    def _hold(self, budgets: list[Budget]) -> None:
        self._spends = [budget.spend for budget in budgets]
        for spend in self._spends:
            spend.holds.add(self)
        _placed.add(self)

    def _take_measure(self) -> None:
        with contain_faults("estimating a request"):
            if measure := self._measure:
                self._nanos, self._tokens = measure()
        self._measure = None

    def _pay_once(self, is_unread: bool) -> None:
        if pay := self.pay_so_far:
            pay(is_unread)
        self.pay_so_far = None


class _Waiter:
    def __init__(self, wake: Callable[[], object]) -> None:
        self.wake, self._began = wake, time.monotonic()
        self.spend: RunningSpend | None = None

    @property
    def patience_s(self) -> float:
        """It begins anew when a hold ends. Filling a budget takes several waves, and all that wait would go at once."""
        return max(self._began, self.spend.hold_ended_at if self.spend else 0) + LONGEST_WAIT_S - time.monotonic()

    @property
    def is_first(self) -> bool:
        with spending.lock:
            return self.spend is not None and next(iter(_queues.get(self.spend, ())), None) is self

    def queue_for(self, spend: RunningSpend | None) -> None:
        with spending.lock:
            before, self.spend = self.spend, spend
            if spend is before:
                return
            if spend:
                _queues.setdefault(spend, {})[self] = None
            if before and before in _queues:
                _queues[before].pop(self, None)
                if not _queues[before]:
                    del _queues[before]
                _wake_first(before)


def _wake_first(spend: RunningSpend) -> None:
    if first := next(iter(_queues.get(spend, ())), None):
        with suppress(RuntimeError):  # its event loop has been closed
            first.wake()


def _caller() -> tuple[object, object]:
    """The event loop's current task or else the thread's id, with the outermost block, as a pool's thread has many."""
    outermost = current_scope.get().budgets[:1]
    if loop := asyncio._get_running_loop():
        return asyncio.current_task(loop) or loop, outermost
    return current_trio_task() or threading.get_ident(), outermost


def _drop_parents_holds() -> None:
    _queues.clear()
    for hold in list(_placed):
        hold.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_parents_holds)
