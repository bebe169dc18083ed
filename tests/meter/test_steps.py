"""A tool loop on a plain SDK has its steps and its tool spans, from the requests alone."""

import base64
import json
from itertools import zip_longest

import httpx
import pytest
from opentelemetry import trace

from spanledger.instrumentation import instrument, model_call, run, task, tool_call
from tests.support.clients import anthropic_at, openai_at
from tests.support.tool_loops import ANSWERS, LOOPS, QUESTION, RESULTS, SYSTEM, Says, chat_answer, chat_loop
from tests.support.wire import refusal, whole

each_loop = pytest.mark.parametrize("name", LOOPS)
each_form = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])

SCRIPT = (
    Says("Let me look.", ("stock", "price"), input=1000, output=100),
    Says("", ("stock",), input=1500, output=50),
    Says("Twelve confidential tins.", input=1750, output=20),
)
ROLES = ["system", "human", "ai", "tool", "tool", "ai", "tool", "ai"]


def play(name, wire, streamed, script=SCRIPT, **options):
    api, loop = LOOPS[name]
    wire.add(*(ANSWERS[api](said, streamed) for said in script))
    list(loop(wire.url, streamed, **options))


def detail_of(tracing, seen):
    return tracing.ledger.task(seen.row.task_id)


def roles_of(detail):
    return [step.role for step in detail.steps]


def tool_spans(spans):
    return [span for span in spans if span.attributes.get("gen_ai.operation.name") == "execute_tool"]


def as_sent(name, result):
    return json.dumps({"result": result}) if name == "gemini" else result


@pytest.fixture
def without_content(tracing):
    instrument(content=False)
    yield
    instrument(content=True)


@each_form
@each_loop
def test_a_loop_has_its_steps_and_each_tool_is_a_child_of_the_call_that_asked(name, streamed, wire, recording, tracing):
    with recording() as seen:
        play(name, wire, streamed)
    detail = detail_of(tracing, seen)
    assert (roles_of(detail), seen.flags, seen.summary.tool_call_count) == (ROLES, {}, 3)
    said, tools = ([step for step in detail.steps if (step.role == "tool") == wanted] for wanted in (False, True))
    assert [step.content or "" for step in said] == [SYSTEM, QUESTION, *(one.text for one in SCRIPT)]
    names = ["stock", "price", "stock"]
    assert [(step.name, step.content_preview) for step in tools] == [(n, as_sent(name, RESULTS[n])) for n in names]
    asked = [call for step in said[2:] for call in step.tool_calls]
    assert [(call["name"], call["arguments"]) for call in asked] == [(n, {"item": "confidential tea"}) for n in names]
    assert [step.tool_call_id for step in tools] == [call["id"] for call in asked]

    by_id = {span.context.span_id: span for span in seen.spans}
    spans = tool_spans(seen.spans)
    assert [span.attributes["gen_ai.tool.name"] for span in spans] == names
    if name != "anthropic, async":  # the SDK's runner has spans of its own for the tools
        assert [span.name for span in spans] == [f"execute_tool {one}" for one in names]
        parents = [by_id[span.parent.span_id].attributes for span in spans]
        assert [one["gen_ai.usage.input_tokens"] for one in parents] == [1000, 1000, 1500]
        assert [call.inferred for call in detail.calls if call.type == "tool"] == [True] * 3
    assert "confidential" not in repr([dict(span.attributes) for span in seen.spans])

    # The first two results added 400 tokens, and were sent twice. The third added 200.
    report = {one.name: one for one in tracing.ledger.tools(seen.run_id).items}
    assert sum(one.estimated_input_tokens for one in report.values()) == pytest.approx(1000, abs=1)
    assert (report["stock"].call_count, report["price"].call_count) == (2, 1)


@pytest.mark.parametrize("name", ["chat", "gemini"])
def test_without_content_the_steps_keep_their_names_ids_and_sizes(name, wire, recording, tracing, without_content):
    with recording() as seen:
        play(name, wire, True)
    detail = detail_of(tracing, seen)
    stock, price = (len(as_sent(name, result)) for result in RESULTS.values())
    sizes = [len(SYSTEM), len(QUESTION), len(SCRIPT[0].text), stock, price, None, stock, len(SCRIPT[2].text)]
    assert (roles_of(detail), [detail.step_chars.get(index) for index in range(8)]) == (ROLES, sizes)
    assert [call["name"] for call in detail.steps[2].tool_calls] == ["stock", "price"]
    assert "confidential" not in detail.model_dump_json()


@pytest.mark.parametrize("name", ["chat", "previous_response_id", "anthropic", "gemini", "bedrock"])
def test_two_agents_that_take_turns_keep_their_own_histories(name, wire, recording, tracing):
    api, loop = LOOPS[name]
    small = [Says("", ("stock",), 1000, 100), Says("", ("stock",), 1200, 100), Says("Done.", (), 1400, 10)]
    large = [Says("", ("price",), 9000, 100), Says("", ("price",), 9600, 100), Says("Done.", (), 10_200, 10)]
    wire.add(*(ANSWERS[api](said, False) for pair in zip(small, large, strict=True) for said in pair))
    with recording() as seen:
        list(zip_longest(loop(wire.url, False, "You count."), loop(wire.url, False, "You price.")))
    assert roles_of(detail_of(tracing, seen)) == [
        *["system", "human", "ai", "tool"] * 2,
        *["ai", "tool"] * 2,
        "ai",
        "ai",
    ]
    report = {one.name: one.estimated_input_tokens for one in tracing.ledger.tools(seen.run_id).items}
    assert report == {"stock": 100 + 200, "price": 500 + 1000}


def test_so_do_two_agents_that_report_their_tools(wire, recording, tracing):
    def run_tool(name):
        with tool_call(name):
            return RESULTS[name]

    script = Says("", ("stock",), 1000), Says("", ("price",), 9000), Says("Done.", (), 1200), Says("Done.", (), 9600)
    wire.add(*(chat_answer(said, False) for said in script))
    with recording() as seen:
        list(zip_longest(*(chat_loop(wire.url, False, system, run_tool) for system in ("You count.", "You price."))))
    report = {one.name: one.estimated_input_tokens for one in tracing.ledger.tools(seen.run_id).items}
    assert report == {"stock": 100, "price": 500}


def test_many_like_loops_without_ids_in_one_task_lose_no_tool(recording):
    def answer_to(request):
        said = Says("Done.") if b"functionResponse" in request.content else Says("", ("stock",))
        return httpx.Response(200, content=ANSWERS["gemini"](said, False).chunks[0])

    url = "https://generativelanguage.googleapis.com/v1beta/models/gemini-2.5-flash:generateContent"
    client, question = httpx.Client(transport=httpx.MockTransport(answer_to)), {"parts": [{"text": QUESTION}]}
    result = {"parts": [{"functionResponse": {"name": "stock", "response": {"tins": 12}}}]}
    with recording() as seen:
        asked = [client.post(url, json={"contents": [question]}).json()["candidates"][0]["content"] for _ in range(80)]
        for one in asked:
            client.post(url, json={"contents": [question, one, result]})
    assert seen.summary.tool_call_count == 80


def test_a_result_counts_even_if_the_application_adds_a_message_in_the_models_role(wire, recording, tracing):
    client, messages = openai_at(wire.url), [{"role": "user", "content": QUESTION}]
    wire.add(*(chat_answer(Says("", ("stock",)), False) for _ in range(3)))
    with recording() as seen:
        for _ in range(3):
            answer = client.chat.completions.create(model="gpt-5-mini", messages=messages).choices[0].message
            messages += [answer, {"role": "tool", "tool_call_id": answer.tool_calls[0].id, "content": "12"}]
            messages += [{"role": "assistant", "content": "Noted."}, {"role": "user", "content": "Go on."}]
    assert roles_of(detail_of(tracing, seen)) == [*["human", "ai", "tool"] * 2, "human", "ai"]


def test_a_helper_within_a_tool_is_not_taken_for_its_report(wire, recording, tracing):
    def run_tool(name):
        with tool_call("ice"):
            return RESULTS[name]

    with recording() as seen:
        play("chat", wire, False, (Says("", ("price",)), Says("Four.")), run_tool=run_tool)
    assert sorted(one.name for one in tracing.ledger.tools(seen.run_id).items) == ["ice", "price"]


@pytest.mark.parametrize(
    "messages", [[], [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]]
)
def test_a_model_call_around_a_whole_loop_keeps_the_order(messages, wire, recording, tracing):
    with recording() as seen, model_call("gpt-5-mini", messages=messages):
        play("chat", wire, False)
    steps = detail_of(tracing, seen).steps
    assert ([step.role for step in steps], steps[-1].content) == (ROLES, SCRIPT[-1].text)


@pytest.mark.parametrize("name", ["chat", "previous_response_id", "anthropic"])
def test_a_retry_repeats_no_step(name, wire, recording, tracing):
    api, loop = LOOPS[name]
    wire.add(*(answer for said in SCRIPT for answer in (refusal(429), ANSWERS[api](said, False))))
    with recording() as seen:
        list(loop(wire.url, False))
    assert (roles_of(detail_of(tracing, seen)), seen.calls, len(tool_spans(seen.spans))) == (ROLES, (3, 3), 3)


@pytest.mark.parametrize("history", ["whole", "trimmed", "stored"])
def test_what_a_user_says_again_is_a_new_step(history, wire, recording, tracing):
    client, messages, previous = openai_at(wire.url), [], None
    with recording() as seen:
        for _ in range(4):
            wire.add(ANSWERS["responses"](Says("Yes."), False))
            messages.append({"role": "user", "content": "Again?"})
            sent = {"whole": messages, "trimmed": messages[-3:], "stored": messages[-1:]}[history]
            answer = client.responses.create(model="gpt-5-mini", input=sent, previous_response_id=previous)
            previous = answer.id if history == "stored" else None
            messages.append({"role": "assistant", "content": "Yes."})
    assert roles_of(detail_of(tracing, seen)) == ["human", "ai"] * 4


@pytest.mark.parametrize("beside", [[], [{"type": "tool_reference", "tool_name": "read"}]])
def test_pictures_are_named_and_never_kept_and_a_tools_error_is_one(beside, wire, recording, tracing):
    data = base64.b64encode(b"picture" * 10_000).decode()
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    messages = [{"role": "user", "content": [picture, {"type": "text", "text": "What is this?"}]}]
    wire.add(ANSWERS["anthropic"](Says("", ("zoom", "read")), False), ANSWERS["anthropic"](Says("Tea."), False))
    with recording() as seen:
        ask = anthropic_at(wire.url).messages.create
        zoom, read = (answer := ask(model="claude-haiku-4-5", max_tokens=99, messages=messages)).content
        results = [
            {"type": "tool_result", "tool_use_id": read.id, "content": "No text.", "is_error": True},
            {"type": "tool_result", "tool_use_id": zoom.id, "content": [picture, *beside]},
        ]
        messages += [{"role": "assistant", "content": answer.content}, {"role": "user", "content": results}]
        ask(model="claude-haiku-4-5", max_tokens=99, messages=[*messages, {"role": "assistant", "content": "It is"}])
    steps = detail_of(tracing, seen).steps
    assert (steps[0].content, steps[2].content_preview) == ("[image]What is this?", "No text.")
    assert ("[blob]" if beside else "[image]") in steps[3].content_preview
    assert data[:20] not in steps[3].content_preview
    assert {one.name: one.error_count for one in tracing.ledger.tools(seen.run_id).items} == {"zoom": 0, "read": 1}
    assert seen.row.status == "completed"


@pytest.mark.parametrize("name", ["chat", "previous_response_id", "gemini"])
@pytest.mark.parametrize("reported", [("stock",), ("stock", "price")])
@pytest.mark.parametrize("options", [{}, {"tool_call_id": "made-up"}], ids=["no id", "another id"])
def test_a_tool_that_the_application_reports_is_there_once(name, reported, options, wire, recording, tracing):
    def run_tool(tool):
        if tool in reported:
            with tool_call(tool, **options):
                pass
        return RESULTS[tool]

    with recording() as seen:
        play(name, wire, False, run_tool=run_tool)
    detail = detail_of(tracing, seen)
    assert (roles_of(detail), seen.summary.tool_call_count, len(tool_spans(seen.spans))) == (ROLES, 3, 3)
    previews = [(step.name, step.content_preview) for step in detail.steps if step.role == "tool"]
    assert sorted(previews) == [(one, as_sent(name, RESULTS[one])) for one in ("price", "stock", "stock")]
    assert sum(one.estimated_input_tokens for one in tracing.ledger.tools(seen.run_id).items) == pytest.approx(
        1000, 1e-2
    )


def test_a_tool_that_is_reported_too_late_is_still_one_call(wire, recording, exported):
    with recording() as seen:
        play("chat", wire, False)
        for span in tool_spans(exported.get_finished_spans()):
            attributes = {name: span.attributes[name] for name in ("gen_ai.operation.name", "gen_ai.tool.name")}
            late = trace.get_tracer("late").start_span("tool", attributes=attributes, start_time=span.start_time + 10)
            late.end(span.end_time - 10)
    assert (seen.summary.tool_call_count, seen.flags) == (3, {})


def test_the_tool_is_a_child_of_a_model_call_around_the_request(wire, recording, tracing):
    wire.add(*(chat_answer(said, False) for said in SCRIPT))
    with recording() as seen:
        loop = chat_loop(wire.url, False)
        for said in SCRIPT:
            with model_call("gpt-5-mini") as call:
                next(loop, None)
                call.usage(input_tokens=said.input, output_tokens=said.output)
    parents = {span.context.span_id for span in seen.spans if "gen_ai.usage.input_tokens" in span.attributes}
    assert [span.parent.span_id in parents for span in tool_spans(seen.spans)] == [True] * 3
    assert roles_of(detail_of(tracing, seen)) == ROLES


def test_a_result_that_comes_in_a_later_task_counts_once_for_the_task_that_asked(wire, tracing, exported):
    wire.add(*(chat_answer(said, False) for said in SCRIPT[1:]))
    with run("approval"):
        loop = chat_loop(wire.url, False)
        for customer in ("asks", "approves"):
            with task(tags={"customer": customer}):
                next(loop, None)
    assert tracing.flush()
    rows = tracing.ledger.run_usage("approval").items
    assert [(row.tags["customer"], row.tool_call_count) for row in rows] == [("asks", 1), ("approves", 0)]
    assert roles_of(tracing.ledger.task(rows[1].task_id)) == ["system", "tool", "ai"]
    (span,) = tool_spans(exported.get_finished_spans())
    assert {"asks", "approves"}.isdisjoint(span.attributes.values())  # which would bring back a task that was pruned


@pytest.mark.parametrize("name", ["chat", "gemini"])
def test_without_a_task_the_tools_still_count(name, wire, tracing):
    with run(f"no-task-{name}"):
        play(name, wire, False)
    assert tracing.flush()
    summary = tracing.ledger.run_summary(f"no-task-{name}")
    assert (summary.tool_call_count, summary.llm_step_count, summary.complete) == (3, 3, True)


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": "text"},
        {"messages": [None, 7, [], {"role": 3}, {"role": "tool", "content": {"a": None}, "tool_call_id": {}}]},
        {"messages": [{"role": "user", "content": [None, {"type": {}}, {"toolResult": 1}, {"text": 5}]}], "system": 1},
        {"messages": [{"role": "user", "content": "half a pair \ud83d"}], "tools": {}, "max_tokens": "many"},
        {"messages": [{"role": "assistant", "tool_calls": [1, {"function": 2}]}, {"parts": 3}], "conversation": [1]},
        {"messages": [{"role": "user", "content": "deep", "x": json.loads("[" * 400 + "]" * 400)}]},
    ],
)
def test_a_request_that_cannot_be_read_is_counted_all_the_same(fields, wire, recording):
    odd = {"choices": [{"message": {"content": [1], "tool_calls": [{"id": {}, "function": "f"}]}}]}
    wire.add(whole({"model": "gpt-5-mini", "usage": {"prompt_tokens": 1000, "completion_tokens": 100}, **odd}))
    with recording() as seen:
        httpx.post(f"{wire.url}/v1/chat/completions", content=json.dumps({"model": "gpt-5-mini", **fields}))
    assert (seen.cost, seen.calls, seen.flags) == ((1000 * 0.25 + 100 * 2) / 1e6, (1, 0), {})
