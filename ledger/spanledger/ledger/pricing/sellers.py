"""Sellers' rules that genai-prices' table lacks, as data, each with its source.

A region, tier, unit or reseller that is neither in the table nor here gets a caveat.
Models are matched by their id in the table, in lower case.
"""

import re
from collections.abc import Callable
from datetime import UTC, date, datetime
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from spanledger.ledger.facts import Usage

GUARDRAILS = "bedrock-guardrails"
"""The model's name under which the work of Bedrock's guardrails is priced."""

_GPT = r"gpt-(?!oss)"
_NEWER_GPT = r"gpt-(5\.[4-9]|[6-9]|realtime-2\.[1-9])"
_NEWER_CLAUDE = r"claude-[a-z]+-(4-[5-9]|[5-9])"
_NEWER_GEMINI = r"gemini-(?![12]\.)"
_COMMERCIAL = r"(?!us-gov|us-iso|cn\b|eusc).*"


# Who serves a call.


HOSTS = tuple(
    (re.compile(host), seller, region)
    for host, seller, region in (
        (r"(?:(?P<region>[a-z0-9-]+)-aiplatform(?:\.mtls)?)\.googleapis\.com", "google", None),
        (r"aiplatform\.(?P<region>[a-z0-9-]+)\.rep\.googleapis\.com", "google", None),
        (
            r"(?:.+\.)?bedrock(?:-runtime|-mantle|-agent|-agentcore|-data-automation)?(?:-runtime|-control)?(?:-fips)?"
            r"\.(?P<region>[a-z-]+-\d+)\.(?:(?:vpce\.)?amazonaws\.(?:com|com\.cn|eu)|api\.aws)",
            "aws",
            None,
        ),
        (r".+\.(?:(?:openai|ai|cognitiveservices)\.azure|azure-api|cognitive\.microsoft)\.us", "azure", "us-gov"),
        (r".+\.(?:(?:openai|ai|cognitiveservices|cognitive)\.azure|azure-api)\.cn", "azure", "cn"),
        (r".+\.(?:(?:openai|ai|cognitiveservices)\.azure|api\.cognitive\.microsoft)\.com", "azure", None),
        (r".+\.(?:cloud\.databricks\.com|azuredatabricks\.net|gcp\.databricks\.com)", "databricks", None),
        (r"aws-external-anthropic\.us-gov-.+\.api\.aws", "anthropic", "us-gov"),
        (r"aws-external-anthropic\.[\w-]+\.api\.aws", "anthropic", None),
        (r"api\.minimaxi\.com", "minimax", "cn"),
        (r"api\.moonshot\.ai", "moonshotai", None),
        (r"api\.moonshot\.cn", "moonshotai", "cn"),
        (r"api\.together\.ai", "together", None),
    )
)
"""Sellers' hosts that the table lacks, or whose region it ignores. The patterns follow the sellers' SDKs."""

SHARED_HOSTS = re.compile(
    r".+\.(?:databricks|azuredatabricks|azure-api|cognitive(?:services)?|s3)[.-].+"
    r"|(?!(?:generativelanguage|claude|(?:[\w-]+-)?aiplatform)(?:\.mtls|\.[\w-]+\.rep)?\.googleapis).+\.googleapis\..+"
)
"""These tell whose price a call has, but they serve much else. So only a path can show a request to the seller."""

API_PATTERNS = {
    "azure": r"https://[^/]+\.(?:azure-api|cognitive(?:services)?\.(?:azure|microsoft))\.\w+/(?:openai|anthropic)/",
    "huggingface": r"https://router\.huggingface\.co/\w",
}
"""The addresses, with a path, of the sellers' APIs that the table lacks."""

VERTEX_LOCATION = re.compile(r"(?<=/locations/)[a-z0-9-]+")

RENTED_HOSTS = ("modal",)
"""These sellers' customers run their own applications on hosts that look like the seller's API."""

RESELLERS_HOSTS = re.compile(
    r"(^|\.)((deepinfra|snowflakecomputing|gmi-serving|poe|aimlapi|aihubmix|replicate|cometapi|nano-gpt)\.com"
    r"|venice\.ai|302\.ai|opencode\.ai|do-ai\.run|ondemand\.com)$"
)
"""These sell GPT, Claude or Gemini at rates of their own, and are not in the table. They are no mere proxies."""

SUBSCRIPTION_HOSTS = re.compile(
    r"(^|\.)(chatgpt\.com|chat\.openai\.com|claude\.ai|(\w+-)?cloudcode-pa(\.sandbox)?\.googleapis\.com)$"
    r"|^(api\.kimi\.com|coding(-intl)?\.dashscope\.aliyuncs\.com|portal\.qwen\.ai)$"
)
SUBSCRIPTION_NAMES = re.compile(
    r"(?<![a-z])(codex|chatgpt|antigravity|oauth|subscription|coding.plan|claude.?(max|pro|cli)|(gemini|google).cli)\b"
)
"""Finds a provider's name or a routing prefix that stands for a flat fee."""
SUBSCRIPTION_ADDRESS = re.compile(r"(api\.z\.ai|open\.bigmodel\.cn)/api/(coding|anthropic)/|.*/backend-api/codex/")
SUBSCRIPTION_TIER = "subscription"
"""The tier of a call whose path alone shows a subscription, since a span keeps only the host."""

MAKERS_OF_CLOSED_MODELS = ("openai", "anthropic", "google")
"""A host that is no seller's can only be a proxy if it serves these makers' own models."""

_SELLERS_OF_CLOSED_MODELS = (*MAKERS_OF_CLOSED_MODELS, "aws", "azure", "x-ai", "cohere", "voyageai", "perplexity")
_OPEN_WEIGHTS = re.compile(
    r"llama|qwen|qwq|deepseek|mi[sx]tral|ministral|devstral|magistral|gemma|gpt-oss|\bphi-|\bglm|kimi|minimax|nemotron"
    r"|olmo|granite|hermes|whisper-large|aya-"
)
_CLOSED_WEIGHTS = re.compile(rf"{_GPT}|\bo\d\b|claude|gemini|grok|^eleven|^jev|^muse-|^composer")

# Microsoft's and Google's price pages repeat the makers' rates for these, and have their own for other models.
_RESOLD_AT_THE_MAKERS_RATE = {("azure", "openai"), ("azure", "anthropic"), ("google", "anthropic")}


def can_run_anywhere(seller: str, model: str) -> bool:
    """True unless only a model's maker and its partners are known to serve it."""
    return bool(_OPEN_WEIGHTS.search(model)) or not (
        seller in _SELLERS_OF_CLOSED_MODELS or _CLOSED_WEIGHTS.search(model)
    )


def resells_at_list_price(seller: str, maker: str, model: str) -> bool:
    return (seller, maker) in _RESOLD_AT_THE_MAKERS_RATE and not can_run_anywhere(maker, model)


def is_openrouter(provider: str | None, host: str | None) -> bool:
    """OpenRouter's `cost` is its charge. Under that name, others give only an estimate."""
    return "openrouter" in f"{provider} {host}".lower()


# What a region costs.


class _Regional(NamedTuple):
    sellers: str
    models: str
    regions: str
    factor: Fraction | int
    since: date = date.min


_TENTH_MORE = Fraction(11, 10)
_REGIONAL = (  # the first that fits wins
    # platform.claude.com/docs/en/about-claude/pricing, on `inference_geo`
    _Regional("anthropic|azure", "claude", "us", _TENTH_MORE),
    # developers.openai.com/api/docs/pricing, on regional processing of models since 2026-03-05
    _Regional("openai", _NEWER_GPT, "us|eu", _TENTH_MORE),
    _Regional("openai", f"^(?!{_NEWER_GPT})", "[a-z]{2}", 1),
    # cloud.google.com/vertex-ai/generative-ai/pricing, on non-global endpoints. It leaves previews open.
    _Regional("google", _NEWER_CLAUDE, _COMMERCIAL, _TENTH_MORE),
    _Regional("google", f"{_NEWER_GEMINI}(\\d|helium)(?!.*preview)", _COMMERCIAL, _TENTH_MORE, since=date(2026, 7, 1)),
    _Regional("google", f"^(?!{_NEWER_GEMINI})|embedding", _COMMERCIAL, 1),
    # aws.amazon.com/bedrock/pricing. GovCloud costs 1.2 times the global rate, and the table's regional one 1.1 times.
    _Regional("aws", rf"^regional\.anthropic\.{_NEWER_CLAUDE}", "us-gov.*", Fraction(12, 11)),
    # The table has the rates of the main US regions. Only some makers' models cost the same elsewhere.
    _Regional("aws", "", "us|us-east-[12]|us-west-2", 1),
    _Regional("aws", rf"anthropic|{_GPT}|{GUARDRAILS}|^(global|regional)\.(?!amazon)", _COMMERCIAL, 1),
)


def share_of_standard_rate(seller: str, tier: str | None) -> Fraction | int:
    """What a tier is taken to cost where the table lacks it. These sellers' guides offer batches at half price."""
    return Fraction(1, 2) if tier == "batch" and seller in ("openai", "azure", "anthropic", "google") else 1


def regional_factor(seller: str, model: str, region: str, day: date) -> Fraction | int | None:
    """Returns by what a region multiplies the table's token rates, or None if that is not known."""
    for rule in _REGIONAL:
        if _fits(rule, seller, model) and re.fullmatch(rule.regions, region):
            return rule.factor if day >= rule.since else 1
    return None


# Rates that the table lacks.


class _Fees(NamedTuple):
    sellers: str
    models: str
    usd: dict[str, str]


_GUARDRAIL_KCOUNT = {
    "topic_policy": "0.15",
    "content_policy": "0.15",
    "content_policy_image": "0.75",
    "word_policy": "0",
    "sensitive_information_policy": "0.1",
    "sensitive_information_policy_free": "0",
    "contextual_grounding_policy": "0.1",
    "automated_reasoning_policy": "0.17",
}
_FEES = (
    # aws.amazon.com/bedrock/pricing
    _Fees("aws", GUARDRAILS, {f"{policy}_units_kcount": usd for policy, usd in _GUARDRAIL_KCOUNT.items()}),
    # Azure searches through Bing, at Bing's price: github.com/BerriAI/litellm/pull/35949
    _Fees("azure", rf"{_GPT}|^o\d", {"web_searches_kcount": "14"}),
    # github.com/BerriAI/litellm/pull/34971
    _Fees("groq", "gpt-oss", {"web_searches_kcount": "5"}),
    # cloud.google.com/vertex-ai/generative-ai/pricing, on grounding with Google Maps
    _Fees("google", r"gemini-2\.", {"maps_prompts_kcount": "25"}),
    _Fees("google", _NEWER_GEMINI, {"maps_searches_kcount": "14"}),
)
FEE_UNITS = tuple(dict.fromkeys(name.removesuffix("_kcount") for rule in _FEES for name in rule.usd))

# developers.openai.com/api/docs/guides/prompt-caching. The table has only the 30-minute rate.
_TWELVE_HOURS_TIMES_INPUT = Decimal("2.5")
# learn.microsoft.com/azure/ai-foundry/openai/concepts/model-router
AZURE_ROUTER_FEE_MTOK = Decimal("0.14")

BILLED_BY_GROUNDED_PROMPT = re.compile(r"gemini-[12]\.")
"""These bill once for a prompt that is grounded, where later models bill each query."""


def further_rates(seller: str, model: str, listed: dict[str, Decimal]) -> dict[str, Decimal]:
    """Returns the rates that a seller has beside, or in place of, those that the table lists."""
    rates = {name: Decimal(usd) for rule in _FEES if _fits(rule, seller, model) for name, usd in rule.usd.items()}
    if re.search(_GPT, model) and {"cache_write_mtok", "input_mtok"} <= listed.keys():
        rates["cache_write_12h_mtok"] = listed.get("cache_write_12h_mtok") or (
            listed["input_mtok"] * _TWELVE_HOURS_TIMES_INPUT
        )
    return rates


# What the table's own comments say that it cannot express.


class Omission(NamedTuple):
    sellers: str
    models: str
    assumed: str
    applies: Callable[[Usage], object] = lambda _: True
    rate: str | None = None
    """The one rate that is in doubt, if not all are."""
    above: int | None = None
    """The count of input tokens above which alone the rule applies."""


_FOR_SHORT_PROMPTS = "the rate of {model} for short prompts, the only one that is listed"
_OMISSIONS = (
    Omission(
        "zhipuai",
        r"glm-(4\.5-air|4\.7$|5(?!\.[34]))",
        _FOR_SHORT_PROMPTS,
        above=31_999,
    ),
    # The model cards of later GPT models have a band here, and so has LiteLLM's copy of the list for these.
    Omission("aws", r"openai\.gpt-5\.([45]|6-cyber)", _FOR_SHORT_PROMPTS, above=272_000),
    Omission(
        "zhipuai",
        r"glm-(4\.5-air|4\.7)$",
        "the rate of {model} for short answers, the only one that is listed",
        lambda usage: (usage.output or 0) >= 200 and (usage.input or 0) < 32_000,
    ),
    Omission(
        "perplexity",
        r"^sonar(?!-deep)",
        "one fee for every request to {model}, though it depends on the search context",
        rate="requests_kcount",
    ),
    Omission(
        "perplexity",
        r"^perplexity/",
        "that the searches of {model} were not fast ones",
        lambda usage: "web_searches" in (usage.units or ()),
        rate="web_searches_kcount",
    ),
    # LiteLLM's copy of Azure's price list differs from OpenAI's for these.
    Omission(
        "azure", r"gpt-5\.6-sol$|gpt-4-turbo", "OpenAI's rate for {model}, which Azure sells at a rate of its own"
    ),
    Omission("databricks", "", "the rate of {model} in the cheapest regions of Databricks"),
    Omission("modal", "", "Modal's rate for each token of {model}, though an application of your own pays for time"),
    Omission(
        "openrouter",
        f"^(?!.*free).*({_OPEN_WEIGHTS.pattern})",
        "OpenRouter's listed rate for {model}, though the charge depends on the host that served it",
    ),
)

_REROUTED_SINCE = datetime(2026, 11, 30, tzinfo=UTC)
_REROUTED = re.compile(r"gemini-2\.5-(pro|flash)")
_HAS_PEAK_HOURS = re.compile(r"deepseek-(v4|flash)")
_PEAK_HOURS_SINCE, _FREE_WEEKENDS_SINCE, _OFF_PEAK_HOUR = date(2026, 8, 17), date(2026, 8, 23), 12
_OLD_PEAK_RATE_UNTIL = {"deepseek-v4-flash": date(2026, 9, 10)}
# China's public holidays, with the days that may be joined to them. All days after the last span are in doubt.
_MAY_BE_HOLIDAYS = tuple(
    (date.fromisoformat(first), date.fromisoformat(last))
    for first, last in (
        ("2026-09-25", "2026-09-25"),
        ("2026-10-01", "2026-10-07"),
        ("2027-01-01", "2027-01-01"),
        ("2027-02-04", "2027-02-12"),
        ("2027-04-05", "2027-04-05"),
        ("2027-05-01", "2027-05-05"),
        ("2027-06-09", "2027-06-09"),
        ("2027-09-15", "2027-09-15"),
        ("2027-10-01", "2027-10-08"),
        ("2028-01-01", "9999-12-31"),
    )
)


def omissions(seller: str, model: str) -> list[Omission]:
    return [rule for rule in _OMISSIONS if _fits(rule, seller, model)]


def moment_in_table(seller: str, model: str, when: datetime, *, is_vertex: bool) -> datetime:
    """Returns a time at which the table has the rate that applied at `when`."""
    if is_vertex and _REROUTED.fullmatch(model):  # the later rates follow a rerouting of the Gemini API alone
        return min(when, _REROUTED_SINCE)
    day = when.date()
    is_off_peak = day < _PEAK_HOURS_SINCE or (day >= _FREE_WEEKENDS_SINCE and day.weekday() >= 5)
    return off_peak(when) if is_off_peak and seller == "deepseek" and _HAS_PEAK_HOURS.match(model) else when


def off_peak(when: datetime) -> datetime:
    return when.replace(hour=_OFF_PEAK_HOUR)


def is_peak_rate_in_doubt(seller: str, model: str, day: date) -> bool:
    """DeepSeek has no peak hours on holidays, and the table has only its latest peak rates."""
    return bool(seller == "deepseek" and _HAS_PEAK_HOURS.match(model)) and (
        day < _OLD_PEAK_RATE_UNTIL.get(model, date.min) or any(first <= day <= last for first, last in _MAY_BE_HOLIDAYS)
    )


# Claude's refusals before any output: platform.claude.com/docs/en/build-with-claude/refusals-and-fallback/pricing

REFUSALS = ("refusal", "content_filter", "content_filtered")
"""The finish reason in Anthropic's words, and as OpenAI's format and Bedrock's give it."""
REFUSAL_IS_BILLED = {
    **dict.fromkeys(("bio", "frontier_llm", "reasoning_extraction"), True),
    **dict.fromkeys(("cyber", "cryptanalysis", "general_harms", "none"), False),
}


def _fits(rule: _Regional | _Fees | Omission, seller: str, model: str) -> bool:
    return bool(re.fullmatch(rule.sellers, seller) and re.search(rule.models, model))
