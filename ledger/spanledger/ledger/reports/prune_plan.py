"""What a prune would delete."""

from sqlalchemy import Connection, func, select, union

from spanledger.ledger.models import PrunePlan
from spanledger.ledger.reports.figures import usd
from spanledger.ledger.store.prune import Selection
from spanledger.ledger.store.rollups import summed
from spanledger.ledger.store.schema import run_events, tasks

RUNS_NAMED = 20


def prune_plan(connection: Connection, selection: Selection) -> PrunePlan:
    sums = select(func.count(), summed(tasks.c.call_count), summed(tasks.c.cost_nanos)).where(*selection.tasks)
    task_count, call_count, nanos = connection.execute(sums).one()
    ids = union(select(tasks.c.run_id).where(*selection.tasks), select(run_events.c.run_id).where(*selection.events))
    run_ids = ids.subquery()
    return PrunePlan(
        run_count=connection.scalar(select(func.count()).select_from(run_ids)) or 0,
        task_count=task_count,
        call_count=call_count or 0,
        estimated_cost_usd=usd(nanos),
        run_ids=list(connection.scalars(select(run_ids).order_by(run_ids.c.run_id).limit(RUNS_NAMED))),
    )
