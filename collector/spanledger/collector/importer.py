"""Importing OTLP/JSON files."""

import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from spanledger.collector.errors import MAX_REQUEST_BYTES, Undecodable
from spanledger.collector.json_files import documents
from spanledger.collector.otlp_json import decode_json
from spanledger.ledger.dialects.reading import Batch
from spanledger.ledger.store.store import Store

SPANS_PER_COMMIT = 2_000
TEXTS_PER_COMMIT = 4_000

_OTHER_SIGNALS = ("resourceMetrics", "resourceLogs", "resourceProfiles")


@dataclass
class Importer:
    store: Store
    on_problem: Callable[[str], None]
    run_id: str | None = None
    keep_content: bool = True
    max_request_bytes: int = MAX_REQUEST_BYTES
    spans: int = 0
    problems: int = 0

    def read(self, name: str, source: io.BufferedReader) -> None:
        """All that can be read is kept, and the rest is reported by its line."""
        batch, line = Batch(self.keep_content), 0
        try:
            for document in documents(_as_text(source), self.max_request_bytes):
                line = document.line
                if problem := document.problem or self._add(batch, document.value):
                    self.report(f"{name}, line {line}: {problem}")
                if len(batch.facts) >= SPANS_PER_COMMIT or len(batch.texts) >= TEXTS_PER_COMMIT:
                    self._commit(batch)
                    batch = Batch(self.keep_content)
        except (OSError, EOFError, zlib.error, Undecodable) as error:
            self.report(f"{name}, after line {line}: {error}" if line else f"{name}: {error}")
        self._commit(batch)

    def _add(self, batch: Batch, document: Any) -> str | None:
        rejected, batch.rejection = batch.rejected, ""
        try:
            for request in _requests(document):
                batch.read(decode_json(request, self.run_id))
        except Undecodable as error:
            return str(error)
        return f"{batch.rejected - rejected} span(s) left out: {batch.rejection}." if batch.rejection else None

    def _commit(self, batch: Batch) -> None:
        self.store.append(batch)
        self.store.settler.catch_up(let_long_traces_rest=True)
        self.spans += batch.spans - batch.rejected

    def report(self, problem: str) -> None:
        self.problems += 1
        self.on_problem(problem)


def _as_text(source: io.BufferedReader) -> io.TextIOWrapper:
    head = source.peek(2)[:2]
    if head in (b"\xff\xfe", b"\xfe\xff"):
        raise Undecodable("it is UTF-16 text. Save it as UTF-8.")
    stream: Any = gzip.GzipFile(fileobj=source) if head == b"\x1f\x8b" else source
    return io.TextIOWrapper(stream, encoding="utf-8-sig", errors="replace")


def _requests(document: Any) -> Iterator[Any]:
    for item in document if isinstance(document, list) else [document]:
        request = item.get("result", item) if isinstance(item, dict) else item  # Jaeger's API wraps it
        if isinstance(request, dict) and request and "resourceSpans" not in request:
            if any(signal in request for signal in _OTHER_SIGNALS):
                continue  # the Collector's file exporter can write all signals to one file
            hint = " From Jaeger, download /api/v3/traces/<id>." if "data" in request else ""
            raise Undecodable(f"Not OTLP/JSON: it has no `resourceSpans`.{hint}")
        yield request
