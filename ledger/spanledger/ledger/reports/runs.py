"""Run summaries, from sums over usage rows and from the markers that `run()` leaves."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import get_args

from spanledger.ledger.errors import BadInput, NotFound
from spanledger.ledger.models import RunKind, RunPage, RunStatus, RunSummary
from spanledger.ledger.reports.advice import advice_for
from spanledger.ledger.reports.arrivals import arrivals_hint
from spanledger.ledger.reports.parameters import from_ns
from spanledger.ledger.reports.totals import Fields, aggregate_of, totals_of
from spanledger.ledger.store import ENDINGS, RunEvent, Snapshot, StatusSums
from spanledger.ledger.sums import Sums
from spanledger.ledger.text import MAX_LABEL_CHARS, storable


def resolve_run(snapshot: Snapshot, run_id: str | None) -> str:
    """None is the latest run."""
    if run_id is None:
        if not (latest := snapshot.runs.newest(1)):
            raise NotFound(f"The ledger has no runs yet. {arrivals_hint(snapshot) or ''}".strip())
        return latest[0]
    if not snapshot.runs.exists(run_id):
        raise NotFound(f"There is no run {run_id!r}.")
    return run_id


def run_page(
    snapshot: Snapshot, limit: int, offset: int, *, search: str | None, status: str | None, kind: str | None
) -> RunPage:
    for name, value, allowed in (("status", status, get_args(RunStatus)), ("kind", kind, get_args(RunKind))):
        if value is not None and value not in allowed:
            raise BadInput(f"{name} must be one of {', '.join(allowed)}, not {value!r}.")
    search = storable(search or "").strip()
    if len(search) > MAX_LABEL_CHARS:
        raise BadInput(f"search is longer than any run's id, which has at most {MAX_LABEL_CHARS} characters.")
    run_ids = snapshot.runs.newest(limit, offset, search=search, outcome=status, kind=kind)
    items = [run for run in read_runs(snapshot, run_ids) if run["started_at"]]  # the list may lag behind a deletion
    return RunPage.model_validate({"items": items, "limit": limit, "offset": offset})


def run_summary(snapshot: Snapshot, run_id: str) -> RunSummary:
    (run,) = read_runs(snapshot, [run_id])
    by_model = snapshot.runs.by_model(run_id)
    by_model.sort(key=lambda one: (-(one.sums.cost_nanos or 0), one.keys[1] or "", one.keys[0] or ""))
    models = [{**totals_of(one.sums), "model_provider": one.keys[0], "model_name": one.keys[1]} for one in by_model]
    unpriced = (one.keys[1] for one in by_model if one.sums.unpriced_calls)
    advice = advice_for(snapshot, run, unpriced, partial(snapshot.findings.of_run, run_id))
    return RunSummary.model_validate({**run, "models": models, "advice": advice})


def read_runs(snapshot: Snapshot, run_ids: Sequence[str]) -> list[Fields]:
    sums: dict[str, list[StatusSums]] = defaultdict(list)
    for one in snapshot.runs.by_status(run_ids):
        sums[one.owner].append(one)
    events: dict[str, list[RunEvent]] = defaultdict(list)
    for event in snapshot.runs.events(run_ids):
        events[event.run_id].append(event)
    return [_run(run_id, sums[run_id], events[run_id]) for run_id in run_ids]


def _run(run_id: str, by_status: list[StatusSums], events: list[RunEvent]) -> Fields:
    """Several processes may each open the same run, at once or as a second attempt.

    The store's `run_filters` works out the same outcome in SQL.
    """
    starts = [event for event in events if event.kind == "run_start"]
    ends = [event for event in events if event.kind == "run_end"]
    ended = {end.execution_id for end in ends}
    is_open = any(start.execution_id not in ended for start in starts)
    own_gaps = Sums(
        open_runs=int(is_open),
        dropped_spans=sum(event.dropped_spans for event in events),
        unsettled_traces=len({event.execution_id for event in events if event.kind == "unsettled"}),
    )
    run = aggregate_of(by_status, own_gaps)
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
    run["outcome"] = _ending_of_tasks(run) if run["status"] == "completed" else run["status"]
    return run


def _status_from_tasks(run: Fields) -> str:
    """Nobody said that this run began, so it cannot be open."""
    return "incomplete" if run["open_count"] or not run["task_count"] else _ending_of_tasks(run)


def _ending_of_tasks(run: Fields) -> str:
    return next((name for name in ENDINGS if run[f"{name}_count"]), "completed")
