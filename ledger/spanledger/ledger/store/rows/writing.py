"""Replacing the derived rows of some traces with what they have now settled to."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from typing import Any

from sqlalchemy import Connection, Table, func, select

from spanledger.ledger.accounting.settle import Settlement
from spanledger.ledger.accounting.tasks.tally import Tally
from spanledger.ledger.accounting.tasks.task import SettledTask
from spanledger.ledger.store.db import schema
from spanledger.ledger.store.db.bulk import batches, delete_in, insert_rows, select_in
from spanledger.ledger.store.db.schema import (
    calls,
    findings,
    flags,
    run_events,
    sessions,
    steps,
    subagents,
    subtotals,
    tags,
    tasks,
)
from spanledger.ledger.store.rows import building
from spanledger.ledger.store.rows.round_feed import update_rounds
from spanledger.ledger.store.sums import stale


def write_results(connection: Connection, keys: dict[bytes, int], settlements: list[Settlement]) -> int:
    """`keys` names every trace whose rows are replaced. Returns the number of new conflicts over a session's mode."""
    settled = [task for settlement in settlements for task in settlement.tasks]
    in_part = {keys[trace_id]: ids for one in settlements for trace_id, ids in one.changes_only.items()}
    in_full = [key for key in keys.values() if key not in in_part]
    query = select(tasks.c.task_id, tasks.c.id, tasks.c.run_id, tasks.c.session_id, tasks.c.tool_invocation_mode)
    replaced = select_in(connection, query, tasks.c.trace, in_full)
    replaced += select_in(connection, query, tasks.c.task_id, chain(*in_part.values()))
    before = {row.task_id: row for row in replaced}
    events_before = select_in(connection, select(run_events.c.run_id), run_events.c.trace, keys.values())
    _clear_tasks(connection, before, settled)
    delete_in(connection, run_events.c.trace, keys.values())
    delete_in(connection, subagents.c.trace, in_full)
    for key, ids in in_part.items():
        for batch in batches(ids):
            connection.execute(subagents.delete().where(subagents.c.trace == key, subagents.c.task_id.in_(batch)))

    task_keys = {task_id: row.id for task_id, row in before.items()}
    unseen = [task.task_id for task in settled if task.task_id not in task_keys]
    task_keys.update(zip(unseen, _new_keys(connection, len(unseen), task_keys.values()), strict=True))
    new: dict[Table, list[building.Row]] = defaultdict(list)
    for task in settled:
        _add_task(new, task_keys[task.task_id], task, keys)
    events = [event for settlement in settlements for event in settlement.run_events]
    new[run_events] += [building.run_event_row(keys[fact.trace_id], run_id, fact) for run_id, fact in events]
    new[subagents] += [
        building.subagent_row(keys[one.first.trace_id], one.task_id, position, one.session_id, one.record)
        for settlement in settlements
        for position, one in enumerate(settlement.reported_without_task)
    ]
    for table, table_rows in new.items():
        insert_rows(connection, table, table_rows)
    insert_rows(connection, schema.price_entries, building.price_rows(settled), if_new=True)

    update_rounds(connection, keys, settled, in_part)
    changed = (*before.values(), *settled)
    stale.mark(
        connection,
        task_keys.values(),
        run_ids={one.run_id for one in (*changed, *events_before)} | dict(events).keys(),
        session_ids={one.session_id for one in changed if one.session_id},
    )
    return _mode_conflicts(connection, settled, before)


def _mode_conflicts(connection: Connection, settled: list[SettledTask], before: dict[str, Any]) -> int:
    """How many turns newly declare another mode than their session's first."""
    turns = [task for task in settled if task.session_id and task.labels.tool_invocation_mode]
    query = select(sessions.c.session_id, sessions.c.tool_invocation_mode)
    found = select_in(connection, query, sessions.c.session_id, {turn.session_id for turn in turns})
    modes = {session_id: mode for session_id, mode in found if mode}
    conflicts = 0
    for turn in sorted(turns, key=lambda task: (task.started_ns, task.task_id)):
        mode = turn.labels.tool_invocation_mode
        known = turn.task_id in before and before[turn.task_id].tool_invocation_mode == mode
        conflicts += modes.setdefault(turn.session_id, mode) != mode and not known
    return conflicts


def _new_keys(connection: Connection, count: int, taken: Iterable[int]) -> Iterable[int]:
    if connection.dialect.name == "sqlite":
        last = max([connection.scalar(select(func.max(tasks.c.id))) or 0, *taken])
        return range(last + 1, last + 1 + count)
    return connection.scalars(select(schema.task_keys.next_value()).select_from(func.generate_series(1, count))).all()


def _clear_tasks(connection: Connection, before: dict[str, Any], settled: list[SettledTask]) -> None:
    whole = {row.id for row in before.values()}
    for column in (tasks.c.id, tags.c.task, findings.c.task):
        delete_in(connection, column, whole)
    for task in settled:
        if task.tally.first_index and task.task_id in before:  # a growing trace keeps its final rows
            key = before[task.task_id].id
            whole.remove(key)
            _clear_what_may_change(connection, key, task.tally)
    for column in (calls.c.task, steps.c.task, subtotals.c.task, flags.c.task):
        delete_in(connection, column, whole)


def _clear_what_may_change(connection: Connection, key: int, tally: Tally) -> None:
    for table, may_change in (
        (calls, calls.c.call_index >= tally.first_index),
        (steps, steps.c.step_index >= tally.transcript.first_index),
        (subtotals, subtotals.c.position >= tally.subtotals.first_index),
        (flags, flags.c.position >= tally.subtotals.first_index),
        (flags, flags.c.position == schema.WHOLE_TASK),
    ):
        connection.execute(table.delete().where(table.c.task == key, may_change))


def _add_task(new: dict[Table, list[building.Row]], key: int, task: SettledTask, traces: dict[bytes, int]) -> None:
    tally, trace = task.tally, traces[task.trace_id]
    new[tasks].append(building.task_row(key, trace, task))
    new[calls] += [
        building.call_row(key, index, call, task) for index, call in enumerate(tally.calls, tally.first_index)
    ]
    new[steps] += building.step_rows(key, task, traces)
    new[subtotals] += building.subtotal_rows(key, task)
    new[flags] += building.flag_rows(key, task)
    new[findings] += building.finding_rows(key, task)
    new[tags] += building.tag_rows(key, task)
    new[subagents] += [
        building.subagent_row(trace, task.task_id, position, task.session_id, record)
        for position, record in enumerate(task.subagents)
    ]
