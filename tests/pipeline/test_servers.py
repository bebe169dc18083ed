"""Two `serve` processes on one database, as behind a load balancer."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.pipeline.checks import assert_equals_load, deliver, metrics_of, summary_of
from tests.support import corpus, load
from tests.support.programs import eventually
from tests.support.server import Server

pytestmark = pytest.mark.programs

SPLIT_CASES = [case for case in corpus.CASES if "double-openai-v2" in case or "-plus-" in case]
"""Two producers describe each call. In the "no-root" case they do so in different traces."""


@pytest.fixture(scope="module")
def servers(new_database):
    """They start together, on an empty database."""
    database = new_database()
    with ExitStack() as stack:
        with ThreadPoolExecutor() as pool:
            starting = [pool.submit(stack.enter_context, Server(database)) for _ in range(2)]
        running = [one.result() for one in starting]
        yield running
        assert not any("Traceback" in server.log for server in running), [server.log for server in running]


def test_each_trace_is_split_between_them(servers):
    bodies, totals = load.generate(12, seed=1, run_id="split", batch_size=3)
    for n, body in enumerate(bodies):
        deliver(servers[n % 2], [body])
        seen_by_the_other = summary_of(servers[1 - n % 2], "split")
        assert (
            seen_by_the_other["llm_step_count"] + seen_by_the_other["tool_call_count"]
            == 3 * (n + 1) - 3 * (n + 1) // 10
        )

    for server in servers:
        assert_equals_load(summary_of(server, "split"), totals)


def test_concurrent_senders_with_repeats_while_both_are_read(servers):
    bodies, totals = load.generate(60, seed=2, run_id="concurrent", batch_size=7)
    deliver(servers[0], bodies[:1])
    shuffle = random.Random(0)
    bodies += shuffle.sample(bodies, len(bodies) // 3)
    shuffle.shuffle(bodies)

    with ThreadPoolExecutor(6) as pool:
        senders = [pool.submit(deliver, servers[n % 2], bodies[n::6]) for n in range(6)]
        readings = []
        while not all(sender.done() for sender in senders):
            readings += [summary_of(server, "concurrent")["total_input_tokens"] for server in servers]
        for sender in senders:
            sender.result()

    assert readings == sorted(readings)
    for server in servers:
        assert_equals_load(summary_of(server, "concurrent"), totals)


@pytest.mark.parametrize("case", SPLIT_CASES)
def test_two_descriptions_of_a_call_reach_different_servers(servers, case):
    def send(server, requests):
        for request in requests:
            server.send(request)
            server.get("/api/runs", limit=1)  # so that this server settles it, while the other settles its partner

    def scope(request):
        return request["resourceSpans"][0]["scopeSpans"][0]["scope"]["name"]

    requests = corpus.one_span_requests(case, run_id=case)
    framework = [request for request in requests if "langchain" in scope(request)]
    client = [request for request in requests if "langchain" not in scope(request)]
    assert framework
    assert client
    with ThreadPoolExecutor() as pool:
        list(pool.map(send, servers, (framework, client)))

    for server in servers:
        corpus.assert_matches(summary_of(server, case), case)


def test_counters_belong_to_one_server_and_the_backlog_to_all(servers):
    bodies, totals = load.generate(10, seed=3, run_id="counted")
    before = [metrics_of(server) for server in servers]
    deliver(servers[0], bodies)
    eventually(lambda: metrics_of(servers[1])["backlog"] == 0)  # with no read to prompt it

    after = [metrics_of(server) for server in servers]
    for name in ("attempted", "persisted"):
        assert [new[name] - old[name] for old, new in zip(before, after, strict=True)] == [totals.spans, 0]
    for name in ("failed", "dropped", "skipped_no_identity", "anomalous_value"):
        assert after[0][name] == before[0][name]
    assert all(server.get("/health") == {"status": "ok"} for server in servers)
    assert_equals_load(summary_of(servers[1], "counted"), totals)
