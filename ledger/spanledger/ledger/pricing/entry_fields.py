"""An entry's fields as users write them, checked once for the price file and the terminal."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import date
from decimal import Decimal
from typing import Any
from urllib.parse import urlsplit

from spanledger.ledger.errors import BadInput
from spanledger.ledger.pricing.catalogue import find_provider
from spanledger.ledger.pricing.entries import STANDARD_TIER, Coverage, OwnPrice
from spanledger.ledger.pricing.terms import CallTerms
from spanledger.ledger.pricing.units import RATE_NAMES
from spanledger.ledger.text import storable

MAX_RATE = 1_000_000
COVERAGE_KEYS = ("model", "provider", "host", "tier", "from", "until")
OTHER_KEYS = ("free", "discount", "same_as")

Fields = Mapping[str, Any]
Naming = Callable[[str], str]
"""How the user spelt a key, for messages."""

_PERCENTAGE = re.compile(r"(\d{1,3}(?:\.\d{1,20})?) ?(%?)")


def entry_of(fields: Fields, named: Naming) -> OwnPrice:
    for key in fields:
        if key not in (*COVERAGE_KEYS, *OTHER_KEYS, *RATE_NAMES):
            known = ", ".join((*COVERAGE_KEYS, *OTHER_KEYS, *RATE_NAMES))
            raise BadInput(f"{named(key)} is not a known key. Use one of {known}")
    covers, same_as = coverage_of(fields, named), _name(fields, "same_as", named)
    discount = _discount(fields["discount"], named) if "discount" in fields else None
    rates = rates_of({key: value for key, value in fields.items() if key == "free" or key in RATE_NAMES}, named)
    if rates is not None and (same_as or discount is not None):
        raise BadInput(f"{named('same_as' if same_as else 'discount')} cannot stand beside rates. Keep one of the two")
    if rates is None and not same_as and discount is None:
        raise BadInput(f"{named('input_mtok')} is missing. An entry needs rates, a discount or a real model")
    if covers.model is None and (rates or same_as):
        raise BadInput(f"{named('model')} is missing. Without one, an entry can only be a discount, or free")
    if covers.model is None and not (covers.provider or covers.host):
        raise BadInput(f"{named('provider')} is missing. An entry names a model, a provider or a host")
    return OwnPrice(covers, rates, discount, same_as)


def coverage_of(fields: Fields, named: Naming) -> Coverage:
    model, provider, host, tier = (_name(fields, key, named) for key in COVERAGE_KEYS[:4])
    since, until = (_day(fields, key, named) for key in COVERAGE_KEYS[4:])
    if since and until and until <= since:
        raise BadInput(f"{named('until')} must be after {since}, since that day itself is not included")
    seller = find_provider(provider)
    tier = tier and (CallTerms(None, None, tier=tier).special_tier or STANDARD_TIER)
    return Coverage(model, seller.id if seller else provider, host and _host(host, named), tier, since, until)


def rates_of(fields: Fields, named: Naming) -> dict[str, Decimal] | None:
    """Empty for a free model, and None if the fields give no price."""
    for name, value in fields.items():
        if name == "free":
            if not isinstance(value, bool):
                raise BadInput(f"{named(name)} must be true or false")
        elif type(value) not in (int, Decimal) or not Decimal(value).is_finite() or not 0 <= value <= MAX_RATE:
            unit = " per million tokens" if "_mtok" in name else ""
            raise BadInput(f"{named(name)} must be a number from 0 to {MAX_RATE:,} without quotes, in dollars{unit}")
    rates = {name: Decimal(fields[name]) for name in RATE_NAMES if name in fields}
    if fields.get("free"):
        if rates:
            raise BadInput(f"{named('free')} is set, so the model can have no rates")
        return rates
    # A speech model, say, is billed by no token.
    for name in ("input_mtok", "output_mtok") if any(one.endswith("_mtok") for one in rates) else ():
        if name not in rates:
            raise BadInput(f"{named(name)} is missing. Write 0 if it costs nothing")
    return rates or None


def fields_of(entry: OwnPrice) -> dict[str, Any]:
    """What `entry_of` reads."""
    fields = {
        **dict(zip(COVERAGE_KEYS, entry.covers, strict=True)),
        "same_as": entry.same_as,
        "discount": None if entry.discount_pct is None else f"{entry.discount_pct:f}%",
        "free": entry.rates == {} or None,
        **(entry.rates or {}),
    }
    return {key: value for key, value in fields.items() if value is not None}


def _name(fields: Fields, key: str, named: Naming) -> str | None:
    if (value := fields.get(key)) is None:
        return None
    if not isinstance(value, str) or not value.strip():
        raise BadInput(f"{named(key)} must be a name, in quotes if it stands in a file")
    return storable(value).strip().lower()


def _day(fields: Fields, key: str, named: Naming) -> date | None:
    value = fields.get(key)
    if isinstance(value, str):
        with suppress(ValueError):
            value = date.fromisoformat(value.strip())
    if value is None or type(value) is date:
        return value
    raise BadInput(f"{named(key)} must be a day such as 2026-12-25, with no time")


def _host(address: str, named: Naming) -> str:
    """Spans are held against the name alone, with no port or path."""
    with suppress(ValueError):
        if (name := urlsplit(address if "//" in address else f"//{address}").hostname) and "*" not in name:
            return f"[{name}]" if ":" in name else name
    raise BadInput(f"{named('host')} must be one host's name, such as llm.example.com")


def _discount(value: object, named: Naming) -> Decimal:
    found = _PERCENTAGE.fullmatch(str(value).strip())
    if not found or (percent := Decimal(found[1])) > 100:
        raise BadInput(f'{named("discount")} must be a percentage from 0 to 100, such as "15%"')
    if 0 < percent < 1 and not found[2]:
        raise BadInput(f"{named('discount')} could mean {percent}% or {percent.scaleb(2):f}%. Write it with its % sign")
    return percent
