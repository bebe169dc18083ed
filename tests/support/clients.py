"""The providers' real SDKs, pointed at a scripted provider, and the plain ways to ask each for text."""

import asyncio
import json
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import anthropic
import boto3
import httpx
import httpx2
import openai
import requests
from botocore.config import Config
from google import genai
from google.oauth2.credentials import Credentials

from tests.support import answers
from tests.support.answers import MESSAGES, PROMPT
from tests.support.wire import amazon_chunks, whole

KEY = "confidential-key"
BEDROCK_SONNET = "us.anthropic.claude-sonnet-4-5-20250929-v1:0"
NOVA = {"modelId": "amazon.nova-pro-v1:0", "messages": [{"role": "user", "content": [{"text": PROMPT}]}]}
GPT = {"model": "gpt-5-mini", "messages": MESSAGES}
GPT_STREAM = {**GPT, "stream": True, "stream_options": {"include_usage": True}}
CLAUDE = {"model": "claude-haiku-4-5", "messages": MESSAGES, "max_tokens": 1000}
GEMINI = {"model": "gemini-2.5-flash", "contents": PROMPT}
_AWS_KEYS = {"aws_access_key_id": KEY, "aws_secret_access_key": KEY, "region_name": "us-east-1"}


def openai_at(url, kind=openai.OpenAI, **options):
    return kind(base_url=f"{url}/v1", api_key=KEY, **{"max_retries": 0, **options})


def anthropic_at(url, kind=anthropic.Anthropic, **options):
    return kind(base_url=url, api_key=KEY, **{"max_retries": 0, **options})


def anthropic_on_bedrock(url, kind=anthropic.AnthropicBedrock):
    return kind(base_url=url, aws_access_key=KEY, aws_secret_key=KEY, aws_region="us-east-1", max_retries=0)


def anthropic_on_vertex(url, kind=anthropic.AnthropicVertex):
    return kind(base_url=f"{url}/v1", region="global", project_id="shop", access_token=KEY, max_retries=0)


def gemini_at(url, **options):
    return genai.Client(api_key=KEY, http_options={"base_url": url, **options})


def gemini_on_vertex(url):
    place = {"project": "shop", "location": "global"}
    return genai.Client(vertexai=True, credentials=Credentials(KEY), http_options={"base_url": url}, **place)


@cache
def _aws_session():
    return boto3.Session(**_AWS_KEYS)


def bedrock_at(url, attempts=1, service="bedrock-runtime", **options):
    config = Config(retries={"total_max_attempts": attempts, "mode": "standard"}, **options)
    return _aws_session().client(service, endpoint_url=url, config=config)


def async_bedrock_at(url):
    from aiobotocore.config import AioConfig
    from aiobotocore.session import get_session

    config = AioConfig(retries={"total_max_attempts": 1})
    return get_session().create_client("bedrock-runtime", endpoint_url=url, config=config, **_AWS_KEYS)


class Redirected(httpx2.HTTPTransport):
    """Whatever host the client names, the request goes to the scripted provider."""

    def __init__(self, url):
        super().__init__()
        self._url = httpx2.URL(url)

    def handle_request(self, request):
        url = self._url.copy_with(raw_path=request.url.raw_path)
        return super().handle_request(
            httpx2.Request(request.method, url, headers=request.headers, stream=request.stream)
        )


class Way(NamedTuple):
    ask: Callable[[str], str]
    """From the provider's address to the answer's text."""
    answer: Callable
    cost_usd: float


WAYS: dict[str, Way] = {}


def way(answer, cost_usd):
    def register(ask):
        is_async = asyncio.iscoroutinefunction(ask)
        WAYS[ask.__name__] = Way((lambda url: asyncio.run(ask(url))) if is_async else ask, answer, cost_usd)
        return ask

    return register


def _whole(body, *arguments):
    return lambda: whole(body(*arguments))


def _delta(chunk):
    return "".join(choice.delta.content or "" for choice in chunk.choices)


@way(_whole(answers.chat), answers.GPT_5_MINI)
def openai_chat(url):
    return openai_at(url).chat.completions.create(**GPT).choices[0].message.content


@way(answers.chat_stream, answers.GPT_5_MINI)
def openai_chat_stream(url):
    return "".join(map(_delta, openai_at(url).chat.completions.create(**GPT_STREAM)))


@way(_whole(answers.chat), answers.GPT_5_MINI)
async def openai_chat_async(url):
    async with openai_at(url, openai.AsyncOpenAI) as client:
        return (await client.chat.completions.create(**GPT)).choices[0].message.content


@way(answers.chat_stream, answers.GPT_5_MINI)
async def openai_chat_stream_async(url):
    async with openai_at(url, openai.AsyncOpenAI) as client:
        return "".join([_delta(chunk) async for chunk in await client.chat.completions.create(**GPT_STREAM)])


@way(answers.chat_stream, answers.GPT_5_MINI)
async def openai_chat_stream_over_aiohttp(url):
    async with openai_at(url, openai.AsyncOpenAI, http_client=openai.DefaultAioHttpClient()) as client:
        return "".join([_delta(chunk) async for chunk in await client.chat.completions.create(**GPT_STREAM)])


@way(_whole(answers.chat), answers.GPT_5_MINI)
def openai_raw_response(url):
    with openai_at(url).chat.completions.with_streaming_response.create(**GPT) as response:
        return response.json()["choices"][0]["message"]["content"]


@way(_whole(answers.chat), answers.GPT_5_MINI)
def azure_deployment(url):
    client = openai.AzureOpenAI(azure_endpoint=url, api_key=KEY, api_version="2025-04-01-preview", max_retries=0)
    return client.chat.completions.create(model="prod-eu", messages=MESSAGES).choices[0].message.content


@way(_whole(answers.response), answers.GPT_5_MINI)
def openai_responses(url):
    return openai_at(url).responses.create(model="gpt-5-mini", input=PROMPT).output_text


@way(answers.response_stream, answers.GPT_5_MINI)
def openai_responses_stream(url):
    with openai_at(url).responses.stream(model="gpt-5-mini", input=PROMPT) as stream:
        return stream.get_final_response().output_text


@way(answers.response_stream, answers.GPT_5_MINI)
async def openai_responses_stream_async(url):
    async with openai_at(url, openai.AsyncOpenAI) as client:
        stream = await client.responses.create(model="gpt-5-mini", input=PROMPT, stream=True)
        return "".join([event.delta async for event in stream if event.type == "response.output_text.delta"])


@way(_whole(answers.message), answers.HAIKU)
def anthropic_messages(url):
    return anthropic_at(url).messages.create(**CLAUDE).content[0].text


@way(answers.message_stream, answers.HAIKU)
def anthropic_stream(url):
    with anthropic_at(url).messages.stream(**CLAUDE) as stream:
        return "".join(stream.text_stream)


@way(_whole(answers.message), answers.HAIKU)
async def anthropic_beta_async(url):
    async with anthropic_at(url, anthropic.AsyncAnthropic) as client:
        return (await client.beta.messages.create(**CLAUDE)).content[0].text


@way(answers.message_stream, answers.HAIKU)
async def anthropic_stream_async(url):
    async with anthropic_at(url, anthropic.AsyncAnthropic) as client, client.messages.stream(**CLAUDE) as stream:
        return await stream.get_final_text()


def _sonnet():
    return answers.message("claude-sonnet-4-5-20250929")


def _sonnet_in_frames():
    *bodies, last = answers.message_events(_sonnet())
    metrics = {"inputTokenCount": 1000, "outputTokenCount": 500, "cacheReadInputTokenCount": 1000}
    return amazon_chunks([*bodies, {**last, "amazon-bedrock-invocationMetrics": metrics}])


_REGIONAL_SONNET = answers.SONNET * 1.1


@way(_whole(_sonnet), _REGIONAL_SONNET)
def anthropic_bedrock(url):
    return anthropic_on_bedrock(url).messages.create(**{**CLAUDE, "model": BEDROCK_SONNET}).content[0].text


@way(_sonnet_in_frames, answers.SONNET)
async def anthropic_bedrock_global_stream_async(url):
    request = {**CLAUDE, "model": BEDROCK_SONNET.replace("us.", "global.")}
    async with anthropic_on_bedrock(url, anthropic.AsyncAnthropicBedrock) as client:  # noqa: SIM117
        async with client.messages.stream(**request) as stream:
            return await stream.get_final_text()


@way(_whole(_sonnet), answers.SONNET)
def anthropic_vertex(url):
    return anthropic_on_vertex(url).messages.create(**{**CLAUDE, "model": "claude-sonnet-4-5@20250929"}).content[0].text


@way(lambda: answers.message_stream(_sonnet()), answers.SONNET)
def anthropic_vertex_stream(url):
    with anthropic_on_vertex(url).messages.stream(**{**CLAUDE, "model": "claude-sonnet-4-5@20250929"}) as stream:
        return stream.get_final_text()


@way(_whole(answers.gemini), answers.GEMINI_FLASH)
def gemini(url):
    with gemini_at(url) as client:
        return client.models.generate_content(**GEMINI).text


@way(answers.gemini_stream, answers.GEMINI_FLASH)
def gemini_stream(url):
    with gemini_at(url) as client:
        return "".join(chunk.text for chunk in client.models.generate_content_stream(**GEMINI))


@way(_whole(answers.gemini), answers.GEMINI_FLASH)
async def gemini_async(url):
    client = gemini_at(url)
    async with client.aio as aio:
        return (await aio.models.generate_content(**GEMINI)).text


@way(answers.gemini_stream, answers.GEMINI_FLASH)
async def gemini_stream_async(url):
    client = gemini_at(url)
    async with client.aio as aio:
        return "".join([chunk.text async for chunk in await aio.models.generate_content_stream(**GEMINI)])


@way(answers.gemini_stream, answers.GEMINI_FLASH)
def gemini_vertex_stream(url):
    with gemini_on_vertex(url) as client:
        return "".join(chunk.text for chunk in client.models.generate_content_stream(**GEMINI))


@way(_whole(answers.gemini), answers.GEMINI_FLASH)
async def gemini_vertex_async(url):
    client = gemini_on_vertex(url)
    async with client.aio as aio:
        return (await aio.models.generate_content(**GEMINI)).text


def _converse_delta(event):
    return event["contentBlockDelta"]["delta"]["text"] if "contentBlockDelta" in event else ""


@way(_whole(answers.converse), answers.NOVA_PRO)
def boto3_converse(url):
    return bedrock_at(url).converse(**NOVA)["output"]["message"]["content"][0]["text"]


@way(answers.converse_stream, answers.NOVA_PRO)
def boto3_converse_stream(url):
    return "".join(map(_converse_delta, bedrock_at(url).converse_stream(**NOVA)["stream"]))


@way(_whole(_sonnet), _REGIONAL_SONNET)
def boto3_invoke(url):
    body = bedrock_at(url).invoke_model(modelId=BEDROCK_SONNET, body=json.dumps(CLAUDE))["body"]
    return json.load(body)["content"][0]["text"]


@way(_sonnet_in_frames, _REGIONAL_SONNET)
def boto3_invoke_stream(url):
    stream = bedrock_at(url).invoke_model_with_response_stream(modelId=BEDROCK_SONNET, body=json.dumps(CLAUDE))["body"]
    return "".join(json.loads(event["chunk"]["bytes"]).get("delta", {}).get("text", "") for event in stream)


@way(_whole(answers.converse), answers.NOVA_PRO)
async def aiobotocore_converse(url):
    async with async_bedrock_at(url) as client:
        return (await client.converse(**NOVA))["output"]["message"]["content"][0]["text"]


@way(answers.converse_stream, answers.NOVA_PRO)
async def aiobotocore_converse_stream(url):
    async with async_bedrock_at(url) as client:
        return "".join([_converse_delta(event) async for event in (await client.converse_stream(**NOVA))["stream"]])


@way(_whole(answers.chat), answers.GPT_5_MINI)
def plain_httpx(url):
    return httpx.post(f"{url}/v1/chat/completions?key={KEY}", json=GPT).json()["choices"][0]["message"]["content"]


@way(_whole(answers.chat), answers.GPT_5_MINI)
def plain_requests(url):
    return requests.post(f"{url}/v1/chat/completions", json=GPT).json()["choices"][0]["message"]["content"]
