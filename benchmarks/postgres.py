"""The standard load into a durable PostgreSQL on the same machine, through one receiver and through two."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import psycopg

from benchmarks.figures import Figure, rounded
from benchmarks.loads import Load, summary_of, traces_url
from benchmarks.processes import cpu_seconds
from benchmarks.reads import everyday_reads
from benchmarks.totals import check_summary
from benchmarks.workspace import Workspace
from tests.support.load import send
from tests.support.postgres import Postgres
from tests.support.server import Server

SENDERS = 2  # in both cases, so that only the number of receivers differs


def measure(workspace: Workspace) -> Iterator[Figure]:
    load = workspace.standard_load
    with Postgres(durable=True) as postgres:
        url = postgres.new_database()
        with Server(url) as server:
            yield _throughput("one receiver", url, [server], load)
            yield Figure("disk for a span, without the write-ahead log", _disk_bytes(url) / load.totals.spans, "bytes")
            for name, ms, detail in everyday_reads(server, {load.run_id: load.totals}):
                yield Figure(name, ms, "ms", detail=detail)

        url = postgres.new_database()
        with ExitStack() as stack:
            yield _throughput("two receivers", url, [stack.enter_context(Server(url)) for _ in range(2)], load)


def _throughput(name: str, url: str, servers: list[Server], load: Load) -> Figure:
    version, postmaster = _version_and_postmaster(url)

    def cpu_so_far() -> tuple[float, float]:
        return sum(cpu_seconds(server.process.pid) for server in servers), cpu_seconds(postmaster)

    def send_share(sender: int) -> None:
        # Requests alternate, as behind a load balancer, so some traces are split between the receivers.
        send(traces_url(servers[sender % len(servers)]), load.bodies[sender::SENDERS])

    cpu_before, began = cpu_so_far(), time.perf_counter()
    with ThreadPoolExecutor(SENDERS) as senders:
        list(senders.map(send_share, range(SENDERS)))
    summaries = [summary_of(server, load.run_id) for server in servers]
    seconds = time.perf_counter() - began
    ours, theirs = (after - before for before, after in zip(cpu_before, cpu_so_far(), strict=True))
    for summary in summaries:
        check_summary(summary, load.totals)
    return Figure(
        f"{load.totals.spans:,} spans into PostgreSQL {version}, with {name}",
        load.totals.spans / seconds,
        "spans/s",
        detail=f"CPU: {rounded(ours)} s in spanledger, {rounded(theirs)} s in PostgreSQL",
    )


def _version_and_postmaster(url: str) -> tuple[int, int]:
    with psycopg.connect(url) as connection:
        return connection.info.server_version // 10_000, psutil.Process(connection.info.backend_pid).ppid()


def _disk_bytes(url: str) -> int:
    with psycopg.connect(url) as connection:
        ((size,),) = connection.execute("SELECT pg_database_size(current_database())")
        return size
