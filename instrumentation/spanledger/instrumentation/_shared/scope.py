"""What a block has spent, and may spend."""

import os
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from spanledger.ledger import attributes as names

# JOINED What a block has spent, and may spend.


@dataclass(eq=False)
class Spend:
    cost_nanos: int = 0
    tokens: int = 0
    stopped_requests: int = 0


class Limits(NamedTuple):
    """Infinite where none is set."""

    owner: str
    """As an error names it."""
    cost_nanos: float
    tokens: float


class Budget(NamedTuple):
    limits: Limits
    spend: Spend


# JOINED When a task ends: once its block is left and the work that it handed on is over.


End = Callable[[BaseException | None], None]
"""It is given the first error of the work that was handed on."""


class TaskLifetime:
    """It takes no lock, since the garbage collector may release a hold at any point. Each step is atomic."""

    def __init__(self) -> None:
        self._holds: set[object] = set()
        self._errors: list[BaseException] = []
        self._end: list[End] = []

    def hold(self, holder: object) -> None:
        self._holds.add(holder)

    def release(self, holder: object, error: BaseException | None = None) -> None:
        if error is not None:
            self._errors.append(error)
        self._holds.discard(holder)
        if not self._holds:
            self._end_once()

    def leave_block(self, end: End, *, raised: bool) -> None:
        """After an exception the work that was handed on may never run, so the task does not wait for it."""
        self._end.append(end)
        if raised or not self._holds:
            self._end_once()

    def _end_once(self) -> None:
        try:
            end = self._end.pop()
        except IndexError:
            return
        errors, self._errors = self._errors, []
        end(errors[0] if errors else None)


# JOINED The run, session and task that the current code works for.


@dataclass(eq=False)
class OpenTask:
    labels: dict[str, str]
    trace_id: int = 0
    task_id: str = ""
    open_spans: dict[int, Any] = field(default_factory=dict)
    ended: bool = False
    lifetime: TaskLifetime = field(default_factory=TaskLifetime)


@dataclass(frozen=True)
class Scope:
    labels: Mapping[str, str] = field(default_factory=dict)
    """The run's and the session's attributes, with their tags and the user."""
    default_diagnostic_code: str | None = None
    task: OpenTask | None = None
    budgets: tuple[Budget, ...] = ()
    """One for each open run, session and task, outermost first."""
    block: Any = None
    """The innermost `OpenBlock`, which only `_scopes` looks into."""


# Not in the OpenTelemetry context, which instrumentors can leave in disorder.
current_scope: ContextVar[Scope] = ContextVar("spanledger_scope", default=Scope())  # noqa: B039 (it is frozen)


def labels_of(scope: Scope) -> Mapping[str, str]:
    if names.RUN_ID not in scope.labels and (run_id := os.environ.get("SPANLEDGER_RUN")):
        return {**scope.labels, names.RUN_ID: run_id}
    return scope.labels
