"""What the meter adds to a request, to a streamed chunk and to other traffic, and its memory on a long stream.

The transport answers in process, so that the network's noise does not hide a few microseconds.
"""

import json
import multiprocessing
import time
import tracemalloc
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import chain, count, repeat
from pathlib import Path
from statistics import median

import httpx

from benchmarks.figures import FLAT, Figure, rounded
from benchmarks.totals import check_equal
from benchmarks.workspace import Workspace
from tests.support import answers

Prepare = Callable[[], Callable[[], None]]
"""Makes a request, outside the time that is measured, and returns what sends it."""

ROUNDS = 15
REQUESTS = 200
CHUNKS = 10_000
LONG_STREAM_BYTES = 100_000_000
TOKENS = 2500
"""Of each answer."""

_WORDS = (Path(__file__).parents[1] / "docs/reference/counting.md").read_text() * 2
_numbers = count()
_HISTORIES = {"about 200": 5_000, "about 1,000": 750}
_STREAMS = {
    "OpenAI": ("/v1/chat/completions", answers.chat_stream),
    "Anthropic": ("/v1/messages", answers.message_stream),
    "Gemini": ("/v1beta/models/gemini-2.5-flash:streamGenerateContent", answers.gemini_stream),
    "Bedrock": ("/model/amazon.nova-pro-v1:0/converse-stream", answers.converse_stream),
}


def measure(workspace: Workspace) -> Iterator[Figure]:
    with workspace.scratch() as folder, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield from process.submit(_figures, folder, workspace.scaled(LONG_STREAM_BYTES)).result(900)


class _Scripted(httpx.BaseTransport):
    def __init__(self, chunks: Callable[[], Iterable[bytes]], content_type: str) -> None:
        self._chunks, self._headers = chunks, {"Content-Type": content_type}

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        return httpx.Response(200, headers=self._headers, content=iter(self._chunks()))


def _new_text(chars: int) -> str:
    """Text that the meter has not seen, and so must make a step of."""
    return f"{next(_numbers)} {_WORDS}"[:chars]


def _prompt() -> bytes:
    return json.dumps({"model": "gpt-5-mini", "messages": [{"role": "user", "content": _new_text(10_000)}]}).encode()


def _sender(path: str, chunks: Callable[[], Iterable[bytes]], content_type: str) -> Prepare:
    client = httpx.Client(transport=_Scripted(chunks, content_type), trust_env=False)
    return lambda: partial(_send, client, client.build_request("POST", f"http://127.0.0.1{path}", content=_prompt()))


def _send(client: httpx.Client, request: httpx.Request) -> None:
    for _ in client.send(request, stream=True).iter_raw():
        pass


def _agent(message_chars: int) -> Prepare:
    """An agent with 500 kB of history. Each request answers the last tool call with 5 kB, and drops as much."""
    history: list[str] = []
    pending: deque[bytes] = deque()
    client = httpx.Client(transport=_Scripted(lambda: [pending.popleft()], "application/json"), trust_env=False)
    answer = answers.chat(tool="read")

    def add_step(chars: int) -> None:
        nonlocal answer
        asked = answer["choices"][0]["message"]
        result = {"role": "tool", "tool_call_id": asked["tool_calls"][0]["id"], "content": _new_text(chars)}
        history.append(f"{json.dumps(asked)}, {json.dumps(result)}")
        answer = answers.chat(tool="read")

    while sum(map(len, history)) < 500_000:
        add_step(message_chars)

    def prepare() -> Callable[[], None]:
        add_step(5_000)
        while sum(map(len, history)) > 505_000:
            del history[0]
        pending.append(json.dumps(answer).encode())
        body = f'{{"model": "gpt-5-mini", "messages": [{", ".join(history)}]}}'.encode()
        return partial(
            _send, client, client.build_request("POST", "http://127.0.0.1/v1/chat/completions", content=body)
        )

    return prepare


def _streamer(api: str, chunks: int) -> Prepare:
    path, make = _STREAMS[api]
    answer = make()
    first, text, last = answer.chunks[:5], answer.chunks[5], answer.chunks[5:]
    return _sender(path, lambda: chain(first, repeat(text, chunks), last), answer.content_type)


def _figures(folder: Path, long_stream_bytes: int) -> list[Figure]:
    whole = _sender("/v1/chat/completions", lambda: [json.dumps(answers.chat()).encode()], "application/json")
    here_us, all_us = _added_us(folder, lambda: whole, REQUESTS)
    history_us = {
        name: _added_us(folder, partial(_agent, chars), 10, warm_up=1)[0] for name, chars in _HISTORIES.items()
    }
    other_us, _ = _added_us(
        folder, partial(_sender, "/orders/7", lambda: [b"{}"], "application/json"), 5 * REQUESTS, tokens=0
    )
    chunk_us = {api: _added_us(folder, partial(_streamer, api, CHUNKS), 1)[0] / CHUNKS for api in _STREAMS}
    chunks = long_stream_bytes // len(answers.chat_stream().chunks[5])
    short_kb, long_kb = (_peak_kb(_streamer("OpenAI", length)()) for length in (chunks // 100, chunks))
    return [
        Figure(
            "Time added to a model request with a 10 kB prompt, under a budget",
            here_us / 1000,
            "ms",
            must=0.6,
            detail=f"{rounded(all_us / 1000)} ms of CPU time with the writer's thread, which stores it",
        ),
        *(
            Figure(f"Time added with 500 kB of history in {name} messages, and 5 kB new", us / 1000, "ms", must=2)
            for name, us in history_us.items()
        ),
        *(Figure(f"Time added to a streamed chunk of {api}", us, "µs", must=10) for api, us in chunk_us.items()),
        Figure("Time added to any other HTTP request", other_us, "µs", must=20),
        Figure(
            f"Peak memory on a stream of {long_stream_bytes / 1e6:g} MB, against one a hundredth as long",
            long_kb / short_kb,
            "x",
            must=FLAT,
            detail=f"{rounded(long_kb)} kB against {rounded(short_kb)} kB",
        ),
    ]


def _added_us(
    folder: Path, new_client: Callable[[], Prepare], requests: int, tokens: int = TOKENS, warm_up: int = 0
) -> tuple[float, float]:
    """CPU time for each request: of the caller's thread, and of all threads until all is stored."""
    from spanledger.instrumentation import instrument, run, task

    def timed(flush: Callable[[], bool]) -> tuple[float, float]:
        prepare = new_client()
        for _ in range(warm_up):
            prepare()()
        sends = [prepare() for _ in range(requests)]
        check_equal("flushed", flush(), True)
        here, everywhere = time.thread_time(), time.process_time()
        for send in sends:
            send()
        here = time.thread_time() - here
        check_equal("flushed", flush(), True)
        return here, time.process_time() - everywhere

    rounds = []
    for _ in range(ROUNDS):
        plain = timed(lambda: True)
        tracing = instrument(database=folder / "ledger.db")
        with run(str(next(_numbers))), task(max_cost=1000) as current:
            metered = timed(tracing.flush)
        check_equal("tokens", current.total_tokens, (warm_up + requests) * tokens)
        tracing.shutdown()
        rounds.append([(on - off) * 1e6 / requests for on, off in zip(metered, plain, strict=True)])
    return median(one[0] for one in rounds), median(one[1] for one in rounds)


def _peak_kb(send: Callable[[], None]) -> float:
    from spanledger.instrumentation import instrument, task

    tracing = instrument(database=None)  # a writer's thread would add its own allocations
    with task() as current:
        tracemalloc.start()
        send()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    tracing.shutdown()
    check_equal("tokens", current.total_tokens, TOKENS)
    return peak / 1000
