"""What is known of models offline: their entries in genai-prices' table under any spelling, and their cache limits."""

import re
from dataclasses import dataclass
from functools import cache, lru_cache

from genai_prices.data_snapshot import find_provider_by_id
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


class PriceTable:
    """One version of genai-prices' table. The library's own is not used, since its other users can replace it."""

    def __init__(self, providers: list[Provider]) -> None:
        self.providers = providers
        self.seller_at = lru_cache(maxsize=256)(self._seller_at)

    def find_provider(self, spelling: str | None) -> Provider | None:
        if not spelling:
            return None
        name = spelling.strip().lower()
        name = next((host for pattern, host in _PROVIDER_SPELLINGS if pattern.search(name)), name)
        providers = self.providers
        return find_provider_by_id(providers, name) or find_provider_by_id(providers, re.split(r"[._]", name)[0])

    def _seller_at(self, host: str | None) -> Provider | None:
        """Returns the seller whose API a host name belongs to."""
        if not host:
            return None
        address = f"https://{_OTHER_ADDRESSES.get(host, host)}/"
        return next((one for one in self.providers if re.match(one.api_pattern, address)), None)

    def find_listing(self, provider_spelling: str | None, model: str) -> Listing | None:
        names, providers = model_name(model.lower()).routes, self.providers
        if host := self.find_provider(provider_spelling):
            for _, name in names:
                if found := host.find_model(name, all_providers=providers):
                    return Listing(host, found, by_name=False)
        for prefix, name in reversed(names):
            makers = [maker for maker in providers if maker.model_match and maker.model_match.is_match(name)]
            for seller in filter(None, [self.find_provider(prefix), *makers]):
                if found := seller.find_model(name, all_providers=providers):
                    named = provider_spelling is None and seller is self.find_provider(prefix)
                    return Listing(seller, found, by_name=not named)
        return next(filter(None, (self._sole_listing(name) for _, name in names)), None)

    def _sole_listing(self, name: str) -> Listing | None:
        """Finds a name that one host has coined, such as a Bedrock id. A loose match could be somebody's own model."""
        if _BEDROCK_ID.match(name) and (aws := self.find_provider("aws")) and (found := aws.find_model(name)):
            return Listing(aws, found, by_name=True)
        listed = [(host, model) for host in self.providers for model in host.models if model.id.lower() == name]
        return Listing(*listed[0], by_name=True) if len(listed) == 1 else None


@cache
def bundled_table() -> PriceTable:
    """The table of the installed genai-prices. Recognising a seller or a model needs no newer one."""
    from genai_prices.data import providers

    return PriceTable(providers)


def find_provider(spelling: str | None) -> Provider | None:
    return bundled_table().find_provider(spelling)


def seller_at(host: str | None) -> Provider | None:
    return bundled_table().seller_at(host)


def find_listing(provider_spelling: str | None, model: str) -> Listing | None:
    return bundled_table().find_listing(provider_spelling, model)


@lru_cache(maxsize=1024)
def is_listed(model: str) -> bool:
    return find_listing(None, model) is not None


@lru_cache(maxsize=1024)
def smallest_cached_prompt(model: str | None) -> int:
    """Returns the fewest tokens that a model can cache. Below that, an absent cache figure can only be zero."""
    name = (model or "").lower()
    return next((tokens for pattern, tokens in _CACHE_MINIMUMS if pattern.search(name)), _DEFAULT_CACHE_MINIMUM)
