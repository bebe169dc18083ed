"""What receiving costs a server on SQLite: CPU against the floor, memory and disk."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmarks.figures import FLAT, Figure, rounded
from benchmarks.floor import floor_cpu_seconds
from benchmarks.loads import Load, deliver
from benchmarks.processes import cpu_seconds, peak_mb
from benchmarks.workspace import Workspace
from tests.support.server import Server

ROUNDS = 3


@dataclass(frozen=True)
class _Round:
    floor_cpu_s: float
    cpu_s: float
    wall_s: float
    peak_mb: float
    disk_bytes: int


def measure(workspace: Workspace) -> Iterator[Figure]:
    load = workspace.standard_load
    spans = load.totals.spans
    rounds = [_round(workspace, load) for _ in range(ROUNDS)]
    floor, cpu = median(one.floor_cpu_s for one in rounds), median(one.cpu_s for one in rounds)
    peak = max(one.peak_mb for one in rounds)
    yield Figure(
        f"server CPU for {spans:,} spans, until the summary is right, against the floor",
        cpu / floor,
        "x",
        must=4,
        aim=2,
        detail=f"{rounded(cpu)} s against {rounded(floor)} s",
    )
    yield Figure("throughput, with one sender", spans / median(one.wall_s for one in rounds), "spans/s")
    yield Figure("peak server memory", peak, "MB", must=250)
    yield Figure("disk for a span, with side files", max(one.disk_bytes for one in rounds) / spans, "bytes", must=1000)

    large = workspace.large_ledger
    with Server(large.path) as server:
        cpu_before = cpu_seconds(server.process.pid)
        large.fill(server, run_count=10)
        large_cpu, large_peak = cpu_seconds(server.process.pid) - cpu_before, peak_mb(server.process.pid)
    name = f"at {large.totals.spans:,} spans, against {spans:,}"
    yield Figure(f"peak server memory {name}", large_peak / peak, "x", aim=FLAT, detail=f"{rounded(large_peak)} MB")
    yield Figure(f"server CPU {name}", large_cpu / cpu, "x", detail=f"{rounded(large_cpu)} s")


def _round(workspace: Workspace, load: Load) -> _Round:
    """The floor and the server take turns, so that both meet the machine in the same state."""
    with workspace.scratch() as folder:
        floor = floor_cpu_seconds(load, folder / "floor.db")
        with Server(folder / "ledger.db") as server:
            pid = server.process.pid
            cpu_before = cpu_seconds(pid)
            wall = deliver(server, load)
            return _Round(floor, cpu_seconds(pid) - cpu_before, wall, peak_mb(pid), _disk_bytes(folder / "ledger.db"))


def _disk_bytes(database: Path) -> int:
    """To be asked while the server runs, since closing the database removes -wal and -shm."""
    return sum(file.stat().st_size for file in database.parent.glob(f"{database.name}*"))
