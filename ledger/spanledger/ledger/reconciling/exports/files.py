"""Reading the user's files, and telling from its content which provider's export each one is."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import cast

from spanledger.ledger.errors import BadInput
from spanledger.ledger.reconciling.exports import anthropic, openai, openrouter
from spanledger.ledger.reconciling.exports.table import Page, csv_table, pages_in
from spanledger.ledger.reconciling.limits import MAX_BYTES, MAX_FILES, PathOrContent, too_large
from spanledger.ledger.reconciling.lines import Export
from spanledger.ledger.text import label

# Each of these modules has `is_header` and `read_csv`. The first that knows a header reads the file.
_CSV_FORMATS = (anthropic, openrouter, openai)
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a ZIP archive. Save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "a workbook. Save it as CSV",
    b"\x1f\x8b": "compressed. Unpack it",
    b"%PDF": "a PDF, which has no usage by day. Download the usage or the costs as CSV",
}
_WHAT_IS_READ = "It reads the usage and cost exports of OpenAI, Anthropic and OpenRouter, as CSV or JSON."


def read_files(given: PathOrContent | Iterable[PathOrContent]) -> list[Export]:
    is_named_content = isinstance(given, tuple) and len(given) == 2 and isinstance(given[1], bytes)
    files = cast(
        list[PathOrContent], [given] if is_named_content or isinstance(given, str | os.PathLike) else list(given)
    )
    if len(files) > MAX_FILES:
        raise BadInput(f"At most {MAX_FILES} files can be reconciled at once, not {len(files):,}.")
    contents, bytes_left = [], MAX_BYTES
    for file in files:
        name, content = file if isinstance(file, tuple) else (os.fspath(file), _read_bytes(Path(file), bytes_left))
        if (bytes_left := bytes_left - len(content)) < 0:
            raise too_large()
        contents.append((label(name) or "The file", content))
    return [export for name, content in contents for export in _exports_in(name, content)]


def read_page(name: str, page: Page) -> Iterator[Export]:
    """Hand a page of JSON to the module of its provider."""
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
        names = _column_names(list(first))
        raise BadInput(f"{name} is not an export that spanledger knows: its items have {names}. {_WHAT_IS_READ}")


def _read_bytes(path: Path, bytes_left: int) -> bytes:
    try:
        with path.expanduser().open("rb") as file:
            if os.fstat(file.fileno()).st_size > bytes_left:
                raise too_large()
            return file.read(bytes_left + 1)
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}.") from None


def _exports_in(name: str, content: bytes) -> Iterator[Export]:
    if problem := next((problem for start, problem in _NOT_TEXT.items() if content.startswith(start)), None):
        raise BadInput(f"{name} is {problem}.")
    text = content.decode(json.detect_encoding(content), errors="replace")
    if not text or text.isspace():
        raise BadInput(f"{name} is empty. Download it again.")
    if re.match(r"\s*[{\[]", text):
        for page in pages_in(name, text):
            yield from read_page(name, page)
        return
    for provider in _CSV_FORMATS:
        if (table := csv_table(name, text, provider.is_header)) is not None:
            yield provider.read_csv(table)
            return
    names = re.split(r"[,;\t]", text[:2000].strip().partition("\n")[0])
    raise BadInput(
        f"{name} is not an export that spanledger knows: its first line has {_column_names(names)}. {_WHAT_IS_READ}"
    )


def _column_names(names: list[str]) -> str:
    """List only what looks like the name of a column, since the file may hold anything."""
    shown = [name for name in (one.strip(' "\r') for one in names) if re.fullmatch(r"[A-Za-z_ ]{1,30}", name)]
    return ", ".join(shown[:8]) or "no names of columns"
