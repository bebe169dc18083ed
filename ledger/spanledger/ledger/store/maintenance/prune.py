"""Pruning in short transactions, beside intake and on a disk that may be full."""

import os
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from itertools import chain

from sqlalchemy import ColumnElement, Connection, case, func, select, text, true

from spanledger.ledger.accounting.calls.candidates import groups_of
from spanledger.ledger.accounting.redaction import KEY_BYTES
from spanledger.ledger.accounting.settle import settle
from spanledger.ledger.accounting.spans_of_tasks import spans_behind
from spanledger.ledger.errors import StoreBusy, StoreUnavailable
from spanledger.ledger.store.db import schema
from spanledger.ledger.store.db.database import Database, outlasting
from spanledger.ledger.store.db.schema import HAS_NO_GENAI, SET_ASIDE, messages, run_events, settings, tasks, traces
from spanledger.ledger.store.db.settings import get_setting, put_setting
from spanledger.ledger.store.db.statements import batches, delete_in, select_in
from spanledger.ledger.store.facts.call_windows import delete_windows
from spanledger.ledger.store.facts.chunks import (
    DamagedFacts,
    StoredTrace,
    find_traces,
    keep_only_messages,
    load_facts,
    load_readable,
    replace_facts,
)
from spanledger.ledger.store.facts.filing import forget_lost_filing
from spanledger.ledger.store.maintenance.paging import Pages, pages_where
from spanledger.ledger.store.maintenance.redacting import redact
from spanledger.ledger.store.maintenance.selection import (
    PruneSelection,
    Survey,
    advance_versions,
    candidates,
    lock_against_intake,
)
from spanledger.ledger.store.settle import claims, related_traces
from spanledger.ledger.store.settle.scheduler import in_transactions
from spanledger.ledger.store.settle.settler import Settler
from spanledger.ledger.store.settle.transaction import SettleTransaction
from spanledger.ledger.store.sums import refresh

# JOINED Pruning in short transactions, beside intake and on a disk that may be full.


WITHOUT_GENAI_LIFETIME_S = 24 * 3600
ATTEMPTS = 14  # enough to halve any portion down to one trace
_ERASURE_KEY = "erasure_key"

_Job = Callable[[list[int], SettleTransaction], None]


def prune(
    database: Database, settler: Settler, selection: PruneSelection, content_only: bool, goes_on: Callable[[], bool]
) -> None:
    with database.reading() as connection:
        survey = Survey(connection, selection)
    pages = candidates(database, survey)
    job: _Job = partial(delete, selection)
    if content_only:
        job = partial(redact, survey, _erasure_key(database) if selection.erases else os.urandom(KEY_BYTES))
        pages = chain(pages, _without_genai(database, selection.traces))
    for versions in chain.from_iterable(map(in_transactions, pages)):
        if not goes_on():
            return
        _work_through(database, list(versions), partial(_attempt, settler, job))
    if not content_only:
        _delete_without_genai(database, selection.traces)
    if selection.erases:
        with database.writing() as connection:
            delete_in(connection, settings.c.name, [_ERASURE_KEY])
    database.checkpoint("TRUNCATE")  # the log still holds the deleted text


def expire_traces_without_genai(database: Database, *, lifetime_s: float = WITHOUT_GENAI_LIFETIME_S) -> None:
    """Delete the traces that have shown no GenAI span in all that time."""
    _delete_without_genai(database, traces.c.touched_ns < time.time_ns() - int(lifetime_s * 1e9))


def _erasure_key(database: Database) -> bytes:
    """It is stored until the erasure ends, so that one which is interrupted goes on with the same pseudonyms."""
    with database.writing() as connection:
        put_setting(connection, _ERASURE_KEY, fresh := os.urandom(KEY_BYTES).hex(), if_new=True)
        return bytes.fromhex(get_setting(connection, _ERASURE_KEY) or fresh)


def _attempt(settler: Settler, job: _Job, keys: list[int]) -> None:
    def run(work: SettleTransaction) -> None:
        _overwrite_freed_space(work.connection)
        job(keys, work)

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
            delete_traces(connection, [row.id for row in select_in(connection, query, traces.c.id, keys)])

    for keys in batches(row.id for page in _without_genai(database, condition) for row in page):
        _work_through(database, keys, delete_if_still_so)


def _without_genai(database: Database, condition: ColumnElement[bool]) -> Pages:
    return pages_where(database.reading, text(HAS_NO_GENAI), condition, by="touched_ns")


def _work_through(database: Database, keys: list[int], remove: Callable[[list[int]], None]) -> None:
    """Removing takes room in SQLite's log. Where there is little, it goes in smaller portions."""
    size, failures = len(keys), 0
    while keys:
        try:
            outlasting(partial(remove, keys[:size]))
            keys, failures = keys[size:], 0
        except StoreUnavailable as error:
            failures += 1
            if failures == ATTEMPTS or isinstance(error, StoreBusy) or not database.path:
                raise
            database.checkpoint("RESTART")
            size = max(size // 2, 1)


def _overwrite_freed_space(connection: Connection) -> None:
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql("PRAGMA secure_delete = ON")


# JOINED Deleting traces, or some of their spans. Rows alone tell the traces that go whole from those that lose a part.


_OF_TASK = (schema.calls, schema.steps, schema.subtotals, schema.flags, schema.tags, schema.findings)
_OF_TRACE = (tasks, run_events, schema.subagents, schema.rounds, schema.links, schema.claims)


def delete(selection: PruneSelection, keys: list[int], work: SettleTransaction) -> None:
    whole, in_part, claimed = _sort_out(work, keys, selection)
    delete_traces(work.connection, whole)
    left = _delete_in_part(work, in_part, selection) if in_part else []
    work.settle(left + [trace for trace in _heirs_of(work, claimed) if trace.key not in in_part])


def delete_traces(connection: Connection, keys: Collection[int]) -> None:
    """Whole, and without reading their facts."""
    gone = select_in(connection, select(tasks.c.id, tasks.c.run_id, tasks.c.session_id), tasks.c.trace, keys)
    events = select_in(connection, select(run_events.c.run_id), run_events.c.trace, keys)
    task_keys, in_order = sorted(row.id for row in gone), sorted(keys)
    for table in _OF_TASK:
        delete_in(connection, table.c.task, task_keys)
    for table in (*_OF_TRACE, schema.fact_chunks, messages):
        delete_in(connection, table.c.trace, in_order)
    delete_windows(connection, keys)
    delete_in(connection, traces.c.id, in_order)
    if gone or events:
        run_ids, session_ids = {row.run_id for row in gone + events}, {row.session_id for row in gone}
        refresh.mark(connection, task_keys, run_ids=run_ids, session_ids=session_ids - {None})


def _delete_in_part(work: SettleTransaction, group: set[int], selection: PruneSelection) -> list[StoredTrace]:
    """The spans behind the selected rows go. Returns what is left of the traces, which must be settled again."""
    connection = work.connection
    stored = [trace for trace in find_traces(connection, group) if not trace.is_set_aside]
    load_facts(connection, stored)
    first_holders = claims.first_holders(connection, claims.keys_claimed_by(connection, group))
    doomed_tasks = select_in(connection, select(tasks.c.task_id).where(selection.tasks), tasks.c.trace, group)
    doomed_runs = select_in(connection, select(run_events.c.run_id).where(selection.events), run_events.c.trace, group)
    doomed = spans_behind(
        [trace.old + trace.new for trace in stored],
        work.prices,
        {key for key, holder in first_holders.items() if holder not in group},
        task_ids={row.task_id for row in doomed_tasks},
        run_ids={row.run_id for row in doomed_runs},
        reports_before_ns=None if selection.run_id or selection.where else selection.before_ns,
    )

    left, changed = [], []
    for trace in stored:
        facts = trace.old + trace.new
        if kept := [fact for fact in facts if (fact.trace_id, fact.span_id, fact.start_ns) not in doomed]:
            left.append(trace)
        if 0 < len(kept) < len(facts):
            trace.old, trace.new = kept, []
            trace.start_afresh()
            changed.append(trace)
    advance_versions(connection, changed)
    replace_facts(connection, changed)
    keep_only_messages(connection, by_key := {trace.key: trace.old for trace in changed})
    forget_lost_filing(connection, by_key)
    delete_traces(connection, {trace.key for trace in stored} - {trace.key for trace in left})
    return left


def _heirs_of(work: SettleTransaction, keys: set[int]) -> list[StoredTrace]:
    """The traces that have become the first to hold these keys. It locks them."""
    holders = set(claims.first_holders(work.connection, keys).values())
    heirs = [trace.key for trace in find_traces(work.connection, holders) if trace.has_lost_claims]
    work.locks.require(heirs)
    return [trace for trace in find_traces(work.connection, heirs) if not trace.is_set_aside]


def _sort_out(
    work: SettleTransaction, keys: list[int], selection: PruneSelection
) -> tuple[set[int], set[int], set[int]]:
    """The traces that go whole, those that lose a part with all their relations, and the keys that they may give up.

    It locks all that it returns. Related traces share their fate, so that no duplicate or replay can surface.
    """
    connection, reached, pairs = work.connection, set(keys), set[tuple[int, int]]()
    judged, with_selected_rows, selected, claimed = set[int](), set[int](), set[int](), set[int]()
    while reached:  # a trace that replays one call may hold the original of the next
        more_with_rows, more_selected = _judge(work, reached, selection)
        judged |= reached
        with_selected_rows |= more_with_rows
        selected |= more_selected
        losing = more_with_rows | more_selected
        claimed |= (more_claimed := claims.keys_claimed_by(connection, losing))
        work.locks.hold_keys(more_claimed)
        replays = claims.replays(connection, losing, more_claimed)
        pairs |= replays | related_traces.all_linked_pairs(connection, losing.union(*replays))
        reached = set().union(*pairs) - judged
        work.locks.require(reached)

    whole, in_part = selected.difference(*pairs), (with_selected_rows - selected).difference(*pairs)
    for group in groups_of(pairs):
        if group <= selected:
            whole |= group
        elif group & with_selected_rows:
            in_part |= group
    # Nothing could be taken out of these.
    whole |= {trace.key for trace in find_traces(connection, in_part & selected) if trace.is_set_aside}
    return whole, in_part, claimed


def _judge(work: SettleTransaction, keys: Collection[int], selection: PruneSelection) -> tuple[set[int], set[int]]:
    """The traces that have a selected row, and those that hold nothing else."""
    connection = work.connection
    selected = lock_against_intake(connection, keys, selection)
    with_selected_rows, with_other_rows = _by_rows(connection, keys, selection)
    if selection.where:
        without_rows = find_traces(connection, set(keys) - with_selected_rows - with_other_rows)
        readable, _ = load_readable(connection, without_rows)
        selected = {one.key for one in readable if not selection.sessions_in(one).others}
    selected = (selected | with_selected_rows) - with_other_rows
    for trace in find_traces(connection, selected):
        if trace.is_set_aside:
            if _has_other_spans(connection, trace, selection):
                selected.remove(trace.key)
        elif trace.settled < trace.received and not _new_spans_are_selected(work, trace, selection):
            selected.remove(trace.key)
    return with_selected_rows, selected


def _by_rows(connection: Connection, keys: Collection[int], selection: PruneSelection) -> tuple[set[int], set[int]]:
    selected, others = set(), set()
    is_of_run = run_events.c.kind != SET_ASIDE if selection.where else true()  # filters say nothing of the others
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
    """The rows of a trace that is set aside do not tell."""
    if not (selection.where or selection.before_ns is not None) or not load_readable(connection, [trace])[0]:
        return False
    if selection.where:
        return bool(selection.sessions_in(trace).others)
    return any(fact.start_ns >= (selection.before_ns or 0) for fact in trace.old + trace.new)


def _new_spans_are_selected(work: SettleTransaction, trace: StoredTrace, selection: PruneSelection) -> bool:
    """On a full disk, a trace cannot be settled first."""
    with suppress(DamagedFacts):
        load_facts(work.connection, [trace])
    result = settle([trace.old + trace.new] if trace.old or trace.new else [], work.prices)
    if selection.where:  # which need rows
        return not (result.tasks or result.run_events)
    events_go = selection.before_ns is None and all(selection.run_id == run_id for run_id, _ in result.run_events)
    tasks_go = all(selection.holds(task.run_id, task.last_started_ns) for task in result.tasks)
    return tasks_go and (events_go or not result.run_events)
