"""The reading side. An answer reflects all spans that were stored before it was asked for, unless it states a lag."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, Literal, Self

from spanledger.ledger import models
from spanledger.ledger.errors import BadInput
from spanledger.ledger.reconciling.limits import File
from spanledger.ledger.reports import compare, failures, runs, sessions, tasks, tools, usage
from spanledger.ledger.reports.advice import Commands
from spanledger.ledger.reports.parameters import Moment, Paging, dollars, percentage, period_of
from spanledger.ledger.reports.questions import OneOrMore, dimension_list, question_of
from spanledger.ledger.store import Analytics, CopyUnavailable, Location, Snapshot, Store
from spanledger.ledger.text import label


class Ledger:
    """Raises NotFound for an unknown id, BadInput for a bad parameter and StoreUnavailable for an outage."""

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
        """Made late, so that a program that never asks `usage` does not need the client."""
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
        """Newest first. `search` is a part of the id, and `status` is held against each run's `outcome`."""
        page = Paging(limit, offset)
        with self._store.reading() as snapshot:
            return runs.run_page(snapshot, page, search=search, status=status, kind=kind)

    def run_summary(self, run_id: str | None = None) -> models.RunSummary:
        """Of the latest run by default."""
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
        with self._store.reading() as snapshot:
            return tasks.task_detail(snapshot, _id(task_id), self._viewer)

    def sessions(self, *, limit: int = 100, offset: int = 0) -> models.SessionPage:
        """The most recently active first."""
        with self._store.reading() as snapshot:
            return sessions.session_page(snapshot, Paging(limit, offset))

    def session_usage(self, session_id: str, *, limit: int = 100, offset: int = 0) -> models.SessionUsage:
        """`limit` and `offset` apply to both `calls` and `turns`. The session's totals are always whole."""
        with self._store.reading() as snapshot:
            return sessions.session_usage(snapshot, _id(session_id), self._viewer, Paging(limit, offset))

    def failures(
        self, run_id: str | None = None, *, reason: str | None = None, limit: int = 100, offset: int = 0
    ) -> models.FailureReport:
        """Of all runs by default. `reason` is a `reason_id`, and keeps only its tasks. Paging is of the tasks."""
        with self._store.reading() as snapshot:
            chosen = _run_if_named(snapshot, run_id)
            return failures.failure_report(snapshot, chosen, _optional_id(reason), self._viewer, Paging(limit, offset))

    def tools(self, run_id: str | None = None) -> models.ToolReport:
        """Of the latest run by default."""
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
    ) -> models.UsageReport:
        """As in `usage(["tag:customer", "model"], where="environment=production", since="7d")`."""
        period = period_of(since, until)
        lag_s = self._analytics.ready_to_answer() if self._analytics else None
        with self._store.reading() as snapshot:
            chosen = _run_if_named(snapshot, run_id)
            question = question_of(snapshot, group_by=group_by, where=where, period=period, run_id=chosen)
            report = partial(usage.usage_report, snapshot, question, top=top, period=period)
            if self._analytics and lag_s is not None:
                with suppress(CopyUnavailable):
                    found = report(partial(self._analytics.groups, snapshot))
                    return found.model_copy(update={"engine": "clickhouse", "lag_seconds": lag_s})
            return report(snapshot.usage.groups)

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
    ) -> models.TaskPage:
        """The tasks with spend that matches: in the order they began, or with the largest of `sort` first."""
        rows = tasks.row_choice(Paging(limit, offset), sort, steps=steps, complete=complete)
        period = period_of(since, until)
        with self._store.reading() as snapshot:
            question = question_of(snapshot, where=where, period=period, run_id=_run_if_named(snapshot, run_id))
            return tasks.task_page(snapshot, question, rows, self._viewer)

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
        allow_incomplete: bool = False,
        top: int = 20,
    ) -> models.Comparison:
        """`a` is the baseline. `max_increase` (a percentage) and `max_cost` (dollars) make a gate for `b`.

        `top` is the length of each list of subjects.
        """
        increase = percentage(max_increase, "The largest increase")
        limits = compare.GateLimits(dollars(max_cost, "The largest cost"), allow_incomplete, increase)
        with self._store.reading() as snapshot:
            return compare.compare(snapshot, _id(a), _id(b), limits, kind=kind, top=top)

    def reconcile(
        self,
        files: File | Iterable[File] = (),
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
        """Hold the ledger against a provider's exports: each a path, or a pair of a name and the bytes.

        `where` narrows the ledger, and `project`, `workspace` and `key` the exports. `tolerance` is a percentage.
        """
        from spanledger.ledger.reconciling import reconciliation  # which the agent's process need not load

        tolerance_pct = percentage(tolerance, "The tolerance") or 0.0
        owners = {"project": project, "workspace": workspace, "key": key}
        bill = reconciliation.read_bill(files, fetch, base_url, owners, period_of(since, until))
        with self._store.reading() as snapshot:
            question = question_of(snapshot, where=where)
            return reconciliation.reconcile(snapshot, question, bill, tolerance_pct, Commands(self._store.database.url))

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
            question = question_of(snapshot, where=where, period=period, run_id=_run_if_named(snapshot, run_id))
            if what == "calls":
                return tasks.export_calls(snapshot, question)
            return tasks.export_tasks(snapshot, question, self._viewer, steps=steps)

        yield from self._store.streaming(records)


def _id(given: str) -> str:
    """As it was stored."""
    return label(str(given)) or ""


def _run_if_named(snapshot: Snapshot, run_id: str | None) -> str | None:
    return None if run_id is None else runs.resolve_run(snapshot, _id(run_id))


def _optional_id(given: str | None) -> str | None:
    return None if given is None else _id(given)
