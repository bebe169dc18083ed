"""The settings and state of this process."""

import os
import sys
import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import TypeVar

from opentelemetry import context, trace

from spanledger.ledger.errors import BadInput
from spanledger.ledger.pricing.book import PriceBook

TRACER_NAME = "spanledger"
LANGCHAIN = "opentelemetry.instrumentation.langchain"
"""The package of the stock LangChain instrumentor, which is also the scope of its spans."""

K = TypeVar("K")

V = TypeVar("V")


@dataclass
class Runtime:
    provider: trace.TracerProvider | None = None
    """None stands for the global provider."""
    clock: Callable[[], float] = time.monotonic
    export_content: bool | None = None
    """Whether exported spans carry text. None if neither `instrument()` nor OpenTelemetry's variable has said."""
    keeps_content: bool = False
    """Whether a ledger in this process keeps text."""
    started_langchain: bool = False
    """True if we turned the LangChain instrumentor on, so that its spans stay ours to filter after a shutdown."""
    meter: bool = False
    prices: Callable[[], PriceBook] = field(default_factory=lambda: cache(PriceBook))
    """Returns the prices that budgets use, without reading a database."""
    budgeted_attributes: tuple[str, ...] = ()
    """The user and the tags that stored budgets select by."""
    open_runs: list[str] = field(default_factory=list)
    raise_internal_errors: bool = False
    _tracers: dict[str, trace.Tracer] = field(default_factory=dict)

    def use_provider(self, provider: trace.TracerProvider) -> None:
        self.provider, self._tracers = provider, {}

    @property
    def tracer(self) -> trace.Tracer:
        return self.tracer_for(TRACER_NAME)

    def tracer_for(self, scope: str) -> trace.Tracer:
        """A cached tracer, since asking the provider for one costs about as much as starting a span."""
        tracers = self._tracers if self.provider else {}
        return tracers.get(scope) or tracers.setdefault(scope, trace.get_tracer(scope, tracer_provider=self.provider))

    def exports_langchain_content(self) -> bool:
        """Whether LangChain's spans may carry text. Unlike the instrumentor's own test, the default is no."""
        if self.export_content is not None:
            return self.export_content
        chosen = os.environ.get("TRACELOOP_TRACE_CONTENT", "").lower() == "true"
        return chosen or bool(context.get_value("override_enable_content_tracing"))

    def milliseconds_since(self, start: float) -> int:
        return round((self.clock() - start) * 1000)


runtime = Runtime()


def content_from_environment() -> bool:
    given = os.environ.get("SPANLEDGER_CONTENT", "").strip()
    if given.lower() not in ("true", "1", "yes", "on", "false", "0", "no", "off", ""):
        raise BadInput(f"SPANLEDGER_CONTENT must be true or false, not {given!r}.")
    return given.lower() in ("true", "1", "yes", "on")


def export_content_from_environment() -> bool | None:
    """None if the variable is unset. Other instrumentations share it, so an unknown value means no, not an error."""
    given = os.environ.get("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "").strip().lower()
    return given in ("true", "span_only", "span_and_event") if given else None


def current_trio_task() -> object | None:
    with suppress(KeyError, AttributeError, RuntimeError):  # trio is not imported, not yet in full, or not running
        task: object = sys.modules["trio"].lowlevel.current_task()
        return task
    return None


def keep_latest(entries: OrderedDict[K, V], key: K, value: V, max_size: int) -> None:
    """Make this the newest entry, and evict the oldest beyond `max_size`, since the process may run for ever."""
    entries[key] = value
    try:
        entries.move_to_end(key)
        if len(entries) > max_size:
            entries.popitem(last=False)
    except KeyError:  # another thread may take entries out meanwhile
        pass
