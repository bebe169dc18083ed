"""From a body's bytes to its JSON events, a piece at a time and in bounded memory.

A body may be compressed, and may hold one JSON document, lines of JSON, server-sent events or Amazon's frames.
"""

import json
import re
import zlib
from binascii import a2b_base64
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import msgspec

from spanledger.instrumentation._meter.answers import BULK_FIELDS, FIELD_AT_AN_END, AnswerBuilder
from spanledger.instrumentation._meter.endpoints import decode_fields
from spanledger.ledger.dialects.values import dig, parsed

Sink = Callable[[bytes], object]

_PIECE_BYTES = 256 * 1024
_MAX_DOCUMENT_BYTES = 8 * 1024 * 1024
_END_BYTES = 256 * 1024
_SMALL_BYTES = 16 * 1024

_END_OF_EVENT = re.compile(rb"\r?\n\r?\n")
_PRELUDE_BYTES, _CHECKSUM_BYTES = 12, 4
_EXCEPTION_TYPE = re.compile(rb":(?:exception-type|error-code)\x07\x00(.)(.*)", re.DOTALL)
_OPENING_EVENTS = 3  # always decoded, since they name the response and its model. Azure's first one does not


class BodyParser:
    """Passes a body's events to an `AnswerBuilder`. This base class ignores a body, as one that holds no figures."""

    def __init__(self, answer: AnswerBuilder) -> None:
        self._answer = answer

    def feed(self, data: bytes) -> None:
        pass

    def finish(self) -> None:
        """Take what is left when no more bytes will come, whether or not the body is whole."""


def parser_for(content_type: str, start: bytes, answer: AnswerBuilder, *, in_lines: bool = False) -> BodyParser:
    """The parser for a body. Servers that imitate a provider often mislabel an answer, so its first bytes decide."""
    if "amazon.eventstream" in content_type:
        return _AmazonFrameParser(answer)
    if in_lines:
        return _JsonLinesParser(answer)
    start = start[:64].removeprefix(b"\xef\xbb\xbf").lstrip()
    if start.startswith((b"{", b"[")):
        return _DocumentParser(answer)
    if "event-stream" in content_type or start.startswith((b"data:", b"event:", b":")):
        return _ServerSentEventParser(answer)
    return _DocumentParser(answer) if "json" in content_type else BodyParser(answer)


def decompressing(content_encoding: str, sink: Sink) -> Sink:
    """A sink that decompresses into `sink`. An unknown encoding passes as it is, as it does in the HTTP clients."""
    for encoding in content_encoding.lower().replace(",", " ").split():
        if encoding in ("gzip", "deflate"):
            sink = _inflating(sink)
        elif encoding == "zstd":
            writer: Any = SimpleNamespace(write=sink)
            sink = import_module("zstandard").ZstdDecompressor().stream_writer(writer, _PIECE_BYTES).write
        elif encoding == "br" and (library := next(filter(find_spec, ("brotli", "brotlicffi")), None)):
            sink = _through(import_module(library).Decompressor().process, sink)
    return sink


class _DocumentParser(BodyParser):
    def __init__(self, answer: AnswerBuilder) -> None:
        super().__init__(answer)
        self._pieces = _DocumentBuffer()

    def feed(self, data: bytes) -> None:
        self._pieces.add(data)

    def finish(self) -> None:
        taken = self._pieces.take()
        document = _decoded(taken, self._answer.bulk_fields) if isinstance(taken, bytes) else taken
        if isinstance(document, dict):
            self._answer.take_whole(document, is_intact=isinstance(taken, bytes))
            self._answer.text.add_whole(document)
        elif isinstance(document, list):  # Gemini streams so unless asked for events
            for event in document:
                self._answer.take_event(event)
            self._answer.text.add_decoded(document)


class _StreamParser(BodyParser):
    """The base for streams. Most events hold only text, which a search can tell, and those are not decoded here."""

    def __init__(self, answer: AnswerBuilder) -> None:
        super().__init__(answer)
        answer.is_stream = True
        self._opening = _OPENING_EVENTS


class _ServerSentEventParser(_StreamParser):
    def __init__(self, answer: AnswerBuilder) -> None:
        super().__init__(answer)
        self._unfinished = _DocumentBuffer()
        self._last_bytes = b""
        self._running_total = b""
        """The latest events that hold Gemini's usage, which it repeats in each.

        They matter only if the stream is cut.
        """

    def feed(self, data: bytes) -> None:
        if self._unfinished.size:
            found = _END_OF_EVENT.search(self._last_bytes + data)
            end = found.end() - len(self._last_bytes) if found else len(data)
            self._keep(data[:end])
            if not found:
                return
            self._take_unfinished()
            data = data[end:]
        if not data.endswith((b"\n\n", b"\n\r\n")):
            end = max(
                data.rfind(b"\n\n") + 2 if b"\n\n" in data else 0, data.rfind(b"\n\r\n") + 3 if b"\n\r\n" in data else 0
            )
            self._keep(data[end:])
            data = data[:end]
        self._take_events(data)

    def finish(self) -> None:
        self._take_unfinished()
        if self._running_total:
            self._decode(_END_OF_EVENT.split(self._running_total.rstrip())[-1])

    def _keep(self, data: bytes) -> None:
        self._last_bytes = ((self._last_bytes if self._unfinished.size else b"") + data[-3:])[-3:]
        self._unfinished.add(data)

    def _take_unfinished(self) -> None:
        if isinstance(taken := self._unfinished.take(), bytes):
            self._take_events(taken)
        else:
            self._answer.take_oversized_event(taken)

    def _take_events(self, events: bytes) -> None:
        self._answer.text.add_events(events)
        if not (self._opening or self._answer.may_matter(events)):
            if b'"usageMetadata"' in events:
                self._running_total = events
            return
        for event in _END_OF_EVENT.split(events):
            if b"data:" in event and (self._opening or self._answer.may_matter(event) or b'"usageMetadata"' in event):
                self._opening, self._running_total = max(self._opening - 1, 0), b""
                self._decode(event)

    def _decode(self, event: bytes) -> None:
        lines = [line[5:] for line in event.removeprefix(b"\xef\xbb\xbf").splitlines() if line.startswith(b"data:")]
        if len(lines) > 1 and (whole := _decoded(b"\n".join(lines))) is not None:
            self._answer.take_event(whole)
            return
        for line in lines:  # some servers leave out the blank line between events
            if line.strip() == b"[DONE]":
                self._answer.is_finished = self._answer.is_over = True
            else:
                self._answer.take_event(_decoded(line))


class _JsonLinesParser(_StreamParser):
    """Ollama's streams, in which only the last line has figures."""

    def __init__(self, answer: AnswerBuilder) -> None:
        super().__init__(answer)
        self._line = _DocumentBuffer()

    def feed(self, data: bytes) -> None:
        *ends, rest = data.split(b"\n")
        for end in ends:
            self._line.add(end)
            self.finish()
        self._line.add(rest)

    def finish(self) -> None:
        if not isinstance(line := self._line.take(), bytes):
            self._answer.take_oversized_event(line)
        elif line:
            self._answer.text.add_document(line)
            if self._opening or self._answer.may_matter(line):
                self._opening = 0
                self._answer.take_event(_decoded(line))


class _AmazonFrameParser(_StreamParser):
    def __init__(self, answer: AnswerBuilder) -> None:
        super().__init__(answer)
        self._buffer = bytearray()

    def feed(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _PRELUDE_BYTES:
            size, payload_start = int.from_bytes(buffer[:4]), _PRELUDE_BYTES + int.from_bytes(buffer[4:8])
            if not payload_start + _CHECKSUM_BYTES <= size <= 4 * _MAX_DOCUMENT_BYTES:
                raise ValueError("not a frame of an event stream")
            if len(buffer) < size:
                return
            frame = bytes(buffer[:size])
            del buffer[:size]
            self._take_frame(frame[_PRELUDE_BYTES:payload_start], frame[payload_start:-_CHECKSUM_BYTES])

    def _take_frame(self, headers: bytes, payload: bytes) -> None:
        if failure := _EXCEPTION_TYPE.search(headers):
            self._answer.take_event({"error": {"type": failure[2][: failure[1][0]].decode(errors="replace")}})
            return
        if b"\x05chunk" in headers:  # the model's own event, wrapped
            wrapped: Any = dig(_decoded(payload), "bytes")
            payload = a2b_base64(wrapped) if isinstance(wrapped, str) else b""
        self._answer.text.add_document(payload)
        if self._opening or self._answer.may_matter(payload):
            self._opening = max(self._opening - 1, 0)
            self._answer.take_event(_decoded(payload))


class _DocumentBuffer:
    """One JSON document that arrives in pieces: a whole answer, or an event of a stream.

    Beyond the limit only its two ends are kept. Pictures and vectors fill the middle, and usage is at an end.
    """

    __slots__ = ("_head", "_pieces", "size")

    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self._head: bytes | None = None
        self.size = 0

    def add(self, data: bytes) -> None:
        self._pieces.append(data)
        self.size += len(data)
        if self.size > (_MAX_DOCUMENT_BYTES if self._head is None else 4 * _END_BYTES):
            self._head = self._head or _first_bytes(self._pieces)
            tail = _last_bytes(self._pieces)
            self._pieces, self.size = [tail], len(tail)

    def take(self) -> bytes | dict[str, Any]:
        """The document, or the fields that were found at its ends."""
        pieces, head = self._pieces, self._head
        self._pieces, self._head, self.size = [], None, 0
        whole = b"".join(pieces)
        return whole if head is None else _fields_in(head) | _fields_in(whole)


def _first_bytes(pieces: list[bytes]) -> bytes:
    kept = bytearray()
    for piece in pieces:
        kept += piece[: _END_BYTES - len(kept)]
    return bytes(kept)


def _last_bytes(pieces: list[bytes]) -> bytes:
    kept, missing = [], _END_BYTES
    while pieces and missing > 0:
        kept.append(pieces.pop()[-missing:])
        missing -= len(kept[-1])
    return b"".join(reversed(kept))


def _fields_in(end: bytes) -> dict[str, Any]:
    """The known fields in one end of a document. Quotes within a text are escaped, so no text can pass for a field."""
    text, fields = end.decode(errors="replace"), dict[str, Any]()
    decoder, read_until = json.JSONDecoder(), 0
    for found in FIELD_AT_AN_END.finditer(text):
        name = found[1]
        is_an_items_id = name == "id" and read_until > 0
        if found.start() >= read_until and not is_an_items_id:
            with suppress(ValueError, RecursionError):
                value, read_until = decoder.raw_decode(text, found.end())
                fields[name] = value
    return fields


def _decoded(document: bytes, bulk_fields: tuple[str, ...] = BULK_FIELDS) -> Any:
    """The document's value, or None if it is not JSON. Vectors and pictures are skipped, which saves much time."""
    with suppress(ValueError, RecursionError):
        if len(document) <= _SMALL_BYTES:
            return msgspec.json.decode(document)
        fields = decode_fields(document)
        return {
            name: _placeholder(raw) if name in bulk_fields else msgspec.json.decode(raw) for name, raw in fields.items()
        }
    return parsed(document.decode("utf-8-sig", errors="replace"))


def _placeholder(raw: msgspec.Raw) -> list[None] | None:
    """What stands for a skipped value. A list keeps its length, by which images are counted."""
    is_list = bytes(memoryview(raw)[:1]) == b"["
    return [None] * len(msgspec.json.decode(raw, type=list[msgspec.Raw])) if is_list else None


def _through(decompress: Callable[[bytes], bytes], sink: Sink) -> Sink:
    return lambda data: sink(decompress(data))


def _inflating(sink: Sink) -> Sink:
    either_header = zlib.MAX_WBITS | 32
    inflater = zlib.decompressobj(either_header)

    def feed(data: bytes) -> None:
        nonlocal inflater
        while data:
            while piece := inflater.decompress(data, _PIECE_BYTES):
                sink(piece)
                if inflater.eof:
                    break
                data = inflater.unconsumed_tail
            data = inflater.unused_data
            if inflater.eof:  # a proxy may compress each event by itself
                inflater = zlib.decompressobj(either_header)

    return feed
