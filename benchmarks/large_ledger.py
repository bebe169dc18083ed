"""A ledger of many nightly runs, each the size of the standard load."""

import multiprocessing
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from benchmarks.loads import TRACES_PER_PORTION, Load, make_load, summary_of, traces_url, with_spans_changed
from benchmarks.totals import added, check_equal, check_summary
from tests.support.load import DEFAULT_START, Totals, key_values, send
from tests.support.server import Server

_DAY_S = 86_400
_FIRST_NIGHT = DEFAULT_START - 30 * _DAY_S
_FAILS_ONE_IN = 50  # the generator's tasks all succeed, which would leave the failure report nothing to do
_ERROR_TYPES = ("TimeoutError", "ValueError", "GraphRecursionError")
_PORTIONS_AHEAD = 3


@dataclass
class LargeLedger:
    path: Path
    traces_per_run: int
    runs: dict[str, Totals] = field(default_factory=dict)
    failed_tasks: int = 0

    @property
    def totals(self) -> Totals:
        return added(self.runs.values())

    def fill(self, server: Server, run_count: int) -> None:
        """Send the runs that are still missing, and check each."""
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as generator:
            for night in range(len(self.runs), run_count):
                sent, failed = [], 0
                for load, failures in self._portions(generator, night):
                    send(traces_url(server), load.bodies)
                    sent.append(load.totals)
                    failed += failures
                summary = summary_of(server, _run_id(night))
                check_summary(summary, added(sent))
                check_equal("failed tasks", summary["failed_count"], failed)
                self.runs[_run_id(night)] = added(sent)
                self.failed_tasks += failed

    def _portions(self, generator: ProcessPoolExecutor, night: int) -> Iterator[tuple[Load, int]]:
        """Made a little ahead in another process, since generating takes about as long as receiving."""
        ahead: deque[Future[tuple[Load, int]]] = deque()
        for portion, done in enumerate(range(0, self.traces_per_run, TRACES_PER_PORTION)):
            ahead.append(
                generator.submit(_portion, night, portion, min(TRACES_PER_PORTION, self.traces_per_run - done))
            )
            if len(ahead) > _PORTIONS_AHEAD:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


def _run_id(night: int) -> str:
    return f"night-{night}"


def _portion(night: int, portion: int, traces: int) -> tuple[Load, int]:
    """With the number of its tasks that failed."""
    failures = 0

    def fail_some_tasks(span: Span) -> None:
        nonlocal failures
        if not span.parent_span_id and int.from_bytes(span.trace_id) % _FAILS_ONE_IN == 0:
            span.status.code, span.status.message = Status.STATUS_CODE_ERROR, "The agent gave up."
            span.attributes.extend(key_values({"error.type": _ERROR_TYPES[failures % len(_ERROR_TYPES)]}))
            failures += 1

    load = make_load(_run_id(night), traces, portion=portion, start=_FIRST_NIGHT + night * _DAY_S)
    bodies = [with_spans_changed(body, fail_some_tasks) for body in load.bodies]
    return Load(load.run_id, bodies, load.totals), failures
