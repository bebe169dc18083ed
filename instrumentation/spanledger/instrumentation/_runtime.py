"""What the scopes, the glue and the processors of one process share."""

import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from opentelemetry import context, trace
from opentelemetry.trace import Span

from spanledger.ledger import attributes as names
from spanledger.ledger.spans import Content

if TYPE_CHECKING:
    from spanledger.instrumentation._stays import Stay
    from spanledger.instrumentation._writer import Writer

logger = logging.getLogger("spanledger")

SCOPE_NAME = "spanledger"


@dataclass
class Runtime:
    provider: trace.TracerProvider | None = None
    """None is the global one."""
    clock: Callable[[], float] = time.monotonic
    export_content: bool = False
    writers: "WeakSet[Writer]" = field(default_factory=WeakSet)
    handed_over: dict[int, Content] = field(default_factory=dict)
    """Messages by span id, only while that span is ending. They reach the ledger without being on the span."""
    open_runs: list[str] = field(default_factory=list)
    raise_internal_errors: bool = False

    @property
    def tracer(self) -> trace.Tracer:
        return trace.get_tracer(SCOPE_NAME, tracer_provider=self.provider)

    def exports_langchain_content(self) -> bool:
        """Unlike the instrumentor's own test, this is false unless the application has chosen otherwise."""
        chosen = os.environ.get("TRACELOOP_TRACE_CONTENT", "").lower() == "true"
        return self.export_content or chosen or bool(context.get_value("override_enable_content_tracing"))

    def milliseconds_since(self, start: float) -> int:
        return round((self.clock() - start) * 1000)


runtime = Runtime()
_reported: set[str] = set()


class harmless:
    """The one guard that keeps our faults out of the application. A class, since every span passes it thrice."""

    def __init__(self, doing: str) -> None:
        self._doing = doing

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception) or runtime.raise_internal_errors:
            return False
        if self._doing not in _reported:
            _reported.add(self._doing)
            logger.error("spanledger failed while %s. The application is not affected.", self._doing, exc_info=error)
        return True


def warn_once(message: str, *values: object) -> None:
    if message not in _reported:
        _reported.add(message)
        logger.warning(message, *values)


@contextmanager
def handing_over(span: Span, content: Content | None) -> Iterator[None]:
    """End the span inside this."""
    span_id = span.get_span_context().span_id
    if content is not None:
        runtime.handed_over[span_id] = content
    try:
        yield
    finally:
        runtime.handed_over.pop(span_id, None)


@dataclass(eq=False)
class OpenTask:
    stamps: dict[str, str]
    trace_id: int = 0
    task_id: str = ""
    open_spans: dict[int, Any] = field(default_factory=dict)
    ended: bool = False


@dataclass(frozen=True)
class Scope:
    stamps: Mapping[str, str] = field(default_factory=dict)
    """The run's and the session's attributes."""
    default_diagnostic_code: str | None = None
    task: OpenTask | None = None
    stay: "Stay | None" = None
    """The innermost block."""


# Not in the OpenTelemetry context, which instrumentors can leave in disorder.
current_scope: ContextVar[Scope] = ContextVar("spanledger_scope", default=Scope())  # noqa: B039 (it is frozen)


def scope_stamps(scope: Scope) -> Mapping[str, str]:
    if names.RUN_ID not in scope.stamps and (run_id := os.environ.get("SPANLEDGER_RUN")):
        return {**scope.stamps, names.RUN_ID: run_id}
    return scope.stamps
