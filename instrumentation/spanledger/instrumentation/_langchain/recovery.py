"""`with_retry` and `with_fallbacks` cannot recover from a budget's stop, and must not delay or hide it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from spanledger.instrumentation._scopes.budgets import BudgetExceeded, check_budgets
from spanledger.instrumentation._shared import patches
from spanledger.instrumentation._shared.scope import current_scope

_RETRY = "langchain_core.runnables.retry:RunnableRetry"
_FALLBACKS = "langchain_core.runnables:RunnableWithFallbacks"


def let_stops_through() -> None:
    waits = "with_retry waits between attempts that a budget stops"
    patches.wrap(f"{_RETRY}._sync_retrying", _retrying, without_it=waits)
    patches.wrap(f"{_RETRY}._async_retrying", _retrying, without_it=waits)
    hides = "with_fallbacks raises the first model's error where a budget stopped the next"
    patches.wrap(f"{_FALLBACKS}.invoke", patches.inside(_preferring_a_stop), without_it=hides)
    patches.wrap(f"{_FALLBACKS}.ainvoke", patches.inside(_preferring_a_stop, is_async=True), without_it=hides)


def _retrying(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    retrying = wrapped(*args, **kwargs)
    would_retry = retrying.retry
    retrying.retry = lambda state: not isinstance(state.outcome.exception(), BudgetExceeded) and would_retry(state)
    return retrying


@contextmanager
def _preferring_a_stop(*_: object) -> Iterator[None]:
    """When all fallbacks fail, LangChain raises the first one's error."""
    budgets = current_scope.get().budgets
    stopped = [budget.spend.stopped_requests for budget in budgets]
    try:
        yield
    except Exception as error:
        if not isinstance(error, BudgetExceeded) and stopped != [budget.spend.stopped_requests for budget in budgets]:
            check_budgets()
        raise
