"""Pruning: deleting traces or some of their spans, in short transactions, beside intake and on a disk that may be full.

Derived rows alone tell the traces that go whole from those that lose a part. `redacting` removes only content.
"""

import os
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from itertools import chain

from sqlalchemy import ColumnElement, Connection, case, func, select, text, true

from spanledger.ledger.accounting.calls.candidates import connected_components
from spanledger.ledger.accounting.redaction import KEY_BYTES
from spanledger.ledger.accounting.settle import settle
from spanledger.ledger.accounting.spans_of_tasks import spans_to_delete
from spanledger.ledger.errors import StoreBusy, StoreUnavailable
from spanledger.ledger.store.db import schema
from spanledger.ledger.store.db.database import Database, retry_while_busy
from spanledger.ledger.store.db.schema import HAS_NO_GENAI, SET_ASIDE, run_events, settings, tasks, traces
from spanledger.ledger.store.db.settings import get_setting, put_setting
from spanledger.ledger.store.db.statements import batches, delete_in, select_in
from spanledger.ledger.store.facts.call_index import delete_windows
from spanledger.ledger.store.facts.stored_traces import (
    DamagedFacts,
    StoredTrace,
    find_traces,
    forget_lost_filing,
    keep_only_messages,
    load_facts,
    load_readable,
    replace_facts,
)
from spanledger.ledger.store.maintenance.redacting import redact
from spanledger.ledger.store.maintenance.selection import (
    FilterMatches,
    PruneSelection,
    TracePages,
    advance_versions,
    candidate_traces,
    lock_against_intake,
    pages_where,
)
from spanledger.ledger.store.settle import related_traces
from spanledger.ledger.store.settle.scheduler import in_transactions
from spanledger.ledger.store.settle.settler import Settler
from spanledger.ledger.store.settle.transaction import SettleTransaction
from spanledger.ledger.store.sums import mark_stale

WITHOUT_GENAI_LIFETIME_S = 24 * 3600
_ATTEMPTS = 14  # enough to halve any portion down to one trace
_ERASURE_KEY = "erasure_key"

_Job = Callable[[list[int], SettleTransaction], None]


def prune(
    database: Database, settler: Settler, selection: PruneSelection, content_only: bool, goes_on: Callable[[], bool]
) -> None:
    with database.reading() as connection:
        matches = FilterMatches(connection, selection)
    pages = candidate_traces(database, matches)
    job: _Job = partial(_delete_selected, selection)
    if content_only:
        job = partial(redact, matches, _erasure_key(database) if selection.erases else os.urandom(KEY_BYTES))
        pages = chain(pages, _without_genai(database, selection.traces))
    for versions in chain.from_iterable(map(in_transactions, pages)):
        if not goes_on():
            return
        _remove_in_portions(database, list(versions), partial(_run_job, settler, job))
    if not content_only:
        _delete_without_genai(database, selection.traces)
    if selection.erases:
        with database.writing() as connection:
            delete_in(connection, settings.c.name, [_ERASURE_KEY])
    database.checkpoint("TRUNCATE")  # the log still holds the deleted text


def expire_traces_without_genai(database: Database, *, lifetime_s: float = WITHOUT_GENAI_LIFETIME_S) -> None:
    """Deletes the traces that have no GenAI span and have received nothing for `lifetime_s`."""
    _delete_without_genai(database, traces.c.touched_ns < time.time_ns() - int(lifetime_s * 1e9))


def _erasure_key(database: Database) -> bytes:
    """The key for pseudonyms. It is stored until the erasure ends, so an interrupted one goes on with the same key."""
    with database.writing() as connection:
        put_setting(connection, _ERASURE_KEY, fresh := os.urandom(KEY_BYTES).hex(), if_new=True)
        return bytes.fromhex(get_setting(connection, _ERASURE_KEY) or fresh)


def _run_job(settler: Settler, job: _Job, keys: list[int]) -> None:
    def run(txn: SettleTransaction) -> None:
        _overwrite_freed_space(txn.connection)
        job(keys, txn)

    while True:
        try:
            return settler.holding(keys, run)
        except DamagedFacts as error:
            settler.set_aside(error.trace, error)


def _delete_without_genai(database: Database, condition: ColumnElement[bool]) -> None:
    query = select(traces.c.id).where(text(HAS_NO_GENAI), condition).with_for_update(skip_locked=True)

    def delete_if_still_so(keys: list[int]) -> None:
        with database.writing() as connection:
            _overwrite_freed_space(connection)
            _delete_traces(connection, [row.id for row in select_in(connection, query, traces.c.id, keys)])

    for keys in batches(row.id for page in _without_genai(database, condition) for row in page):
        _remove_in_portions(database, keys, delete_if_still_so)


def _without_genai(database: Database, condition: ColumnElement[bool]) -> TracePages:
    return pages_where(database.reading, text(HAS_NO_GENAI), condition, by="touched_ns")


def _remove_in_portions(database: Database, keys: list[int], remove: Callable[[list[int]], None]) -> None:
    """Removing takes room in SQLite's log, so this halves the portion each time that the disk refuses it."""
    size, failures = len(keys), 0
    while keys:
        try:
            retry_while_busy(partial(remove, keys[:size]))
            keys, failures = keys[size:], 0
        except StoreUnavailable as error:
            failures += 1
            if failures == _ATTEMPTS or isinstance(error, StoreBusy) or not database.path:
                raise
            database.checkpoint("RESTART")
            size = max(size // 2, 1)


def _overwrite_freed_space(connection: Connection) -> None:
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql("PRAGMA secure_delete = ON")


def _delete_selected(selection: PruneSelection, keys: list[int], txn: SettleTransaction) -> None:
    whole, in_part, claimed = _plan_deletion(txn, keys, selection)
    _delete_traces(txn.connection, whole)
    left = _delete_in_part(txn, in_part, selection) if in_part else []
    txn.settle(left + [trace for trace in _new_first_holders(txn, claimed) if trace.key not in in_part])


def _delete_traces(connection: Connection, keys: Collection[int]) -> None:
    """Deletes whole traces, without reading their facts."""
    gone = select_in(connection, select(tasks.c.id, tasks.c.run_id, tasks.c.session_id), tasks.c.trace, keys)
    events = select_in(connection, select(run_events.c.run_id), run_events.c.trace, keys)
    task_keys, in_order = sorted(row.id for row in gone), sorted(keys)
    for table in schema.TASK_TABLES:
        delete_in(connection, table.c.task, task_keys)
    for table in schema.TRACE_TABLES:
        delete_in(connection, table.c.trace, in_order)
    delete_windows(connection, keys)
    delete_in(connection, traces.c.id, in_order)
    if gone or events:
        run_ids, session_ids = {row.run_id for row in gone + events}, {row.session_id for row in gone}
        mark_stale(connection, task_keys, run_ids=run_ids, session_ids=session_ids - {None})


def _delete_in_part(txn: SettleTransaction, group: set[int], selection: PruneSelection) -> list[StoredTrace]:
    """Deletes the spans behind the selected rows. Returns what is left of the traces, which must be settled again."""
    connection = txn.connection
    stored = [trace for trace in find_traces(connection, group) if not trace.is_set_aside]
    load_facts(connection, stored)
    first_holders = related_traces.first_holders(connection, related_traces.keys_claimed_by(connection, group))
    doomed_tasks = select_in(connection, select(tasks.c.task_id).where(selection.tasks), tasks.c.trace, group)
    doomed_runs = select_in(connection, select(run_events.c.run_id).where(selection.events), run_events.c.trace, group)
    doomed = spans_to_delete(
        [trace.old + trace.new for trace in stored],
        txn.prices,
        {key for key, holder in first_holders.items() if holder not in group},
        task_ids={row.task_id for row in doomed_tasks},
        run_ids={row.run_id for row in doomed_runs},
        is_selected=selection.holds_span,
        reports_before_ns=None if selection.run_id or selection.where else selection.before_ns,
    )

    left, changed = [], []
    for trace in stored:
        facts = trace.old + trace.new
        if kept := [one for fact in facts if (one := doomed.get((fact.trace_id, fact.span_id, fact.start_ns), fact))]:
            left.append(trace)
        if kept and kept != facts:
            trace.old, trace.new = kept, []
            trace.start_afresh()
            changed.append(trace)
    advance_versions(connection, changed)
    replace_facts(connection, changed)
    keep_only_messages(connection, by_key := {trace.key: trace.old for trace in changed})
    forget_lost_filing(connection, by_key)
    _delete_traces(connection, {trace.key for trace in stored} - {trace.key for trace in left})
    return left


def _new_first_holders(txn: SettleTransaction, keys: set[int]) -> list[StoredTrace]:
    """Locks and returns the traces that had lost a claim and are now the first to hold one of these keys."""
    holders = set(related_traces.first_holders(txn.connection, keys).values())
    heirs = [trace.key for trace in find_traces(txn.connection, holders) if trace.has_lost_claims]
    txn.locks.require(heirs)
    return [trace for trace in find_traces(txn.connection, heirs) if not trace.is_set_aside]


def _plan_deletion(
    txn: SettleTransaction, keys: list[int], selection: PruneSelection
) -> tuple[set[int], set[int], set[int]]:
    """Returns the traces that go whole, those that lose a part with all their relations, and the keys they claim.

    It locks all that it returns. Related traces are handled together, so that no duplicate or replay can surface.
    """
    connection, reached, pairs = txn.connection, set(keys), set[tuple[int, int]]()
    classified, with_selected_rows, selected, claimed = set[int](), set[int](), set[int](), set[int]()
    while reached:  # a trace that replays one call may hold the original of the next
        more_with_rows, more_selected = _classify(txn, reached, selection)
        classified |= reached
        with_selected_rows |= more_with_rows
        selected |= more_selected
        losing = more_with_rows | more_selected
        claimed |= (more_claimed := related_traces.keys_claimed_by(connection, losing))
        txn.locks.hold_keys(more_claimed)
        replays = related_traces.replays(connection, losing, more_claimed)
        pairs |= replays | related_traces.all_linked_pairs(connection, losing.union(*replays))
        reached = set().union(*pairs) - classified
        txn.locks.require(reached)

    whole, in_part = selected.difference(*pairs), (with_selected_rows - selected).difference(*pairs)
    for group in connected_components(pairs):
        if group <= selected:
            whole |= group
        elif group & with_selected_rows or (group & selected and (selection.run_id or selection.where)):
            in_part |= group
    # A trace that is set aside cannot lose only a part.
    whole |= {trace.key for trace in find_traces(connection, in_part & selected) if trace.is_set_aside}
    return whole, in_part, claimed


def _classify(txn: SettleTransaction, keys: Collection[int], selection: PruneSelection) -> tuple[set[int], set[int]]:
    """Returns the traces that have a selected row, and the traces that hold nothing but what is selected."""
    connection = txn.connection
    selected = lock_against_intake(connection, keys, selection)
    with_selected_rows, with_other_rows = _classify_by_rows(connection, keys, selection)
    if selection.where:
        without_rows = find_traces(connection, set(keys) - with_selected_rows - with_other_rows)
        readable, _ = load_readable(connection, without_rows)
        selected = {one.key for one in readable if not selection.sessions_in(one).others}
    selected = (selected | with_selected_rows) - with_other_rows
    for trace in find_traces(connection, selected):
        if trace.is_set_aside:
            if _has_other_spans(connection, trace, selection):
                selected.remove(trace.key)
        elif trace.settled < trace.received and not _new_spans_are_selected(txn, trace, selection):
            selected.remove(trace.key)
    return with_selected_rows, selected


def _classify_by_rows(
    connection: Connection, keys: Collection[int], selection: PruneSelection
) -> tuple[set[int], set[int]]:
    """Returns the traces that have a selected row, and the traces that have any other row."""
    selected, others = set(), set()
    is_of_run = run_events.c.kind != SET_ASIDE if selection.where else true()  # filters cannot judge set-aside events
    for table, is_selected, counts in ((tasks, selection.tasks, true()), (run_events, selection.events, is_of_run)):
        query = select(table.c.trace, func.count(), func.count(case((is_selected, 1))))
        query = query.where(counts).group_by(table.c.trace)
        for trace, rows, selected_rows in select_in(connection, query, table.c.trace, keys):
            if selected_rows:
                selected.add(trace)
            if selected_rows < rows:
                others.add(trace)
    return selected, others


def _has_other_spans(connection: Connection, trace: StoredTrace, selection: PruneSelection) -> bool:
    """True if a set-aside trace has spans outside the selection. Its rows are out of date, so its facts are read."""
    if not (selection.where or selection.before_ns is not None) or not load_readable(connection, [trace])[0]:
        return False
    if selection.where:
        return bool(selection.sessions_in(trace).others)
    return any(fact.start_ns >= (selection.before_ns or 0) for fact in trace.old + trace.new)


def _new_spans_are_selected(txn: SettleTransaction, trace: StoredTrace, selection: PruneSelection) -> bool:
    """True if all of a dirty trace is selected. It is settled in memory, since a full disk cannot store the result."""
    with suppress(DamagedFacts):
        load_facts(txn.connection, [trace])
    result = settle([trace.old + trace.new] if trace.old or trace.new else [], txn.prices)
    if selection.where:  # filters can judge only stored rows
        return not (result.tasks or result.run_events)
    events_go = selection.before_ns is None and all(selection.run_id == run_id for run_id, _ in result.run_events)
    tasks_go = all(selection.holds(task.run_id, task.last_started_ns) for task in result.tasks)
    return tasks_go and (events_go or not result.run_events)
