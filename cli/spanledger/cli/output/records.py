"""Writing to the output file: records as CSV or JSON Lines, or any text."""

import csv
import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from spanledger.cli.output.terminal import harmless
from spanledger.ledger import BadInput
from spanledger.ledger.reports.spreadsheets import Row, record_rows
from spanledger.ledger.store import url_of


def check_output(output: Path | None, db: str) -> None:
    ledger_file = Path(url_of(db).database or "")
    if output and output.exists() and ledger_file.is_file() and output.samefile(ledger_file):
        raise BadInput(f"{output} is the ledger itself. Choose another output file.")


def write_records(
    records: Iterator[dict[str, Any]], output: Path | None, *, what: str, steps: bool, as_lines: bool
) -> None:
    # Reading the first record checks the parameters, which must happen before a file is overwritten.
    checked = chain(list(islice(records, 1)), records)
    if not as_lines:
        write_csv(record_rows(checked, what, steps=steps), output)
        return
    with opened(output, "utf-8") as file:
        file.writelines(f"{json.dumps(record)}\n" for record in checked)


def write_csv(rows: Iterable[Row], output: Path | None = None) -> None:
    # Excel reads a file as UTF-8 only if it has a byte order mark.
    with opened(output, "utf-8-sig" if output else "utf-8") as file:
        if file.isatty():
            rows = ([harmless(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
        csv.writer(file).writerows(rows)


@contextmanager
def opened(output: Path | None, encoding: str) -> Iterator[TextIO]:
    """Without a file, standard output."""
    try:
        with open(output or sys.stdout.fileno(), "w", encoding=encoding, newline="", closefd=bool(output)) as file:
            yield file
    except BrokenPipeError:
        pass  # as in `spanledger export | head`
    except OSError as error:
        raise BadInput(f"Cannot write {output or 'the output'}: {error.strerror}.") from None
