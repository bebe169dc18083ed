"""Diagnostic codes, from the exceptions that the real client libraries raise."""

import pytest

from spanledger.instrumentation import run, task
from tests.support import provider as scripted
from tests.support.agents import QUESTION, agent_for, conversation, model_for
from tests.support.provider import Reply

OPENAI_TOO_LONG = (
    "This model's maximum context length is 128000 tokens. However, your messages resulted in 130532 tokens."
)
GEMINI_TOO_LONG = "The input token count (1200000) exceeds the maximum number of tokens allowed (1048576)."


def code_of(tracing):
    assert tracing.flush()
    (row,) = tracing.ledger.run_usage("r").items
    assert row.complete
    return row.diagnostic_code


@pytest.mark.parametrize(
    ("api", "status", "message", "code"),
    [
        *((api, 429, "Slow down.", "rate_limited") for api in ("openai", "anthropic", "gemini")),
        *((api, 500, "Sorry.", "task_failed") for api in ("openai", "anthropic", "gemini")),
        ("openai", 400, OPENAI_TOO_LONG, "context_length_exceeded"),
        ("anthropic", 400, "prompt is too long: 210000 tokens > 200000 maximum", "context_length_exceeded"),
        ("gemini", 400, GEMINI_TOO_LONG, "context_length_exceeded"),
        (
            "gemini",
            400,
            "Function call is missing a thought_signature in functionCall parts.",
            "thought_signature_missing",
        ),
    ],
)
def test_refusals(api, status, message, code, tracing, provider, monkeypatch):
    fail = scripted._Handler._fail
    monkeypatch.setattr(scripted._Handler, "_fail", lambda handler, status, _: fail(handler, status, message))
    provider.add(Reply(status=status))
    with run("r"), pytest.raises(Exception, match=message[:10]), task():
        model_for(api, provider).invoke("hello")
    assert code_of(tracing) == code


def test_recursion_limit(tracing, provider):
    provider.add(*(conversation()[0] for _ in range(3)))
    with run("r"), pytest.raises(RecursionError), task():
        agent_for(provider).invoke(QUESTION, {"recursion_limit": 3})
    assert code_of(tracing) == "recursion_limit"


def test_a_clients_own_timeout(tracing, provider):
    provider.add(Reply(delay=30))
    with run("r"), pytest.raises(Exception, match="timed out"), task():
        model_for("openai", provider, timeout=0.2).invoke("hello")
    assert tracing.flush()
    (row,) = tracing.ledger.run_usage("r").items
    assert (row.diagnostic_code, row.gaps.cut_off_calls) == ("agent_timeout", 1)


@pytest.mark.parametrize(
    ("error", "own_code", "code"),
    [
        (KeyError("429.py"), None, "summary_failed"),
        (TimeoutError(), None, "agent_timeout"),
        (TimeoutError(), "mine", "mine"),
    ],
)
def test_the_applications_codes(error, own_code, code, tracing):
    def work():
        with task() as current:
            current.diagnostic_code = own_code
            raise error

    with run("r", default_diagnostic_code="summary_failed"), pytest.raises(type(error)):
        work()
    assert code_of(tracing) == code
