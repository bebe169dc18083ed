"""All that the page shows of a session, from one state of the ledger. Each of its three lists has its own page."""

from typing import Any

from spanledger.ledger.models import Advice, Call, Model, Session, Subagent, Turn
from spanledger.ledger.reports.parameters import Paging
from spanledger.ledger.reports.rounds import message_of
from spanledger.ledger.reports.sessions import read_session, session_details, turn_of
from spanledger.ledger.reports.turn_numbers import turn_numbers
from spanledger.ledger.store import Snapshot


class TurnLabel(Model):
    turn_number: int
    nested: bool
    status: str


class SessionView(Model):
    session: Session
    advice: list[Advice]
    turns: list[Turn]
    """A page of turns in time order, with all the tasks that are nested in them."""
    turn_count: int
    """Without nested tasks."""
    subagents: list[Subagent]
    calls: list[Call]
    rounds: list[dict[str, Any]]
    """The one that began last comes first."""
    round_count: int
    labels: dict[str, TurnLabel]
    """By task id, for the tasks of these calls and rounds."""


def session_view(snapshot: Snapshot, session_id: str, *, turns: Paging, calls: Paging, rounds: Paging) -> SessionView:
    session, places = read_session(snapshot, session_id), snapshot.sessions.places(session_id)
    numbers = turn_numbers(places)
    indexes = {
        place.id: index
        for index, place in enumerate(places, 1)
        if turns.offset < numbers[place.task_id].number <= turns.offset + turns.limit
    }
    tasks = sorted(snapshot.tasks.with_keys(list(indexes), with_steps=False), key=lambda task: indexes[task.id])
    details = session_details(snapshot, session, tasks, calls)
    some_rounds = snapshot.sessions.latest_rounds(session_id, rounds.limit, rounds.offset)
    named = {call.task_id for call in details["calls"]} | {one.task_id for one in some_rounds}
    return SessionView.model_validate(
        {
            **details,
            "turns": [turn_of(task, session, indexes[task.id], numbers[task.task_id], None) for task in tasks],
            "turn_count": sum(not one.nested for one in numbers.values()),
            "rounds": list(map(message_of, some_rounds)),
            "round_count": snapshot.sessions.round_count(session_id),
            "labels": {
                place.task_id: TurnLabel(turn_number=one.number, nested=one.nested, status=place.status)
                for place in places
                if place.task_id in named and (one := numbers[place.task_id])
            },
        }
    )
