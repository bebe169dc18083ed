"""Turning spans into facts. A span passes through the stages once, in this order:

1. `keys`      sorts its attributes, once the registry has chosen its producer's reader
2. `calls`     reads its role, and its model call or tool call
3. `failures`  reads its error
4. `labels`    reads where it belongs
5. `signs`     notes usage that nothing above has read
6. `texts`     keeps its messages, or only their sizes

A log record takes the same way, once `records` has made a span of it.
"""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field

from spanledger.ledger import attributes as names
from spanledger.ledger.dialects.producers.conventions import Reader
from spanledger.ledger.dialects.producers.registry import reader_for
from spanledger.ledger.dialects.stages.calls import read_call
from spanledger.ledger.dialects.stages.failures import read_failure
from spanledger.ledger.dialects.stages.keys import profile_of
from spanledger.ledger.dialects.stages.labels import NoIdentity, read_labels
from spanledger.ledger.dialects.stages.records import finish_record, prepare_record
from spanledger.ledger.dialects.stages.signs import find_signs
from spanledger.ledger.dialects.stages.texts import TextKeeper, Texts
from spanledger.ledger.dialects.values import NumberReader
from spanledger.ledger.facts import Fact, Labels, Marker
from spanledger.ledger.spans import SpanData
from spanledger.ledger.text import hex_digest, label

logger = logging.getLogger("spanledger")

LATEST_TIME_NS = 2**63 - 1
MAX_LINKS = 4

_NO_TRACE, _NO_SPAN = bytes(16), bytes(8)


@dataclass
class Batch:
    """The facts and message texts that one commit stores."""

    keep_content: bool = True
    keep_log_content: bool = False
    """Whether the text in log records is kept too, which some agents send unasked."""
    facts: list[Fact] = field(default_factory=list)
    texts: Texts = field(default_factory=dict)
    spans: int = 0
    """The spans and log records that were read, without those that the ledger has no use for."""
    anomalies: int = 0
    without_identity: int = 0
    rejected: int = 0
    rejection: str = ""
    """Why the first unusable span was rejected."""

    def __post_init__(self) -> None:
        self._span_texts = TextKeeper(self.texts, keep_content=self.keep_content)

    def read(self, spans: Iterable[SpanData]) -> "Batch":
        spans = list(spans)
        records = [span for span in spans if span.record]
        if records:
            self._read_records(records)
            spans = [span for span in spans if not span.record]
        self._span_texts.see(spans)
        for span in spans:
            try:
                if not (reader := reader_for(span.origin, span.attributes)).is_noise(span):
                    self._add(_fact_of(span, reader, self._span_texts))
            except Exception as error:  # one span must never cost the others
                self._fail(span, error)
        return self

    def _read_records(self, records: list[SpanData]) -> None:
        wanted = []
        for record in records:
            try:
                wanted += [(record, reader)] if (reader := prepare_record(record)) else []
            except Exception as error:
                self._fail(record, error)
        # A keeper holds on to what it has seen, and one record can have a whole conversation in it.
        texts = TextKeeper(self.texts, keep_content=self.keep_content and self.keep_log_content)
        texts.see(record for record, _ in wanted)
        for record, reader in wanted:
            try:
                if finish_record(fact := _fact_of(record, reader, texts), record):
                    self._add(fact)
            except Exception as error:
                self._fail(record, error)

    def _add(self, fact: Fact) -> None:
        self.spans += 1
        self.facts.append(fact)
        self.anomalies += fact.anomalies

    def _fail(self, span: SpanData, error: Exception) -> None:
        self.spans += 1
        if isinstance(error, NoIdentity):
            self.without_identity += 1
            self._reject(span, str(error))
        else:
            logger.error("Could not read span %s", span.span_id.hex(), exc_info=error)
            self._reject(span, f"span {span.span_id.hex()} could not be read: {type(error).__name__}")

    def _reject(self, span: SpanData, reason: str) -> None:
        """Records a gap in the span's run or trace. The gap's ids come from the span, so a resend adds no other."""
        self.rejected += 1
        self.rejection = self.rejection or reason
        if names.MARKER in span.attributes:
            return
        run_id = label(span.attributes.get(names.RUN_ID)) or span.origin.run_id
        has_trace = len(span.trace_id) == 16 and span.trace_id != _NO_TRACE
        if run_id or span.origin.filed_run_id or has_trace:
            identity = (span.trace_id, span.span_id, span.name, span.start_ns, span.end_ns, run_id)
            made_up = bytes.fromhex(hex_digest(repr(identity)))
            at = min(max(span.start_ns, 0), LATEST_TIME_NS)
            labels = Labels(run_id, label(span.attributes.get(names.TASK_ID)))
            trace_id = span.trace_id if has_trace else made_up
            marker = Marker("dropped", dropped_spans=1)
            self.facts.append(
                Fact(trace_id, made_up[:8], b"", at, at, span.origin, "marker", labels=labels, marker=marker)
            )


def _fact_of(span: SpanData, reader: Reader, texts: TextKeeper) -> Fact:
    fact = _bare_fact(span)
    keys = profile_of(reader, span.attributes)
    if not keys.is_blank or span.failed or span.events or span.dropped_attributes:
        numbers, failed = NumberReader(), reader.failed(span)
        content = read_call(fact, reader, span, keys, numbers, failed=failed)
        if failed:
            read_failure(fact, reader, span)
        read_labels(fact, reader, span, keys, numbers)
        if fact.role not in ("model", "marker"):
            find_signs(fact, reader, span, keys)
        texts.keep(fact, span, content)
        fact.anomalies += numbers.anomalies
    return fact


def _bare_fact(span: SpanData) -> Fact:
    """Returns a fact with the span's ids, times and links, which need no reader."""
    if len(span.trace_id) != 16 or len(span.span_id) != 8 or span.trace_id == _NO_TRACE or span.span_id == _NO_SPAN:
        raise NoIdentity("a span needs a trace id of 16 bytes and a span id of 8, neither all zeros")
    parent_id = b"" if span.parent_id == _NO_SPAN else span.parent_id
    fact = Fact(span.trace_id, span.span_id, parent_id, span.start_ns, span.end_ns, span.origin)
    fact.parent_is_elsewhere = span.parent_is_remote
    if not 0 < span.start_ns <= span.end_ns <= LATEST_TIME_NS:
        fact.anomalies = 1
        times = (time for time in (span.start_ns, span.end_ns) if 0 < time <= LATEST_TIME_NS)
        fact.start_ns = fact.end_ns = next(times, 0)
    if span.links:
        others = {trace_id for trace_id, _ in span.links if trace_id != span.trace_id and len(trace_id) == 16}
        fact.linked_traces = tuple(sorted(others)[:MAX_LINKS])
    return fact
