"""The reading side. Every answer reflects all spans that were stored before it was asked for."""

import os
from collections.abc import Iterator
from typing import Any, Literal, Self

from spanledger.ledger import models
from spanledger.ledger.errors import BadInput
from spanledger.ledger.reports import compare, export, failures, runs, sessions, tasks, tools, usage
from spanledger.ledger.reports.parameters import Moment, check_page, dollars, moment, percentage, to_ns
from spanledger.ledger.reports.trace_links import TraceViewer
from spanledger.ledger.store import schema
from spanledger.ledger.store.location import Location
from spanledger.ledger.store.store import Store
from spanledger.ledger.text import label


class Ledger:
    """Raises NotFound for an unknown id, BadInput for a bad parameter and StoreUnavailable for an outage."""

    def __init__(
        self,
        database: Location | Store | None = None,
        *,
        trace_viewer: str | None = None,
        tempo_datasource: str | None = None,
    ) -> None:
        """`database` is a path or URL; the default is $SPANLEDGER_DATABASE, else spanledger.db. It must exist."""
        address = trace_viewer or os.environ.get("SPANLEDGER_TRACE_VIEWER")
        datasource = tempo_datasource or os.environ.get("SPANLEDGER_TEMPO_DATASOURCE")
        self._viewer = TraceViewer(address, datasource) if address else None
        self._store = database if isinstance(database, Store) else Store(database).open(create=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        self._store.close()

    def runs(self, *, limit: int = 100, offset: int = 0) -> models.RunPage:
        """Newest first."""
        check_page(limit, offset)
        with self._store.reading() as connection:
            return runs.run_page(connection, limit, offset)

    def run_summary(self, run_id: str | None = None) -> models.RunSummary:
        """Of the latest run by default."""
        with self._store.reading() as connection:
            return runs.run_summary(connection, runs.resolve_run(connection, _optional_id(run_id)))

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
    ) -> models.UsagePage:
        """A run's usage rows: in the order they began, or with the largest of `sort` first."""
        check_page(limit, offset)
        with self._store.reading() as connection:
            return tasks.usage_page(
                connection,
                runs.resolve_run(connection, _id(run_id)),
                self._viewer,
                limit=limit,
                offset=offset,
                subject_path_prefix=subject_path_prefix,
                status=status,
                sort=sort,
                steps=steps,
            )

    def task(self, task_id: str) -> models.TaskDetail:
        with self._store.reading() as connection:
            return tasks.task_detail(connection, _id(task_id), self._viewer)

    def sessions(self, *, limit: int = 100, offset: int = 0) -> models.SessionPage:
        """The most recently active first."""
        check_page(limit, offset)
        with self._store.reading() as connection:
            return sessions.session_page(connection, limit, offset)

    def session_usage(self, session_id: str, *, limit: int = 100, offset: int = 0) -> models.SessionUsage:
        """`limit` and `offset` apply to both `calls` and `turns`. The session's totals are always whole."""
        check_page(limit, offset)
        with self._store.reading() as connection:
            return sessions.session_usage(connection, _id(session_id), self._viewer, limit, offset)

    def failures(self, run_id: str | None = None, *, limit: int = 100, offset: int = 0) -> models.FailureReport:
        """Of all runs by default. `limit` and `offset` apply to `tasks`."""
        check_page(limit, offset)
        with self._store.reading() as connection:
            chosen = None if run_id is None else runs.resolve_run(connection, _id(run_id))
            return failures.failure_report(connection, chosen, self._viewer, limit, offset)

    def tools(self, run_id: str | None = None) -> models.ToolReport:
        """Of the latest run by default."""
        with self._store.reading() as connection:
            return tools.tool_report(connection, runs.resolve_run(connection, _optional_id(run_id)))

    def usage(
        self,
        group_by: str = "day",
        *,
        since: Moment | None = None,
        until: Moment | None = None,
        run_id: str | None = None,
    ) -> models.UsageReport:
        """`group_by` is day, model, provider, agent, service, run or tag:NAME. `until` is not included."""
        window = moment(since, "since"), moment(until, "until")
        with self._store.reading() as connection:
            chosen = None if run_id is None else runs.resolve_run(connection, _id(run_id))
            return usage.usage_report(connection, group_by, *window, chosen)

    def compare(
        self,
        a: str,
        b: str,
        *,
        kind: Literal["runs", "sessions"] | None = None,
        max_increase: float | str | None = None,
        max_cost: float | str | None = None,
        allow_incomplete: bool = False,
    ) -> models.Comparison:
        """`a` is the baseline. `max_increase` (a percentage) and `max_cost` (dollars) make a gate for `b`."""
        increase, cost = percentage(max_increase, "The largest increase"), dollars(max_cost, "The largest cost")
        with self._store.reading() as connection:
            return compare.compare(
                connection,
                _id(a),
                _id(b),
                kind=kind,
                max_increase_pct=increase,
                max_cost=cost,
                allow_incomplete=allow_incomplete,
            )

    def export(
        self,
        what: Literal["tasks", "calls"] = "tasks",
        *,
        run_id: str | None = None,
        since: Moment | None = None,
        until: Moment | None = None,
        steps: bool = False,
    ) -> Iterator[dict[str, Any]]:
        """JSON records from one snapshot. The time range applies to the start of each task."""
        if what not in ("tasks", "calls"):
            raise BadInput(f"Only tasks and calls can be exported, not {what!r}.")
        start, end, began = moment(since, "since"), moment(until, "until"), schema.tasks.c.started_ns
        where = ([began >= to_ns(start)] if start else []) + ([began < to_ns(end)] if end else [])
        with self._store.reading() as connection:
            if run_id is not None:
                where.append(schema.tasks.c.run_id == runs.resolve_run(connection, _id(run_id)))
            if what == "calls":
                yield from export.export_calls(connection, where)
            else:
                yield from export.export_tasks(connection, where, self._viewer, steps=steps)


def _id(given: str) -> str:
    """As it was stored."""
    return label(str(given)) or ""


def _optional_id(given: str | None) -> str | None:
    return None if given is None else _id(given)
