"""Sub-agent records: from an agent's span under a tool's, or from the status reports of one that runs elsewhere."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from spanledger.ledger.accounting.tasks.outcome import status_after
from spanledger.ledger.accounting.tasks.tally import Tally
from spanledger.ledger.accounting.trace import SpanTree, time_order
from spanledger.ledger.facts import Fact
from spanledger.ledger.sums import Sums

_TERMINAL_TOOL_STATUSES = ("complete", "completed", "success", "error", "failed", "cancelled")
_REPORTED_FIELDS = ("name", "model", "total_tokens", "tool_use_count", "duration_ms", "agent_status")


class SettledSubagent(Struct, gc=False):
    """One sub-agent's row. The field names are column names."""

    tool_call_id: str | None
    execution_id: str | None = None
    name: str | None = None
    model: str | None = None
    total_tokens: int | None = None
    tool_use_count: int | None = None
    duration_ms: int | None = None
    tool_status: str | None = None
    agent_status: str | None = None
    settled_ns: int | None = None
    cost_nanos: int | None = None
    calls_seen: bool = False


class ReportedSubagent(Struct, gc=False):
    """A sub-agent's record, with the first status report that named it."""

    first: Fact
    session_id: str
    task_id: str
    record: SettledSubagent


def record_from_span(tree: SpanTree, agent: Fact, tally: Tally) -> SettledSubagent:
    span = tree.above(agent).tool_span
    assert span is not None
    totals = tally.by_subagent.get(agent.span_id, Sums())
    if calls_seen := bool(totals.llm_step_count or totals.failed_llm_step_count):
        totals = totals.stated()  # tool calls alone make no zero, since its model client may not be instrumented
    return SettledSubagent(
        tool_call_id=span.tool_call.call_id if span.tool_call else None,
        name=agent.agent,
        model=tally.subagent_models.get(agent.span_id),
        total_tokens=totals.total_tokens,
        tool_use_count=totals.tool_call_count,
        duration_ms=(agent.end_ns - agent.start_ns + 500_000) // 1_000_000,
        tool_status=status_after(span.failure),
        agent_status=status_after(agent.failure),
        settled_ns=span.end_ns,
        cost_nanos=totals.cost_nanos,
        calls_seen=calls_seen,
    )


def records_from_reports(facts: Iterable[Fact]) -> list[ReportedSubagent]:
    records: dict[tuple[str | None, ...], ReportedSubagent] = {}
    for fact in sorted(facts, key=time_order):
        if not (fact.marker and (report := fact.marker.report) and fact.session_id):
            continue
        key = (fact.session_id, report.task_id, report.tool_call_id, report.execution_id)
        fresh = ReportedSubagent(
            fact, fact.session_id, report.task_id, SettledSubagent(report.tool_call_id, report.execution_id)
        )
        record = records.setdefault(key, fresh).record
        terminal = (report.tool_status or "").lower() in _TERMINAL_TOOL_STATUSES
        stale = record.settled_ns is not None and report.tool_status is not None and not terminal
        for name in _REPORTED_FIELDS:
            if (value := getattr(report, name)) is not None:
                is_figure = isinstance(value, int)
                setattr(record, name, max(value, getattr(record, name) or 0) if stale and is_figure else value)
        if record.settled_ns is None or terminal:
            record.tool_status = report.tool_status or record.tool_status
        if record.settled_ns is None and terminal:
            record.settled_ns = fact.start_ns
    return list(records.values())


def combine_subagents(seen: list[SettledSubagent], reported: list[SettledSubagent]) -> list[SettledSubagent]:
    """Makes one record of a delegation that both spans and status reports show. Counted calls win over reports."""
    records = list(seen)
    unclaimed: dict[str | None, list[SettledSubagent]] = defaultdict(list)
    for record in seen:
        unclaimed[record.tool_call_id].append(record)
    for report in reported:
        if not unclaimed[report.tool_call_id]:
            records.append(report)
            continue
        record = unclaimed[report.tool_call_id].pop(0)
        for name in SettledSubagent.__struct_fields__:
            value = getattr(report, name)
            counted = (
                record.calls_seen and name in ("total_tokens", "tool_use_count") and getattr(record, name) is not None
            )
            if value is not None and name != "calls_seen" and not counted:
                setattr(record, name, value)
    return records
