"""Readiness and counters."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from math import nan
from typing import Literal

from fastapi import APIRouter, Request, Response
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from pydantic import BaseModel

from spanledger.api.parameters import TheStore
from spanledger.api.spend_metrics import SpendMetrics
from spanledger.ledger.errors import LedgerError
from spanledger.ledger.store import Analytics, Store

router = APIRouter()

_HELP = {
    "attempted": "Spans offered to this process.",
    "persisted": "Spans committed, repeats included.",
    "skipped_no_identity": "Spans and sub-agent status reports without the ids to file them by.",
    "anomalous_value": "Negative, absurd or conflicting values that were set aside.",
    "failed": "Spans that could not be stored. Their senders were told to retry.",
    "dropped": "Spans that could not be read, and were given up.",
}


class Health(BaseModel):
    status: Literal["ok", "unavailable", "stuck"]


@router.get("/health", responses={503: {"model": Health}})
def health(store: TheStore, response: Response) -> Health:
    """Whether the database answers and takes writes, and stored spans get settled. Needs no token."""
    health = Health(status="unavailable" if not store.is_healthy() else "stuck" if store.is_stuck() else "ok")
    response.status_code = 200 if health.status == "ok" else 503
    return health


@dataclass(frozen=True)
class _Scrape:
    """A collector, as `prometheus_client` takes it."""

    store: Store
    spend: SpendMetrics
    analytics: Analytics | None

    def collect(self) -> Iterator[Metric]:
        try:
            backlog, set_aside, is_up = float(self.store.backlog()), float(self.store.set_aside_count()), True
        except LedgerError:
            backlog, set_aside, is_up = nan, nan, False
        counts = asdict(self.store.counters.snapshot(backlog=0))
        for name, meaning in _HELP.items():
            yield CounterMetricFamily(f"spanledger_{name}", meaning, value=counts[name])
        yield GaugeMetricFamily("spanledger_backlog", "Spans stored by any process and not yet settled.", value=backlog)
        yield GaugeMetricFamily("spanledger_unsettled_traces", "Traces that are set aside.", value=set_aside)
        yield GaugeMetricFamily("spanledger_database_up", "Whether the database answers.", value=is_up)
        if is_up:
            yield from self.spend.collect()
        if self.analytics:
            yield from _of_analytics(self.analytics)


def _of_analytics(analytics: Analytics) -> Iterator[Metric]:
    try:
        lag_s = analytics.lag_s()
    except LedgerError:
        lag_s = None
    yield GaugeMetricFamily("spanledger_analytics_up", "Whether ClickHouse answers.", value=analytics.is_up)
    lag_s = nan if lag_s is None else lag_s
    yield GaugeMetricFamily("spanledger_analytics_lag_seconds", "How far the copy is behind.", value=lag_s)


@router.get("/metrics", response_class=Response)
def metrics(store: TheStore, request: Request) -> Response:
    """This process's counters and the ledger's spend, in Prometheus format."""
    scrape = _Scrape(store, request.app.state.spend_metrics, request.app.state.analytics)
    return Response(generate_latest(scrape), media_type="text/plain; version=0.0.4; charset=utf-8")
