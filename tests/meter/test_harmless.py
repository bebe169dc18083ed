"""Requests and answers reach each side unchanged and on time."""

import gzip
import json
import sqlite3
import threading
import zlib

import httpx
import pytest
import requests
import zstandard

from spanledger.instrumentation import instrument, task
from spanledger.instrumentation._meter.answers import AnswerBuilder
from spanledger.instrumentation._meter.bodies import parser_for
from tests.support import answers
from tests.support.answers import GPT_5_MINI, TEXT
from tests.support.clients import GPT_STREAM, WAYS, openai_at

_VARYING = ("amz-sdk-invocation-id", "x-amz-date", "authorization", "traceparent")


@pytest.fixture
def tracing(exported, tmp_path):
    yield instrument(database=tmp_path / "ledger.db")
    instrument(database=None).shutdown()


@pytest.mark.parametrize("name", ["openai_chat_stream", "anthropic_messages", "gemini_async", "boto3_invoke"])
def test_a_request_is_the_same_with_the_meter_off_and_nothing_of_it_is_kept(name, wire, tracing, tmp_path):
    ask, answer, cost_usd = WAYS[name]
    for meter in (True, False):
        instrument(meter=meter)
        wire.add(answer())
        with task() as current:
            assert ask(wire.url) == TEXT
        assert current.cost_usd == pytest.approx(cost_usd * meter)
    on, off = (
        (one.path, one.body, {key: value for key, value in one.headers.items() if key.lower() not in _VARYING})
        for one in wire.requests
    )
    assert on == off
    assert tracing.flush()
    with sqlite3.connect(tmp_path / "ledger.db") as database:
        assert "confidential" not in "".join(database.iterdump())


def test_each_chunk_arrives_before_the_next_is_sent(wire, tracing):
    answer, go_on = answers.chat_stream(), [threading.Event() for _ in range(5)]
    sent = []

    def one_at_a_time(chunks):
        for index, chunk in enumerate(chunks):
            sent.append(chunk)
            yield chunk
            yield from go_on[index : index + 1]

    answer.chunks = one_at_a_time(answer.chunks)
    wire.add(answer)
    stream = openai_at(wire.url).chat.completions.create(**GPT_STREAM)
    for count, event in enumerate(go_on, 1):
        next(stream)
        assert len(sent) == count
        event.set()
    list(stream)


@pytest.mark.parametrize(
    ("client", "encoding", "compress"),
    [
        (httpx, "gzip", gzip.compress),
        (httpx, "deflate", zlib.compress),
        (httpx, "zstd", zstandard.compress),
        (requests, "gzip", gzip.compress),
    ],
)
def test_a_compressed_answer(encoding, compress, client, wire, tracing):
    answer = answers.chat_stream()
    plain = b"".join(answer.chunks)
    packed = compress(plain)
    answer.chunks = [packed[start : start + 50] for start in range(0, len(packed), 50)]
    answer.headers = {"Content-Encoding": encoding}
    wire.add(answer)
    with task() as current:
        assert client.post(f"{wire.url}/v1/chat/completions", json=GPT_STREAM).content == plain
    assert current.cost_usd == pytest.approx(GPT_5_MINI)


def test_shutdown_takes_the_hooks_off(tracing):
    assert hasattr(httpx.Client._send_single_request, "__wrapped__")
    tracing.shutdown()
    assert not hasattr(httpx.Client._send_single_request, "__wrapped__")


STREAMS = {
    "chat": (answers.chat_stream(), "usage", "completion_tokens", 500),
    "responses": (answers.response_stream(), "usage", "output_tokens", 500),
    "anthropic": (answers.message_stream(), "usage", "output_tokens", 500),
    "gemini": (answers.gemini_stream(), "usageMetadata", "candidatesTokenCount", 400),
    "bedrock": (answers.converse_stream(), "usage", "outputTokens", 500),
}


@pytest.mark.parametrize("api", STREAMS)
@pytest.mark.parametrize(("size", "line_end"), [(1, b"\n"), (1, b"\r\n"), (7, b"\r\n"), (333, b"\n"), (10**6, b"\r\n")])
def test_where_the_network_cuts_a_stream_does_not_matter(api, size, line_end):
    stream, holder, name, count = STREAMS[api]
    data, answer = b"".join(stream.chunks), AnswerBuilder()
    data = data if api == "bedrock" else data.replace(b"\n", line_end)
    parser = parser_for(stream.content_type, data[:size], answer)
    for start in range(0, len(data), size):
        parser.feed(data[start : start + size])
    parser.finish()
    assert (answer.is_finished, answer.body[holder][name]) == (True, count), json.dumps(answer.body)
