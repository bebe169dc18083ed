"""A call without usage has an estimate, which the ledger shows beside its cost and which budgets charge.

The scripted bill has a token for each word, and some more for each request.
"""

import json
import threading
from contextlib import suppress
from functools import partial

import httpx
import openai
import pytest

from spanledger.instrumentation import BudgetExceeded, model_call
from spanledger.instrumentation._requests.exchange import forget_exchanges
from tests.support import answers
from tests.support.clients import anthropic_at, openai_at
from tests.support.tool_loops import ANSWERS, Says
from tests.support.wire import SILENCE, Answer, refusal, whole

GPT_IN, GPT_CACHED, GPT_OUT = 0.25e-6, 0.025e-6, 2e-6
FRAME = 7


@pytest.fixture(autouse=True)
def a_new_process():
    forget_exchanges()


def words(count):
    return " ".join(("tea", "harvest", "in", "Darjeeling")[index % 4] for index in range(count))


def asking(count):
    return [{"role": "user", "content": words(count)}]


def ask(wire, messages, **options):
    with suppress(openai.APITimeoutError):
        return openai_at(wire.url).chat.completions.create(model="gpt-5-mini", messages=messages, **options)


def time_out(wire, messages, **options):
    wire.add(SILENCE)
    ask(wire, messages, timeout=0.05, **options)


def answer_some(wire, output=300):
    for count in (500, 3000, 1200):
        wire.add(ANSWERS["chat"](Says(words(output), (), count + FRAME, output), False))
        ask(wire, asking(count))


def about(dollars):
    return pytest.approx(dollars, rel=0.05)


@pytest.mark.parametrize(("limit", "output"), [({}, 300), ({"max_completion_tokens": 50}, 50), ({"n": 8}, 2400)])
def test_a_timeout_cost_its_input_and_a_usual_answer(limit, output, wire, recording):
    answer_some(wire)
    with recording() as seen:
        time_out(wire, asking(8000), **limit)
    assert (seen.flags, seen.summary.estimated_cost_usd, seen.task.cost_usd) == ({"cut_off_calls": 1}, None, 0)
    assert seen.summary.missing_cost_usd == about(8007 * GPT_IN + output * GPT_OUT)
    assert seen.task.missing_cost_usd == pytest.approx(seen.summary.missing_cost_usd)


def test_the_first_call_of_a_process_has_a_rough_size(wire, recording):
    with recording() as seen:
        time_out(wire, asking(8000), max_completion_tokens=1)
    assert seen.summary.missing_cost_usd == pytest.approx(8007 * GPT_IN, rel=0.2)


def test_a_stream_without_usage_cost_what_it_streamed(wire, recording):
    answer_some(wire)
    stream = ANSWERS["chat"](Says(words(2000)), True)
    wire.add(Answer(stream.chunks[:-2] + stream.chunks[-1:], stream.content_type))
    with recording() as seen:
        list(ask(wire, asking(1000), stream=True))
    assert (seen.flags, seen.summary.missing_cost_usd) == (
        {"calls_without_usage": 1},
        about(1007 * GPT_IN + 2000 * GPT_OUT),
    )


@pytest.mark.parametrize(
    ("api", "path", "body", "rates", "output"),
    [
        ("chat", "/v1/chat/completions", {"model": "gpt-5-mini"}, (0.25, 2), 100),
        ("responses", "/v1/responses", {"model": "gpt-5-mini"}, (0.25, 2), 100),
        ("anthropic", "/v1/messages", {"model": "claude-haiku-4-5"}, (1, 5), 100),
        ("gemini", "/v1beta/models/gemini-2.5-flash:streamGenerateContent", {}, (0.3, 2.5), 200),
        ("bedrock", "/model/amazon.nova-pro-v1:0/converse-stream", {}, (0.8, 3.2), 200),
    ],
)
def test_a_stream_that_breaks_half_way_cost_that_half_unless_the_seller_goes_on(
    api, path, body, rates, output, wire, recording
):
    def send(count, *, breaks):
        answer = ANSWERS[api](Says(words(200), (), count + FRAME, 200), True)
        first_half = next(at for at, chunk in enumerate(answer.chunks) if b"harvest" in chunk)
        wire.add(Answer(answer.chunks[: first_half + 1], answer.content_type, breaks_off=True) if breaks else answer)
        field = {"responses": "input", "gemini": "contents"}.get(api, "messages")
        messages = [{"parts": [{"text": words(count)}]}] if api == "gemini" else asking(count)
        with suppress(httpx.RemoteProtocolError):
            httpx.post(wire.url + path, json={**body, field: messages, "stream": True})

    for count in (500, 3000):
        send(count, breaks=False)
    with recording() as seen:
        send(1000, breaks=True)
    probable = (seen.summary.estimated_cost_usd or 0) + seen.summary.missing_cost_usd
    assert (seen.flags, probable) == ({"cut_off_calls": 1}, about((1007 * rates[0] + output * rates[1]) / 1e6))


def test_an_agents_history_is_priced_as_cached_if_it_was_before(wire, recording):
    messages, earlier = [], 0
    for _ in range(3):
        messages += asking(4000)
        tokens = earlier + 4010
        usage = {"prompt_tokens": tokens, "completion_tokens": 10, "prompt_tokens_details": {"cached_tokens": earlier}}
        wire.add(whole(answers.chat() | {"usage": usage}))
        messages.append(ask(wire, messages).choices[0].message)
        earlier = tokens
    with recording() as seen:
        time_out(wire, [*messages, *asking(400)])
    assert seen.summary.missing_cost_usd == about(earlier * GPT_CACHED + 410 * GPT_IN + 10 * GPT_OUT)


@pytest.mark.parametrize("is_known", [True, False])
def test_stored_history_has_a_size_only_in_the_process_that_saw_it(is_known, wire, recording):
    client = openai_at(wire.url)
    wire.add(ANSWERS["responses"](Says("Yes.", (), 5007, 100), False), SILENCE)
    first = client.responses.create(model="gpt-5-mini", input=words(5000))
    with recording() as seen, suppress(openai.APITimeoutError):
        previous = first.id if is_known else "resp_from_elsewhere"
        client.responses.create(model="gpt-5-mini", input=words(1000), previous_response_id=previous, timeout=0.05)
    assert seen.summary.missing_cost_usd == (about(6107 * GPT_IN + 100 * GPT_OUT) if is_known else None)
    assert seen.task.missing_cost_usd > 900 * GPT_IN


@pytest.mark.parametrize(
    ("part", "has_a_size"),
    [
        ({"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 400_000}}, True),
        ({"type": "file", "file": {"file_id": "file-1"}}, False),
    ],
)
def test_a_picture_counts_as_one_and_a_document_has_no_size(part, has_a_size, wire, recording):
    with recording() as seen:
        time_out(wire, [{"role": "user", "content": [part]}], max_completion_tokens=1)
    missing = seen.summary.missing_cost_usd
    assert 85 * GPT_IN < missing < 2500 * GPT_IN if has_a_size else missing is None


def test_texts_to_embed_have_a_size(wire, recording):
    embed = openai_at(wire.url).embeddings.create
    wire.add(whole(answers.embeddings()), SILENCE)
    embed(model="text-embedding-3-small", input=[words(2500)] * 2)
    with recording() as seen, suppress(openai.APITimeoutError):
        embed(model="text-embedding-3-small", input=[words(2500)] * 8, timeout=0.05)
    assert seen.summary.missing_cost_usd == about(20_000 * 0.02e-6)


def test_a_refused_request_misses_nothing(wire, recording):
    wire.add(refusal(429))
    with recording() as seen, suppress(openai.RateLimitError):
        ask(wire, asking(8000))
    assert (seen.summary.missing_cost_usd, seen.task.missing_cost_usd) == (0, 0)


@pytest.mark.parametrize("api", ["chat", "responses"])
@pytest.mark.parametrize("limit", [{"max_cost": 10 * 4007 * GPT_IN}, {"max_tokens": 10 * 4007}])
def test_a_client_that_presses_stop_after_the_first_chunk_uses_up_its_budget(api, limit, wire, recording):
    def press_stop():
        for _ in range(45):
            with create(model="gpt-5-mini", stream=True) as chunks:
                next(chunks)

    answer_some(wire)
    client, stream, never = openai_at(wire.url), ANSWERS[api](Says("Yes."), True), threading.Event()
    create = partial(client.responses.create, input=asking(4000))
    create = partial(client.chat.completions.create, messages=asking(4000)) if api == "chat" else create
    wire.answer_to = lambda _: Answer([*stream.chunks[:2], never], stream.content_type)
    with pytest.raises(BudgetExceeded, match="includes an estimate"), recording(**limit) as seen:
        press_stop()
    never.set()
    assert seen.flags["cut_off_calls"] in (10, 11)


def test_streams_that_are_left_open_use_it_up_too(wire, recording):
    def leave_open():
        for _ in range(45):
            left.append(chunks := ask(wire, asking(4000), stream=True))
            next(chunks)

    answer_some(wire)
    left, wire.answer_to = [], lambda _: ANSWERS["chat"](Says("Yes.", (), 4007, 2), True)
    with recording(max_tokens=10 * 4007) as seen:
        with pytest.raises(BudgetExceeded):
            leave_open()
        for chunks in left:
            list(chunks)
    assert len(left) in (10, 11)
    assert (seen.task.total_tokens, seen.task.missing_cost_usd) == (len(left) * 4009, 0)


@pytest.mark.parametrize(("effort", "output"), [("high", 5000), ("none", 100)])
def test_hidden_reasoning_is_that_of_calls_with_the_same_effort(effort, output, wire, recording):
    for count in (500, 3000):
        wire.add(ANSWERS["chat"](Says(words(100), (), count + FRAME, 5000), False))
        ask(wire, asking(count), reasoning_effort="high")
    stream = ANSWERS["chat"](Says(words(100)), True)
    wire.add(Answer(stream.chunks[:-2] + stream.chunks[-1:], stream.content_type))
    with recording() as seen:
        list(ask(wire, asking(1000), stream=True, reasoning_effort=effort))
    assert seen.summary.missing_cost_usd == about(1007 * GPT_IN + output * GPT_OUT)


def test_a_remote_servers_tools_are_not_learnt_as_text(wire, recording):
    answer_some(wire)
    tools = [{"type": "mcp", "server_label": "shop", "server_url": "https://mcp.example"}]
    for _ in range(10):
        wire.add(ANSWERS["responses"](Says(words(300), (), 3000, 300), False))
        openai_at(wire.url).responses.create(model="gpt-5-mini", input="Any tea?", tools=tools)
    with recording() as seen:
        time_out(wire, asking(8000))
    assert seen.summary.missing_cost_usd == about(8007 * GPT_IN + 300 * GPT_OUT)


def test_anthropics_input_is_known_from_its_first_event(wire, recording):
    stream, never = answers.message_stream(), threading.Event()
    wire.add(Answer([stream.chunks[0], never], stream.content_type))
    request = {"model": "claude-haiku-4-5", "max_tokens": 99, "messages": asking(50_000)}
    with recording() as seen, anthropic_at(wire.url).messages.create(**request, stream=True) as chunks:
        next(chunks)
    never.set()
    assert seen.cost == (1000 * 1 + 1000 * 0.1 + 5) / 1e6
    assert 0 < seen.summary.missing_cost_usd < 10 * 5e-6


@pytest.mark.parametrize("encloses", [True, False])
def test_usage_that_the_application_gives_takes_the_estimates_place(encloses, wire, recording):
    def stream():
        wire.add(answers.chat_stream(with_usage=False))
        return [json.loads(chunk.to_json()) for chunk in ask(wire, asking(4000), stream=True)][-1]

    with recording() as seen:
        last = None if encloses else stream()
        with model_call("gpt-5-mini") as call:
            call.response(id=(last or stream())["id"])
            call.usage(input_tokens=4007, output_tokens=20, cached_input_tokens=0)
    assert (seen.cost, seen.calls, seen.flags) == (4007 * GPT_IN + 20 * GPT_OUT, (1, 0), {})
    assert (seen.task.cost_usd, seen.task.missing_cost_usd, seen.summary.missing_cost_usd) == (seen.cost, 0, 0)
