"""Printing, for all commands. Users' text passes through `harmless`, and is never read as markup.

Rich is imported on first use, so that `--help` stays quick.
"""

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import date
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, TextIO, TypeVar

import typer

from spanledger.ledger import BadInput

if TYPE_CHECKING:
    from pydantic import BaseModel
    from rich.console import Console
    from rich.progress import Progress

    from spanledger.ledger.models import Advice, Gate

_Answer = TypeVar("_Answer", bound="BaseModel")

PIPED_WIDTH = 160
_NARROW_WIDTH = 120
_TITLE_BREAK = re.compile(r" (?=in \S+$)|(?<! in) (?=\S+$)")
_SECOND_PART = re.compile(r" (?=\+ ~|to [-+$\d])")  # of a cost with what is missing, or of a range

_ADVICE_HEADINGS = (
    ("in progress", "Incomplete: work is in progress.", "bold"),
    ("gap", "Incomplete: spend may be missing.", "bold yellow"),
    ("caveat", "The cost may be off.", "bold yellow"),
)

# Control characters, and those that reorder text on screen.
_UNSAFE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@cache
def _console(*, stderr: bool = False) -> "Console":
    from rich.console import Console

    console = Console(markup=False, highlight=False, emoji=False, stderr=stderr)
    if not stderr and not console.is_terminal:
        console.width = PIPED_WIDTH
    return console


def harmless(text: str) -> str:
    """Escapes the characters with which text could control the terminal."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str | None, limit: int = 200) -> str:
    words = " ".join((text or "").split())
    return words if len(words) <= limit else f"{words[: limit - 1]}…"


def say(text: str = "", style: str = "") -> None:
    from rich.text import Text

    _console().print(Text(harmless(text), style), soft_wrap=True)


def complain(text: str) -> None:
    """Prints to standard error."""
    from rich.text import Text

    _console(stderr=True).print(Text(harmless(text)), soft_wrap=True)


def show(body: _Answer, readable: Callable[[_Answer], None], *, as_json: bool) -> None:
    """Prints an answer as JSON, or else through `readable`."""
    import json

    if as_json:
        print(json.dumps(body.model_dump(mode="json"), indent=2))
    else:
        readable(body)


def progress_bar() -> "Progress":
    from rich.console import Console
    from rich.progress import Progress

    if _console(stderr=True).is_terminal:
        return Progress(console=_console(stderr=True), transient=True)
    return Progress(console=Console(quiet=True), disable=True)  # older releases of Rich end a disabled bar with a line


@contextmanager
def progress_of(work: str) -> Iterator[Callable[[int, int], None]]:
    """Shows a progress bar, and yields a function that takes how much is done and how much there is."""
    with progress_bar() as progress:
        bar = progress.add_task(work, total=None)
        yield lambda done, total: progress.update(bar, completed=done, total=total)


def part_shown(offset: int, shown: int, whole: int) -> str:
    """The end of the title of a table that holds one page of a list. It is empty if the page is the whole list."""
    return "" if shown == whole else f" {offset + 1:,} to {offset + shown:,} of {whole:,} (see --offset)"


def table(title: str, headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Prints a table, unless it has no rows. A header that begins with > marks a column of figures."""
    from rich import box
    from rich.table import Column, Table
    from rich.text import Text

    # Figures never wrap, so on a narrow screen a long title or one of two parts would leave no room for the rest.
    is_narrow = _console().width < _NARROW_WIDTH
    columns = [
        Column(_TITLE_BREAK.sub("\n", header[1:]) if is_narrow else header[1:], justify="right", no_wrap=True)
        if header.startswith(">")
        else Column(header, overflow="fold")
        for header in headers
    ]
    grid = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    breaks = [column.no_wrap and is_narrow for column in columns]
    for row in rows:
        cells = (
            _SECOND_PART.sub("\n", cell) if is_broken else cell for cell, is_broken in zip(row, breaks, strict=False)
        )
        grid.add_row(*(Text(harmless(cell)) for cell in cells))
    if grid.row_count:
        say()
        say(title, "bold")
        _console().print(grid)


def facts(*pairs: tuple[str, str]) -> None:
    """Prints names and values in two columns."""
    from rich.table import Column, Table
    from rich.text import Text

    grid = Table.grid(Column(style="dim", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for name, value in pairs:
        grid.add_row(Text(name), Text(harmless(value)))
    _console().print(grid)


def show_advice(advice: "list[Advice]", *, went_well: bool = True) -> None:
    say()
    if not any(item.kind == "gap" for item in advice):
        say("Complete: nothing is missing.", "green" if went_well else "")
    for kind, heading, style in _ADVICE_HEADINGS:
        if items := [item for item in advice if ("in progress" if item.in_progress else item.kind) == kind]:
            say(heading, style)
            for item in items:
                say(f"  {item.name} ({item.count:,}): {item.message}")


def show_price_date(as_of: date | None) -> None:
    if as_of:
        say(f"List prices are as of {as_of}.", "dim")


def end_with_gate(gate: "Gate | None", *, has_body: bool) -> None:
    """Prints a gate's verdict and exits with it. With `has_body`, standard output is left to the JSON or the like."""
    if gate is None:
        return
    for line in [f"Gate failed: {reason}" for reason in gate.reasons] or ["Gate passed."]:
        if has_body:
            complain(line)
        else:
            say(line, "green" if gate.passed else "bold red")
    raise typer.Exit(0 if gate.passed else 1)


def check_output(output: Path | None, db: str) -> None:
    """Refuses an output file that is the ledger."""
    from spanledger.ledger.store import url_of

    ledger_file = Path(url_of(db).database or "")
    if output and output.exists() and ledger_file.is_file() and output.samefile(ledger_file):
        raise BadInput(f"{output} is the ledger itself. Choose another output file.")


@contextmanager
def opened(output: Path | None, encoding: str) -> Iterator[TextIO]:
    """Opens the output file for writing, or standard output if there is none."""
    try:
        with open(output or sys.stdout.fileno(), "w", encoding=encoding, newline="", closefd=bool(output)) as file:
            yield file
    except BrokenPipeError:
        pass  # as in `spanledger export | head`
    except OSError as error:
        raise BadInput(f"Cannot write {output or 'the output'}: {error.strerror}.") from None
