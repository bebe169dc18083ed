"""`spanledger import`: storing files of spans, logs and batches' results, and reporting what could not be read."""

import gzip
import io
import re
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import PurePath
from typing import Any

import msgspec

from spanledger.collector.files.broken_parts import FileGaps, SkippedParts
from spanledger.collector.files.formats import FORMATS, NotSpans, decode_document
from spanledger.collector.files.scanner import Piece, Scanner
from spanledger.collector.limits import MAX_REQUEST_BYTES
from spanledger.ledger.dialects.payloads.batches import Result, ResultReader, batch_name, name_on_disk
from spanledger.ledger.dialects.reading import Batch
from spanledger.ledger.errors import BadInput, StoreBusy
from spanledger.ledger.facts import BatchNews, Fact, Origin
from spanledger.ledger.spans import SpanData
from spanledger.ledger.store import Store, retry_while_busy
from spanledger.ledger.text import hex_digest, label

_SPANS_PER_COMMIT = 2_000
_TEXTS_PER_COMMIT = 4_000

_GZIP, _UTF_16 = b"\x1f\x8b", (b"\xff\xfe", b"\xfe\xff")  # Windows PowerShell's `>` writes UTF-16
_ARCHIVE = re.compile(rb"PK\x03\x04|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d|.{257}ustar", re.DOTALL)
_BINARY = re.compile(rb"[\0-\x06\x0e-\x1a]")


@dataclass
class Importer:
    store: Store
    on_problem: Callable[[str], None]
    run_id: str | None = None
    keep_content: bool = True
    max_request_bytes: int = MAX_REQUEST_BYTES
    batch_id: str | None = None
    keep_log_content: bool = False
    spans: int = 0
    records: int = 0
    """The log records that were read. Only `records_kept` of them were of use."""
    records_kept: int = 0
    results: int = 0
    """The lines of batches' results, billed or not."""
    problems: int = 0
    files_read_in_part: int = 0

    def read(self, name: str, source: io.BufferedReader) -> None:
        """Store all of a file that can be read. The rest is reported by its line, and leaves a gap."""
        file = _FileImport(self, batch_name(self.batch_id) if self.batch_id else name_on_disk(PurePath(name).name))
        file.read(source)
        self.spans += file.spans
        self.records += file.records
        self.records_kept += file.records_kept
        self.results += file.results
        skipped = file.broken if file.from_console else file.skipped
        if not (file.spans or file.records or file.results) and skipped.stretches:
            skipped = file.broken
            self.report(skipped.messages(name)[0] if skipped.stretches else f"{name}: {file.why_no_spans()}")
        elif skipped.stretches:
            self.files_read_in_part += 1
            for message in skipped.messages(name):
                self.report(message)
        file.gaps.record(skipped.gap, skipped.spans_at_least)

    def report(self, problem: str) -> None:
        self.problems += 1
        self.on_problem(problem)


class _FileImport:
    """The state of one file's import."""

    def __init__(self, importer: Importer, batch_or_file: int) -> None:
        self._store, self._max_bytes = importer.store, importer.max_request_bytes
        self._run_id, self._began_ns = label(importer.run_id), time.time_ns()
        self._batch = Batch(importer.keep_content, importer.keep_log_content)
        self._head, self._not_spans = b"", ""
        self.gaps = FileGaps(self._store, self._run_id)
        self.spans, self.results, self.from_console = 0, 0, False
        self.records = self.records_kept = 0
        self._results, self._trace_id = ResultReader(), b""
        self._names = (batch_or_file,)
        self._billed, self._free, self._may_be_errors = set[int](), 0, True
        filed_at_ns = self._began_ns if self._run_id else 0
        self._results_origin = Origin("spanledger.import", 0, filed_run_id=self._run_id, filed_at_ns=filed_at_ns)
        # `broken` has only the skipped parts that looked like spans. It is what counts in the console exporter's
        # output, which shares its file with all that the program prints.
        self.skipped, self.broken = SkippedParts(), SkippedParts()

    def read(self, source: io.BufferedReader) -> None:
        for piece in self._pieces(source):
            if piece.value is None:
                self._skip(piece)
            else:
                self._add(piece, piece.value)
            if len(self._batch.facts) >= _SPANS_PER_COMMIT or len(self._batch.texts) >= _TEXTS_PER_COMMIT:
                self._commit()
        if not (self.skipped.stretches or self._may_be_errors):
            self._add_news(0, BatchNews(self._names, billed=len(self._billed), free=self._free, is_imported=True))
        self._commit()

    def why_no_spans(self) -> str:
        """Tell the user what a file with no sign of a span is instead."""
        if _ARCHIVE.match(self._head):
            return "It is an archive, or compressed with something other than gzip. Unpack it first."
        if not self._head.startswith(_UTF_16) and _BINARY.search(self._head):
            return "It is binary, and not JSON. The Collector's file exporter needs `format: json` and no compression."
        return self._not_spans or f"It holds no JSON. Import {FORMATS}."

    def _pieces(self, source: io.BufferedReader) -> Iterator[Piece]:
        line = 0
        try:
            stream: Any = gzip.GzipFile(fileobj=source) if source.peek(2).startswith(_GZIP) else source
            self._head = stream.peek(512)[:512]
            encoding = "utf-16" if self._head.startswith(_UTF_16) else "utf-8-sig"
            for piece in Scanner(io.TextIOWrapper(stream, encoding, errors="replace"), self._max_bytes):
                line = piece.last_line
                yield piece
        except (OSError, EOFError, zlib.error) as error:
            yield Piece(
                line + 1, line + 1, problem=f"The file cannot be read from here on: {error}.", looks_like_spans=True
            )

    def _add(self, piece: Piece, document: dict[str, Any]) -> None:
        if result := self._results.read(document):
            return self._add_result(result)
        try:
            decoded = decode_document(document, self._max_bytes)
        except NotSpans as error:
            self._not_spans = self._not_spans or str(error)
            return self._skip(replace(piece, problem=str(error)))
        except BadInput as error:
            return self._skip(replace(piece, problem=str(error), looks_like_spans=True))
        self.from_console |= decoded.from_console
        batch = self._batch
        facts_before, read_before, rejected_before = len(batch.facts), batch.spans, batch.rejected
        batch.rejection = ""
        batch.read(self._filed_under_run(decoded.spans))
        facts, rejected = batch.facts[facts_before:], batch.rejected - rejected_before
        self.gaps.see(facts)
        records = sum(span.record is not None for span in decoded.spans)
        self.spans += max(len(decoded.spans) - records - rejected, 0)
        self.records += records
        self.records_kept += sum(fact.record is not None for fact in facts) if records else 0
        if len(decoded.spans) > rejected:
            self.skipped.end_stretch()
            self.broken.end_stretch()
        if rejected or decoded.missing:
            problem = decoded.missing or f"{rejected} span(s) left out: {batch.rejection}."
            # A rejected span that names a run or a trace has left a gap of its own there.
            leaves_gap = bool(decoded.missing) or len(facts) < batch.spans - read_before
            self._skip(Piece(piece.line, piece.line, problem=problem, looks_like_spans=True), leaves_gap=leaves_gap)

    def _add_result(self, result: Result) -> None:
        """Store a line of a batch's results. The first billed one names the file's trace, and so its default run."""
        self.results += 1
        self.skipped.end_stretch()
        self.broken.end_stretch()
        # OpenAI's errors come in a file of their own, which does not show that nothing was billed.
        self._may_be_errors &= result.provider == "openai" and not result.line
        if line := result.line:
            self._billed.add(line.key)
            news = BatchNews(self._names, (line,), result.provider, is_imported=True)
            self.gaps.see([self._add_news(line.key, news)])
        else:
            self._free += 1

    def _add_news(self, key: int, news: BatchNews) -> Fact:
        origin, now_ns = self._results_origin, self._began_ns
        self._trace_id = self._trace_id or bytes.fromhex(hex_digest(f"batch {key or self._names} {origin.filed_at_ns}"))
        span_id = bytes.fromhex(hex_digest(f"{key} {now_ns}"))[:8]
        self._batch.facts.append(fact := Fact(self._trace_id, span_id, b"", now_ns, now_ns, origin, batch=news))
        return fact

    def _filed_under_run(self, spans: list[SpanData]) -> list[SpanData]:
        """Mark the spans as belonging to the run that `--run` names, if it was given."""
        if self._run_id:
            origins: dict[int, Origin] = {id(span.origin): span.origin for span in spans}
            filed = {
                key: msgspec.structs.replace(origin, filed_run_id=self._run_id, filed_at_ns=self._began_ns)
                for key, origin in origins.items()
            }
            for span in spans:
                span.origin = filed[id(span.origin)]
        return spans

    def _skip(self, piece: Piece, *, leaves_gap: bool = True) -> None:
        self.skipped.add(piece, leaves_gap=leaves_gap)
        if piece.looks_like_spans:
            self.broken.add(piece, leaves_gap=leaves_gap)
            self.gaps.see_broken(piece.text or f"{piece.problem} {self._head!r}")

    def _commit(self) -> None:
        retry_while_busy(partial(self._store.append, self._batch))
        if not self.results:  # those are one trace, which would be settled whole each time
            with suppress(StoreBusy):  # the command settles what is left at its end
                self._store.settle_backlog(unhurried=True)
        self._batch = Batch(self._batch.keep_content, self._batch.keep_log_content)
