"""A question about spend, the SQL that selects what it asks about, and its answer in any grouping.

The answer comes from the sums by day where they suffice, and otherwise from each task's subtotals.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Self

from sqlalchemy import (
    ColumnElement,
    Connection,
    FromClause,
    Select,
    Text,
    and_,
    case,
    false,
    func,
    literal_column,
    or_,
    select,
    union_all,
)

from spanledger.ledger.accounting.calls.call import DEFAULT_AGENT
from spanledger.ledger.accounting.tasks.subtotals import NS_PER_MINUTE
from spanledger.ledger.budgets import NS_PER_DAY
from spanledger.ledger.figures import CALL_GAP_BITS, CALL_GAPS, FIGURES, TASK_FLAGS
from spanledger.ledger.payers import TAG_PREFIX
from spanledger.ledger.pricing.terms import STANDARD_TIER
from spanledger.ledger.store.db.payers import SUBTOTALS_OF_TASKS, user_of, with_tag
from spanledger.ledger.store.db.schema import (
    BLOCK_SIZE,
    DAILY_KEYS,
    OWN_NAME,
    STORED_STANDARD_TIER,
    calls,
    days,
    flags,
    subtotals,
    tasks,
    waste,
)
from spanledger.ledger.store.db.statements import ZERO, MonthStart, rounded_down, summed
from spanledger.ledger.store.queries.records import GroupSums, Queries, groups_from
from spanledger.ledger.store.sums import WASTE_OF_SUBTOTAL, added_up, grouped, lines_of
from spanledger.ledger.sums import Sums, add_up

PERIODS = ("hour", "day", "month")
MODEL_NAMES = ("model", "model_family")
MODEL_DIMENSIONS = (*MODEL_NAMES, "provider", "tier")
CALL_DIMENSIONS = (*MODEL_DIMENSIONS, "agent", "node", "tool", "service", "environment")
TASK_DIMENSIONS = {
    "run": tasks.c.run_id,
    "session": tasks.c.session_id,
    "status": tasks.c.status,
    "subject": tasks.c.subject_path,
}
DIMENSIONS = (*PERIODS, *CALL_DIMENSIONS, *TASK_DIMENSIONS, "user")
"""What a user can group and filter by, besides `tag:NAME`."""
KIND, TASK_KEY = "kind", "task"
"""Dimensions for reports and not for users: the `Kind` of a subtotal, and the store's own key of its task."""

GroupKey = str | int | None
"""A dimension's value. A period's is its start, in nanoseconds."""

SINCE_FORMAT_0008 = frozenset(("tier", "tool"))
"""The dimensions that a task of an earlier format has no value for, until it is settled again."""

_IN_DAILY_SUMS = {"day", "month", *DAILY_KEYS}


@dataclass(frozen=True)
class TimeRange:
    """A range of time, in one run or in all. `until_ns` is not included."""

    since_ns: int | None = None
    until_ns: int | None = None
    run_id: str | None = None


@dataclass(frozen=True)
class Filter:
    """Keeps the spend whose value for a dimension is among `allowed`, if any are given, and not among `excluded`."""

    dimension: str
    allowed: frozenset[GroupKey] = frozenset()
    excluded: frozenset[GroupKey] = frozenset()

    def admits(self, value: GroupKey) -> bool:
        return value not in self.excluded and (not self.allowed or value in self.allowed)


OF_EARLIER_FORMAT = Filter("tier", frozenset([None]))
"""Finds the tasks of those formats, since every later model call has a tier."""


@dataclass(frozen=True)
class Question:
    dimensions: tuple[str, ...] = ()
    filters: tuple[Filter, ...] = ()
    """All of them must hold. A filter on any of `MODEL_DIMENSIONS` leaves out tool calls."""
    window: TimeRange = field(default_factory=TimeRange)
    aliases: frozenset[GroupKey] = frozenset()
    """Undated models that the filters do not allow, but whose calls' gaps may be those of a snapshot that they do."""
    finding: int | None = None
    """Limits a list of tasks to those that show this finding."""

    @property
    def is_whole_run(self) -> bool:
        return (
            self.window.run_id is not None and not self.filters and self.window == TimeRange(run_id=self.window.run_id)
        )

    @property
    def names(self) -> set[str]:
        """Every dimension that it groups or filters by."""
        named = {*self.dimensions, *(one.dimension for one in self.filters)}
        return named if self.window.run_id is None else named | {"run"}

    def by(self, *dimensions: str) -> Self:
        return replace(self, dimensions=dimensions)


def with_gaps_of_aliases(question: Question, groups_of: Callable[[Question], list[GroupSums]]) -> list[GroupSums]:
    """The question's groups, from an engine that knows no aliases. Those add their gaps, and no other figure."""
    groups = groups_of(plain := replace(question, aliases=frozenset()))
    if not question.aliases:
        return groups
    found = {group.keys: group for group in groups}
    others = (replace(one, allowed=frozenset()) if one.dimension in MODEL_NAMES else one for one in question.filters)
    for group in groups_of(replace(plain, filters=(*others, Filter("model", question.aliases)))):
        if (gaps := group.sums.only_call_gaps()).gaps():
            own = found.get(group.keys) or GroupSums(group.keys, 0, Sums())
            found[group.keys] = GroupSums(own.keys, own.task_count, add_up([own.sums, gaps]))
    return list(found.values())


class UsageQueries(Queries):
    def groups(self, question: Question) -> list[GroupSums]:
        """Returns the groups in no order. A task and its own gaps count once in each group that it has spend in."""
        return with_gaps_of_aliases(question, self._groups)

    def _groups(self, question: Question) -> list[GroupSums]:
        whole_days, edges = split_into_days(question.window)
        if whole_days is None or not question.names <= _IN_DAILY_SUMS:
            parts = self._lines_of_tasks(question)
        else:
            parts = [_lines_of_days(replace(question, window=whole_days))]
            if edges:
                parts += self._lines_of_partial_days(question, whole_days, edges)
        return groups_from(self._connection.execute(added_up(parts)))

    def of_tasks(self, question: Question, keys: Iterable[int]) -> dict[int, Sums]:
        """Returns the part of each of these tasks' spend that matches."""
        of_these = replace(question, filters=(*question.filters, Filter(TASK_KEY, frozenset(keys))))
        return {group.keys[0]: group.sums for group in self.groups(of_these.by(TASK_KEY))}

    def task_keys_near(self, window: TimeRange) -> range | None:
        return task_keys_near(self._connection, window)

    def _lines_of_tasks(self, question: Question) -> list[Select[Any]]:
        spend, near = SpendSource(question), near_in_time(self._connection, question.window, subtotals.c.task)
        return lines_of(spend.source, spend.keys(), [*spend.conditions(), *near])

    def _lines_of_partial_days(
        self, question: Question, whole_days: TimeRange, edges: list[TimeRange]
    ) -> list[Select[Any]]:
        """The lines that the partial days at the window's edges add to the whole days between them."""
        spend, other = SpendSource(question), subtotals.alias()
        at_edges = [
            select(other.c.task).where(
                *within(edge, None, other.c.started_ns), *near_in_time(self._connection, edge, other.c.task)
            )
            for edge in edges
        ]
        conditions = [*spend.conditions(), tasks.c.id.in_(union_all(*at_edges))]
        is_summed = and_(*within(whole_days, None, subtotals.c.started_ns))
        return lines_of(spend.source, spend.keys(), conditions, counted_elsewhere=is_summed)


def _lines_of_days(question: Question) -> Select[Any]:
    """Reads the sums by day. All cells of one `shape` hold the same tasks, so per-task counts come from just one."""
    spend = SpendSource(question, days, days)
    is_once_a_task = days.c.flag.is_(None) | days.c.flag.in_(TASK_FLAGS)
    count = case((is_once_a_task, func.max(days.c.count)), else_=func.sum(days.c.count)).label("count")
    columns = (days.c.flag, count, *(summed(days.c[name]) for name in FIGURES))
    return grouped(days, spend.keys(), spend.conditions(), *columns).group_by(days.c.shape, days.c.flag)


def split_into_days(window: TimeRange) -> tuple[TimeRange | None, list[TimeRange]]:
    """The whole days in a window, if it has any, and the parts of days before and after them."""
    since_ns = window.since_ns and window.since_ns + -window.since_ns % NS_PER_DAY
    until_ns = window.until_ns and window.until_ns - window.until_ns % NS_PER_DAY
    if (since_ns or 0) >= (2**63 if until_ns is None else until_ns):
        return None, []
    edges = TimeRange(window.since_ns, since_ns), TimeRange(until_ns, window.until_ns)
    return TimeRange(since_ns, until_ns), [edge for edge in edges if edge.since_ns != edge.until_ns]


class SpendSource:
    """Rows of spend, joined with the tasks and tags that a question needs. Every total selects its rows with this."""

    def __init__(
        self, question: Question, rows: FromClause = subtotals, joined: FromClause = SUBTOTALS_OF_TASKS
    ) -> None:
        """`rows` is the table of spend, and `joined` is that table joined with its tasks."""
        self.question, self.rows, self.source = question, rows, joined
        self._tags: dict[str, ColumnElement[Any]] = {}
        for name in sorted(name for name in question.names if name.startswith(TAG_PREFIX)):
            self.source, self._tags[name] = with_tag(self.source, rows, name)

    def column(self, name: str) -> ColumnElement[Any]:
        return self.rows.c[name]

    def key(self, dimension: str) -> ColumnElement[Any]:
        if dimension == "tier":
            return _replaced(self.column("tier"), STORED_STANDARD_TIER, _constant(STANDARD_TIER))
        if dimension in (*CALL_DIMENSIONS, KIND, TASK_KEY):
            return self.column(dimension)
        if dimension == "user":
            return user_of(self.rows)
        if dimension in TASK_DIMENSIONS:
            return TASK_DIMENSIONS[dimension]
        if dimension not in PERIODS:
            return self._tags[dimension]
        time = self.column("started_ns")
        if dimension == "month":
            return MonthStart(time)
        return rounded_down(time, NS_PER_DAY if dimension == "day" else 60 * NS_PER_MINUTE)

    def keys(self) -> dict[str, ColumnElement[Any]]:
        return {f"key_{index}": self.key(dimension) for index, dimension in enumerate(self.question.dimensions)}

    def conditions(self) -> list[ColumnElement[bool]]:
        filters = self.question.filters
        found = within(self.question.window, tasks.c.run_id, self.column("started_ns"))
        found += [self._is_allowed(one) for one in filters if one.allowed]
        found += [~_among(self.key(one.dimension), one.excluded) for one in filters if one.excluded]
        return [*found, self.is_of_model()] if any(one.dimension in MODEL_DIMENSIONS for one in filters) else found

    def is_of_model(self) -> ColumnElement[bool]:
        return self.rows.c.kind == "model"

    def has_gap(self) -> ColumnElement[bool]:
        own = flags.alias()
        is_of_row = (own.c.task == self.rows.c.task) & (own.c.position == self.rows.c.position)
        return select(ZERO).where(is_of_row, own.c.flag.in_(CALL_GAPS)).correlate_except(own).exists()

    def _is_allowed(self, one: Filter) -> ColumnElement[bool]:
        is_named, aliases = _among(self.key(one.dimension), one.allowed), self.question.aliases
        if aliases and one.dimension in MODEL_NAMES:
            return is_named | (_among(self.key("model"), aliases) & self.has_gap())
        return is_named


class CallSource(SpendSource):
    """Single calls as the rows of spend, with each dimension mapped to their columns."""

    def __init__(self, question: Question) -> None:
        super().__init__(question.by(), calls, calls.outerjoin(tasks, tasks.c.id == calls.c.task))

    def column(self, name: str) -> ColumnElement[Any]:
        if name == "agent":
            return func.coalesce(calls.c.agent, DEFAULT_AGENT)
        if name in ("service", "environment"):
            return func.nullif(func.coalesce(calls.c[name], tasks.c[name]), "")
        if name == "tool":
            return _replaced(calls.c.tool, OWN_NAME, calls.c.name)
        if name == "model_family":
            of_model = (subtotals.c.task == calls.c.task, subtotals.c.model == calls.c.name)
            return select(subtotals.c.model_family).where(*of_model).limit(1).scalar_subquery()
        return calls.c["name" if name == "model" else name]

    def is_of_model(self) -> ColumnElement[bool]:
        return calls.c.is_tool == 0

    def has_gap(self) -> ColumnElement[bool]:
        return calls.c.lacks.op("&")(CALL_GAP_BITS) != 0

    def query(self, connection: Connection, *columns: Any) -> Select[Any]:
        """Selects these columns of the matching calls. A clone never matches."""
        near = near_in_time(connection, self.question.window, calls.c.task)
        return select(*columns).select_from(self.source).where(calls.c.status != "clone", *self.conditions(), *near)


def task_matches(question: Question) -> ColumnElement[bool]:
    """The test of `matching_tasks`, as a condition on one row of a query on `tasks`."""
    spend = SpendSource(question.by(), joined=subtotals)
    of_task = select(ZERO).select_from(spend.source).where(subtotals.c.task == tasks.c.id, *spend.conditions())
    return of_task.correlate(tasks).exists()


def matching_tasks(question: Question) -> Select[Any]:
    """Selects the keys of the tasks that have any matching spend."""
    spend = SpendSource(question.by())
    query = select(tasks.c.id).select_from(spend.source).where(*spend.conditions())
    if question.finding is not None:
        query = query.join(waste, WASTE_OF_SUBTOTAL).where(waste.c.finding == question.finding, waste.c.call_count > 0)
    return query.group_by(tasks.c.id).correlate(None)


def within(window: TimeRange, run_column: Any, time_column: Any) -> list[ColumnElement[bool]]:
    conditions = [] if window.run_id is None else [run_column == window.run_id]
    conditions += [] if window.since_ns is None else [time_column >= window.since_ns]
    return conditions if window.until_ns is None else [*conditions, time_column < window.until_ns]


def _replaced(column: ColumnElement[Any], stored: str, meant: ColumnElement[Any]) -> ColumnElement[Any]:
    return case((column == _constant(stored), meant), else_=column)


def _constant(text: str) -> ColumnElement[str]:
    """PostgreSQL cannot tell that an expression with parameters is the one that a query groups by."""
    return literal_column(f"'{text}'", Text)


def _among(key: ColumnElement[Any], values: Iterable[GroupKey]) -> ColumnElement[bool]:
    """True if the key is one of the values. The result is never NULL, so it can be negated."""
    known = [value for value in values if value is not None]
    return or_(
        and_(key.is_not(None), key.in_(known)) if known else false(), key.is_(None) if None in values else false()
    )


def near_in_time(connection: Connection, window: TimeRange, task_key: ColumnElement[Any]) -> list[ColumnElement[bool]]:
    keys = task_keys_near(connection, window)
    return [] if keys is None else [task_key >= keys.start, task_key < keys.stop] if keys else [false()]


def task_keys_near(connection: Connection, window: TimeRange) -> range | None:
    """Returns a range of keys that includes every task with spend in the window, or None if it has no bounds.

    Tasks are numbered as they arrive, so the sums by day can stand in for an index on time.
    """
    if window.since_ns is None and window.until_ns is None:
        return None
    whole_days = TimeRange(window.since_ns and window.since_ns - window.since_ns % NS_PER_DAY, window.until_ns)
    query = select(func.min(days.c.first_block), func.max(days.c.last_block))
    first, last = connection.execute(query.where(*within(whole_days, None, days.c.started_ns))).one()
    return range(0) if first is None else range(first * BLOCK_SIZE, (last + 1) * BLOCK_SIZE)
