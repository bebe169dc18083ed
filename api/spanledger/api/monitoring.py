"""`/health` and `/metrics`. The process's own state comes from the `Store`, and the spend from the `Ledger`."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from math import nan
from typing import Literal

from fastapi import APIRouter, Request, Response
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from pydantic import BaseModel

from spanledger.api.parameters import takes_any_query
from spanledger.ledger import Ledger, LedgerError
from spanledger.ledger.budgets import BudgetPeriod
from spanledger.ledger.figures import CALL_FLAGS, GAPS
from spanledger.ledger.reports.budgets import BudgetGauges
from spanledger.ledger.reports.totals import usd
from spanledger.ledger.reports.usage import SeriesLabels, SpendSeries
from spanledger.ledger.store import Analytics, Store

logger = logging.getLogger("spanledger")

PATIENCE_S = 3.0  # Prometheus gives up on a scrape after 10 s
SLOW_S = 1.0
REST_PER_WORK = 10  # after a slow read, the next one waits this many times as long as it took

router = APIRouter()

_COUNTER_HELP = {
    "attempted": "Spans offered to this process.",
    "persisted": "Spans committed, repeats included.",
    "skipped_no_identity": "Spans and sub-agent status reports without the ids to file them by.",
    "anomalous_value": "Negative, absurd or conflicting values that were set aside.",
    "failed": "Spans that were not stored: those whose senders were told to retry, and those that were dropped.",
    "dropped": "Spans that could not be read, and were given up.",
}
_BUDGET_HELP = {  # in the order of `BudgetGauges`
    "highest_used_ratio": "The share of its limit that the fullest balance has used.",
    "balances_nearly_spent": "The balances that have used 80% of their limit or more.",
    "balances_spent": "The balances that have reached their limit.",
    "stopped_requests": "The requests that were stopped in the current day or month.",
}


@dataclass(frozen=True)
class _SpendSample:
    at: float
    in_all: SpendSeries
    in_last_hour: SpendSeries
    budgets: dict[tuple[str, BudgetPeriod], BudgetGauges]


class SpendMetrics:
    """The gauges of spend. A thread reads them, so that a scrape gets its counters even while the database is slow."""

    def __init__(self, store: Store, ledger: Ledger) -> None:
        self._store, self._ledger, self._lock = store, ledger, threading.Lock()
        self._reader: threading.Thread | None = None
        self._sample: _SpendSample | None = None
        self._resting_until = 0.0

    def collect(self) -> Iterator[Metric]:
        with self._lock:
            if not (self._reader and self._reader.is_alive()) and time.monotonic() >= self._resting_until:
                self._reader = threading.Thread(target=self._read, name="spanledger-metrics", daemon=True)
                self._reader.start()
        if self._reader:
            self._reader.join(PATIENCE_S)
        if sample := self._sample:
            yield from _gauges("spanledger", "in the ledger", sample.in_all)
            yield from _gauges("spanledger_last_hour", "of the last hour", sample.in_last_hour)
            yield from _budget_gauges(sample.budgets)
            age_s = time.monotonic() - sample.at
            yield GaugeMetricFamily("spanledger_spend_age_seconds", "How long ago the spend was read.", value=age_s)

    def _read(self) -> None:
        with suppress(LedgerError):  # a full disk can still be read, and the backlog shows what is left out
            self._store.settle_backlog(unhurried=False)
        began = time.monotonic()
        try:
            self._sample = _SpendSample(began, *self._ledger.spend_series(), self._ledger.budget_gauges())
        except LedgerError as error:
            logger.warning("The spend could not be read for /metrics. %s", error)
            self._sample = None
            return
        if (took_s := time.monotonic() - began) > SLOW_S:
            self._resting_until = time.monotonic() + took_s * REST_PER_WORK


def _gauges(prefix: str, period: str, spend: SpendSeries) -> list[GaugeMetricFamily]:
    """Spend is a gauge, because Prometheus would take a counter's downward revision for a restart."""

    def family(name: str, meaning: str, *more_labels: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(
            f"{prefix}_{name}", f"{meaning} {period}.", labels=(*SeriesLabels._fields, *more_labels)
        )

    cost = family("cost_usd", "The known cost, in dollars, of the calls")
    tokens = family("tokens", "The input and output tokens of the calls", "type")
    cached = family("cached_input_tokens", "The part of the input that was read from a cache, for the calls")
    calls = family("calls", "The answered model calls")
    failed = family("failed_calls", "The failed model calls")
    gaps = family("gaps", "What may be missing from the spend", "gap")
    for labels, sums in spend.series.items():
        _add(cost, labels, usd(sums["cost_nanos"]))
        _add(tokens, (*labels, "input"), sums["input_tokens"])
        _add(tokens, (*labels, "output"), sums["output_tokens"])
        _add(cached, labels, sums["cached_input_tokens"])
        if sums["llm_step_count"] or sums["failed_llm_step_count"]:
            _add(calls, labels, sums["llm_step_count"])
            _add(failed, labels, sums["failed_llm_step_count"])
    for gap in GAPS:
        counts = {labels: sums[gap] for labels, sums in spend.series.items() if gap in CALL_FLAGS and sums[gap]}
        for labels, count in {SeriesLabels(): 0 if gap in CALL_FLAGS else spend.whole[gap], **counts}.items():
            _add(gaps, (*labels, gap), count)
    return [cost, tokens, cached, calls, failed, gaps]


def _budget_gauges(found: dict[tuple[str, BudgetPeriod], BudgetGauges]) -> Iterator[Metric]:
    """No label has a value's name, since there may be any number of those, and Prometheus could not erase them."""
    for index, (name, meaning) in enumerate(_BUDGET_HELP.items()):
        family = GaugeMetricFamily(f"spanledger_budget_{name}", meaning, labels=("dimension", "per"))
        for (dimension, period), gauges in found.items():
            family.add_metric((dimension or "all", period), gauges[index])
        yield family


def _add(family: GaugeMetricFamily, labels: tuple[str, ...], value: float | None) -> None:
    """An unknown figure has no sample. It is not 0, and NaN would spoil every sum."""
    if value is not None:
        family.add_metric(labels, value)


class Health(BaseModel):
    status: Literal["ok", "unavailable", "stuck"]


@router.get("/health", responses={503: {"model": Health}})
@takes_any_query
def health(request: Request, response: Response) -> Health:
    """Whether the database answers and takes writes, and stored spans get settled. It needs no token."""
    store: Store = request.app.state.store
    health = Health(status="unavailable" if not store.is_healthy() else "stuck" if store.is_stuck() else "ok")
    response.status_code = 200 if health.status == "ok" else 503
    return health


@dataclass(frozen=True)
class _Scrape:
    """All the metrics of one scrape, as a collector for `prometheus_client`."""

    store: Store
    spend: SpendMetrics
    analytics: Analytics | None

    def collect(self) -> Iterator[Metric]:
        try:
            backlog, set_aside, is_up = float(self.store.backlog()), float(self.store.set_aside_count()), True
        except LedgerError:
            backlog, set_aside, is_up = nan, nan, False
        counts = asdict(self.store.counters.snapshot(backlog=0))
        for name, meaning in _COUNTER_HELP.items():
            yield CounterMetricFamily(f"spanledger_{name}", meaning, value=counts[name])
        yield GaugeMetricFamily("spanledger_backlog", "Spans stored by any process and not yet settled.", value=backlog)
        yield GaugeMetricFamily("spanledger_unsettled_traces", "Traces that are set aside.", value=set_aside)
        yield GaugeMetricFamily("spanledger_database_up", "Whether the database answers.", value=is_up)
        if is_up:
            yield from self.spend.collect()
        if self.analytics:
            yield from _analytics_gauges(self.analytics)


def _analytics_gauges(analytics: Analytics) -> Iterator[Metric]:
    try:
        lag_s = analytics.lag_s()
    except LedgerError:
        lag_s = None
    yield GaugeMetricFamily("spanledger_analytics_up", "Whether ClickHouse answers.", value=analytics.is_up)
    lag_s = nan if lag_s is None else lag_s
    yield GaugeMetricFamily("spanledger_analytics_lag_seconds", "How far the copy is behind.", value=lag_s)


@router.get("/metrics", response_class=Response)
@takes_any_query
def metrics(request: Request) -> Response:
    """This process's counters and the ledger's spend, in Prometheus format."""
    state = request.app.state
    scrape = _Scrape(state.store, state.spend_metrics, state.analytics)
    return Response(generate_latest(scrape), media_type="text/plain; version=0.0.4; charset=utf-8")
