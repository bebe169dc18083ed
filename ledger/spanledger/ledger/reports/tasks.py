"""Usage rows with their steps, calls, sub-agents and links to traces: one, a page, or all for an export."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import get_args
from urllib.parse import quote, urlsplit

from msgspec import convert
from msgspec.structs import asdict

from spanledger.ledger.accounting.calls.call import DEFAULT_AGENT
from spanledger.ledger.errors import BadInput, NotFound
from spanledger.ledger.figures import CALL_GAP_BITS, FLAG_BITS, USAGE_COLUMNS, total
from spanledger.ledger.models import Call, SortKey, Subagent, TaskDetail, TaskStatus, UsagePage, UsageRow, figures_only
from spanledger.ledger.reports.advice import advice_for
from spanledger.ledger.reports.causes import notes_on_call
from spanledger.ledger.reports.parameters import Paging, check_choice, from_ns
from spanledger.ledger.reports.steps import StepReader
from spanledger.ledger.reports.tools import TOOL_COST_METHOD, tools_of
from spanledger.ledger.reports.totals import FieldValues, totals_of, usd
from spanledger.ledger.reviews import Review
from spanledger.ledger.store import CallRecord, Question, RowOptions, Snapshot, StepRecord, SubagentRecord, TaskRecord
from spanledger.ledger.text import PREVIEW_CHARS, storable, without_stray_spaces

EXPORTED_TOO = {"tasks": ("cost_nano_usd",), "calls": ("trace_id", "span_id", "duration_ms", "cost_nano_usd")}
"""The last fields of an export. The SQL views have them, and the API's rows and calls do not."""

_MARGIN_MS = 3_600_000


@dataclass(frozen=True)
class TraceViewer:
    """Gives the addresses of traces in Jaeger, or in Grafana for Tempo."""

    address: str
    tempo_datasource: str | None = None
    """The uid of Grafana's Tempo data source. Without it the viewer is Jaeger."""

    def __post_init__(self) -> None:
        try:
            parts = urlsplit(self.address)
            if parts.scheme in ("http", "https") and parts.netloc:
                return
        except ValueError:
            pass
        raise BadInput(f"The trace viewer must be an address such as http://localhost:16686, not {self.address!r}.")

    def url(self, trace_id: str, started_ns: int, ended_ns: int | None) -> str:
        base, uid = self.address.rstrip("/"), self.tempo_datasource
        if not uid:
            return f"{base}/trace/{trace_id}"
        query = {"refId": "A", "datasource": {"type": "tempo", "uid": uid}, "queryType": "traceql", "query": trace_id}
        window = {
            "from": str(started_ns // 10**6 - _MARGIN_MS),
            "to": str((ended_ns or started_ns) // 10**6 + _MARGIN_MS),
        }
        panes = json.dumps({"a": {"datasource": uid, "queries": [query], "range": window}}, separators=(",", ":"))
        return f"{base}/explore?schemaVersion=1&orgId=1&panes={quote(panes, safe='')}"


def row_of(task: TaskRecord, viewer: TraceViewer | None) -> FieldValues:
    return {
        **asdict(task),
        **totals_of(task.sums),
        "user": task.user_id,
        "calls_awaiting_parent": task.sums.calls_without_parent if task.status == "open" else 0,
        "trace_url": viewer and viewer.url(task.trace_id, task.started_ns, task.ended_ns),
        "created_at": from_ns(task.started_ns),
        "steps": None if task.steps is None else list(map(_step, task.steps)),
    }


def _step(step: StepRecord) -> FieldValues:
    """The fields of a step. The model for its role picks those that it has."""
    fields = asdict(step)
    if step.role == "tool":
        fields["content_preview"] = step.content
    elif step.role == "ai":
        fields["total_tokens"] = total(step.input_tokens, step.output_tokens)
        fields["tool_calls"] = json.loads(step.tool_calls) if step.tool_calls else []
    return fields


def row_choice(
    page: Paging, sort: str | None, *, steps: bool, complete: bool | None, matching: bool = False
) -> RowOptions:
    check_choice("sort", sort, get_args(SortKey))
    return RowOptions(page.limit, page.offset, sort, steps, complete, matching)


def usage_page(
    snapshot: Snapshot,
    run_id: str,
    rows: RowOptions,
    viewer: TraceViewer | None,
    prefix: str | None,
    status: str | None,
) -> UsagePage:
    check_choice("status", status, get_args(TaskStatus))
    found = snapshot.tasks.of_run(run_id, rows, prefix and storable(prefix), status)
    return UsagePage.model_validate({"items": [row_of(task, viewer) for task in found], **rows._asdict()})


def task_detail(snapshot: Snapshot, task_id: str, viewer: TraceViewer | None) -> TaskDetail:
    task_id = without_stray_spaces(task_id, lambda one: snapshot.tasks.one(one) is not None)
    if (task := snapshot.tasks.one(task_id)) is None:
        raise NotFound(f"There is no task {task_id!r}.")
    call_records = list(snapshot.calls.of_task(task))
    row, calls = row_of(task, viewer), list(map(call_of, call_records))
    subagents = list(map(subagent_of, snapshot.calls.subagents_of_task(task)))
    unpriced = (call.model_name for call in calls if "unpriced_calls" in call.lacks)
    advice = advice_for(snapshot, row, unpriced, partial(snapshot.advice.of_task, task.id))
    steps = task.steps or []
    sizes = {step.step_index: size for step in steps if (size := _chars(step))}
    details: FieldValues = {"calls": calls, "subagents": subagents, "advice": advice, "hints": _about_text(steps)}
    details |= {"tools": tools_of(snapshot.calls.in_threads_of_task(task)), "tool_cost_method": TOOL_COST_METHOD}
    found = {call.call_index: call.findings for call in calls if call.findings}
    details["step_findings"] = {step.step_index: found[step.call_index] for step in steps if step.call_index in found}
    reader = StepReader(steps, call_records)
    details |= {"step_owners": reader.owners(), "step_growth": reader.growth(sizes)}
    return TaskDetail.model_validate({**row, **details, "step_chars": sizes, "prices_as_of": snapshot.prices.as_of()})


def _about_text(steps: list[StepRecord]) -> list[str]:
    """Hints on why the steps have no text, if they have none."""
    if figures_only.get():
        return ["This token reads figures only. SPANLEDGER_TOKEN also reads messages and errors."]
    if not steps or any(step.content for step in steps):
        return []
    return [
        "This task has no message text. To keep it from now on, call `instrument(content=True)`, or "
        "`instrument(export_content=True)` if the spans reach the ledger through a server. "
        "For a coding agent's logs, pass `--log-content`."
    ]


def _chars(step: StepRecord) -> int | None:
    """A step's length. Formats before 0006 did not store it, so there the text gives it, unless that was cut."""
    if size := step.chars or step.result_chars:
        return size
    is_whole = step.content and (step.role != "tool" or len(step.content) < PREVIEW_CHARS)
    return len(step.content or "") if is_whole else None


def call_of(call: CallRecord) -> Call:
    is_tool = bool(call.is_tool)
    tokens = {name: 0 if is_tool else call.sums[name] for name in USAGE_COLUMNS}
    own_span = {"trace_id": call.trace_id, "span_id": call.span_id, "scope": call.scope}
    # The first release stored no bit for a call that was cut off.
    flags = call.flag_bits | FLAG_BITS["cut_off_calls"] if call.status == "cut_off" else call.flag_bits
    details = json.loads(call.details or "{}")
    if review := details.get("review"):
        read = call.sums.cached_input_tokens or 0
        details["findings"] = list(notes_on_call(convert(review, Review), call.provider, call.name, read))
    return Call.model_validate(
        {
            **asdict(call),
            **tokens,
            **details,
            "cache_write_1h_tokens": 0 if is_tool else call.cache_write_1h_tokens,
            "type": "tool" if is_tool else "model",
            "agent": call.agent or DEFAULT_AGENT,
            "call_kind": call.call_kind or ("tool_execution" if is_tool else "chat_completion"),
            "metric_key": call.metric_key or f"{call.task_id}:{call.span_id}",
            "used_fallback": bool(call.used_fallback),
            "model_provider": call.provider,
            "model_name": None if is_tool else call.name,
            "response_id": None if is_tool else call.request_id,
            "tool_name": call.name if is_tool else None,
            "tool_call_id": call.request_id if is_tool else None,
            "total_tokens": total(tokens["input_tokens"], tokens["output_tokens"]),
            "estimated_cost_usd": 0 if is_tool else usd(call.sums.cost_nanos),
            "missing_cost_usd": usd(call.sums.missing_nanos) if flags & CALL_GAP_BITS else 0,
            "started_at": from_ns(call.started_ns),
            "elapsed_ms": None if is_tool else call.elapsed_ms,
            "tool_latency_ms": call.elapsed_ms if is_tool else None,
            "lacks": [name for name, bit in FLAG_BITS.items() if flags & bit],
            "spans": [own_span, *json.loads(call.merged_spans or "[]")],
            "price": call.price and json.loads(call.price),
        }
    )


def subagent_of(record: SubagentRecord) -> Subagent:
    return Subagent.model_validate(
        {**asdict(record), "settled_at": from_ns(record.settled_ns), "estimated_cost_usd": usd(record.cost_nanos)}
    )


def export_tasks(
    snapshot: Snapshot, question: Question, viewer: TraceViewer | None, *, steps: bool
) -> Iterator[FieldValues]:
    for task in snapshot.tasks.with_keys(snapshot.tasks.keys_matching(question), with_steps=steps):
        row = UsageRow.model_validate(row_of(task, viewer)).model_dump(mode="json")
        yield {**row, "cost_nano_usd": task.sums.stated().cost_nanos}


def export_calls(snapshot: Snapshot, question: Question) -> Iterator[FieldValues]:
    for call in snapshot.calls.matching(question):
        yield {
            "run_id": call.run_id,
            "session_id": call.session_id,
            **call_of(call).model_dump(mode="json"),
            "trace_id": call.trace_id,
            "span_id": call.span_id,
            "duration_ms": call.elapsed_ms,
            "cost_nano_usd": 0 if call.is_tool else call.sums.cost_nanos,
        }
