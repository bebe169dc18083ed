"""What an answer says beside its usage changes the charge. Dollars are worked out from the sellers' price pages."""

import json
from datetime import datetime

import httpx2
import pytest
import time_machine
from genai_prices import extract_usage
from opentelemetry import trace

from spanledger.ledger.dialects.payloads.responses import read_response
from spanledger.ledger.dialects.values import NumberReader
from tests.support import answers
from tests.support.answers import GEMINI_FLASH, GPT_5_MINI, HAIKU, MESSAGES, NOVA_PRO
from tests.support.cases import FOLDER
from tests.support.wire import amazon_frames, events

ASSUMED = {"calls_at_assumed_rate": 1}
REPORTED = {path.stem: json.loads(path.read_text()) for path in sorted((FOLDER / "answers").glob("*.json"))}
# Their seller's rule is not documented, or depends on what the answer does not say. Every other one must be exact.
FLAGGED = (
    "azure-government",
    "azure-resold-model",
    "own-vllm-on-modal",
    "perplexity-request-fee",
    "subscription",
    "zhipu-length-band",
)

OPENAI, ANTHROPIC = "https://api.openai.com/v1", "https://api.anthropic.com/v1/messages"
GOOGLE = "https://generativelanguage.googleapis.com/v1beta/models/gemini-2.5-flash:generateContent"
BEDROCK = "https://bedrock-runtime.us-east-1.amazonaws.com/model/us.amazon.nova-pro-v1:0/converse"
REQUEST = {"model": "any", "messages": MESSAGES, "input": "Hello", "contents": []}


def post(url, body, headers=(), request=REQUEST):
    """Sends a request to a mock, which answers with a whole body, or with the pieces of a stream."""
    headers, content = {"content-type": "application/json", **dict(headers)}, body
    if isinstance(body, dict):
        content = json.dumps(body)
    elif not isinstance(body, str):
        headers, content = {"content-type": body.content_type}, b"".join(body.chunks)
    mock = httpx2.MockTransport(lambda _: httpx2.Response(200, headers=headers, content=content))
    with httpx2.Client(transport=mock) as client:
        client.post(url, json=request)


@pytest.mark.parametrize("name", REPORTED)
def test_a_reported_case(name, recording):
    case = REPORTED[name]
    with time_machine.travel(datetime.fromisoformat(case["at"])), recording() as seen:
        post(
            case["url"],
            case["body"],
            {"content-type": case["content_type"], **case.get("headers", {})},
            case["request"],
        )
    figures = {field: seen.summary[field] for field in case["summary"]}
    if name in FLAGGED:
        assert case["or_flagged"]
        assert (figures | {"estimated_cost_usd": 0}, seen.flags) == (
            case["summary"] | {"estimated_cost_usd": 0},
            ASSUMED,
        )
    else:
        assert (figures, seen.flags) == (pytest.approx(case["summary"], abs=1e-9), {})


def refusal(category, output_tokens=0, **more):
    details = {"stop_reason": "refusal", "stop_details": {"type": "refusal", "category": category}} | more
    body = answers.message(output_tokens=output_tokens) | details
    stream = answers.message_events(body)
    stream[0]["message"]["stop_details"], stream[-2]["delta"] = None, details
    return ANTHROPIC, body, events(stream)


def grounded(usage=(), **candidate):
    body = answers.gemini(usage, **candidate)
    return GOOGLE, body, answers.gemini_stream(body)


def response(*items, **fields):
    body = answers.response(items=[{"id": "item", **item} for item in items], **fields)
    return f"{OPENAI}/responses", body, answers.response_stream(body)


def chat(host, model="gpt-5-mini", usage=(), **fields):
    body = answers.chat(model, usage, **fields)
    return f"https://{host}/v1/chat/completions", body, answers.chat_stream(body)


def with_groqs_tools(*names):
    url, body, _ = chat("api.groq.com", "openai/gpt-oss-120b", {"prompt_tokens_details": None})
    tools = [{"index": index, "type": "browser_search", "name": name} for index, name in enumerate(names)]
    body["choices"][0]["message"]["executed_tools"] = tools
    begun_and_ended = [{"choices": [{"delta": {"executed_tools": [tool]}}]} for tool in tools * 2]
    return url, body, events([*begun_and_ended, {**body, "choices": [{"finish_reason": "stop"}]}], done=True)


def guarded(stop_reason="end_turn", usage=None, **units):
    body = answers.converse() | {"stopReason": stop_reason}
    assessed = {"g": {"invocationMetrics": {"usage": units}}}
    body |= {"trace": {"guardrail": {"inputAssessment": assessed}}} if units else {}
    body["usage"] = usage or body["usage"]
    last = {name: body[name] for name in ("usage", "metrics", "trace") if name in body}
    return BEDROCK, body, amazon_frames([("messageStop", {"stopReason": stop_reason}), ("metadata", last)])


TOOL_TOKENS = {"toolUsePromptTokenCount": 9000, "totalTokenCount": 11_500}
SEARCHED = {"webSearchQueries": ["a", "b", "a"], "groundingChunks": [{"web": {"uri": "u"}}]}
GPT_OSS = (2000 * 0.33 + 500 * 0.71) / 1e6
WRITES = {"cache_write_tokens": 1000, "cache_write_tokens_details": {"ttl_30m_tokens": 400, "ttl_12h_tokens": 600}}
NO_TOKENS = {"inputTokens": 0, "outputTokens": 0, "totalTokens": 0}
REFUSED_INPUT = (1000 * 1 + 1000 * 0.1) / 1e6

# The address with the answer, whole and streamed, its dollars, and its flags.
ANSWERS = {
    "a free refusal": (refusal("general_harms"), 0, {}),
    "a refusal in no category": (refusal(None), 0, {}),
    "a billed refusal": (refusal("bio"), REFUSED_INPUT, {}),
    "a refusal after output": (refusal("cyber", 500), HAIKU, {}),
    "a refusal in a new category": (refusal("astrology"), REFUSED_INPUT, ASSUMED),
    "a refusal without details": (refusal(None, stop_details=None), REFUSED_INPUT, ASSUMED),
    "the context of a search": (grounded(TOOL_TOKENS, groundingMetadata=SEARCHED), GEMINI_FLASH + 0.035, {}),
    "the context of a page": (
        grounded(
            TOOL_TOKENS, groundingMetadata={"groundingChunks": [{"web": {"uri": "u"}}]}, urlContextMetadata={"a": 1}
        ),
        GEMINI_FLASH + 9000 * 0.3 / 1e6,
        {},
    ),
    "the context of both": (
        grounded(TOOL_TOKENS, groundingMetadata=SEARCHED, urlContextMetadata={"urlMetadata": [{}]}),
        GEMINI_FLASH + 0.035 + 9000 * 0.3 / 1e6,
        ASSUMED,
    ),
    "a search for images": (grounded(groundingMetadata={"imageSearchQueries": ["a"]}), GEMINI_FLASH + 0.035, {}),
    "maps, with queries": (
        grounded(groundingMetadata={"webSearchQueries": ["a", "b"], "groundingChunks": [{"maps": {"uri": "u"}}]}),
        GEMINI_FLASH + 0.025,
        {},
    ),
    "one's own data on Vertex": (
        grounded(groundingMetadata={"groundingChunks": [{"retrievedContext": {"uri": "u"}}]}),
        GEMINI_FLASH,
        ASSUMED,
    ),
    "a search of files": (
        grounded(groundingMetadata={"groundingChunks": [{"retrievedContext": {"fileSearchStore": "s"}}]}),
        GEMINI_FLASH,
        {},
    ),
    "a new kind of source": (
        grounded(groundingMetadata={"groundingChunks": [{"shops": {"a": 1}}]}),
        GEMINI_FLASH,
        ASSUMED,
    ),
    "grounding that was not used": (
        grounded(groundingMetadata={"retrievalMetadata": {"score": 0.1}}),
        GEMINI_FLASH,
        {},
    ),
    "a hosted shell": (
        response({"type": "shell_call", "environment": {"type": "container_reference"}}),
        GPT_5_MINI,
        ASSUMED,
    ),
    "a local shell": (response({"type": "shell_call", "environment": {"type": "local"}}), GPT_5_MINI, {}),
    "a new hosted tool": (response({"type": "telescope_call"}), GPT_5_MINI, ASSUMED),
    "tools that cost their tokens": (response({"type": "mcp_call"}, {"type": "computer_call"}), GPT_5_MINI, {}),
    "writes for twelve hours": (
        response(
            model="gpt-6.1-terra", usage={"input_tokens": 2000, "output_tokens": 500, "input_tokens_details": WRITES}
        ),
        (1000 * 1 + 400 * 1.25 + 600 * 2.5 + 500 * 5) / 1e6,
        {},
    ),
    "Groq's searches": (with_groqs_tools("browser.search", "browser.search"), GPT_OSS + 0.01, {}),
    "a page that Groq opens": (with_groqs_tools("browser.search", "browser.open"), GPT_OSS + 0.005, ASSUMED),
    "searches that are not counted": (chat("api.openai.com", web_search=[{"link": "u"}]), GPT_5_MINI, ASSUMED),
    "searches that LiteLLM counts among the tokens' details": (
        chat("proxy.example", "gemini-3.5-flash", {"prompt_tokens_details": {"web_search_requests": 3}}),
        (2000 * 1.5 + 500 * 9) / 1e6 + 3 * 0.014,
        {},
    ),
    "sources that a search used": (chat("proxy.example", usage={"num_sources_used": 4}), GPT_5_MINI, ASSUMED),
    "a guardrail": (guarded(topicPolicyUnits=2, wordPolicyUnits=2), NOVA_PRO + 2 * 0.00015, {}),
    "a guardrail that stops the prompt": (guarded("guardrail_intervened", NO_TOKENS, topicPolicyUnits=2), 0.0003, {}),
    "a guardrail with a new policy": (guarded(mannersPolicyUnits=2), NOVA_PRO, ASSUMED),
    "a guardrail without its trace": (guarded("guardrail_intervened"), NOVA_PRO, ASSUMED),
    "OpenRouter's bare cost": (chat("openrouter.ai", "openai/gpt-5-mini", {"cost": 0.4}), 0.4, {}),
    "OpenRouter's cost of nothing": (chat("openrouter.ai", "openai/gpt-5-mini", {"cost": 0}), 0, {}),
    "a proxy's estimate": (chat("llm.example.com", usage={"cost": 0.4}), GPT_5_MINI, {}),
}


@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("name", ANSWERS)
def test_beside_the_usage(name, streamed, recording):
    (url, body, stream), cost_usd, flags = ANSWERS[name]
    with recording() as seen:
        post(url, stream if streamed else body | {"id": name, "responseId": name})
    assert (seen.cost, seen.calls, seen.flags) == (cost_usd, (1, 0), flags)
    assert seen.task.cost_usd == seen.cost


@pytest.mark.parametrize(
    "body",
    [
        {"base_resp": {"status_code": 1002}, "choices": None, "usage": {"total_tokens": 0}},
        {"code": 1113, "msg": "no balance", "success": False},
        {"error_code": 17, "error_msg": "limit"},
        {"object": "error", "message": "no such model"},
        {"errors": [{"code": 5007}], "result": {}},
        events([{"code": 1113, "message": "no balance"}]),
        events([{"base_resp": {"status_code": 1008}, "choices": None}]),
    ],
)
def test_an_error_inside_http_200_is_free_and_no_gap(body, recording):
    with recording() as seen:
        post(f"{OPENAI}/chat/completions", body)
    assert (seen.summary.estimated_cost_usd, seen.calls, seen.flags) == (0, (0, 1), {})


@pytest.mark.parametrize(
    "body", [{"code": 200}, {"base_resp": {"status_code": 0}}, answers.chat(code=7) | {"usage": None}]
)
def test_an_answer_that_is_no_error_keeps_its_gap(body, recording):
    with recording() as seen:
        post(f"{OPENAI}/chat/completions", body)
    assert seen.flags == {"calls_without_usage": 1}


@pytest.mark.parametrize("header", ["cf-aig-cache-status", "Helicone-Cache", "x-portkey-cache-status", "X-Cache"])
def test_a_gateways_hit_is_free_and_leaves_the_first_answer_its_cost(header, recording):
    body = answers.chat()
    with recording() as seen:
        for status in ("MISS", "HIT", "SEMANTIC HIT"):
            post("https://gateway.example/v1/chat/completions", body, {header: status})
    assert (seen.cost, seen.task.cost_usd, seen.flags) == (GPT_5_MINI, pytest.approx(GPT_5_MINI), {})


@pytest.mark.parametrize(
    ("headers", "cost_usd", "flags"),
    [
        ({"x-litellm-cache-key": "1f"}, 0, {}),
        ({"x-cache-status": "STALE"}, 0, {}),
        ({"x-acme-cache-result": "hit"}, GPT_5_MINI, {"possible_duplicates": 1}),
        ({"x-acme-cached": "true"}, GPT_5_MINI, {"possible_duplicates": 1}),
        ({"x-prompt-cache": "hit", "cf-cache-status": "DYNAMIC", "cache-control": "no-cache"}, GPT_5_MINI, {}),
    ],
)
def test_a_hit_in_an_unknown_cache_is_a_doubt(headers, cost_usd, flags, recording):
    with recording() as seen:
        post("https://gateway.example/v1/chat/completions", answers.chat(), headers)
    assert (seen.cost, seen.flags) == (cost_usd, flags)


@pytest.mark.parametrize("beside", [{}, {"is_byok": False}])
def test_openrouters_cost_is_the_charge_even_without_tokens(beside, recording):
    with recording() as seen:
        post("https://openrouter.ai/api/v1/chat/completions", answers.chat() | {"usage": {"cost": 0.4, **beside}})
    assert (seen.cost, seen.task.cost_usd, seen.flags) == (0.4, 0.4, {"calls_without_usage": 1})


def test_a_hit_that_only_the_body_tells_of(recording):
    with recording() as seen:
        post("https://gateway.example/v1/chat/completions", answers.chat(extra={"debug": {"cache_hit": True}}))
    assert seen.flags == {"possible_duplicates": 1}


def test_a_region_that_only_a_gateways_path_shows(recording):
    model = "projects/p/locations/europe-west4/publishers/google/models/gemini-3.5-flash"
    with recording() as seen:
        post(f"https://gateway.example/v1/{model}:generateContent", answers.gemini() | {"modelVersion": None})
    assert (seen.cost, seen.flags) == ((1000 * 1.5 + 1000 * 0.15 + 500 * 9) * 1.1 / 1e6, {})


def test_a_guardrail_that_only_the_request_names(recording):
    with recording() as seen:
        post(BEDROCK, answers.converse(), request=REQUEST | {"guardrailConfig": {"guardrailIdentifier": "g"}})
    assert (seen.cost, seen.flags) == (NOVA_PRO, ASSUMED)


@pytest.mark.parametrize(("path", "flags"), [("paas", {}), ("coding/paas", ASSUMED)])
def test_a_subscription_that_only_the_path_shows(path, flags, recording):
    with recording() as seen:
        post(f"https://api.z.ai/api/{path}/v4/chat/completions", answers.chat("glm-4.7"))
    assert seen.flags == flags


@pytest.mark.parametrize("limit", [32, 128])
def test_a_limit_on_the_length_of_attributes_loses_nothing(limit, recording, monkeypatch):
    monkeypatch.setattr(trace.get_tracer_provider()._span_limits, "max_span_attribute_length", limit)
    advisor = {"type": "advisor_message", "model": "claude-opus-4-8", "input_tokens": 100_000, "output_tokens": 3000}
    unknown = {f"dreaming_{'a' * length}_tokens": 77 + length for length in range(1, 9)}
    with recording() as seen:
        post(ANTHROPIC, answers.message(iterations=[advisor | {"cache_read_input_tokens": 0}] * 3, **unknown))
    assert (seen.cost, seen.flags) == (HAIKU + 3 * (100_000 * 5 + 3000 * 25) / 1e6, {"unread_usage": 1})
    assert "dreaming_a" in seen.summary.advice[0].message


DETAILS = {"prompt_tokens_details": {"cached_tokens": 600, "cache_write_tokens": 200, "audio_tokens": 150}}
DETAILS |= {"completion_tokens_details": {"reasoning_tokens": 120, "audio_tokens": 70}}
LIFETIMES = {"ephemeral_5m_input_tokens": 100, "ephemeral_1h_input_tokens": 300}
BY_MODALITY = {
    "promptTokensDetails": [{"modality": "AUDIO", "tokenCount": 700}, {"modality": "VIDEO", "tokenCount": 90}]
}
BY_MODALITY |= {"cacheTokensDetails": [{"modality": "AUDIO", "tokenCount": 200}], "thoughtsTokenCount": 40}
FIELDS = {"input": "input_tokens", "output": "output_tokens", "reasoning": "output_reasoning_tokens"}
FIELDS |= {name: f"{name}_tokens" for name in ("cache_read", "cache_write", "cache_write_1h")}
UNITS = ("input_audio_tokens", "output_audio_tokens", "cache_audio_read_tokens", "input_video_tokens", "web_searches")


@pytest.mark.parametrize(
    ("provider", "flavor", "body"),
    [
        ("openai", "chat", answers.chat(usage=DETAILS)),
        ("openai", "responses", answers.response()),
        ("openai", "responses", ANSWERS["writes for twelve hours"][0][1]),
        ("openai", "embeddings", answers.embeddings()),
        ("azure", "chat", answers.chat(usage=DETAILS)),
        ("openrouter", "chat", answers.chat("openai/gpt-5-mini", DETAILS)),
        ("anthropic", "default", answers.message(cache_creation_input_tokens=400, cache_creation=LIFETIMES)),
        ("anthropic", "default", answers.message(server_tool_use={"web_search_requests": 2})),
        ("anthropic", "default", answers.message(output_tokens_details={"thinking_tokens": 60})),
        ("google", "default", answers.gemini(BY_MODALITY | {"toolUsePromptTokenCount": 30, "totalTokenCount": 2570})),
        ("aws", "default", answers.converse()),
        ("deepseek", "chat", REPORTED["deepseek-weekend"]["body"]),
        ("groq", "default", answers.chat("openai/gpt-oss-120b")),
        ("perplexity", "default", REPORTED["perplexity-research"]["body"]),
    ],
)
def test_raw_usage_is_read_as_genai_prices_reads_it(provider, flavor, body):
    theirs = extract_usage(body, provider_id=provider, api_flavor=flavor).usage
    ours = read_response(body, NumberReader()).usage
    counts = {name: getattr(ours, field) for field, name in FIELDS.items()} | {
        name: (ours.units or {}).get(name) for name in UNITS
    }
    assert {name: count or 0 for name, count in counts.items()} == {
        name: theirs.reported_value(name) for name in counts
    }
