"""Readiness and counters."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Literal

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from pydantic import BaseModel

from spanledger.api.parameters import TheStore
from spanledger.ledger.counters import Counters
from spanledger.ledger.errors import LedgerError

router = APIRouter()

_HELP = {
    "attempted": "Spans offered to this process.",
    "persisted": "Spans committed, repeats included.",
    "skipped_no_identity": "Spans and sub-agent frames without the ids to file them by.",
    "anomalous_value": "Negative, absurd or conflicting values that were set aside.",
    "failed": "Spans that could not be stored. Their senders were told to retry.",
    "dropped": "Spans that could not be read, and were given up.",
}


class Health(BaseModel):
    status: Literal["ok", "unavailable"]


@router.get("/health", responses={503: {"model": Health}})
def health(store: TheStore, response: Response) -> Health:
    """Whether the database answers, and takes writes again after refusing one. Needs no token."""
    if store.is_healthy():
        return Health(status="ok")
    response.status_code = 503
    return Health(status="unavailable")


@dataclass(frozen=True)
class _Snapshot:
    counters: Counters
    database_up: bool

    def collect(self) -> Iterator[Metric]:
        counts = asdict(self.counters)
        for name, meaning in _HELP.items():
            yield CounterMetricFamily(f"spanledger_{name}", meaning, value=counts[name])
        backlog = counts["backlog"] if self.database_up else float("nan")
        yield GaugeMetricFamily("spanledger_backlog", "Spans stored by any process and not yet settled.", value=backlog)
        yield GaugeMetricFamily("spanledger_database_up", "Whether the database answers.", value=self.database_up)


@router.get("/metrics", response_class=Response)
def metrics(store: TheStore) -> Response:
    """This process's counters, in Prometheus format."""
    try:
        backlog = store.settler.backlog()
    except LedgerError:
        backlog = None
    snapshot = _Snapshot(store.counters.snapshot(backlog=backlog or 0), database_up=backlog is not None)
    return Response(generate_latest(snapshot), media_type=CONTENT_TYPE_PLAIN_0_0_4)
