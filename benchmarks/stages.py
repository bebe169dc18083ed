"""Where a server's CPU time goes, by stage. py-spy samples it, which needs the right to trace a process."""

import os
import re
import signal
import subprocess
from collections import Counter
from collections.abc import Iterator

from benchmarks.figures import Figure
from benchmarks.loads import Load, deliver, load_of_kind, warm_up_load
from benchmarks.workspace import STANDARD_SPANS, Workspace
from tests.support.server import Server

_PY_SPY = ("uv", "tool", "run", "--quiet", "py-spy==0.4.*")
_SAMPLING = ("record", "--format", "raw", "--full-filenames", "--nonblocking", "--rate", "250")
# A sample belongs to the first of these that matches any frame of its stack.
_STAGES = {
    "decoding protobuf": r"collector/otlp_protobuf\.py",
    "reading spans into facts": r"dialects/reading\.py",
    "storing facts and texts": r"store/facts/intake\.py",
    "settling: loading the facts again": r"load_facts \(",
    "settling: the accounting rules and prices": r"accounting/(settle\.py|incremental\.py)",
    "settling: writing tasks, calls and steps": r"store/rows/",
    "settling: sums": r"store/sums\.py",
    "settling: looking for duplicates in other traces": r"store/settle/(?!scheduler|settler|transaction)",
    "settling: commits, finding the traces to settle, and freeing objects": r"store/settle/",
    "HTTP, threads and the rest": "",
}


def measure(workspace: Workspace) -> Iterator[Figure]:
    for kind in ("plain", "mixed"):
        samples = _samples(workspace, load_of_kind(kind, workspace.scaled(STANDARD_SPANS)))
        for stage in _STAGES:
            yield Figure(f"{kind} load: {stage}", 100 * samples[stage] / samples.total(), "%")


def _samples(workspace: Workspace, load: Load) -> Counter[str]:
    with workspace.scratch() as folder, Server(folder / "ledger.db") as server:
        deliver(server, warm_up_load())
        command = [*_PY_SPY, *_SAMPLING, "--pid", str(server.process.pid), "--output", folder / "stacks"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, process_group=0) as sampler:
            try:
                if not (sampler.stdout and sampler.stdout.readline()):
                    raise RuntimeError("py-spy could not attach to the server.")
                deliver(server, load)
            finally:
                os.killpg(sampler.pid, signal.SIGINT)  # The group is its own.
                sampler.communicate(timeout=60)
        stacks = (folder / "stacks").read_text(errors="replace")
    samples: Counter[str] = Counter()
    # A stack that changed while it was read can hold any bytes.
    for stack, count in re.findall(r"(.*) (\d+)\n", stacks):
        samples[next(stage for stage, frame in _STAGES.items() if re.search(frame, stack))] += int(count)
    return samples
