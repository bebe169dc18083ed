"""`Ledger`, through which programs, the API and the commands read.

Each method checks its parameters, opens one snapshot of the store and hands it to a function of `reports/`.
"""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Literal, Self, TypeVar

from spanledger.ledger import models
from spanledger.ledger.budgets import Account, BalanceFeed, BudgetPeriod, period_at
from spanledger.ledger.errors import BadInput, NotFound
from spanledger.ledger.pricing.book import PriceBook
from spanledger.ledger.pricing.price_file import PriceFile
from spanledger.ledger.reconciling.limits import PathOrContent
from spanledger.ledger.reports import (
    budgets,
    compare,
    failures,
    gates,
    matches,
    runs,
    savings,
    sessions,
    tasks,
    tools,
    usage,
)
from spanledger.ledger.reports.advice import arrivals_hint, public_location
from spanledger.ledger.reports.alternatives import what_ifs
from spanledger.ledger.reports.budgets import BudgetGauges
from spanledger.ledger.reports.findings import finding_key
from spanledger.ledger.reports.listing import Extent
from spanledger.ledger.reports.parameters import Moment, Paging, Period, percentage, period_of
from spanledger.ledger.reports.questions import OneOrMore, dimension_list, listed, parse_question, typo_hints
from spanledger.ledger.reports.sessions import RoundChanges, SessionView
from spanledger.ledger.reports.usage import GroupQuery, Measure, SpendSeries, Timeline
from spanledger.ledger.store import (
    Analytics,
    CopyUnavailable,
    Filter,
    Location,
    PruneExtent,
    PruneSelection,
    Question,
    Snapshot,
    Store,
)
from spanledger.ledger.text import hex_digest, label

_Answer = TypeVar("_Answer")


class Ledger:
    """Reads a ledger. An answer reflects all spans that were stored before it was asked for, unless it states a lag.

    Methods raise NotFound for an unknown id, BadInput for a bad parameter and StoreUnavailable for an outage.
    Those from `runs` to `export` are public. The rest serve spanledger's own page, server and commands, and may
    change in any release.
    """

    def __init__(
        self,
        database: Location | Store | None = None,
        *,
        trace_viewer: str | None = None,
        tempo_datasource: str | None = None,
        analytics: str | Analytics | Literal[False] | None = None,
    ) -> None:
        """`database` is a path or URL; the default is $SPANLEDGER_DATABASE, else spanledger.db. It must exist.

        `analytics` is the URL of a copy in ClickHouse, for `usage`. The default is $SPANLEDGER_ANALYTICS.
        """
        address = trace_viewer or os.environ.get("SPANLEDGER_TRACE_VIEWER")
        datasource = tempo_datasource or os.environ.get("SPANLEDGER_TEMPO_DATASOURCE")
        self._viewer = tasks.TraceViewer(address, datasource) if address else None
        self._store = database if isinstance(database, Store) else Store(database).open(create=False)
        self._analytics_setting = os.environ.get("SPANLEDGER_ANALYTICS") if analytics is None else analytics

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        if analytics := vars(self).get("_analytics"):
            analytics.close()
        self._store.close()

    @cached_property
    def _analytics(self) -> Analytics | None:
        """The copy is opened on first use, so that a program that never asks `usage` needs no ClickHouse client."""
        setting = self._analytics_setting or None
        return Analytics(self._store, setting) if isinstance(setting, str) else setting

    def runs(
        self,
        *,
        limit: int = 100,
        offset: int = 0,
        search: str | None = None,
        status: models.RunStatus | None = None,
        kind: models.RunKind | None = None,
    ) -> models.RunPage:
        """The runs, newest first. `search` is a part of the id, and `status` filters by `outcome`."""
        page = Paging(limit, offset)
        with self._store.reading() as snapshot:
            return runs.run_page(snapshot, page, search=search, status=status, kind=kind)

    def run_summary(self, run_id: str | None = None) -> models.RunSummary:
        """A run's totals, its cost by model and advice on its gaps. The default is the latest run."""
        with self._store.reading() as snapshot:
            return runs.run_summary(snapshot, runs.resolve_run(snapshot, _optional_id(run_id)))

    def run_usage(
        self,
        run_id: str,
        *,
        limit: int = 100,
        offset: int = 0,
        subject_path_prefix: str | None = None,
        status: models.TaskStatus | None = None,
        sort: models.SortKey | None = None,
        steps: bool = True,
        complete: bool | None = None,
    ) -> models.UsagePage:
        """A run's usage rows: in the order they began, or with the largest of `sort` first."""
        rows = tasks.row_choice(Paging(limit, offset), sort, steps=steps, complete=complete)
        with self._store.reading() as snapshot:
            chosen = runs.resolve_run(snapshot, _id(run_id))
            return tasks.usage_page(snapshot, chosen, rows, self._viewer, subject_path_prefix, status)

    def task(self, task_id: str) -> models.TaskDetail:
        """One usage row with its steps, calls and sub-agents."""
        with self._store.reading() as snapshot:
            return tasks.task_detail(snapshot, _id(task_id), self._viewer)

    def sessions(self, *, limit: int = 100, offset: int = 0) -> models.SessionPage:
        """The sessions, the most recently active first."""
        with self._store.reading() as snapshot:
            return sessions.session_page(snapshot, Paging(limit, offset))

    def session_usage(self, session_id: str, *, limit: int = 100, offset: int = 0) -> models.SessionUsage:
        """A session's totals, with one page of its turns and one of its calls."""
        with self._store.reading() as snapshot:
            return sessions.session_usage(snapshot, _id(session_id), self._viewer, Paging(limit, offset))

    def failures(
        self, run_id: str | None = None, *, reason: str | None = None, limit: int = 100, offset: int = 0
    ) -> models.FailureReport:
        """Why tasks failed, in one run or in all. `reason` is a `reason_id`. `limit` and `offset` page the tasks."""
        with self._store.reading() as snapshot:
            chosen = _run_if_named(snapshot, run_id)
            return failures.failure_report(snapshot, chosen, _optional_id(reason), self._viewer, Paging(limit, offset))

    def tools(self, run_id: str | None = None) -> models.ToolReport:
        """Each tool's calls in a run, and what its results cost. The default is the latest run."""
        with self._store.reading() as snapshot:
            return tools.tool_report(snapshot, runs.resolve_run(snapshot, _optional_id(run_id)))

    def usage(
        self,
        group_by: OneOrMore = "day",
        *,
        where: OneOrMore = None,
        since: Moment | None = None,
        until: Moment | None = None,
        run_id: str | None = None,
        top: int | None = None,
        all_groups: bool = False,
    ) -> models.UsageReport:
        """Spend by group, as in `usage(["tag:customer", "model"], where="environment=production", since="7d")`.

        It lists about 1,000 groups, unless `top` or `all_groups` says otherwise.
        """
        period = period_of(since, until)
        report = partial(usage.usage_report, extent=Extent(top, all_groups), period=period)
        found, lag_s = self._answer(report, group_by, where, period, run_id)
        return found if lag_s is None else found.model_copy(update={"engine": "clickhouse", "lag_seconds": lag_s})

    def tasks(
        self,
        *,
        where: OneOrMore = None,
        since: Moment | None = None,
        until: Moment | None = None,
        run_id: str | None = None,
        limit: int = 100,
        offset: int = 0,
        sort: models.SortKey | None = None,
        steps: bool = False,
        complete: bool | None = None,
        finding: str | None = None,
        matching: bool = False,
    ) -> models.TaskPage:
        """The tasks with spend that matches: in the order they began, or with the largest of `sort` first.

        `finding` is a `finding_id` from `savings`. With `matching`, each row has only the task's calls that match.
        """
        rows = tasks.row_choice(Paging(limit, offset), sort, steps=steps, complete=complete, matching=matching)
        with self._store.reading() as snapshot:
            question = _question(snapshot, where, period_of(since, until), run_id, finding)
            return matches.task_page(snapshot, question, rows, self._viewer)

    def savings(
        self,
        run_id: str | None = None,
        *,
        where: OneOrMore = None,
        since: Moment | None = None,
        until: Moment | None = None,
        as_model: OneOrMore = None,
        as_tier: OneOrMore = None,
        max_waste: float | str | None = None,
    ) -> models.SavingsReport:
        """What to change, and what that would have saved, in one run or in all.

        `as_model` and `as_tier` price the same calls otherwise. `max_waste`, a percentage, makes a gate.
        """
        period, limit_pct = period_of(since, until), percentage(max_waste, "--max-waste")
        asked = what_ifs(listed(as_model, "Models", "gpt-5-mini"), listed(as_tier, "Tiers", "batch"))
        book = self.price_book() if asked else None
        with self._store.reading() as snapshot:
            question = _question(snapshot, where, period, run_id)
            report = savings.savings_report(snapshot, question, period, asked, book)
        report.gate = gates.check_waste(report, limit_pct)
        return report

    def budgets(self, where: OneOrMore = None, *, limit: int | None = None, offset: int = 0) -> models.BudgetReport:
        """The stored budgets and their balances, the fullest first.

        With `where`, as in "tag:customer=acme", only those that apply to these values, even if nothing is spent yet.
        """
        with self._store.reading() as snapshot:
            return budgets.budget_report(snapshot, where, limit, offset)

    def dimensions(self) -> models.Dimensions:
        """What there is to group and filter by, with the commonest values."""
        with self._store.reading() as snapshot:
            return dimension_list(snapshot)

    def compare(
        self,
        a: str,
        b: str,
        *,
        kind: Literal["runs", "sessions"] | None = None,
        max_increase: float | str | None = None,
        max_cost: float | str | None = None,
        max_missing: float | str | None = None,
        allow_incomplete: bool = False,
        top: int = 20,
    ) -> models.Comparison:
        """Compares the run or session `b` with the baseline `a`.

        `max_increase` (a percentage) and `max_cost` (dollars) make a gate for `b`. It counts the missing cost in, if
        that is at most the percentage `max_missing` of the whole. `top` cuts each list of subjects.
        """
        limits = gates.gate_limits(
            max_cost=max_cost, max_increase=max_increase, max_missing=max_missing, allow_incomplete=allow_incomplete
        )
        with self._store.reading() as snapshot:
            return compare.compare(snapshot, _id(a), _id(b), limits, kind=kind, top=top)

    def reconcile(
        self,
        files: PathOrContent | Iterable[PathOrContent] = (),
        *,
        fetch: str | None = None,
        base_url: str | None = None,
        since: Moment | None = None,
        until: Moment | None = None,
        where: OneOrMore = None,
        project: OneOrMore = None,
        workspace: OneOrMore = None,
        key: OneOrMore = None,
        tolerance: float | str = "1%",
    ) -> models.Reconciliation:
        """Compares the ledger with a provider's exports. Each is a path, or a pair of a name and the bytes.

        `where` narrows the ledger, and `project`, `workspace` and `key` the exports. `tolerance` is a percentage.
        """
        from spanledger.ledger.reconciling import reconciliation  # here, so that an agent need not load it

        tolerance_pct = percentage(tolerance, "The tolerance") or 0.0
        owners = {"project": project, "workspace": workspace, "key": key}
        bill = reconciliation.read_bill(files, fetch, base_url, owners, period_of(since, until))
        book = self.price_book()
        with self._store.reading() as snapshot:
            return reconciliation.reconcile(snapshot, parse_question(snapshot, where=where), bill, tolerance_pct, book)

    def export(
        self,
        what: Literal["tasks", "calls"] = "tasks",
        *,
        where: OneOrMore = None,
        run_id: str | None = None,
        since: Moment | None = None,
        until: Moment | None = None,
        steps: bool = False,
    ) -> Iterator[dict[str, Any]]:
        """JSON records from one snapshot: the tasks that `tasks` would list, or the calls that `usage` would add up."""
        if what not in ("tasks", "calls"):
            raise BadInput(f"Only tasks and calls can be exported, not {what!r}.")
        period = period_of(since, until)

        def records(snapshot: Snapshot) -> Iterator[dict[str, Any]]:
            question = _question(snapshot, where, period, run_id)
            if what == "calls":
                return tasks.export_calls(snapshot, question)
            return tasks.export_tasks(snapshot, question, self._viewer, steps=steps)

        yield from self._store.streaming(records)

    # Not public: for the page.

    def public_location(self) -> tuple[str, bool]:
        return public_location(self._store.database.url)

    def signed_out_among(self, sign_in_ids: list[str]) -> set[str]:
        return self._store.signed_out_among(sign_in_ids)

    def arrivals_hint(self) -> str | None:
        """Why there are no runs although spans have arrived. None if there are runs, or no spans."""
        with self._store.reading() as snapshot:
            return None if snapshot.runs.newest(1) else arrivals_hint(snapshot)

    def timeline(
        self, group_by: OneOrMore, *, where: OneOrMore, since: str | None, until: str | None, measure: Measure
    ) -> Timeline:
        def chart(_: Snapshot, question: Question, groups_of: GroupQuery) -> Timeline:
            return usage.timeline(groups_of, question, measure)

        return self._answer(chart, group_by, where, period_of(since, until))[0]

    @contextmanager
    def all_tasks(
        self,
        *,
        where: OneOrMore,
        since: str | None,
        until: str | None,
        run_id: str | None,
        offset: int,
        sort: models.SortKey | None,
        steps: bool,
        complete: bool | None,
        finding: str | None,
        matching: bool,
    ) -> Iterator[tuple[models.TaskPage, Iterator[models.FoundTask]]]:
        """Like `tasks` with no limit. The page has no items, since they are read one by one within the block."""
        rows = tasks.row_choice(Paging(1, offset), sort, steps=steps, complete=complete, matching=matching)
        with self._store.reading() as snapshot:
            question = _question(snapshot, where, period_of(since, until), run_id, finding)
            yield matches.all_tasks(snapshot, question, rows, self._viewer)

    def session_view(self, session_id: str, *, turns: Paging, calls: Paging, rounds: Paging) -> SessionView:
        with self._store.reading() as snapshot:
            return sessions.session_view(snapshot, _id(session_id), turns=turns, calls=calls, rounds=rounds)

    # Not public: for the WebSocket and /metrics.

    def changed_sessions(self, cursor: int | None) -> tuple[int, list[str] | None]:
        with self._store.reading() as snapshot:
            return sessions.changed_sessions(snapshot, cursor)

    def round_changes(self, session_id: str, cursor: int | None) -> RoundChanges:
        with self._store.reading() as snapshot:
            return sessions.round_changes(snapshot, _id(session_id), cursor)

    def spend_series(self) -> tuple[SpendSeries, SpendSeries]:
        """The spend of all time and that of the last hour. It does not wait for new spans to be settled."""
        with self._store.reading(settle_first=False) as snapshot:
            return usage.all_spend(snapshot), usage.last_hour_of_spend(snapshot)

    def budget_gauges(self) -> dict[tuple[str, BudgetPeriod], BudgetGauges]:
        with self._store.reading(settle_first=False) as snapshot:
            return budgets.budget_gauges(snapshot)

    # Not public: for `budgets set` and `remove`, for `serve --retain`, and for processes that ask a server.

    def budget_account(self, *, each: OneOrMore, where: OneOrMore, per: str | None) -> tuple[Account, list[str]]:
        """What these options name, and hints about it."""
        with self._store.reading() as snapshot:
            account = budgets.parse_account(snapshot, each=each, where=where, per=per)
            return account, budgets.hints_on(snapshot, [account[:2]])

    def stored_budget(self, *, each: OneOrMore, where: OneOrMore, per: str | None) -> Account:
        with self._store.reading(settle_first=False) as snapshot:
            return budgets.stored_account(snapshot, each=each, where=where, per=per)

    def budgeted_since_ns(self) -> int | None:
        """The start of the longest current period that has a budget."""
        with self._store.reading(settle_first=False) as snapshot:
            return min((period_at(period, time.time_ns())[0] for period in snapshot.budgets.periods()), default=None)

    def balance_feed(self, cursor: str | None, prices_digest: str | None) -> BalanceFeed:
        feed = self._store.balance_feed(cursor)
        if hex_digest(own := self._store.prices().own.text) != prices_digest:
            feed.own_prices = own
        return feed

    # Not public: for `prices`, `prune` and `erase`. None of these settles first, since a full disk would refuse that.

    def own_prices(self) -> PriceFile:
        return self._store.stored_prices.current()

    def price_book(self) -> PriceBook:
        return self._store.stored_prices.book()

    def removal_filters(self, where: OneOrMore) -> tuple[tuple[Filter, ...], list[str]]:
        """The checked filters, and hints about them. These suggest no value, since it may be about to be erased."""
        with self._store.reading(settle_first=False) as snapshot:
            question = parse_question(snapshot, where=where, exact=True)
            return question.filters, typo_hints(snapshot, question, suggest=False)

    def removal_extent(self, selection: PruneSelection, runs_named: int) -> PruneExtent:
        return self._store.prune_extent(selection, runs_named)

    def require_run(self, run_id: str) -> None:
        with self._store.reading(settle_first=False) as snapshot:
            if not snapshot.runs.exists(_id(run_id)):  # what is to be deleted must be named exactly
                raise NotFound(f"There is no run {_id(run_id)!r}.")

    def _answer(
        self,
        report: Callable[[Snapshot, Question, GroupQuery], _Answer],
        group_by: OneOrMore,
        where: OneOrMore,
        period: Period,
        run_id: str | None = None,
    ) -> tuple[_Answer, float | None]:
        """Answers from the copy in ClickHouse, with its lag in seconds. If that cannot, the store does, with None."""
        lag_s = self._analytics.ready_to_answer() if self._analytics else None
        with self._store.reading() as snapshot:
            chosen = _run_if_named(snapshot, run_id)
            question = parse_question(snapshot, group_by=group_by, where=where, period=period, run_id=chosen)
            if self._analytics and lag_s is not None:
                with suppress(CopyUnavailable):
                    return report(snapshot, question, partial(self._analytics.groups, snapshot)), lag_s
            return report(snapshot, question, snapshot.usage.groups), None


def _id(given: str) -> str:
    """An id in the form in which it was stored."""
    return label(str(given)) or ""


def _question(
    snapshot: Snapshot, where: OneOrMore, period: Period, run_id: str | None, finding: str | None = None
) -> Question:
    question = parse_question(snapshot, where=where, period=period, run_id=_run_if_named(snapshot, run_id))
    return replace(question, finding=finding_key(finding))


def _run_if_named(snapshot: Snapshot, run_id: str | None) -> str | None:
    return None if run_id is None else runs.resolve_run(snapshot, _id(run_id))


def _optional_id(given: str | None) -> str | None:
    return None if given is None else _id(given)
