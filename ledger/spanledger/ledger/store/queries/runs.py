"""Runs: how they stand, and their sums by status and by model."""

from collections.abc import Iterable, Sequence

from sqlalchemy import bindparam, func, select

from spanledger.ledger.figures import FIGURES
from spanledger.ledger.store.db.bulk import select_in
from spanledger.ledger.store.db.expressions import summed
from spanledger.ledger.store.db.schema import flag_blocks, model_blocks, run_blocks, run_events, runs, tasks, traces
from spanledger.ledger.store.queries import run_status
from spanledger.ledger.store.queries.base import Queries
from spanledger.ledger.store.queries.records import (
    GroupSums,
    RunEvent,
    RunRecord,
    StatusSums,
    flagged_records,
    groups_from,
    records,
)
from spanledger.ledger.store.sums.lines import regrouped

_NEWEST_FIRST = select(runs.c.run_id).order_by(runs.c.started_ns.desc(), runs.c.run_id.desc())
_RUNS = select(
    runs,
    run_status.STATUS.label("status"),
    run_status.OUTCOME.label("outcome"),
    run_status.ERROR_MESSAGE.label("error_message"),
    run_status.LAST_END_NS.label("last_end_ns"),
).where(runs.c.run_id.in_(bindparam("run_ids", expanding=True)))
_BY_STATUS = select(
    run_blocks.c.run_id.label("owner"),
    run_blocks.c.status,
    func.min(run_blocks.c.started_ns).label("started_ns"),
    func.max(run_blocks.c.ended_ns).label("ended_ns"),
    *(summed(run_blocks.c[name]) for name in ("task_count", "timed_count", "duration_ms", *FIGURES)),
).group_by(run_blocks.c.run_id, run_blocks.c.status)
_FLAG_KEYS = flag_blocks.c["run_id", "status", "flag"]
_FLAGS = select(*_FLAG_KEYS, summed(flag_blocks.c.count)).group_by(*_FLAG_KEYS)
_BY_MODEL = regrouped(model_blocks, model_blocks.c.provider, model_blocks.c.model)


class RunQueries(Queries):
    def exists(self, run_id: str) -> bool:
        return self._connection.scalar(select(runs.c.run_id).where(runs.c.run_id == run_id)) is not None

    def newest(
        self, limit: int, offset: int = 0, *, search: str = "", outcome: str | None = None, kind: str | None = None
    ) -> list[str]:
        conditions = [runs.c.run_id.icontains(search, autoescape=True)] if search else []
        conditions += [
            column == one for column, one in ((run_status.RUN_KIND, kind), (run_status.OUTCOME, outcome)) if one
        ]
        return list(self._connection.scalars(_NEWEST_FIRST.where(*conditions).limit(limit).offset(offset)))

    def newest_with_failures(self, run_id: str | None, limit: int) -> list[str]:
        query = _NEWEST_FIRST.where(run_status.HAS_FAILURES, *([] if run_id is None else [runs.c.run_id == run_id]))
        return list(self._connection.scalars(query.limit(limit)))

    def with_ids(self, run_ids: Sequence[str]) -> list[RunRecord]:
        """In that order."""
        found = {
            run.run_id: run for run in records(RunRecord, self._connection.execute(_RUNS, {"run_ids": run_ids}).all())
        }
        return [found[run_id] for run_id in run_ids if run_id in found]

    def by_status(self, run_ids: Sequence[str]) -> list[StatusSums]:
        rows = select_in(self._connection, _BY_STATUS, run_blocks.c.run_id, run_ids)
        return flagged_records(StatusSums, rows, select_in(self._connection, _FLAGS, flag_blocks.c.run_id, run_ids))

    def by_model(self, run_id: str) -> list[GroupSums]:
        """The keys are the provider and the model."""
        return groups_from(self._connection.execute(_BY_MODEL.where(model_blocks.c.run_id == run_id)))

    def of_traces(self, trace_ids: Iterable[bytes]) -> dict[str, int]:
        """The runs with tasks in these traces, each with the start of the first."""
        query = select(tasks.c.run_id, func.min(tasks.c.started_ns)).join(traces, traces.c.id == tasks.c.trace)
        rows = select_in(self._connection, query.group_by(tasks.c.run_id), traces.c.trace_id, trace_ids)
        return dict(sorted(map(tuple, rows), reverse=True))

    def named_gaps(self) -> list[RunEvent]:
        """Dropped spans whose marker says what they were dropped from."""
        query = select(run_events).where(run_events.c.dropped_spans > 0, run_events.c.execution_id.is_not(None))
        return records(RunEvent, self._connection.execute(query).all())
