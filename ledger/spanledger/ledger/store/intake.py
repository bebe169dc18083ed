"""Storing facts. Durable on return, and safe to repeat."""

import time
from collections import defaultdict

from sqlalchemy import Connection

from spanledger.ledger.dialects.reading import Batch
from spanledger.ledger.facts import Fact
from spanledger.ledger.store.bulk import batches, insert_rows, placeholder
from spanledger.ledger.store.chunks import pack
from spanledger.ledger.store.database import Database
from spanledger.ledger.store.schema import fact_chunks, messages, traces

_MARK_DIRTY = f"""
    INSERT INTO {traces.name} AS known (trace_id, received, settled, relevant, touched_ns) VALUES {{rows}}
    ON CONFLICT (trace_id) DO UPDATE SET
        received = known.received + excluded.received,
        relevant = known.relevant | excluded.relevant,
        touched_ns = excluded.touched_ns
    RETURNING trace_id, id, received
"""


def append(database: Database, batch: Batch) -> None:
    by_trace: dict[bytes, list[Fact]] = defaultdict(list)
    for fact in batch.facts:
        by_trace[fact.trace_id].append(fact)
    if not by_trace:
        return
    bodies = {trace_id: pack(facts) for trace_id, facts in by_trace.items()}
    with database.writing() as connection:
        marks = _mark_dirty(connection, by_trace)
        insert_rows(connection, fact_chunks, sorted((*marks[trace_id], body) for trace_id, body in bodies.items()))
        texts = [
            (marks[trace_id][0], digest, *text) for (trace_id, digest), text in batch.texts.items() if trace_id in marks
        ]
        insert_rows(connection, messages, texts, if_new=True)


def _mark_dirty(connection: Connection, by_trace: dict[bytes, list[Fact]]) -> dict[bytes, tuple[int, int]]:
    """Each trace's key and new version. Rows are locked in the order of their ids, so writers cannot deadlock."""
    mark = placeholder(connection)
    row, now_ns = f"({mark}, {mark}, 0, {mark}, {mark})", time.time_ns()
    marks = {}
    for trace_ids in batches(sorted(by_trace)):
        values: list[bytes | int] = []
        for trace_id in trace_ids:
            facts = by_trace[trace_id]
            relevant = any(fact.role != "other" or fact.task_end for fact in facts)
            values += (trace_id, len(facts), int(relevant), now_ns)
        statement = _MARK_DIRTY.format(rows=",".join([row] * len(trace_ids)))
        for trace_id, key, received in connection.exec_driver_sql(statement, tuple(values)).all():
            marks[trace_id] = (key, received)
    return marks
