"""What a prune or an erasure selects, how much that is, and paging through any number of traces in little memory."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple

from msgspec import field
from msgspec.structs import replace
from sqlalchemy import ColumnElement, Connection, and_, false, func, or_, select, text, true, tuple_, union

from spanledger.ledger.accounting.redaction import (
    PSEUDONYM_DIGITS,
    PSEUDONYM_PREFIX,
    casefolded,
    is_pseudonym,
    mentions,
)
from spanledger.ledger.accounting.trace import PlaceInTrace, SpanTree, run_id_of
from spanledger.ledger.budgets import Account, Budgets, period_at
from spanledger.ledger.facts import Fact
from spanledger.ledger.payers import TAG_PREFIX, payer_of
from spanledger.ledger.store.balances import spend_by_value
from spanledger.ledger.store.db.database import Database
from spanledger.ledger.store.db.schema import (
    HAS_GENAI,
    SET_ASIDE,
    budget_stops,
    calls,
    run_events,
    subtotals,
    tasks,
    traces,
)
from spanledger.ledger.store.db.statements import among, batches, select_in, summed
from spanledger.ledger.store.facts.stored_traces import StoredTrace, find_traces, load_readable
from spanledger.ledger.store.queries.budgets import stored_budgets
from spanledger.ledger.store.queries.questions import (
    OF_EARLIER_FORMAT,
    SINCE_FORMAT_0008,
    Filter,
    Question,
    task_matches,
)
from spanledger.ledger.store.queries.records import Record, flagged_records
from spanledger.ledger.store.settle.scheduler import in_transactions
from spanledger.ledger.store.sums import flags_by, sums_by
from spanledger.ledger.sums import Sums

_HAS_NO_TASK, _HAS_NO_EVENT, _HAS_NO_STOP = (
    ~select(table.c.trace).where(table.c.trace == traces.c.id).exists() for table in (tasks, run_events, budget_stops)
)
WAS_ERASED = func.coalesce(tasks.c.user_id, "").like(PSEUDONYM_PREFIX + "_" * PSEUDONYM_DIGITS)

_BeginRead = Callable[[], AbstractContextManager[Connection]]
TracePages = Iterator[list[Any]]
"""Pages of rows from `traces`. A page can be given to `in_transactions`."""

_PAGE = 5_000
_TRACES = select(*traces.c["id", "received", "is_set_aside", "run_id", "session_id", "started_ns", "touched_ns"])


class _SessionsOfSpans(NamedTuple):
    """The sessions of a trace's selected spans, and those of its other spans. None stands for no session."""

    held: set[str | None]
    others: set[str | None]


@dataclass(frozen=True)
class PruneSelection:
    """Selects the tasks of one run, whose calls all began before a time, and that match filters. Each is optional."""

    run_id: str | None = None
    before_ns: int | None = None
    where: tuple[Filter, ...] = ()
    erases: bool = False
    """When only the tasks' content is removed, also replace the names of their person with pseudonyms."""
    passes_over_ns: int = 0
    """Leaves alone the traces that began before this, because an earlier removal by time alone has seen to them."""

    def holds(self, run_id: str, started_ns: int) -> bool:
        """True if the run and the time are selected. It does not check the filters."""
        return self.run_id in (None, run_id) and (self.before_ns is None or started_ns < self.before_ns)

    def holds_span(self, fact: Fact, place: PlaceInTrace) -> bool:
        """True if a span that belongs to no task is selected."""
        origin, labels = fact.origin, place.labels
        run_id = run_id_of(origin, labels, place.session_id, fact.trace_id)
        if not self.holds(run_id, fact.start_ns):
            return False
        named_run = run_id if run_id != fact.trace_id.hex() else None
        filing = {"run": named_run, "session": place.session_id, "subject": labels.subject}
        return self.admits({**payer_of(origin, labels), **filing})

    def sessions_in(self, trace: StoredTrace) -> _SessionsOfSpans:
        """Sorts a trace's sessions by the labels of its spans, for when its rows cannot tell."""
        tree, found = SpanTree(trace.old + trace.new), _SessionsOfSpans(set(), set())
        for fact in tree.spans.values():
            place = tree.at(fact)
            (found.held if self.holds_span(fact, place) else found.others).add(place.session_id)
        return found

    def admits(self, values: Mapping[str, str | None]) -> bool:
        """A value that is missing matches no filter, since it may be on a span that has yet to arrive."""
        return all((value := values.get(one.dimension)) is not None and one.admits(value) for one in self.where)

    @cached_property
    def matched_tags(self) -> set[tuple[str, str]]:
        by_tag = (one for one in self.where if one.dimension.startswith(TAG_PREFIX))
        return {(one.dimension[len(TAG_PREFIX) :], str(value)) for one in by_tag for value in one.allowed - {None}}

    @cached_property
    def matched_names(self) -> set[str]:
        """The users and tag values that the filters ask for. A single call may have one that its task lacks."""
        by_payer = (one for one in self.where if _names_people(one.dimension))
        return {str(value) for one in by_payer for value in one.allowed - {None}}

    @cached_property
    def tasks(self) -> ColumnElement[bool]:
        passes_filters = task_matches(Question(filters=self.where)) if self.where else true()
        if any(one.dimension in SINCE_FORMAT_0008 for one in self.where):  # or `tier!=batch` would delete old batches
            passes_filters &= ~task_matches(Question(filters=(OF_EARLIER_FORMAT,)))
        return and_(self._of_run(tasks.c.run_id), self._has_only_early_spend, passes_filters)

    @property
    def events(self) -> ColumnElement[bool]:
        """Selects run events. A run keeps them while it keeps a task, and filters never select a whole run."""
        if self.where:
            return false()
        of_run = self._of_run(run_events.c.run_id)
        if self.before_ns is None:
            return of_run
        other = run_events.alias()
        later_task = select(tasks.c.id).where(tasks.c.run_id == run_events.c.run_id, ~self._has_only_early_spend)
        later_event = select(other.c.at_ns).where(other.c.run_id == run_events.c.run_id, ~self._is_early(other.c.at_ns))
        has_ended = ~later_task.correlate(run_events).exists() & ~later_event.correlate(run_events).exists()
        return of_run & self._is_early(run_events.c.at_ns) & or_(run_events.c.kind == SET_ASIDE, has_ended)

    @property
    def traces(self) -> ColumnElement[bool]:
        """Selects traces by what was noted on arrival. Filters select none here, since they need the spans."""
        if self.where:
            return false()
        is_due = traces.c.started_ns >= self.passes_over_ns if self.passes_over_ns else true()
        of_run = self._of_run(func.coalesce(traces.c.run_id, traces.c.session_id))
        return of_run & self._is_early(traces.c.started_ns) & is_due

    @property
    def _has_only_early_spend(self) -> ColumnElement[bool]:
        """The condition that all of a task's calls and gaps began before `before_ns`."""
        # It needs both tables: a subtotal has only its first call's time, and a gap may have a subtotal and no call.
        if self.before_ns is None:
            return true()
        later = (
            select(table.c.task).where(table.c.task == tasks.c.id, ~self._is_early(table.c.started_ns))
            for table in (calls, subtotals)
        )
        return and_(self._is_early(tasks.c.started_ns), *(~one.correlate(tasks).exists() for one in later))

    def _of_run(self, column: ColumnElement[Any]) -> ColumnElement[bool]:
        return true() if self.run_id is None else column == self.run_id

    def _is_early(self, column: ColumnElement[Any]) -> ColumnElement[bool]:
        return true() if self.before_ns is None else column < self.before_ns


class FilterMatches:
    """The traces, runs and sessions that a selection's filters lead to. It is empty if there are no filters."""

    def __init__(self, connection: Connection, selection: PruneSelection) -> None:
        self.selection = selection
        self.traces: list[int] = []
        """The traces to visit: first those with no selected task, since only tasks lead to them, then by session."""
        self.without_tasks: list[int] = []
        self.unreadable = 0
        """The number of damaged traces that may or may not hold something selected."""
        self.runs: set[str] = set()
        self.own_sessions, self.shared_sessions = set[str](), set[str]()
        """The sessions of an erasure that hold no other task, and those that do."""
        self.own_runs, self.shared_runs = set[str](), set[str]()
        """The runs of an erasure whose id names the person: those that hold no other task, and those that do."""
        self.noted_in: dict[str, list[int]] = defaultdict(list)
        """Maps each session that an erasure may rename to its traces that no task leads to."""
        if selection.where:
            self._search(connection)

    def add_sessions(self, connection: Connection, ids: Iterable[str | None]) -> None:
        unknown = {one for one in ids if one and not is_pseudonym(one)} - self.own_sessions - self.shared_sessions
        self.shared_sessions |= self._with_other_tasks(connection, unknown)
        self.own_sessions |= unknown - self.shared_sessions

    def holds_filing(self, row: Any, own_sessions: set[str]) -> bool:
        """True if a row's `run_id` or `session_id` selects it. They are all that is known of a damaged trace."""
        filing = {"run": row.run_id, "session": row.session_id}
        is_own = row.run_id in self.own_runs or not own_sessions.isdisjoint(filing.values())
        return is_own or (bool(self.selection.where) and self.selection.admits(filing))

    def _search(self, connection: Connection) -> None:
        with_tasks = []
        labelled = select(*tasks.c["trace", "run_id", "session_id", "user_id", "subject_path", "subject_id"])
        naming: dict[str, set[str]] = defaultdict(set)
        for trace, run_id, session_id, *names in connection.execute(labelled.where(self.selection.tasks)):
            with_tasks.append((session_id or "", trace))
            self.runs.add(run_id)
            if self.selection.erases and not is_pseudonym(run_id):
                naming[run_id].update(filter(None, (session_id, *names)))
        if self.selection.erases:
            self.add_sessions(connection, (one for one, _ in with_tasks))
            own = {one: names - self.shared_sessions | self.selection.matched_names for one, names in naming.items()}
            named = (
                {one for one in own if mentions(one, casefolded(own[one]))} - self.own_sessions - self.shared_sessions
            )
            self.shared_runs = self._with_other_tasks(connection, named)
            self.own_runs = named - self.shared_runs
        self._search_without_tasks(connection, known={trace for _, trace in with_tasks})
        of_runs = {
            row.trace for row in select_in(connection, select(run_events.c.trace), run_events.c.run_id, self.runs)
        }
        in_order = [*sorted(of_runs), *self.without_tasks, *(trace for _, trace in sorted(with_tasks))]
        self.traces = list(dict.fromkeys(in_order))

    def _with_other_tasks(self, connection: Connection, ids: set[str]) -> set[str]:
        """Returns those of the ids that an unselected task uses too. An erased task does not count for its session."""
        found: set[str] = set()
        for column, counts in (
            (tasks.c.session_id, ~WAS_ERASED),
            (tasks.c.run_id, ~WAS_ERASED | tasks.c.session_id.is_distinct_from(tasks.c.run_id)),
        ):
            query = select(column).where(~self.selection.tasks, counts).distinct()
            found.update(one for (one,) in select_in(connection, query, column, ids))
        return found

    def _search_without_tasks(self, connection: Connection, known: set[int]) -> None:
        """Reads the spans of web requests, replays, stops and set-aside traces, which have no row for filters."""
        is_unmatched = _HAS_NO_TASK | ~_HAS_NO_STOP | (traces.c.is_set_aside == 1)
        pages = partial(pages_where, lambda: nullcontext(connection), is_unmatched)
        sessions = set(self.own_sessions)
        for page in pages():
            rows = {row.id: row for row in page if row.id not in known}
            for keys in in_transactions(rows.values()):
                readable, damaged = load_readable(connection, find_traces(connection, keys))
                # A trace with `pseudonyms` holds repeats of erased spans, which no settler has looked at.
                held = {one.key for one in readable if one.pseudonyms or self.selection.sessions_in(one).held}
                held |= {key for key in keys if self.holds_filing(rows[key], self.own_sessions)}
                self.unreadable += sum(trace.key not in held for trace in damaged)
                sessions.update(rows[key].session_id for key in held if rows[key].session_id)
                self.without_tasks += sorted(held)
                stopped = select_in(connection, select(budget_stops.c.trace), budget_stops.c.trace, held)
                self.runs.update(filter(None, (rows[one.trace].run_id for one in stopped)))  # its error may name them
        for row in chain.from_iterable(pages()) if self.selection.erases and sessions else ():
            for one in {row.session_id, row.run_id} & sessions:
                self.noted_in[one].append(row.id)


class PruneExtent(Record):
    """How much a selection holds."""

    task_count: int
    call_count: int
    sums: Sums
    run_count: int = 0
    first_run_ids: list[str] = field(default_factory=list)
    traces_without_rows: int = 0
    shared_sessions: int = 0
    """The sessions that keep their ids in an erasure, since they hold other tasks. So do the `shared_runs`."""
    shared_runs: int = 0
    unreadable_traces: int = 0
    lowered_balances: list[Account] = field(default_factory=list)
    """The accounts under a budget that lose spend of their current period."""
    naming_budgets: list[Account] = field(default_factory=list)
    """The budgets that name the person of an erasure. They stay, since without one the person could spend more."""

    @property
    def cost_nanos(self) -> Any:
        return self.sums.stated().cost_nanos

    @property
    def is_empty(self) -> bool:
        return not (self.run_count or self.traces_without_rows)


def extent_of(connection: Connection, selection: PruneSelection, runs_named: int) -> PruneExtent:
    sums = sums_by().add_columns(func.coalesce(summed(tasks.c.call_count), 0).label("call_count"))
    rows, raised = (connection.execute(query.where(selection.tasks)).all() for query in (sums, flags_by()))
    ids = union(select(tasks.c.run_id).where(selection.tasks), select(run_events.c.run_id).where(selection.events))
    run_ids, matches = ids.subquery(), FilterMatches(connection, selection)
    without_rows = select(func.count()).select_from(traces).where(selection.traces, _HAS_NO_TASK, _HAS_NO_EVENT)
    budgets = stored_budgets(connection)
    lowered = list(_lowered_balances(connection, selection, budgets))
    names = selection.matched_names | {account.value for account in lowered} if selection.erases else set()
    return replace(
        flagged_records(PruneExtent, rows, raised)[0],
        run_count=connection.scalar(select(func.count()).select_from(run_ids)),
        first_run_ids=connection.scalars(select(run_ids).order_by(run_ids.c.run_id).limit(runs_named)).all(),
        traces_without_rows=connection.scalar(without_rows) or len(matches.without_tasks),
        shared_sessions=len(matches.shared_sessions),
        shared_runs=len(matches.shared_runs),
        unreadable_traces=matches.unreadable,
        lowered_balances=lowered,
        naming_budgets=[one for one in budgets.limits if one.value in names and _names_people(one.dimension)],
    )


def _lowered_balances(connection: Connection, selection: PruneSelection, budgets: Budgets) -> Iterator[Account]:
    selected, names = select(tasks.c.id).where(selection.tasks).correlate(None), casefolded(selection.matched_names)
    for dimension, period in budgets.kinds:
        if selection.erases and not _names_people(dimension):
            continue
        is_current = subtotals.c.started_ns >= period_at(period, time.time_ns())[0]
        query = spend_by_value(connection, dimension).where(is_current, subtotals.c.task.in_(selected))
        for value, _ in connection.execute(query):
            is_renamed = dimension == "user" or mentions(value, names)
            is_lost = not selection.erases or is_renamed or value in selection.matched_names
            if is_lost and budgets.limit_of(account := Account(dimension, value, period)) is not None:
                yield account


def _names_people(dimension: str) -> bool:
    return dimension == "user" or dimension.startswith(TAG_PREFIX)


def candidate_traces(database: Database, matches: FilterMatches) -> TracePages:
    """Pages through every trace that may hold something selected. Without filters, only those with GenAI spans."""
    selection = matches.selection
    if selection.where:
        return _pages_of(database.reading, matches.traces)
    if selection.run_id is None:
        return pages_where(database.reading, text(HAS_GENAI), selection.traces, by="started_ns")
    found = union(
        select(tasks.c.trace).where(selection.tasks),
        select(run_events.c.trace).where(selection.events),
        select(traces.c.id).where(text(HAS_GENAI), selection.traces),
    )
    with database.reading() as connection:
        return _pages_of(database.reading, sorted(connection.scalars(found)))


def pages_where(reading: _BeginRead, *conditions: Any, by: str | None = None) -> TracePages:
    """Pages through the traces that meet the conditions. `by` names the first column of the index that serves them."""
    order = traces.c[by, "id"] if by else traces.c["id",]
    query, after = _TRACES.where(*conditions).order_by(*order).limit(_PAGE), [-1] * len(order)
    while True:
        with reading() as connection:
            page = list(connection.execute(query.where(tuple_(*order) > tuple(after))))
        yield page
        if len(page) < _PAGE:
            return
        after = [getattr(page[-1], column.name) for column in order]


def _pages_of(reading: _BeginRead, keys: Iterable[int]) -> TracePages:
    """Pages through the traces with these keys, in the order given."""
    for some in batches(keys, _PAGE):
        with reading() as connection:
            rows = {row.id: row for row in select_in(connection, _TRACES, traces.c.id, some)}
        yield [rows[key] for key in some if key in rows]


def lock_against_intake(connection: Connection, keys: Collection[int], selection: PruneSelection) -> set[int]:
    """Stops writers from adding to these traces. Returns those that are selected by what was noted on arrival."""
    noted = select(traces.c.id, selection.traces.label("is_selected")).order_by(traces.c.trace_id).with_for_update()
    return {row.id for row in select_in(connection, noted, traces.c.id, keys) if row.is_selected}


def advance_versions(connection: Connection, changed: list[StoredTrace]) -> None:
    """Gives the traces new versions, so that no process builds on what it remembers of them."""
    for trace in changed:
        trace.received += 1
    for some in among(connection, traces.c.id, [trace.key for trace in changed]):
        connection.execute(traces.update().where(some).values(received=traces.c.received + 1))
