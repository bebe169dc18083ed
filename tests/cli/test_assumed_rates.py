"""A rate is listed, or it is said to be assumed. Dollars are worked out from the sellers' price pages."""

import re
import shlex
from datetime import datetime

import pytest

from tests.support.cases import flags
from tests.support.spans import BASE_NS, chat

ASSUMED, BY_NAME = "calls_at_assumed_rate", "calls_priced_by_name"
SONNET_ON_BEDROCK = "anthropic.claude-sonnet-4-5-20250929-v1:0"
NO_CACHE = {"gen_ai.usage.cache_read.input_tokens": 0, "gen_ai.usage.cache_creation.input_tokens": 0}


def call(provider, model, host=None, *, at="2026-12-29T12:00Z", tokens=(10_000, 100), **more):
    start = datetime.fromisoformat(at).timestamp() * 1000 - BASE_NS / 10**6
    attributes = {**NO_CACHE, "server.address": host, **{f"spanledger.{name}": one for name, one in more.items()}}
    return chat(None, start, start + 900, tokens, model=model, provider=provider, more=attributes)


def also(span, **attributes):
    span.attributes |= attributes
    return span


def usd(input_mtok, output_mtok):
    return (10_000 * input_mtok + 100 * output_mtok) / 1e6


SATURDAY_PEAK, MONDAY_PEAK = "2026-12-26T07:30Z", "2026-12-28T07:30Z"
LISTED = [
    *(
        (call("anthropic", name), usd(1, 5))
        for name in (
            "claude-haiku-4-5",
            "claude-haiku-4-5-20251001",
            "anthropic/claude-haiku-4.5",
            "Claude-Haiku-4-5-latest",
        )
    ),
    (call("anthropic", "claude-sonnet-4-6[1m]"), usd(3, 15)),
    (call("gcp.vertex_ai", "claude-sonnet-4-6@default", "aiplatform.googleapis.com"), usd(3, 15)),
    (call("gcp.gemini", "models/gemini-3.1-pro-preview-customtools"), usd(2, 12)),
    (call("gcp.gemini", "gemini-2.5-flash-lite-preview-09-2025"), usd(0.1, 0.4)),
    (call("openai", "gpt-5.4-2026-03-05", "api.openai.com"), usd(2.5, 15)),
    (call("azure.ai.openai", "gpt-5.4", "ours.openai.azure.com"), usd(2.5, 15)),
    # Proxies.
    (call("openai", "gpt-5.4", "api.openai.proxy.example"), usd(2.5, 15)),
    (call("openai", "gpt-5.4", "api.x.airline.example"), usd(2.5, 15)),
    (call("openai", "gpt-5.4", "codex-proxy.example.gov"), usd(2.5, 15)),
    (call("openai", "claude-haiku-4-5", "litellm.internal"), usd(1, 5)),
    (call("openai", "gemini-3.5-flash", "ours--gateway.modal.run"), usd(1.5, 9)),
    *((call("openai", "coding/gpt-5.4", host), usd(2.5, 15)) for host in ("oauth2-proxy", "coding.corp.example")),
    (call("azure", "gpt-5.4", "chatgpt.privatelink.openai.azure.com"), usd(2.5, 15)),
    # Regions whose rule is documented.
    (call("openai", "gpt-5.4", "eu.api.openai.com"), usd(2.75, 16.5)),
    (call("openai", "gpt-5-mini", "eu.api.openai.com"), usd(0.25, 2)),
    (call("gcp.vertex_ai", "claude-haiku-4-5@20251001", "us-east5-aiplatform.googleapis.com"), usd(1.1, 5.5)),
    (call("gcp.vertex_ai", "gemini-3.5-flash", "aiplatform.eu.rep.googleapis.com"), usd(1.65, 9.9)),
    (
        call("gcp.vertex_ai", "gemini-3.5-flash", "us-central1-aiplatform.googleapis.com", at="2026-06-30T12:00Z"),
        usd(1.5, 9),
    ),
    (call("gcp.vertex_ai", "gemini-2.5-flash", "us-central1-aiplatform.googleapis.com"), usd(0.3, 2.5)),
    (call("aws.bedrock", f"global.{SONNET_ON_BEDROCK}", "bedrock-runtime.eu-west-1.amazonaws.com"), usd(3, 15)),
    (call("aws.bedrock", f"eu.{SONNET_ON_BEDROCK}"), usd(3.3, 16.5)),
    (call("aws.bedrock", f"us-gov.{SONNET_ON_BEDROCK}"), usd(3.6, 18)),
    (call("aws.bedrock", "us.amazon.nova-lite-v1:0", "bedrock-runtime.us-west-2.amazonaws.com"), usd(0.06, 0.24)),
    (call("aws.bedrock", SONNET_ON_BEDROCK, "bedrock-mantle.us-east-1.api.aws"), usd(3.3, 16.5)),
    (
        also(call("anthropic", f"us.{SONNET_ON_BEDROCK}", "proxy"), **{"gen_ai.response.model": "claude-sonnet-4-5"}),
        usd(3.3, 16.5),
    ),
    (
        call("gcp.vertex_ai", "projects/p/locations/europe-west4/publishers/google/models/gemini-3.5-flash"),
        usd(1.65, 9.9),
    ),
    # The table's own comments correct it.
    (call("gcp.vertex_ai", "gemini-2.5-pro"), usd(1.25, 10)),
    (call("gcp.gemini", "gemini-2.5-pro"), usd(0.75, 3.75)),
    (call("deepseek", "deepseek-v4-pro", at=SATURDAY_PEAK), usd(0.66, 1.98)),
    (call("deepseek", "deepseek-v4-pro", at=MONDAY_PEAK), usd(1.32, 3.96)),
    (call("deepseek", "deepseek-v4-pro", at="2026-08-03T07:30Z"), usd(0.435, 0.87)),
    (call("deepseek", "deepseek-v4-pro", at="2026-10-01T12:00Z"), usd(0.66, 1.98)),
    (call("openai", "glm-4.7", "open.bigmodel.cn"), usd(0.276, 1.103)),
    (call("groq", "openai/gpt-oss-120b"), usd(0.33, 0.71)),
]


def test_listed_rates_have_no_caveat(send, ledger):
    for number, (span, cost_usd) in enumerate(LISTED):
        send(span, run=str(number))
        summary = ledger.run_summary(str(number))
        assert (summary.estimated_cost_usd, flags(summary)) == (pytest.approx(cost_usd, abs=1e-9), set()), span


# Each call, with the part of the advised command that says which calls it is for.
BORROWED = [
    (call("anthropic", "claude-haiku-4-5-turbo"), "claude-haiku-4-5-turbo --input"),
    (call("anthropic", "claude-haiku-4-5:batch"), "claude-haiku-4-5:batch --input"),
    (call("anthropic", "claude-opus-4-10"), "claude-opus-4-10 --input"),
    (call("gcp.gemini", "gemini-3.8-flash-lite"), "gemini-3.8-flash-lite --input"),
    (call("deepseek", "deepseek-r1-distill-qwen-7b"), "deepseek-r1-distill-qwen-7b --input"),
    (also(call("openai", "gpt-5.4"), **{"gen_ai.response.model": "gpt-5.4-turbo"}), "gpt-5.4-turbo --input"),
    (call("azure.ai.inference", "grok-4.3"), "grok-4.3 --provider azure"),
    (call("openai", "DeepSeek-V4-Pro", "ours.services.ai.azure.com"), "deepseek-v4-pro --provider azure"),
    (call("openai", "gpt-5.6-sol", "ours.openai.azure.com"), "gpt-5.6-sol --provider azure"),
    (call("groq", "deepseek-v4-pro"), "deepseek-v4-pro --provider groq"),
    (call("openai", "gpt-oss-120b"), "gpt-oss-120b --provider openai"),
    (call("ollama", "gpt-oss-20b", "[::1]:11434"), "gpt-oss-20b --host '[::1]'"),
    (call(None, "mistral-small-latest"), "mistral-small-latest --provider unknown"),
    (call("openai", "gpt-5.5", "chatgpt.com"), "gpt-5.5 --host chatgpt.com"),
    (call("openai-codex", "gpt-5.5"), "gpt-5.5 --provider openai-codex"),
    (call("gcp.gemini", "gemini-3.5-flash", "cloudcode-pa.googleapis.com"), "flash --host cloudcode-pa.googleapis.com"),
    (call("openai", "gpt-5.4", "gov.api.openai.com"), "gpt-5.4 --provider openai --region gov"),
    (call("openai", "gpt-5.1", "ours.cognitiveservices.azure.us"), "gpt-5.1 --provider azure --region us-gov"),
    (call("mistral", "mistral-small-latest", "api.eu.mistral.ai"), "latest --provider mistral --region eu"),
    (call("aws.bedrock", "eu.amazon.nova-lite-v1:0"), "v1:0 --provider aws --region eu"),
    (call("aws.bedrock", "amazon.nova-lite-v1:0", "bedrock-runtime.eu-west-3.amazonaws.com"), "--region eu-west-3"),
    (call("anthropic", "claude-haiku-4-5", region="eu"), "claude-haiku-4-5 --provider anthropic --region eu"),
    (call("anthropic", "claude-haiku-4-5", service_tier="priority"), "--provider anthropic --tier priority"),
    (call("openai", "gpt-5.4", at="2026-09-01T12:00Z", service_tier="flex"), "gpt-5.4 --provider openai --tier flex"),
    (call("openai", "gpt-5.5-pro", tokens=(300_000, 100), service_tier="batch"), "--provider openai --tier batch"),
    (call("zhipuai", "glm-5", tokens=(32_000, 100)), "glm-5 --provider zhipuai --above 31999"),
    (call("zhipuai", "glm-4.7", tokens=(10_000, 200)), "glm-4.7 --provider zhipuai"),
    (call("deepseek", "deepseek-v4-pro", at="2026-10-01T07:30Z"), "deepseek --from 2026-10-01 --until 2026-10-02"),
    (call("anthropic", "claude-haiku-4-5-v2"), "claude-haiku-4-5-v2 --input"),
    (
        also(call("openrouter", "openai/gpt-5.4:online"), **{"gen_ai.response.model": "openai/gpt-5.4"}),
        "5.4:online --input",
    ),
    (call("openai", "claude-haiku-4-5", "api.deepinfra.com"), "claude-haiku-4-5 --host api.deepinfra.com"),
    (call("openai", "azure/eu/gpt-4o", "proxy"), "--region azure-eu"),
    (call("aws.bedrock", "openai.gpt-5.5", tokens=(300_000, 100)), "--provider aws --above 272000"),
]


def follow(cli, ledger, change):
    """Runs the advised commands, each after this change to its text."""
    (advice,) = (one for one in ledger.run_summary("r").advice if one.name == ASSUMED)
    commands = advice.message.splitlines()[1:]
    for command in commands:
        assert cli(*shlex.split(change(command))[1:]).status == 0, command
    return commands


def test_borrowed_rates_have_the_caveat(send, ledger):
    send(*(span for span, _ in BORROWED))
    assert ledger.run_summary("r").caveats.calls_at_assumed_rate == len(BORROWED)


@pytest.mark.programs
@pytest.mark.parametrize(("span", "covers"), BORROWED, ids=[covers for _, covers in BORROWED])
def test_the_advice_ends_a_borrowed_rate(span, covers, send, ledger, cli):
    send(span)
    before, rates = ledger.run_summary("r"), "--input USD --output USD --cache-read USD --cache-write USD"
    assert flags(before) - {BY_NAME} == {ASSUMED}
    entry, rebuild = follow(cli, ledger, lambda command: command.replace(rates, "--listed"))
    assert covers in entry
    assert (ledger.run_summary("r").estimated_cost_usd, flags(ledger.run_summary("r"))) == (
        before.estimated_cost_usd,
        set(),
    )
    for command in (entry.replace("USD", "7"), rebuild):
        cli(*shlex.split(command)[1:])
    after = ledger.run_summary("r")
    assert (after.estimated_cost_usd, flags(after)) == (pytest.approx(before.total_tokens * 7 / 1e6), set())


@pytest.mark.parametrize(
    ("doubted", "listed"),
    [
        (
            also(call("openai", "chatgpt/gpt-5.4", "proxy"), **{"gen_ai.response.model": "gpt-5.4"}),
            call("openai", "gpt-5.4", "proxy"),
        ),
        (call(None, "deepseek-v4-pro"), call("deepseek", "deepseek-v4-pro")),
        (call("deepseek", "deepseek-v4-pro", at="2026-10-01T07:30Z"), call("deepseek", "deepseek-v4-pro")),
        (call("zhipuai", "glm-4.7", tokens=(40_000, 500)), call("zhipuai", "glm-4.7")),
        (call("openrouter", "gpt-5.4"), call("openrouter", "openai/gpt-5.4", charge_usd=0.5)),
        (call("openrouter", "z-ai/glm-4.6"), call("openrouter", "z-ai/glm-4.6", charge_usd=0.5)),
    ],
)
def test_the_advice_leaves_listed_calls_their_price(doubted, listed, send, ledger, cli):
    send(doubted)
    send(listed, run="listed")
    before = ledger.run_summary("listed").estimated_cost_usd
    follow(cli, ledger, lambda command: command.replace("USD", "0"))
    cli("rebuild")
    assert (flags(ledger.run_summary("r")), ledger.run_summary("listed").estimated_cost_usd) == (set(), before)


@pytest.mark.parametrize(
    "covers", ["", "grok-4.3 --from 2026-12-01", "grok-4.3 --tier standard --host ours.openai.azure.com"]
)
@pytest.mark.parametrize(
    ("price", "cost_usd"), [("--listed", usd(1.25, 2.5) * 0.85), ("--input 2 --output 2", usd(2, 2))]
)
def test_the_advice_keeps_or_outranks_a_discount(covers, price, cost_usd, send, ledger, cli):
    cli("prices", "set", *covers.split(), "--provider", "azure", "--discount", "15%")
    send(call("openai", "grok-4.3", "ours.openai.azure.com"))
    follow(cli, ledger, lambda command: re.sub("--input.*USD", price, command))
    assert (ledger.run_summary("r").estimated_cost_usd, flags(ledger.run_summary("r"))) == (
        pytest.approx(cost_usd),
        set(),
    )


def test_a_discount_does_not_say_which_list_it_comes_off(send, ledger, cli):
    cli("prices", "set", "--provider", "azure", "--discount", "10%")
    cli("prices", "set", "glm-5", "--discount", "10%")
    cli("prices", "set", "prod", "--same-as", "deepseek-v4-pro")
    send(call("azure", "deepseek-v4-pro"), call("azure", "prod"), call("zhipuai", "glm-5", tokens=(40_000, 5)))
    assert ledger.run_summary("r").caveats.calls_at_assumed_rate == 3
    cli("prices", "set", "glm-5", "--same-as", "glm-5")
    cli("prices", "set", "deepseek-v4-pro", "--discount", "0%")
    cli("rebuild")
    assert flags(ledger.run_summary("r")) == set()


def test_a_free_subscription_leaves_the_makers_own_api_its_price(send, ledger, cli):
    cli("prices", "set", "--provider", "openai-codex", "--free")
    send(call("openai-codex", "gpt-5.4"), call("openai", "gpt-5.4"))
    assert (ledger.run_summary("r").estimated_cost_usd, flags(ledger.run_summary("r"))) == (usd(2.5, 15), set())


def test_a_fee_is_added_to_the_list_and_to_a_discount(send, ledger, cli):
    cli("prices", "set", "--provider", "openai", "--discount", "20%")
    send(call("openai", "gpt-5.4", **{"usage.code_executions": 2, "usage.web_searches": 1}))
    entry, _ = follow(cli, ledger, lambda command: command.replace("USD", "30"))
    assert "gpt-5.4 --provider openai --rate code_executions_kcount=USD --db" in entry
    summary = ledger.run_summary("r")
    assert (summary.estimated_cost_usd, flags(summary)) == (pytest.approx((usd(2.5, 15) + 0.01) * 0.8 + 0.06), set())


@pytest.mark.databases("sqlite", "postgresql")
def test_own_rates_are_asked_for_every_unit_that_the_calls_used(send, ledger, cli):
    send(
        call("openai", "gpt-5.5", "chatgpt.com", **{"usage.web_searches": 2}), call("openai", "gpt-5.5", "chatgpt.com")
    )
    assert len(follow(cli, ledger, lambda command: command.replace("USD", "1"))) == 2
    summary = ledger.run_summary("r")
    assert (summary.estimated_cost_usd, flags(summary)) == (pytest.approx(2 * usd(1, 1) + 0.002), set())


def test_cached_tokens_without_a_listed_rate(send, ledger, cli):
    send(also(call("groq", "llama-3.3-70b-versatile"), **{"gen_ai.usage.cache_read.input_tokens": 4000}))
    follow(cli, ledger, lambda command: command.replace("USD", "0.1"))
    summary = ledger.run_summary("r")
    assert (summary.estimated_cost_usd, flags(summary)) == (pytest.approx(usd(0.59, 0.79) - 4000 * 0.49 / 1e6), set())


@pytest.mark.parametrize(
    ("options", "cost_usd"),
    [
        ("", usd(1, 5) + 6000 * (3 - 1) / 1e6),
        ("--input 2 --output 2 --cache-write 9", usd(2, 2) + 6000 * (3 - 2) / 1e6),
    ],
)
def test_a_rate_for_twelve_hour_writes(options, cost_usd, send, ledger, cli):
    assert cli("prices", "set", "gpt-6.1-terra", "--rate", "cache_write_12h_mtok=3", *options.split()).status == 0
    span = call("openai", "gpt-6.1-terra", **{"usage.cache_write_12h_tokens": 6000})
    send(also(span, **{"gen_ai.usage.cache_creation.input_tokens": 6000}))
    assert (ledger.run_summary("r").estimated_cost_usd, flags(ledger.run_summary("r"))) == (
        pytest.approx(cost_usd),
        set(),
    )


@pytest.mark.parametrize(
    ("model", "output", "raised"),
    [("claude-opus-5", 0, {ASSUMED}), ("claude-opus-5", 90, set()), ("gpt-5.4", 0, set())],
)
def test_a_span_does_not_say_whether_a_refusal_was_billed(model, output, raised, send, ledger):
    span = call("anthropic" if "claude" in model else "openai", model, tokens=(10_000, output))
    send(also(span, **{"gen_ai.response.finish_reasons": ["content_filter"]}))
    assert flags(ledger.run_summary("r")) == raised


def test_a_list_of_passes_that_was_cut_off_is_a_gap(send, ledger):
    send(call("anthropic", "claude-haiku-4-5", passes='[{"kind": "advisor", "model": "claude-opus-5", "usage": {"inp'))
    assert not ledger.run_summary("r").complete
