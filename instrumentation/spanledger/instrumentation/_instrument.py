"""`instrument()`: the one call that sets everything up."""

import threading
import time
from collections.abc import Callable
from copy import copy
from importlib.util import find_spec
from types import EllipsisType
from typing import Any

from opentelemetry.sdk.trace import TracerProvider

from spanledger.instrumentation._listener import OnRound
from spanledger.instrumentation._pools import carry_scope_into_thread_pools
from spanledger.instrumentation._processor import UsageSpanProcessor
from spanledger.instrumentation._providers import find_provider, flush_exporters, socket_in
from spanledger.instrumentation._runtime import runtime
from spanledger.instrumentation._stamps import Stamper
from spanledger.instrumentation._writer import MAX_QUEUE_SPANS
from spanledger.ledger import BadInput, Ledger
from spanledger.ledger.counters import Counters
from spanledger.ledger.store.location import FilePath, Location, default_location, url_of


class Tracing:
    """What `instrument()` has set up."""

    def __init__(
        self, provider: TracerProvider, processor: UsageSpanProcessor | None, settings: dict[str, Any]
    ) -> None:
        self._set_up(provider, processor, settings)

    def _set_up(self, provider: TracerProvider, processor: UsageSpanProcessor | None, settings: dict[str, Any]) -> None:
        self.tracer_provider = provider
        self._processor, self._settings = processor, settings
        self._socket = socket_in(provider)
        self._socket.plugged = processor or Stamper()

    @property
    def ledger(self) -> Ledger:
        """Call `flush()` first, to read what has just ended."""
        if self._processor is None:
            raise BadInput("With database=None spans are only exported, so there is no ledger in this process.")
        return self._processor.ledger

    @property
    def counters(self) -> Counters:
        return self._processor.counters if self._processor else Counters()

    def flush(self, timeout: float = 30.0) -> bool:
        """True only if all that has ended is stored, and nothing was dropped since the last flush.

        The provider's exporters are flushed too. With no database, the result is theirs.
        """
        deadline = time.monotonic() + timeout
        stored = self._processor.force_flush(timeout * 1000) if self._processor else None
        exported = flush_exporters(self.tracer_provider, max(deadline - time.monotonic(), 0))
        return exported if stored is None else stored

    def shutdown(self) -> None:
        """Flush, and stop writing. A normal exit does this by itself."""
        global _current
        if _current is self:
            _current = None
        if self._processor:
            if self._socket.plugged is self._processor:
                self._socket.plugged = Stamper()
            self._processor.shutdown()


_current: Tracing | None = None
_lock = threading.Lock()


def instrument(
    database: Location | EllipsisType | None = ...,
    *,
    content: bool | None = None,
    export_content: bool | None = None,
    prices: FilePath | None = None,
    on_round: OnRound | None = None,
    clock: Callable[[], float] | None = None,
    max_queue_spans: int | None = None,
    tracer_provider: TracerProvider | None = None,
) -> Tracing:
    """Record this process's GenAI spans in a ledger. Raises BadInput for a bad setting.

    A second call changes only the settings that it names. With another database it starts afresh.

    Args:
        database: a path or URL. The default is $SPANLEDGER_DATABASE, else spanledger.db. None means export only.
        content: False keeps figures only in the ledger.
        export_content: True puts prompts on exported spans, which a ledger behind a Collector needs to show them.
        prices: a price file. The default is $SPANLEDGER_PRICES.
        on_round: gets each `round_stats` message, on a thread of spanledger's.
        clock: a monotonic clock in seconds.
        max_queue_spans: how many spans may wait for the database. The default is 20,000.
        tracer_provider: the provider to join. The default is the global one, which is made if need be.
    """
    global _current
    named = {
        "content": content,
        "export_content": export_content,
        "prices": prices,
        "on_round": on_round,
        "clock": clock,
        "max_queue_spans": max_queue_spans,
        "tracer_provider": tracer_provider,
    }
    with _lock:
        settings = _settings(database, {name: value for name, value in named.items() if value is not None})
        if _current and _current._settings == settings:
            return _current
        processor = _processor(settings)
        try:
            provider = find_provider(settings["tracer_provider"])
        except BadInput:
            if processor:
                processor.shutdown()
            raise
        previous = copy(_current)
        if _current and _current._settings["url"] == settings["url"]:
            current = _current  # which the application may hold, and flush
            current._set_up(provider, processor, settings)
        else:
            current = Tracing(provider, processor, settings)
        runtime.provider = provider
        runtime.clock, runtime.export_content = settings["clock"], settings["export_content"]
        _current = current
        if previous:
            previous.shutdown()
        carry_scope_into_thread_pools()
        if find_spec("langchain_core"):
            from spanledger.instrumentation._langchain.install import install

            install(provider)
        return current


def _settings(database: Location | EllipsisType | None, named: dict[str, Any]) -> dict[str, Any]:
    earlier = _current._settings if _current else None
    if isinstance(database, EllipsisType):
        url = earlier["url"] if earlier else url_of(default_location())
    else:
        url = None if database is None else url_of(database)
    if earlier and earlier["url"] == url:
        return earlier | named
    defaults = {"content": True, "export_content": False, "prices": None, "on_round": None, "clock": time.monotonic}
    return {"url": url, "max_queue_spans": MAX_QUEUE_SPANS, "tracer_provider": None, **defaults, **named}


def _processor(settings: dict[str, Any]) -> UsageSpanProcessor | None:
    if not callable(settings["clock"]):
        raise BadInput("clock must be a function that returns seconds, such as time.monotonic.")
    if not isinstance(settings["export_content"], bool):
        raise BadInput(f"export_content must be True or False, not {settings['export_content']!r}.")
    if settings["url"] is not None:
        return UsageSpanProcessor(
            settings["url"], **{name: settings[name] for name in ("content", "prices", "on_round", "max_queue_spans")}
        )
    if settings["on_round"]:
        raise BadInput("on_round needs a database. With database=None, follow the server's WebSocket instead.")
    return None
