"""A request as a prompt cache sees it: a row of segments in the seller's order, with the markers between them."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from functools import cache
from itertools import accumulate, islice
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from spanledger.instrumentation._requests.parts import RequestParts, decoded
from spanledger.instrumentation._requests.sizes import media_in
from spanledger.ledger.dialects.values import dig
from spanledger.ledger.pricing.caches import CacheRules, Lifetime

TOOLS, SYSTEM, FIRST_MESSAGE = 1, 3, 5
SETTINGS = (0, 2, 4)
"""The indexes of the segments. Settings stand before the first part whose cache they break."""

_EMPTY = Raw(b"")
_MAX_MARKERS = 8
_MARKERS = ("cache_control", "cachePoint", "prompt_cache_breakpoint")
_MARKER_KEYS = re.compile(f'"(?:{"|".join(_MARKERS)})"'.encode())
_HOLDERS = ("text", "content", "parts", "output", "tools", "functionDeclarations", "function_declarations")
_NOT_IN_THE_PROMPT = frozenset((*_HOLDERS, *_MARKERS, "role", "type", "status", "annotations", "toolChoice", "images"))
_IN_PLACE_OF_MEDIA = "\ufffc"


class Position(NamedTuple):
    """A place in a prompt. All before it is a prefix."""

    segment: int
    offset: int = 0


START = Position(0)


class Segment:
    """The text of the tools, the system text or one message, however its JSON is laid out and wherever it is marked."""

    def __init__(self, raw: Raw) -> None:
        self.value = value = decoded(raw) if raw else None
        self.role = value.get("role") or value.get("type") if isinstance(value, dict) else None
        self.blocks: list[str] = []
        self.markers: dict[int, object] = {}
        """The lifetime that each marker asks for, by the number of blocks before it."""
        self.media: dict[int, object] = {}
        """Pictures and files, by their block's index. With another id or address, one is other content."""
        self._read(value)
        self.text = "\n".join(self.blocks)

    def ends_of_blocks(self) -> list[int]:
        return [0, *(end - 1 for end in accumulate(len(block) + 1 for block in self.blocks))]

    def start_of_other_media(self, old: "Segment") -> int | None:
        """Where the first picture or file begins that the old segment does not have in its place."""
        earlier = iter(old.media.values())
        index = next((index for index, one in self.media.items() if one != next(earlier, None)), None)
        return None if index is None else self.ends_of_blocks()[index]

    def _read(self, value: Any) -> None:
        if isinstance(value, str):
            self.blocks.append(value)
        elif isinstance(value, list):
            for item in value:
                self._read(item)
        elif isinstance(value, dict) and not value.get("defer_loading"):
            if media_in(value):
                self._note_media({name: one for name, one in value.items() if name not in _MARKERS})
            else:
                self._read_fields(value)
            for name in filter(value.get, _MARKERS):
                self.markers[len(self.blocks)] = dig(value, name, "ttl")

    def _read_fields(self, value: dict[str, Any]) -> None:
        if pictures := value.get("images"):  # Ollama's
            self._note_media(pictures)
        if rest := [(name, value[name]) for name in sorted(value.keys() - _NOT_IN_THE_PROMPT) if value[name]]:
            self.blocks.append(msgspec.json.encode(rest).decode())
        for name in filter(value.get, _HOLDERS):
            self._read(value[name])

    def _note_media(self, media: object) -> None:
        self.media[len(self.blocks)] = media
        self.blocks.append(_IN_PLACE_OF_MEDIA)


class Prompt:
    def __init__(self, parts: RequestParts, system_messages: int, rules: CacheRules) -> None:
        first, second, third = (_settings(parts, paths) for paths in rules.breakers)
        self.segments = [first, parts.tools or _EMPTY, second, parts.system or _EMPTY, third, *parts.messages]
        self.opening_end = FIRST_MESSAGE + system_messages
        """The index of the first segment after the tools and all system text."""
        self.length = parts.length
        self.held_bytes = parts.length + len(parts.beside_messages)
        """A segment is a view of the request's body, and keeps all of that alive."""
        self.has_stored_history = bool(parts.continues)
        """The seller holds the messages that come before these, so only the other segments can be compared."""
        self._decoded: dict[int, Segment] = {}

    @property
    def end(self) -> Position:
        return Position(len(self.segments))

    def segment(self, index: int, *, keep: bool = True) -> Segment:
        found = self._decoded.get(index) or Segment(self.segments[index])
        if keep:
            self._decoded[index] = found
        return found

    def forget_decoded(self) -> None:
        self._decoded = {}

    def normal(self, position: Position) -> Position:
        """The last of the positions that have the same tokens before them. Settings and absent parts have none."""
        index, offset = position
        while not offset and index < FIRST_MESSAGE and (index in SETTINGS or not self.segments[index]):
            index += 1
        return Position(index, offset)

    def end_of_block_before(self, position: Position) -> Position:
        if not position.offset:
            return position
        ends = self.segment(position.segment).ends_of_blocks()
        return Position(position.segment, ends[bisect_right(ends, position.offset) - 1])

    def markers(self) -> dict[Position, object]:
        """The markers within the segments, each with the lifetime that it asks for."""
        ends = list(accumulate(map(len, self.segments)))
        hits = islice(_MARKER_KEYS.finditer(b"".join(self.segments)), 8 * _MAX_MARKERS)
        return dict(
            one for index in sorted({bisect_right(ends, hit.start()) for hit in hits}) for one in self._in(index)
        )

    def _in(self, index: int) -> Iterator[tuple[Position, object]]:
        segment = self.segment(index)
        ends = segment.ends_of_blocks()
        for blocks, lifetime in list(segment.markers.items())[-_MAX_MARKERS:]:
            yield Position(index + 1) if blocks == len(segment.blocks) else Position(index, ends[blocks]), lifetime

    def has_media_before(self, position: Position) -> bool:
        """True if its own segment has a picture or a file before it."""
        if not position.offset:
            return False
        segment = self.segment(position.segment)
        return bool(segment.media) and segment.ends_of_blocks()[min(segment.media)] < position.offset

    def bytes_before(self, position: Position) -> int:
        index, offset = position
        if self.has_media_before(position):
            offset += len(self.segments[index]) - len(self.segment(index).text)
        return sum(map(len, self.segments[:index])) + offset


def markers_and_lifetime(
    parts: RequestParts, prompt: Prompt, rules: CacheRules
) -> tuple[dict[Position, Lifetime], Lifetime]:
    """The request's markers, and the longest lifetime that it asks for."""
    lifetimes = {one.name: one for one in (rules.lifetime, rules.longer) if one}
    usual = rules.longer if rules.longer and rules.is_longer_by_default else rules.lifetime
    usual = lifetimes.get(str(parts.setting(rules.lifetime_setting)), usual) if rules.lifetime_setting else usual
    if not rules.marker:
        return {}, usual
    asked = prompt.markers()
    if parts.setting("cache_control") or (
        rules.marks_the_end and parts.setting("prompt_cache_options.mode") != "explicit"
    ):
        asked.setdefault(prompt.end, parts.setting("cache_control.ttl"))
    markers = {position: lifetimes.get(str(name), usual) for position, name in asked.items()}
    return markers, max(markers.values(), default=usual)


def _settings(parts: RequestParts, paths: tuple[str, ...]) -> Raw:
    if parts.fields.keys().isdisjoint(_fields_in(paths)):
        return _EMPTY
    found = {path: value for path in paths if (value := parts.setting(path)) is not None}
    return Raw(msgspec.json.encode(found)) if found else _EMPTY


@cache
def _fields_in(paths: tuple[str, ...]) -> frozenset[str]:
    return frozenset(path.partition(".")[0] for path in paths)
