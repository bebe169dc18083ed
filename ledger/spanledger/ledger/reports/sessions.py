"""Sessions and their turns."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from spanledger.ledger.errors import NotFound
from spanledger.ledger.figures import total
from spanledger.ledger.models import SessionPage, SessionUsage
from spanledger.ledger.reports.advice import advice_for
from spanledger.ledger.reports.calls import call_of, subagent_of
from spanledger.ledger.reports.parameters import Paging, from_ns
from spanledger.ledger.reports.tasks import row_of
from spanledger.ledger.reports.totals import Fields, aggregate_of
from spanledger.ledger.reports.trace_links import TraceViewer
from spanledger.ledger.reports.turn_numbers import TurnNumber, turn_numbers
from spanledger.ledger.store import Snapshot, TaskRecord, TurnSums
from spanledger.ledger.sums import Sums

_OWN_FIGURES = ("call_count", "fallback_count", "elapsed_ms", "wall_time_ms", "anomalous_value", "nested_count")


def read_sessions(snapshot: Snapshot, session_ids: Sequence[str]) -> list[Fields]:
    sums: dict[str, list[TurnSums]] = defaultdict(list)
    for one in snapshot.sessions.by_status(session_ids):
        sums[one.owner].append(one)
    set_aside = snapshot.run_gaps.set_aside_by_session(session_ids)
    return [_session(one, sums[one], set_aside[one]) for one in session_ids if sums[one]]


def _session(session_id: str, by_status: list[TurnSums], unsettled_traces: int) -> Fields:
    session = aggregate_of(by_status, Sums(unsettled_traces=unsettled_traces))
    return {
        **session,
        **{name: total(*(getattr(one, name) for one in by_status)) if by_status else 0 for name in _OWN_FIGURES},
        "session_id": session_id,
        "turn_count": session["task_count"],
        "tool_invocation_mode": by_status[0].mode if by_status else None,
    }


def session_page(snapshot: Snapshot, page: Paging) -> SessionPage:
    items = read_sessions(snapshot, snapshot.sessions.most_recent(page.limit, page.offset))
    return SessionPage.model_validate({"items": items, **vars(page)})


def read_session(snapshot: Snapshot, session_id: str) -> Fields:
    if found := read_sessions(snapshot, [session_id]):
        return found[0]
    if set_aside := snapshot.run_gaps.set_aside_by_session([session_id])[session_id]:
        started_at = from_ns(snapshot.run_gaps.first_set_aside_ns(session_id))
        return {**_session(session_id, [], set_aside), "started_at": started_at}
    raise NotFound(f"There is no session {session_id!r}.")


def turn_of(task: TaskRecord, session: Fields, index: int, number: TurnNumber, viewer: TraceViewer | None) -> Fields:
    return {
        **row_of(task, viewer),
        "turn_index": index,
        "turn_number": number.number,
        "nested": number.nested,
        "wall_time_ms": task.duration_ms,
        "tool_invocation_mode": session["tool_invocation_mode"],
    }


def session_details(snapshot: Snapshot, session: Fields, tasks: list[TaskRecord], calls: Paging) -> Fields:
    """What is shown beside these turns."""
    session_id = session["session_id"]
    unpriced = snapshot.sessions.unpriced_models(session_id) if session["gaps"]["unpriced_calls"] else ()
    subagents = snapshot.calls.subagents_of_turns(session_id, [task.task_id for task in tasks])
    return {
        "session": session,
        "calls": list(map(call_of, snapshot.calls.of_session(session_id, calls.limit, calls.offset))),
        "subagents": list(map(subagent_of, subagents)),
        "advice": advice_for(snapshot, session, unpriced, partial(snapshot.findings.of_session, session_id)),
    }


def session_usage(snapshot: Snapshot, session_id: str, viewer: TraceViewer | None, page: Paging) -> SessionUsage:
    session, tasks = read_session(snapshot, session_id), snapshot.tasks.of_session(session_id, page.limit, page.offset)
    numbers = turn_numbers(snapshot.sessions.places(session_id)) if session["nested_count"] else {}
    turns = [
        turn_of(task, session, index, numbers.get(task.task_id, TurnNumber(index, nested=False)), viewer)
        for index, task in enumerate(tasks, page.offset + 1)
    ]
    details = session_details(snapshot, session, tasks, page)
    counts = {"turn_count": session["turn_count"], "call_count": session["call_count"]}
    return SessionUsage.model_validate({**details, **counts, **vars(page), "turns": turns})
