"""One scripted conversation in two architectures, recorded with the helpers and no LangChain.

python examples/two_architectures.py && spanledger compare demo-chat_agent_tools demo-dual_agent
"""

import time

from spanledger.instrumentation import instrument, model_call, session, task, tool_call

# What the user says, the tool that it needs, and whether the tool's arguments can be read from the agent's event.
SCRIPT = [
    ("Where is order 17?", "find_order", True),
    ("Thanks.", None, True),
    ("Move the delivery to the day after my birthday.", "reschedule", False),
]


def ask_model(said: str, *, input_tokens: int, wants_tool: bool = False, **fields: object) -> None:
    """Stands in for a streaming client."""
    with model_call("gpt-5-mini", provider="openai", messages=[{"role": "user", "content": said}], **fields) as call:
        time.sleep(0.02)
        call.stream_item("One moment." if wants_tool else "Done.")
        call.usage(input_tokens=input_tokens, output_tokens=20, cached_input_tokens=0)
        call.response(had_event=wants_tool)


def chat_agent_tools(key: str, said: str, tool: str | None, readable: bool) -> None:
    """One agent calls its tools itself, so every request carries their schemas."""
    if tool:
        ask_model(said, input_tokens=900, wants_tool=True, metric_key=f"{key}/ask")
        with tool_call(tool, metric_key=f"{key}/tool") as execution:
            execution.result("ok")
    ask_model(said, input_tokens=1000, metric_key=f"{key}/answer")


def dual_agent(key: str, said: str, tool: str | None, readable: bool) -> None:
    """The chat agent raises an event and a kernel runs it. A second agent works out arguments that cannot be read."""
    if tool:
        event = {"event_id": key, "event_name": tool}
        ask_model(said, input_tokens=400, wants_tool=True, metric_key=f"{key}/ask")
        if not readable:
            fallback = {"agent": "event_agent", "call_kind": "argument_fallback", "metric_key": f"{key}/arguments"}
            ask_model(said, input_tokens=600, **fallback, **event)
        with tool_call(
            tool, agent="event_kernel", used_fallback=not readable, metric_key=f"{key}/tool", **event
        ) as execution:
            execution.result("ok")
    ask_model(said, input_tokens=500, metric_key=f"{key}/answer")


if __name__ == "__main__":
    tracing = instrument()
    for architecture in (chat_agent_tools, dual_agent):
        mode = architecture.__name__
        with session(f"demo-{mode}", tool_invocation_mode=mode):
            for number, turn in enumerate(SCRIPT, 1):
                with task(subject=f"turn {number}"):
                    # The metric keys make a replay of this script count for nothing.
                    architecture(f"turn-{number}", *turn)
        tracing.flush()
        totals = tracing.ledger.session_usage(f"demo-{mode}").session
        print(
            f"{mode}: ${totals.estimated_cost_usd}, {totals.tool_call_count} tools, {totals.fallback_count} fallbacks"
        )
