"""A trace that cannot be settled keeps its facts and its rows, and leaves a gap on each run that it may belong to."""

import logging
from contextlib import suppress

from sqlalchemy import Connection, select

from spanledger.ledger.errors import LedgerError
from spanledger.ledger.privacy.error_text import Surroundings, without_values
from spanledger.ledger.store.db.bulk import insert_rows, row_type
from spanledger.ledger.store.db.database import Database
from spanledger.ledger.store.db.schema import SET_ASIDE, run_events, tasks, traces
from spanledger.ledger.store.facts.chunks import DamagedFacts, StoredTrace, load_facts, mark_settled
from spanledger.ledger.store.facts.filing import filing_of
from spanledger.ledger.store.sums import stale

logger = logging.getLogger("spanledger")

_MAX_CAUSE_CHARS = 300
_EventRow = row_type(run_events)


def set_aside(database: Database, connection: Connection, trace: StoredTrace, error: Exception) -> None:
    is_expected = isinstance(error, LedgerError | DamagedFacts)
    # Any reader sees the cause, and an error that we did not foresee may quote what the trace holds.
    told = str(error) if is_expected else f"{type(error).__name__}: {without_values(str(error), Surroundings())}"
    cause = told[:_MAX_CAUSE_CHARS].encode("ascii", "backslashreplace").decode().replace("\\u2026", "...")
    if not trace.is_set_aside:
        logger.error("Set trace %s aside: %s", trace.trace_id.hex(), cause, exc_info=None if is_expected else error)
    own = connection.execute(select(traces).where(traces.c.id == trace.key)).one()
    places = {
        (database.fitted(run_id), session_id and database.fitted(session_id))
        for run_id, session_id in _places(connection, trace, (own.run_id, own.session_id))
    }
    at_ns = own.touched_ns if own.started_ns is None else own.started_ns
    rows = [
        _EventRow(
            trace=trace.key,
            run_id=run_id,
            session_id=session_id,
            kind=SET_ASIDE,
            at_ns=at_ns,
            execution_id=trace.trace_id.hex(),
            error_message=cause.replace("\0", ""),
            dropped_spans=0,
        )
        for run_id, session_id in places
    ]
    connection.execute(run_events.delete().where(run_events.c.trace == trace.key, run_events.c.kind == SET_ASIDE))
    insert_rows(connection, run_events, rows)
    stale.mark(connection, (), run_ids={run_id for run_id, _ in places}, session_ids=set())
    mark_settled(connection, [trace], is_set_aside=True)


def _places(
    connection: Connection, trace: StoredTrace, noted: tuple[str | None, str | None]
) -> set[tuple[str, str | None]]:
    """Runs and sessions: those of its rows, those that its facts name, and the one noted when it arrived."""
    named = {noted}
    for table in (tasks, run_events):
        query = select(table.c.run_id, table.c.session_id).where(table.c.trace == trace.key).distinct()
        named.update((run_id, session_id) for run_id, session_id in connection.execute(query))
    with suppress(DamagedFacts):
        load_facts(connection, [trace])
        named.update(filing_of([fact]) for fact in trace.old + trace.new)
    # A span that names no run inherits one, where its trace has any.
    runs = {run_id for run_id, _ in named if run_id}
    places = {
        (one, session_id)
        for run_id, session_id in named
        for one in ([run_id] if run_id else [min(runs)] if runs else [session_id])
        if one
    }
    return places or {(trace.trace_id.hex(), None)}
