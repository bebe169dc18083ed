"""Reading and writing the user's own prices in TOML, the form in which a file holds them and the ledger stores them.

An entry's fields are checked here once, whether they come from a file or from the terminal.
"""

import json
import re
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from functools import lru_cache
from itertools import permutations
from os import PathLike
from typing import Any
from urllib.parse import urlsplit

import tomli_w

from spanledger.ledger.errors import BadInput
from spanledger.ledger.pricing.catalogue import find_provider
from spanledger.ledger.pricing.own_prices import LISTED, NAME_FIELDS, Coverage, OwnPrice
from spanledger.ledger.pricing.rates import MAX_RATE, RATE_NAMES, is_whole_price
from spanledger.ledger.pricing.terms import tier_name
from spanledger.ledger.text import storable

COVERAGE_KEYS = ("model", "provider", "host", "tier", "region", "above", "from", "until")
_OTHER_KEYS = ("free", "discount", "same_as", LISTED)

EntryFields = Mapping[str, Any]
"""An entry's keys and values as the user wrote them."""
KeySpelling = Callable[[str], str]
"""Returns a key as the user spelt it, for error messages."""

_PERCENTAGE = re.compile(r"(\d{1,3}(?:\.\d{1,20})?) ?(%?)")

_MAX_FILE_BYTES = 1024 * 1024


@dataclass(frozen=True)
class PriceFile:
    text: str = ""
    entries: tuple[OwnPrice, ...] = ()
    """No two entries have the same coverage."""


def read_price_file(path: str | PathLike[str]) -> PriceFile:
    try:
        with open(path, encoding="utf-8-sig") as file:
            return parse_price_file(_within_limit(file.read(_MAX_FILE_BYTES + 1), "it is"))
    except UnicodeDecodeError:
        raise BadInput(f"Price file {path}: it is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise BadInput(f"Price file {path}: {error.strerror}.") from None
    except BadInput as error:
        raise BadInput(f"Price file {path}: {error}.") from None


def parse_price_file(text: str) -> PriceFile:
    try:
        document = tomllib.loads(text, parse_float=Decimal)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise BadInput(f"not valid TOML: {error}") from None
    except (ValueError, ArithmeticError):
        raise BadInput("a number in it is too large") from None
    for key in document.keys() - {"prices", "models", "aliases"}:
        raise BadInput(f'unknown key `{key}`. The file holds the tables [[prices]], [models."<name>"] and [aliases]')
    entries: dict[Coverage, OwnPrice] = {}
    for entry in (*_model_tables(document), *_aliases(document), *_price_tables(document)):
        if entries.setdefault(entry.covers, entry) is not entry:
            raise BadInput(f"{entry.covers} appears twice. Keep one of the two. Names ignore case")
    return PriceFile(text, tuple(entries.values()))


def price_file_of(entries: Iterable[OwnPrice]) -> PriceFile:
    text = "\n".join(map(_table_of, entries))
    return parse_price_file(_within_limit(text, "The prices would be"))


def entry_of(fields: EntryFields, named: KeySpelling) -> OwnPrice:
    for key in fields:
        if key not in (*COVERAGE_KEYS, *_OTHER_KEYS, *RATE_NAMES):
            known = ", ".join((*COVERAGE_KEYS, *_OTHER_KEYS, *RATE_NAMES))
            raise BadInput(f"{named(key)} is not a known key. Use one of {known}")
    covers, same_as = coverage_of(fields, named), _name(fields, "same_as", named)
    discount = _discount(fields["discount"], named) if "discount" in fields else None
    rates, fees = _rates_of({key: value for key, value in fields.items() if key == "free" or key in RATE_NAMES}, named)
    if not isinstance(is_listed := fields.get(LISTED, False), bool):
        raise BadInput(f"{named(LISTED)} must be true or false")
    others = [
        key for key, given in (("same_as", same_as), ("discount", discount is not None), (LISTED, is_listed)) if given
    ]
    if rates is not None and others:
        raise BadInput(f"{named(others[0])} cannot stand beside rates. Keep one of the two")
    if rates is None and not (others or fees):
        raise BadInput(f"{named('input_mtok')} is missing. An entry needs rates, a discount or a real model")
    if covers.model is None and (rates or same_as or any(name.endswith("_mtok") for name in fees)):
        raise BadInput(f"{named('model')} is missing. Without one, an entry can only be a discount, a fee, or free")
    if covers.model is None and not (covers.provider or covers.host):
        raise BadInput(f"{named('provider')} is missing. An entry names a model, a provider or a host")
    return OwnPrice(covers, rates, discount, same_as, fees, is_listed)


def coverage_of(fields: EntryFields, named: KeySpelling) -> Coverage:
    model, provider, host, tier, region = (_name(fields, key, named) for key in COVERAGE_KEYS[:NAME_FIELDS])
    since, until = (_day(fields, key, named) for key in COVERAGE_KEYS[-2:])
    if since and until and until <= since:
        raise BadInput(f"{named('until')} must be after {since}, since that day itself is not included")
    if (above := fields.get("above")) is not None and (type(above) is not int or not 0 < above < 10**12):
        raise BadInput(f"{named('above')} must be a count of input tokens, such as 32000")
    seller = find_provider(provider)
    tier = tier and tier_name(tier)
    return Coverage(
        model, seller.id if seller else provider, host and _host(host, named), tier, region, above, since, until
    )


def fields_of(entry: OwnPrice) -> dict[str, Any]:
    """Returns the fields from which `entry_of` makes this entry."""
    fields = {
        **dict(zip(COVERAGE_KEYS, entry.covers, strict=True)),
        "same_as": entry.same_as,
        "discount": None if entry.discount_pct is None else f"{entry.discount_pct:f}%",
        LISTED: entry.is_listed or None,
        "free": entry.rates == {} or None,
        **(entry.rates or entry.fees),
    }
    return {key: value for key, value in fields.items() if value is not None}


@lru_cache(maxsize=1024)
def remedy_as_text(covers: Coverage, rates: tuple[str, ...]) -> str:
    """Writes an entry whose rates are still to be given, as a JSON list of its fields and of the rates' names."""
    return json.dumps([fields_of(OwnPrice(covers)), rates], default=str)


def _rates_of(fields: EntryFields, named: KeySpelling) -> tuple[dict[str, Decimal] | None, dict[str, Decimal]]:
    """Returns the rates of a whole price, which are empty for a free model, or else None and the single fees."""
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
        return rates, {}
    for name, other in permutations(("input_mtok", "output_mtok")):
        if other in rates and name not in rates:
            raise BadInput(f"{named(name)} is missing. Write 0 if it costs nothing")
    return (rates, {}) if is_whole_price(rates) else (None, rates)


def _name(fields: EntryFields, key: str, named: KeySpelling) -> str | None:
    if (value := fields.get(key)) is None:
        return None
    if not isinstance(value, str) or not value.strip():
        raise BadInput(f"{named(key)} must be a name, in quotes if it stands in a file")
    return storable(value).strip().lower()


def _day(fields: EntryFields, key: str, named: KeySpelling) -> date | None:
    value = fields.get(key)
    if isinstance(value, str):
        with suppress(ValueError):
            value = date.fromisoformat(value.strip())
    if value is None or type(value) is date:
        return value
    raise BadInput(f"{named(key)} must be a day such as 2026-12-25, with no time")


def _host(address: str, named: KeySpelling) -> str:
    """Returns the host's name alone, since spans are compared without a port or a path."""
    with suppress(ValueError):
        if (name := urlsplit(address if "//" in address else f"//{address}").hostname) and "*" not in name:
            return f"[{name}]" if ":" in name else name
    raise BadInput(f"{named('host')} must be one host's name, such as llm.example.com")


def _discount(value: object, named: KeySpelling) -> Decimal:
    found = _PERCENTAGE.fullmatch(str(value).strip())
    if not found or (percent := Decimal(found[1])) > 100:
        raise BadInput(f'{named("discount")} must be a percentage from 0 to 100, such as "15%"')
    if 0 < percent < 1 and not found[2]:
        raise BadInput(f"{named('discount')} could mean {percent}% or {percent.scaleb(2):f}%. Write it with its % sign")
    return percent


def _table_of(entry: OwnPrice) -> str:
    fields = fields_of(entry)
    if entry.covers.is_only_a_name and entry.rates is not None:
        model = fields.pop("model")
        return tomli_w.dumps({"models": {model: fields}})
    return f"[[prices]]\n{tomli_w.dumps(fields)}"


def _within_limit(text: str, subject: str) -> str:
    if len(text.encode()) > _MAX_FILE_BYTES:
        raise BadInput(f"{subject} larger than 1 MiB")
    return text


def _price_tables(document: dict[str, Any]) -> Iterator[OwnPrice]:
    tables = document.get("prices", [])
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise BadInput("each entry of `prices` must begin with [[prices]], in double brackets")
    for number, table in enumerate(tables, 1):
        try:
            yield entry_of(table, lambda key: f"`{key}`")
        except BadInput as error:
            raise BadInput(f"in [[prices]] number {number}, {error}") from None


def _model_tables(document: dict[str, Any]) -> Iterator[OwnPrice]:
    for name, table in _section(document, "models"):
        yield _entry_in_table(name, table)


def _entry_in_table(model: str, table: Any) -> OwnPrice:
    place = f'models."{model}"'
    if not isinstance(table, dict):
        raise BadInput(f"{place} must be a table of rates")
    for key, value in table.items():
        if isinstance(value, dict):
            raise BadInput(f'{place}.{key} is a table. Quote a model name that holds a dot: [models."gpt-4.1"]')
        if key != "free" and key in (*COVERAGE_KEYS, *_OTHER_KEYS):
            raise BadInput(f"{place}.{key} needs an entry that begins with [[prices]] and has the key `model`")
        if key != "free" and key not in RATE_NAMES:
            raise BadInput(f"{place}.{key} is not a known key. Use free or one of {', '.join(RATE_NAMES)}")
    rates, fees = _rates_of(table, lambda key: f"{place}.{key}")
    if rates is None and not fees:
        raise BadInput(f"{place}.input_mtok is missing. Write 0 if it costs nothing")
    return OwnPrice(Coverage(model), rates, fees=fees)


def _aliases(document: dict[str, Any]) -> Iterator[OwnPrice]:
    for name, target in _section(document, "aliases"):
        if not isinstance(target, str) or not target.strip():
            raise BadInput(f'aliases."{name}" must be a model\'s name in quotes. Quote a key that holds a dot, too')
        yield OwnPrice(Coverage(name), same_as=target.strip().lower())


def _section(document: dict[str, Any], section: str) -> list[tuple[str, Any]]:
    table = document.get(section, {})
    if not isinstance(table, dict):
        raise BadInput(f"`{section}` must be a table")
    return [(name.strip().lower(), value) for name, value in table.items()]
