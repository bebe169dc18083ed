"""Replacing the derived rows of some traces with what they have now settled to."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from typing import Any

from msgspec.structs import asdict, replace
from sqlalchemy import Connection, Table, bindparam, func, select

from spanledger.ledger.accounting.settle import Settlement
from spanledger.ledger.accounting.tasks.tally import Tally
from spanledger.ledger.accounting.tasks.task import SettledTask
from spanledger.ledger.store.db import schema
from spanledger.ledger.store.db.schema import (
    NOT_IN_FEED,
    budget_stops,
    calls,
    findings,
    flags,
    rounds,
    run_events,
    sessions,
    steps,
    subagents,
    subtotals,
    tags,
    tasks,
    waste,
)
from spanledger.ledger.store.db.statements import batches, delete_in, insert_rows, row_type, select_in
from spanledger.ledger.store.rows import building
from spanledger.ledger.store.sums import mark_stale
from spanledger.ledger.text import hex_digest

_RoundKey = tuple[str, str]  # session id and round id
_RoundRow, _StopRow = row_type(rounds), row_type(budget_stops)
_WITH_FINAL_ROWS = (calls, steps, subtotals, flags, waste)  # a growing trace replaces only its provisional rows here
_DELETE_ROUND = rounds.delete().where(
    rounds.c.session_id == bindparam("session"), rounds.c.round_id == bindparam("round")
)


def write_results(connection: Connection, keys: dict[bytes, int], settlements: list[Settlement]) -> int:
    """Replaces the rows of every trace in `keys`. Returns the number of new conflicts over a session's mode."""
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
    delete_in(connection, budget_stops.c.trace, keys.values())
    delete_in(connection, subagents.c.trace, in_full)
    for key, ids in in_part.items():
        for batch in batches(ids):
            connection.execute(subagents.delete().where(subagents.c.trace == key, subagents.c.task_id.in_(batch)))

    task_keys = {task_id: row.id for task_id, row in before.items()}
    unseen = [task.task_id for task in settled if task.task_id not in task_keys]
    task_keys.update(zip(unseen, _new_task_keys(connection, len(unseen), task_keys.values()), strict=True))
    new: dict[Table, list[building.TableRow]] = defaultdict(list)
    for task in settled:
        _add_task(new, task_keys[task.task_id], task, keys)
    events = [event for settlement in settlements for event in settlement.run_events]
    new[run_events] += [building.run_event_row(keys[fact.trace_id], run_id, fact) for run_id, fact in events]
    new[budget_stops] += [
        _StopRow(trace=keys[trace_id], started_ns=start_ns, count=count, **account._asdict())
        for settlement in settlements
        for (trace_id, account, start_ns), count in settlement.budget_stops.items()
    ]
    new[subagents] += [
        building.subagent_row(keys[one.first.trace_id], one.task_id, position, one.session_id, one.record)
        for settlement in settlements
        for position, one in enumerate(settlement.reported_without_task)
    ]
    for table, table_rows in new.items():
        insert_rows(connection, table, table_rows)
    insert_rows(connection, schema.price_entries, building.price_rows(settled), if_new=True)

    _update_rounds(connection, keys, settled, in_part)
    changed = (*before.values(), *settled)
    mark_stale(
        connection,
        task_keys.values(),
        run_ids={one.run_id for one in (*changed, *events_before)} | dict(events).keys(),
        session_ids={one.session_id for one in changed if one.session_id},
    )
    return _mode_conflicts(connection, settled, before)


def _mode_conflicts(connection: Connection, settled: list[SettledTask], before: dict[str, Any]) -> int:
    """Counts the turns that newly declare a tool invocation mode other than their session's first."""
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


def _new_task_keys(connection: Connection, count: int, taken: Iterable[int]) -> Iterable[int]:
    if connection.dialect.name == "sqlite":
        last = max([connection.scalar(select(func.max(tasks.c.id))) or 0, *taken])
        return range(last + 1, last + 1 + count)
    return connection.scalars(select(schema.task_keys.next_value()).select_from(func.generate_series(1, count))).all()


def _clear_tasks(connection: Connection, before: dict[str, Any], settled: list[SettledTask]) -> None:
    replaced = {row.id for row in before.values()}
    delete_in(connection, tasks.c.id, replaced)
    growing = {before[one.task_id].id: one.tally for one in settled if one.tally.first_index and one.task_id in before}
    for key, tally in growing.items():
        _clear_provisional_rows(connection, key, tally)
    whole = replaced - growing.keys()
    for table in schema.TASK_TABLES:
        delete_in(connection, table.c.task, whole if table in _WITH_FINAL_ROWS else replaced)


def _clear_provisional_rows(connection: Connection, key: int, tally: Tally) -> None:
    for table, may_change in (
        (calls, calls.c.call_index >= tally.first_index),
        (steps, steps.c.step_index >= tally.transcript.first_index),
        (subtotals, subtotals.c.position >= tally.subtotals.first_index),
        (flags, flags.c.position >= tally.subtotals.first_index),
        (flags, flags.c.position == schema.WHOLE_TASK),
        (waste, waste.c.position >= tally.subtotals.first_index),
    ):
        connection.execute(table.delete().where(table.c.task == key, may_change))


def _add_task(new: dict[Table, list[building.TableRow]], key: int, task: SettledTask, traces: dict[bytes, int]) -> None:
    tally, trace = task.tally, traces[task.trace_id]
    new[tasks].append(building.task_row(key, trace, task))
    new[calls] += [
        building.call_row(key, index, call, task) for index, call in enumerate(tally.calls, tally.first_index)
    ]
    new[steps] += building.step_rows(key, task, traces)
    new[subtotals] += building.subtotal_rows(key, task)
    new[flags] += building.flag_rows(key, task)
    new[waste] += building.waste_rows(key, task)
    new[findings] += building.finding_rows(key, task)
    new[tags] += building.tag_rows(key, task)
    new[subagents] += [
        building.subagent_row(trace, task.task_id, position, task.session_id, record)
        for position, record in enumerate(task.subagents)
    ]


def _update_rounds(
    connection: Connection, traces: dict[bytes, int], tasks: list[SettledTask], in_part: dict[int, set[str]]
) -> None:
    """Writes the rounds that changed. They join the feed, which any process can follow, when the sums are refreshed.

    A round keeps its id while any of its spans stays, so that a correction replaces what a listener has.
    """
    stored = select_in(connection, select(rounds), rounds.c.trace, set(traces.values()) - in_part.keys())
    stored += _provisional_rounds(connection, tasks, in_part)
    before: dict[_RoundKey, Any] = {(row.session_id, row.round_id): _RoundRow(**row._asdict()) for row in stored}
    for row in before.values():
        row.seq = NOT_IN_FEED  # so that equal rounds compare equal
    live_last = sorted(stored, key=lambda row: not row.retracted)
    ids = {(row.session_id, span): row.round_id for row in live_last for span in row.span_ids.split()}

    after: dict[_RoundKey, Any] = {}
    for task in tasks:
        session = task.session_id or ""
        for index, one in enumerate(task.rounds, task.tally.first_round + 1):
            known = [ids[session, span] for span in one.span_ids if (session, span) in ids]
            candidates = (*known, hex_digest(one.span_ids[0]), hex_digest(f"{one.span_ids[0]} split"))
            round_id = next(candidate for candidate in candidates if (session, candidate) not in after)
            after[session, round_id] = _RoundRow(
                session_id=session,
                round_id=round_id,
                seq=NOT_IN_FEED,
                trace=traces[task.trace_id],
                task_id=task.task_id,
                round_index=index,
                retracted=0,
                **{**asdict(one), "span_ids": " ".join(one.span_ids), "had_event": int(bool(one.had_event))},
            )
    retracted = {key: replace(row, retracted=1) for key, row in before.items() if key not in after}
    changes = {key: row for key, row in (retracted | after).items() if before.get(key) != row}
    # A growing trace may have retracted a round of this id long ago.
    if replaced := [key for key, row in changes.items() if key in before or row.trace in in_part]:
        connection.execute(_DELETE_ROUND, [{"session": session, "round": round_id} for session, round_id in replaced])
    insert_rows(connection, rounds, list(changes.values()))


def _provisional_rounds(connection: Connection, tasks: list[SettledTask], in_part: dict[int, set[str]]) -> list[Any]:
    final_rounds = {task.task_id: task.tally.first_round for task in tasks if task.tally.first_round}
    found = []
    for trace, task_ids in in_part.items():
        of_trace = select(rounds).where(rounds.c.trace == trace)
        found += select_in(connection, of_trace, rounds.c.task_id, task_ids - final_rounds.keys())
        for task_id in task_ids & final_rounds.keys():
            later = of_trace.where(rounds.c.task_id == task_id, rounds.c.round_index > final_rounds[task_id])
            found += connection.execute(later).all()
    return found
