"""A span for each tool call that a model asked for and got the result of, unless another producer has reported it."""

import re
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace
from opentelemetry import trace
from opentelemetry.context import Context

from spanledger.instrumentation._requests.turns import Ask, Result, TaskKey, Turn, asking
from spanledger.instrumentation._shared.runtime import runtime
from spanledger.instrumentation._shared.span_attributes import without_none
from spanledger.instrumentation._shared.span_text import passing_content_to_ledger
from spanledger.ledger import attributes as names
from spanledger.ledger.dialects.producers import meter
from spanledger.ledger.dialects.producers.conventions import OPERATION
from spanledger.ledger.facts import ToolCallFact
from spanledger.ledger.spans import Content, Message

_MAX_REPORTS = 2_048
_WORDS = re.compile(r"[^\W_]+").findall
_LABELS = (
    *(names.RUN_ID, names.SESSION_ID, names.TOOL_INVOCATION_MODE, names.TAG_PREFIX, names.USER_ID, names.NESTING),
    *("spanledger.task.", "gen_ai.conversation.id"),
)


@dataclass(slots=True, eq=False)
class _Report:
    """Another producer's span of a tool call."""

    id: str | None
    name: str
    task: TaskKey
    ended_ns: int


_reports: deque[_Report] = deque(maxlen=_MAX_REPORTS)


def note_report(tool: ToolCallFact, task: TaskKey) -> None:
    _reports.append(_Report(tool.call_id, _plain(tool.name), task, time.monotonic_ns()))


def forget_reports() -> None:
    _reports.clear()


def record_results(turn: Turn, results: list[Message], task: TaskKey, span: trace.Span, sent_ns: int) -> list[Message]:
    """Gives a span to each of these results that `turn` asked for. Returns those that the task need not be told of.

    `span` is that of the request which carries them.
    """
    asked = [(ask, result) for result in results if (ask := _take_ask(turn, result))]
    turn.results += tuple(Result(ask.name, len(one.text or ""), hash((*ask[1:], one.text))) for ask, one in asked)
    unreported = _without_reported(asked, turn, task) if _reports else asked
    attributes, is_same_task = getattr(span, "attributes", {}), turn.task == task
    labels = {name: attributes[name] for name in attributes if name.startswith(_LABELS)}
    if not is_same_task:  # the task that asked may have been erased, so the span says nothing of whose it is
        labels = {names.TASK_INHERITED: True, names.PARENT_UNRECORDED: True}
    for order, (ask, result) in enumerate(unreported):
        start_ns = turn.answered_ns + order  # a nanosecond keeps parallel calls in their order
        told = result if is_same_task else replace(result, text=None, chars=len(result.text or ""))
        _emit(turn, ask, told, labels, start_ns, max(sent_ns, start_ns))
    return [result for _, result in unreported] if is_same_task else []


def is_asked_for(turn: Turn, result: Message) -> bool:
    return _ask_for(turn, result) is not None


def _ask_for(turn: Turn, result: Message) -> Ask | None:
    """Gemini's and Ollama's calls may have no id, and a framework may then make one up for the result."""
    asks, call_id = turn.open_asks[:], result.tool_call_id
    by_name = (ask for ask in asks if result.name in (ask.name, None) and not (ask.id and call_id))
    return next((ask for ask in asks if call_id and ask.id == call_id), None) or next(by_name, None)


def _take_ask(turn: Turn, result: Message) -> Ask | None:
    if ask := _ask_for(turn, result):
        with suppress(ValueError):  # another thread has sent the same result
            turn.open_asks.remove(ask)
            result.name = ask.name
            return ask
    return None


def _without_reported(asked: list[tuple[Ask, Message]], turn: Turn, task: TaskKey) -> list[tuple[Ask, Message]]:
    """Each report stands for one call. The strongest evidence goes first, so that weaker cannot take a report away."""
    since = [one for one in _reports.copy() if one.ended_ns >= turn.began_ns]
    # Where no task is declared, a tool's span may be a trace of its own, like each request's.
    near = [one for one in since if one.task in (turn.task, task) or not (one.task.task_id or task.task_id)]
    in_no_task = [one for one in since if not one.task.task_id]
    for fits, reports in ((_has_its_id, near + in_no_task), (_has_its_name, near), (_has_a_like_name, near)):
        left = []
        for ask, result in asked:
            if report := next((one for one in reports if fits(one, ask, result) and _claim(one)), None):
                result.tool_call_id = report.id or result.tool_call_id  # by which the ledger finds the tool's step
                result.name = None if fits is _has_a_like_name else result.name
            else:
                left.append((ask, result))
        asked = left
    return asked


def _has_its_id(report: _Report, ask: Ask, result: Message) -> bool:
    return report.id is not None and report.id in (ask.id, result.tool_call_id)


def _has_its_name(report: _Report, ask: Ask, _: Message) -> bool:
    return report.name.replace(" ", "") == _plain(ask.name).replace(" ", "") and not asking.find(report.id)


def _has_a_like_name(report: _Report, ask: Ask, _: Message) -> bool:
    """A producer may add a server's prefix to a tool's name, or a word such as "tool"."""
    shorter, longer = sorted((report.name, _plain(ask.name)), key=len)
    return (longer.startswith(f"{shorter} ") or longer.endswith(f" {shorter}")) and not asking.find(report.id)


def _claim(report: _Report) -> bool:
    with suppress(ValueError, IndexError):
        _reports.remove(report)
        return True
    return False


def _plain(name: str | None) -> str:
    return " ".join(_WORDS(name or "")).lower()


def _emit(turn: Turn, ask: Ask, result: Message, labels: dict[str, Any], start_ns: int, end_ns: int) -> None:
    attributes = {
        **labels,
        OPERATION: "execute_tool",
        "gen_ai.tool.name": ask.name,
        "gen_ai.tool.call.id": ask.id or result.tool_call_id,
        "gen_ai.tool.type": "function",
        "gen_ai.tool.call.result": result.text if runtime.export_content else None,
        "error.type": "ToolError" if result.failed else None,
        meter.INFERRED: True,
        meter.THREAD: turn.thread,
        meter.RESULT_CHARS: result.chars or len(result.text or ""),
    }
    parent = (turn.unenclosed and turn.unenclosed.reporter) or turn.model_span
    span = runtime.tracer_for(meter.SCOPE).start_span(
        f"execute_tool {ask.name or ''}".strip(),
        trace.set_span_in_context(trace.NonRecordingSpan(parent), Context()),
        attributes=without_none(attributes),
        start_time=start_ns,
    )
    if result.failed:
        span.set_status(trace.StatusCode.ERROR)
    with passing_content_to_ledger(span, Content(result=result) if runtime.keeps_content else None):
        span.end(end_ns)
