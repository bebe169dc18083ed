"""Replacing the derived rows of some traces with what they have now settled to."""

from collections import defaultdict
from itertools import chain
from typing import Any

from msgspec.structs import astuple
from sqlalchemy import Connection, Table, func, select

from spanledger.ledger.accounting.settle import Settlement
from spanledger.ledger.accounting.tasks import Task
from spanledger.ledger.store import rollups, rows, schema
from spanledger.ledger.store.bulk import batches, delete_in, insert_rows, select_in
from spanledger.ledger.store.round_feed import update_rounds
from spanledger.ledger.store.schema import calls, run_events, steps, subagents, subtotals, tags, tasks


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
    last_key = connection.scalar(select(func.max(tasks.c.id))) or 0
    last_key = max([last_key, *task_keys.values()])
    new: dict[Table, list[rows.Row]] = defaultdict(list)
    for task in settled:
        if task.task_id not in task_keys:
            task_keys[task.task_id] = last_key = last_key + 1
        _add_task(new, task_keys[task.task_id], task, keys)
    events = [event for settlement in settlements for event in settlement.run_events]
    new[run_events] += [rows.run_event_row(keys[fact.trace_id], run_id, fact) for run_id, fact in events]
    new[subagents] += [
        rows.subagent_row(keys[loose.first.trace_id], loose.task_id, position, loose.session_id, loose.record)
        for settlement in settlements
        for position, loose in enumerate(settlement.loose_frames)
    ]
    for table, table_rows in new.items():
        insert_rows(connection, table, table_rows)
    rates = {call.rates for task in settled for call in task.tally.calls}
    insert_rows(connection, schema.price_entries, [(one.entry_id, one.entry) for one in rates if one], if_new=True)

    update_rounds(connection, keys, settled, in_part)
    run_ids = {row.run_id for row in (*before.values(), *events_before)}
    rollups.update_runs(
        connection, task_keys.values(), run_ids | {task.run_id for task in settled} | dict(events).keys()
    )
    return rollups.update_sessions(connection, settled, before)


def _clear_tasks(connection: Connection, before: dict[str, Any], settled: list[Task]) -> None:
    whole = {row.id for row in before.values()}
    for column in (tasks.c.id, subtotals.c.task, tags.c.task):
        delete_in(connection, column, whole)
    for task in settled:
        if task.tally.first_index and task.task_id in before:  # a growing trace keeps its sealed rows
            key = before[task.task_id].id
            whole.remove(key)
            first_step = task.tally.transcript.first_index
            connection.execute(calls.delete().where(calls.c.task == key, calls.c.call_index >= task.tally.first_index))
            connection.execute(steps.delete().where(steps.c.task == key, steps.c.step_index >= first_step))
    for column in (calls.c.task, steps.c.task):
        delete_in(connection, column, whole)


def _add_task(new: dict[Table, list[rows.Row]], key: int, task: Task, traces: dict[bytes, int]) -> None:
    tally, trace = task.tally, traces[task.trace_id]
    new[tasks].append(rows.task_row(key, trace, task))
    new[calls] += [rows.call_row(key, index, call) for index, call in enumerate(tally.calls, tally.first_index)]
    new[steps] += [
        (
            key,
            index,
            step.role,
            step.digest and traces[step.trace_id],
            step.digest,
            step.call_index,
            step.name,
            step.tool_call_id,
        )
        for index, step in enumerate(tally.transcript.steps, tally.transcript.first_index)
    ]
    new[subtotals] += [
        (key, task.run_id, tally.subtotal_starts[group], *group[:-1], *astuple(totals))
        for group, totals in tally.subtotals.items()
    ]
    new[tags] += [(key, *tag) for tag in dict(task.labels.tags).items()]
    new[subagents] += [
        rows.subagent_row(trace, task.task_id, position, task.session_id, record)
        for position, record in enumerate(task.subagents)
    ]
