"""The least that a receiver in Python does: take a request over HTTP, parse it and read every attribute.

It stores an indexed row for each span, with its counts and the text of its messages, and syncs before it answers.
"""

import socket
import sqlite3
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import uvicorn
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import KeyValue

from benchmarks.loads import Load
from benchmarks.processes import cpu_seconds
from benchmarks.totals import check_equal
from tests.support.load import send

_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
CREATE TABLE spans (
    trace_id BLOB, span_id BLOB, parent_id BLOB, name TEXT, started_ns INTEGER, ended_ns INTEGER,
    input_tokens INTEGER, output_tokens INTEGER, cached_tokens INTEGER, prompt TEXT, answer TEXT,
    PRIMARY KEY (trace_id, span_id)
);
"""


def floor_cpu_seconds(load: Load, database: Path) -> float:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1/traces"
        command = [sys.executable, "-m", __name__, database, str(listener.fileno())]
        server = subprocess.Popen(command, pass_fds=[listener.fileno()])
    try:
        send(url, [b""])  # It is answered once the server has started.
        before = cpu_seconds(server.pid)
        send(url, load.bodies)
        seconds = cpu_seconds(server.pid) - before
    finally:
        server.kill()
        server.wait()
    with closing(sqlite3.connect(database)) as connection:
        (stored,) = connection.execute("SELECT count(*), count(prompt), count(answer) FROM spans")
    calls = load.totals.llm_calls
    check_equal("the floor's spans, prompts and answers", stored, (load.totals.spans, calls, calls))
    return seconds


def _serve(database: str, listener: socket.socket) -> None:
    connection = sqlite3.connect(database)
    connection.executescript(_SCHEMA)

    async def app(_: Any, receive: Any, respond: Any) -> None:
        parts = [await receive()]
        while parts[-1].get("more_body"):
            parts.append(await receive())
        body = b"".join(part["body"] for part in parts)
        with connection:
            connection.executemany("INSERT INTO spans VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", _rows(body))
        await respond({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"0")]})
        await respond({"type": "http.response.body"})

    uvicorn.Server(uvicorn.Config(app, http="httptools", lifespan="off", log_level="warning")).run([listener])


def _rows(body: bytes) -> Iterator[tuple[Any, ...]]:
    for resource_spans in ExportTraceServiceRequest.FromString(body).resource_spans:
        _read(resource_spans.resource.attributes)
        for scope_spans in resource_spans.scope_spans:
            for span in scope_spans.spans:
                get = _read(span.attributes).get
                yield (
                    span.trace_id,
                    span.span_id,
                    span.parent_span_id,
                    span.name,
                    span.start_time_unix_nano,
                    span.end_time_unix_nano,
                    get("gen_ai.usage.input_tokens", get("llm.token_count.prompt")),
                    get("gen_ai.usage.output_tokens", get("llm.token_count.completion")),
                    get("gen_ai.usage.cache_read.input_tokens", get("llm.token_count.prompt_details.cache_read")),
                    get("gen_ai.input.messages", get("llm.input_messages.0.message.content")),
                    get("gen_ai.output.messages", get("llm.output_messages.0.message.content")),
                )


def _read(attributes: Iterable[KeyValue]) -> dict[str, Any]:
    return {pair.key: getattr(value := pair.value, value.WhichOneof("value")) for pair in attributes}


if __name__ == "__main__":
    _serve(sys.argv[1], socket.socket(fileno=int(sys.argv[2])))
