"""Run summaries, from sums over usage rows and from the markers that `run()` leaves."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Row, func, select

from spanledger.ledger.errors import NotFound
from spanledger.ledger.models import RunPage, RunSummary
from spanledger.ledger.reports.advice import advice_for
from spanledger.ledger.reports.figures import Fields, Sums, aggregate_of, totals_of
from spanledger.ledger.reports.parameters import from_ns
from spanledger.ledger.store.bulk import select_in
from spanledger.ledger.store.rollups import summed
from spanledger.ledger.store.schema import SUMS, TASK_GAPS, model_blocks, run_blocks, run_events, runs

NEWEST_FIRST = select(runs.c.run_id).order_by(runs.c.started_ns.desc(), runs.c.run_id.desc())

_SUMMED = ("task_count", "timed_count", "duration_ms", "total_tokens", *SUMS, *TASK_GAPS)
_BY_STATUS = select(
    run_blocks.c.run_id,
    run_blocks.c.status,
    func.min(run_blocks.c.started_ns).label("started_ns"),
    func.max(run_blocks.c.ended_ns).label("ended_ns"),
    *(summed(run_blocks.c[name]) for name in _SUMMED),
).group_by(run_blocks.c.run_id, run_blocks.c.status)
_MODEL = (model_blocks.c.provider, model_blocks.c.model)
_BY_MODEL = select(*_MODEL, *(summed(model_blocks.c[name]) for name in SUMS)).group_by(*_MODEL)


def run_exists(connection: Connection, run_id: str) -> bool:
    return connection.scalar(select(runs.c.run_id).where(runs.c.run_id == run_id)) is not None


def resolve_run(connection: Connection, run_id: str | None) -> str:
    """None is the latest run."""
    if run_id is None:
        if (latest := connection.scalar(NEWEST_FIRST.limit(1))) is None:
            raise NotFound("The ledger has no runs yet.")
        return str(latest)
    if not run_exists(connection, run_id):
        raise NotFound(f"There is no run {run_id!r}.")
    return run_id


def run_page(connection: Connection, limit: int, offset: int) -> RunPage:
    items = read_runs(connection, connection.scalars(NEWEST_FIRST.limit(limit).offset(offset)).all())
    return RunPage.model_validate({"items": items, "limit": limit, "offset": offset})


def run_summary(connection: Connection, run_id: str) -> RunSummary:
    (run,) = read_runs(connection, [run_id])
    rows = connection.execute(_BY_MODEL.where(model_blocks.c.run_id == run_id)).mappings().all()
    models = [{**totals_of(row), "model_provider": row["provider"], "model_name": row["model"]} for row in rows]
    models.sort(
        key=lambda model: (
            -(model["estimated_cost_usd"] or 0),
            model["model_name"] or "",
            model["model_provider"] or "",
        )
    )
    advice = advice_for(run, (row["model"] for row in rows if row["unpriced_calls"]))
    return RunSummary.model_validate({**run, "models": models, "advice": advice})


def read_runs(connection: Connection, run_ids: Sequence[str]) -> list[Fields]:
    sums: dict[str, list[Sums]] = defaultdict(list)
    for row in select_in(connection, _BY_STATUS, run_blocks.c.run_id, run_ids):
        sums[row.run_id].append(row._asdict())
    events: dict[str, list[Row[Any]]] = defaultdict(list)
    for row in select_in(connection, select(run_events).order_by(run_events.c.at_ns), run_events.c.run_id, run_ids):
        events[row.run_id].append(row)
    return [_run(run_id, sums[run_id], events[run_id]) for run_id in run_ids]


def _run(run_id: str, by_status: list[Sums], events: list[Row[Any]]) -> Fields:
    """Several processes may each open the same run, at once or as a second attempt."""
    starts = [event for event in events if event.kind == "run_start"]
    ends = [event for event in events if event.kind == "run_end"]
    ended = {end.execution_id for end in ends}
    is_open = any(start.execution_id not in ended for start in starts)
    run = aggregate_of(by_status, open_runs=int(is_open), dropped_spans=sum(event.dropped_spans for event in events))
    run.update(run_id=run_id, status=_status_from_tasks(run), error_message=None)
    if events:
        run["started_at"] = min(filter(None, (run["started_at"], from_ns(events[0].at_ns))))
    if is_open:
        run.update(status="open", ended_at=None)
    elif ends:
        last_attempt = [end for end in ends if not starts or end.at_ns >= starts[-1].at_ns] or ends
        worst = max(last_attempt, key=lambda end: (end.status == "failed", end.status == "cancelled"))
        status = worst.status if worst.status in ("failed", "cancelled") else "completed"
        run.update(status=status, error_message=worst.error_message, ended_at=from_ns(ends[-1].at_ns))
    return run


def _status_from_tasks(run: Fields) -> str:
    """Nobody said that this run began, so it cannot be open."""
    if run["open_count"] or not run["task_count"]:
        return "incomplete"
    return next(
        (name for name in ("completed", "failed", "cancelled", "interrupted") if run[f"{name}_count"]), "completed"
    )
