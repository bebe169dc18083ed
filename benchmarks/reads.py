"""How long the API takes to answer, in a ledger of one run and in one of twenty."""

import time
from collections.abc import Iterator
from statistics import median
from typing import Any

from benchmarks.figures import Figure, rounded
from benchmarks.large_ledger import LargeLedger
from benchmarks.loads import deliver
from benchmarks.totals import check_equal, check_spend, check_summary
from benchmarks.workspace import Workspace
from tests.support.load import Totals
from tests.support.server import Server

TARGET_MS = 30
LARGE_RUN_COUNT = 20
PAGE_SIZE = 100  # the API's default

_MAX_READS, _MIN_READS, _PATIENCE_S = 25, 3, 3


def measure(workspace: Workspace) -> Iterator[Figure]:
    load = workspace.standard_load
    with workspace.scratch() as folder, Server(folder / "ledger.db") as server:
        deliver(server, load)
        for name, ms, detail in everyday_reads(server, {load.run_id: load.totals}):
            yield Figure(name, ms, "ms", must=TARGET_MS, detail=detail)

    large = workspace.large_ledger
    with Server(large.path) as server:
        large.fill(server, LARGE_RUN_COUNT)
        among = f"among {large.totals.spans:,} spans"
        for name, ms, detail in everyday_reads(server, large.runs):
            yield Figure(f"{name}, {among}", ms, "ms", aim=TARGET_MS, detail=detail)
        for name, ms, detail in _reports(server, large):
            yield Figure(f"{name}, {among}", ms, "ms", detail=detail)


def everyday_reads(server: Server, runs: dict[str, Totals]) -> Iterator[tuple[str, float, str]]:
    """The name, median milliseconds and detail of each."""
    run_id = _middle_run(runs)
    totals = runs[run_id]

    summary, *timing = _timed(server, f"/api/runs/{run_id}/usage/summary")
    check_summary(summary, totals)
    yield f"summary of a run of {totals.traces:,} tasks", *timing

    page, *timing = _timed(server, f"/api/runs/{run_id}/usage")
    check_equal("rows with steps", sum(bool(row["steps"]) for row in page["items"]), min(PAGE_SIZE, totals.traces))
    yield "first page of its rows, with steps", *timing

    listed, *timing = _timed(server, "/api/runs")
    check_equal("runs", {run["run_id"] for run in listed["items"]}, set(runs))
    for run in listed["items"]:
        check_summary(run, runs[run["run_id"]])
    yield "list of runs", *timing


def _reports(server: Server, large: LargeLedger) -> Iterator[tuple[str, float, str]]:
    failures, *timing = _timed(server, "/api/failures")
    check_equal("failed tasks", failures["task_count"], large.failed_tasks)
    yield f"failure report of all runs, with {large.failed_tasks:,} failed tasks", *timing

    run_id = _middle_run(large.runs)
    tools, *timing = _timed(server, f"/api/runs/{run_id}/tools")
    check_equal("tool calls", sum(tool["call_count"] for tool in tools["items"]), large.runs[run_id].tool_calls)
    yield "tool report of one run", *timing

    for group in ("day", "model", "agent"):
        usage, *timing = _timed(server, f"/api/usage?group_by={group}")
        check_spend(usage["total"], large.totals)
        yield f"usage report of all runs, by {group}", *timing


def _middle_run(runs: dict[str, Totals]) -> str:
    """A scan from either end would find the first or the last run too easily."""
    return list(runs)[len(runs) // 2]


def _timed(server: Server, path: str) -> tuple[Any, float, str]:
    """The answer, the median milliseconds to its last byte, and a note of the first read, which no cache helps."""
    times: list[float] = []
    while len(times) < _MIN_READS or (len(times) < _MAX_READS and sum(times) < _PATIENCE_S):
        began = time.perf_counter()
        response = server.http.get(path).raise_for_status()
        times.append(time.perf_counter() - began)
    return response.json(), median(times) * 1000, f"the first took {rounded(times[0] * 1000)} ms"
