"""Failure reasons, from the errors that real clients raise."""

import json
import subprocess
import sys
import urllib.request
import uuid
from types import SimpleNamespace

import anthropic
import botocore.config
import botocore.session
import httpx
import openai
import pytest
from google import genai

from spanledger.instrumentation import instrument, run, task
from tests.support import provider as scripted
from tests.support.agents import model_for
from tests.support.programs import local_url, reserved_port
from tests.support.provider import MockProvider

pytestmark = pytest.mark.programs

HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(params=[True, False], ids=["with text", "without text"])
def tracing(tracing, request):
    return instrument(content=request.param)


def ask_openai(provider):
    with openai.OpenAI(base_url=provider.url, api_key="none", max_retries=0) as client:
        client.chat.completions.create(model="gpt-5-mini", messages=HELLO)


def ask_anthropic(provider):
    with anthropic.Anthropic(base_url=provider.url, api_key="none", max_retries=0) as client:
        client.messages.create(model="claude-haiku-4-5", max_tokens=9, messages=HELLO)


def ask_gemini(provider):
    with genai.Client(api_key="none", vertexai=False, http_options={"base_url": provider.url}) as client:
        client.models.generate_content(model="gemini-3-flash-preview", contents="hello")


def ask_bedrock(provider):
    client = botocore.session.get_session().create_client(
        "bedrock-runtime",
        region_name="us-east-1",
        endpoint_url=provider.url,
        aws_access_key_id="none",
        aws_secret_access_key="none",
        config=botocore.config.Config(retries={"total_max_attempts": 1}, defaults_mode="legacy"),
    )
    client.converse(modelId="m", messages=[{"role": "user", "content": [{"text": "hello"}]}])


CLIENTS = {
    "openai": ask_openai,
    "anthropic": ask_anthropic,
    "google-genai": ask_gemini,
    "botocore": ask_bedrock,
    "httpx": lambda provider: httpx.post(f"{provider.url}/jobs/{uuid.uuid4()}").raise_for_status(),
    "urllib": lambda provider: urllib.request.urlopen(provider.url, b"{}"),
    "langchain": lambda provider: model_for("gemini", provider).invoke("hello"),
}


def json_body(n):
    message = f"Failed on 10.0.{n}.7:{8000 + n} after {n * 211} ms and {500 + n} tokens. Quote {uuid.uuid4()}."
    return {"error": {"type": "api_error", "message": message}, "message": message, "request_id": f"req_{n}Xy"}


BODIES = {
    "json": lambda status, n: json.dumps(json_body(n)),
    "empty": lambda status, n: "",
    "proxy's page": lambda status, n: f"<html><title>{status} Error</title><body>nginx/1.2{n}.0</body></html>",
}


def groups_after(tracing, failures):
    """Runs each (label, action) as a task that must fail. Returns the labels of each reason's tasks."""
    with run("r"):
        for label, action in failures:
            with pytest.raises(BaseException), task(tags={"label": str(label)}):  # noqa: B017, PT011
                action()
    assert tracing.flush()
    reasons = tracing.ledger.failures().reasons
    return sorted([row.tags["label"] for row in tracing.ledger.failures(reason=one.reason_id).tasks] for one in reasons)


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("client", CLIENTS)
def test_each_http_status_is_one_reason(client, body, tracing, monkeypatch):
    def refused(status, n):
        def answer(handler, *_):
            text = BODIES[body](status, n).encode()
            handler.send_response(status, "Error")  # one phrase for all, so that only the number differs
            handler.send_header("Content-Length", str(len(text)))
            handler.end_headers()
            handler.wfile.write(text)

        monkeypatch.setattr(scripted._Handler, "_fail", answer)
        with MockProvider() as provider:  # on a new port each time
            CLIENTS[client](provider)

    statuses = [500, 504, 520, 522] * 2
    failures = [(status, lambda args=(status, n): refused(*args)) for n, status in enumerate(statuses, 1)]
    assert groups_after(tracing, failures) == [[str(status)] * 2 for status in statuses[:4]]


def test_each_exit_code_and_signal_is_one_reason(tracing, tmp_path):
    def shell(script):
        path = tmp_path / f"{uuid.uuid4()}.sh"
        path.write_text(script)
        return lambda: subprocess.run(["sh", str(path)], check=True)

    scripts = ["exit 1", "exit 137", "exit 2", "kill -KILL $$", "kill -TERM $$"]
    failures = [(script, shell(script)) for script in scripts * 2]
    failures += [(f"own {code}", lambda code=code: sys.exit(code)) for code in (1, 2, 1, 2)]
    failures += [("slow", lambda s=s: subprocess.run(["sleep", "9"], timeout=s)) for s in (0.01, 0.025)]
    assert groups_after(tracing, failures) == [[label] * 2 for label in [*scripts, "own 1", "own 2", "slow"]]


@pytest.mark.parametrize("client", CLIENTS)
def test_refused_connections_are_one_reason_whatever_the_address(client, tracing):
    with reserved_port() as one, reserved_port() as other:
        nobody = [SimpleNamespace(url=local_url(port)) for port in (one, other)]
        failures = [("refused", lambda provider=provider: CLIENTS[client](provider)) for provider in nobody]
        assert groups_after(tracing, failures) == [["refused"] * 2]
