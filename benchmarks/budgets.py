"""What stored budgets cost a request and the database, with 10,000 customers and a million calls in the month."""

import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from statistics import median

from benchmarks.customers import median_seconds
from benchmarks.figures import NEARLY_FLAT, Figure, over_rounds
from benchmarks.processes import cpu_seconds
from benchmarks.totals import check_equal
from benchmarks.workspace import Workspace
from spanledger.instrumentation import balance, instrument, task
from spanledger.instrumentation._budgets.holds import Hold
from spanledger.instrumentation._budgets.stops import check_budgets
from spanledger.ledger import Ledger
from spanledger.ledger.budgets import period_at
from spanledger.ledger.store import Store
from tests.support import spans
from tests.support.budgets import balances, cents, set_budget
from tests.support.postgres import Postgres
from tests.support.server import Server

CALLS, CALLS_PER_TASK, CUSTOMERS = 1_000_000, 5, 10_000
IDLE_PROCESSES, IDLE_S = 20, 20
_TASKS_AT_ONCE = 500
_REFRESHES = 256  # one whole block of tasks, since the sums take longer as a block fills
_LIMIT_USD = 1_000
_PATIENCE_S = 120

_WORKER = """
import os, sys
sys.modules["langchain_core"] = None
from spanledger.instrumentation import instrument, model_call, task
instrument(os.environ.get("LEDGER"))
print(flush=True)
for customer in sys.stdin:
    with task(tags={"customer": customer.strip()}), model_call("gpt-5-mini", provider="openai") as call:
        call.usage(input_tokens=8_000, output_tokens=4_000)
"""


def measure(workspace: Workspace) -> Iterator[Figure]:
    with workspace.scratch() as folder:
        yield from _on("SQLite", str(folder / "ledger.db"), str(folder / "small.db"), workspace, None)
    with Postgres(durable=True) as postgres:
        yield from _on("PostgreSQL", postgres.new_database(), postgres.new_database(), workspace, postgres.pid)


def _on(kind: str, database: str, smaller: str, workspace: Workspace, database_pid: int | None) -> Iterator[Figure]:
    tasks, customers, spent = workspace.scaled(CALLS // CALLS_PER_TASK), workspace.scaled(CUSTOMERS), Counter[str]()
    with closing(Store(database).open(create=True)) as store, closing(Store(smaller).open(create=True)) as small:
        _add_tasks(small, tasks // 10, customers, Counter())
        set_budget(small, _LIMIT_USD, each="tag:customer")
        _add_tasks(store, tasks, customers, spent)
        (took,) = median_seconds(lambda: set_budget(store, _LIMIT_USD, each="tag:customer"), times=1)
        yield Figure(f"{kind}: the first budget on a tag, after {tasks * CALLS_PER_TASK:,} calls", took, "s")
        early, late = _refresh_seconds(small, store)
        spent["customer-0"] += _REFRESHES
        check_equal(
            "the balances", balances(Ledger(store)), {(f"tag:customer={k}", "month"): v / 100 for k, v in spent.items()}
        )
        for name, before, after in zip(
            ("A process's refresh", "Settling and summing a call"), early, late, strict=True
        ):
            detail = f"{before * 1000:.1f} ms and {after * 1000:.1f} ms"
            name = f"{kind}: {name.lower()}, with ten times the calls"
            yield Figure(name, after / before, "x", must=NEARLY_FLAT, detail=detail)
        first, shown = median_seconds(lambda: store.balance_feed(None), Ledger(store).budgets, times=5)
        yield Figure(f"{kind}: a process's first fetch, of {len(spent):,} balances", first * 1000, "ms")
        yield Figure(f"{kind}: `Ledger.budgets` for all of them", shown * 1000, "ms")
        yield from _in_a_process(kind, store, database)
    yield from _idle(kind, database, database_pid)


def _add_tasks(store: Store, of: int, customers: int, spent: Counter[str]) -> None:
    """They are spread over the whole of this month, so that the figures are the same on any day."""
    start_ms, end_ms = ((edge - spans.BASE_NS) // 10**6 for edge in period_at("month", time.time_ns()))
    for first in range(0, of, _TASKS_AT_ONCE):
        made = []
        for number in range(first, min(first + _TASKS_AT_ONCE, of)):
            at_ms, customer = start_ms + number * (end_ms - start_ms - 60_000) // of, f"customer-{number % customers}"
            made.append(root := spans.task(f"{number}.py", at_ms, at_ms + 9_000))
            made += [cents(1, customer, at_ms=at_ms + 1_000 * step, parent=root) for step in range(CALLS_PER_TASK)]
            spent[customer] += CALLS_PER_TASK
        store.append(spans.batch_of(spans.request(*made)))
        store.catch_up()


def _refresh_seconds(*stores: Store) -> list[tuple[float, float]]:
    """The median times of fetching one changed balance, and of the settling that changes it. The ledgers take turns."""
    cursors = {store: store.balance_feed(None).cursor for store in stores}
    times: dict[Store, list[tuple[float, float]]] = {store: [] for store in stores}
    for store in stores * _REFRESHES:
        store.append(spans.batch_of(spans.request(cents(1, "customer-0"))))
        began = time.perf_counter()
        store.catch_up()
        settled = time.perf_counter()
        cursors[store] = store.balance_feed(cursors[store]).cursor
        times[store].append((time.perf_counter() - settled, settled - began))
    return [tuple(map(median, zip(*times[store], strict=True))) for store in stores]


def _in_a_process(kind: str, store: Store, database: str) -> Iterator[Figure]:
    def hold() -> None:
        (one := Hold("gpt-5-mini", lambda: (0, 0))).place(may_wait=True)
        one.release()

    def field(name: str) -> float:
        return getattr(balance(tags={"customer": "customer-1"}), name)

    tracing = instrument(database)
    if kind == "SQLite":  # memory is the same on both
        with task(tags={"customer": "customer-1"}):
            for name, job in (
                ("A balance check", check_budgets),
                ("A check with the request's hold and its release", hold),
            ):
                yield over_rounds(name, [_microseconds(job) for _ in range(5)], "µs", must=20)
    with _workers(1, {"LEDGER": database}) as (worker,):

        def spend(_: int) -> None:
            print("customer-1", file=worker.stdin, flush=True)

        def change(number: int) -> None:
            set_budget(store, _LIMIT_USD + 1 + number, each="tag:customer")

        for name, act, seen in (
            ("another process's call", spend, "spent_usd"),
            ("a changed budget", change, "max_cost_usd"),
        ):
            waits = [_seconds_until_seen(act, number, lambda: field(seen)) for number in range(12)]  # noqa: B023
            yield Figure(f"{kind}: the longest wait for {name} to count", max(waits), "s", must=2)
    tracing.shutdown()


def _microseconds(job: Callable[[], None], times: int = 20_000) -> float:
    began = time.perf_counter()
    for _ in range(times):
        job()
    return (time.perf_counter() - began) / times * 1e6


def _seconds_until_seen(act: Callable[[int], None], number: int, read: Callable[[], float]) -> float:
    time.sleep(1 + number / 12)  # so that the tries fall all over the time between two fetches
    before, began = read(), time.monotonic()
    act(number)
    while read() == before and time.monotonic() - began < _PATIENCE_S:
        time.sleep(0.01)
    return time.monotonic() - began


def _idle(kind: str, database: str, database_pid: int | None) -> Iterator[Figure]:
    with _workers(IDLE_PROCESSES, {"LEDGER": database}) as workers:
        if database_pid:
            yield Figure(f"{kind}: {IDLE_PROCESSES} idle processes", _percent([database_pid]), "% of a core", must=5)
        else:
            name = f"{kind}: {IDLE_PROCESSES} idle processes, with all their own work"
            yield Figure(name, _percent([one.pid for one in workers]), "% of a core", must=5)
    if database_pid:
        with Server(database) as server, _workers(IDLE_PROCESSES, {"SPANLEDGER_ENDPOINT": server.url}):
            name = f"{kind}: {IDLE_PROCESSES} idle processes that ask a server"
            detail = f"and {_percent([server.process.pid]):.1f}% in the server"
            yield Figure(name, _percent([database_pid]), "% of a core", must=5, detail=detail)


def _percent(pids: list[int]) -> float:
    time.sleep(3)
    before = sum(map(cpu_seconds, pids))
    time.sleep(IDLE_S)
    return (sum(map(cpu_seconds, pids)) - before) / IDLE_S * 100


@contextmanager
def _workers(count: int, env: dict[str, str]) -> Iterator[list[subprocess.Popen[str]]]:
    """Processes that make one call for each customer that is named to them."""
    with ExitStack() as stack:
        found = []
        for _ in range(count):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            worker = subprocess.Popen([sys.executable, "-c", _WORKER], env=os.environ | env, text=True, **pipes)
            found.append(stack.enter_context(worker))
            stack.callback(worker.kill)
            worker.stdout.readline()
        yield found
