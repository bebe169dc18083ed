"""How far each producer is trusted. The spans follow the producers' source, and the dollars the price lists."""

import json

import pytest

from tests.support import cases, corpus, formats
from tests.support.spans import batch_of, chat, request

OI, OTEL = "openinference.instrumentation", "opentelemetry.instrumentation"
NO_CACHE, NO_USAGE, UNREAD = "calls_without_cache_detail", "calls_without_usage", "unread_usage"
ASSUMED = "calls_at_assumed_rate"
READ, WRITE = "gen_ai.usage.cache_read.input_tokens", "gen_ai.usage.cache_creation.input_tokens"
REASONING, TOTAL = "gen_ai.usage.reasoning.output_tokens", "gen_ai.usage.total_tokens"
GPT, CLAUDE = ("openai", "gpt-5-mini"), ("anthropic", "claude-sonnet-4-5")
GEMINI, BEDROCK = (
    ("gcp.gemini", "gemini-2.5-flash"),
    ("aws.bedrock", "global.anthropic.claude-sonnet-4-5-20250929-v1:0"),
)


def call(scope, seller=GPT, more=None, tokens=(5000, 900), ms=900, **options):
    kind = {"openinference.span.kind": "LLM"} if "openinference" in scope else {}
    provider, model = seller
    return chat(
        None, 10, 10 + ms, tokens, provider=provider, model=model, more=kind | (more or {}), scope=scope, **options
    )


def outcome(ledger):
    summary = ledger.run_summary("r")
    return summary.total_input_tokens, summary.total_output_tokens, cases.flags(summary)


@pytest.mark.parametrize(
    ("scope", "seller", "more", "flags"),
    [
        (f"{OI}.openai", GPT, {}, set()),
        (f"{OI}.smolagents", GPT, {}, {NO_CACHE}),
        (f"{OI}.not_yet_written", GPT, {}, {NO_CACHE}),
        (f"{OI}.not_yet_written", GPT, {READ: 0}, set()),
        (f"{OI}.not_yet_written", CLAUDE, {READ: 0}, {NO_CACHE}),
        (f"{OI}.not_yet_written", GEMINI, {READ: 0}, {NO_USAGE}),
        (f"{OI}.not_yet_written", GEMINI, {READ: 0, TOTAL: 5900}, set()),
        (f"{OI}.autogen_agentchat", GPT, {"output.value": '{"usage": {"prompt_tokens": 5000}}'}, {NO_CACHE}),
        (f"{OI}.portkey", GPT, {"output.value": '{"id": "c-1", "usage": {"prompt_tokens": 5000}}'}, set()),
        (f"{OI}.llama_index", CLAUDE, {}, set()),
        (f"{OI}.llama_index", GEMINI, {TOTAL: 5900}, {NO_CACHE}),
        (f"{OI}.agno", GEMINI, {}, {NO_USAGE}),
        (f"{OTEL}.langchain", GPT, {}, {NO_CACHE}),
        (f"{OTEL}.langchain", GPT, {READ: 0}, set()),
        (f"{OTEL}.genai.anthropic", CLAUDE, {}, set()),
        (f"{OTEL}.genai.smolagents", CLAUDE, {}, {NO_CACHE}),
        (f"{OTEL}.together", GPT, {"llm.request.type": "chat"}, {NO_CACHE}),
        (f"{OTEL}.openai.v1", ("openai", "gpt-5.6-sol"), {READ: 0}, {NO_CACHE}),
        (f"{OTEL}.botocore.bedrock-runtime", BEDROCK, {"rpc.method": "Converse"}, set()),
        (f"{OTEL}.botocore.bedrock-runtime", BEDROCK, {"rpc.method": "InvokeModel"}, {NO_CACHE, NO_USAGE}),
        ("openlit.instrumentation.openai", GPT, {READ: 0, WRITE: 0}, set()),
        ("openlit.instrumentation.oci_genai", GPT, {READ: 0, WRITE: 0}, {NO_CACHE}),
        ("com.anthropic.sdk.not_yet_written", CLAUDE, {}, {NO_CACHE}),
    ],
)
def test_an_absent_count_is_zero_only_for_a_producer_that_was_checked(scope, seller, more, flags, send, ledger):
    send(call(scope, seller, more))
    assert outcome(ledger) == (5000, 900, flags)


@pytest.mark.parametrize(("version", "flags"), [("0.1.22", {NO_CACHE}), ("0.1.23", set()), ("0.1.100", set())])
def test_a_release_from_before_the_cache_counts_is_not_trusted(version, flags, store, ledger):
    spans = request(call(f"{OI}.openai"))
    spans["resourceSpans"][0]["scopeSpans"][0]["scope"]["version"] = version
    store.append(batch_of(spans))
    assert outcome(ledger)[2] == flags


@pytest.mark.parametrize("name", ["LiteLLMModel.generate", "MistralClient.chat", "Completions"])
def test_a_span_that_lost_its_scope_borrows_no_siblings_trust(name, store, ledger):
    span = call(f"{OI}.smolagents", more={"metadata": "{}"})
    span.name = name
    assert formats.imported(store, formats.console(request(span)), run_id="r") == []
    assert outcome(ledger)[2] == {NO_CACHE}


@pytest.mark.parametrize(("details", "flags"), [({}, {NO_CACHE}), ({"input_cached_tokens": 0}, set())])
def test_usage_that_an_application_gives_to_langfuse_may_lack_the_cache(details, flags, send, ledger):
    usage = {"langfuse.observation.usage_details": json.dumps({"input": 5000, "output": 900} | details)}
    send(call("langfuse-sdk", more=usage, tokens=(None, None)))
    assert outcome(ledger) == (5000, 900, flags)


@pytest.mark.parametrize(
    ("scope", "seller", "whole"),
    [
        (f"{OI}.agno", CLAUDE, 7000),
        (f"{OI}.agno", GPT, 5000),
        (f"{OI}.agno", ("OpenRouter", "anthropic/claude-sonnet-4.5"), 5000),
        (f"{OTEL}.llamaindex", CLAUDE, 7000),
        (f"{OTEL}.genai.bedrock", BEDROCK, 7000),
        ("@traceloop/instrumentation-anthropic", CLAUDE, 7000),
        (f"{OTEL}.anthropic", CLAUDE, 5000),
    ],
)
def test_the_cache_is_added_to_an_input_that_is_known_to_leave_it_out(scope, seller, whole, send, ledger):
    send(call(scope, seller, {READ: 2000}))
    assert outcome(ledger) == (whole, 900, set())


GROK, VIA_OPENAI = ("x_ai", "grok-4.3"), ("openai", "grok-4.3")
AT_XAI, AT_GOOGLE = {"server.address": "api.x.ai"}, {"server.address": "generativelanguage.googleapis.com"}
THOUGHT = {REASONING: 400}


@pytest.mark.parametrize(
    ("scope", "seller", "more", "output"),
    [
        ("app", GROK, THOUGHT | AT_XAI, None),
        ("app", GROK, THOUGHT | {TOTAL: 6300}, 1300),
        ("app", GROK, THOUGHT | {TOTAL: 5900}, 900),
        ("app", GROK, {TOTAL: 6300}, 1300),
        ("app", GROK, {REASONING: 1000}, 1900),
        ("app", GROK, {REASONING: 0}, 900),
        ("app", GROK, {}, 900),
        ("app", GROK, THOUGHT | {"openai.api.type": "responses"}, 900),
        ("app", ("openrouter", "x-ai/grok-4.3"), THOUGHT, 900),
        ("spanledger", GROK, THOUGHT, 900),
        ("pydantic-ai", GROK, THOUGHT, 900),
        ("pydantic-ai", VIA_OPENAI, THOUGHT | AT_XAI, 900),
        ("pydantic-ai", VIA_OPENAI, THOUGHT | {"server.address": "proxy.example"}, None),
        ("pydantic-ai", VIA_OPENAI, {"server.address": "proxy.example"}, 900),
        ("pydantic-ai", ("openai", "gemini-2.5-flash"), THOUGHT | AT_GOOGLE, 900),
        ("pydantic-ai", ("openai", "gemini-2.5-flash"), THOUGHT | {"server.address": "proxy.example"}, 900),
        (f"{OTEL}.langchain", ("openai", "gemini-2.5-flash"), {TOTAL: 5900}, None),
        (f"{OTEL}.langchain", ("openai", "google/gemini-2.5-flash"), {"gen_ai.response.id": "gen-17"}, 900),
        (f"{OTEL}.genai.openai", VIA_OPENAI, THOUGHT | AT_XAI, 1300),
        (f"{OTEL}.genai.openai", VIA_OPENAI, THOUGHT | AT_XAI | {"openai.api.type": "responses"}, 900),
        (f"{OTEL}.genai.openai", VIA_OPENAI, THOUGHT | {"server.address": "proxy.example"}, None),
        (f"{OTEL}.openai_v2", VIA_OPENAI, AT_XAI, None),
        (f"{OTEL}.openai_v2", ("openai", "grok-4-fast-non-reasoning"), AT_XAI, 900),
        (f"{OTEL}.langchain", VIA_OPENAI, {TOTAL: 5900}, None),
        (f"{OTEL}.langchain", ("xai", "grok-4.3"), {TOTAL: 5900}, 900),
        (f"{OTEL}.openai_v2", ("openai", "gemini-2.5-flash"), AT_GOOGLE, None),
        (f"{OTEL}.openai_v2", ("openai", "gemini-2.5-flash"), {"server.address": "proxy.example"}, 900),
        (f"{OTEL}.openai.v1", ("openai", "gemini-2.5-flash"), AT_GOOGLE | {TOTAL: 6300}, 1300),
        (f"{OTEL}.genai.openai", ("openai", "gemini-2.5-flash"), AT_GOOGLE, None),
        ("app", GEMINI, THOUGHT, 900),
        ("app", ("perplexity", "sonar-deep-research"), THOUGHT | {TOTAL: 5900}, None),
        (f"{OI}.openai", ("perplexity", "sonar-deep-research"), THOUGHT | {TOTAL: 5900}, 1300),
    ],
)
def test_reasoning_beside_the_output_is_added_or_leaves_a_gap(scope, seller, more, output, send, ledger):
    send(call(scope, seller, {READ: 0} | more))
    summary = ledger.run_summary("r")
    assert (summary.total_output_tokens, summary.complete) == (output or 900, output is not None)


@pytest.mark.parametrize("details", [{"output_token_details": {"reasoning": 400}}, {}])
def test_the_total_of_a_langchain_message_shows_reasoning_beside_the_output(details, send, ledger):
    usage = {"input_tokens": 5000, "output_tokens": 900, "total_tokens": 6300} | details
    result = json.dumps({"generations": [[{"message": {"kwargs": {"usage_metadata": usage}}}]]})
    send(call(f"{OI}.langchain", GROK, {"output.value": result}))
    assert outcome(ledger) == (5000, 1300, set())


SEARCHED = {"input_tokens": 5000, "output_tokens": 900, "server_tool_use": {"web_search_requests": 3}}
MESSAGE = json.dumps({"id": "msg_1", "content": [{"type": "text", "text": "word " * 50}], "usage": SEARCHED})
PLAIN = {"llm.invocation_parameters": '{"max_tokens": 2000}'}
SEARCH = '{"type": "web_search_20250305", "name": "web_search"}'
ANSWER = '[{"role": "assistant", "parts": [{"type": "text", "content": "It is a long'


@pytest.mark.parametrize(
    ("scope", "more", "flags"),
    [
        (f"{OI}.anthropic", {"output.value": MESSAGE[:128]}, {ASSUMED}),
        (f"{OI}.anthropic", {"output.value": MESSAGE[:-1]}, {UNREAD}),
        (f"{OI}.anthropic", {"output.value": MESSAGE[:128], "llm.tools.0.tool.json_schema": SEARCH} | PLAIN, {UNREAD}),
        (f"{OI}.anthropic", {"output.value": MESSAGE[:128]} | PLAIN, set()),
        (f"{OI}.openai", {"output.value": '{"id": "chatcmpl-1", "choices": [{"mess'}, set()),
        ("pydantic-ai", {"gen_ai.output.messages": ANSWER}, set()),
        ("pydantic-ai", {"gen_ai.output.messages": ANSWER, "gen_ai.tool.definitions": f"[{SEARCH}]"}, {UNREAD}),
        ("pydantic-ai", {"gen_ai.output.messages": ANSWER, "gen_ai.tool.definitions": '[{"name": "a'}, {ASSUMED}),
        ("pydantic-ai", {"gen_ai.output.messages": '[{"parts": [{"type": "server_tool_call", "na'}, {UNREAD}),
        ("logfire.anthropic", {"gen_ai.usage.raw": json.dumps(SEARCHED)[:60]}, {ASSUMED}),
    ],
)
def test_json_that_was_cut_off_is_flagged_where_it_may_have_held_a_charge(scope, more, flags, send, ledger):
    send(call(scope, CLAUDE, more))
    assert outcome(ledger) == (5000, 900, flags)


def test_another_spans_whole_response_makes_up_for_one_that_was_cut_off(send, ledger):
    outer = call(f"{OI}.litellm", CLAUDE, {"output.value": MESSAGE[:128]})
    inner = call(f"{OI}.anthropic", CLAUDE, {"output.value": MESSAGE}, ms=800)
    inner.parent, inner.trace_id = outer, outer.trace_id
    send(outer, inner)
    assert outcome(ledger) == (5000, 900, set())
    assert ledger.run_summary("r").estimated_cost_usd == pytest.approx(5000 * 3e-6 + 900 * 15e-6 + 3 * 0.01)


CUT_COMPLETION = {"output.value": '{"id": "chatcmpl-1", "choices": [{"mess'}
SCHEMA = {"properties": {"iterations": {}, "google_search": {}, "x": {"default": {"type": "compact", "speed": "fast"}}}}
FUNCTION = json.dumps({"name": "web_search", "parameters": SCHEMA})


@pytest.mark.parametrize(
    ("more", "flags"),
    [
        ({"llm.tools.0.tool.json_schema": FUNCTION}, set()),
        ({"llm.tools.0.tool.json_schema": FUNCTION[:-9]}, set()),
        ({"llm.invocation_parameters": f'{{"tools": [{FUNCTION}]}}'}, set()),
        ({"llm.invocation_parameters": f'{{"tools": [{FUNCTION}, {{"google_search": {{}}}}]}}'}, {UNREAD}),
        ({"llm.invocation_parameters": str({"tools": [json.loads(FUNCTION), {"type": "web_search"}]})}, {UNREAD}),
        ({"output.value": json.dumps({"id": "chatcmpl-1", "content": '{"id": "ws_1", "speed": "fast"}'})[:-2]}, set()),
        ({"output.value": '{"id": "chatcmpl-1", "service_tier": "flex", "choi'}, {UNREAD}),
    ],
)
def test_the_applications_own_names_are_no_signs_of_a_charge(more, flags, send, ledger):
    send(call(f"{OI}.openai", GPT, CUT_COMPLETION | more))
    assert outcome(ledger) == (5000, 900, flags)


def test_a_tier_that_the_request_states_outlasts_a_cut_off_answer(send, ledger):
    send(call(f"{OI}.openai", GPT, CUT_COMPLETION | {"llm.invocation_parameters": '{"service_tier": "priority"}'}))
    assert outcome(ledger) == (5000, 900, set())
    assert ledger.run_summary("r").estimated_cost_usd == pytest.approx(5000 * 0.45e-6 + 900 * 3.6e-6)


TOOLS, OUTPUT = "gen_ai.tool.definitions", "gen_ai.output.messages"
SAID = {OUTPUT: ANSWER + '"}]}]', READ: 0, WRITE: 0}
CALLED = {"gen_ai.response.finish_reasons": ["tool_call"], READ: 0}
BARE_SEARCH = {TOOLS: f'[{FUNCTION}, {{"name": "web_search"}}]'}


@pytest.mark.parametrize(
    ("scope", "seller", "more", "is_flagged"),
    [
        (f"{OTEL}.anthropic", CLAUDE, SAID | BARE_SEARCH, True),
        (f"{OTEL}.anthropic", CLAUDE, SAID | {TOOLS: f'[{FUNCTION}, {{"name": "bash"}}]'}, False),
        (f"{OTEL}.langchain", GPT, SAID | {TOOLS: '[{"name": null}]'}, True),
        (f"{OTEL}.openai.v1", GPT, SAID | CALLED, True),
        (f"{OTEL}.openai.v1", GPT, CALLED | {OUTPUT: ANSWER}, True),
        (f"{OTEL}.openai.v1", GPT, CALLED | {OUTPUT: '[{"parts": [{"type": "tool_call", "name": "f"}]}]'}, False),
        (f"{OTEL}.openai.v1", GPT, CALLED, False),
        (f"{OI}.anthropic", CLAUDE, {"llm.tools.0.tool.json_schema": SEARCH}, True),
        (f"{OTEL}.genai.anthropic", CLAUDE, SAID | {TOOLS: f"[{SEARCH}]"}, False),
    ],
)
def test_a_providers_tool_that_the_span_cannot_count_is_flagged(scope, seller, more, is_flagged, send, ledger):
    span = call(scope, seller, more)
    span.name = "openai.response" if scope.endswith("v1") else span.name
    send(span)
    assert outcome(ledger) == (5000, 900, {ASSUMED} if is_flagged else set())


def test_another_spans_count_of_searches_replaces_the_guess(send, ledger):
    outer = call(f"{OTEL}.langchain", CLAUDE, SAID | BARE_SEARCH)
    inner = call(f"{OI}.anthropic", CLAUDE, {"output.value": MESSAGE}, ms=800)
    inner.parent, inner.trace_id = outer, outer.trace_id
    send(outer, inner)
    assert outcome(ledger) == (5000, 900, set())
    assert ledger.run_summary("r").estimated_cost_usd == pytest.approx(5000 * 3e-6 + 900 * 15e-6 + 3 * 0.01)


def test_captured_hits_in_langchains_cache_are_flagged_without_content(store, ledger):
    for spans in corpus.one_span_requests("openllmetry-llm-cache-hit", "r"):
        span = corpus.span_of(spans)
        span["attributes"] = [one for one in span["attributes"] if "usage_metadata" not in str(one["value"])]
        store.append(batch_of(spans))
    assert ledger.run_summary("r").caveats.possible_duplicates == 2


@pytest.mark.parametrize(
    ("span", "is_flagged"),
    [
        (call(f"{OI}.langchain", ms=1), True),
        (call(f"{OI}.litellm", ms=1, id="chatcmpl-1"), True),
        (call(f"{OI}.litellm", ms=4, id="chatcmpl-1"), False),
        (call(f"{OI}.langchain", ms=4), False),
        (call(f"{OTEL}.langchain", ms=6), False),
        (call(f"{OTEL}.langchain", ms=1, more={"spanledger.cache_hit": False}), False),
        (call(f"{OTEL}.langchain", ("ollama", "my-own-model"), ms=1), False),
        (call(f"{OTEL}.langchain", ms=1, more={"gen_ai.operation.name": "embeddings"}), False),
        (chat(None, 2000, 2000, scope=f"{OTEL}.langchain"), False),
        (call("app", ms=0), False),
        (call("spanledger", ms=0.05), False),
    ],
)
def test_an_answer_that_took_no_time_may_be_a_replay(span, is_flagged, send, ledger):
    send(span)
    assert ledger.run_summary("r").caveats.possible_duplicates == is_flagged


def test_langfuse_keeps_the_mark_of_a_hit_in_langchains_cache(send, ledger):
    usage = {"langfuse.observation.usage_details": '{"input": 5000, "output": 900, "total_cost": 0}'}
    more = usage | {"langfuse.observation.metadata.ls_provider": "openai"}
    send(call("langfuse-sdk", more=more, tokens=(None, None), ms=1))
    assert outcome(ledger) == (0, 0, set())


def test_a_stream_that_ran_into_its_limit_is_not_counted_beyond_it(send, ledger):
    more = {"gen_ai.request.max_tokens": 896, "gen_ai.response.finish_reasons": ["length"]}
    send(call(f"{OTEL}.anthropic", CLAUDE, more))
    assert outcome(ledger) == (5000, 896, set())
