"""Senders that misbehave, each bounded in count and time. They talk only to a `Server` of the tests' own.

`offending(server)` runs them all at once. Nothing that they send is stored, so other senders' totals stay exact.
"""

import gzip
import socket
import struct
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache

import cramjam
import h2.config
import h2.connection
import h2.events
import psutil
from sqlalchemy import select
from websockets.sync.client import connect

from spanledger.collector.signals import TRACES
from spanledger.ledger.store.db.schema import fact_chunks, traces
from tests.support.spans import agent, chat, task

PROTOBUF, JSON = "application/x-protobuf", "application/json"
PATIENCE_S = 90

COMPRESSORS = {
    "gzip": lambda body: gzip.compress(body, 1),
    "deflate": lambda body: zlib.compress(body, 1),
    "zlib": lambda body: zlib.compress(body, 1),
    "zstd": lambda body: bytes(cramjam.zstd.compress(body)),
    "snappy": lambda body: bytes(cramjam.snappy.compress_raw(body)),
    "x-snappy-framed": lambda body: bytes(cramjam.snappy.compress(body)),
    "lz4": lambda body: bytes(cramjam.lz4.compress(body)),
}


def _field(number, content):
    size, length = len(content), b""
    while size > 127:
        size, length = size >> 7, length + bytes([size & 127 | 128])
    return bytes([number << 3 | 2]) + length + bytes([size]) + content


def _request(spans=b"", resource=b"", scopes=b""):
    return _field(1, _field(1, resource) + (scopes or _field(2, spans)))


def _span(content):
    return _request(_field(2, content))


def _text(key, value):
    return _field(1, key) + _field(2, _field(1, value))


def _json_spans(spans):
    return b'{"resourceSpans":[{"scopeSpans":[{"spans":[%s]}]}]}' % spans.removesuffix(b",")


def _tags(count):
    return b"".join(_field(1, _text(b"spanledger.tag.%d" % n, b"x" * 500)) for n in range(count))


_EMPTY_SPAN, _MILLION = _field(2, b""), 10**6

# Each is under the limit of 64 MiB, and would become gigabytes: its type, how to make it, and the limit that it meets.
OVERSIZED = {
    "spans": (PROTOBUF, lambda: _request(_EMPTY_SPAN * 4 * _MILLION), "100,000 spans"),
    "yet more spans": (PROTOBUF, lambda: _request(_EMPTY_SPAN * 30 * _MILLION), "100,000 spans"),
    "resources": (PROTOBUF, lambda: _field(1, b"") * 30 * _MILLION, "resources and scopes"),
    "scopes": (PROTOBUF, lambda: _request(scopes=_field(2, b"") * 30 * _MILLION), "resources and scopes"),
    "attributes": (PROTOBUF, lambda: _span(_field(9, b"") * 30 * _MILLION), "fields"),
    "resource attributes": (PROTOBUF, lambda: _request(_EMPTY_SPAN, _field(1, b"") * 30 * _MILLION), "fields"),
    "array items": (
        PROTOBUF,
        lambda: _span(_field(9, _field(2, _field(5, _field(1, b"") * 30 * _MILLION)))),
        "fields",
    ),
    "events": (PROTOBUF, lambda: _span(_field(11, b"") * 30 * _MILLION), "events and links"),
    "fewer links": (PROTOBUF, lambda: _span(_field(13, b"") * 3 * _MILLION), "events and links"),
    "messages in a text": (
        PROTOBUF,
        lambda: _span(_field(9, _text(b"gen_ai.input.messages", b"[%s{}]" % (b"{}," * 20 * _MILLION)))),
        "brackets",
    ),
    "tags for each span": (PROTOBUF, lambda: _request(_EMPTY_SPAN * 90_000, _tags(100)), "resource attributes"),
    "a resource for each scope": (
        PROTOBUF,
        lambda: _request(resource=_field(1, _text(b"k", b"x" * _MILLION)), scopes=_field(2, _EMPTY_SPAN) * 90_000),
        "resource attributes",
    ),
    "JSON spans": (JSON, lambda: _json_spans(b"{}," * 4 * _MILLION), "brackets"),
    "fewer JSON spans": (JSON, lambda: _json_spans(b'{"name":"chat"},' * 1_900_000), "100,000 spans"),
    "JSON events": (JSON, lambda: _json_spans(b'{"events":[%s{}]}' % (b"{}," * _MILLION)), "events and links"),
    "JSON texts": (JSON, lambda: _json_spans(b'"ab",' * 12 * _MILLION), "fields"),
}


@cache
def oversized(name):
    """The body, in gzip."""
    return COMPRESSORS["gzip"](OVERSIZED[name][1]())


@cache
def bomb(encoding, mib=100):
    """Zeros beyond the size limit."""
    return COMPRESSORS[encoding](bytes(mib * 2**20))


def post(server, body, kind=PROTOBUF, encoding="gzip", token=None):
    headers = {"Content-Type": kind, "Content-Encoding": encoding, "Authorization": f"Bearer {token or '-'}"}
    return server.http.post("/v1/traces", content=body, headers=headers)


def connect_to(address):
    host, _, port = address.removeprefix("http://").rpartition(":")
    return socket.create_connection((host, int(port)), timeout=PATIENCE_S)


def stalled_http(server, *, sent=10, declared=None, token=None, path="/v1/traces"):
    """A socket that has sent a part of a body. With `sent=None` it stops within the headers."""
    connection = connect_to(server.url)
    head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: {PROTOBUF}\r\nAuthorization: Bearer {token}\r\n"
    if sent is None:
        connection.sendall(head.encode())
    else:
        connection.sendall(f"{head}Content-Length: {declared or sent + 1}\r\n\r\n".encode() + bytes(sent))
    return connection


class BareGrpc:
    """A gRPC client that can stop half-way, and can name any compression."""

    def __init__(self, server):
        self._socket = connect_to(server.grpc_address)
        self._h2 = h2.connection.H2Connection(h2.config.H2Configuration(header_encoding="ascii"))
        self._h2.initiate_connection()
        self._answers, self._ended = {}, set()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._socket.close()

    def begin(self, message, *, declared=None, encoding="identity", token=None, method=TRACES.grpc_method):
        """Sends `message` as the beginning of one of `declared` bytes, or no data if it is None. Returns the stream."""
        stream = self._h2.get_next_available_stream_id()
        headers = {":method": "POST", ":scheme": "http", ":authority": "127.0.0.1", ":path": method, "te": "trailers"}
        headers |= {"content-type": "application/grpc", "grpc-encoding": encoding, "authorization": f"Bearer {token}"}
        self._h2.send_headers(stream, headers.items())
        if message is not None:
            self.send(stream, struct.pack(">?I", encoding != "identity", declared or len(message)) + message)
        self._socket.sendall(self._h2.data_to_send())
        return stream

    def send(self, stream, data):
        data = memoryview(data)
        while data and stream not in self._ended:
            if room := min(self._h2.local_flow_control_window(stream), self._h2.max_outbound_frame_size):
                self._h2.send_data(stream, bytes(data[:room]))
                self._socket.sendall(self._h2.data_to_send())
                data = data[room:]
            else:
                self._receive()

    def finish(self, stream):
        if stream not in self._ended:
            self._h2.end_stream(stream)
            self._socket.sendall(self._h2.data_to_send())
        return self.status(stream)

    def status(self, stream):
        """Waits for the end of the call, and returns its code and message."""
        while stream not in self._ended:
            self._receive()
        return int(self._answers[stream]["grpc-status"]), self._answers[stream].get("grpc-message", "")

    def export(self, message, **options):
        return self.finish(self.begin(message, **options))

    def _receive(self):
        data = self._socket.recv(1 << 16)
        assert data, "the server has closed the connection"
        for event in self._h2.receive_data(data):
            if isinstance(event, h2.events.ResponseReceived | h2.events.TrailersReceived):
                self._answers.setdefault(event.stream_id, {}).update(event.headers)
            elif isinstance(event, h2.events.StreamEnded):
                self._ended.add(event.stream_id)
        self._socket.sendall(self._h2.data_to_send())


@contextmanager
def stalled_senders(server, *, token=None, each=8, large_mib=60):
    """On both transports: some stop in their headers, some after a few bytes, and three late in a large body."""
    large = large_mib * 2**20
    with ExitStack() as stack:
        for sent in [None] * each + [10] * each + [large] * 3:
            stack.enter_context(stalled_http(server, sent=sent, token=token))
        for message, given in [(None, None)] * each + [(b"x", token)] * each + [(bytes(large), token)] * 3:
            stack.enter_context(BareGrpc(server)).begin(message, declared=large + 1, token=given)
        yield


@contextmanager
def idle_websockets(server, count=300, *, token=None):
    with ExitStack() as stack:
        address = f"ws{server.url[4:]}/api/sessions/idle-%d/rounds?token={token}"
        clients = [stack.enter_context(connect(address % n, proxy=None, ping_interval=None)) for n in range(count)]
        yield clients


def costly_shapes(calls):
    """Valid spans, by the name of their shape, whose cost could grow faster than their number."""
    times = range(0, calls * 100, 100)
    turns = [task(start=at, end=at + 50, session="keyed") for at in times]
    key, conversation = {"spanledger.metric_key": "k"}, agent(None, 0, calls * 100)
    return {
        "one response id": [chat(None, at, at + 50, (100 + at, 10), id="chatcmpl-0") for at in times],
        "one response id and equal counts": [chat(None, at, at + 50, id="chatcmpl-1") for at in times],
        "one metric key": [span for one in turns for span in (chat(one, one.start, one.end, more=key), one)],
        "one conversation": [
            *(chat(conversation, at, at + 50, more={"gen_ai.conversation.id": "long"}) for at in times),
            conversation,
        ],
        "long calls": [chat(None, at, at + 3 * 3_600_000, (100 + at, 11), id=f"long-{at}") for at in times],
    }


def damage(store, trace_id):
    """Spoils a trace's stored spans, as a failing disk might. Returns what mends them."""
    key = select(traces.c.id).where(traces.c.trace_id == bytes.fromhex(trace_id)).scalar_subquery()

    def store_body(body):
        with store.database.writing() as connection:
            connection.execute(fact_chunks.update().where(fact_chunks.c.trace == key).values(body=body))

    with store.database.reading() as connection:
        whole = connection.scalars(select(fact_chunks.c.body).where(fact_chunks.c.trace == key)).one()
    store_body(whole[:-12] + bytes([whole[-12] ^ 1]) + whole[-11:])
    return lambda: store_body(whole)


@dataclass
class Report:
    refusals: list = field(default_factory=list)
    """The HTTP status of each oversized request."""


@contextmanager
def offending(server, *, token=None, websockets=300, rounds=1):
    """Stalled senders and idle WebSockets stay for the block. Every oversized and compressed body is sent meanwhile."""
    bodies = [(oversized(name), kind, "gzip") for name, (kind, _, _) in OVERSIZED.items()]
    bodies += [(bomb(encoding), PROTOBUF, encoding) for encoding in COMPRESSORS]
    report = Report()

    def send_all():
        report.refusals += [post(server, *body, token=token).status_code for body in bodies * rounds]

    with stalled_senders(server, token=token), idle_websockets(server, websockets, token=token):  # noqa: SIM117
        with ThreadPoolExecutor(1) as pool:
            sender = pool.submit(send_all)
            yield report
            sender.result()


@dataclass
class Cost:
    cpu_s: float = 0.0
    peak_mb: float = 0.0


@contextmanager
def measured(process, *, cap_mb=1500):
    """A child process's CPU time and peak memory during the block. Beyond `cap_mb` it is killed."""
    watched, cost, done = psutil.Process(process.pid), Cost(), threading.Event()
    cpu_before = sum(watched.cpu_times()[:2])

    def watch():
        with suppress(psutil.Error):
            while True:
                cost.cpu_s = sum(watched.cpu_times()[:2]) - cpu_before
                cost.peak_mb = max(cost.peak_mb, watched.memory_info().rss / 1e6)
                if cost.peak_mb > cap_mb:
                    process.kill()
                if done.is_set():
                    return
                time.sleep(0.01)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield cost
    finally:
        done.set()
        watcher.join()
