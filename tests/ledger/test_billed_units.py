"""Every billed token and unit, at the rate that applied. Dollars are worked out from the providers' list prices."""

import json

import pytest

from spanledger.ledger import Ledger
from spanledger.ledger.store import Store
from tests.support.cases import flags
from tests.support.spans import SDK, Span, agent, batch_of, chat, request

SONNET = {"model": "claude-sonnet-4-6", "provider": "anthropic"}  # $3 in, $15 out
ASSUMED = {"calls_at_assumed_rate"}


def answered(body, provider="anthropic", **more):
    """A span that holds the provider's raw response."""
    attributes = {"openinference.span.kind": "LLM", "llm.provider": provider, "output.value": json.dumps(body), **more}
    return Span("call", 0, 10, attributes, scope="openinference.instrumentation.any")


def claude(content=(), **usage):
    return answered(
        {
            "model": "claude-sonnet-4-6",
            "content": content,
            "usage": {"input_tokens": 1000, "output_tokens": 100, **usage},
        }
    )


def gemini(model, candidate=None, **usage):
    usage = {"promptTokenCount": 1000, "candidatesTokenCount": 100, **usage}
    return answered({"modelVersion": model, "candidates": [candidate or {}], "usageMetadata": usage}, "google")


def responses(**body):
    usage = {"input_tokens": 1000, "output_tokens": 100, "input_tokens_details": {"cached_tokens": 0}}
    return answered({"model": "gpt-5", "usage": usage, **body}, "openai")


def message(*parts):
    return {"gen_ai.output.messages": json.dumps([{"role": "assistant", "parts": parts}])}


def only_call(ledger):
    (call,) = ledger.task(ledger.run_usage("r").items[0].task_id).calls
    return call


def iteration(kind, tokens, model=None):
    return {"type": kind, "model": model, "input_tokens": tokens[0], "output_tokens": tokens[1]}


SEARCH = {"type": "server_tool_call", "name": "web_search", "id": "s"}
GROUNDED = {"groundingMetadata": {"webSearchQueries": ["a", "b"]}}
LLAMA = {"model": "llama-3.3-70b-versatile", "tokens": (50, 100)}
ROUTED = {"prompt_tokens": 1000, "completion_tokens": 100, "cost": 0.002, "is_byok": False}

# The span, its tokens in and out, its millionths of a dollar, and its flags.
CALLS = {
    "compaction": (
        claude(iterations=[iteration("compaction", (5000, 200)), iteration("message", (1000, 100))]),
        (6000, 300),
        22_500,
        set(),
    ),
    "declined, then answered": (
        claude(
            iterations=[
                iteration("message", (900, 10), "claude-opus-5"),
                iteration("fallback_message", (1000, 100), "claude-sonnet-4-6"),
            ]
        ),
        (1900, 110),
        4500 + 900 * 5 + 10 * 25,
        set(),
    ),
    "declined without output": (
        claude(
            iterations=[
                iteration("message", (900, 0), "claude-opus-5"),
                iteration("fallback_message", (1000, 100), "claude-sonnet-4-6"),
            ]
        ),
        (1000, 100),
        4500,
        {"unread_usage"},
    ),
    "a count that the provider adds later": (claude(dreaming_tokens=77), (1000, 100), 4500, {"unread_usage"}),
    "cache beside the input, by the total": (
        chat(
            tokens=(3000, 100),
            more={
                "gen_ai.usage.cache_read.input_tokens": 2000,
                "gen_ai.usage.total_tokens": 5100,
                "gen_ai.usage.cache_write_tokens": 0,
            },
            **SONNET,
        ),
        (5000, 100),
        9000 + 600 + 1500,
        set(),
    ),
    "reasoning beside a larger output": (
        chat(tokens=(100, 500), more={"gen_ai.usage.reasoning_tokens": 300, "gen_ai.usage.total_tokens": 900}),
        (100, 800),
        25 + 1600,
        set(),
    ),
    "an unknown name for the cache": (
        chat(tokens=(2000, 0), more={"llm.usage.cachedTokens": 1000}),
        (2000, 0),
        275,
        set(),
    ),
    "running totals": (
        chat(tokens=(27, 37), more={"gen_ai.request.max_tokens": 25}),
        (None, None),
        None,
        {"calls_without_usage", "unread_usage"},
    ),
    "several choices": (
        chat(tokens=(20, 40), more={"gen_ai.request.max_tokens": 25, "gen_ai.request.choice.count": 2}),
        (20, 40),
        85,
        set(),
    ),
    "an answer with no output": (
        chat(tokens=(100, 0), more=message({"type": "text", "content": "Hi"})),
        (100, None),
        25,
        {"calls_without_usage"},
    ),
    "one-hour writes": (
        claude(
            cache_creation_input_tokens=500,
            cache_creation={"ephemeral_1h_input_tokens": 200, "ephemeral_5m_input_tokens": 300},
        ),
        (1500, 100),
        4500 + 200 * 6 + 300 * 3.75,
        set(),
    ),
    "fast mode": (
        answered({"model": "claude-opus-5", "usage": {"input_tokens": 100, "output_tokens": 10, "speed": "fast"}}),
        (100, 10),
        1500,
        set(),
    ),
    "batch": (claude(service_tier="batch"), (1000, 100), 2250, set()),
    "a tier that is not listed": (claude(service_tier="priority"), (1000, 100), 4500, ASSUMED),
    "flex": (responses(service_tier="flex"), (1000, 100), 1125, set()),
    "the default tier": (responses(service_tier="default"), (1000, 100), 2250, set()),
    "provisioned": (gemini("gemini-2.5-flash", trafficType="PROVISIONED_THROUGHPUT"), (1000, 100), 550, ASSUMED),
    "a global region": (claude(inference_geo="global"), (1000, 100), 4500, set()),
    "an unknown region": (claude(inference_geo="eu"), (1000, 100), 4500, ASSUMED),
    "searches in the US": (
        claude(inference_geo="us", server_tool_use={"web_search_requests": 2, "web_fetch_requests": 1}),
        (1000, 100),
        4950 + 20_000,
        set(),
    ),
    "searches in a message": (chat(more=message(SEARCH, SEARCH), **SONNET), (100, 10), 450 + 20_000, set()),
    "a search written as a plain tool call": (
        chat(more=message({"type": "tool_call", "name": "web_search", "id": "srvtoolu_1"}), **SONNET),
        (100, 10),
        10_450,
        set(),
    ),
    "the application's own search": (
        chat(more=message({"type": "tool_call", "name": "web_search", "id": "toolu_1"}), **SONNET),
        (100, 10),
        450,
        set(),
    ),
    "a stated count of searches wins": (
        claude([{"type": "server_tool_use", "name": "web_search"}] * 3, server_tool_use={"web_search_requests": 1}),
        (1000, 100),
        14_500,
        set(),
    ),
    "a search and the page that it opens": (
        responses(output=[{"type": "web_search_call", "action": {"type": kind}} for kind in ("search", "open_page")]),
        (1000, 100),
        12_250,
        set(),
    ),
    "code that the provider ran": (responses(output=[{"type": "code_interpreter_call"}]), (1000, 100), 2250, ASSUMED),
    "a grounded prompt": (gemini("gemini-2.5-flash", GROUNDED), (1000, 100), 550 + 35_000, set()),
    "queries of Gemini 3": (gemini("gemini-3-flash-preview", GROUNDED), (1000, 100), 800 + 28_000, set()),
    "cached audio": (
        gemini(
            "gemini-3-flash-preview",
            cachedContentTokenCount=300,
            promptTokensDetails=[{"modality": "AUDIO", "tokenCount": 600}, {"modality": "TEXT", "tokenCount": 400}],
            cacheTokensDetails=[{"modality": "AUDIO", "tokenCount": 200}, {"modality": "TEXT", "tokenCount": 100}],
        ),
        (1000, 100),
        400 * 1 + 200 * 0.1 + 300 * 0.5 + 100 * 0.05 + 300,
        set(),
    ),
    "a picture in the prompt": (chat(more={"gen_ai.usage.image.input_tokens": 60}), (100, 10), 45, set()),
    "an audio model with no split": (chat(model="gpt-audio-mini"), (100, 10), 84, ASSUMED),
    "an image model with no split": (
        chat(model="gemini-3-pro-image-preview", provider="google"),
        (100, 10),
        320,
        ASSUMED,
    ),
    "speech": (
        chat(tokens=(None, None), model="tts-1", more={"gen_ai.usage.input_characters": 4000}),
        (None, None),
        60_000,
        set(),
    ),
    "speech with tokens but no characters": (chat(model="tts-1"), (100, 10), 0, {"calls_without_usage"}),
    "a transcript": (
        answered({"usage": {"type": "duration", "seconds": 90}}, "openai", **{"llm.model_name": "whisper-1"}),
        (None, None),
        9000,
        set(),
    ),
    "declared units": (
        chat(more={"spanledger.usage.web_searches": 2, "spanledger.region": "us"}, **SONNET),
        (100, 10),
        20_495,
        set(),
    ),
    "a known host": (chat(more={"server.address": "api.groq.com"}, **LLAMA), (50, 100), 108.5, set()),
    "open weights on an unknown host": (
        chat(provider="groq", more={"server.address": "gpu.example:8000"}, **LLAMA),
        (50, 100),
        108.5,
        ASSUMED,
    ),
    "a proxy in front of GPT": (chat(more={"server.address": "https://proxy.example/v1"}), (100, 10), 45, set()),
    "a charge": (answered({"model": "acme/unlisted", "usage": ROUTED}, "openrouter"), (1000, 100), 2000, set()),
    "a charge beside the user's own key": (
        answered(
            {
                "model": "openai/gpt-5",
                "usage": {**ROUTED, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.04}},
            }
        ),
        (1000, 100),
        42_000,
        set(),
    ),
    "a producer's estimate": (chat(more={"gen_ai.usage.cost": 9.5}), (100, 10), 45, set()),
}


@pytest.mark.parametrize("name", CALLS)
def test_one_call(name, send, ledger):
    span, tokens, millionths, raised = CALLS[name]
    send(span)
    summary = ledger.run_summary("r")
    assert (summary.total_input_tokens, summary.total_output_tokens, summary.llm_step_count) == (*tokens, 1)
    assert summary.estimated_cost_usd == (millionths and pytest.approx(millionths / 1e6, abs=1e-9))
    assert flags(summary) == raised


def test_an_advisors_pass_is_its_own_models_spend(send, ledger):
    send(claude(iterations=[iteration("advisor_message", (2000, 400), "claude-opus-5")]))
    by_model = [
        (one.model_name, one.total_tokens, one.estimated_cost_usd, one.llm_step_count)
        for one in ledger.run_summary("r").models
    ]
    assert by_model == [("claude-opus-5", 2400, 0.02, 0), ("claude-sonnet-4-6", 1100, 0.0045, 1)]
    groups = ledger.usage("model").items
    assert [(group.keys["model"], group.total_tokens) for group in groups] == [row[:2] for row in by_model]
    assert [(one.kind, one.model_name, one.estimated_cost_usd) for one in only_call(ledger).passes] == [
        ("advisor", "claude-opus-5", 0.02)
    ]


def test_units_and_assumptions_show_on_the_call_in_the_export_and_in_the_advice(send, ledger):
    send(claude(service_tier="priority", server_tool_use={"web_search_requests": 2}))
    (record,) = ledger.export("calls")
    assert record["units"] == only_call(ledger).units == {"web_searches": 2}
    assert "tier priority" in record["assumptions"][0]
    assert record["assumptions"][0] in ledger.run_summary("r").advice[0].message


def test_one_span_gives_the_searches_and_another_the_compaction(send, ledger):
    outer = claude(server_tool_use={"web_search_requests": 1})
    compacted = {"anthropic.usage.compaction.input_tokens": 5000, "anthropic.usage.compaction.output_tokens": 200}
    send(outer, chat(outer, 1, 9, (1000, 100), scope=SDK, more=compacted, **SONNET))
    assert (only_call(ledger).total_tokens, only_call(ledger).estimated_cost_usd) == (6300, 0.0325)


def test_the_price_file_wins_over_a_charge_and_a_charge_over_the_list(database, tmp_path):
    (prices := tmp_path / "prices.toml").write_text(
        '[models."gpt-5"]\ninput_mtok = 1\noutput_mtok = 1\n[models."our-voice"]\ninput_mchars = 10'
    )
    store, root = Store(database, prices=prices).open(create=True), agent()
    charged = {"provider": "openrouter", "more": {"gen_ai.usage.cost": 0.5}}
    voice = chat(root, 5, 6, (None, None), model="our-voice", more={"spanledger.usage.input_characters": 1000})
    store.append(
        batch_of(request(root, chat(root, 1, 2, model="openai/gpt-5", **charged), chat(root, 3, 4, **charged), voice))
    )
    with Ledger(store) as ledger:
        calls = [(call["price"]["source"], call["estimated_cost_usd"]) for call in ledger.export("calls")]
        assert flags(ledger.run_summary("r")) == set()
    assert calls == [("price file", 0.00011), ("seller", 0.5), ("price file", 0.01)]


@pytest.mark.parametrize(
    ("model", "provider", "shortest"),
    [
        ("claude-opus-5", "anthropic", 512),
        ("claude-sonnet-5-5", "anthropic", 512),
        ("claude-sonnet-5", "anthropic", 1024),
        ("claude-sonnet-4-5-20250929", "anthropic", 1024),
        ("claude-opus-4-7", "anthropic", 2048),
        ("claude-haiku-4-5", "anthropic", 4096),
        ("gpt-5-mini", "openai", 1024),
        ("deepseek-chat", "deepseek", 64),
    ],
)
def test_the_cache_caveat_begins_where_the_model_can_cache(model, provider, shortest, send, ledger):
    send(*(chat(tokens=(tokens, 5), model=model, provider=provider) for tokens in (shortest - 1, shortest)))
    assert ledger.run_summary("r").caveats.calls_without_cache_detail == 1
