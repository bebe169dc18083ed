"""Status reports of sub-agents that run elsewhere."""

from typing import Any

from opentelemetry import context

from spanledger.instrumentation._export.writer import running_writers
from spanledger.instrumentation._scopes.open_blocks import restore_enclosing_blocks
from spanledger.instrumentation._scopes.runs import emit_marker
from spanledger.instrumentation._shared.faults import contain_faults
from spanledger.instrumentation._shared.scope import Scope, current_scope
from spanledger.instrumentation._shared.span_attributes import as_label
from spanledger.ledger import attributes as names
from spanledger.ledger.dialects.values import dig


def record_subagent(
    *,
    tool_call_id: str | None = None,
    session_id: str | None = None,
    task_id: str | None = None,
    execution_id: str | None = None,
    name: str | None = None,
    model: str | None = None,
    total_tokens: int | None = None,
    tool_use_count: int | None = None,
    duration_ms: float | None = None,
    tool_status: str | None = None,
    agent_status: str | None = None,
) -> None:
    """Update one record for each session, task, tool call and execution. It cannot raise.

    The session and the task default to those in scope. A field that a report omits keeps its value.
    """
    with contain_faults("recording a sub-agent's status report"):
        restore_enclosing_blocks()
        scope = current_scope.get()
        session = as_label(_session_in(scope) if session_id is None else session_id)
        task = as_label(scope.task and scope.task.task_id if task_id is None else task_id)
        if not (session and task and as_label(tool_call_id)):
            for writer in list(running_writers):
                writer.store.counters.add(attempted=1, skipped_no_identity=1)
            return
        ids = {"task_id": task, "tool_call_id": tool_call_id, "execution_id": execution_id}
        texts = {"name": name, "model": model, "tool_status": tool_status, "agent_status": agent_status}
        figures = {"total_tokens": total_tokens, "tool_use_count": tool_use_count, "duration_ms": duration_ms}
        fields = {names.SUBAGENT_PREFIX + key: as_label(value) for key, value in (ids | texts).items()}
        fields |= {names.SUBAGENT_PREFIX + key: _figure(value) for key, value in figures.items()}
        emit_marker("subagent", {names.SESSION_ID: session, **fields})


def _session_in(scope: Scope) -> object:
    """The LangChain instrumentor keeps a graph's thread id in the context."""
    return scope.labels.get(names.SESSION_ID) or dig(context.get_value("association_properties"), "thread_id")


def _figure(value: Any) -> Any:
    """The ledger judges it. This only makes sure that it can cross OTLP."""
    can_cross = value is None or isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**63)
    return value if can_cross else str(value)
