"""Upgrading a ledger of the first release's format, in which every trace still waits to be settled."""

import time
from collections.abc import Iterator
from contextlib import closing

from sqlalchemy import MetaData, select

from benchmarks.figures import Figure, rounded
from benchmarks.totals import check_equal
from benchmarks.workspace import Workspace
from spanledger.ledger import Ledger
from spanledger.ledger.store import Store
from spanledger.ledger.store.db import migrate
from spanledger.ledger.store.db.database import Database
from tests.support.postgres import Postgres
from tests.support.spans import batch_of, chat, request, task

SMALL_TRACES = 1_000
TOKENS_PER_TRACE = 110


def measure(workspace: Workspace) -> Iterator[Figure]:
    small = workspace.scaled(SMALL_TRACES)
    sizes = (small, 10 * small)
    with workspace.scratch() as folder:
        yield _ratio(
            "SQLite", {n: _seconds(n, str(folder / f"new-{n}.db"), str(folder / f"old-{n}.db")) for n in sizes}
        )
    with Postgres() as postgres:
        yield _ratio("PostgreSQL", {n: _seconds(n, postgres.new_database(), postgres.new_database()) for n in sizes})


def _ratio(kind: str, seconds: dict[int, tuple[float, float]]) -> Figure:
    (small, of_small), (large, of_large) = seconds.items()
    upgrade, report = (f"{rounded(of_large[n])} s against {rounded(of_small[n])} s" for n in (0, 1))
    return Figure(
        f"time to upgrade and settle {large:,} waiting traces against {small:,}, in {kind}",
        sum(of_large) / sum(of_small),
        "x",
        must=12.5,
        detail=f"the upgrade {upgrade}; the first report {report}",
    )


def _seconds(traces: int, source: str, old: str) -> tuple[float, float]:
    _fill(traces, source, old)
    began = time.perf_counter()
    with Ledger(old) as ledger:
        upgraded = time.perf_counter()
        check_equal("tokens", ledger.run_summary("r").total_tokens, traces * TOKENS_PER_TRACE)
        return upgraded - began, time.perf_counter() - upgraded


def _fill(traces: int, source: str, old: str) -> None:
    """Today's intake stores the facts, and those columns that the old format had are copied."""
    with closing(Store(source).open(create=True)) as store, closing(Database(old)) as database:
        roots = [task(start=100 * n, end=100 * n + 50) for n in range(traces)]
        store.append(batch_of(request(*roots, *(chat(root, root.start, root.end) for root in roots))))
        migrate.upgrade(database, "0003")
        with store.database.reading() as reading, database.writing() as writing:
            (tables := MetaData()).reflect(writing, only=["spanledger_traces", "spanledger_fact_chunks"])
            for table in tables.sorted_tables:
                writing.execute(table.insert(), [row._asdict() for row in reading.execute(select(table))])
