"""What logs cost a server: ordinary ones against web spans, a fleet of coding agents, and one long conversation."""

import itertools
import random
import time
from collections.abc import Iterable, Iterator
from statistics import median
from typing import Any

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from benchmarks.figures import ROUNDS, Figure, over_rounds
from benchmarks.loads import deliver, summary_of, warm_up_load
from benchmarks.processes import cpu_seconds
from benchmarks.totals import check_equal
from benchmarks.workspace import STANDARD_SPANS, Workspace
from tests.support import load, logs
from tests.support.mixed_load import web_request
from tests.support.otlp import as_protobuf
from tests.support.server import Server

CALLS_PER_PROMPT = 10
CALLS_PER_CONVERSATION = 50
LONG_CONVERSATION_CALLS = 1_000


def measure(workspace: Workspace) -> Iterator[Figure]:
    count = workspace.scaled(STANDARD_SPANS)
    as_spans, as_logs = _web_traffic(count)
    rounds = [
        (_cpu_seconds(workspace, "traces", as_spans), _cpu_seconds(workspace, "logs", as_logs)) for _ in range(ROUNDS)
    ]
    yield over_rounds("CPU for an ordinary log record", [ours / count * 1e6 for _, ours in rounds], "µs")
    yield over_rounds("the same, against a web span", [ours / theirs for theirs, ours in rounds], "x", must=1)

    conversations = max(count // 10 // CALLS_PER_CONVERSATION, 1)
    records = (one for number in range(conversations) for one in _conversation(number, CALLS_PER_CONVERSATION))
    calls = conversations * CALLS_PER_CONVERSATION
    seconds = _cpu_seconds(workspace, "logs", _bodies(records), calls)
    yield Figure(f"CPU for one of Codex's calls and its tool, over {calls:,} calls", seconds / calls * 1e6, "µs")

    for length in (LONG_CONVERSATION_CALLS // 10, LONG_CONVERSATION_CALLS):
        yield Figure(f"one more call in a conversation of {length:,} calls", _next_call_ms(workspace, length), "ms")


def _web_traffic(count: int) -> tuple[list[bytes], list[bytes]]:
    """Returns requests of web spans, and of log records that have the same attributes and a line of text."""
    rng = random.Random(0)
    spans = (
        span for number in itertools.count() for *_, span in web_request(rng, (load.DEFAULT_START + number) * 10**9)
    )
    wanted, as_spans, as_logs = itertools.islice(spans, count), [], []
    while batch := list(itertools.islice(wanted, load.BATCH_SIZE)):
        records = [
            {
                "time_unix_nano": span.end_time_unix_nano,
                "trace_id": span.trace_id,
                "span_id": span.span_id,
                "attributes": span.attributes,
                "body": {"string_value": f"Finished {span.name} for order {rng.randrange(10**6)}"},
            }
            for span in batch
        ]
        as_spans.append(ExportTraceServiceRequest(resource_spans=[{"scope_spans": [{"spans": batch}]}]))
        as_logs.append(ExportLogsServiceRequest(resource_logs=[{"scope_logs": [{"log_records": records}]}]))
    return [one.SerializeToString() for one in as_spans], [one.SerializeToString() for one in as_logs]


def _conversation(number: int, calls: int, first: int = 0) -> Iterator[dict[str, Any]]:
    own = {"conversation.id": f"conversation-{number}"}
    for call in range(first, first + calls):
        at = call * 5_000 + number * 37
        if call % CALLS_PER_PROMPT == 0:
            yield logs.codex("user_prompt", at, own)
        yield from logs.codex_call(at + 10, (10_000 + call * 100 + number, 100), own)
        yield logs.codex("tool_result", at + 900, own | {"tool_name": "exec", "call_id": f"call-{number}-{call}"})


def _bodies(records: Iterable[dict[str, Any]]) -> list[bytes]:
    pieces, bodies = map(as_protobuf, records), []
    while batch := list(itertools.islice(pieces, load.BATCH_SIZE)):
        bodies.append(b"".join(batch))  # protobuf merges requests that follow each other
    return bodies


def _cpu_seconds(workspace: Workspace, signal: str, bodies: list[bytes], calls: int = 0) -> float:
    with workspace.scratch() as folder, Server(folder / "ledger.db") as server:
        deliver(server, warm_up_load())
        before = cpu_seconds(server.process.pid)
        load.send(f"{server.url}/v1/{signal}", bodies)
        if calls:
            check_equal("model calls", summary_of(server, "r")["llm_step_count"], calls)
        return cpu_seconds(server.process.pid) - before


def _next_call_ms(workspace: Workspace, length: int) -> float:
    """From sending one call's records until the summary has it."""
    with workspace.scratch() as folder, Server(folder / "ledger.db") as server:
        load.send(f"{server.url}/v1/logs", _bodies(_conversation(0, length)))
        summary_of(server, "r")
        times = []
        for calls in range(length, length + ROUNDS):
            bodies, began = _bodies(_conversation(0, 1, first=calls)), time.perf_counter()
            load.send(f"{server.url}/v1/logs", bodies)
            check_equal("model calls", summary_of(server, "r")["llm_step_count"], calls + 1)
            times.append(time.perf_counter() - began)
        return median(times) * 1e3
