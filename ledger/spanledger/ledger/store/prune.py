"""Deleting for good: the facts go with the rows, so that nothing can rebuild them."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from sqlalchemy import ColumnElement, Connection, and_, select, text, union

from spanledger.ledger.accounting.ownership import spans_behind
from spanledger.ledger.accounting.settle import settle
from spanledger.ledger.accounting.tasks import Replay
from spanledger.ledger.facts import Fact
from spanledger.ledger.pricing.book import PriceBook
from spanledger.ledger.store import partners, schema
from spanledger.ledger.store.bulk import batches, delete_in, select_in
from spanledger.ledger.store.chunks import find_traces, load_facts, replace_facts
from spanledger.ledger.store.database import Database
from spanledger.ledger.store.results import write_results
from spanledger.ledger.store.schema import messages, run_events, steps, subagents, tasks, traces
from spanledger.ledger.store.settler import Settler
from spanledger.ledger.store.settling import Settling

SKELETON_LIFETIME_S = 24 * 3600
_TRACES_PER_TRANSACTION = 500
_HAS_NO_ROW = and_(
    *(~select(table.c.trace).where(table.c.trace == traces.c.id).exists() for table in (tasks, run_events, subagents))
)


@dataclass(frozen=True)
class Selection:
    """One run, or the tasks that began before a time, or both conditions."""

    run_id: str | None = None
    before_ns: int | None = None

    @property
    def tasks(self) -> list[ColumnElement[bool]]:
        conditions = [] if self.run_id is None else [tasks.c.run_id == self.run_id]
        return conditions if self.before_ns is None else [*conditions, tasks.c.started_ns < self.before_ns]

    @property
    def events(self) -> list[ColumnElement[bool]]:
        """A run keeps its start, end and gaps while it keeps a task."""
        conditions = [] if self.run_id is None else [run_events.c.run_id == self.run_id]
        if self.before_ns is None:
            return conditions
        other = run_events.alias()
        later_task = select(tasks.c.id).where(
            tasks.c.run_id == run_events.c.run_id, tasks.c.started_ns >= self.before_ns
        )
        later_event = select(other.c.at_ns).where(
            other.c.run_id == run_events.c.run_id, other.c.at_ns >= self.before_ns
        )
        return [*conditions, ~later_task.exists(), ~later_event.exists()]

    def holds(self, replay: Replay) -> bool:
        return self.run_id in (None, replay.run_id) and (self.before_ns is None or replay.started_ns < self.before_ns)


def delete_selection(database: Database, settler: Settler, selection: Selection) -> None:
    for keys in _selected_traces(database, selection):
        with settler.transaction() as work:
            _overwrite_freed_space(work.connection)
            _delete_from(work, keys, selection)
    for keys in _traces_without_rows(database):
        with settler.transaction() as work:
            _overwrite_freed_space(work.connection)
            _delete_traces(work.connection, _replays_among(work.connection, keys, selection))
    _empty_log(database)


def delete_text(database: Database, selection: Selection) -> None:
    for keys in _selected_traces(database, selection):
        with database.settling() as connection:
            _overwrite_freed_space(connection)
            group = _with_partners(connection, keys)
            doomed = {
                row.id
                for row in select_in(connection, select(tasks.c.id).where(*selection.tasks), tasks.c.trace, group)
            }
            kept = {row.id for row in select_in(connection, select(tasks.c.id), tasks.c.trace, group)} - doomed
            needed = select_in(connection, select(steps.c.trace, steps.c.digest), steps.c.task, kept)
            _delete_messages(connection, group, keep={(trace, digest) for trace, digest in needed if digest})
    for keys in _traces_without_rows(database):
        with database.settling() as connection:
            _overwrite_freed_space(connection)
            delete_in(connection, messages.c.trace, _replays_among(connection, keys, selection))
    _empty_log(database)


def expire_skeletons(database: Database, *, lifetime_s: float = SKELETON_LIFETIME_S) -> None:
    """Delete the traces that have shown no GenAI span in all that time."""
    old = traces.c.touched_ns < time.time_ns() - int(lifetime_s * 1e9)
    query = select(traces.c.id).where(text(schema.IS_SKELETON), old).limit(_TRACES_PER_TRANSACTION)
    while True:
        with database.writing() as connection:
            keys = connection.scalars(query.with_for_update(skip_locked=True)).all()
            _delete_traces(connection, list(keys))
        if len(keys) < _TRACES_PER_TRANSACTION:
            return


def _selected_traces(database: Database, selection: Selection) -> Iterator[list[int]]:
    queries = [select(tasks.c.trace).where(*selection.tasks), select(run_events.c.trace).where(*selection.events)]
    if selection.run_id is None:
        has_task = select(tasks.c.id).where(tasks.c.task_id == subagents.c.task_id).exists()
        queries.append(select(subagents.c.trace).where(~has_task))
    with database.reading() as connection:
        return batches(sorted(connection.scalars(union(*queries))), _TRACES_PER_TRANSACTION)


def _traces_without_rows(database: Database) -> Iterator[list[int]]:
    query = select(traces.c.id).where(traces.c.relevant == 1, _HAS_NO_ROW).order_by(traces.c.id)
    with database.reading() as connection:
        return batches(connection.scalars(query).all(), _TRACES_PER_TRANSACTION)


def _replays_among(connection: Connection, keys: list[int], selection: Selection) -> list[int]:
    """A turn of declared clones has no row and no link to its original, so only its facts can tell where it belongs."""
    stored = find_traces(connection, keys)
    load_facts(connection, stored)
    found = [
        trace.key
        for trace in stored
        if not trace.new
        and any(fact.call_labels and fact.call_labels.deduplicated_from for fact in trace.old)
        and any(map(selection.holds, settle([trace.old], PriceBook()).replays))
    ]
    group = _with_partners(connection, found)
    return [row.id for row in select_in(connection, select(traces.c.id).where(_HAS_NO_ROW), traces.c.id, group)]


def _with_partners(connection: Connection, keys: list[int]) -> set[int]:
    found, pending = set(keys), set(keys)
    while pending:
        pending = {key for pair in partners.linked_pairs(connection, pending) for key in pair} - found
        found |= pending
    return found


def _delete_from(work: Settling, keys: list[int], selection: Selection) -> None:
    connection = work.connection
    group = _with_partners(connection, keys)
    # No writer may add to these traces meanwhile.
    select_in(connection, select(traces.c.id).order_by(traces.c.trace_id).with_for_update(), traces.c.id, group)
    stored = find_traces(connection, group)
    load_facts(connection, stored)
    doomed_tasks = select_in(connection, select(tasks.c.task_id).where(*selection.tasks), tasks.c.trace, group)
    doomed_runs = select_in(connection, select(run_events.c.run_id).where(*selection.events), run_events.c.trace, group)
    doomed = spans_behind(
        [trace.old + trace.new for trace in stored],
        work.prices,
        task_ids={row.task_id for row in doomed_tasks},
        run_ids={row.run_id for row in doomed_runs},
        frames_before_ns=None if selection.run_id else selection.before_ns,
    )

    emptied, changed = [], []
    for trace in stored:
        facts = trace.old + trace.new
        kept = [fact for fact in facts if (fact.trace_id, fact.span_id, fact.start_ns) not in doomed]
        if not kept:
            emptied.append(trace)
            continue
        changed.append(trace)
        if len(kept) < len(facts):
            trace.received += 1  # so that no process goes on from what it remembers of the trace
            connection.execute(traces.update().where(traces.c.id == trace.key).values(received=trace.received))
            replace_facts(connection, trace, kept)
            _delete_messages(connection, {trace.key}, keep={(trace.key, digest) for digest in _digests(kept)})
            trace.settled = 0
    write_results(connection, {trace.trace_id: trace.key for trace in emptied}, [])
    _delete_traces(connection, [trace.key for trace in emptied])
    work.settle(changed)


def _digests(facts: list[Fact]) -> set[int | None]:
    refs = [ref for fact in facts if fact.model for ref in (*fact.model.prompt, fact.model.answer)]
    refs += [fact.tool.result for fact in facts if fact.tool]
    return {ref.digest for ref in refs if ref}


def _delete_messages(connection: Connection, keys: set[int], *, keep: set[tuple[int, int | None]]) -> None:
    shared = {trace for trace, _ in keep}
    delete_in(connection, messages.c.trace, keys - shared)
    for trace, digest in select_in(
        connection, select(messages.c.trace, messages.c.digest), messages.c.trace, keys & shared
    ):
        if (trace, digest) not in keep:
            connection.execute(messages.delete().where(messages.c.trace == trace, messages.c.digest == digest))


def _delete_traces(connection: Connection, keys: list[int]) -> None:
    for table in (schema.fact_chunks, messages, schema.call_windows, schema.links, schema.rounds):
        delete_in(connection, table.c.trace, keys)
    delete_in(connection, traces.c.id, keys)


def _overwrite_freed_space(connection: Connection) -> None:
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql("PRAGMA secure_delete = ON")


def _empty_log(database: Database) -> None:
    if database.path:
        with database.connected() as connection:
            connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")
