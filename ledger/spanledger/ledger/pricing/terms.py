"""What a call's price depends on beside its usage: the terms on its span, and the sale that they describe."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from spanledger.ledger.model_names import are_one_model
from spanledger.ledger.pricing import sellers
from spanledger.ledger.pricing.catalogue import Listing, PriceTable

STANDARD_TIER = "standard"
_STANDARD_TIERS = ("", "auto", "default", STANDARD_TIER, "standard_only", "on_demand", "unspecified", "none")
_NO_REGION = ("", "global", "not_available", "none")
_ROUTER = re.compile(r"model[-_]?router")
_BEDROCK_PROFILE = re.compile(r"(?:^|/)([a-z-]+)\.[a-z]+\.[a-z]|^arn:[\w-]+:bedrock:([a-z0-9-]+):")
_REGION_IN_ROUTE = re.compile(rf"{sellers.VERTEX_LOCATION.pattern}|\bazure/(?:us|eu|apac)(?=/)")
_WAY_TO_SERVE = re.compile(r":(free|online|nitro|batch|extended)\b")
_CLIENTS = ("openai", "anthropic", "litellm")


def tier_name(stated: str | None) -> str:
    """Returns one name for each tier, however a seller spells it. A call that states none is at the standard tier."""
    tier = (stated or "").lower().removeprefix("on_demand_")
    return STANDARD_TIER if tier in _STANDARD_TIERS else tier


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
        return None if (tier := tier_name(self.tier)) == STANDARD_TIER else tier

    @property
    def special_region(self) -> str | None:
        region = (self.region or "").lower()
        return None if region in _NO_REGION else region


class Sale:
    """Who sold a call, where, and by which entry of the table, as far as its terms show."""

    def __init__(self, table: PriceTable, terms: CallTerms) -> None:
        self.terms, self.tier = terms, terms.special_tier
        self.names = [model.lower() for model in (terms.response_model, terms.request_model) if model]
        self.sold_as = next(filter(_WAY_TO_SERVE.search, self.names), self.names[0] if self.names else "")
        """The name that must be listed: the answer's, unless the request's has a tag with a price of its own."""
        self.seller = table.seller_name(terms.provider, terms.host)
        self.host_of, region_of_host = table.place_of(terms.host)
        self.is_at_sellers_api = self.host_of is not None and self.host_of.id not in sellers.RENTED_HOSTS
        self.named = table.find_provider(terms.provider)
        self.names_only_a_client = (self.named.id if self.named else self.seller) in _CLIENTS
        """True if the span's provider may be no more than the maker of the client, which reaches any server."""
        self.subscription = next(filter(None, self._subscriptions()), None)
        """The host, the provider or the model's name, if that stands for a flat fee."""
        said = " ".join(filter(None, (terms.host, terms.provider, *self.names))).lower()
        self.is_vertex = "vertex" in said or "aiplatform" in said or "/locations/" in said
        self.is_routed = bool(_ROUTER.search((terms.request_model or "").lower()))
        self.profile = next((found[1] or found[2] for found in map(_BEDROCK_PROFILE.search, self.names) if found), None)
        """The region in a Bedrock model's name."""
        self.listed_name, self.listing = self._listing(table)
        profile = self.profile if self.listing and self.listing.provider.id == "aws" else None
        is_government = any("gov" in one for one in (profile or "", (terms.provider or "").lower()))
        routed = _REGION_IN_ROUTE.search(said)
        regions = (
            "us-gov" if is_government else None,
            region_of_host,
            terms.special_region,
            profile,
            routed and routed[0].replace("/", "-"),
        )
        self.region = next((one for one in regions if one and one not in _NO_REGION), None)

    def _subscriptions(self) -> Iterator[str | None]:
        host, provider = self.terms.host or "", (self.terms.provider or "").lower()
        yield host if sellers.SUBSCRIPTION_HOSTS.search(host) else None
        yield provider if sellers.SUBSCRIPTION_NAMES.search(provider) else None
        yield from (name for name in self.names if sellers.SUBSCRIPTION_NAMES.search(name.rpartition("/")[0]))

    def _listing(self, table: PriceTable) -> tuple[str | None, Listing | None]:
        """Returns the first name that the table has, and its listing."""
        seller = self.host_of.id if self.host_of else self.terms.provider
        found = [(name, listing) for name in self.names if (listing := table.find_listing(seller, name))]
        if not found:
            return None, None
        # Only Bedrock's request names the inference profile, on which the rate depends.
        is_profile = found[-1][1].provider.id == "aws" and are_one_model(found[0][0], found[-1][0])
        name, listing = found[-1 if is_profile else 0]
        return name, listing._replace(by_name=False) if listing.by_name and self._is_proxied(listing) else listing

    def _is_proxied(self, listing: Listing) -> bool:
        """True if a client of one maker has reached another's model through a host that sells none itself."""
        return bool(
            self.terms.host
            and not self.is_at_sellers_api
            and self.names_only_a_client
            and listing.provider.id in (*sellers.MAKERS_OF_CLOSED_MODELS, "aws")
            and not sellers.can_run_anywhere(listing.provider.id, listing.id)
        )
