"""What a prune would delete."""

from spanledger.ledger.models import PrunePlan
from spanledger.ledger.reports.totals import usd
from spanledger.ledger.store import PruneExtent

RUNS_NAMED = 20


def prune_plan(extent: PruneExtent) -> PrunePlan:
    return PrunePlan(
        run_count=extent.run_count,
        task_count=extent.task_count,
        call_count=extent.call_count,
        estimated_cost_usd=usd(extent.cost_nanos),
        run_ids=extent.first_run_ids,
        traces_without_rows=extent.traces_without_rows,
    )
