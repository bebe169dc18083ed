"""Recognising each file by its content."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import cast

from spanledger.ledger.errors import BadInput
from spanledger.ledger.reconciling.exports import anthropic, openai, openrouter
from spanledger.ledger.reconciling.exports.table import Page, csv_table, pages_in
from spanledger.ledger.reconciling.limits import MAX_BYTES, MAX_FILES, File, too_large
from spanledger.ledger.reconciling.lines import Export
from spanledger.ledger.text import label

_CSV_FORMATS = (anthropic, openrouter, openai)
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a ZIP archive. Save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "a workbook. Save it as CSV",
    b"\x1f\x8b": "compressed. Unpack it",
    b"%PDF": "a PDF, which has no usage by day. Download the usage or the costs as CSV",
}
_KNOWN = "It reads the usage and cost exports of OpenAI, Anthropic and OpenRouter, as CSV or JSON."


def read_files(given: File | Iterable[File]) -> list[Export]:
    is_named_content = isinstance(given, tuple) and len(given) == 2 and isinstance(given[1], bytes)
    files = cast(list[File], [given] if is_named_content or isinstance(given, str | os.PathLike) else list(given))
    if len(files) > MAX_FILES:
        raise BadInput(f"At most {MAX_FILES} files can be reconciled at once, not {len(files):,}.")
    contents, room = [], MAX_BYTES
    for file in files:
        name, content = file if isinstance(file, tuple) else (os.fspath(file), _content(Path(file), room))
        if (room := room - len(content)) < 0:
            raise too_large()
        contents.append((label(name) or "The file", content))
    return [export for name, content in contents for export in _read(name, content)]


def read_page(name: str, page: Page) -> Iterator[Export]:
    first = page["data"][0] if page["data"] else None
    if first is None:
        yield Export(name, "", "an empty page (JSON)", "", [], None)
    elif "start_time" in first:
        yield from openai.read_page(name, page)
    elif "starting_at" in first:
        yield anthropic.read_page(name, page)
    elif "date" in first and "usage" in first:
        yield openrouter.read_page(name, page)
    else:
        raise BadInput(f"{name} is not an export that spanledger knows: its items have {_some(list(first))}. {_KNOWN}")


def _content(path: Path, room: int) -> bytes:
    try:
        with path.expanduser().open("rb") as file:
            if os.fstat(file.fileno()).st_size > room:
                raise too_large()
            return file.read(room + 1)
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}.") from None


def _read(name: str, content: bytes) -> Iterator[Export]:
    if problem := next((problem for start, problem in _NOT_TEXT.items() if content.startswith(start)), None):
        raise BadInput(f"{name} is {problem}.")
    text = content.decode(json.detect_encoding(content), errors="replace")
    if not text or text.isspace():
        raise BadInput(f"{name} is empty. Download it again.")
    if re.match(r"\s*[{\[]", text):
        for page in pages_in(name, text):
            yield from read_page(name, page)
        return
    for known in _CSV_FORMATS:
        if (table := csv_table(name, text, known.is_header)) is not None:
            yield known.read_csv(table)
            return
    names = re.split(r"[,;\t]", text[:2000].strip().partition("\n")[0])
    raise BadInput(f"{name} is not an export that spanledger knows: its first line has {_some(names)}. {_KNOWN}")


def _some(names: list[str]) -> str:
    """Only what looks like the name of a column, since the file may be anything."""
    shown = [name for name in (one.strip(' "\r') for one in names) if re.fullmatch(r"[A-Za-z_ ]{1,30}", name)]
    return ", ".join(shown[:8]) or "no names of columns"
