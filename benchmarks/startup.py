"""How soon the command answers."""

import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.figures import Figure
from benchmarks.processes import run_command
from benchmarks.workspace import Workspace
from tests.support.server import Server

ROUNDS = 5


def measure(workspace: Workspace) -> Iterator[Figure]:
    with workspace.scratch() as folder:
        databases = [folder / f"ledger-{number}.db" for number in range(ROUNDS)]
        yield Figure("`serve` ready, making a new ledger", median(map(_seconds_to_ready, databases)), "s", must=2)
        yield Figure("`serve` ready, on an existing ledger", median(map(_seconds_to_ready, databases)), "s", must=2)
    yield Figure("`spanledger --help`", median(run_command("--help").seconds for _ in range(ROUNDS)), "s", must=0.3)


def _seconds_to_ready(database: Path) -> float:
    """Until /health has answered. `Server` looks for the address every 50 ms, so this errs on the slow side."""
    began = time.perf_counter()
    with Server(database) as server:
        server.http.get("/health").raise_for_status()
        return time.perf_counter() - began
