"""What differs between asyncio and trio. anyio runs on one of the two."""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress


def current_async_task() -> object | None:
    loop = asyncio._get_running_loop()
    return (loop and asyncio.current_task(loop)) or _current_trio_task()


def _current_trio_task() -> object | None:
    with suppress(KeyError, AttributeError, RuntimeError):  # trio is not imported, not yet in full, or not running
        task: object = sys.modules["trio"].lowlevel.current_task()
        return task
    return None


@asynccontextmanager
async def time_limit(seconds: float, message: str) -> AsyncIterator[None]:
    """Cancels its body when the time is up, and then raises TimeoutError."""
    if _current_trio_task() is not None:
        with sys.modules["trio"].move_on_after(seconds) as scope:
            yield
        if scope.cancelled_caught:
            raise TimeoutError(message)
        return
    try:
        async with asyncio.timeout(seconds) as deadline:
            yield
    except TimeoutError as error:
        if deadline.expired():
            error.args = (message,)
        raise


def is_cancellation(error: object) -> bool:
    """A nursery of trio's raises its tasks' cancellations as a group."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_cancellation, error.exceptions))
    return isinstance(error, (asyncio.CancelledError, getattr(sys.modules.get("trio"), "Cancelled", ())))
