"""On a seller's host, a request is billed unless it is known to be free. Elsewhere that takes evidence."""

import subprocess
import sys

import httpx2
import pytest

from spanledger.instrumentation import BudgetExceeded, model_call
from tests.support.answers import PROMPT
from tests.support.clients import Redirected, anthropic_at, bedrock_at, gemini_at, openai_at
from tests.support.wire import events, refusal, whole


@pytest.fixture
def send(wire):
    wire.answer_to = lambda _: whole({})
    with httpx2.Client(transport=Redirected(wire.url)) as client:
        yield lambda line, **body: client.request(
            *line.replace(" ", " https://").split(), json=body or {"text": PROMPT}
        )


UNKNOWN = {
    "api.openai.com/v1/widgets/wid_7/confidential/run?key=confidential": "/v1/widgets/*/*/run",
    "eu.api.openai.com/v1/notes/confidential/confidential": "/v1/notes/*/*",
    "api.openai.com/v1/agents/run": "/v1/agents/run",
    "api.anthropic.com/v1/complete": "/v1/complete",
    "api.cursor.com/v1/agents": "/v1/agents",
    "open.bigmodel.cn/api/v1/agents": "/api/v1/agents",
    "shop.cognitiveservices.azure.com/openai/v1/confidential": "/openai/v1/*",
    "shop.cloud.databricks.com/serving-endpoints/confidential/invocations": "/serving-endpoints/*/invocations",
    "router.huggingface.co/hf-inference/models/confidential": "/hf-inference/models/*",
    "api.mistral.ai/v1/conversations": "/v1/conversations",
    "api.elevenlabs.io/v1/text-to-speech/confidential": "/v1/text-to-speech/*",
    "bedrock-agent-runtime.eu-west-1.amazonaws.com/ponder": "/ponder",
    "generativelanguage.googleapis.com/v1beta/models/confidential:dream": "/v1beta/models/*:dream",
    "aiplatform.googleapis.com/v1/projects/confidential/locations/global/jobs": "/v1/projects/*/locations/*/jobs",
}


@pytest.mark.parametrize("address", UNKNOWN)
def test_an_unknown_post_to_a_seller_is_a_gap_that_names_it(address, send, recording):
    with recording() as seen:
        send(f"POST {address}")
    assert (seen.calls, seen.flags) == ((0, 0), {"unread_usage": 1})
    assert f"(POST {address.partition('/')[0]}{UNKNOWN[address]})" in seen.summary.advice[0].message
    assert not any("confidential" in span.to_json() for span in seen.spans)


def test_a_spent_budget_stops_it_and_a_refusal_is_no_gap(send, wire, recording):
    with recording(max_cost=0), pytest.raises(BudgetExceeded):
        send("POST api.openai.com/v1/widgets")
    assert wire.requests == []
    with recording() as seen:
        for status in (404, 429, 500):
            wire.answer_to = lambda _, status=status: refusal(status)
            send("POST api.openai.com/v1/widgets")
    assert (seen.calls, seen.flags) == ((0, 0), {})


USAGE = {"prompt_tokens": 1000, "completion_tokens": 100}
CHAT = {"model": "mistral-small-latest", "choices": [{"finish_reason": "stop"}], "usage": USAGE}
DATABRICKS = "shop.cloud.databricks.com/serving-endpoints/e1/invocations"
COHERE = {"finish_reason": "COMPLETE", "meta": {"billed_units": {"input_tokens": 1000, "output_tokens": 100}}}
STATED = {  # the address, the answer, its output tokens, and whether the gap stays
    "a chat": (DATABRICKS, whole(CHAT), 100, False),
    "a stream": (DATABRICKS, events([CHAT], done=True), 100, False),
    "vectors": (DATABRICKS, whole({"object": "list", "model": "gte", "usage": {"prompt_tokens": 1000}}), 0, False),
    "Cohere": ("api.cohere.com/v1/chat", whole(COHERE), 100, False),
    "Cloudflare": (
        "api.cloudflare.com/client/v4/accounts/a1/ai/run/@cf/meta/llama-3.1-8b-instruct",
        whole({"success": True, "result": {"response": "Tea", "usage": USAGE}}),
        100,
        False,
    ),
    "a conversation": ("api.mistral.ai/v1/conversations", whole({"outputs": [], "usage": USAGE}), 100, True),
    "an agent": ("api.z.ai/api/v1/agents", whole(CHAT), 100, True),
}


@pytest.mark.parametrize("case", STATED)
def test_stated_usage_is_counted_and_only_one_models_response_closes_the_gap(case, send, wire, recording):
    address, answer, output, has_gap = STATED[case]
    wire.answer_to = lambda _: answer
    with recording(max_tokens=1) as seen:
        send(f"POST {address}", model="command-r")
        with pytest.raises(BudgetExceeded):
            send(f"POST {address}")
    summary, gaps = seen.summary, {name: count for name, count in seen.summary.gaps if count}
    assert (seen.calls, summary.total_input_tokens, summary.total_output_tokens) == ((1, 0), 1000, output)
    assert gaps.keys() - {"unpriced_calls"} == ({"unread_usage"} if has_gap else set())


@pytest.mark.parametrize("answer", [CHAT, {"usage": USAGE}])
def test_stated_usage_counts_once_with_a_model_call_around_it(answer, send, wire, recording):
    wire.answer_to = lambda _: whole(answer)
    with recording() as seen, model_call("mistral-small-latest", provider="mistral") as call:
        send("POST api.mistral.ai/v1/conversations")
        call.usage(input_tokens=1000, cached_input_tokens=0, output_tokens=100)
    assert (seen.calls, seen.summary.total_input_tokens, seen.flags) == ((1, 0), 1000, {})
    assert seen.task.cost_usd == seen.cost


def test_no_request_has_to_wait_for_the_price_table():
    script = """
import sys
sys.modules["langchain_core"] = None
from spanledger.instrumentation import instrument
instrument(database=None)
assert "genai_prices.data" in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


PASSING = """
POST aiplatform.googleapis.com/v1/projects/p/locations/l/featureOnlineStores/s/featureViews/v:fetchFeatureValues
POST aiplatform.googleapis.com/v1/projects/p/locations/l/indexEndpoints/1:readIndexDatapoints
POST generativelanguage.googleapis.com/v1beta/tunedModels/m1/permissions
POST api.mistral.ai/v1/libraries
POST api.mistral.ai/v1/agents
POST api.fireworks.ai/v1/accounts/a1/datasets
POST bedrock-agentcore.us-east-1.amazonaws.com/memories/m1/actor/a1/sessions/events
POST bedrock-agentcore.us-east-1.amazonaws.com/memories/m1/actor/a1/sessions/rerank
POST shop.cognitiveservices.azure.com/vision/v3.2/analyze
POST shop.cloud.databricks.com/api/2.0/sql/statements
POST bedrock-runtime.s3.amazonaws.com/upload
GET api.openai.com/v1/widgets
DELETE api.openai.com/v1/containers/c1
POST api.openai.com/v1/widgets/w1/cancel
POST api.openai.com/v1/fine_tuning/jobs/j1/cancel
POST api.openai.com/v1/moderations
POST api.openai.com/v1/files
POST api.openai.com/v1/responses/input_tokens
POST api.openai.com/v1/traces/ingest
POST api.openai.com/v1/threads/t1/messages
POST api.openai.com/v1/organization/projects
POST api.anthropic.com/v1/messages/count_tokens
POST api.anthropic.com/v1/oauth/token
POST api.anthropic.com/v1/sessions/s1/archive
POST api.githubcopilot.com/mcp/
POST generativelanguage.googleapis.com/upload/v1beta/files
POST generativelanguage.googleapis.com/v1beta/models/gemini-2.5-flash:countTokens
POST aiplatform.googleapis.com/v1/projects/p/locations/global/publishers/anthropic/models/count-tokens:rawPredict
POST bedrock-agent.us-east-1.amazonaws.com/agents/
POST bedrock-runtime.us-east-1.amazonaws.com/model/m1/count-tokens
POST storage.googleapis.com/upload/storage/v1/b/shop/o
POST oauth2.googleapis.com/token
POST dynamodb.us-east-1.amazonaws.com/
POST bedrock-agent.s3-us-west-2.amazonaws.com/upload
POST api.cloudflare.com/client/v4/zones/z1/purge_cache
POST westus.api.cognitive.microsoft.com/vision/v3.2/analyze
POST shop--orders.modal.run/orders
POST shop.example/v1/sessions
GET shop.example/v1/sessions/s1
POST shop.example/threads/t1/runs
POST shop.example/containers
POST shop.example/rerank
POST shop.example/api/chat
""".strip().splitlines()


def test_free_endpoints_and_other_services_pass_a_spent_budget_and_leave_nothing(send, wire, recording):
    with recording(max_cost=0) as seen:
        for line in PASSING:
            send(line)
    assert (len(wire.requests), seen.calls, seen.flags) == (len(PASSING), (0, 0), {})
    others = [span.attributes for span in seen.spans if span.instrumentation_scope.name != "spanledger"]
    assert [one["spanledger.meter.outcome"] for one in others] == ["no_call"]  # archiving may bring a session's usage


THROUGH_A_PROXY = {
    "POST /fine_tuning/jobs": lambda url: openai_at(url).fine_tuning.jobs.create(model="gpt-4.1", training_file="f1"),
    "POST /containers": lambda url: openai_at(url).containers.create(name="confidential"),
    "POST /v1/deployments/*/run": lambda url: anthropic_at(url).beta.deployments.run("confidential"),
    "/triggers/*/executions": lambda url: (client := gemini_at(url)).triggers.run("confidential") and client,
    "POST /retrieveAndGenerate": lambda url: bedrock_at(url, service="bedrock-agent-runtime").retrieve_and_generate(
        input={"text": PROMPT}
    ),
    "POST /runtimes/*/invocations": lambda url: bedrock_at(url, service="bedrock-agentcore").invoke_agent_runtime(
        agentRuntimeArn="confidential", payload=b"{}"
    ),
    "data automation": lambda url: bedrock_at(url, service="bedrock-data-automation-runtime").invoke_data_automation(
        inputConfiguration={"bytes": b"1"}, dataAutomationProfileArn="arn"
    ),
}


@pytest.mark.parametrize("named", THROUGH_A_PROXY)
def test_a_sellers_sdk_and_a_billed_path_are_evidence_on_any_host(named, wire, recording):
    wire.answer_to = lambda _: whole({"id": "1"})
    with recording() as seen:
        THROUGH_A_PROXY[named](wire.url)
    assert (seen.calls, seen.flags) == ((0, 0), {"unread_usage": 1})
    assert named in seen.summary.advice[0].message
    with recording(max_cost=0), pytest.raises(BudgetExceeded):
        THROUGH_A_PROXY[named](wire.url)
    assert len(wire.requests) == 1


def test_a_guardrail_by_itself_is_a_call(wire, recording):
    wire.add(whole({"action": "NONE", "assessments": [], "usage": {"topicPolicyUnits": 1, "contentPolicyUnits": 2}}))
    guardrail = {"guardrailIdentifier": "g1", "guardrailVersion": "1", "source": "INPUT", "content": []}
    with recording(max_cost=0.0001) as seen:
        bedrock_at(wire.url).apply_guardrail(**guardrail)
        with pytest.raises(BudgetExceeded):
            bedrock_at(wire.url).apply_guardrail(**guardrail)
    assert (seen.calls, seen.cost, seen.flags) == ((1, 0), 3 * 0.00015, {})
