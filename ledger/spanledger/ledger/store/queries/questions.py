"""A question about spend, and the SQL that picks what it asks about."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Self

from sqlalchemy import ColumnElement, Connection, FromClause, Select, and_, case, false, func, or_, select

from spanledger.ledger.accounting.calls.call import DEFAULT_AGENT
from spanledger.ledger.accounting.tasks.subtotals import NS_PER_DAY, NS_PER_MINUTE
from spanledger.ledger.pricing.catalogue import family_of
from spanledger.ledger.store.db.expressions import ZERO, MonthStart, has_model_calls, rounded_down
from spanledger.ledger.store.db.schema import BLOCK_SIZE, calls, days, subtotals, tags, tasks
from spanledger.ledger.store.queries.base import Window, within

TAG = "tag:"
PERIODS = ("hour", "day", "month")
OF_MODEL = ("model", "model_family", "provider")
OF_CALL = (*OF_MODEL, "agent", "node", "service", "environment")
OF_TASK = {"run": tasks.c.run_id, "session": tasks.c.session_id, "user": tasks.c.user_id, "status": tasks.c.status}
DIMENSIONS = (*PERIODS, *OF_CALL, *OF_TASK)
"""And `tag:NAME`."""

Key = str | int | None
"""A dimension's value. A period's is its start, in nanoseconds."""


@dataclass(frozen=True)
class Filter:
    """The value is among `allowed`, where any are given, and not among `excluded`."""

    dimension: str
    allowed: frozenset[Key] = frozenset()
    excluded: frozenset[Key] = frozenset()

    def admits(self, value: Key) -> bool:
        return value not in self.excluded and (not self.allowed or value in self.allowed)


@dataclass(frozen=True)
class Question:
    dimensions: tuple[str, ...] = ()
    filters: tuple[Filter, ...] = ()
    """All must hold. One about the model leaves out tool calls."""
    window: Window = field(default_factory=Window)

    @property
    def names(self) -> set[str]:
        """Every dimension that it groups or filters by."""
        named = {*self.dimensions, *(one.dimension for one in self.filters)}
        return named if self.window.run_id is None else named | {"run"}

    def by(self, *dimensions: str) -> Self:
        return replace(self, dimensions=dimensions)


class Spend:
    """Rows of spend, joined with the tasks and the tags that a question needs."""

    def __init__(self, question: Question, rows: FromClause = subtotals, joined: FromClause | None = None) -> None:
        """`joined` already holds the rows and their tasks."""
        self.question, self.rows = question, rows
        self.source = joined if joined is not None else subtotals.join(tasks, tasks.c.id == subtotals.c.task)
        self._tags: dict[str, ColumnElement[Any]] = {}
        for name in sorted(name for name in question.names if name.startswith(TAG)):
            tag = tags.alias()
            self.source = self.source.outerjoin(tag, (tag.c.task == tasks.c.id) & (tag.c.name == name[len(TAG) :]))
            self._tags[name] = tag.c.value

    def column(self, name: str) -> ColumnElement[Any]:
        return self.rows.c[name]

    def key(self, dimension: str) -> ColumnElement[Any]:
        if dimension in OF_CALL:
            return self.column(dimension)
        if dimension in OF_TASK:
            return OF_TASK[dimension]
        if dimension not in PERIODS:
            return self._tags[dimension]
        time = self.column("started_ns")
        if dimension == "month":
            return MonthStart(time)
        return rounded_down(time, NS_PER_DAY if dimension == "day" else 60 * NS_PER_MINUTE)

    def conditions(self) -> list[ColumnElement[bool]]:
        filters = self.question.filters
        found = within(self.question.window, tasks.c.run_id, self.column("started_ns"))
        found += [_among(self.key(one.dimension), one.allowed) for one in filters if one.allowed]
        found += [~_among(self.key(one.dimension), one.excluded) for one in filters if one.excluded]
        return [*found, self.is_of_model()] if any(one.dimension in OF_MODEL for one in filters) else found

    def is_of_model(self) -> ColumnElement[bool]:
        return has_model_calls(self.rows)


class _SpendOrItsTask(Spend):
    """A task that made no call still has a time, a service and an environment."""

    def column(self, name: str) -> ColumnElement[Any]:
        own = subtotals.c[name]
        return case((subtotals.c.task.is_(None), tasks.c[name]), else_=own) if name in tasks.c else own


def task_matches(question: Question) -> ColumnElement[bool]:
    """The same test as `matching_tasks`, for one row of a query on the tasks."""
    one_row = select(ZERO).subquery()
    spend = _SpendOrItsTask(question.by(), joined=one_row.outerjoin(subtotals, subtotals.c.task == tasks.c.id))
    return select(ZERO).select_from(spend.source).where(*spend.conditions()).correlate(tasks).exists()


def matching_tasks(question: Question) -> Select[Any]:
    """The keys of the tasks that have any spend that matches."""
    spend = _SpendOrItsTask(question.by(), joined=tasks.outerjoin(subtotals, subtotals.c.task == tasks.c.id))
    return select(tasks.c.id).select_from(spend.source).where(*spend.conditions()).group_by(tasks.c.id).correlate(None)


class CallSpend(Spend):
    """Single calls, under the names that filters use. A call stores no family, so `admits_model` judges that."""

    def __init__(self, question: Question) -> None:
        self._by_family = [one for one in question.filters if one.dimension == "model_family"]
        # In their place, a filter that lets every model through still leaves out tool calls.
        filters = tuple(Filter("model") if one in self._by_family else one for one in question.filters)
        super().__init__(replace(question.by(), filters=filters), calls, tasks.join(calls, calls.c.task == tasks.c.id))

    def column(self, name: str) -> ColumnElement[Any]:
        if name == "agent":
            return func.coalesce(calls.c.agent, DEFAULT_AGENT)
        if name in ("service", "environment"):
            return func.nullif(func.coalesce(calls.c[name], tasks.c[name]), "")
        return calls.c["name" if name == "model" else name]

    def is_of_model(self) -> ColumnElement[bool]:
        return calls.c.is_tool == 0

    def admits_model(self, model: str | None) -> bool:
        return all(one.admits(model and family_of(model)) for one in self._by_family)


def _among(key: ColumnElement[Any], values: Iterable[Key]) -> ColumnElement[bool]:
    """Never NULL, so that it can be negated."""
    known = [value for value in values if value is not None]
    return or_(
        and_(key.is_not(None), key.in_(known)) if known else false(), key.is_(None) if None in values else false()
    )


def near_in_time(connection: Connection, window: Window, task_key: ColumnElement[Any]) -> list[ColumnElement[bool]]:
    keys = task_keys_near(connection, window)
    return [] if keys is None else [task_key >= keys.start, task_key < keys.stop] if keys else [false()]


def task_keys_near(connection: Connection, window: Window) -> range | None:
    """Tasks are numbered as they arrive, so the sums by day can stand in for an index on time. None stands for all."""
    if window.since_ns is None and window.until_ns is None:
        return None
    whole_days = Window(window.since_ns and window.since_ns - window.since_ns % NS_PER_DAY, window.until_ns)
    query = select(func.min(days.c.first_block), func.max(days.c.last_block))
    first, last = connection.execute(query.where(*within(whole_days, None, days.c.started_ns))).one()
    return range(0) if first is None else range(first * BLOCK_SIZE, (last + 1) * BLOCK_SIZE)
