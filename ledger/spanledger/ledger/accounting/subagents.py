"""Sub-agent records: from an agent's span under a tool's, or from the status frames of one that runs elsewhere."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from spanledger.ledger.accounting.calls import Call
from spanledger.ledger.accounting.outcome import status_after
from spanledger.ledger.accounting.tally import Tally
from spanledger.ledger.accounting.totals import Totals
from spanledger.ledger.accounting.tree import Tree, time_order
from spanledger.ledger.facts import Fact

TERMINAL_TOOL_STATUSES = ("complete", "completed", "success", "error", "failed", "cancelled")
_FRAME_FIELDS = ("name", "model", "total_tokens", "tool_use_count", "duration_ms", "agent_status")


class Subagent(Struct, gc=False):
    """Field names are column names."""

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


class Framed(Struct, gc=False):
    """One record, with the first frame that reported it."""

    first: Fact
    session_id: str
    task_id: str
    record: Subagent


def delegations(tree: Tree, facts: Iterable[Fact]) -> list[Fact]:
    agents = [fact for fact in facts if fact.role == "agent" and tree.above(fact).tool]
    return sorted((agent for agent in agents if tree.at(agent).subagent is agent), key=time_order)


def assign_to_subagents(tree: Tree, facts: Iterable[Fact], calls: list[Call]) -> None:
    under_tool: dict[bytes, list[Fact]] = defaultdict(list)
    for agent in delegations(tree, facts):
        if tool := tree.above(agent).tool:
            under_tool[tool.span_id].append(agent)
    for call in calls:
        if call.tree is tree and (tool := call.place.tool):
            call.subagent = call.place.subagent
            if call.subagent is None or tree.above(call.subagent).tool is not tool:
                # Some producers put a sub-agent's work beside its span, not under it.
                start = call.fact.start_ns
                running = [one for one in under_tool.get(tool.span_id, ()) if one.start_ns <= start <= one.end_ns]
                named = [one for one in running if one.agent == call.agent]
                call.subagent = next(iter(named or running), call.subagent)


def record_of(tree: Tree, agent: Fact, tally: Tally) -> Subagent:
    span = tree.above(agent).tool
    assert span is not None
    totals = tally.by_subagent.get(agent.span_id, Totals())
    return Subagent(
        tool_call_id=span.tool.call_id if span.tool else None,
        name=agent.agent,
        model=tally.subagent_models.get(agent.span_id),
        total_tokens=totals.total_tokens,
        tool_use_count=totals.tool_call_count,
        duration_ms=(agent.end_ns - agent.start_ns + 500_000) // 1_000_000,
        tool_status=status_after(span.failure),
        agent_status=status_after(agent.failure),
        settled_ns=span.end_ns,
        cost_nanos=totals.cost_nanos,
        calls_seen=bool(totals.llm_step_count or totals.failed_llm_step_count),
    )


def records_from_frames(facts: Iterable[Fact]) -> list[Framed]:
    records: dict[tuple[str | None, ...], Framed] = {}
    for fact in sorted(facts, key=time_order):
        if not (fact.marker and (frame := fact.marker.frame) and fact.session_id):
            continue
        key = (fact.session_id, frame.task_id, frame.tool_call_id, frame.execution_id)
        fresh = Framed(fact, fact.session_id, frame.task_id, Subagent(frame.tool_call_id, frame.execution_id))
        record = records.setdefault(key, fresh).record
        terminal = (frame.tool_status or "").lower() in TERMINAL_TOOL_STATUSES
        stale = record.settled_ns is not None and frame.tool_status is not None and not terminal
        for name in _FRAME_FIELDS:
            if (value := getattr(frame, name)) is not None:
                is_figure = isinstance(value, int)
                setattr(record, name, max(value, getattr(record, name) or 0) if stale and is_figure else value)
        if record.settled_ns is None or terminal:
            record.tool_status = frame.tool_status or record.tool_status
        if record.settled_ns is None and terminal:
            record.settled_ns = fact.start_ns
    return list(records.values())


def combine(seen: list[Subagent], framed: list[Subagent]) -> list[Subagent]:
    """A delegation that both spans and frames report is one record. Counted calls win over a frame's figures."""
    records = list(seen)
    unclaimed: dict[str | None, list[Subagent]] = defaultdict(list)
    for record in seen:
        unclaimed[record.tool_call_id].append(record)
    for frame in framed:
        if not unclaimed[frame.tool_call_id]:
            records.append(frame)
            continue
        record = unclaimed[frame.tool_call_id].pop(0)
        for name in Subagent.__struct_fields__:
            reported = getattr(frame, name)
            counted = (
                record.calls_seen and name in ("total_tokens", "tool_use_count") and getattr(record, name) is not None
            )
            if reported is not None and name != "calls_seen" and not counted:
                setattr(record, name, reported)
    return records
