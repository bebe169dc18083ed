"""Finding the JSON objects in a text, and the broken parts between them.

An object may take one line or many, and stand in an array, after another one, or among a program's other output.
"""

import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TextIO

from spanledger.collector.limits import Allowance, RequestLimit, TooLarge, too_many_bytes
from spanledger.collector.otlp_json import check_json, not_json

# The keys that a document of spans begins with. They tell it from other text, even where it is broken.
_FIRST_KEYS = (
    r'(?:resource_?(?:[sS]pans|[lL]ogs)|batches|result|data|trace|custom_id|key|response|id(?=": ?"batch_req))"'
)
_KNOWN_OBJECT = re.compile(rf'\{{ ?"(?:{_FIRST_KEYS}|name": ?"(?:[^"\\]|\\.){{0,500}}+", ?"context")')
_OBJECT_AFTER_TEXT = re.compile(rf"\{{\s*+$|{_KNOWN_OBJECT.pattern}")
_OBJECT = re.compile(r'\{\s*+(?:["}]|$)')
_ARRAY_OF_OBJECTS = re.compile(r"\[\s*+(?:[{\]]|$)")
_SEPARATORS = re.compile(r"[\s,\ufeff]*+")  # files joined with `cat` keep their byte order marks
_TEXT_OR_BRACE = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[{}]')
_SIGN_OF_SPANS = re.compile(
    rf'\A\{{\s*+(?:"(?:{_FIRST_KEYS}|name")|(?:"\w*+)?\s*+\Z)|_id": ?"0x|"SpanKind\.|"schema_url"'
    r'|"links": ?\[|"resource": ?\Z|"spanI[dD]"|[tT]ime_?[uU]nix_?[nN]ano"|"string_?[vV]alue"'
)
_DIGITS_ALIKE = str.maketrans("123456789", "000000000")
_KEPT_CHARS = 10_000

_decode = json.JSONDecoder().raw_decode


@dataclass(frozen=True)
class Piece:
    """A part of a file: either a JSON object in `value`, or text that has a `problem`."""

    line: int
    """The line where the piece begins or, if it is broken, where the fault is."""
    last_line: int
    value: dict[str, Any] | None = None
    problem: str | None = None
    text: str = ""
    """The text that could not be parsed, or only its beginning if it is over the limit."""
    looks_like_spans: bool = False
    """True if the piece could not be read, and looks like spans or a part of one."""


class Scanner:
    """Yields a file's pieces, one in memory at a time. `max_bytes` bounds the characters of an object or a line."""

    def __init__(self, file: TextIO, max_bytes: int) -> None:
        self._file, self._max_chars, self._allowance = file, max_bytes, Allowance(max_bytes)
        self._line_number = 0
        self._line, self._at, self._too_large = "", 0, ""

    def __iter__(self) -> Iterator[Piece]:
        in_array, prefix = False, ""
        while self._skip_separators():
            line, at = self._line, self._at
            if self._too_large:
                piece = self._broken_piece(self._line_number, self._too_large, line, looks_like_spans=True)
                self._at = len(line)
            elif line[at] == "]" or _ARRAY_OF_OBJECTS.match(line, at):
                in_array, self._at = line[at] == "[", at + 1
                continue
            elif _OBJECT.match(line, at):
                piece, prefix = self._object(prefix), ""
            else:
                found = _OBJECT_AFTER_TEXT.search(line, at + 1)
                self._at = found.start() if found else len(line)
                text, prefix = line[at : self._at], line[: self._at] if found and self._at < _KEPT_CHARS else ""
                if found and '":' not in text:  # a logger's prefix, or output that lacked a line break
                    continue
                # The text is not quoted, since it may be the rest of a span that was cut in the middle of a prompt.
                piece = self._broken_piece(self._line_number, "Not valid JSON, or not an object.", text)
            in_array &= piece.problem is None
            yield piece
        if in_array:
            problem = "Not valid JSON: the file ends inside an array."
            yield self._broken_piece(self._line_number, problem, "[", looks_like_spans=True)

    def _skip_separators(self) -> bool:
        while True:
            self._at = _SEPARATORS.match(self._line, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._line):
                return True
            if not self._next_line():
                return False

    def _next_line(self) -> bool:
        line = rest = self._file.readline(self._max_chars + 1)
        self._line_number += bool(line)
        self._too_large = self._limit_exceeded(line)
        while len(line) > self._max_chars and rest and not rest.endswith("\n"):
            rest = self._file.readline(self._max_chars)
        self._line, self._at = f"{line[:_KEPT_CHARS]}…" if self._too_large else line.rstrip(), 0
        return bool(line)

    def _limit_exceeded(self, text: str) -> str:
        """The message for a limit that the text is over, or an empty string."""
        if len(text) > self._max_chars:
            return str(too_many_bytes(self._max_chars))
        if len(text) > _KEPT_CHARS and len(text) > self._allowance.maximum(RequestLimit.BRACKETS):
            try:
                check_json(text.encode(errors="replace"), self._allowance)
            except TooLarge as error:
                return str(error)
        return ""

    def _object(self, prefix: str) -> Piece:
        first, line, start = self._line_number, self._line, self._at
        try:
            value, self._at = _decode(line, start)
            return Piece(first, first, value)
        except (RecursionError, ValueError) as error:
            self._at = len(line)
            if getattr(error, "pos", 0) < len(line):
                return self._broken_piece(first, str(not_json(error)), line[start:])
        text, last, problem = self._gather(line, start, prefix)
        if text == "{" and self._line.lstrip()[:1] not in "{":  # a lone brace, as in program code
            return Piece(first, first, problem="Not valid JSON: '{'.", text=text)
        if problem := problem or self._limit_exceeded(text):
            return Piece(first, last, problem=problem, text=text[:_KEPT_CHARS], looks_like_spans=True)
        try:
            return Piece(first, last, _decode(text)[0])
        except (RecursionError, ValueError) as error:
            at_fault, signs = first + getattr(error, "lineno", 1) - 1, _SIGN_OF_SPANS.search(text)
            return Piece(at_fault, last, problem=str(not_json(error)), text=text, looks_like_spans=bool(signs))

    def _gather(self, opening: str, start: int, prefix: str) -> tuple[str, int, str]:
        """Collect an object's lines up to its closing brace, or up to the next object if it was cut off.

        Returns the text, the number of its last line, and the message for any limit that a line was over.
        """
        text, last, excess = io.StringIO(), self._line_number, ""
        text.write(previous := opening[start:])
        depth, _ = _follow_braces(previous, 0)
        margin, indented, is_second = _margin(opening[len(prefix) :]), False, True
        prefix = prefix.translate(_DIGITS_ALIKE)
        while depth and self._next_line():
            # Tools such as `docker logs` repeat their prefix on every line.
            skip = len(prefix) if prefix and self._line[: len(prefix)].translate(_DIGITS_ALIKE) == prefix else 0
            line = self._line[skip:].lstrip("\ufeff")
            if content := line.lstrip():
                if is_second and previous == "{" and content[0] not in '"}':
                    break
                indented, is_second = indented or (is_second and _margin(line) > margin), False
                if content[0] == "{" and _begins_new_object(line, previous, margin, indented=indented):
                    break
                previous = content
            depth, end = _follow_braces(line, depth)
            self._at = len(self._line) - len(line) + end
            excess = excess or self._too_large
            if text.tell() <= self._max_chars:
                text.write(f"\n{line[:end]}")
            last = self._line_number
        return text.getvalue().rstrip(), last, excess

    def _broken_piece(self, line: int, problem: str, text: str, *, looks_like_spans: bool = False) -> Piece:
        return Piece(line, line, None, problem, text, looks_like_spans or bool(_SIGN_OF_SPANS.search(text)))


def _begins_new_object(line: str, previous: str, margin: int, *, indented: bool) -> bool:
    """Whether a line that opens an object cannot belong to the one that is being gathered."""
    if previous[-1] not in "[,:":
        return _margin(line) <= margin
    content = line.lstrip()
    return _margin(line) <= margin and bool((indented and content == "{") or _KNOWN_OBJECT.match(content))


def _follow_braces(line: str, depth: int) -> tuple[int, int]:
    """Return the depth and the position at the end of the line, or at the brace that brings the depth to 0."""
    if "{" in line or "}" in line:
        for token in _TEXT_OR_BRACE.finditer(line):
            depth += (token[0] == "{") - (token[0] == "}")
            if not depth:
                return 0, token.end()
    return depth, len(line)


def _margin(line: str) -> int:
    return len(line) - len(line.lstrip())
