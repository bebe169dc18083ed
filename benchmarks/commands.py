"""`import`, `export`, `rebuild` and `prune` on ten times the data."""

import csv
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from benchmarks.figures import NEARLY_FLAT, Figure, rounded
from benchmarks.loads import SPANS_PER_TRACE, Load, portions, warm_up_load
from benchmarks.processes import CommandCost, run_command
from benchmarks.totals import added, check_equal, check_spend, check_summary
from benchmarks.workspace import Workspace
from spanledger.ledger import Ledger
from tests.support.load import Totals

SMALL_TRACES = 2_000

_RUN_ID = "commands"
_COUNTS = ("total_input_tokens", "total_output_tokens", "cached_input_tokens", "llm_step_count", "tool_call_count")


def measure(workspace: Workspace) -> Iterator[Figure]:
    traces = workspace.scaled(SMALL_TRACES)
    idle, small, large = (_costs(workspace, count) for count in (1, traces, 10 * traces))
    sizes = f"{10 * traces * SPANS_PER_TRACE:,} spans against {traces * SPANS_PER_TRACE:,}"
    for command in small:
        before, after = small[command], large[command]
        # Start-up is part of both times and shrinks their ratio, so it is shown beside them.
        times = f"{rounded(after.seconds)} s against {rounded(before.seconds)} s"
        times += f"; one trace takes {rounded(idle[command].seconds)} s"
        yield Figure(f"`{command}`: time for {sizes}", after.seconds / before.seconds, "x", must=15, detail=times)
        peaks = f"{rounded(after.peak_mb)} MB against {rounded(before.peak_mb)} MB"
        yield Figure(f"`{command}`: peak memory", after.peak_mb / before.peak_mb, "x", must=NEARLY_FLAT, detail=peaks)


def _costs(workspace: Workspace, traces: int) -> dict[str, CommandCost]:
    with workspace.scratch() as folder:
        database, spans_file, tasks_file = folder / "ledger.db", folder / "spans.jsonl", folder / "tasks.csv"
        bystander = warm_up_load()  # a second run, which `prune` has to leave alone
        _append_json_lines(spans_file, [bystander])
        totals = _append_json_lines(spans_file, portions(_RUN_ID, traces))
        both_runs = {bystander.run_id: bystander.totals, _RUN_ID: totals}

        costs = {"import": run_command("import", spans_file, "--db", database)}
        _check_runs(database, both_runs)
        costs["export"] = run_command("export", "--run", _RUN_ID, "--output", tasks_file, "--db", database)
        _check_exported(tasks_file, totals)
        costs["rebuild"] = run_command("rebuild", "--db", database)
        _check_runs(database, both_runs)
        costs["prune"] = run_command("prune", _RUN_ID, "--yes", "--db", database)
        _check_runs(database, {bystander.run_id: bystander.totals})
        return costs


def _check_runs(database: Path, expected: dict[str, Totals]) -> None:
    with Ledger(database) as ledger:
        runs = ledger.runs().items
    check_equal("runs", {run.run_id for run in runs}, set(expected))
    for run in runs:
        check_summary(run.model_dump(), expected[run.run_id])


def _check_exported(tasks_file: Path, totals: Totals) -> None:
    sums: Counter[str] = Counter()
    with tasks_file.open(encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file):
            sums.update({name: int(row[name]) for name in _COUNTS})
            sums.update(rows=1, nano_usd=round(float(row["estimated_cost_usd"]) * 1e9))
    check_equal("exported tasks", sums["rows"], totals.traces)
    check_spend({**sums, "estimated_cost_usd": sums["nano_usd"] / 1e9}, totals)


def _append_json_lines(path: Path, loads: Iterable[Load]) -> Totals:
    """One request a line, as the Collector's file exporter writes them."""
    written = []
    with path.open("a") as file:
        for load in loads:
            file.writelines(f"{json.dumps(_json_request(body))}\n" for body in load.bodies)
            written.append(load.totals)
    return added(written)


def _json_request(body: bytes) -> dict[str, Any]:
    """Protobuf's own JSON is far slower, and has ids in base64 where OTLP wants hex."""
    (resource_spans,) = ExportTraceServiceRequest.FromString(body).resource_spans
    (scope_spans,) = resource_spans.scope_spans
    scope = {"scope": {"name": scope_spans.scope.name}, "spans": [_json_span(span) for span in scope_spans.spans]}
    resource = {"attributes": _json_attributes(resource_spans.resource.attributes)}
    return {"resourceSpans": [{"resource": resource, "scopeSpans": [scope]}]}


def _json_span(span: Span) -> dict[str, Any]:
    return {
        "traceId": span.trace_id.hex(),
        "spanId": span.span_id.hex(),
        "parentSpanId": span.parent_span_id.hex(),
        "name": span.name,
        "kind": span.kind,
        "startTimeUnixNano": str(span.start_time_unix_nano),
        "endTimeUnixNano": str(span.end_time_unix_nano),
        "attributes": _json_attributes(span.attributes),
    }


def _json_attributes(attributes: Iterable[KeyValue]) -> list[dict[str, Any]]:
    return [
        {"key": pair.key, "value": {"intValue": str(pair.value.int_value)}}
        if pair.value.HasField("int_value")
        else {"key": pair.key, "value": {"stringValue": pair.value.string_value}}
        for pair in attributes
    ]
