"""The user's own prices in TOML, as a file holds them and as the ledger stores them."""

import tomllib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from os import PathLike
from typing import Any

import tomli_w

from spanledger.ledger.errors import BadInput
from spanledger.ledger.pricing.entries import Coverage, OwnPrice
from spanledger.ledger.pricing.entry_fields import COVERAGE_KEYS, OTHER_KEYS, entry_of, fields_of, rates_of
from spanledger.ledger.pricing.units import RATE_NAMES

MAX_FILE_BYTES = 1024 * 1024


@dataclass(frozen=True)
class PriceFile:
    text: str = ""
    entries: tuple[OwnPrice, ...] = ()
    """No two have the same coverage."""


def read_price_file(path: str | PathLike[str]) -> PriceFile:
    try:
        with open(path, encoding="utf-8-sig") as file:
            return parse_price_file(_within_limit(file.read(MAX_FILE_BYTES + 1), "it is"))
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
    for entry in (*_models(document), *_aliases(document), *_prices(document)):
        if entries.setdefault(entry.covers, entry) is not entry:
            raise BadInput(f"{entry.covers} appears twice. Keep one of the two. Names ignore case")
    return PriceFile(text, tuple(entries.values()))


def price_file_of(entries: Iterable[OwnPrice]) -> PriceFile:
    text = "\n".join(map(_table_of, entries))
    return parse_price_file(_within_limit(text, "The prices would be"))


def _table_of(entry: OwnPrice) -> str:
    fields = fields_of(entry)
    if entry.covers.is_only_a_name and entry.rates is not None:
        model = fields.pop("model")
        return tomli_w.dumps({"models": {model: fields}})
    return f"[[prices]]\n{tomli_w.dumps(fields)}"


def _within_limit(text: str, subject: str) -> str:
    if len(text.encode()) > MAX_FILE_BYTES:
        raise BadInput(f"{subject} larger than 1 MiB")
    return text


def _prices(document: dict[str, Any]) -> Iterator[OwnPrice]:
    tables = document.get("prices", [])
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise BadInput("each entry of `prices` must begin with [[prices]], in double brackets")
    for number, table in enumerate(tables, 1):
        try:
            yield entry_of(table, lambda key: f"`{key}`")
        except BadInput as error:
            raise BadInput(f"in [[prices]] number {number}, {error}") from None


def _models(document: dict[str, Any]) -> Iterator[OwnPrice]:
    for name, table in _section(document, "models"):
        yield OwnPrice(Coverage(name), _rates(f'models."{name}"', table))


def _rates(place: str, table: Any) -> dict[str, Decimal]:
    if not isinstance(table, dict):
        raise BadInput(f"{place} must be a table of rates")
    for key, value in table.items():
        if isinstance(value, dict):
            raise BadInput(f'{place}.{key} is a table. Quote a model name that holds a dot: [models."gpt-4.1"]')
        if key != "free" and key in (*COVERAGE_KEYS, *OTHER_KEYS):
            raise BadInput(f"{place}.{key} needs an entry that begins with [[prices]] and has the key `model`")
        if key != "free" and key not in RATE_NAMES:
            raise BadInput(f"{place}.{key} is not a known key. Use free or one of {', '.join(RATE_NAMES)}")
    if (rates := rates_of(table, lambda key: f"{place}.{key}")) is None:
        raise BadInput(f"{place}.input_mtok is missing. Write 0 if it costs nothing")
    return rates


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
