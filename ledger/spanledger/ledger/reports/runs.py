"""The list of runs, and a run's summary, from sums over usage rows and from the markers that `run()` leaves."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import get_args

from msgspec.structs import asdict

from spanledger.ledger.errors import BadInput, NotFound
from spanledger.ledger.models import RunKind, RunPage, RunStatus, RunSummary
from spanledger.ledger.reports.advice import advice_for, arrivals_hint
from spanledger.ledger.reports.findings import failed_calls, faults_in, finding_of
from spanledger.ledger.reports.parameters import Paging, check_choice, from_ns, latest_plausible_time, to_ns
from spanledger.ledger.reports.totals import FieldValues, aggregate_of, totals_of
from spanledger.ledger.store import Question, RunRecord, Snapshot, StatusSums, TimeRange
from spanledger.ledger.sums import Sums
from spanledger.ledger.text import MAX_LABEL_CHARS, storable, without_stray_spaces


def resolve_run(snapshot: Snapshot, run_id: str | None) -> str:
    """The id of an existing run, or that of the latest if `run_id` is None. Raises NotFound."""
    if run_id is None:
        if not (latest := snapshot.runs.latest(to_ns(latest_plausible_time()))):
            raise NotFound(f"The ledger has no runs yet. {arrivals_hint(snapshot) or ''}".strip())
        return latest
    if not snapshot.runs.exists(run_id := without_stray_spaces(run_id, snapshot.runs.exists)):
        raise NotFound(f"There is no run {run_id!r}.")
    return run_id


def run_page(snapshot: Snapshot, page: Paging, *, search: str | None, status: str | None, kind: str | None) -> RunPage:
    check_choice("status", status, get_args(RunStatus))
    check_choice("kind", kind, get_args(RunKind))
    search = storable(search or "").strip()
    if len(search) > MAX_LABEL_CHARS:
        raise BadInput(f"search is longer than any run's id, which has at most {MAX_LABEL_CHARS} characters.")
    run_ids = snapshot.runs.newest(page.limit, page.offset, search=search, outcome=status, kind=kind)
    return RunPage.model_validate({"items": read_runs(snapshot, run_ids), **vars(page)})


def run_summary(snapshot: Snapshot, run_id: str) -> RunSummary:
    (run,) = read_runs(snapshot, [run_id])
    by_model = snapshot.runs.by_model(run_id)
    by_model.sort(key=lambda one: (-(one.sums.cost_nanos or 0), one.keys[1] or "", one.keys[0] or ""))
    models = [{**totals_of(one.sums), "model_provider": one.keys[0], "model_name": one.keys[1]} for one in by_model]
    unpriced = (one.keys[1] for one in by_model if one.sums.unpriced_calls)
    advice = advice_for(snapshot, run, unpriced, partial(snapshot.advice.of_run, run_id))
    waste = snapshot.savings.waste(question := Question(window=TimeRange(run_id=run_id)))
    cost_nanos = (run["estimated_cost_usd"] or 0) * 1e9
    largest = next((finding_of(snapshot, question, fault, cost_nanos) for fault in faults_in(waste)), None)
    of_waste = {"failed_calls": failed_calls(waste, run["failed_llm_step_count"]), "largest_finding": largest}
    return RunSummary.model_validate(
        {**run, **of_waste, "models": models, "advice": advice, "prices_as_of": snapshot.prices.as_of()}
    )


def read_runs(snapshot: Snapshot, run_ids: Sequence[str]) -> list[FieldValues]:
    sums: dict[str, list[StatusSums]] = defaultdict(list)
    for one in snapshot.runs.by_status(run_ids):
        sums[one.owner].append(one)
    gaps = snapshot.run_gaps.of_runs(run_ids)
    return [_run(run, sums[run.run_id], Sums(**gaps[run.run_id])) for run in snapshot.runs.with_ids(run_ids)]


def _run(run: RunRecord, by_status: list[StatusSums], own_gaps: Sums) -> FieldValues:
    fields = {**aggregate_of(by_status, own_gaps), **asdict(run), "started_at": from_ns(run.started_ns)}
    if run.status == "open":
        return {**fields, "ended_at": None, "error_message": None}
    return {**fields, "ended_at": from_ns(run.last_end_ns) or fields["ended_at"]}
