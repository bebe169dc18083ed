"""What is known of models offline: their entries in genai-prices' table under any spelling, and their cache limits."""

import re
from dataclasses import dataclass
from functools import cache, lru_cache

from genai_prices.data_snapshot import DataSnapshot, find_provider_by_id
from genai_prices.types import ModelInfo, Provider

from spanledger.ledger.model_names import model_name

# Spellings that genai-prices does not know, or resolves to the model's maker and not to its host.
_PROVIDER_SPELLINGS = (
    (re.compile(r"^(azure|az\.)"), "azure"),
    (re.compile(r"bedrock"), "aws"),
    (re.compile(r"vertex|^gcp\.|^google|^gemini"), "google"),
    (re.compile(r"^together"), "together"),
    (re.compile(r"^x[_-]?ai\b"), "x-ai"),
)
_OTHER_ADDRESSES = {"api.together.ai": "api.together.xyz"}
_BEDROCK_ID = re.compile(r"[a-z-]+\.[a-z]")

# The shortest cacheable prompts, from the providers' pages on prompt caching. The first match wins.
_CACHE_MINIMUMS = [
    (re.compile(pattern), tokens)
    for pattern, tokens in (
        (r"claude-(opus-4[-.][56]|haiku-4[-.]5)", 4096),
        (r"claude-(opus-4[-.]7|3[-.](5-)?haiku)", 2048),
        (r"claude-([34]|(opus|sonnet)-4|sonnet-5(?![-.]\d\b))", 1024),
        (r"claude", 512),
        (r"gpt-(?!oss)|\bo\d|gemini|nova", 1024),
    )
]
_DEFAULT_CACHE_MINIMUM = 64  # DeepSeek's unit, the smallest that we know of


@dataclass(frozen=True)
class Listing:
    provider: Provider
    model: ModelInfo
    by_name: bool
    """True if the call's provider does not list the model, so that this may be another seller's price."""


def find_provider(spelling: str | None) -> Provider | None:
    if not spelling:
        return None
    name = spelling.strip().lower()
    name = next((host for pattern, host in _PROVIDER_SPELLINGS if pattern.search(name)), name)
    providers = _bundled().providers
    return find_provider_by_id(providers, name) or find_provider_by_id(providers, re.split(r"[._]", name)[0])


@lru_cache(maxsize=256)
def seller_at(host: str | None) -> Provider | None:
    """Returns the seller whose API a host name belongs to."""
    if not host:
        return None
    address = f"https://{_OTHER_ADDRESSES.get(host, host)}/"
    return next((one for one in _bundled().providers if re.match(one.api_pattern, address)), None)


def find_listing(provider_spelling: str | None, model: str) -> Listing | None:
    names = model_name(model.lower()).routes
    providers = _bundled().providers
    if host := find_provider(provider_spelling):
        for _, name in names:
            if found := host.find_model(name, all_providers=providers):
                return Listing(host, found, by_name=False)
    for prefix, name in reversed(names):
        makers = [maker for maker in providers if maker.model_match and maker.model_match.is_match(name)]
        for seller in filter(None, [find_provider(prefix), *makers]):
            if found := seller.find_model(name, all_providers=providers):
                named = provider_spelling is None and seller is find_provider(prefix)
                return Listing(seller, found, by_name=not named)
    return next(filter(None, (_sole_listing(name) for _, name in names)), None)


@lru_cache(maxsize=1024)
def is_listed(model: str) -> bool:
    return find_listing(None, model) is not None


@lru_cache(maxsize=1024)
def smallest_cached_prompt(model: str | None) -> int:
    """Returns the fewest tokens that a model can cache. Below that, an absent cache figure can only be zero."""
    name = (model or "").lower()
    return next((tokens for pattern, tokens in _CACHE_MINIMUMS if pattern.search(name)), _DEFAULT_CACHE_MINIMUM)


@cache
def _bundled() -> DataSnapshot:
    # A table of our own: the library's shared one can be replaced from the network by its other users.
    from genai_prices.data import providers

    return DataSnapshot(providers=providers, from_auto_update=False)


def _sole_listing(name: str) -> Listing | None:
    """Finds a name that one host has coined, such as a Bedrock id. A loose match could price somebody's own model."""
    providers = _bundled().providers
    if _BEDROCK_ID.match(name) and (aws := find_provider("aws")) and (found := aws.find_model(name)):
        return Listing(aws, found, by_name=True)
    listed = [(host, model) for host in providers for model in host.models if model.id.lower() == name]
    return Listing(*listed[0], by_name=True) if len(listed) == 1 else None
