"""Printing. Users' text passes through `harmless`, and is never read as markup."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from pydantic import BaseModel
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table
from rich.text import Text

from spanledger.ledger.models import Advice

Body = TypeVar("Body", bound=BaseModel)

PIPED_WIDTH = 160

_ADVICE_HEADINGS = (
    ("in progress", "Incomplete: work is in progress.", "bold"),
    ("gap", "Incomplete: spend may be missing.", "bold yellow"),
    ("caveat", "The cost may be off.", "bold yellow"),
)

# Control characters, and those that reorder text on screen.
_UNSAFE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

_out = Console(markup=False, highlight=False, emoji=False)
_err = Console(markup=False, highlight=False, emoji=False, stderr=True)
if not _out.is_terminal:
    _out.width = PIPED_WIDTH


def harmless(text: str) -> str:
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str | None, limit: int = 200) -> str:
    words = " ".join((text or "").split())
    return words if len(words) <= limit else f"{words[: limit - 1]}…"


def say(text: str = "", style: str = "") -> None:
    _out.print(Text(harmless(text), style), soft_wrap=True)


def complain(text: str) -> None:
    _err.print(Text(harmless(text)), soft_wrap=True)


def show(body: Body, readable: Callable[[Body], None], *, as_json: bool) -> None:
    if as_json:
        print(json.dumps(body.model_dump(mode="json"), indent=2))
    else:
        readable(body)


def progress_bar() -> Progress:
    if _err.is_terminal:
        return Progress(console=_err, transient=True)
    return Progress(console=Console(quiet=True), disable=True)  # older releases of Rich end a disabled bar with a line


@contextmanager
def progress_of(work: str) -> Iterator[Callable[[int, int], None]]:
    """Gives a function that takes how much is done, and of how much."""
    with progress_bar() as progress:
        bar = progress.add_task(work, total=None)
        yield lambda done, total: progress.update(bar, completed=done, total=total)


def part_shown(offset: int, shown: int, whole: int) -> str:
    """For the title of a table that holds one page of a list."""
    return "" if shown == whole else f" {offset + 1:,} to {offset + shown:,} of {whole:,} (see --offset)"


def table(title: str, headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """A header that begins with > is that of a column of figures."""
    columns = [
        Column(header[1:], justify="right", no_wrap=True) if header.startswith(">") else Column(header, overflow="fold")
        for header in headers
    ]
    grid = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for row in rows:
        grid.add_row(*(Text(harmless(cell)) for cell in row))
    if grid.row_count:
        say()
        say(title, "bold")
        _out.print(grid)


def facts(*pairs: tuple[str, str]) -> None:
    grid = Table.grid(Column(style="dim", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for name, value in pairs:
        grid.add_row(Text(name), Text(harmless(value)))
    _out.print(grid)


def show_advice(advice: list[Advice], *, went_well: bool = True) -> None:
    say()
    if not any(item.kind == "gap" for item in advice):
        say("Complete: nothing is missing.", "green" if went_well else "")
    for kind, heading, style in _ADVICE_HEADINGS:
        if items := [item for item in advice if ("in progress" if item.in_progress else item.kind) == kind]:
            say(heading, style)
            for item in items:
                say(f"  {item.name} ({item.count:,}): {item.message}")
