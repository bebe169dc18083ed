"""Requests in flight hold their probable cost, and those that no longer fit wait for them."""

import asyncio
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import anthropic
import httpx2
import openai
import pytest
import trio

from spanledger.instrumentation import BudgetExceeded, instrument, run, task
from spanledger.instrumentation._budgets import holds
from tests.support import answers
from tests.support.agents import model_for
from tests.support.clients import (
    CLAUDE,
    GPT,
    GPT_STREAM,
    anthropic_at,
    async_bedrock_at,
    bedrock_at,
    gemini_at,
    openai_at,
)
from tests.support.server import eventually
from tests.support.wire import Answer, refusal, whole

CALLS = 200
LONG_TEXT = "Twelve boxes of oolong were sold in the shop. " * 175  # about 2,000 tokens
LONG = [{"role": "user", "content": LONG_TEXT}]
COST = (2000 * 0.25 + 500 * 2) / 1e6  # of gpt-5-mini, with nothing cached
UNCACHED = {"prompt_tokens_details": {"cached_tokens": 0}}
NOVA = {"modelId": "amazon.nova-pro-v1:0", "messages": [{"role": "user", "content": [{"text": LONG_TEXT}]}]}


@pytest.fixture(autouse=True)
def without_a_database(exported):
    tracing = instrument(database=None)
    yield
    tracing.shutdown()
    assert not holds._queues


def slowly(make):
    return lambda request: (time.sleep(0.05), make(request))[1]


def chat_or_stream(request):
    body = answers.chat(usage=UNCACHED)
    return answers.chat_stream(body) if json.loads(request.body).get("stream") else whole(body)


def stops_in(outcomes):
    """Any other error would be a stop that a library has wrapped."""
    errors = [one for one in outcomes if isinstance(one, BaseException)]
    assert {type(one) for one in errors} <= {BudgetExceeded}
    return len(errors)


def in_threads(ask, count=CALLS):
    with ThreadPoolExecutor(count) as pool:
        return stops_in([one.exception() for one in [pool.submit(ask) for _ in range(count)]])


def gathered(open_client, ask, count=CALLS):
    async def main():
        async with open_client() as client:
            return await asyncio.gather(*(ask(client) for _ in range(count)), return_exceptions=True)

    return stops_in(asyncio.run(main()))


async def read_a_stream(client):
    return [chunk async for chunk in await client.chat.completions.create(**{**GPT_STREAM, "messages": LONG})]


def ask_gpt(client):
    return client.chat.completions.create(model="gpt-5-mini", messages=LONG)


def async_openai(url, **options):
    return lambda: openai_at(url, openai.AsyncOpenAI, **options)


def small_pool():
    return httpx2.AsyncClient(limits=httpx2.Limits(max_connections=5))


def on_trio(url):
    async def ask(client):
        try:
            await ask_gpt(client)
        except BudgetExceeded as stop:
            stops.append(stop)

    async def main():
        async with async_openai(url)() as client, trio.open_nursery() as nursery:
            for _ in range(CALLS):
                nursery.start_soon(ask, client)

    stops = []
    trio.run(main)
    return len(stops)


def threads_of(client, ask):
    return in_threads(lambda: ask(client))


def slow(way):
    return pytest.param(way, marks=pytest.mark.programs)


GPT_WAYS = {
    "threads": lambda url: threads_of(openai_at(url), ask_gpt),
    "asyncio": lambda url: gathered(async_openai(url, max_retries=2), ask_gpt),
    "streams in threads": lambda url: threads_of(
        openai_at(url), lambda client: list(client.chat.completions.create(**{**GPT_STREAM, "messages": LONG}))
    ),
    "streams in asyncio": lambda url: gathered(async_openai(url), read_a_stream),
    "a pool of five": lambda url: gathered(async_openai(url, http_client=small_pool()), ask_gpt),
    "aiohttp": lambda url: gathered(lambda: async_openai(url, http_client=openai.DefaultAioHttpClient())(), ask_gpt),
    "trio": on_trio,
}


@pytest.mark.parametrize("limit", [{"max_cost": 10 * COST}, {"max_tokens": 25_000}], ids=["cost", "tokens"])
@pytest.mark.parametrize("way", ["threads", "asyncio", *map(slow, list(GPT_WAYS)[2:])])
def test_a_budget_of_ten_calls_sends_ten_to_twelve_of_two_hundred(way, limit, wire):
    wire.answer_to = slowly(chat_or_stream)
    with task(**limit):
        stopped = GPT_WAYS[way](wire.url)
    assert 10 <= len(wire.requests) <= 12
    assert stopped == CALLS - len(wire.requests)


def through_langchain(wire):
    model = model_for("openai", wire, max_retries=2)
    return stops_in(asyncio.run(model.abatch([LONG_TEXT] * CALLS, return_exceptions=True)))


def ask_claude(client):
    return client.messages.create(**{**CLAUDE, "messages": LONG})


OTHER_SDKS = {
    "anthropic": (answers.message, lambda wire: threads_of(anthropic_at(wire.url, max_retries=2), ask_claude)),
    "anthropic async": (
        answers.message,
        lambda wire: gathered(lambda: anthropic_at(wire.url, anthropic.AsyncAnthropic), ask_claude),
    ),
    "boto3": (
        answers.converse,
        lambda wire: threads_of(bedrock_at(wire.url, attempts=3), lambda client: client.converse(**NOVA)),
    ),
    "aiobotocore": (
        answers.converse,
        lambda wire: gathered(lambda: async_bedrock_at(wire.url), lambda client: client.converse(**NOVA)),
    ),
    "gemini": (
        answers.gemini,
        lambda wire: threads_of(
            gemini_at(wire.url),
            lambda client: client.models.generate_content(model="gemini-2.5-flash", contents=LONG_TEXT),
        ),
    ),
    "langchain": (answers.chat, through_langchain),
}


@pytest.mark.programs
@pytest.mark.parametrize("sdk", OTHER_SDKS)
def test_a_stop_after_a_wait_comes_unwrapped_through_each_sdk(sdk, wire):
    body, ask = OTHER_SDKS[sdk]
    wire.answer_to = slowly(lambda _: whole(body()))
    with task(max_tokens=25_000):
        stopped = ask(wire)
    assert 10 <= len(wire.requests) <= 12
    assert stopped == CALLS - len(wire.requests)


@pytest.mark.parametrize(("earlier_limit", "earlier_calls"), [(5, 6), (8000, 1)])
def test_short_answers_before_do_not_shrink_the_holds(earlier_limit, earlier_calls, wire):
    def answer(output):
        return lambda _: whole(answers.chat(usage={"prompt_tokens": 10, "completion_tokens": output, **UNCACHED}))

    wire.answer_to = answer(5)
    for _ in range(earlier_calls):
        openai_at(wire.url).chat.completions.create(**GPT, max_completion_tokens=earlier_limit)
    wire.answer_to = slowly(answer(8000))
    with task(max_tokens=80_100):
        gathered(
            async_openai(wire.url), lambda client: client.chat.completions.create(**GPT, max_completion_tokens=8000), 50
        )
    assert 10 <= len(wire.requests) - earlier_calls <= 12


def test_a_high_limit_that_answers_never_come_near_makes_nobody_wait(wire):
    def ask(client):
        return client.chat.completions.create(**GPT, max_completion_tokens=100_000)

    wire.answer_to = chat_or_stream
    for _ in range(4):
        ask(openai_at(wire.url))
    all_are_sent = threading.Barrier(20, timeout=10)
    wire.answer_to = lambda request: (all_are_sent.wait(), chat_or_stream(request))[1]
    with task(max_tokens=100_000):
        assert gathered(async_openai(wire.url), ask, 20) == 0


@pytest.mark.programs
def test_waves_that_together_outlast_the_longest_wait_keep_to_the_budget(wire, monkeypatch):
    monkeypatch.setattr(holds, "LONGEST_WAIT_S", 2)
    wire.answer_to = lambda request: (time.sleep(0.7), chat_or_stream(request))[1]
    with task(max_tokens=25_000):  # the first four go one by one, since each holds its limit
        gathered(
            async_openai(wire.url),
            lambda client: client.chat.completions.create(**GPT, max_completion_tokens=50_000),
            40,
        )
    assert 10 <= len(wire.requests) <= 12


def test_a_request_that_waits_goes_before_a_later_one(wire):
    async def ask(client, name, times):
        for _ in range(times):
            await client.chat.completions.create(**GPT, user=name, max_completion_tokens=100_000)

    async def main():
        async with async_openai(wire.url)() as client:
            await asyncio.gather(ask(client, "busy", 3), ask(client, "other", 1))

    wire.answer_to = slowly(chat_or_stream)
    with task(max_tokens=50_000):
        asyncio.run(main())
    assert [json.loads(one.body)["user"] for one in wire.requests].index("other") <= 1


def test_requests_that_cannot_be_measured_hold_what_the_last_cost(wire):
    async def transcribe(client):
        await client.audio.transcriptions.create(model="whisper-1", file=("a.mp3", b"sound"))

    wire.answer_to = slowly(lambda _: whole({"text": "Oolong", "usage": {"type": "duration", "seconds": 60}}))
    with task(max_cost=0.06):  # at $0.006 a minute
        assert gathered(async_openai(wire.url), transcribe, 40) == 30


def test_speech_holds_the_price_of_its_text(wire):
    async def speak(client):
        await client.audio.speech.create(model="tts-1", voice="alloy", input="x" * 1000)

    wire.answer_to = slowly(lambda _: Answer([b"sound"], "audio/mpeg"))
    with task(max_cost=0.15):  # at $15 for a million characters
        assert gathered(async_openai(wire.url), speak, 40) == 30


def test_an_ample_budget_makes_nobody_wait(wire):
    all_are_sent = threading.Barrier(20, timeout=10)
    wire.answer_to = lambda request: (all_are_sent.wait(), chat_or_stream(request))[1]
    with task(max_cost=1):
        assert gathered(async_openai(wire.url), ask_gpt, 20) == 0


def test_holds_stop_nothing_that_the_budget_can_pay_for(wire):
    """Each holds its limit of 100,000 tokens at first, and half of them are refused and cost nothing."""
    wire.add(*[refusal(400), whole(answers.chat())] * 10)

    async def ask(client):
        with suppress(openai.BadRequestError):
            await client.chat.completions.create(**GPT, max_completion_tokens=100_000)

    with task(max_tokens=25_001) as current:
        assert gathered(async_openai(wire.url), ask, 20) == 0
    assert current.total_tokens == 25_000


@pytest.fixture
def held_back(wire):
    """The first answer comes only once this event is set."""
    go_on = threading.Event()
    first = whole(answers.chat())
    first.chunks = [go_on, *first.chunks]
    wire.add(first, whole(answers.chat()), whole(answers.chat()))
    yield go_on
    go_on.set()


def test_a_wait_leaves_the_loop_free_and_can_be_cancelled(wire, held_back):
    async def main():
        async with async_openai(wire.url)() as client:
            first, cancelled, last = (asyncio.create_task(ask_gpt(client)) for _ in range(3))
            while not wire.requests or sum(map(len, holds._queues.values())) < 2:
                await asyncio.sleep(0.01)
            cancelled.cancel()
            held_back.set()
            return await asyncio.gather(first, cancelled, last, return_exceptions=True)

    with task(max_tokens=2501):
        outcomes = asyncio.run(main())
    assert [type(one).__name__ for one in outcomes] == ["ChatCompletion", "CancelledError", "ChatCompletion"]
    assert len(wire.requests) == 2


def test_after_the_longest_wait_a_request_is_judged_by_what_was_spent(wire, held_back, monkeypatch):
    monkeypatch.setattr(holds, "LONGEST_WAIT_S", 0.1)
    client = openai_at(wire.url)
    with task(max_tokens=1), ThreadPoolExecutor(1) as pool:
        first = pool.submit(ask_gpt, client)
        eventually(lambda: wire.requests)
        assert ask_gpt(client).usage
        assert not first.done()
        held_back.set()


@pytest.fixture
def never_waits(monkeypatch):
    monkeypatch.setattr(holds._Waiter, "__init__", lambda *_: pytest.fail("a request waited"))


def test_a_call_made_while_the_same_thread_reads_a_stream(wire, never_waits):
    wire.answer_to, client = chat_or_stream, openai_at(wire.url)
    with task(max_tokens=1500), client.chat.completions.create(**GPT_STREAM) as stream:
        next(stream)
        assert ask_gpt(client).usage


def test_the_same_under_an_sdk_that_gives_each_request_a_trace(wire, never_waits):
    wire.add(answers.message_stream(), whole(answers.message()))
    client = anthropic_at(wire.url)
    with run("r", max_tokens=1000), client.messages.stream(**CLAUDE) as stream:
        next(stream.text_stream)
        assert client.messages.create(**CLAUDE).usage


def test_a_blocking_call_on_the_loops_thread_does_not_wait_for_that_loop(wire, held_back, never_waits):
    async def main():
        async with async_openai(wire.url)() as client:
            first = asyncio.create_task(ask_gpt(client))
            while not wire.requests:
                await asyncio.sleep(0.01)
            assert ask_gpt(openai_at(wire.url)).usage
            held_back.set()
            await first

    with task(max_tokens=1):
        asyncio.run(main())


def test_a_call_that_a_streams_reader_awaits_on_another_thread(wire, monkeypatch):
    monkeypatch.setattr(holds, "UNREAD_AFTER_S", 0.05)
    wire.answer_to, client = chat_or_stream, openai_at(wire.url)
    with task(max_tokens=1500), ThreadPoolExecutor(1) as pool, client.chat.completions.create(**GPT_STREAM) as stream:
        next(stream)
        assert pool.submit(ask_gpt, client).result(timeout=holds.LONGEST_WAIT_S / 2).usage


@pytest.mark.parametrize("client", ["httpx", "urllib3"])
def test_a_stream_whose_model_is_silent_for_long_keeps_its_hold(client, wire, monkeypatch):
    monkeypatch.setattr(holds, "UNREAD_AFTER_S", 0.2)
    gpt, nova, speaks = openai_at(wire.url), bedrock_at(wire.url), threading.Event()
    answer, read = {
        "httpx": (answers.chat_stream(), lambda: list(gpt.chat.completions.create(**GPT_STREAM))),
        "urllib3": (answers.converse_stream(), lambda: list(nova.converse_stream(**NOVA)["stream"])),
    }[client]
    answer.chunks.insert(1, speaks)
    wire.add(answer)
    with task(max_tokens=1500), ThreadPoolExecutor(1) as pool:
        pool.submit(read)
        eventually(lambda: wire.requests)
        threading.Timer(0.7, speaks.set).start()
        with pytest.raises(BudgetExceeded):
            ask_gpt(gpt)
    assert len(wire.requests) == 1


def test_an_error_while_a_stop_is_handled_stays_that_error(wire):
    wire.add(refusal(500), refusal(400))
    try:
        with task(max_cost=0):
            ask_gpt(openai_at(wire.url))
    except BudgetExceeded:
        with pytest.raises(openai.BadRequestError):
            ask_gpt(openai_at(wire.url, max_retries=1))
    assert len(wire.requests) == 2
