"""The tools of a run or a task, with an estimate of what their results cost. docs/ask/reports.md explains it."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby

from spanledger.ledger.models import ToolReport, ToolUsage
from spanledger.ledger.reports.runs import read_runs
from spanledger.ledger.store import Snapshot, ThreadCall

TOOL_COST_METHOD = (
    "An estimate. The growth of an agent's input between two steps, less the earlier step's visible output, is shared"
    " among the tools that ran between them by the length of their results. Each later step of that agent sends those"
    " tokens again, at its own average input price."
)


def tool_report(snapshot: Snapshot, run_id: str) -> ToolReport:
    items, (run,) = tools_of(snapshot.calls.in_threads_of_run(run_id)), read_runs(snapshot, [run_id])
    return ToolReport(run_id=run_id, items=items, complete=run["complete"], method=TOOL_COST_METHOD)


def tools_of(calls: Iterable[ThreadCall]) -> list[ToolUsage]:
    """Each tool's usage, the most expensive first. The calls must come task by task, and each task's in order."""
    tools: dict[str | None, _ToolTally] = defaultdict(_ToolTally)
    for _, of_task in groupby(calls, lambda call: call.task):
        threads: dict[int | None, _Thread] = defaultdict(_Thread)
        for call in of_task:
            if call.is_tool:
                tools[call.name].latencies[call.elapsed_ms] += 1
                tools[call.name].errors += call.status == "failed"
                tools[call.name].inferred += call.inferred
                threads[call.thread].waiting.append((call.name, call.result_chars))
            elif call.status == "answered" and call.call_kind not in ("embedding", "argument_fallback"):
                threads[call.thread].step(call, tools)
    items = [_tool_usage(name, tool) for name, tool in tools.items()]
    return sorted(items, key=lambda item: (-(item.estimated_input_tokens or 0), -item.call_count, item.name or ""))


@dataclass
class _ToolTally:
    latencies: Counter[int] = field(default_factory=Counter)
    errors: int = 0
    inferred: int = 0
    added: float | None = None
    sent: float = 0
    nanos: float | None = None


@dataclass
class _Thread:
    """One agent's conversation, which shares the growth of its input among the tools that ran between two steps."""

    last_input: int | None = None
    last_visible_output: int = 0
    waiting: list[tuple[str | None, int | None]] = field(default_factory=list)
    """The name and the length of each tool result since the last step."""
    carried: dict[str | None, float] = field(default_factory=lambda: defaultdict(float))
    """The tokens of each tool that every later step sends again."""

    def step(self, call: ThreadCall, tools: dict[str | None, _ToolTally]) -> None:
        if call.input_tokens is not None and self.last_input is not None:
            if call.input_tokens < self.last_input:
                self.carried.clear()  # the history was trimmed, and we cannot tell what stayed
            else:
                self._share(max(call.input_tokens - self.last_input - self.last_visible_output, 0), tools)
        for name, tokens in self.carried.items() if call.input_tokens else ():
            tool = tools[name]
            tool.sent += tokens
            if call.input_cost_nanos is not None and call.input_tokens:
                tool.nanos = (tool.nanos or 0) + tokens * call.input_cost_nanos / call.input_tokens
        self.waiting.clear()
        self.last_input = call.input_tokens
        self.last_visible_output = (call.output_tokens or 0) - (call.reasoning_tokens or 0)

    def _share(self, growth: int, tools: dict[str | None, _ToolTally]) -> None:
        known = [chars for _, chars in self.waiting if chars]
        weights = [chars or (sum(known) / len(known) if known else 1) for _, chars in self.waiting]
        whole = sum(weights)
        for (name, _), weight in zip(self.waiting, weights, strict=True):
            self.carried[name] += growth * weight / whole
            tools[name].added = (tools[name].added or 0) + growth * weight / whole


def _tool_usage(name: str | None, tool: _ToolTally) -> ToolUsage:
    latencies = sorted(tool.latencies.elements())
    return ToolUsage(
        name=name,
        call_count=len(latencies),
        error_count=tool.errors,
        inferred_count=tool.inferred,
        avg_latency_ms=sum(latencies) / len(latencies),
        p95_latency_ms=latencies[math.ceil(0.95 * len(latencies)) - 1],
        max_latency_ms=latencies[-1],
        estimated_result_tokens=None if tool.added is None else round(tool.added),
        estimated_input_tokens=None if tool.added is None else round(tool.sent),
        estimated_cost_usd=None if tool.nanos is None else round(tool.nanos) / 1e9,
    )
