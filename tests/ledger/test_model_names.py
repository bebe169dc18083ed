from itertools import combinations, product

import pytest

from spanledger.ledger.facts import Usage
from spanledger.ledger.model_names import are_one_model, identities_of, model_name
from spanledger.ledger.pricing.book import PriceBook
from spanledger.ledger.pricing.terms import CallTerms

ARN = "arn:aws:bedrock:us-east-1:123456789012"
SPELLINGS = [
    [
        "claude-sonnet-4-5",
        "claude-sonnet-4-5-20250929",
        "Claude Sonnet 4.5",
        "anthropic/claude-sonnet-4.5",
        "openrouter/anthropic/claude-4.5-sonnet-20250929",
        "anthropic:claude-sonnet-4-5",
        "anthropic.claude-sonnet-4-5-20250929-v1:0",
        "us-gov.anthropic.claude-sonnet-4-5-20250929-v1:0",
        "bedrock/converse/global.anthropic.claude-sonnet-4-5-20250929-v1:0",
        f"{ARN}:inference-profile/us.anthropic.claude-sonnet-4-5-20250929-v1:0",
        "claude-sonnet-4-5-20250929-v1:0",
        "claude-sonnet-4-5@20250929",
        "projects/shop/locations/us-east5/publishers/anthropic/models/claude-sonnet-4-5@20250929",
    ],
    ["claude-sonnet-4-0", "claude-sonnet-4-20250514", "eu.anthropic.claude-sonnet-4-20250514-v1:0"],
    ["claude-opus-4-6", "global.anthropic.claude-opus-4-6-v1"],
    [
        "claude-3-5-sonnet-latest",
        "claude-3-5-sonnet-20241022",
        "claude-3-5-sonnet-v2@20241022",
        "anthropic.claude-3-5-sonnet-20241022-v2:0",
        "anthropic.claude-3-5-sonnet-20241022-v2:0:200k",
    ],
    ["gpt-5", "GPT-5", "gpt-5-2025-08-07", "azure/gpt-5", "openai:gpt-5"],
    ["gpt-5-mini", "openai/gpt-5-mini-2025-08-07", "openai/gpt-5-mini:online"],
    ["gpt-5.1", "gpt-5_1-2025-11-13"],
    ["gpt-4", "gpt-4-0613"],
    ["gpt-4-1106-preview"],
    ["gpt-4-0125-preview"],
    ["gpt-4.1-mini", "gpt-4.1-mini-2025-04-14"],
    ["ft:gpt-4.1-mini-2025-04-14:shop::abc", "openai/ft:gpt-4.1-mini-2025-04-14:shop::abc"],
    ["ft:gpt-4.1-mini-2025-04-14:shop::xyz"],
    ["gpt-4.1-mini-2025-04-14.ft-0e208cf33a6a"],
    ["gemini-2.5-flash", "models/gemini-2.5-flash", "publishers/google/models/gemini-2.5-flash"],
    ["gemini-2.5-flash-lite"],
    ["deepseek-ai/DeepSeek-R1", "deepseek/deepseek-r1:free", "us.deepseek.r1-v1:0"],
    ["meta-llama/llama-3.1-70b-instruct", "us.meta.llama3-1-70b-instruct-v1:0"],
    ["openai/gpt-oss-120b", "openai.gpt-oss-120b-1:0", "gpt-oss:120b"],
    ["gpt-oss:20b"],
    ["amazon.nova-pro-v1:0", "amazon/nova-pro-v1"],
    ["amazon.titan-embed-text-v1"],
    ["amazon.titan-embed-text-v2:0"],
    ["mistral.mistral-7b-instruct-v0:2", "mistralai/Mistral-7B-Instruct-v0.2"],
    ["mistralai/Mistral-7B-Instruct-v0.3"],
    [f"{ARN}:application-inference-profile/a1b2c3"],
]


@pytest.mark.parametrize("names", SPELLINGS, ids=lambda names: names[0])
def test_a_model_is_one_however_it_is_spelt_and_is_no_other(names):
    others = [name for other in SPELLINGS if other is not names for name in other]
    assert [pair for pair in combinations(names, 2) if not are_one_model(*pair)] == []
    assert [pair for pair in product(names, others) if are_one_model(*pair)] == []
    assert len(identities_of(*names, None, "")) == 1


@pytest.mark.parametrize(
    ("alias", "earlier", "later"),
    [
        ("gpt-4o", "gpt-4o-2024-05-13", "gpt-4o-2024-08-06"),
        ("claude-3.5-sonnet", "anthropic.claude-3-5-sonnet-20240620-v1:0", "claude-3-5-sonnet-v2@20241022"),
        ("gemini-2.5-flash-preview", "gemini-2.5-flash-preview-04-17", "gemini-2.5-flash-preview-05-20"),
    ],
)
def test_an_alias_may_be_either_of_two_snapshots_which_are_not_each_other(alias, earlier, later):
    assert are_one_model(alias, earlier)
    assert are_one_model(alias, later)
    assert not are_one_model(earlier, later)


@pytest.mark.parametrize(
    ("given", "undated", "alias"),
    [
        ("gpt-5-mini-2025-08-07", "gpt-5-mini", "gpt-5-mini"),
        ("claude-sonnet-4-5@20250929", "claude-sonnet-4-5", "claude-sonnet-4-5"),
        ("gpt-4-0314", "gpt-4", "gpt-4-0314"),
        ("mistral-large-2407", "mistral-large-2407", "mistral-large-2407"),
        ("ft:gpt-4o-2024-08-06:shop::abc", "ft:gpt-4o:shop::abc", "ft:gpt-4o-2024-08-06:shop::abc"),
    ],
)
def test_only_a_full_date_at_the_end_leaves_an_alias(given, undated, alias):
    assert (model_name(given).undated, model_name(given).alias) == (undated, alias)


@pytest.mark.parametrize(
    ("model", "dollars"),
    [
        ("gpt-5", 1.25),
        ("gpt-5-mini", 0.25),
        ("gpt-4o-2024-05-13", 5),
        ("gpt-4o-2024-08-06", 2.5),
        ("gpt-4o-mini-2024-07-18", 0.15),
        ("ft:gpt-4o-mini-2024-07-18:shop::abc", 0.3),
    ],
)
def test_models_with_similar_names_keep_their_own_prices(model, dollars):
    """The dollars are OpenAI's for a million input tokens."""
    priced = PriceBook().price(CallTerms("openai", model), Usage(input=1000, output=0), 1_760_000_000 * 10**9)
    assert priced.cost_nanos == round(dollars * 10**6)
