"""The standard variables choose the exporters, and `flush()` is True only if they got every span."""

import json
import os
import subprocess
import sys
import threading
from unittest.mock import Mock

import pytest
from opentelemetry.exporter.otlp.proto.grpc import exporter as grpc_exporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor, SpanExporter, SpanExportResult

from spanledger.instrumentation import instrument, task
from spanledger.instrumentation._export.exporters import processors_from_environment
from tests.support.programs import PATIENCE_S, Sink

GRPC_DEFAULT, HTTP_DEFAULT = "grpc localhost:4317", "http http://localhost:4318/v1/traces"


@pytest.fixture(autouse=True)
def clean(exported, monkeypatch):
    monkeypatch.setattr("spanledger.instrumentation._shared.faults._reported", set())
    monkeypatch.setattr(grpc_exporter, "insecure_channel", Mock())  # so that no test reaches a default port
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    yield
    instrument(database=None).shutdown()


def destination(exporter):
    module = type(exporter).__module__
    return f"{module.split('.')[4]} {exporter._endpoint}" if ".otlp." in module else type(exporter).__name__


@pytest.mark.parametrize(
    ("exporters", "otlp", "expected", "warning"),
    [
        ("", {}, [], None),
        ("otlp", {}, [GRPC_DEFAULT], None),
        ("otlp", {"PROTOCOL": "http/protobuf"}, [HTTP_DEFAULT], None),
        ("otlp", {"PROTOCOL": "http/protobuf", "TRACES_PROTOCOL": "grpc"}, [GRPC_DEFAULT], None),
        ("otlp", {"PROTOCOL": "http/json"}, [HTTP_DEFAULT], "http/json"),
        ("otlp_proto_http", {}, [HTTP_DEFAULT], None),
        ("", {"ENDPOINT": "http://collector.test:4318"}, ["http http://collector.test:4318/v1/traces"], None),
        ("", {"TRACES_ENDPOINT": "http://collector.test:4317"}, ["grpc collector.test:4317"], None),
        ("console", {"ENDPOINT": "http://collector.test:4318"}, ["ConsoleSpanExporter"], None),
        (" None ", {"ENDPOINT": "http://collector.test:4318"}, [], None),
        ("console, OTLP,otlp_proto_grpc", {}, ["ConsoleSpanExporter", GRPC_DEFAULT], None),
        ("carrier-pigeon,console", {}, ["ConsoleSpanExporter"], "carrier-pigeon"),
        ("otlp", {"COMPRESSION": "brotli"}, [], "could not start"),
    ],
)
def test_the_variables_choose_the_exporters(exporters, otlp, expected, warning, monkeypatch, caplog):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", exporters)
    for name, value in otlp.items():
        monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", value)
    processors = processors_from_environment()
    for processor in processors:
        processor.shutdown()
    assert [destination(processor.span_exporter) for processor in processors] == expected
    warnings = [record.getMessage() for record in caplog.records if record.name == "spanledger"]
    assert [warning in text for text in warnings] == ([True] if warning else [])


@pytest.mark.programs
def test_a_program_prints_its_spans_and_sends_them_although_it_asks_for_json():
    program = """if True:
        from spanledger.instrumentation import instrument, task
        tracing = instrument(database=None)
        with task():
            pass
        assert tracing.flush()
    """
    with Sink() as backend:
        env = {"OTEL_TRACES_EXPORTER": "console,otlp", "OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"}
        env |= {"OTEL_EXPORTER_OTLP_ENDPOINT": backend.url}
        printed = subprocess.check_output([sys.executable, "-c", program], env=os.environ | env, timeout=PATIENCE_S)
        assert [span.name for span in backend.spans] == [json.loads(printed)["name"]] == ["invoke_workflow task"]


def one_task():
    with task():
        pass


def test_flush_is_false_when_spans_have_nowhere_to_go(caplog):
    tracing = instrument(database=None, tracer_provider=TracerProvider())
    one_task()
    assert [tracing.flush(), tracing.flush()] == [False, False]
    assert caplog.text.count("no database and no exporter") == 1


class Backend(SpanExporter):
    def __init__(self):
        self.answer = lambda: SpanExportResult.SUCCESS

    def export(self, spans):
        return self.answer()


@pytest.mark.parametrize("processor", [BatchSpanProcessor, SimpleSpanProcessor])
@pytest.mark.parametrize("failure", [lambda: SpanExportResult.FAILURE, lambda: 1 / 0], ids=["refused", "raised"])
@pytest.mark.parametrize("is_added_later", [False, True])
def test_the_next_flush_after_a_failed_export_is_false(processor, failure, is_added_later):
    application, backend = TracerProvider(), Backend()
    if is_added_later:
        instrument(database=None, tracer_provider=application)
    application.add_span_processor(processor(backend))
    tracing = instrument(database=None, tracer_provider=application)
    success, backend.answer = backend.answer, failure
    one_task()
    application.force_flush()  # as the SDK's own thread would, some time before our flush
    backend.answer = success
    assert not tracing.flush()
    one_task()
    assert tracing.flush()
    application.shutdown()


def test_flush_is_false_after_the_exporters_queue_overflowed():
    application, backend, recovered = TracerProvider(), Backend(), threading.Event()
    backend.answer = lambda: recovered.wait(PATIENCE_S) and SpanExportResult.SUCCESS
    application.add_span_processor(BatchSpanProcessor(backend, max_queue_size=2, max_export_batch_size=2))
    tracing = instrument(database=None, tracer_provider=application)
    for _ in range(5):  # two fit in the export under way, and two in the queue
        one_task()
    recovered.set()
    assert [tracing.flush(), tracing.flush()] == [False, True]
    application.shutdown()
