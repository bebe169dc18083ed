"""Transports, middlewares and retries may read an answer or ask again. Each try counts, whoever reads it."""

import asyncio
import gzip
import io
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import httpx
import httpx2
import pytest
import requests
import urllib3
from requests.adapters import HTTPAdapter

from spanledger.instrumentation import BudgetExceeded
from tests.support import answers
from tests.support.answers import GPT_5_MINI, HAIKU
from tests.support.clients import CLAUDE, GPT, GPT_STREAM
from tests.support.wire import HANG_UP, Answer, refusal, whole

CHAT = "/v1/chat/completions"

each_httpx = pytest.mark.parametrize("library", [httpx, httpx2])


@pytest.fixture(autouse=True)
def always_answering(wire):
    wire.answer_to = lambda _: wire.pending.popleft() if wire.pending else whole(answers.chat())


def assert_counted(seen, calls, cost_usd=None):
    assert (seen.cost, seen.calls, seen.flags) == (cost_usd or calls * GPT_5_MINI, (calls, 0), {})
    assert seen.task.cost_usd == seen.cost


def through_aiohttp(wire, *, post=None, **options):
    async def ask():
        async with aiohttp.ClientSession(**options) as session:  # noqa: SIM117
            async with session.post(wire.url + CHAT, json=GPT, **(post or {})) as response:
                return await response.read()

    return asyncio.run(ask())


async def read_and_pass_on(request, handler):
    response = await handler(request)
    await response.json()
    return response


async def read_answer(response):
    await response.read()


def tracing_that_reads():
    config = aiohttp.TraceConfig()
    config.on_request_end.append(lambda session, context, ended: read_answer(ended.response))
    return config


@pytest.mark.parametrize(
    "options",
    [{"middlewares": [read_and_pass_on]}, {"raise_for_status": read_answer}, {"trace_configs": [tracing_that_reads()]}],
    ids=lambda options: next(iter(options)),
)
def test_an_answer_that_is_read_inside_aiohttp(options, wire, recording):
    with recording() as seen:
        assert json.loads(through_aiohttp(wire, **options))["object"] == "chat.completion"
    assert_counted(seen, 1)


@pytest.mark.parametrize("first_answer", ["read", "released", "dropped"])
def test_a_middleware_that_asks_again(first_answer, wire, recording):
    async def ask_twice(request, handler):
        first = await handler(request)
        await (first.read() if first_answer == "read" else first.content.wait_eof())
        if first_answer == "released":
            first.release()
        return await handler(request)

    with recording() as seen:
        through_aiohttp(wire, middlewares=[ask_twice])
    assert_counted(seen, 2)


@pytest.mark.parametrize("where", ["session", "request"])
def test_an_answer_that_aiohttp_leaves_compressed(where, wire, recording):
    packed, choice = gzip.compress(json.dumps(answers.chat()).encode()), {"auto_decompress": False}
    wire.add(Answer([packed], headers={"Content-Encoding": "gzip"}))
    with recording() as seen:
        assert through_aiohttp(wire, **(choice if where == "session" else {"post": choice})) == packed
    assert_counted(seen, 1)


def through_transport(library, wire, handle):
    class Transport(library.HTTPTransport):
        def handle_request(self, request):
            return handle(super().handle_request, request)

    with library.Client(transport=Transport(verify=False)) as client:
        client.post(wire.url + CHAT, json=GPT)


def ask_twice(send, request):
    send(request).read()
    return send(request)


@each_httpx
def test_a_transport_that_asks_again(library, wire, recording):
    with recording() as seen:
        through_transport(library, wire, ask_twice)
    assert_counted(seen, 2)


def test_a_budget_stops_the_second_try(wire, recording):
    with recording(max_tokens=1) as seen, pytest.raises(BudgetExceeded):
        through_transport(httpx, wire, ask_twice)
    assert_counted(seen, 1)
    assert len(wire.requests) == 1


def test_an_answer_that_a_transport_throws_away_is_a_gap(wire, recording):
    with recording() as seen:
        through_transport(httpx, wire, lambda send, request: (send(request).close(), send(request))[1])
    assert (seen.cost, seen.calls, seen.flags) == (GPT_5_MINI, (1, 1), {"cut_off_calls": 1})


@each_httpx
def test_a_transport_that_asks_twice_at_once(library, wire, recording):
    class Hedging(library.AsyncHTTPTransport):
        async def handle_async_request(self, request):
            send = super().handle_async_request
            first, second = await asyncio.gather(send(request), send(request))
            await first.aread()
            return second

    async def ask():
        async with library.AsyncClient(transport=Hedging(verify=False)) as client:
            await client.post(wire.url + CHAT, json=GPT)

    with recording() as seen:
        asyncio.run(ask())
    assert_counted(seen, 2)


def test_a_transport_that_sends_from_threads_without_the_context(wire, recording):
    class Pool(ThreadPoolExecutor):
        pass

    with recording() as seen, Pool(1) as pool:
        through_transport(httpx, wire, lambda send, request: pool.submit(ask_twice, send, request).result())
    assert_counted(seen, 2)


@pytest.mark.parametrize("asks_first", [False, True])
def test_a_transport_that_turns_to_another_api_through_another_client(asks_first, wire, recording):
    def translate(send, request):
        if asks_first:
            send(request).read()
        wire.add(whole(answers.message()))
        requests.post(f"{wire.url}/v1/messages", json=CLAUDE)
        return httpx.Response(200, json=answers.chat())

    with recording() as seen:
        through_transport(httpx, wire, translate)
    assert_counted(seen, 1 + asks_first, HAIKU + asks_first * GPT_5_MINI)


def test_an_adapter_that_reads_and_asks_again(wire, recording):
    class Twice(HTTPAdapter):
        def send(self, request, **options):
            super().send(request, **options).json()
            return super().send(request, **options)

    with recording() as seen, requests.Session() as session:
        session.mount("http://", Twice())
        session.post(wire.url + CHAT, json=GPT)
    assert_counted(seen, 2)


def test_urllib3s_own_retries(wire, recording):
    retry = urllib3.Retry(2, allowed_methods=["POST"], status_forcelist=[503])
    wire.add(HANG_UP, refusal(503), whole(answers.chat()), *[refusal(503)] * 3)
    with requests.Session() as session:
        session.mount("http://", HTTPAdapter(max_retries=retry))
        with recording() as answered:
            session.post(wire.url + CHAT, json=GPT)
        with recording() as refused, pytest.raises(requests.exceptions.RetryError):
            session.post(wire.url + CHAT, json=GPT)
    assert (answered.cost, answered.calls, answered.flags) == (GPT_5_MINI, (1, 2), {"cut_off_calls": 1})
    assert (refused.calls, refused.flags) == ((0, 3), {})


def until_empty(read):
    return b"".join(iter(read, b""))


def read_as_text(raw):
    raw.auto_close = False
    return io.TextIOWrapper(raw).read().encode()


RAW_READERS = {
    "next": lambda raw: until_empty(lambda: next(raw, b"")),
    "iteration": b"".join,
    "data": lambda raw: raw.data,
    "read_chunked": lambda raw: b"".join(raw.read_chunked(decode_content=True)),
    "read1": lambda raw: until_empty(lambda: raw.read1(100)),
    "a text wrapper": read_as_text,
    "without decoding": lambda raw: gzip.decompress(raw.read(decode_content=False)),
}


@pytest.mark.parametrize("reader", RAW_READERS)
def test_every_way_to_read_a_raw_response(reader, wire, recording):
    plain = b"".join(answers.chat_stream().chunks)
    wire.add(Answer([gzip.compress(plain)], "text/event-stream", headers={"Content-Encoding": "gzip"}))
    with recording() as seen:
        raw = requests.post(wire.url + CHAT, json=GPT_STREAM, stream=True).raw
        raw.decode_content = True
        assert type(raw) is urllib3.HTTPResponse
        assert RAW_READERS[reader](raw) == plain
    assert_counted(seen, 1)


def test_urllib3_by_itself(wire, recording):
    with recording() as seen:
        urllib3.request("POST", wire.url + CHAT, json=GPT)
    assert_counted(seen, 1)


def test_a_raw_response_that_is_dropped_is_a_gap(wire, recording):
    answer = answers.chat_stream()
    answer.chunks.insert(8, threading.Event())
    wire.add(answer)
    with recording() as seen:
        next(requests.post(wire.url + CHAT, json=GPT_STREAM, stream=True).raw)
    assert (seen.calls, seen.flags) == ((0, 1), {"cut_off_calls": 1})
