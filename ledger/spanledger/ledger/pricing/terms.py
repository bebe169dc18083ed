"""What a call's price depends on beside its model and usage, and what the list does not say about that."""

import re
from decimal import Decimal
from typing import NamedTuple

from spanledger.ledger.model_names import model_name
from spanledger.ledger.pricing.catalogue import Listing

US_INFERENCE = Decimal("1.1")  # Anthropic's multiplier on every token rate
AZURE_ROUTER_FEE_MTOK = Decimal("0.14")

_STANDARD_TIERS = ("", "auto", "default", "standard", "standard_only", "on_demand", "unspecified", "none")
_NO_REGION = ("", "global", "not_available", "none")
_TIER_CONTEXTS = {"fast": {"service_tier": "fast", "speed": "fast"}, "batch": {"processing": "batch"}}
_OPEN_WEIGHTS = re.compile(
    r"llama|qwen|qwq|deepseek|mi[sx]tral|ministral|devstral|magistral|gemma|gpt-oss|\bphi-|\bglm|kimi|minimax|nemotron"
    r"|olmo|granite|hermes|whisper-large"
)
_ROUTER = re.compile(r"model[-_]?router")
_BEDROCK_PROFILE = re.compile(r"(^|/)[a-z-]+\.anthropic\.")
_REGIONAL_HOST = re.compile(r"^(?:([a-z]{2})\.api\.openai\.com|([a-z0-9-]+)-aiplatform\.googleapis\.com)$")
_REGIONAL_PREMIUM = re.compile(r"claude-[a-z]+-(4-[5-9]|[5-9])|gpt-(5\.[4-9]|[6-9])")


class CallTerms(NamedTuple):
    """The terms of a call's price, as its span gives them. They serve as a cache key."""

    provider: str | None
    response_model: str | None
    request_model: str | None = None
    tier: str | None = None
    host: str | None = None
    region: str | None = None

    @property
    def special_tier(self) -> str | None:
        tier = (self.tier or "").lower()
        return None if tier in _STANDARD_TIERS else tier.removeprefix("on_demand_")

    @property
    def special_region(self) -> str | None:
        region = (self.region or "").lower()
        return None if region in _NO_REGION else region

    @property
    def is_routed(self) -> bool:
        return bool(_ROUTER.search((self.request_model or "").lower()))


def tier_context(listing: Listing, tier: str | None) -> dict[str, str] | None:
    """Returns genai-prices' context for a tier, or None where the seller's list does not have that tier."""
    if tier is None:
        return None
    # A host that borrows the maker's entry does not offer the maker's tiers, but for batches at half price.
    if tier != "batch" and not any(listing.model is own for own in listing.provider.models):
        return None
    context = _TIER_CONTEXTS.get(tier, {"service_tier": tier})
    return context if any(one.when.items() <= context.items() for one in listing.model.price_variants or ()) else None


def has_us_premium(listing: Listing, terms: CallTerms) -> bool:
    return (
        terms.special_region == "us" and "claude" in listing.model.id and listing.provider.id in ("anthropic", "azure")
    )


def assumed_of_terms(listing: Listing, terms: CallTerms, *, host_is_known: bool) -> list[str]:
    """Returns what has to be assumed to apply a listing on these terms, in words for the user."""
    seller, model = listing.provider.id, listing.model.id
    names = " ".join(filter(None, (terms.response_model, terms.request_model))).lower()
    assumed = []
    if (tier := terms.special_tier) and not tier_context(listing, tier):
        assumed.append(assumed_of_tier(tier, model))
    if (region := terms.special_region or _region_of_host(terms.host, model)) and not has_us_premium(listing, terms):
        assumed.append(f"the global rate of {model} in the region {region}")
    if model.startswith("regional.") and not any(map(_BEDROCK_PROFILE.search, names.split())):
        assumed.append("Bedrock's regional rate, since the span does not name the inference profile")
    if (
        model_name(terms.response_model or terms.request_model or "").is_fine_tune
        and not model_name(model).is_fine_tune
    ):
        assumed.append(f"the rate of {model} for a fine-tune of it")
    if _OPEN_WEIGHTS.search(model.lower()):
        if terms.host and not host_is_known:
            assumed.append(f"{seller}'s rate for {model}, which was served by {terms.host}")
        elif seller == "openrouter" and "free" not in model:
            assumed.append(
                f"OpenRouter's listed rate for {model}, though the charge depends on the host that served it"
            )
    return assumed


def assumed_of_tier(tier: str | None, model: str) -> str:
    return f"the standard rate for the tier {tier}, which is not listed for {model}"


def _region_of_host(host: str | None, model: str) -> str | None:
    """Returns the region of an OpenAI or Vertex endpoint, if the model is a newer one that costs more there."""
    found = _REGIONAL_HOST.match(host or "")
    return found[1] or found[2] if found and _REGIONAL_PREMIUM.search(model) else None
