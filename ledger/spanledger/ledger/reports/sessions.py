"""Sessions, with their turns and rounds."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

from msgspec.structs import asdict

from spanledger.ledger.errors import NotFound
from spanledger.ledger.figures import PublicModel, total
from spanledger.ledger.models import Advice, Call, Priced, Session, SessionPage, SessionUsage, Subagent, Turn
from spanledger.ledger.reports.advice import advice_for
from spanledger.ledger.reports.parameters import Paging, from_ns
from spanledger.ledger.reports.tasks import TraceViewer, call_of, row_of, subagent_of
from spanledger.ledger.reports.totals import FieldValues, aggregate_of
from spanledger.ledger.store import RoundRecord, Snapshot, TaskRecord, TurnRecord, TurnSums
from spanledger.ledger.sums import Sums
from spanledger.ledger.text import without_stray_spaces

_OWN_FIGURES = ("call_count", "fallback_count", "elapsed_ms", "wall_time_ms", "anomalous_value", "nested_count")
_NOT_IN_MESSAGES = ("trace_id", "span_ids", "started_ns", "retracted")


@dataclass(frozen=True)
class _TurnNumber:
    """A task's turn. A task that ran inside a turn, as a sub-agent's may, is `nested` and shares that turn's number."""

    number: int
    nested: bool


class TurnLabel(PublicModel):
    turn_number: int
    nested: bool
    status: str


class SessionView(Priced):
    """All that the page shows of a session, from one state of the ledger. Each of its three lists has its own page."""

    session: Session
    advice: list[Advice]
    turns: list[Turn]
    """A page of turns in time order, with all the tasks that are nested in them."""
    turn_count: int
    """The number of turns, not counting nested tasks."""
    subagents: list[Subagent]
    calls: list[Call]
    rounds: list[dict[str, Any]]
    """A page of rounds, the latest first."""
    round_count: int
    unanswered_rounds: dict[str, Call]
    """The call of each of these rounds that no provider answered, by round id."""
    labels: dict[str, TurnLabel]
    """The turn of each task that these calls and rounds belong to, by task id."""


@dataclass(frozen=True)
class RoundChanges:
    cursor: int
    """The cursor to pass next time, to get what changes after this."""
    messages: list[dict[str, Any]]
    trace_ids: list[bytes]
    """The trace of each message."""


def _turn_numbers(in_time_order: list[TurnRecord]) -> dict[str, _TurnNumber]:
    """Each task's turn, by task id. A nested task belongs to the turn of its trace that began last before it."""
    outermost: dict[int, list[TurnRecord]] = defaultdict(list)
    for place in in_time_order:
        if not place.nested:
            outermost[place.trace].append(place)
    turns = (place for place in in_time_order if not place.nested or place.trace not in outermost)
    numbers = {place.task_id: _TurnNumber(number, nested=False) for number, place in enumerate(turns, 1)}
    for place in in_time_order:
        if place.task_id not in numbers:
            candidates = outermost[place.trace]
            turn = candidates[max(bisect_right(candidates, place.started_ns, key=attrgetter("started_ns")) - 1, 0)]
            numbers[place.task_id] = _TurnNumber(numbers[turn.task_id].number, nested=True)
    return numbers


def read_sessions(snapshot: Snapshot, session_ids: Sequence[str]) -> list[FieldValues]:
    sums: dict[str, list[TurnSums]] = defaultdict(list)
    for one in snapshot.sessions.by_status(session_ids):
        sums[one.owner].append(one)
    set_aside = snapshot.run_gaps.set_aside_by_session(session_ids)
    return [_session(one, sums[one], set_aside[one]) for one in session_ids if sums[one]]


def _session(session_id: str, by_status: list[TurnSums], unsettled_traces: int) -> FieldValues:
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


def _read_session(snapshot: Snapshot, session_id: str) -> FieldValues:
    session_id = without_stray_spaces(session_id, lambda one: bool(read_sessions(snapshot, [one])))
    if found := read_sessions(snapshot, [session_id]):
        return found[0]
    if set_aside := snapshot.run_gaps.set_aside_by_session([session_id])[session_id]:
        started_at = from_ns(snapshot.run_gaps.first_set_aside_ns(session_id))
        return {**_session(session_id, [], set_aside), "started_at": started_at}
    raise NotFound(f"There is no session {session_id!r}.")


def _turn_of(
    task: TaskRecord, session: FieldValues, index: int, number: _TurnNumber, viewer: TraceViewer | None
) -> FieldValues:
    return {
        **row_of(task, viewer),
        "turn_index": index,
        "turn_number": number.number,
        "nested": number.nested,
        "wall_time_ms": task.duration_ms,
        "tool_invocation_mode": session["tool_invocation_mode"],
    }


def session_advice(snapshot: Snapshot, session: FieldValues) -> list[Advice]:
    session_id = session["session_id"]
    unpriced = snapshot.sessions.unpriced_models(session_id) if session["gaps"]["unpriced_calls"] else ()
    return advice_for(snapshot, session, unpriced, partial(snapshot.advice.of_session, session_id))


def _session_details(snapshot: Snapshot, session: FieldValues, tasks: list[TaskRecord], calls: Paging) -> FieldValues:
    """The session's totals and advice, a page of its calls, and the sub-agents of `tasks`."""
    session_id = session["session_id"]
    subagents = snapshot.calls.subagents_of_turns(session_id, [task.task_id for task in tasks])
    return {
        "session": session,
        "calls": list(map(call_of, snapshot.calls.of_session(session_id, calls.limit, calls.offset))),
        "subagents": list(map(subagent_of, subagents)),
        "advice": session_advice(snapshot, session),
        "prices_as_of": snapshot.prices.as_of(),
    }


def session_usage(snapshot: Snapshot, session_id: str, viewer: TraceViewer | None, page: Paging) -> SessionUsage:
    session = _read_session(snapshot, session_id)
    session_id = session["session_id"]
    tasks = snapshot.tasks.of_session(session_id, page.limit, page.offset)
    numbers = _turn_numbers(snapshot.sessions.turns(session_id)) if session["nested_count"] else {}
    turns = [
        _turn_of(task, session, index, numbers.get(task.task_id, _TurnNumber(index, nested=False)), viewer)
        for index, task in enumerate(tasks, page.offset + 1)
    ]
    details = _session_details(snapshot, session, tasks, page)
    counts = {"turn_count": session["turn_count"], "call_count": session["call_count"]}
    return SessionUsage.model_validate({**details, **counts, **vars(page), "turns": turns})


def session_view(snapshot: Snapshot, session_id: str, *, turns: Paging, calls: Paging, rounds: Paging) -> SessionView:
    session = _read_session(snapshot, session_id)
    session_id = session["session_id"]
    places = snapshot.sessions.turns(session_id)
    numbers = _turn_numbers(places)
    indexes = {
        place.id: index
        for index, place in enumerate(places, 1)
        if turns.offset < numbers[place.task_id].number <= turns.offset + turns.limit
    }
    tasks = list(snapshot.tasks.with_keys(list(indexes), with_steps=False))
    details = _session_details(snapshot, session, tasks, calls)
    some_rounds = snapshot.sessions.latest_rounds(session_id, rounds.limit, rounds.offset)
    named = {call.task_id for call in details["calls"]} | {one.task_id for one in some_rounds}
    return SessionView.model_validate(
        {
            **details,
            "turns": [_turn_of(task, session, indexes[task.id], numbers[task.task_id], None) for task in tasks],
            "turn_count": sum(not one.nested for one in numbers.values()),
            "rounds": list(map(_message_of, some_rounds)),
            "round_count": snapshot.sessions.round_count(session_id),
            "unanswered_rounds": _unanswered(snapshot, some_rounds),
            "labels": {
                place.task_id: TurnLabel(turn_number=one.number, nested=one.nested, status=place.status)
                for place in places
                if place.task_id in named and (one := numbers[place.task_id])
            },
        }
    )


def _unanswered(snapshot: Snapshot, rounds: list[RoundRecord]) -> dict[str, Call]:
    calls = snapshot.calls.unanswered({one.task_id for one in rounds}, {one.started_ns for one in rounds})
    return {
        one.round_id: call_of(call)
        for call in calls
        for one in rounds
        if (one.task_id, one.started_ns) == (call.task_id, call.started_ns) and f"/{call.span_id}" in one.span_ids
    }


def round_changes(snapshot: Snapshot, session_id: str | None, cursor: int | None) -> RoundChanges:
    """The rounds that have changed since `cursor`, or else all so far. Without a session, those of every task."""
    latest = snapshot.rounds.latest_cursor()
    changed = [] if cursor == latest else snapshot.rounds.changed(session_id, cursor)
    return RoundChanges(latest, list(map(_message_of, changed)), [one.trace_id for one in changed])


def changed_sessions(snapshot: Snapshot, cursor: int | None) -> tuple[int, list[str] | None]:
    """The newest cursor, and the sessions whose rounds have changed since `cursor`. None means that any may have."""
    latest = snapshot.rounds.latest_cursor()
    if cursor is None:
        return latest, None
    return latest, [] if latest == cursor else snapshot.rounds.changed_sessions(cursor)


def _message_of(one: RoundRecord) -> dict[str, Any]:
    if one.retracted:
        return {"type": "round_retracted", "task_id": one.task_id, "round_id": one.round_id}
    fields = {name: value for name, value in asdict(one).items() if name not in _NOT_IN_MESSAGES}
    return {"type": "round_stats", **fields, "had_event": bool(one.had_event)}
