"""A provider's exporters: making those that the standard variables name, flushing them, and noticing their losses."""

import os
import threading
from collections.abc import Callable, Sequence
from importlib.metadata import entry_points
from typing import Any

from opentelemetry.sdk.trace import SpanProcessor
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor, SpanExportResult

from spanledger.instrumentation._export import process_end
from spanledger.instrumentation._shared import patches
from spanledger.instrumentation._shared.faults import logger, warn_once

_EXPORT_QUEUE_SPANS = 32_768  # the SDK's 2,048 is a few seconds of a busy batch, and it sheds spans beyond that

_OTLP_GRPC, _OTLP_HTTP = "otlp_proto_grpc", "otlp_proto_http"
_GRPC_PORTS = (":4317", ":8317")
_LOSSES_UNSEEN = "flush() may return True although an exporter lost spans"


def processors_from_environment() -> list[SpanProcessor]:
    """A batch processor for each exporter in OTEL_TRACES_EXPORTER, found among the SDK's entry points.

    The SDK's own set-up raises for a value that it lacks. Other programs may share these variables, so we only warn.
    """
    queue_spans = None if os.environ.get("OTEL_BSP_MAX_QUEUE_SIZE") else _EXPORT_QUEUE_SPANS
    processors: list[SpanProcessor] = []
    for name in _exporter_names():
        installed = entry_points(group="opentelemetry_traces_exporter", name=name)
        if not installed:
            logger.warning("OTEL_TRACES_EXPORTER names %r, which is not installed, so it gets no spans.", name)
            continue
        try:
            processors.append(BatchSpanProcessor(installed[name].load()(), max_queue_size=queue_spans))
        except Exception as error:  # its message is left out, because it may quote a header with a token
            message = "The exporter %r could not start (%s), so it gets no spans. Check the OTEL_ variables."
            logger.warning(message, name, type(error).__name__)
    return processors


def _exporter_names() -> list[str]:
    listed = os.environ.get("OTEL_TRACES_EXPORTER", "").strip() or ("otlp" if _otlp_setting("ENDPOINT") else "none")
    names = [name.strip() for name in listed.lower().split(",")]
    chosen = [_otlp_exporter_name() if name == "otlp" else name for name in names if name not in ("", "none")]
    return list(dict.fromkeys(chosen))


def _otlp_exporter_name() -> str:
    protocol, endpoint = _otlp_setting("PROTOCOL").lower(), _otlp_setting("ENDPOINT")
    if not protocol and endpoint:  # the SDK would choose gRPC, and lose every span that it sends to an HTTP port
        return _OTLP_GRPC if endpoint.rstrip("/").endswith(_GRPC_PORTS) else _OTLP_HTTP
    if protocol in ("", "grpc"):
        return _OTLP_GRPC
    if protocol != "http/protobuf":  # a receiver takes JSON and protobuf at the same address
        logger.warning("OpenTelemetry for Python lacks the protocol %r, so spans are sent as http/protobuf.", protocol)
    return _OTLP_HTTP


def _otlp_setting(name: str) -> str:
    for_traces = os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}", "").strip()
    return for_traces or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "").strip()


class ExporterMonitor:
    """Flushes a provider's exporters and counts their losses. The SDK flushes only at `atexit`, and reports no loss."""

    def __init__(self, processors: Callable[[], Sequence[SpanProcessor]]) -> None:
        self._processors = processors
        self._watched: Sequence[SpanProcessor] = []
        self._ended = 0
        self._losses = self._reported_losses = 0
        self.is_stalled = False

    def span_ended(self) -> None:
        self._ended += 1
        if self._processors():
            process_end.mark_unsaved(self)

    def save(self, timeout_s: float, *, last_chance: bool) -> None:
        ended = self._ended
        self.is_stalled = not self.flush(timeout_s)
        if not self.is_stalled and ended == self._ended:
            process_end.mark_saved(self)

    def flush(self, timeout_s: float) -> bool:
        """True if the queues were emptied in time, whatever became of their spans."""
        processors = self._processors()
        results: list[bool] = []

        def flush() -> None:
            flushed = [one.force_flush(int(timeout_s * 1000)) for one in processors]
            results.append(False not in flushed)

        if not processors:
            return True
        # The SDK's batch processor ignores its timeout, so it gets a thread that we can stop waiting for.
        thread = threading.Thread(target=flush, name="spanledger-flush", daemon=True)
        thread.start()
        thread.join(timeout_s)
        return results == [True]

    def deliver(self, timeout_s: float) -> bool:
        """True if there is an exporter, every ended span has left, and none was lost since the last call."""
        if not self._processors():
            warn_once(
                "spanledger has no database and no exporter, so its spans are lost. "
                "Give instrument() a database, or set OTEL_EXPORTER_OTLP_ENDPOINT or OTEL_TRACES_EXPORTER."
            )
            return False
        self.watch_for_losses()
        is_flushed = self.flush(timeout_s)
        before, self._reported_losses = self._reported_losses, self._losses
        return is_flushed and before == self._reported_losses

    def watch_for_losses(self) -> None:
        """Patch the exporters to count lost spans. This is cheap to repeat, as processors may be added at any time."""
        if (processors := self._processors()) == self._watched:
            return
        self._watched = processors
        for processor in processors:
            if not isinstance(processor, BatchSpanProcessor | SimpleSpanProcessor):
                continue
            with patches.skip_on_error((processor, "span_exporter"), without_it=_LOSSES_UNSEEN):
                patches.wrap((processor.span_exporter, "export"), self._export, without_it=_LOSSES_UNSEEN)
                if isinstance(processor, BatchSpanProcessor):
                    patches.require(processor._batch_processor, "_queue", "_max_queue_size")
                    patches.wrap((processor._batch_processor, "emit"), self._enqueue, without_it=_LOSSES_UNSEEN)

    def stop_watching(self) -> None:
        self._watched = []
        process_end.mark_saved(self)

    def _export(self, export: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = SpanExportResult.FAILURE
        try:
            return (result := export(*args, **kwargs))
        finally:
            if result is SpanExportResult.FAILURE:
                self._losses += 1

    def _enqueue(self, emit: Any, batch: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if len(batch._queue) >= batch._max_queue_size:
            self._losses += 1
        return emit(*args, **kwargs)
