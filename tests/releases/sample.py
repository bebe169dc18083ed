"""The spans and prices of a frozen ledger: a little of everything that a release can hold."""

import json

from tests.support import corpus
from tests.support.spans import SDK, Span, agent, chat, request, task, tool

PRICE_FILE = """\
[models."in-house-7b"]
input_mtok = 0.30
output_mtok = 1.20
cache_read_mtok = 0.03

[aliases]
"prod-eu-1" = "gpt-5-mini"

[[prices]]
provider = "anthropic"
discount = "15%"
from = 2026-12-26
"""
EARLIER_PRICE = ("retired-13b", "--input", "0.70", "--output", "2.80")
"""It is set before the price file arrives."""
DAMAGED_RUN = "damaged"
CAPTURES = ("openllmetry-subagent", "openinference-langchain-plus-openai-no-root", "vercel-ai5-anthropic-stream")
DAY_MS = 86_400_000


def requests():
    yield request(*_batch("nightly-1", 0, scale=1), run=None)
    yield request(*_batch("nightly-2", DAY_MS, scale=2), run=None)
    yield request(*_gaps(), run="gaps")
    yield request(*_conversation("chat-1", "dual_agent"), *_conversation("chat/2 é", "chat_agent_tools"), run=None)
    yield request(*_doubts(), run="doubts")
    yield request(*_dimensions(), run="dimensions")
    yield request(chat(), run=DAMAGED_RUN)
    for case in CAPTURES:
        yield from corpus.one_span_requests(case, case)


def _marker(kind, at, **more):
    named = {f"spanledger.{name.replace('__', '.')}": value for name, value in more.items()}
    return Span(f"spanledger.{kind}", at, at, {"spanledger.marker": kind, **named})


def _messages(question, answer):
    def message(role, text):
        return json.dumps([{"role": role, "parts": [{"type": "text", "content": text}]}])

    return {"gen_ai.input.messages": message("user", question), "gen_ai.output.messages": message("assistant", answer)}


def _batch(run, at, *, scale):
    def of(subject, **more):
        return task(subject, at + 1, at + 900, run=run, more={"spanledger.tag.team": "search", **more})

    done, own_model = of("a.py", **{"spanledger.tag.customer": 'Müller, "A=1"'}), of("src/b.py")
    skipped = of("empty.py", **{"spanledger.task.status": "skipped", "spanledger.task.skip_reason": "empty"})
    failed = of("c.py", **{"error.type": "RateLimitError"})
    failed.error = "Error code: 429 - rate limit reached for req_12345678"
    cached = {"gen_ai.usage.cache_read.input_tokens": 1024, "gen_ai.usage.reasoning.output_tokens": 16}
    claude = {"model": "claude-sonnet-4-5", "provider": "anthropic", "id": f"msg_{run}"}
    written = {
        "gen_ai.usage.cache_write.input_tokens": 500,
        "anthropic.usage.cache_creation.ephemeral_1h_input_tokens": 200,
    }
    seen_twice = chat(done, at + 100, at + 200, (900 * scale, 50), **claude)
    return [
        _marker("run_start", at, run__id=run, run__execution_id="e"),
        *(done, own_model, skipped, failed, seen_twice),
        chat(done, at + 10, at + 20, (1500 * scale, 60), more=cached | _messages("Summarise a.py", "Let me look.")),
        tool(done, at + 30, at + 45, id="call_1", more={"gen_ai.tool.call.result": "def main(): ..."}),
        chat(done, at + 50, at + 60, (1700 * scale, 90), more=cached | _messages("Go on", "It has one function.")),
        chat(seen_twice, at + 101, at + 199, (900 * scale, 50), scope=SDK, more=written, **claude),
        chat(own_model, at + 10, at + 20, (800, 40 * scale), model="in-house-7b", provider="vllm"),
        chat(own_model, at + 30, at + 40, (300, 30), model="prod-eu-1"),
        chat(failed, at + 10, at + 20, (400, 20)),
        tool(failed, at + 30, at + 40, error="no such file"),
        _marker("run_end", at + 1000, run__id=run, run__execution_id="e", run__status="completed"),
    ]


def _gaps():
    lacking, never_ends, never_arrives = task("lacking"), task("open"), Span("step", 0, 100)
    declaring = agent(name="planner", more={"gen_ai.usage.input_tokens": 500, "gen_ai.usage.output_tokens": 50})
    in_open_task = {
        "spanledger.task.id": never_ends.attributes["spanledger.task.id"],
        "spanledger.task.inherited": True,
    }
    return [
        _marker("run_start", 0, run__execution_id="e"),
        _marker("dropped", 5, dropped_spans=3),
        *(lacking, declaring, chat(declaring), chat(never_arrives), chat(never_ends, more=in_open_task)),
        chat(lacking, 10, 20, (None, None)),
        chat(lacking, 30, 40, model="unheard-of"),
        chat(lacking, 50, 60, (None, None), error="Request timed out."),
        chat(lacking, 70, 80, (2000, 10)),
        chat(lacking, 90, 95, provider="acme"),
    ]


def _doubts():
    turn = task("doubts")
    searches = {"spanledger.usage.web_searches": 2}
    return [
        turn,
        Span("llm", 10, 20, {"acme.usage.prompt_tokens": 700, "acme.usage.completion_tokens": 70}, turn),
        chat(turn, 30, 40, more={"spanledger.service_tier": "unheard-of"}),
        chat(turn, 50, 60, (1000, 100), model="claude-sonnet-4-5", provider="anthropic", more=searches),
        *(chat(None, at, at + 10, (123, 45), id="chatcmpl-repeated") for at in (100, DAY_MS)),
    ]


def _dimensions():
    """One task whose calls lie on two days, in two services and two environments."""
    live, staging = ({"deployment.environment.name": name} for name in ("live", "staging"))
    turn = task("overnight", DAY_MS - 500, DAY_MS + 500, more={"user.id": "ada"}, resource=live)
    node = {"traceloop.association.properties.langgraph_node": "planner"}
    return [
        turn,
        chat(turn, DAY_MS - 400, DAY_MS - 300, (500, 50), model="gpt-5-mini-2025-08-07", more=node, resource=live),
        chat(turn, DAY_MS + 100, DAY_MS + 200, (600, 60), resource={"service.name": "worker", **staging}),
    ]


def _conversation(session, mode):
    declared = {"spanledger.tool_invocation_mode": mode}
    first, second = (task(None, at, at + 500, session=session, more=declared) for at in (2000, 3000))
    delegation = tool(second, 3100, 3400, "delegate", id="call_2")
    scout = agent(delegation, 3110, 3390, "scout")
    frame = _marker(
        "subagent",
        2200,
        session__id=session,
        subagent__task_id=first.attributes["spanledger.task.id"],
        subagent__tool_call_id="call_9",
        subagent__total_tokens=900,
        subagent__tool_status="completed",
    )
    return [
        *(first, second, delegation, scout, frame, chat(scout, 3120, 3300, (250, 25))),
        chat(first, 2010, 2100, more={"spanledger.metric_key": "k1", "spanledger.first_text_ms": 12}),
        chat(first, 2110, 2150, (60, 6), more={"spanledger.call_kind": "argument_fallback"}),
        chat(second, 3010, 3050, more={"spanledger.metric_key": "k1"}),
        chat(second, 3060, 3090, (200, 20), more={"spanledger.event.id": "e1"}),
        chat(second, 3410, 3420, (200, 20), more={"spanledger.cache_hit": True}),
    ]
