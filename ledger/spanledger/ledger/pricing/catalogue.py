"""What is known of models offline: their entries in genai-prices' table under any spelling."""

import re
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import NamedTuple

from genai_prices.data_snapshot import find_provider_by_id
from genai_prices.types import (
    ClauseAnd,
    ClauseEquals,
    ClauseOr,
    ClauseRegex,
    MatchLogic,
    ModelInfo,
    ModelPrice,
    Provider,
)

from spanledger.ledger.model_names import model_name
from spanledger.ledger.pricing import sellers

# Spellings that genai-prices does not know, or resolves to the model's maker and not to its host.
_PROVIDER_SPELLINGS = (
    (re.compile(r"^(azure|az\.)"), "azure"),
    (re.compile(r"bedrock"), "aws"),
    (re.compile(r"vertex|^gcp\.|^google|^gemini"), "google"),
    (re.compile(r"^together"), "together"),
    (re.compile(r"^x[_-]?ai\b"), "x-ai"),
)
_NO_PLACE = ("www", "api", "mtls")
_BEDROCK_ID = re.compile(r"[a-z-]+\.[a-z]")
# Endings that mark a stage or a revision of a model, and not another model.
_STAGE = re.compile(r"(?:-(?:preview|latest|default|customtools|00\d|[01]\d-20\d\d)|\[1m\])+$")
_SAME_PRICE_TAGS = re.compile(r"(?::(?:thinking|beta|latest|\d+k?))*")


class Listing(NamedTuple):
    provider: Provider
    model: ModelInfo
    by_name: bool
    """True if the call's provider does not list the model, so that this may be another seller's price."""
    lister: Provider
    """The provider whose list has the model. It differs where the table falls back on the maker's list."""

    @property
    def id(self) -> str:
        return self.model.id.lower()

    def is_for(self, name: str) -> bool:
        """Whether the name is this very model's. The table also matches names that merely begin or end like one."""
        clauses, routes = list(_clauses(self.model.match)), [route for _, route in model_name(name).routes]
        if any(_is_whole(clause) and any(map(clause.is_match, routes)) for clause in clauses):
            return True
        if model_name(self.id).is_fine_tune:
            return self.model.is_match(routes[-1])
        spellings = (
            text for clause in clauses if not isinstance(clause, ClauseRegex) for text in vars(clause).values()
        )
        _, colon, tags = routes[-1].partition(":")
        return bool(_SAME_PRICE_TAGS.fullmatch(colon + tags)) and _stem(name) in map(_stem, (self.id, *spellings))


class PriceTable:
    """One version of genai-prices' table. The library's own is not used, since its other users can replace it."""

    def __init__(self, providers: list[Provider]) -> None:
        self.providers = providers
        self.unread: dict[tuple[str, str], list[str]] = {}
        """By provider and model, the rates and fields of a newer table that this installation cannot apply."""
        self.place_of = lru_cache(maxsize=256)(self._place_of)

    def find_provider(self, spelling: str | None) -> Provider | None:
        if not spelling:
            return None
        name = spelling.strip().lower()
        if sellers.SUBSCRIPTION_NAMES.search(name):  # it has no list, whatever maker its name holds
            return None
        name = next((host for pattern, host in _PROVIDER_SPELLINGS if pattern.search(name)), name)
        providers = self.providers
        return find_provider_by_id(providers, name) or find_provider_by_id(providers, re.split(r"[._]", name)[0])

    def seller_name(self, spelling: str | None, host: str | None) -> str | None:
        """Returns one name for each seller, so that reports do not split by spelling."""
        provider = self.place_of(host)[0] or self.find_provider(spelling)
        return provider.id if provider else spelling and spelling.lower()

    def _place_of(self, host: str | None) -> tuple[Provider | None, str | None]:
        """Returns the seller whose API a host name belongs to, and the region that it names."""
        if not host:
            return None, None
        for pattern, seller, region in sellers.HOSTS:
            if found := pattern.fullmatch(host):
                provider = next((one for one in self.providers if one.id == seller), None)
                return provider, found.groupdict().get("region", region)
        # One more label within a seller's domain, as in eu.api.openai.com, names a place of its own.
        labels = host.split(".")
        shorter = ((".".join(labels[:at] + labels[at + 1 :]), label) for at, label in enumerate(labels[:-2]))
        for name, place in ((host, None), *shorter):
            for one in self.providers:
                # A pattern matches the start of an address, so it also fits longer names, which are somebody else's.
                if (found := re.match(one.api_pattern, f"https://{name}/")) and found.end() >= len(f"https://{name}"):
                    return one, None if place in _NO_PLACE else place
        return None, None

    def find_listing(self, provider_spelling: str | None, model: str) -> Listing | None:
        names, providers = model_name(model.lower()).routes, self.providers
        if model == sellers.GUARDRAILS and (aws := self.find_provider("aws")):
            return Listing(aws, ModelInfo(model, ClauseEquals(model), prices=ModelPrice()), False, aws)
        if host := self.find_provider(provider_spelling):
            for _, name in names:
                if found := host.find_model(name, all_providers=providers):
                    return self._listing(host, found, by_name=False)
        for prefix, name in reversed(names):
            makers = [maker for maker in providers if maker.model_match and maker.model_match.is_match(name)]
            for seller in filter(None, [self.find_provider(prefix), *makers]):
                if found := seller.find_model(name, all_providers=providers):
                    named = provider_spelling is None and seller is self.find_provider(prefix)
                    return self._listing(seller, found, by_name=not named)
        sole = next(filter(None, (self._sole_listing(name) for _, name in names)), None)
        return sole and sole._replace(by_name=sole.provider is not host)

    def _sole_listing(self, name: str) -> Listing | None:
        """Finds a name that one host has coined, such as a Bedrock id. A loose match could be somebody's own model."""
        if _BEDROCK_ID.match(name) and (aws := self.find_provider("aws")) and (found := aws.find_model(name)):
            return self._listing(aws, found, by_name=True)
        listed = [(host, model) for host in self.providers for model in host.models if model.id.lower() == name]
        return self._listing(*listed[0], by_name=True) if len(listed) == 1 else None

    def _listing(self, seller: Provider, model: ModelInfo, *, by_name: bool) -> Listing:
        lister = next(one for one in (seller, *self.providers) if any(model is own for own in one.models))
        return Listing(seller, model, by_name, lister)


@cache
def bundled_table() -> PriceTable:
    """The table of the installed genai-prices. Recognising a seller or a model needs no newer one."""
    from genai_prices.data import providers

    return PriceTable(providers)


def find_provider(spelling: str | None) -> Provider | None:
    return bundled_table().find_provider(spelling)


def seller_at(host: str | None) -> Provider | None:
    return bundled_table().place_of(host)[0]


@lru_cache(maxsize=1024)
def is_listed(model: str) -> bool:
    return bundled_table().find_listing(None, model) is not None


def _clauses(match: MatchLogic) -> Iterator[MatchLogic]:
    for part in match.or_ if isinstance(match, ClauseOr) else match.and_ if isinstance(match, ClauseAnd) else ():
        yield from _clauses(part)
    if not isinstance(match, ClauseOr | ClauseAnd):
        yield match


def _is_whole(clause: MatchLogic) -> bool:
    return isinstance(clause, ClauseEquals) or (isinstance(clause, ClauseRegex) and clause.regex.endswith("$"))


def _stem(name: str) -> str:
    return _STAGE.sub("", model_name(name.lower()).family)
