"""Answers as files. Each is written out first, so a slow reader holds no snapshot, and a cut download is noticed."""

import csv
import io
from collections.abc import Iterable, Iterator
from tempfile import SpooledTemporaryFile
from typing import IO, Literal

from starlette.responses import StreamingResponse

from spanledger.ledger.models import TaskPage, Totals, UsageReport
from spanledger.ledger.reports.spreadsheets import answer_rows

FileFormat = Literal["json", "csv"]

_IN_MEMORY_BYTES = 8 * 2**20
_CHUNK_BYTES = 2**18
_TYPES = {"json": "application/json", "csv": "text/csv"}


def download(
    name: str, file_format: FileFormat, answer: UsageReport | TaskPage, items: Iterable[Totals]
) -> StreamingResponse:
    """`items` are the answer's groups or tasks, which may be too many for it to hold."""
    file = SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115, since `_chunks` closes it
    # Excel reads a file as UTF-8 only if it has a byte order mark.
    text = io.TextIOWrapper(file, "utf-8-sig" if file_format == "csv" else "utf-8", newline="")
    if file_format == "csv":
        csv.writer(text).writerows(answer_rows(answer, items))
    else:
        text.write(f'{answer.model_dump_json(exclude={"items"}).removesuffix("}")},"items":[')
        text.writelines(f"{',' if index else ''}\n{item.model_dump_json()}" for index, item in enumerate(items))
        text.write("]}")
    text.detach()
    headers = {
        "Content-Disposition": f'attachment; filename="{name}.{file_format}"',
        "Content-Length": str(file.tell()),
    }
    return StreamingResponse(_chunks(file), media_type=_TYPES[file_format], headers=headers)


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        file.seek(0)
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk
