"""A server's CPU time for a span of the mixed load, side by side with that of an earlier release."""

import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.figures import ROUNDS, Figure, over_rounds
from benchmarks.loads import Load, deliver, load_of_kind, warm_up_load
from benchmarks.processes import cpu_seconds
from benchmarks.workspace import STANDARD_SPANS, Workspace
from tests.releases.freeze import install
from tests.support.server import Server

RELEASE = "31ccab8"


def measure(workspace: Workspace) -> Iterator[Figure]:
    load = load_of_kind("mixed", workspace.scaled(STANDARD_SPANS))
    released, current = install(RELEASE, workspace.folder / RELEASE), Path(sys.executable)
    costs: dict[Path, list[float]] = {released: [], current: []}
    for number in range(ROUNDS):
        # They take turns at going first, so that a drift in the machine's speed favours neither.
        for python in (current, released) if number % 2 else (released, current):
            costs[python].append(_microseconds_for_a_span(workspace, python, load))
    name = f"mixed load of {load.totals.spans:,} spans: CPU for a span"
    yield over_rounds(f"{name} in {RELEASE}", costs[released], "µs")
    yield over_rounds(f"{name} now", costs[current], "µs")
    ratios = [now / then for now, then in zip(costs[current], costs[released], strict=True)]
    yield over_rounds(f"{name} now, against {RELEASE}", ratios, "x", must=0.75, aim=0.5)


def _microseconds_for_a_span(workspace: Workspace, python: Path, load: Load) -> float:
    with workspace.scratch() as folder, Server(folder / "ledger.db", python=python) as server:
        deliver(server, warm_up_load())
        before = cpu_seconds(server.process.pid)
        deliver(server, load)
        return (cpu_seconds(server.process.pid) - before) / load.totals.spans * 1e6
