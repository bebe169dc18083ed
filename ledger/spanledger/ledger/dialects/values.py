"""Attribute values, read without trusting their type."""

import ast
import json
import re
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Any

import msgspec

from spanledger.ledger.spans import Attributes

MAX_COUNT = 10**9
MAX_MILLISECONDS = 366 * 24 * 3600 * 1000
MAX_REPR_CHARS = 200_000  # Python's parser takes far more memory than its input

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_PIECE_CHARS = 16
_NUMBER = re.compile(r"\d{1,19}(\.\d{0,40})?([eE]-\d{1,2})?")
_PLAIN_TYPES = frozenset((type(None), str, int, float, bool, list, tuple))
_decode_json = msgspec.json.Decoder().decode


class NumberReader(msgspec.Struct, gc=False):
    """Decides between unknown, zero and invalid, and counts the invalid."""

    anomalies: int = 0

    def count(self, value: object) -> int | None:
        if value is None or (type(value) is int and 0 <= value <= MAX_COUNT):
            return value
        number = self._number(value, MAX_COUNT)
        if number is not None and not number.is_integer():
            self.anomalies += 1
            return None
        return None if number is None else int(number)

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


def positive(value: object) -> float | None:
    """Returns a number above zero, even one that was sent as text, and None for anything else."""
    if type(value) is int:
        return value if 0 < value < 2**63 else None
    if not value:
        return None
    if isinstance(value, str) and _NUMBER.fullmatch(value):
        value = float(value)
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not 0 < value < 2**63:
        return None
    return int(value) if value == int(value) else value


def length(value: object) -> int | None:
    """Returns the stated length of a text, if it is above zero."""
    return int(size) if (size := positive(value)) else None


def iso_time_ns(text: Any, default_zone: tzinfo | None = None) -> int:
    """Returns 0 for anything but a time in ISO 8601 that names its zone or is given one."""
    try:
        moment = datetime.fromisoformat(text)
        return (moment.replace(tzinfo=moment.tzinfo or default_zone) - _EPOCH) // timedelta(microseconds=1) * 1_000
    except (TypeError, ValueError):
        return 0


def boolean(value: object) -> bool | None:
    return None if value is None else str(value).lower() in ("true", "1")


def parsed(value: Any) -> Any:
    """Returns the structure in an attribute that holds JSON or nested values, or None for JSON that was cut off."""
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


def in_pieces(text: str) -> list[str]:
    """Cuts a text into short strings, since a limit on the length of attributes cuts only each string of a list."""
    return [text[start : start + _PIECE_CHARS] for start in range(0, len(text), _PIECE_CHARS)]


def parsed_or_text(value: Any) -> Any:
    return value if (structure := parsed(value)) is None else structure


def parsed_repr(value: Any) -> Any:
    """Works like `parsed`, and also reads a dictionary that a producer wrote with Python's `str`."""
    if (structure := parsed(value)) is not None or not isinstance(value, str) or len(value) > MAX_REPR_CHARS:
        return structure
    try:
        return ast.literal_eval(value)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None


def dig(value: Any, *path: str | int) -> Any:
    """The value at a path, or None where the structure is not as expected."""
    try:
        for step in path:
            if value is None:
                break
            value = value.get(step) if type(value) is dict else value[step]
    except (LookupError, TypeError):
        return None
    return value


def first_of(fields: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    """The first value under these keys that is not empty."""
    for key in keys:
        if value := fields.get(key):
            return value
    return None


def is_mapping(value: Any) -> bool:
    """A quick `isinstance(value, Mapping)`. That is slow, and a few plain types are nearly all that we meet."""
    return (kind := type(value)) is dict or (kind not in _PLAIN_TYPES and isinstance(value, Mapping))


def mapping(value: Any) -> Mapping[str, Any]:
    return value if type(value) is dict or (value is not None and is_mapping(value)) else {}


def mappings(value: Any) -> list[Mapping[str, Any]]:
    return (
        [item for item in value if type(item) is dict or is_mapping(item)] if isinstance(value, (list, tuple)) else []
    )


def indexed(attributes: Attributes, prefix: str) -> list[dict[str, Any]]:
    """Undo flattening: `prefix.0.role` and `prefix.1.role` become two mappings, in index order."""
    items: dict[int, dict[str, Any]] = {}
    for key in attributes:
        if prefix in key and key.startswith(prefix):  # the first test is the quicker
            index, _, rest = key[len(prefix) :].partition(".")
            if index.isdecimal() and len(index) < 10:
                items.setdefault(int(index), {})[rest] = attributes[key]
    return [items[index] for index in sorted(items)] if len(items) > 1 else list(items.values())
