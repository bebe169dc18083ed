"""The application may mock, copy and pickle what we patch, run on trio, and have its clock set."""

import asyncio
import copy
import inspect
import os
import pickle
import time
import weakref
from collections.abc import AsyncIterable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from unittest import mock

import aiohttp
import anyio
import httpx
import openai
import pytest
import requests
import responses
import time_machine
import trio
import urllib3
import wrapt
from opentelemetry import trace
from opentelemetry.instrumentation.utils import unwrap
from requests.adapters import HTTPAdapter
from starlette.background import BackgroundTask
from starlette.responses import StreamingResponse

from spanledger.instrumentation import instrument, model_call, task
from spanledger.instrumentation._shared import patches
from spanledger.instrumentation._shared.scope import current_scope
from tests.support import answers
from tests.support.agents import model_for
from tests.support.answers import GPT_5_MINI, PROMPT
from tests.support.clients import GPT, WAYS, openai_at
from tests.support.wire import SILENCE, whole

slow = pytest.mark.programs


@pytest.fixture
def tracing(exported, tmp_path):
    yield instrument(database=tmp_path / "ledger.db")
    instrument(database=None).shutdown()


@pytest.fixture
def uninstrumented(exported):
    instrument(database=None).shutdown()
    yield
    instrument(database=None).shutdown()


def metered_input_tokens(exported):
    return [span.attributes.get("gen_ai.usage.input_tokens") for span in exported.get_finished_spans()]


def stand_in(*args, **kwargs):
    raise AssertionError("the mock has ended")


class Descriptor:
    """As vcr puts one on a class."""

    def __get__(self, instance, owner):
        return stand_in


POOL = "urllib3.connectionpool.HTTPConnectionPool"
MOCKED = {
    "requests.adapters.HTTPAdapter.send": "plain_requests",
    f"{POOL}.urlopen": "plain_requests",
    f"{POOL}._make_request": "plain_requests",
    "urllib3.response.HTTPResponse._handle_chunk": "plain_requests",
    "botocore.httpsession.URLLib3Session.send": "boto3_converse",
    "httpx.Client": "plain_httpx",
    "httpx.Client._send_single_request": "plain_httpx",
    "httpx.HTTPTransport.handle_request": "plain_httpx",
    "aiohttp.ClientSession._request": "aiobotocore_converse",
}


@slow
@pytest.mark.parametrize("target", MOCKED)
@pytest.mark.parametrize(
    "options",
    [{"autospec": True}, {"new": stand_in}, {"new": Descriptor()}],
    ids=["a mock", "a function", "a descriptor"],
)
def test_real_calls_count_after_a_mock_that_was_there_first(target, options, wire, exported, uninstrumented, warnings):
    ask, answer, _ = WAYS[MOCKED[target]]
    with mock.patch(target, **options):
        instrument(database=None)
    wire.add(answer(), answer())
    ask(wire.url), ask(wire.url)
    assert (metered_input_tokens(exported), warnings()) == ([2000, 2000], [])


def test_only_real_calls_count_with_responses(wire, exported, uninstrumented):
    url = f"{wire.url}/v1/chat/completions"
    for _ in range(2):
        with responses.RequestsMock() as mocked:
            instrument(database=None)
            mocked.post(url, json=answers.chat())
            requests.post(url, json=GPT)
        wire.add(whole(answers.chat()))
        requests.post(url, json=GPT)
    assert metered_input_tokens(exported) == [2000, 2000]


def test_any_patch_comes_back_after_a_mock_and_leaves_a_later_mock_alone(uninstrumented):
    bare = vars(ThreadPoolExecutor)["submit"]
    with mock.patch.object(ThreadPoolExecutor, "submit", stand_in):
        tracing = instrument(database=None)
    with task(), ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: current_scope.get().task).result() is not None
    with mock.patch.object(ThreadPoolExecutor, "submit", stand_in), task():
        assert vars(ThreadPoolExecutor)["submit"] is stand_in
    tracing.shutdown()
    assert vars(ThreadPoolExecutor)["submit"] is bare


def test_another_instrumentor_takes_off_its_own_wrapper_and_not_ours(wire, uninstrumented):
    theirs, bare = [], vars(httpx.HTTPTransport)["handle_request"]

    def note(wrapped, _, args, kwargs):
        theirs.append(args)
        return wrapped(*args, **kwargs)

    wrapt.wrap_function_wrapper(httpx.HTTPTransport, "handle_request", note)
    tracing = instrument(database=None)
    wire.answer_to = lambda _: whole(answers.chat())
    with task() as current:
        WAYS["plain_httpx"].ask(wire.url)
        unwrap(httpx.HTTPTransport, "handle_request")
        WAYS["plain_httpx"].ask(wire.url)
    tracing.shutdown()
    assert (len(theirs), current.total_tokens) == (1, 5000)
    assert vars(httpx.HTTPTransport)["handle_request"] is bare


def pickled(thing):
    return pickle.loads(pickle.dumps(thing))


each_copy = pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickled])


class Counter:
    def __init__(self):
        self.count = 0

    def add(self, step: int = 1):
        """Adds."""
        self.count += step
        return self.count


@each_copy
def test_a_patched_method_is_copied_like_any_other(duplicate, uninstrumented):
    instrument(database=None)
    patches.wrap((Counter, "add"), lambda add, _, args, kwargs: add(10), without_it="it adds one")
    counter = Counter()
    assert (duplicate(counter.add)(), counter.count) == (10, 10 if duplicate is copy.copy else 0)
    assert isinstance(duplicate(HTTPAdapter().send).__self__, HTTPAdapter)
    for function in (Counter.add, urllib3.HTTPConnectionPool.urlopen, httpx.HTTPTransport.handle_request, os._exit):
        assert duplicate(function) == function


def test_a_patched_method_looks_like_the_original(uninstrumented):
    def looks():
        described = Counter.add.__doc__, Counter.add.__module__, Counter.add.__qualname__
        kinds = inspect.isfunction(Counter.add), type(counter.add), isinstance(Counter.add, Iterable)
        return described, kinds, inspect.signature(counter.add), weakref.WeakMethod(counter.add)() == counter.add

    counter = Counter()
    before = looks()
    patches.wrap((Counter, "add"), lambda add, _, args, kwargs: add(10), without_it="it adds one")
    assert (looks(), counter.add()) == (before, 10)


@each_copy
def test_a_background_task_and_an_id_generator_can_be_copied(duplicate, tracing):
    with task():
        assert duplicate(BackgroundTask(max, 1, 2)).args == (1, 2)
    assert duplicate(tracing.tracer_provider.id_generator).generate_span_id() > 0


def test_an_async_stream_does_not_become_iterable(wire, tracing):
    async def words():
        yield "tea"

    async def streams():
        async with aiohttp.ClientSession() as session:  # noqa: SIM117
            async with session.post(f"{wire.url}/v1/chat/completions", json=GPT) as response:
                assert isinstance(copy.copy(response.content), aiohttp.StreamReader)
                return response.content, StreamingResponse(words()).body_iterator

    wire.add(whole(answers.chat()))
    with task():
        for stream in asyncio.run(streams()):
            assert (isinstance(stream, AsyncIterable), isinstance(stream, Iterable)) == (True, False)


each_backend = pytest.mark.parametrize("backend", ["asyncio", "trio"])


@each_backend
def test_a_task_times_out_under_either_event_loop(backend, wire, tracing):
    async def work():
        async with openai_at(wire.url, openai.AsyncOpenAI) as client:
            async with task(timeout=60):
                await client.chat.completions.create(**GPT)
            with pytest.raises(TimeoutError, match=r"longer than 0\.01 s"):
                async with task(timeout=0.01):
                    await anyio.sleep_forever()

    wire.add(whole(answers.chat()))
    anyio.run(work, backend=backend)
    assert tracing.flush()
    rows = {row.status: row for row in tracing.ledger.tasks().items}
    assert rows["completed"].estimated_cost_usd == pytest.approx(GPT_5_MINI)
    assert rows["failed"].diagnostic_code == "agent_timeout"


@each_backend
def test_a_task_that_is_cancelled_from_outside(backend, wire, tracing):
    async def work():
        async with openai_at(wire.url, openai.AsyncOpenAI) as client:
            with anyio.CancelScope() as outside:
                async with task(timeout=60), anyio.create_task_group() as group:
                    group.start_soon(lambda: client.chat.completions.create(**GPT))
                    while not wire.requests:
                        await anyio.sleep(0.005)
                    outside.cancel()
                    await anyio.sleep_forever()

    wire.add(SILENCE)
    anyio.run(work, backend=backend)
    assert tracing.flush()
    (row,) = tracing.ledger.tasks().items
    assert (row.status, row.gaps.cut_off_calls) == ("cancelled", 1)


def test_a_trio_task_that_a_paused_generator_started_stays_in_its_block(tracing):
    async def paused(nursery):
        with task():
            tasks.append(current_scope.get().task)
            nursery.start_soon(own_task)
            yield

    async def own_task():
        with task():
            parents.append(trace.get_current_span().parent)

    async def main():
        async with trio.open_nursery() as nursery:
            steps = paused(nursery)
            await anext(steps)
        await steps.aclose()

    tasks, parents = [], []
    trio.run(main)
    assert parents[0].trace_id == tasks[0].trace_id


@contextmanager
def clock_stepping_at(moment, seconds):
    with time_machine.travel(time.time(), tick=True) as clock:
        yield lambda now: clock.shift(seconds) if now == moment else None


def write_down(call, reply):
    call.response(id=reply.id, model=reply.model)
    call.usage(input_tokens=2000, cached_input_tokens=1000, output_tokens=500)


@pytest.mark.parametrize("seconds", [-2, pytest.param(-3600, marks=slow), pytest.param(3600, marks=slow)])
@pytest.mark.parametrize("moment", ["before", "during", "after"])
def test_a_step_of_the_clock_leaves_one_call(moment, seconds, wire, recording):
    def answer(_):
        reach("during")
        return whole(answers.chat())

    def ask():
        reach("before")
        reply = client.chat.completions.create(**GPT)
        reach("after")
        return reply

    def enclosed():
        with model_call("gpt-5-mini", provider="openai") as call:
            write_down(call, ask())

    def written_down_afterwards():
        reply = ask()
        with model_call("gpt-5-mini", provider="openai") as call:
            write_down(call, reply)

    def through_langchain():
        with model_call("gpt-5-mini", provider="openai") if moment != "during" else nullcontext():
            reach("before")
            model_for("openai", wire).invoke(PROMPT)
            reach("after")

    wire.answer_to, client = answer, openai_at(wire.url)
    for program in (enclosed, written_down_afterwards, through_langchain):
        with clock_stepping_at(moment, seconds) as reach, recording() as seen:
            program()
        assert (seen.cost, seen.task.cost_usd, seen.calls, seen.flags) == (GPT_5_MINI, seen.cost, (1, 0), {}), program
