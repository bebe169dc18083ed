"""Calls and sub-agents."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from sqlalchemy import ColumnElement, Select, select

from spanledger.ledger.store.db.bulk import batches, select_in
from spanledger.ledger.store.db.schema import calls, price_entries, subagents, tags, tasks
from spanledger.ledger.store.queries.base import IN_ORDER, Queries
from spanledger.ledger.store.queries.questions import CallSpend, Question
from spanledger.ledger.store.queries.records import CallRecord, SubagentRecord, TaskRecord, ThreadCall, records

_TASKS_PER_PORTION, _CALLS_PER_PORTION = 200, 1_000
_IS_COUNTED = calls.c.status != "clone"
_COLUMNS = (
    calls,
    *tasks.c["task_id", "trace_id", "run_id", "session_id"],
    CallSpend(Question()).key("user").label("user"),
    select(price_entries.c.entry).where(price_entries.c.id == calls.c.price_entry).label("price"),
)
_CALLS = select(*_COLUMNS).join_from(tasks, calls, calls.c.task == tasks.c.id)


class CallQueries(Queries):
    def of_task(self, task: TaskRecord) -> Iterator[CallRecord]:
        """Clones included."""
        return self._read(_CALLS.where(tasks.c.id == task.id).order_by(calls.c.call_index))

    def matching(self, question: Question) -> Iterator[CallRecord]:
        """Those that `usage` adds up. A few tasks are read at a time, so that memory stays flat."""
        spend = CallSpend(question)
        keys = self._connection.scalars(spend.query(self._connection, calls.c.task).distinct().order_by(calls.c.task))
        query = spend.query(self._connection, *_COLUMNS).order_by(calls.c.task, calls.c.call_index)
        for some in batches(keys.all(), _TASKS_PER_PORTION):
            yield from self._read(query.where(calls.c.task.in_(some)))

    def of_session(self, session_id: str, limit: int, offset: int) -> Iterator[CallRecord]:
        """The turns' own counts say which of them hold the page, so no other call is read."""
        counts = select(tasks.c.id, tasks.c.call_count).where(tasks.c.session_id == session_id, tasks.c.call_count > 0)
        keys, skipped, reached = [], 0, 0
        for key, count in self._connection.execute(counts.order_by(*IN_ORDER).limit(offset + limit)).all():
            if reached + count <= offset:
                skipped += count
            elif reached < offset + limit:
                keys.append(key)
            reached += count
        query = _CALLS.where(tasks.c.id.in_(keys), _IS_COUNTED).order_by(*IN_ORDER, calls.c.call_index)
        return self._read(query.limit(limit).offset(offset - skipped))

    def in_threads(self, run_id: str) -> Iterator[ThreadCall]:
        """Task by task, and each task's in order."""
        query = select(*(calls.c[name] for name in ThreadCall.__struct_fields__))
        query = query.where(calls.c.task.in_(select(tasks.c.id).where(tasks.c.run_id == run_id)), _IS_COUNTED)
        return (ThreadCall(*row) for row in self._connection.execute(query.order_by(calls.c.task, calls.c.call_index)))

    def subagents_of_task(self, task: TaskRecord) -> list[SubagentRecord]:
        return self._subagents(subagents.c.trace == task.trace, subagents.c.task_id == task.task_id)

    def subagents_of_turns(self, session_id: str, task_ids: list[str]) -> list[SubagentRecord]:
        """With those of the session whose turn has not arrived."""
        has_turn = select(tasks.c.id).where(tasks.c.task_id == subagents.c.task_id).exists()
        return self._subagents(subagents.c.session_id == session_id, subagents.c.task_id.in_(task_ids) | ~has_turn)

    def _subagents(self, *conditions: ColumnElement[bool]) -> list[SubagentRecord]:
        order = (subagents.c.trace, subagents.c.task_id, subagents.c.position)
        return records(
            SubagentRecord, self._connection.execute(select(subagents).where(*conditions).order_by(*order)).all()
        )

    def _read(self, query: Select[Any]) -> Iterator[CallRecord]:
        for rows in self._connection.execute(query).partitions(_CALLS_PER_PORTION):
            found, tag_sets = records(CallRecord, rows), defaultdict[tuple[int, int], dict[str, str]](dict)
            for row in select_in(self._connection, select(tags), tags.c.task, {call.task for call in found}):
                tag_sets[row.task, row.tag_set][row.name] = row.value
            for call in found:
                call.tags = tag_sets[call.task, call.tag_set]
                yield call
