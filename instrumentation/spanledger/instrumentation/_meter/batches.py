"""Reading the answers of Batch APIs as they pass: a submission's id, statuses, and files that may hold results.

The ledger puts together what any processes have read, so this one's memory only serves budgets, saves work, and
tells a batch's file from a user's own.
"""

import re
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from typing import Any

import msgspec
from opentelemetry import context as otel_context

from spanledger.instrumentation._meter.answers import AnswerBuilder
from spanledger.instrumentation._meter.endpoint_table import AnswerFormat
from spanledger.instrumentation._meter.endpoints import ModelRequest
from spanledger.instrumentation._meter.other_producers import SurroundingSpans
from spanledger.instrumentation._scopes.open_calls import OpenCall
from spanledger.instrumentation._shared.runtime import keep_latest, runtime
from spanledger.instrumentation._shared.scope import current_scope
from spanledger.instrumentation._shared.span_attributes import without_none
from spanledger.ledger import attributes as names
from spanledger.ledger.accounting.calls.batches import call_of
from spanledger.ledger.dialects.payloads.batches import (
    Result,
    ResultReader,
    batch_in,
    batch_name,
    file_name,
    read_status,
    tells_of_an_error,
)
from spanledger.ledger.dialects.producers import meter
from spanledger.ledger.dialects.producers.batches import LINES_PER_SPAN, packed
from spanledger.ledger.dialects.values import first_of, mapping, mappings, parsed
from spanledger.ledger.facts import BatchLine, BatchNews

BATCH_FORMATS = (AnswerFormat.BATCH_STATUS, AnswerFormat.BATCH_RESULTS, AnswerFormat.FILE)

_MAX_BATCHES = 2_048
_MAX_RECORDED = 10_000
_MAX_STATUS_BYTES = 512 * 1024 * 1024  # Gemini's holds all the results, and the SDK keeps it whole too
_MAX_LINE_BYTES = 32 * 1024 * 1024
_MAX_HELD_LINES = 50_000
_LINES_TO_TELL_BY = 3
_START_BYTES = 64
_START_OF_RESULTS = re.compile(
    rb'[\s\xef\xbb\xbf]*\{\s*"(?:id|custom_id|key|request|response|result|error|status|metadata)"'
)


@dataclass
class _Submitted:
    """A batch that this process submitted in a block, whose budgets pay for each line once."""

    context: Context | None
    news: BatchNews
    paid: set[int] = field(default_factory=set)
    lock: threading.RLock = field(default_factory=threading.RLock)  # the garbage collector may end a download within it


_submitted: OrderedDict[int, _Submitted] = OrderedDict()
_recorded: OrderedDict[int, tuple[BatchNews, bool]] = OrderedDict()
"""The last status that was recorded of each ended batch. Every poll and list repeats it, at Gemini with all results."""
_batch_of_file: OrderedDict[int, int] = OrderedDict()


def forget_statuses() -> None:
    _recorded.clear()
    _batch_of_file.clear()


class BatchAnswer(AnswerBuilder):
    """Takes one answer's bytes, and records its news in spans of their own. It `is_over` if the file is no batch's."""

    def __init__(self, request: ModelRequest, around: SurroundingSpans) -> None:
        super().__init__()
        self._request, self._around, self._context = request, around, copy_context()
        self._buffer = bytearray()
        self._results = _Results(BatchNews((), provider=request.provider, host=request.host))
        self._is_results = request.answer is AnswerFormat.BATCH_RESULTS
        self._start_is_judged, self._doubtful_lines = False, 0
        self._attributes: dict[str, Any] = {}

    def sink_for(self, status: int, headers: Mapping[str, str]) -> Callable[[bytes], None]:
        own, news = self._request.work_id or "", self._results.news
        if self._request.answer is AnswerFormat.FILE:
            stated = _batch_of_file.get(file := file_name(own))
            batch = stated or batch_in(own) or batch_in(headers.get("content-disposition", ""))
            self._is_results, news.names = stated is not None, (batch, file) if batch else (file,)
        else:
            news.names = (batch_name(own),)
        self.is_over = status == 206  # a range of bytes, whose first and last lines are cut
        return self._feed_status if self._request.answer is AnswerFormat.BATCH_STATUS else self._feed_lines

    def _feed_status(self, data: bytes) -> None:
        if len(self._buffer) < _MAX_STATUS_BYTES:
            self._buffer += data

    def _feed_lines(self, data: bytes) -> None:
        if not (self._start_is_judged or self._is_results):
            start = bytes(self._buffer) + data[:_START_BYTES]
            self._start_is_judged = len(start) >= _START_BYTES
            self.is_over |= self._start_is_judged and not _START_OF_RESULTS.match(start)
        at = 0
        while not self.is_over:
            end = data.find(b"\n", at)
            room = _MAX_LINE_BYTES - len(self._buffer)
            self._buffer += data[at : min(len(data) if end < 0 else end, at + room)]
            if end < 0:
                break
            self._take_line()
            at = end + 1
        # Each report settles the whole batch again. They double in size, so that a slow reader costs no more.
        held = len(self._results.lines)
        if self._is_results and held and held >= min(self._results.billed - held, _MAX_HELD_LINES):
            self._record(self._results, is_whole=False)

    def finish(self, *, is_whole: bool) -> dict[str, Any]:
        """Returns the attributes by which the span of a submission names its batch."""
        if self._request.answer is AnswerFormat.BATCH_STATUS:
            self._take_statuses(mapping(_decoded(self._buffer)))
        elif not self.is_over:
            if is_whole or _decoded(self._buffer):
                self._take_line()
            if self._is_results and (is_whole or self._results.lines):
                self._record(self._results, is_whole=is_whole)
        self._buffer.clear()
        return self._attributes

    def _take_line(self) -> None:
        line, self._buffer, self._start_is_judged = self._buffer, bytearray(), True
        if line.strip():
            document = _decoded(line)
            result = self._results.add(document)
            if result and result.is_proof and result.provider in ("openai", self._request.provider):
                self._is_results = True
            elif not self._is_results and (result is None or result.line):
                self._doubtful_lines += 1
                is_plainly_other = not (result or document is None or tells_of_an_error(mapping(document)))
                self.is_over = is_plainly_other or self._doubtful_lines > _LINES_TO_TELL_BY

    def _take_statuses(self, body: Mapping[str, Any]) -> None:
        listed = mappings(first_of(body, ("data", "operations")))
        for news, inline in filter(None, map(read_status, listed or [body])):
            news.provider, news.host = self._request.provider, self._request.host
            self._note_in_task()
            if self._request.job:
                self._take_submission(news)
            for file in news.names[1:]:
                keep_latest(_batch_of_file, file, news.names[0], _MAX_RECORDED)
            if news.has_ended and _recorded.get(news.names[0]) != (state := (news, inline is None)):
                keep_latest(_recorded, news.names[0], state, _MAX_RECORDED)
                results = _Results(news)
                for document in inline or ():
                    results.add(document)
                self._record(results, is_whole=inline is not None, is_listed=bool(listed))

    def _note_in_task(self) -> None:
        """Empty news on the request's own span shows what a task did that only asked for a status."""
        if not self._attributes and self._context.copy().run(current_scope.get).task:
            self._attributes[meter.BATCH_NEWS] = packed(BatchNews(()))

    def _take_submission(self, news: BatchNews) -> None:
        news.model = news.model or self._request.model
        _recorded.pop(news.names[0], None)  # a mock may use an id again
        _submitted.pop(news.names[0], None)
        self._attributes[meter.BATCH_NEWS] = packed(BatchNews(news.names, (), news.provider, news.host, news.model))
        if not self._around.is_enclosed and self._context.copy().run(current_scope.get).budgets:
            keep_latest(_submitted, news.names[0], _Submitted(self._context, news), _MAX_BATCHES)

    def _record(self, results: "_Results", *, is_whole: bool, is_listed: bool = False) -> None:
        lines, results.lines, news = results.lines, [], results.news
        starts = range(0, len(lines), LINES_PER_SPAN)
        parts = [msgspec.structs.replace(news, lines=tuple(lines[at : at + LINES_PER_SPAN])) for at in starts]
        if is_whole:
            parts.append(BatchNews(news.names, billed=results.billed, free=results.free))
        for part in parts if lines else [*parts, news]:
            self._context.copy().run(self._record_span, part, is_listed)
        if submitted := _submitted.get(news.names[0]):
            _pay(submitted, lines, is_whole=is_whole, is_reported=self._around.is_enclosed)

    def _record_span(self, news: BatchNews, is_listed: bool) -> None:
        """A listed batch gets a trace of its own, or the ledger would have to settle all of them together."""
        attributes = {
            meter.OUTCOME: meter.AttemptOutcome.NO_CALL.value,
            meter.BATCH_NEWS: packed(news),
            names.PARENT_UNRECORDED: self._around.parent_is_elsewhere or None,
        }
        parent = otel_context.Context() if is_listed else None
        runtime.tracer_for(meter.SCOPE).start_span(
            "spanledger.batch", parent, attributes=without_none(attributes)
        ).end()


class _Results:
    """The results of one batch, as far as they have been read."""

    def __init__(self, news: BatchNews) -> None:
        self.news, self._reader, self._keys = news, ResultReader(), set[int]()
        self.lines: list[BatchLine] = []
        """The billed lines that have yet to be recorded."""
        self.free = 0

    @property
    def billed(self) -> int:
        return len(self._keys)

    def add(self, document: object) -> Result | None:
        """A line of no known form is billed without usage, unless it has failed."""
        result = self._reader.read(mapping(document))
        if result or tells_of_an_error(mapping(document)):
            line = result.line if result else None
        else:
            line = self._reader.billed_line({}, {})
        if line:
            self.lines.append(line)
            self._keys.add(line.key)
        else:
            self.free += 1
        return result


def _pay(submitted: _Submitted, lines: list[BatchLine], *, is_whole: bool, is_reported: bool) -> None:
    with submitted.lock:
        if context := submitted.context:
            for line in () if is_reported else lines:
                if line.key not in submitted.paid:
                    submitted.paid.add(line.key)
                    context.copy().run(OpenCall, is_read_later=True).close(
                        call_of(line, submitted.news, submitted.news.model)
                    )
        if is_whole:
            submitted.context, submitted.paid = None, set()


def _decoded(text: bytearray) -> Any:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):  # Python's decoder also takes NaN and half a surrogate pair
        return parsed(text.decode("utf-8-sig", errors="replace"))
