"""Spans a second beside MLflow's tracking server, both on SQLite and with the same requests."""

import os
import signal
import sqlite3
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from statistics import median

import httpx

from benchmarks.figures import Figure, rounded
from benchmarks.loads import Load, deliver, make_load, warm_up_load
from benchmarks.processes import cpu_seconds
from benchmarks.totals import added, check_equal
from benchmarks.workspace import Workspace
from tests.support.load import Totals, send
from tests.support.server import Server, eventually, free_port

TRACES = 1_536  # thirty full requests, which keep MLflow busy for some 20 seconds
OUR_ROUNDS = 3  # ours is over in about a second, so one hiccup would show

_REQUIREMENT = "mlflow==3.18.*"
_ENVIRONMENT = Path(__file__).parent / ".mlflow"
_PYTHON = _ENVIRONMENT / "bin" / "python"
_SETTINGS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",  # else it downloads prices
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # its job runners would take CPU time from its receiver
}
_DEFAULT_EXPERIMENT = {"x-mlflow-experiment-id": "0"}


def measure(workspace: Workspace) -> Iterator[Figure]:
    version = _install()
    load = make_load("beside-mlflow", workspace.scaled(TRACES))
    spans = load.totals.spans
    their_s, their_cpu_s = _time_mlflow(workspace, load)
    our_rounds = [_time_spanledger(workspace, load) for _ in range(OUR_ROUNDS)]
    our_s, our_cpu_s = map(median, zip(*our_rounds, strict=True))
    yield Figure(
        f"spans a second for {spans:,} spans, against MLflow {version}",
        their_s / our_s,
        "x",
        must=12,
        aim=25,
        more_is_better=True,
        detail=f"{rounded(spans / our_s)} against {rounded(spans / their_s)}; "
        f"CPU {rounded(our_cpu_s)} s against {rounded(their_cpu_s)} s",
    )


def _time_spanledger(workspace: Workspace, load: Load) -> tuple[float, float]:
    """Wall and CPU seconds."""
    with workspace.scratch() as folder, Server(folder / "ledger.db") as server:
        deliver(server, warm_up_load())
        cpu_before = cpu_seconds(server.process.pid)
        return deliver(server, load), cpu_seconds(server.process.pid) - cpu_before


def _time_mlflow(workspace: Workspace, load: Load) -> tuple[float, float]:
    """Wall and CPU seconds to the last acknowledgement, by when it has stored all."""
    warm_up = warm_up_load()
    with workspace.scratch() as folder, _mlflow_server(folder / "mlflow.db") as (url, pid):
        send(f"{url}/v1/traces", warm_up.bodies, headers=_DEFAULT_EXPERIMENT)
        cpu_before = cpu_seconds(pid)
        seconds = send(f"{url}/v1/traces", load.bodies, headers=_DEFAULT_EXPERIMENT).seconds
        cpu_s = cpu_seconds(pid) - cpu_before
        _check_stored(folder / "mlflow.db", added([warm_up.totals, load.totals]))
    return seconds, cpu_s


def _check_stored(database: Path, sent: Totals) -> None:
    with closing(sqlite3.connect(database)) as connection:
        counts = connection.execute("SELECT count(*), count(DISTINCT trace_id) FROM spans").fetchone()
        tokens = connection.execute("SELECT sum(input_tokens), sum(output_tokens) FROM trace_info").fetchone()
    check_equal("MLflow's spans and traces", counts, (sent.spans, sent.traces))
    check_equal("MLflow's input and output tokens", tokens, (sent.input_tokens, sent.output_tokens))


def _install() -> str:
    """In an environment of its own, since its pins are not ours. Returns the version."""
    if not _PYTHON.exists():
        subprocess.run(["uv", "venv", "--quiet", "--python", sys.executable, _ENVIRONMENT], check=True, timeout=60)
    subprocess.run(["uv", "pip", "install", "--quiet", "--python", _PYTHON, _REQUIREMENT], check=True, timeout=600)
    ask = "from importlib.metadata import version; print(version('mlflow'))"
    return subprocess.check_output([_PYTHON, "-c", ask], text=True, timeout=60).strip()


@contextmanager
def _mlflow_server(database: Path) -> Iterator[tuple[str, int]]:
    """Its address and process id."""
    port, log = free_port(), database.with_suffix(".log")
    url = f"http://127.0.0.1:{port}"
    command = [_PYTHON, "-m", "mlflow", "server", "--backend-store-uri", f"sqlite:///{database}"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--workers", "1"]  # one connection reaches one worker
    with log.open("w") as output:
        process = subprocess.Popen(
            command, cwd=database.parent, env=os.environ | _SETTINGS, stdout=output, stderr=output, process_group=0
        )
    try:
        eventually(lambda: process.poll() is not None or _is_healthy(url), timeout=120)
        if process.poll() is not None:
            raise RuntimeError(f"MLflow did not start:\n{log.read_text()}")
        yield url, process.pid
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # the group is its own, and holds its worker
        process.wait()


def _is_healthy(url: str) -> bool:
    try:
        return httpx.get(f"{url}/health", trust_env=False).is_success
    except httpx.TransportError:
        time.sleep(0.5)  # asking often would slow its start
        return False
