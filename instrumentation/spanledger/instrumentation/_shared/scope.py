"""The scope: the run, session and task that the current code works for, with their labels and budgets."""

import os
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from spanledger.instrumentation._shared.span_attributes import as_label, without_none
from spanledger.instrumentation._shared.spend import Budget
from spanledger.ledger import attributes as names
from spanledger.ledger.errors import BadInput
from spanledger.ledger.privacy.credentials import masked_name

_MAX_TAGS = 32  # they are put on every span, and a span holds 128 attributes

_EndTask = Callable[[BaseException | None], None]
"""Ends a task. It is given the first error of any work that outlived the task's block."""


class TaskLifetime:
    """Ends a task once its block is left and the work that outlives it, such as a streamed response, is over.

    It takes no lock, since the garbage collector may release a hold at any point. Each step is atomic.
    """

    def __init__(self) -> None:
        self._holds: set[object] = set()
        self._errors: list[BaseException] = []
        self._end: list[_EndTask] = []

    def hold(self, holder: object) -> None:
        self._holds.add(holder)

    def release(self, holder: object, error: BaseException | None = None) -> None:
        if error is not None:
            self._errors.append(error)
        self._holds.discard(holder)
        if not self._holds:
            self._end_once()

    def leave_block(self, end: _EndTask, *, raised: bool) -> None:
        """After an exception the remaining work may never run, so the task then ends without waiting for it."""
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
    """The budget of each open run, session and task, outermost first."""
    block: Any = None
    """The innermost `OpenBlock`, which only `_scopes` looks into."""


# The scope is kept out of the OpenTelemetry context, which instrumentors can leave in disorder.
current_scope: ContextVar[Scope] = ContextVar("spanledger_scope", default=Scope())  # noqa: B039 (it is frozen)


def labels_of(scope: Scope) -> Mapping[str, str]:
    """The scope's labels, with $SPANLEDGER_RUN as the run where no `run` block is open."""
    if names.RUN_ID not in scope.labels and (run_id := os.environ.get("SPANLEDGER_RUN")):
        return {**scope.labels, names.RUN_ID: run_id}
    return scope.labels


def tag_attributes(kind: str, tags: Mapping[str, object] | None, user: object = None) -> dict[str, str]:
    """A block's tags and user as span attributes. `kind` names the block in errors."""
    if tags and not hasattr(tags, "items"):
        raise BadInput(f'A {kind}\'s tags are names and values, as in tags={{"team": "search"}}, not {tags!r}.')
    if len(tags or {}) > _MAX_TAGS:
        raise BadInput(f"A {kind} can have {_MAX_TAGS} tags at most.")
    values = {name: masked_name(str(value)) for name, value in (tags or {}).items() if value is not None}
    given = {names.USER_ID: user, **{f"{names.TAG_PREFIX}{name}": value for name, value in values.items()}}
    return without_none({name: as_label(value) for name, value in given.items()})


def check_tags_together(*layers: Mapping[str, str]) -> None:
    """Raise BadInput if the blocks around one span would give it too many tags between them."""
    count = len({name for layer in layers for name in layer if name.startswith(names.TAG_PREFIX)})
    if count > _MAX_TAGS:
        raise BadInput(f"A task, its session and its run can have {_MAX_TAGS} tags between them, but have {count}.")


def labels_for_nested_tasks(outer: Mapping[str, str], task_labels: Mapping[str, str]) -> dict[str, str]:
    """The labels that a task hands down. The ledger passes on its other tags, so they take up no attributes."""
    return {**outer, **{name: value for name, value in task_labels.items() if name in outer or name == names.USER_ID}}
