"""An application that has its own tracer provider and exporter. The lines marked "spanledger" add the ledger.

    python examples/own_provider.py
    spanledger report shop

Spans still go to OTEL_EXPORTER_OTLP_ENDPOINT, and the ledger is SPANLEDGER_DATABASE or spanledger.db.
The model is reached with OPENAI_API_KEY and, if it is not OpenAI's own, OPENAI_BASE_URL.
"""

from langchain.agents import create_agent
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from spanledger.instrumentation import instrument, run, task

provider = TracerProvider(resource=Resource.create({"service.name": "shop"}))
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
trace.set_tracer_provider(provider)
tracer = trace.get_tracer("shop")

# After the provider is set, so that it joins that one. The ledger keeps the messages, and the exporter gets none.
instrument(content=True)  # spanledger


def stock(item: str) -> str:
    """How much of an item the shop has."""
    return f"12 boxes of {item}"


agent = create_agent("openai:gpt-5-mini", [stock], system_prompt="You keep a corner shop.")

with tracer.start_as_current_span("POST /questions"):  # noqa: SIM117
    with run("shop"), task(subject="ticket-7"):  # spanledger: optional names for the spend
        state = agent.invoke({"messages": [("user", "Is there any oolong left?")]})
print(state["messages"][-1].content)
