"""Which seller an address belongs to. The meter asks this of every POST."""

import re
from collections.abc import Mapping
from functools import cache, lru_cache

from spanledger.ledger.pricing import sellers

_NO_PLACE = ("www", "api", "mtls")
_HAS_A_PATH = re.compile(r"[^/]/(?:\(\?:)?\w")


def place_of(host: str, api_patterns: Mapping[str, str]) -> tuple[str | None, str | None]:
    """Returns the id of the seller whose API a host name belongs to, and the region that it names."""
    for pattern, seller, region in sellers.HOSTS:
        if found := pattern.fullmatch(host):
            return seller, found.groupdict().get("region", region)
    # One more label within a seller's domain, as in eu.api.openai.com, names a place of its own.
    labels = host.split(".")
    shorter = ((".".join(labels[:at] + labels[at + 1 :]), label) for at, label in enumerate(labels[:-2]))
    for name, place in ((host, None), *shorter):
        for seller, api_pattern in api_patterns.items():
            # A pattern matches the start of an address, so it also fits longer names, which are somebody else's.
            if (found := re.match(api_pattern, f"https://{name}/")) and found.end() >= len(f"https://{name}"):
                return seller, None if place in _NO_PLACE else place
    return None, None


def seller_of(host: str, path: str) -> str | None:
    """Returns the id of the seller whose own API serves this address."""
    return _owner_of(host) or ((found := _apis_by_path().match(f"https://{host}{path}")) and found.lastgroup)


@lru_cache(maxsize=4096)
def _owner_of(host: str) -> str | None:
    seller = None if sellers.SHARED_HOSTS.fullmatch(host) else place_of(host, _bundled_api_patterns())[0]
    return None if seller in sellers.RENTED_HOSTS else seller


@cache
def _apis_by_path() -> re.Pattern[str]:
    listed = {seller: pattern for seller, pattern in _bundled_api_patterns().items() if _HAS_A_PATH.search(pattern)}
    apis = (sellers.API_PATTERNS | listed).items()
    return re.compile("|".join(f"(?P<{seller.replace('-', '_')}>{pattern})" for seller, pattern in apis))


@cache
def _bundled_api_patterns() -> dict[str, str]:
    from genai_prices.data import providers

    return {one.id: one.api_pattern for one in providers}
