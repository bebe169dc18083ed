"""`instrument()`: the one call that sets everything up."""

import os
import threading
import time
from collections.abc import Callable
from copy import copy
from types import EllipsisType
from typing import Any

from opentelemetry.sdk.trace import TracerProvider

from spanledger.instrumentation._budgets.balances import stored_budgets
from spanledger.instrumentation._budgets.following import Server, follow_budgets, price_budgets_by
from spanledger.instrumentation._budgets.limits import forget_spend
from spanledger.instrumentation._export.process_end import EXIT_WAIT_S
from spanledger.instrumentation._export.processor import ScopeLabeller, UsageSpanProcessor
from spanledger.instrumentation._export.round_listener import OnRound
from spanledger.instrumentation._export.writer import MAX_QUEUE_SPANS
from spanledger.instrumentation._langchain.install import patch_langchain
from spanledger.instrumentation._meter.install import turn_off_meter, turn_on_meter
from spanledger.instrumentation._scopes.propagation import carry_scope_into_responses, carry_scope_into_thread_pools
from spanledger.instrumentation._setup.budget_stops import let_stops_through_langchain, let_stops_through_sdks
from spanledger.instrumentation._setup.providers import find_provider, patch_sampling, slot_of
from spanledger.instrumentation._shared import patches
from spanledger.instrumentation._shared.runtime import export_content_from_environment, runtime
from spanledger.ledger import BadInput, Ledger
from spanledger.ledger.counters import Counters
from spanledger.ledger.facts import Labels
from spanledger.ledger.payers import payer_of
from spanledger.ledger.spans import origin_of
from spanledger.ledger.store import FilePath, Location, default_location, url_of


class Tracing:
    """What `instrument()` has set up."""

    def __init__(
        self, provider: TracerProvider, processor: UsageSpanProcessor | None, settings: dict[str, Any]
    ) -> None:
        self._set_up(provider, processor, settings)

    def _set_up(self, provider: TracerProvider, processor: UsageSpanProcessor | None, settings: dict[str, Any]) -> None:
        self.tracer_provider = provider
        self._processor, self._settings = processor, settings
        self._slot = slot_of(provider)
        self._slot.processor = processor or ScopeLabeller()

    @property
    def ledger(self) -> Ledger:
        """The ledger that this process writes to. Call `flush()` first, to read what has just ended."""
        if self._processor is None:
            raise BadInput("With database=None spans are only exported, so there is no ledger in this process.")
        return self._processor.ledger

    @property
    def counters(self) -> Counters:
        return self._processor.counters if self._processor else Counters()

    def flush(self, timeout: float = 30.0) -> bool:
        """True only if all that has ended is stored, and nothing was dropped since the last flush.

        The provider's exporters are flushed too. With no database, the result is theirs, and False if there is none.
        """
        if self._processor is None:
            return self._slot.exporters.deliver(timeout)
        deadline = time.monotonic() + timeout
        stored = self._processor.force_flush(timeout * 1000)
        self._slot.exporters.flush(max(deadline - time.monotonic(), 0))
        return stored

    def shutdown(self) -> None:
        """Flush, stop writing, and undo the patches of other libraries. A normal exit flushes by itself."""
        global _current
        with _lock:
            if was_current := _current is self:  # otherwise a later `instrument()` has taken the patches over
                _current = None
                turn_off_meter()
                _forget_budgets()
                patches.undo_all()
        if self._processor:
            if self._slot.processor is self._processor:
                self._slot.processor = ScopeLabeller()
            self._processor.shutdown()
        elif was_current:
            self._slot.exporters.flush(EXIT_WAIT_S)


_SERVER_VARIABLES = ("SPANLEDGER_ENDPOINT", "SPANLEDGER_FIGURES_TOKEN")

_current: Tracing | None = None
_lock = threading.RLock()


def instrument(
    database: Location | EllipsisType | None = ...,
    *,
    meter: bool | None = None,
    content: bool | None = None,
    export_content: bool | None = None,
    prices: FilePath | None = None,
    on_round: OnRound | None = None,
    clock: Callable[[], float] | None = None,
    max_queue_spans: int | None = None,
    tracer_provider: TracerProvider | None = None,
) -> Tracing:
    """Record this process's GenAI spans in a ledger, and obey its budgets. Raises BadInput for a bad setting.

    A second call changes only the settings that it names. With another database it starts afresh.

    Args:
        database: a path or URL. The default is $SPANLEDGER_DATABASE, else spanledger.db. None means export only,
            and budgets then come from the server at $SPANLEDGER_ENDPOINT, if that is set.
        meter: False leaves HTTP clients alone, so that only calls with a span of another source are counted.
        content: True keeps message text in the ledger. The default is $SPANLEDGER_CONTENT, else False.
        export_content: True puts message text on exported spans, which a ledger behind a Collector needs to show it.
            The default is $OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT, else False.
        prices: a price file. The default is $SPANLEDGER_PRICES.
        on_round: gets each `round_stats` message, on a thread of spanledger's.
        clock: a monotonic clock in seconds.
        max_queue_spans: how many spans may wait for the database. The default is 20,000.
        tracer_provider: the provider to join. The default is the global one, which is made if need be.
    """
    global _current
    named = {
        "meter": meter,
        "content": content,
        "export_content": export_content,
        "prices": prices,
        "on_round": on_round,
        "clock": clock,
        "max_queue_spans": max_queue_spans,
        "tracer_provider": tracer_provider,
    }
    with _lock:
        settings = _merged_settings(database, {name: value for name, value in named.items() if value is not None})
        settings["server"] = [os.environ.get(name, "").strip() for name in _SERVER_VARIABLES]
        if _current and _current._settings == settings:
            return _current
        processor = _new_processor(settings)
        try:
            provider = find_provider(settings["tracer_provider"])
        except BadInput:
            if processor:
                processor.shutdown()
            raise
        patch_sampling(provider)
        previous = copy(_current)
        if _current and _current._settings["url"] == settings["url"]:
            current = _current  # the application may hold this object, and flush it
            current._set_up(provider, processor, settings)
        else:
            current = Tracing(provider, processor, settings)
            _forget_budgets()
        runtime.use_provider(provider)
        runtime.clock, export = settings["clock"], settings["export_content"]
        runtime.export_content = export_content_from_environment() if export is None else export
        _current = current
        if previous:
            previous.shutdown()
        _obey_budgets(provider, processor, settings)
        carry_scope_into_thread_pools()
        carry_scope_into_responses()
        patch_langchain(provider)
        let_stops_through_langchain()
        if settings["meter"]:
            turn_on_meter()
            let_stops_through_sdks()
        else:
            turn_off_meter()
        return current


def _obey_budgets(provider: TracerProvider, processor: UsageSpanProcessor | None, settings: dict[str, Any]) -> None:
    stored_budgets.of_resource = payer_of(origin_of(provider.resource.attributes, "", ""), Labels())
    if processor:
        follow_budgets(processor._store)
        return
    own_prices, (endpoint, token) = price_budgets_by(settings["prices"]), settings["server"]
    follow_budgets(Server(endpoint, token, own_prices) if endpoint else None)


def _forget_budgets() -> None:
    forget_spend()
    follow_budgets(None)


def _merged_settings(database: Location | EllipsisType | None, named: dict[str, Any]) -> dict[str, Any]:
    earlier = _current._settings if _current else None
    if isinstance(database, EllipsisType):
        url = earlier["url"] if earlier else url_of(default_location())
    else:
        url = None if database is None else url_of(database)
    if earlier and earlier["url"] == url:
        return earlier | named
    defaults = {"content": None, "export_content": None, "prices": None, "on_round": None, "clock": time.monotonic}
    return {"url": url, "max_queue_spans": MAX_QUEUE_SPANS, "tracer_provider": None, "meter": True, **defaults, **named}


def _new_processor(settings: dict[str, Any]) -> UsageSpanProcessor | None:
    """Check the settings, and make the ledger's processor. None if there is no database."""
    if not callable(settings["clock"]):
        raise BadInput("clock must be a function that returns seconds, such as time.monotonic.")
    for name in ("export_content", "meter"):
        if not isinstance(settings[name], bool | None):
            raise BadInput(f"{name} must be True or False, not {settings[name]!r}.")
    if settings["url"] is not None:
        return UsageSpanProcessor(
            settings["url"], **{name: settings[name] for name in ("content", "prices", "on_round", "max_queue_spans")}
        )
    if settings["on_round"]:
        raise BadInput("on_round needs a database. With database=None, follow the server's WebSocket instead.")
    return None
