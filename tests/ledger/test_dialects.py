"""What the readers make of captured traces beyond their totals, and of the same traces without message content."""

import json
import re

import pytest

from tests.support import corpus
from tests.support.spans import Span, batch_of, chat

CONTENT = re.compile(
    r"messages|^(input|output)\.value$|^gen_ai\.(prompt|completion|task\.(in|out)put|system_instructions|tool\.call\.(arg|res))"
    r"|^traceloop\.entity\.(in|out)put|^ai\.(prompt|response\.(text|toolCalls|providerMetadata)|toolCall\.(args|result))"
    r"|llm_request|llm_response|tool_call_args|tool_response"
)
# Without content, a hit in LangChain's cache counts as a call, and has only a caveat.
TOO_HIGH = {"openllmetry-llm-cache-hit"}


def load(store, case, change=lambda span: None):
    for request in corpus.one_span_requests(case, run_id="r"):
        change(corpus.span_of(request))
        store.append(batch_of(request))


def strip(span):
    span["attributes"] = [pair for pair in span.get("attributes", []) if not CONTENT.search(pair["key"])]
    span["events"] = [event for event in span.get("events", []) if not event["name"].startswith("gen_ai.")]


def cut_off(span):
    for pair in span.get("attributes", []):
        if len(pair["value"].get("stringValue", "")) > 90:
            pair["value"]["stringValue"] = pair["value"]["stringValue"][:90]


@pytest.mark.parametrize("change", [strip, cut_off])
@pytest.mark.parametrize("case", sorted(set(corpus.CASES) - TOO_HIGH))
def test_without_content_a_total_is_right_or_says_that_it_is_not(case, change, store, ledger):
    load(store, case, change)
    summary, known = ledger.run_summary("r"), corpus.expected(case)
    want, billed = known["recoverable"], known["billed"]
    assert (summary.llm_step_count, summary.tool_call_count) == (want["model_calls"], want["tool_calls"])
    assert (summary.total_input_tokens or 0) <= billed["input_tokens"]
    whole = (summary.total_input_tokens, summary.total_output_tokens) == (
        billed["input_tokens"],
        billed["output_tokens"],
    )
    if not whole or not summary.failed_llm_step_count:
        assert summary.complete is whole
    if whole and (summary.cached_input_tokens or 0, summary.cache_write_tokens or 0) != (
        billed["cached_input_tokens"],
        billed["cache_write_tokens"],
    ):
        assert summary.caveats.calls_without_cache_detail


@pytest.mark.parametrize(
    "case",
    [
        *("adk-v1-gemini", "langsmith-openai", "openinference-agents-responses", "openinference-langchain-anthropic"),
        *("otel-genai-anthropic-stream", "otel-openai-v2-latest", "pydantic-ai-anthropic", "strands-anthropic"),
        *("traceloop-anthropic-stream", "traceloop-legacy-anthropic", "traceloop-openai-embeddings"),
        *("vercel-ai5-anthropic-stream", "vercel-ai5-gemini", "vercel-ai6-anthropic", "vercel-ai7-anthropic"),
    ],
)
def test_one_conversation_reads_alike_from_every_producer(case, store, ledger):
    load(store, case)
    (row,) = ledger.run_usage("r").items
    steps = [step for step in row.steps if step.role != "system"]
    assert [step.role for step in steps] == ["human", "ai", "tool", "ai", "tool", "tool", "ai"]
    requests = [call for step in steps if step.role == "ai" for call in step.tool_calls]
    results = [step for step in steps if step.role == "tool"]
    assert [call.name for call in requests] == [step.name for step in results] == ["find_order", *["track_parcel"] * 2]
    assert all(isinstance(call.arguments, dict) for call in requests)
    assert all(step.content_preview and "tool_call_id" not in step.content_preview for step in results)
    assert steps[0].content
    assert steps[-1].content
    assert sum(step.output_tokens for step in steps if step.role == "ai") == row.total_output_tokens


@pytest.mark.parametrize(
    ("case", "statuses"),
    [
        ("openllmetry-interrupt-resume", ["interrupted", "completed"]),
        ("openllmetry-cancel-mid-stream", ["cancelled"]),
        ("openllmetry-provider-500", ["failed"]),
        ("openllmetry-with-retry", ["completed"]),
        ("openinference-langchain-plus-openai-no-root", ["completed"]),
    ],
)
def test_statuses(case, statuses, store, ledger):
    load(store, case)
    assert [row.status for row in ledger.run_usage("r").items] == statuses


@pytest.mark.parametrize(
    ("case", "name"), [("openllmetry-subagent", "warehouse"), ("pydantic-ai-delegation", "researcher")]
)
def test_a_delegation_is_listed_and_its_calls_bear_its_name(case, name, store, ledger):
    load(store, case)
    detail = ledger.task(ledger.run_usage("r").items[0].task_id)
    (record,) = detail.subagents
    own = [call for call in detail.calls if call.agent == name]
    assert (record.name, record.tool_use_count, record.tool_status, len(own)) == (name, 1, "completed", 3)
    assert record.total_tokens == sum(call.total_tokens for call in own)


def vercel_5(provider, model, **usage):
    attributes = {"ai.operationId": "ai.streamText.doStream", "ai.model.provider": provider, "ai.model.id": model}
    return Span("stream", 0, 10, attributes | {f"ai.usage.{name}": count for name, count in usage.items()}, scope="ai")


def test_vercel_5_streams_add_thoughts_for_gemini_but_not_for_openai(send, ledger):
    counts = {"inputTokens": 100, "outputTokens": 30, "reasoningTokens": 20, "cachedInputTokens": 64}
    send(vercel_5("google.generative-ai", "gemini-2.5-flash", **counts), run="gemini")
    send(vercel_5("openai.chat", "gpt-5-mini", **counts), run="openai")
    totals = [ledger.run_summary(run) for run in ("gemini", "openai")]
    assert [(one.total_input_tokens, one.total_output_tokens, one.complete) for one in totals] == [
        (100, 50, True),
        (100, 30, True),
    ]


def test_the_agents_sdk_on_chat_completions_cannot_report_the_cache(send, ledger):
    attributes = {"openinference.span.kind": "LLM", "llm.system": "openai", "llm.model_name": "gpt-5-mini"}
    attributes |= {"llm.token_count.prompt": 5000, "llm.token_count.completion": 5}
    send(Span("generation", 0, 10, attributes, scope="openinference.instrumentation.openai_agents"))
    assert (ledger.run_summary("r").complete, ledger.run_summary("r").caveats.calls_without_cache_detail) == (True, 1)


def test_langsmith_on_anthropic_adds_up_writes_by_lifetime(send, ledger):
    details = {"cache_read": 0, "cache_creation": 0, "ephemeral_5m_input_tokens": 600, "ephemeral_1h_input_tokens": 400}
    usage = json.dumps({"input_tokens": 1000, "output_tokens": 0, "input_token_details": details})
    more = {"langsmith.span.kind": "llm", "langsmith.metadata.usage_metadata": usage}
    send(chat(tokens=(1000, 0), model="claude-sonnet-4-5", provider="anthropic", scope="langsmith", more=more))
    assert ledger.run_summary("r").estimated_cost_usd == (600 * 3.75 + 400 * 6) / 1e6


def test_an_unknown_producer_with_nested_messages_an_image_and_unstorable_text(send, ledger):
    parts = [{"type": "text", "content": "a\0b\ud800c"}, {"type": "blob", "modality": "image", "content": "A" * 10**7}]
    answer = [{"type": "tool_call", "id": "c\0", "name": "f", "arguments": '{"x": NaN, "y": "\\u0000"}'}]
    more = {"gen_ai.input.messages": [{"role": "user", "parts": parts}], "gen_ai.output.messages": [{"parts": answer}]}
    send(chat(scope="acme", more=more, model="m\0"))
    human, ai = ledger.run_usage("r").items[0].steps
    assert human.content == "a\ufffdb\ufffdc[image]"
    assert ai.tool_calls[0].arguments == {"x": "nan", "y": "\ufffd"}


def test_no_attribute_of_an_unexpected_type_costs_a_span():
    odd = [
        {"intValue": "7"},
        {"stringValue": "[[1]]"},
        {"arrayValue": {"values": [{"kvlistValue": {}}]}},
        {"boolValue": True},
        {},
    ]
    seen = set()
    for case in corpus.CASES:
        for request in corpus.one_span_requests(case):
            scope = request["resourceSpans"][0]["scopeSpans"][0]["scope"]["name"]
            for pair in corpus.span_of(request).get("attributes", []):
                if (scope, pair["key"]) not in seen:
                    seen.add((scope, pair["key"]))
                    original = pair["value"]
                    for pair["value"] in odd:
                        assert batch_of(request).rejected == 0, (case, pair)
                    pair["value"] = original


@pytest.mark.parametrize(
    ("provider", "model"),
    [("gateway", "anthropic/claude-sonnet-4.5"), ("amazon-bedrock", "us.anthropic.claude-sonnet-4-5-20250929-v1:0")],
)
def test_vercel_5_may_lack_claudes_cached_input_behind_any_host(provider, model, send, ledger):
    send(vercel_5(provider, model, promptTokens=10, completionTokens=50))
    assert ledger.run_summary("r").gaps.calls_without_usage == 1
