"""One JSON document that arrives in pieces: a whole answer, or an event of a stream."""

import json
import re
from contextlib import suppress
from typing import Any

import msgspec

from spanledger.ledger.dialects.values import parsed

MAX_DOCUMENT_BYTES = 8 * 1024 * 1024
END_BYTES = 256 * 1024
SMALL_BYTES = 16 * 1024

_BULK = ("data", "embedding", "embeddings")
_FIELD_AT_AN_END = re.compile(
    r'"(usage|usageMetadata|tool_usage|svg_usage|groundingMetadata|tools|model|modelVersion|id|responseId|service_tier'
    r'|status|finish_reason|finishReason|stop_reason|background)"\s*:\s*'
)
decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Pieces:
    """Beyond the limit only the two ends are kept. Pictures and vectors fill the middle, and usage is at an end."""

    __slots__ = ("_head", "_pieces", "size")

    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self._head: bytes | None = None
        self.size = 0

    def add(self, data: bytes) -> None:
        self._pieces.append(data)
        self.size += len(data)
        if self.size > (MAX_DOCUMENT_BYTES if self._head is None else 4 * END_BYTES):
            self._head = self._head or _first_bytes(self._pieces)
            tail = _last_bytes(self._pieces)
            self._pieces, self.size = [tail], len(tail)

    def take(self) -> bytes | dict[str, Any]:
        """The document, or the fields that were found at its ends."""
        pieces, head = self._pieces, self._head
        self._pieces, self._head, self.size = [], None, 0
        whole = b"".join(pieces)
        return whole if head is None else _fields_in(head) | _fields_in(whole)


def _first_bytes(pieces: list[bytes]) -> bytes:
    kept = bytearray()
    for piece in pieces:
        kept += piece[: END_BYTES - len(kept)]
    return bytes(kept)


def _last_bytes(pieces: list[bytes]) -> bytes:
    kept, missing = [], END_BYTES
    while pieces and missing > 0:
        kept.append(pieces.pop()[-missing:])
        missing -= len(kept[-1])
    return b"".join(reversed(kept))


def _fields_in(end: bytes) -> dict[str, Any]:
    """Quotes within a text are escaped, so no text can pass for a field."""
    text, fields = end.decode(errors="replace"), dict[str, Any]()
    decoder, read_until = json.JSONDecoder(), 0
    for found in _FIELD_AT_AN_END.finditer(text):
        name = found[1]
        is_an_items = name == "id" and read_until > 0
        if found.start() >= read_until and not is_an_items:
            with suppress(ValueError, RecursionError):
                value, read_until = decoder.raw_decode(text, found.end())
                fields[name] = value
    return fields


def decoded(document: bytes) -> Any:
    """None if it is no JSON. Vectors and pictures are skipped, which takes far less time than decoding them."""
    with suppress(ValueError, RecursionError):
        if len(document) <= SMALL_BYTES:
            return msgspec.json.decode(document)
        fields = decode_fields(document)
        return {name: _outline(raw) if name in _BULK else msgspec.json.decode(raw) for name, raw in fields.items()}
    return parsed(document.decode("utf-8-sig", errors="replace"))


def _outline(raw: msgspec.Raw) -> list[None] | None:
    """A list keeps its length."""
    is_list = bytes(memoryview(raw)[:1]) == b"["
    return [None] * len(msgspec.json.decode(raw, type=list[msgspec.Raw])) if is_list else None
