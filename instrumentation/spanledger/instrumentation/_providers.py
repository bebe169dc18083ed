"""Joining the application's tracer provider, or making one."""

import os
import threading
from typing import Any
from weakref import WeakKeyDictionary

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

from spanledger.instrumentation._runtime import logger, runtime
from spanledger.instrumentation._sampling import adapt
from spanledger.instrumentation._stamps import Stamper
from spanledger.ledger.errors import BadInput

EXPORT_QUEUE_SPANS = 32_768  # the SDK's 2,048 is a few seconds of a busy batch, and it sheds spans beyond that
_SYSTEM_INSTRUCTIONS = "gen_ai.system_instructions"


class Socket(SpanProcessor):
    """A provider cannot remove a processor, so it gets this one for good, and we change what is plugged in."""

    def __init__(self) -> None:
        self.plugged: SpanProcessor = Stamper()

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        self.plugged.on_start(span, parent_context)

    def _on_ending(self, span: Span) -> None:
        # The LangChain instrumentor puts the system prompt on this span, whatever its content setting.
        if span.name.startswith("create_agent ") and not runtime.exports_langchain_content():
            scope = span.instrumentation_scope
            attributes: Any = span._attributes
            if scope and scope.name == "opentelemetry.instrumentation.langchain" and _SYSTEM_INSTRUCTIONS in attributes:
                del attributes[_SYSTEM_INSTRUCTIONS]

    def on_end(self, span: ReadableSpan) -> None:
        self.plugged.on_end(span)

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return self.plugged.force_flush(timeout_millis)

    def shutdown(self) -> None:
        self.plugged.shutdown()


_sockets: WeakKeyDictionary[TracerProvider, Socket] = WeakKeyDictionary()


def find_provider(given: trace.TracerProvider | None) -> TracerProvider:
    provider = given or trace.get_tracer_provider()
    if isinstance(provider, TracerProvider):
        return provider
    if not isinstance(provider, trace.ProxyTracerProvider):
        raise BadInput(
            f"The tracer provider is a {type(provider).__name__}, but spanledger needs the SDK's TracerProvider."
        )
    made = TracerProvider()
    if exporter := _exporter_from_environment():
        size = None if os.environ.get("OTEL_BSP_MAX_QUEUE_SIZE") else EXPORT_QUEUE_SPANS
        made.add_span_processor(BatchSpanProcessor(exporter, max_queue_size=size))
    trace.set_tracer_provider(made)
    return made


def socket_in(provider: TracerProvider) -> Socket:
    if provider not in _sockets:
        if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
            logger.warning("OTEL_SDK_DISABLED is set, so there are no spans and spanledger records nothing.")
        adapt(provider)
        _sockets[provider] = Socket()
        provider.add_span_processor(_sockets[provider])
    return _sockets[provider]


def flush_exporters(provider: TracerProvider, timeout_s: float) -> bool:
    """The SDK's batch processor ignores its timeout, so it gets a thread that we can stop waiting for."""
    others = [one for one in provider._active_span_processor._span_processors if not isinstance(one, Socket)]
    results: list[bool] = []

    def flush() -> None:
        results.append(all([one.force_flush(int(timeout_s * 1000)) is not False for one in others]))  # noqa: C419

    if not others:
        return True
    thread = threading.Thread(target=flush, name="spanledger-flush", daemon=True)
    thread.start()
    thread.join(timeout_s)
    return results == [True]


def _exporter_from_environment() -> SpanExporter | None:
    def setting(name: str) -> str:
        return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")

    if not setting("ENDPOINT") or os.environ.get("OTEL_TRACES_EXPORTER") == "none":
        return None
    by_port = "grpc" if setting("ENDPOINT").rstrip("/").endswith((":4317", ":8317")) else "http/protobuf"
    protocol = setting("PROTOCOL").strip() or by_port
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter

        return GrpcExporter()
    if protocol != "http/protobuf":
        raise BadInput(f"OTEL_EXPORTER_OTLP_PROTOCOL must be grpc or http/protobuf, not {protocol!r}.")
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

    return OTLPSpanExporter()
