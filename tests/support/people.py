"""A person's spans, with their name in every place that can hold it."""

import json

from tests.support.spans import SDK, Span, agent, chat, task, tool

ANN = "ann-zq"  # and not a part of any word in the schema
SESSION = "gen_ai.conversation.id"


def says(text, *, answer=None, arguments=None):
    parts = [{"type": "text", "content": answer}] if answer else []
    parts += [{"type": "tool_call", "id": "c1", "name": "search", "arguments": {"q": arguments}}] if arguments else []
    return {
        "gen_ai.input.messages": json.dumps([{"role": "user", "parts": [{"type": "text", "content": text}]}]),
        "gen_ai.output.messages": json.dumps([{"role": "assistant", "parts": parts}]) if parts else None,
    }


def of(who, at=0, *, more=None, **options):
    labels = {"user.id": who, "spanledger.task.id": f"{who}-job-{at}", **(more or {})}
    return task(f"{who}-letter", at, at + 1000, more=labels, **options)


def conversation(who):
    """Two turns, a replay of the first, a sub-agent's report, a failure and a skip. Its model calls have 330 tokens."""
    session = f"{who}-chat"
    labels = {"spanledger.tag.mail": f"{who}@example.com", "spanledger.tag.team": "red"}
    first = of(who, session=session, more={**labels, "spanledger.task.subject_id": f"{who}-7"})
    replay, second = (
        of(who, 2000, session=session),
        of(who, 4000, session=session, error=f"{who}-why: prompt is too long"),
    )
    keyed = {"spanledger.metric_key": f"{who}-key", "spanledger.event.id": f"{who}-event"}
    asking = says(f"{who}-prompt", answer=f"{who}-answer", arguments=f"{who}-argument")
    report = {"spanledger.marker": "subagent", SESSION: session, "spanledger.subagent.tool_call_id": "c9"}
    report |= {"spanledger.subagent.task_id": f"{who}-job-0", "spanledger.subagent.total_tokens": 5}
    skip = {"spanledger.task.status": "skipped", "spanledger.task.skip_reason": f"{who}-reason"}
    return [
        *(first, replay, second),
        chat(first, 10, 30, id=f"resp{len(who)}", more=keyed | asking),
        chat(None, 12, 28, id=f"resp{len(who)}", scope=SDK, more=asking),
        tool(first, id="c1", more={"gen_ai.tool.call.result": f"{who}-result"}),
        chat(first, 50, 60, more=says(f"{who}-prompt")),
        chat(replay, 2010, 2020, more=keyed | asking),
        chat(second, 4010, 4020, more=says(f"{who}-more")),
        chat(second, 4030, 4040, (None, None), error=f"socket closed on {who}-detail"),
        agent(None, 500, 500, more=report),
        of(who, 6000, session=session, more=skip),
        Span("GET /", 0, 1, {"user.id": who}, error=f"{who}-page is missing"),
    ]
