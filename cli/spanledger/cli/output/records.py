"""Exported records as CSV or JSON Lines."""

import csv
import json
import sys
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from spanledger.cli.output.terminal import harmless
from spanledger.ledger import BadInput
from spanledger.ledger.models import Call, UsageRow

Record = dict[str, Any]

_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")


def write_records(records: Iterator[Record], output: Path | None, *, what: str, steps: bool, as_lines: bool) -> None:
    # Reading the first record checks the parameters, which must happen before a file is overwritten.
    checked = chain(list(islice(records, 1)), records)
    # Excel reads a file as UTF-8 only if it has a byte order mark.
    encoding = "utf-8-sig" if output and not as_lines else "utf-8"
    try:
        with open(output or sys.stdout.fileno(), "w", encoding=encoding, newline="", closefd=bool(output)) as file:
            if as_lines:
                file.writelines(f"{json.dumps(record)}\n" for record in checked)
            else:
                csv.writer(file).writerows(_rows(checked, _columns(what, steps=steps), to_screen=file.isatty()))
    except BrokenPipeError:
        pass  # as in `spanledger export | head`
    except OSError as error:
        raise BadInput(f"Cannot write {output or 'the output'}: {error.strerror}.") from None


def _columns(what: str, *, steps: bool) -> list[str]:
    if what == "calls":
        return ["run_id", "session_id", *Call.model_fields]
    first = ["task_id", "run_id", "subject_path", "status"]
    return first + [name for name in UsageRow.model_fields if name not in first and (steps or name != "steps")]


def _rows(records: Iterable[Record], columns: list[str], *, to_screen: bool) -> Iterator[list[Any]]:
    yield columns
    for record in records:
        cells = [_cell(record[name]) for name in columns]
        yield [harmless(cell) if isinstance(cell, str) else cell for cell in cells] if to_screen else cells


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        could_run = value.lstrip().startswith(_FORMULA_STARTS) or value.startswith(("\t", "\r", "\n"))
        return f"'{value}" if could_run else value
    if isinstance(value, bool | dict | list):
        return json.dumps(value, ensure_ascii=False)
    return f"{value:.9f}" if isinstance(value, float) else value
