"""Other services have paths like a model's. It takes evidence before a request is counted, flagged or stopped."""

import asyncio
import gzip
import io
import json

import aiohttp
import httpx
import httpx2
import pytest
import requests

from spanledger.instrumentation import BudgetExceeded, task
from tests.support import answers
from tests.support.answers import GPT_5_MINI, MESSAGES
from tests.support.clients import GPT, Redirected, bedrock_at, openai_at
from tests.support.wire import HANG_UP, refusal, whole


def post_with_aiohttp(url, data):
    async def post():
        async with aiohttp.ClientSession() as session, session.post(url, data=data) as response:
            await response.read()

    asyncio.run(post())


@pytest.fixture(params=["httpx", "requests", "aiohttp"])
def post(request):
    with httpx.Client() as client:
        send = {
            "httpx": lambda url, data: client.post(url, content=data),
            "requests": lambda url, data: requests.post(url, data=data),
            "aiohttp": post_with_aiohttp,
        }[request.param]
        yield lambda url, body: send(url, body if isinstance(body, bytes) else json.dumps(body).encode())


FOREIGN = [
    ("/v1/messages", [{"to": "ada", "text": "Hello"}]),
    ("/v1/messages", b"<message><to>ada</to></message>"),
    ("/v1/messages", b"to=ada&text=Hello"),
    ("/v1/messages", b"\x0a\x03ada\xff"),
    ("/v1/messages", b'{"to": "ada", '),
    ("/v1/messages", {"model": "sms", "messages": [{"to": "ada"}]}),
    ("/v1/messages", {"model": "support", "messages": [{"role": "customer", "text": "Hello"}]}),
    ("/api/channels/7/messages", {"content": "Hello"}),
    ("/v1/messages/batches", {"requests": [{"to": "ada"}]}),
    ("/v1/decisions", {"model": "credit-v3"}),
    ("/model/invoice/invoke", {}),
    ("/model/invoice/converse", {"prompt": "Pay?"}),
    ("/support/chat/completions", {"ticket": 7}),
    ("/forms/7/responses", {"answers": []}),
    ("/forms/7/responses", {"prompt": "How was it?"}),
    ("/v1/embeddings", [1, 2]),
    ("/v1/audio/transcriptions", {"url": "call.wav"}),
    ("/catalogue/images/variations", {"sku": 7}),
    ("/v1beta/models/churn:predict", {"instances": [[1, 2]]}),
    ("/v1/models/report:generateContent", {}),
    ("/v1/interactions", {"agent": "bob", "input": "Hello"}),
    ("/v1/interactions/7/cancel", {}),
    ("/v1/rerank", {"model": "bm25", "ids": [1]}),
    ("/v1/embed", {"model": "player"}),
    ("/v1/ocr", {"model": "tesseract"}),
    ("/v1/videos", {"prompt": "Share it?"}),
    ("/batches", {"input_file_id": "payroll"}),
    ("/model-invocation-job", {}),
    ("/orders", GPT),
]


def test_other_services_pass_a_spent_budget_and_leave_nothing(post, wire, recording):
    wire.answer_to = lambda _: whole({"usage": {"input_tokens": 5}})
    with recording(max_cost=0) as seen:
        for path, body in FOREIGN:
            post(wire.url + path, body)
    assert (len(wire.requests), seen.calls, seen.flags) == (len(FOREIGN), (0, 0), {})
    assert [span.name for span in seen.spans if span.instrumentation_scope.name != "spanledger"] == []


def test_their_failures_are_no_gap_either(post, wire, recording):
    wire.add(refusal(504), whole({"id": "d1", "model": "credit-v3", "status": "completed"}), HANG_UP)
    with recording() as seen:
        for _ in range(2):
            post(f"{wire.url}/v1/decisions", {"model": "credit-v3"})
        with pytest.raises((httpx.TransportError, requests.ConnectionError, aiohttp.ClientError)):
            post(f"{wire.url}/v1/decisions", {"model": "credit-v3"})
    assert (seen.calls, seen.flags) == ((0, 0), {})


SELF_HOSTED = [
    ("/v1/chat/completions", {"model": "in-house", "messages": MESSAGES}),
    ("/chat/completions", {"messages": MESSAGES}),
    ("/llm/v1/messages", {"model": "in-house", "messages": MESSAGES}),
    ("/v1/completions", {"model": "in-house", "prompt": "Hello"}),
    ("/v1/responses", {"model": "in-house", "input": "Hello"}),
    ("/v1/embeddings", {"model": "in-house", "input": ["Hello"]}),
    ("/v2/rerank", {"model": "in-house", "query": "tea", "documents": ["rice"]}),
    ("/v1beta/models/in-house:generateContent", {"contents": [{"parts": [{"text": "Hello"}]}]}),
    ("/model/in-house/converse", {"messages": MESSAGES}),
    ("/model/amazon.nova-pro-v1%3A0/invoke", {}),
    ("/v1/decisions", {"model": "gpt-5-mini"}),
    ("/v1/messages/batches", {"requests": [{"custom_id": "1", "params": {}}]}),
]


def test_a_request_that_shows_a_model_is_stopped_on_any_host(post, wire, tracing):
    with task(max_cost=0):
        for path, body in SELF_HOSTED:
            with pytest.raises(BudgetExceeded):
                post(wire.url + path, body)
    assert wire.requests == []


def test_a_sellers_sdk_is_evidence(wire, tracing):
    with task(max_cost=0):
        with pytest.raises(BudgetExceeded):
            openai_at(wire.url).images.generate(prompt="Tea")
        with pytest.raises(BudgetExceeded):
            bedrock_at(wire.url).invoke_model(modelId="invoice", body="{}")


@pytest.mark.parametrize(
    ("host", "is_stopped"),
    [
        ("api.openai.com", True),
        ("europe-west4-aiplatform.googleapis.com", True),
        ("chat.googleapis.com", False),
        ("a1b2.execute-api.us-east-1.amazonaws.com", False),
        ("shop.azure-api.net", False),
    ],
)
def test_a_sellers_host_is_evidence_but_the_rest_of_its_cloud_is_not(host, is_stopped, wire, tracing):
    client = httpx2.Client(transport=Redirected(wire.url))
    with task(max_cost=0):
        try:
            client.post(f"https://{host}/v1/decisions", json={"model": "credit-v3"})
        except BudgetExceeded:
            assert is_stopped
    assert len(wire.requests) == (0 if is_stopped else 1)


UNREADABLE = {
    "a file": lambda body: {"data": io.BytesIO(body)},
    "compressed": lambda body: {"data": gzip.compress(body), "headers": {"Content-Encoding": "gzip"}},
}


@pytest.mark.parametrize("kind", UNREADABLE)
def test_an_answer_is_evidence_and_lets_budgets_stop_the_next_request(kind, wire, recording):
    def ask():
        requests.post(f"{wire.url}/v1/chat/completions", **UNREADABLE[kind](json.dumps(GPT).encode()))

    wire.add(whole(answers.chat()))
    with recording(max_tokens=1) as seen:
        ask()
        with pytest.raises(BudgetExceeded):
            ask()
    assert (seen.cost, seen.task.cost_usd, seen.calls, seen.flags) == (GPT_5_MINI, seen.cost, (1, 0), {})
