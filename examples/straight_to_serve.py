"""A stock exporter pointed at `spanledger serve`, with no Collector and no spanledger code in the application.

    spanledger serve &
    python examples/straight_to_serve.py
    spanledger report shop

The stock instrumentor puts prompts on its spans, so the ledger shows the messages. The exporter gives up on a batch
after 10 seconds; a Collector (docs/operate/deploying.md) outlasts a longer outage.
The model is reached with OPENAI_API_KEY and, if it is not OpenAI's own, OPENAI_BASE_URL.
"""

import os

from langchain.agents import create_agent
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.instrumentation.langchain import LangchainInstrumentor
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

ledger = os.environ.get("SPANLEDGER_ENDPOINT", "http://127.0.0.1:8318")

provider = TracerProvider(resource=Resource.create({"service.name": "shop", "spanledger.run.id": "shop"}))
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{ledger}/v1/traces")))
LangchainInstrumentor().instrument(tracer_provider=provider)


def stock(item: str) -> str:
    """How much of an item the shop has."""
    return f"12 boxes of {item}"


agent = create_agent("openai:gpt-5-mini", [stock], system_prompt="You keep a corner shop.")
state = agent.invoke({"messages": [("user", "Is there any oolong left?")]})
print(state["messages"][-1].content)
