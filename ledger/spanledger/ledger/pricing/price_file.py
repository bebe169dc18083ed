"""The user's own rates and aliases, in TOML."""

import tomllib
from dataclasses import dataclass, field
from decimal import Decimal
from os import PathLike
from pathlib import Path
from typing import Any

from spanledger.ledger.errors import BadInput
from spanledger.ledger.pricing.rates import TOKEN_RATES

MAX_RATE = 1_000_000
MAX_FILE_BYTES = 1024 * 1024


@dataclass(frozen=True)
class PriceFile:
    """Model names are in lower case. A free model has no rates."""

    text: str = ""
    models: dict[str, dict[str, Decimal]] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)


def read_price_file(path: str | PathLike[str]) -> PriceFile:
    try:
        if Path(path).stat().st_size > MAX_FILE_BYTES:
            raise BadInput("it is larger than 1 MiB")
        return parse_price_file(Path(path).read_text(encoding="utf-8-sig"))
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
    for key in document.keys() - {"models", "aliases"}:
        raise BadInput(f'unknown key `{key}`. The file holds [models."<name>"] tables and one [aliases] table')
    models = {name: _rates(f'models."{name}"', table) for name, table in _by_name(document, "models").items()}
    aliases = _by_name(document, "aliases")
    for name, target in aliases.items():
        if not isinstance(target, str) or not target.strip():
            raise BadInput(f'aliases."{name}" must be a model\'s name in quotes. Quote a key that holds a dot, too')
        if name in models:
            raise BadInput(f'aliases."{name}" also has rates under [models]. Keep one of the two')
    return PriceFile(text, models, {name: target.strip().lower() for name, target in aliases.items()})


def _by_name(document: dict[str, Any], section: str) -> dict[str, Any]:
    table = document.get(section, {})
    if not isinstance(table, dict):
        raise BadInput(f"`{section}` must be a table")
    entries: dict[str, Any] = {}
    for name, value in table.items():
        if name.strip().lower() in entries:
            raise BadInput(f'{section}."{name}" appears twice. Names ignore case')
        entries[name.strip().lower()] = value
    return entries


def _rates(key: str, table: Any) -> dict[str, Decimal]:
    if not isinstance(table, dict):
        raise BadInput(f"{key} must be a table of rates")
    for name, value in table.items():
        if isinstance(value, dict):
            raise BadInput(f'{key}.{name} is a table. Quote a model name that holds a dot: [models."gpt-4.1"]')
        if name == "free":
            if not isinstance(value, bool):
                raise BadInput(f"{key}.free must be true or false")
        elif name not in TOKEN_RATES:
            raise BadInput(f"{key}.{name} is not a known key. Use free or one of {', '.join(TOKEN_RATES)}")
        elif type(value) not in (int, Decimal) or not Decimal(value).is_finite() or not 0 <= value <= MAX_RATE:
            expected = f"a number from 0 to {MAX_RATE:,} without quotes, in dollars per million tokens"
            raise BadInput(f"{key}.{name} must be {expected}")
    rates = {name: Decimal(value) for name, value in table.items() if name != "free"}
    if table.get("free"):
        if rates:
            raise BadInput(f"{key}.free is true, so the model can have no rates")
        return rates
    for name in ("input_mtok", "output_mtok"):
        if name not in rates:
            raise BadInput(f"{key}.{name} is missing. Write 0 if it costs nothing")
    return rates
