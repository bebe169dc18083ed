"""Ollama's own API, whose paths any application may have too."""

import asyncio
import json

import ollama
import pytest
import requests

from spanledger.instrumentation import BudgetExceeded
from tests.support import answers
from tests.support.answers import MESSAGES, PROMPT
from tests.support.wire import Answer, whole

MODEL = "qwen3:8b"
PIECE = {"model": MODEL, "message": {"role": "assistant", "content": "Tea"}, "response": "Tea", "done": False}
LAST = {**PIECE, "done": True, "done_reason": "stop", "prompt_eval_count": 26, "eval_count": 298}


def lines(*bodies):
    text = "".join(json.dumps(body, separators=(",", ":")) + "\n" for body in bodies).encode()
    return Answer([text[start : start + 70] for start in range(0, len(text), 70)], "application/x-ndjson")


async def stream_async(url):
    return [part async for part in await ollama.AsyncClient(url).chat(MODEL, MESSAGES, stream=True)]


WAYS = {
    "chat": (lambda url: ollama.Client(url).chat(MODEL, MESSAGES), whole(LAST), 298),
    "generate": (lambda url: list(ollama.Client(url).generate(MODEL, PROMPT, stream=True)), lines(PIECE, LAST), 298),
    "async": (lambda url: asyncio.run(stream_async(url)), lines(*[PIECE] * 5, LAST), 298),
    "embed": (
        lambda url: ollama.Client(url).embed(MODEL, PROMPT),
        whole({"model": MODEL, "embeddings": [[0.5] * 9000], "prompt_eval_count": 26}),
        0,
    ),
    "by its answer": (
        lambda url: requests.post(f"{url}/api/chat", json={"model": MODEL, "messages": MESSAGES}),
        lines(PIECE, LAST),
        298,
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_call_is_counted_and_the_next_is_stopped(way, wire, recording):
    ask, answer, output = WAYS[way]
    wire.add(answer)
    with recording(max_tokens=1) as seen:
        ask(wire.url)
        with pytest.raises(BudgetExceeded):
            ask(wire.url)
    assert (seen.calls, seen.summary.total_input_tokens, seen.summary.total_output_tokens or 0) == ((1, 0), 26, output)
    assert seen.flags.keys() <= {"unpriced_calls"}
    assert "ollama" in {span.attributes.get("gen_ai.provider.name") for span in seen.spans}


def test_what_gives_no_counts_is_a_gap(wire, recording):
    wire.add(whole({"embedding": [0.5]}), lines(PIECE, {"error": "out of memory"}))
    with recording() as seen:
        ollama.Client(wire.url).embeddings(MODEL, PROMPT)
        with pytest.raises(ollama.ResponseError):
            list(ollama.Client(wire.url).chat(MODEL, MESSAGES, stream=True))
    assert seen.flags == {"calls_without_usage": 1, "cut_off_calls": 1}


def test_a_spent_budget_lets_a_model_be_unloaded(wire, recording):
    wire.answer_to = lambda _: whole({**PIECE, "done": True, "done_reason": "unload"})
    with recording(max_cost=0) as seen:
        ollama.Client(wire.url).chat(MODEL, keep_alive=0)
        ollama.Client(wire.url).generate(MODEL, prompt="", keep_alive=0)
    assert (len(wire.requests), seen.calls, seen.flags) == (2, (0, 0), {})


def test_loading_a_model_and_an_applications_own_chat_route_are_no_calls(wire, recording):
    wire.add(whole({**PIECE, "done": True, "done_reason": "load"}), whole(answers.chat()))
    with recording() as seen:
        ollama.Client(wire.url).chat(MODEL)
        requests.post(f"{wire.url}/api/chat", json={"model": "gpt-5-mini", "messages": MESSAGES})
    assert (seen.calls, seen.flags) == ((0, 0), {})
