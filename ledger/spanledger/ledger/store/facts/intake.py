"""Intake: storing a batch of facts in one transaction. It is durable on return, and safe to repeat."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection
from operator import itemgetter
from typing import Any

from sqlalchemy import Connection, bindparam, case, select

from spanledger.ledger.dialects.reading import Batch
from spanledger.ledger.facts import Fact
from spanledger.ledger.store.db.database import Database, format_of
from spanledger.ledger.store.db.schema import REVISION, fact_chunks, messages, traces
from spanledger.ledger.store.db.statements import among, insert_rows, row_type, select_in, upsert_rows
from spanledger.ledger.store.facts.call_index import replace_windows, store_windows
from spanledger.ledger.store.facts.stored_traces import (
    ChunkRow,
    MessageRow,
    filing_of,
    find_traces,
    load_readable,
    pack,
)

_TraceRow = row_type(traces)
_MARK_DIRTY = """
    ON CONFLICT (trace_id) DO UPDATE SET
        received = known.received + excluded.received,
        relevant = known.relevant | excluded.relevant,
        touched_ns = excluded.touched_ns,
        noted_ns = CASE WHEN known.noted_ns = known.touched_ns THEN excluded.noted_ns ELSE 0 END,
        started_ns = CASE WHEN excluded.started_ns < known.started_ns THEN excluded.started_ns
            ELSE coalesce(known.started_ns, excluded.started_ns) END,
        awaits_root = known.awaits_root & excluded.awaits_root,
        run_id = coalesce(excluded.run_id, known.run_id),
        session_id = coalesce(excluded.session_id, known.session_id)
    RETURNING trace_id, id, received
"""
_NOTE_LATE = (
    traces.update()
    .where(traces.c.id == bindparam("key"))
    .values(settled=case((traces.c.noted_ns.is_(None), traces.c.settled), else_=0))
)


def append(database: Database, batch: Batch) -> None:
    by_trace: dict[bytes, list[Fact]] = defaultdict(list)
    for fact in batch.facts:
        by_trace[fact.trace_id].append(fact)
    if not by_trace:
        return
    storable, now_ns = database.storable, time.time_ns()
    bodies = {trace_id: pack(facts) for trace_id, facts in by_trace.items()}
    # Rows are locked in the order of their ids, so writers cannot deadlock.
    arrivals = [_trace_row(by_trace[trace_id], now_ns, storable) for trace_id in sorted(by_trace)]
    with database.appending() as connection:
        versions = sorted(upsert_rows(connection, traces, arrivals, _MARK_DIRTY), key=itemgetter(1))
        chunks = [ChunkRow(trace=key, received=received, body=bodies[trace_id]) for trace_id, key, received in versions]
        insert_rows(connection, fact_chunks, chunks)
        keys = {trace_id: key for trace_id, key, _ in versions}
        if format_of(connection) != REVISION:  # a later format may note more, so its processes note these again
            for some in among(connection, traces.c.id, keys.values()):
                connection.execute(traces.update().where(some).values(noted_ns=0))
        store_windows(connection, [(key, received, by_trace[trace_id]) for trace_id, key, received in versions])
        texts = [
            MessageRow(
                trace=keys[trace_id],
                digest=digest,
                content=content and storable(content),
                tool_calls=tool_calls and storable(tool_calls),
            )
            for (trace_id, digest), (content, tool_calls) in batch.texts.items()
            if trace_id in keys
        ]
        insert_rows(connection, messages, texts, if_new=True)


def note_late(database: Database, connection: Connection, keys: Collection[int]) -> None:
    """Fills in the call index, start, run and session of traces that another release stored. The caller locks them."""
    # Read before the facts, so that a trace which receives more meanwhile stays unnoted.
    known = select_in(connection, select(traces), traces.c.id, keys)
    readable, _ = load_readable(connection, find_traces(connection, keys))  # the settler sets the damaged ones aside
    loaded = {trace.key: trace for trace in readable}
    replace_windows(connection, list(loaded.values()))
    notes = []
    for row in sorted(known, key=lambda row: row.trace_id):  # the order in which `append` locks them
        started_ns, run_id, session_id = row.started_ns or row.touched_ns, row.run_id, row.session_id
        if (trace := loaded.get(row.id)) and (facts := trace.old + trace.new):
            arrival = _trace_row(facts, row.touched_ns, database.storable)
            started_ns, run_id, session_id = arrival.started_ns, arrival.run_id, arrival.session_id
        noted = {"noted_ns": row.touched_ns, "started_ns": started_ns, "run_id": run_id, "session_id": session_id}
        notes.append({"key": row.id, **noted})
    if notes:
        connection.execute(_NOTE_LATE, notes)


def _trace_row(facts: list[Fact], now_ns: int, storable: Callable[[str], str]) -> Any:
    relevant, awaits_root, started_ns = 0, 1, facts[0].start_ns
    for fact in facts:
        if fact.role != "other" or fact.task_end or fact.signs or fact.batch or fact.record:
            relevant = 1
        if not fact.parent_id or fact.task_end or fact.marker or fact.parent_is_elsewhere:
            awaits_root = 0
        if fact.start_ns < started_ns:
            started_ns = fact.start_ns
    run_id, session_id = filing_of(facts)
    return _TraceRow(
        trace_id=facts[0].trace_id,
        received=len(facts),
        settled=0,
        relevant=relevant,
        touched_ns=now_ns,
        noted_ns=now_ns,
        started_ns=started_ns,
        awaits_root=awaits_root,
        run_id=run_id and storable(run_id),
        session_id=session_id and storable(session_id),
    )
