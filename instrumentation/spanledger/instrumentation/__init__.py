"""The part of spanledger that runs in the agent's process. It loads no web framework and needs no LangChain."""

from spanledger.instrumentation._budgets.balances import Balance, balance
from spanledger.instrumentation._budgets.stops import BudgetExceeded
from spanledger.instrumentation._export.processor import UsageSpanProcessor
from spanledger.instrumentation._scopes.calls import ModelCall, ToolCall, model_call, tool_call
from spanledger.instrumentation._scopes.runs import Run, Session, record_subagent, run, session
from spanledger.instrumentation._scopes.tasks import Task, task
from spanledger.instrumentation._setup.instrument import Tracing, instrument
from spanledger.ledger import extract_full_trace_from_state
from spanledger.ledger.counters import Counters

__all__ = [
    "Balance",
    "BudgetExceeded",
    "Counters",
    "ModelCall",
    "Run",
    "Session",
    "Task",
    "ToolCall",
    "Tracing",
    "UsageSpanProcessor",
    "balance",
    "extract_full_trace_from_state",
    "instrument",
    "model_call",
    "record_subagent",
    "run",
    "session",
    "task",
    "tool_call",
]
