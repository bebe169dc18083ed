"""What runs in the agent's process. Importing it loads no web framework and needs no LangChain."""

from spanledger.instrumentation._calls import ModelCall, ToolCall, model_call, tool_call
from spanledger.instrumentation._frames import record_subagent
from spanledger.instrumentation._instrument import Tracing, instrument
from spanledger.instrumentation._processor import UsageSpanProcessor
from spanledger.instrumentation._runs import Run, run, session
from spanledger.instrumentation._tasks import Task, task
from spanledger.ledger import extract_full_trace_from_state
from spanledger.ledger.counters import Counters

__all__ = [
    "Counters",
    "ModelCall",
    "Run",
    "Task",
    "ToolCall",
    "Tracing",
    "UsageSpanProcessor",
    "extract_full_trace_from_state",
    "instrument",
    "model_call",
    "record_subagent",
    "run",
    "session",
    "task",
    "tool_call",
]
