"""The JSON documents in a file: one a line, or pretty-printed over many."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, TextIO

from spanledger.collector.errors import TooLarge, Undecodable
from spanledger.collector.otlp_json import parse_json


@dataclass(frozen=True)
class Document:
    line: int
    value: Any = None
    problem: str | None = None


Lines = Iterator[tuple[int, str | None]]

_WHOLE_REQUEST = re.compile(r'\{ ?"(resourceSpans|result)"')


def documents(file: TextIO, limit: int) -> Iterator[Document]:
    """One document at a time is in memory. `limit` bounds the characters in each."""
    lines = _lines(file, limit)
    for number, line in lines:
        if line is None:
            yield Document(number, problem=str(TooLarge(limit)))
        elif line.rstrip().endswith(("{", "[")) and line.lstrip().startswith(("{", "[")) and len(line) < 200:
            yield from _pretty_printed(number, line, lines, limit)
        elif line.strip():
            yield _parsed(number, line)


def _lines(file: TextIO, limit: int) -> Lines:
    """None stands for a line over the limit."""
    for number, line in enumerate(iter(lambda: file.readline(limit + 1), ""), 1):
        too_long = len(line) > limit
        while too_long and line and not line.endswith("\n"):
            line = file.readline(limit)
        yield number, None if too_long else line.removeprefix("\ufeff")  # files joined with `cat` keep their marks


def _pretty_printed(first: int, opening: str, lines: Lines, limit: int) -> Iterator[Document]:
    """Gather lines until a bracket at the first line's indentation closes the document."""
    indent = _indent_of(opening)
    gathered, size, attempt_at = [opening], len(opening), 0
    for number, line in chain(lines, [(0, "")]):
        if line is None or (size := size + len(line)) > limit:
            yield Document(first, problem=f"{TooLarge(limit)} A file with one request a line can have any size.")
            for _ in lines:
                pass
            return
        if _WHOLE_REQUEST.match(line) and gathered[0].strip() != "[":  # so the document before it had been cut off
            yield _parsed(first, "".join(gathered))
            yield _parsed(number, line)
            return
        if line == opening and len(gathered) > 1 and _indent_of(gathered[1]) != indent:  # the next one begins
            yield _parsed(first, "".join(gathered))
            first, gathered, size, attempt_at = number, [], len(line), 0
        gathered.append(line)
        if not line or (line.startswith((f"{indent}}}", f"{indent}]")) and size >= attempt_at):
            document = _parsed(first, "".join(gathered))
            if not line or document.problem is None:
                yield document
                return
            attempt_at = 2 * size  # keeps the work linear where nothing is indented


def _indent_of(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]


def _parsed(line: int, text: str) -> Document:
    try:
        return Document(line, parse_json(text.rstrip()))
    except Undecodable as error:
        cause = error.__cause__
        return Document(line + (cause.lineno - 1 if isinstance(cause, json.JSONDecodeError) else 0), problem=str(error))
