"""Routes that only the page uses. They change with it, and are no part of the public API."""

from contextlib import suppress
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Request

from spanledger.api.parameters import Limit, Offset, TheStore
from spanledger.ledger.reports.arrivals import arrivals_hint
from spanledger.ledger.reports.parameters import Paging, period_of
from spanledger.ledger.reports.questions import question_of
from spanledger.ledger.reports.session_view import SessionView, session_view
from spanledger.ledger.reports.timeline import Measure, Timeline, timeline
from spanledger.ledger.store import CopyUnavailable
from spanledger.ledger.text import label

router = APIRouter(prefix="/api/_page", include_in_schema=False)


@router.get("/arrivals")
def arrivals(store: TheStore) -> dict[str, str | None]:
    with store.reading() as snapshot:
        return {"hint": None if snapshot.runs.newest(1) else arrivals_hint(snapshot)}


@router.get("/timeline")
def spend_over_time(
    request: Request,
    store: TheStore,
    group_by: Annotated[list[str], Query()],
    where: Annotated[list[str] | None, Query()] = None,
    since: str | None = None,
    until: str | None = None,
    measure: Measure = "cost",
) -> Timeline:
    """From the engine that `/api/usage` would use."""
    period = period_of(since, until)
    analytics = request.app.state.analytics
    can_ask_copy = analytics and analytics.ready_to_answer() is not None
    with store.reading() as snapshot:
        question = question_of(snapshot, group_by=group_by, where=where, period=period)
        if can_ask_copy:
            with suppress(CopyUnavailable):
                return timeline(partial(analytics.groups, snapshot), question, measure)
        return timeline(snapshot.usage.groups, question, measure)


@router.get("/session")
def session(
    store: TheStore, id: str, limit: Limit, round_limit: Limit, turns: Offset, calls: Offset, rounds: Offset
) -> SessionView:
    """`turns`, `calls` and `rounds` are offsets."""
    pages = {"turns": Paging(limit, turns), "calls": Paging(limit, calls), "rounds": Paging(round_limit, rounds)}
    with store.reading() as snapshot:
        return session_view(snapshot, label(id) or "", **pages)
