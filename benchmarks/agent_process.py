"""One variant of the `agent` benchmark, in a process of its own. Each imports only what it uses."""

import os
import time
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

from benchmarks.totals import check_equal, check_summary
from tests.support.load import Totals


@dataclass(frozen=True)
class StepTime:
    cpu_ms: float
    """Of all threads, so work that is handed to a writer or an exporter counts."""
    wall_ms: float


class _Untraced:
    def __init__(self, folder: Path) -> None:
        pass

    def run_to_flush(self, invoke: Callable[[], None], tasks: int) -> None:
        for _ in range(tasks):
            invoke()

    def check(self, bill: Totals) -> None:
        pass


class _EncodingExporter(SpanExporter):
    """The OTLP exporter's work short of the network."""

    def __init__(self) -> None:
        from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans

        self._encode = encode_spans
        self.seen: Counter[str] = Counter()

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        self._encode(spans).SerializeToString()
        for attributes in (span.attributes or {} for span in spans):
            if "gen_ai.usage.input_tokens" in attributes:
                self.seen["input tokens"] += attributes["gen_ai.usage.input_tokens"]
                self.seen["output tokens"] += attributes["gen_ai.usage.output_tokens"]
                self.seen["prompts"] += "gen_ai.input.messages" in attributes
        return SpanExportResult.SUCCESS


class _Stock(_Untraced):
    def __init__(self, folder: Path) -> None:
        from opentelemetry.instrumentation.langchain import LangchainInstrumentor

        os.environ["TRACELOOP_TRACE_CONTENT"] = "true"
        self._exporter, self._provider = _EncodingExporter(), TracerProvider()
        self._provider.add_span_processor(BatchSpanProcessor(self._exporter))
        LangchainInstrumentor().instrument(tracer_provider=self._provider)

    def run_to_flush(self, invoke: Callable[[], None], tasks: int) -> None:
        self._exporter.seen.clear()
        super().run_to_flush(invoke, tasks)
        check_equal("flushed", self._provider.force_flush(), True)

    def check(self, bill: Totals) -> None:
        expected = {"input tokens": bill.input_tokens, "output tokens": bill.output_tokens, "prompts": bill.llm_calls}
        check_equal("the stock instrumentor's spans", dict(self._exporter.seen), expected)


class _Spanledger(_Untraced):
    def __init__(self, folder: Path) -> None:
        from spanledger.instrumentation import instrument

        self._tracing = instrument(database=folder / "ledger.db", content=True)

    def run_to_flush(self, invoke: Callable[[], None], tasks: int) -> None:
        from spanledger.instrumentation import run, task

        self._run_id = uuid.uuid4().hex
        with run(self._run_id):
            for number in range(tasks):
                with task(subject=f"file-{number}.py"):
                    invoke()
        check_equal("flushed", self._tracing.flush(), True)

    def check(self, bill: Totals) -> None:
        ledger = self._tracing.ledger
        check_summary(ledger.run_summary(self._run_id).model_dump(), bill)
        steps = [step for row in ledger.run_usage(self._run_id, limit=500).items for step in row.steps or ()]
        with_text = Counter(
            step.role for step in steps if step["content_preview" if step.role == "tool" else "content"]
        )
        expected = Counter(system=bill.traces, human=bill.traces, ai=bill.llm_calls, tool=bill.tool_calls)
        check_equal("steps with text", with_text, expected)


VARIANTS = {"untraced": _Untraced, "stock": _Stock, "spanledger": _Spanledger}

_variant: _Untraced


def set_up(variant: str, folder: Path) -> None:
    global _variant
    _variant = VARIANTS[variant](folder)


def sample(steps: int, tasks: int) -> StepTime:
    from benchmarks.scripted_agent import ScriptedAgent

    agent = ScriptedAgent(steps)
    cpu_began, wall_began = time.process_time(), time.perf_counter()
    _variant.run_to_flush(agent.invoke, tasks)
    cpu_s, wall_s = time.process_time() - cpu_began, time.perf_counter() - wall_began
    check_equal("steps taken", agent.bill.llm_calls, steps * tasks)
    _variant.check(agent.bill)
    return StepTime(cpu_s * 1000 / (steps * tasks), wall_s * 1000 / (steps * tasks))
