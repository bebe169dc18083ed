"""`run` and `session`, which label the spans in them and are no span's parent."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Span

from spanledger.instrumentation._block import Block, describe, known, make_current
from spanledger.instrumentation._runtime import current_scope, harmless, runtime
from spanledger.instrumentation._stays import Level
from spanledger.instrumentation._tasks import status_after
from spanledger.instrumentation._writer import flush_if_worker_process
from spanledger.ledger import attributes as names
from spanledger.ledger.errors import BadInput
from spanledger.ledger.text import label


@dataclass(frozen=True)
class Run:
    run_id: str


def run(id: object, *, default_diagnostic_code: str | None = None) -> Block[Run]:
    """A batch of tasks. Its start and end are recorded, so one that crashed does not look finished.

    `default_diagnostic_code` replaces `task_failed` in its tasks.
    """
    run_id = _required(id, "run")

    @contextmanager
    def enter() -> Iterator[Run]:
        outer = current_scope.get()
        code = default_diagnostic_code or outer.default_diagnostic_code
        identity = {names.RUN_ID: run_id, names.RUN_EXECUTION_ID: os.urandom(8).hex()}
        start = emit_marker("run_start", identity)
        status, message = "completed", None
        try:
            make_current(replace(outer, stamps={**outer.stamps, names.RUN_ID: run_id}, default_diagnostic_code=code))
            runtime.open_runs.append(run_id)
            yield Run(run_id)
        except BaseException as error:
            if (status := status_after(error)) != "completed":
                message = ": ".join(filter(None, (type(error).__name__, describe(error))))
            raise
        finally:
            runtime.open_runs.remove(run_id)
            # One trace for both markers, so that a sampler keeps both or neither.
            emit_marker("run_end", {**identity, names.RUN_STATUS: status, names.RUN_ERROR_MESSAGE: message}, start)
            flush_if_worker_process()

    return Block(Level.RUN, enter)


def session(id: object, *, tool_invocation_mode: str | None = None) -> Block[None]:
    """A conversation, whose tasks are its turns. Where sessions nest, the outermost wins."""
    stamps = known(
        {names.SESSION_ID: _required(id, "session"), names.TOOL_INVOCATION_MODE: label(tool_invocation_mode)}
    )

    @contextmanager
    def enter() -> Iterator[None]:
        outer = current_scope.get()
        make_current(replace(outer, stamps={**stamps, **outer.stamps}))
        yield

    return Block(Level.SESSION, enter)


def emit_marker(kind: str, attributes: dict[str, Any], after: Span | None = None) -> Span:
    """A short span that carries news over OTLP and gives no usage row."""
    span: Span = trace.INVALID_SPAN
    with harmless("recording a marker"):
        parent = trace.set_span_in_context(after or trace.INVALID_SPAN, Context())
        span = runtime.tracer.start_span(
            f"spanledger.{kind}", parent, attributes={names.MARKER: kind, **known(attributes)}
        )
        span.end()
    return span


def _required(given: object, what: str) -> str:
    if callable(given) or given is None or not (text := label(str(given))):
        raise BadInput(f'A {what} needs an id, as in {what}("my-{what}").')
    return text
