"""What advice and hints look up: the details behind flags, what has arrived, and the values of dimensions."""

from contextlib import suppress
from typing import Any

from sqlalchemy import ColumnElement, Select, and_, exists, func, select, text, true, union_all

from spanledger.ledger.facts import Origin
from spanledger.ledger.payers import TAG_PREFIX
from spanledger.ledger.store.db import schema
from spanledger.ledger.store.db.schema import days, findings, run_events, subtotals, tags, tasks
from spanledger.ledger.store.facts.stored_traces import UNREADABLE, unpack
from spanledger.ledger.store.queries.questions import (
    OF_EARLIER_FORMAT,
    SINCE_FORMAT_0008,
    TASK_DIMENSIONS,
    Question,
    SpendSource,
    matching_tasks,
    near_in_time,
    task_matches,
)
from spanledger.ledger.store.queries.records import Queries

_MAX_ROWS_READ = 2_000


class AdviceQueries(Queries):
    """Each method that takes a flag returns that flag's details, distinct and sorted."""

    def of_run(self, run_id: str, flag: str, limit: int) -> list[str]:
        return self._details(flag, limit, findings.c.run_id == run_id, run_events.c.run_id == run_id)

    def of_task(self, key: int, flag: str, limit: int) -> list[str]:
        of_trace = run_events.c.trace.in_(select(tasks.c.trace).where(tasks.c.id == key))
        return self._details(flag, limit, findings.c.task == key, of_trace)

    def of_session(self, session_id: str, flag: str, limit: int) -> list[str]:
        of_turns = findings.c.task.in_(select(tasks.c.id).where(tasks.c.session_id == session_id))
        return self._details(flag, limit, of_turns, run_events.c.session_id == session_id)

    def matching(self, question: Question, flag: str, limit: int) -> list[str]:
        has_spend = select(tasks.c.id).where(tasks.c.id == findings.c.task, task_matches(question)).exists()
        near = near_in_time(self._connection, question.window, findings.c.task)
        return self._details(flag, limit, and_(has_spend, *near), true())

    def first_day_ns(self, flag: str) -> int | None:
        """The first day with a call that has this flag, in the whole ledger."""
        query = select(func.min(days.c.started_ns)).where(days.c.flag == flag)
        first: int | None = self._connection.scalar(query)
        return first

    def span_count(self) -> int:
        """The number of spans received, including repeats and those that gave no row."""
        return int(self._connection.scalar(select(func.sum(schema.traces.c.received))) or 0)

    def latest_origins(self, chunks: int) -> list[Origin]:
        query = select(schema.fact_chunks.c.body).order_by(schema.fact_chunks.c.trace.desc()).limit(chunks)
        origins: list[Origin] = []
        for body in self._connection.scalars(query):
            with suppress(*UNREADABLE):
                origins += (fact.origin for fact in unpack(body))
        return origins

    def _details(
        self, flag: str, limit: int, of_findings: ColumnElement[bool], of_events: ColumnElement[bool]
    ) -> list[str]:
        """Reads only a sample, since details are examples and a flag on a million tasks must not slow its advice."""
        query = select(findings.c.particulars).where(of_findings, findings.c.flag == flag)
        if flag == "unsettled_traces":
            query = select(run_events.c.execution_id + ": " + run_events.c.error_message).where(
                text(schema.IS_SET_ASIDE), of_events
            )
        return sorted(set(self._connection.scalars(query.limit(_MAX_ROWS_READ))))[:limit]


class DimensionQueries(Queries):
    """The tags and the values that the ledger holds."""

    def tags(self, limit: int) -> list[str]:
        """Returns the names of tags as dimensions (`tag:NAME`), the commonest first."""
        return [f"{TAG_PREFIX}{name}" for name in self._commonest(select(tags.c.name.label("value")), limit)[0]]

    def has_any(self, dimension: str) -> bool:
        return self._connection.scalar(_values(dimension).limit(1)) is not None

    def existing_values(self, dimension: str, wanted: set[str]) -> set[str]:
        """Returns the `wanted` values that exist. It stops reading once it has seen them all."""
        values, found = _values(dimension), set[str]()
        while missing := wanted - found:
            if (one := self._connection.scalar(values.where(values.selected_columns[0].in_(missing)).limit(1))) is None:
                break
            found.add(one)
        return found

    def values(self, dimension: str, limit: int) -> tuple[list[str], int]:
        """Returns the dimension's commonest values, and how many different ones it has."""
        return self._commonest(_values(dimension), limit)

    def tasks_of_earlier_format(self, question: Question) -> int:
        """Counts the tasks that may match the question, but were settled before one of its dimensions existed."""
        in_sums = SpendSource(Question(filters=(OF_EARLIER_FORMAT,)), days, days).conditions()
        if not (question.names & SINCE_FORMAT_0008 and self._connection.scalar(select(exists().where(*in_sums)))):
            return 0
        others = (one for one in question.filters if one.dimension not in SINCE_FORMAT_0008)
        found = matching_tasks(Question((), (*others, OF_EARLIER_FORMAT), question.window))
        set_aside = select(run_events.c.trace).where(text(schema.IS_SET_ASIDE))  # these have advice of their own
        query = select(func.count()).select_from(found.where(tasks.c.trace.not_in(set_aside)).subquery())
        return self._connection.scalar(query) or 0

    def _commonest(self, values: Select[Any], limit: int) -> tuple[list[str], int]:
        value = values.subquery().c.value
        query = select(value, func.count().over()).group_by(value).order_by(func.count().desc(), value)
        rows = self._connection.execute(query.limit(limit)).all()
        return [row[0] for row in rows], rows[0][1] if rows else 0


def _values(dimension: str) -> Select[Any]:
    if dimension.startswith(TAG_PREFIX):
        return select(tags.c.value).where(tags.c.name == dimension[len(TAG_PREFIX) :])
    if dimension == "user":
        column = union_all(select(tasks.c.user_id), select(subtotals.c.user_id)).subquery().c.user_id
    elif dimension in days.c:
        column = select(SpendSource(Question(), days, days).key(dimension)).where(days.c.flag.is_(None)).subquery().c[0]
    else:
        column = TASK_DIMENSIONS[dimension] if dimension in TASK_DIMENSIONS else subtotals.c[dimension]
    return select(column.label("value")).where(column.is_not(None))
