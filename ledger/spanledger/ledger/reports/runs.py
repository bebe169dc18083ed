"""The reports on runs: their list, a run's summary, and its tools with an estimate of what their results cost.

A summary comes from sums over usage rows and from the markers that `run()` leaves. docs/ask/reports.md explains the
estimate for tools.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import get_args

from msgspec.structs import asdict

from spanledger.ledger.errors import BadInput, NotFound
from spanledger.ledger.models import RunKind, RunPage, RunStatus, RunSummary, ToolReport, ToolUsage
from spanledger.ledger.reports.advice import advice_for, arrivals_hint
from spanledger.ledger.reports.parameters import Paging, check_choice, from_ns, latest_plausible_time, to_ns
from spanledger.ledger.reports.totals import FieldValues, aggregate_of, totals_of
from spanledger.ledger.store import RunRecord, Snapshot, StatusSums, ThreadCall
from spanledger.ledger.sums import Sums
from spanledger.ledger.text import MAX_LABEL_CHARS, storable

_TOOL_COST_METHOD = (
    "An estimate. The growth of an agent's input between two steps, less the earlier step's visible output, is shared"
    " among the tools that ran between them by the length of their results. Each later step of that agent sends those"
    " tokens again, at its own average input price."
)


def resolve_run(snapshot: Snapshot, run_id: str | None) -> str:
    """The id of an existing run, or that of the latest if `run_id` is None. Raises NotFound."""
    if run_id is None:
        if not (latest := snapshot.runs.latest(to_ns(latest_plausible_time()))):
            raise NotFound(f"The ledger has no runs yet. {arrivals_hint(snapshot) or ''}".strip())
        return latest
    if not snapshot.runs.exists(run_id):
        raise NotFound(f"There is no run {run_id!r}.")
    return run_id


def run_page(snapshot: Snapshot, page: Paging, *, search: str | None, status: str | None, kind: str | None) -> RunPage:
    check_choice("status", status, get_args(RunStatus))
    check_choice("kind", kind, get_args(RunKind))
    search = storable(search or "").strip()
    if len(search) > MAX_LABEL_CHARS:
        raise BadInput(f"search is longer than any run's id, which has at most {MAX_LABEL_CHARS} characters.")
    run_ids = snapshot.runs.newest(page.limit, page.offset, search=search, outcome=status, kind=kind)
    return RunPage.model_validate({"items": read_runs(snapshot, run_ids), **vars(page)})


def run_summary(snapshot: Snapshot, run_id: str) -> RunSummary:
    (run,) = read_runs(snapshot, [run_id])
    by_model = snapshot.runs.by_model(run_id)
    by_model.sort(key=lambda one: (-(one.sums.cost_nanos or 0), one.keys[1] or "", one.keys[0] or ""))
    models = [{**totals_of(one.sums), "model_provider": one.keys[0], "model_name": one.keys[1]} for one in by_model]
    unpriced = (one.keys[1] for one in by_model if one.sums.unpriced_calls)
    advice = advice_for(snapshot, run, unpriced, partial(snapshot.advice.of_run, run_id))
    return RunSummary.model_validate(
        {**run, "models": models, "advice": advice, "prices_as_of": snapshot.prices.as_of()}
    )


def read_runs(snapshot: Snapshot, run_ids: Sequence[str]) -> list[FieldValues]:
    sums: dict[str, list[StatusSums]] = defaultdict(list)
    for one in snapshot.runs.by_status(run_ids):
        sums[one.owner].append(one)
    gaps = snapshot.run_gaps.of_runs(run_ids)
    return [_run(run, sums[run.run_id], Sums(**gaps[run.run_id])) for run in snapshot.runs.with_ids(run_ids)]


def _run(run: RunRecord, by_status: list[StatusSums], own_gaps: Sums) -> FieldValues:
    fields = {**aggregate_of(by_status, own_gaps), **asdict(run), "started_at": from_ns(run.started_ns)}
    if run.status == "open":
        return {**fields, "ended_at": None, "error_message": None}
    return {**fields, "ended_at": from_ns(run.last_end_ns) or fields["ended_at"]}


def tool_report(snapshot: Snapshot, run_id: str) -> ToolReport:
    tools: dict[str | None, _ToolTally] = defaultdict(_ToolTally)
    for _, of_task in groupby(snapshot.calls.in_threads(run_id), lambda call: call.task):
        threads: dict[int | None, _Thread] = defaultdict(_Thread)
        for call in of_task:
            if call.is_tool:
                tools[call.name].latencies[call.elapsed_ms] += 1
                tools[call.name].errors += call.status == "failed"
                threads[call.thread].waiting.append((call.name, call.result_chars))
            elif call.status == "answered" and call.call_kind not in ("embedding", "argument_fallback"):
                threads[call.thread].step(call, tools)
    items = [_tool_usage(name, tool) for name, tool in tools.items()]
    items.sort(key=lambda item: (-(item.estimated_input_tokens or 0), -item.call_count, item.name or ""))
    return ToolReport(
        run_id=run_id, items=items, complete=read_runs(snapshot, [run_id])[0]["complete"], method=_TOOL_COST_METHOD
    )


@dataclass
class _ToolTally:
    latencies: Counter[int] = field(default_factory=Counter)
    errors: int = 0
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
        avg_latency_ms=sum(latencies) / len(latencies),
        p95_latency_ms=latencies[math.ceil(0.95 * len(latencies)) - 1],
        max_latency_ms=latencies[-1],
        estimated_result_tokens=None if tool.added is None else round(tool.added),
        estimated_input_tokens=None if tool.added is None else round(tool.sent),
        estimated_cost_usd=None if tool.nanos is None else round(tool.nanos) / 1e9,
    )
