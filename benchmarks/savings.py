"""The time of `savings` on a month with a million reviewed calls, for each way in which it reads the ledger."""

import random
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.customers import CUSTOMERS, median_seconds
from benchmarks.figures import Figure
from benchmarks.totals import check_equal
from benchmarks.workspace import Workspace
from spanledger.ledger import Ledger
from spanledger.ledger.store import Store
from tests.support.reviewed import CLAUDE, changed, refused, reviewed
from tests.support.server import spanledger
from tests.support.spans import Span, agent, batch_of, request, task, tool

CALLS, CALLS_PER_TASK = 1_000_000, 5

_MONTH_MS = 30 * 86_400_000
_TASKS_AT_ONCE = 500
_MISSED_TOKENS, _NANOS_SAVED_PER_TOKEN = 2_048, 225  # gpt-5-mini's input costs $0.25 a million, and cached $0.025
_QUESTIONS: dict[str, dict[str, Any]] = {
    "all of them": {},
    "their run": {"run_id": "r"},
    "a period that begins and ends at noon": {"since": "2026-12-26T12:00", "until": "2027-01-22T12:00"},
    "one agent": {"where": "agent=writer"},
    "one customer": {"where": "tag:customer=customer-7"},
    "the completed tasks": {"where": "status=completed"},
    "all but one customer": {"where": "tag:customer!=customer-7"},
    "all of them, and at another model": {"as_model": "gemini-2.5-pro"},
}


def measure(workspace: Workspace) -> Iterator[Figure]:
    with workspace.scratch() as folder:
        saving_nanos = fill(folder / "ledger.db", calls := workspace.scaled(CALLS))
        yield from timed(folder / "ledger.db", calls, saving_nanos)


def timed(path: Path, calls: int, saving_nanos: int) -> Iterator[Figure]:
    with Ledger(path) as ledger:
        found = {one.cause: round(one.saving_usd * 1e9) for one in ledger.savings().findings}
        check_equal("the saving", found["system_changed"], saving_nanos)
        seconds = median_seconds(*(partial(ledger.savings, **asked) for asked in _QUESTIONS.values()), times=3)
    for name, took in zip(_QUESTIONS, seconds, strict=True):
        yield Figure(f"`Ledger.savings` with {calls:,} calls, for {name}", took, "s", must=2)
    (took,) = median_seconds(partial(spanledger, "savings", "--db", path), times=3)
    yield Figure("The command for all of them, with its start", took, "s", must=2)


def fill(path: Path, calls: int) -> int:
    """Half the tasks have a time in their system text, whose cost it returns. The rest never ask Claude to cache."""
    rng, count, saving_nanos = random.Random(calls), calls // CALLS_PER_TASK, 0
    store = Store(path).open(create=True)
    for first in range(0, count, _TASKS_AT_ONCE):
        numbers = range(first, min(first + _TASKS_AT_ONCE, count))
        store.append(batch_of(request(*(one for n in numbers for one in _task(n, n * _MONTH_MS // count, rng)))))
        store.catch_up()
        saving_nanos += sum(n % 2 for n in numbers) * CALLS_PER_TASK * _MISSED_TOKENS * _NANOS_SAVED_PER_TOKEN
    store.close()
    return saving_nanos


def _task(number: int, at_ms: int, rng: random.Random) -> Iterator[Span]:
    customer = {"spanledger.tag.customer": f"customer-{rng.randrange(CUSTOMERS)}"}
    yield (root := task(f"{number}.py", at_ms, at_ms + 9_000, more=customer, error="" if number % 50 == 0 else None))
    yield (worker := agent(root, at_ms, at_ms + 9_000, "writer" if number % 2 else "reader"))
    tokens = rng.randint(3_000, 5_000)
    for step in range(CALLS_PER_TASK):
        start, used = at_ms + 1_000 * step, (tokens := tokens + rng.randint(200, 900), rng.randint(10, 150))
        if number % 2:
            yield reviewed(worker, start, used, review=changed(_MISSED_TOKENS))
        else:
            choices = {"markers": "none", "shared": 2_000, "reusable": 3_000, "reusable_longer": 3_000}
            yield reviewed(worker, start, used, review={"choices": choices}, **CLAUDE)
        if step < 2:
            yield tool(worker, start + 100, start + 200, ("search", "read")[step])
    if number % 20 == 0:
        yield refused(worker, at_ms + 8_000)
