from datetime import UTC, datetime

import pytest
from genai_prices import Usage as PricedUsage
from genai_prices.data import providers
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from spanledger.ledger import BadInput
from spanledger.ledger.facts import Usage
from spanledger.ledger.pricing.catalogue import Listing, bundled_table
from spanledger.ledger.pricing.price_file import read_price_file
from spanledger.ledger.pricing.tariff import Tariff
from spanledger.ledger.pricing.terms import CallTerms, Sale
from spanledger.ledger.store import Store
from tests.support.spans import BASE_NS, SDK, agent, batch_of, chat, request

# The table admits that it is wrong about DeepSeek's peak hours on some days.
LISTED = [(provider, model) for provider in providers for model in provider.models if provider.id != "deepseek"]
RICH = [
    pair
    for pair in LISTED
    if pair[1].price_variants or isinstance(pair[1].prices, list) or "Tiered" in repr(pair[1].prices)
]
CONTEXTS = {
    None: None,
    "flex": {"service_tier": "flex"},
    "priority": {"service_tier": "priority"},
    "batch": {"processing": "batch"},
}
MILLION = (10**6, 0)
counts = st.integers(0, 150_000)


@settings(max_examples=1000)
@given(
    listed=st.sampled_from(LISTED) | st.sampled_from(RICH),
    parts=st.tuples(counts, counts, counts, counts, counts, counts),
    second=st.integers(1_735_689_600, 1_830_000_000),
    tier=st.sampled_from(list(CONTEXTS)),
)
def test_resolved_rates_equal_genai_prices(listed, parts, second, tier):
    (provider, model), (plain, read, short_lived, long_lived, visible, reasoning) = listed, parts
    written = short_lived + long_lived
    usage = Usage(plain + read + written, visible + reasoning, read, written, reasoning, long_lived)
    theirs = PricedUsage(
        input_tokens=usage.input,
        output_tokens=usage.output,
        cache_read_tokens=read,
        cache_write_tokens=written,
        cache_write_1h_tokens=long_lived,
        output_reasoning_tokens=reasoning,
    )
    at = datetime.fromtimestamp(second, UTC)
    price = model.calc_price(theirs, provider, genai_request_timestamp=at, price_context=CONTEXTS[tier]).total_price
    sale = Sale(bundled_table(), CallTerms(None, None, tier=tier))
    band = Tariff(sale, Listing(provider, model, by_name=False, lister=provider)).band(second * 10**9, usage.input)
    assume(not (band and any(one.words.startswith("half") for one in band.assumed)))  # genai-prices has no such rate
    assert abs((band.rates.charge(usage)[0] if band else 0) - price * 10**9) <= 0.5


def calls(ledger):
    return [call for row in ledger.run_usage("r").items for call in ledger.task(row.task_id).calls]


def test_the_long_context_tier_applies_to_each_call(send, ledger):
    root = agent()
    sonnet = {"model": "claude-sonnet-4-5", "provider": "anthropic"}
    send(root, chat(root, 1, 2, (200_000, 0), **sonnet), chat(root, 3, 4, (200_001, 0), **sonnet))
    priced = [
        (call.estimated_cost_usd, call.price.rates["input_mtok"], call.price.above_input_tokens)
        for call in calls(ledger)
    ]
    assert priced == [(0.6, 3, None), (1.200006, 6, 200_000)]


def test_the_price_is_that_at_the_calls_start(send, ledger):
    for month in (6, 7):
        start = datetime(2025, month, 1, tzinfo=UTC).timestamp() * 1000 - BASE_NS / 10**6
        send(chat(None, start, start + 1, MILLION, model="o3"))
    assert [call.estimated_cost_usd for call in calls(ledger)] == [10, 2]


def test_one_hour_writes_and_service_tiers(send, ledger):
    writes = {
        "gen_ai.usage.cache_write.input_tokens": 1000,
        "anthropic.usage.cache_creation.ephemeral_1h_input_tokens": 400,
    }
    send(chat(None, 1, 2, (1000, 0), model="claude-sonnet-4-5", provider="anthropic", scope=SDK, more=writes))
    send(
        chat(None, 3, 4, MILLION, more={"openai.request.service_tier": "auto", "openai.response.service_tier": "flex"})
    )
    assert [call.estimated_cost_usd for call in calls(ledger)] == [(600 * 3.75 + 400 * 6) / 1e6, 0.125]


GOOGLE = (
    "gcp.gemini gcp.vertex_ai gcp.gen_ai gemini vertex_ai vertexai"
    " google google_genai google_vertexai google.generative-ai"
)


@pytest.mark.parametrize(
    ("spellings", "model", "seller", "by_name"),
    [
        (GOOGLE, "models/gemini-2.5-flash", "google", False),
        (
            "azure azure.ai.openai az.ai.openai azure_openai azure.ai.inference az.ai.inference",
            "gpt-4o",
            "azure",
            False,
        ),
        (
            "aws.bedrock bedrock amazon_bedrock bedrock_converse anthropic-bedrock",
            "us.anthropic.claude-sonnet-4-5-20250929-v1:0",
            "aws",
            False,
        ),
        ("anthropic-vertex google_anthropic_vertex", "claude-sonnet-4-5@20250929", "google", False),
        ("x_ai xai xai.chat", "grok-3", "x-ai", False),
        ("mistral_ai mistral", "mistral-large-latest", "mistral", False),
        ("OpenAI openai.chat", "openai/gpt-4o", "openai", False),
        ("Anthropic anthropic.messages", "claude-haiku-4-5", "anthropic", False),
        ("openai", "deepseek-chat", "deepseek", True),
        ("openai", "anthropic/claude-haiku-4-5", "anthropic", True),
        ("anthropic strands-agents", "us.anthropic.claude-sonnet-4-5-20250929-v1:0", "aws", True),
        ("openai", "llama-3.3-70b-versatile", "groq", True),
        ("together_ai togetherai.chat", "meta-llama/Llama-3.3-70B-Instruct-Turbo", "together", False),
        ("ibm.watsonx.ai my-gateway", "gpt-4o", "openai", True),
    ],
)
def test_provider_spellings(spellings, model, seller, by_name, send, ledger):
    send(*(chat(provider=spelling, model=model) for spelling in spellings.split()))
    assert {(call.price.provider, "calls_priced_by_name" in call.lacks) for call in calls(ledger)} == {
        (seller, by_name)
    }
    assert ledger.run_summary("r").complete


def test_an_unknown_model_or_an_empty_price_table_is_unpriced_rather_than_free(send, ledger):
    empty = [(p.id, m.id) for p, m in LISTED if m.prices in ([], type(m.prices)()) and p.find_model(m.id) is m]
    provider, model = next(pair for pair in empty if "free" not in pair[1])
    send(chat(model="in-house-7b"), chat(model=model, provider=provider))
    summary = ledger.run_summary("r")
    assert (summary.total_tokens, summary.estimated_cost_usd, summary.gaps.unpriced_calls) == (220, None, 2)
    assert "prices set in-house-7b --input USD" in summary.advice[0].message
    provider, model = next(pair for pair in empty if "free" in pair[1])
    send(chat(model=model, provider=provider), run="free")
    assert (ledger.run_summary("free").estimated_cost_usd, ledger.run_summary("free").complete) == (0, True)


PRICE_FILE = """
[models."In-House-7B"]
input_mtok = 0.5
output_mtok = 2
[models."gpt-4o"]
input_mtok = 1
output_mtok = 1
[models.llama]
free = true
[aliases]
prod-eu = "gpt-5-mini"
"""


def test_a_price_file_takes_precedence_and_rebuild_applies_it(send, ledger, database, tmp_path):
    for start, model in enumerate(["in-house-7b", "openai/gpt-4o-2024-08-06", "llama", "prod-eu"]):
        send(chat(None, start, start + 1, (10**6, 10**6), model=model))
    assert ledger.run_summary("r").gaps.unpriced_calls == 3
    (tmp_path / "prices.toml").write_text(PRICE_FILE, encoding="utf-8-sig", newline="\r\n")
    other_process = Store(database, prices=tmp_path / "prices.toml").open(create=False)
    other_process.rebuild()
    assert [call.estimated_cost_usd for call in calls(ledger)] == [2.5, 2, 0, 2.25]
    # The ledger keeps the file, so a process that was not given it prices alike.
    other_process.append(batch_of(request(chat(tokens=MILLION, model="in-house-7b"), run="later")))
    assert ledger.run_summary("later").estimated_cost_usd == 0.5
    other_process.close()


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("[models.a]\ninput_mtok = 1\noutput_mtk = 1", 'models."a".output_mtk'),
        ("[models.a]\ninput_mtok = -1\noutput_mtok = 1", 'models."a".input_mtok'),
        ("[models.a]\ninput_mtok = nan\noutput_mtok = 1", 'models."a".input_mtok'),
        ('[models.a]\ninput_mtok = "1"\noutput_mtok = 1', 'models."a".input_mtok'),
        ("[models.a]\ninput_mtok = 1", 'models."a".output_mtok is missing'),
        ("[models.gpt-4.1]\ninput_mtok = 1", "Quote a model name"),
        ("[models.a]\nfree = true\ninput_mtok = 1", 'models."a".free'),
        ("[model.a]", "`model`"),
        ("[aliases]\nprod = 3", 'aliases."prod"'),
        ('[aliases]\nprod = "gtp-5"', "prod is to be priced as gtp-5"),
        ("[models", "not valid TOML"),
    ],
)
def test_a_mistake_in_a_price_file_is_named_by_its_key(text, named, tmp_path):
    (tmp_path / "prices.toml").write_text(text)
    with pytest.raises(BadInput) as error:
        Store(tmp_path / "x.db", prices=tmp_path / "prices.toml").open(create=True)
    assert named in str(error.value)
    assert not (tmp_path / "x.db").exists()


def test_a_missing_price_file(tmp_path):
    with pytest.raises(BadInput, match="No such file"):
        read_price_file(tmp_path / "absent.toml")


@pytest.mark.parametrize("number", ["1e9999999999999999999", "9" * 5000], ids=["exponent", "digits"])
def test_a_number_too_large_to_read(number, tmp_path):
    (tmp_path / "prices.toml").write_text(f"[models.m]\ninput_mtok = {number}")
    with pytest.raises(BadInput, match="too large"):
        read_price_file(tmp_path / "prices.toml")
