"""Attribute values, read without trusting their type."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec

from spanledger.ledger.spans import Attributes

MAX_COUNT = 10**9
MAX_MILLISECONDS = 366 * 24 * 3600 * 1000

_MAPPINGS = (dict, Mapping)  # the first is much quicker to test for
_decode_json = msgspec.json.Decoder().decode


class Figures:
    """Decides between unknown, zero and invalid, and counts the invalid."""

    __slots__ = ("anomalies",)

    def __init__(self) -> None:
        self.anomalies = 0

    def count(self, value: object) -> int | None:
        if type(value) is int and 0 <= value <= MAX_COUNT:
            return value
        number = self._number(value, MAX_COUNT)
        if number is not None and not number.is_integer():
            self.anomalies += 1
            return None
        return None if number is None else int(number)

    def first_count(self, attributes: Attributes, aliases: tuple[str, ...]) -> int | None:
        for name in aliases:
            if name in attributes and (count := self.count(attributes[name])) is not None:
                return count
        return None

    def milliseconds(self, value: object, *, unit_ms: int = 1) -> int | None:
        number = self._number(value, MAX_MILLISECONDS / unit_ms)
        return None if number is None else round(number * unit_ms)

    def _number(self, value: Any, largest: float) -> float | None:
        if value is None or value == "":
            return None
        try:
            if not isinstance(value, bool) and 0 <= (number := float(value)) <= largest:
                return number
        except (TypeError, ValueError, OverflowError):
            pass
        self.anomalies += 1
        return None


def flag(value: object) -> bool | None:
    return None if value is None else str(value).lower() in ("true", "1")


def parsed(value: Any) -> Any:
    """The structure in an attribute that holds JSON or nested values. None for JSON that was cut off."""
    if not isinstance(value, str):
        return value
    try:
        return _decode_json(value)
    except (ValueError, RecursionError):
        pass
    try:
        return json.loads(value)  # slower, but takes the NaN and lone surrogates that producers write
    except (ValueError, RecursionError):
        return None


def dig(value: Any, *path: str | int) -> Any:
    """The value at a path, or None where the structure is not as expected."""
    try:
        for step in path:
            value = value[step]
    except (LookupError, TypeError):
        return None
    return value


def mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, _MAPPINGS) else {}


def mappings(value: Any) -> list[Mapping[str, Any]]:
    return [item for item in value if isinstance(item, _MAPPINGS)] if isinstance(value, (list, tuple)) else []


def indexed(attributes: Attributes, prefix: str) -> list[dict[str, Any]]:
    """Undo flattening: `prefix.0.role` and `prefix.1.role` become two mappings, in index order."""
    items: dict[int, dict[str, Any]] = {}
    for key, value in attributes.items():
        if key.startswith(prefix):
            index, _, rest = key[len(prefix) :].partition(".")
            if index.isdecimal() and len(index) < 10:
                items.setdefault(int(index), {})[rest] = value
    return [items[index] for index in sorted(items)]


def total(*parts: int | None) -> int | None:
    """A sum over nothing reported is unknown."""
    result = None
    for part in parts:
        if part is not None:
            result = part if result is None else result + part
    return result
