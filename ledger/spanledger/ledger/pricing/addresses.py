"""Which seller's own API serves an address. The meter asks this of every POST."""

import re
from functools import cache, lru_cache

from spanledger.ledger.pricing import sellers
from spanledger.ledger.pricing.catalogue import bundled_table, seller_at

_HAS_A_PATH = re.compile(r"[^/]/(?:\(\?:)?\w")


def seller_of(host: str, path: str) -> str | None:
    """Returns the id of the seller whose own API serves this address."""
    return _owner_of(host) or ((found := _apis_by_path().match(f"https://{host}{path}")) and found.lastgroup)


@lru_cache(maxsize=4096)
def _owner_of(host: str) -> str | None:
    seller = None if sellers.SHARED_HOSTS.fullmatch(host) else seller_at(host)
    return seller.id if seller and seller.id not in sellers.RENTED_HOSTS else None


@cache
def _apis_by_path() -> re.Pattern[str]:
    listed = {one.id: one.api_pattern for one in bundled_table().providers if _HAS_A_PATH.search(one.api_pattern)}
    apis = (sellers.API_PATTERNS | listed).items()
    return re.compile("|".join(f"(?P<{seller.replace('-', '_')}>{pattern})" for seller, pattern in apis))
