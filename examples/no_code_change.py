"""An agent that knows nothing of tracing. `opentelemetry-instrument` adds the ledger from outside:

    pip install opentelemetry-distro
    export SPANLEDGER_DATABASE=spanledger.db SPANLEDGER_RUN=shop
    export OTEL_TRACES_EXPORTER=none OTEL_METRICS_EXPORTER=none OTEL_LOGS_EXPORTER=none
    opentelemetry-instrument python examples/no_code_change.py
    spanledger report shop

To keep prompts and answers in the ledger, set SPANLEDGER_CONTENT=true. To export the spans too, set
OTEL_TRACES_EXPORTER=otlp. They carry no prompts unless OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=true.
The model is reached with OPENAI_API_KEY and, if it is not OpenAI's own, OPENAI_BASE_URL.
"""

from langchain.agents import create_agent


def stock(item: str) -> str:
    """How much of an item the shop has."""
    return f"12 boxes of {item}"


agent = create_agent("openai:gpt-5-mini", [stock], system_prompt="You keep a corner shop.")
state = agent.invoke({"messages": [("user", "Is there any oolong left?")]})
print(state["messages"][-1].content)
