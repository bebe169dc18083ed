"""What a prune or an erasure selects, and how much that is."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from sqlalchemy import ColumnElement, Connection, and_, false, func, or_, select, text, true, tuple_, union

from spanledger.ledger.accounting.redaction import PSEUDONYM_DIGITS, PSEUDONYM_PREFIX, folded, is_pseudonym, mentions
from spanledger.ledger.accounting.trace.filing import run_id_of
from spanledger.ledger.accounting.trace.tree import Place, Tree
from spanledger.ledger.facts import Fact
from spanledger.ledger.store.db.bulk import batches, select_in
from spanledger.ledger.store.db.database import Database
from spanledger.ledger.store.db.expressions import summed
from spanledger.ledger.store.db.schema import (
    HAS_GENAI,
    HAS_NO_GENAI,
    SET_ASIDE,
    calls,
    run_events,
    subtotals,
    tasks,
    traces,
)
from spanledger.ledger.store.facts.chunks import StoredTrace, find_traces, load_readable
from spanledger.ledger.store.queries.questions import TAG, Filter, Question, task_matches
from spanledger.ledger.store.settle.scheduler import in_transactions

_PAGE = 5_000
_HAS_NO_TASK, _HAS_NO_EVENT = (
    ~select(table.c.trace).where(table.c.trace == traces.c.id).exists() for table in (tasks, run_events)
)
_SIZED = select(*traces.c["id", "received", "is_set_aside", "started_ns"])
WAS_ERASED = func.coalesce(tasks.c.user_id, "").like(PSEUDONYM_PREFIX + "_" * PSEUDONYM_DIGITS)


@dataclass(frozen=True)
class PruneSelection:
    """The tasks of one run, whose calls all began before a time, and that match some filters. Each is optional."""

    run_id: str | None = None
    before_ns: int | None = None
    where: tuple[Filter, ...] = ()
    erases: bool = False
    """Where only their content goes, the names of their person go too."""

    def holds(self, run_id: str, started_ns: int) -> bool:
        """The filters aside."""
        return self.run_id in (None, run_id) and (self.before_ns is None or started_ns < self.before_ns)

    def holds_span(self, fact: Fact, place: Place) -> bool:
        """For a span that belongs to no task."""
        origin, labels = fact.origin, place.labels
        run_id = run_id_of(origin, labels, place.session_id, fact.trace_id)
        if not self.holds(run_id, fact.start_ns):
            return False
        values = {f"{TAG}{name}": value for name, value in origin.tags + labels.tags}
        values |= {"run": run_id} if run_id != fact.trace_id.hex() else {}
        own = {"session": place.session_id, "user": labels.user}
        return self.admits({**values, **own, "service": origin.service, "environment": origin.environment})

    def admits(self, values: Mapping[str, str | None]) -> bool:
        """A value that is missing matches no filter, since it may be on a span that has yet to arrive."""
        return all((value := values.get(one.dimension)) is not None and one.admits(value) for one in self.where)

    @cached_property
    def matched_tags(self) -> set[tuple[str, str]]:
        by_tag = (one for one in self.where if one.dimension.startswith(TAG))
        return {(one.dimension[len(TAG) :], str(value)) for one in by_tag for value in one.allowed - {None}}

    @cached_property
    def matched_names(self) -> set[str]:
        """The users and the tags' values that it asks for. A single call may have them, and not its task."""
        by_payer = (one for one in self.where if one.dimension == "user" or one.dimension.startswith(TAG))
        return {str(value) for one in by_payer for value in one.allowed - {None}}

    @cached_property
    def tasks(self) -> ColumnElement[bool]:
        matches = task_matches(Question(filters=self.where)) if self.where else true()
        return and_(self._of_run(tasks.c.run_id), self._has_only_early_spend, matches)

    @property
    def events(self) -> ColumnElement[bool]:
        """A run keeps its start, end and dropped spans while it keeps a task. Filters select no run as a whole."""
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
        """By what was noted on arrival. That does not suffice for filters, which need a trace's spans read."""
        if self.where:
            return false()
        return self._of_run(func.coalesce(traces.c.run_id, traces.c.session_id)) & self._is_early(traces.c.started_ns)

    @property
    def _has_only_early_spend(self) -> ColumnElement[bool]:
        """A subtotal has only the time of its first call, and a gap may have a subtotal and no call."""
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


@dataclass
class Survey:
    """Where the tasks are that filters select, and what else is theirs."""

    traces: list[int] = field(default_factory=list)
    """Those without a selected task first, since only the tasks lead to them. Then the others, session by session."""
    without_tasks: int = 0
    unreadable: int = 0
    """Damaged traces, of which nobody can tell whether they hold something selected."""
    runs: set[str] = field(default_factory=set)
    own_sessions: set[str] = field(default_factory=set)
    """For an erasure: those that hold no other task."""
    shared_sessions: set[str] = field(default_factory=set)
    own_runs: set[str] = field(default_factory=set)
    """For an erasure: those whose id names the person, and that hold no other task."""
    shared_runs: set[str] = field(default_factory=set)
    noted_in: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    """For an erasure: the traces that no task leads to, by the sessions that it may rename."""


def survey_of(connection: Connection, selection: PruneSelection) -> Survey:
    found = Survey()
    if not selection.where:
        return found
    with_tasks = []
    labelled = select(*tasks.c["trace", "run_id", "session_id", "user_id", "subject_path", "subject_id"])
    naming: dict[str, set[str]] = defaultdict(set)
    for trace, run_id, session_id, *names in connection.execute(labelled.where(selection.tasks)):
        with_tasks.append((session_id or "", trace))
        found.runs.add(run_id)
        if selection.erases and not is_pseudonym(run_id):
            naming[run_id].update(filter(None, (session_id, *names)))
    if selection.erases:
        sessions = {one for one, _ in with_tasks if one and not is_pseudonym(one)}
        found.shared_sessions = with_other_tasks(connection, sessions, selection)
        found.own_sessions = sessions - found.shared_sessions
        own = {one: folded(names - found.shared_sessions | selection.matched_names) for one, names in naming.items()}
        named = {one for one, names in own.items() if mentions(one, names)}
        found.shared_runs = with_other_tasks(connection, named - sessions, selection)
        found.own_runs = named - sessions - found.shared_runs
    of_runs = select_in(connection, select(run_events.c.trace).distinct(), run_events.c.run_id, found.runs)
    without_tasks = _search_without_tasks(connection, selection, found, {trace for _, trace in with_tasks})
    in_order = [*sorted({row.trace for row in of_runs}), *without_tasks, *(trace for _, trace in sorted(with_tasks))]
    found.traces = list(dict.fromkeys(in_order))
    found.without_tasks = len(without_tasks)
    return found


def with_other_tasks(connection: Connection, ids: set[str], selection: PruneSelection) -> set[str]:
    """Of these ids, of sessions or of runs. A task that was erased before has no claim to its session's id."""
    others = (
        (tasks.c.session_id, ~WAS_ERASED),
        (tasks.c.run_id, ~WAS_ERASED | tasks.c.session_id.is_distinct_from(tasks.c.run_id)),
    )
    return {
        one
        for column, counts in others
        for (one,) in select_in(connection, select(column).where(~selection.tasks, counts).distinct(), column, ids)
    }


def _search_without_tasks(
    connection: Connection, selection: PruneSelection, survey: Survey, known: set[int]
) -> list[int]:
    """Web requests, replays and traces that are set aside have no row that filters could match."""
    found, sessions = [], set(survey.own_sessions)
    for page in _without_tasks(connection):
        for keys in in_transactions(row for row in page.values() if row.id not in known):
            readable, damaged = load_readable(connection, find_traces(connection, keys))
            # A trace with `pseudonyms` holds repeats of erased spans, which no settler has looked at.
            held = {one.key for one in readable if one.pseudonyms or any(spans_held(one, selection))}
            for row in map(page.__getitem__, keys):
                is_own = row.run_id in survey.own_runs or {row.session_id, row.run_id} & survey.own_sessions
                if is_own or selection.admits({"run": row.run_id, "session": row.session_id}):
                    held.add(row.id)
            survey.unreadable += sum(trace.key not in held for trace in damaged)
            sessions.update(page[key].session_id for key in held if page[key].session_id)
            found += sorted(held)
    for page in _without_tasks(connection) if selection.erases and sessions else ():
        for row in page.values():
            for one in {row.session_id, row.run_id} & sessions:
                survey.noted_in[one].append(row.id)
    return found


def _without_tasks(connection: Connection) -> Iterator[dict[int, Any]]:
    query = select(*traces.c["id", "received", "is_set_aside", "run_id", "session_id"])
    query, after = query.where(_HAS_NO_TASK | (traces.c.is_set_aside == 1)).order_by(traces.c.id).limit(_PAGE), 0
    while page := {row.id: row for row in connection.execute(query.where(traces.c.id > after))}:
        after = max(page)
        yield page


def spans_held(trace: StoredTrace, selection: PruneSelection) -> Iterator[bool]:
    """Whether the selection holds each of the trace's spans, by their labels."""
    tree = Tree(trace.old + trace.new)
    return (selection.holds_span(fact, tree.at(fact)) for fact in tree.spans.values())


@dataclass(frozen=True)
class PruneExtent:
    run_count: int
    task_count: int
    call_count: int
    cost_nanos: float | None
    first_run_ids: list[str]
    traces_without_rows: int
    shared_sessions: int
    """These and the `shared_runs` keep their ids in an erasure, since they hold other tasks too."""
    shared_runs: int
    unreadable_traces: int

    @property
    def is_empty(self) -> bool:
        return not (self.run_count or self.traces_without_rows)


def extent_of(connection: Connection, selection: PruneSelection, runs_named: int) -> PruneExtent:
    sums = select(func.count(), summed(tasks.c.call_count), summed(tasks.c.cost_nanos)).where(selection.tasks)
    task_count, call_count, nanos = connection.execute(sums).one()
    ids = union(select(tasks.c.run_id).where(selection.tasks), select(run_events.c.run_id).where(selection.events))
    run_ids, survey = ids.subquery(), survey_of(connection, selection)
    without_rows = select(func.count()).select_from(traces).where(selection.traces, _HAS_NO_TASK, _HAS_NO_EVENT)
    return PruneExtent(
        run_count=connection.scalar(select(func.count()).select_from(run_ids)) or 0,
        task_count=task_count,
        call_count=call_count or 0,
        cost_nanos=nanos,
        first_run_ids=list(connection.scalars(select(run_ids).order_by(run_ids.c.run_id).limit(runs_named))),
        traces_without_rows=connection.scalar(without_rows) or survey.without_tasks,
        shared_sessions=len(survey.shared_sessions),
        shared_runs=len(survey.shared_runs),
        unreadable_traces=survey.unreadable,
    )


def candidates(database: Database, selection: PruneSelection, survey: Survey) -> Iterator[Any]:
    """Every trace that may hold something selected, with its size. Without filters, only those with GenAI spans."""
    if selection.where:
        return _with_sizes(database, survey.traces)
    if selection.run_id is None:
        return _paged(database, _SIZED.where(text(HAS_GENAI), selection.traces), traces.c.started_ns)
    found = union(
        select(tasks.c.trace).where(selection.tasks),
        select(run_events.c.trace).where(selection.events),
        select(traces.c.id).where(text(HAS_GENAI), selection.traces),
    )
    with database.reading() as connection:
        return _with_sizes(database, sorted(connection.scalars(found)))


def candidates_without_genai(database: Database, condition: ColumnElement[bool]) -> Iterator[Any]:
    query = _SIZED.add_columns(traces.c.touched_ns).where(text(HAS_NO_GENAI), condition)
    return _paged(database, query, traces.c.touched_ns)


def _paged(database: Database, query: Any, time_ns: Any) -> Iterator[Any]:
    """`time_ns` leads the index that serves the query."""
    query, after = query.order_by(time_ns, traces.c.id).limit(_PAGE), (-1, 0)
    while True:
        with database.reading() as connection:
            page = connection.execute(query.where(tuple_(time_ns, traces.c.id) > after)).all()
        yield from page
        if len(page) < _PAGE:
            return
        after = getattr(page[-1], time_ns.name), page[-1].id


def _with_sizes(database: Database, keys: Iterable[int]) -> Iterator[Any]:
    for page in batches(keys, _PAGE):
        with database.reading() as connection:
            rows = {row.id: row for row in select_in(connection, _SIZED, traces.c.id, page)}
        yield from (rows[key] for key in page if key in rows)


def lock_against_intake(connection: Connection, keys: Collection[int], selection: PruneSelection) -> set[int]:
    """No writer can add to these traces any more. Returns those that are selected by what was noted of them."""
    noted = select(traces.c.id, selection.traces.label("is_selected")).order_by(traces.c.trace_id).with_for_update()
    return {row.id for row in select_in(connection, noted, traces.c.id, keys) if row.is_selected}
