"""A provider on 127.0.0.1 that sends given bytes on any path, and keeps the requests as they arrived."""

import base64
import json
import struct
import threading
import zlib
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

LONGEST_WAIT_S = 10


@dataclass
class Answer:
    chunks: Iterable[bytes | threading.Event]
    """At an event, the server waits until it is set."""
    content_type: str = "application/json"
    status: int = 200
    headers: dict = field(default_factory=dict)
    breaks_off: bool = False


class Request(NamedTuple):
    path: str
    headers: dict
    body: bytes


SILENCE = Answer(())
"""The request is read, and never answered."""
HANG_UP = Answer(())


def whole(body, status=200, **headers):
    return Answer([json.dumps(body).encode()], status=status, headers=headers)


def refusal(status):
    headers = {"retry-after-ms": "1", "x-amzn-ErrorType": "ThrottlingException"}
    error = {"type": "api_error", "code": status, "message": "scripted failure", "status": "UNAVAILABLE"}
    return whole({"type": "error", "error": error, "message": "scripted failure"}, status, **headers)


def events(bodies, *, done=False):
    def event(body):
        name = f"event: {body['type']}\n" if "type" in body else ""
        return f"{name}data: {json.dumps(body)}\n\n".encode()

    return Answer([*map(event, bodies), *[b"data: [DONE]\n\n"] * done], "text/event-stream")


def amazon_frames(named_bodies):
    def frame(name, body):
        kind = "exception" if name.endswith("Exception") else "event"
        fields = {":message-type": kind, f":{kind}-type": name, ":content-type": "application/json"}
        headers = b"".join(
            struct.pack(f"!B{len(key)}sBH{len(value)}s", len(key), key.encode(), 7, len(value), value.encode())
            for key, value in fields.items()
        )
        payload = json.dumps(body).encode()
        prelude = struct.pack("!II", 16 + len(headers) + len(payload), len(headers))
        message = prelude + struct.pack("!I", zlib.crc32(prelude)) + headers + payload
        return message + struct.pack("!I", zlib.crc32(message))

    return Answer([frame(*one) for one in named_bodies], "application/vnd.amazon.eventstream")


def amazon_chunks(bodies):
    """A model's own events, as InvokeModelWithResponseStream wraps them."""
    return amazon_frames(("chunk", {"bytes": base64.b64encode(json.dumps(body).encode()).decode()}) for body in bodies)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        wire = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        wire.requests.append(Request(self.path, dict(self.headers), body))
        answer = wire.answer_to(wire.requests[-1])
        self.close_connection = answer.breaks_off or answer is SILENCE or answer is HANG_UP
        if answer is SILENCE:
            wire.closed.wait(LONGEST_WAIT_S)
        elif answer is not HANG_UP:
            self._send(answer)

    do_GET = do_PUT = do_DELETE = do_POST

    def _send(self, answer):
        self.send_response(answer.status)
        for name, value in {"Content-Type": answer.content_type, **answer.headers}.items():
            self.send_header(name, value)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for chunk in answer.chunks:
            if isinstance(chunk, threading.Event):
                chunk.wait(LONGEST_WAIT_S)
            else:
                self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        if not answer.breaks_off:
            self.wfile.write(b"0\r\n\r\n")

    def handle(self):
        with suppress(ConnectionError):  # the client left mid-answer
            super().handle()

    def log_message(self, format, *args):
        pass


class Wire(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.pending, self.closed = [], deque(), threading.Event()

    def add(self, *answers):
        self.pending.extend(answers)

    def answer_to(self, request):
        return self.pending.popleft() if self.pending else refusal(400)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self.closed.set()
        self.shutdown()
        self.server_close()
