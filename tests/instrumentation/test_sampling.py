"""The ledger is whole under any sampler, and the application's other traffic stays as it was."""

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, ParentBasedTraceIdRatio

from spanledger.instrumentation import UsageSpanProcessor, instrument, run, task
from tests.support.agents import QUESTION, agent_for, assert_equals_bill, conversation, model_for


@pytest.mark.parametrize("rate", [0, 0.01, 0.5])
def test_the_ledger_equals_the_bill_and_no_more_is_exported(rate, tracing, provider):
    sampler = ParentBasedTraceIdRatio(rate) if rate else ALWAYS_OFF
    application, exporter = TracerProvider(sampler=sampler), InMemorySpanExporter()
    application.add_span_processor(SimpleSpanProcessor(exporter))
    web = application.get_tracer("web")  # made before we join
    tracing = instrument(tracer_provider=application)
    agent = agent_for(provider)
    with run("r"):
        for n in range(4):
            provider.add(*conversation(), *conversation(), conversation()[1])
            with web.start_as_current_span("request"), task(n), web.start_as_current_span("step"):
                agent.invoke(QUESTION)
            with web.start_as_current_span("request without a task"):
                agent.invoke(QUESTION)
            with web.start_as_current_span("request without an agent"):
                model_for("openai", provider).invoke("hello")
    assert tracing.flush()
    summary = tracing.ledger.run_summary("r")
    assert_equals_bill(summary, provider)
    assert (summary.task_count, summary.tool_call_count, summary.complete) == (12, 8, True)
    for span in exporter.get_finished_spans():
        assert sampler.should_sample(None, span.context.trace_id, "root").decision.is_sampled()


@pytest.mark.parametrize("sampled", [True, False])
def test_other_traffic_stays_unrecorded_and_writes_nothing(sampled, tracing):
    application = TracerProvider(sampler=None if sampled else ALWAYS_OFF)
    tracing = instrument(tracer_provider=application)
    web = application.get_tracer("web")
    with web.start_as_current_span("GET /") as outer, web.start_as_current_span("SELECT") as inner:
        assert outer.is_recording() is inner.is_recording() is sampled
    assert tracing.flush()
    assert (tracing.counters.attempted, tracing.ledger.runs().items) == (0, [])


def test_a_hand_built_provider_and_work_that_outlives_its_request(database):
    application, processor = TracerProvider(), UsageSpanProcessor(database)
    application.add_span_processor(processor)
    tracer = application.get_tracer("app")
    attributes = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "gpt-5-mini", "gen_ai.usage.input_tokens": 9}
    with tracer.start_as_current_span("request"), tracer.start_as_current_span("handler"):
        background = tracer.start_span("chat", attributes=attributes | {"gen_ai.usage.output_tokens": 1})
    background.end()
    assert application.force_flush()
    assert (processor.ledger.run_summary().total_tokens, processor.ledger.run_summary().complete) == (10, True)
    application.shutdown()
