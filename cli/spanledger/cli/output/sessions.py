"""A session's report."""

from spanledger.cli.output.runs import total_facts
from spanledger.cli.output.terminal import (
    facts,
    one_line,
    part_shown,
    say,
    show_advice,
    table,
)
from spanledger.ledger.models import SessionUsage, Turn
from spanledger.ledger.reports.wording import (
    cost_of,
    count,
    duration,
    money,
    plural,
    tokens_of,
)


def show_session(usage: SessionUsage) -> None:
    session = usage.session
    nested = f", with {plural(session.nested_count, 'nested task')}" if session.nested_count else ""
    turns = sorted(usage.turns, key=lambda turn: (turn.turn_number, turn.nested))
    numbers = {turn.task_id: str(turn.turn_number) for turn in turns}
    order = {task_id: position for position, task_id in enumerate(numbers)}
    say(f"Session {one_line(session.session_id, 600)}", "bold")
    facts(
        ("Mode", one_line(session.tool_invocation_mode) or "not declared"),
        ("Turns", count(session.turn_count - session.nested_count) + nested),
        *total_facts(session),
        ("Fallbacks", count(session.fallback_count)),
        ("Wall time", duration(session.wall_time_ms)),
        ("Model time", f"{duration(session.elapsed_ms)} (calls may overlap)"),
    )
    table(
        f"Turns{part_shown(usage.offset, len(usage.turns), usage.turn_count)}",
        (">#", "Status", ">Calls", ">Tools", ">Fallbacks", ">Tokens", ">Wall time", ">Cost"),
        (
            (
                _number(turn),
                "in progress" if turn.status == "open" else turn.status,
                *map(count, (turn.call_count, turn.tool_call_count, turn.fallback_count)),
                tokens_of(turn),
                duration(turn.wall_time_ms),
                cost_of(turn),
            )
            for turn in turns
        ),
    )
    table(
        f"Calls{part_shown(usage.offset, len(usage.calls), usage.call_count)}",
        ("Agent", "Kind", "Model or tool", ">Tokens", ">Time", ">Cost"),
        (
            (
                *map(one_line, (call.agent, call.call_kind, call.model_name or call.tool_name)),
                count(call.total_tokens),
                duration(call.tool_latency_ms if call.type == "tool" else call.elapsed_ms),
                money(call.estimated_cost_usd),
            )
            for call in usage.calls
        ),
    )
    table(
        "Sub-agents",
        (">Turn", "Name", "Tool call", "Status", ">Tokens", ">Time"),
        (
            (
                numbers.get(one.task_id, "-"),
                *map(one_line, (one.name, one.tool_call_id, one.tool_status)),
                count(one.total_tokens),
                duration(one.duration_ms),
            )
            for one in sorted(usage.subagents, key=lambda one: order.get(one.task_id, len(order)))
        ),
    )
    show_advice(usage.advice)


def _number(turn: Turn) -> str:
    return f"in {turn.turn_number}" if turn.nested else str(turn.turn_number)
