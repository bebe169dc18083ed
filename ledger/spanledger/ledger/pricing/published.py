"""genai-prices' published table: fetching it, checking it, and reading it back from the text that a ledger keeps."""

import json
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from decimal import Decimal
from typing import Any

import httpx2
from genai_prices import UpdatePrices
from genai_prices.data_units import unit_data
from genai_prices.types import (
    ClauseRegex,
    ModelPrice,
    Provider,
    _providers_from_raw,  # the library has no public way to read a table that it has not just fetched
)
from pydantic import ValidationError
from pydantic_core import to_jsonable_python

from spanledger.ledger.errors import BadInput
from spanledger.ledger.pricing.catalogue import PriceTable
from spanledger.ledger.pricing.rates import MAX_RATE, RATE_NAMES

_ABOUT_PRICES = re.compile(
    r"^(?!.*(url|comment|note|limit))(.*_)?(pric|rate|cost|fee|tier|discount|multipl|currenc|surcharg|premium|bill|charg)"
)
_KEYWORDS = {"or_": "or", "and_": "and"}


class FetchedTable(PriceTable):
    def __init__(self, text: str) -> None:
        """Reads a JSON array of providers. If it is unfit to price by, the message of BadInput is the cause."""
        self.text = text
        try:
            raw = json.loads(text)
            super().__init__(_providers_from_raw(raw))
        except MemoryError:
            raise
        except Exception as error:  # the library lets errors of many kinds through
            raise BadInput(_cause_of(error)) from None
        if not any(provider.models for provider in self.providers):
            raise BadInput("it lists no models")
        for provider, raw_provider in zip(self.providers, raw, strict=True):
            self._check(provider, raw_provider)

    def _check(self, provider: Provider, raw: dict[str, Any]) -> None:
        where = provider.id
        try:
            re.compile(provider.api_pattern)
            of_all = [*_unread_in(provider, _about_prices(raw, provider) | {"models": None})]
            for model, raw_model in zip(provider.models, raw.get("models", ()), strict=True):
                where = f"{model.id} at {provider.id}"
                if model.prices == []:
                    model.prices = ModelPrice()  # the library cannot look a price up in an empty list
                if unread := {*of_all, *_unread_in(model, _about_prices(raw_model, model))}:
                    self.unread[provider.id, model.id] = sorted(unread)
        except re.error as error:
            raise BadInput(f"{where} has a bad regular expression ({error})") from None
        except ValueError as error:
            raise BadInput(f"{where} has {error}") from None


def fetch_table(url: str | None) -> FetchedTable:
    """Fetches the table, by default from genai-prices' own address. The library's process-wide table is left alone."""
    source = UpdatePrices(url=url) if url else UpdatePrices()
    try:
        with _keeping_answers() as answers, warnings.catch_warnings(action="ignore", category=UserWarning):
            snapshot = source.fetch()
        payload = answers[-1].json() if answers else as_published(snapshot.providers if snapshot else [])
        if isinstance(payload, dict):
            _check_units(payload["units"])
            payload = payload["providers"]
        # Extractors read usage out of answers, which the ledger does by itself.
        return FetchedTable(json.dumps([one | {"extractors": None} for one in payload], separators=(",", ":")))
    except Exception as error:
        address = re.sub(r"(?<=//)[^/]*@|\?.*", "", source.url)  # either may hold a credential
        raise BadInput(f"The price table at {address} cannot be used: {_cause_of(error)}. Nothing changed.") from None


def as_published(part: object) -> Any:
    """Turns a table's objects back into the JSON values that they are read from."""
    if isinstance(part, list):
        return list(map(as_published, part))
    if is_dataclass(part) or isinstance(part, ModelPrice):
        return {_KEYWORDS.get(key, key): as_published(value) for key, value in vars(part).items() if value is not None}
    return float(part) if isinstance(part, Decimal) else to_jsonable_python(part)


@contextmanager
def _keeping_answers() -> Iterator[list[httpx2.Response]]:
    """`UpdatePrices.fetch` drops the fields that it does not know, and only the answer itself shows that it did.

    This changes `httpx2.get` for a moment, so it is for spanledger's own commands and never for an agent's process.
    """
    answers, get = [], httpx2.get

    def get_and_keep(*arguments: Any, **options: Any) -> httpx2.Response:
        answers.append(answer := get(*arguments, **options))
        return answer

    httpx2.get = get_and_keep
    try:
        yield answers
    finally:
        httpx2.get = get


def _check_units(units: dict[str, Any]) -> None:
    sizes = {unit["price_key"]: unit["per"] for unit in unit_data.values()}
    for name, unit in units.items():
        if sizes.get(rate := unit.get("price_key", name), unit["per"]) != unit["per"]:
            raise BadInput(f"its rate {rate} is for {unit['per']} units, and the installed one for {sizes[rate]}")


def _about_prices(raw: dict[str, Any], parsed: object) -> dict[str, Any]:
    """Leaves out the unknown fields of a provider or model whose names suggest no price, such as a limit or a link."""
    return {key: value for key, value in raw.items() if key in vars(parsed) or _ABOUT_PRICES.search(key)}


def _unread_in(parsed: object, raw: object) -> Iterator[str]:
    """Yields the names in `raw` that pricing would pass over. Raises an error for a value that it would fail on."""
    if isinstance(raw, list) and isinstance(parsed, list):
        for pair in zip(parsed, raw, strict=True):
            yield from _unread_in(*pair)
    elif isinstance(raw, dict) and not isinstance(parsed, dict):
        fields = vars(parsed)
        for key, value in raw.items():
            if (name := f"{key}_" if key in ("or", "and") else key) in fields and value is not None:
                yield from _unread_in(fields[name], value)
            if value is not None and name not in (RATE_NAMES if isinstance(parsed, ModelPrice) else fields):
                yield key
        if isinstance(parsed, ClauseRegex):
            re.compile(parsed.regex)
    elif isinstance(parsed, Decimal) and not 0 <= parsed <= MAX_RATE:
        raise ValueError(f"the {'negative' if parsed < 0 else 'absurd'} rate {parsed}")


def _cause_of(error: Exception) -> str:
    match error:
        case BadInput():
            return str(error)
        case httpx2.HTTPStatusError(response=answer):
            return f"the server answered {answer.status_code} {answer.reason_phrase}".strip()
        case httpx2.TimeoutException():
            return "the request timed out"
        case httpx2.HTTPError() | httpx2.InvalidURL():
            return f"the request failed ({str(error).rstrip('.')})"
        case json.JSONDecodeError(doc=text) if text.lstrip()[:1] in ("", "<"):
            return "it is a web page, and not JSON" if text.strip() else "it is empty"
        case json.JSONDecodeError() | UnicodeDecodeError():
            return f"it is not JSON, or is cut off ({error})"
        case ValidationError():
            first = error.errors()[0]
            found = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
        case _:
            found = f"{type(error).__name__}: {error}"
    return f"it is not in a form that the installed genai-prices reads ({found[:300]})"
