"""A thread pool's workers have no context of their submitter's, which would take a batch's tasks out of their run."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial, wraps
from typing import Any

from spanledger.instrumentation._runtime import current_scope
from spanledger.instrumentation._stays import Position


@cache
def carry_scope_into_thread_pools() -> None:
    plain_submit: Any = ThreadPoolExecutor.submit

    @wraps(plain_submit)
    def submit(pool: ThreadPoolExecutor, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # A subclass may carry the context itself, or pickle the work.
        if type(pool) is ThreadPoolExecutor and current_scope.get().stay:
            function = partial(_call_at, Position.current(), function)
        return plain_submit(pool, function, *args, **kwargs)

    ThreadPoolExecutor.submit = submit  # type: ignore[method-assign, assignment]


def _call_at(submitted: Position, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    own = Position.current()
    # Outside a task, the submitter's span is the application's business.
    Position(submitted.scope, submitted.context if submitted.scope.task else own.context).make_current()
    try:
        return function(*args, **kwargs)
    finally:
        own.make_current()
